"""Makes a long conversation's next prompt from a short conversation that stands in for it.

The abridgement has the opening, a made-up tool, and the steps that have the latest message of each shape. It is
rendered with the new messages after it. If its own part comes out as it did before, so would the steps that it leaves
out, and their ids take its place. If not, the template has rewritten the history, and the whole is rendered.
"""

import re
import secrets
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, compress, count, pairwise
from operator import ne

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway.prompt.results import answer_own_calls
from gateway.prompt.template import TOOL_ROUND
from gateway.telemetry.logs import log
from gateway.types.conversation import Conversation, Message, Tool, tool_call
from gateway.types.deadline import require_thread
from gateway.types.errors import ApiError
from gateway.types.prompt import Prompt, checksum_of
from gateway.types.turn import KeptTurn, TurnResult

Make = Callable[[Conversation], Prompt]
CHECK_EVERY = 64
_MADE_UP = "zq_made_up_tool"
_PARSED_GROWTH = 32  # at worst, for arguments that are all empty lists
_BRIEF_TOKENS = 10_000
# The texts that a template looks for in a message, such as `/no_think`.
_CUE = re.compile(r"""['"]([^'"]+)['"]\s+(?:not\s+)?in\b|(?:starts|ends)with\(\s*['"]([^'"]+)""")
# For each step, its number of calls. A step with none ends in a question.
_TRIALS = ("0000000", "11111121100111011")


class Abridgement(Struct, frozen=True):
    conversation: Conversation
    kept: list[object]  # for each message that it stands for
    short: Prompt  # its own, without the ids and pieces of the last step
    whole: Prompt  # the same of the conversation that it stands for

    def followed_by(self, conversation: Conversation) -> Conversation:
        messages = self.conversation.messages + conversation.messages[len(self.kept) :]
        return replace(conversation, messages=messages, tools=self.conversation.tools)

    def size(self, id_bytes: int) -> int:
        """In bytes of memory. `id_bytes` is for an id that the encoder gave."""
        size = _PARSED_GROWTH * len(msgspec.msgpack.encode(self.conversation.messages))
        for prompt in (self.short, self.whole):
            pieces = chain(prompt.pieces or (), *(before for before, _ in prompt.earlier))
            size += sum(map(sys.getsizeof, pieces)) + id_bytes * len(prompt.ids)
        return size

    def before_full_rendering(self) -> None:
        if len(self.whole.ids) > _BRIEF_TOKENS:
            require_thread()

    def filled_in(self, made: Prompt) -> Prompt | None:
        """The whole conversation's prompt. None if the abridgement's part of `made` is not as it was."""
        short, whole = self.short, self.whole
        later = made.earlier[len(short.earlier) :]
        pieces, own = (later[0][0] if later else made.pieces) or [], short.pieces or []
        parts = (made.ids, short.ids), (pieces, own), (made.earlier, short.earlier), (made.turns, short.turns)
        if made.is_irregular or any(now[: len(before)] != before for now, before in parts):
            return None
        new = [pieces[len(own) :], *(before for before, _ in later[1:]), (later and made.pieces) or []]
        if _MADE_UP in "".join(chain(*new)):  # the template lists the tools here
            return None
        pieces = (whole.pieces or []) + new[0]
        later = later and ((pieces, later[0][1]), *later[1:])
        return replace(
            made,
            ids=whole.ids + made.ids[len(short.ids) :],
            pieces=made.pieces if later else pieces,
            earlier=whole.earlier + later,
            settled=made.settled + len(whole.ids) - len(short.ids) if later else whole.settled,
            checksum=checksum_of((before for before, _ in later), whole.checksum),
            turns=whole.turns + made.turns[len(short.turns) :],
        )


