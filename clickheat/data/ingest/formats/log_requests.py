"""Classify the requests in an access log: page views, user actions sent by a script, and automated requests.

>>> requests = ["POST /?wc-ajax=add_to_cart", "POST /?wc-ajax=get_refreshed_fragments", "HEAD /", "GET /a.css"]
>>> table = classify_requests(pl.Series(requests), SiteDescription({}, None), drop_automated_requests=True)
>>> table.select(pl.coalesce("drop_reason", "event")).to_series().to_list()
['/cart/add', 'background request', 'HEAD, OPTIONS or the like', 'not a page']
"""

from collections import Counter

import polars as pl

from clickheat.data.ingest.formats.site import ITEM_PARAMETER_NAMES, SiteDescription
from clickheat.data.ingest.privacy import hash_text
from clickheat.data.ingest.roles import assign_roles

# Keys of `Events.dropped_row_counts`.
NOT_A_PAGE = "not a page"
NON_USER_METHOD = "HEAD, OPTIONS or the like"
HEALTH_CHECK = "health check"
BACKGROUND_REQUEST = "background request"

USER_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")
ACTION_ROLES = ("cart", "wishlist", "login", "review", "purchase")  # user behavior, even if a script sends the request
CART_EVENT_NAME = "/cart/add"  # for an addition to the cart whose path does not have the role "cart"

CART_ADDITION_PATTERN = (
    r"(?i)[?&](add-to-cart=\d|(wc-ajax|action|task)=\w*add[_-]?to[_-]?(cart|basket)|route=checkout(/|%2F)cart(/|%2F|\.)add)"
    r"|^[^?]*/((cart|basket|bag|line-item)/add(-?items?)?|add[_-]?to[_-]?(cart|basket|bag)|Cart-AddProduct)"
    r"(\.\w+)?/?($|\?)|[?&]controller=cart&(.*&)?add=1"
)
# A REST resource for the cart. A request to it is an addition only if its method is POST.
CART_RESOURCE_PATTERN = (
    r"(?i)^[^?]*[/-](carts?|baskets?)(/[^/?]+)?/(line[_-]?)?(items|lines|entries)/?($|\?)|^/api/(v\d/)?(cart|basket)/?$"
)
CART_ITEM_PATTERN = rf"[?&](?:add-to-cart|{ITEM_PARAMETER_NAMES})=([\w.-]{{1,40}})(?:&|$)"
HEALTH_CHECK_PATTERN = (
    r"(?i)^(/[_-]|/actuator|/api)?/_*(health([_-]?check|z)|(live|ready)(z|ness)|(server|nginx)[_-]status)"
    r"_*(\.\w+|/\w*)?($|\?)|^(/[_-]|/actuator|/api)?/_*health(/(live|ready)\w*)?$"
)
# APIs, AJAX endpoints, page fragments and heartbeats. The pattern is matched against the grouped path, in which a
# product or brand named `ping` has been replaced by `*`.
BACKGROUND_PATH_PATTERN = (
    r"^(/[a-z]{2}([_-][a-z]{2})?)?/(api|rest|cdn-cgi|\.well-known|_next|_nuxt|_?esi|_fragment)/"
    r"|/(graphql|(admin-)?ajax|xhr|wp-json|wp-cron|xmlrpc|store-api|socket\.io|section/load|page_cache|fragments?"
    r"|widgets/(checkout|cms|menu|account|search)|mini-?cart|cart/(count|summary)|search/suggest|autocomplete"
    r"|recommendations/products|heartbeat|keep-?alive|ping|poll(ing)?|beacon|g/collect)(\.\w+)?($|/)"
)
# Data files, and the query parameters of scripts and prefetches.
BACKGROUND_TARGET_PATTERN = (
    r"(?i)^[^?]*\.(json|xml|txt)($|\?)|[?&](wc-ajax|rest_route|_rsc|sections|section_id)="
    r"|[?&]((is_?)?ajax|xhr|_*prefetch)(=(1|true))?($|&)"
)
# A confirmation page has its order id in a query parameter, or in path segments after the first.
ORDER_PARAMETER_PATTERN = (
    r"(?i)[?&](?:order(?:[_-]?(?:id|no|nr|number|ref|reference|code|received))?|id_order|oid|increment_id"
    r"|transaction_id)=([^&#]+)"
)
ORDER_SEGMENT_PATTERN = r"(?-u)^\d+$|\d{3}|\d\w{11}|\w{11}\d"
ORDER_HASH_SIZE = 8


