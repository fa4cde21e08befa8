"""Map a shop's URLs to events, items and categories: by the rules in its site file, or else by default patterns.

>>> site = load_site_description(None, "/done")
>>> site.classify_targets(pl.Series(["/collections/toys/products/42?ref=x", "/done/17"])).rows()
[('/collections/*/products/*', '42', 'toys', False, False), ('/done', None, None, False, True)]
"""

import ipaddress
import re
import string
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.roles import ROLES

SITE_KEY_TYPES = {"hosts": list, "staff": list, "staff_pages": list, "pages": list, "categories": dict}
REQUIRED_PAGE_KEYS = {"match", "event"}
ALLOWED_PAGE_KEYS = REQUIRED_PAGE_KEYS | {"role", "category"}

DEFAULT_STAFF_PAGE_PATTERNS = [
    r"^/(admin|administrator)/.",
    r"^/wp-admin/($|\?|(index|edit|post|admin|plugins|options-\w+)\.php)",
]
STATIC_ASSET_PATTERN = (
    r"(?i)\.(css|m?js|map|png|jpe?g|gif|svgz?|webp|avif|bmp|tiff?|ico|cur|woff2?|ttf|otf|eot|wasm|webmanifest"
    r"|mp[34]|webm|ogg|swf)$"
)

# Regex alternations of the path segments that are followed by the id of a product, a category, or any resource.
PRODUCT_SEGMENTS = "products?|p|items?|dp"
CATEGORY_SEGMENTS = "collections|categor(?:y|ies)|product-category|c"
COLLECTION_SEGMENTS = f"{PRODUCT_SEGMENTS}|{CATEGORY_SEGMENTS}|blogs?|tags?|brands?|search|users?|profiles?"
# A segment that identifies one resource: it contains a digit, an @ or a percent escape, or is a long slug.
ID_SEGMENT_PATTERN = r"(?:[^/]*[\d@%][^/]*|[^/]{25,}|[^/-]+(?:-[^/-]+){3,})"
MAX_SEGMENT_COUNT = 4  # of a grouped path

REVIEWED_ITEM_PATTERN = f"(?i)/(?:{PRODUCT_SEGMENTS})/([^/]+)/reviews?(?:/|$)"
ITEM_PATH_PATTERN = rf"(?i)/(?:{PRODUCT_SEGMENTS})/(?:[^/]+/)?([^/]+?)(?:\.html?)?(?:/reviews?(?:/.*)?)?$"
ITEM_PARAMETER_NAMES = "sku|products?_id|item_id"
ITEM_PARAMETER_PATTERN = rf"[?&](?:{ITEM_PARAMETER_NAMES})=([\w.-]{{1,40}})(?:&|$)"
CATEGORY_PATH_PATTERN = f"(?i)/(?:{CATEGORY_SEGMENTS})/([^/]+)"


