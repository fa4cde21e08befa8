"""Write and read a run directory. It holds JSON, Parquet, NumPy, safetensors, ONNX and XGBoost files, no pickles."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import polars as pl

from clickheat.core.configuration import Settings
from clickheat.core.errors import ClickheatError
from clickheat.core.files import write_json, write_table
from clickheat.data.ingest.events import ReadPlan
from clickheat.data.timeline.catalog import ItemCatalog
from clickheat.data.timeline.days import to_datetime
from clickheat.data.timeline.event_names import EventNames
from clickheat.data.timeline.item_labels import ItemLabelCounts
from clickheat.data.timeline.item_stats import DailyCounts, ItemStats
from clickheat.data.timeline.timeline import STATISTICS_KEYS
from clickheat.dataset.attribute_columns import AttributeColumn
from clickheat.dataset.attributes import Attributes
from clickheat.dataset.encoder import Encoder
from clickheat.dataset.settings import get_task
from clickheat.heatmap.renderer import Renderer
from clickheat.inference.migrations import upgrade_run
from clickheat.inference.trained_moments import TrainedMoments
from clickheat.models.base import Model
from clickheat.models.calibration import Calibration
from clickheat.models.forecaster import Forecaster
from clickheat.models.held_out import HeldOutResults
from clickheat.models.loading import load_model
from clickheat.tasks.registry import restore_task
from clickheat.tasks.task import Task

FORMAT_VERSION = 3
RECORDED_LIBRARIES = ("clickheat", "torch", "fastai", "onnxruntime", "polars", "numba", "scikit-learn")


@dataclass(frozen=True)
class DailyModelRecord:
    """The outcome of training the daily model that `run` adds to a session model."""

    subdirectory: str | None  # where it is stored in the run directory, or None if it could not be trained

    def to_json(self) -> dict[str, Any]:
        return {"directory": self.subdirectory}

    @classmethod
    def from_json(cls, json_data: dict[str, Any] | None) -> Self | None:
        return None if json_data is None else cls(json_data["directory"])


@dataclass(frozen=True, kw_only=True, repr=False)
class StoredRun:
    """The contents of a run directory. `Run` adds scoring."""

    model: Model
    calibration: Calibration
    encoder: Encoder
    item_stats: ItemStats
    settings: Settings
    plan: ReadPlan
    period: tuple[int, int]  # the times of the first and the last event, in microseconds
    trained_until: int  # the latest time that the model may have learned from
    expected_history: int  # the microseconds of history that a typical training moment had
    cold_start_rate: float | None  # the prediction for a user without events, unless the model was trained on such
    held_out: HeldOutResults
    forecaster: Forecaster | None = None  # of churn and revenue, for a daily network
    trained_moments: TrainedMoments | None = None  # if the labels came from the user's table
    daily_model: DailyModelRecord | None = None  # None unless `run` tried to train one
    directory: Path | None = None  # where the run is stored

    @property
    def task(self) -> Task:
        return self.encoder.task

    @property
    def timezone(self) -> str:
        return self.plan.get("timezone") or "UTC"

    @property
    def fingerprint(self) -> str:
        """A hash that changes with every fit and refit. Saved segments refer to it, so its inputs must not change."""
        calibration = {
            "slope": self.calibration.slope,
            "shift": self.calibration.intercept,
            "follows_trend": self.calibration.trend_weight,
        }
        return hashlib.sha256(json.dumps([self.model.name, self.period, calibration]).encode()).hexdigest()[:16]

    def write(self, directory: Path) -> None:
        """Write the model into a temporary `directory` from `OutputGuard.open_directory`.

        Files that are already there are not part of the model, and get no checksum.
        """
        existing_paths = set(directory.iterdir())
        model_config = self.model.save(directory)
        forecaster_config = self.forecaster and self.forecaster.save(directory)
        self.held_out.save(directory)
        for name, table in self._collect_tables().items():
            write_table(table, directory / f"{name}.parquet")

        model_paths = sorted(set(directory.iterdir()) - existing_paths)
        description = self._build_description() | {
            "config": model_config,
            "forecaster": forecaster_config,
            "versions": {name: version(name) for name in RECORDED_LIBRARIES},
            "files": {path.name: _compute_checksum(path) for path in model_paths},
        }
        write_json(description, directory / "model.json")

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read the run directory `path`, of the current or an earlier format, and verify its checksums."""
        directory = Path(path).expanduser()
        with _translate_format_errors(directory):
            description, converted_files = _read_description(directory)

            def read_table(name: str) -> pl.DataFrame:
                file_name = f"{name}.parquet"
                return pl.read_parquet(converted_files.get(file_name) or directory / file_name, glob=False)

            settings = Settings.from_json(description["settings"])
            columns = [AttributeColumn.from_json(column) for column in description["attributes"]]
            side_table_keys = sorted({column.source for column in columns} - {"event"})
            side_tables = {key: read_table(f"{key}s") for key in side_table_keys}
            donor_keys = [key for key in side_table_keys if f"{key}_donors.parquet" in description["files"]]
            donors = {key: read_table(f"{key}_donors") for key in donor_keys}
            task = restore_task(get_task(settings), description["task"])
            encoder = Encoder(
                task=task,
                renderer=Renderer.from_json(description["heatmap"]),
                attributes=Attributes(columns, side_tables, donors),
                catalog=ItemCatalog(read_table("catalogue")),
                event_names=EventNames.from_json(description["event_names"]),
                has_calendar=description["has_calendar"],
            )
            counts_by_key = {key: read_table(f"{key}_counts") for key in STATISTICS_KEYS}
            daily_counts = DailyCounts(counts_by_key, read_table("shop_days"))
            item_stats = ItemStats.from_json(description["item_statistics"], daily_counts)
            if not task.is_conversion:
                item_stats = replace(item_stats, label_counts=ItemLabelCounts(read_table("label_counts")))
            compressed_heatmaps = converted_files.get("worst.npz") or (directory / "worst.npz").read_bytes()
            forecaster_config = description["forecaster"]
            has_trained_moments = "trained_moments.parquet" in description["files"]
            return cls(
                model=load_model(description["config"], directory),
                calibration=Calibration.from_json(description["calibration"], task.objective),
                encoder=encoder,
                item_stats=item_stats,
                settings=settings,
                plan=description["plan"],
                period=(description["period_us"][0], description["period_us"][1]),
                trained_until=description["trained_until_us"],
                expected_history=description["expected_history_us"],
                cold_start_rate=description["cold_start_rate"],
                held_out=HeldOutResults.load(directory, compressed_heatmaps),
                forecaster=Forecaster.load(forecaster_config, directory) if forecaster_config else None,
                trained_moments=TrainedMoments(read_table("trained_moments")) if has_trained_moments else None,
                daily_model=DailyModelRecord.from_json(description["daily_model"]),
                directory=directory.resolve(),
            )

    def _collect_tables(self) -> dict[str, pl.DataFrame]:
        """Return the tables to store, by file name without its suffix."""
        daily_counts = self.item_stats.counts
        label_counts = self.item_stats.label_counts
        return {
            **({"label_counts": label_counts.table} if label_counts else {}),
            **({"trained_moments": self.trained_moments.table} if self.trained_moments else {}),
            **{f"{key}_counts": counts for key, counts in daily_counts.by_key.items()},
            "shop_days": daily_counts.session_counts,
            "catalogue": self.encoder.catalog.table,
            **{f"{key}s": table for key, table in self.encoder.attributes.tables.items()},
            **{f"{key}_donors": table for key, table in self.encoder.attributes.donors.items()},
        }

    def _build_description(self) -> dict[str, Any]:
        """Return the part of model.json that does not depend on the other files."""
        first_time, last_time = self.period
        return {
            "format_version": FORMAT_VERSION,
            "model": self.model.name,
            "settings": self.settings.to_json(),
            "task": self.encoder.task.to_json(),
            "plan": self.plan,
            "period": {"first": to_datetime(first_time).isoformat(), "last": to_datetime(last_time).isoformat()},
            "period_us": self.period,
            "trained_until_us": self.trained_until,
            "expected_history_us": self.expected_history,
            "cold_start_rate": self.cold_start_rate,
            "calibration": self.calibration.to_json(),
            "item_statistics": self.item_stats.to_json(),
            "has_calendar": self.encoder.has_calendar,
            "event_names": self.encoder.event_names.to_json(),
            "attributes": [column.to_json() for column in self.encoder.attributes.columns],
            "heatmap": self.encoder.renderer.to_json(),
            "daily_model": self.daily_model and self.daily_model.to_json(),
        }


