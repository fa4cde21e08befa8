"""The page and the terminal summary of the purchase rule study."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from clickheat.applications.report.page import format_number, write_page
from clickheat.applications.report.style import BLUE, CONTENT_WIDTH_INCHES, GRAY, make_figure, use_report_style
from clickheat.applications.studies.rules.mining import TOP_RULE_COUNT
from clickheat.applications.studies.rules.study import RuleStudy
from clickheat.applications.studies.rules.terms import expand_grid


def write_rules_page(study: RuleStudy, path: Path) -> None:
    """Write the HTML page of `study` to `path`."""
    histogram_figures = {
        group.name: _plot_page_histogram(group.page_histogram) for group in study.groups if group.conversion_count
    }
    write_page(
        "rules.html",
        path,
        title="Purchase rules",
        study=study,
        histogram_figures=histogram_figures,
        top_rule_count=TOP_RULE_COUNT,
        combination_count=len(expand_grid(study.grid)),
    )


def summarize_rules(rules: Sequence[Mapping[Any, Any]]) -> Iterator[str]:
    """Yield terminal lines with each group's top qualifying `rules`, or its rejected ones if none qualifies."""
    if not rules:
        yield "No rule was found: nothing sets the earlier buying sessions apart."
    for group_name in dict.fromkeys(rule["group"] for rule in rules):
        group_rules = [rule for rule in rules if rule["group"] == group_name]
        qualifying_rules = [rule for rule in group_rules if rule["qualifies"]]
        if qualifying_rules:
            heading = f"the top of {len(qualifying_rules):,} qualifying"
        else:
            heading = "no rule qualifies. These fell short"
        conversion_rate = group_rules[0]["confidence"] / group_rules[0]["lift"]
        yield f"Group {group_name!r}, in which {conversion_rate:.1%} of sessions buy: {heading}"
        for rule in (qualifying_rules or group_rules)[:TOP_RULE_COUNT]:
            yield f"  {_format_rule(rule)}"


def _format_rule(rule: Mapping[Any, Any]) -> str:
    test_confidence = format_number(rule["later_confidence"], ".0%", placeholder="no match")
    live_confidence = format_number(rule["live_confidence"], ".0%", placeholder="no match")
    return f"{rule['sentence']} (later: {test_confidence}, live: {live_confidence}, support: {rule['support']:.2%})"


@use_report_style()
def _plot_page_histogram(histogram: pl.DataFrame) -> Figure:
    bin_starts = histogram["bin_start"]
    bin_width = bin_starts[1] - bin_starts[0]
    colors = [BLUE] * (len(bin_starts) - 1) + [GRAY]  # the last bin is the overflow bin
    figure = make_figure(CONTENT_WIDTH_INCHES, 2.6)
    axes = figure.subplots()
    axes.bar(bin_starts, histogram["session_count"], width=bin_width, align="edge", color=colors, edgecolor="white")
    axes.set(title="Length of the buying sessions", ylabel="sessions", xticks=bin_starts)
    axes.set_xlabel(f"pages (the grey bar holds {bin_starts[-1]} or more)")
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(axis="y")
    return figure
