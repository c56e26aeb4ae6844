"""Goes on from a cut that fell inside a character, which no text can hold."""

import codecs

from msgspec.structs import replace

from gateway.prompt.prompter import Prompter
from gateway.types.errors import invalid
from gateway.types.prompt import Prompt


def with_unfinished_ids(prompter: Prompter, prompt: Prompt, ids: tuple[int, ...]) -> Prompt:
    """The prompt, ending in these ids. The first may begin with text that the client got, and has sent back."""
    vocabulary, markers = prompter.vocabulary, prompter.marker_ids
    prompter.from_ids(list(ids), "unfinished_ids")
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    delivered = decoder.decode(vocabulary.join(ids)).encode()
    if not decoder.getstate()[0] or not markers.isdisjoint(ids):
        raise invalid("unfinished_ids", "must be those of the cut reply's `truncation`, from this same model")
    kept, tail = list(prompt.ids), b""
    while len(tail) < len(delivered) and kept and kept[-1] not in markers:
        tail = vocabulary.bytes_of(kept.pop()) + tail
    if not tail.endswith(delivered):
        delivered = delivered.lstrip()  # a reply may lose the space at its start
        if not tail.endswith(delivered):
            raise invalid("unfinished_ids", "do not follow from the end of the last message. Send that back unchanged")
    return replace(prompt, ids=[*kept, *vocabulary.spell(tail.removesuffix(delivered)), *ids], unfinished_ids=ids)
