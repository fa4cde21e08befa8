"""Tabular features: recency, frequency and monetary value (RFM), and an engineered set with the network's inputs.

A feature is identified by a statistic and an input name, usually a row of the fine heatmap: ("last click", "value").
Saved trees store these strings, so they must not change.

Zero encodes a missing value, also for ages. XGBoost is configured to treat it so, which makes the matrix sparse and
training faster.
"""

from collections.abc import Callable

import numpy as np

from clickheat.core.durations import format_duration
from clickheat.dataset.encoder import Encoder
from clickheat.dataset.examples import Examples
from clickheat.heatmap.fine import list_item_row_names
from clickheat.heatmap.rows import RowIndex
from clickheat.heatmap.signals import list_label_signal_names
from clickheat.models.heatmap_statistics import StatisticSpec, write_heatmap_statistics
from clickheat.models.rfm import PACE_FEATURE_NAMES, TOTAL_FEATURE_NAMES, compute_pace, compute_rfm

type Statistic = str | Callable[[Examples], np.ndarray]  # a name from `list_engineered_features`, or a custom function
type FeatureGroup = tuple[Statistic, list[str]]  # a statistic, and the input names for which it is computed

FEATURE_BATCH_SIZE = 16_384  # moments whose features are in memory at once
RFM_STATISTICS = ("count", "age", "total")  # in the column order of `compute_rfm`


def list_rfm_features(encoder: Encoder) -> list[FeatureGroup]:
    """Return the features of `xgb-rfm`: the count and age of each event name in the lookback, and the totals."""
    event_rows = _list_event_rows(encoder)
    return [("count", event_rows), ("age", event_rows), ("total", TOTAL_FEATURE_NAMES)]


def list_engineered_features(encoder: Encoder) -> list[FeatureGroup]:
    """Return the features of `xgb`: RFM, pace, windowed counts, the last clicks, item signals and the context."""
    if not encoder.task.is_conversion:
        return _list_outcome_features(encoder)
    schema = encoder.renderer.rows
    cumulative_event_rows = schema.cumulative_row_names[: len(schema.event_names)]
    total_rows = ["all events so far", "sessions so far"]
    summed_rows = ["dwell time", "value", "distinct items", "item seen before", *schema.measures]
    signal_rows = [*list_item_row_names(schema), *schema.measures]
    item_rows = ["item seen before", "item in cart", "item bought before", *signal_rows]
    return [
        *list_rfm_features(encoder),
        ("pace", PACE_FEATURE_NAMES),
        *((f"within {age}", [*cumulative_event_rows, *total_rows]) for age in ("1m", "5m", "1h", "1d")),
        ("all history", [*schema.cumulative_row_names, *total_rows, "share of sessions that bought"]),
        ("sum within 30m", summed_rows),
        ("sum", summed_rows),
        ("last click", list(encoder.fine_renderer.row_index)),
        *((f"{lag} back", ["pause"]) for lag in (1, 2, 3)),
        ("1 back", item_rows),
        ("event number", [f"{lag} back" for lag in (1, 2, 3, 4)]),
        ("session max", item_rows),
        ("session mean", item_rows),
        ("max", signal_rows),
        ("per event of the session", ["dwell time"]),
        ("context", encoder.context_names),
    ]


def _list_outcome_features(encoder: Encoder) -> list[FeatureGroup]:
    """Return the features of `xgb` for a task that the user states: the cumulative rows at each bin edge, and more."""
    renderer = encoder.fine_renderer
    schema = renderer.rows
    row_names = list(renderer.row_index)
    derived_rows = row_names[2 * renderer.counted_row_count :]
    total_rows = [name for name in derived_rows if name.endswith("so far")]
    event_rows = schema.cumulative_row_names[: len(schema.event_names)] if len(schema.event_names) > 1 else []
    other_rows = [name for name in derived_rows if name not in total_rows]
    signal_rows = [name for name in list_label_signal_names(schema.label_signal_keys) if name in row_names]
    bin_rows = [name for name in ("all events", "value") if name in row_names]  # `within` selects one bin of these
    ages = [format_duration(edge) for edge in renderer.layout.bin_edges[1:-1]]
    return [
        *list_rfm_features(encoder),
        ("pace", PACE_FEATURE_NAMES),
        *((f"within {age}", [*total_rows, *bin_rows]) for age in ages),
        *((f"within {age}", event_rows) for age in ages[::-2]),
        ("all history", [*schema.cumulative_row_names, *total_rows]),
        ("sum", other_rows),
        ("max", other_rows),
        ("last click", [*schema.counted_row_names, *derived_rows]),
        *((f"{lag} back", other_rows) for lag in (1, 2)),
        *((f"{lag} back", ["age"]) for lag in (4, 9)),
        ("session mean", signal_rows),
        ("context", encoder.context_names),
    ]


def compute_features(feature_groups: list[FeatureGroup], examples: Examples) -> np.ndarray:
    """Return the values of `feature_groups` for `examples`, as float32 with shape (moments, features)."""
    renderer = examples.encoder.fine_renderer
    event_rows = _list_event_rows(examples.encoder)
    feature_count = sum(len(names) for _, names in feature_groups)
    features = np.empty((len(examples), feature_count), np.float32)

    rfm_features = None  # computed on first use
    heatmap_specs = []  # computed together, so that each heatmap is rendered once
    column_offset = 0
    for statistic, names in feature_groups:
        group_values = features[:, column_offset : column_offset + len(names)]
        if callable(statistic):
            group_values[:] = statistic(examples)
        elif statistic in RFM_STATISTICS:
            if rfm_features is None:
                lookback = renderer.layout.lookback
                rfm_features = compute_rfm(examples.history, examples.windows, len(event_rows), lookback)
            rfm_offset = RFM_STATISTICS.index(statistic) * len(event_rows)
            column_names = TOTAL_FEATURE_NAMES if statistic == "total" else event_rows
            group_values[:] = _select_columns(rfm_features[:, rfm_offset:], column_names, names)
        elif statistic == "pace":
            pace_features = compute_pace(examples.history, examples.windows)
            group_values[:] = _select_columns(pace_features, PACE_FEATURE_NAMES, names)
        elif statistic == "context":
            group_values[:] = _select_columns(examples.encode_context(), examples.encoder.context_names, names)
        else:
            heatmap_specs.append(StatisticSpec(column_offset, statistic, tuple(names)))
        column_offset += len(names)

    if heatmap_specs:
        write_heatmap_statistics(tuple(heatmap_specs), renderer, examples.history, examples.windows, features)
    return features


def _list_event_rows(encoder: Encoder) -> list[str]:
    schema = encoder.renderer.rows
    return schema.counted_row_names[: len(schema.event_names)]


def _select_columns(values: np.ndarray, column_names: list[str], selected_names: list[str]) -> np.ndarray:
    return values[:, RowIndex(column_names).get_indexer(selected_names)]
