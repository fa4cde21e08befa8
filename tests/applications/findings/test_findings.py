from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest

from clickheat.applications.findings.detection import find_shortfalls
from clickheat.applications.findings.funnel import build_funnel
from clickheat.applications.findings.order_model import ExpectedOrderModel
from clickheat.applications.report.page import TEMPLATES
from clickheat.core.files import write_table
from clickheat.data.ingest.reader import read
from clickheat.data.simulator.shop import simulate_events
from clickheat.data.timeline.days import to_microseconds
from clickheat.dataset.user_sampling import SamplingRates

IS_PURCHASE = pl.col("event") == "purchase"
IS_TABLET = pl.col("device") == "tablet"
HAS_EVEN_USER_ID = pl.col("user").str.slice(1).cast(int) % 2 == 0
CUTOFF_TIME = datetime(2024, 3, 31, tzinfo=UTC)


@pytest.fixture(scope="module")
def baseline_events():
    """Return a simulated shop without a failure."""
    return simulate_events(users=6000, seed=0)


@pytest.fixture(scope="module")
def tablet_failure_events(baseline_events):
    """Return `baseline_events` without the purchases on tablets."""
    return remove_events(baseline_events, IS_PURCHASE & IS_TABLET)


@pytest.fixture(scope="module")
def tablet_findings(tablet_failure_events):
    return find_shortfalls(read(tablet_failure_events))


def remove_events(events, predicate):
    return events.filter(~predicate.fill_null(False))


def find_subjects(events, **options):
    return find_shortfalls(read(events), **options).table["subject"].to_list()


def build_checkout_step(events):
    return build_funnel(read(events), SamplingRates()).steps[-1]


def render_html(findings):
    """Render the report's list and table of `findings`, with normalized whitespace."""
    macros = TEMPLATES.get_template("findings.html").module
    html = f"{macros.list_findings(findings)} {macros.tabulate_findings(findings)}"
    return " ".join(html.split())


def test_shop_without_failure_writes_header_only_csv(baseline_events, tmp_path):
    findings = find_shortfalls(read(baseline_events))
    write_table(findings.table, tmp_path / "findings.csv")
    assert (tmp_path / "findings.csv").read_text() == "kind,subject,sessions,orders,expected_orders,value_at_stake\n"
    assert findings.tested_group_count > 1000
    assert "Nothing stands out" in render_html(findings)


def test_tablet_failure_yields_one_finding_that_estimates_removed_orders(
    baseline_events, tablet_failure_events, tablet_findings
):
    (finding,) = tablet_findings.shortfalls
    assert finding.kind == "device at checkout"
    assert finding.subject == "device = tablet"
    assert finding.orders == 0
    removed_order_count = len(baseline_events) - len(tablet_failure_events)
    assert finding.expected_orders == pytest.approx(removed_order_count, rel=0.25)
    mean_order_value = tablet_failure_events.filter(IS_PURCHASE)["value"].mean()
    assert finding.value_at_stake == pytest.approx(finding.expected_orders * mean_order_value, abs=0.01)
    assert finding.sessions > baseline_events.filter(IS_TABLET)["user"].n_unique()


def test_failure_in_majority_group_does_not_bias_expected_orders(baseline_events):
    failure_events = remove_events(baseline_events, IS_PURCHASE & (pl.col("device") == "mobile"))
    (finding,) = find_shortfalls(read(failure_events)).shortfalls
    assert finding.expected_orders == pytest.approx(len(baseline_events) - len(failure_events), rel=0.15)


@pytest.mark.parametrize(
    ("removal_predicate", "expected_kind", "expected_subject_prefix"),
    [
        pytest.param(
            IS_PURCHASE & (pl.col("category") == "toys"),
            "category at checkout",
            "category = toys",
            id="category",
        ),
        pytest.param(
            IS_PURCHASE & (pl.col("device") == "desktop") & HAS_EVEN_USER_ID,
            "device at checkout",
            "device = desktop",
            id="half_of_group",
        ),
        pytest.param(
            IS_PURCHASE & (pl.col("country") == "GB") & (pl.col("time") > CUTOFF_TIME),
            "country and day at checkout",
            "country = GB and day >= 2024-0",
            id="day_range",
        ),
        pytest.param(
            pl.col("event").is_in(["checkout", "purchase"]) & IS_TABLET,
            "device at cart",
            "device = tablet",
            id="unreachable_checkout",
        ),
    ],
)
def test_finding_identifies_group_and_step_of_injected_failure(
    baseline_events, removal_predicate, expected_kind, expected_subject_prefix
):
    (finding,) = find_shortfalls(read(remove_events(baseline_events, removal_predicate))).shortfalls
    assert finding.kind == expected_kind
    assert finding.subject.startswith(expected_subject_prefix)


