"""Writes one choice from the model's ids, and decides where and why it ends. Backends only report."""

import codecs
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Sequence
from os.path import commonprefix
from typing import cast

from msgspec.structs import replace

from gateway.formats.parse_options import Handover, HeldCall, ParseOptions
from gateway.formats.parser import SURELY_A_MARKER, ReplyParser, new_call_id
from gateway.output.loops import LoopDetector, ends_in_loop
from gateway.output.open_json import ends_inside_json, is_whole_json
from gateway.output.stops import StopMatcher
from gateway.output.tokens import describe, describe_prompt, finite
from gateway.output.unexplained import MarkerWatch
from gateway.prompt.budget import Budget
from gateway.prompt.prompter import Prompter
from gateway.types.generation import Delta, Logprobs
from gateway.types.job import JobOptions, Texts
from gateway.types.notice import Notice
from gateway.types.update import (
    CallArguments,
    CallStart,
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

_new_decoder = codecs.getincrementaldecoder("utf-8")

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
        self.finish: Finish | None = None  # of this generation
        self.handover: Handover | None = None
        self.calls, self.has_broken_call = parsing.calls_before, False
        self.is_respelt = False  # the engine has not reported every id
        self.may_be_continued = False  # from its very ids, so what may begin a marker can wait for that
        self.has_skipped = False  # a special token, as the request asked
        self._has_end_token = False
        self._named_stop_id: int | None = None
        self._may_stop = True
        self._sent_ahead: Text | Reasoning | None = (
            None  # what a cut let through, and that the parser has yet to release
        )
        self._replayed_reasoning = 0
        self._id_logprobs: list[float | None] = []
        self.notices: set[Notice] = set()
        self._choice = choice
        self._parsing = parsing
        self._prompt_ids = prompt_ids
        self._vocabulary = prompter.vocabulary
        self._options = options
        self._stop_ids = options.sampling.stop_ids(prompter.stop_ids)
        self._marker_ids = prompter.marker_ids
        self._top_logprobs = 0 if top_logprobs is None and options.lists_tokens else top_logprobs
        # Bytes, not pieces, so that a character may span tokens and an unfinished one spoils only itself.
        self._decode = _new_decoder("replace").decode
        self._has_replacement = False
        self._begun_ids = () if spent else parsing.unfinished_ids
        for id_ in self._begun_ids:
            self._decode(self._vocabulary.bytes_of(id_))
        self._strips_space = parsing.new_turn and self._vocabulary.adds_space
        is_chat = not isinstance(options.input, Texts)
        self._watch = MarkerWatch(prompter, parsing.tools, is_chat=is_chat)
        space = prompter.format.leading_space.encode() if is_chat and prompter.format and parsing.new_turn else b""
        self._leading_space = space.removeprefix(b" ") if self._strips_space else space  # the template's own
        self._parser = None if parsing.is_plain else ReplyParser(parsing)
        kept = options.stop_strings if options.includes_stop else ()
        self._stops = StopMatcher(parsing.stop_strings, kept) if parsing.stop_strings else None
        self._skipped_ids = _skippable(prompter, parsing) if options.skips_special_tokens else _NO_IDS
        self._is_plain = not (self._parser or self._stops or self._skipped_ids) and self._top_logprobs is None
        self._loops = LoopDetector(self._vocabulary.bytes_of) if stop_loops else None
        self._marker_characters = prompter.marker_characters
        self._ends = [0]  # where in the parser's text each token begins, and so where the one before it ends
        self._parts: list[Part] = []
        self._answer: list[str] = []  # all of its text, unless the reply is plain
        self._held: deque[tuple[Part | HeldCall, int]] = deque()  # from a held call on, each with the count of tokens
        self._unplaced: deque[tuple[int, int, TokenLogprob]] = deque()  # tokens that may yet be part of the answer
        if self._parser and top_logprobs is not None:
            self._parser.text_spans = []
        self._ids: list[int] = []
        self._taken_ids: list[int] = []
        self._logprobs: list[TokenLogprob] = []
        self._prompt: list[TokenLogprob] | None = None

    def replay(self, ids: list[int], sent: Sequence[Text | Reasoning]) -> None:
        """Reads a cut reply again, so that this one goes on in its state. The client has got `sent` of it."""
        listed, self._top_logprobs, self._may_stop = self._top_logprobs, None, False
        self._write_singly(ids, None)
        for whole in sent:
            if ahead := whole.text[sum(len(part.text) for part in self._parts if isinstance(part, type(whole))) :]:
                self._sent_ahead = replace(whole, text=ahead)
        self._replayed_reasoning = self._reasoning_tokens()
        self._top_logprobs, self._may_stop, self._begun_ids = listed, True, tuple(ids)
        self.tokens, self._ids, self._parts, self._answer = 0, [], [], []
        if self._parser and self._parser.text_spans:
            self._parser.text_spans.clear()

    def feed(self, delta: Delta, budget: Budget) -> None:
        if self._options.echoes_prompt and self._prompt_ids and not self._prompt:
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
        complete = len(ids) == len(delta.ids)
        end = self._stop_token_at(ids, complete and delta.finish == "stop")
        written = ids if end is None else ids[:end]
        if self._is_plain:
            self._write_plainly(written)
        elif self._write_singly(written, delta.logprobs):
            self._end(None)
            return
        if end is not None:
            self._end_at(ids[end], delta.logprobs[end] if delta.logprobs else None)
        elif complete and delta.finish == "stop":
            self._end(None)
        elif self.tokens >= budget.tokens:
            self._end(budget)
        elif delta.finish:
            self._end(Budget(self.tokens, "backend_limit"))

    def take(self) -> Update:
        update = Update(self._choice, self._parts, self._ids, None, self.finish, self._prompt_ids, self._prompt)
        if self._top_logprobs is not None:
            scores = self._id_logprobs[len(self._taken_ids) : len(self._taken_ids) + len(self._ids)]
            update, self._logprobs = replace(update, logprobs=self._logprobs, id_logprobs=scores), []
        self._taken_ids += self._ids
        self._parts, self._ids, self._prompt_ids, self._prompt = [], [], None, None
        return update

    @property
    def ids(self) -> list[int]:
        return self._taken_ids + self._ids

    @property
    def _written_ids(self) -> list[int]:
        """Without the end token."""
        return self.ids[:-1] if self._has_end_token else self.ids

    @property
    def sampled(self) -> ReplyTokens:
        ids = self.ids
        return ReplyTokens(ids, self._id_logprobs[: len(ids)], (), self._has_end_token)

    @property
    def text(self) -> str:
        """Of a finished generation that is not parsed."""
        assert self.finish is not None
        text = self._vocabulary.decode(self._written_ids)
        return text.partition(self.finish.stop_string)[0] if self.finish.stop_string else text

    @property
    def held_call(self) -> HeldCall | None:
        return cast(HeldCall, self._held[0][0]) if self._held else None

    def settle(self, held: HeldCall, *, is_valid: bool) -> None:
        """Releases a held call, or ends the generation where that call's body began."""
        assert self._parsing.syntax is not None
        _, count = self._held.popleft()
        if is_valid:
            start = CallStart(held.index, new_call_id(self._parsing.syntax), held.handover.name)
            self._parts += [start, CallArguments(held.index, held.arguments)]
            while self._held and not isinstance(part := self._held[0][0], HeldCall):
                self._parts.append(part)
                self._held.popleft()
        else:
            self._held.clear()
            self._forget_tokens_after(count)
            self.handover, self.calls = replace(held.handover, arguments=held.arguments), held.index
            self.finish = Finish("stop", None, self._reasoning_tokens())
            self._look_for_markers()

    def _forget_tokens_after(self, count: int) -> None:
        """Those that came in the same delta, so that usage does not depend on how an engine groups its tokens."""
        del self._ids[len(self._ids) - (self.tokens - count) :]
        self.tokens = count

    def written_before(self, offset: int) -> tuple[int, str]:
        """How many ids lead up to a place in the parser's text, and the text that is left if it is inside a token."""
        ids = self.ids
        count = bisect_left(self._ends, self._ends[bisect_right(self._ends, offset) - 1])
        while 0 < count < len(ids) and self._vocabulary.continues_character(ids[count]):
            count -= 1
        rest = self._vocabulary.decode(id_ for id_ in ids[count:] if id_ not in self._skipped_ids)
        return count, rest[: offset - self._ends[count]]

    def _stop_token_at(self, ids: list[int], engine_stopped: bool) -> int | None:
        if not self._stop_ids.isdisjoint(ids):
            return next(at for at, id_ in enumerate(ids) if id_ in self._stop_ids)
        # An engine may know an end token that the model's files do not name.
        if engine_stopped and ids and ids[-1] in self._marker_ids:
            return len(ids) - 1
        return None

    def _text_of(self, data: bytes) -> str:
        if self._strips_space and data:
            data, self._strips_space = data.removeprefix(b" "), False
        if self._leading_space and data:
            shared = len(commonprefix([self._leading_space, data]))  # noqa: RUF071 (these are not paths)
            data, self._leading_space = data[shared:], b"" if data[shared:] else self._leading_space[shared:]
        if "\ufffd" in (text := self._decode(data)):
            self._has_replacement = True
        return text

    def _write_plainly(self, ids: list[int]) -> None:
        self.tokens += len(ids)
        self._ids += ids
        vocabulary = self._vocabulary
        if text := self._text_of(vocabulary.bytes_of(ids[0]) if len(ids) == 1 else vocabulary.join(ids)):
            self._parts.append(Text(text))

    def _write_singly(self, ids: list[int], logprobs: list[Logprobs] | None) -> bool:
        """Token by token, so that usage ends at the very token that completes a stop. True if one did."""
        parser, ends, cap = self._parser, self._ends, self._parsing.max_reasoning_tokens
        for at, id_ in enumerate(ids):
            self.tokens += 1
            self._ids.append(id_)
            if id_ in self._skipped_ids:
                self.has_skipped = True
                ends.append(ends[-1])
                continue
            data = self._vocabulary.bytes_of(id_)
            text = self._text_of(data)
            if parser is None:
                self._add([Text(text)])
            else:
                marker = self._marker_characters.get(id_)
                read = text.removesuffix(data.decode()) + marker if marker else text
                ends.append(ends[-1] + len(read))
                self._add(parser.feed(read))
            if (alternatives := self._top_logprobs) is not None:
                self._add_logprob(
                    describe(self._vocabulary, id_, text, logprobs[at] if logprobs else None, alternatives)
                )
            if (self._stops and self._stops.matched) or (parser and parser.done):
                return True
            if cap is not None and parser and parser.section == "reasoning" and self._reasoning_tokens() >= cap:
                self._add(parser.finish("", was_cut=True))
                self.handover = Handover(parser.kept, in_reasoning=True, is_capped=True)
                return True
        return False

    def _reasoning_tokens(self) -> int:
        if self._parser is None:
            return 0
        ends, spans = self._ends, self._parser.reasoning_spans
        lasts = (bisect_left(ends, span[1]) if len(span) == 2 else len(ends) - 1 for span in spans)
        counted = sum(last - bisect_left(ends, span[0]) for span, last in zip(spans, lasts, strict=True))
        return max(0, counted - self._replayed_reasoning)

    def _add_logprob(self, token: TokenLogprob | None) -> None:
        """Only the answer's tokens have logprobs, and the parser may take a few more tokens to know them."""
        spans = self._parser.text_spans if self._parser else None
        if spans is None:
            self._logprobs += [token] if token else []
            return
        if token:
            start, end = self._ends[-2:]
            self._unplaced.append((start, max(end, start + 1), token))  # a part of a character has no length
        for start, end in spans:
            while self._unplaced and self._unplaced[0][0] < end:
                _, token_end, waiting = self._unplaced.popleft()
                self._logprobs += [waiting] if token_end > start else []
        spans.clear()

    def _add(self, parts: Sequence[Part | HeldCall]) -> None:
        """Stop strings apply to the answer, not to reasoning or to a call's arguments."""
        stops = self._stops
        for part in parts:
            if stops and stops.matched:
                return
            if isinstance(part, Text):
                may_stop = self._may_stop and self.tokens > self._options.sampling.min_tokens
                self._add_text(stops.feed(part.text, may_stop) if stops else part.text)
            else:
                self._add_text(stops.flush() if stops else "")
                self._append(part)

    def _add_text(self, text: str) -> None:
        if text:
            self._append(Text(text))

    def _append(self, part: Part | HeldCall) -> None:
        if ahead := self._sent_ahead:
            self._sent_ahead = None
            if isinstance(part, Text | Reasoning) and type(part) is type(ahead):
                shared = len(commonprefix([ahead.text, part.text]))  # noqa: RUF071
                if shared == len(part.text):
                    self._sent_ahead = replace(ahead, text=ahead.text[shared:])
                    return
                part = replace(part, text=part.text[shared:])
        self._watch.add(part)
        if isinstance(part, Text):
            self._answer.append(part.text)
        if self._held or isinstance(part, HeldCall):
            self._held.append((part, self.tokens))
        else:
            self._parts.append(part)

    def _look_for_markers(self, *, is_left_open: bool = False) -> None:
        if is_left_open or self._watch.has_found(self._written_ids, is_plain=self._is_plain):
            self.notices.add("unexplained_marker")

    def _end_at(self, id_: int, logprobs: Logprobs | None) -> None:
        """A stop token counts, and is no part of the text unless the request named it and asked for that."""
        vocabulary, options, token = self._vocabulary, self._options, None
        self._named_stop_id = id_ if id_ in options.sampling.stop_token_ids else None
        if options.includes_stop and self._named_stop_id is not None and id_ not in vocabulary.special_ids:
            self._write_singly([id_], [logprobs] if logprobs else None)
        else:
            self.tokens, self._has_end_token = self.tokens + 1, True
            self._ids.append(id_)
            if self._top_logprobs is not None:
                token = describe(vocabulary, id_, vocabulary.decode([id_]), logprobs, self._top_logprobs)
        self._end(None, token)

    def _end(self, cut_by: Budget | None, end_token: TokenLogprob | None = None) -> None:
        parser, stops = self._parser, self._stops
        rest, unfinished = self._decode(b"", True), list[int]()
        if rest and cut_by:  # the model has not finished this character, so it is left to a continuation
            rest, unfinished = "", self._vocabulary.last_run([*self._begun_ids, *self.ids])
        if (rest or self._has_replacement) and not self._vocabulary.is_text([*self._begun_ids, *self.ids], not cut_by):
            self.notices.add("bytes_replaced")
        if parser is None:
            self._add([Text(rest)] if rest else ())
        else:
            parts = [] if parser.done else parser.finish(rest, was_cut=cut_by is not None)
            if not (cut_by and self.may_be_continued and parser.section == "reasoning" and _may_pad_a_marker(parts)):
                self._add(parts)
            self._add_logprob(None)
            self.handover = self.handover or (None if cut_by else parser.handover)
            self.calls, self.has_broken_call = parser.calls_begun, parser.calls_begun > parser.calls_ended
        if stops:
            self._add_text(stops.flush())
        # Reasoning that is never closed may have been an answer.
        is_left_open = parser is not None and parser.section == "reasoning" and not (cut_by or self.handover)
        self._look_for_markers(is_left_open=is_left_open)
        if cut_by and not (stops and stops.matched):
            cut: Cut = parser.section if parser else "text"
            looping = cut_by.cause == "loop" or ends_in_loop(self.ids, self._vocabulary.bytes_of)
            if cut == "text" and (self._parsing.is_json or ends_inside_json(self._whole_answer())):
                cut = "json"
            left = parser.unfinished if parser else ""
            truncation = Truncation(cut_by.cause, cut, cut_by.tokens, looping, tuple(unfinished), left)
            self.finish = Finish("length", truncation, self._reasoning_tokens())
        else:
            called, matched = self.calls and not self.has_broken_call, stops.matched if stops else None
            finish = Finish("tool_calls" if called else "stop", None, self._reasoning_tokens(), matched, end_token)
            requested = matched if matched in self._options.stop_strings else self._named_stop_id
            if requested is not None:
                finish = replace(finish, requested_stop=requested, truncation=self._cut_by_stop(requested))
            self.finish = finish

    def _cut_by_stop(self, stop: str | int) -> Truncation | None:
        """A stop is meant to end text. JSON or a call that it ends is broken."""
        if self.handover:
            return None
        answer = self._whole_answer()
        if self.has_broken_call:
            cut: Cut = "tool_call"
        elif not (self.calls or is_whole_json(answer)) if self._parsing.is_json else ends_inside_json(answer):
            cut = "json"
        else:
            return None
        return Truncation("stop_string" if isinstance(stop, str) else "stop_token", cut, self.tokens)

    def _whole_answer(self) -> str:
        """With the start that the request gave it."""
        given = self._options.input
        begun = given.messages[-1]["content"] if not isinstance(given, Texts) and given.continue_final_message else ""
        if not self._is_plain:
            return begun + "".join(self._answer)
        return begun + self._vocabulary.decode(self._written_ids)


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
