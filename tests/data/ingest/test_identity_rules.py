"""Alias calls, purchases from browsers, in-app browsers, order pages and category case."""

import json
from datetime import UTC, datetime

import polars as pl
import pytest
from crawleruseragents import CRAWLER_USER_AGENTS_DATA

from clickheat.data.ingest.reader import read
from clickheat.data.ingest.robots import is_robot
from clickheat.data.timeline.timeline import Timeline

SAFARI = "Mozilla/5.0 (iPhone; CPU iPhone OS 18_1 like Mac OS X) AppleWebKit/605.1.15 (KHTML, like Gecko) Mobile/15E148"


def make_events(**columns):
    table = pl.DataFrame(columns)
    return table.with_columns(time=datetime(2025, 2, 3, tzinfo=UTC) + pl.duration(minutes=pl.int_range(pl.len())))


def read_with_rules(source, rules_version):
    return read(source, learned=read(source).plan["learned"] | {"rules": rules_version})


@pytest.mark.parametrize("previous_id", ["device-7", "old-account"])
def test_alias_call_links_its_account_to_the_previous_user(previous_id, tmp_path):
    calls = [
        {"type": "page", "anonymousId": "device-7", "userId": "old-account"},
        {"type": "alias", "previousId": previous_id, "userId": "new-account"},
        {"type": "track", "event": "Order Completed", "userId": "new-account"},
    ]
    lines = [
        call | {"messageId": index, "timestamp": f"2025-02-03T09:0{index}:00Z"} for index, call in enumerate(calls)
    ]
    path = tmp_path / "segment.jsonl"
    path.write_text("\n".join(map(json.dumps, reversed(lines))))
    assert read(path).table["user"].to_list() == ["device-7", "device-7"]
    assert set(read_with_rules(path, 2).table["user"]) == {"device-7", "new-account"}


@pytest.mark.parametrize(
    ("agent", "library", "expected_user"),
    [(SAFARI, None, "tablet"), (None, "analytics.js", "tablet"), (SAFARI, "analytics-node", "pc"), (None, None, "pc")],
)
def test_purchase_stays_on_a_new_device_only_if_a_client_sent_it(agent, library, expected_user):
    events = make_events(
        user=["pc", "tablet"], event=["view", "purchase"], account="7", ua=[SAFARI, agent], library=["web", library]
    )
    assert read(events).table.sort("time")["user"][-1] == expected_user
    assert read_with_rules(events, 2).table.sort("time")["user"][-1] == "pc"


def test_in_app_browsers_are_no_robots():
    suffixes = [
        "MetaIAB Facebook",
        "Instagram 350.0",
        "musical_ly_37.1",
        "[Pinterest/iOS]",
        "WhatsApp/2.24",
        "Viber/23",
    ]
    assert not is_robot(pl.Series([f"{SAFARI} {suffix}" for suffix in suffixes])).any()
    crawler_agents = pl.Series([agent for crawler in CRAWLER_USER_AGENTS_DATA for agent in crawler["instances"]])
    exempt_agents = crawler_agents.filter(is_robot(crawler_agents, allow_in_app=False) & ~is_robot(crawler_agents))
    assert [agent for agent in exempt_agents if "; wv)" not in agent] == []


@pytest.mark.parametrize(
    ("names", "expected_names"),
    [
        (["Orders", "purchase"], ["purchase"]),
        (["order", "Order Completed", "purchase"], ["Order Completed", "purchase"]),
        (["orders", "order"], ["order"]),
        (["orders", "clicks"], ["orders"]),
    ],
)
def test_order_page_is_no_purchase_beside_a_purchase_event(names, expected_names):
    roles = read(make_events(user="ada", event=names)).roles
    assert sorted(name for name, role in roles.items() if role == "purchase") == expected_names


def test_order_page_is_no_purchase_in_a_later_export_without_purchases():
    plan = read(make_events(user="ada", event=["view", "purchase"])).plan
    assert read(make_events(user="ada", event=["orders"]), **plan).roles == {"orders": "view"}


def test_category_variants_share_an_id():
    events = make_events(user="ada", event="view", category=["Tea", " TEA ", None, "Mugs"])
    timeline = Timeline.from_events(read(events))
    assert timeline.category_ids.to_list() == ["mugs", "tea"]
    assert timeline.category_code.tolist() == [1, 1, -1, 0]
    assert timeline.category_labels == {"mugs": "Mugs", "tea": "Tea"}
    assert len(Timeline.from_events(read_with_rules(events, 2)).category_ids) == 3


@pytest.mark.parametrize(("later_device", "expected_user"), [(None, "phone"), ("laptop", "laptop")])
def test_alias_of_an_alias_links_to_the_latest_user(later_device, expected_user, tmp_path):
    calls = [
        {"type": "page", "anonymousId": "phone", "userId": "first"},
        {"type": "alias", "previousId": "first", "userId": "second"},
        {"type": "page", "anonymousId": later_device or "other", "userId": later_device and "second"},
        {"type": "alias", "previousId": "second", "userId": "third"},
        {"type": "alias", "previousId": "third", "userId": "fourth"},
        {"type": "track", "event": "Order Completed", "userId": "fourth"},
        {"type": "page", "anonymousId": "tablet", "userId": "third"},
    ]
    lines = [
        call | {"messageId": index, "timestamp": f"2025-02-03T09:0{index}:00Z"} for index, call in enumerate(calls)
    ]
    path = tmp_path / "segment.jsonl"
    path.write_text("\n".join(map(json.dumps, reversed(lines))))
    assert read(path).filter_by_role("purchase")["user"].to_list() == [expected_user]


def test_warehouse_aliases_table_links_accounts(tmp_path):
    (tmp_path / "tracks.csv").write_text(
        "id,anonymous_id,user_id,event,previous_id,timestamp,received_at\n"
        "1,phone,,product_viewed,sku-1,2025-02-03 09:00:00,2025-02-03 09:00:00\n"
        "3,,ada,order_completed,sku-2,2025-02-03 09:02:00,2025-02-03 09:02:00\n"
    )
    (tmp_path / "aliases.csv").write_text(
        "id,previous_id,user_id,timestamp,received_at\n2,phone,ada,2025-02-03 09:01:00,2025-02-03 09:01:00\n"
    )
    events = read(tmp_path)
    assert events.table["user"].to_list() == ["phone", "phone"]
    assert read(tmp_path, **events.plan).table.equals(events.table)
    assert set(read_with_rules(tmp_path, 2).table["user"]) == {"phone", "ada"}
