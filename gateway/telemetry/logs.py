"""One line an event on standard error: JSON, or plain text on a terminal."""

import sys
import traceback
from typing import Any

import msgspec
import structlog
from structlog.typing import FilteringBoundLogger

log: FilteringBoundLogger = structlog.get_logger()


def configure_logging() -> None:
    shared: list[Any] = [structlog.processors.add_log_level, structlog.processors.format_exc_info]
    factory: Any
    if sys.stderr.isatty():
        stamp = structlog.processors.TimeStamper("%H:%M:%S", utc=False)
        render: Any = structlog.dev.ConsoleRenderer(sort_keys=False, pad_event_to=0)
        factory = structlog.PrintLoggerFactory(sys.stderr)
    else:
        stamp = structlog.processors.TimeStamper("iso")
        render = _as_json
        factory = structlog.BytesLoggerFactory(sys.stderr.buffer)
    structlog.configure(processors=[*shared, stamp, render], logger_factory=factory, cache_logger_on_first_use=True)


def _as_json(_logger: Any, _method: str, event: dict[str, Any]) -> bytes:
    return msgspec.json.encode(event, enc_hook=str)


def log_internal_error(error: BaseException, **fields: object) -> None:
    """With the stack and without the message, which may quote a prompt."""
    stack = "".join(traceback.format_tb(error.__traceback__))
    log.error("internal_error", **fields, kind=type(error).__name__, stack=stack)
