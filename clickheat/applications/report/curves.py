"""The line charts of the run report. A model has the same color and line style in every chart."""

from typing import Any, cast

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from clickheat.applications.explanations.diagnostics import Diagnostics
from clickheat.applications.explanations.gains import BASELINE_RULES, TARGETED_FRACTIONS, GainsCurves
from clickheat.applications.explanations.outcome_diagnostics import TopMeanCurves
from clickheat.applications.report.style import GRAY, PALETTE, TEXT_COLOR, format_label, make_figure, use_report_style
from clickheat.tasks.task import Task

CHART_SIZE_INCHES = (4.8, 4)  # half of the content width, which remains legible on a phone
LINE_STYLES = ("-", "--", "-.", ":")
PERCENT_FORMATTER = FuncFormatter(lambda fraction, _: f"{100 * fraction:.3g}%")
AMOUNT_FORMATTER = FuncFormatter(lambda amount, _: f"{round(amount, 12) + 0:,.12g}")
RANKED_MOMENTS_LABEL = "moments selected, highest score first (%)"
MIN_PLOTTED_FRACTION = 0.02  # the mean label of fewer moments is mostly noise
MAX_OUTCOME_LENGTH = 20  # in an axis label
REFERENCE_LINE_STYLE: dict[str, Any] = {"color": GRAY, "linewidth": 0.9, "zorder": 1}
BASELINE_RULE_COLORS = (TEXT_COLOR, PALETTE[5], PALETTE[4])
BASELINE_RULE_STYLES: dict[str, dict[str, Any]] = {
    rule: {"color": color, "linestyle": line_style, "linewidth": 1.3}
    for rule, color, line_style in zip(BASELINE_RULES, BASELINE_RULE_COLORS, LINE_STYLES[1:], strict=True)
}

# Maps each metric of `plot_metric_by_click` to the chart's title and y-axis label.
CLICK_METRIC_LABELS = {
    "roc_auc": ("Ranking", "ROC-AUC (0.5 is chance, 1 perfect)"),
    "skill": ("Probabilities", "skill (0 is useless, 1 perfect)"),
}


@use_report_style()
def plot_gains(gains: GainsCurves, title: str, unit: str) -> Figure:
    """Plot the gains curves of the models and baseline rules. `unit` is the plural noun for what is ranked."""
    axes = _create_chart(title, f"{unit} targeted, highest score first (%)", "their share of the buyers (%)")
    for curve_index, (name, recalls) in enumerate(gains.curves.items()):
        line_style = BASELINE_RULE_STYLES.get(name) or _get_model_style(curve_index)
        axes.plot(TARGETED_FRACTIONS, recalls, label=name, **line_style)
    axes.plot([0, 1], [0, 1], label="at random", **REFERENCE_LINE_STYLE)
    axes.set(xlim=(0, 0.5), ylim=(0, 1.02))
    _format_ticks_as_percent(axes)
    return _add_legend(axes)


@use_report_style()
def plot_outcome_gains(top_means: TopMeanCurves, task: Task) -> Figure:
    """Plot the fraction of the labels' total in each top fraction of the moments."""
    total_name = "positive moments" if task.objective.is_classification else "total"
    axes = _create_chart("Gains", RANKED_MOMENTS_LABEL, f"their share of the {total_name} (%)")
    _plot_rankings(axes, top_means, TARGETED_FRACTIONS, TARGETED_FRACTIONS / top_means.mean_label)
    axes.plot([0, 1], [0, 1], label="at random", **REFERENCE_LINE_STYLE)
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    _format_ticks_as_percent(axes)
    return _add_legend(axes)


@use_report_style()
def plot_top_means(top_means: TopMeanCurves, task: Task) -> Figure:
    """Plot the mean label in each top fraction of the moments, from MIN_PLOTTED_FRACTION on."""
    is_classification = task.objective.is_classification
    y_label = "positive among them (%)" if is_classification else f"their mean {_format_outcome(task)}"
    axes = _create_chart("At the top of the ranking", RANKED_MOMENTS_LABEL, y_label)
    _plot_rankings(axes, top_means, np.where(TARGETED_FRACTIONS < MIN_PLOTTED_FRACTION, np.nan, TARGETED_FRACTIONS), 1)
    axes.axhline(top_means.mean_label, label="at random", **REFERENCE_LINE_STYLE)
    axes.set(xlim=(0, 1))
    axes.xaxis.set_major_formatter(PERCENT_FORMATTER)
    axes.yaxis.set_major_formatter(PERCENT_FORMATTER if is_classification else AMOUNT_FORMATTER)
    return _add_legend(axes)


