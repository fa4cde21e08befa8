"""A rendered directory stores the events and settings behind its heatmaps, so that training can render them again.

Every model then gets its own inputs for the same moments, and the resulting run can score raw events.
"""

import json
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import polars as pl

from clickheat.core.configuration import DatasetConfig, HeatmapConfig, ReadConfig, Settings
from clickheat.core.errors import ClickheatError
from clickheat.core.files import write_json, write_table_chunks
from clickheat.data.ingest.events import Events, Source
from clickheat.data.ingest.label_tables import read_labels
from clickheat.data.shards.shards import Shards
from clickheat.dataset.render_plan import RenderPlan
from clickheat.dataset.rendered_labels import KEY_COLUMNS, RenderedLabels
from clickheat.dataset.settings import get_task
from clickheat.heatmap.renderer import Renderer
from clickheat.tasks.label_task import LabelTask
from clickheat.tasks.registry import restore_task
from clickheat.tasks.task import Task

FORMAT_VERSION = 2  # adds the task of --target or --labels
CONVERSION_FORMAT_VERSION = 1  # earlier releases can open such a directory
ORIGINAL_MOMENTS_FILE_NAME = "original_moments.parquet"  # the reference for edits; absent for a conversion task


@dataclass(frozen=True)
class RenderedDirectory:
    """The contents of a rendered directory, except for its heatmaps."""

    path: Path
    events: Events
    options: dict[str, Any]  # the reading and heatmap options with which it was rendered
    renderer: Renderer
    task: Task  # fitted, and without labels
    labels: RenderedLabels
    original_labels: pl.DataFrame | None  # the labeled rows that `render` wrote; a conversion task computes them again
    has_given_split: bool  # whether the --labels table had a `split` column

    @classmethod
    def open(cls, path: Path) -> Self:
        """Read the rendered directory at `path`."""
        try:
            description = json.loads((path / "layout.json").read_text(encoding="utf-8"))
            format_version = description["format_version"]
            if format_version > FORMAT_VERSION:
                raise ClickheatError(f"{path} has the newer format_version {format_version}. Upgrade clickheat.")
            events = Events.from_json(description["events"], pl.read_parquet(path / "events.parquet", glob=False))
            options = description["options"]
            task = restore_task(get_task(HeatmapConfig(**_select_heatmap_options(options))), description.get("task"))
            renderer = Renderer.from_json(description)
            moments = pl.read_parquet(path / "moments.parquet", glob=False)
            original_labels = None
            if not task.is_conversion:
                original_labels = pl.read_parquet(path / ORIGINAL_MOMENTS_FILE_NAME, glob=False)
                original_labels = original_labels.drop_nulls("label").unique(KEY_COLUMNS)
        except ClickheatError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError, pl.exceptions.PolarsError) as error:
            raise ClickheatError(f"The rendered directory {path} is damaged ({error}). Render it again.") from error
        labels = RenderedLabels.parse(path / "moments.parquet", moments, task, events.plan)
        has_given_split = description.get("has_given_split", False)
        return cls(path, events, options, renderer, task, labels, original_labels, has_given_split)

    def resolve_settings(self, config: DatasetConfig) -> Settings:
        """Return the settings of `config` with the stored heatmap options. A conflicting explicit option is refused."""
        if config.settings.labels is not None:
            self._check_labels(config.settings.labels)
        for name, value in _serialize_options(config.input.reading, config.settings).items():
            stored_value = self.options.get(name)
            if name in config.explicit_options and value != stored_value:
                flag = f"--{name.replace('_', '-')}"
                stored_usage = f"without {flag}" if stored_value is None else f"with {flag} {stored_value}"
                raise ClickheatError(
                    f"{self.path} was rendered {stored_usage}, and this needs {flag} {value}. "
                    "Render it again with that option, or train from the events."
                )
        labels = self.labels.table.drop("split", strict=False) if isinstance(self.task, LabelTask) else None
        return replace(config.settings, **_select_heatmap_options(self.options), labels=labels)

    def _check_labels(self, source: Source) -> None:
        """Refuse the --labels table `source` unless moments.parquet has the same labels, and any same split."""
        if isinstance(self.task, LabelTask):
            labels = read_labels(source, self.events.plan)
            column_names = [name for name in labels.columns if name != "split"]
            has_same_labels = labels.select(column_names).equals(self.labels.table.select(column_names))
            if has_same_labels and ("split" not in labels.columns or self._has_compatible_split(labels["split"])):
                return
        raise ClickheatError(
            f"{self.path} is a rendered directory, whose labels are in its moments.parquet, and --labels gives others. "
            f"Omit --labels and edit that file, render again with --labels, or train on {self.path / 'events.parquet'}."
        )

    def _has_compatible_split(self, split: pl.Series) -> bool:
        """Return whether the test rows of `split` are those of moments.parquet. `render` can change the others."""
        table = self.labels.table
        return "split" in table.columns and (split == "test").equals(table["split"] == "test")


def write_description(
    directory: Path,
    shards: Shards,
    plan: RenderPlan,
    read_config: ReadConfig,
    heatmap_config: HeatmapConfig,
    raw: bool,
) -> None:
    """Write `layout.json` and `events.parquet` into `directory`, which already has `moments.parquet`."""
    event_tables = shards.map_events(lambda events: events.table, "Copying the events")
    write_table_chunks(event_tables, directory / "events.parquet")
    description = {
        "format_version": CONVERSION_FORMAT_VERSION,
        "values": "raw" if raw else "intensities",
        **plan.renderer.to_json(),
        "options": _serialize_options(read_config, heatmap_config),
        "events": shards.metadata.to_json(),
    }
    task = plan.task
    if not task.is_conversion:
        description |= {
            "format_version": FORMAT_VERSION,
            "task": task.to_json(),
            "has_given_split": task.has_given_split,
        }
        shutil.copyfile(directory / "moments.parquet", directory / ORIGINAL_MOMENTS_FILE_NAME)
    write_json(description, directory / "layout.json")


def find_rendered_directory(source: object) -> Path | None:
    """Return the path of `source` if it is a directory written by `render`, and otherwise None."""
    elements = source if isinstance(source, list | tuple) else [source]
    paths = [Path(os.path.expanduser(element)) for element in elements if isinstance(element, str | os.PathLike)]
    for path in paths:
        if os.path.isfile(path / "layout.json") or os.path.isfile(path / "heatmaps.npy"):
            if len(paths) > 1:
                raise ClickheatError(f"{path} is a rendered directory. Give it alone, or give only files of events.")
            return path
    return None


def resolve_event_source(source: Source) -> Source:
    """Return the events file of `source` if it is a rendered directory, and otherwise `source` itself."""
    directory = find_rendered_directory(source)
    return directory / "events.parquet" if directory else source


def _select_heatmap_options(options: dict[str, Any]) -> dict[str, Any]:
    heatmap_option_names = [parameter.name for parameter in HeatmapConfig.list_parameters()]
    return {name: options[name] for name in heatmap_option_names if name in options}


def _serialize_options(read_config: ReadConfig, heatmap_config: HeatmapConfig) -> dict[str, Any]:
    """Return the options that determine the heatmaps, as JSON values."""
    read_options = {name: str(value) for name, value in read_config.to_plan().items()}
    return HeatmapConfig.to_json(heatmap_config) | read_options
