"""Finds markers that a template never writes in a reply: from their names, its switches and its instructions."""

import re
from collections.abc import Iterable

from gateway.config.reply_format import Block, CallFormat, ReplyFormat, alternatives, written
from gateway.formats import known
from gateway.formats.probe import ANSWER, CALL, NAME, OTHER_NAME, QUESTION, TAG, Probe, Switch, reply, result_of
from gateway.formats.syntax import markers_of
from gateway.types.conversation import Conversation

_REASONING_WORD = re.compile(r"think|thought|reason|inner", re.IGNORECASE)
_ANSWER_WORD = re.compile(r"\W(?:answer|response|FINAL RESPONSE)\W")
_ANSWER_TAG = re.compile(r"answer|response|reply|output|final|content|message|text", re.IGNORECASE)
_PLAIN_TAG = re.compile(r"<\w[\w:.-]*>|\[[A-Z_]+\]|◁\w+▷")  # whose closer has a slash
_OPPOSITES = (("start", "end"), ("begin", "end"), ("START", "END"), ("BEGIN", "END"), ("prefix", "suffix"))
# As in `functools[{"name": ..., "arguments": ...}]`, or the same after a tag.
_EXAMPLE = re.compile(
    rf"""(?P<lead>(?:{TAG})\s*|\b\w+(?=\[))(?P<list>\[)?\s*\{{+\s*"name":[^{{}}]*"(?P<key>arguments|parameters)":"""
)


def marker_pair(markers: Iterable[str], word: re.Pattern[str] = _REASONING_WORD) -> Block | None:
    """The first two of these markers that open and close the same thing, and have the word in their name."""
    listed = list(dict.fromkeys(filter(word.search, markers)))
    pairs = ((marker, closer) for marker in listed for closer in _closers(marker) if closer in listed)
    return next((Block(open=marker, close=closer) for marker, closer in pairs), None)


def named_reasoning(probe: Probe) -> Block | None:
    return marker_pair(re.findall(TAG, probe.template.source) + probe.tokens)


def hinted_reasoning(probe: Probe) -> Block | None:
    """For a template whose history drops reasoning. The surest hint comes first."""
    if block := _before_told_answer(probe):
        return block
    block = named_reasoning(probe) or _switched_pair(probe) or _half_a_pair(probe)
    if block is None:
        return None
    open_, close = written(block.open), written(block.close)
    is_padded = any(f"{open_}\n" in prompt for prompt in probe.generation_prompts())
    return Block(open=f"{open_}\n", close=f"\n{close}\n\n") if is_padded else block


def has_reasoning_switch(probe: Probe) -> bool:
    return len(set(filter(None, map(probe.whole_prompt, probe.switches)))) > 1


def with_opened_blocks(probe: Probe, block: Block) -> Block:
    """Some prompts open a block of another name, as for each `reasoning_effort`."""
    others = [each for each in _opened_reasoning(probe) if written(each.open) not in "".join(alternatives(block.open))]
    if not others:
        return block
    opens, closes = [written(each.open) for each in others], [written(each.close) for each in others]
    return Block(open=(*alternatives(block.open), *opens), close=(*alternatives(block.close), *closes))


def opened_answer(probe: Probe) -> Block | None:
    """A wrapper that the prompt opens and the history drops, so that a reply has only its end."""
    return next((Block(close=block.close) for block in _opened_blocks(probe) if _is_answer(block)), None)


def reply_tags(probe: Probe, description: ReplyFormat) -> frozenset[str]:
    """Those of the format and of the template's turns, and those that many models write though nothing shows them."""
    called, turns = reply(calls=[CALL]), "".join(probe.plain_turns(()))
    usual = markers_of(known.THINK) + written(known.HERMES.head)
    in_round = re.findall(TAG, probe.render([called, result_of(called)], (), prompt=True))
    # Any variable may have the prompt open a block, and words may follow its tag.
    settings: list[Switch] = [*probe.switches, *(((name, True),) for name in probe.template.variables)]
    prompts = {re.sub(r"(<\w+) [^<>]*>", r"\1>", probe.render([], each, prompt=True)) for each in settings}
    last = {(tag, prompt) for prompt in prompts for tag in re.findall(TAG, prompt)[-1:]}
    opened = {tag for tag, prompt in last if tag not in turns or prompt.rstrip().endswith(tag)}
    return frozenset(re.findall(TAG, markers_of(description) + turns + usual)).union(
        (tag for tag in in_round if not re.fullmatch(r"</?[a-z]+>", tag)),  # any XML may have a <result>
        *map(_closers, opened),
    )


def told_answer(probe: Probe) -> Block | None:
    """A wrapper that the prompt's instructions ask for."""
    return marker_pair(re.findall(TAG, "".join(map(probe.whole_prompt, probe.switches))), _ANSWER_WORD)


def unwritten_answer(probe: Probe, added_tokens: Iterable[str]) -> Block | None:
    """A wrapper that the template or the tokenizer knows, and that no prompt has. It is read, and never written."""
    in_prompts = probe.tool_round()
    markers = (
        marker for marker in (*re.findall(TAG, probe.template.source), *added_tokens) if marker not in in_prompts
    )
    block = marker_pair(markers, _ANSWER_WORD)
    return block and Block(open=("", written(block.open)), close=block.close)


