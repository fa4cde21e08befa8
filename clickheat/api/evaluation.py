"""`evaluate`: measure a saved model, or its campaigns, on later events."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from clickheat.api.audiences import enable_account_ids
from clickheat.api.common import attach_summary, open_optional_directory, parse_options
from clickheat.api.configuration import EvaluateConfig
from clickheat.applications.campaigns.audience import get_campaign_duration
from clickheat.applications.campaigns.campaign_groups import read_campaign_groups
from clickheat.applications.campaigns.campaign_outcomes import look_up_outcomes, measure_outcomes
from clickheat.applications.campaigns.evaluation_moments import NoEvaluationDataError, read_evaluation_labels
from clickheat.applications.campaigns.monitoring import (
    compute_weekly_metrics,
    get_retraining_advice,
)
from clickheat.applications.campaigns.uplift import describe_uplift, estimate_uplift
from clickheat.core.progress import log
from clickheat.data.ingest.events import Source
from clickheat.data.shards.shards import Shards
from clickheat.dataset.user_sampling import UserSample, sample_uniformly
from clickheat.inference.forecasts import describe_forecasts
from clickheat.inference.model_selection import load_daily_run
from clickheat.inference.run import Run, resolve_run
from clickheat.tasks.task import Task

if TYPE_CHECKING:
    import pandas as pd

    from clickheat.applications.findings.detection import Findings


@parse_options
def evaluate(
    run: Run | str | Path, events: Source, *, out: str | Path | None = None, config: EvaluateConfig
) -> "pd.DataFrame":
    """Return the held-out metrics, and then the metrics of each week of `events` after the training data.

    A run of a label table is evaluated on the rows of `labels` that it was not trained on. If the horizon of an
    outcome task is longer than a week, so are the periods.

    Given the file of an `audience`, compare its mailed group with its control group instead. With several files, the
    column `audience` names each row's file. With `out`, all of this is also written to the page `out/report.html`.
    """
    with open_optional_directory(out, "evaluation", config, run, events) as output_directory:
        page_path = output_directory / "report.html" if output_directory else None
        if config.audience:
            result = _evaluate_campaigns(run, events, config, page_path)
        else:
            result = _evaluate_model(resolve_run(run), events, config, page_path)
    if out is not None:
        log.info(f"Wrote {Path(out) / 'report.html'}")
    return result


def _evaluate_model(run: Run, events: Source, config: EvaluateConfig, page_path: Path | None) -> "pd.DataFrame":
    with run.open_events(events, config.input) as shards:
        labels = read_evaluation_labels(config.labels, run.task, shards)
        sample = _sample_users(shards, labels)
        coverage = run.measure_coverage(shards)
        weekly_metrics = compute_weekly_metrics(run, shards, sample, coverage, config.input.side_tables, labels)
        recommendation = get_retraining_advice(weekly_metrics, run.task)
        if page_path:
            findings = _find_new_shortfalls(run, shards, sample if labels is None else None)
            _write_page(page_path, run, findings, weekly_metrics, recommendation, uplift_tables={})
    lines = [recommendation, *describe_forecasts(weekly_metrics.row(-1, named=True))]
    return _attach_conclusion(weekly_metrics, lines, run.task)


def _evaluate_campaigns(
    run: Run | str | Path, events: Source, config: EvaluateConfig, page_path: Path | None
) -> "pd.DataFrame":
    daily_run = enable_account_ids(load_daily_run(run))
    task = daily_run.task
    paths = [config.audience] if isinstance(config.audience, str | PathLike) else config.audience or []
    campaigns = [read_campaign_groups(Path(path), get_campaign_duration(task)) for path in paths]
    with daily_run.open_events(events, config.input) as shards:
        labels = read_evaluation_labels(config.labels, task, shards)
        validation = daily_run.validate_events(shards)
        validation.drop_issues("event_drift").report_issues()  # the uplift does not depend on the model's inputs
        coverage = daily_run.measure_coverage(shards, min(campaign.start_time_us for campaign in campaigns))
        uplift_tables = {}
        for campaign in campaigns:
            if labels is None:
                outcomes = measure_outcomes(campaign, task, shards, coverage, validation)
            else:
                outcomes = look_up_outcomes(campaign, labels)
            uplift_tables[campaign.audience_name] = estimate_uplift(campaign, outcomes, task)
        if page_path:
            main_run = resolve_run(run)
            sample = _sample_users(shards, labels)
            coverage = coverage.move_baseline(shards.period.end)
            try:
                weekly_metrics = compute_weekly_metrics(
                    main_run, shards, sample, coverage, config.input.side_tables, labels
                )
                recommendation = get_retraining_advice(weekly_metrics, main_run.task)
            except NoEvaluationDataError as error:  # a campaign can end before the model has new labels
                weekly_metrics = None
                recommendation = str(error)
            findings = _find_new_shortfalls(main_run, shards, sample if labels is None else None)
            _write_page(page_path, main_run, findings, weekly_metrics, recommendation, uplift_tables)
    return _combine_uplift_tables(uplift_tables, task)


def _sample_users(shards: Shards, labels: pl.DataFrame | None) -> UserSample:
    return sample_uniformly(shards, None if labels is None else labels["user"].unique())


def _combine_uplift_tables(uplift_tables: dict[str, pl.DataFrame], task: Task) -> "pd.DataFrame":
    if len(uplift_tables) == 1:
        (table,) = uplift_tables.values()
        return _attach_conclusion(table, [describe_uplift(table, task)], task)
    named_tables = [table.select(pl.lit(name).alias("audience"), pl.all()) for name, table in uplift_tables.items()]
    summaries = [f"{name}: {describe_uplift(table, task)}" for name, table in uplift_tables.items()]
    return _attach_conclusion(pl.concat(named_tables), summaries, task)


def _attach_conclusion(table: pl.DataFrame, lines: list[str], task: Task) -> "pd.DataFrame":
    """Return `attach_summary`, with the description of an outcome `task` in `attrs["outcome"]`."""
    frame = attach_summary(table, lines)
    if not task.is_conversion:
        frame.attrs["outcome"] = task.outcome_description
    return frame


def _find_new_shortfalls(run: Run, shards: Shards, sample: UserSample | None) -> "Findings | None":
    """Return the findings since training, or None if `run` has an outcome task and the events have no funnel.

    `sample` is a uniform sample of all users in `shards`, if the caller has one.
    """
    from clickheat.applications.findings.detection import find_shortfalls  # needed only for a page

    if not run.task.is_conversion and "purchase" not in shards.metadata.roles.values():
        return None
    log.info("Looking for lost orders")
    sample = sample or sample_uniformly(shards)
    findings = find_shortfalls(sample.events, sample.rates, after_time_us=run.trained_until)
    return findings if run.task.is_conversion or findings.tested_group_count else None


def _write_page(
    path: Path,
    run: Run,
    findings: "Findings | None",
    weekly_metrics: pl.DataFrame | None,
    recommendation: str,
    uplift_tables: dict[str, pl.DataFrame],
) -> None:
    from clickheat.applications.report.weekly import write_weekly_page  # imports matplotlib

    write_weekly_page(
        path,
        run=run,
        weekly_metrics=weekly_metrics,
        recommendation=recommendation,
        findings=findings,
        uplift_tables=uplift_tables,
    )
