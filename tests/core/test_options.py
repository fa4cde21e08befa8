"""Flat keyword arguments are parsed into nested, frozen configurations."""

from dataclasses import FrozenInstanceError

import pytest

from clickheat import Hyperparameters
from clickheat.core.configuration import DatasetConfig, Settings


def test_options_are_routed_to_nested_configurations():
    config = DatasetConfig.from_options({"user": "id", "scratch": "tmp", "seed": 3})
    assert config.input.reading.to_plan() == {"user": "id"}
    assert config.input.sharding.scratch == "tmp"
    assert config.settings == Settings(seed=3)


def test_explicit_options_include_default_values_but_not_none():
    config = DatasetConfig.from_options({"moments": "click", "user": "id", "seed": None})
    assert config.explicit_options == {"moments", "user"}
    assert config.settings.seed == 0


def test_unknown_option_raises_type_error():
    with pytest.raises(TypeError, match="Unknown option 'explicit_options'"):
        DatasetConfig.from_options({"explicit_options": {"seed"}})


@pytest.mark.parametrize("config", [Settings(), Hyperparameters()])
def test_configuration_is_immutable(config):
    with pytest.raises(FrozenInstanceError):
        config.seed = 1


def test_settings_round_trip_through_json_without_weights_path():
    settings = Settings(moments="daily", horizon="3d", layout="classic", epochs=2, weights="/models/resnet")
    restored = Settings.from_json(settings.to_json())
    assert restored == Settings(moments="daily", horizon="3d", layout="classic", epochs=2)
