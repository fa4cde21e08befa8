"""Find the user's IP address in the log of a server behind a CDN or a load balancer.

The forwarded address can be in any field, and other fields contain the addresses of servers, upstreams and edge nodes.
They are distinguished by their agents: a user's address usually occurs with one agent, and a server's with many.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from clickheat.data.ingest.formats.log_lines import parse_lines
from clickheat.data.ingest.sources import InputFile, translate_read_errors

ADDRESS_PATTERN = r"(?:\d{1,3}\.){3}\d{1,3}|(?:[\da-fA-F]{1,4}:){7}[\da-fA-F]{1,4}|[\da-fA-F:]*::[\da-fA-F:.]*"
ADDRESS_LIST_PATTERN = rf"(?:{ADDRESS_PATTERN})(?::\d+)?(?:, ?(?:{ADDRESS_PATTERN})(?::\d+)?)*"
PRIVATE_ADDRESS_PATTERN = (
    r"(?i)^(::ffff:)?(10|127|192\.168|172\.(1[6-9]|2\d|3[01])|169\.254|0)\.|^(f[cd]..|fe80):|^::1?$"
)
NGINX_FORWARDED_PART_INDEX = 7  # nginx's `main` format has the forwarded address in the quoted field after the agent

# The limits of the search.
MAX_PART_COUNT = 24
MAX_LISTS_PER_PART = 3
MAX_SAMPLED_FILE_COUNT = 12
SAMPLE_BYTES_PER_FILE = 512 * 1024


class ForwardedField(NamedTuple):
    """The position of the forwarded address in a log line."""

    part_index: int  # see `log_lines`
    list_index: int  # among the address lists in that part

    def extract_addresses(self, lines: pl.DataFrame) -> pl.Series:
        """Return the first public address in this field of each of `lines`, or else the first address, or else null."""
        parts = lines[f"part_{self.part_index}"]
        distinct_parts = parts.drop_nulls().unique()
        list_texts = distinct_parts.str.extract_all(ADDRESS_LIST_PATTERN).list.get(self.list_index, null_on_oob=True)
        address_lists = list_texts.str.extract_all(ADDRESS_PATTERN)
        public_lists = address_lists.list.filter(~_is_private_address(pl.element()))
        addresses = public_lists.list.first().fill_null(address_lists.list.first())
        return parts.replace_strict(distinct_parts, addresses, default=None, return_dtype=pl.String)

    def resolve_clients(self, lines: pl.DataFrame) -> pl.Series:
        """Return the forwarded address of each of `lines`, or `client` if it has none or only `client` is public."""
        forwarded_address = pl.lit(self.extract_addresses(lines))
        client_address = pl.col("client")
        is_usable = ~_is_private_address(forwarded_address) | _is_private_address(client_address)
        return lines.select(client=pl.when(is_usable).then(forwarded_address).otherwise(client_address)).to_series()


def find_forwarded_field(files: Sequence[InputFile], is_expected: bool) -> ForwardedField | None:
    """Return the field with the users' addresses in the first lines of `files`, or None if that is the client field.

    `is_expected` means that the run's training logs had such a field. A field with only one distinct address is then
    accepted too, because the sample may be too short to show more.
    """
    file_stride = math.ceil(len(files) / MAX_SAMPLED_FILE_COUNT)
    lines = pl.concat(_read_sample(file) for file in files[::file_stride])
    sort_keys_by_field = {}
    single_address_fields = []
    for field in _list_candidate_fields(lines):
        rows = lines.select("client", "agent", candidate=field.extract_addresses(lines)).drop_nulls()
        if (rows["candidate"] == rows["client"]).all():
            continue
        if not _has_user_addresses(rows, "candidate"):
            if rows["candidate"].n_unique() == 1:
                single_address_fields.append(field)
            continue
        # A field that varies more than plausible client addresses do, such as an edge node's, would split users.
        user_count = rows.n_unique(["candidate", "agent"])
        if user_count <= rows.n_unique(["client", "agent"]) or not _has_public_user_addresses(rows, "client"):
            sort_keys_by_field[field] = (-len(rows), user_count)  # prefer more lines, then fewer users

    if sort_keys_by_field:
        return min(sort_keys_by_field, key=sort_keys_by_field.__getitem__)
    if is_expected and single_address_fields:
        return single_address_fields[0]
    # nginx's field is used even if it is empty in the sample, because a CDN may have been enabled later in the log.
    nginx_values = lines[f"part_{NGINX_FORWARDED_PART_INDEX}"].drop_nulls()
    if len(nginx_values) and (nginx_values == "-").all():
        return ForwardedField(NGINX_FORWARDED_PART_INDEX, 0)
    return None


def _read_sample(file: InputFile) -> pl.DataFrame:
    with translate_read_errors(file), file.open() as stream:
        return parse_lines(stream.read(SAMPLE_BYTES_PER_FILE), "UTC", Counter(), range(MAX_PART_COUNT))


def _list_candidate_fields(lines: pl.DataFrame) -> list[ForwardedField]:
    """Return each position at which `lines` has an address list, outside the request, the referrer and the agent."""
    fields = []
    for part_index in range(MAX_PART_COUNT):
        parts = lines[f"part_{part_index}"].drop_nulls()
        if parts.is_empty():
            continue
        is_quoted = part_index % 2 == 1
        if is_quoted and parts.str.contains("/", literal=True).any():  # a request, a referrer or an agent
            continue
        list_count = int(parts.str.count_matches(ADDRESS_LIST_PATTERN).to_numpy().max())
        if part_index == 0 and list_count == 1:  # a single address at the start of the line is the client field
            continue
        fields += [ForwardedField(part_index, list_index) for list_index in range(min(list_count, MAX_LISTS_PER_PART))]
    return fields


def _has_user_addresses(rows: pl.DataFrame, column_name: str) -> bool:
    """Return whether the column `column_name` has several addresses, at least half of them with a single agent."""
    agent_counts = rows.group_by(column_name).agg(pl.col("agent").n_unique())["agent"]
    return len(agent_counts) > 1 and (agent_counts == 1).sum() * 2 >= len(agent_counts)


def _has_public_user_addresses(rows: pl.DataFrame, column_name: str) -> bool:
    return _has_user_addresses(rows.filter(~_is_private_address(pl.col(column_name))), column_name)


def _is_private_address(address: pl.Expr) -> pl.Expr:
    return address.str.contains(PRIVATE_ADDRESS_PATTERN)
