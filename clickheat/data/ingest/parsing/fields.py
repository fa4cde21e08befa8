"""Field paths: one syntax that addresses a value in flat columns, nested columns, JSON text and dicts.

    properties.price                a nested field, or a flat column of that name
    items[0].item_id                a list element, by index
    params[key=title].value         the first element whose `key` equals `title`; with `~`, whose `key` contains it
    se_action if event=struct       a conditional field; without `=...`, the condition is that `event` is not empty
    'page' if path                  a constant

>>> get_field_value({"items": [{"id": 7}, {"id": 8}]}, "items[1].id")
8
>>> get_field_value({"event": "page_view", "se_action": "x"}, "se_action if event=struct") is None
True
"""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from typing import Any

import polars as pl

type ElementFilter = tuple[str, str, str]  # a key, the operator "=" or "~", and the text to compare with
type PathStep = str | int | ElementFilter  # a struct field, a list index, or a filter on list elements
type ParsedPath = tuple[PathStep, ...]

_PATH_STEP_PATTERN = re.compile(r"\[(\d+)\]|\[(\w+)([=~])([^\]]*)\]|([^.\[]+)")


@lru_cache(maxsize=1 << 15)
def normalize_column_name(name: str) -> str:
    """Return `name` in lower case, without spaces and punctuation."""
    return re.sub(r"[\s_.$\ufeff-]", "", name.lower())


def find_name(names: Iterable[str], *candidates: str) -> str | None:
    """Return the element of `names` that matches the earliest of `candidates`, or None.

    An exact match is preferred. Otherwise case and punctuation are ignored, and `*` in a candidate matches any text.
    """
    normalized_names = {name: normalize_column_name(name) for name in names}
    for candidate in candidates:
        pattern = normalize_column_name(candidate)
        matches = (
            name
            for name, normalized_name in normalized_names.items()
            if normalized_name == pattern or ("*" in pattern and fnmatchcase(normalized_name, pattern))
        )
        match = candidate if candidate in normalized_names else next(matches, None)
        if match:
            return match
    return None


@cache
def split_condition(field: str) -> tuple[str, str, str]:
    """Split `field` into its value path, its condition path and the condition's expected text. Absent parts are ""."""
    path, _, condition = field.partition(" if ")
    condition_path, *expected_text = re.split(r"=(?![^\[]*\])", condition, maxsplit=1)  # at a `=` outside brackets
    return path, condition_path, "".join(expected_text)


@cache
def parse_path(path: str) -> ParsedPath:
    """Split `path`, which has no condition, into steps."""
    steps: list[PathStep] = []
    for index, key, operator, text, name in _PATH_STEP_PATTERN.findall(path):
        if name:
            steps.append(name)
        elif index:
            steps.append(int(index))
        else:
            steps.append((key, operator, text))
    return tuple(steps)


def list_referenced_paths(fields: Iterable[str]) -> list[str]:
    """Return the value paths and condition paths of `fields`, except constants."""
    return [path for field in fields for path in split_condition(field)[:2] if path and not _is_constant(path)]


def expand_field(field: str, column_names: list[str]) -> list[str]:
    """Return `field` rewritten for each of `column_names` that matches its start, or unchanged if none matches.

    >>> expand_field("item_*[0].id if event=view", ["EVENT", "item_1", "item_2"])
    ['item_1[0].id if EVENT=view', 'item_2[0].id if EVENT=view']
    """
    path, condition_path, expected_text = split_condition(field)
    condition = f" if {_expand_path(condition_path, column_names)[0]}" if condition_path else ""
    if expected_text:
        condition += f"={expected_text}"
    return [expanded_path + condition for expanded_path in _expand_path(path, column_names)]


def _expand_path(path: str, column_names: list[str]) -> list[str]:
    if path in column_names or _is_constant(path):
        return [path]
    root = re.split(r"[.\[]", path)[0]
    flat_paths = [name for name in column_names if find_name([name], path)]
    nested_paths = [
        name + path.removeprefix(root) for name in column_names if name not in flat_paths and find_name([name], root)
    ]
    return flat_paths + nested_paths or [path]


def _is_constant(path: str) -> bool:
    return path.startswith("'")


