"""Hands the tokens of an in-process vLLM's steps to their streams, for less CPU than `AsyncLLM.generate` takes.

vLLM's output handler builds a `RequestOutput` for each token, and wakes each stream for each step, however many
steps are waiting. This sits between that handler and the engine's client, on attributes that vLLM does not promise
to keep. A new release is supported once tests/backends/engines/test_vllm_backlog.py passes on it.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any


class Shortcut:
    """The ids of one stream that went past vLLM's handler. They always follow what its collector holds."""

    __slots__ = ("has_begun", "ids", "ready", "tokens_per_delta")

    def __init__(self, ready: asyncio.Event, tokens_per_delta: int) -> None:
        self.ids: list[int] = []
        self.has_begun = False
        self.ready, self.tokens_per_delta = ready, tokens_per_delta


class Steps:
    def __init__(self, client: Any) -> None:
        self.shortcuts: dict[str, Shortcut] = {}  # by vLLM's own id of the request
        self.is_behind = False
        self.caught_up = asyncio.Event()
        client.get_output_async = self._read(client.get_output_async, client.outputs_queue).__anext__

    async def _read(self, next_step: Callable[[], Awaitable[Any]], waiting: asyncio.Queue[Any]) -> AsyncIterator[Any]:
        """Streams rest while a backlog is read. Steps that come meanwhile are the next one, so that each has an end."""
        handler = asyncio.current_task()
        assert handler is not None
        handler.add_done_callback(self._catch_up)  # the streams must learn that the engine is dead
        while True:
            step = await next_step()
            backlog = waiting.qsize()
            self.is_behind = backlog > 0
            yield self._without_plain_tokens(step)
            for _ in range(backlog):
                await asyncio.sleep(0)  # other requests and /healthz do not wait for all of it
                yield self._without_plain_tokens(await next_step())
            self._catch_up()

    def _catch_up(self, _handler: object = None) -> None:
        self.is_behind = False
        self.caught_up.set()  # wakes those that wait now
        self.caught_up.clear()

    def _without_plain_tokens(self, step: Any) -> Any:
        """vLLM still gets a stream's first output and its last, and any that tells of a preemption."""
        find = self.shortcuts.get
        for output in step.outputs:
            if (shortcut := find(output.request_id)) is None:
                continue
            if shortcut.has_begun and output.finish_reason is None and not output.events:
                shortcut.ids += output.new_token_ids
                if len(shortcut.ids) >= shortcut.tokens_per_delta:
                    shortcut.ready.set()
                output.request_id = ""  # it is skipped as aborted. It keeps its place, by which logprobs are found
            else:
                output.new_token_ids = shortcut.ids + output.new_token_ids
                shortcut.ids, shortcut.has_begun = [], True
        return step
