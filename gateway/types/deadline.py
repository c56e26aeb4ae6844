"""Bounds work whose length a client or a template decides. Such work calls `Deadline.check` as it goes."""

import time
from contextvars import ContextVar

from gateway.types.errors import SetupError

WORK_SECONDS = 10
_SLICE_SECONDS = 0.002  # between looks at the thread's own clock, which is slow to read


class TooSlowError(SetupError):
    pass


class Deadline:
    """In CPU time, so that a busy gateway does not turn work away that an idle one would do."""

    def __init__(self, seconds: float = WORK_SECONDS) -> None:
        self.is_abandoned = False  # nobody waits for the result any more
        self.is_brief = seconds < WORK_SECONDS  # the work is on the event loop
        self._seconds = seconds
        self._next_look = 0.0
        self._began: float | None = None

    def check(self) -> None:
        if (now := time.monotonic()) < self._next_look:
            return
        if self._next_look:  # nearly all work is over before this
            self._began = self._began or time.thread_time()
            if self.is_abandoned or time.thread_time() - self._began > self._seconds:
                raise TooSlowError(f"the chat template takes more than {self._seconds:g} s")
        self._next_look = now + _SLICE_SECONDS


current_deadline: ContextVar[Deadline | None] = ContextVar("deadline", default=None)


def require_thread() -> None:
    """Before a slow step that no deadline can interrupt. Work on the event loop then begins again on a thread."""
    if (deadline := current_deadline.get()) and deadline.is_brief:
        raise TooSlowError("the work needs a thread")
