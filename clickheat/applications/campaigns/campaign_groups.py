"""Read the mailed and control groups of a sent campaign.

Since the draw, the audience file may have been filtered, sorted, or saved by a spreadsheet.
"""

from dataclasses import dataclass
from pathlib import Path

import polars as pl

from clickheat.applications.campaigns.draw_record import (
    AMOUNT_COLUMN,
    CONTROL_GROUP,
    MAILED_GROUP,
    get_control_path,
    get_record_path,
    read_record,
)
from clickheat.applications.campaigns.group_filters import align_groups, filter_recorded_groups
from clickheat.applications.campaigns.identity import ensure_account_column
from clickheat.core.durations import HOUR
from clickheat.core.errors import ClickheatError
from clickheat.core.progress import log
from clickheat.data.ingest.containers.opening import open_table_sources
from clickheat.data.ingest.parsing.ids import parse_ids
from clickheat.data.ingest.parsing.numbers import parse_numeric_column
from clickheat.data.ingest.side_tables import read_moments
from clickheat.data.validation.coverage import TIME_US

ID_COLUMNS = ("user", "account")
# Maps each numeric column of an audience file to its name in `group_filters`. The cumulative sum of an amount is not
# read, because it need not increase.
NUMERIC_COLUMNS = {
    "probability": "score",
    "prediction": "score",
    "expected_buyers": "cumulative_score",
    "expected_users": "cumulative_score",
}
TEXT_COLUMNS = ("tier", "reason")
SPREADSHEET_SIGNIFICANT_DIGITS = 15
MAX_TIMEZONE_OFFSET_US = 14 * HOUR  # a spreadsheet may have converted the `time` column to its local time zone


@dataclass(frozen=True)
class CampaignGroups:
    """The two randomized groups of a campaign. Each table has the columns `user` and `account`."""

    audience_name: str  # the path of the audience file, as it was passed
    mailed: pl.DataFrame
    control: pl.DataFrame
    start_time_us: int  # outcomes count in (start_time_us, stop_time_us]
    stop_time_us: int


def read_campaign_groups(path: Path, horizon_us: int) -> CampaignGroups:
    """Read the contactable people of the audience file at `path`, and the control rows that pass the same filters.

    `horizon_us` is the length of the campaign. It is used only if the audience has no draw record, as in version 0.1.0.
    """
    audience_name = str(path)
    path = path.expanduser()
    mailed = _read_group_file(path)
    control = _read_group_file(_find_control_file(path))
    _check_groups_not_empty(audience_name, mailed, control)
    if get_record_path(path).is_file():
        groups = _build_groups_from_record(audience_name, path, mailed, control)
    else:
        groups = _build_groups_without_record(audience_name, path, mailed, control, horizon_us)
    _check_groups_not_empty(audience_name, groups.mailed, groups.control)
    return groups


def _build_groups_from_record(
    audience_name: str, path: Path, mailed: pl.DataFrame, control: pl.DataFrame
) -> CampaignGroups:
    """Return the draw record's groups, under the filter that was applied to the files `mailed` and `control`."""
    record_path = get_record_path(path)
    record = read_record(record_path).with_row_index("rank")
    record = record.with_columns(score=AMOUNT_COLUMN if AMOUNT_COLUMN in record.columns else "probability")
    recorded_mailed = record.filter(group=MAILED_GROUP)
    recorded_control = record.filter(group=CONTROL_GROUP)
    retained_mailed = _select_recorded_rows(mailed["user"], recorded_mailed, path)
    if _has_different_time(path, recorded_mailed["time"].to_physical()[0]):
        raise _make_draw_mismatch_error(path, f"its time differs from that in {record_path.name}")

    if len(retained_mailed) == len(recorded_mailed):
        group_pair = (recorded_mailed, recorded_control)
    elif filtered_pair := filter_recorded_groups(retained_mailed, recorded_mailed, recorded_control):
        group_pair = filtered_pair
    elif len(control) < len(recorded_control):  # both files were filtered, by a rule that cannot be inferred
        retained_control = _select_recorded_rows(control["user"], recorded_control, _find_control_file(path))
        group_pair = align_groups(retained_mailed, retained_control, path)
    else:
        raise ClickheatError(
            f"{path} has {len(retained_mailed):,} of the {len(recorded_mailed):,} people in its draw record, and no "
            "filter on its columns explains the selection. Filter the control file by the same rule. "
            "For the next campaign, select people with --top or --contacts."
        )

    mailed, control = (group.filter("contactable") for group in group_pair)
    if len(mailed) < len(recorded_mailed):
        log.info(
            f"Comparing {len(mailed):,} of the audience's {len(recorded_mailed):,} people with the corresponding "
            "subset of the control group."
        )
    start_time_us, stop_time_us = recorded_mailed.select(pl.col("start", "stop").to_physical()).row(0)
    return CampaignGroups(audience_name, mailed, control, start_time_us, stop_time_us)


