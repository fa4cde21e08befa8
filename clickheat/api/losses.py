"""`top_losses` and `loss_table`: inspect a run's errors on its held-out moments."""

from pathlib import Path
from typing import TYPE_CHECKING

from clickheat.api.common import attach_summary, make_output_guard, parse_options
from clickheat.api.configuration import TopLossesConfig
from clickheat.applications.explanations.losses import compute_loss_table, describe_loss, select_top_losses
from clickheat.applications.report.heatmaps import plot_top_losses
from clickheat.applications.report.loss_table import format_loss_table
from clickheat.applications.report.style import write_png
from clickheat.core.errors import ClickheatError
from clickheat.inference.run import Run, resolve_run
from clickheat.models.held_out import MAX_TOP_LOSS_COUNT

if TYPE_CHECKING:
    import pandas as pd


@parse_options
def top_losses(run: Run | str | Path, out: str | Path | None = None, *, config: TopLossesConfig) -> "pd.DataFrame":
    """Return the held-out moments with the highest loss, one per user: `count` underpredicted, then overpredicted.

    A converting session is shown at its last moment before the purchase, and any other at its highest score.
    `out` is a PNG file for their heatmaps and the `loss_table`.
    """
    image_path = None if out is None else make_output_guard(config, run).authorize_image(out)
    if not 1 <= config.count <= MAX_TOP_LOSS_COUNT:
        raise ClickheatError(f"--count cannot be {config.count}. Give a number from 1 to {MAX_TOP_LOSS_COUNT}.")
    run = resolve_run(run)
    task = run.task
    moments = select_top_losses(run.held_out, task, config.count, config.visitors, config.clicks)
    losses = compute_loss_table(run.held_out, task)
    summary = describe_loss(losses, task)
    if image_path:
        if moments.is_empty():
            unit = "session" if task.is_conversion else "moment"
            raise ClickheatError(f"No held-out {unit} passes --visitors and --clicks. Widen them, or leave them out.")
        caption = "\n".join(filter(None, [summary, task.warning]))
        table_rows = format_loss_table(losses, task)
        figure = plot_top_losses(moments, run.held_out.heatmaps, run.encoder.renderer, task, table_rows, caption)
        write_png(figure, image_path)
    return attach_summary(moments.drop("heatmap_index"), [summary])


def loss_table(run: Run | str | Path) -> "pd.DataFrame":
    """Return the held-out loss of `run`, by new or returning user and by position in the session or recency."""
    run = resolve_run(run)
    return compute_loss_table(run.held_out, run.task).to_pandas()