class Abridger:
    def __init__(self, model: str, template_source: str, make: Make) -> None:
        self._model, self._make = model, make
        cues = {"".join(found) for found in _CUE.findall(template_source)}
        self._cues = [cue for cue in cues if not cue.isidentifier()]  # the others are the names of fields
        self._uses, self._failed_sample = 0, False
        self._passed_trials: bool | None = None
        self.identity = secrets.token_bytes(16)  # a model that is loaded again may render otherwise

    @property
    def is_sound(self) -> bool:
        """The trials run before the first abridgement is made, so a model that gets only short chats has none."""
        if self._passed_trials is None:
            require_thread()
            self._passed_trials = self._passes_trials()
        return self._passed_trials and not self._failed_sample

    def _passes_trials(self) -> bool:
        agreements = list[bool]()
        for trial in _TRIALS:
            earlier = list[Abridgement]()
            with suppress(ApiError):
                for conversation in _growing(trial):
                    whole = self._make(conversation)
                    short = (each.filled_in(self._make(each.followed_by(conversation))) for each in earlier[-3:])
                    agreements += (prompt == whole for prompt in short if prompt)
                    earlier += filter(None, [self._abridged(conversation, conversation, whole, whole, self._make)])
        return bool(agreements) and all(agreements)

    def prompt(
        self, conversation: Conversation, last: Abridgement | None, make: Make, *, renew: bool
    ) -> tuple[Prompt, Abridgement | None]:
        """Also gives the abridgement for later turns. `last` must be of messages with which this one begins."""
        if not self.is_sound:
            return make(conversation), None
        began, prompt = _minute(), None
        if last and _may_follow(last, conversation.messages):
            with suppress(ApiError):  # the whole conversation's error names the right message
                prompt = last.filled_in(made := make(shown := last.followed_by(conversation)))
        if prompt and last and self._passes_sample(conversation, last, prompt, make, began):
            if not renew:
                return prompt, last
        else:
            if last:
                last.before_full_rendering()
            prompt = made = make(shown := conversation)
        abridgement = self._abridged(conversation, shown, made, prompt, make)
        return prompt, abridgement if _minute() == began else None

    def _passes_sample(
        self, conversation: Conversation, last: Abridgement, prompt: Prompt, make: Make, began: int
    ) -> bool:
        whole: Prompt | None = prompt
        if self._uses % CHECK_EVERY == 0:
            last.before_full_rendering()
            whole = None
            with suppress(ApiError):
                whole = make(conversation)
            if prompt != whole and _minute() == began:
                self._failed_sample = True
                log.warning("abridging_stopped", model=self._model, reason="a full rendering gave another prompt")
        self._uses += 1
        return whole is prompt or whole == prompt

    def _abridged(
        self, conversation: Conversation, shown: Conversation, made: Prompt, whole: Prompt, make: Make
    ) -> Abridgement | None:
        """`shown` gave `made`, and is the conversation or stands for it. None unless the result gives `whole` again."""
        results = iter(made.turns)
        turns = [next(results) if message["role"] == "assistant" else None for message in shown.messages]
        starts = [at for at in range(1, len(turns)) if turns[at] and not turns[at - 1]]
        if whole.is_irregular or len(starts) < 2 or turns[0] or turns[-1]:
            return None
        chosen = self._chosen(shown.messages, turns, starts)
        messages, tools = [message for message, _ in chosen], shown.tools and [_tool(_MADE_UP)]
        abridged = replace(shown, messages=messages, tools=tools)
        try:
            start, short = make(replace(abridged, messages=messages[: starts[-1] - len(turns)])), make(abridged)
        except ApiError:
            return None
        ids, pieces = len(short.ids) - _shared(start.ids, short.ids), len(short.pieces or ())
        pieces -= _shared(start.pieces or (), short.pieces or ()) if start.earlier == short.earlier else 0
        kept = [message.get("kept") for message in conversation.messages]
        found = Abridgement(abridged, kept, _without_last(short, ids, pieces), _without_last(whole, ids, pieces))
        has_same_turns = short.turns == tuple(turn for _, turn in chosen if turn)
        return found if has_same_turns and found.filled_in(short) == whole else None

    def _chosen(
        self, messages: list[Message], turns: list[TurnResult | None], starts: list[int]
    ) -> list[tuple[Message, TurnResult | None]]:
        """The abridgement's messages, each with the result that it must have. A step begins with a reply."""
        steps = [range(*ends) for ends in pairwise([0, *starts, len(messages)])]
        latest = {
            (messages[at - 1]["role"], self._shape(messages[at], turns[at])): number
            for number, step in enumerate(steps[:-1])
            for at in step
            if messages[at].get("kept") != "off"
        }
        numbers = {0, *latest.values(), len(steps) - 2, len(steps) - 1}
        # A kept turn fits only after its own question or result. So that step comes too, and its turn is left plain.
        is_kept = [isinstance(messages[step[0]].get("kept"), KeptTurn) for step in steps]
        numbers |= {number - 1 for number in numbers if is_kept[number]}
        plain = {steps[number][0] for number in numbers if is_kept[number] and number - 1 not in numbers}
        chosen = (at for number in sorted(numbers) for at in steps[number])
        return [(messages[at] | {"kept": "off"}, "off") if at in plain else (messages[at], turns[at]) for at in chosen]

    def _shape(self, message: Message, result: TurnResult | None) -> tuple[object, ...]:
        text, turn, calls = message["content"], message.get("kept"), message.get("tool_calls", ())
        return (
            (message["role"], not text, text.isspace(), "reasoning_content" in message, "name" in message),
            (min(len(calls), 2), result, isinstance(turn, KeptTurn) and (not turn.reasoning, turn.is_closed)),
            *filter(text.__contains__, self._cues),
        )


def _may_follow(last: Abridgement, messages: list[Message]) -> bool:
    """Kept turns expire and are replaced, and a late result goes back to its call."""
    known = len(last.kept)
    return [message.get("kept") for message in messages[:known]] == last.kept and answer_own_calls(messages[known:])


def _minute() -> int:
    """A template may show the date or the time, so only renderings of the same minute can be compared."""
    return int(time.time() // 60)


def _shared(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of their common start. It is nearly all of `first`, and slices compare much faster than items."""
    start = max(0, len(first) - 64)
    start = start if first[:start] == second[:start] else 0
    return next(compress(count(start), map(ne, first[start:], second[start:])), min(len(first), len(second)))


def _without_last(prompt: Prompt, ids: int, pieces: int) -> Prompt:
    return replace(prompt, ids=prompt.ids[: -ids or None], pieces=(prompt.pieces or [])[: -pieces or None])


def _tool(name: str) -> Tool:
    tool = (TOOL_ROUND.tools or [])[0]
    return tool | {"function": tool["function"] | {"name": name}}


def _growing(trial: str) -> Iterator[Conversation]:
    tools = [_tool("first"), _tool("second")]
    messages: list[Message] = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    for at, number in enumerate(map(int, trial)):
        calls = [tool_call(f"call{at:03}{each:02}", "second", {"zone": f"zone {at}"}) for each in range(number)]
        reply = {"role": "assistant", "content": "" if calls else f"Answer {at}", "reasoning_content": f"Thought {at}"}
        results = [{"role": "tool", "content": f"Result {at}", "tool_call_id": call["id"]} for call in calls]
        step = (
            [reply | {"tool_calls": calls}, *results] if calls else [reply, {"role": "user", "content": f"And {at}?"}]
        )
        messages = messages + step
        yield Conversation(messages, tools if trial.strip("0") else None)
