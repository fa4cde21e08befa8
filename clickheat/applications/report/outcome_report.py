"""The `report.html` of a target or a label table: the question and an overview, followed by the evaluation."""

from pathlib import Path
from typing import Any

import polars as pl

from clickheat.applications.campaigns.summary import AudienceSummary, MissingAudience
from clickheat.applications.explanations.age_spans import format_duration_in_words
from clickheat.applications.explanations.outcome_diagnostics import OutcomeDiagnostics
from clickheat.applications.findings.detection import Findings
from clickheat.applications.report import curves, segments
from clickheat.applications.report.comparison import (
    describe_held_out_labels,
    describe_split,
    format_rate,
)
from clickheat.applications.report.page import write_page
from clickheat.applications.report.run_report import describe_skill_comparison
from clickheat.applications.segments.profiles import SegmentProfiles
from clickheat.core.durations import format_duration
from clickheat.core.formatting import format_amount
from clickheat.inference.current_scores import SCORES_FILE_NAME
from clickheat.inference.run import Run
from clickheat.tasks.label_task import LabelTask
from clickheat.tasks.task import Task


def write_outcome_report(
    path: Path,
    run: Run,
    *,
    input_summary: dict[str, Any],
    warnings: list[str],
    diagnostics: OutcomeDiagnostics | None = None,
    explanations: dict[str, Any] | None = None,
    findings: Findings | None = None,
    score_times: pl.Series | None = None,
    audience: AudienceSummary | MissingAudience | None = None,
    profiles: SegmentProfiles | None = None,
) -> None:
    """Write the report of `run` to `path`, omitting each section whose argument is None.

    `explanations` is the result of `build_explanations_context`, and `score_times` the `time` column of scores.csv.
    """
    task = run.task
    model_name = run.model.name
    metrics = run.held_out.metrics
    selected_metrics = metrics[model_name]
    moment_times = run.held_out.predictions["time"].dt.convert_time_zone(run.timezone)
    has_skill = selected_metrics["skill"] is not None
    has_total = selected_metrics["predicted_over_actual"] is not None
    diagnostics = diagnostics if has_skill else None
    write_page(
        "outcome_report.html",
        path,
        title="Predicting your labels" if task.name == LabelTask.name else f"Predicting {task.outcome_name}",
        question=format_question(task),
        outcome=_describe_outcome(task),
        warnings=warnings,
        input_summary=input_summary,
        task=task,
        model_name=model_name,
        metrics=metrics,
        has_total=has_total,
        format_label_value=format_rate if task.objective.is_classification else format_amount,
        skill_comparison=describe_skill_comparison(metrics, model_name, "this outcome") if has_skill else None,
        label_summary=describe_held_out_labels(selected_metrics, task),
        split_summary=describe_split(selected_metrics),
        mean_score=run.held_out.predictions[model_name].mean(),
        held_out_start=moment_times.min(),
        held_out_end=moment_times.max(),
        diagnostics=diagnostics,
        figures=_plot_diagnostics(diagnostics, task, has_total) if diagnostics else None,
        explanations=explanations,
        findings=findings,
        scores_file_name=SCORES_FILE_NAME,
        score_times=[] if score_times is None else score_times.dt.convert_time_zone(run.timezone),
        audience=audience if isinstance(audience, AudienceSummary) else None,
        missing_audience_reason=audience.reason if isinstance(audience, MissingAudience) else None,
        segments=segments.build_segments_context(profiles) if profiles else None,
    )


def format_question(task: Task) -> str:
    """Return the question that `task` asks."""
    population = f"each user with an event in the last {format_duration_in_words(task.max_event_age)}"
    if task.ineligibility_description:
        population += f" and without {task.ineligibility_description}"
    if task.name == LabelTask.name:
        population = "each user and time in the label table"
    if task.objective.is_classification:
        return f"For {population}, what is the probability of {_describe_outcome(task)}?"
    return f"For {population}, what will {_describe_outcome(task)} be?"


def _describe_outcome(task: Task) -> str:
    """Return the outcome's description with the unit of its horizon in full."""
    if not task.horizon_us:
        return task.outcome_description
    outcome = task.outcome_description.removesuffix(format_duration(task.horizon_us))
    return outcome + format_duration_in_words(task.horizon_us)


def _plot_diagnostics(diagnostics: OutcomeDiagnostics, task: Task, has_total: bool) -> dict[str, Any]:
    """Return the charts by name. Gains need `has_total`, which is false if negative labels cancel the others."""
    top_means = diagnostics.top_means
    figures = {"calibration": curves.plot_outcome_calibration(diagnostics.calibration_curves, task)}
    if has_total:
        figures["gains"] = curves.plot_outcome_gains(top_means, task)
    figures["top_means"] = curves.plot_top_means(top_means, task)
    if diagnostics.precision_recall_curves is not None:
        figures["precision_recall"] = curves.plot_precision_recall(
            diagnostics.precision_recall_curves, top_means.mean_label, "positive moments", "are positive"
        )
    return figures
