"""Split a model's held-out loss by user type and by click number or recency, and select the moments with the most.

>>> pl.DataFrame({"step": [0, 4, 5, 99]}).select(bin_click_numbers(LOSS_BIN_STARTS)).to_series().to_list()
['1–5', '1–5', '6–20', '21+']
"""

import re
from itertools import pairwise

import polars as pl

from clickheat.applications.explanations.age_spans import (
    OUTCOME_SPAN_EDGES_US,
    format_age_range,
    format_duration_in_words,
)
from clickheat.core.errors import ClickheatError
from clickheat.models.held_out import AGE_COLUMN, MAX_TOP_LOSS_COUNT, HeldOutResults
from clickheat.tasks.task import Task

EARLY_CLICK_COUNT = 5  # in this many first clicks of a session, the model has little information about a new user
LOSS_BIN_STARTS = (1, EARLY_CLICK_COUNT + 1, 21)
USER_TYPE = pl.when("returning").then(pl.lit("returning")).otherwise(pl.lit("new")).alias("visitor")
CLICK_NUMBER = (pl.col("step") + 1).alias("click")  # `step` is the zero-based index of the click in its session
NO_EVENTS = "no events"  # the recency, and any click bin, of a moment for which the model reads no event
MIN_RECENCY_FRACTION = 0.02  # of the task's `max_event_age`; the first recency bin is at least this wide
CLICK_RANGE_PATTERN = re.compile(r"(?P<first>\d{1,9})(?:(?P<unbounded>\+)|[-–](?P<last>\d{1,9}))?")


def bin_click_numbers(bin_starts: tuple[int, ...]) -> pl.Expr:
    """Return an expression that bins each moment's click number into an ordered Enum column, `clicks`.

    `bin_starts` holds the first click number of each bin. The last bin has no upper bound.
    """
    bin_index = pl.sum_horizontal(CLICK_NUMBER.ge(start) for start in bin_starts[1:])
    return _label_bins(bin_index, _format_click_bins(bin_starts)).alias("clicks")


def compute_loss_table(held_out: HeldOutResults, task: Task) -> pl.DataFrame:
    """Aggregate the loss of `held_out` by two keys, which are the first columns: user type, and click bin or recency.

    The column `missed` counts the group's moments among the `MAX_TOP_LOSS_COUNT` worst underpredicted ones.
    """
    label = pl.col("label")
    score = pl.col(task.objective.score_column)
    predictions = held_out.predictions
    losses = task.objective.compute_losses(
        predictions["label"].to_numpy(), predictions[task.objective.score_column].to_numpy()
    )
    predictions = predictions.with_columns(loss=losses)
    loss_fraction = pl.col("loss").sum() / predictions["loss"].sum()
    if task.is_conversion:
        statistics = {
            "share_of_conversions": label.sum() / predictions["label"].sum(),
            "share_of_loss": loss_fraction,
            "converted": label.mean(),
            "predicted": score.mean(),
            "predicted_for_buyers": score.filter(label).mean(),
        }
    else:
        statistics = {"share_of_loss": loss_fraction, "actual": label.mean(), "predicted": score.mean()}

    group_keys = (_get_user_type(task), _bin_moments(task))
    key_names = [key.meta.output_name() for key in group_keys]
    loss_table = predictions.group_by(group_keys).agg(
        moments=pl.len(), share_of_moments=pl.len() / len(predictions), **statistics
    )
    worst_misses = held_out.top_losses.filter(is_underpredicted(task)).head(MAX_TOP_LOSS_COUNT)
    loss_table = loss_table.join(worst_misses.group_by(group_keys).len("missed"), key_names, "left")
    return loss_table.with_columns(pl.col("missed").fill_null(0)).sort(key_names)


def describe_loss(loss_table: pl.DataFrame, task: Task) -> str:
    """Return a sentence on the result of `compute_loss_table`, about the group that contributes most to the loss.

    For a conversion task, the group is always that of new users' first clicks.
    """
    if task.is_conversion:
        return _describe_new_user_loss(loss_table)
    row = loss_table.row(loss_table["share_of_loss"].arg_max() or 0, named=True)
    group = f"{row['user_type']} users"
    if NO_EVENTS in row.values():
        group = f"users with {NO_EVENTS}"
    elif task.is_asked_at_events:
        group += f" at clicks {row['clicks']} of a session"
    else:
        group += f" whose last event was {row['last_event']}"
    return (
        f"The largest part of the loss, {row['share_of_loss']:.0%}, comes from {group}, "
        f"who make up {row['share_of_moments']:.0%} of the moments."
    )


