"""Bind the server's socket, and run an ASGI application on it with uvicorn."""

import gc
import socket

import uvicorn
from starlette.types import ASGIApp

from clickheat.applications.server.access_control import is_loopback
from clickheat.core.errors import ClickheatError


def bind_socket(host: str, port: int, token: str | None) -> socket.socket:
    """Return a socket that is bound to `host` and `port` but not yet listening.

    Binding early reports a port that is in use before the slow start-up steps. A non-loopback `host` needs a `token`.
    """
    if not token and not is_loopback(host):
        raise ClickheatError(
            f"--host {host!r} lets other machines read and erase users, so it needs a token. "
            "Set CLICKHEAT_TOKEN, pass --token, or omit --host."
        )
    address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(address_family, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise ClickheatError(
            f"Cannot listen on {host} port {port}: {error}. Choose another --port or --host."
        ) from None
    return listener


def run_app(app: ASGIApp, listener: socket.socket) -> None:
    """Serve `app` on `listener` until the process is interrupted."""
    config = uvicorn.Config(
        app,
        access_log=False,  # request paths contain user ids
        log_level="warning",
        proxy_headers=False,
        ws="none",
        timeout_graceful_shutdown=5,
    )
    gc.freeze()  # otherwise a full garbage collection traverses every imported library and delays requests
    try:
        uvicorn.Server(config).run([listener])
    finally:
        gc.unfreeze()
