"""Pinned ids: what a text must encode to, as given by the publisher or recorded after a passing check."""

from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from gateway.model.files import read_json
from gateway.model.split_patterns import PROBE
from gateway.model.vocabulary import Vocabulary
from gateway.prompt import probes
from gateway.prompt.prompter import Prompter
from gateway.prompt.tokenizer import ModelTokenizer
from gateway.types.errors import SetupError
from gateway.verify.chat import chat_probe
from gateway.verify.report import Difference, Finding


class Pin(Struct, frozen=True):
    text: str
    ids: list[int]


def read_pins(path: str) -> list[Pin]:
    if not Path(path).exists():
        raise SetupError(f"{path}: no such pins file. `gateway verify --write-pins` makes it")
    try:
        return read_json(Path(path), list[Pin])
    except SetupError as error:
        raise SetupError(f'{error}. Pins are plain JSON: [{{"text": "Hi", "ids": [1, 2]}}]') from None


def is_unwritten(path: str) -> bool:
    return not Path(path).exists() or Path(path).stat().st_size == 0


def check_pins(tokenizer: ModelTokenizer, path: str | None) -> Finding:
    pins = read_pins(path) if path else []
    if not pins:
        return Finding("pins", "not checked", "the pins file is empty" if path else "there is no `pins` file")
    vocabulary = tokenizer.vocabulary
    for pin in pins:
        actual = vocabulary.encode(pin.text)
        if actual == pin.ids:
            continue
        cause, fix = _diagnosis(vocabulary, pin, actual)
        difference = Difference.between(vocabulary, pin.ids, actual)
        return Finding("pins", "failed", "a text no longer has its pinned ids", pin.text, difference, cause, fix)
    return Finding("pins", "passed", f"{len(pins)} texts have their pinned ids")


def _diagnosis(vocabulary: Vocabulary, pin: Pin, actual: list[int]) -> tuple[str, str]:
    if pin.ids == vocabulary.special_prefix + actual + vocabulary.special_suffix:
        return "The pin has the BOS or EOS that the tokenizer adds by itself.", "Remove that id from the pin."
    fix = "Restore the tokenizer or its `revision`. If the change is meant, delete the pin and write it again."
    spelt = vocabulary.text_of(pin.ids)
    if spelt.encode().translate(None, b" \n") == pin.text.encode().translate(None, b" \n"):
        return "The vocabulary is the same, but it splits differently: `legacy`, or the pre-tokenizer.", fix
    if SequenceMatcher(None, spelt := spelt[:200], pin.text[:200], autojunk=False).ratio() > 0.6:
        cause = f"The pinned ids spell {spelt!a}. Either an editor changed the pin's text, or some ids have moved."
        return cause, f"Check the pin against its source. {fix}"
    return "The pinned ids spell other text here, so this is another model's tokenizer.", fix


def write_pins(tokenizer: ModelTokenizer, path: str) -> int:
    """Adds the probes that the file lacks, and gives their number. What is there stays, notes included."""
    file = Path(path)
    entries = [] if is_unwritten(path) or not read_pins(path) else read_json(file, list[dict[str, Any]])
    texts = [*probes.TEXTS]
    if tokenizer.files.conversion and tokenizer.files.conversion.split:
        texts.append(PROBE)
    if isinstance(tokenizer, Prompter) and tokenizer.template and (chat := tokenizer.template.attempt(chat_probe())):
        texts.append(chat)
        texts += [f"Hi{marker}assistant\n" for marker in dict.fromkeys(tokenizer.markers.pattern.findall(chat))]
    pinned = {entry["text"] for entry in entries}
    added = [{"text": text, "ids": tokenizer.vocabulary.encode(text)} for text in texts if text not in pinned]
    lines = b",\n".join(b"  " + msgspec.json.encode(entry) for entry in entries + added)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(f".{file.name}.new")
        draft.write_bytes(b"[\n" + lines + b"\n]\n")
        draft.replace(file)
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    return len(added)
