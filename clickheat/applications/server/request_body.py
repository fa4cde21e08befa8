r"""Read the JSON body of a request. One defective value must not invalidate the other events in the body.

>>> parse_json(rb'["cup \ud83c", "\ud83c\udf75", "\\ud83c"]')
['cup \ufffd', '🍵', '\\ud83c']
"""

import json
import re
import zlib
from typing import Any

from fastapi import Request
from pydantic_core import from_json
from starlette.exceptions import HTTPException

from clickheat.applications.server.parsing import MalformedRequestError

MAX_BODY_BYTES = 1_000_000  # applies both before and after decompression
GZIP_MAGIC = b"\x1f\x8b"
GZIP_WINDOW_BITS = 31  # the zlib setting for data with a gzip header
MAX_INTEGER_DIGITS = 1000  # a longer integer is parsed as a string, because `int` limits its input
# Matches an escaped backslash, a surrogate pair, or (as group 1) an unpaired surrogate.
SURROGATE_PATTERN = re.compile(r"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(\\u[dD][89a-fA-F][0-9a-fA-F]{2})")


async def read_json(request: Request) -> Any:
    """Parse the JSON body of `request`, which may be gzipped. Stop reading as soon as it exceeds MAX_BODY_BYTES."""
    _check_body_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_body_size(len(body))
    try:
        if body.startswith(GZIP_MAGIC):
            decompressor = zlib.decompressobj(wbits=GZIP_WINDOW_BITS)
            body = bytearray(decompressor.decompress(body, MAX_BODY_BYTES + 1))
            _check_body_size(len(body))
        return parse_json(body)
    except (ValueError, RecursionError, zlib.error) as error:
        raise MalformedRequestError("body", f"is not JSON ({error})") from None


def parse_json(body: bytes | bytearray) -> Any:
    """Parse `body`. An unpaired surrogate or invalid UTF-8, as in a truncated emoji, becomes U+FFFD."""
    try:
        return from_json(body)
    except ValueError:
        text = body.decode("utf-8-sig", errors="replace")
        text = SURROGATE_PATTERN.sub(lambda match: "\ufffd" if match[1] else match[0], text)
        return json.loads(text, strict=False, parse_int=_parse_integer)


def _parse_integer(digits: str) -> int | str:
    return int(digits) if len(digits) <= MAX_INTEGER_DIGITS else digits


def _check_body_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        raise HTTPException(413, "body: is over 1 MB. Send fewer events per request.")
