"""One line an event on standard error: JSON, or plain text on a terminal."""

import json
import sys
import traceback
from functools import cache
from typing import Any

import msgspec
import structlog
from structlog.typing import FilteringBoundLogger

from gateway.telemetry.lines import LineWriter

log: FilteringBoundLogger = structlog.get_logger()


@cache
def log_writer() -> LineWriter:
    return LineWriter(2)


def configure_logging() -> None:
    processors: list[Any] = [structlog.processors.add_log_level, structlog.processors.format_exc_info]
    if sys.stderr and sys.stderr.isatty():
        # With `repr`, so that no value reaches the terminal as an escape sequence.
        render = structlog.dev.ConsoleRenderer(sort_keys=False, pad_event_to=0, repr_native_str=True)
        processors += [structlog.processors.TimeStamper("%H:%M:%S", utc=False), render, _as_bytes]
    else:
        processors += [structlog.processors.TimeStamper("iso"), _as_json]
    structlog.configure(processors=processors, logger_factory=log_writer, cache_logger_on_first_use=True)


def _as_json(_logger: Any, _method: str, event: dict[str, Any]) -> bytes:
    try:
        return msgspec.json.encode(event, enc_hook=str)
    except (ValueError, TypeError):  # half of a surrogate pair, or a key that JSON does not have
        return json.dumps(event, default=str, skipkeys=True, separators=(",", ":")).encode()


def _as_bytes(_logger: Any, _method: str, line: str) -> bytes:
    return line.encode(sys.stderr.encoding, "backslashreplace")


def log_internal_error(error: BaseException, **fields: object) -> None:
    """With the stack and without the message, which may quote a prompt."""
    stack = "".join(traceback.format_tb(error.__traceback__))
    log.error("internal_error", **fields, kind=type(error).__name__, stack=stack)
