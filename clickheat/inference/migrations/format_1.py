"""Convert format 1, which version 0.1.0 wrote, to format 2."""

import io
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from clickheat.data.ingest.formats.site import load_site_description
from clickheat.data.ingest.roles import assign_roles
from clickheat.data.ingest.side_tables import parse_time_option
from clickheat.data.timeline.event_names import EventNames
from clickheat.dataset.attribute_columns import AttributeColumn
from clickheat.dataset.attributes import Attributes
from clickheat.heatmap.rows import RowSchema
from clickheat.models.base import ModelConfig
from clickheat.models.held_out import compress_heatmaps

# Format 1 did not name the trees' features. These lists define them, and must never change.
STANDARD_ROWS = [
    "all events",
    "all events so far",
    "sessions",
    "sessions so far",
    "pause",
    "dwell time",
    "value",
    "distinct items",
    "item seen before",
    "item in cart",
    "item bought before",
    "share of sessions that bought",
]
SIGNAL_NAMES = {
    "item": [
        "visits",
        "popularity, last day",
        "popularity",
        "carts",
        "purchases",
        "surge",
        "trendiness",
        "conversion",
        "leads to carts",
        "cart rate",
        "purchase rate",
        "carts that buy",
        "bounce rate",
        "exit rate",
        "repeat views",
    ],
    "category": [
        "visits",
        "popularity",
        "conversion",
        "cart rate",
        "purchase rate",
        "seen before",
        "in cart",
        "bought before",
    ],
}
TOTAL_FEATURES = ["events", "sessions", "purchases", "value spent", "value seen"]
PACE_FEATURES = [
    "age of the last event",
    "age of the previous session",
    "age of the oldest event",
    "share of buying sessions",
]
CONTEXT_FEATURES = ["hour, sine", "hour, cosine", "weekend"]

type Description = dict[str, Any]  # the contents of model.json
type FeatureGroups = list[tuple[str, list[str]]]  # each statistic, and the names that it is computed for


def convert_description(description: Description, directory: Path) -> Description:
    """Return the format 2 equivalent of the model.json in `directory`, which contains `description`."""
    calibration = description["calibration"]
    statistics = description["item_statistics"]
    return description | {
        "format_version": 2,
        "config": _build_model_config(description["model"], description, directory),
        "plan": description["reading"],
        "trained_until_us": _infer_training_end(description, directory),
        "cold_start_rate": description["stranger_rate"],
        "calibration": {
            "slope": calibration["slope"],
            "intercept": calibration["shift"],
            "trend_weight": calibration["follows_trend"],
        },
        "item_statistics": {
            "counted_until": statistics["reach"],
            "full_day": statistics["full_day"],
            "usual_rate": statistics["usual_rate"],
            "shares": {},
        },
        "has_calendar": False,
        "event_names": _infer_event_names(description).to_json(),
        "forecaster": None,
    }


def convert_files(description: Description, directory: Path) -> dict[str, bytes]:
    """Return the format 2 contents of the files that differ between the formats, by file name.

    Format 1 stored the heatmaps uncompressed, and its attribute tables contain values instead of codes.
    """
    converted_files = {"worst.npz": compress_heatmaps(np.load(directory / "worst.npy"))}
    columns = _parse_columns(description)
    sources = {column.source for column in columns} - {"event"}
    value_tables = {source: pl.read_parquet(directory / f"{source}s.parquet", glob=False) for source in sources}
    attributes = Attributes(columns, {}).with_tables(value_tables)
    for source, code_table in attributes.tables.items():
        buffer = io.BytesIO()
        code_table.write_parquet(buffer)
        converted_files[f"{source}s.parquet"] = buffer.getvalue()
    return converted_files


def convert_segments(json_data: dict[str, Any]) -> dict[str, Any]:
    """Return the format 2 equivalent of a segments.json file. Format 1 had no names and no lapsed segment."""
    entries = [entry | {"lapsed_after": None, "names": None} for entry in json_data["segments"]]
    return {"format_version": 2, "segments": entries}


def _parse_columns(description: Description) -> list[AttributeColumn]:
    return [AttributeColumn.from_json(column) for column in description["attributes"]]


