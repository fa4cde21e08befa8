"""Format the comparison of models: the table for the terminal, and the sentences around it."""

from typing import Any

from rich.table import Table

from clickheat.core.formatting import format_amount
from clickheat.tasks.task import Task

BASELINE_MODELS = ("xgb-rfm", "xgb")

# Each maps a metric to its column header and format specification, which is None for an amount.
METRIC_COLUMNS = {
    "roc_auc": ("ROC-AUC", ".3f"),
    "pr_auc": ("PR-AUC", ".3f"),
    "skill": ("skill", ".4f"),
    "predicted_over_actual": ("pred/actual", ".2f"),
    "recall_top_5": ("top 5%", ".0%"),
    "f1": ("F1", ".3f"),
    "seconds": ("seconds", ".0f"),
}
AMOUNT_METRIC_COLUMNS = {
    "skill": ("skill", ".4f"),
    "rank_correlation": ("rank corr.", ".3f"),
    "predicted_over_actual": ("pred/actual", ".2f"),
    "top_10": ("top 10%", ".0%"),
    "mean_absolute_error": ("mean abs. error", None),
    "seconds": ("seconds", ".0f"),
}

# Maps the `split_method` of the metrics to a sentence about the moments of their `period`.
SPLIT_DESCRIPTIONS = {
    "time": "The labels were split by time: the {period} moments are later than all training moments.",
    "user": "The labels were split by user: no user has both training and {period} moments.",
    "given": "The labels were split as given in their split column.",
}


def format_rate(value: float) -> str:
    """Format `value` as a percentage with three significant digits."""
    return f"{format_amount(100 * value)}%"


def describe_held_out_labels(model_metrics: dict[str, Any], task: Task) -> str:
    """Return a sentence with the counts and the mean label of the held-out moments of an outcome `task`."""
    moments = "{moments:,} {period} moments of {users:,} users".format(**model_metrics)
    if task.objective.is_classification:
        positives = f"{model_metrics['positives']:,} ({format_rate(model_metrics['mean_label'])})"
        return f"Of the {moments}, {positives} are in the class '{task.class_names[1]}'."
    return f"In the {moments}, the mean {task.outcome_name} is {format_amount(model_metrics['mean_label'])}."


def describe_split(model_metrics: dict[str, Any]) -> str:
    """Return sentences on how the held-out moments of an outcome task were selected, and what that implies."""
    sentences = [SPLIT_DESCRIPTIONS[model_metrics["split_method"]].format(**model_metrics)]
    if model_metrics["period"] == "validation":
        cause = "It has no test rows, so the" if model_metrics["split_method"] == "given" else "The"
        sentences.append(f"{cause} results are from the validation rows, which also tuned the models.")
    if model_metrics["skill"] is None:
        sentences.append("The held-out labels are all equal, so most metrics are undefined.")
    return " ".join(sentences)


def describe_lead(metrics: dict[str, dict[str, Any]], model_name: str, baseline_name: str) -> str:
    """Return a sentence with the skill difference between `model_name` and `baseline_name`, and its 95% interval.

    >>> describe_lead({"cnn": {"skill_lead": {"xgb": {"lead": -0.01, "low": -0.02, "high": -0.001}}}}, "cnn", "xgb")
    'cnn loses to xgb: skill -0.0100 (95% interval -0.0200 to -0.0010).'
    """
    skill_lead = metrics[model_name]["skill_lead"][baseline_name]
    is_positive = skill_lead["lead"] > 0
    is_significant = skill_lead["low"] > 0 or skill_lead["high"] < 0
    if is_significant:
        comparison = f"{model_name} {'beats' if is_positive else 'loses to'} {baseline_name}"
    else:
        comparison = f"{model_name} {'leads' if is_positive else 'trails'} {baseline_name}, within noise"
    interval = f"{skill_lead['low']:+.4f} to {skill_lead['high']:+.4f}"
    return f"{comparison}: skill {skill_lead['lead']:+.4f} (95% interval {interval})."


def describe_leads(metrics: dict[str, dict[str, Any]]) -> list[str]:
    """Return a sentence for each pair of an XGBoost baseline and a model that contains a neural network."""
    baseline_names = [name for name in BASELINE_MODELS if name in metrics]
    network_names = [name for name in metrics if name in ("blend", "cnn") or "resnet" in name]
    return [
        describe_lead(metrics, network_name, baseline_name)
        for baseline_name in baseline_names
        for network_name in network_names
        if metrics[network_name]["skill_lead"]
    ]


def build_metrics_table(metrics: dict[str, dict[str, Any]], task: Task) -> Table:
    """Return a Rich table with a row for each model in `metrics`. Only that of a conversion `task` has a title."""
    title = None
    if task.is_conversion:
        first_model_metrics = next(iter(metrics.values()))  # the counts in the title are equal for all models
        title_template = "{moments:,} {period} moments; {converting_sessions:,} of {sessions:,} sessions convert"
        title = title_template.format(**first_model_metrics)
    columns = METRIC_COLUMNS if task.objective.is_classification else AMOUNT_METRIC_COLUMNS
    table = Table("model", title=title, box=None, title_justify="left")
    for header, _ in columns.values():
        table.add_column(header, justify="right")
    for model_name, model_metrics in metrics.items():
        values = [_format_metric(model_metrics[metric], format_spec) for metric, (_, format_spec) in columns.items()]
        table.add_row(model_name, *values)
    return table


def _format_metric(value: float | None, format_spec: str | None) -> str:
    if value is None:
        return "-"
    return format(value, format_spec) if format_spec else format_amount(value)
