"""Declarative definitions of the export formats: how each is detected, and which fields provide which column.

Field paths use the syntax of `parsing.fields`. If a column has multiple paths, each row takes the first non-null
value. To support another format, add a `Vendor` to `_VENDOR_LIST`.

>>> VENDORS["segment"].fields["user"]
('anonymousId',)
"""

from dataclasses import dataclass, field, replace
from typing import Self

from clickheat.data.ingest.parsing.decisions import ParsingDecisions

type FieldPaths = tuple[str, ...]  # alternative paths of one value, in order of precedence

# Fields that only the cleaning rules use. They are not part of `Events`.
CLEANING_FIELDS = ("order", "agent", "sender")
# Fields that only contribute to `value`. Their prefix leaves the names `quantity` and `currency` to attributes.
QUANTITY_FIELD = "value_quantity"
CURRENCY_FIELD = "value_currency"
AMOUNT_DETAIL_FIELDS = (QUANTITY_FIELD, CURRENCY_FIELD)
RECEIVED_TIME_FIELD = "received_time_ms"
DEFAULT_EVENT_NAME = "event"  # of every row of a generic table without an event column

# Events that vendors write after a session has expired and date back to its end. They would leak the future.
BACKDATED_EVENTS = (
    *("session_end", "$session_end", "sessionend", "session_ended", "session_concluded", "$ae_session"),
    *("end_session", "[amplitude]_end_session", "users.behaviors.app.sessionend", "screen_end"),
)
# Events in which an SDK reports on itself. A server may send them long after a visit.
TELEMETRY_EVENTS = (
    *("$feature_flag_called", "$web_vitals", "$exception", "$snapshot", "$performance_event", "$$heatmap"),
    *("$mp_session_record", "$experiment_started", "$exposure", "[experiment]_exposure", "[experiment]_assignment"),
    *("[amplitude]_web_vitals", "[amplitude]_network_request", "[amplitude]_replay_captured"),
)


@dataclass(frozen=True, kw_only=True)
class Vendor:
    """The definition of one export format.

    `fields` maps output columns to field paths. It has `user`, `time` and `event`, optionally `item`, `value`,
    `category` and the default attributes, and optionally these inputs of the cleaning rules:

    - `account`: the id after login. A row without `user` is assigned to the latest user with the same account.
    - `stand_in`: the fallback id of a row that cannot be assigned to a user.
    - `previous_id`: the user or account id for which an alias call makes `account` another name.
    - `key`: the vendor's event id. Rows that are equal in `key` and in every `key_*` field are redeliveries.
    - `order`: the order id, by which purchases are deduplicated.
    - `agent`: the user agent, which identifies robots.
    - `sender`: the platform or tracking library, which identifies server-side rows.
    - `AMOUNT_DETAIL_FIELDS`: the quantity and the currency. `amount_fields` ranks the paths of `value` by their names.
    - `RECEIVED_TIME_FIELD`: the UTC epoch at which the vendor received the event, if `time` may be a local epoch.
    """

    name: str
    fields: dict[str, FieldPaths]

    # Format detection.
    signature: FieldPaths  # fields that must all be present; `a|b` matches either
    hint_fields: FieldPaths = ()  # if any is present, the user field of `signature` may be absent
    forbidden_columns: tuple[str, ...] = ()
    allowed_columns: tuple[str, ...] = ()  # if not empty, no other column may be present

    # The zone of times without an offset. "UTC" is fixed by the vendor; any other zone is a default for --timezone.
    timezone: str | None = None
    ignored_events: tuple[str, ...] = ()  # normalized names of events that are not user behaviour
    backdated_events: tuple[str, ...] = BACKDATED_EVENTS
    telemetry_events: tuple[str, ...] = TELEMETRY_EVENTS
    has_order_lines: bool = False  # whether an order usually has one row per item
    # Alternative names of each column whose presence means that events are flattened to one row per value.
    flattening_columns: tuple[FieldPaths, ...] = ()
    event_by_table_name: dict[str, str] = field(default_factory=dict)  # for tables without an event column
    constant_event: str | None = None  # the event of every row: from `event_by_table_name`, or `DEFAULT_EVENT_NAME`
    rare_columns: tuple[str, ...] = ()  # candidates for `*` in a path, which the first lines of JSON may not contain
    event_by_code: dict[str, str] = field(default_factory=dict)
    event_list_field: str | None = None  # a list of events, which is exploded to rows with a one-element list
    # Overrides `fields` if product views list multiple items, so that the first item does not identify the product.
    item_fallback: dict[str, FieldPaths] = field(default_factory=dict)

    @property
    def field_paths(self) -> list[str]:
        """The distinct paths in `fields` and `item_fallback`."""
        path_groups = [*self.fields.values(), *self.item_fallback.values()]
        return list(dict.fromkeys(path for paths in path_groups for path in paths))

    @property
    def has_unnamed_events(self) -> bool:
        """Whether neither a column nor the name of the table provides the event names."""
        return self.constant_event == DEFAULT_EVENT_NAME

    def apply_decisions(self, decisions: ParsingDecisions) -> Self:
        """Return the vendor with its final fields, which include `item_fallback` if `decisions` requires it."""
        fields = dict(self.fields)
        if decisions.get_decision("items") == "untrusted":
            fields |= self.item_fallback
        fields.pop("second_item", None)  # only needed to make that decision
        return replace(self, fields=fields)

    def resolve_timezone(self, timezone: str | None) -> str:
        """Return the zone of times without an offset, where `timezone` is the value of --timezone."""
        if self.timezone == "UTC":
            return "UTC"
        return timezone or self.timezone or "UTC"


