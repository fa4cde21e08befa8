"""Recognize and open fsspec URLs, such as s3://shop/events.

>>> is_url("s3://shop/events"), is_url("exports/2024")
(True, False)
"""

import re
from typing import Any

from clickheat.core.errors import ClickheatError


def is_url(location: object) -> bool:
    """Return whether `location` starts with a URL scheme."""
    return bool(re.match(r"[a-z][a-z0-9]+://", str(location)))


def open_file_system(url: str) -> tuple[Any, str]:
    """Return the fsspec file system of `url`, which may be a local path, and the path within that file system."""
    import fsspec

    try:
        return fsspec.url_to_fs(url)
    except (ImportError, ValueError, OSError) as error:
        raise ClickheatError(f"Cannot reach {url}: {error}") from None
