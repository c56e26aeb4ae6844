"""A prompt as text, for a backend that takes no ids and adds the tokenizer's BOS by itself."""

import re

from msgspec import Struct

from gateway.prompt.markers import parted
from gateway.prompt.tokenizer import ModelTokenizer
from gateway.types.prompt import Prompt

_IMAGE_LINK = re.compile(r"!\[\]\(")


class TextForm(Struct, frozen=True):
    text: str
    token_count: int  # of the ids that the backend should make of the text
    neutralized: bool = False
    respelt_ids: list[int] | None = None  # the prompt, if a kept turn's text gives other ids than the model wrote


def text_form(tokenizer: ModelTokenizer, prompt: Prompt) -> TextForm | None:
    """None if no text gives the prompt's control tokens, or, for a prompt given as ids, those very ids."""
    vocabulary = tokenizer.vocabulary
    if prompt.pieces is None:
        return _spelt_out(tokenizer, prompt.ids)
    pieces = [piece if at % 2 else _neutralized(tokenizer, piece) for at, piece in enumerate(prompt.pieces)]
    neutralized = pieces != prompt.pieces
    text = _without_special_tokens(tokenizer, "".join(pieces))
    prefix = vocabulary.special_prefix
    is_plain = vocabulary.is_byte_level and not (neutralized or vocabulary.special_suffix)
    if is_plain and prompt.ids[: len(prefix)] == prefix and (text.isascii() or not vocabulary.spec.normalizer):
        return TextForm(text, len(prompt.ids))
    # A normalizer can delete the zero-width space, or fold a look-alike into a marker.
    ids = vocabulary.encode(text, add_special_tokens=True)
    ours, theirs = (tokenizer.encoder.control_ids(each) for each in (prompt.ids, ids))
    return TextForm(text, len(ids), neutralized) if theirs in (ours, prefix + ours) else None


def _neutralized(tokenizer: ModelTokenizer, text: str) -> str:
    text = tokenizer.markers.pattern.sub(parted, text)
    # For a vision model, TGI would fetch the address in a Markdown image.
    return _IMAGE_LINK.sub(parted, text) if tokenizer.files.has_vision else text


def _without_special_tokens(tokenizer: ModelTokenizer, text: str) -> str:
    vocabulary = tokenizer.vocabulary
    text = text.removeprefix(vocabulary.decode(vocabulary.special_prefix))
    return text.removesuffix(vocabulary.decode(vocabulary.special_suffix))


def _spelt_out(tokenizer: ModelTokenizer, ids: list[int]) -> TextForm | None:
    vocabulary = tokenizer.vocabulary
    text = _without_special_tokens(tokenizer, vocabulary.decode(ids))
    if tokenizer.files.has_vision and _IMAGE_LINK.search(text):
        return None
    candidates = [text]
    if vocabulary.adds_space:  # at the start, and in older files after each marker too
        pieces = tokenizer.markers.pattern.split(text)
        candidates = [text.removeprefix(" "), "".join(piece.removeprefix(" ") for piece in pieces), text]
    for candidate in candidates:
        if candidate and vocabulary.encode(candidate, add_special_tokens=True) == ids:
            return TextForm(candidate, len(ids))
    return None
