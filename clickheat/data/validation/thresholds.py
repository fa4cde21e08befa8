"""The thresholds of all validation checks, each with its unit and its reason.

A fraction is a part of a total. A ratio or a factor compares an observed count with an expected one. The item
statistics also need the definitions of an active day and of the data period, so those are in `timeline.days`.
"""

from clickheat.core.durations import DAY, HOUR, SECOND

# Shared by several checks

# Fraction above which a property holds for most users, sessions, days or names.
MAJORITY_FRACTION = 0.5
# Fraction from which a property holds for practically all. Users abandon a real checkout step more often than 2%.
MIN_DOMINANT_FRACTION = 0.98
# Count of affected users, sessions or rows. A fraction of fewer cases is noise.
MIN_CASES_FOR_WARNING = 3
# Count of affected users, sessions or rows. A fraction of fewer cases is too uncertain to reject the input.
MIN_CASES_FOR_ERROR = 10
# Count of events. A smaller input may be a few hand-written rows, whose times and ids show no pattern.
MIN_PATTERN_EVENT_COUNT = 100
# Ratio up to which an event counts as absent. Old versions of an app keep sending an event that was removed.
MAX_RESIDUAL_RATIO = 0.1
# Count of sessions expected to have an event. By chance, none has it with a probability of 6 in a million.
MIN_MISSED_SESSIONS = 12

# Rows and times

# Fraction of the rows that may lack a user id or a time without a warning. Most exports have a few such rows.
MAX_INVALID_FRACTION = 0.05
# Factor by which purchases may be invalid more often than other rows. Rows that are lost evenly bias no label.
MAX_INVALID_PURCHASE_FACTOR = 2
# Fraction of the purchases lost beyond that of other rows, from which too many labels are wrong to train.
INVALID_PURCHASE_ERROR_MARGIN = 0.25
# Microseconds since 1970. Earlier times have another origin or unit.
MIN_PLAUSIBLE_TIME_US = 365 * DAY

# Gaps

# Ratio up to which training treats a time range as missing. It is low because moments in a gap are dropped.
MAX_GAP_RATIO = 0.02
# Fraction of a typical day's volume that a gap must lack. Shorter interruptions change few labels.
MIN_GAP_DAY_FRACTION = 1 / 3
# Events on a typical day. A smaller shop can have a day without events by chance.
MIN_DAILY_EVENT_COUNT = 100
# Days needed to estimate a weekly pattern: two of each weekday.
WEEKLY_PATTERN_DAY_COUNT = 14
# Count of expected purchases in a gap. It exceeds MIN_MISSED_SESSIONS because every range of days is a candidate.
MIN_MISSED_PURCHASES = 24
# Fractions of the period that two or more gaps must cover to be the pauses of a periodic event, such as a monthly
# payment, or of a periodic log, such as monthly totals. Breaks between terms cover less than the second.
MIN_EVENT_PAUSE_FRACTION = 0.25
MIN_LOG_PAUSE_FRACTION = 0.8
# Factor over the typical pause from which a periodic event or log has skipped an occurrence.
MAX_PAUSE_FACTOR = 1.5
# Count of expected visits that must be missing. Fewer users may stay away by chance.
MIN_MISSED_VISITS = 8
# Microseconds. An export that ends less than this before a time still covers it.
MIN_TRUNCATION_US = HOUR

# User ids that stand for a robot or for many people

# Count of events. One person can produce fewer, even if that is much of a small export.
MIN_SHARED_ID_EVENT_COUNT = 200
# Fraction of all events from which one id distorts training.
MIN_SHARED_ID_FRACTION = 0.1
# Count of events that is implausible for one person, so that a smaller fraction of all events suffices.
LARGE_SHARED_ID_EVENT_COUNT = 5000
MIN_LARGE_SHARED_ID_FRACTION = 0.01
# Factor over the other users' mean event count. It spares exports in which every user is very active.
MIN_SHARED_ID_FACTOR = 10
# Count of most active users that a profile keeps, which bounds its size.
MAX_SHARED_ID_CANDIDATES = 20

# Labels

