"""JSON replies, and the HTTP status of each error."""

import json
import logging
from http import HTTPStatus
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from flowcage.runs.records import fields_of
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.text import one_line, path_text

_STATUSES = {
    ErrorCode.INVALID_ARGUMENT: 400,
    ErrorCode.META_INVALID: 400,
    ErrorCode.SCRIPT_PARSE: 400,
    ErrorCode.RUN_NOT_FOUND: 404,
    ErrorCode.RUN_ACTIVE: 409,
    ErrorCode.CANCELLED: 409,
    ErrorCode.SIZE_LIMIT: 413,
}
_ENCODER = json.JSONEncoder(separators=(",", ":"), default=fields_of)


def encode(value: object) -> str:
    """Encode as JSON in ASCII, since a script's JSON may hold a lone surrogate, which UTF-8 cannot."""
    return _ENCODER.encode(value)


def reply(value: object, status: int = 200) -> Response:
    return Response(encode(value), status, media_type="application/json")


def refusal(error: HTTPException) -> Response:
    response = reply({"code": HTTPStatus(error.status_code).name, "message": str(error.detail)}, error.status_code)
    response.headers.update(error.headers or {})
    return response


async def _refused(request: Request, error: HTTPException) -> Response:
    return refusal(error)


async def _failed(request: Request, error: WorkflowError) -> Response:
    status, message = _STATUSES.get(error.code, 503), error.message
    if status == 503 and request.app.state.service.redacts:
        logging.getLogger("flowcage").warning("a request failed: %s", message)
        message = "the service cannot do that now; its log has the cause"
    return reply({"code": error.code, "message": message}, status)


async def _malformed(request: Request, error: RequestValidationError) -> Response:
    faults = "; ".join(f"{one_line(path_text(fault['loc']), 80)}: {fault['msg']}" for fault in error.errors()[:10])
    if isinstance(error.body, bytes):
        faults = "send the body as JSON, with the header Content-Type: application/json"
    return reply({"code": ErrorCode.INVALID_ARGUMENT, "message": faults}, 400)


HANDLERS: dict[Any, Any] = {HTTPException: _refused, WorkflowError: _failed, RequestValidationError: _malformed}
