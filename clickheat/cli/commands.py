"""The commands. Each calls the public function of the same name, and prints its result."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import clickheat
from clickheat.api import configuration
from clickheat.api.configuration import (
    DEFAULT_MODEL,
    DEMO_DIRECTORY,
    NAME_BY_BUSINESS,
    ModelListOption,
    ModelOption,
    MomentsOption,
    VisitorOption,
)
from clickheat.cli.flags import add_flags
from clickheat.cli.printing import print_evaluation, print_inspection, print_metrics, print_summary
from clickheat.core.configuration import InputConfig
from clickheat.core.options import Config
from clickheat.core.progress import log

app = typer.Typer(
    help="Predict what users will do next from heatmaps of their events: a purchase, churn or another --target, "
    "or your own --labels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

EventFiles = Annotated[list[str], typer.Argument(metavar="EVENTS...", help="Files, directories, globs or fsspec URLs.")]
RunDirectory = Annotated[Path, typer.Argument(metavar="RUN", help="A directory written by run, train or compare.")]
OutputDirectory = Annotated[Path, typer.Option("--out", help="The directory to write.")]
OutputPage = Annotated[Path | None, typer.Option("--out", help="A directory for the weekly page, report.html.")]
OutputTable = Annotated[Path, typer.Option("--out", help="The table to write: .parquet or .csv.")]
OutputImage = Annotated[Path, typer.Option("--out", help="The image to write: .png.")]
OutputEvents = Annotated[
    Path, typer.Option("--out", help="The file to write: .parquet, .csv, or .log for an access log.")
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON on stdout.")]

type Command = Callable[..., None]


def register_command(config_type: type[Config]) -> Callable[[Command], Command]:
    """Return a decorator that adds a command to `app`, with a flag for each option of `config_type`."""

    def add_command(command: Command) -> Command:
        name = command.__name__.replace("_", "-")
        return app.command(name, help=command.__doc__)(add_flags(command, config_type))

    return add_command


@register_command(configuration.DemoConfig)
def demo(out: OutputDirectory = DEMO_DIRECTORY, as_json: JsonFlag = False, **options: Any) -> None:
    """Run the complete pipeline on a simulated shop, or predict churn on a simulated course site."""
    output_path = out if options.get("classic") else out / "report.html"
    print_metrics(clickheat.demo(out, **options), output_path, as_json)
    log.info(f"These results are from a simulated {NAME_BY_BUSINESS[options.get('business', 'shop')]}.")


@register_command(configuration.FitConfig)
def run(events: EventFiles, out: OutputDirectory, as_json: JsonFlag = False, **options: Any) -> None:
    """Compare the models, refit the default one, and write a report and scores."""
    print_metrics(clickheat.run(events, out, **options), out / "report.html", as_json)


@register_command(configuration.FitConfig)
def train(
    events: EventFiles,
    out: OutputDirectory,
    model: ModelOption = DEFAULT_MODEL,
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Fit one model, from events or from a rendered directory."""
    print_metrics(clickheat.train(events, model, out=out, **options), out, as_json)


@register_command(configuration.FitConfig)
def compare(
    events: EventFiles, out: OutputDirectory, models: ModelListOption = None, as_json: JsonFlag = False, **options: Any
) -> None:
    """Evaluate several models on one split by time."""
    clickheat.compare(events, models, out=out, **options)
    print_metrics(clickheat.load(out), out, as_json)


@register_command(InputConfig)
def score(run: RunDirectory, events: EventFiles, out: OutputTable, at: MomentsOption = None, **options: Any) -> None:
    """Write each user's probability of the outcome, or their predicted amount."""
    clickheat.score(run, events, at, out=out, **options)


@register_command(configuration.EmbedConfig)
def embed(run: RunDirectory, events: EventFiles, out: OutputTable, at: MomentsOption = None, **options: Any) -> None:
    """Write each user's embedding: the network's last hidden layer."""
    clickheat.embed(run, events, at, out=out, **options)


@register_command(configuration.ExportConfig)
def inspect(events: EventFiles, as_json: JsonFlag = False, **options: Any) -> None:
    """Show what was read, which rows were dropped, and any data quality warnings."""
    print_inspection(clickheat.inspect(events, **options), as_json)


@register_command(configuration.SimulateConfig)
def simulate(out: OutputEvents, **options: Any) -> None:
    """Write the events of a simulated shop or course site."""
    clickheat.simulate(out, return_frame=False, **options)


@register_command(configuration.MakeLabelsConfig)
def make_labels(events: EventFiles, out: OutputTable, **options: Any) -> None:
    """Write the label table that --target trains on."""
    clickheat.make_labels(events, out=out, **options)


@register_command(configuration.RenderConfig)
def render(events: EventFiles, out: OutputDirectory, at: MomentsOption = None, **options: Any) -> None:
    """Write a heatmap for each moment, in a directory that train accepts."""
    heatmap_count, row_count, column_count = clickheat.render(events, at, out=out, **options).values.shape
    log.info(f"Wrote {heatmap_count:,} heatmaps of {row_count} rows and {column_count} columns to {out}")


@register_command(configuration.TopLossesConfig)
def top_losses(run: RunDirectory, out: OutputImage, **options: Any) -> None:
    """Plot the held-out moments with the highest loss, and break the loss down by type of user."""
    print_summary(clickheat.top_losses(run, out, **options), out)


@register_command(configuration.ExplainConfig)
def explain(
    run: RunDirectory, events: EventFiles, out: OutputImage, visitor: VisitorOption = None, **options: Any
) -> None:
    """Show which events raised and lowered one user's score, or all users' scores."""
    print_summary(clickheat.explain(run, events, visitor, out, **options), out)


@register_command(configuration.ClusterConfig)
def cluster(run: RunDirectory, events: EventFiles, out: OutputDirectory, **options: Any) -> None:
    """Assign users to segments by their embeddings. The segments are saved and reused."""
    output_paths = f"{out / 'segments.csv'} and {out / 'segments.html'}"
    print_summary(clickheat.cluster(run, events, out, **options), output_paths)


@register_command(configuration.TrendinessConfig)
def trendiness(events: EventFiles, out: OutputDirectory, **options: Any) -> None:
    """Measure items' trendiness, and test whether it predicts a first purchase."""
    print_summary(clickheat.trendiness(events, out, **options), out / "report.html")


@register_command(configuration.RulesConfig)
def rules(events: EventFiles, out: OutputDirectory, **options: Any) -> None:
    """Find rules like "logged in, 30 to 74 pages, 10 to 25 minutes: 92% bought"."""
    print_summary(clickheat.rules(events, out, **options), out / "report.html")


@register_command(configuration.AudienceConfig)
def audience(run: RunDirectory, events: EventFiles, out: OutputTable, **options: Any) -> None:
    """Write a ranked list for a campaign, and its control group."""
    clickheat.audience(run, events, out=out, return_frame=False, **options)


@register_command(configuration.EvaluateConfig)
def evaluate(
    run: RunDirectory, events: EventFiles, out: OutputPage = None, as_json: JsonFlag = False, **options: Any
) -> None:
    """Evaluate a saved model on later events or labels, period by period, and say whether to retrain."""
    print_evaluation(clickheat.evaluate(run, events, out=out, **options), as_json)


@register_command(configuration.ServeConfig)
def serve(run: RunDirectory, **options: Any) -> None:
    """Score users over HTTP as their events arrive."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # XGBoost's idle threads would spin between small batches
    clickheat.serve(run, **options)
