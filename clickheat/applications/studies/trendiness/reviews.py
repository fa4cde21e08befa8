"""Read the `--reviews` table as each item's daily POP: the count of positive reviews minus that of negative ones.

>>> ratings = pl.DataFrame({"item": ["a"] * 4, "time": ["1970-01-03T12:00:00"] * 4, "rating": [5, 4, 3, 1]})
>>> read_reviews(ratings, {}).rows()
[('a', 2, 1)]
"""

from collections.abc import Iterable

import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.core.progress import log
from clickheat.data.ingest.columns import format_names
from clickheat.data.ingest.events import ReadPlan, Source
from clickheat.data.ingest.parsing.times import check_parsed_times, parse_time_columns
from clickheat.data.ingest.plan import get_learned_schema
from clickheat.data.ingest.roles import normalize_event_name
from clickheat.data.ingest.side_tables import read_side_table
from clickheat.data.timeline.days import to_local_day

TIME_COLUMNS = ("time", "review_time", "review_date", "reviewed_at", "created_at", "submitted_at", "published_at")
RATING_COLUMNS = ("rating", "stars", "star_rating", "review_rating", "score", "review_score", "overall")
POSITIVE_COUNT_COLUMNS = ("good", "good_reviews", "good_comments", "positive", "positive_reviews")
NEGATIVE_COUNT_COLUMNS = ("bad", "bad_reviews", "bad_comments", "negative", "negative_reviews")

# The JData data set bins its comment counts. This maps `comment_num` to the lower bound of its bin.
JDATA_BIN_LOWER_BOUNDS = {0: 0, 1: 1, 2: 2, 3: 11, 4: 51}

MIN_RATING = 1
MAX_RATING = 5
MIN_POSITIVE_RATING = 4
MAX_NEGATIVE_RATING = 2

# Counts are rejected as not cumulative if their decreases exceed both of these limits.
MAX_DECREASE_COUNT = 2
MAX_DECREASES_PER_INCREASE = 1 / 3


def read_reviews(source: Source, plan: ReadPlan) -> pl.DataFrame:
    """Return the columns `item`, `day` and `pop`. `source` has one row per review, or dated running totals."""
    timezone = plan.get("timezone") or "UTC"
    reviews = read_side_table(source, "item", plan)
    reviews = reviews.with_columns(time=_parse_review_times(reviews, timezone, plan))
    increments = _compute_pop_increments(reviews)
    days = to_local_day(increments["time"].to_physical().to_numpy(), timezone)
    return increments.with_columns(day=days).group_by("item", "day").agg(pl.col("pop").sum().cast(pl.Int64))


def _compute_pop_increments(reviews: pl.DataFrame) -> pl.DataFrame:
    """Detect the format of `reviews`, and return each row's `item`, `time` and contribution to `pop`."""
    ratings = _find_numeric_column(reviews, RATING_COLUMNS)
    positive_counts = _find_numeric_column(reviews, POSITIVE_COUNT_COLUMNS)
    negative_counts = _find_numeric_column(reviews, NEGATIVE_COUNT_COLUMNS)
    comment_counts = _find_numeric_column(reviews, ["comment_num"])
    negative_fractions = _find_numeric_column(reviews, ["bad_comment_rate"])

    if positive_counts is not None and negative_counts is not None:
        total_counts = positive_counts + negative_counts
        running_totals = reviews.select("item", "time", total=total_counts, pop=positive_counts - negative_counts)
        return _difference_running_totals(running_totals)
    if comment_counts is not None and negative_fractions is not None:
        total_counts = _decode_jdata_bins(comment_counts)
        negative_counts = (total_counts * negative_fractions).round()
        running_totals = reviews.select("item", "time", total=total_counts, pop=total_counts - 2 * negative_counts)
        return _difference_running_totals(running_totals)
    if ratings is not None:
        return reviews.select("item", "time", pop=_classify_ratings(ratings)).drop_nulls()
    raise ClickheatError(
        f"The --reviews table has no rating column; its columns are {format_names(reviews.columns)}. Add a column "
        "'rating' with 1 to 5 for each review, or columns 'good' and 'bad' with each item's running totals."
    )


