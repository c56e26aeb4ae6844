"""Keeps one replica's state true: starts it, verifies it, watches it, ejects it and brings it back."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from gateway.backends.base import BackendError, BusyError, StalledError
from gateway.config.schema import ModelConfig
from gateway.prompt.prompter import Prompter
from gateway.routing.replica import Replica, State
from gateway.telemetry.logs import log
from gateway.verify.replica import verify_tokenizer
from gateway.verify.report import Finding, failures, with_accepted
from gateway.verify.weights import SEQUENCES, check_weights, continuation

_FIRST_BACKOFF, _MAX_BACKOFF = 0.5, 30.0
_MIN_PAUSE = 0.25  # between checks that requests set off


class Supervisor:
    def __init__(self, replica: Replica, prompter: Prompter, model: ModelConfig, changed: Callable[[], None]):
        self.replica = replica
        self.model = model
        self.has_verdict = asyncio.Event()
        self._prompter = prompter
        self._changed = changed
        self._verified_at = 0.0
        self._weights: list[Finding] = []

    async def run(self) -> None:
        replica, backoff = self.replica, _FIRST_BACKOFF
        while True:
            await self.check()
            if replica.state != "ready":
                await asyncio.sleep(backoff)
                backoff = min(2 * backoff, _MAX_BACKOFF, 6 * self.model.routing.health_interval_seconds)
                continue
            routing = self.model.routing
            interval = min(routing.health_interval_seconds, routing.verify_interval_seconds)
            await asyncio.sleep(min(_MIN_PAUSE, interval))
            with suppress(TimeoutError):
                await asyncio.wait_for(replica.attention.wait(), interval - _MIN_PAUSE)
                continue
            # Only a quiet interval forgives, so a replica that keeps failing comes back ever more slowly.
            backoff = _FIRST_BACKOFF

    async def check(self) -> None:
        replica = self.replica
        was_ready, was_suspect = replica.state == "ready", replica.suspect
        replica.attention.clear()
        try:
            await (self._watch() if was_ready else self._admit())
        except BusyError as error:
            if not was_ready:
                self._set("down", str(error))
        except Exception as error:  # an engine's own errors too: the loop must outlive them
            if was_ready and not was_suspect:
                replica.report_failure()  # one lost health check is not yet an outage
            else:
                self._set("down", str(error) if isinstance(error, BackendError) else repr(error))
                if was_ready and replica.config.type == "vllm":
                    await replica.backend.close()  # a hung engine would pass for a live one
        self._changed()
        self.has_verdict.set()

    async def _admit(self) -> None:
        replica = self.replica
        replica.describe(await replica.backend.start(), self.model.context_length)
        await replica.backend.check_health()
        self._weights = []
        replica.suspect = False
        await self._verify()

    async def _watch(self) -> None:
        replica = self.replica
        was_suspect = replica.suspect
        await replica.backend.check_health()
        if was_suspect:
            # Health routes answer from outside the engine's loop, so only a token shows that it runs.
            with suppress(BusyError):
                async with self._patience():
                    await self._next_token()
            replica.suspect = False
        due = time.monotonic() - self._verified_at >= self.model.routing.verify_interval_seconds
        # An engine in this process cannot change its tokenizer behind our back.
        if replica.miscounted or (not replica.config.in_process and (due or was_suspect)):
            replica.describe(await replica.backend.start(), self.model.context_length)
            await self._verify()

    async def _next_token(self) -> None:
        """A probe's, or any request's: the probe may have to wait behind those."""
        seen = self.replica.deltas
        probe = asyncio.create_task(continuation(self.replica.backend, self._prompter, SEQUENCES[0][0], 1))
        try:
            while self.replica.deltas == seen and not probe.done():
                await asyncio.wait([probe], timeout=_MIN_PAUSE)
            if probe.done():
                probe.result()
        finally:
            probe.cancel()

    async def _verify(self) -> None:
        replica, prompter, accept = self.replica, self._prompter, self.model.accept
        assert replica.engine is not None and replica.window is not None
        replica.miscounted = False
        async with self._patience():
            found = await verify_tokenizer(replica.backend, replica.engine, prompter, replica.window.max_prompt_tokens)
            found = with_accepted(found, accept)
            # With a tokenizer known to be wrong, the probe's ids could crash the engine.
            if not self._weights and not failures(found):
                self._weights = with_accepted([await check_weights(replica.backend, prompter)], accept)
        skipped = Finding("weights", "not checked", "the tokenizer must be right first")
        replica.findings = found + (self._weights or [skipped])
        self._verified_at = time.monotonic()
        if failed := failures(replica.findings):
            self._set("quarantined", f"{failed[0].check}: {failed[0].summary}. {failed[0].cause} {failed[0].fix}")
        else:
            self._set("ready", None)

    @asynccontextmanager
    async def _patience(self) -> AsyncIterator[None]:
        seconds, seen = self.model.routing.first_token_timeout_seconds, self.replica.deltas
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            kind = StalledError if self.replica.deltas == seen else BusyError
            raise kind(f"a probe got no answer in {seconds:g} s") from None

    def _set(self, state: State, problem: str | None) -> None:
        replica = self.replica
        if (state, problem) != (replica.state, replica.problem):
            fields = {"model": self.model.name, "backend": replica.name, "url": replica.config.url, "problem": problem}
            report = log.info if state == "ready" else log.error
            report(f"replica_{state}", **{name: value for name, value in fields.items() if value})
        replica.state, replica.problem = state, problem
        self._changed()
