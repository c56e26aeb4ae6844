"""Two things that asyncio lacks: a timeout cheap enough for every token, and a thread that can be left."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Watchdog:
    """Times out each of many waits with one timer, where `asyncio.timeout` would set and cancel one each."""

    __slots__ = ("_deadline", "_expired", "_loop", "_timer", "_timer_due", "_waiter")

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._waiter: asyncio.Task[Any] | None = None
        self._deadline = self._timer_due = 0.0
        self._expired = False

    async def wait(self, awaitable: Awaitable[T], seconds: float) -> T:
        self._deadline = self._loop.time() + seconds
        if self._timer is None or self._deadline < self._timer_due:
            self._arm()
        task = self._waiter = asyncio.current_task()
        try:
            return await awaitable
        except asyncio.CancelledError:
            if self._expired and task is not None and task.uncancel() == 0:
                raise TimeoutError from None
            raise
        finally:
            self._waiter = None
            self._expired = False

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _arm(self) -> None:
        self.close()
        self._timer_due = self._deadline
        self._timer = self._loop.call_at(self._deadline, self._check)

    def _check(self) -> None:
        self._timer = None
        if self._waiter is None:
            return
        if self._deadline > self._timer_due:
            self._arm()
        else:
            self._expired = True
            self._waiter.cancel()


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
