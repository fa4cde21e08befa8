"""Write simulated events as a web server access log, adding requests for assets, by a crawler and by staff."""

from pathlib import Path

import numpy as np
import polars as pl

from clickheat.core.files import OutputPath, write_file_atomically
from clickheat.data.simulator.catalog import CATEGORIES

SHOP_URL = "https://shop.example.com/"
USER_AGENT_BY_DEVICE = {
    "mobile": "Mozilla/5.0 (Linux; Android 14) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/122 Mobile Safari/537.36",
    "tablet": "Mozilla/5.0 (iPad; CPU OS 17_3 like Mac OS X) AppleWebKit/605.1.15 (KHTML, like Gecko) Safari/604.1",
    "desktop": "Mozilla/5.0 (Windows NT 10.0; Win64; x64; rv:123.0) Gecko/20100101 Firefox/123.0",
}
CRAWLER_USER_AGENT = "Mozilla/5.0 (compatible; bingbot/2.0; +http://www.bing.com/bingbot.htm)"
CRAWLER_ADDRESS = "198.51.100.7"
STAFF_ADDRESS = "192.0.2.1"
REFERRER_BY_SOURCE = {
    "organic": "https://www.google.com/",
    "paid": "https://www.google.com/",
    "social": "https://t.co/",
}
QUERY_BY_SOURCE = {"paid": "?utm_source=google&utm_medium=cpc", "newsletter": "?utm_source=weekly&utm_medium=email"}
ROWS_PER_CHUNK = 500_000


def write_access_log(events: pl.DataFrame, path: str | Path | OutputPath, seed: int = 0) -> None:
    """Write `events`, a result of `simulate_events`, to `path` in the NCSA Combined format.

    A purchase is a request for `/checkout/thank-you`. `seed` determines the other paths and the added requests.
    """
    rng = np.random.default_rng([seed, 3])
    previous_time = pl.col("time").shift().over("user", order_by="time")
    follows_inactivity = (pl.col("time") - previous_time > pl.duration(minutes=30)).fill_null(True)
    is_page_request = pl.col("event") != "email_open"  # which is logged as a request for a tracking pixel
    events = events.with_columns(
        is_landing=is_page_request & (follows_inactivity | (pl.col("event") == "email_click")),
        random_value=rng.random(len(events), np.float32),
    )
    with write_file_atomically(path) as temporary_path, temporary_path.open("wb") as stream:
        for chunk in events.iter_slices(ROWS_PER_CHUNK):
            requests = _add_extra_requests(_convert_to_requests(chunk))
            _format_lines(requests).write_csv(stream, include_header=False, quote_style="never")


def _convert_to_requests(events: pl.DataFrame) -> pl.DataFrame:
    """Return one request for each of `events`. A landing request has the campaign tags and referrer of its source."""
    is_landing = pl.col("is_landing")
    source = pl.col("source")
    query = pl.when(is_landing).then(source.replace_strict(QUERY_BY_SOURCE, default="")).otherwise(pl.lit(""))
    external_referrer = source.replace_strict(REFERRER_BY_SOURCE, default="-")
    user_number = pl.col("user").str.slice(1).cast(pl.Int64)
    return events.with_row_index().select(
        "index",
        "time",
        "event",
        "random_value",
        client=pl.format("10.{}.{}.{}", user_number // 65536 % 256, user_number // 256 % 256, user_number % 256),
        request=_build_method_and_path() + query,
        referrer=pl.when(is_landing).then(external_referrer).otherwise(pl.lit(SHOP_URL)),
        agent=pl.col("device").replace_strict(USER_AGENT_BY_DEVICE),
    )


def _build_method_and_path() -> pl.Expr:
    """Return an expression for the HTTP method and path of an event. A `pageload` requests a random page."""
    event = pl.col("event")
    random_value = pl.col("random_value")
    random_category = pl.lit(pl.Series(CATEGORIES)).gather((random_value * 1000).cast(pl.Int32) % len(CATEGORIES))
    request_by_event = {
        "product_view": pl.format("GET /collections/{}/products/{}", "category", "item"),
        "add_to_cart": pl.format("POST /cart/add?sku={}", "item"),
        "wishlist": pl.format("POST /wishlist/add?sku={}", "item"),
        "checkout": pl.lit("GET /checkout"),
        "purchase": pl.lit("GET /checkout/thank-you"),
        "email_open": pl.lit("GET /mail/open.gif"),
    }
    return pl.coalesce(
        *(pl.when(event == event_name).then(request) for event_name, request in request_by_event.items()),
        pl.when((random_value < 0.3) | (event == "email_click")).then(pl.lit("GET /")),
        pl.when(random_value < 0.8).then("GET /collections/" + random_category),
        pl.when((random_value < 0.97) | pl.col("is_landing")).then(pl.lit("GET /search")),
        pl.lit("POST /account/login"),
    )


def _add_extra_requests(requests: pl.DataFrame) -> pl.DataFrame:
    """Insert logins, style sheet requests, crawler requests and staff requests into `requests`."""
    event = pl.col("event")
    random_value = pl.col("random_value")

    def copy_requests(condition: pl.Expr, **overrides: str) -> pl.DataFrame:
        return requests.filter(condition).with_columns(**{name: pl.lit(text) for name, text in overrides.items()})

    logins = copy_requests((event == "checkout") & (random_value < 0.6), request="POST /account/login")
    assets = copy_requests(pl.col("referrer") != SHOP_URL, request="GET /assets/shop.css", referrer=SHOP_URL)
    crawler_requests = copy_requests(
        (event == "product_view") & (random_value < 0.05),
        client=CRAWLER_ADDRESS,
        referrer="-",
        agent=CRAWLER_USER_AGENT,
    )
    staff_requests = copy_requests(
        (event == "purchase") & (random_value < 0.2), client=STAFF_ADDRESS, request="GET /admin/orders"
    )
    # The sort is stable, so a login precedes its checkout and the other copies follow their originals.
    all_requests = pl.concat([logins, requests, assets, crawler_requests, staff_requests])
    return all_requests.sort("index", maintain_order=True)


def _format_lines(requests: pl.DataFrame) -> pl.DataFrame:
    timestamp = pl.col("time").dt.to_string("%d/%b/%Y:%H:%M:%S")
    status_code = pl.when(pl.col("request").str.starts_with("POST")).then(302).otherwise(200)
    response_bytes = (pl.col("random_value") * 30_000).cast(pl.Int32) + 500
    line_template = '{} - - [{} +0000] "{} HTTP/1.1" {} {} "{}" "{}"'
    return requests.select(
        pl.format(line_template, "client", timestamp, "request", status_code, response_bytes, "referrer", "agent")
    )
