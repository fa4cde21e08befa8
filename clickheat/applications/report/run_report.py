"""A run's `report.html`: a non-technical overview, followed by the evaluation and the diagnostics of its models."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from clickheat.applications.campaigns.summary import AudienceSummary, MissingAudience
from clickheat.applications.explanations.age_spans import format_duration_in_words
from clickheat.applications.explanations.diagnostics import Diagnostics
from clickheat.applications.explanations.gains import TOP_FRACTION, GainsCurves
from clickheat.applications.findings.detection import Findings
from clickheat.applications.report import curves, segments
from clickheat.applications.report.explanations import build_explanations_context
from clickheat.applications.report.page import write_page
from clickheat.applications.segments.profiles import SegmentProfiles
from clickheat.core.durations import parse_duration
from clickheat.heatmap.renderer import Renderer
from clickheat.models.held_out import HeldOutResults
from clickheat.tasks.task import Task
from clickheat.training.fit import BLEND_NAME


class ComparisonPhrases(NamedTuple):
    """The wording for a skill difference whose 95% interval is above 0, is below 0, or contains 0."""

    better: str
    worse: str
    inconclusive: str


MIN_RELIABLE_BUYER_COUNT = 100  # with fewer buyers, the report qualifies the gains as approximate
Z_SCORE_95 = 1.96
BASELINE_DESCRIPTIONS = {"xgb-rfm": "an RFM model", "xgb": "XGBoost alone"}
BASELINE_PHRASES = ComparisonPhrases("is clearly better than", "is clearly worse than", "is not clearly different from")

# The blend consists of xgb and the CNN, so its difference from xgb is the contribution of the CNN.
ABLATION_PHRASES = ComparisonPhrases(
    "its CNN clearly adds to", "its CNN clearly does harm beside", "its CNN makes no clear difference to"
)


def write_run_report(
    path: Path,
    *,
    held_out: HeldOutResults,
    renderer: Renderer,
    task: Task,
    diagnostics: Diagnostics,
    profiles: SegmentProfiles | None,
    input_summary: dict[str, Any],
    warnings: list[str],
    findings: Findings | None = None,
    audience: AudienceSummary | MissingAudience | None = None,
    audience_gains: GainsCurves | None = None,
    forecasts: Sequence[str] = (),
) -> None:
    """Write the report to `path`, omitting each section whose argument is None.

    `input_summary` is the result of `build_input_summary`. `audience_gains` and `forecasts` describe the model that
    ranked the `audience`.
    """
    model_name = diagnostics.model_names[0]
    is_daily = not task.is_session_level
    moment_times = held_out.predictions["time"]
    write_page(
        "report.html",
        path,
        title="Where orders are lost, and who is about to buy" if findings else "Which visitors are about to buy",
        warnings=warnings,
        input_summary=input_summary,
        findings=findings,
        forecast_sentences=forecasts,
        task=task,
        is_daily=is_daily,
        model_name=model_name,
        metrics=held_out.metrics,
        skill_comparison=describe_skill_comparison(held_out.metrics, model_name),
        held_out_start=moment_times.min(),
        held_out_end=moment_times.max(),
        segments=segments.build_segments_context(profiles) if profiles else None,
        **_build_audience_context(audience),
        **_build_gains_context(diagnostics, audience_gains, is_daily),
        explanations=build_explanations_context(diagnostics.explanations, held_out, renderer, task),
        **_build_diagnostics_context(diagnostics, held_out),
    )


def describe_gains_comparison(gains: GainsCurves, population: str) -> str:
    """Return a sentence that compares the top recall of the model with that of the best baseline rule.

    `population` is the plural noun for what was ranked. The significance test counts each buyer as one observation.
    """
    model_recall = gains.get_top_recall(gains.model_name)
    rule_recall = gains.get_top_recall(gains.best_rule_name)
    variance_sum = model_recall * (1 - model_recall) + rule_recall * (1 - rule_recall)
    standard_error = math.sqrt(variance_sum / gains.buyer_count)
    is_significant = abs(model_recall - rule_recall) > Z_SCORE_95 * standard_error
    if not is_significant:
        phrase = "too close to tell from"
    elif model_recall > rule_recall:
        phrase = "clearly more than"
    else:
        phrase = "clearly fewer than"
    is_small_sample = gains.buyer_count < MIN_RELIABLE_BUYER_COUNT
    small_sample_warning = f" (rough figures: only {gains.buyer_count} people bought)" if is_small_sample else ""
    return (
        f"On days that it had not learned from, the model's top {TOP_FRACTION:.0%} of {population} included "
        f"{model_recall:.0%} of those who went on to buy, {phrase} the {rule_recall:.0%} of the best plain rule, "
        f"“{gains.best_rule_name}”{small_sample_warning}."
    )


def describe_skill_comparison(
    metrics: dict[str, dict[str, Any]], model_name: str, outcome: str = "who converts"
) -> str:
    """Return a sentence that compares `model_name` with the XGBoost baselines, or else with the constant model."""
    skill_leads = metrics[model_name]["skill_lead"]
    baselines = {name: description for name, description in BASELINE_DESCRIPTIONS.items() if name in skill_leads}
    if not baselines:
        baselines = {"base-rate": "a constant guess"}
    clauses = [_describe_skill_lead(metrics, model_name, name, description) for name, description in baselines.items()]
    sentence = f"At predicting {outcome}, the {model_name} model {', and '.join(clauses)}."
    if skill_leads["base-rate"]["low"] <= 0:
        scores = "probabilities" if "roc_auc" in metrics[model_name] else "predictions"
        sentence += f" On this data its {scores} are not clearly better than a constant guess."
    return sentence


def _describe_skill_lead(
    metrics: dict[str, dict[str, Any]], model_name: str, baseline_name: str, baseline_description: str
) -> str:
    """Return a clause that compares two models. It claims a difference only if the 95% interval excludes 0."""
    skill_lead = metrics[model_name]["skill_lead"][baseline_name]
    is_ablation = model_name == BLEND_NAME and baseline_name == "xgb"
    phrases = ABLATION_PHRASES if is_ablation else BASELINE_PHRASES
    if skill_lead["low"] > 0:
        phrase = phrases.better
    elif skill_lead["high"] < 0:
        phrase = phrases.worse
    else:
        phrase = phrases.inconclusive
    skills = f"skill {metrics[model_name]['skill']:.3f} against {metrics[baseline_name]['skill']:.3f}"
    interval = f"{skill_lead['low']:+.4f} to {skill_lead['high']:+.4f}"
    return f"{phrase} {baseline_description} ({skills}; 95% interval of the lead {interval})"


def _build_audience_context(audience: AudienceSummary | MissingAudience | None) -> dict[str, Any]:
    if isinstance(audience, AudienceSummary):
        horizon_text = format_duration_in_words(parse_duration(audience.horizon))
        return {"audience": audience, "horizon_text": horizon_text, "missing_audience_reason": None}
    return {"audience": None, "missing_audience_reason": None if audience is None else audience.reason}


def _build_gains_context(
    diagnostics: Diagnostics, audience_gains: GainsCurves | None, is_daily: bool
) -> dict[str, Any]:
    """Return the gains curves, their figures, and the overview's sentence on them.

    The overview describes the audience's gains, or else those before the first cart. It does not use the gains over
    entire sessions, because a session's highest score usually occurs at the checkout, which is too late to act on.
    """
    pre_cart_gains = None
    session_gains_figure = None
    if is_daily:
        audience_gains = diagnostics.gains
    else:
        session_gains_figure = curves.plot_gains(diagnostics.gains, "At any point of a visit", "sessions")
        if diagnostics.pre_cart_gains.buyer_count:
            pre_cart_gains = diagnostics.pre_cart_gains

    audience_gains_figure = None
    if audience_gains:
        audience_gains_figure = curves.plot_gains(audience_gains, "Tonight's list", "recent visitors")
    pre_cart_gains_figure = None
    if pre_cart_gains:
        pre_cart_gains_figure = curves.plot_gains(pre_cart_gains, "During a visit, before any cart", "sessions")

    overview_gains = audience_gains or pre_cart_gains
    gains_comparison = None
    if overview_gains and overview_gains.buyer_count:
        population = "recent visitors" if audience_gains else "visitors with no cart yet"
        gains_comparison = describe_gains_comparison(overview_gains, population)
    return {
        "gains_comparison": gains_comparison,
        "audience_gains": audience_gains,
        "audience_gains_figure": audience_gains_figure,
        "pre_cart_gains": pre_cart_gains,
        "pre_cart_gains_figure": pre_cart_gains_figure,
        "session_gains_figure": session_gains_figure,
    }


def _build_diagnostics_context(diagnostics: Diagnostics, held_out: HeldOutResults) -> dict[str, Any]:
    base_rate = held_out.predictions["label"].to_numpy().mean()
    click_bin_count = diagnostics.metrics_by_click.drop_nulls("roc_auc")["clicks"].n_unique()
    click_metrics = list(curves.CLICK_METRIC_LABELS) if click_bin_count > 1 else []
    return {
        "diagnostics": diagnostics,
        "precision_recall_figure": curves.plot_precision_recall(
            diagnostics.precision_recall_curves, base_rate, "converting moments", "convert"
        ),
        "calibration_figure": curves.plot_calibration(diagnostics),
        "click_metric_figures": [curves.plot_metric_by_click(diagnostics, metric) for metric in click_metrics],
    }
