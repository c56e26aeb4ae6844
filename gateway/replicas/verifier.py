"""Runs the table of live checks on one replica, and stores what each finds."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from msgspec.structs import replace

from gateway.backends.base import BackendError, BusyError, RejectedError, StalledError, UnreachableError
from gateway.config.schema import CheckName
from gateway.replicas.agreement import VOTE_SECONDS
from gateway.replicas.checks import LiveCheck, checks_for
from gateway.replicas.replica import Replica
from gateway.verify.live import Result, Subject
from gateway.verify.report import Finding, failures, with_accepted

FIRST_BACKOFF = 0.5
_WARNING_SECONDS = 3  # a start waits no longer for a check that only warns


class SlowProbeError(BusyError):
    """A probe got no answer in time, but the replica wrote tokens for other requests meanwhile."""


@asynccontextmanager
async def probe_timeout(replica: Replica, parts: int = 1) -> AsyncIterator[None]:
    seconds, seen = parts * replica.model.routing.first_token_timeout_seconds, replica.deltas
    try:
        async with asyncio.timeout(seconds):
            yield
    except (TimeoutError, StalledError) as error:
        kind = StalledError if replica.deltas == seen else SlowProbeError
        raise kind(str(error) or f"a probe got no answer in {seconds:g} s") from None


class Verifier:
    """For one start of a replica."""

    def __init__(self, replica: Replica, changed: Callable[[], None]) -> None:
        self._replica, self._evidence, self._changed = replica, replica.evidence, changed
        self._verifications = 0
        self._asked_at: dict[CheckName, int] = {}
        self._probes: dict[CheckName, tuple[asyncio.Task[None], asyncio.Event]] = {}  # each, and its first try's end

    async def verify(self) -> None:
        """Raises if the replica does not answer what must pass before it gets requests."""
        self._verifications += 1
        replica, results = self._replica, self._evidence.results
        found: dict[CheckName, Result] = {}
        for check in self._checks(gating=True):
            if self._is_due(check):
                found[check.name] = await self._ask(check)
                self._asked_at[check.name] = self._verifications
            else:
                found[check.name] = results[check.name]
            if failures(with_accepted(found[check.name].findings, replica.model.accept)):
                self.stop()
                self._evidence.results, self._evidence.is_verified = found, False
                return
        results |= found
        self.start_probes()
        if not self._evidence.is_verified:
            await self.first_tries()
            is_required = replica.model.require_agreement and "agreement" not in replica.model.accept
            if is_required and "agreement" in self._probes and not results["agreement"].is_settled:
                why = results["agreement"].findings[0].summary
                raise BackendError(f"`require_agreement` is set, and `agreement` has no answer: {why}")
            self._evidence.is_verified, self._evidence.verified_at = True, time.monotonic()

    def start_probes(self) -> None:
        results = self._evidence.results
        for check in self._checks(gating=False):
            if check.name not in self._probes:
                # It keeps its vote meanwhile, so that an outage cannot make the odd one the majority.
                waiting = [Finding(check.name, "not checked", "the probe has not been answered yet")]
                results[check.name] = Result(waiting, False, scores=results.get(check.name, Result([])).scores)
                self._evidence.owes_vote |= check.gates == "by a vote"
            elif not (self._probes[check.name][0].done() and self._is_due(check)):
                continue
            self._asked_at[check.name], tried = self._verifications, asyncio.Event()
            self._probes[check.name] = asyncio.create_task(self._ask_until_settled(check, tried)), tried

    async def first_tries(self, *, patient: bool = False) -> None:
        """Waits a while. Until a probe is answered, the replica gets no request that depends on it."""
        model = self._replica.model

        can_be_outvoted = len(model.backends) > 2 or any(backend.discover for backend in model.backends)

        async def wait(check: LiveCheck) -> None:
            probe, tried = self._probes[check.name]
            seconds: float | None = _WARNING_SECONDS
            if check.gates == "some requests":
                seconds = model.routing.token_timeout_seconds
            elif check.gates == "by a vote":
                if check.name not in model.accept and model.require_agreement:
                    seconds = None
                elif check.name not in model.accept and can_be_outvoted and not patient:
                    await asyncio.wait([probe], timeout=VOTE_SECONDS)  # through errors that pass
                    return
            with suppress(TimeoutError):
                await asyncio.wait_for(tried.wait(), None if patient else seconds)

        await asyncio.gather(*(wait(check) for check in self._checks(gating=False) if check.name in self._probes))

    def make_due(self, name: CheckName) -> None:
        self._asked_at.pop(name, None)

    def stop(self) -> None:
        for task, tried in self._probes.values():
            task.cancel()
            tried.set()

    def _checks(self, *, gating: bool) -> list[LiveCheck]:
        checks = checks_for(self._replica.model, self._replica.tokenizer)
        return [check for check in checks if (check.gates == "all requests") == gating]

    def _is_due(self, check: LiveCheck) -> bool:
        last = self._asked_at.get(check.name)
        return last is None or (check.period is not None and self._verifications - last >= check.period)

    async def _ask(self, check: LiveCheck) -> Result:
        replica = self._replica
        assert replica.engine is not None and replica.window is not None
        async with probe_timeout(replica, check.parts(replica.model)):
            earlier = self._evidence.results.get(check.name, Result([]))
            subject = Subject(replica.backend, replica.engine, replica.window, replica.model, earlier)
            return await check.ask(subject, replica.tokenizer)

    async def _ask_until_settled(self, check: LiveCheck, tried: asyncio.Event) -> None:
        backoff, results = FIRST_BACKOFF, self._evidence.results
        while True:
            try:
                results[check.name], is_final = await self._ask(check), True
            except Exception as error:  # an engine's own errors too
                if is_final := isinstance(error, RejectedError):
                    results[check.name] = Result([self._explained(check, error)])
                elif not results[check.name].is_settled:  # an earlier answer stands through passing trouble
                    results[check.name] = replace(results[check.name], findings=[self._explained(check, error)])
            if is_final and check.gates == "by a vote":
                self._evidence.owes_vote = False
            self._changed()
            tried.set()
            if is_final:
                return
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, self._replica.model.routing.verify_interval_seconds)

    def _explained(self, check: LiveCheck, error: Exception) -> Finding:
        if check.explain and not isinstance(error, BusyError | StalledError | UnreachableError):
            return check.explain(self._replica.backend, str(error) if isinstance(error, BackendError) else repr(error))
        outcome = "the engine refused the probe" if isinstance(error, RejectedError) else "the probe will be sent again"
        return Finding(check.name, "not checked", f"{outcome}: {error}")
