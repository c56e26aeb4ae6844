"""Reads the small files of a model."""

import json
import re
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from gateway.config.schema import ModelConfig
from gateway.model.split_patterns import Pattern
from gateway.types.errors import SetupError
from gateway.types.pooling import Task

T = TypeVar("T")
Json = dict[str, Any]


class Split(Struct, frozen=True):
    """How byte-level BPE splits text into words, and who says so."""

    pattern: Pattern
    source: str
    is_guess: bool = False  # the model's files do not say so, and pins or replicas must prove it


class Conversion(Struct, frozen=True):
    """A tokenizer in another kind of file than tokenizer.json, and what else that file says of the model."""

    path: Path
    tokenizer_json: bytes
    split: Split | None = None
    library: str = ""
    library_ids: dict[str, list[int]] = {}  # what the kind's own library makes of some texts
    tokens: dict[str, str] = {}  # by role
    templates: dict[str, str] = {}
    config: Json = {}

    @classmethod
    def of(cls, path: Path, document: Json, **fields: Any) -> "Conversion":
        return cls(path, msgspec.json.encode(document), **fields)


class Dense(Struct, frozen=True):
    """A linear layer after the pooling, with its weights in a folder of its own."""

    path: str
    activation: str


class Pooler(Struct, frozen=True):
    """What makes a vector or a score of an input, in a model that does not generate."""

    task: Task
    max_tokens: int  # that it was trained on, which may be fewer than it has positions for
    lowercase: bool
    prefixes: dict[str, str]  # by type of input
    default_input_type: str | None
    dimensions: int
    mode: Literal["mean", "cls", "last"] | None = None
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    sigmoid: bool = False
    pools_prefix: bool = True  # False: it was trained with the prefix's tokens left out of the pooling

    def prefixes_under(self, model: ModelConfig) -> tuple[dict[str, str], str | None]:
        """The prefixes and the default type of input, where the configuration wins over the files."""
        configured = model.defaults.input_type if model.defaults else None
        return self.prefixes | model.prefixes, configured or self.default_input_type


class ModelFiles(Struct, frozen=True):
    """A file that is absent reads as empty."""

    tokenizer_folder: Path
    config: Json
    generation_config: Json
    tokenizer_config: Json
    special_tokens_map: Json
    templates: dict[str, str]  # by name: "default", and perhaps "tool_use"
    sentencepiece: Path | None
    default_tokens: dict[str, str] = {}  # by role, as the tokenizer's file or class names them
    commit: str | None = None  # of a model on the Hub
    conversion: Conversion | None = None
    added_tokens: Json = {}  # added_tokens.json
    pooler: Pooler | None = None

    @property
    def task(self) -> Task:
        return self.pooler.task if self.pooler else "generate"

    @property
    def is_encoder_decoder(self) -> bool:
        # CTranslate2's converter replaces config.json, and writes the second key for these models only.
        return bool(self.config.get("is_encoder_decoder")) or "decoder_start_token" in self.config

    @property
    def has_vision(self) -> bool:
        return "vision_config" in self.config

    @property
    def text_config(self) -> Json:
        inner = self.config.get("text_config")
        return self.config | inner if isinstance(inner, dict) else self.config

    @property
    def context_length(self) -> int | None:
        if self.pooler:
            return self.pooler.max_tokens
        lengths = (
            self.text_config.get("max_position_embeddings"),
            self.text_config.get("n_positions"),
            self.tokenizer_config.get("model_max_length"),  # 1e30 stands for "not set"
        )
        return next((length for length in lengths if isinstance(length, int) and length < 2**31), None)

    def special_token(self, role: str) -> str | None:
        """The text of `bos_token`, `eos_token` and the like."""
        named = token_text(self.tokenizer_config.get(role)) or token_text(self.special_tokens_map.get(role))
        return named or self.default_tokens.get(role)


def token_text(entry: object) -> str | None:
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) and text else None


def token_ids(entry: object) -> list[int]:
    """Configs give one id, a list of them, or -1 or null for none."""
    entries = entry if isinstance(entry, list) else [entry]
    return [each for each in entries if isinstance(each, int) and each >= 0]


class _NamedTemplate(Struct):
    name: str
    template: str


class _TemplateHolder(Struct):
    chat_template: str | list[_NamedTemplate] | None = None


def templates_in(folder: Path) -> dict[str, str]:
    """Jinja files win over the older places inside JSON files, as they do in transformers."""
    found = {path.stem: read_text(path) for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").is_file():
        return found | {"default": read_text(folder / "chat_template.jinja")}
    for path in (folder / "tokenizer_config.json", folder / "chat_template.json"):
        if path.is_file() and (named := _templates_in_json(path)):
            return named | found
    return found


def templates_at(path: Path) -> dict[str, str]:
    """A Jinja file, or a JSON file that holds templates. JSON itself would render as a prompt that never changes."""
    text = read_text(path)
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        if path.suffix.lower() != ".json":
            return {"default": text}
    if not (templates := _templates_in_json(path)):
        raise SetupError(f"{path}: this JSON has no `chat_template`. Name a Jinja file, or a JSON file that has one")
    return templates


def _templates_in_json(path: Path) -> dict[str, str]:
    entry = read_json(path, _TemplateHolder).chat_template or []
    return {"default": entry} if isinstance(entry, str) else {each.name: each.template for each in entry}


def read_text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path}: not UTF-8. Save it again in that encoding") from None
    if text.startswith("version https://git-lfs"):
        raise SetupError(f"{path}: only a pointer to the file. Run `git lfs pull` in its folder")
    return text


def read_json(path: Path, shape: type[T]) -> T:
    data = read_text(path).encode()
    try:
        return msgspec.json.decode(data, type=shape, strict=False)
    except (msgspec.MsgspecError, RecursionError) as error:
        offset = re.search(r"\(byte (\d+)\)", str(error))
        line = 1 + data.count(b"\n", 0, int(offset[1])) if offset else None
        problem = error if data.strip() else "the file is empty"
        raise SetupError(f"{path}, line {line}: {problem}" if line else f"{path}: {problem}") from None


def read_optional_json(path: Path) -> Json:
    """Through `json`, which reads the Infinity and NaN that transformers writes into some configs."""
    if not path.is_file():
        return {}
    try:
        document = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path}: not JSON: {error}") from None
    if not isinstance(document, dict):
        raise SetupError(f"{path}: expected a JSON object")
    return document
