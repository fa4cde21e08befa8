"""Target leakage checks of conversion tasks: reject attributes that were computed from events after a moment.

A valid attribute, however strong, describes a persistent propensity: members of a loyalty tier remain likely to buy
after their first purchase. A value that was computed afterwards, such as lifetime revenue, predicts the purchase that
it includes but not the next one. A side table's column must therefore predict second outcomes about as well as first
outcomes. Two more checks reject a column that nearly determines an outcome, or that encodes the last visit's time.
Columns are checked as a model reads them, which is after imputation. A group that never converts is no leakage.

The checks fit no parameters, so they may read all events, including those of the test period.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from clickheat.core.check_names import append_check_name
from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.events import Events
from clickheat.data.ingest.formats.vendors import DEFAULT_ATTRIBUTES
from clickheat.data.timeline.timeline import Timeline
from clickheat.dataset.attributes import Attributes
from clickheat.dataset.encoder import Encoder
from clickheat.dataset.leakage_statistics import (
    PURCHASE_OUTCOME,
    RETURN_OUTCOME,
    GroupContrast,
    OutcomeComparison,
    Trials,
)
from clickheat.dataset.side_tables import look_up_codes

CHECK_NAME = "attribute_leakage"

# Limits on the odds of a first outcome divided by the odds of a second, in a column's high-odds groups.
MAX_ODDS_DROP = 1.5
MAX_SNAPSHOT_ODDS_DROP = 2.5  # a valid snapshot can describe a temporary state, such as a full cart
MIN_ODDS_DROP_Z_SCORE = 3.5
MIN_OUTCOME_FRACTION = 0.1  # high-odds groups with a smaller fraction of the first outcomes are ignored

# A strong predictor of first outcomes must retain part of its effect on second outcomes.
MIN_STRONG_ODDS_RATIO = 3.5
MIN_STRONG_EXCESS_FRACTION = 0.3  # the high-odds groups' fraction of the first outcomes minus that of the trials
MIN_RETAINED_EFFECT = 0.4  # of the log odds ratio; a valid column also loses some, because converters are similar
MIN_EFFECT_LOSS_Z_SCORE = 2

# Second outcomes are not compared if they are this much rarer than first outcomes, as with a product bought only once.
MIN_REPEAT_RATIO = 0.5
MIN_EXPECTED_REPEAT_COUNT = 5  # for measuring how much rarer second outcomes are outside the high-odds groups

# Limits on how well a single column may determine an outcome.
MAX_AUC = 0.92
MIN_CLASS_COUNT = 10  # positive and negative labels needed for these checks
MIN_CERTAIN_RATE = 0.95  # a group is certain if this fraction of its entities has the outcome
MIN_CERTAIN_OUTCOME_FRACTION = 0.25  # of the entities with the outcome, which must be in certain groups
MAX_UNCERTAIN_RATE = 0.5  # of the other groups together
# A group is pure if it has this fraction of the negative labels, but almost none of its expected positive labels.
MIN_PURE_GROUP_FRACTION = 0.3
MIN_PURE_GROUP_EXPECTED_COUNT = 15
MAX_PURE_GROUP_OBSERVED_RATIO = 0.02

# Limits for the partial rank correlation of a column with the time of the last visit.
MAX_LAST_VISIT_CORRELATION = 0.7
MIN_RETURNING_USER_COUNT = 50

type MaskedComparison = tuple[OutcomeComparison, np.ndarray]  # a comparison, and the mask of the trials that it covers


def check_leakage(encoder: Encoder, events: Events, timeline: Timeline, user_weights: np.ndarray) -> None:
    """Raise ClickheatError if an attribute of `encoder` leaks later events of `timeline`.

    `user_weights` holds each user's inverse sampling probability.
    """
    attributes = encoder.attributes
    if not attributes.columns or CHECK_NAME in events.validation.ignored_checks:
        return
    user_trials = Trials.from_users(timeline, user_weights)
    for key, table in attributes.tables.items():
        trials = user_trials if key == "user" else Trials.from_items(timeline, user_weights)
        if len(trials.entity_code):
            donors = attributes.donors.get(key)
            trial_codes = look_up_codes(key, table, donors, timeline, trials.entity_code, trials.start_time)
            _check_table(key, table, trials, trial_codes)

    event_columns = [column for column in attributes.columns if column.source == "event"]
    session_starts = encoder.locate_windows(timeline, user_trials.entity_code, user_trials.start_time)
    codes = Attributes(event_columns, {}).encode_moments(events.table, timeline, session_starts)
    for column, column_codes in zip(event_columns, codes.T, strict=True):
        _check_event_column(column.name, column_codes, user_trials)


def _check_event_column(name: str, codes: np.ndarray, trials: Trials) -> None:
    """Raise ClickheatError if the `codes` of the event column `name` at the start of the `trials` reveal outcomes."""
    group_indices = np.unique(codes, return_inverse=True)[1]
    leakage_reason = _find_determined_outcome("user", group_indices, trials)
    # A tracker writes the default attributes with the event, so they are not tested for partial leakage.
    is_suspect = name not in DEFAULT_ATTRIBUTES and _has_pure_negative_group(
        group_indices, trials.outcomes[PURCHASE_OUTCOME]
    )
    if is_suspect and not leakage_reason:
        comparisons = _build_comparisons(trials, None, is_dated=False)
        leakage_reason = _find_first_outcome_only("user", codes, comparisons, has_snapshots=False)
    if leakage_reason:
        raise ClickheatError(append_check_name(format_event_column_error(name, leakage_reason), CHECK_NAME))


def format_event_column_error(name: str, leakage_reason: str) -> str:
    """Return the message that rejects the event column `name`."""
    return (
        f"Target leakage in the event column {name!r}: its values, or whether they are missing, {leakage_reason}. "
        "It was probably filled in after the events. Remove it, or supply it in a --users table with a `time` "
        "column that says when each row became valid."
    )


def _check_table(id_column: str, table: pl.DataFrame, trials: Trials, trial_codes: pl.DataFrame) -> None:
    """Raise ClickheatError if a column of `trial_codes`, the row of the side `table` for each trial, leaks outcomes."""
    is_dated = "time" in table.columns
    has_snapshots = not table[id_column].is_unique().all()
    has_row = None
    if is_dated and not has_snapshots:
        has_row = trial_codes.select(pl.any_horizontal(pl.all().is_not_null())).to_series().to_numpy()
    comparisons = _build_comparisons(trials, has_row, is_dated)
    for column in trial_codes:
        codes = column.to_numpy()
        leakage_reason = _find_first_outcome_only(id_column, codes, comparisons, has_snapshots)
        leakage_reason = leakage_reason or _find_determined_outcome(
            id_column, np.unique(codes, return_inverse=True)[1], trials
        )
        if (
            not leakage_reason
            and id_column == "user"
            and not has_snapshots
            and _correlates_with_last_visit(trials, codes)
        ):
            leakage_reason = "correlate with the time of each user's last visit"
        if leakage_reason:
            message = format_table_error(id_column, column.name, leakage_reason, is_dated)
            raise ClickheatError(append_check_name(message, CHECK_NAME))


def _build_comparisons(trials: Trials, has_row: np.ndarray | None, is_dated: bool) -> list[MaskedComparison]:
    """Return the comparisons to test each column with. If `has_row` is given, those trials are also tested alone."""
    all_trials_mask = np.ones(len(trials.entity_code), bool)
    comparisons = [(comparison, all_trials_mask) for comparison in trials.build_comparisons(stratify_by_cart=is_dated)]
    if has_row is not None and has_row.any():
        # A single date per id, such as a sign-up date, hides the row from the first visit. Test the later ones alone.
        matched_trials = trials.take_rows(has_row)
        comparisons += [
            (comparison, has_row) for comparison in matched_trials.build_comparisons(stratify_by_cart=False)
        ]
    return comparisons


def _find_first_outcome_only(
    id_column: str, codes: np.ndarray, comparisons: list[MaskedComparison], has_snapshots: bool
) -> str | None:
    """Describe an outcome of which `codes`, one per trial, predict only the first. Return None if there is none."""
    for group_indices in _generate_groupings(codes):
        for comparison, trial_mask in comparisons:
            if _predicts_only_first_outcome(comparison, group_indices[trial_mask], has_snapshots):
                return f"predict each {id_column}'s first {comparison.outcome_name}, but not the second"
    return None


def format_table_error(id_column: str, column_name: str, leakage_reason: str, is_dated: bool) -> str:
    """Return the message that rejects a column of the side table of `id_column`."""
    if is_dated:
        remedy = "Date each row by the time at which all of its values were known, such as the end of its period"
    else:
        remedy = "Supply snapshots with a `time` column that says when each row became valid"
    return (
        f"Target leakage in the column {column_name!r} of the --{id_column}s table: its values, or whether they are "
        f"missing, {leakage_reason}. It was probably computed from later events. {remedy}. Alternatively, remove the "
        "column, or export the table as of a time before the first event."
    )


def _generate_groupings(codes: np.ndarray) -> Iterator[np.ndarray]:
    """Yield group indices by code, and then by missingness, which detects leakage through a dated table's ids."""
    yield np.unique(codes, return_inverse=True)[1]
    missing_mask = np.isnan(codes)
    if missing_mask.any():
        yield missing_mask.astype(np.int64)