def _make_single_path_fields(**path_by_column: str) -> dict[str, FieldPaths]:
    return {column: (path,) for column, path in path_by_column.items()}


def _prefix_paths(parent: str, *names: str) -> FieldPaths:
    return tuple(f"{parent}.{name}" if parent else name for name in names)


def _make_ecommerce_fields(*parents: str) -> dict[str, FieldPaths]:
    """Return the fields for custom properties under `parents`, named as in Segment or GA4. "" is the top level."""
    item_names = ("product_id", "productId", "item_id", "itemId", "sku", "products[0].product_id", "products[0].sku")
    names_by_column = {
        "item": (*item_names, "items[0].item_id"),
        "value": ("total", "revenue", "$revenue", "price", "value"),
        QUANTITY_FIELD: ("quantity",),
        CURRENCY_FIELD: ("currency",),
        "category": ("category", "products[0].category"),
        "order": ("order_id", "orderId", "transaction_id"),
    }
    return {
        column: tuple(path for parent in parents for path in _prefix_paths(parent, *names))
        for column, names in names_by_column.items()
    }


def _list_mixpanel_columns(name: str) -> FieldPaths:
    """Return the columns in which Mixpanel's pipelines, Fivetran and Stitch store the property `$name`."""
    return name, f"mp_{name}", f"mp_reserved_{name}", f"properties.${name}"


def _make_amplitude_fields() -> dict[str, FieldPaths]:
    """Return the fields for custom properties, and for those that Amplitude's `revenue()` sends."""
    fields = _make_ecommerce_fields("event_properties")
    names = {"item": "$productId", "value": "$price", QUANTITY_FIELD: "$quantity", CURRENCY_FIELD: "$currency"}
    return fields | {column: (*fields[column], f"event_properties.{name}") for column, name in names.items()}


_GA4_REVENUE_PATHS = (
    *_prefix_paths("ecommerce", "purchase_revenue_in_usd", "purchase_revenue"),
    *("purchase_revenue_in_usd", "purchase_revenue", "event_value_in_usd if event_name=in_app_purchase"),
)
_GA4_SOURCE_PATH = "event_params[key=source].value.string_value"
_ECOMMERCE_ACTION_CONDITION = " if event_name=snowplow_ecommerce_action"
_PRODUCT_ENTITIES = ("contexts.data[schema~/product/].data", "contexts_*_ecommerce_product_*[0]")
_TRANSACTION_ENTITIES = ("contexts.data[schema~/transaction/].data", "contexts_*_ecommerce_transaction_*[0]")
_APP_SESSION_ENTITIES = ("contexts.data[schema~/client_session/].data", "contexts_*_client_session_*[0]")
_MIXPANEL_EVENT_COLUMNS = ("mp_event_name", "event_name", "event", "name")
_SNOWPLOW_NAMESPACE = "com_snowplowanalytics_snowplow"
_SHOPIFY_VARIANT_PATHS = _prefix_paths(
    "data", "productVariant", "cartLine.merchandise", "checkout.lineItems[0].variant"
)
_SHOPIFY_MONEY_PATHS = _prefix_paths(
    "data", "checkout.totalPrice", "productVariant.price", "cartLine.merchandise.price"
)