def get_field_value(record: Any, field: str) -> Any:
    """Return the value of `field` in the parsed JSON `record`, or None."""
    if isinstance(record, Mapping) and field in record:
        return record[field]
    path, condition_path, expected_text = split_condition(field)
    if condition_path:
        condition_value = get_field_value(record, condition_path)
        if condition_value is None or (expected_text and str(condition_value).strip().lower() != expected_text):
            return None
    if _is_constant(path):
        return path.strip("'")
    value = record
    for step in parse_path(path):
        if isinstance(step, str):
            value = value.get(step) if isinstance(value, Mapping) else None
        elif not isinstance(value, list):
            return None
        elif isinstance(step, int):
            value = value[step] if step < len(value) else None
        else:
            value = _find_element(value, step)
    return value


def _find_element(elements: list[Any], element_filter: ElementFilter) -> Any:
    key, operator, text = element_filter
    for element in elements:
        key_text = str(get_field_value(element, key))
        is_match = key_text == text if operator == "=" else text in key_text
        if is_match:
            return element
    return None


def build_json_dtype(parsed_paths: Iterable[ParsedPath]) -> pl.DataType:
    """Return the nested dtype that contains exactly `parsed_paths`.

    Every leaf is a String, so that no id is converted to a float.
    """
    parsed_paths = [path for path in parsed_paths if path]
    if not parsed_paths:
        return pl.String()
    field_names = dict.fromkeys(path[0] for path in parsed_paths if isinstance(path[0], str))
    if field_names:
        return pl.Struct(
            {name: build_json_dtype(path[1:] for path in parsed_paths if path[0] == name) for name in field_names}
        )
    filter_key_paths = [(path[0][0],) for path in parsed_paths if isinstance(path[0], tuple)]
    element_paths = [path[1:] for path in parsed_paths]
    return pl.List(build_json_dtype([*filter_key_paths, *element_paths]))


def find_root_column(column_names: Iterable[str], path: str) -> tuple[str, ParsedPath] | None:
    """Return the column that matches the longest prefix of `path` and the remaining steps, or None."""
    column_names = list(column_names)
    if column := find_name(column_names, path):
        return column, ()
    steps = parse_path(path)
    for prefix_length in range(len(steps) - 1, 0, -1):
        prefix = [step for step in steps[:prefix_length] if isinstance(step, str)]
        if len(prefix) == prefix_length and (column := find_name(column_names, ".".join(prefix))):
            return column, steps[prefix_length:]
    return None


def build_expression(schema: Mapping[str, pl.DataType], field: str) -> pl.Expr | None:
    """Return a Polars expression for `field`, or None if a table with `schema` cannot contain it."""
    if field in schema:
        return pl.selectors.by_name(field).as_expr()
    path, condition_path, expected_text = split_condition(field)
    if not condition_path:
        return _build_path_expression(schema, path)
    value = build_expression(schema, path)
    condition_value = build_expression(schema, condition_path)
    if value is None or condition_value is None:
        return None
    condition_text = condition_value.cast(pl.String).str.strip_chars().str.to_lowercase()
    condition = condition_text == expected_text if expected_text else condition_text != ""
    return pl.when(condition).then(value)


def _build_path_expression(schema: Mapping[str, pl.DataType], path: str) -> pl.Expr | None:
    if _is_constant(path):
        return pl.lit(path.strip("'"))
    root = find_root_column(schema, path)
    if root is None:
        return None
    column, steps = root
    value = pl.selectors.by_name(column).as_expr()
    dtype = schema[column]
    for step in steps:
        field_dtypes = {field.name: field.dtype for field in dtype.fields} if isinstance(dtype, pl.Struct) else {}
        if isinstance(step, str) and (name := find_name(field_dtypes, step)):
            value = value.struct.field(name)
            dtype = field_dtypes[name]  # type: ignore[assignment]
        elif isinstance(step, int) and isinstance(dtype, pl.List):
            value = value.list.get(step, null_on_oob=True)
            dtype = dtype.inner  # type: ignore[assignment]
        elif isinstance(step, tuple) and isinstance(dtype, pl.List) and isinstance(dtype.inner, pl.Struct):
            if not any(field.name == step[0] for field in dtype.inner.fields):
                return None
            value = _build_filter_expression(value, step)
            dtype = dtype.inner
        else:
            return None
    return value


def _build_filter_expression(elements: pl.Expr, element_filter: ElementFilter) -> pl.Expr:
    """Return an expression for the first element of the list column `elements` that matches `element_filter`."""
    key, operator, text = element_filter
    key_text = pl.element().struct.field(key).cast(pl.String)
    is_match = key_text == text if operator == "=" else key_text.str.contains(text, literal=True)
    match_mask = elements.list.eval(is_match)
    first_index = pl.when(match_mask.list.any()).then(match_mask.list.arg_max())
    return elements.list.get(first_index, null_on_oob=True)
