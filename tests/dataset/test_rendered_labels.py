"""A rendered directory of any task trains on the labels and the split in its moments.parquet."""

import shutil

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import clickheat
from clickheat import ClickheatError
from clickheat.core.configuration import DatasetConfig
from clickheat.data.shards import shards
from clickheat.dataset.loader import load_dataset
from clickheat.tasks.outcome_task import OutcomeTask

KEYS = ["user", "time"]


@pytest.fixture(scope="module")
def directories(shop_events, amount_case, date_label_case, tmp_path_factory):
    """Rendered directories by kind of task. The labels file of the last one is deleted."""
    root = tmp_path_factory.mktemp("rendered_labels")
    clickheat.render(shop_events, out=root / "conversion", moments="last", layout="classic")
    clickheat.render(amount_case.events, out=root / "amount", layout="classic", **amount_case.options)
    labels_path = shutil.copy(date_label_case.task_options["labels"], root / "labels.parquet")
    clickheat.render(date_label_case.events, out=root / "labels", labels=labels_path, count="clicks")
    labels_path.unlink()
    return {name: root / name for name in ("conversion", "amount", "labels")}


@pytest.fixture
def edit_directory(directories, tmp_path):
    """A function that copies a directory, applies `edit` to its moments, and returns the copy and its moments."""

    def edit_moments(name, edit):
        directory = shutil.copytree(directories[name], tmp_path / name, ignore=shutil.ignore_patterns("*.npy"))
        moments = edit(pl.read_parquet(directory / "moments.parquet"))
        moments.write_parquet(directory / "moments.parquet")
        return directory, moments

    return edit_moments


def test_directory_gives_the_same_dataset_as_its_events(outcome_case, tmp_path, caplog):
    heatmaps = clickheat.render(outcome_case.events, out=tmp_path / "maps", **outcome_case.options)
    expected = load_dataset(outcome_case.events, DatasetConfig.from_options(outcome_case.options)).examples
    actual = load_dataset(tmp_path / "maps").examples
    assert actual.encoder.task == expected.encoder.task
    assert_frame_equal(actual.moments.drop("session"), expected.moments.drop("session"), check_column_order=False)
    assert_frame_equal(heatmaps.table, expected.moments.select(*KEYS, "label", "split", "step", "label_time"))
    np.testing.assert_array_equal(heatmaps.values, actual.render_heatmaps())
    assert "moments.parquet" not in caplog.text