_VENDOR_LIST = [
    Vendor(
        name="ga4",
        signature=("user_pseudo_id", "event_timestamp"),
        hint_fields=("event_params", "ecommerce", "privacy_info", "stream_id", "event_bundle_sequence_id"),
        fields={
            "user": ("user_pseudo_id",),
            "account": ("user_id",),
            "time": ("event_timestamp",),
            "event": ("event_name",),
            "item": ("items[0].item_id", "item_id", "items_item_id"),
            "second_item": ("items[1].item_id",),
            "value": (*_GA4_REVENUE_PATHS, "items[0].price_in_usd", "items[0].price", "price_in_usd", "price"),
            QUANTITY_FIELD: ("items[0].quantity", "quantity"),
            CURRENCY_FIELD: ("event_params[key=currency].value.string_value", "currency"),
            "category": ("items[0].item_category", "item_category"),
            "device": ("device.category",),
            "source": ("traffic_source.medium",),
            "country": ("geo.country",),
            # Only the presence of the source is read, because its value leaks the label in Google's public sample.
            # A new user's self-referrals are rewritten to their first source in 84% of the sessions that reach a
            # checkout and in 11% of the others, which inflates the skill of a model by 0.05.
            "referred": (f"'yes' if {_GA4_SOURCE_PATH}", "'yes' if collected_traffic_source.manual_source"),
            "engagement": ("event_params[key=engagement_time_msec].value.int_value", "engagement_time_msec"),
            "order": ("ecommerce.transaction_id",),
        },
        timezone="UTC",
        flattening_columns=(
            (
                "key",
                "param_key",
                "params_key",
                "param_name",
                "parameter",
                "event_param_key",
                "event_params_key",
                "ep_key",
            ),
            ("item_id", "items_item_id", "item_name", "items_item_name"),
        ),
        item_fallback={
            "item": ("event_params[key=page_title].value.string_value", "page_title"),
            "value": _GA4_REVENUE_PATHS,
            "category": (),
        },
    ),
    Vendor(
        name="segment",
        signature=("messageId", "type"),
        fields={
            "user": ("anonymousId",),
            "account": ("userId",),
            "previous_id": ("previousId if type=alias",),
            "time": ("timestamp",),
            "event": ("event if type=track", "type"),
            **_make_ecommerce_fields("properties"),
            "device": ("context.device.type",),
            "source": ("context.campaign.medium",),
            "country": ("context.location.country",),
            "key": ("messageId",),
            "agent": ("context.userAgent",),
            "sender": ("context.library.name",),
        },
        timezone="UTC",
        ignored_events=("identify", "group", "alias"),
    ),
    Vendor(
        name="segment-warehouse",
        signature=("anonymous_id", "received_at"),
        hint_fields=("event_text", "original_timestamp", "context_library_name", "uuid_ts", "previous_id"),
        fields={
            "user": ("anonymous_id",),
            "account": ("user_id",),
            "previous_id": ("previous_id",),
            "time": ("timestamp",),
            "event": ("event", "event_text", "'page' if path", "'page' if url", "'screen' if name"),
            "item": ("product_id", "sku", "products[0].product_id"),
            "value": ("total", "revenue", "price"),
            QUANTITY_FIELD: ("quantity",),
            CURRENCY_FIELD: ("currency",),
            "category": ("category",),
            "device": ("context_device_type",),
            "source": ("context_campaign_medium",),
            "country": ("context_location_country",),
            "key": ("id",),
            "agent": ("context_user_agent",),
            "sender": ("context_library_name",),
        },
        timezone="UTC",
        ignored_events=("identify", "group", "alias"),
        event_by_table_name={
            "pages": "page",
            "screens": "screen",
            "identifies": "identify",
            "groups": "group",
            "aliases": "alias",
        },
    ),
    Vendor(
        name="snowplow",
        signature=("collector_tstamp", "domain_userid"),
        hint_fields=("event_id", "derived_tstamp"),
        fields={
            "user": (
                "domain_userid",
                *(f"{session}.{name}" for session in _APP_SESSION_ENTITIES for name in ("userId", "user_id")),
            ),
            "account": ("user_id",),
            "time": ("derived_tstamp", "collector_tstamp"),
            "event": (
                "se_action if event=struct",
                f"unstruct_event_*_ecommerce_action_*.type{_ECOMMERCE_ACTION_CONDITION}",
                f"unstruct_event_*_ecommerce_action_*type{_ECOMMERCE_ACTION_CONDITION}",
                f"unstruct_event.data.data.type{_ECOMMERCE_ACTION_CONDITION}",
                "event_name",
                "event",
            ),
            "item": (*(f"{product}.id" for product in _PRODUCT_ENTITIES), "ti_sku"),
            "value": (
                *(f"{transaction}.revenue" for transaction in _TRANSACTION_ENTITIES),
                "tr_total_base",
                "tr_total",
                *(f"{product}.price" for product in _PRODUCT_ENTITIES),
            ),
            QUANTITY_FIELD: tuple(f"{product}.quantity" for product in _PRODUCT_ENTITIES),
            CURRENCY_FIELD: (
                "base_currency if tr_total_base",
                "tr_currency",
                *(f"{entity}.currency" for entity in (*_TRANSACTION_ENTITIES, *_PRODUCT_ENTITIES)),
            ),
            "category": tuple(f"{product}.category" for product in _PRODUCT_ENTITIES),
            "device": ("dvce_type",),
            "source": ("mkt_medium", "refr_medium"),
            "country": ("geo_country",),
            "key": ("event_id",),
            "key_fingerprint": ("event_fingerprint",),
            "key_user": ("domain_userid",),
            "key_event": ("event_name",),
            "order": (*(f"{transaction}.transaction_id" for transaction in _TRANSACTION_ENTITIES), "tr_orderid"),
            "agent": ("useragent",),
            "sender": ("platform",),
        },
        timezone="UTC",
        ignored_events=("page_ping", "transaction_item"),
        rare_columns=(
            f"unstruct_event_{_SNOWPLOW_NAMESPACE}_ecommerce_snowplow_ecommerce_action_1",
            *(
                f"contexts_{_SNOWPLOW_NAMESPACE}_{name}_1"
                for name in ("ecommerce_product", "ecommerce_transaction", "client_session")
            ),
        ),
    ),
    Vendor(
        name="amplitude",
        signature=("amplitude_id", "event_type", "event_time"),
        fields={
            "user": ("device_id",),
            "account": ("user_id",),
            "stand_in": ("amplitude_id",),
            "time": ("event_time",),
            "event": ("event_type",),
            **_make_amplitude_fields(),
            "device": ("device_family",),
            "country": ("country",),
            "key": ("$insert_id", "uuid"),
            "agent": ("event_properties.user_agent",),
            "sender": ("library",),
        },
        timezone="UTC",
        ignored_events=("$identify", "$groupidentify"),
    ),
    Vendor(
        name="mixpanel",
        signature=("event", "properties.distinct_id", "properties.time"),
        fields={
            "user": ("properties.$device_id",),
            "account": ("properties.$user_id",),
            "stand_in": ("properties.distinct_id",),
            "time": ("properties.time",),
            RECEIVED_TIME_FIELD: ("properties.mp_processing_time_ms",),
            "event": ("event",),
            **_make_ecommerce_fields("properties"),
            "device": ("properties.$os",),
            "source": ("properties.utm_medium",),
            "country": ("properties.mp_country_code",),
            "key": ("properties.$insert_id",),
            "key_event": ("event",),
            "key_user": ("properties.distinct_id",),
            "key_time": ("properties.time",),
            "agent": _prefix_paths("properties", "$user_agent", "user_agent"),
            "sender": ("properties.mp_lib",),
        },
        timezone="UTC",
        ignored_events=("$identify", "$create_alias", "$merge"),
    ),
    Vendor(
        name="mixpanel-warehouse",
        signature=(
            "distinct_id",
            "time",
            "|".join(
                (
                    *_list_mixpanel_columns("insert_id"),
                    "mp_lib",
                    "mp_event_name",
                    "mp_country_code",
                    "mp_processing_time_ms",
                )
            ),
        ),
        fields={
            "user": _list_mixpanel_columns("device_id"),
            "account": _list_mixpanel_columns("user_id"),
            "stand_in": ("distinct_id",),
            "time": ("time",),
            "event": _MIXPANEL_EVENT_COLUMNS,
            **_make_ecommerce_fields("properties", ""),
            "device": _list_mixpanel_columns("os"),
            "source": ("utm_medium", "properties.utm_medium"),
            "country": ("mp_country_code", "properties.mp_country_code"),
            "key": _list_mixpanel_columns("insert_id"),
            "key_event": _MIXPANEL_EVENT_COLUMNS,
            "key_user": ("distinct_id",),
            "key_time": ("time",),
            "agent": _list_mixpanel_columns("user_agent"),
            "sender": ("mp_lib", "properties.mp_lib"),
        },
        timezone="UTC",
        ignored_events=("$identify", "$create_alias", "$merge"),
    ),
    Vendor(
        name="posthog",
        signature=("uuid", "distinct_id", "event", "properties"),
        fields={
            "user": ("properties.$device_id", "person_id", "distinct_id"),
            "account": ("properties.$user_id",),
            "stand_in": ("distinct_id",),
            "time": ("timestamp",),
            "event": ("event",),
            **_make_ecommerce_fields("properties"),
            "device": ("properties.$device_type",),
            "source": ("properties.utm_medium",),
            "country": ("properties.$geoip_country_code",),
            "key": ("uuid",),
            "agent": _prefix_paths("properties", "$raw_user_agent", "$user_agent"),
            "sender": ("properties.$lib",),
        },
        timezone="UTC",
        ignored_events=("$identify", "$set", "$groupidentify", "$create_alias"),
    ),
    Vendor(
        name="shopify",
        signature=("clientId", "name", "timestamp"),
        forbidden_columns=("event", "event_name", "event_type"),
        fields={
            "user": ("clientId",),
            "account": ("data.checkout.order.customer.id",),
            "time": ("timestamp",),
            "event": ("name",),
            "item": tuple(f"{variant}.product.id" for variant in _SHOPIFY_VARIANT_PATHS),
            "value": tuple(f"{money}.amount" for money in _SHOPIFY_MONEY_PATHS),
            CURRENCY_FIELD: (
                *(f"{money}.currencyCode" for money in _SHOPIFY_MONEY_PATHS),
                "data.checkout.currencyCode",
            ),
            "category": tuple(f"{variant}.product.type" for variant in _SHOPIFY_VARIANT_PATHS),
            "key": ("id",),
            "order": _prefix_paths("data.checkout", "order.id", "token"),
            "agent": ("context.navigator.userAgent",),
        },
    ),
    Vendor(
        name="retailrocket",
        signature=("timestamp", "visitorid", "event", "itemid"),
        allowed_columns=("timestamp", "visitorid", "event", "itemid", "transactionid"),
        fields=_make_single_path_fields(
            user="visitorid", time="timestamp", event="event", item="itemid", order="transactionid"
        ),
        has_order_lines=True,
    ),
    Vendor(
        name="taobao",
        signature=("user_id", "item_id", "category_id", "behavior_type", "timestamp"),
        fields=_make_single_path_fields(
            user="user_id", time="timestamp", event="behavior_type", item="item_id", category="category_id"
        ),
        has_order_lines=True,
    ),
    Vendor(
        name="rees46",
        signature=("event_time", "event_type", "product_id", "user_id", "user_session"),
        fields=_make_single_path_fields(
            user="user_id", time="event_time", event="event_type", item="product_id", value="price"
        )
        | {"category": ("category_code", "category_id")},
        has_order_lines=True,
    ),
    Vendor(
        name="otto",
        signature=("session", "events[0].aid"),
        fields=_make_single_path_fields(
            user="session", time="events[0].ts", event="events[0].type", item="events[0].aid"
        ),
        event_list_field="events",
    ),
    Vendor(
        name="jdata",
        signature=("user_id", "sku_id", "time", "model_id", "type"),
        fields=_make_single_path_fields(user="user_id", time="time", event="type", item="sku_id", category="cate"),
        timezone="Asia/Shanghai",
        event_by_code={"1": "view", "2": "cart", "3": "remove_from_cart", "4": "order", "5": "wishlist", "6": "clicks"},
    ),
]
VENDORS = {vendor.name: vendor for vendor in _VENDOR_LIST}