def _infer_event_names(description: Description) -> EventNames:
    """Return the event names of the training data, or none if they cannot all be recovered.

    Format 1 stored only the names that have a heatmap row. If training may have seen others, no name counts as new.
    """
    names = description["heatmap"]["rows"]["events"]
    has_overflow_row = any(re.fullmatch(r"\(other \w+ events\)", name) for name in names)
    if description["settings"]["rows"] or has_overflow_row:
        return EventNames()
    plan = description["reading"]
    site = load_site_description(plan.get("site"), plan.get("conversion"))
    roles = assign_roles(names, plan.get("conversion"), site.roles)
    return EventNames({name: roles.get(name) for name in names})


def _infer_training_end(description: Description, directory: Path) -> int:
    """Return the latest time that the model may have learned from.

    Only the `run` command refitted on the days from `--test-from` on, and only it wrote last_sessions.csv.
    """
    last_event_time = description["period_us"][1]
    test_start = parse_time_option(description["settings"]["test_from"], description["reading"], "--test-from")
    if test_start is None or (directory / "last_sessions.csv").exists():
        return last_event_time
    return min(test_start - 1, last_event_time)


def _build_model_config(name: str, description: Description, directory: Path) -> ModelConfig:
    """Return the format 2 configuration of the model called `name`."""
    if name == "blend":
        return {
            "kind": "blend",
            "name": name,
            "network_share": _read_json(directory / "blend.json")["cnn_share"],
            "network": _build_model_config("cnn", description, directory),
            "trees": _build_model_config("xgb", description, directory),
        }
    if name == "cnn":
        return {"kind": "network", "name": name, "files": ["cnn.onnx"]}
    if name == "xgb":
        features = _list_rfm_features(description) + _list_heatmap_features(description)
        return {"kind": "trees", "name": name, "features": features}
    if name == "xgb-rfm":
        return {"kind": "trees", "name": name, "features": _list_rfm_features(description)}
    if name.startswith("resnet"):
        return {"kind": "frozen-resnet", "name": name, **_read_json(directory / f"{name}.json")}
    return {"kind": "constant" if name == "base-rate" else "linear", "name": name}


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8"))


def _list_rfm_features(description: Description) -> FeatureGroups:
    """Return the features of `xgb-rfm`, which are also the first features of `xgb`."""
    rows = RowSchema.from_json(description["heatmap"]["rows"])
    event_rows = rows.counted_row_names[: len(rows.event_names)]
    return [("count", event_rows), ("age", event_rows), ("total", TOTAL_FEATURES)]


def _list_heatmap_features(description: Description) -> FeatureGroups:
    """Return the features of `xgb` that follow the RFM features."""
    rows = RowSchema.from_json(description["heatmap"]["rows"])
    cumulative_event_rows = rows.cumulative_row_names[: len(rows.event_names)]
    total_rows = ["all events so far", "sessions so far"]
    summed_rows = ["dwell time", "value", "distinct items", "item seen before"]
    signal_rows = [f"{key} {name}" for key in rows.signal_keys for name in SIGNAL_NAMES[key]]
    item_rows = ["item seen before", "item in cart", "item bought before", *signal_rows]
    attribute_inputs = [name for column in _parse_columns(description) for name in column.input_names]
    return [
        ("pace", PACE_FEATURES),
        *((f"within {age}", [*cumulative_event_rows, *total_rows]) for age in ("1m", "5m", "1h", "1d")),
        ("all history", [*rows.cumulative_row_names, *total_rows, "share of sessions that bought"]),
        ("sum within 30m", summed_rows),
        ("sum", summed_rows),
        ("last click", [*rows.counted_row_names, *rows.cumulative_row_names, *STANDARD_ROWS, *signal_rows]),
        ("1 back", ["pause"]),
        ("2 back", ["pause"]),
        ("3 back", ["pause"]),
        ("1 back", item_rows),
        ("event number", ["1 back", "2 back", "3 back", "4 back"]),
        ("session max", item_rows),
        ("session mean", item_rows),
        ("max", signal_rows),
        ("per event of the session", ["dwell time"]),
        ("context", [*CONTEXT_FEATURES, *attribute_inputs]),
    ]