def test_findings_are_sorted_by_value_and_duplicate_groups_are_merged(tablet_failure_events):
    events = remove_events(tablet_failure_events, IS_PURCHASE & (pl.col("country") == "GB"))
    events = events.with_columns(browser=pl.col("device"))
    first_subject, second_subject = find_subjects(events)
    assert first_subject == "country = GB"
    assert second_subject.endswith("= tablet")


def test_single_non_converting_user_yields_no_finding(baseline_events):
    converter_ids = baseline_events.filter(IS_PURCHASE)["user"].head(60)
    non_purchase_events = baseline_events.filter(pl.col("user").is_in(converter_ids.implode()), ~IS_PURCHASE)
    bot_events = non_purchase_events.with_columns(user=pl.lit("robot"), country=pl.lit("AQ"))
    assert find_subjects(pl.concat([baseline_events, bot_events])) == []


def test_weighted_sample_approximates_unsampled_finding():
    events = read(remove_events(simulate_events(users=40_000, seed=1), IS_PURCHASE & IS_TABLET))
    rates = SamplingRates(converter_rate=0.6, non_converter_rate=0.3)
    sampled_events = replace(events, table=rates.sample_events(events))
    (unsampled_finding,) = find_shortfalls(events).shortfalls
    (sampled_finding,) = find_shortfalls(sampled_events, rates).shortfalls
    assert sampled_finding.subject == unsampled_finding.subject
    assert sampled_finding.sessions == pytest.approx(unsampled_finding.sessions, rel=0.2)
    assert sampled_finding.value_at_stake == pytest.approx(unsampled_finding.value_at_stake, rel=0.2)


def test_after_time_restricts_findings_to_later_sessions(baseline_events, tablet_failure_events, tablet_findings):
    cutoff_time_us = to_microseconds(CUTOFF_TIME)
    (finding,) = find_shortfalls(read(tablet_failure_events), after_time_us=cutoff_time_us).shortfalls
    assert finding.subject == "device = tablet"
    assert finding.sessions < 0.7 * tablet_findings.shortfalls[0].sessions

    earlier_failure_events = remove_events(baseline_events, IS_PURCHASE & IS_TABLET & (pl.col("time") < CUTOFF_TIME))
    assert find_subjects(earlier_failure_events, after_time_us=cutoff_time_us) == []

    later_failure_events = remove_events(baseline_events, IS_PURCHASE & (pl.col("time") > CUTOFF_TIME))
    assert find_subjects(later_failure_events, after_time_us=cutoff_time_us) == ["day >= 2024-03-31"]


def test_user_labels_do_not_affect_same_user_probabilities(baseline_events):
    step = build_checkout_step(baseline_events)
    user_mask = step.user_index == step.user_index[0]
    flipped_step = replace(step, order_mask=step.order_mask ^ user_mask)
    baseline_mask = np.ones(len(step.session_index), bool)
    original_probabilities = ExpectedOrderModel(step).predict_probabilities(baseline_mask)
    flipped_probabilities = ExpectedOrderModel(flipped_step).predict_probabilities(baseline_mask)
    np.testing.assert_allclose(flipped_probabilities[user_mask], original_probabilities[user_mask])
    assert not np.allclose(flipped_probabilities, original_probabilities)


def test_removing_purchases_does_not_change_checkout_features(baseline_events, tablet_failure_events):
    # The gap is measured from the previous session's last event, which can be a purchase.
    baseline_features = build_checkout_step(baseline_events).behavior_features.drop("session_gap_hours")
    failure_features = build_checkout_step(tablet_failure_events).behavior_features.drop("session_gap_hours")
    assert baseline_features.equals(failure_features)


def test_findings_are_independent_of_row_order(tablet_failure_events, tablet_findings):
    shuffled_events = tablet_failure_events.sample(fraction=1, shuffle=True, seed=0)
    assert find_shortfalls(read(shuffled_events)) == tablet_findings


def test_value_at_stake_equals_missing_order_count_without_value_column(tablet_failure_events):
    findings = find_shortfalls(read(tablet_failure_events.drop("value")))
    assert findings.shortfalls[0].value_at_stake == findings.shortfalls[0].expected_orders
    assert "orders at stake" in render_html(findings)


def test_subject_is_html_escaped_in_report(tablet_failure_events):
    device_name = "<script>=1+1</script>"
    events = tablet_failure_events.with_columns(pl.col("device").replace("tablet", device_name))
    findings = find_shortfalls(read(events))
    assert findings.shortfalls[0].subject == f"device = {device_name}"
    html = render_html(findings)
    assert "<script>" not in html
    assert "&lt;script&gt;" in html


@pytest.mark.parametrize("row_count", [1, 300])
def test_small_export_reports_insufficient_orders(baseline_events, row_count):
    findings = find_shortfalls(read(baseline_events.head(row_count)))
    assert "too few orders" in render_html(findings)
