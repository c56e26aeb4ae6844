"""Two things that asyncio lacks: a timeout cheap enough for every token, and a thread that can be left."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Self, TypeVar

T = TypeVar("T")


class Watchdog:
    """Times out each of a task's many waits with one timer, where `asyncio.timeout` would set and cancel one each."""

    __slots__ = ("_deadline", "_expired", "_loop", "_task", "_timer", "_timer_due", "is_waiting")

    def __init__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self.is_waiting = False  # cleared by the task when what it expected has come
        self._task, self._loop = task, task.get_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._deadline = self._timer_due = 0.0
        self._expired = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._expired and self._task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise TimeoutError from None

    def expect_within(self, seconds: float) -> None:
        self.is_waiting = True
        self._deadline = self._loop.time() + seconds
        if self._timer is None or self._deadline < self._timer_due:
            self._arm()

    def _arm(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer_due = self._deadline
        self._timer = self._loop.call_at(self._deadline, self._check)

    def _check(self) -> None:
        self._timer = None
        if not self.is_waiting:
            return
        if self._deadline > self._timer_due:
            self._arm()
        else:
            self._expired = True
            self._task.cancel()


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
