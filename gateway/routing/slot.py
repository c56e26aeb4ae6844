"""A request's hold on a replica, and what follows when that replica fails it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Self

from msgspec.structs import replace

from gateway.backends.base import (
    BackendError,
    BusyError,
    NotConnectedError,
    OutOfSocketsError,
    RejectedError,
    StalledError,
    UnreachableError,
)
from gateway.replicas.replica import Replica
from gateway.routing.request import Request
from gateway.routing.scheduler import Return, Scheduler
from gateway.routing.watchdog import RecalledError
from gateway.telemetry.logs import log
from gateway.telemetry.record import RequestRecord
from gateway.types.errors import ApiError, invalid, too_many_requests

_NO_WAIT_SECONDS = 0.002
_VERDICT_SECONDS = 3  # for the health checks that a failure sets off


class Slot:
    """On one replica at a time. Leaving the `with` gives it back."""

    def __init__(self, scheduler: Scheduler, record: RequestRecord, after_wait: Callable[[], Awaitable[None]]) -> None:
        self.scheduler = scheduler
        self._record, self._after_wait = record, after_wait
        self._replica: Replica | None = None
        self._tried: list[Replica] = []
        self._excluded: dict[Replica, str] = {}
        self._maybe_killed: set[Replica] = set()
        self._failure: BackendError | None = None
        self._is_back = False  # from a full engine
        self._since = self._waited = 0.0  # when it asked for the slot, and its time in the queue since then

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._release()

    async def take(self, request: Request, *, resumes: bool = False) -> Replica:
        """The replica that is held, if it suits. After a failure, another one."""
        if self._excluded:
            request = replace(request, excluded=self._excluded)
        if self._replica and request.refusal_by(self._replica):
            self._release()
        began, back = time.monotonic(), None
        if self._is_back:
            self._is_back, back = False, Return(self._since, self._waited, has_begun=resumes)
        else:
            self._since, self._waited = began, 0
        if self._replica is None:
            failure, self._failure = self._failure, None
            record = self._record
            if failure:
                acquiring = self._take_over(request, failure, resumes)
            else:
                acquiring = self.scheduler.acquire(request, self._tried if back else (), back)
            try:
                self._replica = await acquiring
            finally:
                self._waited += time.monotonic() - began
                record.queue_seconds = max(record.queue_seconds or 0, self._waited)
            if self._waited > _NO_WAIT_SECONDS:
                await self._after_wait()
            record.backend, record.url = self._replica.name, self._replica.config.url
        return self._replica

    def put_back(self, error: BackendError, *, has_answered: bool = False) -> bool:
        """If the engine was only full, gives the slot back. The next `take` then waits in the request's old place."""
        assert self._replica is not None
        if not isinstance(error, BusyError) or isinstance(error, OutOfSocketsError):
            return False
        if has_answered:  # an earlier generation in this slot has, so the wait is a new one
            self._since, self._waited = time.monotonic(), 0
        if not isinstance(error, RecalledError):
            self._replica.report_full()
            if time.monotonic() - self._since >= self.scheduler.config.queue_timeout_seconds:
                return False  # or replicas that are slow to refuse could pass it between them for ever
        self._is_back = True
        self._release()
        return True

    def fail(self, failure: BackendError, *, has_answered: bool = False) -> None:
        """Gives the slot back. Raises if no other replica would do better."""
        assert self._replica is not None
        replica, self._failure = self._replica, failure
        self._release()
        self._tried.append(replica)
        if isinstance(failure, RejectedError):  # another backend may have other settings, or be another engine
            alike = (each for each in self.scheduler.replicas if each.name == replica.name)
            self._excluded |= dict.fromkeys(alike, "it has refused this request")
            return
        report_failure(self.scheduler, replica, failure, self._record)
        if isinstance(failure, StalledError) and not has_answered:  # the prompt would take as long again
            self._excluded[replica] = "it has had this prompt, and gave no token within `first_token_timeout_seconds`"
        if not isinstance(failure, BusyError | NotConnectedError):
            self._maybe_killed.add(replica)

    def raise_if_spent(self, attempts: int, request: Request, failure: BackendError) -> None:
        if isinstance(failure, RejectedError):  # each backend is asked once, however many there are
            return
        if attempts >= self.scheduler.config.max_attempts:
            raise as_api_error(failure, f"That was attempt {attempts} of {attempts}.{self._why_no_other(request)}")

    def report_token_mismatch(self, replica: Replica, ours: int, theirs: int) -> None:
        replica.report_token_mismatch()
        _warn("token_mismatch", replica, self._record, ours=ours, theirs=theirs)

    def _release(self) -> None:
        if replica := self._replica:
            self._replica = None
            self.scheduler.release(replica)

    async def _take_over(self, request: Request, failure: BackendError, resumes: bool) -> Replica:
        tried, failed = self._tried, self._tried[-1]
        if isinstance(failure, RejectedError) and not self.scheduler.can_serve(request):
            raise _rejected(failure)
        if await self._has_killed_two():
            raise as_api_error(failure, "Two replicas died while they had this request, so it goes to no other.")
        if all(replica in tried for replica in self.scheduler.ready):
            await asyncio.sleep(0.1 * len(tried))  # only a second try is left, so give it a moment
        try:
            replica = await self.scheduler.acquire(request, tried)
        except ApiError as error:
            why = self._why_no_other(request) or f" {error.message}"
            raise as_api_error(failure, f"No other replica could take over.{why}") from None
        (failed.metrics.resumes if resumes else failed.metrics.retries).inc()
        self._record.failovers += 1
        return replica

    async def _has_killed_two(self) -> bool:
        if len(self._maybe_killed) < 2:
            return False
        give_up_at = time.monotonic() + _VERDICT_SECONDS
        while time.monotonic() < give_up_at and any(r.suspect and r.state == "ready" for r in self._maybe_killed):
            await asyncio.sleep(0.05)
        return sum(replica.status.health == "down" for replica in self._maybe_killed) >= 2

    def _why_no_other(self, request: Request) -> str:
        request = replace(request, excluded=self._excluded)
        refusals = ((replica.name, request.refusal_by(replica)) for replica in self.scheduler.ready)
        return next((f" {name} is up but does not suit: {why.message}" for name, why in refusals if why), "")


