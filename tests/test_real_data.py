"""Tests on the public data sets, against their reference moments and the probabilities of their RFM baseline."""

import polars as pl
import pytest

import clickheat
from clickheat.core.metrics import compute_skill
from clickheat.data.timeline.timeline import Timeline
from clickheat.tasks.session_conversion import SessionConversion


@pytest.mark.parametrize("dataset_name", ["retailrocket", "ga4", "taobao"])
def test_first_50_click_moments_equal_reference_moments(real_data, dataset_name):
    directory = real_data / dataset_name
    test_start = clickheat.read(directory / "test").table["time"].min()
    timeline = Timeline.from_events(clickheat.read([directory / "train", directory / "test"]))
    actual = SessionConversion().make_labels(timeline)
    actual = actual.filter(pl.col("step") < 50, pl.col("time").min().over("session") >= test_start)
    expected = pl.read_parquet(directory / "moments.parquet")
    columns = ["user", "time", "step", "label"]
    assert actual.select(columns).sort(columns).rows() == expected.select(columns).sort(columns).rows()


def test_cnn_has_higher_skill_than_rfm_on_retailrocket_test_weeks(real_data):
    directory = real_data / "retailrocket"
    moments = pl.read_parquet(directory / "moments.parquet")
    run = clickheat.train(directory / "train", "cnn", epochs=0.3, hyperparameters=clickheat.Hyperparameters(members=1))
    probability = run.score([directory / "train", directory / "test"], at=moments)["probability"].to_numpy()
    label = moments["label"].to_numpy()
    assert compute_skill(label, probability) > compute_skill(label, moments["peer_rfm"].to_numpy())
    assert 0.8 < probability.mean() / label.mean() < 1.25
