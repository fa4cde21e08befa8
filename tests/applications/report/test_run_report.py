import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest

import clickheat
from clickheat.api import pipeline
from clickheat.applications.explanations.diagnostics import compute_diagnostics
from clickheat.applications.explanations.gains import BASELINE_RULES, TARGETED_FRACTIONS, GainsCurves
from clickheat.applications.report import style
from clickheat.applications.report.run_report import (
    describe_gains_comparison,
    describe_skill_comparison,
    write_run_report,
)
from clickheat.core.configuration import DatasetConfig
from clickheat.data.validation.input_summary import build_input_summary
from clickheat.dataset.loader import open_loader
from clickheat.inference.build import build_run

FAST_HYPERPARAMETERS = clickheat.Hyperparameters(members=1, min_steps=20, max_rounds=30)
MARKUP_EVENT_NAME = "<script>alert(1)</script> $\\oops{$"
MARKUP_USER_PREFIX = "=<b>$^^$"

# Sets the page title to the count of decoded images, and whether the page fits the window's width.
LAYOUT_PROBE_SCRIPT = """<script>onload = () => document.title = JSON.stringify([
  [...document.images].filter(image => image.naturalWidth > 300).length,
  document.documentElement.scrollWidth <= innerWidth
])</script>"""
CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--dump-dom",
    "--window-size=500,900",
]


class ParsedPage(HTMLParser):
    """The start tags and the text content of an HTML document."""

    def __init__(self, html):
        super().__init__()
        self.elements = []
        self.text = ""
        self.feed(html)

    @classmethod
    def from_file(cls, path):
        return cls(path.read_text(encoding="utf-8"))

    @property
    def tag_names(self):
        return {tag for tag, _ in self.elements}

    def get_attribute_values(self, name):
        return [attributes[name] for _, attributes in self.elements if name in attributes]

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


class DemoOutput(NamedTuple):
    """The run directory of `clickheat.demo`, the runs passed to `compute_diagnostics`, and the encoded figures."""

    directory: Path
    diagnosed_runs: list
    figures: list


def record_first_arguments(monkeypatch, module, function_name):
    """Patch a function of `module`, and return a list that receives the first argument of each call."""
    original_function = getattr(module, function_name)
    first_arguments = []

    def record_call(first_argument, *remaining_arguments):
        first_arguments.append(first_argument)
        return original_function(first_argument, *remaining_arguments)

    monkeypatch.setattr(module, function_name, record_call)
    return first_arguments


def run_fast_pipeline(events, output_directory, config, _hyperparameters, **options):
    return pipeline.run_pipeline(events, output_directory, config, FAST_HYPERPARAMETERS, **options)


@pytest.fixture(scope="module")
def markup_events(shop_events):
    """Events whose names and user ids contain HTML, mathtext and spreadsheet formula syntax."""
    return shop_events.with_columns(
        pl.col("event").replace("product_view", MARKUP_EVENT_NAME), user=MARKUP_USER_PREFIX + pl.col("user")
    )


