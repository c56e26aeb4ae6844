"""One line an event on standard error: JSON, or plain text on a terminal."""

import json
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from functools import cache
from io import StringIO
from typing import Any

import msgspec
import structlog
from structlog.typing import FilteringBoundLogger

from gateway.telemetry.lines import LineWriter

log: FilteringBoundLogger = structlog.get_logger()


@cache
def log_writer() -> LineWriter:
    return LineWriter(2)


class _LibraryHandler(logging.Handler):
    """In place of Python's own, which would wait for the reader. An exception's message may quote a prompt."""

    def emit(self, record: logging.LogRecord) -> None:
        kind, _, trace = record.exc_info or (None, None, None)
        fault = {"kind": kind.__name__, "stack": "".join(traceback.format_tb(trace))} if kind else {}
        with suppress(TypeError, ValueError):  # the arguments do not fit the message
            log.warning("library_warning", logger=record.name, problem=record.getMessage(), **fault)


class _LibraryOutput(StringIO):
    """Standard error, for libraries that have a handler of their own or simply print."""

    def write(self, text: str) -> int:
        if text.strip():
            log.warning("library_warning", problem=text.strip())
        return len(text)

    def fileno(self) -> int:
        return 2


@contextmanager
def libraries_in_the_log() -> Iterator[None]:
    """Where no terminal reads it, they draw no progress bars, and their words become events."""
    if os.isatty(2):
        yield
        return
    for name in ("HF_HUB_DISABLE_PROGRESS_BARS", "TQDM_DISABLE"):
        os.environ.setdefault(name, "1")
    with redirect_stderr(_LibraryOutput()):
        yield


def configure_logging() -> None:
    logging.lastResort = _LibraryHandler(logging.WARNING)
    processors: list[Any] = [structlog.processors.add_log_level]
    if sys.stderr and sys.stderr.isatty():
        # With `repr`, so that no value reaches the terminal as an escape sequence.
        render = structlog.dev.ConsoleRenderer(sort_keys=False, pad_event_to=0, repr_native_str=True)
        processors += [structlog.processors.TimeStamper("%H:%M:%S", utc=False), render, _as_bytes]
    else:
        processors += [structlog.processors.TimeStamper("iso"), _as_json]
    structlog.configure(processors=processors, logger_factory=log_writer, cache_logger_on_first_use=True)


def _as_json(_logger: Any, _method: str, event: dict[str, Any]) -> bytes:
    try:
        line = msgspec.json.encode(event, enc_hook=str)
    except (ValueError, TypeError):  # half of a surrogate pair, or a key that JSON does not have
        return json.dumps(event, default=str, skipkeys=True, separators=(",", ":")).encode()
    if line.isascii() or line.decode().isprintable():
        return line
    return json.dumps(json.loads(line), separators=(",", ":")).encode()  # a log is shown on a terminal sooner or later


def _as_bytes(_logger: Any, _method: str, line: str) -> bytes:
    return line.encode(sys.stderr.encoding, "backslashreplace")


def log_internal_error(error: BaseException, **fields: object) -> None:
    """With the stack and without the message, which may quote a prompt."""
    stack = "".join(traceback.format_tb(error.__traceback__))
    log.error("internal_error", **fields, kind=type(error).__name__, stack=stack)
