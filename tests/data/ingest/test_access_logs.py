"""Reading access logs: users, path grouping, traffic sources and site files."""

import gzip
import json
from datetime import timedelta
from functools import partial

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clickheat import ClickheatError
from clickheat.data.ingest.formats.site import load_site_description
from clickheat.data.ingest.reader import read
from clickheat.data.ingest.roles import infer_role
from tests.data.ingest.access_log_helpers import START, format_log_time, write_and_read_log

SHOP_URL = "https://www.shop.test/"
ROLE_BY_TARGET = {"/products/a1?x=1": "view", "/cart/add": "cart", "/checkout/thank-you/?order=5": "purchase"}
SITE_TOML = """
hosts = ["shop.test"]
staff = ["10.0.0.0/8"]
staff_pages = ["^/office"]

[[pages]]
match = '^/index\\.php\\?book=(?P<item>\\d+)'
event = "book"
role = "view"

[[pages]]
match = 'step=done'
event = "paid"
role = "purchase"

[categories]
audio = [42]
"""


def make_line(
    target="/", minute=0, client="192.0.2.1", agent="Mozilla/5.0", referrer=SHOP_URL, status=200, utc_offset_hours=0
):
    time = f"{format_log_time(minute, utc_offset_hours)} {utc_offset_hours:+03}00"
    return f'{client} - - [{time}] "GET {target} HTTP/1.1" {status} - "{referrer}" "{agent}"'


@pytest.fixture
def read_log(tmp_path):
    return partial(write_and_read_log, tmp_path)


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(
    requests=st.lists(
        st.tuples(
            st.sampled_from(list(ROLE_BY_TARGET)),
            st.integers(0, 5000),
            st.sampled_from(["192.0.2.1", "2001:db8::1"]),
            st.sampled_from(["Mozilla/5.0", r"Mozilla/5.0 \"quoted\"", "Mozilla/5.0 \\\\"]),
        ),
        min_size=1,
        max_size=10,
    ),
    line_template=st.sampled_from(["{}", "shop.test:443 {}", 'shop.test {} "-" 0.04', "{}\r"]),
    utc_offset_hours=st.integers(-11, 12),
)
def test_requests_round_trip_through_rotated_logs(tmp_path_factory, requests, line_template, utc_offset_hours):
    lines = []
    for request_index, request in enumerate(requests):
        line = make_line(*request, utc_offset_hours=utc_offset_hours).replace("order=5", f"order={request_index}")
        lines.append(line_template.format(line) + "\n")
    log_directory = tmp_path_factory.mktemp("logs")
    (log_directory / "access.log.2.gz").write_bytes(gzip.compress("".join(lines[::2]).encode()))
    (log_directory / "access.log").write_bytes("".join(lines[1::2]).encode())

    events = read(log_directory)
    actual = sorted(
        (time, events.roles[event_name]) for time, event_name in events.table.select("time", "event").rows()
    )
    expected = sorted((START + timedelta(minutes=minute), ROLE_BY_TARGET[target]) for target, minute, *_ in requests)
    assert actual == expected
    assert events.table["user"].n_unique() == len({(client, agent) for _, _, client, agent in requests})


def test_lines_other_than_user_page_views_are_dropped_and_counted(read_log):
    events = read_log(
        make_line("/cart/add", status=302),
        make_line("/checkout/thank-you", minute=1, status=500),
        make_line("/logo.PNG?v=2"),
        make_line(agent="Mozilla/5.0 (compatible; Googlebot/2.1)"),
        make_line(client="192.0.2.9"),
        make_line("/admin/orders", client="192.0.2.9"),
        "",
        make_line()[:-4],
    )
    assert events.table["event"].to_list() == ["/cart/add", "failed request"]
    assert events.dropped_row_counts == {"blank row": 1, "not a page": 1, "robot": 1, "staff": 2, "unreadable line": 1}


@pytest.mark.parametrize(
    ("target", "event_name", "role", "item", "category"),
    [
        ("/?a=1", "/", "view", None, None),
        ("/Products/red-shoe/", "/products/*", "view", "red-shoe", None),
        ("/products/shoes/boot.html", "/products/*/*", "view", "boot", None),
        ("/products/77/reviews", "/products/*/reviews", None, "77", None),
        ("/category/toys", "/category/*", "view", None, "toys"),
        ("/product_info.php?products_id=9&osCsid=secret", "/product_info.php", "view", "9", None),
        ("/cart/add?sku=A-1", "/cart/add", "cart", "A-1", None),
        ("/cart/remove", "/cart/remove", None, None, None),
        ("/orders/12/34/ada@example.com/more", "/orders/*/*/*", None, None, None),
        ("/checkout/payment;jsessionid=abc", "/checkout/payment", "checkout", None, None),
        ("/checkout/order-received/501/", "/checkout/order-received/*", "purchase", None, None),
    ],
)
def test_paths_are_grouped_without_site_file(target, event_name, role, item, category):
    pages = load_site_description(None, None).classify_targets(pl.Series([target]))
    assert pages.select("event", "item", "category").row(0) == (event_name, item, category)
    assert infer_role(event_name) == role


