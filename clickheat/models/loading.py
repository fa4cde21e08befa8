"""Load a saved model of any kind."""

from pathlib import Path

from clickheat.models.base import Model, ModelConfig


def load_model(config: ModelConfig, directory: Path) -> Model:
    """Load the model whose `save` method wrote to `directory` and returned `config`.

    Each class is imported on demand, so that loading one model does not import the libraries of the others.
    """
    match config["kind"]:
        case "constant":
            from clickheat.models.linear import ConstantModel

            return ConstantModel.load(config, directory)
        case "linear":
            from clickheat.models.linear import LinearModel

            return LinearModel.load(config, directory)
        case "trees":
            from clickheat.models.trees import TreeModel

            return TreeModel.load(config, directory)
        case "network":
            from clickheat.models.networks.predictor import NetworkModel

            return NetworkModel.load(config, directory)
        case "blend":
            from clickheat.models.blend import BlendModel

            network = load_model(config["network"], directory)
            trees = load_model(config["trees"], directory)
            return BlendModel(config["name"], network, trees, config["network_share"])
        case "frozen-resnet":  # only in runs of format 1
            from clickheat.models.networks.frozen_resnet import FrozenResNet

            return FrozenResNet.load(config, directory)
    raise ValueError(f"unknown model kind {config['kind']!r}")
