"""Score a small batch of live moments with the same encoder and model that score a file."""

import json
from dataclasses import fields, replace
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, Literal, TypedDict

import numpy as np
import polars as pl

from clickheat.applications.server.history_cache import RECORD_DTYPE, LiveMoment, RecordCodec
from clickheat.applications.server.parsing import EventRow, get_attribute_dtypes
from clickheat.applications.server.row_rules import RowRules
from clickheat.applications.server.schema import IdHash, hash_id
from clickheat.applications.server.store import NO_LIMIT, get_max_plausible_time
from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.plan import has_latest_rules
from clickheat.data.ingest.privacy import pseudonymize_ids
from clickheat.data.timeline.item_stats import ItemStats
from clickheat.data.timeline.timeline import NO_ROLE, ROLES, Timeline, normalize_category
from clickheat.dataset.encoder import MAX_HISTORY_EVENTS, Encoder
from clickheat.dataset.examples import Examples
from clickheat.dataset.imputation import format_digest_id
from clickheat.inference.run import Run
from clickheat.inference.tiers import Tiers

ATTRIBUTE_CACHE_SIZE = 4096


class Score(TypedDict):
    """The probability that the session converts, and its tier."""

    probability: float
    tier: Literal["high", "medium", "low"]


class MomentScore(Score):
    """The probability of `outcome` at `time`. `moment` describes how that time was selected."""

    time: str
    moment: str
    outcome: str


def check_servable(run: Run) -> None:
    """Raise a ClickheatError unless `run` was trained on every click of a session."""
    if not run.task.is_conversion:
        raise ClickheatError(
            f"This run predicts {run.task.outcome_description}, and the server scores only purchases within a session. "
            "Run `clickheat score` or `clickheat audience` on a schedule instead."
        )
    if not run.task.has_repeated_labels:
        raise ClickheatError(
            f"This run was trained on {run.task.name} moments, so its scores would be wrong within a session. "
            "Serve a run trained with --moments click, and use `clickheat score` for this one."
        )


class IndexedItemStats(ItemStats):
    """Item statistics with a dictionary index, which is faster than a join for a few ids."""

    @cached_property
    def _codes_by_key(self) -> dict[str, dict[str, int]]:
        return {key: {value: code for code, value in enumerate(ids)} for key, ids in self.ids_by_key.items()}

    def encode_ids(self, key: str, ids: pl.Series) -> np.ndarray:
        """Return the code of each of `ids` in the statistics for `key`, or -1 for an unknown id."""
        codes = self._codes_by_key[key]
        return np.array([codes.get(value, -1) for value in ids.to_list()], np.int32)


