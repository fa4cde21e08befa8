from datetime import UTC, datetime, timedelta
from itertools import product

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import clickheat
from clickheat import ClickheatError
from clickheat.applications.studies.rules.mining import ContingencyTable, find_frequent_rules
from clickheat.applications.studies.rules.sessions import (
    compute_click_states,
    select_final_states,
    validate_group_categories,
)
from clickheat.applications.studies.rules.terms import (
    PAPER_GRID,
    RangeTerm,
    expand_grid,
    format_rule_sql,
    list_categorical_terms,
    parse_thresholds,
)
from clickheat.cli import app
from clickheat.data.ingest.reader import read
from clickheat.data.shards.shards import InMemoryShards
from clickheat.data.simulator.access_log import write_access_log

START_TIME = datetime(2024, 5, 1, tzinfo=UTC)
FIXED_THRESHOLDS = "30,75,600,1500,15,45"
PAPER_LIMITS = {"min_support": 0.01, "min_confidence": 0.8}
INJECTED_CONDITION = "login = TRUE AND pages >= 30 AND pages < 75 AND seconds >= 600 AND seconds < 1500"
SYNTHETIC_SESSION_COUNT = 4000
SYNTHETIC_TEST_MASK = np.arange(SYNTHETIC_SESSION_COUNT) >= 3400  # the default test period: the last 15%


def make_session(user_id, event_names, duration_seconds=60, start_hour=0, **columns):
    """Return the events of one session, evenly spaced over `duration_seconds`."""
    start_time = START_TIME + timedelta(hours=start_hour)
    interval_count = max(len(event_names) - 1, 1)
    times = [
        start_time + timedelta(seconds=duration_seconds * event_index / interval_count)
        for event_index in range(len(event_names))
    ]
    return pl.DataFrame({"user": str(user_id), "time": times, "event": event_names, **columns})


def make_events_with_rule(match_rate=0.92, baseline_rate=0.03, shuffle_labels=False):
    """Return hourly sessions that convert at `match_rate` if they satisfy `INJECTED_CONDITION`.

    `match_rate` is a scalar or has a value per session. A purchase replaces the last page view, so that the label does
    not affect any feature.
    """
    rng = np.random.default_rng(0)
    page_counts = rng.integers(3, 100, SYNTHETIC_SESSION_COUNT)
    durations = rng.integers(60, 2400, SYNTHETIC_SESSION_COUNT)
    login_mask = rng.random(SYNTHETIC_SESSION_COUNT) < 0.4
    match_mask = login_mask & (page_counts >= 30) & (page_counts < 75) & (durations >= 600) & (durations < 1500)
    labels = rng.random(SYNTHETIC_SESSION_COUNT) < np.where(match_mask, match_rate, baseline_rate)
    if shuffle_labels:
        labels = rng.permutation(labels)
    sessions = pl.DataFrame(
        {
            "user": np.arange(SYNTHETIC_SESSION_COUNT),
            "pages": page_counts,
            "seconds": durations,
            "login": login_mask,
            "buy": labels,
            "source": rng.choice(["paid", "organic"], SYNTHETIC_SESSION_COUNT),
        }
    )

    page_index = pl.col("page_index")
    last_page_index = pl.col("pages") - 1
    event_name = (
        pl.when(pl.col("login") & (page_index == 0))
        .then(pl.lit("login"))
        .when(pl.col("buy") & (page_index == last_page_index))
        .then(pl.lit("purchase"))
        .otherwise(pl.lit("view"))
    )
    elapsed_ms = pl.col("seconds") * 1000 * page_index // last_page_index
    event_time = START_TIME + pl.duration(hours="user", milliseconds=elapsed_ms)
    pages = sessions.with_columns(page_index=pl.int_ranges("pages")).explode("page_index")
    return pages.select("user", "source", time=event_time, event=event_name)


def read_sessions(source, groups=None):
    events = read(source)
    if groups:
        validate_group_categories(InMemoryShards(events), groups, None)
    return select_final_states(compute_click_states(groups or {}, None, events))


MINIMAL_EVENTS = pl.concat(
    make_session(day, ["view", "purchase"], start_hour=24 * day, category="books") for day in range(3)
)


def test_features_and_terms_match_paper_example():
    event_names = ["view", "login", *["view"] * 11, "cart"]
    sessions = read_sessions(make_session("ada", event_names, duration_seconds=720, source="organic"))
    features = sessions.select("pages", "seconds", pl.col("seconds_per_page").round(1), "buy")
    assert features.row(0) == (14, 720, 55.4, False)

    (range_terms,) = expand_grid(parse_thresholds("25,45,300,900,10,20"))
    terms = [*list_categorical_terms(sessions.columns), *range_terms]
    matching_terms = [term for term in terms if len(sessions.filter(pl.sql_expr(term.sql)))]
    assert [term.description for term in matching_terms] == [
        "came from organic search",
        "logged in",
        "added to the cart",
        "under 25 pages",
        "5 to 15 minutes",
        "at least 20 seconds a page",
    ]


