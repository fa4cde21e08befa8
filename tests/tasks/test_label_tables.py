"""Label tables are read as people save them, split without leakage, and refused if they are invalid."""

from datetime import UTC, datetime, timedelta

import pandas as pd
import polars as pl
import pytest

import clickheat
from clickheat import ClickheatError
from clickheat.core.configuration import DatasetConfig
from clickheat.data.ingest.label_tables import read_labels
from clickheat.dataset.loader import load_dataset

TIME = pl.col("time")
USER_NUMBER = pl.col("user").str.slice(1).cast(int)
MIDNIGHT = datetime(2024, 4, 1, tzinfo=UTC)


def split_moments(events, **options):
    return load_dataset(events, DatasetConfig.from_options(options)).examples.moments


def assert_labels_precede_later_splits(moments):
    splits = moments.partition_by("split", as_dict=True)
    assert splits["train",]["label_time"].max() < splits["validation",]["time"].min()
    assert splits["validation",]["label_time"].max() < splits["test",]["time"].min()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("user,time,label\n7,2024-04-01,true\n8,2024-04-01,FALSE\n", [True, False]),
        ("user,time,label\n7,2024-04-01,Yes\n8,2024-04-01, no\n", [True, False]),
        ("user,time,label\n7,2024-04-01,1\n8,2024-04-01,0\n\n", [True, False]),
        ("user,time,label\n7,2024-04-01,1.0\n8,2024-04-01,0.0\n8,2024-04-01,0.0\n", [True, False]),
        ("\ufeffUser,Time,Label\r\n7,2024-04-01 00:00,1\r\n8,2024-04-01 00:00,0\r\n", [True, False]),
        (",user_id,timestamp,label,note\n0,7,1711929600,2,a\n1,8,1711929600,0,b\n", [2.0, 0.0]),
        ("user;time;label\n7;2024-04-01;12,5\n8;2024-04-01;-1.200,75\n", [12.5, -1200.75]),
        ('user,time,label\n7,2024-04-01,"12,5"\n8,2024-04-01,0\n', [12.5, 0.0]),
        ("user\ttime\tlabel\n8\t2024-04-01T02:00+02:00\t1e-3\n7\t2024-04-01T00:00Z\t3\n", [3.0, 0.001]),
    ],
)
def test_csv_variants_are_read(tmp_path, text, expected):
    path = tmp_path / "labels.csv"
    path.write_bytes(text.encode())
    labels = read_labels(path, {})
    assert labels.rows() == [("7", MIDNIGHT, expected[0]), ("8", MIDNIGHT, expected[1])]
    assert labels["label"].dtype == pl.Series(expected).dtype


@pytest.mark.parametrize("dtype", [bool, "boolean", "int8", "Int64", float, object, "category", str])
def test_pandas_frames_are_read_in_the_time_zone_of_the_events(dtype):
    frame = pd.DataFrame({"user": [7, 8], "time": pd.Timestamp("2024-04-01 09:00"), "label": [True, False]})
    labels = read_labels(frame.astype({"label": dtype}), {"timezone": "Asia/Tokyo"})
    assert labels.rows() == [("7", MIDNIGHT, True), ("8", MIDNIGHT, False)]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"user": [7, 7]}, "conflicting rows for 1 moments.*more than one label"),
        ({"user": [7, 7], "label": 1, "split": ["train", "test"]}, "more than one split"),
        ({"label": ["yes", "maybe"]}, "row 2 has 'maybe'"),
        ({"label": [1.0, None]}, "row 2 is empty"),
        ({"label": [1.0, float("inf")]}, "cannot be read in 1 rows"),
        ({"user": [7, None]}, "'user' is empty in 1 rows"),
        ({"time": [14, 21]}, "relative"),
        ({"split": ["train", "holdout"]}, "Write train, valid or test"),
        ({"label_time": "2024-03-31"}, "label_time is before time"),
    ],
)
def test_invalid_table_is_refused(columns, message):
    with pytest.raises(ClickheatError, match=message):
        read_labels(pl.DataFrame({"user": [7, 8], "time": "2024-04-01", "label": [1, 0]} | columns), {})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda labels: labels.drop("label"), "has no label column"),
        (lambda labels: labels.clear(), "has no rows"),
        (lambda labels: labels.with_columns(user=USER_NUMBER), "match no events"),
        (lambda labels: labels.with_columns(label=True), "only one class"),
        (lambda labels: labels.with_columns(label=4.5), "only one value"),
        (lambda labels: labels.head(12), "Too few labels"),
        (lambda labels: labels.with_columns(TIME - timedelta(days=365)), "nothing to learn from"),
    ],
)
def test_training_refuses_unusable_labels(date_label_case, change, message):
    with pytest.raises(ClickheatError, match=message):
        clickheat.train(date_label_case.events, "base-rate", labels=change(date_label_case.labels), count="clicks")


@pytest.mark.parametrize("case_name", ["churn_case", "event_label_case", "signed_label_case"])
def test_no_label_reaches_into_a_later_split(case_name, request):
    case = request.getfixturevalue(case_name)
    moments = split_moments(case.events, **case.options)
    assert (moments["split"] == "unused").any()
    assert_labels_precede_later_splits(moments)


def test_horizon_replaces_a_missing_label_time(event_label_case):
    moments = split_moments(event_label_case.events, labels=event_label_case.labels.drop("label_time"), horizon="3d")
    assert moments.equals(split_moments(event_label_case.events, **event_label_case.options))


def test_given_split_by_user_is_kept(event_label_case):
    split = (USER_NUMBER % 4).replace_strict({0: "test", 1: "valid"}, default="train")
    moments = split_moments(event_label_case.events, labels=event_label_case.labels.with_columns(split=split))
    assert moments["split"].cast(str).to_list() == moments.select(split.replace("valid", "validation"))[:, 0].to_list()


def test_given_split_by_time_drops_labels_that_reach_into_a_later_split(event_label_case):
    split = TIME.dt.week().replace_strict({15: "valid", 16: "test", 17: "test", 18: "test"}, default="train")
    moments = split_moments(event_label_case.events, labels=event_label_case.labels.with_columns(split=split))
    assert ((moments["split"] == "test") == (moments["time"].dt.week() >= 16)).all()
    assert_labels_precede_later_splits(moments)


def test_given_split_without_validation_rows_holds_out_training_users(event_label_case):
    split = (USER_NUMBER % 4).replace_strict({0: "test"}, default="train")
    moments = split_moments(event_label_case.events, labels=event_label_case.labels.with_columns(split=split))
    assert moments.select(((pl.col("split") == "test") == (USER_NUMBER % 4 == 0)).all()).item()
    assert set(moments["split"]) == {"train", "validation", "test"}
    assert moments.n_unique(["user", "split"]) == moments["user"].n_unique()


def test_labels_of_one_date_are_split_by_user_and_include_users_without_events(date_label_case):
    moments = split_moments(date_label_case.events, **date_label_case.options)
    assert set(moments["user"]) == set(date_label_case.labels["user"]) > set(date_label_case.events["user"])
    fractions = dict(moments["split"].value_counts(normalize=True).rows())
    assert fractions == pytest.approx({"train": 0.7, "validation": 0.15, "test": 0.15}, abs=0.04)
