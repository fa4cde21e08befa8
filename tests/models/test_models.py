"""The contract of every model: it is deterministic, survives a reload, and ignores events after the moment."""

import subprocess
import sys
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import clickheat
from clickheat.core.configuration import DatasetConfig
from clickheat.dataset.loader import load_dataset
from clickheat.dataset.sampling import sample_by_importance
from clickheat.training.fit import BLEND_COMPONENT_NAMES, DEFAULT_MODEL_NAMES, fit_models


@pytest.fixture(scope="module")
def training_end_time(shop_events):
    return shop_events["time"].quantile(0.8, "lower")


@pytest.fixture(scope="module")
def runs(shop_events, training_end_time):
    """A run of each default model, by name. `cnn` and `xgb` are taken from the blend, to avoid fitting them twice."""
    training_events = shop_events.filter(pl.col("time") <= training_end_time)
    model_names = [name for name in DEFAULT_MODEL_NAMES if name not in BLEND_COMPONENT_NAMES]
    hyperparameters = clickheat.Hyperparameters(min_steps=20, max_rounds=30)
    runs = {name: clickheat.train(training_events, name, hyperparameters=hyperparameters) for name in model_names}
    blend_run = runs["blend"]
    for component in (blend_run.model.network, blend_run.model.trees):
        runs[component.name] = replace(blend_run, model=component)
    return runs


@pytest.fixture(scope="module")
def future_moments(shop_events, training_end_time):
    return shop_events.filter(pl.col("time") > training_end_time).select("user", "time").unique().sort("time", "user")


def compute_outputs(runs, events, moments):
    """Return the heatmaps of `moments`, and their probabilities with shape (runs, moments)."""
    examples = runs["cnn"].load_examples(events, moments)
    return examples.render_heatmaps(), np.array([run.predict(examples) for run in runs.values()])


def assert_outputs_equal(actual, expected):
    actual_heatmaps, actual_probabilities = actual
    expected_heatmaps, expected_probabilities = expected
    np.testing.assert_array_equal(actual_heatmaps, expected_heatmaps)
    np.testing.assert_allclose(actual_probabilities, expected_probabilities, atol=1e-6)


def list_modules_imported_by_scoring(run, events_path, run_directory):
    """Save `run`, score `events_path` with it in a new process, and return the modules of that process."""
    run.save(run_directory)
    code = "import sys, clickheat; clickheat.load(sys.argv[1]).score_table(sys.argv[2]); print(*sys.modules)"
    command = [sys.executable, "-c", code, run_directory, events_path]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


@pytest.mark.parametrize("model_name", DEFAULT_MODEL_NAMES)
def test_scores_are_equal_after_reload(runs, model_name, shop_events, tmp_path):
    scores = runs[model_name].score(shop_events)
    assert len(scores) == shop_events["user"].n_unique()
    assert scores["probability"].between(0, 1).all()
    runs[model_name].save(tmp_path / "run")
    np.testing.assert_allclose(
        clickheat.load(tmp_path / "run").score(shop_events)["probability"], scores["probability"]
    )