def test_short_sessions_are_excluded_and_simultaneous_events_count_as_one_page():
    events = pl.concat(
        [
            make_session("one", ["view"]),
            make_session("brief", ["view"] * 3, duration_seconds=1.9),
            make_session("valid", ["view"] * 2, duration_seconds=2),
            make_session("valid", ["scroll"]),
        ]
    )
    sessions = read_sessions(events)
    assert sessions.select("user", "pages", "group").rows() == [("valid", 2, "all")]
    assert not {"source", "login", "cart"} & set(sessions.columns)


def test_each_access_log_page_request_counts_as_one_page(tmp_path):
    template = '10.0.0.1 - - [01/May/2024:10:00:{:02} +0000] "GET {} HTTP/1.1" 200 5 "-" "Mozilla/5.0 Firefox/123.0"\n'
    requests = [(0, "/?gclid=1"), (9, "/cart/add"), (9, "/cart"), (9, "/logo.png")]
    log_path = tmp_path / "shop.log"
    log_path.write_text("".join(template.format(*request) for request in requests))
    assert read_sessions(log_path).select("pages", "seconds", "source", "cart").rows() == [(3, 9, "paid", True)]


def test_raw_sources_are_classified_and_account_id_implies_login():
    expected_sources = {
        "CPC": "paid",
        "email": "newsletter",
        "facebook": "social",
        "Organic Search": "organic",
        "(none)": "other",
    }
    events = pl.concat(
        make_session(user_id, ["view"] * 2, source=[raw_source, "internal"], account=["", "x" if user_id == 0 else ""])
        for user_id, raw_source in enumerate(expected_sources)
    )
    sessions = read_sessions(events)
    assert sessions["source"].to_list() == list(expected_sources.values())
    assert sessions["login"].to_list() == [True, False, False, False, False]


def test_session_is_assigned_to_first_matching_group():
    events = pl.concat(
        [
            make_session("both", ["view", "view"], category=["books", "audio"]),
            make_session("books", ["view", "view"], category=["books", "books"]),
            make_session("neither", ["view", "view"], category=["toys", "toys"]),
            make_session("buyer", ["view", "purchase"], category=["books", "audio"]),
        ]
    )
    sessions = read_sessions(events, {"innovative": ["audio"], "traditional": ["books"]})
    group_by_user = dict(sessions.select("user", "group").rows())
    assert group_by_user == {"both": "innovative", "books": "traditional", "buyer": "traditional"}


def test_item_categories_are_joined_as_of_event_time(tmp_path):
    events = pl.concat(make_session(hour, ["view", "purchase"], start_hour=hour, item="a") for hour in (1, 5, 9))
    update_times = [START_TIME + timedelta(hours=hour) for hour in (3, 7)]
    items = pl.DataFrame({"itemid": "a", "timestamp": update_times, "categoryid": [1, 2]})
    clickheat.rules(events, tmp_path, groups={"one": [1], "rest": "*"}, items=items, thresholds=FIXED_THRESHOLDS)
    sessions = pl.read_parquet(tmp_path / "sessions.parquet")
    assert sessions.select("user", "group").rows() == [("5", "one"), ("9", "rest")]


def test_live_recall_counts_only_buyers_who_end_in_the_group():
    event_names = ["view", "view", "view", "purchase"]
    sessions = []
    for hour in range(120):
        if hour % 3 == 0:
            sessions.append(make_session(hour, event_names, start_hour=hour, category="books"))
        elif hour % 3 == 1:  # in the group `rest` for two clicks, and then in `loud`
            categories = ["books", "books", "audio", "audio"]
            sessions.append(make_session(hour, event_names, start_hour=hour, category=categories))
        else:
            sessions.append(make_session(hour, ["view"] * 40, 3000, start_hour=hour, category="books"))
    groups = {"loud": ["audio"], "rest": "*"}
    rules = clickheat.rules(pl.concat(sessions), groups=groups, thresholds=FIXED_THRESHOLDS, **PAPER_LIMITS)
    assert rules.loc[rules["group"] == "rest", "live_recall"].max() == 1