# The format of any other table. Unlike in a vendor format, only the first existing column of each list is read,
# except for `value`.
# Ids that exist before login take precedence.
_ACCOUNT_ID_COLUMNS = ("user_id", "customer_id", "account_id", "member_id")
APP_ID_COLUMNS = (
    "device_id",
    "app_instance_id",
    "installation_id",
    "install_id",
    "idfv",
)  # if no user id is set
USER_ID_COLUMNS = (
    "user",
    "anonymous_id",
    "visitor_id",
    "visitor",
    "user_pseudo_id",
    "cookie_id",
    "client_id",
    "device_id",
)
GENERIC_TABLE = Vendor(
    name="table",
    signature=(),
    fields={
        "user": (
            *USER_ID_COLUMNS,
            *_ACCOUNT_ID_COLUMNS,
            "distinct_id",
            "uid",
            "customer",
            "shopper_id",
            "user_name",
            *APP_ID_COLUMNS,
        ),
        "account": ("account", *_ACCOUNT_ID_COLUMNS, "customer", "distinct_id"),
        "time": (
            *("timestamp", "event_time", "event_timestamp", "datetime", "event_datetime", "time", "ts", "action_time"),
            *("occurred_at", "created_at", "timestamp_ms", "timestamp_utc", "time_utc", "event_date", "date"),
        ),
        "event": (
            *("event", "event_name", "event_type", "action", "action_type", "behavior_type", "behaviour_type"),
            *("behavior", "behaviour", "activity", "interaction", "type"),
        ),
        "item": ("item", "item_id", "product_id", "sku", "sku_id", "product", "article_id", "aid"),
        "value": ("value", "price", "revenue", "amount", "item_price", "product_price", "order_value", "total"),
        QUANTITY_FIELD: (
            *("quantity", "qty", "item_quantity", "product_quantity", "line_quantity", "line_item_quantity"),
            *("order_quantity", "quantity_ordered", "qty_ordered", "item_qty", "units"),
            *("quantity_purchased", "purchase_quantity", "ordered_quantity", "quantity_sold", "qty_sold", "units_sold"),
            *("product_qty", "line_qty", "order_qty", "unit_count", "num_units"),
        ),
        CURRENCY_FIELD: (
            *("currency", "currency_code", "order_currency", "order_currency_code", "transaction_currency"),
            *("price_currency", "currency_iso", "iso_currency_code", "local_currency", "ccy"),
            *("revenue_currency", "amount_currency", "value_currency", "total_currency", "purchase_currency"),
            *("payment_currency", "billing_currency", "checkout_currency", "presentment_currency", "item_currency"),
            *("product_currency", "currency_id", "currency_name", "currency_symbol", "curr", "cur"),
        ),
        "category": ("category", "category_id", "item_category", "product_category", "category_code"),
        "device": ("device", "device_type", "device_category"),
        "source": ("source", "traffic_source", "channel", "utm_medium", "medium", "utm_source"),
        "country": ("country", "country_code", "geo_country"),
        "browser": ("browser",),
        "os": ("os", "operating_system"),
        "order": ("order_id", "transaction_id", "order_number", "order_no", "order_ref", "purchase_id", "order"),
        "agent": ("user_agent", "http_user_agent", "user_agent_string", "ua", "agent"),
        "sender": ("platform", "library"),
    },
    has_order_lines=True,
)