@dataclass(frozen=True)
class SiteDescription:
    """The content of a `--site` file, and the value of `--conversion`."""

    content: dict[str, Any]  # the parsed TOML; empty if there is no site file
    conversion: str | None  # a path, or the `event` of one of the page rules

    @property
    def page_rules(self) -> list[dict[str, str]]:
        """The `[[pages]]` entries. The first one that matches a request applies."""
        return self.content.get("pages", [])

    @property
    def roles(self) -> dict[str, str]:
        """The role of each event name for which the page rules declare one."""
        return {rule["event"]: rule["role"] for rule in self.page_rules if "role" in rule}

    def is_staff_address(self, address: str) -> bool:
        """Return whether the IP address `address` is in one of the `staff` networks."""
        try:
            ip_address = ipaddress.ip_address(address)
        except ValueError:
            return False
        networks = (ipaddress.ip_network(network, strict=False) for network in self.content.get("staff", []))
        return any(ip_address in network for network in networks)

    def classify_targets(self, targets: pl.Series) -> pl.DataFrame:
        """Return `event`, `item`, `category`, `is_staff_page` and `is_declared` for each of the request `targets`.

        `event` is null for a static asset. `is_declared` is true if a page rule or `conversion` matches the target.
        """
        target = pl.col("target")
        path = pl.col("path")
        default_event = pl.when(~path.str.contains(STATIC_ASSET_PATTERN)).then(group_paths(path))
        event = self._apply_page_rules("event", default_event)
        declared_conditions = [target.str.contains(rule["match"]) for rule in self.page_rules]
        if self.conversion and self.conversion.startswith("/"):
            is_conversion = path.str.contains(_build_conversion_pattern(self.conversion)) & event.is_not_null()
            event = pl.when(is_conversion).then(pl.lit(self.conversion)).otherwise(event)
            declared_conditions.append(is_conversion)

        default_item = pl.coalesce(
            path.str.extract(REVIEWED_ITEM_PATTERN),
            path.str.extract(ITEM_PATH_PATTERN),
            target.str.extract(ITEM_PARAMETER_PATTERN),
        )
        item = self._apply_page_rules("item", default_item)
        category = self._apply_page_rules("category", path.str.extract(CATEGORY_PATH_PATTERN))
        if category_by_item := self._get_category_by_item():
            category = pl.coalesce(item.replace_strict(category_by_item, default=None), category)

        staff_patterns = self.content.get("staff_pages", DEFAULT_STAFF_PAGE_PATTERNS)
        staff_conditions = [target.str.contains(pattern) for pattern in staff_patterns]
        return (
            targets.to_frame("target")
            .lazy()
            .with_columns(path=_extract_path(target))
            .select(
                event=event,
                item=item,
                category=category,
                # `any_horizontal` needs at least one column, and the lists of conditions can be empty.
                is_staff_page=pl.any_horizontal(target.is_null(), *staff_conditions),
                is_declared=pl.any_horizontal(target.is_null(), *declared_conditions),
            )
            .collect()
        )

    def _apply_page_rules(self, field_name: str, default: pl.Expr) -> pl.Expr:
        """Return the value of `field_name` from the first page rule that matches the target, or else `default`.

        A capture group named `field_name` in the rule's pattern takes precedence over the rule's key of that name.
        """
        target = pl.col("target")
        value = default
        for rule in reversed(self.page_rules):
            if re.search(rf"\(\?P?<{field_name}>", rule["match"]):
                rule_value = target.str.extract_groups(rule["match"]).struct.field(field_name)
            else:
                rule_value = pl.lit(rule.get(field_name), pl.String)
            value = pl.when(target.str.contains(rule["match"])).then(rule_value).otherwise(value)
        return value

    def _get_category_by_item(self) -> dict[str, str]:
        items_by_category = self.content.get("categories", {})
        return {str(item_id): category for category, item_ids in items_by_category.items() for item_id in item_ids}


def group_paths(path: pl.Expr) -> pl.Expr:
    """Return `path` in lower case, with `*` for each id segment, and truncated to `MAX_SEGMENT_COUNT` segments.

    The result depends only on the path, so it is the same in every file and shard.
    """
    # Each segment gets its own pair of slashes, so that the matches of adjacent segments do not overlap.
    segments = (path.str.to_lowercase() + "/").str.replace_all("/", "//", literal=True)
    segments = segments.str.replace_all(f"/({COLLECTION_SEGMENTS})//[^/]+/", "/$1//*/")
    segments = segments.str.replace_all(f"/{ID_SEGMENT_PATTERN}/", "/*/")
    # The second segment after a product segment is an id too, unless it starts with "re", as "reviews" does.
    segments = segments.str.replace(f"/({PRODUCT_SEGMENTS})//\\*//(?:[^r/][^/]*|r[^e/][^/]*)/", "/$1//*//*/")
    grouped_path = segments.str.replace_all("/+", "/").str.extract(f"^((?:/[^/]+){{1,{MAX_SEGMENT_COUNT}}})")
    return grouped_path.fill_null("/")


