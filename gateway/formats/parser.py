"""Parts a reply's text into reasoning, answer and tool calls, as it arrives."""

import random
import re
import string
from contextlib import suppress

from msgspec.structs import replace

from gateway.config.reply_format import Block, written
from gateway.formats.bodies import BodyReader
from gateway.formats.parse_options import Handover, HeldCall, ParseOptions
from gateway.formats.scanner import END, EndOfReplyError, MalformedError, Match, Pattern, Reading, Scanner
from gateway.formats.syntax import TOKEN, CallSyntax, Syntax
from gateway.types.update import CallArguments, CallStart, Cut, Part, Reasoning, Text

_USUAL_NAME = re.compile(r"[\w./:-]+")
_MAX_LEADING_SPACE = 16  # or a model could spend its budget on it, before the grammar has begun
SURELY_A_MARKER = 10  # characters of one. Fewer, at a cut, may as well be text


class _DoneError(Exception):
    """The reply ends here, though the model would go on."""


def new_call_id(syntax: Syntax) -> str:
    code = "".join(random.choices(string.ascii_letters + string.digits, k=9))
    return code if syntax.description.call_id == "{short_id}" else f"call_{code}{random.getrandbits(48):012x}"


class ReplyParser:
    def __init__(self, form: ParseOptions) -> None:
        assert form.syntax is not None
        self.tools, self.decode = form.tools, form.syntax.alphabet.decode
        self.section: Cut = "reasoning" if form.in_reasoning else "text"
        self.calls_begun = self.calls_ended = form.calls_before
        self.done = False
        self.handover: Handover | None = None
        self.kept = 0  # the characters of a cut reply that were read, which a half-written marker is not
        self.unfinished = ""  # what a cut left of a call or a marker, and that is in no part
        # Where in the reply these stand, in characters. Reasoning that is still open has no end yet.
        self.reasoning_spans: list[list[int]] = [[0]] if form.in_reasoning else []
        self.text_spans: list[tuple[int, int]] | None = None  # kept if the caller puts a list here
        self._form, self._syntax, self._text = form, form.syntax, Scanner()
        self._parts: list[Part | HeldCall] = []
        self._space = ""  # white space is held: it is dropped if it only pads a marker
        self._has_text = self._in_fence = False
        self._at_line_start = True
        self._answer_from = Handover(0, form.in_reasoning)  # where a grammar would begin
        self._no_call_before = 0  # what turned out to be no call is read a second time, as text
        # The call that is being read:
        self._call = Handover(0)
        self._needs_known_name = False
        self._held: list[str] | None = None
        self._drafts: list[HeldCall] | None = None
        self._reading = self._read()

    def feed(self, text: str) -> list[Part | HeldCall]:
        self._text.feed(text)
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def finish(self, text: str, *, was_cut: bool) -> list[Part | HeldCall]:
        self._text.feed(text)
        self._text.end(was_cut=was_cut)
        next(self._reading, None)
        return self._parts

    def _read(self) -> Reading[None]:
        with suppress(_DoneError):
            with suppress(EndOfReplyError):
                yield from self._parts_of_turn()
            self._end()
        self.done = True

    def _parts_of_turn(self) -> Reading[None]:
        form = self._form
        if form.in_reasoning:
            if form.new_turn:
                yield from self._text.skip_space()
                yield from self._text.accept(self._syntax.reasoning_open)  # some models repeat it
            yield from self._reasoning(skips_space=form.new_turn)
        elif form.after_call:
            yield from self._calls(form.after_call, None, known_names_only=False)
        elif not form.new_turn:
            yield from self._answer()
        while True:
            yield from self._next_part()

    def _next_part(self) -> Reading[None]:
        """Reads what comes next: calls, reasoning, an answer, or a closing marker that closes nothing."""
        text, syntax, form = self._text, self._syntax, self._form
        while (character := (yield from text.peek())).isspace():
            self._space += text.take(1)
            if form.must_write and len(self._space) > _MAX_LEADING_SPACE:
                self._hand_over(self._answer_from)
        if character == END:
            raise EndOfReplyError
        starts = syntax.starts if self.tools and text.position >= self._no_call_before else ()
        reasoning = (syntax.reasoning_open, syntax.reasoning_close) if form.may_reason or form.in_reasoning else ()
        start = text.position
        found = yield from text.look(*starts, *reasoning, syntax.answer_open, syntax.answer_close)
        if found is None:
            yield from self._answer()
        elif found[0] in starts:
            yield from self._begin_calls(*found)
        else:
            text.take_marker(found[1])
            self._space = self._space if self._has_text else ""
            if found[0] is syntax.reasoning_open:
                self.reasoning_spans.append([start])
                yield from self._reasoning(skips_space=True)
            elif found[0] is syntax.answer_open:
                yield from text.skip_space(only_newlines=True)
                yield from self._answer()
            else:
                yield from text.skip_space(only_newlines=True)

    def _reasoning(self, *, skips_space: bool) -> Reading[None]:
        text, syntax = self._text, self._syntax
        self.section, self._space = "reasoning", ""
        self._answer_from = Handover(text.position, in_reasoning=True)
        if skips_space:
            yield from text.skip_space()
        while True:
            pattern, match = yield from text.copy_until(syntax.in_reasoning[bool(self.tools)], self._add_reasoning)
            if pattern in (syntax.reasoning_close, syntax.answer_open):
                break
            if pattern in syntax.starts and text.position >= self._no_call_before:
                yield from self._begin_calls(pattern, match)
            else:
                self._add_reasoning(text.take(1) if pattern in syntax.starts else text.take_marker(match))
        self._answer_from = Handover(text.position - len(self._space), in_reasoning=True)
        if pattern is syntax.reasoning_close:
            text.take_marker(match)
        self.reasoning_spans[-1].append(text.position)
        if len(self.reasoning_spans) == 1:  # only once, so that no text is read more than three times
            self._no_call_before = 0  # an unfinished draft may have run on into the real call
        self.section, self._space = "text", ""
        yield from text.skip_space(only_newlines=True)  # as templates write it; an answer may begin indented

    def _answer(self) -> Reading[None]:
        """Returns after the answer's closing marker, or after calls."""
        text, syntax = self._text, self._syntax
        while True:
            pattern, match = yield from text.copy_until(syntax.in_answer[bool(self.tools)], self._add_text)
            if pattern is syntax.answer_close:
                text.take_marker(match)
                return
            is_quoted = syntax.has_headers and not TOKEN.match(match[0])
            if pattern in syntax.starts and text.position >= self._no_call_before and not is_quoted:
                yield from self._begin_calls(pattern, match, is_draft=pattern in syntax.trailing)
                return
            self._in_fence ^= pattern is syntax.fence and self._at_line_start
            self._add_text(text.take(1) if pattern in syntax.starts else text.take_marker(match))

    def _begin_calls(self, pattern: Pattern, match: Match, *, is_draft: bool = False) -> Reading[None]:
        call = self._syntax.starts[pattern]
        yield from self._calls(call, match, known_names_only=pattern is not call.start, is_draft=is_draft)

    def _calls(
        self, call: CallSyntax, head: Match | None, *, known_names_only: bool, is_draft: bool = False
    ) -> Reading[None]:
        """What turns out to be no call is read again as text. Only a call that a limit cut is not.

        Calls in reasoning, in a code fence, or after text with no marker are drafts, unless the reply ends with them.
        """
        text, section, start = self._text, self.section, self._text.position
        drafts = self._drafts = [] if is_draft or section == "reasoning" or self._in_fence else None
        self.section = "tool_call" if drafts is None else section
        text.mark()
        try:
            if head is None:
                head = yield from self._next_head(call)
            while head:
                head_offset = text.position
                text.take_marker(head)
                self._call = Handover(text.position, section == "reasoning", call=call, head_offset=head_offset)
                self._needs_known_name = known_names_only or head.groupdict().get("headless") is not None
                yield from BodyReader(text, call, self).read(head.groupdict().get("name") or "")
                self._stop_after_only_call()
                self._commit()
                head = yield from self._next_head(call)
            if drafts is not None:
                yield from self._confirm_drafts(drafts, start)
            text.unmark()
        except (MalformedError, EndOfReplyError) as error:
            self._stop_after_only_call()
            is_cut = text.was_cut and isinstance(error, EndOfReplyError)
            if drafts is None and self._held is not None:
                self._break_off_held_call(is_cut)
            if drafts is None and is_cut:
                text.rewind()
                self.unfinished = self.decode(text.take_rest())
                raise
            self._no_call_before, self._held = max(text.position, start + 1), None
            text.rewind()
            self.section = section

    def _next_head(self, call: CallSyntax) -> Reading[Match | None]:
        if (yield from self._text.accept(call.tail)):
            self._commit()
        if found := (yield from self._text.look(call.next)):
            return found[1]
        if (yield from self._text.accept(call.close)):
            self._commit()
        return None

    def _confirm_drafts(self, drafts: list[HeldCall], start: int) -> Reading[None]:
        """Makes them calls if the reply ends here, and raises if it goes on."""
        text = self._text
        yield from text.skip_space()
        yield from text.accept(self._syntax.reasoning_close)
        yield from text.skip_space()
        if (yield from text.peek()) != END:
            raise MalformedError
        if self.section == "reasoning":
            close = written((self._syntax.description.reasoning or Block()).close).strip()
            if any(close in draft.arguments for draft in drafts):  # an unfinished one, which swallowed what followed
                raise MalformedError
            self.reasoning_spans[-1].append(start)
        self.section, self._space, self._drafts = "tool_call", "", None
        for draft in drafts:
            self._call = draft.handover
            self.begin_call(draft.handover.name)
            self.add_arguments(draft.arguments)
            self.end_call()
            self._stop_after_only_call()

    def _break_off_held_call(self, is_cut: bool) -> None:
        """A strict call that the model broke is written again. One that a limit cut goes out as far as it came."""
        if not is_cut:
            self.calls_begun -= 1
            self._hand_over(replace(self._call, arguments="".join(self._held or ())))
        self._parts.append(CallStart(self.calls_begun - 1, new_call_id(self._syntax), self._call.name))
        self._parts.append(CallArguments(self.calls_begun - 1, "".join(self._held or ())))

    def _commit(self) -> None:
        """What has been read so far can no longer become text."""
        if self._drafts is None:
            self._text.mark()

    def begin_call(self, name: str) -> None:
        form = self._form
        if name not in self.tools and (self._needs_known_name or not _USUAL_NAME.fullmatch(name)):
            raise MalformedError
        self._call = replace(self._call, name=name)
        self._held = [] if self._drafts is not None or name in form.checked_tools else None
        if self._drafts is not None:
            return
        if form.must_write == "call":
            self._hand_over(self._call if name in self.tools else self._answer_from)
        if name in form.forbidden_tools:
            self._hand_over(Handover(self._call.head_offset, self._call.in_reasoning, is_forbidden=True))
        if self._held is None:
            self._parts.append(CallStart(self.calls_begun, new_call_id(self._syntax), name))
        self.calls_begun += 1
        self._space = self._space if self._has_text else ""
        self._commit()

    def add_arguments(self, text: str) -> None:
        if self._held is not None:
            self._held.append(text)
        elif text:
            self._parts.append(CallArguments(self.calls_begun - 1, text))
        self._commit()

    def end_call(self) -> None:
        if self._held is not None:
            held, self._held = HeldCall(self.calls_begun - 1, "".join(self._held), self._call), None
            (self._parts if self._drafts is None else self._drafts).append(held)
        if self._drafts is None:
            self.calls_ended += 1
            self._commit()

    def _stop_after_only_call(self) -> None:
        if not self._form.parallel_calls and self.calls_ended > self._form.calls_before:
            raise _DoneError

    def _hand_over(self, handover: Handover) -> None:
        self.handover = handover
        raise _DoneError

    def _end(self) -> None:
        """What is still unread is the start of a marker that a limit cut."""
        text, rest = self._text, self._text.take_rest()
        is_marker = len(rest) >= SURELY_A_MARKER or TOKEN.search(rest)
        self.kept = text.position - (len(rest) if is_marker else 0)
        self.unfinished += self.decode(rest) if is_marker else ""
        if is_marker and self.section == "text" and self.tools:
            others = (self._syntax.reasoning_open, self._syntax.answer_open, self._syntax.answer_close)
            if not any(each and each.is_undecided(rest, 0) for each in others):
                self.section = "tool_call"
        if rest and not is_marker:
            (self._add_reasoning if self.section == "reasoning" else self._add_text)(rest)
        if self._form.must_write and not text.was_cut:
            in_reasoning = self.section == "reasoning"
            self._hand_over(Handover(text.position, in_reasoning=True) if in_reasoning else self._answer_from)
        if self._space and self.section == "reasoning":
            self._parts.append(Reasoning(self._space))
        elif self._space and not (self.calls_begun or self._form.must_write or is_marker):
            self._emit_text(self._space, text.position)

    def _add_text(self, text: str) -> None:
        if self._form.must_write and not text.isspace():
            self._hand_over(self._answer_from)
        if self.tools:
            if ending := text.rstrip(" \t"):
                self._at_line_start = ending[-1] == "\n"
            released = self._up_to_last_word(text)
        else:
            released = self._up_to_last_word(text) if self._form.must_write else self._with_held_space(text)
        if released:
            self.section, self._has_text = "text", True
            self._emit_text(released, self._text.position - len(self._space))

    def _emit_text(self, text: str, end: int) -> None:
        self._parts.append(Text(self.decode(text)))
        if self.text_spans is not None:
            self.text_spans.append((end - len(text), end))

    def _add_reasoning(self, text: str) -> None:
        if text := self._up_to_last_word(text):
            self._parts.append(Reasoning(self.decode(text)))

    def _with_held_space(self, text: str) -> str:
        text, self._space = self._space + text, ""
        return text

    def _up_to_last_word(self, text: str) -> str:
        """Holds back the white space at the end."""
        words = text.rstrip()
        released = self._with_held_space(words) if words else ""
        self._space += text[len(words) :]
        return released
