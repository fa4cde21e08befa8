"""Build an audience: recently active people, ranked by the run's score at the task's default moment.

`build_audience` scores the users, keeps the eligible ones, ranks them, selects the top, and assigns the control group.
"""

from dataclasses import dataclass, replace
from datetime import date
from functools import partial

import numpy as np
import polars as pl

from clickheat.applications.campaigns.campaign import RANK_DESCRIPTIONS, Campaign
from clickheat.applications.campaigns.contacts import Contacts
from clickheat.applications.campaigns.control_group import get_assignment_values, is_in_control_group, link_accounts
from clickheat.applications.campaigns.draw_record import (
    CONTROL_GROUP,
    EARLIER_GROUP,
    MAILED_GROUP,
    build_record,
    get_cumulative_column,
    list_audience_columns,
)
from clickheat.applications.campaigns.identity import clear_placeholder_accounts, find_regular_users, summarize_users
from clickheat.applications.campaigns.reasons import find_reasons
from clickheat.core.check_names import append_check_name
from clickheat.core.configuration import DEFAULT_HORIZON, SideTableConfig
from clickheat.core.durations import HOUR, format_duration, parse_duration
from clickheat.core.errors import ClickheatError
from clickheat.core.progress import log
from clickheat.data.ingest.events import TIME_DTYPE, Events
from clickheat.data.ingest.side_tables import parse_time_option
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.days import TimeInterval, to_datetime
from clickheat.data.timeline.timeline import NEVER, Timeline
from clickheat.data.validation.coverage import TIME_US, TimeCoverage
from clickheat.data.validation.gaps import trim_sparse_days
from clickheat.data.validation.scoring import ScoringValidation
from clickheat.dataset.examples import Examples
from clickheat.inference.export_coverage import check_eligibility_is_known, check_lookback_is_covered
from clickheat.inference.input_warnings import log_input_warnings
from clickheat.inference.run import Run
from clickheat.inference.tiers import Tiers
from clickheat.tasks.task import Task

DEFAULT_SCORE_FRACTION = 0.8  # by default, an audience accounts for this fraction of the eligible people's total score


@dataclass(frozen=True, kw_only=True)
class Audience:
    """The people to contact, and the control group against which the campaign's uplift is measured."""

    record: pl.DataFrame  # has the schema `draw_record.RECORD_SCHEMA`
    task: Task
    rank_column: str  # one of RANK_COLUMNS
    has_accounts: bool  # whether the events have an account column
    devices: pl.DataFrame  # each pair of `user` and `account` that occurs in the events
    cutoff_time_us: int  # the time at which the people were ranked
    eligible_count: int  # the number of people who were ranked
    eligible_score_sum: float  # the sum of their positive scores
    ineligible_count: int  # the recently active people for whom the outcome is no longer possible

    @property
    def members(self) -> pl.DataFrame:
        """The record's rows for the mailed and control groups."""
        return self.record.filter(pl.col("group") != EARLIER_GROUP)

    def get_group_table(self, group: str) -> pl.DataFrame:
        """Return the table that is written to the file of `group`, which is `MAILED_GROUP` or `CONTROL_GROUP`."""
        column_names = list_audience_columns(self.task)
        if self.has_accounts:
            column_names.insert(1, "account")
        if self.rank_column not in column_names:
            column_names.append(self.rank_column)
        cumulative_score = pl.col(self.task.objective.score_column).cum_sum()
        if self.task.objective.is_classification:  # an amount's unit can be of any size
            cumulative_score = cumulative_score.round(2)
        table = self.record.filter(group=group).with_columns(cumulative_score.alias(get_cumulative_column(self.task)))
        return table.select(column_names)


