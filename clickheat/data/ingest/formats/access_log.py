"""Read NCSA Combined access logs as page views, each with its user and the traffic source of its session.

`read_page_requests` parses and filters each line on its own. `build_page_views` then applies the rules that need all of
a client's requests. Lines are read in blocks and stored as categoricals, so that an expensive test, such as whether an
agent is a robot, runs once per distinct value.
"""

from collections import Counter
from dataclasses import dataclass

import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.drop_reasons import UNREADABLE_LINE, drop_rows
from clickheat.data.ingest.events import SESSION_TIMEOUT
from clickheat.data.ingest.formats.forwarded_address import ForwardedField
from clickheat.data.ingest.formats.log_lines import parse_lines
from clickheat.data.ingest.formats.log_requests import BACKGROUND_REQUEST, classify_requests
from clickheat.data.ingest.formats.site import SiteDescription
from clickheat.data.ingest.parsing.decisions import ParsingDecisions
from clickheat.data.ingest.privacy import hash_text
from clickheat.data.ingest.robots import is_robot
from clickheat.data.ingest.sources import InputFile, OriginCodes, add_origin_columns, translate_read_errors

COLUMN_DESCRIPTIONS = {
    "user": "client address and agent",
    "time": "request time",
    "event": "path",
    "item": "path",
    "category": "path",
    "source": "referrer and campaign tags of the visit's first page",
}
REDIRECT_STATUSES = (301, 302, 303, 307, 308)
FAILED_REQUEST_EVENT = "failed request"  # for any page with status 4xx or 5xx, so that a failed order is not a purchase
ALWAYS_TOLERATED_UNREADABLE_COUNT = 2  # beyond this, a file is rejected if most of its lines are unreadable
MIN_PROXY_USER_COUNT = 3  # for an address that has most of the users to be reported as a proxy

TRAFFIC_SOURCE_DTYPE = pl.Enum(["paid", "newsletter", "social", "organic", "other", "internal"])
SOCIAL_NETWORKS = "facebook|fb|instagram|twitter|pinterest|tiktok|youtube|linkedin|reddit|snapchat|whatsapp|threads|vk"
# A campaign tag takes precedence over the referrer. In each table, the first matching pattern applies.
CAMPAIGN_TAG_PATTERNS = {
    "paid": r"(gclid|gbraid|wbraid|dclid|msclkid|ttclid)=|utm_medium=(cp[cmav]|ppc|paid|display|banner|retarget)",
    "newsletter": r"utm_(medium|source)=(e[-_]?mail|newsletter)|mc_cid=",
    "social": rf"utm_medium=social|fbclid=|utm_source=({SOCIAL_NETWORKS})\b",
    "organic": r"utm_medium=organic",
}
REFERRER_HOST_PATTERNS = {
    "paid": r"(googleadservices|googlesyndication|doubleclick)\.\w+$",
    "newsletter": r"^(web)?mail\.|^outlook\.|android\.gm$",
    "social": rf"(^|\.)({SOCIAL_NETWORKS})\.[a-z.]{{2,6}}$|^(t\.co|x\.com|lnkd\.in)$",
    "organic": r"(^|\.)(google|bing|duckduckgo|yahoo|yandex|baidu|ecosia|qwant|startpage|naver|brave)\.[a-z.]{2,6}$"
    r"|googlequicksearchbox",
}


@dataclass(frozen=True)
class AccessLogConfig:
    """The settings with which all files of an access log are read."""

    site: SiteDescription
    timezone: str  # of times without an offset
    forwarded_field: ForwardedField | None
    drop_automated_requests: bool  # false for runs of version 0.1.0, which were trained on all requests
    allow_in_app: bool  # false for runs that were trained without some in-app browsers

    @property
    def fields(self) -> dict[str, tuple[str, ...]]:
        """The source field of each column, as it is stored in a read plan."""
        fields: dict[str, tuple[str, ...]] = {column: (column,) for column in COLUMN_DESCRIPTIONS}
        if self.forwarded_field:
            fields["user"] = ("forwarded",)
        return fields

    @property
    def column_descriptions(self) -> dict[str, str]:
        """The source of each column, as `inspect` reports it."""
        descriptions = dict(COLUMN_DESCRIPTIONS)
        if self.forwarded_field:
            descriptions["user"] = "forwarded address, else client address, and agent"
        return descriptions


