"""The statistics behind the target leakage checks.

A *trial* is one session of an *entity*, which is a user or an item. It has binary outcomes, such as a purchase. The
checks compare how well an attribute predicts an entity's first occurrence of an outcome and its second occurrence.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from clickheat.core.metrics import logit, sigmoid
from clickheat.data.timeline.timeline import CART, CHECKOUT, PURCHASE, Timeline

# The outcome names appear in error messages.
PURCHASE_OUTCOME = "purchase"
CART_OUTCOME = "cart"
RETURN_OUTCOME = "return"
LONG_SESSION_OUTCOME = "long visit"
OUTCOME_ROLES = {PURCHASE_OUTCOME: PURCHASE, CART_OUTCOME: CART, "checkout": CHECKOUT}

LONG_SESSION_QUANTILE = 0.8  # of the number of events per session
MAX_REPEAT_TRIALS = 50  # per entity after its first outcome, so that no single entity dominates
PERIOD_COUNT = 4  # an attribute such as "orders in the last month" leaks in only some periods of the data
STRATUM_COUNT = 2 * PERIOD_COUNT  # each period has trials with and without an earlier cart
FOLD_COUNT = 2
HIGH_ODDS_RATIOS = (1.2, 2.5)  # thresholds on a group's odds of a first outcome, relative to the baseline odds
PRIOR_TRIAL_COUNT = 2  # shrinks a group's outcome rate towards the baseline rate


class OutcomeCounts(NamedTuple):
    """Weighted counts over a set of trials."""

    trial_count: float
    outcome_count: float
    expected_count: float  # the outcome count at the baseline rates of the trials' strata
    mean_weight: float

    @property
    def log_odds_ratio(self) -> float:
        """The log odds ratio of the observed to the expected outcome count."""
        return self._compute_log_odds(self.outcome_count) - self._compute_log_odds(self.expected_count)

    @property
    def variance(self) -> float:
        """The sampling variance of `log_odds_ratio`."""
        return self.estimate_variance(self.log_odds_ratio)

    def estimate_variance(self, true_log_odds_ratio: float) -> float:
        """Return the sampling variance of `log_odds_ratio` if its true value is `true_log_odds_ratio`."""
        rate = sigmoid(np.array(self._compute_log_odds(self.expected_count) + true_log_odds_ratio))
        return float(self.mean_weight / ((self.trial_count + 1) * rate * (1 - rate)))

    def _compute_log_odds(self, outcome_count: float) -> float:
        """Return the log odds of `outcome_count` among the trials, with Haldane's correction."""
        return np.log((outcome_count + 0.5) / (self.trial_count - outcome_count + 0.5))


class GroupContrast(NamedTuple):
    """The counts of the attribute groups with high odds of a first outcome, and of the remaining groups."""

    high_odds: OutcomeCounts
    remaining: OutcomeCounts

    @property
    def log_odds_ratio(self) -> float:
        """The log odds ratio of `high_odds` to `remaining`, adjusted for the strata."""
        return self.high_odds.log_odds_ratio - self.remaining.log_odds_ratio

    @property
    def variance(self) -> float:
        """The sampling variance of `log_odds_ratio`."""
        return self.high_odds.variance + self.remaining.variance


