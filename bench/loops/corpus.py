"""The generations and their labels. Each set has a folder, and prompts of its own."""

import gzip
from pathlib import Path

import msgspec
import yaml
from msgspec import Struct

from bench.text import MODEL

FOLDER = Path(__file__).parent
GENERATIONS = "generations.jsonl.gz"
TUNING, HELD_OUT = ("a", "b"), "c"
KINDS = ("repeating", "counting")
MODELS = {"smollm2": MODEL, "granite": "ibm-granite/granite-4.0-350m"}


class Generation(Struct, frozen=True):
    name: str
    model: str
    was_cut: bool
    ids: list[int]


def generations(*sets: str) -> list[Generation]:
    lines = b"".join(gzip.decompress((FOLDER / each / GENERATIONS).read_bytes()) for each in sets)
    return msgspec.json.Decoder(Generation).decode_lines(lines)


def loop_kinds(*sets: str) -> dict[str, str]:
    """By the name of each generation that is a loop."""
    labels = [yaml.safe_load((FOLDER / each / "labels.yaml").read_text("utf-8")) for each in sets]
    return {name: kind for each in labels for kind, names in each.items() for name in names}
