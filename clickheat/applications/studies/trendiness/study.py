"""The trendiness study: measure how well item trends predict conversion for users with no prior purchase.

The method is from "Machine-Learning-Based Approach for Anonymous Online Customer Purchase Intentions Using Clickstream
Data". It represents a session by its last click before any purchase, which is known only in hindsight.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product

import holidays
import numpy as np
import polars as pl

from clickheat.applications.studies.trendiness.classifiers import CLASSIFIERS, fit_predict_classifier, fit_predict_cnn
from clickheat.applications.studies.trendiness.features import (
    FEATURE_SETS,
    compute_no_prior_purchase_mask,
    get_feature_columns,
)
from clickheat.applications.studies.trendiness.items import WINDOW_LENGTHS, ItemTrends
from clickheat.applications.studies.trendiness.splits import (
    LOOKUP_FRACTION,
    RandomSplit,
    TemporalSplit,
    build_random_split,
    build_temporal_split,
)
from clickheat.core.configuration import Settings
from clickheat.core.errors import ClickheatError
from clickheat.core.progress import log, show_progress
from clickheat.data.ingest.events import SESSION_TIMEOUT
from clickheat.data.ingest.side_tables import parse_time_option
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.days import to_local_day
from clickheat.data.timeline.timeline import NEVER, Timeline
from clickheat.dataset import user_sampling
from clickheat.dataset.user_sampling import TrainingSample, UserSampler
from clickheat.tasks.session_conversion import SessionConversion, label_clicks

MIN_CONVERSION_COUNT = 10  # the models also require as many non-converting sessions
MIN_CHECKOUT_PAGE_FRACTION = 0.75  # an item in this fraction of converting sessions is probably a checkout page
HISTOGRAM_BIN_COUNT = 25
HISTOGRAM_QUANTILE = 0.9
EMPTY_RESULTS_SCHEMA = {"features": pl.String, "window": pl.Int64, "classifier": pl.String, "f1": pl.Float64}


@dataclass(frozen=True, kw_only=True)
class TrendStudy:
    """The result of `run_trend_study`."""

    trends: ItemTrends
    day_range: tuple[int, int]  # the first and last day on which items have measures
    trending_items: pl.DataFrame
    click_histogram: pl.DataFrame
    results: pl.DataFrame  # a row per feature set, window and classifier; empty if there are too few sessions
    session_counts: dict[str, int]  # see `_count_sessions`
    warnings: list[str]

    @property
    def best_random_split_results(self) -> pl.DataFrame:
        """Each feature set's row with the highest `f1`. As in the paper, this selects on the test sessions."""
        return self._select_best_results("f1")

    @property
    def best_temporal_split_results(self) -> pl.DataFrame:
        """Each feature set's row with the highest `validation_f1`. It is empty without a temporal split."""
        if "validation_f1" not in self.results.columns:
            return self.results.clear()
        return self._select_best_results("validation_f1")

    @property
    def mean_f1_scores(self) -> pl.DataFrame:
        """The F1 scores of each classifier and window, averaged over the feature sets."""
        return self.results.group_by("classifier", "window", maintain_order=True).agg(pl.col("^.*f1$").mean())

    def _select_best_results(self, metric: str) -> pl.DataFrame:
        row_index = pl.int_range(pl.len()).over("features")
        best_row_index = pl.col(metric).arg_max().over("features")
        return self.results.filter(row_index == best_row_index)


