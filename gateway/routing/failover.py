"""Carries one generation to its end, across as many replicas as that takes."""

import asyncio
import time
from contextlib import aclosing
from typing import Protocol

from msgspec.structs import replace

from gateway.backends.base import BackendError, BusyError
from gateway.output.loops import FIRST_CHECK_TOKENS
from gateway.output.validation import DeltaValidator
from gateway.prompt.budget import Budget, budget_for
from gateway.prompt.prompter import Prompter
from gateway.prompt.text_form import text_form
from gateway.replicas.capacity import Sent
from gateway.replicas.replica import Replica
from gateway.routing.request import GenerationRequest
from gateway.routing.slot import Slot, as_api_error
from gateway.routing.watchdog import Watchdog
from gateway.telemetry.record import RequestRecord
from gateway.types.generation import Delta, Generation
from gateway.types.prompt import Prompt
from gateway.types.turn import respelt

# Up to this budget, a reply that nobody reads as a stream is fetched in one piece.
_WHOLE_REPLY_TOKENS = 256
_TOKENS_PER_TIMEOUT = 30  # the pace that such a reply must keep, since no single token can be timed
# A longer one comes in parts. Each has the timeout of one token, so a part has no more tokens than surely fit in that.
_MOST_TOKENS_PER_PART, _SLOWEST_TOKEN_SECONDS = 16, 2
_TOKENS_AROUND_IMAGE = 2  # some processors merge line breaks with those on either side of an image
_KEPT_BY_ENGINE = ("seed", "frequency_penalty", "presence_penalty")  # their state is lost with a generation


class _OtherPromptError(BackendError):
    """The model did not get the prompt that it was sent."""


class Reader(Protocol):
    async def read(self, delta: Delta) -> bool:
        """Gives whether the generation is over."""

    def restart(self) -> None:
        """It begins again on another replica. This happens only while the client has seen none of it."""


