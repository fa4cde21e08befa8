"""The counts that the training checks and `inspect` read, computed in one pass over the users."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from clickheat.core.durations import DAY
from clickheat.data.ingest.privacy import EMAIL_PATTERN
from clickheat.data.timeline.timeline import NEVER, PURCHASE, Timeline
from clickheat.data.validation import thresholds
from clickheat.data.validation.activity import DailyActivity, find_first_occurrences
from clickheat.data.validation.shared_ids import UserVolumes


@dataclass(frozen=True, kw_only=True)
class DatasetProfile:
    """The counts of one shard, or the sum over several."""

    daily_activity: DailyActivity
    user_volumes: UserVolumes
    buyer_count: int
    repeat_buyer_count: int  # users with more than one converting session
    purchase_only_user_count: int  # users whose events are all purchases
    email_id_count: int  # users whose id is an e-mail address
    opening_purchase_count: int  # sessions that start with a purchase
    renewal_count: int  # those that are a month from the same user's previous or next purchase
    # One entry per event name:
    event_counts: np.ndarray
    pre_purchase_counts: np.ndarray  # sessions in which the event precedes the first purchase
    immediate_pre_purchase_counts: np.ndarray  # those in which it does so by at most IMMEDIATE_LEAKAGE_US

    @classmethod
    def from_timeline(cls, timeline: Timeline, event_table: pl.DataFrame) -> Self:
        """Profile `timeline`, which was built from `event_table`."""
        sessions = timeline.sessions
        name_count = len(timeline.event_names)
        user_count = len(timeline.user_ids)
        events_per_user = np.diff(timeline.user_offsets)
        purchases_per_user = np.bincount(timeline.user_index[timeline.role_code == PURCHASE], minlength=user_count)

        first_events = find_first_occurrences(timeline)
        event_codes = timeline.event_code[first_events]
        purchase_time = sessions.purchase_time[sessions.index_by_event[first_events]]
        lead_time_us = np.where(purchase_time == NEVER, 0, purchase_time - timeline.time[first_events])
        pre_purchase_mask = lead_time_us > 0
        immediate_mask = pre_purchase_mask & (lead_time_us <= thresholds.IMMEDIATE_LEAKAGE_US)

        conversion_mask = sessions.purchase_time != NEVER
        conversion_times = sessions.purchase_time[conversion_mask]
        conversion_users = timeline.user_index[sessions.first_event[conversion_mask]]
        opening_mask = conversion_times == timeline.time[sessions.first_event[conversion_mask]]
        renewal_mask = opening_mask & _mark_monthly_purchases(conversion_users, conversion_times)

        return cls(
            daily_activity=DailyActivity.from_timeline(timeline, event_table),
            user_volumes=UserVolumes.from_event_counts(timeline.user_ids, events_per_user),
            buyer_count=int(np.count_nonzero(purchases_per_user)),
            repeat_buyer_count=int(np.count_nonzero(np.bincount(conversion_users) > 1)),
            purchase_only_user_count=int((purchases_per_user == events_per_user).sum()),
            email_id_count=_count_email_addresses(timeline.user_ids),
            opening_purchase_count=int(opening_mask.sum()),
            renewal_count=int(renewal_mask.sum()),
            event_counts=np.bincount(timeline.event_code, minlength=name_count),
            pre_purchase_counts=np.bincount(event_codes[pre_purchase_mask], minlength=name_count),
            immediate_pre_purchase_counts=np.bincount(event_codes[immediate_mask], minlength=name_count),
        )

    @classmethod
    def from_shard_profiles(cls, profiles: Sequence[Self]) -> Self:
        """Add up the `profiles` of disjoint sets of users."""
        return cls(
            daily_activity=DailyActivity.from_shard_activities(profile.daily_activity for profile in profiles),
            user_volumes=UserVolumes.from_shard_volumes([profile.user_volumes for profile in profiles]),
            buyer_count=sum(profile.buyer_count for profile in profiles),
            repeat_buyer_count=sum(profile.repeat_buyer_count for profile in profiles),
            purchase_only_user_count=sum(profile.purchase_only_user_count for profile in profiles),
            email_id_count=sum(profile.email_id_count for profile in profiles),
            opening_purchase_count=sum(profile.opening_purchase_count for profile in profiles),
            renewal_count=sum(profile.renewal_count for profile in profiles),
            event_counts=np.sum([profile.event_counts for profile in profiles], axis=0),
            pre_purchase_counts=np.sum([profile.pre_purchase_counts for profile in profiles], axis=0),
            immediate_pre_purchase_counts=np.sum(
                [profile.immediate_pre_purchase_counts for profile in profiles], axis=0
            ),
        )

    @property
    def user_count(self) -> int:
        return self.user_volumes.user_count


def _mark_monthly_purchases(user_index: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return a mask of the purchases, sorted by user and time, that are a month from the user's adjacent one."""
    interval_days = np.round(np.diff(times) / DAY)
    is_monthly_pair = (np.diff(user_index) == 0) & np.isin(interval_days, thresholds.RENEWAL_INTERVAL_DAYS)
    monthly_mask = np.zeros(len(times), bool)
    monthly_mask[:-1] = is_monthly_pair
    monthly_mask[1:] |= is_monthly_pair
    return monthly_mask


def _count_email_addresses(user_ids: pl.Series) -> int:
    candidates = user_ids.filter(user_ids.str.contains("[@%]"))  # much faster than matching EMAIL_PATTERN on every id
    return int(candidates.str.contains(EMAIL_PATTERN).sum())