def build_audience(
    run: Run,
    shards: Shards,
    campaign: Campaign,
    previous_record: pl.DataFrame,
    side_table_config: SideTableConfig,
    contacts: Contacts | None = None,
    skipped_check: str | None = None,
) -> Audience:
    """Rank the eligible people in `shards`, select the top as `campaign` specifies, and assign the control group.

    `run` must not be a session-level model. People in `previous_record`, the record of the previous draw, keep their
    group. People who opted out in `contacts` are in neither group. The issues of `skipped_check` are not reported.
    """
    _check_event_roles(run.task, shards, campaign)
    _check_rank_is_supported(run, campaign.rank)
    coverage = run.measure_coverage(shards)
    cutoff_time_us, start_time_us = _resolve_campaign_times(run, shards, coverage, campaign.day)
    validation = run.validate_events(shards).drop_issues(skipped_check)
    run = run.prepare_for_events(shards, side_table_config, validation)
    if not run.task.is_conversion:
        check_eligibility_is_known(run, shards)
        check_lookback_is_covered(run, shards, validation.event_gaps, cutoff_time_us)
    _check_export_start(shards, coverage, campaign, cutoff_time_us)
    _check_recent_purchases(run, validation, campaign, cutoff_time_us)
    log_input_warnings(run, shards, cutoff_time_us)

    ranking, devices = _rank_people(run, shards, campaign, cutoff_time_us)
    ineligible_count = len(ranking.filter("is_ineligible"))
    ranking = ranking.filter(~pl.col("is_ineligible"))
    if contacts:
        ranking = contacts.drop_opted_out_people(ranking, devices)
    members = _select_top_people(ranking, campaign)
    members = _add_tiers_and_reasons(members, run, shards, cutoff_time_us)

    previous_record = link_accounts(previous_record, devices)
    members = _assign_groups(members, previous_record, campaign)
    stop_time_us = cutoff_time_us + get_campaign_duration(run.task)
    members = members.with_columns(
        time=_repeat_time(cutoff_time_us),
        start=_repeat_time(start_time_us),
        stop=_repeat_time(stop_time_us),
        contactable=pl.lit(True),
    )
    return Audience(
        record=build_record(members, previous_record, cutoff_time_us),
        task=run.task,
        rank_column=campaign.rank,
        has_accounts="account" in shards.metadata.table.columns,
        devices=devices,
        cutoff_time_us=cutoff_time_us,
        eligible_count=len(ranking),
        eligible_score_sum=float(ranking[run.task.objective.score_column].clip(0).sum()),
        ineligible_count=ineligible_count,
    )


def get_campaign_duration(task: Task) -> int:
    """Return the horizon of `task` in microseconds, or the default horizon if its labels do not state one."""
    return task.horizon_us or parse_duration(DEFAULT_HORIZON)


def filter_eligible_users(users: pl.DataFrame, cutoff_time_us: int, campaign: Campaign) -> pl.DataFrame:
    """Return the rows of `users` that `campaign` may select at `cutoff_time_us`, with the column `abandoned` added.

    `users` is the result of `summarize_users` for all shards, because an account's devices can be in different shards.
    `abandoned` is true if the latest cart event has no purchase after it.
    """
    event_times = pl.col("cart", "purchase")
    purchase_time = pl.col("purchase")
    users = users.with_columns(
        pl.when(pl.col("account").is_null()).then(event_times).otherwise(event_times.max().over("account")),
        # Any account's purchase counts for a shared device, because the buyer would see what is sent to that device.
        device_purchase=purchase_time.max().over("user"),
    )
    users = users.with_columns(purchase=pl.max_horizontal("purchase", "device_purchase"))
    has_abandoned_cart = (pl.col("cart") > purchase_time).fill_null(pl.col("cart").is_not_null())
    users = users.drop_nulls("last_seen").with_columns(abandoned=has_abandoned_cart)

    if campaign.exclusion_period_us:
        users = users.filter(purchase_time.is_null() | (purchase_time <= cutoff_time_us - campaign.exclusion_period_us))
    if campaign.rank == "churn":
        users = users.filter("is_regular")
    if campaign.abandoned_cart:
        users = users.filter("abandoned")
    return users


