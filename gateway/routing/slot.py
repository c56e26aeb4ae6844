"""A request's hold on a replica, and what follows when that replica fails it."""

import asyncio
from typing import Self

from gateway.backends.base import (
    BackendError,
    BusyError,
    OutOfSocketsError,
    RejectedError,
    StalledError,
    UnreachableError,
)
from gateway.replicas.replica import Replica
from gateway.routing.request import Request
from gateway.routing.scheduler import Scheduler
from gateway.telemetry.logs import log
from gateway.telemetry.record import RequestRecord
from gateway.types.errors import ApiError, invalid, too_many_requests


class Slot:
    """On one replica at a time. Leaving the `with` gives it back."""

    def __init__(self, scheduler: Scheduler, record: RequestRecord) -> None:
        self.scheduler = scheduler
        self._record = record
        self._replica: Replica | None = None
        self._tried: list[Replica] = []
        self._failure: BackendError | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._release()

    async def take(self, request: Request, *, resumes: bool = False) -> Replica:
        """The replica that is held. After a failure, another one."""
        if self._replica is None:
            failure, self._failure = self._failure, None
            acquiring = self._take_over(request, failure, resumes) if failure else self.scheduler.acquire(request)
            self._replica = await acquiring
            self._record.backend = self._replica.name
        return self._replica

    def fail(self, failure: BackendError) -> None:
        """Gives the slot back. Raises if no other replica would do better."""
        assert self._replica is not None
        replica, self._failure = self._replica, failure
        self._release()
        report_failure(self.scheduler, replica, failure, self._record)
        self._tried.append(replica)

    def raise_if_spent(self, attempts: int, request: Request, failure: BackendError) -> None:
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

    def _why_no_other(self, request: Request) -> str:
        refusals = ((replica.name, request.refusal_by(replica)) for replica in self.scheduler.ready)
        return next((f" {name} is up but does not suit: {why.message}" for name, why in refusals if why), "")


def report_failure(scheduler: Scheduler, replica: Replica, failure: BackendError, record: RequestRecord) -> None:
    """Raises if it is not the replica's fault."""
    if isinstance(failure, OutOfSocketsError):
        raise too_many_requests(f"The gateway is overloaded: {failure}.", 1)
    if isinstance(failure, RejectedError):
        raise invalid(None, f"The backend refused the request. {failure}", "backend_rejected")
    _warn("backend_failed", replica, record, problem=failure.summary)
    if not isinstance(failure, BusyError):
        replica.report_failure()
        scheduler.dispatch_waiting()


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
    # The retries are spent. The SDK's own would multiply them.
    return ApiError(status, code, f"The backend failed: {failure}. {outcome}", headers={"x-should-retry": "false"})