@settings(max_examples=15)
@given(st.data())
def test_future_events_do_not_change_heatmap_or_scores(runs, shop_events, future_moments, data):
    moment = future_moments[data.draw(st.integers(0, len(future_moments) - 1))]
    event_name = data.draw(st.sampled_from(["purchase", "add_to_cart", "never seen"]))
    max_delay = timedelta(microseconds=data.draw(st.integers(1, 10**11)))
    is_future = pl.col("time") > moment["time"][0]
    past_events = shop_events.filter(~is_future)
    modified_future_events = shop_events.filter(is_future).with_columns(
        user=pl.lit(moment["user"][0]),
        event=pl.lit(event_name).cast(shop_events["event"].dtype, strict=False),
        time=pl.col("time").clip(upper_bound=moment["time"][0] + max_delay),
    )
    expected = compute_outputs(runs, shop_events, moment)
    assert_outputs_equal(compute_outputs(runs, past_events, moment), expected)
    assert_outputs_equal(compute_outputs(runs, pl.concat([past_events, modified_future_events]), moment), expected)


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_outputs_are_independent_of_file_and_row_order(runs, shop_events, future_moments, tmp_path_factory, seed):
    tied_events = shop_events.with_columns(pl.col("time").dt.truncate("2m"))
    shuffled_events = tied_events.sample(fraction=1, shuffle=True, seed=seed)
    paths = []
    for chunk in shuffled_events.iter_slices(len(shop_events) // 3 + 1):
        path = tmp_path_factory.mktemp("chunk") / "events.parquet"
        chunk.write_parquet(path)
        paths.append(path)
    expected = compute_outputs(runs, tied_events, future_moments)
    assert_outputs_equal(compute_outputs(runs, paths[::-1], future_moments), expected)


@settings(max_examples=5)
@given(st.lists(st.integers(0, 500), min_size=1, max_size=20))
def test_outputs_are_independent_of_batch_composition(runs, shop_events, future_moments, row_indices):
    heatmaps, probabilities = compute_outputs(runs, shop_events, future_moments[:501])
    expected = (heatmaps[row_indices], probabilities[:, row_indices])
    assert_outputs_equal(compute_outputs(runs, shop_events, future_moments[row_indices]), expected)


def test_unknown_users_and_event_names_are_scored(runs, training_end_time):
    events = pl.DataFrame({"user": ["new"], "time": [training_end_time], "event": ["never seen"]})
    times = [training_end_time, training_end_time, training_end_time - timedelta(days=1)]
    moments = pl.DataFrame({"user": ["new", "nobody", "new"], "time": times})
    for run in runs.values():
        probabilities = run.score(events, at=moments)["probability"]
        assert probabilities.between(1e-6, 0.5).all()
        assert probabilities[1] == probabilities[2] == run.cold_start_rate


def test_missing_categories_are_filled_from_item_catalog(runs, shop_events, training_end_time, future_moments):
    training_items = shop_events.filter(pl.col("time") <= training_end_time)["item"].drop_nulls().implode()
    events = shop_events.filter(pl.col("item").is_null() | pl.col("item").is_in(training_items))
    expected = compute_outputs(runs, events, future_moments)
    assert_outputs_equal(compute_outputs(runs, events.drop("category"), future_moments), expected)

    partly_categorized_events = events.with_columns(pl.when(pl.int_range(pl.len()) % 3 == 0).then("category"))
    assert_outputs_equal(compute_outputs(runs, partly_categorized_events, future_moments), expected)

    recategorized_heatmaps, _ = compute_outputs(runs, events.with_columns(category=pl.lit("x")), future_moments)
    assert not np.array_equal(recategorized_heatmaps, expected[0])


def test_early_outlier_event_does_not_suppress_history_warning(runs, shop_events, training_end_time, caplog):
    is_recent = pl.col("time").is_between(training_end_time, training_end_time + timedelta(days=2))
    recent_events = pl.concat([shop_events.filter(is_recent)] * 4)
    outlier_event = recent_events[:1].with_columns(pl.col("time") - timedelta(days=400))
    runs["xgb"].score(pl.concat([recent_events, outlier_event]))
    assert "days of history" in caplog.text


def test_score_warns_when_history_is_shorter_than_in_training(runs, shop_events, training_end_time, caplog):
    runs["xgb"].score(shop_events)
    assert "history" not in caplog.text
    is_recent = pl.col("time").is_between(training_end_time, training_end_time + timedelta(days=2))
    runs["xgb"].score(shop_events.filter(is_recent))
    assert "days of history" in caplog.text


def test_seed_determines_trained_network(shop_events):
    def train_and_score(events, seed):
        return clickheat.train(events, "cnn", seed=seed, epochs=0.1).score(shop_events)["probability"].to_numpy()

    probabilities = train_and_score(shop_events, 1)
    np.testing.assert_array_equal(probabilities, train_and_score(shop_events.reverse(), 1))
    assert not np.allclose(probabilities, train_and_score(shop_events, 2))


def test_scoring_network_does_not_import_training_dependencies(runs, shop_file, tmp_path):
    module_names = list_modules_imported_by_scoring(runs["cnn"], shop_file, tmp_path / "run")
    assert "onnxruntime" in module_names
    assert not {"torch", "pandas", "sklearn", "xgboost", "clickheat.training"} & module_names


@pytest.mark.parametrize("column_count", [1, 2, 7, 20])
def test_initial_tower_pools_select_latest_column_and_partition_all_columns(column_count):
    from clickheat.models.networks.compact import Tower

    config = SimpleNamespace(row_count=3, channel_count=4)
    pool_weights = Tower(config, column_count).pool.detach().numpy()
    assert pool_weights[0].tolist() == [1] + [0] * (column_count - 1)
    np.testing.assert_allclose(pool_weights.sum(1), 1, rtol=1e-6)
    assert ((pool_weights[1:] > 0).sum(0) == 1).all()


def test_onnx_graphs_contain_no_source_paths(runs):
    assert not any(b".py" in graph for graph in runs["cnn"].model.graphs)


@pytest.mark.parametrize(("min_conversion_count", "is_warm_start"), [(10, True), (10_000, False)])
def test_refit_preserves_original_model_and_warm_starts_above_threshold(
    shop_events, min_conversion_count, is_warm_start
):
    dataset = load_dataset(shop_events, DatasetConfig.from_options({"epochs": 0.2}), with_test_split=False)
    examples = dataset.examples
    hyperparameters = clickheat.Hyperparameters(members=1, min_conversions_for_warm_start=min_conversion_count)
    trainer_result = fit_models(dataset, ["cnn"], hyperparameters)["cnn"].trainer_result
    original_logits = trainer_result.model.predict_logits(examples)

    refitted_model = trainer_result.refit(examples.take_rows(np.flatnonzero(examples.label)[::5]))
    np.testing.assert_array_equal(trainer_result.model.predict_logits(examples), original_logits)
    correlation = np.corrcoef(refitted_model.predict_logits(examples), original_logits)[0, 1]
    assert (correlation > 0.95) == is_warm_start


def test_importance_sample_preserves_weighted_conversion_rate():
    rng = np.random.default_rng(0)
    cart_mask = rng.random(200_000) < 0.05
    labels = rng.random(200_000) < np.where(cart_mask, 0.3, 0.01)
    steps = rng.integers(9, size=200_000)
    moments = pl.DataFrame({"label": labels, "carted": cart_mask, "step": steps, "returning": False})
    sample_indices, weights = sample_by_importance(moments, np.ones(len(moments)), 20_000, rng)
    assert len(sample_indices) == pytest.approx(20_000, rel=0.05)
    assert labels[sample_indices].sum() == labels.sum()
    assert np.average(labels[sample_indices], weights=weights) == pytest.approx(labels.mean(), rel=0.05)
