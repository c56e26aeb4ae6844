"""What engines with a blocking `generate` share: a bounded pool of threads, off the event loop."""

import asyncio
import threading
from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

from gateway.backends.backlog import absorb
from gateway.backends.base import Backend, BackendContext, BackendError, EngineInfo, UnreachableError
from gateway.backends.embedded import load_in_turn
from gateway.types.generation import Delta, Generation, Logprobs

T = TypeVar("T")


class Run:
    """One generation, as its thread sees it."""

    def __init__(self, generation: Generation, deliver: Callable[[Delta], None]) -> None:
        self.generation = generation
        self.over = threading.Event()  # finished, or aborted
        self.stop_ids = generation.sampling.stop_ids(generation.stop_ids)
        self.prompt_logprobs: list[Logprobs] | None = None  # sent with the next token
        self.prompt_tokens = len(generation.ids)  # more, once images are expanded
        self._deliver = deliver
        self._count = 0

    def emit(self, token: int, logprobs: Logprobs | None = None) -> None:
        generation = self.generation
        self._count += 1
        finish: Literal["stop", "length"] | None = None
        if token in self.stop_ids:
            finish = "stop"
        elif self._count >= generation.max_tokens:
            finish = "length"
        if finish:
            self.over.set()
        scores, self.prompt_logprobs = self.prompt_logprobs, None
        listed = [logprobs] if logprobs else None
        self._deliver(Delta([token], listed, finish, self.prompt_tokens, prompt_logprobs=scores))


class ThreadedBackend(Backend):
    default_concurrency = 4

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        # One more than admission allows, so that a probe never waits behind traffic.
        self.threads = (context.config.max_concurrency or self.default_concurrency) + 1
        self._executor = ThreadPoolExecutor(self.threads, "generate")
        self._info: EngineInfo | None = None

    @abstractmethod
    def load(self) -> EngineInfo: ...

    @abstractmethod
    def run(self, run: Run) -> None:
        """Emits tokens until `run.over` is set."""

    async def start(self) -> EngineInfo:
        if self._info is None:
            try:
                self._info = await load_in_turn(self.load)
            except Exception as error:
                raise BackendError(f"{self.context.config.type} did not load the model", error) from None
        return self._info

    async def check_health(self) -> None:
        if self._info is None:
            raise UnreachableError("the model is not loaded")

    async def close(self) -> None:
        self._info = None
        self._executor.shutdown(wait=False)
        self._executor = ThreadPoolExecutor(self.threads, "generate")  # it has no thread until it is used

    def context_length(self) -> int:
        length = self.context.model.context_length or self.context.files.context_length
        if length is None:
            raise ValueError("the model's files give no context length; set `context_length`")
        return min(length, self.context.files.context_length or length)

    async def in_thread(self, work: Callable[[threading.Event], T]) -> T:
        """The event is set when nobody waits for the result any more."""
        await self.check_health()
        left = threading.Event()
        try:
            return await asyncio.wrap_future(self._executor.submit(work, left))
        except BackendError:
            raise
        except Exception as error:
            raise BackendError(f"{self.context.config.type} failed", error) from None
        finally:
            left.set()

    async def generate(self, generation: Generation) -> AsyncGenerator[Delta, None]:
        await self.check_health()
        loop = asyncio.get_running_loop()
        deltas: asyncio.Queue[Delta | BackendError] = asyncio.Queue()  # bounded by max_tokens

        def deliver(item: Delta | BackendError) -> None:
            loop.call_soon_threadsafe(deltas.put_nowait, item)

        def work() -> None:
            try:
                if not run.over.is_set():
                    self.run(run)
                if not run.over.is_set():
                    deliver(Delta([], finish="length"))
            except BackendError as error:
                deliver(error)
            except Exception as error:
                deliver(BackendError(f"{self.context.config.type} failed while generating", error))

        run = Run(generation, deliver)
        self._executor.submit(work)
        try:
            while True:
                waiting = [await deltas.get()]
                while not deltas.empty():
                    before, item = waiting[-1], deltas.get_nowait()
                    if not (isinstance(before, Delta) and isinstance(item, Delta) and absorb(before, item)):
                        waiting.append(item)
                for delta in waiting:
                    if isinstance(delta, BackendError):
                        raise delta
                    yield delta
                    if delta.finish:
                        return
        finally:
            run.over.set()
