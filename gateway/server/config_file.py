"""The configuration as a command or a server gets it: read, and checked against the engines that it names."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct, to_builtins

from gateway.backends import KINDS, backend_class
from gateway.config.load import read_config, read_section, read_yaml, with_all_paths_from
from gateway.config.mistakes import Mistakes, unknown_name
from gateway.config.schema import BackendConfig, Config, Defaults, ServerConfig
from gateway.prompt.template import RESERVED_VARIABLES
from gateway.types.errors import SetupError

_ROUTE = re.compile(r"/(v1(/(chat/completions|completions|embeddings|models))?|generate(_stream)?)/*$")


class ConfigFile(Struct, frozen=True):
    """The file as it stood when it was read."""

    path: Path
    content: bytes
    flags: dict[str, Any]  # the keys of `server` that the command line sets

    def load(self) -> Config:
        return load_config(self.path, self.flags, self.content)

    def load_for(self, server: ServerConfig) -> Config:
        """With the `server` section in use, so that no file can leave an open host without keys."""
        in_use = {name: value for name, value in to_builtins(server).items() if name != "allow_anonymous"}
        return load_config(self.path, in_use, self.content)


def load_config(path: Path, server_overrides: Mapping[str, Any] | None = None, content: bytes | None = None) -> Config:
    content = read_config(path) if content is None else content
    try:
        document = read_yaml(content)
        if server_overrides and isinstance(server := document.get("server") or {}, dict):
            document["server"] = {**server, **server_overrides}
        return config_from(document, path.absolute().parent, content)
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from None


def config_from(document: dict[str, Any], folder: Path, content: bytes | None = None) -> Config:
    """`content` is the file that the document came from, by which each mistake gets its line."""
    config = read_section(document, Config, mistakes := Mistakes())
    for place, problem in _problems(config):
        mistakes.add_broken_rule(place, problem)
    mistakes.raise_any(content)
    return with_all_paths_from(folder, config)


def _problems(config: Config) -> Iterator[tuple[str, str]]:
    workers = config.server.workers
    for number, model in enumerate(config.models):
        if not (model.backends or model.upstream):
            yield f"models[{number}].backends", "a model needs at least one backend"
        yield from _defaults_problems(model.defaults, f"models[{number}].defaults")
        for index, backend in enumerate(model.backends):
            place = f"models[{number}].backends[{index}]"
            if backend.type not in KINDS:
                yield f"{place}.type", unknown_name("value", backend.type, sorted(KINDS))
            elif problem := backend_class(backend.type).config_problem(backend) or _spelling_problem(backend):
                yield place, problem
            elif workers > 1 and backend.in_process:
                problem = f"each of the {workers} `server.workers` would load its own {backend.type} engine"
                yield place, f"{problem}. Use one worker, or only remote backends"
            if (backend.max_concurrency or workers) < workers:
                yield f"{place}.max_concurrency", f"too small to share among {workers} workers"
    for number, alias in enumerate(config.aliases):
        yield from _defaults_problems(alias.defaults, place := f"aliases[{number}].defaults")
        has_ids = alias.defaults and (alias.defaults.logit_bias or alias.defaults.stop_token_ids)
        if has_ids and len({*alias.sides, *alias.fallbacks}) > 1:
            yield place, "token ids belong to one vocabulary. Put them in the `defaults` of each model"
    for number, key in enumerate(config.keys):
        if key.metrics and (key.admin or key.models):
            yield f"keys[{number}]", "a key with `metrics` only reads /metrics. Remove `admin` and `models`"


def _spelling_problem(backend: BackendConfig) -> str | None:
    """What is right for an engine's command line or an SDK, and not here."""
    for name in backend.engine_args:
        if not name.isidentifier():
            return f"`engine_args` has `{name}`. Write `{name.lstrip('-').replace('-', '_')}`"
    if route := _ROUTE.search(urlsplit(backend.url or "").path):
        return f"`url` must be the server's root, without {route[0].rstrip('/')}"
    return None


def _defaults_problems(defaults: Defaults | None, place: str) -> Iterator[tuple[str, str]]:
    for name in sorted(RESERVED_VARIABLES.intersection(defaults.chat_template_kwargs if defaults else ())):
        yield f"{place}.chat_template_kwargs", f"`{name}` is set by the gateway"