def report_failure(scheduler: Scheduler, replica: Replica, failure: BackendError, record: RequestRecord) -> None:
    """Raises if it is not the replica's fault."""
    if isinstance(failure, OutOfSocketsError):
        raise too_many_requests(f"The gateway is overloaded: {failure}.", 1)
    if isinstance(failure, RejectedError):
        raise _rejected(failure)
    _warn("backend_failed", replica, record, problem=failure.summary, detail=failure.detail)
    if not isinstance(failure, BusyError):
        replica.report_failure()
        scheduler.dispatch_waiting()


def _rejected(failure: BackendError) -> ApiError:
    return invalid(None, f"The backend refused the request. {failure.summary}", "backend_rejected", failure.detail)


def _warn(event: str, replica: Replica, record: RequestRecord, **fields: object) -> None:
    log.warning(event, id=record.id, model=record.model, backend=replica.name, url=replica.config.url, **fields)


def as_api_error(failure: BackendError, outcome: str) -> ApiError:
    if isinstance(failure, BusyError):
        return too_many_requests(f"The backend is overloaded. {outcome}", 1)
    status, code = 502, "backend_failed"
    if isinstance(failure, UnreachableError):
        status, code = 503, "backend_unreachable"
    elif isinstance(failure, StalledError):
        status, code = 504, "backend_timeout"
    message = f"The backend failed: {failure.summary}. {outcome}"  # the engine's own words are for the log
    # The retries are spent. The SDK's own would multiply them.
    return ApiError(status, code, message, headers={"x-should-retry": "false"})