@dataclass(frozen=True)
class Trials:
    """Trials sorted by entity and time. Each array has one entry per trial."""

    entity_code: np.ndarray  # the user index or item code
    start_time: np.ndarray
    weight: np.ndarray  # the inverse sampling probability of the trial's user
    outcomes: dict[str, np.ndarray]  # a mask for each outcome name
    # False if the trial's first click already has one of the OUTCOME_ROLES, which a valid table may reflect.
    is_eligible: np.ndarray
    are_users: bool  # False for items

    @classmethod
    def from_users(cls, timeline: Timeline, user_weights: np.ndarray) -> Self:
        """Return one trial for each session in `timeline`."""
        sessions = timeline.sessions
        user_indices = timeline.user_index[sessions.first_event]
        session_lengths = sessions.last_event - sessions.first_event
        outcomes, is_eligible = _find_role_outcomes(timeline.role_code, timeline.time, sessions.first_event)
        outcomes[LONG_SESSION_OUTCOME] = session_lengths > np.quantile(session_lengths, LONG_SESSION_QUANTILE)
        outcomes[RETURN_OUTCOME] = np.diff(user_indices, append=-1) == 0
        return cls(
            entity_code=user_indices,
            start_time=timeline.time[sessions.first_event],
            weight=user_weights[user_indices],
            outcomes=outcomes,
            is_eligible=is_eligible,
            are_users=True,
        )

    @classmethod
    def from_items(cls, timeline: Timeline, user_weights: np.ndarray) -> Self:
        """Return one trial for each item in each session of `timeline`."""
        event_indices = np.flatnonzero(timeline.item_code >= 0)
        event_indices = event_indices[np.argsort(timeline.item_code[event_indices], kind="stable")]
        item_codes = timeline.item_code[event_indices]
        session_indices = timeline.sessions.index_by_event[event_indices]
        times = timeline.time[event_indices]

        starts_trial = (np.diff(item_codes, prepend=-1) != 0) | (np.diff(session_indices, prepend=-1) != 0)
        trial_offsets = np.flatnonzero(starts_trial)
        outcomes, is_eligible = _find_role_outcomes(timeline.role_code[event_indices], times, trial_offsets)
        user_indices = timeline.user_index[event_indices[trial_offsets]]
        trials = cls(
            entity_code=item_codes[trial_offsets],
            start_time=times[trial_offsets],
            weight=user_weights[user_indices],
            outcomes=outcomes,
            is_eligible=is_eligible,
            are_users=False,
        )
        return trials.take_rows(np.lexsort((trials.start_time, trials.entity_code)))

    def take_rows(self, rows: np.ndarray) -> Self:
        """Return the trials that `rows`, a mask or an array of indices, selects."""
        return type(self)(
            entity_code=self.entity_code[rows],
            start_time=self.start_time[rows],
            weight=self.weight[rows],
            outcomes={name: outcome_mask[rows] for name, outcome_mask in self.outcomes.items()},
            is_eligible=self.is_eligible[rows],
            are_users=self.are_users,
        )

    @cached_property
    def entity_offsets(self) -> np.ndarray:
        """The index of each entity's first trial."""
        return np.flatnonzero(np.diff(self.entity_code, prepend=-1))

    def build_comparisons(self, stratify_by_cart: bool) -> Iterator[OutcomeComparison]:
        """Yield comparisons for each outcome, both pooled over time and stratified by period.

        `stratify_by_cart` puts the trials after an entity's first cart into separate strata, because a dated table may
        validly reflect that cart.
        """
        period_edges = np.quantile(self.start_time, np.arange(1, PERIOD_COUNT) / PERIOD_COUNT)
        period_indices = np.searchsorted(period_edges, self.start_time)
        has_earlier_cart = self.count_earlier_trials(self.outcomes[CART_OUTCOME]) > 0
        # A purchase can end a user's demand, so the other outcomes are compared only up to it.
        has_demand = (self.count_earlier_trials(self.outcomes[PURCHASE_OUTCOME]) == 0) | (not self.are_users)
        for outcome_name, outcome_mask in self.outcomes.items():
            is_eligible = self.is_eligible & (has_demand | (outcome_name == PURCHASE_OUTCOME))
            earlier_outcome_counts = self.count_earlier_trials(outcome_mask)
            is_repeat_trial = earlier_outcome_counts == 1
            is_within_limit = self.count_earlier_trials(is_repeat_trial) < MAX_REPEAT_TRIALS
            initial_trials = np.flatnonzero((earlier_outcome_counts == 0) & is_eligible)
            repeat_trials = np.flatnonzero(is_repeat_trial & is_within_limit & is_eligible)
            if not len(initial_trials) or not len(repeat_trials):
                continue

            cart_strata = has_earlier_cart & (stratify_by_cart and outcome_name != CART_OUTCOME)
            # Returns are censored near the end of the data, so they are never pooled over time.
            if outcome_name != RETURN_OUTCOME:
                yield OutcomeComparison(self, outcome_name, cart_strata.astype(np.int64), initial_trials, repeat_trials)
            yield OutcomeComparison(self, outcome_name, period_indices * 2 + cart_strata, initial_trials, repeat_trials)

    def count_earlier_trials(self, mask: np.ndarray) -> np.ndarray:
        """Return, for each trial, the number of earlier trials of the same entity for which `mask` is true."""
        earlier_counts = np.cumsum(mask) - mask
        trial_counts = np.diff(self.entity_offsets, append=len(mask))
        return earlier_counts - np.repeat(earlier_counts[self.entity_offsets], trial_counts)


