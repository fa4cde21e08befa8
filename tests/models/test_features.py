"""Tabular features match reference computations on the raw heatmap."""

import numpy as np
import pytest

from clickheat.data.simulator.shop import simulate_events
from clickheat.dataset.loader import load_dataset
from clickheat.models.features import compute_features


@pytest.fixture(scope="module")
def examples():
    return load_dataset(simulate_events(1500)).examples.take_rows(slice(1000))


@pytest.mark.parametrize(
    ("statistic", "compute_expected"),
    [
        ("within 5m", lambda clock, clicks, event_counts: clock[:, 8]),
        ("all history", lambda clock, clicks, event_counts: clock[:, -1]),
        ("sum within 30m", lambda clock, clicks, event_counts: clock[:, :12].sum(1)),
        ("sum", lambda clock, clicks, event_counts: clock.sum(1)),
        ("max", lambda clock, clicks, event_counts: clock.max(1)),
        ("last click", lambda clock, clicks, event_counts: clicks[:, 0]),
        ("2 back", lambda clock, clicks, event_counts: clicks[:, 2]),
        ("session max", lambda clock, clicks, event_counts: (clicks * (event_counts > 0)).max(1)),
        ("session mean", lambda clock, clicks, event_counts: np.average(clicks, 1, event_counts > 0)),
        ("per event of the session", lambda clock, clicks, event_counts: clicks[:, 0] / (event_counts[:, 0] + 1)),
    ],
)
def test_row_statistic_matches_numpy_reference(examples, statistic, compute_expected):
    renderer = examples.encoder.fine_renderer
    bin_count = renderer.layout.bin_count
    raw_values = renderer.render_raw_values(examples.history, examples.windows)
    pause_row = raw_values[:, renderer.row_index["pause"]]
    session_event_counts = raw_values[:, renderer.row_index["all events so far"], bin_count:]
    expected = compute_expected(pause_row[:, :bin_count], pause_row[:, bin_count:], session_event_counts)

    actual = compute_features([("total", ["events"]), (statistic, ["value", "pause"])], examples)[:, 2]
    assert actual.any()
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_context_encodes_hour_and_weekday(examples):
    times = examples.keys["time"]
    context = dict(zip(examples.encoder.context_names, examples.encode_context().T, strict=True))
    np.testing.assert_array_equal(context["weekday 3"], times.dt.weekday() == 3)
    np.testing.assert_array_equal(context["weekend"], times.dt.weekday() >= 6)
    np.testing.assert_array_equal(context["hours 14 to 16"], times.dt.hour().is_in([14, 15]))
