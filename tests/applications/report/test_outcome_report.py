"""`run` and its report for targets and label tables. The shared runs replace its training step."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from matplotlib.text import Text
from polars.testing import assert_frame_equal

import clickheat
from clickheat.api import pipeline
from clickheat.applications.explanations.outcome_diagnostics import compute_group_table, compute_rule_curves
from clickheat.applications.findings.detection import NO_SAMPLING
from clickheat.applications.report.outcome_report import format_question
from clickheat.core.durations import DAY
from clickheat.core.objectives import SquaredError
from clickheat.data.timeline.timeline import NEVER
from clickheat.inference.build import TrainingResult
from clickheat.tasks.target_task import TargetTask
from clickheat.tasks.targets import Target
from tests.applications.report.test_run_report import ParsedPage

SHOP_WORD_PATTERN = re.compile(
    r"\b(?:shop|visitor|buy|bought|purchas|convert|conversion|cart|checkout|order)\w*", re.IGNORECASE
)

pytestmark = pytest.mark.usefixtures("disabled_png_encoding")


@pytest.fixture
def run_case(monkeypatch, tmp_path):
    """A function that calls `clickheat.run` with the trained model of a case, and returns the report's HTML."""
    monkeypatch.setattr("clickheat.applications.explanations.diagnostics.SIGNAL_SAMPLE_SIZE", 40)

    def run(case):
        model = clickheat.load(case.run_directory)
        monkeypatch.setattr(pipeline, "build_run", lambda data, *_, **__: TrainingResult(model, model, data.held_out))
        clickheat.run(case.events_path, tmp_path / "run", **case.options)
        return (tmp_path / "run" / "report.html").read_text(encoding="utf-8")

    return run


def raise_runtime_error(*_arguments, **_keywords):
    raise RuntimeError("injected")


def test_report_has_every_section_and_no_shop_words(outcome_case, run_case, monkeypatch, tmp_path):
    figures = []
    monkeypatch.setattr("clickheat.applications.report.style.encode_png", lambda figure: figures.append(figure) or b"")
    html = run_case(outcome_case)
    page = ParsedPage(html[html.index("<main>") :])
    assert "The run has no" not in page.text
    assert re.match(r"\s*Predicting .+\s+The question\. For each user", page.text)
    assert {"gains", "models", "calibration", "signals", "losses", "segments"} <= set(page.get_attribute_values("id"))
    assert {link[1:] for link in page.get_attribute_values("href")} <= set(page.get_attribute_values("id"))
    assert not re.search(r"</h\d>\s*(<h2|</section|</main)|<tbody>\s*</tbody>", html)
    assert not re.search(r"\b(nan|None|inf)\b", page.text)

    figure_texts = [text.get_text() for figure in figures for text in figure.findobj(Text)]
    assert SHOP_WORD_PATTERN.findall(" ".join([page.text, *page.get_attribute_values("alt"), *figure_texts])) == []
    file_names = {path.name for path in (tmp_path / "run").iterdir()}
    assert {"scores.csv", "audience.csv", "segments.json"} <= file_names
    assert not {"daily", "last_sessions.csv", "findings.csv"} & file_names


def test_scores_file_equals_score_and_survives_other_failed_stages(amount_case, run_case, monkeypatch, tmp_path):
    for name in ("compute_outcome_diagnostics", "compute_explanations", "write_default_audience", "write_segments"):
        monkeypatch.setattr(pipeline, name, raise_runtime_error)
    with monkeypatch.context() as patch:
        patch.setattr("clickheat.data.shards.shards.MAX_IN_MEMORY_ROWS", 0)
        patch.setattr("clickheat.data.shards.shards.ROWS_PER_SHARD", 8000)
        page = ParsedPage(run_case(amount_case))
    assert page.text.count("failed with RuntimeError: injected") == 4
    assert {link[1:] for link in page.get_attribute_values("href")[1:]} == {"models", "data"}

    scores = pl.read_csv(tmp_path / "run" / "scores.csv", schema_overrides={"user": pl.String})
    expected_scores = clickheat.load(tmp_path / "run").score_table(amount_case.events_path)
    assert scores["prediction"].is_sorted(descending=True)
    assert_frame_equal(scores.drop("time").sort("user"), expected_scores.drop("time"), check_dtypes=False)


def test_model_is_saved_if_the_report_fails(churn_case, run_case, monkeypatch, tmp_path):
    for name in ("compute_explanations", "write_default_audience", "build_segment_profiles", "write_outcome_report"):
        monkeypatch.setattr(pipeline, name, raise_runtime_error)
    with pytest.raises(FileNotFoundError, match=r"report\.html"):
        run_case(churn_case)
    assert clickheat.load(tmp_path / "run").model.name == "blend"


@pytest.mark.parametrize("has_only_orders", [False, True])
def test_findings_need_events_before_the_orders(shop_events, tmp_path, has_only_orders):
    events = clickheat.read(shop_events)
    if has_only_orders:
        events = replace(events, table=events.filter_by_role("purchase"))
    dataset = SimpleNamespace(events=events, sampling_rates=NO_SAMPLING)
    findings = pipeline._write_any_findings(dataset, tmp_path)
    assert (findings is None) == has_only_orders
    assert (tmp_path / "findings.csv").exists() != has_only_orders


def test_question_names_the_eligible_users_and_the_horizon():
    task = TargetTask(target=Target.parse("first(subscribe)"), horizon=30 * DAY, lookback=14 * DAY)
    assert format_question(task) == (
        "For each user with an event in the last 14 days and without an earlier subscribe, "
        "what is the probability of a first subscribe within 30 days?"
    )


def test_rules_rank_in_their_better_direction():
    labels = np.arange(20) >= 16
    ages_us = np.append(np.arange(19), NEVER)
    curves = compute_rule_curves(labels, ages_us, event_counts=np.arange(20))
    assert list(curves) == ["least recent first", "most events first"]
    assert curves["least recent first"][[80, 160, 400]].tolist() == pytest.approx([1, 0.5, 0.2])


def test_group_with_constant_labels_has_means_and_no_metrics():
    labels = [0.0] * 10 + list(np.arange(-5.0, 5))
    predictions = pl.DataFrame({"user": range(20), "label": labels, "prediction": labels})
    table = compute_group_table(predictions, pl.Series(["a"] * 10 + ["b"] * 10), SquaredError())
    assert table.select("actual", "skill").rows() == [(0, None), (-0.5, 1)]
