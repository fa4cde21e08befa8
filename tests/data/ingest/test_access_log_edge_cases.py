"""Access logs with forwarded addresses, extra fields, automated requests and repeated confirmation pages."""

import re
from datetime import timedelta
from functools import partial

import polars as pl
import pytest

from clickheat.core.configuration import ShardConfig
from clickheat.data.ingest.roles import infer_role
from clickheat.data.shards import shards
from tests.data.ingest.access_log_helpers import START, format_log_time, write_and_read_log

COMBINED_TEMPLATE = '{client} - - [{time} +0000] "{request} HTTP/1.1" {status} 512 "{referrer}" "{agent}"'
DEFAULT_FIELDS = {"client": "192.0.2.1", "status": 200, "referrer": "https://shop.test/", "agent": "Mozilla/5.0"}


def make_line(request="GET /", minute=0, template=COMBINED_TEMPLATE, **fields):
    return template.format(request=request, time=format_log_time(minute), **(DEFAULT_FIELDS | fields))


def make_proxied_lines(template):
    """Return three lines for each of eight users, who have four distinct agents."""
    return [
        make_line(
            minute=page_index,
            template=template,
            agent=f"Mozilla/5.{user_index % 4}",
            user=f"203.0.113.{user_index}",
            ipv6=f"2001:db8::{user_index + 1}",
            edge=f"198.51.100.{(user_index * 3 + page_index) % 17}",
            upstream=f"10.0.0.{(user_index + page_index) % 3}:8080",
        )
        for user_index in range(8)
        for page_index in range(3)
    ]


def get_roles(events):
    return [events.roles.get(event_name) for event_name in events.table.sort("time")["event"]]


def get_user_addresses(events):
    return events.table["user"].str.split("#").list.first()


@pytest.fixture
def read_log(tmp_path):
    return partial(write_and_read_log, tmp_path)


@pytest.mark.parametrize(
    ("client_field", "fields_after_time", "trailing_fields"),
    [
        ("{edge}", "", ' "{user}"'),
        ("10.0.0.9", "", ' "{user}, {edge}"'),
        ("10.0.0.9", "", ' "192.168.1.5, {user}:50123"'),
        ("{edge}", "", ' 0.04 "{upstream}" "shop.test" xff="{user}"'),
        ("{edge}", "", " {upstream} {user}"),
        ("{edge}", " {user}", ""),
        ("{edge}", ' "{user}"', ""),
        ("{user} {edge}", "", ""),
        ("{edge} ({user})", "", ""),
        ('"{user}, {edge}" 10.0.0.9', "", ""),
        ("{user}", "", ' "{upstream}"'),
        ("{user}", "", ' "198.51.100.1"'),
        ("{user}", "", ' "{edge}"'),
        ("{user}", "", ' "-"'),
    ],
)
def test_user_address_is_detected_at_any_position(read_log, client_field, fields_after_time, trailing_fields):
    template = COMBINED_TEMPLATE.replace("{client}", client_field).replace("]", "]" + fields_after_time)
    events = read_log(*make_proxied_lines(template + trailing_fields))
    assert sorted(get_user_addresses(events)) == [f"203.0.113.{index}" for index in range(8) for _ in range(3)]


def test_forwarded_address_may_be_ipv6_or_missing(read_log):
    template = COMBINED_TEMPLATE + ' "{ipv6}"'
    events = read_log(*make_proxied_lines(template), make_line(template=template, ipv6="-"))
    assert set(get_user_addresses(events)) == {"192.0.2.1", *(f"2001:db8::{index + 1}" for index in range(8))}


def test_upstream_address_is_not_used_as_user_address(read_log):
    events = read_log(*make_proxied_lines(COMBINED_TEMPLATE + ' "{upstream}"'))
    assert events.table["user"].n_unique() == 4


def test_read_plan_selects_forwarded_address_in_single_line_log(read_log):
    lines = make_proxied_lines(COMBINED_TEMPLATE + ' "{user}"')
    plan = read_log(*lines).plan
    assert read_log(lines[0], **plan).table["user"].item().startswith("203.0.113.0#")