def _check_event_roles(task: Task, shards: Shards, campaign: Campaign) -> None:
    roles = shards.metadata.roles.values()
    if campaign.abandoned_cart and "cart" not in roles:
        raise ClickheatError(
            "--abandoned-cart needs cart events, but no event name has the role 'cart'. "
            "Rename those events to add_to_cart, or omit the option."
        )
    if (campaign.abandoned_cart or campaign.exclusion_period_us) and not task.is_conversion and "purchase" not in roles:
        option = "--abandoned-cart" if campaign.abandoned_cart else "--exclude-bought"
        raise ClickheatError(
            f"{option} needs purchase events, but no event name has the role 'purchase'. Name that event with "
            "--conversion, or omit the option."
        )


def _check_export_start(shards: Shards, coverage: TimeCoverage, campaign: Campaign, cutoff_time_us: int) -> None:
    """Raise `ClickheatError` if the events start after the first day of the period whose buyers `campaign` excludes."""
    if not campaign.exclusion_period_us or "short_history" in shards.metadata.validation.ignored_checks:
        return
    period_start_us = cutoff_time_us - campaign.exclusion_period_us
    export_start_us = trim_sparse_days(shards.daily_volume)["first"][0]
    if coverage.is_gap(TimeInterval(period_start_us, export_start_us)):
        message = (
            f"The events start at {to_datetime(export_start_us):%Y-%m-%d %H:%M} UTC, but --exclude-bought "
            f"{format_duration(campaign.exclusion_period_us)} needs the purchases since "
            f"{to_datetime(period_start_us):%Y-%m-%d %H:%M} UTC, so the audience would list recent buyers. Pass the "
            "earlier events too, or shorten --exclude-bought. If the shop took no orders then, override this check."
        )
        raise ClickheatError(append_check_name(message, "short_history"))


def _check_recent_purchases(run: Run, validation: ScoringValidation, campaign: Campaign, cutoff_time_us: int) -> None:
    """Raise `ClickheatError` if the events have a gap in the period whose buyers `campaign` excludes."""
    duration_us = campaign.exclusion_period_us
    if campaign.abandoned_cart:
        duration_us = max(duration_us, run.task.max_event_age)
    period = TimeInterval(cutoff_time_us - duration_us, cutoff_time_us)
    consequence = "the audience would list recent buyers"
    validation.require_purchases(period, consequence)
    validation.require_events(period, consequence)


def _check_rank_is_supported(run: Run, rank: str) -> None:
    if rank != run.task.objective.score_column and not run.forecaster:
        raise ClickheatError(
            f"--rank {rank} needs a daily network, and this run has none. Retrain with `clickheat run`, or with "
            "`clickheat train --moments daily`."
        )
    if rank == "revenue" and run.forecaster and not run.forecaster.spend_head:
        raise ClickheatError("--rank revenue needs purchases with values. Retrain on events with a --value column.")


def _resolve_campaign_times(
    run: Run, shards: Shards, coverage: TimeCoverage, day: str | date | None
) -> tuple[int, int]:
    """Return the cutoff time of the ranking, and the time after which outcomes count for the campaign.

    Both are the start of `day`. If `day` is None, the cutoff is the midnight nearest to the end of the events, and
    outcomes count from the end of the events if those stop before that midnight. For a task with per-user moments,
    both default to the end of the events, and for one with a `midnight_offset`, to its default moment.
    """
    end_time_us = coverage.end_time
    midnight_us = run.find_reference_time(shards, coverage)
    requested_time_us = parse_time_option(day, run.plan, "--day")

    if requested_time_us is None:
        if run.task.has_per_user_moments:
            return end_time_us, end_time_us
        if run.task.midnight_offset:
            log.info(f"Users are ranked at {run.task.describe_default_moment(midnight_us)}.")
            return midnight_us, midnight_us
        if abs(midnight_us - end_time_us) >= HOUR:
            log.info(
                f"The events end at {to_datetime(end_time_us):%Y-%m-%d %H:%M} UTC. "
                f"Users are ranked at the nearest midnight, {to_datetime(midnight_us):%Y-%m-%d %H:%M} UTC."
            )
        start_time_us = end_time_us if coverage.is_truncated_before(midnight_us) else midnight_us
        return midnight_us, start_time_us

    if not shards.daily_volume["first"][0] <= requested_time_us <= max(midnight_us, end_time_us):
        raise ClickheatError(
            f"The events do not cover the days before --day {day}. Pass events that do, or omit --day."
        )
    if requested_time_us < run.trained_until:
        log.warning(
            f"The run was trained on events after --day {day}, so the ranking has look-ahead bias. "
            f"For a backtest, train with --test-from {day}."
        )
    return requested_time_us, requested_time_us


