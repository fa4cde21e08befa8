"""The HTML page of `evaluate --out`, and the evaluation of several campaigns in one call."""

import json
from html import unescape

import polars as pl
import pytest
from typer.testing import CliRunner

import clickheat
from clickheat.cli import app
from clickheat.data.simulator.shop import simulate_events
from tests.applications.campaigns.helpers import CUTOFF, append_events

HTML_INJECTION = "<img src=x onerror=alert(1)>"


def read_page(output_directory):
    return (output_directory / "report.html").read_text(encoding="utf-8")


def test_page_shows_weekly_metrics_and_escaped_new_findings(daily_run, tmp_path):
    events = simulate_events(users=8000, seed=1).with_columns(pl.col("device").replace("mobile", HTML_INJECTION))
    is_removed = (pl.col("device") == HTML_INJECTION) & (pl.col("event") == "purchase") & (pl.col("time") > CUTOFF)
    weekly_metrics = clickheat.evaluate(daily_run, events.filter(~is_removed), out=tmp_path / "week")

    html = read_page(tmp_path / "week")
    assert HTML_INJECTION not in html
    assert f"device = {HTML_INJECTION}" in unescape(html)
    assert "made 0 of an expected" in html
    assert all(line in unescape(html) for line in weekly_metrics.attrs["summary"].splitlines())
    assert all(f"<td>{skill:.3f}</td>" in html for skill in weekly_metrics["skill"])
    with pytest.raises(clickheat.ClickheatError, match="--force"):
        clickheat.evaluate(daily_run, events, out=tmp_path / "week")


def test_combined_evaluation_equals_separate_evaluations(daily_run, shop_events, tmp_path):
    first_path = str(tmp_path / "first.csv")
    second_path = str(tmp_path / "[b]<i>.csv")
    first_audience = clickheat.audience(
        daily_run, shop_events, day="2024-04-12", top="100%", control=0.4, out=first_path
    )
    clickheat.audience(daily_run, shop_events, day="2024-04-20", top="100%", control=0.4, out=second_path)
    extra_purchases = [(user_id, None, -1, "purchase") for user_id in first_audience["user"][:60]]
    events_path = tmp_path / "events.parquet"
    append_events(shop_events, *extra_purchases).write_parquet(events_path)

    arguments = ["evaluate", str(daily_run.directory), str(events_path), "--json", "--out", str(tmp_path / "week")]
    result = CliRunner().invoke(app, [*arguments, "--audience", first_path, "--audience", second_path])
    combined_uplift = pl.DataFrame(json.loads(result.stdout)["groups"])
    html = read_page(tmp_path / "week")
    for audience_path, expected_conclusion in ((first_path, "raised"), (second_path, "no clear")):
        uplift = clickheat.evaluate(daily_run, events_path, audience=audience_path)
        assert combined_uplift.filter(audience=audience_path).drop("audience").equals(pl.from_pandas(uplift))
        assert expected_conclusion in uplift.attrs["summary"]
        assert uplift.attrs["summary"] in html
        assert f"{100 * uplift['low'][2]:+.2f} to {100 * uplift['high'][2]:+.2f}" in html
    assert "<i>" not in html


def test_page_shows_uplift_without_events_after_training(daily_run, past_events, tmp_path):
    clickheat.audience(daily_run, past_events, day="2024-04-01", out=tmp_path / "list.csv")
    clickheat.evaluate(daily_run, past_events, audience=tmp_path / "list.csv", out=tmp_path / "week")
    html = read_page(tmp_path / "week")
    assert "no later events" in html
    assert "The campaign made no clear difference" in html
