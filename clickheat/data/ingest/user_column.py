"""Reject an inferred user column that identifies a group of users, such as a `client_id` that names a tenant."""

from collections.abc import Sequence

import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.containers.table_sources import TableSource
from clickheat.data.ingest.formats.vendors import APP_ID_COLUMNS, GENERIC_TABLE
from clickheat.data.ingest.parsing.fields import find_name
from clickheat.data.ingest.parsing.ids import NULL_ACCOUNT_TOKENS
from clickheat.data.ingest.parsing.series import cast_to_text

# Names of user columns that are also common for a tenant, an application or a device model.
AMBIGUOUS_USER_COLUMNS = ("client_id", "device_id", "account_id", "customer_id", "customer")
# One user can have many installations, so their ids are not compared.
PERSON_ID_COLUMNS = tuple(name for name in GENERIC_TABLE.fields["user"] if name not in APP_ID_COLUMNS)
MAX_SAMPLED_FILE_COUNT = 20
# A column identifies groups if another id column has this many distinct values, in total and per value of the first.
MIN_MEMBER_COUNT = 5
MIN_MEMBERS_PER_GROUP = 3


def check_user_column(sources: Sequence[TableSource], user_column: str) -> None:
    """Raise an error if, in the first rows of `sources`, another id column subdivides the values of `user_column`."""
    if not find_name([user_column], *AMBIGUOUS_USER_COLUMNS):
        return
    sampled_sources = sources[:: len(sources) // MAX_SAMPLED_FILE_COUNT + 1]
    flat_columns = [column for column in sources[0].columns if not sources[0].is_nested(column)]
    for name in PERSON_ID_COLUMNS:
        other_column = find_name(flat_columns, name)
        if not other_column or other_column == user_column:
            continue
        id_pairs = pl.concat(_sample_id_pairs(source, user_column, other_column) for source in sampled_sources)
        group_count = id_pairs["group"].n_unique()
        member_count = id_pairs["member"].n_unique()
        if member_count >= max(MIN_MEMBER_COUNT, MIN_MEMBERS_PER_GROUP * group_count):
            raise ClickheatError(
                f"{sources[0].origin}: column {user_column!r} may identify a tenant or an application instead of a "
                f"user: the first rows have {member_count:,} distinct values in {other_column!r}, but only "
                f"{group_count:,} in {user_column!r}. Pass --user {other_column}, or --user {user_column} to keep it."
            )


def _sample_id_pairs(source: TableSource, group_column: str, member_column: str) -> pl.DataFrame:
    """Return the `group` and `member` ids of those first rows of `source` that have both."""
    if not (source.has_field(group_column) and source.has_field(member_column)):
        return pl.DataFrame(schema={"group": pl.String, "member": pl.String})
    id_pairs = pl.DataFrame(
        {
            "group": cast_to_text(source.sample_field(group_column), source.origin),
            "member": cast_to_text(source.sample_field(member_column), source.origin),
        }
    )
    # A tenant may be numbered 0, so that value is a placeholder only for a member.
    return id_pairs.filter(
        ~pl.col("group").is_in(NULL_ACCOUNT_TOKENS - {"0"}), ~pl.col("member").is_in(NULL_ACCOUNT_TOKENS)
    )
