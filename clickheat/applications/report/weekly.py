"""The page of `evaluate --out`: weekly model metrics, findings since training, and the uplift of each campaign."""

import math
from pathlib import Path
from typing import Any

import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from clickheat.applications.campaigns.monitoring import (
    ALL_LATER_PERIOD,
    HELD_OUT_PERIOD,
    get_period_noun,
    get_user_count_column,
)
from clickheat.applications.campaigns.uplift import describe_uplift, format_difference, get_uplift_columns
from clickheat.applications.findings.detection import Findings
from clickheat.applications.report.curves import PERCENT_FORMATTER, REFERENCE_LINE_STYLE
from clickheat.applications.report.page import write_page
from clickheat.applications.report.style import BLUE, ORANGE, format_label, make_figure, use_report_style
from clickheat.core.formatting import format_amount
from clickheat.data.timeline.days import to_datetime
from clickheat.inference.forecasts import describe_forecasts
from clickheat.inference.run import Run
from clickheat.tasks.task import Task

FIGURE_WIDTH_INCHES = 5  # half of the content width, or the full width of a phone
WEEKLY_FIGURE_HEIGHT_INCHES = 3.2
MAX_TICK_COUNT = 6


def write_weekly_page(
    path: Path,
    *,
    run: Run,
    weekly_metrics: pl.DataFrame | None,
    recommendation: str,
    findings: Findings | None,
    uplift_tables: dict[str, pl.DataFrame],
) -> None:
    """Write the weekly page to `path`.

    `weekly_metrics` is the result of `compute_weekly_metrics`, or None if the model cannot be evaluated yet.
    `uplift_tables` maps the path of each audience file to its uplift table. `findings` is None if the events have no
    orders to search.
    """
    task = run.task
    uplift_tables = _strip_directories(uplift_tables)
    write_page(
        "weekly.html",
        path,
        title=f"The {get_period_noun(task)} in review",
        model_name=run.model.name,
        task=task,
        period_noun=get_period_noun(task),
        format_amount=format_amount,
        format_difference=format_difference,
        trained_until=to_datetime(run.trained_until),
        recommendation=recommendation,
        findings=findings,
        campaigns=[_build_campaign_context(name, table, task) for name, table in uplift_tables.items()],
        uplift_figure=_plot_uplifts(uplift_tables, task) if uplift_tables else None,
        monitoring=None if weekly_metrics is None else _build_monitoring_context(weekly_metrics, task),
    )


def _strip_directories(uplift_tables: dict[str, pl.DataFrame]) -> dict[str, pl.DataFrame]:
    """Key `uplift_tables` by file name instead of path, if the file names are unique."""
    tables_by_file_name = {Path(path).name: uplift_table for path, uplift_table in uplift_tables.items()}
    return tables_by_file_name if len(tables_by_file_name) == len(uplift_tables) else uplift_tables


def _build_campaign_context(name: str, uplift_table: pl.DataFrame, task: Task) -> dict[str, Any]:
    mailed_group, control_group, difference = uplift_table.rows(named=True)
    return {
        "name": name,
        "description": describe_uplift(uplift_table, task),
        "mailed_group": mailed_group,
        "control_group": control_group,
        "difference": difference,
    }


def _build_monitoring_context(weekly_metrics: pl.DataFrame, task: Task) -> dict[str, Any]:
    rows = weekly_metrics.rows(named=True)
    return {
        "rows": rows,
        "user_count_column": get_user_count_column(task),
        "skill_figure": _plot_weekly_skill(weekly_metrics, task),
        "calibration_figure": _plot_weekly_calibration(weekly_metrics, task),
        "forecast_sentences": describe_forecasts(rows[-1]),
    }


@use_report_style()
def _plot_weekly_skill(weekly_metrics: pl.DataFrame, task: Task) -> Figure:
    """Plot each week's skill, with a reference line at the held-out skill from training."""
    figure = make_figure(FIGURE_WIDTH_INCHES, WEEKLY_FIGURE_HEIGHT_INCHES)
    axes = figure.subplots()
    _plot_weekly_series(axes, weekly_metrics, "skill", label=f"each {get_period_noun(task)}", color=BLUE)
    held_out_skill = weekly_metrics.filter(period=HELD_OUT_PERIOD)["skill"].item()
    if held_out_skill is not None:
        axes.axhline(held_out_skill, linestyle="--", label="held-out, at training", **REFERENCE_LINE_STYLE)
    _extend_y_axis_to_zero(axes)
    axes.set(title="Quality", xlabel=f"{get_period_noun(task)} beginning", ylabel="skill (0 is useless, 1 perfect)")
    figure.legend(loc="outside lower center", ncols=2)
    return figure