def _predicts_only_first_outcome(comparison: OutcomeComparison, group_indices: np.ndarray, has_snapshots: bool) -> bool:
    """Return whether the groups with high odds of a first outcome have too few second outcomes."""
    max_odds_drop = MAX_SNAPSHOT_ODDS_DROP if has_snapshots else MAX_ODDS_DROP
    for initial, repeat in comparison.compute_contrasts(group_indices):
        if _compute_outcome_fraction(initial) < MIN_OUTCOME_FRACTION or not _has_repeat_outcomes(repeat):
            continue
        if _has_odds_drop(initial, repeat, max_odds_drop) and not _has_common_drop(initial, repeat):
            return True
        if not has_snapshots and _is_strong_predictor(initial) and _has_effect_loss(initial, repeat):
            return True
    return False


def _has_repeat_outcomes(repeat: GroupContrast) -> bool:
    """Return whether the outcome recurs often enough for a comparison of first and second outcomes."""
    outcome_count = repeat.high_odds.outcome_count + repeat.remaining.outcome_count
    expected_count = repeat.high_odds.expected_count + repeat.remaining.expected_count
    return repeat.high_odds.trial_count > 0 and outcome_count >= max(1, MIN_REPEAT_RATIO * expected_count)


def _compute_outcome_fraction(contrast: GroupContrast) -> float:
    """Return the fraction of the outcomes that belong to the high-odds groups."""
    return contrast.high_odds.outcome_count / (contrast.high_odds.outcome_count + contrast.remaining.outcome_count + 1)


