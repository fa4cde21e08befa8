"""Store and score events in micro-batches: requests that arrive together share one commit and one model call."""

import asyncio
import sqlite3
import time
from collections.abc import Callable
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from clickheat.applications.server.erasure import IdKind
from clickheat.applications.server.field_readers import IGNORED_EVENT
from clickheat.applications.server.history_cache import HistoryCache, LiveMoment, RecordCodec
from clickheat.applications.server.history_import import convert_history
from clickheat.applications.server.order_lines import resolve_orders
from clickheat.applications.server.parsing import LiveEvent
from clickheat.applications.server.row_rules import EVENT_NAME_CACHE_SIZE, RowRules
from clickheat.applications.server.schema import hash_id
from clickheat.applications.server.scorer import LiveScorer, MomentScore, Score
from clickheat.applications.server.store import NO_LIMIT, EventStore
from clickheat.core.durations import DAY
from clickheat.core.errors import ClickheatError
from clickheat.core.progress import log
from clickheat.data.ingest.roles import normalize_event_name
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.days import to_datetime
from clickheat.data.timeline.item_stats import ItemStats
from clickheat.inference.run import Run

RETENTION_MARGIN_US = DAY  # added to the model's lookback, so that late events can be scored
EXPIRY_INTERVAL_SECONDS = 60
MAX_BATCH_REQUESTS = 64  # a micro-batch is flushed once it has this many requests
MAX_BATCH_MOMENTS = 256  # per model call
UNKNOWN_USER = hash_id("")  # has no events, and is scored instead of `user_resolver.UNASSIGNED_USER`


class _PendingRequest(NamedTuple):
    events: list[LiveEvent]
    events_to_score: list[LiveEvent]  # either `events` or empty
    future: asyncio.Future[list[Score]]