def _find_column(reviews: pl.DataFrame, aliases: Iterable[str]) -> pl.Series | None:
    raw_names = {normalize_event_name(raw_name): raw_name for raw_name in reviews.columns}
    for alias in aliases:
        if alias in raw_names:
            return reviews[raw_names[alias]]
    return None


def _find_numeric_column(reviews: pl.DataFrame, aliases: Iterable[str]) -> pl.Series | None:
    column = _find_column(reviews, aliases)
    if column is not None and not column.dtype.is_numeric():
        raise ClickheatError(f"The column {column.name!r} of --reviews is not numeric. Convert its values to numbers.")
    return column


def _parse_review_times(reviews: pl.DataFrame, timezone: str, plan: ReadPlan) -> pl.Series:
    column = _find_column(reviews, TIME_COLUMNS)
    if column is None:
        raise ClickheatError(
            f"The --reviews table has no date column; its columns are {format_names(reviews.columns)}. POP is computed "
            "over windows of days, so add a column 'time'."
        )
    if column.dtype.is_temporal():
        return column
    epoch_unit = get_learned_schema(plan).get("epoch_unit")
    (times,), _ = parse_time_columns([("--reviews", column)], timezone, plan.get("dates"), epoch_unit)
    check_parsed_times("--reviews", column, times)
    if times.has_nulls():
        raise ClickheatError(
            f"The column {column.name!r} of --reviews has missing values. Add the dates, or remove those rows."
        )
    return times


def _decode_jdata_bins(comment_counts: pl.Series) -> pl.Series:
    """Replace JData's bin indices with their lower bounds. Return `comment_counts` unchanged if it has other values."""
    bin_indices = [float(bin_index) for bin_index in JDATA_BIN_LOWER_BOUNDS]
    if not comment_counts.drop_nulls().is_in(bin_indices).all():
        return comment_counts
    log.warning("The column 'comment_num' is binned, so POP is approximate: each bin is read as its lower bound.")
    return comment_counts.cast(pl.Int64).replace_strict(JDATA_BIN_LOWER_BOUNDS)


def _classify_ratings(ratings: pl.Series) -> pl.Series:
    """Return 1 for positive, 0 for neutral and -1 for negative `ratings`."""
    invalid_ratings = ratings.filter(~ratings.is_between(MIN_RATING, MAX_RATING))
    if len(invalid_ratings):
        raise ClickheatError(
            f"The column {ratings.name!r} of --reviews has the out-of-range value {invalid_ratings[0]:g} "
            f"({len(invalid_ratings):,} rows affected). Rescale the ratings to {MIN_RATING} to {MAX_RATING}."
        )
    positive_mask = ratings >= MIN_POSITIVE_RATING
    negative_mask = ratings <= MAX_NEGATIVE_RATING
    return positive_mask.cast(pl.Int64) - negative_mask.cast(pl.Int64)


def _difference_running_totals(running_totals: pl.DataFrame) -> pl.DataFrame:
    """Return the nonzero differences in `total` and `pop` between consecutive rows of each item.

    An item's first row is dropped, because the dates of the reviews that it counts are unknown.
    """
    sorted_totals = running_totals.drop_nulls().sort("item", "time", "total", "pop")
    increments = sorted_totals.with_columns(pl.col("total", "pop").diff().over("item")).drop_nulls()
    decrease_count = int((increments["total"] < 0).sum())
    increase_count = int((increments["total"] > 0).sum())
    if decrease_count > max(MAX_DECREASES_PER_INCREASE * increase_count, MAX_DECREASE_COUNT):
        raise ClickheatError(
            f"The counts in --reviews decrease {decrease_count:,} times between consecutive dates, so they are not "
            "running totals. Pass each item's cumulative sums, or one row per review."
        )
    return increments.filter((pl.col("total") != 0) | (pl.col("pop") != 0))
