"""Mine rules X ⇒ buy with Apriori, prune the redundant ones, and select those that reach the limits.

Arrays named `counts` have the session count and the conversion count in their last dimension.
"""

from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
import pandas as pd
import polars as pl
from mlxtend.frequent_patterns import apriori
from scipy.stats import hypergeom

from clickheat.applications.studies.rules.terms import (
    CategoricalTerm,
    Rule,
    Term,
    ThresholdGrid,
    expand_grid,
    list_categorical_terms,
)

SESSIONS = 0  # the index of the session count in a `counts` array
CONVERSIONS = 1  # the index of the conversion count

TOP_RULE_COUNT = 5
MAX_APRIORI_ROWS = 500  # rounding up can add one more row per contingency cell
FAMILY_WISE_ERROR_RATE = 0.05  # Bonferroni bound on the probability of reporting any spurious rule

# A rule is redundant if a shorter or wider rule matches at least MIN_OVERLAP of its sessions, unless its confidence is
# higher by a factor of MIN_CONFIDENCE_RATIO, with a p-value of at most MAX_P_VALUE.
MIN_OVERLAP = 0.9
MIN_CONFIDENCE_RATIO = 1.03
MAX_P_VALUE = 0.001

# The default limits are relative to the conversion rate. The paper's absolute limits (support 0.01, confidence 0.8)
# are unreachable for most shops, since support cannot exceed the conversion rate.
DEFAULT_MIN_RECALL = 0.1
DEFAULT_MIN_ODDS_RATIO = 2

# Apriori's support threshold is at most this fraction of the conversion rate, so that candidates can be reported
# even if conversions are too rare for any rule to reach `min_support`.
MAX_SEARCH_RECALL = 0.25


@dataclass(frozen=True, kw_only=True)
class RuleLimits:
    """The support and confidence that a rule needs to qualify."""

    min_support: float
    min_confidence: float

    @classmethod
    def from_conversion_rate(
        cls, conversion_rate: float, min_support: float | None = None, min_confidence: float | None = None
    ) -> Self:
        """Create limits, deriving `min_support` and `min_confidence` from `conversion_rate` where they are None.

        >>> RuleLimits.from_conversion_rate(0.25)
        RuleLimits(min_support=0.025, min_confidence=0.4)
        """
        if min_support is None:
            min_support = DEFAULT_MIN_RECALL * conversion_rate
        if min_confidence is None:
            scaled_rate = DEFAULT_MIN_ODDS_RATIO * conversion_rate
            min_confidence = scaled_rate / (scaled_rate + 1 - conversion_rate)
        return cls(min_support=min_support, min_confidence=min_confidence)

    def describe_shortfall(self, support: float, confidence: float) -> str | None:
        """Return the names of the metrics that are below their limit, or None if neither is."""
        failed_metrics = []
        if support < self.min_support:
            failed_metrics.append("support")
        if confidence < self.min_confidence:
            failed_metrics.append("confidence")
        return " and ".join(failed_metrics) or None


@dataclass(frozen=True)
class ContingencyTable:
    """Session counts grouped by the truth values of all terms. It has a few thousand cells at most, for any input."""

    term_masks: dict[Term, np.ndarray]  # (cell_count,) per term: whether the cell satisfies the term
    counts: np.ndarray  # (cell_count, 2)

    @classmethod
    def from_sessions(cls, sessions: pl.DataFrame, grid: ThresholdGrid) -> Self:
        """Group `sessions` by the categorical terms and by all range terms of `grid`."""
        range_terms = dict.fromkeys(chain.from_iterable(expand_grid(grid)))
        terms: list[Term] = [*list_categorical_terms(sessions.columns), *range_terms]
        group_keys = [pl.sql_expr(term.sql).alias(term.sql) for term in terms]
        cell_table = sessions.group_by(group_keys, maintain_order=True).agg(pl.len(), pl.col("buy").sum())
        term_masks = {term: cell_table[term.sql].to_numpy() for term in terms}
        counts = cell_table.select("len", "buy").cast(pl.Float64).to_numpy()
        return cls(term_masks, counts)

    def match_rule(self, rule: Rule) -> np.ndarray:
        """Return the mask of the cells that satisfy every term of `rule`."""
        return np.logical_and.reduce([self.term_masks[term] for term in rule])