def test_legacy_read_plan_keeps_automated_requests_and_client_address(read_log):
    fields = {column: [column] for column in ("user", "time", "event", "item", "category", "source")}
    legacy_schema = {"format": "access-log", "fields": fields, "attributes": {"source": "text"}}
    redirect_line = make_line("GET /checkout/success", status=302)
    automated_lines = [make_line("HEAD /"), make_line("GET /api/stock"), redirect_line, redirect_line]
    events = read_log(*make_proxied_lines(COMBINED_TEMPLATE + ' "{user}"'), *automated_lines, learned=legacy_schema)
    assert len(events.table) == 28
    assert events.table["user"].str.starts_with("192.0.2.1#").all()
    assert read_log(*automated_lines, **events.plan).table.height == 4


@pytest.mark.parametrize(
    ("original_text", "replacement_text"),
    [
        ("] ", "] 1015 "),
        ("] ", '] "shop.test" '),
        (" {status}", " 0.004 {status}"),
        (" 512 ", ' 512 "shop.test" '),
        ('" "{agent}', '" "de-DE" "{agent}'),
        (" +0000", ".000 +0000"),
        ("{time} +0000", "2025-03-14T10:00:00+01:00"),
    ],
)
def test_extra_fields_and_time_formats_do_not_change_events(read_log, original_text, replacement_text):
    template = COMBINED_TEMPLATE.replace(original_text, replacement_text)
    field_overrides = [{"referrer": "https://www.google.com/"}, {"status": 404, "agent": "Mozilla/5.1"}]
    actual = read_log(*(make_line(template=template, **fields) for fields in field_overrides))
    expected = read_log(*(make_line(**fields) for fields in field_overrides))
    assert actual.table.equals(expected.table)


def test_time_without_offset_uses_timezone_option(read_log):
    line = make_line(template=COMBINED_TEMPLATE.replace(" +0000", ""))
    assert read_log(line).table["time"].item() == START
    assert read_log(line, timezone="Europe/Berlin").table["time"].item() == START - timedelta(hours=1)


@pytest.mark.parametrize(
    ("drop_reason", "automated_requests"),
    [
        ("HEAD, OPTIONS or the like", ["HEAD /checkout/thank-you", "OPTIONS /cart/add"]),
        ("health check", ["GET /healthz", "GET /health_check.php", "GET /actuator/health"]),
        ("background request", ["POST /?wc-ajax=get_refreshed_fragments", "POST /wp-admin/admin-ajax.php"]),
        ("background request", ["GET /customer/section/load/?sections=cart", "GET /widgets/checkout/info"]),
        ("background request", ["GET /api/cart", "POST /graphql", "POST /checkout/heartbeat", "GET /cart.json"]),
        ("background request", ["GET /products/k1?_rsc=1x", "GET /_next/data/b/p.json", "GET /p/k1?prefetch=1"]),
    ],
)
def test_automated_requests_are_dropped_and_counted(read_log, drop_reason, automated_requests):
    page_requests = ["GET /health/vitamins", "GET /brands/ping", "GET /collections/api", "GET /search?q=ajax"]
    events = read_log(*map(make_line, page_requests + automated_requests))
    assert len(events.table) == len(page_requests)
    assert events.dropped_row_counts == {drop_reason: len(automated_requests)}


def test_prefetch_header_and_probe_agent_are_dropped(read_log):
    template = COMBINED_TEMPLATE + ' "{purpose}"'
    events = read_log(
        make_line(template=template, purpose="-"),
        make_line(template=template, purpose="prefetch;prerender"),
        make_line(agent="kube-probe/1.3"),
    )
    assert events.dropped_row_counts == {"background request": 1, "robot": 1}