def test_rule_metrics_equal_reference_values():
    # Of these 20 sessions, 4 have a cart event before any purchase and 3 of those convert. One has its cart event after
    # the purchase. The remaining 15 have none, and one of those converts.
    train_sequences = [
        *[["view", "cart", "purchase"]] * 2,
        ["view", "cart", *["view"] * 3, "purchase"],
        ["view", "cart", "view"],
        ["view", "purchase", "cart"],
        ["view", "view", "purchase"],
        *[["view"] * 3] * 11,
        *[["view"] * 6] * 3,
    ]
    test_sequences = [["view", "cart", "purchase"], *[["view", "cart", "view"]] * 3]
    sequences = train_sequences * 10 + test_sequences
    events = pl.concat(make_session(hour, event_names, start_hour=hour) for hour, event_names in enumerate(sequences))
    rules = clickheat.rules(events, thresholds="90,90,900,900,90,90", min_confidence=0.7, test_from="2024-05-09 08:00")
    (rule,) = rules.to_dict("records")
    assert rule == {
        "group": "all",
        "sentence": "added to the cart: 76% bought",
        "condition": "cart = TRUE",
        "support": 41 / 204,
        "support_6plus": 10 / 40,
        "confidence": 41 / 54,
        "lift": pytest.approx((41 / 54) / (51 / 204)),
        "matches": 54,
        "buyers": 41,
        "earlier_confidence": 40 / 50,
        "later_confidence": 1 / 4,
        "later_matches": 4,
        "live_confidence": 31 / 44,
        "live_matches": 44,
        "live_recall": 31 / 51,
        "later_live_confidence": 1 / 4,
        "shortfall": rule["shortfall"],
        "qualifies": True,
    }


def test_injected_rule_is_recovered_and_redundant_variants_are_pruned():
    rules = clickheat.rules(make_events_with_rule(), **PAPER_LIMITS)
    best_rule = rules.loc[rules.confidence.idxmax()]
    assert best_rule.condition == INJECTED_CONDITION
    assert best_rule.sentence == f"logged in, 30 to 74 pages, 10 to 25 minutes: {best_rule.confidence:.0%} bought"
    assert best_rule.qualifies
    assert best_rule.confidence == pytest.approx(0.92, abs=0.04)
    assert best_rule.later_confidence > 0.8
    assert best_rule.live_confidence < 0.6  # many longer sessions match the ranges temporarily
    assert rules.qualifies.sum() <= 4


def test_default_limits_scale_with_conversion_rate_and_rules_are_sorted_by_live_confidence(shop_events):
    rules = clickheat.rules(shop_events).query("qualifies")
    assert len(rules) > 3
    assert rules.live_confidence.is_monotonic_decreasing
    assert "cart = TRUE" in rules.condition.iloc[0]
    assert rules.lift.min() > 1.7
    assert rules.confidence.min() < PAPER_LIMITS["min_confidence"] / 2


def test_shuffled_labels_yield_no_significant_rule(tmp_path):
    events = make_events_with_rule(shuffle_labels=True)
    rules = clickheat.rules(events, tmp_path, min_confidence=0.01, min_support=0.001)
    assert len(rules) == 5
    assert set(rules.shortfall) == {"evidence"}
    assert pl.read_csv(tmp_path / "rules.csv").is_empty()
    assert "No rule qualifies" in (tmp_path / "report.html").read_text()


def test_rule_present_only_in_training_period_is_rejected():
    events = make_events_with_rule(match_rate=np.where(SYNTHETIC_TEST_MASK, 0.03, 0.85))
    rules = clickheat.rules(events, thresholds=FIXED_THRESHOLDS, **PAPER_LIMITS)
    (rule,) = rules[rules.condition == INJECTED_CONDITION].itertuples()
    assert rule.later_confidence < 0.2
    assert rule.earlier_confidence > 0.8
    assert not rule.qualifies
    assert rule.shortfall == "confidence"


def test_rule_present_only_in_test_period_does_not_qualify():
    events = make_events_with_rule(match_rate=np.where(SYNTHETIC_TEST_MASK, 1, 0.03))
    rules = clickheat.rules(events, thresholds=FIXED_THRESHOLDS, min_confidence=0.1, min_support=0.001)
    assert not rules.qualifies.any()


def test_apriori_equals_exhaustive_search():
    sessions = read_sessions(make_events_with_rule(match_rate=0.9, baseline_rate=0.4))
    assert sessions["buy"].sum() > 1500  # above MAX_APRIORI_ROWS, so each Apriori row represents several sessions
    assert len(expand_grid(PAPER_GRID)) == 2 * 3 * 2 * 4 * 2 * 2
    contingency_table = ContingencyTable.from_sessions(sessions, PAPER_GRID)

    terms = list(contingency_table.term_masks)
    session_masks = {term: sessions.select(pl.sql_expr(term.sql)).to_series().to_numpy() for term in terms}
    term_options = []
    for column in ("source", "login", *PAPER_GRID):
        column_terms = [term for term in terms if term.column == column]
        term_options.append([None, *column_terms])
    labels = sessions["buy"].to_numpy()
    expected_counts = {}
    for combination in product(*term_options):
        rule = tuple(term for term in combination if term is not None)
        if not rule:
            continue
        match_mask = np.logical_and.reduce([session_masks[term] for term in rule])
        conversion_count = (match_mask & labels).sum()
        if conversion_count >= 40 and not match_mask.all():
            expected_counts[format_rule_sql(rule)] = (match_mask.sum(), conversion_count)
    assert len(expected_counts) > 1000

    rows = find_frequent_rules(contingency_table, PAPER_GRID, 0.01).select("rule", "matches", "buyers").rows()
    assert {format_rule_sql(rule): tuple(counts) for rule, *counts in rows} == expected_counts


