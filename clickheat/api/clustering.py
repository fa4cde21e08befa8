"""`cluster`: assign users to segments, which are fitted once and then reused."""

from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import polars as pl

from clickheat.api.common import attach_summary, make_output_guard, open_optional_directory, parse_options
from clickheat.api.configuration import ClusterConfig
from clickheat.applications.report.page import write_page
from clickheat.applications.report.segments import build_segments_context, format_mean
from clickheat.applications.segments.profiles import SegmentProfiles, build_segment_profiles
from clickheat.applications.segments.segmentation import (
    Segmentation,
    check_segment_count,
    read_segments,
    write_segments,
)
from clickheat.core.durations import format_duration
from clickheat.core.files import resolve_local_path, write_table
from clickheat.core.outputs import SEGMENTS_FILE_NAME
from clickheat.core.progress import log
from clickheat.data.ingest.events import Source
from clickheat.inference.input_warnings import log_input_warnings
from clickheat.inference.model_selection import select_embedding_run
from clickheat.inference.run import Run
from clickheat.models.base import Model
from clickheat.tasks.task import Task

if TYPE_CHECKING:
    import pandas as pd

# The segments of runs that have no directory to save them in.
_UNSAVED_SEGMENTATIONS: WeakKeyDictionary[Model, list[Segmentation]] = WeakKeyDictionary()


@parse_options
def cluster(
    run: Run | str | Path, events: Source, out: str | Path | None = None, *, config: ClusterConfig
) -> "pd.DataFrame":
    """Return each `user`, their `segment` and its `name`. `out` gets `segments.csv`, `profiles.csv` and a page.

    Segments are fitted once, and saved in the run's directory or in the file `segments`. Later calls use the most
    recently used segments, or those with the given `k`. `refit` fits new ones.
    """
    check_segment_count(config.k)
    segments_path = _resolve_segments_path(run, config)
    run = select_embedding_run(run, config.moments)
    if segments_path:
        history = read_segments(segments_path)
        guard = make_output_guard(config, run, events)
        output_path = guard.authorize_file(segments_path, lambda _: bool(history), "a file of saved segments")
    else:
        history = _UNSAVED_SEGMENTATIONS.get(run.model, [])
    saved_segmentation = _find_saved_segmentation(history, run, config)

    with open_optional_directory(out, "segments", config, run, events) as output_directory:
        with run.open_events(events, config.input) as shards:
            updated_run = run.prepare_for_events(shards, config.input.side_tables)
            log_input_warnings(updated_run, shards)
            profiles = build_segment_profiles(updated_run, shards, saved_segmentation or config.k)
        members = profiles.members.select("user", "segment", "name").sort("user")
        profile_table = _build_profile_table(profiles)
        if output_directory:
            write_table(members, output_directory / "segments.csv")
            write_table(profile_table, output_directory / "profiles.csv")
            _write_segments_page(profiles, output_directory / "segments.html", is_reused=bool(saved_segmentation))

        new_history = _append_segmentation(history, profiles.segmentation)
        if not segments_path:
            _UNSAVED_SEGMENTATIONS[run.model] = new_history
            log.warning("This run has no directory to save its segments in. Pass its directory, or `segments=`.")
        elif history[-1:] != [saved_segmentation]:
            write_segments(new_history, output_path)

    if saved_segmentation:
        log.info(f"Used the saved {saved_segmentation.segment_count} segments; --refit finds new ones")
    elif segments_path:
        log.info(f"Saved the segments in {segments_path}")
    return attach_summary(members, [*_describe_segments(profiles), _describe_moment(run, profiles)])


def _resolve_segments_path(run: Run | str | Path, config: ClusterConfig) -> Path | None:
    """Return the file that stores the segments, or None if `run` has no directory and `config` names no file."""
    if config.segments:
        return resolve_local_path(config.segments)
    run_directory = run.directory if isinstance(run, Run) else resolve_local_path(run)
    return run_directory / SEGMENTS_FILE_NAME if run_directory else None


