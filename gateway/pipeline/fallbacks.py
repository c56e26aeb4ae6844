"""Moves a request to its alias's next model, while the client has seen nothing of a reply."""

from collections.abc import Awaitable, Callable, Sequence
from operator import attrgetter
from typing import TypeVar

from gateway.access.caller import Caller, KeyLimitError
from gateway.fleet.names import Target
from gateway.telemetry.logs import log
from gateway.telemetry.metrics import FallbackReason, Metrics
from gateway.types.errors import ApiError, NoticeError

T = TypeVar("T")
_PLACE = ("model", "served_name", "backend", "url", "provenance")  # the fields of a record that say who refused


async def with_fallbacks(
    attempt: Callable[[Target], Awaitable[T]], targets: Sequence[Target], caller: Caller, metrics: Metrics
) -> T:
    record = caller.record
    notices = tuple(record.notices)
    refusals: list[tuple[ApiError, tuple[object, ...]]] = []
    reason: FallbackReason | None = None
    for target in targets:
        if reason:
            await caller.settle()
            record.start_again()
            record.notify(*notices, "model_fallback")
            metrics.fallbacks.labels(record.alias, target.name, reason).inc()
            log.info("model_fallback", id=record.id, alias=record.alias, model=target.name, reason=reason)
        try:
            return await attempt(target)
        except ApiError as error:
            # A fallback that cannot serve this kind of request is passed over, for the earlier reason.
            reason = _reason_for(error) or reason
            is_final = record.has_streamed or isinstance(error, KeyLimitError | NoticeError)
            if reason is None or len(targets) == 1 or is_final:
                raise
            if refusals:  # the client may hear only of an earlier model
                log.warning("fallback_failed", id=record.id, model=target.name, error=error.code, message=error.summary)
            refusals.append((error.with_traceback(None), attrgetter(*_PLACE)(record)))
    # The client should hear that it may try again, if that is true of any of the models.
    passing = [each for each in refusals if _reason_for(each[0]) in ("overload", "failure")]
    reported, place = passing[-1] if passing else refusals[0]
    for name, value in zip(_PLACE, place, strict=True):
        setattr(record, name, value)
    raise reported


def _reason_for(error: ApiError) -> FallbackReason | None:
    if error.code == "context_length_exceeded":
        return "context_length"
    if error.status == 429:
        return "overload"
    return "failure" if error.status in (502, 503, 504) else None
