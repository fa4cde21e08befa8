"""The paths of an audience's files, and its draw record.

A *draw* is one selection of an audience. Its record has a row for each person of the mailed and control groups, in rank
order, so `evaluate` can reconstruct both groups after the audience file has been edited. Further rows, whose `group` is
"earlier", pass the assignment values of earlier draws on to the next draw.

>>> get_control_path("tonight.csv").name, get_record_path("tonight.csv").name
('tonight.control.csv', 'tonight.draw.parquet')
"""

from pathlib import Path

import polars as pl

from clickheat.core.durations import DAY
from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.events import TIME_DTYPE
from clickheat.data.validation.coverage import TIME_US
from clickheat.tasks.task import Task

MAILED_GROUP = "mailed"
CONTROL_GROUP = "control"
EARLIER_GROUP = "earlier"

AMOUNT_COLUMN = "prediction"  # only the record of an amount has it, after the columns of RECORD_SCHEMA
RECORD_SCHEMA = pl.Schema(
    {
        "user": pl.String(),
        "account": pl.String(),
        "group": pl.String(),
        "lots": pl.List(pl.Float64),  # the assignment values; see `control_group`
        "probability": pl.Float64(),  # null for an amount
        "revenue": pl.Float64(),  # revenue and churn are null if the audience is ranked by probability
        "churn": pl.Float64(),
        "tier": pl.String(),
        "last_seen": TIME_DTYPE,
        "reason": pl.String(),
        "contactable": pl.Boolean(),  # false if the contacts have no usable address for the person
        "time": TIME_DTYPE,  # the midnight at which the people were ranked
        "start": TIME_DTYPE,  # outcomes count after it: that midnight, or the end of the events if that is earlier
        "stop": TIME_DTYPE,  # the end of the horizon
        "seed": pl.Int64(),
        "control_share": pl.Float64(),
    }
)
RECORD_SUFFIX = ".draw.parquet"
ANONYMOUS_RETENTION_US = 90 * DAY  # how long after their last draw a user without an account stays in the record


def get_cumulative_column(task: Task) -> str:
    """Return the name of the audience file's column with the cumulative sum of the scores."""
    if task.is_conversion:
        return "expected_buyers"
    return "expected_users" if task.objective.is_classification else "expected_total"


def list_audience_columns(task: Task) -> list[str]:
    """Return the columns that every audience file of `task` has."""
    return ["user", task.objective.score_column, "tier", get_cumulative_column(task), "last_seen", "reason", "time"]


def get_sibling_path(audience_path: str | Path, infix: str, suffix: str | None = None) -> Path:
    """Return `audience_path` with `infix` inserted before its suffix, which `suffix` replaces if it is passed."""
    path = Path(audience_path)
    return path.parent / f"{path.stem}.{infix}{suffix or path.suffix}"


def get_control_path(audience_path: str | Path) -> Path:
    """Return the path of the control group's file that belongs to `audience_path`."""
    return get_sibling_path(audience_path, CONTROL_GROUP)


def get_record_path(audience_path: str | Path) -> Path:
    """Return the path of the draw record that belongs to `audience_path`."""
    path = Path(audience_path)
    return path.parent / f"{path.stem}{RECORD_SUFFIX}"


def read_record(path: Path, max_row_count: int | None = None) -> pl.DataFrame:
    """Read the draw record at `path`, or its first `max_row_count` rows."""
    try:
        return _select_record_columns(pl.read_parquet(path, n_rows=max_row_count, glob=False, hive_partitioning=False))
    except (OSError, pl.exceptions.PolarsError) as error:
        raise ClickheatError(f"{path} is not a valid draw record. Restore it from a backup, or delete it.") from error


def read_latest_record(directory: Path | None, seed: int) -> pl.DataFrame:
    """Read the record of the latest draw with `seed` in `directory`. Return an empty record if there is none."""
    record_paths = [] if directory is None else directory.glob(f"*{RECORD_SUFFIX}")
    matching_paths = [path for path in record_paths if seed in read_record(path, max_row_count=1)["seed"]]
    if not matching_paths:
        return RECORD_SCHEMA.to_frame()
    latest_path = max(matching_paths, key=lambda path: (_read_latest_draw_time(path), path.stat().st_mtime_ns))
    return read_record(latest_path)


def build_record(members: pl.DataFrame, previous_record: pl.DataFrame, cutoff_time_us: int) -> pl.DataFrame:
    """Return the record of the draw at `cutoff_time_us`: its `members`, then the retained rows of `previous_record`."""
    non_members = previous_record.join(members, ["user", "account"], "anti", nulls_equal=True, maintain_order="left")
    is_retained = pl.col("account").is_not_null() | (cutoff_time_us - ANONYMOUS_RETENTION_US < TIME_US)
    retained_rows = non_members.filter(is_retained).select(
        "user", "account", "lots", "time", "stop", "seed", "control_share", group=pl.lit(EARLIER_GROUP)
    )
    member_rows = _select_record_columns(members).cast(RECORD_SCHEMA)
    return pl.concat([member_rows, retained_rows], how="diagonal")


def _select_record_columns(table: pl.DataFrame) -> pl.DataFrame:
    return table.select(*RECORD_SCHEMA, pl.selectors.by_name(AMOUNT_COLUMN, require_all=False))


def _read_latest_draw_time(path: Path) -> int:
    return pl.scan_parquet(path, glob=False, hive_partitioning=False).select(TIME_US.max()).collect().item()