def read_page_requests(
    files: list[tuple[InputFile, OriginCodes]],
    config: AccessLogConfig,
    dropped_row_counts: Counter[str],
    decisions: ParsingDecisions,
) -> pl.DataFrame:
    """Return a row for each page request that no robot made, with the traffic `source` of that request.

    `files` pairs each file with its origin codes. All other lines are counted in `dropped_row_counts`.
    """
    string_dtype = pl.Categorical(pl.Categories.random())
    extra_part_indices = [config.forwarded_field.part_index] if config.forwarded_field else []
    chunks = []
    for file, origin_codes in files:
        previous_unreadable_count = dropped_row_counts[UNREADABLE_LINE]
        parsed_count = 0
        with translate_read_errors(file):
            for block in file.iter_blocks(dropped_row_counts):
                requests = parse_lines(block, config.timezone, dropped_row_counts, extra_part_indices)
                parsed_count += len(requests)
                page_requests = _select_page_requests(requests, config, string_dtype, dropped_row_counts)
                chunks.append(add_origin_columns(page_requests, origin_codes))
        unreadable_count = dropped_row_counts[UNREADABLE_LINE] - previous_unreadable_count
        is_mostly_unreadable = unreadable_count > max(parsed_count, ALWAYS_TOLERATED_UNREADABLE_COUNT)
        if is_mostly_unreadable or (parsed_count == 0 and len(files) == 1):
            raise ClickheatError(
                f"{file}: {unreadable_count:,} lines are not in the NCSA Combined format, which ends with the referrer "
                "and the user agent. Configure the server to write its 'combined' log format."
            )

    table = pl.concat(chunks, rechunk=True)
    table = drop_rows(table, is_robot(table["agent"], allow_in_app=config.allow_in_app), "robot", dropped_row_counts)
    referrer_source = _classify_referrers(table["referrer_host"], config.site, decisions)
    source = pl.coalesce("tag_source", referrer_source, pl.lit("other", TRAFFIC_SOURCE_DTYPE))
    return table.with_columns(source=source).drop("referrer_host", "tag_source")


def build_page_views(
    table: pl.DataFrame, site: SiteDescription, dropped_row_counts: Counter[str]
) -> tuple[pl.DataFrame, tuple[str, ...]]:
    """Return the page views in `table`, which is a result of `read_page_requests`, and any warnings about them.

    A user is a pair of client address and agent. Each page view gets the `source` of its session's first request.
    Staff requests and reloaded confirmation pages are dropped, and counted in `dropped_row_counts`.
    """
    table = table.cast({"source": TRAFFIC_SOURCE_DTYPE}).cast({pl.String: pl.Categorical(pl.Categories.random())})
    user_code = pl.col("client").to_physical().cast(pl.UInt64) * 2**32 + pl.col("agent").to_physical()
    table = table.with_columns(user_code=user_code)
    table = _drop_staff_requests(table, site, dropped_row_counts)
    table = table.sort("user_code", "time", "source")

    is_user_start = (pl.col("user_code") != pl.col("user_code").shift()).fill_null(True)
    is_after_timeout = pl.col("time").to_physical().diff() > SESSION_TIMEOUT
    table = table.with_columns(is_session_start=is_user_start | is_after_timeout)
    table = table.with_columns(source=pl.when("is_session_start").then("source").forward_fill())
    if "order" in table:
        table = _drop_confirmation_reloads(table, dropped_row_counts)

    user_start_mask = table.select(is_user_start).to_series()
    users = table.select("client", "agent").filter(user_start_mask).cast(pl.String)
    user_indices = user_start_mask.cum_sum() - 1
    page_views = table.select("time", pl.col("event", "item", "category", "source", "^order$").cast(pl.String))
    page_views = page_views.with_columns(user=_format_user_ids(users).gather(user_indices))
    return page_views, _check_for_proxy(users)