@pytest.fixture(scope="module")
def demo_output(markup_events, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("report") / "run"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("clickheat.api.demo.simulate_events", lambda seed: markup_events)
        monkeypatch.setattr("clickheat.api.demo.run_pipeline", run_fast_pipeline)
        diagnosed_runs = record_first_arguments(monkeypatch, pipeline, "compute_diagnostics")
        figures = record_first_arguments(monkeypatch, style, "encode_png")
        clickheat.demo(run_directory)
    return DemoOutput(run_directory, diagnosed_runs, figures)


@pytest.fixture(scope="module")
def report_html(demo_output):
    return (demo_output.directory / "report.html").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def report_axes(demo_output):
    return [axes for figure in demo_output.figures for axes in figure.axes]


def test_embed_uses_daily_network_by_default(demo_output, markup_events):
    run_directory = demo_output.directory
    moments = markup_events.select("user", "time").tail(5)
    daily_embeddings = clickheat.load(run_directory / "daily").embed(markup_events, moments)
    click_embeddings = clickheat.load(run_directory).embed(markup_events, moments)
    assert clickheat.embed(run_directory, markup_events, moments).equals(daily_embeddings)
    assert clickheat.embed(run_directory, markup_events, moments, moments="click").equals(click_embeddings)
    embedder = clickheat.HeatmapEmbedder(run_directory, markup_events)
    np.testing.assert_array_equal(embedder.fit_transform(moments), daily_embeddings.iloc[:, 2:])


def test_report_includes_churn_and_revenue_metrics(report_html):
    assert "Churn: ROC-AUC" in report_html
    assert "Revenue: skill" in report_html


def test_overview_matches_output_files_and_has_no_technical_terms(demo_output, report_html):
    overview_html = report_html[report_html.index("<main>") : report_html.index("<nav>")]
    overview = " ".join(ParsedPage(overview_html).text.split())
    assert not re.search(r"(?i)\b(skill|auc|rfm|cnn|xgb|blend|moments?|calibrat\w+|interval)\b", overview)

    audience = pl.read_csv(demo_output.directory / "audience.csv")
    user_count, buyer_count = re.search(r"([\d,]+) people, of whom about ([\d.]+)", overview).groups()
    assert user_count == f"{len(audience):,}"
    assert float(buyer_count) == pytest.approx(audience["probability"].sum(), abs=0.5)
    assert "Nothing stands out" in overview
    assert pl.read_csv(demo_output.directory / "findings.csv").is_empty()
    assert "% of all buyers" in overview
    assert "best plain rule" in overview


def test_sections_are_ordered_and_show_saved_metrics(demo_output, report_html):
    page = ParsedPage(report_html)
    metrics = clickheat.load(demo_output.directory).held_out.metrics
    assert " ".join(page.get_attribute_values("id")) == (
        "found contact trust findings gains forecasts models verdict calibration quality signals losses segments data"
    )
    assert page.text.index("simulated shop") < page.text.index(describe_skill_comparison(metrics, "blend"))
    for model_name, scores in metrics.items():
        assert f"{model_name}{scores['skill']:.3f}{scores['roc_auc']:.3f}{scores['pr_auc']:.3f}" in page.text


def test_diagnostics_use_model_before_refit(demo_output):
    (diagnosed_run,) = demo_output.diagnosed_runs
    assert diagnosed_run.fingerprint != clickheat.load(demo_output.directory).fingerprint


@pytest.mark.parametrize(
    ("lower_bound", "upper_bound", "expected_rfm_phrase", "expected_cnn_phrase"),
    [
        (0.01, 0.02, "is clearly better", "clearly adds"),
        (-0.01, 0.02, "is not clearly different", "makes no clear difference"),
        (-0.02, -0.01, "is clearly worse", "clearly does harm"),
    ],
)
def test_skill_comparison_claims_difference_only_if_interval_excludes_zero(
    lower_bound, upper_bound, expected_rfm_phrase, expected_cnn_phrase
):
    skill_leads = {name: {"low": lower_bound, "high": upper_bound} for name in ("base-rate", "xgb-rfm", "xgb")}
    metrics = {name: {"skill": 0.2, "skill_lead": skill_leads} for name in ("blend", *skill_leads)}
    sentence = describe_skill_comparison(metrics, "blend")
    assert expected_rfm_phrase in sentence
    assert expected_cnn_phrase in sentence
    assert ("constant guess" in sentence) == (lower_bound < 0)


@pytest.mark.parametrize(
    ("model_recall", "buyer_count", "expected_phrase"),
    [(0.6, 500, "clearly more than"), (0.6, 20, "too close to tell from"), (0.2, 500, "clearly fewer than")],
)
def test_gains_comparison_claims_difference_only_if_significant(model_recall, buyer_count, expected_phrase):
    rule_recalls = dict(zip(BASELINE_RULES, (0.1, 0.4, 0.3), strict=True))
    recalls = {"blend": model_recall, **rule_recalls}
    curves = {name: np.full_like(TARGETED_FRACTIONS, recall) for name, recall in recalls.items()}
    sentence = describe_gains_comparison(GainsCurves(curves, buyer_count), "")
    assert f"{expected_phrase} the 40% of the best plain rule, “most recent first”" in sentence
    assert ("rough" in sentence) == (buyer_count == 20)


@pytest.mark.usefixtures("disabled_png_encoding")
def test_report_without_audience_shows_warnings_and_redacts_addresses(shop_events, tmp_path):
    is_fifth_row = pl.int_range(pl.len()) % 5 == 0
    events = shop_events.with_columns(
        pl.col("event").replace("wishlist", "ping 198.51.100.7"),
        user=pl.when(is_fifth_row).then(pl.lit("203.0.113.9")).otherwise(pl.col("user") + "@example.com"),
    )
    with open_loader(events, DatasetConfig()) as loader:
        dataset = loader.load_dataset(with_test_split=True)
        input_summary = build_input_summary(loader.sampler.validated.validator)
    run = build_run(dataset, ["logistic"], selected_model="logistic", refit=False).final_run
    write_run_report(
        tmp_path / "report.html",
        held_out=run.held_out,
        renderer=run.encoder.renderer,
        task=run.task,
        diagnostics=compute_diagnostics(run, dataset.held_out),
        profiles=None,
        input_summary=input_summary,
        warnings=[],
    )
    text = ParsedPage.from_file(tmp_path / "report.html").text
    assert "than a constant guess" in text
    assert "Whom to contact" not in text
    assert text.index("user ids are e-mail addresses") < text.index("Gains")
    assert not re.search(r"203\.0\.113|198\.51\.100|example\.com", text)


def test_report_is_self_contained_and_escapes_input_text(report_html):
    page = ParsedPage(report_html)
    assert MARKUP_EVENT_NAME in page.text
    assert "script" not in page.tag_names
    urls = page.get_attribute_values("src") + page.get_attribute_values("href")
    assert all(url.startswith(("data:", "#")) for url in urls)
    assert all(attributes["alt"] for tag, attributes in page.elements if tag == "img")


def test_line_charts_have_axis_labels_with_units(report_axes):
    line_charts = [axes for axes in report_axes if axes.lines]
    assert len(line_charts) == 7
    assert all(axes.get_xlabel() and "(" in axes.get_ylabel() for axes in line_charts)


def test_gains_charts_include_baseline_rules(report_axes):
    labels_by_title = {axes.get_title("left"): [line.get_label() for line in axes.lines] for axes in report_axes}
    assert labels_by_title["Tonight's list"] == ["blend", *BASELINE_RULES, "at random"]
    assert labels_by_title["During a visit, before any cart"] == ["blend", *BASELINE_RULES, "at random"]


def test_cluster_reuses_report_segments_and_escapes_user_ids(demo_output, report_html, markup_events, tmp_path):
    segments_path = demo_output.directory / "segments.json"
    original_content = segments_path.read_bytes()
    output_directory = tmp_path / "out"
    members = clickheat.cluster(demo_output.directory, markup_events, output_directory)
    assert segments_path.read_bytes() == original_content
    for member_count in members["segment"].value_counts():
        assert f"{member_count:,} visitors (" in report_html
    assert pl.read_csv(output_directory / "segments.csv")["user"].str.starts_with(f"'{MARKUP_USER_PREFIX}").all()
    assert "script" not in ParsedPage.from_file(output_directory / "segments.html").tag_names


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_browser_decodes_all_images_without_horizontal_overflow(report_html, tmp_path):
    page_path = tmp_path / "report.html"
    # The script must precede the Content-Security-Policy element, which blocks subsequent scripts.
    page_path.write_text(report_html.replace("<head>", f"<head>{LAYOUT_PROBE_SCRIPT}"), encoding="utf-8")
    command = ["chromium", *CHROMIUM_FLAGS, f"--user-data-dir={tmp_path}/profile"]
    if os.geteuid() == 0:
        command.append("--no-sandbox")
    process = subprocess.run([*command, page_path.as_uri()], capture_output=True, text=True, timeout=120, check=True)
    assert re.search("<title>(.*)</title>", process.stdout)[1] == f"[{report_html.count('<img')},true]"


@pytest.mark.usefixtures("disabled_png_encoding")
def test_report_shows_injected_finding_and_last_moments_warning(shop_events, tmp_path):
    is_desktop_purchase = (pl.col("event") == "purchase") & (pl.col("device") == "desktop")
    run_directory = tmp_path / "run"
    events = shop_events.filter(~is_desktop_purchase)
    clickheat.run(
        events, run_directory, moments="last", layout="classic", epochs=0.2, hyperparameters=FAST_HYPERPARAMETERS
    )
    text = ParsedPage.from_file(run_directory / "report.html").text
    assert "use hindsight" in text
    assert "simulated shop" not in text
    findings = pl.read_csv(run_directory / "findings.csv")
    assert findings.select("subject", "orders").rows() == [("device = desktop", 0)]
    assert "Sessions with device = desktop made 0 of an expected" in text
