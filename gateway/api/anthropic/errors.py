"""Errors in Anthropic's shape."""

from gateway.api.http.parsing import Json
from gateway.types.errors import ApiError, ContextLengthError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_NAMES = {"continue_final_message": "messages"}


def anthropic_error(error: ApiError) -> tuple[int, Json]:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = error.message_with(_NAMES)
    if error.code == "context_length_exceeded":  # Anthropic's clients shorten their history on these words
        message = f"prompt is too long{_excess(error)}. {message}"
    return error.status, {"type": "error", "error": {"type": kind, "message": message}}


def _excess(error: ApiError) -> str:
    """In the form from which they read by how much."""
    if isinstance(error, ContextLengthError) and error.most_tokens and error.length.endswith("tokens"):
        return f": {error.length} > {error.most_tokens} maximum"
    return ""
