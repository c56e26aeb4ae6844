"""Derives from a chat template how its model marks reasoning and an answer, and how it ends a turn."""

from collections.abc import Collection, Iterable, Iterator

from msgspec.structs import replace

from gateway.config.reply_format import Block, Marker, ReplyFormat, alternatives, written
from gateway.formats.hints import marker_pair, named_reasoning
from gateway.formats.probe import ANSWER, CALL, FOLLOW_UP, QUESTION, THOUGHT, Probe, Switch, reply, result_of
from gateway.types.conversation import Message


def shown_reasoning(probe: Probe) -> Block | None:
    """The markers that the template writes around reasoning, if it keeps any."""
    switch, shown = next(((switch, text) for switch, text in _reasoned_turns(probe) if THOUGHT in text), ((), ""))
    before, _, after = shown.partition(THOUGHT)
    close, has_answer, _ = after.partition(ANSWER)
    first_marker = probe.marker.search(close)
    if first_marker is None:
        return None
    plain = [text.partition(ANSWER)[0] for each in probe.switches for text in probe.plain_turns(each)]
    open_ = _opener(probe, before, plain)
    # The model writes all that follows the header, also where reasoning and an answer begin alike.
    after_header = probe.after_header(before, switch, tools=not has_answer)
    is_unopened = probe.render([], switch, prompt=True, tools=not has_answer) == probe.header(switch, not has_answer)
    if len(after_header.strip()) > (0 if is_unopened else len(open_.strip())):
        open_ = probe.gap(before, switch, tools=not has_answer) + after_header
    if not has_answer:  # calls follow
        close = close[: first_marker.end()]
    elif marker_pair([open_.strip(), first_marker[0]]) and close.lstrip().startswith(first_marker[0]):
        close = close.removesuffix(close[first_marker.end() :].lstrip())  # what follows the pair opens the answer
    else:
        header = before.removesuffix(open_)
        leads = (text.removeprefix(header) for text in plain if text.startswith(header))
        answer_open = min(leads, key=len, default="").lstrip()
        if close.removesuffix(answer_open).strip() and open_.strip() not in answer_open:
            close = close.removesuffix(answer_open)
    return Block(open=open_, close=close) if open_.strip() else None


def answer_opening(probe: Probe, reasoning: Block | None) -> Marker:
    """What the model writes before an answer. That may differ where it has tools, and again beside a call."""

    def leads(message: Message, *, tools: bool = False) -> list[str]:
        turns = (probe.turn(message, switch, tools=tools) for switch in probe.switches)
        found = (without_empty_block(turn.partition(ANSWER)[0], reasoning) for turn in turns if ANSWER in turn)
        return sorted((lead for lead in found if CALL[0] not in lead), key=len)

    plain, with_tools = leads(reply(ANSWER)), leads(reply(ANSWER), tools=True)
    beside_call = leads(reply(ANSWER, calls=[CALL]))
    # Some prompts open the answer themselves. The model writes that same opening where its prompt has not.
    prompts = probe.generation_prompts()
    opened = [lead for lead in (*plain, *with_tools) if lead and any(prompt.endswith(lead) for prompt in prompts)]
    usual = next(iter(opened or plain), "")
    distinct = tuple(dict.fromkeys([usual, *filter(None, with_tools[:1] + beside_call[:1])]))
    return distinct if len(distinct) > 1 else usual


def derive_ending(
    probe: Probe, reasoning: Block | None, answer_open: Marker, declared: Collection[str]
) -> tuple[str, str | None]:
    """What closes an answer, and the marker that then ends the turn."""
    reasoning = reasoning or Block()
    after = probe.render([reply(ANSWER)], ()).partition(ANSWER)[2]
    if not after.strip():
        return "", _end_of_earlier_turn(probe)
    used = "".join(text for marker in (reasoning.open, reasoning.close, answer_open) for text in alternatives(marker))
    candidates = [match for match in probe.marker.finditer(after) if match[0] not in used]
    if probe.marker.search("".join(alternatives(answer_open))):  # then the first marker may only close the answer
        candidates = [match for match in candidates if match[0] in declared] or candidates
    end = next((match for match in candidates if match[0] in probe.tokens or match[0].startswith(("<|", "<｜"))), None)
    close, end_of_turn = (after[: end.start()].strip(), end[0]) if end else (after.strip(), None)
    if not probe.marker.search(close):
        return "", end_of_turn
    # Where parts follow each other, an answer ends as reasoning does.
    between_parts = written(reasoning.close).strip()
    return between_parts if between_parts.startswith(close) else close, end_of_turn