@use_report_style()
def plot_outcome_calibration(points: pl.DataFrame, task: Task) -> Figure:
    """Plot the mean label against the mean prediction in the bins of `points`."""
    is_classification = task.objective.is_classification
    quantity = "rate (%)" if is_classification else _format_outcome(task)
    axes = _create_chart("Calibration", f"predicted {quantity}", f"actual {quantity}")
    _plot_model_curves(axes, points, "predicted", "actual", marker="o")
    values = points.select("predicted", "actual").to_numpy()
    diagonal_limits = (values.min(), values.max())
    axes.plot(diagonal_limits, diagonal_limits, label="exactly right", **REFERENCE_LINE_STYLE)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PERCENT_FORMATTER if is_classification else AMOUNT_FORMATTER)
    return _add_legend(axes)


@use_report_style()
def plot_precision_recall(points: pl.DataFrame, base_rate: float, positives: str, predicate: str) -> Figure:
    """Plot each model's precision-recall curve in `points`, with a reference line at `base_rate`.

    `positives` is the noun for the moments with a positive label, and `predicate` says that moments have one.
    """
    axes = _create_chart("Precision and recall", f"{positives} flagged (%)", f"flagged moments that {predicate} (%)")
    _plot_model_curves(axes, points, "recall", "precision")
    axes.axhline(base_rate, label="at random", **REFERENCE_LINE_STYLE)
    axes.set(xlim=(0, 1), ylim=(0, None))
    _format_ticks_as_percent(axes)
    return _add_legend(axes)


@use_report_style()
def plot_calibration(diagnostics: Diagnostics) -> Figure:
    """Plot actual against predicted conversion rates on logarithmic axes, omitting bins with no conversion."""
    axes = _create_chart("Calibration", "predicted (%, log scale)", "converted (%, log scale)")
    points = diagnostics.calibration_curves.filter(pl.col("actual") > 0)
    _plot_model_curves(axes, points, "predicted", "actual", marker="o")
    rates = points.select("predicted", "actual").to_numpy()
    diagonal_limits = (0.7 * rates.min(), min(1.4 * rates.max(), 1))
    axes.plot(diagonal_limits, diagonal_limits, label="exactly right", **REFERENCE_LINE_STYLE)
    axes.set(xscale="log", yscale="log")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set(major_locator=LogLocator(subs=(1, 3)), minor_formatter=NullFormatter())
    _format_ticks_as_percent(axes)
    return _add_legend(axes)


@use_report_style()
def plot_metric_by_click(diagnostics: Diagnostics, metric: str) -> Figure:
    """Plot each model's `metric`, a key of `CLICK_METRIC_LABELS`, against the click number in the session."""
    title, y_label = CLICK_METRIC_LABELS[metric]
    axes = _create_chart(title, "click number in the visit", y_label)
    _plot_model_curves(axes, diagnostics.metrics_by_click.drop_nulls(metric), "clicks", metric, marker="o")
    return _add_legend(axes)


def _create_chart(title: str, x_label: str, y_label: str) -> Axes:
    axes = make_figure(*CHART_SIZE_INCHES).subplots()
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    axes.grid()
    return axes


def _add_legend(axes: Axes) -> Figure:
    figure = cast(Figure, axes.figure)
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def _get_model_style(model_index: int) -> dict[str, Any]:
    """Return the line properties of a model. The run's selected model has index 0, and is emphasized."""
    is_selected_model = model_index == 0
    return {
        "color": PALETTE[model_index],
        "linestyle": LINE_STYLES[model_index],
        "linewidth": 2.6 if is_selected_model else 1.4,
        "zorder": 3 if is_selected_model else 2,
    }


def _plot_model_curves(axes: Axes, points: pl.DataFrame, x_column: str, y_column: str, marker: str = "") -> None:
    for model_index, curve in enumerate(points.partition_by("model")):
        axes.plot(
            curve[x_column].to_list(),
            curve[y_column].to_list(),
            marker=marker,
            markersize=3.5,
            label=curve["model"][0],
            **_get_model_style(model_index),
        )


def _plot_rankings(axes: Axes, top_means: TopMeanCurves, x_values: np.ndarray, y_scale: np.ndarray | float) -> None:
    for model_index, (name, means) in enumerate(top_means.model_curves.items()):
        axes.plot(x_values, means * y_scale, label=name, **_get_model_style(model_index))
    for (name, means), line_style in zip(top_means.rule_curves.items(), BASELINE_RULE_STYLES.values(), strict=False):
        axes.plot(x_values, means * y_scale, label=name, **line_style)


def _format_outcome(task: Task) -> str:
    return format_label(task.outcome_name, MAX_OUTCOME_LENGTH)


def _format_ticks_as_percent(axes: Axes) -> None:
    axes.xaxis.set_major_formatter(PERCENT_FORMATTER)
    axes.yaxis.set_major_formatter(PERCENT_FORMATTER)
