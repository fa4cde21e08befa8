"""Parse and format durations, which are integers in microseconds.

>>> parse_duration("7d") == 7 * DAY
True
>>> format_duration(90 * MINUTE)
'90m'
"""

import re

from clickheat.core.errors import ClickheatError

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
UNITS = {"w": 7 * DAY, "d": DAY, "h": HOUR, "m": MINUTE, "s": SECOND}
MAX_DURATION = 3650 * DAY


def parse_duration(text: str) -> int:
    """Parse `text` such as `30s`, `5m`, `1h`, `7d` or `2w`. A number without a unit is in days."""
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhdw]?)", str(text).strip().lower())
    duration = round(float(match[1]) * UNITS[match[2] or "d"]) if match else 0
    if not SECOND <= duration <= MAX_DURATION:
        raise ClickheatError(f"{text!r} is not a length of time from 1s to 3650d. Write it like 5m, 12h or 7d.")
    return duration


def format_duration(duration: int) -> str:
    """Format `duration` in the largest unit, up to days, that divides it."""
    exact_units = (unit for unit in "dhm" if duration and duration % UNITS[unit] == 0)
    unit = next(exact_units, "s")
    return f"{duration / UNITS[unit]:g}{unit}"
