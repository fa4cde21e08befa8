"""Networks as plain PyTorch modules, their export to ONNX, and the predictor that runs them without PyTorch."""

# To add a network, write a module like `compact.HeatmapNet`, list its name here, and construct it in
# `training.factory.make_network`.
NATIVE_NETWORK_NAMES = ("cnn",)
PRETRAINED_NETWORK_NAMES = ("resnet18", "resnet34", "resnet50")
