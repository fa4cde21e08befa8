"""The seasonal term of outcome tasks, and the reduction of period effects."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from clickheat.core.configuration import DatasetConfig
from clickheat.core.durations import DAY
from clickheat.core.objectives import TweedieDeviance
from clickheat.data.ingest.events import TIME_DTYPE
from clickheat.dataset.loader import load_dataset
from clickheat.dataset.seasons import fit_seasonal_logits
from clickheat.training.period_effects import reduce_period_effects

FIRST_DAY = 19_000
WAVE = 0.4 * np.sin(2 * np.pi * np.arange(365) / 365)  # indexed by the day modulo 365


def fit_seasons(day_count, activity_wave, label_wave, yearly_growth=1, later_day_count=0):
    days = FIRST_DAY + np.arange(day_count + later_day_count)
    noise = np.random.default_rng(0).normal(0, 0.03, len(days))
    sessions = 1000 * np.exp(activity_wave[days % 365] + noise) * yearly_growth ** ((days - FIRST_DAY) / 365)
    sessions[day_count:] *= 10
    label_days = days[: day_count - 7]
    moments = pl.DataFrame(
        {"time": label_days * DAY, "label_time": (label_days + 7) * DAY, "label": np.exp(label_wave[label_days % 365])}
    ).cast({"time": TIME_DTYPE, "label_time": TIME_DTYPE})
    session_counts = pl.DataFrame({"day": days, "sessions": sessions.astype(int)})
    return fit_seasonal_logits(session_counts, moments, TweedieDeviance(), 7 * DAY, "UTC")


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("yearly_growth", [1, 3])
def test_season_is_recovered_with_its_sign_despite_growth(sign, yearly_growth):
    logits = np.array(fit_seasons(600, WAVE, sign * WAVE, yearly_growth))
    assert logits - logits.mean() == pytest.approx(sign * WAVE, abs=0.06)


def test_labels_that_do_not_follow_the_activity_have_no_season():
    assert np.abs(fit_seasons(600, WAVE, 0 * WAVE) or [0]).max() < 0.01


def test_log_of_one_year_has_no_season():
    assert fit_seasons(400, WAVE, WAVE) == []


def test_activity_after_the_last_label_does_not_change_the_season():
    assert fit_seasons(600, WAVE, WAVE, later_day_count=60) == fit_seasons(600, WAVE, WAVE)


def test_level_shift_between_periods_is_halved(shop_events):
    examples = load_dataset(shop_events, DatasetConfig.from_options({"target": "count(*)"})).examples
    cutoff_time = examples.windows.cutoff_time
    is_late = cutoff_time > np.median(cutoff_time)
    shifted_examples = replace(examples, label_table=examples.moments.with_columns(label=np.where(is_late, 4.0, 1.0)))
    labels = reduce_period_effects(shifted_examples).label
    assert labels[is_late].mean() / labels[~is_late].mean() == pytest.approx(2, rel=0.1)
