"""Detect server logs that are not in the Combined format, so that the error message can name their format.

>>> detect_text_log_format("#Version: 1.0\\n#Fields: date time x-edge-location")
"CloudFront's log format"
"""

import re
from collections.abc import Sequence

from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.parsing.fields import find_name

HEAD_SEARCH_LENGTH = 3000
_ISO_TIME_PATTERN = r"\d{4}-\d\d-\d\dT[\d:.]+Z?"
# Patterns for the start of a text log, in order of precedence.
HEAD_PATTERN_BY_FORMAT = {
    "CloudFront's log format": r"(#.*\n)*#Fields:.*x-edge-",
    "the W3C extended log format of IIS": r"#Software: Microsoft",
    "the W3C extended log format": r"(#.*\n)*#Fields: ",
    "the log format of IIS": r"[\da-f.:]+, \S+, [\d/]+, [\d:]+, W3SVC",
    "an AWS load balancer's log format": rf"([a-z2]+ ([\d.]+ )?)?{_ISO_TIME_PATTERN} \S+ (\S+ )?\S+:\d+ ",
    "Amazon S3's log format": r"[\da-f]{64} \S+ \[\d\d/",
    "HAProxy's log format": r".*:\d+ \[\d\d/\w{3}/[\d:.]+\] \S+ \S+/\S+ [\d/+-]+ ",
    "Envoy's log format": rf'\[{_ISO_TIME_PATTERN}\] "[A-Z]+ ',
    "the Heroku router's log format": r".*\bat=\w+ .*method=[A-Z]+ path=",
    "Squid's log format": r"\d{10}\.\d{3} +\d+ \S+ [A-Z_]+/\d{3} ",
}
_HTTP_REQUEST_PATTERN = re.compile(r"[^{\n]*\b(GET|POST|HEAD) \S+ HTTP/\d")
# The columns that identify a log in JSON or CSV.
COLUMNS_BY_FORMAT = {
    "Cloudflare's log format": ("ClientIP", "EdgeStartTimestamp"),
    "CloudFront's log format": ("c-ip", "x-edge-*"),
    "the W3C extended log format": ("c-ip", "cs-uri*"),
    "Google Cloud's log format": ("httpRequest",),
    "Azure's log format": ("resourceId", "operationName", "properties"),
    "Caddy's log format": ("logger", "request", "resp_headers"),
    "Traefik's log format": ("ClientHost", "RequestPath"),
    "a structured nginx or Apache log format": ("remote_addr", "request*"),
}


def detect_text_log_format(head: str) -> str | None:
    """Return the name of the unsupported log format that `head` starts with, or None."""
    start = head[:HEAD_SEARCH_LENGTH].lstrip()
    return next((name for name, pattern in HEAD_PATTERN_BY_FORMAT.items() if re.match(pattern, start)), None)


def detect_structured_log_format(columns: Sequence[str]) -> str | None:
    """Return the name of the JSON or CSV log format that has `columns`, or None."""
    for format_name, required_columns in COLUMNS_BY_FORMAT.items():
        if all(find_name(columns, required_column) for required_column in required_columns):
            return format_name
    return None


def starts_with_http_request(head: str) -> bool:
    """Return whether the first line of `head` contains an HTTP request line outside a JSON object."""
    return bool(_HTTP_REQUEST_PATTERN.match(head[:HEAD_SEARCH_LENGTH]))


def make_log_format_error(origin: str, format_name: str) -> ClickheatError:
    """Return the error for a log in `format_name`. It quotes no content, because log lines contain IP addresses."""
    return ClickheatError(
        f"{origin} is in {format_name}, and clickheat reads access logs in the NCSA Combined format only. "
        "Configure the web server to write the 'combined' log format, or convert the log to it."
    )
