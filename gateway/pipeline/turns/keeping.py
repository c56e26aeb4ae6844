"""Keeps a finished reply."""

from array import array
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from gateway.config.reply_format import written
from gateway.pipeline.turns.finding import History
from gateway.pipeline.turns.identity import padding_of, reasoning_of
from gateway.prompt.prompter import Prompter
from gateway.prompt.splice import last_characters
from gateway.types.conversation import Message, tool_call
from gateway.types.prompt import Prompt, checksum_of
from gateway.types.turn import KeptTurn, TurnResult
from gateway.types.update import CallArguments, CallStart, Finish, Part, Reasoning, Text

_PROMPT_END = 512  # characters: more than a template writes after the last message, with the opening of a forced call
_LEAD = 64
_encode = msgspec.msgpack.Encoder().encode


def entries_for(
    history: History, prompt: Prompt, parts: list[Part], finish: Finish, is_respelt: bool, includes_stop: bool
) -> dict[bytes, bytes]:
    """By their secrets. `parts` are what the client got of this request's reply."""
    conversation, prompter, tokens = history.conversation, history.model.prompter, finish.tokens
    assert tokens is not None and prompter.splicer is not None
    messages, earlier = conversation.messages, prompt.continues
    begun = messages[-1] if conversation.continue_final_message else {"content": ""}
    place = history.places[len(messages) - conversation.continue_final_message]
    message = _as_message(begun, parts)
    ids = tokens.ids[: len(tokens.ids) - tokens.has_end_token]
    ids = earlier.ids + ids if earlier else ids
    reasoning = reasoning_of(message) or (earlier.reasoning if earlier else b"")
    given_thought = begun.get("reasoning_content", "")
    turn = earlier or KeptTurn(
        before=last_characters(prompt.pieces or [""], _PROMPT_END + len(begun["content"]) + len(given_thought)),
        packed_ids=b"",
        context=place.context,
        prompt_checksum=checksum_of([prompt.pieces or []], prompt.checksum),
        new_turn=prompt.new_turn,
        in_reasoning=prompt.in_reasoning,
        prefilled=len(begun["content"]),
        prefilled_reasoning=len(given_thought),
    )
    cut = finish.truncation.cut if finish.truncation and finish.reason == "length" else None
    is_respelt |= turn.is_respelt
    turn = replace(
        turn,
        reasoning=reasoning,
        padding=padding_of(message),
        cut=cut,
        miss=None,
        is_closed=True,
        is_respelt=is_respelt,
    )
    if _has_stray_control_token(prompter, ids, [Text(begun["content"]), Reasoning(given_thought), *parts]):
        # Or else a client could have the model write one for it.
        turn, ids, cut = replace(turn, miss="control_token"), [], None
    elif cut or not tokens.has_end_token:
        turn, ids = _ended_early(prompter, turn, ids, message, finish, includes_stop)
    if "tool_calls" in message:
        turn = replace(
            turn, call_ids=prompter.splicer.call_ids_in(prompter.vocabulary.decode(ids), len(message["tool_calls"]))
        )

    writer = history.writer
    secrets = [place.for_calls(writer, message)] if "tool_calls" in message else []
    for kind in (place.for_turn, place.for_cut) if cut and not secrets else (place.for_turn,):
        secrets += kind(writer, message, reasoning)
        # Dropped reasoning is restored only for one who has all that it was made from. A key may have many users.
        if reasoning and not turn.prefilled_reasoning:
            secrets.append(kind(writer, message, b"")[0])
    value = _encode(replace(turn, packed_ids=array("I", ids).tobytes()))
    return {place.for_any_reply: writer} | dict.fromkeys(secrets, value)


def results_of(prompt: Prompt, history: History | None) -> tuple[TurnResult, ...]:
    """A turn in its own ids still does not extend its prompt, if the template has since written that anew."""
    if history and prompt.earlier and set(prompt.turns) == {"exact"}:
        place = history.places[next(at for at in reversed(history.places) if at < len(history.conversation.messages))]
        turn = prompt.earlier[-1][1]
        if turn.context == place.context and turn.prompt_checksum != prompt.checksum:
            return (*prompt.turns[:-1], "history_rewritten")
    return prompt.turns


def _as_message(begun: Message, parts: list[Part]) -> Message:
    """As the client will send it back."""
    text = [part.text for part in parts if type(part) is Text]
    message: Message = {"content": begun["content"] + "".join(text)}
    if len(text) == len(parts) and "reasoning_content" not in begun:
        return message
    thought = [part.text for part in parts if type(part) is Reasoning]
    message["reasoning_content"] = begun.get("reasoning_content", "") + "".join(thought)
    starts = {part.index: (part, list[str]()) for part in parts if type(part) is CallStart}
    for part in parts:
        if type(part) is CallArguments:
            starts[part.index][1].append(part.text)
    calls = [tool_call(start.id, start.name, _arguments("".join(pieces))) for start, pieces in starts.values()]
    return message | {"tool_calls": calls} if calls else message


def _arguments(text: str) -> dict[str, object] | str:
    with suppress(msgspec.MsgspecError, RecursionError):
        return msgspec.json.decode(text.strip() or "{}", type=dict[str, object])
    return text


def _has_stray_control_token(prompter: Prompter, ids: list[int], parts: list[Part]) -> bool:
    """One that is not the format's, or that stands in a text where the format has no place for it."""
    if not (controls := prompter.marker_ids.intersection(ids)):
        return False
    shown = "".join([part.name if isinstance(part, CallStart) else part.text for part in parts])
    return any(id_ not in prompter.marker_characters or prompter.vocabulary.decode([id_]) in shown for id_ in controls)


def _ended_early(
    prompter: Prompter, turn: KeptTurn, ids: list[int], message: Message, finish: Finish, includes_stop: bool
) -> tuple[KeptTurn, list[int]]:
    """A limit, a stop string or the gateway ended the reply before the model did."""
    vocabulary, has_calls = prompter.vocabulary, "tool_calls" in message
    if stop := finish.stop_string:
        data, content = vocabulary.join(ids), message["content"][turn.prefilled :]
        # One token can hold a stop string twice, so the text before it tells which one matched.
        lead = content.removesuffix(stop if includes_stop else "")[-_LEAD:].encode()
        lead = lead if lead + stop.encode() in data else b""
        size = data.rfind(lead + stop.encode()) + len(lead) + (len(stop.encode()) if includes_stop else 0)
        left = len(data)
        while left > size and ids:
            left -= len(vocabulary.bytes_of(ids.pop()))
        ids += vocabulary.spell(data[left:size])
        if stop in prompter.stop_strings:  # the model's own end of turn
            return turn, ids
    text = vocabulary.decode(ids)
    if has_calls and not (turn.cut or stop):
        assert prompter.format is not None
        form = prompter.format.description.calls[0]
        closing = written(form.tail) + written(form.close)
        written_already = max(at for at in range(len(closing) + 1) if text.endswith(closing[:at]))
        return turn, prompter.continued(Prompt(ids), [], prompter.written(lambda: closing[written_already:])).ids
    content = message["content"][turn.prefilled :].strip()
    is_plain = not has_calls and turn.cut != "reasoning" and text.rstrip().endswith(content) and bool(content)
    return replace(turn, is_closed=False, miss=None if is_plain else "cut"), ids