@pytest.mark.parametrize(
    "request_line",
    [
        "POST /?wc-ajax=add_to_cart",
        "GET /shop/?add-to-cart=17",
        "POST /cart/add.js",
        "POST /wp-admin/admin-ajax.php?action=woocommerce_add_to_cart",
        "POST /wp-json/wc/store/v1/cart/add-item",
        "POST /rest/V1/guest-carts/a1b2/items",
        "POST /api/cart/add",
        "POST /checkout/line-item/add",
        "POST /index.php?route=checkout/cart/add",
    ],
)
def test_scripted_cart_addition_has_cart_role(read_log, request_line):
    assert get_roles(read_log(make_line(request_line))) == ["cart"]


def test_page_rule_overrides_background_request_pattern(read_log):
    site = {"pages": [{"match": "^/api/products/", "event": "product", "role": "view"}]}
    events = read_log(make_line("GET /api/products/7"), make_line("GET /api/stock/7"), site=site)
    assert get_roles(events) == ["view"]


def test_confirmation_paths_are_recognized_in_several_languages():
    purchase_paths = [
        "/kasse/order-received/*",
        "/*/pedido-recibido/*",
        "/fr/confirmation-commande",
        "/checkout/finish",
        "/bestellung/danke",
        "/afrekenen/bestelling-ontvangen/*",
        "/order-confirmation",
    ]
    non_purchase_paths = [
        "/kontakt/danke",
        "/thank-you",
        "/checkout/confirm",
        "/checkout_confirmation.php",
        "/account/orders/*",
    ]
    assert [path for path in purchase_paths + non_purchase_paths if infer_role(path) == "purchase"] == purchase_paths


def test_redirected_confirmation_is_dropped_for_get_but_not_post(read_log):
    events = read_log(
        make_line("GET /checkout/success", status=302),
        make_line("POST /checkout/complete", minute=60, status=302),
    )
    assert events.table["event"].to_list() == ["/checkout/complete"]
    assert events.dropped_row_counts == {"confirmation page that redirected": 1}


def test_confirmation_without_order_id_counts_once_per_session_and_cart(read_log):
    confirmation = "GET /v2/checkout/thank-you"
    request_by_minute = {
        0: confirmation,
        1: "GET /",
        2: confirmation,
        3: "POST /cart/add",
        4: confirmation,
        60: confirmation,
    }
    events = read_log(*(make_line(request, minute) for minute, request in request_by_minute.items()))
    assert get_roles(events) == ["purchase", "view", "cart", "purchase", "purchase"]
    assert events.dropped_row_counts == {"confirmation page reloaded": 1}


@pytest.mark.parametrize(
    "target_template",
    ["/checkout/order-received/{order_id}/?key=secret{minute}", "/checkout/success?t={minute}&order_id={order_id}"],
)
def test_confirmations_are_deduplicated_by_order_id(read_log, target_template):
    order_id_by_minute = {0: 501, 1: 502, 2: 501, 900: 502}
    lines = [
        make_line("GET " + target_template.format(order_id=order_id, minute=minute), minute)
        for minute, order_id in order_id_by_minute.items()
    ]
    events = read_log(*lines)
    assert events.table["time"].sort().to_list() == [START, START + timedelta(minutes=1)]
    assert events.dropped_row_counts == {"order seen again": 2}
    stored_tokens = set(re.findall(r"[a-z]+|\d+", events.table.write_csv()))
    assert not {"secret", "501"} & stored_tokens


def test_sharded_read_infers_same_internal_host_as_in_memory_read(read_log, tmp_path, monkeypatch):
    referrers = ["https://blog.test/"] * 12 + ["https://shop.test/"] * 18
    lines = [make_line(client=f"192.0.2.{index}", referrer=referrer) for index, referrer in enumerate(referrers)]
    expected = read_log(*[lines[0]] * 5, *lines).table
    monkeypatch.setattr(shards, "MAX_IN_MEMORY_ROWS", 5)
    monkeypatch.setattr(shards, "ROWS_PER_SHARD", 5)
    with shards.open_shards(tmp_path / "access.log", {}, ShardConfig()) as event_shards:
        actual = pl.concat(event_shards.map_events(lambda events: events.table, "Reading"))
    assert actual.sort("user").equals(expected.sort("user"))
    assert (actual["source"] == "internal").sum() == 18