def told_calls(prompt: str, added_tokens: Iterable[str]) -> CallFormat | None:
    """The form that a prompt with tools asks for: one that the gateway knows, or else that of its example."""
    evidence = prompt + " ".join(added_tokens)
    for in_prompt, anywhere, form in known.TOLD_IN_PROSE:
        if all(sign in prompt for sign in in_prompt) and all(sign in evidence for sign in anywhere):
            return form
    # The list of tools looks like an example, but has the probe's names.
    example = next((each for each in _EXAMPLE.finditer(prompt) if not re.search(f"{NAME}|{OTHER_NAME}", each[0])), None)
    if example is None:
        return None
    lead, key = example["lead"], example["key"]
    closer = next((text for text in _closers(lead.strip()) if text in prompt[example.end() :]), "")
    if example["list"]:
        return CallFormat(shape="object", open=f"{lead}[", separator=", ", close=f"]{closer}", arguments_key=key)
    return CallFormat(shape="object", head=lead, tail=closer, separator="\n", arguments_key=key)


def _closers(marker: str) -> list[str]:
    """What might close a marker. The first is the usual one."""
    with_slash = [marker[:at] + "/" + marker[at:] for at in (1, 2)]
    return [*with_slash, *(marker.replace(start, end) for start, end in _OPPOSITES if start in marker)]


def _before_told_answer(probe: Probe) -> Block | None:
    """Told to reason and then to mark only its answer, a model reasons from its first token up to that mark."""
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    # Under a client's own system message: if that replaces the instructions, the mark may never come.
    instructions, _, header = (probe.template.attempt(Conversation(messages)) or "").partition(QUESTION)
    tags, last_marker = re.findall(TAG, instructions), probe.marker.findall(header)[-1:]
    answer = marker_pair(tags, _ANSWER_WORD)
    if not (answer and last_marker and _REASONING_WORD.search(instructions)) or marker_pair(tags):
        return None
    blocks = list(filter(None, [Block(open=last_marker[0], close=answer.open), named_reasoning(probe)]))
    return Block(open=tuple(written(b.open) for b in blocks), close=tuple(written(b.close) for b in blocks))


def _switched_pair(probe: Probe) -> Block | None:
    """Turning reasoning off often adds an empty block to the generation prompt."""
    if len(probe.switches) < 2:
        return None
    *_, on, off = probe.generation_prompts()
    markers = list(probe.marker.finditer(off))
    texts = [marker[0] for marker in markers]
    if len(texts) < 2 or probe.marker.findall(on) not in (texts[:-2], texts[:-1]):
        return None
    open_ = off[markers[-2].start() : markers[-1].start()]  # a word may follow the marker: the channel's name
    return Block(open=texts[-2] if open_.strip() == texts[-2] else open_, close=texts[-1])


def _half_a_pair(probe: Probe) -> Block | None:
    """The generation prompt opens a block that no text closes, or the template only cuts the history at its end."""
    if opened := _opened_reasoning(probe):
        return opened[0]
    closers = (tag for tag in re.findall(TAG, probe.template.source) if tag[1] == "/" and _REASONING_WORD.search(tag))
    open_ = next((tag.replace("/", "", 1) for tag in closers), None)
    return Block(open=open_, close=_closers(open_)[0]) if open_ else None


def _opened_reasoning(probe: Probe) -> list[Block]:
    return [block for block in _opened_blocks(probe) if not _is_answer(block)]


def _is_answer(block: Block) -> bool:
    return bool(_ANSWER_TAG.search(written(block.open)) and not _REASONING_WORD.search(written(block.open)))


def _opened_blocks(probe: Probe) -> list[Block]:
    efforts = ("low", "medium", "high") if "reasoning_effort" in probe.template.variables else ()
    settings: list[Switch] = [*probe.switches, *((("reasoning_effort", effort),) for effort in efforts)]
    blocks = (_opened_block(probe, each, tools=tools) for tools in (False, True) for each in settings)
    return list(dict.fromkeys(filter(None, blocks)))


def _opened_block(probe: Probe, switch: Switch, *, tools: bool) -> Block | None:
    """The last tag of a generation prompt, if its name or an earlier answer shows that it is no part of the header."""
    prompt = probe.render([], switch, prompt=True, tools=tools).rstrip()
    tag = "".join(probe.units(prompt)[-1:])
    if not probe.marker.fullmatch(tag) or "/" in tag:
        return None
    known_closers = (text for text in _closers(tag) if text in probe.added_tokens or text in probe.template.source)
    closer = next(known_closers, _closers(tag)[0] if _PLAIN_TAG.fullmatch(tag) else None)
    if closer is None:
        return None
    leads = {"".join(turn.partition(ANSWER)[0].split()) for turn in probe.plain_turns(switch, tools=tools)}
    header = "".join(prompt.removesuffix(tag).split())
    is_block = _REASONING_WORD.search(tag) or leads & {header, header + tag + closer}
    return Block(open=tag, close=closer) if is_block else None
