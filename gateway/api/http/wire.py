"""JSON, server-sent events, and the error body of every route whose protocol has none of its own."""

from collections.abc import Callable

import msgspec

from gateway.api.http.parsing import Json
from gateway.types.errors import ApiError

ErrorFormat = Callable[[ApiError], tuple[int, Json]]  # gives the status and the body
to_json = msgspec.json.Encoder().encode
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def one_line(data: object) -> bytes:
    """JSON for an event. It may hold U+0085, U+2028 and U+2029 as they are, but some clients end a line at them."""
    text = to_json(data)
    if text.isascii():
        return text
    return (
        text.replace(b"\xc2\x85", rb"\u0085").replace(b"\xe2\x80\xa8", rb"\u2028").replace(b"\xe2\x80\xa9", rb"\u2029")
    )


def event(data: object) -> bytes:
    return b"data: " + one_line(data) + b"\n\n"


def openai_error(error: ApiError) -> tuple[int, Json]:
    return error.status, error_body(error)


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    if error.code == "insufficient_quota":  # OpenAI has it as the type too
        kind = error.code
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}
