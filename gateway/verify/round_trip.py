"""Checks that text survives encoding and decoding."""

from collections.abc import Sequence

from gateway.config.schema import CheckName
from gateway.formats.parse_options import ParseOptions
from gateway.output.processor import OutputProcessor
from gateway.prompt import probes
from gateway.prompt.budget import Budget
from gateway.prompt.losses import same_text
from gateway.prompt.prompter import Prompter
from gateway.types.generation import Delta
from gateway.types.update import Text
from gateway.verify.report import Difference, Finding


def check_whitespace(prompter: Prompter) -> Finding:
    cause = "The normalizer folds whitespace, or the vocabulary has no token for it."
    return _first_loss(prompter, "whitespace", probes.WHITESPACE, cause) or Finding(
        "whitespace", "passed", "newlines, tabs and runs of spaces survive"
    )


def check_characters(prompter: Prompter) -> Finding:
    cause = "The tokenizer has no byte fallback, or a conversion lost it."
    if loss := _first_loss(prompter, "characters", (probes.WORDS[0], *probes.CHARACTERS), cause):
        return loss
    if lost := [text for text in prompter.encoder.losses.lost_ascii if text not in ("\n", "\t", "\r", "  ")]:
        return Finding(
            "characters",
            "warning",
            f"there is no token for {len(lost)} control characters",
            "".join(lost),
            cause="The publisher's vocabulary leaves them out.",
            fix="None is needed: a request that has one gets the notice characters_lost.",
        )
    return Finding("characters", "passed", "symbols, Chinese and emoji survive")


def _first_loss(prompter: Prompter, check: CheckName, texts: Sequence[str], cause: str) -> Finding | None:
    vocabulary = prompter.vocabulary
    for text in texts:
        ids = vocabulary.encode(text)
        if not same_text(decoded := vocabulary.text_of(ids), text):
            summary = f"the text comes back as {decoded!r}"
            difference = Difference.between(vocabulary, _intact_start(prompter, text, ids), ids)
            fix = f"Use the model's own tokenizer. If the loss is its design, as T5's is, add `{check}` to `accept`."
            return Finding(check, "failed", summary, text, difference, cause, fix)
    return None


def _intact_start(prompter: Prompter, text: str, ids: list[int]) -> list[int]:
    """The ids up to the first that no longer spells the text."""
    decode = prompter.vocabulary.text_of
    return next(ids[:end] for end in range(len(ids), -1, -1) if text.startswith(decode(ids[:end])))


def check_decoding(prompter: Prompter) -> Finding:
    """Streams each probe, a token at a time, through the code that writes replies."""
    vocabulary = prompter.vocabulary
    for text in probes.TEXTS:
        ids = [id_ for id_ in vocabulary.encode(text) if id_ not in prompter.stop_ids]
        writer = OutputProcessor(0, prompter, ParseOptions(), None)
        for id_ in ids:
            writer.feed(Delta([id_]), Budget(len(ids), "request_limit"))
        streamed = "".join(part.text for part in writer.take().parts if isinstance(part, Text))
        whole = vocabulary.reference.decode(ids, skip_special_tokens=False)
        if streamed != whole:
            mended = same_text(streamed, text)
            return Finding(
                "decoding",
                "warning" if mended else "failed",
                f"the file's decoder gives {whole!r}, and the gateway's stream {streamed!r}",
                text,
                cause="The `decoder` in tokenizer.json does not undo its encoder, or is neither byte-level "
                "nor SentencePiece.",
                fix="Use the publisher's tokenizer.json.",
            )
    return Finding("decoding", "passed", "a stream of single tokens gives the same text")
