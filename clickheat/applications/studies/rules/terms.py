"""The terms of a rule, as SQL and as text, and the thresholds that discretize numeric columns into terms.

>>> rule = (CategoricalTerm("login"), RangeTerm("pages", 30, 75), RangeTerm("seconds", 600, 1500))
>>> format_rule_sql(rule)
'login = TRUE AND pages >= 30 AND pages < 75 AND seconds >= 600 AND seconds < 1500'
>>> describe_rule(rule)
'logged in, 30 to 74 pages, 10 to 25 minutes'
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise, product
from math import inf, isfinite

import numpy as np
import polars as pl

from clickheat.core.errors import ClickheatError

# Maps a numeric column to the candidate lower bounds of its "medium" range and of its "long" range.
type ThresholdGrid = dict[str, tuple[Sequence[float], Sequence[float]]]

# The grid of "Using association rules to assess purchase probability in online stores": 192 combinations.
PAPER_GRID: ThresholdGrid = {
    "pages": ((15, 30), (45, 60, 75)),
    "seconds": ((300, 600), (900, 1200, 1500, 1800)),
    "seconds_per_page": ((15, 30), (30, 45)),
}
NUMERIC_COLUMNS = tuple(PAPER_GRID)
MEDIUM_QUANTILES = (0.2, 0.4)
LONG_QUANTILES = (0.6, 0.8)
MAX_THRESHOLD = 1e9
SECONDS_PER_MINUTE = 60
FLAG_DESCRIPTIONS = {"login": "logged in", "cart": "added to the cart"}
SOURCE_DESCRIPTIONS = {
    "paid": "came from an advert",
    "organic": "came from organic search",
    "newsletter": "came from a newsletter",
    "social": "came from social media",
    "internal": "came from the shop's own site",
    "other": "came directly or from elsewhere",
}


@dataclass(frozen=True)
class CategoricalTerm:
    """A term that tests the traffic source if `source` is set, and the Boolean `column` otherwise."""

    column: str
    source: str | None = None

    @property
    def sql(self) -> str:
        """The term as an SQL condition on the session table."""
        return f"source = '{self.source}'" if self.source else f"{self.column} = TRUE"

    @property
    def description(self) -> str:
        """The term as text for the report."""
        return SOURCE_DESCRIPTIONS[self.source] if self.source else FLAG_DESCRIPTIONS[self.column]


@dataclass(frozen=True)
class RangeTerm:
    """A term that tests `low <= column < high`. One of the bounds may be infinite."""

    column: str
    low: float
    high: float

    @property
    def sql(self) -> str:
        """The term as an SQL condition on the session table."""
        bounds = {">=": self.low, "<": self.high}
        comparisons = [
            f"{self.column} {operator} {bound:.15g}" for operator, bound in bounds.items() if isfinite(bound)
        ]
        return " AND ".join(comparisons)

    @property
    def description(self) -> str:
        """The term as text for the report."""
        low, high, unit = self._convert_to_display_unit()
        if low == -inf:
            return f"under {_format_quantity(high, unit)}"
        if high == inf:
            return f"at least {_format_quantity(low, unit)}"
        if unit == "pages":  # page counts are integers, so the text gives the inclusive upper bound
            high -= 1
        return f"{low:g} {unit}" if low == high else f"{low:g} to {high:g} {unit}"

    def _convert_to_display_unit(self) -> tuple[float, float, str]:
        """Return the bounds and their plural unit, converting seconds to minutes if that gives integers."""
        if self.column == "seconds_per_page":
            return self.low, self.high, "seconds a page"
        finite_bounds = filter(isfinite, (self.low, self.high))
        if self.column == "seconds" and all(bound % SECONDS_PER_MINUTE == 0 for bound in finite_bounds):
            return self.low / SECONDS_PER_MINUTE, self.high / SECONDS_PER_MINUTE, "minutes"
        return self.low, self.high, self.column


type Term = CategoricalTerm | RangeTerm
type Rule = tuple[Term, ...]  # the antecedent, a conjunction of terms; the consequent is always a purchase


def format_rule_sql(rule: Rule) -> str:
    """Return `rule` as an SQL condition on the session table."""
    return " AND ".join(term.sql for term in rule)


def describe_rule(rule: Rule) -> str:
    """Return `rule` as text for the report."""
    return ", ".join(term.description for term in rule)


def parse_thresholds(text: str) -> ThresholdGrid | None:
    """Parse `--thresholds`: "paper", six comma-separated numbers, or "quantiles", for which None is returned."""
    if text == "paper":
        return PAPER_GRID
    if text == "quantiles":
        return None
    bounds = _parse_bounds(text)
    if bounds is None:
        raise ClickheatError(
            f"Invalid --thresholds value {text!r}. Pass paper, quantiles, or the lower bounds of the medium and long "
            "ranges of pages, seconds and seconds per page, such as 25,45,300,900,10,20."
        )
    return {column: ([low], [high]) for column, (low, high) in zip(NUMERIC_COLUMNS, bounds.tolist(), strict=True)}


def compute_quantile_grid(converting_sessions: pl.DataFrame) -> ThresholdGrid:
    """Return a grid of rounded quantiles of `converting_sessions`.

    Quantiles of all sessions are not used, because most converting sessions exceed them.
    """
    grid: ThresholdGrid = {}
    for column in NUMERIC_COLUMNS:
        medium_bounds = _compute_rounded_quantiles(converting_sessions[column], MEDIUM_QUANTILES)
        long_bounds = _compute_rounded_quantiles(converting_sessions[column], LONG_QUANTILES)
        grid[column] = (medium_bounds, long_bounds)
    return grid


def expand_grid(grid: ThresholdGrid) -> list[list[RangeTerm]]:
    """Return the short, medium and long range terms of all columns, for each combination of thresholds in `grid`."""
    partitions_by_column = []
    for column, candidate_bounds in grid.items():
        partitions = [_partition_column(column, low, high) for low, high in product(*candidate_bounds)]
        partitions_by_column.append(partitions)
    return [list(chain.from_iterable(combination)) for combination in product(*partitions_by_column)]


def list_categorical_terms(columns: Sequence[str]) -> list[CategoricalTerm]:
    """Return the categorical terms that can be evaluated on a session table with these `columns`."""
    flag_terms = [CategoricalTerm(flag) for flag in FLAG_DESCRIPTIONS if flag in columns]
    if "source" not in columns:
        return flag_terms
    source_terms = [CategoricalTerm("source", source) for source in SOURCE_DESCRIPTIONS]
    return source_terms + flag_terms


def _format_quantity(value: float, plural_unit: str) -> str:
    singular_unit = plural_unit.replace("seconds", "second").removesuffix("s")
    return f"{value:g} {singular_unit if value == 1 else plural_unit}"


def _parse_bounds(text: str) -> np.ndarray | None:
    """Return an array with a (medium, long) row per numeric column, or None if `text` is invalid."""
    try:
        bounds = np.array(text.split(","), float).reshape(len(NUMERIC_COLUMNS), 2)
    except ValueError:
        return None
    if not ((bounds > 0) & (bounds < MAX_THRESHOLD)).all():
        return None
    is_ordered = (bounds[:, 0] <= bounds[:, 1]).all()
    has_integer_page_bounds = (bounds[0] % 1 == 0).all()
    return bounds if is_ordered and has_integer_page_bounds else None


def _compute_rounded_quantiles(column: pl.Series, quantiles: Sequence[float]) -> list[float]:
    """Return the distinct `quantiles` of `column`, rounded to positive integers, or to minutes above two minutes."""
    values = np.quantile(column.to_numpy(), quantiles)
    minute_mask = (column.name == "seconds") & (values > 2 * SECONDS_PER_MINUTE)
    resolution = np.where(minute_mask, SECONDS_PER_MINUTE, 1)
    rounded_values = np.maximum(np.rint(values / resolution), 1) * resolution
    return sorted(set(rounded_values.tolist()))


def _partition_column(column: str, medium_bound: float, long_bound: float) -> list[RangeTerm]:
    """Return the non-empty ranges into which the two bounds divide `column`."""
    bounds = (-inf, medium_bound, long_bound, inf)
    return [RangeTerm(column, low, high) for low, high in pairwise(bounds) if low < high]