# Fraction of users with a purchase from which the export seems to omit the others.
BUYER_WARNING_FRACTION = 0.95
# Fractions of the converting sessions that start with the purchase. Some do in any shop, after a slow payment.
OPENING_PURCHASE_WARNING_FRACTION = 0.25
OPENING_PURCHASE_ERROR_FRACTION = 0.8
# Days between two payments of a monthly subscription, which no click precedes.
RENEWAL_INTERVAL_DAYS = (28, 29, 30, 31)

# Target leakage

# Probability that any event name occurs only in converting sessions by chance.
MAX_LEAKAGE_P_VALUE = 0.001
# Count of sessions needed to tell a leak from a checkout step that few users abandon.
MIN_LEAKAGE_SESSIONS = 50
# Microseconds before the purchase. An event this close to it is probably logged by the same action.
IMMEDIATE_LEAKAGE_US = 10 * SECOND
# Count of sessions that suffices if the event is that close to the purchase.
MIN_IMMEDIATE_LEAKAGE_SESSIONS = 5

# Renamed and vanished events. A successor is an event name that starts when another one stops.

# Days for which both names may be sent during a rollout.
SUCCESSOR_OVERLAP_DAY_COUNT = 2
# Factor between the frequencies of the two names, if only the frequency links them.
MAX_SUCCESSOR_FACTOR = 2
# The same factor, if a role or the position in the funnel links them too.
MAX_CONFIRMED_SUCCESSOR_FACTOR = 20
# Count of sessions. It is below MIN_MISSED_SESSIONS because the successor is further evidence.
MIN_SUCCESSOR_SESSIONS = 4
# Fraction of the sessions with a cart or checkout in which a new purchase event must occur.
MIN_FUNNEL_CONVERSION_FRACTION = 0.01
# Fraction of a funnel step's sessions that do not convert. Above it, a file of non-buyers looks like all users.
MAX_STEP_ABANDONMENT = 0.8
# The same fraction, if the events match the training counts exactly and a subset of users is therefore unlikely.
MAX_STEP_ABANDONMENT_ON_EXACT_MATCH = 0.45
# Fraction of the buyers' expected funnel sessions that shows their presence, if other days contain all users.
MIN_BUYER_STEP_FRACTION = 0.25

# Complete days, which contain all users and not a subset

# Days of training data that form the baseline: four of each weekday.
BASELINE_DAY_COUNT = 28
# Fraction of the sessions that a dimension needs to enter the baseline. Rarer ones come and go.
MIN_BASELINE_FRACTION = 0.002
# Days at the end of the training data on which the counts are compared: a week, and one possibly partial day.
OVERLAP_DAY_COUNT = 8
# Fractions of the sessions, and of the conversions, that events which reproduce those days may lack or add. Erasures
# remove a few, and events that arrived late add some.
MAX_OVERLAP_DEFICIT = 0.01
MAX_OVERLAP_EXCESS = 0.05
# Ratios to the training counts on those days, below which a subset of users explains missing purchases and events.
MIN_OVERLAP_SESSION_RATIO = 0.97
MIN_OVERLAP_PURCHASE_RATIO = 0.9
# Days that are classified together, since one day of a small shop has too few sessions.
CLASSIFICATION_DAY_COUNT = 3
# Ratio to the baseline sessions of the weekday. A lower volume is accepted only directly after complete days.
MIN_VOLUME_RATIO = 0.75
# Ratio to the baseline rate of carts, checkouts or purchases. A sale stays below it, and a file of buyers does not.
MAX_RATE_RATIO = 3.0
# The same ratio at a low volume, at which a subset of users is more likely.
MAX_RATE_RATIO_AT_LOW_VOLUME = 2.25
# Count of sessions expected to reach a funnel step. A single day with fewer shows nothing about a subset.
MIN_EXPECTED_STEP_SESSIONS = 5
# Fraction of the baseline sessions whose devices or countries must be absent to indicate a filter.
MIN_ABSENT_GROUP_FRACTION = 0.1
# Factor over the fraction that would be absent by chance, since a small day lacks many rare countries.
ABSENT_GROUP_NOISE_FACTOR = 3
