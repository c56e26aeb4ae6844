"""Keeps one replica's state true: starts it, verifies it, watches it, ejects it and brings it back."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from gateway.backends.base import BackendError, BusyError, OutOfSocketsError
from gateway.config.schema import BackendConfig, ModelConfig
from gateway.prompt.inputs import InputEncoder
from gateway.replicas.load import follow_load
from gateway.replicas.replica import Replica
from gateway.replicas.verifier import FIRST_BACKOFF, SlowProbeError, Verifier, probe_timeout
from gateway.telemetry.logs import log
from gateway.verify.pooling import ask, probe_inputs
from gateway.verify.weights import SEQUENCES, continuation

_MAX_BACKOFF = 30.0
_MIN_PAUSE = 0.25  # between checks that requests set off


@cache
def _turnstile(_: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()


async def _take_turn() -> None:
    """One replica in each round of the event loop. Hundreds in step would make every round long."""
    async with _turnstile(asyncio.get_running_loop()):
        await asyncio.sleep(0)


class Supervisor:
    def __init__(self, replica: Replica, changed: Callable[[], None]):
        self.replica = replica
        self.has_verdict = asyncio.Event()
        self.verifier = Verifier(replica, self._update)
        self._changed = changed
        self._verified_at = 0.0
        self._reported: object = None
        self._try_again = asyncio.Event()

    async def run(self) -> None:
        load = asyncio.create_task(follow_load(self.replica))
        try:
            await self._check_repeatedly()
        finally:
            load.cancel()
            self.verifier.stop()

    def reconfigure(self, model: ModelConfig, config: BackendConfig) -> None:
        replica = self.replica
        if model.accept != replica.model.accept:  # checks that a failure kept from running may now run
            self._try_again.set()
        replica.model, replica.config = model, config
        if replica.engine:
            replica.describe(replica.engine)
        if replica.evidence.is_verified:
            self.verifier.start_probes()  # it may have gained a replica to agree with
        replica.update_status()

    @property
    def _is_running(self) -> bool:
        """It is ready, or only waits for other replicas' votes."""
        return self.replica.evidence.is_verified and self.replica.status.health in ("ready", "starting")

    def _update(self) -> None:
        """Reports only news, since the model then looks at all its replicas and at its whole queue."""
        replica, evidence, before = self.replica, self.replica.evidence, self.replica.status
        replica.update_status()
        vote = evidence.results.get("agreement"), evidence.owes_vote, evidence.is_verified
        facts = vote, replica.engine, replica.suspect
        if (replica.status, facts) != (before, self._reported):
            self._reported = facts
            self._changed()

    async def _check_repeatedly(self) -> None:
        replica, backoff = self.replica, FIRST_BACKOFF
        while True:
            self._try_again.clear()
            await self._check()
            if not self._is_running:
                await self._back_off(backoff)
                backoff = min(2 * backoff, _MAX_BACKOFF, 6 * replica.model.routing.health_interval_seconds)
                continue
            routing = replica.model.routing
            interval = min(routing.health_interval_seconds, routing.verify_interval_seconds)
            await asyncio.sleep(min(_MIN_PAUSE, interval))
            with suppress(TimeoutError):
                await asyncio.wait_for(replica.health_check_requested.wait(), interval - _MIN_PAUSE)
                continue
            # Reset only after an interval with no failure, so a replica that keeps failing waits ever longer.
            backoff = FIRST_BACKOFF

    async def _back_off(self, seconds: float) -> None:
        """A reload or other replicas' votes can clear it meanwhile, and it must then be watched."""
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0 and not self._is_running and not self._try_again.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._try_again.wait(), min(left, 1))

    async def _check(self) -> None:
        replica, evidence = self.replica, self.replica.evidence
        was_ready, was_suspect = self._is_running, replica.suspect
        replica.health_check_requested.clear()
        if was_suspect:
            self._reported = None
        try:
            await (self._watch() if was_ready else self._start())
        except OutOfSocketsError as error:  # the gateway's own trouble, which says nothing of the replica
            log.warning("check_skipped", model=replica.model.name, backend=replica.name, problem=str(error))
        except BusyError as error:
            if not was_ready:
                evidence.outage = str(error)
        except Exception as error:  # an engine's own errors too: the loop must outlive them
            if was_ready and not was_suspect:
                replica.report_failure()  # one lost health check is not yet an outage
            else:
                evidence.outage = str(error) if isinstance(error, BackendError) else repr(error)
        evidence.owes_vote = False
        self._update()
        if was_ready and evidence.outage and replica.backend.restarts_when_down:
            await replica.backend.close()
        self.has_verdict.set()

    async def _start(self) -> None:
        replica = self.replica
        replica.evidence.is_verified, replica.evidence.owes_vote = False, True
        self.verifier.stop()
        self.verifier = Verifier(replica, self._update)
        self._update()
        await _take_turn()
        replica.describe(await replica.backend.start())
        await replica.backend.check_health()
        replica.suspect = False
        await self._verify()

    async def _watch(self) -> None:
        replica = self.replica
        was_suspect = replica.suspect
        with suppress(SlowProbeError):
            async with probe_timeout(replica):
                await replica.backend.check_health()
        if was_suspect:
            # Health routes answer from outside the engine's loop, so only a token shows that it runs.
            with suppress(BusyError):
                async with probe_timeout(replica):
                    await self._next_token()
            replica.suspect = False
        due = time.monotonic() - self._verified_at >= replica.model.routing.verify_interval_seconds
        # An engine in this process cannot change its tokenizer behind our back.
        if replica.has_token_mismatch or (not replica.config.in_process and (due or was_suspect)):
            await _take_turn()
            async with probe_timeout(replica):
                replica.describe(await replica.backend.start())
            if was_suspect:  # it may have restarted between two health checks
                self.verifier.make_due("agreement")
            await self._verify()

    async def _next_token(self) -> None:
        """Sends a probe. If the replica produces a token for another request meanwhile, the probe counts as passed."""
        seen = self.replica.deltas
        probe = asyncio.create_task(self._smallest_request())
        try:
            while self.replica.deltas == seen and not probe.done():
                await asyncio.wait([probe], timeout=_MIN_PAUSE)
            if probe.done():
                probe.result()
        finally:
            probe.cancel()

    async def _smallest_request(self) -> None:
        backend, tokenizer, window = self.replica.backend, self.replica.tokenizer, self.replica.window
        if isinstance(tokenizer, InputEncoder) and window:
            await ask(backend, probe_inputs(tokenizer, window.max_prompt_tokens)[:1])
        else:
            await continuation(backend, tokenizer, SEQUENCES[0][0], 1)

    async def _verify(self) -> None:
        self.replica.has_token_mismatch = False
        await self.verifier.verify()
        self.replica.evidence.outage, self._verified_at = None, time.monotonic()