class LiveScorer:
    """Scores packed event records with `run`.

    Live events do not update `item_stats`, so that no client can change another user's score.
    """

    def __init__(self, run: Run, item_stats: ItemStats) -> None:
        self.run = run
        self.item_stats = IndexedItemStats(
            **{field.name: getattr(item_stats, field.name) for field in fields(item_stats)}
        )
        self.lookback_us = run.encoder.fine_renderer.layout.history_us  # the model does not read older events
        self.max_event_count = NO_LIMIT if run.encoder.renderer.layout.counts_only else MAX_HISTORY_EVENTS
        self._timezone = run.timezone
        self._tiers = Tiers.from_probabilities(run.held_out.predictions["probability"].to_numpy())
        self._rules = RowRules(run.plan, run.encoder.event_names.role_by_name)
        self._parse_attributes = lru_cache(ATTRIBUTE_CACHE_SIZE)(json.loads)
        self._attribute_dtypes = get_attribute_dtypes(run)
        self._side_tables = {
            key: table.sort(key, maintain_order=True) for key, table in run.encoder.attributes.tables.items()
        }

    def score_moments(
        self, moments: list[LiveMoment], histories: dict[IdHash, bytearray], codec: RecordCodec
    ) -> list[Score]:
        """Return a score for each of `moments`. `histories` has each user's records, as packed by `codec`."""
        timeline, attribute_table = self._build_timeline(moments, histories, codec)
        index_by_user = {user_hash: index for index, user_hash in enumerate(histories)}
        user_indices = np.array([index_by_user[moment.user_hash] for moment in moments])
        cutoff_times = np.array([moment.time_us for moment in moments])
        encoder = self._filter_side_tables(timeline)
        examples = Examples.from_timeline(
            encoder, self.item_stats, attribute_table, timeline, user_indices, cutoff_times
        )
        probabilities = self.run.predict(examples)
        tiers = self._tiers(probabilities)
        return [
            {"probability": probability, "tier": tier}
            for probability, tier in zip(probabilities.tolist(), tiers.tolist(), strict=True)
        ]

    def find_default_time(self, rows: list[EventRow]) -> int:
        """Return the time of the task's default moment for one user's `rows`, which are sorted by time.

        Rows in the far future are used only if there are no others.
        """
        if not rows:
            return 0
        max_time_us = get_max_plausible_time()
        rows = [row for row in rows if row[0] < max_time_us] or rows
        codec = RecordCodec()
        latest_moment = LiveMoment(user_hash=b"", time_us=rows[-1][0], user_id="user")
        records = codec.pack_rows((time_us, event_name, None, None, None) for time_us, event_name, *_ in rows)
        timeline, _ = self._build_timeline([latest_moment], {latest_moment.user_hash: records}, codec)
        timeline = self.run.encoder.event_names.translate_timeline(timeline)
        if not len(timeline.time):  # the model excludes every event
            return latest_moment.time_us
        _, times_us = self.run.task.find_default_moments(timeline, latest_moment.time_us)
        return int(times_us[0])

    def _build_timeline(
        self, moments: list[LiveMoment], histories: dict[IdHash, bytearray], codec: RecordCodec
    ) -> tuple[Timeline, pl.DataFrame]:
        """Return `histories` as a timeline, and the table of distinct attributes that its `source_row` indexes."""
        user_ids = {
            user_hash: user_id or self._user_ids_by_hash.get(user_hash) or format_digest_id(user_hash)
            for user_hash, _, user_id in moments
        }
        byte_offsets = np.cumsum([0, *map(len, histories.values())])
        records = np.frombuffer(b"".join(histories.values()), RECORD_DTYPE)

        event_names, event_codes = codec.factorize_codes(records["event"])
        roles = map(self._rules.find_model_role, event_names)
        role_codes = np.array([ROLES.index(role) if role else NO_ROLE for role in roles], np.int8)

        # Appending None gives it index 0, so that subtracting 1 yields the timeline's code for a missing item, -1.
        item_ids, item_indices = codec.factorize_codes(np.append(records["item"], codec[None]))
        item_codes = item_indices[:-1] - 1

        attribute_texts, attribute_indices = codec.factorize_codes(records["attributes"])
        attribute_rows = [self._parse_attributes(text or "{}") for text in attribute_texts]
        category_ids, category_codes = _factorize_categories(attribute_rows, has_latest_rules(self.run.plan))

        attribute_columns = [
            pl.Series(name, [row.get(name) for row in attribute_rows], dtype, strict=False)
            for name, dtype in self._attribute_dtypes.items()
        ]
        attribute_table = pl.DataFrame(attribute_columns)
        timeline = Timeline(
            user_ids=pl.Series([user_ids[user_hash] for user_hash in histories], dtype=pl.String),
            user_offsets=byte_offsets // RECORD_DTYPE.itemsize,
            item_ids=pl.Series(item_ids[1:], dtype=pl.String),
            category_ids=pl.Series(category_ids, dtype=pl.String),
            event_names=event_names,
            timezone=self._timezone,
            source_table=attribute_table,
            source_row=attribute_indices,
            time=records["time"].copy(),
            event_code=event_codes,
            role_code=role_codes[event_codes],
            item_code=item_codes,
            category_code=category_codes[attribute_indices],
            value=records["value"].copy(),
            multiplicity=np.ones(len(records), np.int32),
        )
        return timeline, attribute_table

    @cached_property
    def _user_ids_by_hash(self) -> dict[IdHash, str]:
        """The ids in the --users table, for looking up users whose request has only an account."""
        if "user" not in self._side_tables:
            return {}
        return {hash_id(user_id): user_id for user_id in self._side_tables["user"]["user"]}

    def _filter_side_tables(self, timeline: Timeline) -> Encoder:
        """Return the run's encoder with only the side-table rows that `timeline` needs, which makes joins cheap."""
        encoder = self.run.encoder
        if not self._side_tables:
            return encoder
        tables = {}
        for key, table in self._side_tables.items():
            ids = pseudonymize_ids(timeline.user_ids) if key == "user" else timeline.item_ids
            starts = table[key].search_sorted(ids, "left").to_list()
            ends = table[key].search_sorted(ids, "right").to_list()
            row_ranges = map(range, starts, ends, strict=True)
            tables[key] = table[np.fromiter(chain.from_iterable(row_ranges), np.int64)]
        return replace(encoder, attributes=replace(encoder.attributes, tables=tables))


def _factorize_categories(attribute_rows: list[dict[str, Any]], merge_variants: bool) -> tuple[list[str], np.ndarray]:
    """Return the distinct categories in `attribute_rows`, and each row's index in that list (-1 for no category)."""
    code_by_category: dict[str, int] = {}
    codes = []
    for row in attribute_rows:
        category = row.get("category")
        if category and merge_variants:
            category = normalize_category(category)
        codes.append(-1 if category is None else code_by_category.setdefault(category, len(code_by_category)))
    return list(code_by_category), np.array(codes, np.int32)
