"""The key signals and the top losses of a run's report, which `explanations_section.html` renders for any task."""

from functools import partial
from typing import Any

from clickheat.applications.explanations.diagnostics import ModelExplanations
from clickheat.applications.explanations.losses import describe_loss, select_top_losses
from clickheat.applications.explanations.occlusion import format_score
from clickheat.applications.report import heatmaps
from clickheat.applications.report.loss_table import format_loss_table
from clickheat.heatmap.renderer import Renderer
from clickheat.models.held_out import HeldOutResults
from clickheat.tasks.task import Task

TOP_LOSS_COUNT = 3  # of underpredicted moments, and of overpredicted ones
MAX_SIGNAL_COUNT = 6  # in the table of key signals


def build_explanations_context(
    explanations: ModelExplanations, held_out: HeldOutResults, renderer: Renderer, task: Task
) -> dict[str, Any]:
    """Return the value of the template variable `explanations`."""
    key_signals = explanations.key_signals
    top_losses = select_top_losses(held_out, task, TOP_LOSS_COUNT)
    return {
        "signals": key_signals.head(MAX_SIGNAL_COUNT).to_dicts(),
        "format_score": "{:.2%}".format
        if task.objective.is_classification
        else partial(format_score, objective=task.objective),
        "signals_figure": None if key_signals.is_empty() else heatmaps.plot_signals(key_signals, renderer, task),
        "example_sentences": explanations.example.sentences,
        "example_figure": heatmaps.plot_explanation(explanations.example, renderer),
        "top_losses_figure": heatmaps.plot_top_losses(
            top_losses, held_out.heatmaps, renderer, task, [], table_title=""
        ),
        "loss_table_rows": format_loss_table(explanations.loss_table, task),
        "loss_sentence": describe_loss(explanations.loss_table, task),
    }
