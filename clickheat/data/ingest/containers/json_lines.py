"""Decode selected fields of JSON lines. Invalid lines are counted instead of raising an error.

>>> lines = pl.Series(['{"id": 9060000000000000001}', '{"id": '])
>>> decode_lines(lines, pl.Struct({"id": pl.String}), Counter()).to_list()
[{'id': '9060000000000000001'}, None]
"""

import json
import re
from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np
import polars as pl

from clickheat.data.ingest.drop_reasons import JSON_TOO_DEEP, UNREADABLE_LINE
from clickheat.data.ingest.unreadable_rows import count_json_texts

MAX_NESTING_DEPTH = 64
SAMPLE_RECORD_COUNT = 2000
FALLBACK_BATCH_ROWS = 2000
# Python's json module writes these values, which are not valid JSON.
NON_FINITE_VALUE_PATTERN = r'(":\s*)(?:NaN|-?Infinity)(\s*[,}])'
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{}\n'))


def parse_sample_records(text: str) -> list[dict[str, Any]]:
    """Return the JSON objects in the first `SAMPLE_RECORD_COUNT` lines of `text`."""
    records = []
    for line in text.split("\n", SAMPLE_RECORD_COUNT)[:SAMPLE_RECORD_COUNT]:
        with suppress(ValueError, RecursionError):
            records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict)]


def decode_lines(lines: pl.Series, dtype: pl.DataType, dropped_row_counts: Counter[str]) -> pl.Series:
    """Decode each of `lines` to a value of `dtype`.

    A line that is invalid or exceeds `MAX_NESTING_DEPTH` becomes null and is counted in `dropped_row_counts`.
    """
    lines = lines.str.replace_all(r"[\r\n]", " ")
    too_deep_mask = pl.Series(_find_too_deep_lines(_join_lines(lines.fill_null(""))))[: len(lines)]
    valid_mask = ~too_deep_mask & lines.is_not_null()
    try:
        values = _decode_valid_lines(lines, valid_mask, dtype)
    except pl.exceptions.ComputeError:
        lines = lines.str.replace_all(NON_FINITE_VALUE_PATTERN, "${1}null$2")
        valid_mask &= lines.set(too_deep_mask, None).str.json_path_match("$").is_not_null()
        values = _decode_valid_lines(lines, valid_mask, dtype)
    too_deep_count = int(too_deep_mask.sum())
    dropped_row_counts[JSON_TOO_DEEP] += too_deep_count
    dropped_row_counts[UNREADABLE_LINE] += lines.count() - too_deep_count - int(valid_mask.sum())
    count_json_texts(lines.filter(~valid_mask).drop_nulls(), dropped_row_counts)
    return values


def _decode_valid_lines(lines: pl.Series, valid_mask: pl.Series, dtype: pl.DataType) -> pl.Series:
    if not valid_mask.any():
        return pl.Series(dtype=dtype).extend_constant(None, len(lines))
    # Each line is wrapped in an object, so that `dtype` need not be a struct.
    valid_lines = pl.when(valid_mask).then(lines).otherwise(pl.lit("null"))
    wrapped_lines = pl.select(pl.format('{{"v":{}}}', valid_lines)).to_series()
    wrapper_dtype = pl.Struct({"v": dtype})
    with suppress(pl.exceptions.ComputeError):
        return wrapped_lines.str.json_decode(wrapper_dtype).struct.field("v")

    # Unlike `json_decode`, `read_ndjson` can ignore a value of the wrong type. Its list columns allocate kilobytes
    # per row, so each small batch is encoded as JSON again, and the result is decoded with `json_decode`.
    conforming_lines = []
    for batch in wrapped_lines.to_frame().iter_slices(FALLBACK_BATCH_ROWS):
        table = pl.read_ndjson(_join_lines(batch.to_series()), schema=wrapper_dtype.to_schema(), ignore_errors=True)
        conforming_lines.append(table.to_struct().struct.json_encode())
    return pl.concat(conforming_lines).str.json_decode(wrapper_dtype).struct.field("v")


def _join_lines(lines: pl.Series) -> bytes:
    return lines.str.join("\n").cast(pl.Binary).item()


def _find_too_deep_lines(content: bytes) -> np.ndarray:
    """Return a mask of the lines of `content` that exceed `MAX_NESTING_DEPTH`. Call this before any JSON parser."""
    # Remove escape sequences, then all bytes except quotes, brackets and newlines, and then strings.
    structure = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = structure.translate(None, _NON_STRUCTURAL_BYTES).replace(b'""', b"")
    structure = re.sub(rb'"[^"\n]*"', b"", structure)

    tokens = np.frombuffer(b"\n" + structure, np.uint8)
    line_offsets = np.flatnonzero(tokens == ord("\n"))
    depth_change_by_byte = np.zeros(256, np.int8)
    depth_change_by_byte[list(b"[{")] = 1
    depth_change_by_byte[list(b"]}")] = -1
    depths = np.cumsum(depth_change_by_byte[tokens], dtype=np.int32)
    return np.maximum.reduceat(depths, line_offsets) - depths[line_offsets] > MAX_NESTING_DEPTH
