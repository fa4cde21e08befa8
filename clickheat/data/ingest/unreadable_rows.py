"""Count the purchases among the rows that cannot be parsed.

A container does not know which field or value means a purchase. It therefore counts each short text in such a row,
under a prefixed key of its `dropped_row_counts`, and `build_events` keeps only the counts of purchase names.

>>> counts = Counter()
>>> count_json_texts(pl.Series(['{"event": "purchase", "user": "ada",}', '{"event": "view']), counts)
>>> count_unreadable_purchases(pop_text_counts(counts), {"purchase": "purchase", "view": "view"}, None), counts
(Counter({'purchase': 1}), Counter())
"""

from collections import Counter

import polars as pl

from clickheat.data.ingest.roles import assign_roles, normalize_event_name

TEXT_KEY_PREFIX = "text in an unreadable row: "
JSON_STRING_PATTERN = r':\s*"[^"\\]{1,100}"'
# The request of an access log line, unless its status is a client or server error.
REQUEST_PATTERN = r'\b((?:GET|POST|PUT) (?:https?:/)?/[^\s"]{0,2000})(?: HTTP/[\d.]+\\?" ([45])\d\d )?'
NAME_PATTERN = r"^\D+\d{0,2}\D*$"  # excludes most ids and times, so that there are few distinct texts


def count_json_texts(lines: pl.Series, dropped_row_counts: Counter[str]) -> None:
    """Count the string values in the unreadable JSON `lines`, once for each line."""
    if lines.is_empty():
        return
    matches = lines.str.extract_all(JSON_STRING_PATTERN).list.eval(pl.element().str.strip_chars(': \t"'))
    _count_texts(matches, dropped_row_counts)


def count_log_requests(lines: pl.Series, dropped_row_counts: Counter[str]) -> None:
    """Count the request, such as `GET /thanks`, of each of the unreadable access log `lines` that did not fail."""
    requests, error_classes = lines.str.extract_groups(REQUEST_PATTERN).struct.unnest()
    for request, count in requests.filter(error_classes.is_null()).drop_nulls().value_counts().rows():
        dropped_row_counts[TEXT_KEY_PREFIX + request] += count


def count_long_line_texts(excerpt: bytes, dropped_row_counts: Counter[str]) -> None:
    """Count the texts in `excerpt`, the start and the end of a line of JSON or of an access log."""
    line = excerpt.decode("utf-8-sig", errors="replace")
    count_texts = count_json_texts if line.lstrip().startswith("{") else count_log_requests
    count_texts(pl.Series([line]), dropped_row_counts)


def count_field_texts(rows: pl.DataFrame, dropped_row_counts: Counter[str]) -> None:
    """Count the text fields of the unreadable `rows`, once for each row."""
    _count_texts(rows.select(pl.concat_list(pl.col(pl.String))).to_series(), dropped_row_counts)


def pop_text_counts(dropped_row_counts: Counter[str]) -> Counter[str]:
    """Remove the counts of texts from `dropped_row_counts`, and return them."""
    keys = [key for key in dropped_row_counts if key.startswith(TEXT_KEY_PREFIX)]
    return Counter({key.removeprefix(TEXT_KEY_PREFIX): dropped_row_counts.pop(key) for key in keys})


def count_unreadable_purchases(
    text_counts: Counter[str], roles: dict[str, str], conversion: str | None
) -> Counter[str]:
    """Return the `text_counts` of the purchase names in `roles`, or of any purchase name if `roles` has none."""
    if "purchase" not in roles.values():
        roles = assign_roles(text_counts, conversion)
    purchase_names = {normalize_event_name(name) for name, role in roles.items() if role == "purchase"}
    return Counter({text: count for text, count in text_counts.items() if normalize_event_name(text) in purchase_names})


def _count_texts(texts_by_row: pl.Series, dropped_row_counts: Counter[str]) -> None:
    texts = pl.Series("text", texts_by_row.list.unique().explode(empty_as_null=False), pl.String)
    for text, count in texts.filter(texts.str.contains(NAME_PATTERN)).value_counts().rows():
        dropped_row_counts[TEXT_KEY_PREFIX + text] += count