class CellSums(NamedTuple):
    """Weighted sums over trials. Each array has the shape (groups, folds, strata)."""

    trial_counts: np.ndarray
    outcome_counts: np.ndarray
    squared_weights: np.ndarray

    def build_contrast(self, high_odds_mask: np.ndarray, baseline_rates: np.ndarray) -> GroupContrast:
        """Contrast the cells in `high_odds_mask` with the others. `baseline_rates` has one entry per stratum."""
        return GroupContrast(
            high_odds=self._sum_cells(high_odds_mask, baseline_rates),
            remaining=self._sum_cells(~high_odds_mask, baseline_rates),
        )

    def _sum_cells(self, cell_mask: np.ndarray, baseline_rates: np.ndarray) -> OutcomeCounts:
        trial_count = self.trial_counts[cell_mask].sum()
        return OutcomeCounts(
            trial_count=trial_count,
            outcome_count=self.outcome_counts[cell_mask].sum(),
            expected_count=(self.trial_counts * baseline_rates)[cell_mask].sum(),
            mean_weight=(self.squared_weights[cell_mask].sum() + 1) / (trial_count + 1),
        )


@dataclass(frozen=True)
class OutcomeComparison:
    """The two sets of trials in which an entity can have its first and its second occurrence of one outcome."""

    trials: Trials
    outcome_name: str
    stratum_index: np.ndarray  # per trial, below STRATUM_COUNT; each stratum has its own baseline rate
    initial_trials: np.ndarray  # the indices of the trials up to and including the first outcome
    repeat_trials: np.ndarray  # the indices of the later trials, up to and including the second outcome

    def compute_contrasts(self, group_indices: np.ndarray) -> Iterator[tuple[GroupContrast, GroupContrast]]:
        """Yield the contrasts of the initial and of the repeat trials, for each threshold in HIGH_ODDS_RATIOS.

        `group_indices` holds each trial's attribute group. The high-odds groups of one fold of entities are selected
        on the other fold. Otherwise, regression to the mean would look like leakage.
        """
        initial_sums = self._sum_by_cell(group_indices, self.initial_trials)
        repeat_sums = self._sum_by_cell(group_indices, self.repeat_trials)
        trial_counts = initial_sums.trial_counts
        outcome_counts = initial_sums.outcome_counts
        baseline_rates = (outcome_counts.sum(axis=(0, 1)) + 1) / (trial_counts.sum(axis=(0, 1)) + 2)
        cell_rates = (outcome_counts + PRIOR_TRIAL_COUNT * baseline_rates) / (trial_counts + PRIOR_TRIAL_COUNT)
        other_fold_rates = cell_rates[:, ::-1]
        log_odds_ratios = logit(other_fold_rates) - logit(baseline_rates)
        for min_odds_ratio in HIGH_ODDS_RATIOS:
            high_odds_mask = log_odds_ratios > np.log(min_odds_ratio)
            yield (
                initial_sums.build_contrast(high_odds_mask, baseline_rates),
                repeat_sums.build_contrast(high_odds_mask, baseline_rates),
            )

    def _sum_by_cell(self, group_indices: np.ndarray, trial_indices: np.ndarray) -> CellSums:
        shape = (group_indices.max() + 1, FOLD_COUNT, STRATUM_COUNT)
        fold_indices = self.trials.entity_code[trial_indices] % FOLD_COUNT
        group_fold_indices = group_indices[trial_indices] * FOLD_COUNT + fold_indices
        cell_indices = group_fold_indices * STRATUM_COUNT + self.stratum_index[trial_indices]
        weights = self.trials.weight[trial_indices]
        outcome_mask = self.trials.outcomes[self.outcome_name][trial_indices]

        def sum_values(values: np.ndarray) -> np.ndarray:
            return np.bincount(cell_indices, values, minlength=math.prod(shape)).reshape(shape)

        return CellSums(sum_values(weights), sum_values(weights * outcome_mask), sum_values(weights**2))


def _find_role_outcomes(
    role_codes: np.ndarray, times: np.ndarray, trial_offsets: np.ndarray
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the outcome masks for OUTCOME_ROLES and the eligibility mask, for the trials at `trial_offsets`."""
    outcomes = {
        name: np.logical_or.reduceat(role_codes == role_code, trial_offsets)
        for name, role_code in OUTCOME_ROLES.items()
    }
    event_counts = np.diff(trial_offsets, append=len(times))
    is_in_first_click = times == np.repeat(times[trial_offsets], event_counts)
    is_outcome_event = np.isin(role_codes, list(OUTCOME_ROLES.values()))
    starts_with_outcome = np.logical_or.reduceat(is_in_first_click & is_outcome_event, trial_offsets)
    return outcomes, ~starts_with_outcome
