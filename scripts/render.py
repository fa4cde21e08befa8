"""Render each user's last session as a PNG heatmap: python scripts/render.py EVENTS HEATMAP_DIRECTORY"""

import sys

import clickheat

events_path, heatmap_directory = sys.argv[1:]
heatmaps = clickheat.render(events_path, out=heatmap_directory, png=True, layout="classic", moments="last")
print(heatmaps.moments.groupby("split")["label"].agg(heatmaps="size", buyers="sum"))