def _find_saved_segmentation(history: list[Segmentation], run: Run, config: ClusterConfig) -> Segmentation | None:
    """Return the latest entry of `history` that matches `run` and `config`, or None if new segments must be fitted."""
    candidates = [segmentation for segmentation in history if segmentation.run_fingerprint == run.fingerprint]
    if history and not candidates:
        log.warning("The saved segments are another model's, so new ones are fitted. Their numbers will not match.")
    matches = [segmentation for segmentation in candidates if config.k in (None, segmentation.segment_count)]
    return matches[-1] if matches and not config.refit else None


def _append_segmentation(history: list[Segmentation], segmentation: Segmentation) -> list[Segmentation]:
    """Return `history` with `segmentation` at its end, in place of any entry with the same model and segment count."""
    key = (segmentation.run_fingerprint, segmentation.segment_count)
    return [*(entry for entry in history if (entry.run_fingerprint, entry.segment_count) != key), segmentation]


def _build_profile_table(profiles: SegmentProfiles) -> pl.DataFrame:
    descriptions = profiles.traits.group_by("segment").agg(traits=pl.col("trait").str.join("; "))
    return profiles.table.join(descriptions, "segment", "left", maintain_order="left")


def _write_segments_page(profiles: SegmentProfiles, path: Path, is_reused: bool) -> None:
    origin = (
        "These segments were found earlier, and saved." if is_reused else "These segments were found in these events."
    )
    write_page("segments.html", path, title="Segments", origin=origin, segments=build_segments_context(profiles))


def _describe_moment(run: Run, profiles: SegmentProfiles) -> str:
    sentence = f"Users are assigned at {run.task.describe_default_moment(profiles.reference_time_us)}."
    omitted_user_count = profiles.user_count - len(profiles.members)
    if not omitted_user_count:
        return sentence
    cause = "whose first event is later"
    if run.task.ineligibility_description:
        cause = f"with {run.task.ineligibility_description}, or {cause},"
    return f"{sentence} {omitted_user_count:,} users {cause} are omitted."


def _describe_segments(profiles: SegmentProfiles) -> list[str]:
    rows = profiles.table.to_dicts()
    if profiles.task.is_conversion:
        return [_describe_conversion_segment(row) for row in rows]
    lines = [_describe_outcome_segment(row, profiles.task) for row in rows]
    prefix = "the probability of " if profiles.task.objective.is_classification else ""
    lines.append(f"The model predicts {prefix}{profiles.task.outcome_description}.")
    return [*lines, *filter(None, [profiles.missing_outcome_reason])]


def _describe_outcome_segment(profile: dict[str, Any], task: Task) -> str:
    sentences = [f"{profile['segment']}. {profile['name']}: {profile['users']:,} users."]
    score_column = task.objective.score_column
    mean_score = profile[f"mean_{score_column}"]
    if mean_score is not None:
        sentences.append(f"Mean {score_column}: {format_mean(mean_score, task.objective)}.")
    if profile["later_mean"] is not None:
        observed_mean = format_mean(profile["later_mean"], task.objective)
        sentences.append(f"Observed in the last {format_duration(task.horizon_us)}: {observed_mean}.")
    return " ".join(sentences)


def _describe_conversion_segment(profile: dict[str, Any]) -> str:
    headline = f"{profile['segment']}. {profile['name']}: {profile['visitors']:,} visitors."
    if profile["later_conversion_rate"] is None:
        return f"{headline} Too few could be followed for a week."
    outcomes = f"{profile['later_return_rate']:.1%} returned and {profile['later_conversion_rate']:.2%} bought"
    spend = "" if profile["later_spend"] is None else f"; they spent {profile['later_spend']:,.2f} a visitor"
    return f"{headline} In the following week {outcomes}{spend}."
