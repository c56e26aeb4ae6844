"""The errors that reach people: a client's over HTTP, an operator's on the command line."""

import math
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from itertools import accumulate
from typing import Literal

# Why a request got a 429: the fleet is full, or its key has reached one of its limits.
Refusal = Literal[
    Literal["overloaded", "requests_per_minute", "tokens_per_minute", "tokens_per_day", "tokens_per_month"],
    Literal["max_held_bytes", "max_concurrency"],
]


class SetupError(Exception):
    """The configuration or a model's files cannot be used. The message says what to change."""

    exit_status = 2


class NothingVerifiedError(SetupError):
    """Every model failed a check, and waiting cannot mend that."""

    exit_status = 1


class OutageError(SetupError):
    """A new configuration is sound, but would leave a model with no ready replica."""


class ApiError(Exception):
    """A refusal or failure, with what OpenAI's error body needs.

    `quote` is a value of the request, or words of a template or an engine, which may repeat one.
    Only the client gets it.
    """

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
        refusal: Refusal | None = None,
        quote: str = "",
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.summary, self.message = message, f"{message}: {quote}" if quote else message
        self.param = param
        self.refusal = refusal
        self.headers = dict(headers or {})

    def message_with(self, names: Mapping[str, str]) -> str:
        """The message, for a protocol that has names of its own for some parameters."""
        if self.param and self.param in names and self.message.startswith(f"{self.param}: "):
            return names[self.param] + self.message.removeprefix(self.param)
        return self.message


class ContextLengthError(ApiError):
    """A prompt is too long. `length` is such as "1200 tokens" or "more than 9000 characters"."""

    def __init__(self, message: str, param: str, length: str, most_tokens: int | None) -> None:
        super().__init__(400, "context_length_exceeded", message, param=param)
        self.length = length
        self.most_tokens = most_tokens


class NoticeError(ApiError):
    """The request has a notice that its `fail_on_notice` names."""

    def __init__(self, notices: Iterable[str]) -> None:
        message = f"fail_on_notice: this request has the notice {', '.join(sorted(notices))}"
        super().__init__(400, "failed_on_notice", message, param="fail_on_notice")


def invalid(param: str | None, problem: str, code: str = "invalid_value", quote: str = "") -> ApiError:
    return ApiError(400, code, f"{param}: {problem}" if param else problem, param=param, quote=quote)


def unsupported(param: str, problem: str) -> ApiError:
    return invalid(param, problem, "unsupported_parameter")


def too_many_requests(message: str, seconds: float) -> ApiError:
    return ApiError(429, "rate_limit_exceeded", message, headers=retry_after(seconds), refusal="overloaded")


def no_replica(message: str, seconds: float = 5) -> ApiError:
    return ApiError(503, "no_replica_available", message, headers=retry_after(seconds))


def retry_after(seconds: float) -> dict[str, str]:
    return {"retry-after": str(max(1, math.ceil(seconds)))}


def require_extra(user: str, library: str, extra: str) -> None:
    if not all(map(find_spec, accumulate(library.split("."), "{}.{}".format))):  # a missing parent would raise
        raise SetupError(f"{user} needs the `{extra}` extra. In the checkout: pip install '.[{extra}]'")