def mine_rules(train_sessions: pl.DataFrame, grid: ThresholdGrid, limits: RuleLimits) -> dict[Rule, str | None]:
    """Return the selected rules, each mapped to its shortfall on `train_sessions`.

    The significant rules that reach `limits` are returned by descending confidence, with a shortfall of None. If there
    is no such rule, the best `TOP_RULE_COUNT` candidates are returned instead.
    """
    conversion_count = int(train_sessions["buy"].sum())
    if not conversion_count:
        return {}
    contingency_table = ContingencyTable.from_sessions(train_sessions, grid)
    conversion_rate = conversion_count / len(train_sessions)
    search_support = min(limits.min_support, MAX_SEARCH_RECALL * conversion_rate)
    candidates = find_frequent_rules(contingency_table, grid, search_support)

    qualifying_rules = candidates.filter(
        pl.col("support") >= limits.min_support, pl.col("confidence") >= limits.min_confidence, "is_significant"
    )
    if qualifying_rules.is_empty():
        return _select_best_candidates(prune_redundant_rules(candidates, contingency_table), limits)
    pruned_rules = prune_redundant_rules(qualifying_rules, contingency_table)
    ranked_rules = pruned_rules.sort("confidence", "support", descending=True, maintain_order=True)
    return dict.fromkeys(ranked_rules["rule"])


def find_frequent_rules(contingency_table: ContingencyTable, grid: ThresholdGrid, min_support: float) -> pl.DataFrame:
    """Return the rules that reach `min_support` under any combination of thresholds in `grid`.

    The columns are `rule`, `matches`, `buyers`, `support`, `confidence` and `is_significant`. Rules that match every
    session are excluded.
    """
    total_counts = contingency_table.counts.sum(0)
    session_count = total_counts[SESSIONS]
    candidates = _run_apriori(contingency_table, grid, min_support)
    count_rows = [contingency_table.match_rule(rule) @ contingency_table.counts for rule in candidates]
    counts = np.array(count_rows).reshape(-1, 2)
    p_values = _compute_fisher_p_values(counts, total_counts - counts)
    rules = pl.DataFrame(
        {
            "rule": pl.Series(candidates, dtype=pl.Object),
            "matches": counts[:, SESSIONS],
            "buyers": counts[:, CONVERSIONS],
        }
    )
    rules = rules.with_columns(
        support=pl.col("buyers") / session_count,
        confidence=pl.col("buyers") / pl.col("matches"),
        is_significant=p_values * len(candidates) <= FAMILY_WISE_ERROR_RATE,
    )
    return rules.filter(pl.col("support") >= min_support, pl.col("matches") < session_count)


def prune_redundant_rules(rules: pl.DataFrame, contingency_table: ContingencyTable) -> pl.DataFrame:
    """Drop the `rules` that a shorter or wider rule covers, unless their confidence is significantly higher."""
    term_counts = pl.Series([len(rule) for rule in rules["rule"]], dtype=pl.Int32)
    rules = rules.sort(term_counts, -pl.col("matches"), -pl.col("buyers"), maintain_order=True)
    cell_counts = contingency_table.counts
    retained_indices = []
    retained_masks = np.empty((0, len(cell_counts)))
    retained_counts = np.empty((0, 2))
    for rule_index, rule in enumerate(rules["rule"]):
        cell_mask = contingency_table.match_rule(rule)
        counts = cell_mask @ cell_counts
        overlap_counts = retained_masks[:, cell_mask] @ cell_counts[cell_mask]
        if not _is_redundant(counts, retained_counts, overlap_counts):
            retained_indices.append(rule_index)
            retained_masks = np.vstack([retained_masks, cell_mask])
            retained_counts = np.vstack([retained_counts, counts])
    return rules[retained_indices]