def run_trend_study(
    shards: Shards, reviews: pl.DataFrame | None, calendar: holidays.HolidayBase, settings: Settings, with_cnn: bool
) -> TrendStudy:
    """Compute the item measures, then fit and evaluate the models on both splits.

    The measures count all events. Above `MAX_SAMPLE_EVENTS`, the models use a random sample of users. A split with too
    few sessions is skipped with a warning.
    """
    seed = settings.seed
    sample = _sample_users(shards, seed)
    timeline = sample.timeline
    test_from_us = parse_time_option(settings.test_from, sample.events.plan, "--test-from")
    # A session is counted on the day on which it times out, which can be the day after the last event.
    boundary_times = np.array([timeline.time.min(), timeline.end_time, timeline.end_time + SESSION_TIMEOUT])
    first_day, last_day, last_counted_day = to_local_day(boundary_times, timeline.timezone).tolist()

    warnings = _check_reviews(reviews, timeline, first_day, last_day)
    if not hasattr(calendar, "country"):
        warnings.append("No --country was given, so no day counts as a holiday.")
    warnings += _check_checkout_pages(timeline)
    sampling_rate = sample.rates.non_converter_rate
    if sampling_rate < 1:
        warnings.append(f"The models and the numbers of sessions are of a random {sampling_rate:.1%} of the visitors.")

    daily_counts = sample.validated.scan.daily_counts.by_key["item"]
    trends = ItemTrends.from_daily_counts(daily_counts, timeline.item_ids, reviews)
    sessions = _select_eligible_sessions(timeline)

    random_split = build_random_split(timeline, sessions, reviews, calendar, seed, MIN_CONVERSION_COUNT)
    temporal_split = None
    if random_split is None:
        warnings.append(_describe_insufficient_sessions(sessions))
        results = pl.DataFrame(schema=EMPTY_RESULTS_SCHEMA)
    else:
        try:
            temporal_split = build_temporal_split(timeline, sessions, trends, calendar, test_from_us, seed)
        except ClickheatError as error:
            if test_from_us:
                raise
            warnings.append(f"The models were not scored on later days. {error}")
        results = _evaluate_classifiers(random_split, temporal_split, trends.has_reviews, seed)
        if temporal_split is not None and with_cnn:
            results = results.with_columns(**_evaluate_cnn(temporal_split, sample, settings))

    for warning in warnings:
        log.warning(warning)
    return TrendStudy(
        trends=trends,
        day_range=(first_day, last_counted_day + 1),
        trending_items=trends.find_trending_items(last_day + 1),
        click_histogram=_compute_click_histogram(sessions),
        results=results,
        session_counts=_count_sessions(sessions, random_split, temporal_split),
        warnings=warnings,
    )


def _sample_users(shards: Shards, seed: int) -> TrainingSample:
    """Validate the events, and return a uniform sample of users."""
    sample = UserSampler(shards).sample_users(user_sampling.MAX_SAMPLE_EVENTS, seed, oversample_converters=False)
    sample.validated.validator.raise_on_errors(SessionConversion())
    if sample.timeline.item_ids.is_empty():
        raise ClickheatError("Trendiness requires item ids, but the events have none. Select their column with --item.")
    return sample


def _select_eligible_sessions(timeline: Timeline) -> pl.DataFrame:
    """Return the last pre-purchase click of each session that has a final label and no prior purchase by its user."""
    is_last_click = pl.col("session").is_last_distinct()
    has_final_label = pl.col("label_time").to_physical() < timeline.end_time
    sessions = label_clicks(timeline).filter(is_last_click, has_final_label)
    no_prior_purchase_mask = compute_no_prior_purchase_mask(timeline)
    return sessions.filter(no_prior_purchase_mask[sessions["session"].to_numpy()])


def _check_reviews(reviews: pl.DataFrame | None, timeline: Timeline, first_day: int, last_day: int) -> list[str]:
    """Return a warning if POP is unavailable or always 0. Raise `ClickheatError` if no reviewed item has events."""
    if reviews is None:
        return ["No reviews were given, so POP and the three feature sets that need it are left out (see --reviews)."]
    matched_reviews = reviews.filter(pl.col("item").is_in(timeline.item_ids.implode()))
    if matched_reviews.is_empty() and len(reviews):
        raise ClickheatError(
            f"No item id in --reviews (such as {reviews['item'].min()!r}) occurs in the events (such as "
            f"{timeline.item_ids[0]!r}). Use the same ids in both, or select another column with --item."
        )
    if not matched_reviews["day"].is_between(first_day - max(WINDOW_LENGTHS), last_day).any():
        return ["No review was added during the events' days, so POP is 0 throughout."]
    return []


def _check_checkout_pages(timeline: Timeline) -> list[str]:
    """Return a warning if one item precedes most purchases. If items are pages, the checkout has the highest CT."""
    sessions = timeline.sessions
    conversion_count = int((sessions.purchase_time != NEVER).sum())
    purchase_times = sessions.purchase_time[sessions.index_by_event]
    event_mask = (timeline.item_code >= 0) & (timeline.time < purchase_times) & (purchase_times != NEVER)
    item_sessions = pl.DataFrame(
        {"item": timeline.item_code[event_mask], "session": sessions.index_by_event[event_mask]}
    )
    session_counts = np.bincount(item_sessions.unique()["item"], minlength=1)
    max_session_count = session_counts.max()
    if conversion_count < MIN_CONVERSION_COUNT or max_session_count < MIN_CHECKOUT_PAGE_FRACTION * conversion_count:
        return []
    item_id = timeline.item_ids[int(session_counts.argmax())]
    return [
        f"{max_session_count / conversion_count:.0%} of buying sessions pass the item {item_id!r}. "
        "If it is a page of the checkout, then CT and MBT mostly show who has reached the checkout, and say little "
        "about trends. Name a column of products with --item."
    ]