class FailoverStream:
    """`replica`, `budget` and the counts describe the attempt that gave the latest delta."""

    replica: Replica
    budget: Budget

    def __init__(self, slot: Slot, prompter: Prompter, request: GenerationRequest, record: RequestRecord) -> None:
        self.prompt_tokens = len(request.ids)
        self.cached_tokens = 0
        self.by_token = True
        self.respelt_ids: list[int] | None = None  # what the replica made of the prompt's text, if that differs
        self.prompt_is_sent = False  # a backend is working on the prompt, whether or not a token has come
        self._slot, self._config = slot, slot.scheduler.config
        self._prompter = prompter
        self._request = request
        self._record = record
        self._written: list[int] = []
        self._count = 0
        self._sent: Sent | None = None
        self._has_token = False  # of the latest generation

    async def run(self, reader: Reader) -> None:
        request, slot = self._request, self._slot
        attempts = resumes = 0
        while True:
            replica, count_before = await slot.take(request, resumes=bool(self._count)), self._count
            try:
                return await self._attempt(replica, request, reader)
            except BackendError as error:
                failure = error
            finally:
                if self._sent:
                    self._forget_sent()
            self.prompt_is_sent = False
            if not self._has_token and slot.put_back(failure, has_answered=self._count > count_before):
                continue
            if self._has_token and isinstance(failure, BusyError) and not self._obstacle_to_resuming():
                rest = await self._rest()  # the engine filled up between two rounds, which is no failure
                if not rest.refusal_by(replica) and slot.put_back(failure, has_answered=True):
                    request = rest
                    continue
            slot.fail(failure, has_answered=self._count > count_before)
            if request.job.streamed and self._count > count_before:
                if isinstance(failure, _OtherPromptError):
                    raise as_api_error(failure, "What it has written answers that other prompt.")
                attempts, resumes = 0, resumes + 1
                request = await self._resumed(failure, resumes)
            else:
                slot.raise_if_spent(attempts := attempts + 1, request, failure)
                if self._count and not request.job.streamed:
                    self._written, self._count, request = [], 0, self._request
                    reader.restart()

    async def _attempt(self, replica: Replica, request: GenerationRequest, reader: Reader) -> None:
        """One generation on one replica."""
        generation, expected = self._begin(replica, request)
        validate, config = DeltaValidator(self._prompter, generation).validate, self._config
        is_first, self.prompt_is_sent, self._has_token = not self._count, True, False
        timeout, checked = config.first_token_timeout_seconds, -1
        if not generation.streamed:
            timeout += config.token_timeout_seconds * generation.max_tokens / _TOKENS_PER_TIMEOUT
        with Watchdog(timeout) as watchdog:
            if is_first and not request.spent:  # a reply that has begun is never called back
                self._sent = Sent(time.monotonic(), request.priority, generation.streamed, watchdog.recall)
                replica.sent[self._sent] = None
            async with aclosing(replica.backend.generate(generation)) as deltas:
                async for delta in deltas:
                    validate(delta)
                    if delta.prompt_tokens is not None and delta.prompt_tokens != checked:
                        checked = delta.prompt_tokens
                        self._check_count(replica, generation, expected, checked)
                    if delta.notices:
                        self._record.notify(*delta.notices)
                    if delta.cached_tokens is not None:
                        replica.reports_cached_tokens = True
                        self.cached_tokens = delta.cached_tokens if is_first else self.cached_tokens
                    if not (delta.ids or delta.unreported or delta.finish):
                        continue  # only a token shows that the engine runs
                    watchdog.is_waiting = False  # a slow client is no stall of the backend's
                    if not self._has_token:
                        self._has_token = True
                        self._forget_sent()
                    replica.deltas += 1
                    self._written += delta.ids
                    self._count += len(delta.ids) + delta.unreported
                    if await reader.read(delta):
                        return
                    watchdog.expect_within(config.token_timeout_seconds)
        raise BackendError("the stream ended before its last event")

    def _forget_sent(self) -> None:
        if self._sent:
            del self.replica.sent[self._sent]
            self._sent = None

    def _begin(self, replica: Replica, request: GenerationRequest) -> tuple[Generation, int]:
        """The generation for this replica, and the prompt count that it should report."""
        assert replica.window is not None
        self.replica, record = replica, self._record
        expected = request.prompt_tokens_on(replica)
        if not self._count:
            self.prompt_tokens = expected
        requested, configured = self._request.max_tokens, request.job.configured_limit
        has_grammar = request.sampling.is_constrained
        written = self._count + request.spent
        grammar_from = request.spent if has_grammar else None
        self.budget = budget_for(replica.window, expected - written, requested, configured, grammar_from)
        record.max_tokens = self.budget.tokens
        if requested and self.budget.tokens < requested and not request.spent:
            record.notify("max_tokens_clamped")
        text = request.text if replica.backend.takes_text else None
        if text and text.neutralized:
            record.notify("markers_neutralized")
        self.respelt_ids = text.respelt_ids if text else None
        if self.respelt_ids:
            record.turns = respelt(record.turns)
        sampling = request.sampling
        record.notify(*replica.backend.notices(sampling))
        if written and any(map(sampling.uses, _KEPT_BY_ENGINE if self._count else _KEPT_BY_ENGINE[1:])):
            record.notify("sampling_restarted")
        if request.job.cache_salt and "cache_salt" in replica.backend.supported:
            sampling = replace(sampling, cache_salt=request.job.cache_salt)
        is_short = self.budget.tokens <= (FIRST_CHECK_TOKENS if request.job.stop_loops else _WHOLE_REPLY_TOKENS)
        is_watched = request.job.streamed or bool(request.stop_strings) or request.may_end_early
        self.by_token = is_watched or not is_short or replica.config.in_process
        part = min(_MOST_TOKENS_PER_PART, int(self._config.token_timeout_seconds / _SLOWEST_TOKEN_SECONDS))
        generation = Generation(
            ids=request.ids,
            images=request.images,
            text=text.text if text else None,
            max_tokens=self.budget.tokens - written,
            sampling=sampling,
            stop_ids=self._prompter.stop_ids,
            stop_strings=request.stop_strings if request.engine_may_stop else (),
            streamed=self.by_token,
            tokens_per_delta=1 if is_watched else max(1, part),
            adapter=request.job.adapter,
            traceparent=record.traceparent,
        )
        return generation, expected

    def _check_count(self, replica: Replica, generation: Generation, ours: int, theirs: int) -> None:
        is_dropped = generation.images and theirs <= len(generation.ids)
        if is_dropped or abs(ours - theirs) > _TOKENS_AROUND_IMAGE * len(generation.images):
            self._slot.report_token_mismatch(replica, ours, theirs)
            problem = "dropped the images" if is_dropped else f"read {theirs} tokens in place of the prompt's {ours}"
            raise _OtherPromptError(f"the engine {problem}")
        if generation.images and not self._count:
            self.prompt_tokens = theirs

    async def _resumed(self, failure: BackendError, resumes: int) -> GenerationRequest:
        obstacle, limit = self._obstacle_to_resuming(), self._config.max_resumes
        if obstacle or resumes > limit:
            why = obstacle or f"it has been resumed {limit} times"
            raise as_api_error(failure, f"The reply cannot be resumed: {why}.")
        return await self._rest()

    def _obstacle_to_resuming(self) -> str | None:
        request = self._request
        if request.sampling.is_constrained:
            return "its grammar would start again"
        if self._prompter.files.is_encoder_decoder:
            return "this model's decoder cannot be given a start"
        if self.replica.backend.takes_text and request.text and request.text.neutralized:
            return "its prompt was changed for the backend that began it"
        return None

    async def _rest(self) -> GenerationRequest:
        """The same request, with the tokens already written as part of its prompt."""
        request, config, prompter = self._request, self._config, self._prompter
        ids = request.ids + self._written
        still_owed = max(0, request.sampling.min_tokens - self._count)
        needs_text = any(replica.backend.takes_text for replica in self._slot.scheduler.replicas)
        return replace(
            request,
            ids=ids,
            sampling=replace(request.sampling, min_tokens=still_owed, prompt_logprobs=None),
            text=await asyncio.to_thread(text_form, prompter, Prompt(ids)) if needs_text else None,
            max_tokens=request.max_tokens and request.max_tokens - self._count,
            resumes=None if config.resume_across_quantizations else self.replica,
        )