def _run_apriori(contingency_table: ContingencyTable, grid: ThresholdGrid, min_support: float) -> list[Rule]:
    """Return a superset of the rules that reach `min_support`, without duplicates.

    The support of X ⇒ buy counts only converting sessions, so they are the only input of Apriori. Above
    `MAX_APRIORI_ROWS`, each row represents several sessions. Row counts are rounded up, so no frequent rule is missed.
    """
    session_count, conversion_count = contingency_table.counts.sum(0)
    conversions_per_row = np.ceil(conversion_count / MAX_APRIORI_ROWS)
    rows_per_cell = np.ceil(contingency_table.counts[:, CONVERSIONS] / conversions_per_row).astype(int)
    cell_indices = np.repeat(np.arange(len(rows_per_cell)), rows_per_cell)
    # The margin of half a row absorbs floating-point error.
    min_row_count = max(min_support * session_count / conversions_per_row - 0.5, 0.5)
    min_row_support = min(min_row_count / len(cell_indices), 1)

    categorical_terms = [term for term in contingency_table.term_masks if isinstance(term, CategoricalTerm)]
    candidates: dict[Rule, None] = {}  # an ordered set
    for range_terms in expand_grid(grid):
        terms: list[Term] = [*categorical_terms, *range_terms]
        transactions = np.column_stack([contingency_table.term_masks[term][cell_indices] for term in terms])
        itemsets = apriori(pd.DataFrame(transactions), min_row_support, low_memory=True)["itemsets"]
        for itemset in itemsets:
            rule = tuple(terms[term_index] for term_index in sorted(itemset))
            candidates[rule] = None
    return list(candidates)


def _select_best_candidates(candidates: pl.DataFrame, limits: RuleLimits) -> dict[Rule, str | None]:
    """Return the `candidates` that are closest to qualifying, each mapped to its shortfall."""
    support_ratio = (pl.col("support") / limits.min_support).clip(upper_bound=1)
    score = support_ratio * pl.col("confidence")
    best_candidates = candidates.sort(score, "support", descending=True, maintain_order=True).head(TOP_RULE_COUNT)
    return {
        # A candidate that reaches both limits has failed the significance test.
        rule: limits.describe_shortfall(support, confidence) or "evidence"
        for rule, support, confidence in best_candidates.select("rule", "support", "confidence").rows()
    }


def _is_redundant(counts: np.ndarray, retained_counts: np.ndarray, overlap_counts: np.ndarray) -> bool:
    """Return whether the rule with `counts` fails to improve on a retained rule that covers it.

    `retained_counts` and `overlap_counts` have a row per retained rule: its counts, and those of the intersection.
    """
    covering_mask = overlap_counts[:, SESSIONS] >= MIN_OVERLAP * counts[SESSIONS]
    covering_counts = retained_counts[covering_mask]
    confidence = counts[CONVERSIONS] / counts[SESSIONS]
    min_confidences = MIN_CONFIDENCE_RATIO * covering_counts[:, CONVERSIONS] / covering_counts[:, SESSIONS]
    if not (confidence >= min_confidences).all():
        return True
    p_values = _compute_fisher_p_values(counts, covering_counts - overlap_counts[covering_mask])
    return not (p_values <= MAX_P_VALUE).all()


def _compute_fisher_p_values(matched_counts: np.ndarray, unmatched_counts: np.ndarray) -> np.ndarray:
    """Return the p-values of Fisher's one-sided test that the matched sessions have the higher conversion rate."""
    total_counts = matched_counts + unmatched_counts
    return hypergeom.sf(
        matched_counts[..., CONVERSIONS] - 1,
        total_counts[..., SESSIONS],
        total_counts[..., CONVERSIONS],
        matched_counts[..., SESSIONS],
    )
