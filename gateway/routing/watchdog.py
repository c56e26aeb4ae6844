"""A timeout that is cheap enough to reset for every token."""

import asyncio
from typing import Self

from gateway.backends.base import BackendError, BusyError, StalledError


class RecalledError(BusyError):
    """The gateway has taken back a generation that waited inside the engine."""


class Watchdog:
    """Times out each of a task's many waits with one timer, where `asyncio.timeout` would set and cancel one each."""

    def __init__(self, seconds: float) -> None:
        task = asyncio.current_task()
        assert task is not None
        self.is_waiting = False  # cleared by the task when what it expected has come
        self._task, self._loop = task, task.get_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._deadline = self._timer_due = 0.0
        self._error: BackendError | None = None
        self.expect_within(seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._error and self._task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise self._error from None

    def expect_within(self, seconds: float) -> None:
        self.is_waiting, self._seconds = True, seconds
        self._deadline = self._loop.time() + seconds
        if self._timer is None or self._deadline < self._timer_due:
            self._arm()

    def recall(self) -> None:
        self._interrupt(RecalledError("the engine is full"))

    def _interrupt(self, error: BackendError) -> None:
        if self._error is None:
            self._error = error
            self._task.cancel()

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
            self._interrupt(StalledError(f"no token came in {self._seconds:g} s"))