def load_site_description(site: str | Path | dict[str, Any] | None, conversion: str | None) -> SiteDescription:
    """Load and validate `site`, which is the path of a site file, the content stored in a run, or None.

    `conversion` is normalized to a path, unless it is the `event` of a page rule.
    """
    try:
        content = _read_site_content(site)
        _validate_site_content(content)
    except (OSError, ValueError, pl.exceptions.PolarsError) as error:
        origin = "The site description" if isinstance(site, dict) else site
        first_paragraph = str(error).split("\n\n")[0]
        cause = getattr(error, "strerror", None) or " ".join(first_paragraph.split())
        message = f"{origin} cannot be used for --site: {cause}. See docs/inputs.md for an example."
        raise ClickheatError(message) from None
    declared_events = [rule["event"] for rule in content.get("pages", [])]
    if conversion and conversion not in declared_events:
        conversion = _normalize_conversion_path(conversion)
    return SiteDescription(content, conversion)


def _extract_path(target: pl.Expr) -> pl.Expr:
    """Return `target` without its query, fragment, path parameters, repeated slashes and trailing slash."""
    return target.str.replace(r"[?#;].*", "").str.replace_all("//+", "/").str.replace(r"(.)/$", "$1")


def _normalize_conversion_path(conversion: str) -> str:
    if "?" in conversion:
        raise ClickheatError(
            "--conversion takes a path without a query string. If only the query identifies the purchase page, "
            'declare that page in a --site file with role = "purchase".'
        )
    path = re.sub(r"^https?://[^/]*", "", conversion.strip())
    return "/" + path.strip("/")


def _build_conversion_pattern(conversion_path: str) -> str:
    """Return a regex for `conversion_path`, in which `*` matches one segment. Id segments may follow the path."""
    encoded_path = quote(conversion_path, safe=string.punctuation)
    path_pattern = "[^/]+".join(map(pl.escape_regex, encoded_path.split("*")))
    return f"(?i)^{path_pattern}(/{ID_SEGMENT_PATTERN})*$"


def _read_site_content(site: str | Path | dict[str, Any] | None) -> dict[str, Any]:
    if isinstance(site, dict):
        return site
    if not site:
        return {}
    return tomllib.loads(Path(site).read_text("utf-8-sig"))


def _validate_site_content(content: dict[str, Any]) -> None:
    """Raise `ValueError` if `content` has an invalid key or value, or `PolarsError` if it has an invalid regex."""
    for key, value in content.items():
        if key not in SITE_KEY_TYPES:
            raise ValueError(f"{key!r} is not one of {', '.join(SITE_KEY_TYPES)}")
        if not isinstance(value, SITE_KEY_TYPES[key]):
            type_name = "list" if SITE_KEY_TYPES[key] is list else "table"
            raise ValueError(f"{key} must be a {type_name}")

    page_rules = content.get("pages", [])
    for rule in page_rules:
        if not isinstance(rule, dict) or not REQUIRED_PAGE_KEYS <= rule.keys() <= ALLOWED_PAGE_KEYS:
            raise ValueError("each [[pages]] entry must have match and event, and may have role and category")
        if "role" in rule and rule["role"] not in ROLES:
            raise ValueError(f"role {rule['role']!r} is not one of {', '.join(ROLES)}")

    string_values = [value for key in ("hosts", "staff", "staff_pages") for value in content.get(key, [])]
    string_values += [value for rule in page_rules for value in rule.values()]
    if not all(isinstance(value, str) and value for value in string_values):
        raise ValueError("hosts, addresses, patterns and names must be non-empty quoted strings")
    if not all(isinstance(item_ids, list) for item_ids in content.get("categories", {}).values()):
        raise ValueError("each entry of [categories] must be a list of item ids")

    for network in content.get("staff", []):
        ipaddress.ip_network(network, strict=False)
    for pattern in [*content.get("staff_pages", []), *(rule["match"] for rule in page_rules)]:
        pl.Series([""]).str.contains(pattern)  # Polars' regex syntax differs from that of `re`
