"""What all engines in this process share: they load in turn, and their processes follow the gateway's life."""

import asyncio
import logging
import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing.context import SpawnProcess
from multiprocessing.util import Finalize
from typing import Any, TypeVar

from gateway.backends.base import BackendContext
from gateway.telemetry.logs import log

T = TypeVar("T")

_LOADING = threading.Lock()
_CAUSES_FILE = "GATEWAY_START_CAUSES_FILE"  # the variable by which an engine's processes find it


async def in_daemon_thread(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but exit does not wait for it: a model can take an hour to load."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


async def load_in_turn(load: Callable[[], T]) -> T:
    """Runs `load`, with its imports, while no other engine loads.

    Every kind imports transformers, which is not safe from two threads. A load also patches torch and
    transformers for the whole process, and measures the GPUs' free memory.
    """
    abandoned = threading.Event()

    def locked() -> T:
        with _LOADING:
            if abandoned.is_set():  # the gateway is stopping, or the backend was removed
                raise CancelledError
            return load()

    try:
        return await in_daemon_thread(locked)
    finally:
        abandoned.set()


def log_loaded(context: BackendContext, devices: list[str]) -> None:
    backend = context.metrics.backend if context.metrics else context.config.type
    log.info("engine_loaded", model=context.model.name, backend=backend, devices=devices)


@cache
def detach_child_processes() -> None:
    """Whatever multiprocessing spawns from now on gets no signal from the terminal, and ends with this process.

    An engine would abort its requests on Ctrl-C, while the gateway still drains them.
    """
    multiprocessing.get_context("spawn").Process = _DetachedProcess  # type: ignore[misc]
    Finalize(None, _kill_children, exitpriority=0)  # at exit, multiprocessing would wait for them instead


@contextmanager
def naming_the_cause() -> Iterator[None]:
    """For a load in turn. If a detached process fails to start, its error replaces "See root cause above"."""
    with tempfile.NamedTemporaryFile("r", errors="replace") as causes:
        os.environ[_CAUSES_FILE] = causes.name
        try:
            yield
        except Exception as error:
            raise RuntimeError(causes.readline().strip() or error) from None
        finally:
            del os.environ[_CAUSES_FILE]


def _report_failed_starts(path: str) -> None:
    """From the log, since a worker only logs its error. A handler would be lost when the engine sets up logging."""
    make_record = logging.getLogRecordFactory()

    def reporting(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if record.exc_info and "failed to start" in str(record.msg):
            error = record.exc_info[1]
            with suppress(OSError), open(path, "a") as causes:
                print(f"{type(error).__name__}:", *str(error).split(), file=causes)
        return record

    logging.setLogRecordFactory(reporting)


class _DetachedProcess(SpawnProcess):
    def run(self) -> None:
        os.setsid()
        if path := os.environ.get(_CAUSES_FILE):
            _report_failed_starts(path)
        threading.Thread(target=_die_with_parent, daemon=True).start()
        detach_child_processes()  # so that an engine's workers end with the engine
        super().run()


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(os.getpid(), signal.SIGKILL)


def _kill_children() -> None:
    for child in multiprocessing.active_children():
        child.kill()
