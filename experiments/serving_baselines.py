"""A server with the two baseline endpoints of serving.py, which parse an event but do not store or score it."""

from datetime import datetime

from fastapi import FastAPI, Request
from pydantic import BaseModel

import clickheat
from clickheat.applications.server.access_control import AccessControlMiddleware
from clickheat.applications.server.app import make_json_response, read_json
from clickheat.applications.server.listener import bind_socket, run_app
from clickheat.applications.server.parsing import EventParser

CONSTANT_RESPONSE = {"probability": 0.5, "tier": "low"}


class TutorialEvent(BaseModel):
    """The request body of the `/tutorial` endpoint."""

    user: str
    time: datetime
    event: str
    item: str | None = None
    value: float | None = None


def serve_baselines(run_directory: str, host: str, port: int) -> None:
    """Serve the baseline endpoints on `host` and `port` until the process is interrupted.

    `/events` uses clickheat's middleware and the parser of the run in `run_directory`. `/tutorial` parses the body with
    a pydantic parameter, as in FastAPI's tutorial.
    """
    parser = EventParser(clickheat.load(run_directory))
    app = FastAPI()
    app.add_middleware(AccessControlMiddleware, token=None)

    @app.post("/events")
    async def parse_with_clickheat(request: Request):
        parser.parse_events([await read_json(request)], "")
        return make_json_response(CONSTANT_RESPONSE)

    @app.post("/tutorial")
    async def parse_with_pydantic(event: TutorialEvent):
        return CONSTANT_RESPONSE

    run_app(app, bind_socket(host, port, None))
