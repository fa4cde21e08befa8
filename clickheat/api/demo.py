"""`demo`: the pipeline of `run`, or the classic workflow with PNGs and a pretrained ResNet, on simulated events."""

from dataclasses import replace
from pathlib import Path

from clickheat.api.audiences import archive_default_audience
from clickheat.api.clustering import cluster
from clickheat.api.common import make_output_guard, parse_options
from clickheat.api.configuration import DEMO_DIRECTORY, NAME_BY_BUSINESS, DemoConfig, FitConfig
from clickheat.api.losses import top_losses
from clickheat.api.pipeline import run_pipeline
from clickheat.api.rendering import render
from clickheat.applications.explanations.diagnostics import compute_diagnostics
from clickheat.applications.report.run_report import write_run_report
from clickheat.core.configuration import DatasetConfig, Settings
from clickheat.core.errors import ClickheatError
from clickheat.core.files import resolve_local_path, write_table
from clickheat.core.progress import log
from clickheat.data.ingest.events import Source
from clickheat.data.simulator.course_site import simulate_course_events
from clickheat.data.simulator.shop import simulate_events
from clickheat.data.validation.input_summary import build_input_summary
from clickheat.dataset.loader import open_loader
from clickheat.inference.build import build_run
from clickheat.inference.last_sessions import score_last_sessions
from clickheat.inference.run import Run

SIMULATION_WARNING = (
    "These results are from a simulated {}. They show how clickheat works, not how well it does on real data."
)
CLASSIC_MODEL_NAMES = ("xgb-rfm", "resnet18")
CLASSIC_USER_COUNT = 15_000
COURSE_USER_COUNT = 3000
COURSE_DAY_COUNT = 90


@parse_options
def demo(out: str | Path = DEMO_DIRECTORY, *, config: DemoConfig) -> Run:
    """Call `run` on a simulated shop, or with `business="course"` to predict churn on a simulated course site.

    With `classic`, fine-tune a pretrained ResNet on PNG heatmaps of the shop instead.
    """
    if config.classic:
        return _run_classic_demo(out, config)
    if config.business == "course":
        events = simulate_course_events(COURSE_USER_COUNT, COURSE_DAY_COUNT, config.seed)
        settings = Settings(target="none(*)", seed=config.seed)
    else:
        events = simulate_events(seed=config.seed)
        settings = Settings(seed=config.seed)
    warning = SIMULATION_WARNING.format(NAME_BY_BUSINESS[config.business])
    return run_pipeline(events, out, FitConfig(settings=settings, force=config.force), None, warnings=[warning])


def _run_classic_demo(out: str | Path, config: DemoConfig) -> Run:
    if config.business != "shop":
        raise ClickheatError(f"--classic predicts a shop's purchases. Omit it with --business {config.business}.")
    settings = Settings(seed=config.seed)
    with make_output_guard(config).open_directory(out, "run") as directory:
        run = _run_classic_workflow(simulate_events(CLASSIC_USER_COUNT, seed=config.seed), settings, directory)
        archive_default_audience(out, directory)
    log.info(f"In {out}, look at report.html, pictures/images, top_losses.png and segments/segments.html")
    return replace(run, directory=resolve_local_path(out))


def _run_classic_workflow(events: Source, settings: Settings, directory: Path) -> Run:
    """Write a run with `report.html`, `pictures/`, `top_losses.png` and `segments/` into `directory`."""
    render(events, out=directory / "pictures", png=True, layout="classic", moments="last")
    with open_loader(directory / "pictures", DatasetConfig(settings=settings)) as loader:
        dataset = loader.load_dataset(with_test_split=True)
        result = build_run(dataset, CLASSIC_MODEL_NAMES, selected_model="resnet18", refit=True)
        run = result.final_run
        run.write(directory)
        write_table(score_last_sessions(run, loader.shards), directory / "last_sessions.csv")
        input_summary = build_input_summary(loader.sampler.validated.validator)
    top_losses(run, directory / "top_losses.png")
    cluster(replace(run, directory=directory), events, directory / "segments")
    write_run_report(
        directory / "report.html",
        held_out=run.held_out,
        renderer=run.encoder.renderer,
        task=run.task,
        diagnostics=compute_diagnostics(result.evaluated_run, result.held_out_examples),
        profiles=None,
        input_summary=input_summary,
        warnings=[SIMULATION_WARNING.format("shop"), *filter(None, [run.task.warning])],
    )
    return run
