"""The purchase rule study: mine each customer group's rules on the training period, then evaluate them.

In the output columns, "earlier" denotes the training period and "later" the test period.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial

import numpy as np
import polars as pl

from clickheat.applications.studies.rules.metrics import METRIC_SCHEMA, compute_rule_metrics, count_live_matches
from clickheat.applications.studies.rules.mining import RuleLimits, mine_rules
from clickheat.applications.studies.rules.sessions import (
    DEFAULT_GROUP_NAME,
    MIN_DURATION_SECONDS,
    MIN_PAGE_COUNT,
    CustomerGroups,
    compute_click_states,
    select_final_states,
    validate_group_categories,
)
from clickheat.applications.studies.rules.terms import ThresholdGrid, compute_quantile_grid
from clickheat.core.errors import ClickheatError
from clickheat.core.progress import log, show_progress
from clickheat.data.ingest.events import Events
from clickheat.data.ingest.side_tables import parse_time_option
from clickheat.data.shards.shards import PartitionLoader, Shards
from clickheat.data.validation.validated_events import validate_training_events
from clickheat.tasks.session_conversion import SessionConversion
from clickheat.tasks.split import split_by_time

HISTOGRAM_BIN_COUNT = 15
HISTOGRAM_QUANTILE = 0.95
OPTIONAL_FEATURES = ("source", "login", "cart")
RULE_SCHEMA = {"group": pl.String, **METRIC_SCHEMA, "shortfall": pl.String}


@dataclass(frozen=True, kw_only=True)
class GroupRules:
    """The session counts and the rules of one customer group."""

    name: str
    session_count: int
    conversion_count: int
    # The qualifying rules, by descending live confidence. The ranking includes the test period, so the top rule's
    # `live_confidence` is slightly optimistic.
    rules: pl.DataFrame
    rejected_rules: pl.DataFrame  # with the reason in the `shortfall` column
    page_histogram: pl.DataFrame  # of the converting sessions


@dataclass(frozen=True, kw_only=True)
class RuleStudy:
    """The result of `run_rule_study`."""

    sessions: pl.DataFrame
    groups: list[GroupRules]
    grid: ThresholdGrid
    limits: RuleLimits
    test_start: datetime | None  # in the events' time zone; None if there is no test period
    excluded_session_count: int  # sessions that are too short or in no group
    missing_features: list[str]  # the OPTIONAL_FEATURES that the events do not provide

    @property
    def rules(self) -> pl.DataFrame:
        """The qualifying rules of all groups."""
        return pl.concat(group.rules for group in self.groups)

    @property
    def rejected_rules(self) -> pl.DataFrame:
        """The rejected rules of all groups."""
        return pl.concat(group.rejected_rules for group in self.groups)


def validate_rule_limits(min_support: float | None, min_confidence: float | None) -> None:
    """Raise `ClickheatError` if `min_support` is outside (0, 1] or `min_confidence` is outside [0, 1]."""
    if min_support is not None and not 0 < min_support <= 1:
        raise ClickheatError(
            f"--min-support cannot be {min_support}. Pass a fraction above 0 and at most 1, such as 0.01 for 1%."
        )
    if min_confidence is not None and not 0 <= min_confidence <= 1:
        raise ClickheatError(
            f"--min-confidence cannot be {min_confidence}. Pass a fraction from 0 to 1, such as 0.8 for 80%."
        )


def run_rule_study(
    shards: Shards,
    groups: CustomerGroups,
    items: pl.DataFrame | None,
    grid: ThresholdGrid | None,
    test_from: str | None,
    min_support: float | None,
    min_confidence: float | None,
) -> RuleStudy:
    """Mine and evaluate the rules of each customer group.

    `grid`, `min_support` and `min_confidence` are derived from the training period if they are None.
    """
    validated = validate_training_events(shards)
    validator = validated.validator
    shards = validated.shards
    validator.raise_on_errors(SessionConversion())
    if groups:
        validate_group_categories(shards, groups, items)

    compute_shard_states = partial(compute_click_states, groups, items)
    click_state_loaders = shards.materialize_partitions(compute_shard_states, "Computing session features")
    sessions = pl.concat(select_final_states(load_click_states()) for load_click_states in click_state_loaders)
    sessions = _mark_test_sessions(sessions, test_from, shards.metadata)
    first_test_time = pl.col("start").filter("later").min()
    test_start = sessions.select(first_test_time.dt.convert_time_zone(shards.metadata.timezone)).item()

    train_conversions = sessions.filter("buy", ~pl.col("later"))
    if train_conversions.is_empty() and grid is None:
        raise ClickheatError(
            "--thresholds quantiles requires a converting session in the training period, and there is none. "
            "Use --thresholds paper."
        )
    grid = grid or compute_quantile_grid(train_conversions)
    train_session_count = len(sessions) - int(sessions["later"].sum())
    conversion_rate = len(train_conversions) / train_session_count
    limits = RuleLimits.from_conversion_rate(conversion_rate, min_support, min_confidence)

    group_names = list(groups) or [DEFAULT_GROUP_NAME]
    group_results = []
    with show_progress(f"Mining {len(sessions):,} sessions", len(group_names)) as advance_progress:
        for name in group_names:
            group_sessions = sessions.drop("user", "start").filter(group=name)
            group_results.append(_analyze_group(name, group_sessions, click_state_loaders, test_start, grid, limits))
            advance_progress(1)

    missing_features = [feature for feature in OPTIONAL_FEATURES if feature not in sessions.columns]
    if missing_features:
        log.info(f"The events have no {' or '.join(missing_features)} data, so the rules omit these features.")
    return RuleStudy(
        sessions=sessions.cast({pl.Enum: pl.String}),
        groups=group_results,
        grid=grid,
        limits=limits,
        test_start=test_start,
        excluded_session_count=int(validated.daily_activity.get_counts().sum()) - len(sessions),
        missing_features=missing_features,
    )


def _mark_test_sessions(sessions: pl.DataFrame, test_from: str | None, metadata: Events) -> pl.DataFrame:
    """Add the Boolean column `later`. It is false throughout if the default split leaves no training session."""
    if sessions.is_empty():
        raise ClickheatError(
            f"No session has at least {MIN_PAGE_COUNT} pages and a duration of {MIN_DURATION_SECONDS} seconds. Check "
            "that --user selects the user id column, and that the timestamps include the time of day."
        )
    test_from_us = parse_time_option(test_from, metadata.plan, "--test-from")
    moments = sessions.select(time="start", label_time="start")
    test_mask = split_by_time(moments, True, test_from_us)["split"] == "test"
    has_train_sessions = not test_mask.all()
    if test_from and not (has_train_sessions and test_mask.any()):
        dates = sessions["start"].dt.convert_time_zone(metadata.timezone).dt.date().sort()
        raise ClickheatError(
            f"--test-from {test_from} leaves the training period or the test period empty. "
            f"Pass a date between {dates[0]} and {dates[-1]}."
        )
    return sessions.with_columns(later=test_mask & has_train_sessions)


def _analyze_group(
    name: str,
    sessions: pl.DataFrame,
    click_state_loaders: Sequence[PartitionLoader],
    test_start: datetime | None,
    grid: ThresholdGrid,
    limits: RuleLimits,
) -> GroupRules:
    """Mine and evaluate one group's rules. To qualify, a rule must reach `limits` in training and on all `sessions`."""
    train_shortfalls = mine_rules(sessions.filter(~pl.col("later")), grid, limits)
    rules = list(train_shortfalls)
    live_counts_by_rule = count_live_matches(rules, click_state_loaders, name, test_start)
    rows = []
    for rule, live_counts in zip(rules, live_counts_by_rule, strict=True):
        metrics = compute_rule_metrics(rule, sessions, live_counts)
        shortfall = train_shortfalls[rule] or limits.describe_shortfall(metrics["support"], metrics["confidence"])
        rows.append({"group": name, **metrics, "shortfall": shortfall})
    rule_table = pl.DataFrame(rows, RULE_SCHEMA)
    qualifying_rules = rule_table.filter(pl.col("shortfall").is_null()).drop("shortfall")
    converting_sessions = sessions.filter("buy")
    return GroupRules(
        name=name,
        session_count=len(sessions),
        conversion_count=len(converting_sessions),
        rules=qualifying_rules.sort("live_confidence", descending=True, nulls_last=True, maintain_order=True),
        rejected_rules=rule_table.drop_nulls("shortfall"),
        page_histogram=_compute_page_histogram(converting_sessions["pages"].to_numpy()),
    )


def _compute_page_histogram(page_counts: np.ndarray) -> pl.DataFrame:
    """Return `bin_start` and `session_count` for equal-width bins up to `HISTOGRAM_QUANTILE`, and an overflow bin."""
    bin_width = 1
    if len(page_counts):
        bin_width = int(np.ceil(np.quantile(page_counts, HISTOGRAM_QUANTILE) / HISTOGRAM_BIN_COUNT))
    bin_indices = np.minimum(page_counts // bin_width, HISTOGRAM_BIN_COUNT)
    session_counts = np.bincount(bin_indices, minlength=HISTOGRAM_BIN_COUNT + 1)
    return pl.DataFrame({"bin_start": np.arange(HISTOGRAM_BIN_COUNT + 1) * bin_width, "session_count": session_counts})