def _has_odds_drop(initial: GroupContrast, repeat: GroupContrast, max_odds_drop: float) -> bool:
    """Return whether the odds of the high-odds groups fall significantly, and by more than `max_odds_drop`."""
    initial_log_ratio = initial.high_odds.log_odds_ratio
    # Second outcomes can be rarer for all entities, so a drop below the baseline is not attributed to the column.
    log_odds_drop = initial_log_ratio - max(repeat.high_odds.log_odds_ratio, 0)
    standard_error = np.sqrt(initial.high_odds.variance + repeat.high_odds.estimate_variance(initial_log_ratio))
    return log_odds_drop > max(np.log(max_odds_drop), MIN_ODDS_DROP_Z_SCORE * standard_error)


def _has_common_drop(initial: GroupContrast, repeat: GroupContrast) -> bool:
    """Return whether second outcomes are rarer in the remaining groups too, so that the column is not the cause."""
    initial_rate = initial.remaining.outcome_count / (initial.remaining.trial_count + 1)
    if initial_rate * repeat.remaining.trial_count < MIN_EXPECTED_REPEAT_COUNT:
        return False
    return repeat.remaining.log_odds_ratio < initial.remaining.log_odds_ratio


def _is_strong_predictor(contrast: GroupContrast) -> bool:
    trial_fraction = contrast.high_odds.trial_count / (contrast.high_odds.trial_count + contrast.remaining.trial_count)
    excess_fraction = _compute_outcome_fraction(contrast) - trial_fraction
    return excess_fraction >= MIN_STRONG_EXCESS_FRACTION and contrast.log_odds_ratio >= np.log(MIN_STRONG_ODDS_RATIO)


