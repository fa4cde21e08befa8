"""The HTTP endpoints. Each handler's docstring is its description on the OpenAPI page."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.security import HTTPBearer
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from clickheat.applications.server.access_control import (
    SEGMENT_PREFIX,
    AccessControlMiddleware,
    has_token,
    make_error_response,
    make_unauthorized_response,
)
from clickheat.applications.server.erasure import ALL_ID_KINDS, AmbiguousIdError, IncompleteErasureError
from clickheat.applications.server.parsing import EventParser, MalformedRequestError
from clickheat.applications.server.request_body import read_json
from clickheat.applications.server.scorer import MomentScore, Score
from clickheat.applications.server.segment_api import CALL_TYPE_BY_PATH, SegmentCallParser
from clickheat.applications.server.service import ScoringService
from clickheat.data.timeline.days import to_datetime

MAX_REPORTED_ERRORS = 2500  # Segment's limit on the number of calls in a batch


# The class name is part of the OpenAPI schema. So is each route's `name`, as the prefix of its operation id.
class Visitor(MomentScore):
    """A visitor's score at `time`, and their number of stored `events`."""

    user: str
    events: int


def create_app(service: ScoringService, token: str | None = None) -> FastAPI:
    """Create the ASGI application for `service`. If `token` is given, clients must send it."""

    @asynccontextmanager
    async def run_expiry_task(_: FastAPI) -> AsyncIterator[None]:
        expiry_task = asyncio.create_task(service.run_expiry_loop())
        yield
        expiry_task.cancel()

    app = FastAPI(
        title="clickheat",
        summary="Live purchase probabilities.",
        version=version("clickheat"),
        lifespan=run_expiry_task,
        redoc_url=None,
        dependencies=[Depends(HTTPBearer(auto_error=False))] if token else None,  # adds the Authorize button to /docs
    )
    app.add_middleware(AccessControlMiddleware, token=token)
    for error_type in (MalformedRequestError, HTTPException, sqlite3.Error, ClientDisconnect):
        app.add_exception_handler(error_type, _handle_error)
    parser = EventParser(service.scorer.run)
    _add_scoring_routes(app, service, parser)
    _add_user_routes(app, service, parser)
    _add_health_route(app, service)
    _add_segment_routes(app, service, token)
    return app


def _add_scoring_routes(app: FastAPI, service: ScoringService, parser: EventParser) -> None:
    event_list_schema = {"type": "array", "items": parser.json_schema}
    history_schema = {
        "type": "object",
        "properties": {"events": event_list_schema, "at": {"type": "string"}},
        "required": ["events"],
    }

    @app.post(
        "/events",
        name="events",
        response_model=Score | list[Score],
        openapi_extra=_describe_body(parser.json_schema, event_list_schema),
    )
    async def post_events(request: Request) -> Response:
        """Store an event, and score its visitor at the event's time. A list is stored atomically and returns a list."""
        body = await read_json(request)
        if isinstance(body, list):
            scores = await service.submit_events(parser.parse_events(body, "[{}]"))
            return make_json_response(scores)
        (score,) = await service.submit_events(parser.parse_events([body], ""))
        return make_json_response(score)

    @app.post(
        "/score",
        name="score",
        response_model=MomentScore,
        openapi_extra=_describe_body(event_list_schema, history_schema),
    )
    async def score_history(request: Request) -> Response:
        """Score one visitor's complete history at the time `at`, with the default of `GET /visitors`. Store nothing."""
        body = await read_json(request)
        if not isinstance(body, dict):
            body = {"events": body}
        defaults = {"user": body.get("user", "visitor")}
        records = [defaults | record if isinstance(record, dict) else record for record in _get_list(body, "events")]
        events = parser.parse_events(records, "events[{}]")
        for index, event in enumerate(events):
            if event.user != events[0].user:
                reason = "differs from the first event's user, but all events must belong to one visitor"
                raise MalformedRequestError(f"events[{index}].user", reason)
        cutoff_time_us = parser.parse_field("time", body.get("at", body.get("time")), "at")
        return make_json_response(service.score_history(events, cutoff_time_us))


