"""Writes one choice: from a replica's deltas to updates, and to the counts of its tokens."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.structs import replace

from gateway.access.caller import Caller
from gateway.backends.base import Backend
from gateway.fleet.served import ChatModel
from gateway.formats.parse_options import ParseOptions
from gateway.grammar.matching import require_thread_if_large
from gateway.output.bounds import fields_at_bound
from gateway.output.conformance import call_fault, conforms, whole_calls
from gateway.output.processor import OutputProcessor
from gateway.pipeline.plan import Choice
from gateway.pipeline.turns.finding import History
from gateway.pipeline.turns.keeping import entries_for
from gateway.routing.failover import FailoverStream
from gateway.routing.request import GenerationRequest
from gateway.routing.slot import Slot
from gateway.types.generation import Constraint, Delta, TextConstraint
from gateway.types.update import Cut, Finish, Part, Reasoning, ReplyTokens, Text, Truncation, Update

Deliver = Callable[[Update], Awaitable[None]]
_INLINE_TOKENS = 4096
_INLINE_BYTES = 2**18  # describing more tokens and alternatives at once would hold up other streams


class ChoiceWriter:
    """By itself, for a choice that takes one generation, as nearly all do."""

    def __init__(
        self, model: ChatModel, caller: Caller, deliver: Deliver, history: History | None, choice: Choice
    ) -> None:
        self._model, self._caller, self._record = model, caller, caller.record
        self._deliver, self._choice, self._is_streamed = deliver, choice, choice.request.job.streamed
        self._history = history
        self._parts: list[Part] = []  # that the client has got
        self._is_respelt = False
        self._has_skipped = False  # a special token, which must not come back unseen in a kept turn
        self._slot = Slot(model.scheduler, caller.record, caller.confirm_quota)  # kept between generations
        self._held_per_token = choice.request.job.held_per_token
        self._spent = 0  # tokens, in all generations
        # Of the latest generation:
        self._stream: FailoverStream | None = None
        self._output: OutputProcessor | None = None
        self._is_read_to_end = False  # engines tell of cached tokens last

    async def run(self) -> Update:
        with self._slot:
            last, tokens = await self._write()
        assert last.finish is not None
        finish = replace(last.finish, tokens=tokens)
        if finish.truncation:
            finish = replace(finish, truncation=replace(finish.truncation, setting=self._setting_of(finish.truncation)))
        self._count_finish(finish)
        last = replace(last, finish=finish)
        if self._choice.request.job.tools:
            await self._count_invalid_calls(self._parts + last.parts, finish.truncation)
        prompt, history = self._choice.prompt, self._history
        # Before the client can send it back. A prompt that ends inside a character has no text to be found by.
        if history and not (prompt.unfinished_ids or self._has_skipped):
            includes_stop = self._choice.request.job.includes_stop
            make = partial(
                entries_for, history, prompt, self._parts + last.parts, finish, self._is_respelt, includes_stop
            )
            entries = make() if self._spent <= _INLINE_TOKENS else await self._caller.run(make)
            await history.store.put(history.owner, entries)
        if self._is_streamed:
            await self._send(last)  # with the slot free again
        return last

    def _setting_of(self, truncation: Truncation) -> str | None:
        if truncation.cause == "configured_limit":
            return self._choice.request.job.limit_setting
        config, window = self._model.config, self._stream.replica.window if self._stream else None
        if truncation.cause == "context_window" and window and window.context_length == config.context_length:
            return f"models.{config.name}.context_length"
        return None

    def _send(self, update: Update) -> Awaitable[None]:
        self._record.has_streamed = True
        self._parts += update.parts
        return self._deliver(update)

    _send_sampled = _send

    async def _write(self) -> tuple[Update, ReplyTokens]:
        """Gives the last update."""
        output = await self._generate(self._choice.request, self._choice.parsing)
        return output.take(), output.sampled

    async def _generate(self, request: GenerationRequest, parsing: ParseOptions) -> OutputProcessor:
        """Delivers a stream's updates but the last, which stays in the processor."""
        counts_prompt = self._choice.counts_prompt and self._stream is None
        self._request, self._parsing, self._output = request, parsing, None
        self._stream = stream = FailoverStream(self._slot, self._model.prompter, request, self._record)
        try:
            await stream.run(self)
        finally:
            if counts_prompt and (self._output or stream.prompt_is_sent):  # also if the client left before a token
                self._count_prompt(stream)
            if self._output:
                self._count_tokens(stream, self._output.tokens, self._first_token_at)
        output = self._output
        assert output is not None and output.finish is not None
        if counts_prompt and self._is_read_to_end and stream.replica.reports_cached_tokens:  # else 0 would be made up
            self._show_cached(stream, 0)
        self._record.notify(*output.notices)
        self._is_respelt |= output.is_respelt
        self._has_skipped |= output.has_skipped
        if request.needs_grammar and (constraint := request.sampling.constraint) is not None:
            await self._check_against(constraint, stream.replica.backend, output)
        return output

    async def _check_against(self, constraint: Constraint, backend: Backend, output: OutputProcessor) -> None:
        """Any engine's grammar can be wrong, and none knows of the request's stops."""
        finish = output.finish
        if finish is None or finish.truncation:
            return

        def check() -> tuple[bool, set[str]]:
            require_thread_if_large(constraint)
            enforced = constraint if isinstance(constraint, TextConstraint) else backend.enforced(constraint)
            return conforms(output.answer, constraint), fields_at_bound(output.answer, enforced)

        is_valid, fields = await self._caller.run(check, inline=output.tokens <= _INLINE_TOKENS)
        is_choice = isinstance(constraint, TextConstraint) and constraint.kind == "choice"
        is_shortened = is_choice and not self._request.job.includes_stop  # "New York" to "New", which may be one too
        if output.early_stop and (is_shortened or not is_valid):
            cut: Cut = "text" if isinstance(constraint, TextConstraint) else "json"
            output.finish = replace(finish, truncation=Truncation(output.early_stop, cut, output.tokens))
        elif not is_valid:
            self._record.notify("schema_broken")
        if fields:
            self._record.notify("schema_bound_reached")
            self._record.fields_at_bound |= fields

    async def read(self, delta: Delta) -> bool:
        assert self._stream is not None
        output = self._output or await self._new_output()
        if size := self._held_per_token * len(delta.ids):
            self._caller.hold(size)
        if size > _INLINE_BYTES or delta.prompt_logprobs:
            await self._caller.run(partial(output.feed, delta, self._stream.budget))
        else:
            output.feed(delta, self._stream.budget)
        while self._parsing.checked_tools and (held := output.held_call):
            check = partial(conforms, held.arguments, self._choice.grammars.arguments[held.handover.name])
            output.settle(held, is_valid=await self._caller.run(check, inline=output.tokens <= _INLINE_TOKENS))
        if output.finish:
            self._is_read_to_end = delta.finish is not None or delta.cached_tokens is not None
        elif self._is_streamed:
            await self._send_sampled(output.take())
        return output.finish is not None

    def restart(self) -> None:
        self._output = None

    async def _new_output(self) -> OutputProcessor:
        request, index, prompter = self._request, self._choice.index, self._model.prompter
        assert self._stream is not None
        job, logprobs = request.job, request.sampling.logprobs
        prompt_ids = None if request.spent else self._stream.respelt_ids or request.ids
        if not request.spent:
            self._record.prompt_length = self._stream.prompt_tokens
        self._first_token_at = time.monotonic()
        self._output = OutputProcessor(
            index, prompter, self._parsing, logprobs, prompt_ids, job.stop_loops, request.spent, job
        )
        self._output.may_be_continued = self._history is not None
        if (cut := self._choice.prompt.continues) and self._history and not self._choice.parsing.may_hand_over:
            begun = self._history.conversation.messages[-1]
            sent = (
                Reasoning(begun.get("reasoning_content", "") if cut.new_turn else ""),
                Text(begun["content"][cut.prefilled :]),
            )
            await self._caller.run(partial(self._output.replay, cut.ids, sent))
        return self._output

    def _count_prompt(self, stream: FailoverStream) -> None:
        metrics, usage = stream.replica.metrics, self._record.usage
        usage.prompt_tokens += stream.prompt_tokens
        metrics.prompt_tokens.inc(stream.prompt_tokens)
        if stream.cached_tokens:
            self._show_cached(stream, stream.cached_tokens)
            metrics.cached_tokens.inc(stream.cached_tokens)

    def _show_cached(self, stream: FailoverStream, tokens: int) -> None:
        # From an engine that has one cache for all keys, the count would confirm a guess at another key's text.
        if "cache_salt" in stream.replica.backend.supported or not self._caller.has_neighbours:
            self._record.usage.cached_tokens = (self._record.usage.cached_tokens or 0) + tokens

    def _count_tokens(self, stream: FailoverStream, spent: int, began: float) -> None:
        """Also for a generation that was left or failed: its tokens were written all the same."""
        metrics, tokens = stream.replica.metrics, spent - self._spent
        self._record.usage.completion_tokens += tokens
        metrics.completion_tokens.inc(tokens)
        if stream.by_token and not self._spent:
            self._record.first_token_seconds = seconds = began - self._record.arrived
            metrics.first_token.observe(seconds)
            if tokens > 1:
                metrics.per_token.observe((time.monotonic() - began) / (tokens - 1))
        self._spent = spent

    async def _count_invalid_calls(self, parts: list[Part], truncation: Truncation | None) -> None:
        assert self._stream is not None
        job = self._choice.request.job
        tools = {name: job.schema_of(name) for name in job.tools}
        for name, arguments in whole_calls(parts, truncation):
            check = partial(call_fault, tools, name, arguments)
            if fault := await self._caller.run(check, inline=self._spent <= _INLINE_TOKENS):
                self._stream.replica.metrics.invalid_calls[fault].inc()

    def _count_finish(self, finish: Finish) -> None:
        assert self._stream is not None
        metrics, record = self._stream.replica.metrics, self._record
        record.usage.reasoning_tokens += finish.reasoning_tokens
        record.count_finish(finish, self._spent, metrics)
        metrics.budget_used.observe(min(1, self._spent / self._stream.budget.tokens))
