"""A choice that takes several generations, since no engine can leave reasoning free and still hold what follows.

The model writes freely until the parser hands over. The gateway then writes the markers that must come next, in the
model's own format, and the model goes on under a grammar.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from gateway.access.caller import Caller
from gateway.config.reply_format import written
from gateway.fleet.served import ChatModel
from gateway.formats import writer
from gateway.formats.grammar import NO_ARGUMENTS
from gateway.formats.parse_options import Handover, ParseOptions
from gateway.formats.parser import new_call_id
from gateway.formats.syntax import CallSyntax
from gateway.output.processor import OutputProcessor
from gateway.pipeline.choice import ChoiceWriter, Deliver
from gateway.pipeline.plan import Choice, text_for_backends
from gateway.pipeline.prompts import opening_for, starts_freely
from gateway.pipeline.reuse import reuse_sampled
from gateway.pipeline.turns.finding import History
from gateway.prompt.budget import Budget
from gateway.prompt.splice import joined
from gateway.routing.request import GenerationRequest
from gateway.types.errors import ApiError
from gateway.types.generation import Constraint
from gateway.types.image import added_tokens
from gateway.types.update import CallArguments, CallStart, Cut, Finish, Part, ReplyTokens, Text, Truncation, Update

_JSON_SHAPES = ("object", "json")  # in which arguments stand as the model wrote them under a grammar
_MAX_CLOSINGS = 4  # a model that opens its reasoning again each time would cost a generation for each token


class _CutError(Exception):
    """A limit has ended the reply, or a stop has broken it off."""

    def __init__(self, truncation: Truncation) -> None:
        self.truncation = truncation


class SteeredChoiceWriter(ChoiceWriter):
    def __init__(
        self, model: ChatModel, caller: Caller, deliver: Deliver, history: History | None, choice: Choice
    ) -> None:
        super().__init__(model, caller, deliver, history, choice)
        assert choice.parsing.syntax is not None
        self._syntax, self._grammars, self._prompter = choice.parsing.syntax, choice.grammars, model.prompter
        self._starts_freely = starts_freely(choice.request.job, choice.prompt)
        self._prompt = choice.prompt  # with all of the reply that holds
        self._tokens = ReplyTokens()  # of that reply
        self._sampled = ReplyTokens()  # by the latest generation, and not in the prompt
        self._certain = 0  # how many of those hold
        self._owed: list[str] | None = None  # the pieces that must follow them
        self._convert: Callable[[list[Part]], list[Part]] = list  # of the latest generation's parts
        self._lists_logprobs = True
        self._reasoning_tokens = self._calls = self._closings = 0
        self._has_broken_call = False
        self._stop_string: str | None = None
        self._unsent: list[Update] = []
        self._withheld = ""  # what the model has written of a call that the client has yet to get

    async def _write(self) -> tuple[Update, ReplyTokens]:
        try:
            await self._steer()
            has_called = self._calls and not self._has_broken_call
            finish = Finish("tool_calls" if has_called else "stop", None, self._reasoning_tokens, self._stop_string)
        except _CutError as cut:
            truncation = replace(cut.truncation, unfinished_text=self._withheld + cut.truncation.unfinished_text)
            reason: Literal["stop", "length"] = "stop" if truncation.is_by_stop else "length"
            finish = Finish(reason, truncation, self._reasoning_tokens, self._stop_string)
        if finish.reason != "length" and self._output and self._output.finish:
            finish = replace(finish, requested_stop=self._output.finish.requested_stop)
        await self._settle()
        tokens = self._tokens.then(self._sampled)
        # Only now are the ids certain, since the gateway may have had to take some back.
        last = replace(self._take_unsent(), ids=tokens.ids, finish=finish)
        return replace(last, id_logprobs=None if last.logprobs is None else tokens.logprobs), tokens

    async def _steer(self) -> None:
        parsing = self._choice.parsing
        handover = await self._write_freely(parsing) if self._starts_freely else Handover(0)
        while handover:
            if handover.is_forbidden:  # any reasoning is behind it, and so are any calls, which then end the reply
                self._record.notify("call_regenerated")
                self._prompt = replace(self._prompt, may_reason=False)
                if self._calls:
                    self._append(lambda: written(self._syntax.calls[0].form.close))
            if handover.is_capped:
                self._record.notify("reasoning_capped")
                self._closings += 1
                self._append(lambda: writer.close_reasoning(self._syntax.description, is_open=True))
                if parsing.must_write and not (parsing.must_write == "answer" and parsing.tools):
                    handover = Handover(0)
                    continue
                parsing = replace(parsing, max_reasoning_tokens=0 if self._closings < _MAX_CLOSINGS else None)
                handover = await self._write_freely(replace(parsing, in_reasoning=False, new_turn=True))
            elif handover.call is None and self._calls:
                if (
                    self._sampled.has_end_token and not handover.is_forbidden
                ):  # the model ended its turn, so nothing is taken back
                    self._owed = None
                return None
            elif handover.call is None and parsing.must_write == "answer":
                return await self._write_answer()
            else:
                call = handover.call or self._syntax.calls[0]
                await self._write_call(call, handover.name or await self._open_call(), handover)
                if not parsing.parallel_calls:
                    return None
                after = replace(parsing, in_reasoning=False, new_turn=False, after_call=call)
                handover = await self._write_freely(after, optional=True)
        return None

    async def _write_freely(self, parsing: ParseOptions, *, optional: bool = False) -> Handover | None:
        """`optional`: the reply is whole without it, so it may end here if no room is left."""
        await self._settle()
        if optional and self._exhausted_limit():
            return None
        if parsing.max_reasoning_tokens:  # one budget for all generations
            parsing = replace(
                parsing, max_reasoning_tokens=max(0, parsing.max_reasoning_tokens - self._reasoning_tokens)
            )
        output = await self._step(replace(parsing, calls_before=self._calls), None, "text")
        self._calls, self._has_broken_call = output.calls, output.has_broken_call
        if handover := output.handover:
            self._certain, rest = output.written_before(handover.offset)
            self._prompt, self._owed = replace(self._prompt, in_reasoning=handover.in_reasoning), [rest]
        return handover

    async def _write_answer(self) -> None:
        self._open(None)
        parsing = ParseOptions(is_json=self._choice.parsing.is_json, stop_strings=self._choice.parsing.stop_strings)
        await self._step(parsing, self._grammars.answer, "json" if parsing.is_json else "text")

    async def _open_call(self) -> str:
        """Writes a call's head for the model, and gives the tool's name."""
        grammars, form = self._grammars, self._syntax.calls[0].form
        names = list(grammars.arguments)
        self._open(names)
        if grammars.name is None:
            return names[0]

        def keep(parts: list[Part]) -> list[Part]:
            self._withheld += "".join(part.text for part in parts if isinstance(part, Text))
            return []

        await self._step(ParseOptions(), grammars.name, "tool_call", keep)
        name = _read_name(self._withheld, names)
        if len(names) > 1:
            self._append(lambda name: writer.open_call(form, name).removeprefix(writer.open_call(form)), name)
        return name

    async def _write_call(self, call: CallSyntax, name: str, handover: Handover) -> None:
        form, schema, index, rejected = call.form, self._grammars.arguments[name], self._calls, handover.arguments
        if handover.call:  # the model wrote the head itself
            self._append(partial(writer.before_arguments, form), name)
        start: list[Part] = [CallStart(index, new_call_id(self._syntax), name)]
        pieces: list[str] = []

        def as_arguments(parts: list[Part]) -> list[Part]:
            self._withheld = ""
            pieces.append(text := "".join(part.text for part in parts if isinstance(part, Text)))
            return [*([start.pop()] if start else []), *([CallArguments(index, text)] if text else [])]

        self._calls += 1
        await self._settle()
        if handover.name:
            self._withheld = name if rejected is None else f"{name} {rejected}"
        if rejected is not None and not self._model.scheduler.can_serve(self._request_for(schema, ParseOptions())):
            self._record.notify("strict_not_enforced")
            self._unsent.append(self._update(as_arguments([Text(rejected)])))
        elif schema == NO_ARGUMENTS:
            self._unsent.append(self._update(as_arguments([Text("{}")])))
        else:
            if rejected is not None:
                self._record.notify("call_regenerated")
            await self._step(ParseOptions(), schema, "tool_call", as_arguments)
        if self._sampled.ids and schema != NO_ARGUMENTS and form.shape in _JSON_SHAPES and not form.quote:
            self._certain = len(self._sampled.ids) - self._sampled.has_end_token
            self._append(lambda: ("}" if form.shape == "object" else "") + written(form.tail))
        else:  # the model goes on from the call as it would have written it
            self._append(partial(_rest_of_call, call), name, _parsed(pieces))

    def _open(self, names: list[str] | None) -> None:
        if self._starts_freely:  # else the prompt has it
            self._owe(opening_for(self._prompter, self._prompt, names))

    def _append(self, write: Callable[..., str], *values: Any) -> None:
        self._owe(self._prompter.written(write, *values))

    def _owe(self, pieces: list[str]) -> None:
        self._owed = joined(self._owed or [""], pieces)
        self._prompt = replace(self._prompt, in_reasoning=False, may_reason=False)

    async def _settle(self) -> None:
        """Adds to the prompt what holds of the latest generation, and what the gateway must write after it."""
        if self._owed is None:
            return
        sampled, length = self._sampled, len(self._prompt.ids)
        spare = sampled.ids[self._certain : len(sampled.ids) - sampled.has_end_token]
        reused, owed = reuse_sampled(self._prompter, spare, self._owed)
        sampled = sampled[: self._certain + reused]
        self._prompt = await self._caller.run(partial(self._prompter.continued, self._prompt, sampled.ids, owed))
        self._tokens = self._tokens.then(sampled, self._prompt.ids[length + len(sampled.ids) :])
        self._sampled, self._certain, self._owed = ReplyTokens(), 0, None

    async def _step(
        self,
        parsing: ParseOptions,
        schema: Constraint | None,
        cut: Cut,
        convert: Callable[[list[Part]], list[Part]] = list,
    ) -> OutputProcessor:
        """One generation. `cut` is what a limit would cut here, where the parser cannot say."""
        await self._settle()
        if limit := self._exhausted_limit():
            raise _CutError(Truncation(limit.cause, cut, limit.tokens))
        request = self._request_for(schema, parsing)
        if self._prompt is not self._choice.prompt and self._model.needs_text:
            text = await self._caller.run(partial(text_for_backends, self._model, self._prompt, is_continued=True))
            request = replace(request, text=text)
        self._convert, self._lists_logprobs = convert, cut != "tool_call"
        output = await self._generate(request, parsing)
        assert output.finish is not None
        self._hold(output.take())
        self._sampled, self._stop_string = output.sampled, output.finish.stop_string
        self._reasoning_tokens += output.finish.reasoning_tokens
        if truncation := output.finish.truncation:
            raise _CutError(truncation if parsing.syntax else replace(truncation, cut=cut))
        return output

    def _send_sampled(self, update: Update) -> Awaitable[None]:
        self._hold(update)
        return self._send(self._take_unsent())

    def _hold(self, update: Update) -> None:
        logprobs = update.logprobs if self._lists_logprobs else None
        self._unsent.append(replace(update, parts=self._convert(update.parts), logprobs=logprobs))

    def _request_for(self, schema: Constraint | None, parsing: ParseOptions) -> GenerationRequest:
        request = self._choice.request
        sampling = request.sampling.under(schema)
        if schema is None:
            sampling = replace(sampling, min_tokens=max(0, sampling.min_tokens - self._spent))
        else:  # it ends where its grammar does
            sampling = replace(sampling, min_tokens=0, ignore_eos=False)
        return replace(
            request,
            ids=self._prompt.ids,
            sampling=sampling,
            # Only a call that is written again needs more of a replica than the first generation did.
            refusals={} if schema and not request.needs_grammar else request.refusals,
            needs_grammar=request.needs_grammar or schema is not None,
            affinity=replace(request.affinity, is_later_turn=True) if self._spent else request.affinity,
            spent=self._spent,
            stop_strings=parsing.stop_strings,
            engine_may_stop=parsing.is_plain,
            may_end_early=not parsing.is_plain,
        )

    def _exhausted_limit(self) -> Budget | None:
        if self._stream is None:
            return None
        request, window = self._choice.request, self._stream.replica.window
        assert window is not None
        for tokens, cause in (
            (request.max_tokens, "request_limit"),
            (request.job.configured_limit, "configured_limit"),
        ):
            if tokens and self._spent >= tokens:
                return Budget(tokens, cause)  # type: ignore[arg-type]
        length = len(self._prompt.ids) + added_tokens(request.images, self._stream.replica.status.image_profile)
        if length > window.max_prompt_tokens:
            has_room = window.room_after(length) > 0
            return Budget(self._spent, "backend_limit" if has_room else "context_window")
        return None

    def _update(self, parts: list[Part]) -> Update:
        return Update(self._choice.index, parts, [], None, None)

    def _take_unsent(self) -> Update:
        updates, self._unsent = self._unsent, []
        logprobs = [token for update in updates for token in update.logprobs or ()]
        return Update(
            self._choice.index,
            [part for update in updates for part in update.parts],
            [],
            None if self._choice.request.sampling.logprobs is None else logprobs,
            None,
            next((update.prompt_ids for update in updates if update.prompt_ids), None),
        )


def _rest_of_call(call: CallSyntax, name: str, arguments: Any) -> str:
    body = writer.write_body(call.form, name, arguments)
    return body.removeprefix(writer.before_arguments(call.form, name)) + written(call.form.tail)


def _parsed(pieces: list[str]) -> Any:
    try:
        return msgspec.json.decode("".join(pieces))
    except (msgspec.DecodeError, RecursionError):
        return "".join(pieces)


def _read_name(text: str, names: list[str]) -> str:
    if isinstance(said := _parsed([text]), dict) and said.get("name") in names:
        return str(said["name"])
    message = "The backend failed: it did not follow the schema under which the model names a tool."
    raise ApiError(502, "backend_failed", message)
