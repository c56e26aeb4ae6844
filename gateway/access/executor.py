"""The threads that do a request's slow work, such as parsing and planning. Keys take turns at them."""

import asyncio
from bisect import insort
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from msgspec import Struct

from gateway.telemetry.record import RequestRecord

T = TypeVar("T")
# Few, to bound memory: each thread may keep an encoder's word cache, or run a process that compiles a grammar.
_THREADS = 4


class _Task(Struct, eq=False):
    arrived: float
    work: Callable[[], Any]
    result: asyncio.Future[Any]


class FairExecutor:
    """A key gets another thread only while it holds fewer than are free, so some are always left for the others."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "plan")
        self._running: Counter[str | None] = Counter()
        self._queues: dict[str | None, list[_Task]] = {}  # in the order of their next turn

    async def run(self, record: RequestRecord, work: Callable[[], T]) -> T:
        """Work that is cancelled before its turn never runs."""
        task = _Task(record.arrived, work, asyncio.get_running_loop().create_future())
        # Oldest request first, or all of a key's bodies would be parsed and held before the first is planned.
        insort(self._queues.setdefault(record.key, []), task, key=lambda each: each.arrived)
        self._dispatch()
        try:
            result: T = await task.result
        except asyncio.CancelledError:
            if task in self._queues.get(record.key, ()):
                self._dequeue(record.key, task)
            raise
        finally:
            del task  # an error's traceback holds this frame, and the cycle would keep the request in memory
        return result

    def _dispatch(self) -> None:
        while self._queues and (free := _THREADS - self._running.total()):
            key = min(self._queues, key=self._running.__getitem__)
            if key is not None and self._running[key] >= free:  # with no keys, there is nobody to keep threads for
                return
            task = self._queues[key][0]
            self._queues[key] = self._queues.pop(key)  # to the back of the line
            self._dequeue(key, task)
            if not task.result.cancelled():
                self._start(key, task)

    def _dequeue(self, key: str | None, task: _Task) -> None:
        self._queues[key].remove(task)
        if not self._queues[key]:
            del self._queues[key]

    def _start(self, key: str | None, task: _Task) -> None:
        """A thread cannot be stopped, so it counts against its key until it ends, also if the client has left."""

        def finish(done: asyncio.Future[Any]) -> None:
            self._running[key] -= 1
            self._dispatch()
            error = done.exception()
            if task.result.cancelled():
                return
            if error:
                task.result.set_exception(error)
            else:
                task.result.set_result(done.result())

        self._running[key] += 1
        asyncio.wrap_future(self._threads.submit(task.work)).add_done_callback(finish)