def _build_groups_without_record(
    audience_name: str, path: Path, mailed: pl.DataFrame, control: pl.DataFrame, horizon_us: int
) -> CampaignGroups:
    moments = pl.concat([read_moments(path), read_moments(_find_control_file(path))])
    draw_times_us = moments.select(TIME_US.unique()).to_series()
    has_common_users = mailed["user"].is_in(control["user"].implode()).any()
    if len(draw_times_us) > 1 or has_common_users:
        raise _make_draw_mismatch_error(path, "their times differ, or they have users in common")
    mailed, control = map(ensure_account_column, align_groups(mailed, control, path))
    start_time_us = draw_times_us[0]
    return CampaignGroups(audience_name, mailed, control, start_time_us, start_time_us + horizon_us)


def _has_different_time(path: Path, draw_time_us: int) -> bool:
    """Return whether a time in the audience file at `path` differs from `draw_time_us` by more than a time zone."""
    try:
        times_us = read_moments(path)["time"].to_physical()
    except ClickheatError:  # the file needs no readable times, because the draw record has them
        return False
    return ((times_us - draw_time_us).abs() > MAX_TIMEZONE_OFFSET_US).any()


def _select_recorded_rows(user_ids: pl.Series, recorded_group: pl.DataFrame, path: Path) -> pl.DataFrame:
    """Return the rows of `recorded_group` for `user_ids`, which were read from `path`.

    A spreadsheet may have converted ids to numbers, which drops leading zeros and low digits. An id without an exact
    match is therefore matched by its numeric value, if that is unambiguous.
    """
    is_exact_match = pl.col("user").is_in(user_ids.implode())
    unmatched_ids = user_ids.filter(~user_ids.is_in(recorded_group["user"].implode())).unique().to_frame()
    if unmatched_ids.is_empty():
        return recorded_group.filter(is_exact_match)

    numeric_id = pl.col("user").cast(pl.Float64, strict=False).round_sig_figs(SPREADSHEET_SIGNIFICANT_DIGITS)
    unmatched_numbers = unmatched_ids.select(numeric_id).to_series().drop_nulls()
    is_numeric_match = numeric_id.is_in(unmatched_numbers.implode()) & numeric_id.is_unique()
    numeric_matches = recorded_group.filter(~is_exact_match).filter(is_numeric_match)
    unknown_id_count = len(unmatched_ids) - len(numeric_matches)
    if unknown_id_count > 0:
        raise _make_draw_mismatch_error(path, f"{unknown_id_count:,} of its ids are not in that group's draw record")
    return recorded_group.filter(is_exact_match | pl.col("user").is_in(numeric_matches["user"].implode()))


def _find_control_file(audience_path: Path) -> Path:
    """Return the control file of `audience_path`. Its suffix differs if the audience was saved in another format."""
    for suffix in (audience_path.suffix, ".csv", ".parquet"):
        control_path = get_control_path(audience_path.with_suffix(suffix))
        if control_path.is_file():
            return control_path
    raise ClickheatError(
        f"{get_control_path(audience_path)} is missing. Pass --audience the audience file under its original name, "
        "and keep its control file and draw record in the same directory."
    )


def _read_group_file(path: Path) -> pl.DataFrame:
    """Read a row per user from the file at `path`, with the ids and the columns by which it may have been filtered."""
    source, *_ = open_table_sources(path)
    if "user" not in source.columns:
        raise ClickheatError(f"{path} has no user column. Pass --audience a file that `clickheat audience` wrote.")
    column_names = [name for name in (*ID_COLUMNS, *NUMERIC_COLUMNS, *TEXT_COLUMNS) if name in source.columns]
    group = source.read_fields(column_names)
    for column in group.get_columns():
        if column.name in ID_COLUMNS:
            # In delimited files, an id that a spreadsheet would run as a formula is written with a leading apostrophe.
            raw_ids = column.str.strip_prefix("'") if source.separator else column
            group = group.with_columns(parse_ids(raw_ids, source.origin).alias(column.name))
        elif column.name in NUMERIC_COLUMNS:
            numbers = parse_numeric_column(column, source.default_decimal_mark)
            group = group.with_columns(numbers.alias(NUMERIC_COLUMNS[column.name]))
    return group.drop_nulls("user").unique("user", maintain_order=True)


def _check_groups_not_empty(audience_name: str, mailed: pl.DataFrame, control: pl.DataFrame) -> None:
    if mailed.is_empty() or control.is_empty():
        group_name = "mailed group" if mailed.is_empty() else "control group"
        raise ClickheatError(
            f"The {group_name} of {audience_name} is empty, so the uplift cannot be estimated. "
            "Create the next audience with a larger --top, and with --control above 0."
        )


def _make_draw_mismatch_error(path: Path, cause: str) -> ClickheatError:
    return ClickheatError(
        f"{path} and its sibling files are not from the same draw: {cause}. "
        "Use the files of a single `clickheat audience` call, and keep the ids as text."
    )
