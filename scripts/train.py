"""Fine-tune a pretrained ResNet on rendered heatmaps: python scripts/train.py HEATMAP_DIRECTORY RUN_DIRECTORY"""

import sys

import clickheat

heatmap_directory, run_directory = sys.argv[1:]
run = clickheat.train(heatmap_directory, model="resnet18", out=run_directory)
print(clickheat.results(run)[["roc_auc", "pr_auc", "skill"]])