def part_break(probe: Probe, separators: Iterable[str]) -> str:
    """The separator that begins the turn's header again, if one does. It may follow any part, an answer too."""
    header = probe.header((), False).rstrip()
    for separator in map(str.strip, separators):
        repeated = "".join(probe.units(separator)[1:])
        if probe.marker.match(separator) and probe.marker.search(repeated) and header.endswith(repeated):
            return separator
    return ""


def with_spaces_of_headers(probe: Probe, description: ReplyFormat) -> ReplyFormat:
    """Where reasoning ends with the next part's header, an answer and a call may each go on with their own space."""
    reasoning, answer, calls = description.reasoning, description.answer or Block(), description.calls
    if not (reasoning and calls and (close := part_break(probe, [written(reasoning.close)]))):
        return description
    after = probe.render([reply("", THOUGHT, [CALL])], ()).partition(THOUGHT)[2].partition(close)[2]
    before_call, before_answer = after.removesuffix(after.lstrip()), written(reasoning.close).partition(close)[2]
    if not after or before_call == before_answer:
        return description

    def spaced(space: str, marker: Marker) -> Marker:
        return space + marker if isinstance(marker, str) else (space + marker[0], *marker[1:])

    return replace(
        description,
        reasoning=replace(reasoning, close=written(reasoning.close).rstrip()),
        answer=replace(answer, open=spaced(before_answer, answer.open)),
        calls=(replace(calls[0], open=spaced(before_call, calls[0].open)), *calls[1:]),
    )


def answer_padding(probe: Probe, end_of_turn: str | None) -> tuple[str, str]:
    """The template's own white space before an answer, and that after it unless the template trims the answer."""
    plain, padded = (probe.render([reply(text)], ()) for text in (ANSWER, f"{ANSWER} "))
    before, _, after = plain.partition(ANSWER)
    space, ends, _ = after.partition(end_of_turn) if end_of_turn else ("", "", "")
    lead = probe.gap(before, ())
    is_bare = before == probe.render([], (), prompt=True) + lead
    return lead if is_bare else "", space if ends and space.isspace() and padded != plain else ""


def without_empty_block(text: str, block: Block | None) -> str:
    text = text.lstrip()
    for marker in (block.open, block.close) if block else ():
        text = text.removeprefix(written(marker).strip()).lstrip()
    return text


def _end_of_earlier_turn(probe: Probe) -> str | None:
    """Where the last turn is left open: the token that ends an earlier one, unless it opens the user's."""
    between = probe.render([reply(ANSWER), {"role": "user", "content": FOLLOW_UP}], ()).partition(ANSWER)[2]
    first = "".join(probe.units(between.lstrip())[:1]).strip()
    return first if first in probe.tokens and first not in probe.whole_prompt(()).partition(QUESTION)[0] else None


def _reasoned_turns(probe: Probe) -> Iterator[tuple[Switch, str]]:
    """Many templates keep reasoning only beside calls, and some only once the result has come."""
    called = reply("", THOUGHT, [CALL])
    for later in ([reply(ANSWER, THOUGHT)], [called], [called, result_of(called)]):
        yield from ((switch, probe.render(later, switch)) for switch in probe.switches)


def _opener(probe: Probe, before: str, plain: list[str]) -> str:
    """The end of what stands `before` reasoning, from where it differs from what stands before a `plain` answer."""
    named = named_reasoning(probe)
    if named and before.rstrip().endswith(open_ := written(named.open)):
        return before[before.rindex(open_) :]
    units, candidates = probe.units(before), []
    for other in plain:
        at = probe.shared_start(before, other)
        if 0 < at < len(units) and units[at][0].isalpha() and probe.marker.fullmatch(units[at - 1]):
            at -= 1  # as in <|open|>think and <|open|>response
        candidates.append("".join(units[at:]))
    last_marker = [before[match.start() :] for match in probe.marker.finditer(before)][-1:]
    return min(list(filter(probe.marker.search, candidates)) or last_marker, key=len, default="")