@pytest.mark.parametrize("conversion", ["/v2/danke.html", "v2/Danke.html/", "https://shop.test/v2/danke.html"])
def test_conversion_path_is_exempt_from_grouping(read_log, conversion):
    lines = [make_line("/v2/danke.html?id=1"), make_line("/v3/danke.html"), make_line("/checkout/thank-you")]
    events = read_log(*lines, conversion=conversion)
    assert [events.roles.get(event_name) for event_name in events.table["event"]].count("purchase") == 1
    assert events.roles[events.plan["conversion"]] == "purchase"


@pytest.mark.parametrize(
    ("target", "referrer", "expected_source"),
    [
        ("/?gclid=1", "https://www.google.de/", "paid"),
        ("/", "https://www.google.co.uk/search?q=x", "organic"),
        ("/?utm_medium=Email", "-", "newsletter"),
        ("/", "https://mail.google.com/", "newsletter"),
        ("/", "https://l.facebook.com/", "social"),
        ("/", "https://blog.shop.test/post", "internal"),
        ("/", "https://notshop.test/", "other"),
        ("/", "-", "other"),
    ],
)
def test_session_source_is_taken_from_first_request(read_log, target, referrer, expected_source):
    first_session = [make_line(target, referrer=referrer), make_line(minute=30), make_line(minute=31)]
    events = read_log(*first_session, make_line(minute=62, referrer="-"))
    assert events.table["source"].to_list() == [expected_source, expected_source, expected_source, "other"]


def test_site_file_maps_pages_and_is_stored_in_read_plan(read_log, tmp_path):
    site_path = tmp_path / "site.toml"
    site_path.write_text(SITE_TOML)
    lines = [make_line("/index.php?book=42"), make_line("/index.php?step=done", minute=1), make_line(client="10.1.2.3")]
    events = read_log(*lines, make_line("/office", client="192.0.2.9"), site=str(site_path))
    assert events.table.select("event", "item", "category").rows() == [("book", "42", "audio"), ("paid", None, None)]
    assert events.roles == {"book": "view", "paid": "purchase"}
    assert events.dropped_row_counts == {"staff": 2}

    site_path.unlink()
    stored_plan = json.loads(json.dumps(events.plan))
    assert read_log(*lines, **stored_plan).table.equals(events.table)
    assert read(events.table.select("user", "time", "event"), **stored_plan).roles == events.roles


@pytest.mark.parametrize(
    "site_toml",
    ["staff = [", "stuff = []", "staff = 'x'", "staff = ['x']", "[[pages]]\nmatch = '('\nevent = 'a'", "[[pages]]"],
)
def test_invalid_site_file_is_rejected(read_log, tmp_path, site_toml):
    site_path = tmp_path / "site.toml"
    site_path.write_text(site_toml)
    with pytest.raises(ClickheatError, match=r"site\.toml cannot be used"):
        read_log(make_line(), site=str(site_path))


@pytest.mark.parametrize("prefix", ["192.0.2.1 - ada l", "192.0.2.1, 10.0.0.1 - -", "shop.test:80 192.0.2.1 ident -"])
def test_client_address_is_parsed_from_line_prefix_variants(read_log, prefix):
    events = read_log(make_line(), make_line().replace("192.0.2.1 - -", prefix))
    assert events.table["user"].n_unique() == 1


def test_address_shared_by_majority_of_users_gives_proxy_warning(read_log):
    same_address_lines = [make_line(agent=f"Mozilla/5.{index}") for index in range(4)]
    assert "proxy" in read_log(*same_address_lines).warnings[0]
    distinct_address_lines = [make_line(client=f"192.0.2.{index}") for index in range(4)]
    assert not read_log(*distinct_address_lines).warnings


def test_log_without_agent_field_is_rejected(read_log):
    common_format_line = make_line().partition(' - "')[0] + " 5"
    with pytest.raises(ClickheatError, match="not in the NCSA Combined format"):
        read_log(common_format_line)


def test_log_with_only_robots_is_rejected(read_log):
    with pytest.raises(ClickheatError, match="robot: 1"):
        read_log(make_line(agent="Googlebot/2.1"))
