"""Writes one generation from the model's ids, and decides where and why it ends. Backends only report."""

from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from gateway.formats.parse_options import Handover, HeldCall, ParseOptions
from gateway.formats.parser import SURELY_A_MARKER, ReplyParser, new_call_id
from gateway.output.decoding import Decoder
from gateway.output.loops import LoopDetector, ends_in_loop
from gateway.output.open_json import ends_inside_json
from gateway.output.parts import Parts
from gateway.output.positions import Positions
from gateway.output.stops import StopMatcher
from gateway.output.tokens import describe, describe_prompt, finite
from gateway.output.unexplained import has_unexplained_marker
from gateway.prompt.budget import Budget
from gateway.prompt.prompter import Prompter
from gateway.types.generation import Delta, Logprobs
from gateway.types.job import JobOptions, Texts
from gateway.types.notice import Notice
from gateway.types.update import (
    Cause,
    Cut,
    Finish,
    Part,
    Reasoning,
    ReplyTokens,
    Text,
    TokenLogprob,
    Truncation,
    Update,
)

_PLAIN_JOB = JobOptions(input=Texts([]), size=0)
_NO_IDS = frozenset[int]()


class OutputProcessor:
    def __init__(
        self,
        choice: int,
        prompter: Prompter,
        parsing: ParseOptions,
        top_logprobs: int | None,
        prompt_ids: list[int] | None = None,
        stop_loops: bool = False,
        spent: int = 0,
        options: JobOptions = _PLAIN_JOB,
    ) -> None:
        """`spent` is how many tokens earlier generations of this choice have written."""
        self.tokens = spent
        self.ids: list[int] = []
        self.finish: Finish | None = None
        self.handover: Handover | None = None
        self.calls, self.has_broken_call = parsing.calls_before, False
        self.is_respelt = False  # the engine has not reported every id
        self.may_be_continued = False  # from its very ids, so what may begin a marker can wait for that
        self.has_skipped = False  # a special token, as the request asked
        self.early_stop: Cause | None = None  # a stop of the request's ended it before the model did
        self.notices: set[Notice] = set()
        self._choice, self._prompter, self._parsing, self._options = choice, prompter, parsing, options
        self._vocabulary = vocabulary = prompter.vocabulary
        self._stop_ids = options.sampling.stop_ids(prompter.stop_ids)
        self._model_stop_ids = _NO_IDS if options.sampling.ignore_eos else prompter.stop_ids
        self._skipped_ids = _skippable(prompter, parsing) if options.skips_special_tokens else _NO_IDS
        self._begun_ids = () if spent else parsing.unfinished_ids
        self._top_logprobs = 0 if top_logprobs is None and options.lists_tokens else top_logprobs
        # The stages that a token passes:
        self._loops = LoopDetector(vocabulary.bytes_of) if stop_loops else None
        opens_chat_turn = parsing.new_turn and not isinstance(options.input, Texts)
        space = prompter.format.leading_space.encode() if opens_chat_turn and prompter.format else b""
        self._decoder = Decoder(vocabulary, self._begun_ids, parsing.new_turn and vocabulary.adds_space, space)
        self._parser = None if parsing.is_plain else ReplyParser(parsing)
        if self._parser and top_logprobs is not None:
            self._parser.text_spans = []
        self._positions = Positions()
        kept = options.stop_strings if options.includes_stop else ()
        self._parts = Parts(StopMatcher(parsing.stop_strings, kept) if parsing.stop_strings else None)
        self._is_plain = not (self._parser or parsing.stop_strings or self._skipped_ids) and self._top_logprobs is None
        self._has_end_token = self._is_replaying = False
        self._named_stop_id: int | None = None
        self._replayed_reasoning = 0
        self._id_logprobs: list[float | None] = []
        # For the next update:
        self._taken_ids = self._taken_parts = 0
        self._logprobs: list[TokenLogprob] = []
        self._prompt_ids = prompt_ids
        self._prompt: list[TokenLogprob] | None = None

    def replay(self, ids: list[int], sent: Sequence[Text | Reasoning]) -> None:
        """Reads a cut reply again, so that this one goes on in its state. The client has got `sent` of it."""
        listed, self._top_logprobs, self._is_replaying = self._top_logprobs, None, True
        self._write_singly(ids, None)
        self._parts.start_after(sent)
        self._replayed_reasoning = self._reasoning_tokens()
        self._top_logprobs, self._is_replaying, self._begun_ids = listed, False, tuple(ids)
        self.tokens, self.ids = 0, []
        if self._parser and self._parser.text_spans:
            self._parser.text_spans.clear()

    def feed(self, delta: Delta, budget: Budget) -> None:
        if self._prompt_ids and self._options.echoes_prompt and not self._prompt:
            alternatives = self._options.sampling.prompt_logprobs or 0
            self._prompt = describe_prompt(self._vocabulary, self._prompt_ids, delta.prompt_logprobs, alternatives)
        if delta.unreported:
            self.tokens, self.is_respelt = self.tokens + delta.unreported, True
        if delta.logprobs:
            self._id_logprobs += [finite(each.chosen) for each in delta.logprobs]
        if self._loops and (needed := self._loops.feed(delta.ids)) and self.tokens + needed < budget.tokens:
            budget = Budget(self.tokens + needed, "loop")
        room = budget.tokens - self.tokens
        if self._is_plain and len(delta.ids) < room and not delta.finish and self._stop_ids.isdisjoint(delta.ids):
            self._write_plainly(delta.ids)  # nearly every token
            return
        ids = delta.ids[: max(0, room)]
        has_stopped = len(ids) == len(delta.ids) and delta.finish == "stop"
        end = self._stop_token_at(ids, has_stopped)
        if self._is_plain:
            self._write_plainly(ids[:end])
        elif self._write_singly(ids[:end], delta.logprobs):
            self._end(None)
            return
        if end is not None:
            self._end_at(ids[end], delta.logprobs[end] if delta.logprobs else None)
        elif has_stopped:
            self._end(None)
        elif self.tokens >= budget.tokens:
            self._end(budget)
        elif delta.finish:
            self._end(Budget(self.tokens, "backend_limit"))

    def take(self) -> Update:
        parts, ids = self._parts.released[self._taken_parts :], self.ids[self._taken_ids :]
        update = Update(self._choice, parts, ids, None, self.finish, self._prompt_ids, self._prompt)
        if self._top_logprobs is not None:
            scores = self._id_logprobs[self._taken_ids : len(self.ids)]
            update, self._logprobs = replace(update, logprobs=self._logprobs, id_logprobs=scores), []
        self._taken_parts += len(parts)
        self._taken_ids += len(ids)
        self._prompt_ids = self._prompt = None
        return update

    @property
    def sampled(self) -> ReplyTokens:
        return ReplyTokens(self.ids, self._id_logprobs[: len(self.ids)], (), self._has_end_token)

    @property
    def answer(self) -> str:
        return self._parts.answer

    @property
    def held_call(self) -> HeldCall | None:
        return self._parts.held_call

    def settle(self, held: HeldCall, *, is_valid: bool) -> None:
        """Releases a held call, or ends the generation where that call's body began."""
        assert self._parsing.syntax is not None
        if is_valid:
            self._parts.release_call(new_call_id(self._parsing.syntax))
            return
        # Later tokens of the same delta go too, so that usage does not depend on how an engine groups them.
        tokens = self._parts.drop_call()
        del self.ids[len(self.ids) - (self.tokens - tokens) :]
        self.tokens, self._has_end_token = tokens, False
        self.handover, self.calls = replace(held.handover, arguments=held.arguments), held.index
        self.finish = Finish("stop", None, self._reasoning_tokens())
        self._look_for_markers()

    def written_before(self, offset: int) -> tuple[int, str]:
        """How many ids lead up to a place in the parser's text, and the text that is left if it is inside a token."""
        count = self._positions.tokens_before(offset)
        while 0 < count < len(self.ids) and self._vocabulary.continues_character(self.ids[count]):
            count -= 1
        rest = self._vocabulary.decode(id_ for id_ in self.ids[count:] if id_ not in self._skipped_ids)
        return count, rest[: offset - self._positions.ends[count]]

    def _stop_token_at(self, ids: list[int], engine_stopped: bool) -> int | None:
        if not self._stop_ids.isdisjoint(ids):
            return next(at for at, id_ in enumerate(ids) if id_ in self._stop_ids)
        # An engine may know an end token that the model's files do not name.
        if engine_stopped and ids and ids[-1] in self._prompter.marker_ids:
            return len(ids) - 1
        return None

    def _write_plainly(self, ids: list[int]) -> None:
        self.tokens += len(ids)
        self.ids += ids
        if text := self._decoder.feed(ids):
            self._parts.released.append(Text(text))

    def _write_singly(self, ids: list[int], logprobs: list[Logprobs] | None) -> bool:
        """Token by token, so that usage ends at the very token that completes a stop. True if one did."""
        parser, ends, cap = self._parser, self._positions.ends, self._parsing.max_reasoning_tokens
        for at, id_ in enumerate(ids):
            self.tokens += 1
            self.ids.append(id_)
            if id_ in self._skipped_ids:
                self.has_skipped = True
                ends.append(ends[-1])
                continue
            text = self._decoder.feed([id_])
            if parser is None:
                self._add([Text(text)])
            else:
                marker = self._prompter.marker_characters.get(id_)
                read = text.removesuffix(self._vocabulary.decode([id_])) + marker if marker else text
                ends.append(ends[-1] + len(read))
                self._add(parser.feed(read))
            if (alternatives := self._top_logprobs) is not None:
                self._list(describe(self._vocabulary, id_, text, logprobs[at] if logprobs else None, alternatives))
            if self._parts.stop_string or (parser and parser.done):
                return True
            if cap is not None and parser and parser.section == "reasoning" and self._reasoning_tokens() >= cap:
                self._add(parser.finish("", was_cut=True))
                self.handover = Handover(parser.kept, in_reasoning=True, is_capped=True)
                return True
        return False

    def _add(self, parts: Sequence[Part | HeldCall]) -> None:
        self._parts.add(parts, self.tokens, not self._is_replaying and self.tokens > self._options.sampling.min_tokens)

    def _list(self, token: TokenLogprob | None) -> None:
        """Only the answer's tokens have logprobs."""
        if self._parser and (spans := self._parser.text_spans) is not None:
            self._logprobs += self._positions.of_answer(token, spans)
        elif token:
            self._logprobs.append(token)

    def _reasoning_tokens(self) -> int:
        if self._parser is None:
            return 0
        return max(0, self._positions.tokens_in(self._parser.reasoning_spans) - self._replayed_reasoning)

    def _look_for_markers(self) -> None:
        ids = self.ids[:-1] if self._has_end_token else self.ids
        if has_unexplained_marker(self._prompter, self._options, self._parsing.tools, ids, self._parts):
            self.notices.add("unexplained_marker")

    def _end_at(self, id_: int, logprobs: Logprobs | None) -> None:
        """A stop token counts, and is no part of the text unless the request named it and asked for that."""
        vocabulary, options, token = self._vocabulary, self._options, None
        self._named_stop_id = id_ if id_ in options.sampling.stop_token_ids else None
        if options.includes_stop and self._named_stop_id is not None and id_ not in vocabulary.special_ids:
            self._write_singly([id_], [logprobs] if logprobs else None)
        else:
            self.tokens, self._has_end_token = self.tokens + 1, True
            self.ids.append(id_)
            if self._top_logprobs is not None:
                token = describe(vocabulary, id_, vocabulary.decode([id_]), logprobs, self._top_logprobs)
        self._end(None, token)

    def _end(self, limit: Budget | None, end_token: TokenLogprob | None = None) -> None:
        unfinished_ids = self._flush(was_cut=limit is not None)
        self._look_for_markers()
        if limit and not self._parts.stop_string:
            self.finish = Finish("length", self._cut_by_limit(limit, unfinished_ids), self._reasoning_tokens())
            return
        matched = self._parts.stop_string
        stop = matched if matched in self._options.stop_strings else self._named_stop_id
        if stop is not None and not (self.handover or stop in self._model_stop_ids):
            self.early_stop = "stop_string" if isinstance(stop, str) else "stop_token"
        truncation = self._cut_by_stop(self.early_stop) if self.early_stop else None
        if self._parser and self._parser.section == "reasoning" and not (self.handover or truncation):
            self.notices.add("unexplained_marker")  # reasoning that is never closed may have been an answer
        reason: Literal["tool_calls", "stop"] = "tool_calls" if self.calls and not self.has_broken_call else "stop"
        self.finish = Finish(reason, truncation, self._reasoning_tokens(), matched, end_token, requested_stop=stop)

    def _flush(self, *, was_cut: bool) -> list[int]:
        """Releases what each stage holds. Gives the ids of a character that is left to a continuation."""
        parser, vocabulary = self._parser, self._vocabulary
        rest, unfinished_ids = self._decoder.flush(), list[int]()
        if rest and was_cut:
            rest, unfinished_ids = "", vocabulary.last_run([*self._begun_ids, *self.ids])
        may_have_replaced = rest or self._decoder.has_replacement
        if may_have_replaced and not vocabulary.is_text([*self._begun_ids, *self.ids], not was_cut):
            self.notices.add("bytes_replaced")
        if parser:
            parts = [] if parser.done else parser.finish(rest, was_cut=was_cut)
            if not (was_cut and self.may_be_continued and parser.section == "reasoning" and _may_pad_a_marker(parts)):
                self._add(parts)
            self._list(None)
            self.handover = self.handover or (None if was_cut else parser.handover)
            self.calls, self.has_broken_call = parser.calls_begun, parser.calls_begun > parser.calls_ended
        elif rest:
            self._add([Text(rest)])
        self._parts.flush(self.tokens)
        return unfinished_ids

    def _cut_by_limit(self, limit: Budget, unfinished_ids: list[int]) -> Truncation:
        parser = self._parser
        cut: Cut = parser.section if parser else "text"
        if cut == "text" and (self._parsing.is_json or self._ends_inside_json()):
            cut = "json"
        looping = limit.cause == "loop" or ends_in_loop(self.ids, self._vocabulary.bytes_of)
        left = parser.unfinished if parser else ""
        return Truncation(limit.cause, cut, limit.tokens, looping, tuple(unfinished_ids), left)

    def _cut_by_stop(self, cause: Cause) -> Truncation | None:
        """A stop is meant to end an answer's text. Anything else that it ends is broken."""
        if self.has_broken_call:
            return Truncation(cause, "tool_call", self.tokens)
        if self._parser and self._parser.section == "reasoning":
            return Truncation(cause, "reasoning", self.tokens)
        return Truncation(cause, "json", self.tokens) if self._ends_inside_json() else None

    def _ends_inside_json(self) -> bool:
        given = self._options.input
        begun = given.messages[-1]["content"] if not isinstance(given, Texts) and given.continue_final_message else ""
        return ends_inside_json(begun + self.answer)


def _skippable(prompter: Prompter, parsing: ParseOptions) -> frozenset[int]:
    """The special tokens but those that the parser or a stop string needs."""
    special, added = prompter.vocabulary.special_ids, prompter.vocabulary.added
    stops = "\n".join(parsing.stop_strings)
    in_stops = [id_ for id_ in special if added[id_] in stops] if stops else ()
    return special.difference(in_stops, () if parsing.is_plain else prompter.marker_characters)


def _may_pad_a_marker(parts: list[Part | HeldCall]) -> bool:
    """White space, or the first characters of a marker, which is all that a parser holds back as a rule."""
    texts = [part.text for part in parts if isinstance(part, Reasoning)]
    return len(texts) == len(parts) and len("".join(texts).strip()) < SURELY_A_MARKER
