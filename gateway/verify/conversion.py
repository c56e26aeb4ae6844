"""Checks a tokenizer that was converted from another kind of file, and the pattern that splits its text."""

from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace
from tokenizers import Tokenizer

from gateway.backends.base import Backend
from gateway.config.schema import ModelConfig
from gateway.model.kinds.byte_level import pre_tokenizer
from gateway.model.spec import TokenizerSpec, raw_fields
from gateway.model.split_patterns import HOW_TO_STATE, NAMES, PATTERNS, PROBE, Pattern
from gateway.model.vocabulary import Vocabulary
from gateway.prompt.tokenizer import ModelTokenizer
from gateway.types.errors import SetupError
from gateway.verify.pins import read_pins
from gateway.verify.report import Difference, Finding

_HOW_TO_PROVE = "Add this input to the model's `pins`, with the ids that the publisher's own tokenizer gives it"
# Even the right pattern splits a few of the vocabulary's tokens, such as the 'l on the way to 'll.
_CUT_TOKENS_ALLOWED = 50


def check_conversion(tokenizer: ModelTokenizer) -> Finding:
    conversion, vocabulary = tokenizer.files.conversion, tokenizer.vocabulary
    if conversion is None or not conversion.library_ids:
        return Finding("conversion", "not checked", "it applies to tiktoken ranks and tekken.json only")
    for text, expected in conversion.library_ids.items():
        if expected != (actual := vocabulary.encode(text)) and not any(id_ in vocabulary.added for id_ in actual):
            summary = f"{conversion.library} gives other ids for {conversion.path.name}"
            difference = Difference.between(vocabulary, expected, actual)
            cause = "The split pattern skips some text, or means something else to the `tokenizers` library."
            fix = "Set `tokenizer` to a folder or Hub id that has the model's tokenizer.json."
            return Finding("conversion", "failed", summary, text, difference, cause, fix)
    return Finding("conversion", "passed", f"{conversion.library} gives the same ids for {conversion.path.name}")


def check_split_pattern(tokenizer: ModelTokenizer, model: ModelConfig) -> Finding:
    split = tokenizer.files.conversion and tokenizer.files.conversion.split
    if not split:
        return Finding("split_pattern", "not checked", "the tokenizer's file says how text is split")
    subject = f"the pattern from {split.source}"
    cut = _cut_tokens(tokenizer)
    fits = len(cut) <= _CUT_TOKENS_ALLOWED
    if fits and not split.is_guess:
        return Finding("split_pattern", "passed", f"{subject} fits the vocabulary")
    if _is_proven_by_pins(tokenizer, model):
        return Finding("split_pattern", "passed", f"the pins prove {subject}")
    if not fits:
        return Finding(
            "split_pattern",
            "failed",
            f"{subject} cuts {len(cut):,} of the vocabulary's own tokens apart",
            cut[0],
            cause="The vocabulary was trained with another pattern.",
            fix=f"{HOW_TO_STATE}.",
        )
    if model.backends:
        return Finding("split_pattern", "not checked", f"no pins prove {subject}, so each replica must")
    cause = "There is no replica to ask, and no pin tells this pattern from the other known ones."
    return Finding("split_pattern", "failed", f"nothing proves {subject}", PROBE, None, cause, f"{_HOW_TO_PROVE}.")


def has_guessed_pattern(tokenizer: ModelTokenizer) -> bool:
    split = tokenizer.files.conversion and tokenizer.files.conversion.split
    return bool(split and split.is_guess)


async def check_guess_on_replica(backend: Backend, tokenizer: ModelTokenizer, model: ModelConfig) -> list[Finding]:
    """A guess that no pins prove needs the replica's own tokenizer to agree, even if the replica takes ids."""
    if not has_guessed_pattern(tokenizer):
        return []
    finding = await _compare_splitting(backend, tokenizer.vocabulary)
    with suppress(SetupError):  # the pins file may have gone since the start
        if finding.status == "failed" and _is_proven_by_pins(tokenizer, model):
            return []
    return [finding]


async def _compare_splitting(backend: Backend, vocabulary: Vocabulary) -> Finding:
    fault = Finding(
        "split_pattern", "failed", "", PROBE, fix=f"Correct `split_pattern`. If it is right: {_HOW_TO_PROVE}."
    )
    # A backend that takes text adds its BOS.
    ours, theirs = vocabulary.encode(PROBE, add_special_tokens=backend.takes_text), await backend.tokenize(PROBE)
    if theirs is None:
        return replace(fault, summary="the engine has no tokenizer to prove `split_pattern` with")
    if theirs != ours:
        summary = "the engine's own tokenizer does not split text as `split_pattern` does"
        return replace(fault, summary=summary, difference=Difference.between(vocabulary, theirs, ours))
    return Finding("split_pattern", "passed", "the engine's own tokenizer splits text as `split_pattern` does")


def would_pin_a_guess(tokenizer: ModelTokenizer, findings: Iterable[Finding]) -> bool:
    """Pins must not be written from a guessed pattern: later checks would take them as proof of it."""
    is_proven = any(finding.check == "split_pattern" and finding.status == "passed" for finding in findings)
    return has_guessed_pattern(tokenizer) and not is_proven


def _is_proven_by_pins(tokenizer: ModelTokenizer, model: ModelConfig) -> bool:
    """The pins hold, and would not hold under any other known pattern that gives this vocabulary other ids."""
    vocabulary = tokenizer.vocabulary
    pins = read_pins(model.pins) if model.pins else []
    if not pins or any(vocabulary.encode(pin.text) != pin.ids for pin in pins):
        return False
    texts = [text for pin in pins for text in tokenizer.markers.pattern.split(pin.text)[::2]]
    rival = Tokenizer(vocabulary.reference.model)
    rival.normalizer = vocabulary.reference.normalizer

    def encode(text: str) -> list[int]:
        ids: list[int] = rival.encode(text).ids
        return ids

    rival.pre_tokenizer = vocabulary.reference.pre_tokenizer
    ours = {text: encode(text) for text in (PROBE, *texts)}
    for name in NAMES:
        rival.pre_tokenizer = _splitter(PATTERNS[name]).pre_tokenizer
        if encode(PROBE) != ours[PROBE] and all(encode(text) == ours[text] for text in texts):
            return False
    return True


def _splitter(pattern: Pattern) -> Tokenizer:
    model = raw_fields({"type": "BPE", "vocab": {}, "merges": []})
    return Tokenizer.from_str(TokenizerSpec(model, pre_tokenizer=pre_tokenizer(pattern)).to_json())


def _cut_tokens(tokenizer: ModelTokenizer) -> list[str]:
    """BPE learns tokens inside words only. Other scripts are left out: their tokens are often added by hand."""
    vocabulary = tokenizer.vocabulary
    split = vocabulary.reference.pre_tokenizer.pre_tokenize_str
    pieces = (data for id_, data in enumerate(vocabulary.table) if id_ not in vocabulary.added and data.isascii())
    # Plain words, which are most of a vocabulary, fit every pattern.
    texts = (data.decode() for data in pieces if not (data.removeprefix(b" ").isalpha() and data[2:].islower()))
    return [text for text in texts if any(start > 0 for _, (start, _) in split(text))]