def read_daily_model_record(directory: Path) -> DailyModelRecord | None:
    """Return the `daily_model` of the run in `directory`, without loading its main model."""
    with _translate_format_errors(directory):
        description, _ = _read_description(directory)
        return DailyModelRecord.from_json(description["daily_model"])


def _read_description(directory: Path) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Verify the run in `directory`. Return its model.json in the current format, and any converted files by name."""
    if not (directory / "model.json").is_file():
        cause = "has no model.json" if directory.is_dir() else "is not a directory"
        raise ClickheatError(
            f"{directory} {cause}, so it is not a run. Give the --out directory of `clickheat run` or `train`."
        )
    description = json.loads((directory / "model.json").read_text(encoding="utf-8"))
    format_version = description["format_version"]
    if format_version > FORMAT_VERSION:
        raise ClickheatError(f"{directory} has the newer format_version {format_version}. Upgrade clickheat.")
    for file_name, checksum in description["files"].items():
        if not (directory / file_name).is_file() or _compute_checksum(directory / file_name) != checksum:
            raise _make_corruption_error(directory, f"{file_name} is missing or has changed")
    return upgrade_run(description, directory)


@contextmanager
def _translate_format_errors(directory: Path) -> Iterator[None]:
    """Convert the exceptions that a malformed model.json causes to ClickheatError."""
    try:
        yield
    except ClickheatError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        raise _make_corruption_error(
            directory, f"model.json cannot be used ({type(error).__name__}: {error})"
        ) from error


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _make_corruption_error(directory: Path, cause: str) -> ClickheatError:
    return ClickheatError(f"The run directory {directory} is damaged: {cause}. Restore it from a copy, or train again.")