def select_top_losses(
    held_out: HeldOutResults, task: Task, count: int, visitors: str | None = None, clicks: str | int | None = None
) -> pl.DataFrame:
    """Return the `count` underpredicted moments with the highest loss, followed by the `count` overpredicted ones.

    `visitors` filters by user type ("new" or "returning"), and `clicks` by click number. The column `heatmap_index` is
    an index into `held_out.heatmaps`.
    """
    if visitors not in (None, "new", "returning"):
        raise ClickheatError(f"--visitors cannot be {visitors!r}. Choose new or returning.")
    has_clicks = task.is_conversion or task.is_asked_at_events
    if clicks is not None and not has_clicks:
        raise ClickheatError(
            "--clicks selects moments by their position in a session, and this run's moments are not at events. "
            "Omit the option."
        )
    top_losses = held_out.top_losses.with_row_index("heatmap_index")
    if visitors is not None:
        top_losses = top_losses.filter(USER_TYPE.eq(visitors))
    if clicks is not None:
        top_losses = top_losses.filter(_parse_click_filter(clicks), _get_click_number(task).is_not_null())
    rank_within_side = pl.int_range(pl.len()).over(is_underpredicted(task))
    top_losses = top_losses.filter(rank_within_side < count)
    top_losses = top_losses.sort(is_underpredicted(task), descending=True, maintain_order=True)
    position = _get_click_number(task) if has_clicks else pl.col(AGE_COLUMN)
    score_column = task.objective.score_column
    return top_losses.select(
        "user", "time", "label", score_column, "loss", _get_user_type(task), position, "heatmap_index"
    )


def is_underpredicted(task: Task) -> pl.Expr:
    """Return a predicate for the moments whose label is the positive class, or an amount above the prediction."""
    if task.objective.is_classification:
        return pl.col("label")
    return pl.col("label") > pl.col(task.objective.score_column)


def _get_user_type(task: Task) -> pl.Expr:
    return USER_TYPE if task.is_conversion else USER_TYPE.alias("user_type")


def _get_click_number(task: Task) -> pl.Expr:
    """Return an expression for the click number, which is null for a moment without events."""
    return CLICK_NUMBER if task.is_conversion else pl.when(pl.col(AGE_COLUMN).is_not_null()).then(CLICK_NUMBER)


def _bin_moments(task: Task) -> pl.Expr:
    """Return the loss table's second key as an ordered Enum: the click number, or else the age of the last event."""
    if task.is_conversion:
        return bin_click_numbers(LOSS_BIN_STARTS)
    age_us = pl.col(AGE_COLUMN).to_physical()
    if task.is_asked_at_events:
        key_name = "clicks"
        bin_labels = _format_click_bins(LOSS_BIN_STARTS)
        bin_index = bin_click_numbers(LOSS_BIN_STARTS).to_physical()
    else:
        key_name = "last_event"
        min_edge_us = MIN_RECENCY_FRACTION * task.max_event_age
        edges_us = [0, *(edge_us for edge_us in OUTCOME_SPAN_EDGES_US if min_edge_us <= edge_us < task.max_event_age)]
        bin_labels = [format_age_range(*age_range_us) for age_range_us in pairwise(edges_us)]
        bin_labels.append(f"at least {format_duration_in_words(edges_us[-1])} ago")
        bin_index = pl.sum_horizontal(age_us.ge(edge_us) for edge_us in edges_us) - 1
    bin_index = pl.when(age_us.is_not_null()).then(bin_index).otherwise(len(bin_labels))
    return _label_bins(bin_index, [*bin_labels, NO_EVENTS]).alias(key_name)


def _format_click_bins(bin_starts: tuple[int, ...]) -> list[str]:
    bin_labels = []
    for start, next_start in pairwise(bin_starts):
        end = next_start - 1
        bin_labels.append(f"{start}" if start == end else f"{start}–{end}")
    return [*bin_labels, f"{bin_starts[-1]}+"]


def _label_bins(bin_index: pl.Expr, bin_labels: list[str]) -> pl.Expr:
    return bin_index.replace_strict(range(len(bin_labels)), bin_labels, return_dtype=pl.Enum(bin_labels))


def _describe_new_user_loss(loss_table: pl.DataFrame) -> str:
    is_first_bin = pl.col("clicks").to_physical() == 0
    new_user_rows = loss_table.filter(pl.col("visitor") == "new", is_first_bin)
    if new_user_rows.is_empty():
        return "None of the held-out moments is a new visitor's."
    totals = new_user_rows.select(pl.selectors.numeric()).sum().row(0, named=True)
    return (
        f"New visitors in their first {EARLY_CLICK_COUNT} clicks make up "
        f"{totals['share_of_moments']:.0%} of the moments, {totals['share_of_loss']:.0%} of the loss, "
        f"and {totals['missed']} of the {loss_table['missed'].sum()} worst missed buyers."
    )


def _parse_click_filter(clicks: str | int) -> pl.Expr:
    """Parse `clicks`, a number or a range such as `3`, `2-5` or `6+`, into a predicate on the click number."""
    match = CLICK_RANGE_PATTERN.fullmatch(str(clicks).strip())
    if match is None:
        raise ClickheatError(f"--clicks cannot be {clicks!r}. Give a number or a range, like 1, 2-5 or 6+.")
    min_click_number = int(match["first"])
    if match["unbounded"]:
        return CLICK_NUMBER.ge(min_click_number)
    max_click_number = int(match["last"] or match["first"])
    return CLICK_NUMBER.is_between(min_click_number, max_click_number)
