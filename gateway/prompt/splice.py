"""Puts the ids that the model wrote in place of a template's rendering of its turn.

The conversation is rendered once, with a stand-in for each kept turn and a mark at the end of the message before it.
From that mark to the turn's end token, the earlier prompt's own ending and the kept ids take the template's place.
Marks are made of the guard character, which the request does not have.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from os.path import commonprefix

from msgspec import Struct
from msgspec.structs import replace

from gateway.config.reply_format import Block, written
from gateway.formats.find import TemplateAnalysis
from gateway.prompt.markers import Markers
from gateway.prompt.reshape import first_accepted
from gateway.prompt.template import TOOL_ROUND, ChatTemplate
from gateway.types.conversation import Conversation, Message, is_instruction, tool_call
from gateway.types.errors import ApiError
from gateway.types.turn import KeptTurn, Miss

_BEFORE, _REASONING, _BODY = "012"
_ANCHORS = (64, 8)  # characters before a mark by which it is found in the earlier prompt. A system prompt may be near
_TRUE = "\ud800"  # no request can have it
_NEXT, _CALL_ID = "Zqnext", "Zqcall001"
_THINKING: tuple[dict[str, bool], ...] = ({}, {"enable_thinking": True, "thinking": True, "reasoning": True})


class Spliced(Struct, frozen=True):
    turns: list[tuple[list[str], KeptTurn]]  # each with the pieces that lead to it
    rest: str  # guarded text
    misses: dict[int, Miss]  # by a message's index. If there are any, the rest is void


class Splicer:
    def __init__(self, template: ChatTemplate, analysis: TemplateAnalysis, markers: Markers, ends: Iterable[str]):
        self._template, self._markers = template, markers
        self._guard = markers.usual_guard
        block = analysis.description.reasoning or Block()
        self._inline = (written(block.open), written(block.close)) if analysis.reads_reasoning_in_content else None
        self._has_field = True
        self._has_field = any(
            _mark(1, _REASONING, self._guard) in self._probe(calls, variables, is_last=True)
            for calls in (0, 1)
            for variables in _THINKING
        )
        # A turn's end is trusted only if the markers before it are those of a probe whose next message survived.
        body, known = _mark(1, _BODY, self._guard), {end for end in ends if end}
        probes = [self._probe(calls, variables) for calls in (0, 1, 2) for variables in _THINKING]
        tails = [text.rpartition(body)[2].partition(_NEXT)[0] for text in probes if body in text and _NEXT in text]
        answer_close = written((analysis.description.answer or Block()).close).strip()
        for tail in tails[:1]:  # some templates end an earlier turn with another token than the model does
            if not any(end in tail for end in known):
                known.update(markers.pattern.findall(tail.replace(answer_close, "", 1))[:1])
        self._end = re.compile("|".join(map(re.escape, sorted(known, key=len, reverse=True))) or "(?!)")
        self._closings = {self._markers_in(tail[: end.start()]) for tail in tails if (end := self._end.search(tail))}
        self._call_id = self._find_call_id(probes[2])

    def with_stand_ins(self, guarded: Conversation, turns: dict[int, KeptTurn], guard: str) -> Conversation:
        messages = list(guarded.messages)
        for at, turn in turns.items():
            for earlier in reversed(range(at)):  # a template may move an instruction elsewhere
                text = messages[earlier]["content"]
                end = len(text.rstrip())
                messages[earlier] = messages[earlier] | {"content": text[:end] + _mark(at, _BEFORE, guard) + text[end:]}
                if not is_instruction(messages[earlier]):
                    break
            if at < len(messages):
                calls = messages[at].get("tool_calls", ())
                ids = dict(zip((call["id"] for call in calls), turn.call_ids, strict=False))
                messages[at] = self._stand_in(at, calls, bool(turn.reasoning), guard, ids)
                for later in range(at + 1, min(at + 1 + len(ids), len(messages))):
                    if id_ := ids.get(messages[later].get("tool_call_id")):
                        messages[later] = messages[later] | {"tool_call_id": id_}
        return replace(guarded, messages=messages)

    def splice(
        self, text: str, turns: dict[int, KeptTurn], guard: str, pieces_of: Callable[[str], list[str]], continued: int
    ) -> Spliced:
        """`continued` is the index of a turn that the model goes on with, and that therefore has no stand-in."""
        pattern = re.compile(rf"{guard}{guard}=(\d+):(\d){guard}")
        marks: defaultdict[int, list[re.Match[str]]] = defaultdict(list)
        for mark in pattern.finditer(text):
            marks[int(mark[1])].append(mark)
        spliced, misses, position = [], dict[int, Miss](), 0
        for at, turn in turns.items():
            span = (len(text), len(text)) if at == continued else self._span(text, marks[at], turn)
            if isinstance(span, str):
                misses[at] = span
                continue
            before = [mark for mark in marks[at] if mark[2] == _BEFORE and position <= mark.start() < span[0]]
            pieces = pieces_of(pattern.sub("", text[position : before[-1].start()])) if before else None
            glue = pieces_of(pattern.sub("", text[before[-1].end() : span[0]])) if before else []
            if (
                pieces is None
                or (opening := _opening(turn, _flat(last_characters(pieces, _ANCHORS[0])), _flat(glue))) is None
            ):
                misses[at] = "template"
                continue
            spliced.append((joined(pieces, opening), turn))
            position = span[1]
        return Spliced(spliced, pattern.sub("", text[position:]), misses)

    def call_ids_in(self, reply: str, calls: int) -> tuple[str, ...]:
        """Where the model writes an id for each call, the results must have those."""
        found = self._call_id.findall(reply) if self._call_id else []
        return tuple(found) if len(set(found)) == len(found) == calls else ()

    def _span(self, text: str, marks: list[re.Match[str]], turn: KeptTurn) -> tuple[int, int] | Miss:
        """From the stand-in's first mark to where the template goes on after the model's last token."""
        own, body = [mark for mark in marks if mark[2] != _BEFORE], [mark for mark in marks if mark[2] == _BODY]
        if turn.reasoning and (self._has_field or self._inline) and len(own) == len(body):
            return "reasoning_stripped"
        end = self._end.search(text, body[0].end()) if body else None
        if end is None or end.start() < own[-1].end():
            return "template"
        if self._markers_in(text[own[-1].end() : end.start()]) not in self._closings:
            return "template"
        return own[0].start(), end.start() if turn.is_closed else own[-1].end()

    def _stand_in(self, at: int, calls: list[Message], reasons: bool, guard: str, ids: dict[str, str]) -> Message:
        body, thought = _mark(at, _BODY, guard), _mark(at, _REASONING, guard)
        message: Message = {"role": "assistant", "content": "" if calls else body}
        if calls:  # with their names and ids, by which a template may find their results
            named = ((ids.get(call["id"]) or call["id"], call["function"]["name"]) for call in calls)
            message["tool_calls"] = [tool_call(id_, name, {"a": body}) for id_, name in named]
        if reasons and self._has_field:
            message["reasoning_content"] = thought
        elif reasons and self._inline:
            message["content"] = thought.join(self._inline) + message["content"]
        return message

    def _probe(self, count: int, variables: dict[str, bool], *, is_last: bool = False) -> str:
        calls = [tool_call(f"{_CALL_ID[:-1]}{number + 1}", "probe_tool", {}) for number in range(count)]
        after: list[Message] = [{"role": "tool", "content": _NEXT, "tool_call_id": call["id"]} for call in calls]
        messages = [TOOL_ROUND.messages[0], self._stand_in(1, calls, is_last, self._guard, {})]
        messages += [] if is_last else after or [{"role": "user", "content": _NEXT}]
        conversation = Conversation(messages, TOOL_ROUND.tools if calls else None, variables, not is_last)
        try:
            return first_accepted(conversation, lambda each: self._template.render(each, self._guard))[0]
        except ApiError:
            return ""

    def _markers_in(self, text: str) -> tuple[str, ...]:
        return tuple(self._markers.pattern.findall(text))

    def _find_call_id(self, probe: str) -> re.Pattern[str] | None:
        end = self._end.search(probe, max(0, probe.find(_mark(1, _BODY, self._guard))))
        before, found, _ = probe[: end.start() if end else 0].partition(_CALL_ID)
        lead = re.search(r"(?:\W\w+)?\W+\Z", before[-24:].rpartition("probe_tool")[2])
        return (
            re.compile(r"\s*".join(map(re.escape, lead[0].split())) + r"\s*([\w-]{1,64})") if found and lead else None
        )


def joined(first: list[str], second: list[str]) -> list[str]:
    return [*first[:-1], first[-1] + second[0], *second[1:]]


def last_characters(pieces: list[str], count: int) -> list[str]:
    """The pieces that hold the end of a text. A marker is never parted."""
    for at in reversed(range(len(pieces))):
        count -= len(pieces[at])
        if count <= 0:
            return ["", *pieces[at:]] if at % 2 else [pieces[at][-count:], *pieces[at + 1 :]]
    return pieces


def _mark(at: int, kind: str, guard: str) -> str:
    return f"{guard}{guard}={at}:{kind}{guard}"


def _flat(pieces: list[str]) -> str:
    """As one text of the same length, in which no typed marker equals a true one."""
    return "".join([_TRUE + piece[1:] if at % 2 else piece for at, piece in enumerate(pieces)])


def _opening(turn: KeptTurn, text: str, glue: str) -> list[str] | None:
    """What followed `text` in the turn's prompt. `glue` follows it now, and must at least begin in the same way."""
    old = _flat(turn.before)
    own = old[: max(0, len(old) - turn.prefilled - turn.prefilled_reasoning)]  # a prefill may quote the question
    for anchor in (text[-length:] for length in _ANCHORS):
        ends, at = [], own.find(anchor)
        while at >= 0:
            ends.append(at + len(anchor))
            at = own.find(anchor, at + 1)
        shared, end = max(((len(commonprefix([old[end:], glue])), end) for end in ends), default=(0, -1))  # noqa: RUF071
        if shared or (ends and not (glue and old[end:])):
            return last_characters(turn.before, len(old) - end) if end < len(old) else [""]
    return None
