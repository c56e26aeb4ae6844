"""Loads and checks each version of a model's files once, however many entries and workers use it."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

from msgspec.structs import asdict

from gateway.backends import require_able
from gateway.backends.embedded import in_daemon_thread
from gateway.config.schema import ModelConfig
from gateway.formats.find import configured_variables
from gateway.model.load import read_model_files, version_of, version_of_files
from gateway.model.spec import read_spec
from gateway.prompt.inputs import InputEncoder
from gateway.prompt.load import Contents, load_tokenizer
from gateway.prompt.prompter import Prompter
from gateway.telemetry.logs import log
from gateway.types.errors import SetupError
from gateway.verify.files import verify_files
from gateway.verify.report import Finding

T = TypeVar("T")
Tokenizer = Prompter | InputEncoder
_FORMAT_KEYS = ("tool_format", "reply_format", "reasoning")
_TOKENIZER_KEYS = ("model", "task", "revision", "tokenizer", "split_pattern", "chat_template", *_FORMAT_KEYS)
_UNCHECKED_KEYS = ("name", "backends", "adapters", "routing", "defaults", "context_length", "max_output_tokens")


class Once(Protocol):
    def __call__(self, key: str, find: Callable[[], T]) -> T:
        """Gives every worker what the first one found for this key."""


class Tokenizers:
    def __init__(self, once: Once | None) -> None:
        self.loads = 0
        self._once = once
        self._versions: dict[str, str] = {}
        self._loaded: dict[str, tuple[Tokenizer, dict[str, list[Finding]]]] = {}

    async def get(self, config: ModelConfig, snapshot: int) -> tuple[Tokenizer, list[Finding]]:
        """Of the files as they stood when this snapshot first read them."""
        settings = repr([*tokenizer_settings(config), any(backend.in_process for backend in config.backends)])
        files = await self._version(f"{snapshot} {settings}", partial(version_of_files, config))
        if (key := f"{settings} {files}") not in self._loaded:
            log.info("loading", model=config.name, source=config.model)
            self.loads += 1
            self._loaded[key] = await in_daemon_thread(partial(self._load, config, key, files)), {}
        tokenizer, checked = self._loaded[key]
        require_able(config, tokenizer.files)

        pins = await self._version(f"{snapshot} {config.pins}", partial(_version_of_pins, config))
        if (checks := f"{key} {_checked_settings(config)} {pins}") not in checked:
            verify = partial(_unchanged, partial(verify_files, tokenizer, config), _version_of_pins, config, pins)
            checked[checks] = await in_daemon_thread(partial(self._shared, checks, verify))
        return tokenizer, checked[checks]

    def keep_only(self, in_use: Iterable[Tokenizer]) -> None:
        kept = set(map(id, in_use))
        self._loaded = {key: each for key, each in self._loaded.items() if id(each[0]) in kept}
        self._versions = {}

    async def _version(self, key: str, find: Callable[[], str]) -> str:
        if key not in self._versions:
            self._versions[key] = await in_daemon_thread(partial(self._shared, f"version {key}", find))
        return self._versions[key]

    def _load(self, config: ModelConfig, key: str, version: str) -> Tokenizer:
        if self._once is None:
            return _unchanged(partial(load_tokenizer, config), version_of_files, config, version)

        def read() -> Contents:
            return (files := read_model_files(config)), read_spec(files)

        contents = self._once(key, partial(_unchanged, read, version_of_files, config, version))
        return load_tokenizer(config, contents=contents)

    def _shared(self, key: str, find: Callable[[], T]) -> T:
        return self._once(key, find) if self._once else find()


def tokenizer_settings(config: ModelConfig) -> list[object]:
    return [
        *(getattr(config, key) for key in _TOKENIZER_KEYS),
        configured_variables(config),
        "markers" in config.accept,
    ]


def _checked_settings(config: ModelConfig) -> list[object]:
    settings = [value for key, value in asdict(config).items() if key not in _UNCHECKED_KEYS]
    return [*settings, config.defaults and config.defaults.input_type]


def _version_of_pins(config: ModelConfig) -> str:
    return version_of([Path(config.pins)] if config.pins else [])


def _unchanged(read: Callable[[], T], find: Callable[[ModelConfig], str], config: ModelConfig, version: str) -> T:
    """What is read is kept under `version`, so it must be of that version."""
    found = read()
    if find(config) != version:
        raise SetupError("its files changed while they were read. Try again")
    return found