@use_report_style()
def _plot_weekly_calibration(weekly_metrics: pl.DataFrame, task: Task) -> Figure:
    """Plot each week's mean label and mean score."""
    figure = make_figure(FIGURE_WIDTH_INCHES, WEEKLY_FIGURE_HEIGHT_INCHES)
    axes = figure.subplots()
    _plot_weekly_series(
        axes, weekly_metrics, "actual", label="converted" if task.is_conversion else "actual", color=BLUE
    )
    _plot_weekly_series(axes, weekly_metrics, "predicted", label="predicted", color=ORANGE, line_style="--")
    _extend_y_axis_to_zero(axes)
    axes.set(title="Calibration", xlabel=f"{get_period_noun(task)} beginning")
    if task.objective.is_classification:
        axes.set_ylabel("share of moments" if task.is_conversion else f"{format_label(task.outcome_name)} rate")
        axes.yaxis.set_major_formatter(PERCENT_FORMATTER)
    else:
        axes.set_ylabel(f"mean {format_label(task.outcome_name)}")
    figure.legend(loc="outside lower center", ncols=2)
    return figure


@use_report_style()
def _plot_uplifts(uplift_tables: dict[str, pl.DataFrame], task: Task) -> Figure:
    """Plot each campaign's uplift in percentage points or as an amount, with its 95% interval."""
    campaign_count = len(uplift_tables)
    differences = pl.concat(uplift_tables.values()).filter(group="difference")
    scale = 100 if task.objective.is_classification else 1
    uplifts = scale * differences[get_uplift_columns(task).mean].to_numpy()
    lower_errors = uplifts - scale * differences["low"].to_numpy()
    upper_errors = scale * differences["high"].to_numpy() - uplifts

    figure = make_figure(FIGURE_WIDTH_INCHES, 1.1 + 0.4 * campaign_count)
    axes = figure.subplots()
    axes.errorbar(uplifts, range(campaign_count), xerr=[lower_errors, upper_errors], fmt="o", capsize=4)
    axes.axvline(0, **REFERENCE_LINE_STYLE)
    axes.set_yticks(range(campaign_count), [format_label(name, max_length=22) for name in uplift_tables])
    axes.set(title="Lift", xlabel=_describe_uplift_unit(task), ylim=(campaign_count - 0.5, -0.5))
    axes.grid(axis="x")
    return figure


def _describe_uplift_unit(task: Task) -> str:
    if task.is_conversion:
        return "extra buyers per 100 people mailed"
    unit = "percentage points" if task.objective.is_classification else "per person"
    return f"change in {format_label(task.outcome_name, max_length=22)}, {unit}"


def _extend_y_axis_to_zero(axes: Axes) -> None:
    """Include 0 in the y-axis, so that autoscaling does not exaggerate sampling noise."""
    lower_limit, upper_limit = axes.get_ylim()
    axes.set_ylim(min(lower_limit, 0), max(1.1 * upper_limit, 0))


def _plot_weekly_series(
    axes: Axes, weekly_metrics: pl.DataFrame, column: str, label: str, color: str, line_style: str = "-"
) -> None:
    weeks = weekly_metrics.filter(~pl.col("period").is_in([HELD_OUT_PERIOD, ALL_LATER_PERIOD]))
    values = weeks[column].cast(pl.Float64).to_numpy()
    axes.plot(values, marker="o", linestyle=line_style, color=color, label=label)
    tick_stride = math.ceil(len(weeks) / MAX_TICK_COUNT)
    week_indices = range(0, len(weeks), tick_stride)
    axes.set_xticks(week_indices, [f"{weeks['first_day'][week_index]:%d %b}" for week_index in week_indices])
    axes.set_xlim(-0.5, len(weeks) - 0.5)
    axes.grid(True, axis="y")