def _select_page_requests(
    requests: pl.DataFrame, config: AccessLogConfig, string_dtype: pl.Categorical, dropped_row_counts: Counter[str]
) -> pl.DataFrame:
    """Return the `requests` that are user behavior, with their strings encoded as `string_dtype`."""
    if config.forwarded_field:
        requests = requests.with_columns(config.forwarded_field.resolve_clients(requests))
    table = requests.join(_classify_distinct_requests(requests, config, string_dtype), on="request")
    dropped_row_counts.update(dict(table["drop_reason"].drop_nulls().value_counts().rows()))
    table = table.filter(pl.col("drop_reason").is_null())

    status = pl.col("status")
    is_failed = status >= 400
    order_columns = []
    if config.drop_automated_requests:
        table = drop_rows(table, table["is_prefetch"], BACKGROUND_REQUEST, dropped_row_counts)
        is_purchase = pl.col("role") == "purchase"
        redirect_mask = table.select(is_purchase & pl.col("is_get") & status.is_in(REDIRECT_STATUSES)).to_series()
        table = drop_rows(table, redirect_mask, "confirmation page that redirected", dropped_row_counts)
        is_funnel_step = ~is_failed & pl.col("role").is_in(["cart", "checkout", "purchase"])
        order_columns = [
            pl.when(~is_failed).then("order"),
            pl.when(is_funnel_step).then(is_purchase).alias("is_confirmation"),
        ]
    return table.select(
        pl.col("client", "referrer_host", "agent").cast(string_dtype),
        "time",
        "tag_source",
        pl.when(~is_failed).then(pl.col("item", "category")),
        *order_columns,
        event=pl.when(is_failed).then(pl.lit(FAILED_REQUEST_EVENT, string_dtype)).otherwise("event"),
        is_staff_request=pl.col("is_staff_page") & (status < 300),
    )


def _classify_distinct_requests(
    requests: pl.DataFrame, config: AccessLogConfig, string_dtype: pl.Categorical
) -> pl.DataFrame:
    """Return a row per distinct `request` in `requests`, with its classification and the source of its campaign tag."""
    table = classify_requests(requests["request"].unique(), config.site, config.drop_automated_requests)
    tag_patterns = {source: f"(?i)[?&]({pattern})" for source, pattern in CAMPAIGN_TAG_PATTERNS.items()}
    table = table.with_columns(
        tag_source=_match_traffic_source(pl.col("target"), tag_patterns),
        is_get=pl.col("method") == "GET",
    )
    table = table.drop("target", "method", "is_declared")
    return table.with_columns(pl.col(pl.String).exclude("request").cast(string_dtype))


def _classify_referrers(referrer_hosts: pl.Series, site: SiteDescription, decisions: ParsingDecisions) -> pl.Expr:
    """Return an expression that maps each of `referrer_hosts` to its traffic source, or to null if that is unknown."""
    hostname = pl.col("referrer_host").cast(pl.String).str.to_lowercase().str.extract(r"^([\w.-]+)([?#]|$)")
    hosts = referrer_hosts.drop_nulls().value_counts()
    hosts = hosts.with_columns(hostname=hostname, source=_match_traffic_source(hostname, REFERRER_HOST_PATTERNS))
    internal_conditions = [
        ("." + pl.col("hostname")).str.ends_with(f".{domain.lower()}")
        for domain in _find_internal_domains(hosts, site, decisions)
    ]
    is_internal = pl.any_horizontal(False, *internal_conditions)
    sources = hosts.select(pl.when(is_internal).then(pl.lit("internal", TRAFFIC_SOURCE_DTYPE)).otherwise("source"))
    return pl.col("referrer_host").replace_strict(
        hosts["referrer_host"], sources.to_series(), default=None, return_dtype=TRAFFIC_SOURCE_DTYPE
    )