def classify_requests(requests: pl.Series, site: SiteDescription, drop_automated_requests: bool) -> pl.DataFrame:
    """Return a row for each request line in `requests`, whose `drop_reason` is null if the request is user behavior.

    The other columns are `request`, `method`, `target`, and those of `SiteDescription.classify_targets`. With
    `drop_automated_requests`, requests that no person made get a `drop_reason` too, and `role` and `order` are added.
    """
    words = requests.str.split_exact(" ", 1).struct
    targets = words[1].fill_null("").str.replace(r"^https?://[^/]*/?", "/")  # a request to a proxy has an absolute URL
    table = site.classify_targets(targets).with_columns(request=requests, method=words[0], target=targets)
    table = table.with_columns(event=pl.when(pl.col("target").str.starts_with("/")).then("event"))
    if not drop_automated_requests:
        return table.with_columns(drop_reason=pl.when(pl.col("event").is_null()).then(pl.lit(NOT_A_PAGE)))

    roles = assign_roles(table["event"].unique().drop_nulls(), site.conversion, site.roles)
    table = table.with_columns(role=pl.col("event").replace_strict(roles, default=None, return_dtype=pl.String))
    table = _relabel_cart_additions(table)
    confirmation_targets = table.filter(role="purchase")["target"].unique()
    order_hashes = _hash_order_ids(confirmation_targets, site)
    return table.with_columns(
        drop_reason=_infer_drop_reason(),
        order=pl.col("target").replace_strict(confirmation_targets, order_hashes, default=None, return_dtype=pl.String),
    )


def count_request_events(request_counts: Counter[str], site: SiteDescription) -> Counter[str]:
    """Return the sum of `request_counts` for each event name. Requests that are not user behavior are omitted."""
    event_counts = Counter[str]()
    if request_counts:
        table = classify_requests(pl.Series(list(request_counts)), site, drop_automated_requests=True)
        for request, event in table.filter(pl.col("drop_reason").is_null()).select("request", "event").rows():
            event_counts[event] += request_counts[request]
    return event_counts


def _infer_drop_reason() -> pl.Expr:
    """Return the first drop reason that applies to a request, or null. User actions and declared pages are kept."""
    target = pl.col("target")
    method = pl.col("method")
    role = pl.col("role")
    is_user_action = (role == "cart") | (role.is_in(ACTION_ROLES) & (method != "GET"))
    has_background_path = pl.col("event").str.contains(BACKGROUND_PATH_PATTERN)
    return (
        pl.when(pl.col("event").is_null())
        .then(pl.lit(NOT_A_PAGE))
        .when(~method.is_in(USER_METHODS))
        .then(pl.lit(NON_USER_METHOD))
        .when(pl.col("is_declared") | is_user_action)
        .then(None)
        .when(target.str.contains(HEALTH_CHECK_PATTERN))
        .then(pl.lit(HEALTH_CHECK))
        .when(has_background_path | target.str.contains(BACKGROUND_TARGET_PATTERN))
        .then(pl.lit(BACKGROUND_REQUEST))
    )


def _relabel_cart_additions(table: pl.DataFrame) -> pl.DataFrame:
    """Set `event`, `role` and `item` of the additions to the cart in `table` that do not yet have the role "cart"."""
    target = pl.col("target")
    is_cart_post = (pl.col("method") == "POST") & target.str.contains(CART_RESOURCE_PATTERN)
    is_cart_addition = target.str.contains(CART_ADDITION_PATTERN) | is_cart_post
    needs_relabeling = is_cart_addition & ~pl.col("is_declared") & pl.col("role").ne_missing("cart")
    return (
        table.with_columns(needs_relabeling=needs_relabeling)
        .with_columns(
            event=pl.when("needs_relabeling").then(pl.lit(CART_EVENT_NAME)).otherwise("event"),
            role=pl.when("needs_relabeling").then(pl.lit("cart")).otherwise("role"),
            item=pl.when("needs_relabeling").then(target.str.extract(CART_ITEM_PATTERN)).otherwise("item"),
        )
        .drop("needs_relabeling")
    )


def _hash_order_ids(targets: pl.Series, site: SiteDescription) -> pl.Series:
    """Return a hash of the order id in each of the confirmation pages `targets`, or null if it has none.

    The id is hashed because it may grant access to the order.
    """
    paths = targets.str.replace(r"[?#;].*", "")
    segments = paths.str.split("/").list.slice(2)
    conversion_segments = (site.conversion or "").split("/")
    is_order_id = pl.element().str.contains(ORDER_SEGMENT_PATTERN) & ~pl.element().is_in(conversion_segments)
    path_ids = segments.list.filter(is_order_id).list.join("/").replace("", None)
    order_ids = targets.str.extract(ORDER_PARAMETER_PATTERN).fill_null(path_ids)
    hashes = [hash_text(order_id, ORDER_HASH_SIZE) if order_id else None for order_id in order_ids]
    return pl.Series(hashes, dtype=pl.String)