@pytest.mark.parametrize(
    ("case_name", "has_requested_moments"),
    [("amount_case", True), ("date_label_case", False), ("date_label_case", True)],
)
def test_render_from_a_sample_of_shards_labels_every_moment(request, monkeypatch, case_name, has_requested_moments):
    case = request.getfixturevalue(case_name)
    all_moments = clickheat.render(case.events, layout="classic", **case.options).table
    moments = all_moments.select(KEYS).sample(200, seed=0, shuffle=True) if has_requested_moments else None
    monkeypatch.setattr(OutcomeTask, "max_training_events", len(case.events) // 2)
    in_memory = clickheat.render(case.events, moments, **case.options)
    monkeypatch.setattr(shards, "MAX_IN_MEMORY_ROWS", 0)
    monkeypatch.setattr(shards, "ROWS_PER_SHARD", len(case.events) // 2)
    sharded = clickheat.render(case.events, moments, **case.options)

    order = in_memory.table.select(KEYS).join(sharded.table.with_row_index(), KEYS, maintain_order="left")["index"]
    assert_frame_equal(sharded.table[order], in_memory.table)
    np.testing.assert_array_equal(sharded.values[order.to_numpy()], in_memory.values)
    expected = all_moments if moments is None else moments.join(all_moments, KEYS)
    assert_frame_equal(sharded.table.drop("split"), expected.drop("split"), check_row_order=False)


@pytest.mark.parametrize("name", ["conversion", "amount", "labels"])
def test_training_uses_edited_labels_and_omits_deleted_rows(edit_directory, caplog, name):
    label = pl.col("label") * 100 + 1 if name == "amount" else ~pl.col("label")
    directory, moments = edit_directory(name, lambda moments: moments.gather_every(2).with_columns(label=label))
    examples = load_dataset(directory).examples
    assert_frame_equal(examples.moments.select(moments.columns), moments)
    assert f"{len(moments):,} of the {len(moments):,} labels" in caplog.text
    assert not examples.encoder.task.has_given_split
    if name == "amount":
        assert examples.objective.scale == pytest.approx(moments.filter(split="train")["label"].mean())


def test_item_signals_follow_edited_labels(directories, edit_directory):
    directory, _ = edit_directory("amount", lambda moments: moments.with_columns(label=(pl.col("label") == 0) * 1.0))
    original_counts = load_dataset(directories["amount"]).examples.item_stats.label_counts.table
    edited_counts = load_dataset(directory).examples.item_stats.label_counts.table
    assert edited_counts["count"].equals(original_counts["count"])
    assert not edited_counts["positive"].equals(original_counts["positive"])


@pytest.mark.parametrize("name", ["conversion", "amount", "labels"])
def test_edited_split_is_used_and_its_test_rows_are_not_refitted(edit_directory, name):
    split = (pl.int_range(pl.len()) % 4).replace_strict([0, 1, 2, 3], ["train", "valid", "test", "unused"])
    directory, moments = edit_directory(name, lambda moments: moments.with_columns(split=split))
    dataset = load_dataset(directory)
    assert dataset.held_out.keys.equals(moments.filter(split="test").select(KEYS))
    assert dataset.refit_examples.keys.equals(moments.filter(pl.col("split").is_in(["train", "valid"])).select(KEYS))


@pytest.mark.parametrize("name", ["conversion", "labels"])
def test_file_saved_by_pandas_with_other_types_gives_the_same_moments(directories, edit_directory, caplog, name):
    directory, _ = edit_directory(name, lambda moments: moments)
    frame = pd.read_parquet(directory / "moments.parquet").astype({"label": float, "split": str, "user": "category"})
    frame["time"] = frame["time"].dt.tz_convert("Asia/Tokyo").dt.as_unit("ns")
    pd.concat([frame[::-1], frame.head()]).to_parquet(directory / "moments.parquet")
    assert_frame_equal(load_dataset(directory).examples.moments, load_dataset(directories[name]).examples.moments)
    assert "moments.parquet" not in caplog.text


@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [
        ("conversion", lambda moments: moments.with_columns(pl.col("label").shift()), "row 1 is empty"),
        ("conversion", lambda moments: moments.with_columns(label=pl.lit("maybe")), "has 'maybe'"),
        ("conversion", lambda moments: moments.with_columns(pl.col("label") * 9.5), r"'9\.5'.* predicts classes"),
        ("conversion", lambda moments: moments.with_columns(pl.col("user") + "?"), "not moments of its task"),
        ("amount", lambda moments: moments.with_columns(pl.col("label") > 0), "predicts amounts"),
        ("labels", lambda moments: pl.concat([moments, moments.with_columns(~pl.col("label"))]), "conflicting rows"),
        ("labels", lambda moments: moments.with_columns(split=pl.lit("later")), "train, valid or test"),
        ("labels", lambda moments: moments.with_columns(label=True), "edited labels .* only one class"),
        ("labels", lambda moments: moments.drop("label"), "no column 'label'"),
    ],
)
def test_invalid_edit_is_refused(edit_directory, name, edit, cause):
    directory, _ = edit_directory(name, edit)
    with pytest.raises(ClickheatError, match=cause):
        load_dataset(directory)


def test_task_options_are_accepted_only_if_they_match_the_directory(directories, amount_case, date_label_case):
    load_dataset(directories["amount"], DatasetConfig.from_options(amount_case.options))
    load_dataset(directories["labels"], DatasetConfig.from_options(date_label_case.options))
    for directory in directories.values():
        with pytest.raises(ClickheatError, match="Omit --labels and edit that file"):
            clickheat.train(directory, labels=date_label_case.labels.with_columns(~pl.col("label")))
        with pytest.raises(ClickheatError, match=r"this needs --target none\(\*\)\. Render it again"):
            clickheat.train(directory, target="none(*)")


def test_run_from_a_directory_scores_its_events_and_the_export_equally(directories, date_label_case, tmp_path):
    clickheat.train(directories["labels"], "logistic", out=tmp_path / "run")
    run = clickheat.load(tmp_path / "run")
    assert run.task.name == "labels"
    assert_frame_equal(run.score_table(directories["labels"]), run.score_table(date_label_case.events))


def test_horizon_longer_than_the_events_is_refused(course_events):
    with pytest.raises(ClickheatError, match=r"No moment has a label.* horizon of 90d"):
        clickheat.render(course_events, target="none(*)", horizon="90d")
