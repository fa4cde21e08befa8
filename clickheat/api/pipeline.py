"""`run`: compare the models, refit the default one, and write the findings, audience, segments and report."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from clickheat.api.audiences import archive_default_audience, write_default_audience
from clickheat.api.common import make_output_guard, parse_options
from clickheat.api.configuration import FitConfig
from clickheat.api.daily_model import DailyTrainingResult, run_optional_stage, start_daily_training
from clickheat.applications.campaigns.summary import AudienceSummary, MissingAudience
from clickheat.applications.explanations.diagnostics import Diagnostics, compute_diagnostics, compute_explanations
from clickheat.applications.explanations.gains import compute_audience_gains
from clickheat.applications.explanations.outcome_diagnostics import compute_outcome_diagnostics
from clickheat.applications.findings.detection import FINDINGS_FILE_NAME, Findings, find_shortfalls
from clickheat.applications.report.explanations import build_explanations_context
from clickheat.applications.report.outcome_report import write_outcome_report
from clickheat.applications.report.run_report import write_run_report
from clickheat.applications.segments.assignment import CLUSTER_SAMPLE_SIZE
from clickheat.applications.segments.profiles import SegmentProfiles, build_segment_profiles
from clickheat.applications.segments.segmentation import write_segments
from clickheat.core.errors import ClickheatError
from clickheat.core.files import resolve_local_path, write_table
from clickheat.core.outputs import SEGMENTS_FILE_NAME
from clickheat.core.progress import log
from clickheat.data.ingest.events import Events, Source
from clickheat.data.shards.shards import InMemoryShards, Shards
from clickheat.data.validation.input_summary import build_input_summary
from clickheat.dataset.dataset import Dataset
from clickheat.dataset.examples import Examples
from clickheat.dataset.leakage_events import describe_leaking_events
from clickheat.dataset.loader import DatasetLoader, open_loader
from clickheat.inference.build import build_run
from clickheat.inference.current_scores import SCORES_FILE_NAME, score_default_moments
from clickheat.inference.forecasts import describe_forecasts
from clickheat.inference.last_sessions import score_last_sessions
from clickheat.inference.run import Run
from clickheat.inference.storage import DailyModelRecord
from clickheat.training.fit import DEFAULT_MODEL_NAMES
from clickheat.training.hyperparameters import Hyperparameters

REPORT_FILE_NAME = "report.html"


@parse_options
def run(events: Source, out: str | Path, *, hyperparameters: Hyperparameters | None = None, config: FitConfig) -> Run:
    """Write a run directory with `report.html`, `findings.csv` and `audience.csv`, and return the refitted model.

    With `target` or `labels`, it also has `scores.csv`, and has findings only if the events have orders.
    """
    return run_pipeline(events, out, config, hyperparameters, warnings=[])


def run_pipeline(
    events: Source, out: str | Path, config: FitConfig, hyperparameters: Hyperparameters | None, warnings: list[str]
) -> Run:
    """Execute the stages of `run`. `warnings` are displayed at the top of the report."""
    with (
        make_output_guard(config, events).open_directory(out, "run") as directory,
        open_loader(events, config) as loader,
    ):
        write_outputs = _write_conversion_outputs if loader.settings.is_conversion else _write_outcome_outputs
        main_run = write_outputs(loader, hyperparameters, warnings, directory, resolve_local_path(out))
        archive_default_audience(out, directory)
    return replace(main_run, directory=resolve_local_path(out))


def _write_conversion_outputs(
    loader: DatasetLoader,
    hyperparameters: Hyperparameters | None,
    warnings: list[str],
    directory: Path,
    previous_directory: Path,
) -> Run:
    """Write the models and the other files of a conversion task to `directory`, and return the main model."""
    dataset = loader.load_dataset(with_test_split=True)
    input_summary = build_input_summary(loader.sampler.validated.validator)

    with start_daily_training(loader, hyperparameters) as wait_for_daily_model:
        main_run, diagnostics = _train_main_model(dataset, hyperparameters)
        findings = _write_findings(dataset, directory)
        uniform_events = _select_uniform_events(dataset)
        del dataset  # frees its memory for the daily model
        shards = loader.shards.transform_events(main_run.translate_events)
        write_table(score_last_sessions(main_run, shards), directory / "last_sessions.csv")
        daily_result = wait_for_daily_model()
    main_run = _write_models(main_run, daily_result, directory)

    daily_run = daily_result if isinstance(daily_result, Run) else None
    user_level_run = daily_run or main_run
    audience = _write_audience(user_level_run, daily_result, shards, directory, previous_directory)
    profiles = _write_segments(user_level_run, uniform_events, input_summary["users"], directory)

    log.info("Writing the report")
    write_run_report(
        directory / REPORT_FILE_NAME,
        held_out=main_run.held_out,
        renderer=main_run.encoder.renderer,
        task=main_run.task,
        diagnostics=diagnostics,
        profiles=profiles,
        input_summary=input_summary,
        warnings=[*warnings, *filter(None, [main_run.task.warning])],
        findings=findings,
        audience=audience,
        audience_gains=compute_audience_gains(daily_run, loader.shards) if daily_run else None,
        forecasts=describe_forecasts(user_level_run.held_out.metrics[user_level_run.model.name]),
    )
    return main_run


def _write_outcome_outputs(
    loader: DatasetLoader,
    hyperparameters: Hyperparameters | None,
    warnings: list[str],
    directory: Path,
    previous_directory: Path,
) -> Run:
    """Write the model of a target or a label table to `directory`, and every other file whose stage succeeds."""
    dataset = loader.load_dataset(with_test_split=True)
    input_summary = build_input_summary(loader.sampler.validated.validator)
    if leaking_names := dataset.examples.encoder.event_names.excluded_names:
        input_summary["warnings"].append(describe_leaking_events(leaking_names))
    evaluated_run, final_run, held_out = build_run(
        dataset, DEFAULT_MODEL_NAMES, refit=True, hyperparameters=hyperparameters
    )
    final_run.write(directory)

    warnings = list(warnings)
    try_stage = partial(_try_stage, warnings)
    diagnostics = try_stage("charts", partial(compute_outcome_diagnostics, evaluated_run, held_out))
    explanations = try_stage("key signals or top losses", partial(_build_explanations, evaluated_run, held_out))
    findings = None
    if input_summary["conversions"]:
        findings = try_stage("findings", partial(_write_any_findings, dataset, directory))
    events = dataset.events
    del dataset, held_out  # frees their memory for scoring

    shards = loader.shards.transform_events(final_run.translate_events)
    score_times = try_stage("scores", partial(_write_scores, final_run, shards, directory))
    audience = try_stage("audience", partial(write_default_audience, final_run, shards, directory, previous_directory))
    profiles = try_stage("segments", partial(_write_segments, final_run, events, input_summary["users"], directory))

    log.info("Writing the report")
    write_report = partial(
        write_outcome_report,
        directory / REPORT_FILE_NAME,
        final_run,
        input_summary=input_summary,
        warnings=warnings,
        diagnostics=diagnostics,
        explanations=explanations,
        findings=findings,
        score_times=score_times,
        audience=audience,
        profiles=profiles,
    )
    try_stage("report", write_report)
    return final_run


def _try_stage[T](warnings: list[str], output_name: str, stage: Callable[[], T]) -> T | None:
    """Return the result of `stage`. If it fails, log the cause, append it to `warnings` and return None."""
    try:
        return stage()
    except Exception as error:
        is_expected = isinstance(error, ClickheatError)
        cause = str(error) if is_expected else f"That stage failed with {type(error).__name__}: {error}"
        warnings.append(f"The run has no {output_name}. {cause}")
        log.warning(warnings[-1], exc_info=not is_expected)
        return None


def _build_explanations(run: Run, held_out: Examples) -> dict[str, Any]:
    return build_explanations_context(compute_explanations(run, held_out), run.held_out, run.encoder.renderer, run.task)


def _write_scores(run: Run, shards: Shards, directory: Path) -> pl.Series:
    """Write the scores at the default moments, and return their times."""
    scores = score_default_moments(run, shards)
    write_table(scores, directory / SCORES_FILE_NAME)
    return scores["time"]


def _write_any_findings(dataset: Dataset, directory: Path) -> Findings | None:
    """Write the findings, unless no group of sessions can be tested, as in a log that has only order lines."""
    findings = find_shortfalls(dataset.events, dataset.sampling_rates)
    if not findings.tested_group_count:
        return None
    write_table(findings.table, directory / FINDINGS_FILE_NAME)
    return findings


def _train_main_model(dataset: Dataset, hyperparameters: Hyperparameters | None) -> tuple[Run, Diagnostics]:
    """Compare all models. Return the refitted blend, and diagnostics from before the refit."""
    result = build_run(dataset, DEFAULT_MODEL_NAMES, refit=True, hyperparameters=hyperparameters)
    return result.final_run, compute_diagnostics(result.evaluated_run, result.held_out_examples)


def _write_findings(dataset: Dataset, directory: Path) -> Findings:
    log.info("Looking for lost orders")
    findings = find_shortfalls(dataset.events, dataset.sampling_rates)
    write_table(findings.table, directory / FINDINGS_FILE_NAME)
    return findings


def _select_uniform_events(dataset: Dataset) -> Events:
    """Return the events of `dataset` without the users who were sampled only because they converted."""
    rates = dataset.sampling_rates
    if rates.non_converter_rate == rates.converter_rate:
        return dataset.events
    table = dataset.events.table
    return replace(dataset.events, table=table.filter(rates.compute_uniform_mask(table["user"])))


def _write_models(main_run: Run, daily_result: DailyTrainingResult, directory: Path) -> Run:
    """Write the main model and any daily model. Return the main model with its record of the daily one."""
    if isinstance(daily_result, Run):
        return main_run.write_with_daily_model(directory, daily_result)
    if isinstance(daily_result, MissingAudience):
        main_run = replace(main_run, daily_model=DailyModelRecord(None))
    main_run.write(directory)
    return main_run


def _write_audience(
    run: Run, daily_result: DailyTrainingResult, shards: Shards, directory: Path, previous_directory: Path
) -> AudienceSummary | MissingAudience:
    """Write the default audience, or return the reason why the daily model could not be trained."""
    if isinstance(daily_result, MissingAudience):
        return daily_result
    return run_optional_stage(partial(write_default_audience, run, shards, directory, previous_directory))


def _write_segments(run: Run, events: Events, user_count: int, directory: Path) -> SegmentProfiles | None:
    """Fit and save segments with the refitted network, which is the one that will assign later users to them."""
    try:
        profiles = build_segment_profiles(run, InMemoryShards(events), None, max_user_count=CLUSTER_SAMPLE_SIZE)
    except ClickheatError as error:
        log.warning(f"The report has no segments. {error}")
        return None
    write_segments([profiles.segmentation], directory / SEGMENTS_FILE_NAME)
    return replace(profiles, user_count=user_count)