def test_cli_writes_sql_conditions_that_reproduce_rule_metrics(shop_events, tmp_path):
    log_path = tmp_path / "shop.log"
    output_directory = tmp_path / "out"
    write_access_log(shop_events, log_path)
    arguments = ["rules", str(log_path), "--out", str(output_directory), "--min-confidence", "0.4"]
    arguments += ["--group", "<i>$new$=audio,toys", "--group", "rest=*", "--thresholds", "quantiles"]
    assert "% bought" in CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    sessions = pl.read_parquet(output_directory / "sessions.parquet")
    rules = pl.read_csv(output_directory / "rules.csv")
    assert sessions["buy"].dtype == pl.Boolean
    assert sessions["group"].dtype == pl.String
    assert set(rules["group"]) == set(sessions["group"]) == {"<i>$new$", "rest"}
    distinct_match_sets = set()
    for rule in rules.to_dicts():
        group_sessions = sessions.filter(group=rule["group"])
        matches = group_sessions.filter(pl.sql_expr(rule["condition"]))
        assert rule["support"] == pytest.approx(matches["buy"].sum() / len(group_sessions))
        assert rule["confidence"] == pytest.approx(matches["buy"].mean())
        distinct_match_sets.add(tuple(matches.select("user", "start").rows()))
    assert len(distinct_match_sets) == len(rules)
    assert rules["support"].min() >= sessions.filter(~pl.col("later"))["buy"].mean() / 10
    assert rules["confidence"].min() >= 0.4

    html = (output_directory / "report.html").read_text()
    assert html.count("<img") == 2
    assert "&lt;i&gt;$new$" in html
    with pytest.raises(ClickheatError, match="--force"):
        clickheat.rules(shop_events, output_directory)


@pytest.mark.parametrize(
    ("term", "expected_description"),
    [
        (RangeTerm("pages", 4, 5), "4 pages"),
        (RangeTerm("seconds", -np.inf, 60), "under 1 minute"),
        (RangeTerm("seconds", 90, 300), "90 to 300 seconds"),
        (RangeTerm("seconds_per_page", 1, np.inf), "at least 1 second a page"),
    ],
)
def test_range_description_formats_bounds_and_unit(term, expected_description):
    assert term.description == expected_description


def test_report_is_written_without_rules_if_all_sessions_convert(tmp_path):
    groups = ["first=books", "never=books"]
    assert clickheat.rules(MINIMAL_EVENTS, tmp_path, groups=groups, thresholds=FIXED_THRESHOLDS).empty
    assert "No session fell in this group" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("events", "options", "expected_message"),
    [
        (MINIMAL_EVENTS, {"min_support": 0}, "--min-support"),
        (MINIMAL_EVENTS, {"min_confidence": 80}, "--min-confidence"),
        (MINIMAL_EVENTS, {"thresholds": "1,2,3"}, "--thresholds"),
        (MINIMAL_EVENTS, {"thresholds": "9,2,3,4,5,6"}, "--thresholds"),
        (MINIMAL_EVENTS, {"groups": "books"}, "--group"),
        (MINIMAL_EVENTS, {"groups": ["a=books", "a=*"]}, "unique name"),
        (MINIMAL_EVENTS, {"groups": "a=boks"}, "'boks'.*books"),
        (MINIMAL_EVENTS.drop("category"), {"groups": "a=books"}, "--items"),
        (MINIMAL_EVENTS, {"items": MINIMAL_EVENTS}, "--group"),
        (MINIMAL_EVENTS, {"test_from": "2030-01-01"}, "between 2024-05-01 and 2024-05-03"),
        (MINIMAL_EVENTS.filter(event="purchase"), {}, "2 pages"),
        (MINIMAL_EVENTS.filter(event="view"), {}, "--conversion"),
    ],
)
def test_invalid_input_raises_and_writes_no_output(events, options, expected_message, tmp_path):
    with pytest.raises(ClickheatError, match=expected_message):
        clickheat.rules(events, tmp_path / "out", **options)
    assert not any(tmp_path.iterdir())
