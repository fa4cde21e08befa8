"""Access control. If the server has a token, clients must send it. Otherwise only local clients are allowed."""

import base64
import binascii
import hmac
import ipaddress
import re
from functools import lru_cache

from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

PUBLIC_PATHS = ("/health", "/docs", "/openapi.json")
SEGMENT_PREFIX = "/v1/"  # these endpoints check the token themselves, because it may be in the request body
# Matches the names of the headers that reverse proxies, load balancers, tunnels and CDNs add.
FORWARDING_HEADER_PATTERN = re.compile(
    rb"forward|prox(y|ied)|^(via|cdn-loop|front-end-https|remote-user)$"
    rb"|(client|real|remote|connecting|originating|source|user|true|external)-?(ip|addr)"
    rb"|^(cf|cloudfront|fastly|akamai|fly|ngrok|tailscale)-"
    rb"|^x-(original|envoy|azure|amzn|amz-cf|appengine|vercel|nf|arr|akamai|varnish|cloud-trace)"
    rb"|^x-(host$|(url-)?scheme|real-|remote-|rewrite-url|request-start|auth-request|goog-(authenticated|iap))"
)


class AccessControlMiddleware:
    """ASGI middleware that rejects unauthorized requests with status 401 or 403."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self.app = app
        self.token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = self._check_request(scope) or self.app
        await handler(scope, receive, send)

    def _check_request(self, scope: Scope) -> JSONResponse | None:
        """Return an error response if the request in `scope` is not allowed."""
        if scope["type"] != "http" or scope["path"] in PUBLIC_PATHS:
            return None
        if self.token:
            is_allowed = scope["path"].startswith(SEGMENT_PREFIX) or has_token(scope, self.token)
            return None if is_allowed else make_unauthorized_response()
        for name, value in scope["headers"]:
            # A proxy on this machine connects from loopback, although its client may be anywhere.
            if _is_forwarding_header(name):
                message = f"Forwarded requests (header {name.decode()}) need a token. Serve with CLICKHEAT_TOKEN set."
                return make_error_response(403, message)
            # This check stops web pages that are open in a local browser from calling the server.
            if name in (b"host", b"origin") and not _is_loopback_header(value):
                return make_error_response(403, "Requests whose Host or Origin header is not loopback need a token.")
        return None


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def has_token(scope: Scope, token: str, write_key: object = None) -> bool:
    """Return whether `token` is in the Authorization header of `scope`, or equals `write_key` from the body."""
    authorization = dict(scope["headers"]).get(b"authorization", b"")
    candidates = [_parse_authorization(authorization)]
    if isinstance(write_key, str):
        candidates.append(write_key.encode())
    return any(hmac.compare_digest(candidate, token.encode()) for candidate in candidates)


def make_error_response(
    status_code: int, message: str, headers: dict[str, str] | None = None, **extra_fields: object
) -> JSONResponse:
    """Return a JSON error with `code` and `message`, the fields that Segment's client libraries display."""
    return JSONResponse({"code": status_code, "message": message, **extra_fields}, status_code, headers)


def make_unauthorized_response() -> JSONResponse:
    """Return the 401 response for a missing or incorrect token."""
    message = "Send the server's token as `Authorization: Bearer TOKEN`, or as Segment's write key."
    return make_error_response(401, message, {"WWW-Authenticate": "Bearer"})


def _parse_authorization(header: bytes) -> bytes:
    """Return the Bearer token in `header`, or its Basic user name, which is where Segment sends the write key."""
    scheme, _, credentials = header.partition(b" ")
    if scheme.lower() == b"bearer":
        return credentials.strip()
    if scheme.lower() != b"basic":
        return b""
    try:
        return base64.b64decode(credentials).removesuffix(b":")
    except binascii.Error:
        return b""


@lru_cache(64)
def _is_forwarding_header(name: bytes) -> bool:
    return FORWARDING_HEADER_PATTERN.search(name.lower().replace(b"_", b"-")) is not None


@lru_cache(64)
def _is_loopback_header(value: bytes) -> bool:
    """Return whether `value`, a Host or Origin header, names a loopback host."""
    authority = value.decode("latin-1").rpartition("//")[2]
    is_ipv6 = authority.startswith("[")
    host = authority[1:].partition("]")[0] if is_ipv6 else authority.partition(":")[0]
    return is_loopback(host)