def _rank_people(
    run: Run, shards: Shards, campaign: Campaign, cutoff_time_us: int
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return a row per person who passes the filters in descending order of score, and all pairs of user and account.

    For a conversion task, an account is represented by its user with the highest score. For any other task, it is
    represented by its most recently active user, because an abandoned device would have the highest churn.
    """
    score_shard = partial(_score_users, run, cutoff_time_us, campaign)
    users = pl.concat(shards.map_events(score_shard, "Scoring recently active users"))
    users = clear_placeholder_accounts(users)
    devices = users.select("user", "account").drop_nulls()
    is_ineligible = pl.col("is_ineligible")
    is_anonymous = pl.col("account").is_null()
    users = users.with_columns(pl.when(is_anonymous).then(is_ineligible).otherwise(is_ineligible.max().over("account")))
    ranking = filter_eligible_users(users, cutoff_time_us, campaign)
    is_representative = is_anonymous | pl.col("account").is_first_distinct()
    if not run.task.is_conversion:
        ranking = ranking.sort("last_seen", "user", descending=[True, False]).filter(is_representative)
    ranking = ranking.sort(campaign.rank, "last_seen", "user", descending=[True, True, False])
    return ranking.filter(is_representative), devices


def _score_users(run: Run, cutoff_time_us: int, campaign: Campaign, events: Events) -> pl.DataFrame:
    """Return the user summaries of one shard, with scores for the users who were active within the lookback."""
    # Without --day, a purchase between the cutoff and the end of the events also excludes its user.
    visible_events = events
    if campaign.day is not None:
        visible_events = replace(events, table=events.table.filter(cutoff_time_us >= TIME_US))
    lookback_us = NEVER // 2 if run.task.is_asked_at_events else run.task.max_event_age
    resolve_name = run.encoder.event_names.resolve_name
    excluded_names = [name for name in events.event_names if not resolve_name(name, events.roles.get(name))]
    users = summarize_users(visible_events, cutoff_time_us, lookback_us, excluded_names)
    if run.task.first_event_delay:
        first_times = events.table.group_by("user").agg(TIME_US.min())
        new_users = first_times.filter(cutoff_time_us - run.task.first_event_delay < TIME_US)
        users = users.join(new_users, "user", "anti")  # their moment is after the cutoff
    users = users.with_columns(is_ineligible=pl.col("user").is_in(_find_ineligible_users(run.task, visible_events)))
    active_users = users.drop_nulls("last_seen")
    inactive_users = users.filter(pl.col("last_seen").is_null())

    examples = _encode_users(run, events, active_users, cutoff_time_us)
    active_users = active_users.with_columns(pl.lit(None, pl.Float64).alias(name) for name in RANK_DESCRIPTIONS)
    if campaign.rank == run.task.objective.score_column:
        active_users = active_users.with_columns(pl.Series(campaign.rank, run.predict(examples)))
    else:
        is_regular = pl.col("user").is_in(find_regular_users(events, cutoff_time_us).implode())
        active_users = active_users.with_columns(*run.predict_scores(examples), is_regular=is_regular)
    return pl.concat([active_users, inactive_users], how="diagonal")


def _find_ineligible_users(task: Task, events: Events) -> pl.Series:
    """Return the ids of the users for whom the outcome is impossible after all of `events`, as one list."""
    if task.ineligibility_description is None or events.table.is_empty():
        return pl.Series(dtype=pl.String).implode()
    timeline = Timeline.from_events(events)
    last_event_time = timeline.time[timeline.user_offsets[1:] - 1]
    eligible_mask = task.is_eligible(timeline, np.arange(len(timeline.user_ids)), last_event_time)
    return timeline.user_ids.filter(~eligible_mask).implode()


def _encode_users(run: Run, events: Events, users: pl.DataFrame, cutoff_time_us: int) -> Examples:
    """Return the examples of `users` at the task's default moment as of `cutoff_time_us`."""
    moment_time = pl.col("last_seen") if run.task.is_asked_at_events else _repeat_time(cutoff_time_us)
    examples = run.encode(events, users.select("user", time=moment_time))
    if run.task.first_event_delay is None:
        return examples
    user_index = examples.windows.user_index
    first_event_index = examples.timeline.user_offsets[user_index]
    return examples.replace_moments(user_index, run.task.find_latest_moments(examples.timeline, first_event_index))


def _select_top_people(ranking: pl.DataFrame, campaign: Campaign) -> pl.DataFrame:
    """Return the leading rows of `ranking` that `campaign` selects. The default selection never splits a tie."""
    if not campaign.uses_default_selection:
        members = ranking.head(campaign.get_top_count(len(ranking)))
        return members.filter(pl.col("probability").fill_null(1) >= campaign.min_probability)
    if len(ranking) and ranking[campaign.rank][0] < 0:
        raise ClickheatError(
            "Every prediction is negative, so the default selection, which accounts for "
            f"{DEFAULT_SCORE_FRACTION:.0%} of the positive ones, is empty. Set the size of the audience with --top."
        )
    score = pl.col(campaign.rank)
    min_score = score.filter(score.cum_sum() >= DEFAULT_SCORE_FRACTION * score.clip(0).sum()).first()
    return ranking.filter(score >= min_score)


def _add_tiers_and_reasons(members: pl.DataFrame, run: Run, shards: Shards, cutoff_time_us: int) -> pl.DataFrame:
    scores = members.select("user", "last_seen", run.task.objective.score_column)
    members_by_shard = shards.partition_table([scores.with_row_index()])
    describe_shard = partial(_describe_members, run, cutoff_time_us)
    descriptions = pl.concat(shards.map_events(describe_shard, "Explaining the scores", members_by_shard))
    return members.hstack(descriptions.sort("index").drop("index"))


def _describe_members(run: Run, cutoff_time_us: int, events: Events, members: pl.DataFrame) -> pl.DataFrame:
    """Return `index`, `tier` and `reason` for the `members` of one shard."""
    score_column = run.task.objective.score_column
    scores = members[score_column].to_numpy()
    tiers = Tiers.from_probabilities(run.held_out.predictions[score_column].to_numpy())
    examples = _encode_users(run, events, members, cutoff_time_us)
    return members.select("index").with_columns(
        tier=pl.Series(tiers(scores), dtype=pl.String),
        reason=find_reasons(run, examples, scores, cutoff_time_us),
    )


def _assign_groups(members: pl.DataFrame, previous_record: pl.DataFrame, campaign: Campaign) -> pl.DataFrame:
    """Return `members` with their `group`, and with the record's columns that determine it."""
    members = members.with_columns(
        lots=get_assignment_values(members, previous_record, campaign.seed),
        seed=pl.lit(campaign.seed, pl.Int64),
        control_share=pl.lit(campaign.control_fraction, pl.Float64),
    )
    is_control = is_in_control_group(campaign.control_fraction)
    return members.with_columns(group=pl.when(is_control).then(pl.lit(CONTROL_GROUP)).otherwise(pl.lit(MAILED_GROUP)))


def _repeat_time(time_us: int) -> pl.Expr:
    return pl.repeat(time_us, pl.len(), dtype=pl.Int64).cast(TIME_DTYPE)
