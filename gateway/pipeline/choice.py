"""Writes one choice: from a replica's deltas to updates, and to the counts of its tokens."""

import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from msgspec.structs import replace

from gateway.access.caller import Caller
from gateway.fleet.served import ChatModel
from gateway.formats.parse_options import HeldCall, ParseOptions
from gateway.output.processor import OutputProcessor
from gateway.pipeline.plan import Choice
from gateway.routing.failover import FailoverStream, Restart
from gateway.routing.request import GenerationRequest
from gateway.routing.slot import Slot
from gateway.types.update import Finish, ReplyTokens, Update

Deliver = Callable[[Update], Awaitable[None]]


class ChoiceWriter:
    """By itself, for a choice that takes one generation, as nearly all do."""

    def __init__(self, model: ChatModel, caller: Caller, deliver: Deliver, choice: Choice) -> None:
        self._model, self._caller, self._record = model, caller, caller.record
        self._deliver, self._choice = deliver, choice
        self._stream: FailoverStream | None = None  # of the latest generation
        self._spent = 0  # tokens, in all generations

    async def run(self) -> Update:
        last, tokens = await self._write()
        assert last.finish is not None
        self._count_finish(last.finish)
        last = replace(last, finish=replace(last.finish, tokens=tokens))
        if self._choice.request.job.streamed:
            self._record.has_streamed = True
            await self._deliver(last)  # with the slot free again
        return last

    async def _write(self) -> tuple[Update, ReplyTokens]:
        """Gives the last update."""
        output = await self._generate(self._choice.request, self._choice.parsing, self._deliver)
        return output.take(), ReplyTokens(output.ids)

    async def _generate(
        self,
        request: GenerationRequest,
        parsing: ParseOptions,
        deliver: Deliver,
        conforms: Callable[[HeldCall], Awaitable[bool]] | None = None,
    ) -> OutputProcessor:
        """Delivers a stream's updates but the last, which stays in the processor. `conforms` judges held calls."""
        record, counts_prompt = self._record, self._choice.counts_prompt and self._stream is None
        output, first_token_at = None, 0.0
        with Slot(self._model.scheduler, record) as slot:
            self._stream = stream = FailoverStream(slot, self._model.prompter, request, record)
            try:
                async with aclosing(stream.deltas()) as deltas:
                    async for delta in deltas:
                        if isinstance(delta, Restart):
                            output = None
                            continue
                        if output is None:
                            output, first_token_at = self._new_output(request, parsing), time.monotonic()
                        output.feed(delta, stream.budget)
                        while conforms and (held := output.held_call):
                            output.settle(held, is_valid=await conforms(held))
                        if output.finish:
                            break
                        if request.job.streamed:
                            record.has_streamed = True
                            await deliver(output.take())
            finally:
                if counts_prompt and (output or stream.prompt_is_sent):  # also if the client left before any token
                    self._count_prompt(stream)
                if output:
                    self._count_tokens(stream, output.tokens, first_token_at)
        assert output is not None
        return output

    def _new_output(self, request: GenerationRequest, parsing: ParseOptions) -> OutputProcessor:
        index, prompter, job, spent = self._choice.index, self._model.prompter, request.job, request.spent
        prompt_ids = None if spent else request.ids
        return OutputProcessor(
            index, prompter, parsing, request.sampling.logprobs, prompt_ids, job.stop_loops, spent, job
        )

    def _count_prompt(self, stream: FailoverStream) -> None:
        metrics, usage = stream.replica.metrics, self._record.usage
        usage.prompt_tokens += stream.prompt_tokens
        metrics.prompt_tokens.inc(stream.prompt_tokens)
        if stream.cached_tokens:
            usage.cached_tokens += stream.cached_tokens
            metrics.cached_tokens.inc(stream.cached_tokens)

    def _count_tokens(self, stream: FailoverStream, spent: int, began: float) -> None:
        """Also for a generation that was left or failed: its tokens were written all the same."""
        metrics, tokens = stream.replica.metrics, spent - self._spent
        self._record.usage.completion_tokens += tokens
        metrics.completion_tokens.inc(tokens)
        if stream.by_token and not self._spent:
            metrics.first_token.observe(began - self._record.arrived)
            if tokens > 1:
                metrics.per_token.observe((time.monotonic() - began) / (tokens - 1))
        self._spent = spent

    def _count_finish(self, finish: Finish) -> None:
        assert self._stream is not None
        metrics, record = self._stream.replica.metrics, self._record
        record.usage.reasoning_tokens += finish.reasoning_tokens
        record.finish_reasons.append(finish.reason)
        metrics.finishes[finish.reason].inc()
        metrics.output.observe(self._spent)
        metrics.budget_used.observe(min(1, self._spent / self._stream.budget.tokens))
        if truncation := finish.truncation:
            record.truncation = replace(truncation, unfinished_ids=())  # no part of a reply is logged
            metrics.count_truncation(truncation)