def _find_internal_domains(hosts: pl.DataFrame, site: SiteDescription, decisions: ParsingDecisions) -> list[str]:
    """Return the shop's domains: those that `site` lists, or else the most frequent of `hosts` that has no `source`."""
    if "hosts" in site.content:
        return site.content["hosts"]
    unclassified_hosts = hosts.filter(pl.col("source").is_null())
    request_counts = unclassified_hosts.group_by(pl.col("hostname").str.strip_prefix("www.")).agg(pl.sum("count"))
    domain = decisions.resolve_decision("host", Counter(dict(request_counts.drop_nulls().rows())))
    return [domain] if domain else []


def _match_traffic_source(text: pl.Expr, patterns: dict[str, str]) -> pl.Expr:
    """Return the first key of `patterns` whose regex matches `text`, or null."""
    return pl.coalesce(
        pl.when(text.str.contains(pattern)).then(pl.lit(source, TRAFFIC_SOURCE_DTYPE))
        for source, pattern in patterns.items()
    )


def _drop_staff_requests(table: pl.DataFrame, site: SiteDescription, dropped_row_counts: Counter[str]) -> pl.DataFrame:
    """Drop all requests of users who were served a staff page, or whose address is in a staff network of `site`."""
    staff_user_codes = table["user_code"].filter(table["is_staff_request"]).unique()
    staff_mask = table["user_code"].is_in(staff_user_codes.implode())
    if site.content.get("staff"):
        addresses = table["client"].unique()
        staff_addresses = addresses.filter([site.is_staff_address(address) for address in addresses])
        staff_mask |= table["client"].is_in(staff_addresses.implode())
    return drop_rows(table, staff_mask, "staff", dropped_row_counts).drop("is_staff_request")


def _drop_confirmation_reloads(table: pl.DataFrame, dropped_row_counts: Counter[str]) -> pl.DataFrame:
    """Drop each confirmation page that has no order id and repeats another in its session.

    A page repeats another if no cart or checkout page is between them. `is_confirmation` is true for a confirmation
    page, false for a cart or checkout page, and null otherwise. Pages with an order id are deduplicated later, as in
    every format. The first page of a sequence of repeats takes the id of a later one if it has none.
    """
    session_index = pl.col("is_session_start").cum_sum()
    funnel_steps = table.select("time", "is_confirmation", "order", "event", session=session_index).with_row_index()
    funnel_steps = funnel_steps.drop_nulls("is_confirmation")
    funnel_steps = funnel_steps.sort("session", "time", "is_confirmation", pl.col("order", "event").cast(pl.String))

    is_same_session = pl.col("session") == pl.col("session").shift()
    is_repeat = (pl.col("is_confirmation").shift() & is_same_session).fill_null(False)
    funnel_steps = funnel_steps.with_columns(is_repeat=is_repeat, sequence=(~is_repeat).cum_sum())
    confirmations = funnel_steps.filter("is_confirmation")

    order_ids = confirmations.select(pl.col("order").backward_fill().over("sequence")).to_series().cast(pl.String)
    table = table.with_columns(table["order"].cast(pl.String).scatter(confirmations["index"], order_ids))
    reload_indices = confirmations.filter(pl.col("is_repeat") & pl.col("order").is_null())["index"]
    reload_mask = pl.repeat(False, len(table), eager=True).scatter(reload_indices, True)
    return drop_rows(table, reload_mask, "confirmation page reloaded", dropped_row_counts)


def _format_user_ids(users: pl.DataFrame) -> pl.Series:
    """Return the id of each of `users`: its `client` address, "#", and a hash of its `agent`."""
    agent_hashes = {agent: hash_text(agent) for agent in users["agent"].unique()}
    return users["client"] + "#" + users["agent"].replace_strict(agent_hashes, return_dtype=pl.String)


def _check_for_proxy(users: pl.DataFrame) -> tuple[str, ...]:
    """Return a warning if most of `users` have the same `client` address."""
    max_user_count = users.select(pl.col("client").unique_counts().max()).item() or 0
    if max_user_count < MIN_PROXY_USER_COUNT or max_user_count * 2 <= len(users):
        return ()
    return (
        f"{max_user_count:,} of {len(users):,} users have the same client address, so it is probably a proxy or load "
        "balancer, and people with the same browser are merged. Configure the server to log the forwarded address.",
    )