class ScoringService:
    """The operations behind the endpoints. Use it from a single event loop, so that micro-batches run in order."""

    def __init__(self, run: Run, store: EventStore, history: Shards | None = None) -> None:
        self.store = store
        store.set_read_plan(run.plan, _make_history_name_mapper(run))
        item_stats = store.load_item_stats(run.item_stats) if history is None else _import_history(run, store, history)
        self.scorer = LiveScorer(run, item_stats)
        self.retention_us = self.scorer.lookback_us + RETENTION_MARGIN_US
        self.write_error: str | None = None  # the error message, if the latest write failed
        self._cache = HistoryCache(store, self.scorer.lookback_us, self.scorer.max_event_count)
        self._pending_requests: list[_PendingRequest] = []
        # Scoring one event loads the compiled kernels before the first request.
        warmup_event = LiveEvent(user="", time=run.period[1], event="view", item="item")
        self.score_history([warmup_event], None)

    def submit_events(self, events: list[LiveEvent], needs_scores: bool = True) -> asyncio.Future[list[Score]]:
        """Queue `events`. The future resolves after their commit, with one score per event if `needs_scores`."""
        loop = asyncio.get_running_loop()
        if not self._pending_requests:
            loop.call_soon(self._flush_when_idle, 0)
        future = loop.create_future()
        self._pending_requests.append(_PendingRequest(events, events if needs_scores else [], future))
        return future

    def score_user(self, user_id: str, cutoff_time_us: int | None) -> dict[str, Any] | None:
        """Score `user_id` at `cutoff_time_us`, or at the task's default moment. Return None if they have no events."""
        user_hash = hash_id(user_id)
        event_count, latest_time_us = self.store.summarize_user(user_hash)
        if latest_time_us is None:
            return None
        time_us = cutoff_time_us
        if time_us is None:
            rows = self.store.read_rows(user_hash, latest_time_us, self.scorer.lookback_us, NO_LIMIT)
            time_us = self.scorer.find_default_time(rows)
        (score,) = self._score_moments([LiveMoment(user_hash, time_us, user_id)])
        moment_score = self._describe_score(score, time_us, is_default=cutoff_time_us is None)
        return {**moment_score, "user": user_id, "events": event_count}

    def score_history(self, events: list[LiveEvent], cutoff_time_us: int | None) -> MomentScore:
        """Score one user's `events` at `cutoff_time_us`, or at the task's default moment, without using the store."""
        model_events = [event for event in _drop_resent_events(events) if event.event != IGNORED_EVENT]
        model_events.sort(key=lambda event: event.time)
        rows = resolve_orders(model_events, self.scorer.run.plan)
        time_us = self.scorer.find_default_time(rows) if cutoff_time_us is None else cutoff_time_us
        moment = LiveMoment(user_hash=b"", time_us=time_us, user_id=events[0].user if events else None)
        codec = RecordCodec()
        records = codec.pack_rows(rows)
        (score,) = self.scorer.score_moments([moment], {moment.user_hash: records}, codec)
        return self._describe_score(score, time_us, is_default=cutoff_time_us is None)

    def erase_id(self, plain_id: str, kind: IdKind | None = None) -> int:
        """Erase `plain_id`, a user id or an account id, and return the number of erased events."""
        user_hashes = self.store.delete_id(plain_id, kind)
        self._cache.evict_users(user_hashes)
        self.store.purge_deleted_rows()
        return len(user_hashes)

    async def run_expiry_loop(self) -> None:
        """Delete events older than `retention_us`, in small batches, until cancelled.

        Age counts from arrival, so old events can be replayed and an incorrect client clock affects only its own user.
        """
        while True:
            user_hashes = []
            try:
                user_hashes = self.store.delete_expired_events(time.time_ns() - 1000 * self.retention_us)
                self._cache.evict_users(user_hashes)
            except sqlite3.Error as error:
                log.warning(f"Could not delete expired events: {error}")
            await asyncio.sleep(0 if user_hashes else EXPIRY_INTERVAL_SECONDS)

    def _describe_score(self, score: Score, time_us: int, is_default: bool) -> MomentScore:
        """Add the moment and the outcome to `score`. `is_default` is whether the task selected `time_us`."""
        task = self.scorer.run.task
        return {
            **score,
            "time": to_datetime(time_us).isoformat(),
            "moment": task.describe_default_moment(time_us) if is_default else "the given time",
            "outcome": task.outcome_description,
        }

    def _flush_when_idle(self, previous_request_count: int) -> None:
        """Yield to the event loop while new requests arrive, then flush. A single request waits only microseconds."""
        request_count = len(self._pending_requests)
        if previous_request_count < request_count < MAX_BATCH_REQUESTS:
            # Wait for two iterations of the loop: one reads the sockets, and the next parses the requests.
            loop = asyncio.get_running_loop()
            loop.call_soon(loop.call_soon, self._flush_when_idle, request_count)
        else:
            self._flush_requests()

    def _flush_requests(self) -> None:
        requests = self._pending_requests
        self._pending_requests = []
        try:
            scores = iter(self._store_and_score(requests))
        except Exception as error:  # the transaction was rolled back, so every request fails
            self._fail_requests(requests, error)
            return
        self.write_error = None
        for request in requests:
            request_scores = list(islice(scores, len(request.events_to_score)))
            if not request.future.cancelled():
                request.future.set_result(request_scores)

    def _store_and_score(self, requests: list[_PendingRequest]) -> list[Score]:
        """Store the events of `requests` in one transaction, and return the requested scores in order."""
        resolve_user = self.store.user_resolver.resolve_user
        with self.store.open_transaction():
            changes = self.store.insert_events([event for request in requests for event in request.events])
            self._cache.apply_changes(changes)
            moments = [
                LiveMoment(resolve_user(event).user_hash or UNKNOWN_USER, event.time, event.user)
                for request in requests
                for event in request.events_to_score
            ]
            return self._score_moments(moments)

    def _fail_requests(self, requests: list[_PendingRequest], error: Exception) -> None:
        self._cache.evict_all()
        if self.write_error != str(error):
            log.error(f"Cannot store events, so requests are rejected: {error}")
        self.write_error = str(error)
        for request in requests:
            if not request.future.cancelled():
                request.future.set_exception(error)

    def _score_moments(self, moments: list[LiveMoment]) -> list[Score]:
        scores = []
        for start in range(0, len(moments), MAX_BATCH_MOMENTS):
            batch = moments[start : start + MAX_BATCH_MOMENTS]
            histories = self._cache.load_records(batch)  # may replace the cache's codec
            scores += self.scorer.score_moments(batch, histories, self._cache.codec)
        return scores


def _import_history(run: Run, store: EventStore, history: Shards) -> ItemStats:
    """Replace the history in `store`, and return the item statistics of `run` as updated by `history`."""
    item_stats = run.prepare_for_events(history).item_stats
    try:
        store.replace_history(convert_history(history, run))
        store.save_item_stats(run.item_stats, item_stats)
    except sqlite3.Error as error:
        raise ClickheatError(
            f"Cannot write to --state: {error}. Free some disk space, or choose another directory."
        ) from error
    return item_stats


def _drop_resent_events(events: list[LiveEvent]) -> list[LiveEvent]:
    """Return the first of `events` for each message id, and all events that have no message id."""
    first_events = {}
    for index, event in reversed(list(enumerate(events))):
        first_events[event.message_id or index] = event
    return list(first_events.values())


def _make_history_name_mapper(run: Run) -> Callable[[str], str | None]:
    """Return a function that maps the name of a live event to the name that `run` gives it when reading a file."""
    rules = RowRules(run.plan, run.encoder.event_names.role_by_name)

    @lru_cache(EVENT_NAME_CACHE_SIZE)
    def to_history_name(event_name: str) -> str | None:
        training_name = run.encoder.event_names.resolve_name(event_name, rules.find_model_role(event_name))
        return training_name and normalize_event_name(training_name)

    return to_history_name
