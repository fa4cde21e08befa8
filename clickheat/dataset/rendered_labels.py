"""Read the labels and the split in a rendered directory's moments.parquet, which the user may have edited."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.core.progress import log
from clickheat.data.ingest.containers.table_sources import TableSource
from clickheat.data.ingest.events import TIME_DTYPE, ReadPlan
from clickheat.data.ingest.label_tables import parse_label_values, parse_splits
from clickheat.data.ingest.parsing.ids import parse_ids
from clickheat.data.ingest.privacy import quote_value
from clickheat.data.ingest.side_tables import parse_required_times
from clickheat.tasks.task import Task

KEY_COLUMNS = ["user", "time"]


@dataclass(frozen=True)
class RenderedLabels:
    """The labeled rows of moments.parquet."""

    path: Path
    table: pl.DataFrame  # `user`, `time`, `label`, any `split` and any `label_time`; unique and sorted by KEY_COLUMNS
    is_edited: bool = False  # set by `compare_with`, like the next field
    has_edited_split: bool = False

    @classmethod
    def parse(cls, path: Path, raw_table: pl.DataFrame, task: Task, plan: ReadPlan) -> Self:
        """Parse `raw_table`, the content of `path`, whose data types may have changed when it was saved again.

        A row with neither a label nor a split is omitted, because `render --at` writes those for unlabeled moments.
        """
        if missing_names := [name for name in (*KEY_COLUMNS, "label") if name not in raw_table.columns]:
            raise ClickheatError(f"{path} has no column {missing_names[0]!r}. Restore it, or render again.")
        raw_table = raw_table.with_columns(pl.selectors.float().fill_nan(None))
        labeled_rows = raw_table.filter(pl.any_horizontal(pl.col("^(label|split)$").is_not_null()))
        if labeled_rows.is_empty():
            raise ClickheatError(f"{path} has no labeled rows. Fill in its label column, or render without --at.")
        source = TableSource(origin=str(path))
        if len(labeled_rows) < len(raw_table):
            log.warning(f"Only {len(labeled_rows):,} of the {len(raw_table):,} rows are labeled moments to train on.")
            source = TableSource(origin=f"{path}, without its unlabeled rows")

        table = pl.DataFrame(
            {
                "user": _parse_user_ids(source, labeled_rows["user"]),
                "time": _parse_times(source, labeled_rows["time"], plan),
                "label": _parse_labels(source, labeled_rows["label"], task),
            }
        )
        if table["user"].has_nulls() or table["time"].has_nulls():
            raise ClickheatError(f"{path} has rows without a user or a time. Delete them.")
        if _has_values(labeled_rows, "split"):
            table = table.with_columns(split=parse_splits(source, labeled_rows["split"]))
        if not task.is_conversion:
            table = table.with_columns(label_time=_parse_label_times(source, labeled_rows, table["time"], task, plan))
        table = table.unique().sort(KEY_COLUMNS)
        _check_conflicts(path, table)
        return cls(path, table)

    def compare_with(self, original_labels: pl.DataFrame) -> Self:
        """Log the differences from `original_labels`, and return these labels without the rows edited to `unused`."""
        original_labels = original_labels.select(*KEY_COLUMNS, "label", pl.col("split").cast(pl.String))
        rows = self.table.join(original_labels, KEY_COLUMNS, "left", suffix="_original", maintain_order="left")
        changed_label_count = (rows["label"].cast(pl.Float64) != rows["label_original"].cast(pl.Float64)).sum()
        if changed_label_count:
            log.warning(
                f"{changed_label_count:,} of the {len(rows):,} labels in {self.path} differ from those that `render` "
                "computed. Training uses the edited labels."
            )
        if "split" not in self.table.columns:
            return replace(self, is_edited=bool(changed_label_count))

        changed_split_mask = rows["split"].ne_missing(rows["split_original"])
        if changed_split_mask.any():
            log.warning(f"{changed_split_mask.sum():,} rows of {self.path} have an edited split, which training uses.")
        excluded_mask = changed_split_mask & (rows["split"] == "unused")
        return replace(
            self,
            table=self.table.filter(~excluded_mask),
            is_edited=bool(changed_label_count or changed_split_mask.any()),
            has_edited_split=(changed_split_mask & ~excluded_mask).any(),
        )


def _has_values(table: pl.DataFrame, column_name: str) -> bool:
    return column_name in table.columns and table[column_name].is_not_null().any()


def _parse_user_ids(source: TableSource, raw_ids: pl.Series) -> pl.Series:
    """Return `raw_ids` as text. Text is not normalized again, because it must match the stored events."""
    if isinstance(raw_ids.dtype, pl.String | pl.Categorical | pl.Enum):
        return raw_ids.cast(pl.String)
    return parse_ids(raw_ids, source.origin)


def _parse_times(source: TableSource, raw_times: pl.Series, plan: ReadPlan) -> pl.Series:
    """Return `raw_times` in UTC. A Datetime without a time zone is in UTC, as `render` wrote it."""
    if isinstance(raw_times.dtype, pl.Datetime):
        return raw_times.dt.convert_time_zone("UTC").cast(TIME_DTYPE)
    return parse_required_times(source, raw_times, plan)


def _parse_labels(source: TableSource, raw_labels: pl.Series, task: Task) -> pl.Series:
    """Return `raw_labels` as classes or amounts. A task that computes its labels accepts only its own kind."""
    labels = parse_label_values(source, raw_labels)
    is_binary = labels.is_in([0.0, 1.0]).all()
    is_classification = is_binary if task.name == "labels" else task.objective.is_classification
    if (is_classification and not is_binary) or (not is_classification and raw_labels.dtype == pl.Boolean):
        expected_kind = "classes (true or false, 0 or 1)" if is_classification else "amounts"
        example = raw_labels.filter(~labels.is_in([0.0, 1.0]))[0] if is_classification else raw_labels[0]
        raise ClickheatError(
            f"{source.origin} has the label {quote_value(str(example))}, but its task predicts {expected_kind}. "
            "Correct the labels, or train on the directory's events.parquet and pass this file as --labels."
        )
    return labels.cast(pl.Boolean) if is_classification else labels


def _parse_label_times(
    source: TableSource, raw_table: pl.DataFrame, times: pl.Series, task: Task, plan: ReadPlan
) -> pl.Series:
    """Return the `label_time` of each row of `raw_table`. An empty one is the end of the task's horizon."""
    label_times = (times.to_physical() + task.horizon_us).cast(TIME_DTYPE)
    if _has_values(raw_table, "label_time"):
        label_times = _parse_times(source, raw_table["label_time"], plan).fill_null(label_times)
    if early_count := (label_times < times).sum():
        raise ClickheatError(
            f"{source.origin}: label_time is before time in {early_count:,} rows. Set it to when the outcome is known."
        )
    return label_times


def _check_conflicts(path: Path, table: pl.DataFrame) -> None:
    conflicts = table.filter(pl.struct(KEY_COLUMNS).is_duplicated())
    if conflicts.is_empty():
        return
    user_id, time = conflicts.select(KEY_COLUMNS).row(0)
    raise ClickheatError(
        f"{path} has conflicting rows for {conflicts.n_unique(KEY_COLUMNS):,} moments, such as user "
        f"{quote_value(user_id)} at {time:%Y-%m-%d %H:%M:%S} UTC. Keep one row per user and time."
    )