def _describe_insufficient_sessions(sessions: pl.DataFrame) -> str:
    conversion_count = int(sessions["label"].sum())
    required_count = MIN_CONVERSION_COUNT / (1 - LOOKUP_FRACTION)
    return (
        f"No models were fitted: {conversion_count:,} of the {len(sessions):,} finished sessions by visitors "
        f"with no earlier purchase bought, and the study needs about {required_count:.0f} of each kind."
    )


def _evaluate_classifiers(
    random_split: RandomSplit, temporal_split: TemporalSplit | None, has_reviews: bool, seed: int
) -> pl.DataFrame:
    """Return a row of metrics for each combination of feature set, window length and classifier."""

    # Both functions are cached because the control has the same columns for every window length.
    @cache
    def predict_random_split(classifier_name: str, columns: tuple[str, ...]) -> np.ndarray:
        return fit_predict_classifier(classifier_name, seed, columns, random_split.train_table, random_split.test_table)

    @cache
    def evaluate_temporal_split(classifier_name: str, columns: tuple[str, ...]) -> dict[str, float | None]:
        if temporal_split is None:
            return {}
        scores = fit_predict_classifier(
            classifier_name, seed, columns, temporal_split.train_table, temporal_split.test_table
        )
        return temporal_split.evaluate_scores(scores)

    feature_sets = [name for name, measures in FEATURE_SETS.items() if has_reviews or "pop" not in measures]
    configurations = list(product(feature_sets, WINDOW_LENGTHS, CLASSIFIERS))
    rows = []
    with show_progress(f"Fitting {len(configurations)} models", len(configurations)) as advance_progress:
        for feature_set, window_length, classifier_name in configurations:
            columns = get_feature_columns(feature_set, window_length)
            control_columns = get_feature_columns("control", window_length)
            probabilities = predict_random_split(classifier_name, columns)
            control_probabilities = predict_random_split(classifier_name, control_columns)
            rows.append(
                {
                    "features": feature_set,
                    "window": window_length,
                    "classifier": classifier_name,
                    **random_split.evaluate_probabilities(probabilities, control_probabilities),
                    **evaluate_temporal_split(classifier_name, columns),
                }
            )
            advance_progress(1)
    return pl.DataFrame(rows)


def _evaluate_cnn(temporal_split: TemporalSplit, sample: TrainingSample, settings: Settings) -> dict[str, float | None]:
    """Return the CNN's metrics with the prefix `cnn_`, omitting the model-independent baseline."""
    scores = fit_predict_cnn(sample, settings, temporal_split.test_table)
    metrics = temporal_split.evaluate_scores(scores)
    del metrics["later_everyone_buys_f1"]
    return {f"cnn_{name}": value for name, value in metrics.items()}


def _count_sessions(
    sessions: pl.DataFrame, random_split: RandomSplit | None, temporal_split: TemporalSplit | None
) -> dict[str, int]:
    """Return the session counts that the report shows, omitting those of a split that is None."""
    counts = {"total": len(sessions), "converting": int(sessions["label"].sum())}
    if random_split is not None:
        counts["random_train"] = len(random_split.train_table)
        counts["random_test"] = len(random_split.test_table)
    if temporal_split is not None:
        test_sessions = temporal_split.test_table.filter(part="test")
        counts["temporal_test"] = len(test_sessions)
        counts["temporal_test_converting"] = int(test_sessions["label"].sum())
    return counts


def _compute_click_histogram(sessions: pl.DataFrame) -> pl.DataFrame:
    """Return the distribution of the click count in each class, and the conversion rate of each bin.

    The bins have equal widths up to `HISTOGRAM_QUANTILE` of the converting sessions, followed by an overflow bin.
    """
    step_quantile = sessions.filter("label")["step"].quantile(HISTOGRAM_QUANTILE) or 0
    bin_width = int(step_quantile) // HISTOGRAM_BIN_COUNT + 1
    bin_index = (pl.col("step") // bin_width).clip(upper_bound=HISTOGRAM_BIN_COUNT)
    bins = sessions.group_by(bin_start=bin_index * bin_width + 1)
    counts = bins.agg(converting=pl.col("label").sum(), non_converting=(~pl.col("label")).sum())
    class_counts = pl.col("converting", "non_converting")
    return counts.sort("bin_start").with_columns(
        (class_counts / class_counts.sum()).name.suffix("_fraction"),
        bin_width=pl.lit(bin_width),
        conversion_rate=pl.col("converting") / (pl.col("converting") + pl.col("non_converting")),
    )
