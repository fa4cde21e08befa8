"""Helpers that write access logs for the tests."""

from datetime import UTC, datetime, timedelta, timezone

from clickheat.data.ingest.reader import read

START = datetime(2025, 3, 14, 9, tzinfo=UTC)


def format_log_time(minute, utc_offset_hours=0):
    """Return the local time `minute` minutes after `START` in the Combined format, without the UTC offset."""
    time = (START + timedelta(minutes=minute)).astimezone(timezone(timedelta(hours=utc_offset_hours)))
    return f"{time:%d/Mar/%Y:%H:%M:%S}"


def write_and_read_log(directory, *lines, **options):
    """Write `lines` to `access.log` in `directory`, and return the events that `read` gives with `options`."""
    path = directory / "access.log"
    path.write_text("\n".join(lines) + "\n")
    return read(path, **options)
