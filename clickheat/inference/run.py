"""The Run: a fitted model with everything that it needs to score new events of any size.

`Run.stream_predictions` is the whole of scoring: open the events, validate them, update the item statistics, encode
the moments, predict. Events in memory are a single shard.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import polars as pl

from clickheat.core.configuration import InputConfig, ReadConfig, SideTableConfig
from clickheat.core.errors import ClickheatError
from clickheat.core.files import resolve_local_path
from clickheat.core.manifest import DirectoryManifest
from clickheat.core.outputs import DEFAULT_AUDIENCE_FILE_NAME, SEGMENTS_FILE_NAME, OutputGuard
from clickheat.core.progress import log
from clickheat.data.ingest.containers.opening import open_table_sources
from clickheat.data.ingest.events import Events, Source
from clickheat.data.ingest.reader import read
from clickheat.data.ingest.side_tables import read_moments, read_side_tables
from clickheat.data.shards.shards import InMemoryShards, Shards, open_shards
from clickheat.data.timeline.factorization import factorize
from clickheat.data.timeline.timeline import Timeline
from clickheat.data.validation.coverage import TimeCoverage
from clickheat.data.validation.scoring import ScoringValidation, validate_scoring_events
from clickheat.data.validation.scoring_activity import TrainingBaseline
from clickheat.dataset.examples import Examples
from clickheat.dataset.rendered import resolve_event_source
from clickheat.inference.export_coverage import check_eligibility_is_known
from clickheat.inference.input_warnings import log_input_warnings
from clickheat.inference.predictions import (
    COVERED_COLUMN,
    ELIGIBLE_COLUMN,
    DefaultMoments,
    PredictionStream,
    count_ineligible_users,
    count_users,
)
from clickheat.inference.requested_moments import ROW_INDEX_COLUMN, partition_moments
from clickheat.inference.storage import DailyModelRecord, StoredRun
from clickheat.models.base import predict_logits_with_progress

if TYPE_CHECKING:
    import pandas as pd

DAILY_SUBDIRECTORY = "daily"

type PredictFunction = Callable[[Run, Examples], pl.DataFrame]  # `Run.predict_scores` or `Run.predict_embeddings`


class Run(StoredRun):
    """A fitted model with its preprocessing, its calibration and its held-out results."""

    def __repr__(self) -> str:
        return f"<clickheat run: {self.model.name} on {self.task.name} moments>"

    def score(self, events: Source, at: Source | None = None, **options: Any) -> "pd.DataFrame":
        """Return `user`, `time` and the score for each row of `at`, or else at the task's default moments.

        The `options` are those of `clickheat.score`.
        """
        with self.stream_predictions(Run.predict_scores, events, at, InputConfig.from_options(options)) as stream:
            return stream.to_pandas()

    def score_table(self, events: Source, at: Source | None = None, **options: Any) -> pl.DataFrame:
        """Return the result of `score` as a Polars frame."""
        with self.stream_predictions(Run.predict_scores, events, at, InputConfig.from_options(options)) as stream:
            return pl.concat(list(stream))

    def embed(self, events: Source, at: Source | None = None, **options: Any) -> "pd.DataFrame":
        """Return `user`, `time`, `e0`, `e1`, … for the same moments as `score`."""
        self.model.require_embeddings()
        with self.stream_predictions(Run.predict_embeddings, events, at, InputConfig.from_options(options)) as stream:
            return stream.to_pandas()

    def save(self, path: str | Path, force: bool = False) -> None:
        """Write the run to the directory `path`, with the daily model and the segments of its own directory."""
        audience_path = resolve_local_path(path) / DEFAULT_AUDIENCE_FILE_NAME
        manifest = DirectoryManifest.read(audience_path.parent)
        if force and manifest and audience_path.name in manifest.file_names and audience_path.exists():
            raise ClickheatError(
                f"Saving would delete {audience_path}, which its campaign needs for `evaluate --audience`. "
                "Move the files audience.* to another directory, or save to another path."
            )
        source_directory = self._find_source_directory()
        daily_run = load_daily_model(source_directory, self.daily_model) if source_directory else None
        with OutputGuard(self, force=force).open_directory(path, "run") as directory:
            if daily_run:
                self.write_with_daily_model(directory, daily_run)
            else:
                replace(self, daily_model=self.daily_model and DailyModelRecord(None)).write(directory)
            if source_directory and (source_directory / SEGMENTS_FILE_NAME).is_file():
                shutil.copy(source_directory / SEGMENTS_FILE_NAME, directory)

    def write_with_daily_model(self, directory: Path, daily_run: Run) -> Self:
        """Write this run and `daily_run` into `directory`, and return this run with its record of `daily_run`."""
        (directory / DAILY_SUBDIRECTORY).mkdir()
        daily_run.write(directory / DAILY_SUBDIRECTORY)
        run = replace(self, daily_model=DailyModelRecord(DAILY_SUBDIRECTORY))
        run.write(directory)
        return run

    @contextmanager
    def stream_predictions(
        self, predict: PredictFunction, events: Source, moments: Source | None, config: InputConfig
    ) -> Iterator[PredictionStream]:
        """Yield the stream of one table with `user`, `time` and the columns of `predict`.

        The rows are in the order of `moments`. If that is None, there is one row per covered user, sorted by id.
        """
        moment_sources = [] if moments is None else open_table_sources(moments)
        moment_count = sum(source.estimated_row_count for source in moment_sources)
        with self.open_events(events, config, moment_count) as shards:
            partitions, median_time = partition_moments(moment_sources, shards)
            run = self.prepare_for_events(shards, config.side_tables)
            reference_time = None
            if moments is None:
                check_eligibility_is_known(self, shards)
                reference_time = self.find_reference_time(shards)
            log_input_warnings(
                run, shards, median_time if self.task.is_session_level else median_time or reference_time
            )
            predict_shard = partial(run._predict_shard, predict, reference_time)
            sort_key = "user" if moments is None else ROW_INDEX_COLUMN
            chunks = shards.map_events_sorted(predict_shard, "Scoring", sort_key, partitions)
            default_moments = None if reference_time is None else self._count_default_users(shards, reference_time)
            yield PredictionStream(chunks, self.task, default_moments)

    @contextmanager
    def open_events(self, events: Source, config: InputConfig, moment_count: int = 0) -> Iterator[Shards]:
        """Read `events` as the training events were read, except for the options in `config`, and under their names.

        `moment_count` is the size of a table that the caller will partition, which also limits a shard's size.
        """
        plan = self.plan | config.reading.to_plan()
        with open_shards(
            resolve_event_source(events), plan, config.sharding, moment_count, config.validation
        ) as shards:
            yield shards.transform_events(self.translate_events)

    def read_events(self, events: Source, config: ReadConfig | None = None) -> Events:
        """Read `events` as `open_events` does, into memory regardless of their size."""
        plan = self.plan | (config or ReadConfig()).to_plan()
        return self.translate_events(read(resolve_event_source(events), **plan))

    def translate_events(self, events: Events) -> Events:
        """Return `events` under the run's event names. A target's labels depend on the excluded ones too."""
        return self.encoder.event_names.translate_events(events, keep_excluded=bool(self.task.stated_target))

    def load_examples(self, events: Source, at: Source | None = None, **options: Any) -> Examples:
        """Return the inputs that `score` would give the model, with all events in memory."""
        config = InputConfig.from_options(options)
        events = replace(self.read_events(events, config.reading), validation=config.validation)
        shards = InMemoryShards(events)
        run = self.prepare_for_events(shards, config.side_tables)
        if at is None:
            examples = run.encode_default_moments(events, self.find_reference_time(shards))
        else:
            examples = run.encode(events, read_moments(at, events.plan))
        if len(examples):
            log_input_warnings(run, shards, int(np.median(examples.windows.cutoff_time)))
        return examples

    def validate_events(self, shards: Shards) -> ScoringValidation:
        """Run the validation checks on `shards`, against what this run observed in training."""
        return validate_scoring_events(shards, self.task, self._build_baseline())

    def measure_coverage(self, shards: Shards, baseline_time: int | None = None) -> TimeCoverage:
        """Return the time that `shards` covers. No visit is expected on the weekdays that were closed in training."""
        return TimeCoverage.from_shards(shards, baseline_time, self._build_baseline().closed_weekday_mask)

    def find_reference_time(self, shards: Shards, coverage: TimeCoverage | None = None) -> int:
        """Return the time as of which the task scores the users in `shards` when the caller gives no moments.

        A caller that has the result of `measure_coverage` passes it as `coverage`.
        """
        return self.task.find_reference_time(shards, self.timezone, lambda: coverage or self.measure_coverage(shards))

    def prepare_for_events(
        self,
        shards: Shards,
        side_table_config: SideTableConfig | None = None,
        validation: ScoringValidation | None = None,
    ) -> Self:
        """Validate `shards`, and return the run with updated item statistics and with any new side tables.

        Only days that contain the events of all users are added to the statistics. A caller that has the result
        of `validate_events` passes it as `validation`.
        """
        side_tables = read_side_tables(
            side_table_config or SideTableConfig(), shards.metadata.plan, self.encoder.attributes.text_columns
        )
        encoder = replace(self.encoder, attributes=self.encoder.attributes.with_tables(side_tables))
        validation = validation or self.validate_events(shards)
        validation.report_issues()
        item_stats = self.item_stats
        if validation.new_counts is not None:
            item_stats = item_stats.add_counts(validation.new_counts, validation.end_time)
        return replace(self, encoder=encoder, item_stats=item_stats)

    def encode(
        self, events: Events, moments: pl.DataFrame | None = None, daily_volume: pl.DataFrame | None = None
    ) -> Examples:
        """Return the model's inputs for `moments` (`user`, `time`), or else the timeline of all users with no moments.

        If `events` has only some of the users, pass the `daily_volume` of all users, which defines the data's end.
        """
        if moments is None:
            timeline = Timeline.from_events(events)
            user_index = np.empty(0, np.int32)
            cutoff_time = np.empty(0, np.int64)
        else:
            user_ids, user_index = factorize(moments["user"], sort=False)
            timeline = Timeline.from_events(events, user_ids)
            cutoff_time = moments["time"].to_physical().to_numpy()
        timeline = replace(timeline, timezone=self.timezone, global_daily_volume=daily_volume)
        return Examples.from_timeline(self.encoder, self.item_stats, events.table, timeline, user_index, cutoff_time)

    def encode_default_moments(self, events: Events, reference_time: int) -> Examples:
        """Return the model's inputs for each user whom the task covers at `reference_time`, at their default moment."""
        examples = self.encode(events)
        return examples.replace_moments(*self.task.find_default_moments(examples.timeline, reference_time))

    def predict(self, examples: Examples) -> np.ndarray:
        """Return calibrated probabilities or amounts. A moment without events gets any `cold_start_rate`."""
        logits = predict_logits_with_progress(self.model, examples, f"Scoring {len(examples):,} moments")
        predictions = self.calibration(logits, examples.get_trend())
        if self.cold_start_rate is None:
            return predictions
        return np.where(examples.windows.end > examples.windows.begin, predictions, self.cold_start_rate)

    def predict_scores(self, examples: Examples) -> pl.DataFrame:
        """Return `probability` or `prediction` and, from a daily conversion network, `churn` and any `revenue`."""
        prediction = self.predict(examples)
        scores = pl.DataFrame({self.task.objective.score_column: prediction})
        if self.forecaster is None:
            return scores
        return scores.hstack(self.forecaster.predict(self.model, examples, prediction))

    def predict_embeddings(self, examples: Examples) -> pl.DataFrame:
        """Return the network's last hidden layer, in the columns `e0`, `e1`, …"""
        embeddings = self.model.compute_embeddings(examples)
        return pl.DataFrame(embeddings, [f"e{index}" for index in range(embeddings.shape[1])], orient="row")

    def _build_baseline(self) -> TrainingBaseline:
        return TrainingBaseline(self.item_stats, self.encoder.event_names, self.encoder.catalog, self.timezone)

    def _count_default_users(self, shards: Shards, reference_time: int) -> DefaultMoments:
        if self.task.is_session_level:
            return DefaultMoments(reference_time, None)
        user_count = sum(shards.map_events(count_users, "Counting users"))
        if self.task.ineligibility_description is None:
            return DefaultMoments(reference_time, user_count)
        count_shard = partial(count_ineligible_users, self.task, reference_time)
        return DefaultMoments(reference_time, user_count, sum(shards.map_events(count_shard, "Counting users")))

    def _find_source_directory(self) -> Path | None:
        """Return `directory` if it still contains this run. It may have been deleted or replaced since loading."""
        if self.directory is None:
            return None
        with suppress(ClickheatError):
            if Run.load(self.directory).fingerprint == self.fingerprint:
                return self.directory
        log.warning(f"{self.directory} no longer contains this run, so any daily model and segments are not saved.")
        return None

    def _predict_shard(
        self, predict: PredictFunction, reference_time: int | None, events: Events, moments: pl.DataFrame | None = None
    ) -> pl.DataFrame:
        if reference_time is None:
            examples = self.encode(events, moments)
        else:
            examples = self.encode_default_moments(events, reference_time)
        keys = examples.keys if moments is None else moments
        moment_arguments = (examples.timeline, examples.windows.user_index, examples.windows.cutoff_time)
        return keys.hstack(predict(self, examples)).with_columns(
            pl.Series(COVERED_COLUMN, self.task.is_covered(*moment_arguments)),
            pl.Series(ELIGIBLE_COLUMN, self.task.is_eligible(*moment_arguments)),
        )


def load(path: str | Path) -> Run:
    """Open a directory written by `run`, `train`, `compare` or `Run.save`."""
    return Run.load(path)


def load_daily_model(directory: Path, record: DailyModelRecord | None) -> Run | None:
    """Return the daily model that `record` refers to in `directory`, or None if it was not trained or was removed."""
    if record is None or record.subdirectory is None or not (directory / record.subdirectory).exists():
        return None
    return Run.load(directory / record.subdirectory)


def resolve_run(run: Run | str | Path) -> Run:
    """Return `run`, after loading it if it is a path."""
    return run if isinstance(run, Run) else load(run)