def _has_effect_loss(initial: GroupContrast, repeat: GroupContrast) -> bool:
    """Return whether `repeat` retains significantly less than MIN_RETAINED_EFFECT of the effect in `initial`."""
    effect_deficit = initial.log_odds_ratio * MIN_RETAINED_EFFECT - max(repeat.log_odds_ratio, 0)
    standard_error = np.sqrt(initial.variance * MIN_RETAINED_EFFECT**2 + repeat.variance)
    return effect_deficit > MIN_EFFECT_LOSS_Z_SCORE * standard_error


def _find_determined_outcome(id_column: str, group_indices: np.ndarray, trials: Trials) -> str | None:
    """Describe an outcome that `group_indices`, one per trial, nearly determine. This check needs no repeat visits."""
    group_count = group_indices.max() + 1
    # A member is an entity while it is in one group.
    member_keys, first_trials, member_indices = np.unique(
        trials.entity_code.astype(np.int64) * group_count + group_indices, return_index=True, return_inverse=True
    )
    member_groups = member_keys % group_count
    for outcome_name, outcome_mask in trials.outcomes.items():
        if outcome_name == RETURN_OUTCOME:
            continue
        earlier_counts = trials.count_earlier_trials(outcome_mask)
        has_outcome = np.bincount(trials.entity_code, outcome_mask)[trials.entity_code] > 0
        waiting_mask = has_outcome & (earlier_counts == 0) & trials.is_eligible
        if _compute_auc(group_indices[waiting_mask], outcome_mask[waiting_mask]) >= MAX_AUC:
            return f"show in which session each {id_column} has a {outcome_name}"

        member_outcomes = np.bincount(member_indices, outcome_mask) > 0
        certain_groups = find_certain_groups(member_groups, member_outcomes, trials.weight[first_trials])
        certain_mask = certain_groups[group_indices] & trials.is_eligible
        if certain_mask.any() and not _is_persistent(outcome_mask[certain_mask], earlier_counts[certain_mask]):
            return f"show which {id_column}s have a {outcome_name}"
    return None


