"""The page and the terminal summary of the trendiness study. The page reproduces the paper's three figures."""

from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from clickheat.applications.report.page import write_page
from clickheat.applications.report.style import (
    BLUE,
    CONTENT_WIDTH_INCHES,
    GRAY,
    ORANGE,
    TEXT_COLOR,
    make_figure,
    use_report_style,
)
from clickheat.applications.studies.trendiness.items import WINDOW_LENGTHS
from clickheat.applications.studies.trendiness.study import TrendStudy

MARKERS = "osD^v"
SERIES_SPACING_DAYS = 0.14  # the horizontal offset between feature sets, which keeps their intervals from overlapping

# Maps the F1 column of each split to the title of its panel.
F1_PANEL_TITLES = {"f1": "As published: balanced sessions", "later_f1": "Later days: the real share of buyers"}


def write_trends_page(study: TrendStudy, path: Path) -> None:
    """Write the HTML page of `study` to `path`."""
    has_results = not study.results.is_empty()
    write_page(
        "trends.html",
        path,
        title="Product trendiness",
        study=study,
        window_lengths=WINDOW_LENGTHS,
        summary_sentences=list(summarize_trend_results(study.results.to_dicts())),
        click_histogram_figure=_plot_click_histogram(study.click_histogram),
        mean_f1_figure=_plot_mean_f1(study.mean_f1_scores) if has_results else None,
        f1_gains_figure=_plot_f1_gains(study.results) if has_results else None,
    )


def summarize_trend_results(results: Sequence[Mapping[Any, Any]]) -> Iterator[str]:
    """Yield sentences on the best model of each split. `results` are the rows of `TrendStudy.results`."""
    if not results:
        yield "Too few sessions for the models; the items' trendiness was measured."
        return
    best_result = max(results, key=itemgetter("f1"))
    gain_clause = f" ({best_result['gain']:+.3f} over its control)" if best_result["features"] != "control" else ""
    yield (
        f"As published, on balanced sessions: the best of {len(results)} models is {_describe_model(best_result)}, "
        f'with F1 {best_result["f1"]:.3f}{gain_clause}, and "everyone buys" has {best_result["everyone_buys_f1"]:.3f}.'
    )
    if "later_f1" in best_result:
        yield from _summarize_temporal_result(max(results, key=itemgetter("validation_f1")))


def _summarize_temporal_result(result: Mapping[Any, Any]) -> Iterator[str]:
    has_cnn = "cnn_later_f1" in result
    cnn_f1_clause = f"; cnn has {result['cnn_later_f1']:.3f}" if has_cnn else ""
    yield (
        f"On later days, at the real share of buyers: the model chosen beforehand is {_describe_model(result)}, with "
        f'F1 {result["later_f1"]:.3f}{cnn_f1_clause}, and "everyone buys" has {result["later_everyone_buys_f1"]:.3f}.'
    )
    cnn_auc_clause = f"; cnn's is {result['cnn_live_roc_auc']:.3f}" if has_cnn else ""
    yield (
        "Both judge a session at its last click before any purchase, which takes hindsight. At every click, that "
        f"model's ROC-AUC is {result['live_roc_auc']:.3f}{cnn_auc_clause}."
    )


def _describe_model(result: Mapping[Any, Any]) -> str:
    if result["features"] == "control":
        return f"{result['classifier']} on the control features"
    return f"{result['classifier']} on {result['features']} over {result['window']} days"


@use_report_style()
def _plot_click_histogram(histogram: pl.DataFrame) -> Figure:
    figure = make_figure(CONTENT_WIDTH_INCHES, 3.3)
    distribution_axes, rate_axes = figure.subplots(1, 2)
    bin_starts = histogram["bin_start"]

    distribution_axes.plot(
        bin_starts, histogram["converting_fraction"], color=ORANGE, marker="o", markersize=3, label="buying"
    )
    distribution_axes.plot(
        bin_starts, histogram["non_converting_fraction"], color=BLUE, marker="s", markersize=3, label="not buying"
    )
    distribution_axes.set(title="How long sessions of each kind are", ylabel="share of the sessions of that kind")
    distribution_axes.legend()

    bar_widths = 0.85 * histogram["bin_width"].to_numpy()
    rate_axes.bar(bin_starts, histogram["conversion_rate"], width=bar_widths, color=ORANGE)
    rate_axes.set_title("How many sessions of each length buy")

    for axes in (distribution_axes, rate_axes):
        axes.set(xlabel="clicks before any purchase (the last step holds all longer sessions)", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(axis="y")
    return figure


@use_report_style()
def _plot_mean_f1(mean_scores: pl.DataFrame) -> Figure:
    """Plot each classifier's mean F1 against the window length, with a panel per split."""
    f1_columns = [column for column in F1_PANEL_TITLES if column in mean_scores.columns]
    figure = make_figure(CONTENT_WIDTH_INCHES, 3.3)
    panels = figure.subplots(1, len(f1_columns), squeeze=False)[0]
    for axes, f1_column in zip(panels, f1_columns, strict=True):
        for marker, series in zip(MARKERS, mean_scores.partition_by("classifier"), strict=False):
            axes.plot(series["window"], series[f1_column], marker=marker, label=series["classifier"][0])
        baseline_column = f1_column.replace("f1", "everyone_buys_f1")
        axes.axhline(mean_scores[baseline_column][0], color=GRAY, linestyle="--", label='"everyone buys"')
        cnn_column = f"cnn_{f1_column}"
        if cnn_column in mean_scores.columns:
            axes.axhline(mean_scores[cnn_column][0], color=TEXT_COLOR, linestyle=":", label="cnn")
        axes.set_title(F1_PANEL_TITLES[f1_column])
        axes.set(xlabel="window, days", ylabel="mean F1 of the feature sets", xticks=WINDOW_LENGTHS)
        axes.grid(axis="y")
    figure.legend(*panels[-1].get_legend_handles_labels(), loc="outside right upper")
    return figure


@use_report_style()
def _plot_f1_gains(results: pl.DataFrame) -> Figure:
    """Plot each feature set's F1 gain over the control, with a panel per classifier."""
    results_by_classifier = results.filter(pl.col("features") != "control").partition_by("classifier")
    figure = make_figure(CONTENT_WIDTH_INCHES, 3.4)
    panels = figure.subplots(1, len(results_by_classifier), sharey=True, squeeze=False)[0]
    for axes, classifier_results in zip(panels, results_by_classifier, strict=True):
        series_by_feature_set = classifier_results.partition_by("features")
        center_index = (len(series_by_feature_set) - 1) / 2
        for series_index, series in enumerate(series_by_feature_set):
            x_values = series["window"] + SERIES_SPACING_DAYS * (series_index - center_index)
            color = f"C{series_index}"
            axes.vlines(x_values, series["gain_low"], series["gain_high"], color=color, linewidth=1, alpha=0.6)
            axes.plot(x_values, series["gain"], MARKERS[series_index], markersize=4, label=series["features"][0])
        axes.axhline(0, color=TEXT_COLOR, linewidth=0.8)
        axes.set(title=classifier_results["classifier"][0], xlabel="window, days", xticks=WINDOW_LENGTHS)
        axes.grid(axis="y")
    panels[0].set_ylabel("F1 minus the control's")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(MARKERS))
    return figure
