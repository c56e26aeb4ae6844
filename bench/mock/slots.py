"""An engine's own queue, as vLLM's: so many requests run, and the others wait in the order in which they came."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Slots:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.running = 0
        self.waiting: list[asyncio.Event] = []

    @asynccontextmanager
    async def hold(self) -> AsyncIterator[None]:
        self.waiting.append(started := asyncio.Event())
        self.resize(self.limit)
        try:
            await started.wait()
            yield
        finally:
            if started.is_set():
                self.running -= 1
            else:
                self.waiting.remove(started)
            self.resize(self.limit)

    def resize(self, limit: int) -> None:
        """Those that run beyond a new limit go on to their end."""
        self.limit = limit
        while self.waiting and self.running < limit:
            self.running += 1
            self.waiting.pop(0).set()

    def gauges(self) -> str:
        return f"vllm:num_requests_running {self.running}\nvllm:num_requests_waiting {len(self.waiting)}\n"
