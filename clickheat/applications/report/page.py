"""Render self-contained HTML pages from the Jinja templates in `templates/`.

Every interpolated value is HTML-escaped, and IP addresses in it are redacted. E-mail addresses are already removed on
ingestion. A template embeds a matplotlib figure with `<img src="{{ figure | encode_data_uri }}" alt="...">`.

>>> "&lt;b&gt;" in TEMPLATES.get_template("base.html").render(title="<b>")
True
"""

import math
import re
from pathlib import Path
from typing import Any

import jinja2

from clickheat.applications.report.style import encode_data_uri
from clickheat.core.files import write_file_atomically
from clickheat.data.ingest.privacy import IP_ADDRESS_PATTERN


def format_number(value: float | None, format_spec: str = ",", placeholder: str = "–") -> str:
    """Format `value` with `format_spec`, or return `placeholder` if it is None or NaN.

    >>> format_number(0.0412, ".1%"), format_number(None)
    ('4.1%', '–')
    """
    if value is None or math.isnan(value):
        return placeholder
    return format(value, format_spec)


def format_estimate(value: float) -> str:
    """Format `value` with two significant digits and no exponent.

    >>> format_estimate(2384.2), format_estimate(31.4), format_estimate(0.62)
    ('2,400', '31', '0.62')
    """
    rounded_value = float(f"{value:.2g}")
    return f"{rounded_value:,.12g}"


def _redact_ip_addresses(value: object) -> object:
    """Redact a plain string. Macros return `Markup`, a subclass of `str` whose values are already redacted."""
    if type(value) is str:
        return re.sub(IP_ADDRESS_PATTERN, "[address]", value)
    return value


TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("clickheat.applications.report"),
    autoescape=True,
    finalize=_redact_ip_addresses,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters |= {
    "encode_data_uri": encode_data_uri,
    "format_number": format_number,
    "format_estimate": format_estimate,
}


def write_page(template_name: str, path: str | Path, /, **context: Any) -> None:
    """Render a template with the variables in `context`, and write it to `path` atomically.

    Every page extends `base.html`, which requires the variable `title` and defines the blocks `header` and `body`.
    """
    with write_file_atomically(path) as temporary_path:
        html = TEMPLATES.get_template(template_name).render(context)
        temporary_path.write_text(html, encoding="utf-8")