# The attributes that are read without --attributes. Each is known at the time of the event, so it cannot leak.
SAFE_ATTRIBUTES = ("device", "source", "country", "browser", "os")
VENDOR_ATTRIBUTES = ("referred", "engagement")  # not read from a generic table, where their meaning is unknown
DEFAULT_ATTRIBUTES = (*SAFE_ATTRIBUTES, *VENDOR_ATTRIBUTES)

# The column names of formats whose files have no header.
TAOBAO_HEADER = VENDORS["taobao"].signature
TAOBAO_EVENTS = ("pv", "cart", "fav", "buy")
_SNOWPLOW_FIELD_COUNT = 131  # in the enriched TSV format
_SNOWPLOW_NAME_BY_INDEX = {
    1: "platform",
    3: "collector_tstamp",
    5: "event",
    6: "event_id",
    12: "user_id",
    15: "domain_userid",
    18: "geo_country",
    35: "page_urlpath",
    44: "refr_medium",
    47: "mkt_medium",
    52: "contexts",
    54: "se_action",
    58: "unstruct_event",
    59: "tr_orderid",
    61: "tr_total",
    68: "ti_sku",
    77: "useragent",
    101: "dvce_type",
    108: "tr_currency",
    109: "tr_total_base",
    114: "base_currency",
    124: "derived_tstamp",
    126: "event_name",
    129: "event_fingerprint",
}
SNOWPLOW_HEADER = tuple(_SNOWPLOW_NAME_BY_INDEX.get(index, f"field_{index}") for index in range(_SNOWPLOW_FIELD_COUNT))