def find_certain_groups(group_indices: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return a mask of the groups whose `labels` are almost all true. It is all false unless they stand out."""
    positive_weights = np.bincount(group_indices, weights * labels)
    total_weights = np.bincount(group_indices, weights)
    is_certain = (positive_weights >= MIN_CERTAIN_RATE * total_weights) & (
        np.bincount(group_indices) >= MIN_CLASS_COUNT
    )
    has_many_positives = positive_weights[is_certain].sum() >= MIN_CERTAIN_OUTCOME_FRACTION * positive_weights.sum()
    has_contrast = positive_weights[~is_certain].sum() < MAX_UNCERTAIN_RATE * total_weights[~is_certain].sum()
    return is_certain & has_many_positives & has_contrast


def _is_persistent(outcome_mask: np.ndarray, earlier_counts: np.ndarray) -> bool:
    """Return whether trials keep their outcome rate after a first outcome, as those of wholesale accounts do."""
    initial_outcomes = outcome_mask[earlier_counts == 0]
    repeat_outcomes = outcome_mask[earlier_counts > 0]
    if not len(initial_outcomes):
        return True
    if len(repeat_outcomes) < MIN_CLASS_COUNT:
        return False
    max_repeat_count = repeat_outcomes.sum() + 2 * np.sqrt(repeat_outcomes.sum() + 1)  # two standard errors
    return MAX_ODDS_DROP * max_repeat_count >= initial_outcomes.mean() * len(repeat_outcomes)


def _correlates_with_last_visit(trials: Trials, codes: np.ndarray) -> bool:
    """Return whether `codes` correlate with the time of a user's last visit, controlling for the time of the first."""
    first_trials = trials.entity_offsets
    last_trials = np.append(first_trials[1:], len(codes)) - 1
    users = pl.DataFrame(
        {
            "code": codes[last_trials],
            "first_visit": trials.start_time[first_trials],
            "last_visit": trials.start_time[last_trials],
        }
    )
    returning_users = users.filter(pl.col("code").is_not_nan(), pl.col("last_visit") > pl.col("first_visit"))
    ranks = returning_users.select(pl.all().rank())
    if len(ranks) < MIN_RETURNING_USER_COUNT or ranks["code"].n_unique() < 2:
        return False
    # The partial correlation of columns 0 and 2 is -precision[0, 2] / sqrt(precision[0, 0] * precision[2, 2]).
    precision = np.linalg.pinv(np.cov(ranks.to_numpy().T))
    return abs(precision[0, 2]) > MAX_LAST_VISIT_CORRELATION * np.sqrt(precision[0, 0] * precision[2, 2])


def _count_labels_by_code(codes: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of positive and of negative `labels` for each distinct integer in `codes`."""
    is_present = np.bincount(codes) > 0
    return np.bincount(codes, labels)[is_present], np.bincount(codes, ~labels)[is_present]


def _compute_auc(codes: np.ndarray, labels: np.ndarray) -> float:
    """Return the ROC-AUC of `codes` when ordered by their positive rate, or 0.5 if `labels` are too few to tell."""
    positive_counts, negative_counts = _count_labels_by_code(codes, labels)
    min_positive_count = max(MIN_CLASS_COUNT, 2 * len(positive_counts))
    if positive_counts.sum() < min_positive_count or negative_counts.sum() < MIN_CLASS_COUNT:
        return 0.5
    rate_order = np.argsort(positive_counts / (positive_counts + negative_counts))
    return compute_ordered_auc(positive_counts[rate_order], negative_counts[rate_order])


def compute_ordered_auc(positive_counts: np.ndarray, negative_counts: np.ndarray) -> float:
    """Return the ROC-AUC of a score, given the counts of the labels for each of its values in ascending order."""
    lower_negative_counts = np.cumsum(negative_counts) - negative_counts / 2  # a tie counts as half
    return (positive_counts * lower_negative_counts).sum() / (positive_counts.sum() * negative_counts.sum())


def _has_pure_negative_group(codes: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether one value in `codes` has a large fraction of the negative `labels` and almost no positive ones."""
    positive_counts, negative_counts = _count_labels_by_code(codes, labels)
    if min(positive_counts.sum(), negative_counts.sum()) < MIN_CLASS_COUNT:
        return False
    expected_counts = positive_counts.sum() * negative_counts / negative_counts.sum()
    is_pure = (
        (negative_counts >= MIN_PURE_GROUP_FRACTION * negative_counts.sum())
        & (expected_counts >= MIN_PURE_GROUP_EXPECTED_COUNT)
        & (positive_counts <= MAX_PURE_GROUP_OBSERVED_RATIO * expected_counts)
    )
    return bool(is_pure.any())