def _add_user_routes(app: FastAPI, service: ScoringService, parser: EventParser) -> None:
    def parse_user_id(raw_id: str) -> str:
        """Normalize `raw_id`. A placeholder id is preserved, because an older state may have events under it."""
        return parser.parse_field("user", raw_id, "id") or raw_id.strip()

    # The parameter names `id` and `at` are those of the HTTP API.
    @app.get("/visitors/{id:path}", name="visitor", response_model=Visitor)
    async def get_user_score(id: str, at: str | None = None) -> Response:
        """Score the visitor at `at`, by default the last click before any purchase in their last session."""
        user_id = parse_user_id(id)
        cutoff_time_us = parser.parse_field("time", at, "at")
        user_score = service.score_user(user_id, cutoff_time_us)
        if user_score is None:
            raise HTTPException(404, "No events are stored for this visitor id.")
        return make_json_response(user_score)

    @app.delete("/visitors/{id:path}", name="forget")
    async def erase_user(id: str, kind: str | None = None) -> dict[str, int]:
        """Erase the events that were sent under this id, and its links to other visitors.

        If the id names both a visitor and an unrelated account, `kind` must be `visitor` or `account`.
        """
        if kind is not None and kind not in ALL_ID_KINDS:
            raise MalformedRequestError("kind", "must be visitor or account")
        try:
            return {"erased": service.erase_id(parse_user_id(id), kind)}
        except AmbiguousIdError as error:
            raise HTTPException(409, str(error)) from None
        except IncompleteErasureError as error:
            raise HTTPException(503, str(error), {"Retry-After": "1"}) from None


def _add_health_route(app: FastAPI, service: ScoringService) -> None:
    run = service.scorer.run

    @app.get("/health", name="health")
    async def get_health() -> Response:
        """Return the model's name and the dates of its data, or status 503 if the latest write failed."""
        if service.write_error:
            return make_error_response(503, f"The latest write failed: {service.write_error}.")
        return make_json_response(
            {
                "status": "ok",
                "model": run.model.name,
                "moments": run.task.name,
                "trained_to": to_datetime(run.period[1]).isoformat(),
                "item_statistics_to": to_datetime(service.scorer.item_stats.counted_until).isoformat(),
            }
        )


def _add_segment_routes(app: FastAPI, service: ScoringService, token: str | None) -> None:
    parser = SegmentCallParser(service.scorer.run)
    batch_schema = {"type": "object", "properties": {"batch": {"type": "array", "items": {}}}, "required": ["batch"]}

    @app.post(SEGMENT_PREFIX + "{method:path}", name="segment", openapi_extra=_describe_body({"type": "object"}))
    @app.post(SEGMENT_PREFIX + "batch", name="segment", openapi_extra=_describe_body(batch_schema))
    async def post_segment_calls(request: Request) -> Response:
        """Accept Segment's batch, track, page, screen, identify, group and alias. The response lists invalid calls.

        The method `webhook` accepts one call of any type, or a list of calls.
        """
        method = request.path_params.get("method", "batch").rstrip("/")
        if method not in CALL_TYPE_BY_PATH:
            raise HTTPException(404, "This path is not a method of Segment's HTTP API. A webhook posts to /v1/webhook.")
        call_type = CALL_TYPE_BY_PATH[method]
        body = await read_json(request)
        if call_type is None and isinstance(body, list):
            body = {"batch": body}
        if not isinstance(body, dict):
            raise MalformedRequestError("body", "must be an object")
        if token and not has_token(request.scope, token, body.get("writeKey")):
            return make_unauthorized_response()
        if call_type == "batch" or (call_type is None and "batch" in body):
            events, errors = parser.parse_calls(_get_list(body, "batch"), body, "batch[{}]")
        else:
            events, errors = parser.parse_calls([body | {"type": body.get("type") or call_type}], {}, "")
            if errors:
                raise errors[0]
        await service.submit_events(events, needs_scores=False)
        error_details = [{"field": error.field, "message": str(error)} for error in errors[:MAX_REPORTED_ERRORS]]
        return make_json_response(
            {"success": True, "accepted": len(events), "refused": len(errors), "errors": error_details}
        )


def make_json_response(content: Any) -> Response:
    """Serialize `content` directly, which bypasses FastAPI's validation of the response model."""
    return Response(to_json(content), media_type="application/json")


def _get_list(body: dict[str, Any], field: str) -> list[Any]:
    if not isinstance(body.get(field), list):
        raise MalformedRequestError(field, "must be a list")
    return body[field]


def _describe_body(*schemas: dict[str, Any]) -> dict[str, Any]:
    """Return the OpenAPI description of a JSON request body that matches one of `schemas`."""
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": {"oneOf": schemas}}}}}


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, MalformedRequestError):
        # Some of Segment's client libraries retry after a 422, so their endpoints return 400.
        status_code = 400 if request.url.path.startswith(SEGMENT_PREFIX) else 422
        return make_error_response(status_code, str(error), field=error.field)
    if isinstance(error, HTTPException):
        return make_error_response(error.status_code, error.detail, dict(error.headers or {}))
    if isinstance(error, ClientDisconnect):
        return make_error_response(400, "body: is truncated, because the client disconnected.")
    return make_error_response(503, f"Nothing was stored: {error}. Retry the request.", {"Retry-After": "1"})
