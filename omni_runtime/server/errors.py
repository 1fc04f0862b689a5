"""Errors in OpenAI's shape."""

import logging
from typing import Any

from starlette.responses import Response

from ..errors import EngineDeadError, EngineGenerateError, InputError, RequestTimeoutError
from .wire import JSON, to_json

logger = logging.getLogger(__name__)

_MAX_MESSAGE_LENGTH, _MAX_PARAM_LENGTH = 1000, 200  # Both may quote what the client sent.
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_ENGINE_ERRORS = (
    (InputError, 400, None),
    (RequestTimeoutError, 504, "timeout"),
    (EngineDeadError, 503, "engine_unavailable"),
    (EngineGenerateError, 500, "stage_failed"),
)


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        if len(message) > _MAX_MESSAGE_LENGTH:
            message = f"{message[: _MAX_MESSAGE_LENGTH - 200]} ... {message[-200:]}"
        super().__init__(message.encode(errors="replace").decode())
        self.param, self.status, self.code = param and param[:_MAX_PARAM_LENGTH], status, code

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> Response:
        headers = _HEADERS.get(self.status)
        return Response(to_json(self.body()), self.status, headers, JSON)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    for kind, status, code in _ENGINE_ERRORS:
        if isinstance(error, kind):
            if status == 500:
                logger.error("A request failed: %s", error)
            return ApiError(str(error).removeprefix("prompt 0: "), None, status, code)
    logger.error("A request failed", exc_info=error)
    return ApiError("the server failed; its log has the cause", status=500)


def unsupported(param: str, advice: str = "leave it out") -> ApiError:
    return ApiError(f"'{param}' is not supported; {advice}", param, code="unsupported_parameter")
