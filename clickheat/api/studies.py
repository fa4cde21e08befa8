"""`trendiness` and `rules`: two published methods, applied to any shop's events."""

from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from clickheat.api.common import attach_summary, open_optional_directory, parse_options
from clickheat.api.configuration import RulesConfig, TrendinessConfig
from clickheat.applications.studies.rules.sessions import parse_groups
from clickheat.applications.studies.rules.terms import parse_thresholds
from clickheat.core.configuration import Settings
from clickheat.core.errors import ClickheatError
from clickheat.core.files import write_table, write_table_chunks
from clickheat.data.ingest.events import Source
from clickheat.data.ingest.side_tables import read_side_table
from clickheat.data.shards.shards import open_shards

if TYPE_CHECKING:
    import pandas as pd


@parse_options
def trendiness(events: Source, out: str | Path | None = None, *, config: TrendinessConfig) -> "pd.DataFrame":
    """Run the trendiness study, and return a row for each model.

    The directory `out` gets `items.parquet`, `trending.csv`, `results.csv` and `report.html`.
    """
    from clickheat.applications.report.trends import summarize_trend_results, write_trends_page
    from clickheat.applications.studies.trendiness.features import load_holiday_calendar
    from clickheat.applications.studies.trendiness.reviews import read_reviews
    from clickheat.applications.studies.trendiness.study import run_trend_study

    settings = Settings(test_from=config.test_from, seed=config.seed)
    holidays = load_holiday_calendar(config.country)
    with (
        open_optional_directory(out, "trendiness", config, events) as output_directory,
        open_shards(events, config.reading.to_plan(), config.sharding, validation=config.validation) as shards,
    ):
        reviews = None if config.reviews is None else read_reviews(config.reviews, shards.metadata.plan)
        study = run_trend_study(shards, reviews, holidays, settings, config.cnn)
        if output_directory:
            write_table_chunks(study.trends.iter_table_chunks(*study.day_range), output_directory / "items.parquet")
            write_table(study.trending_items, output_directory / "trending.csv")
            write_table(study.results, output_directory / "results.csv")
            write_trends_page(study, output_directory / "report.html")
    return attach_summary(study.results, summarize_trend_results(study.results.to_dicts()))


@parse_options
def rules(events: Source, out: str | Path | None = None, *, config: RulesConfig) -> "pd.DataFrame":
    """Find rules X ⇒ buy. Return a row for each that `qualifies`, by live confidence, and then for each that does not.

    `groups` maps a name to categories; a session joins the first group of which it viewed a category.
    The directory `out` gets `sessions.parquet`, `rules.csv`, `fell_short.csv` and `report.html`.
    """
    from clickheat.applications.report.rules import summarize_rules, write_rules_page
    from clickheat.applications.studies.rules.study import run_rule_study, validate_rule_limits

    validate_rule_limits(config.min_support, config.min_confidence)
    groups = parse_groups(config.groups)
    thresholds = parse_thresholds(config.thresholds)
    if config.items is not None and not groups:
        raise ClickheatError("--items supplies the categories of groups. Define one with --group, or leave it out.")
    with (
        open_optional_directory(out, "rules", config, events) as output_directory,
        open_shards(events, config.reading.to_plan(), config.sharding, validation=config.validation) as shards,
    ):
        items = None if config.items is None else read_side_table(config.items, "item", shards.metadata.plan)
        study = run_rule_study(
            shards, groups, items, thresholds, config.test_from, config.min_support, config.min_confidence
        )
        if output_directory:
            write_table(study.sessions, output_directory / "sessions.parquet")
            write_table(study.rules, output_directory / "rules.csv")
            write_table(study.rejected_rules, output_directory / "fell_short.csv")
            write_rules_page(study, output_directory / "report.html")
    table = pl.concat([study.rules, study.rejected_rules], how="diagonal")
    table = table.with_columns(qualifies=pl.col("shortfall").is_null())
    return attach_summary(table, summarize_rules(table.to_dicts()))
