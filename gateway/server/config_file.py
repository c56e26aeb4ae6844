"""The configuration as a command or a server gets it: read, and checked against the engines that it names."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct, to_builtins

from gateway.backends import KINDS, backend_class
from gateway.config.load import parse, read_config, read_yaml, unknown_name, with_all_paths_from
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
        return config_from(document, path.absolute().parent)
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from None


def config_from(document: dict[str, Any], folder: Path) -> Config:
    config = parse(document, Config)
    workers = config.server.workers
    for number, model in enumerate(config.models):
        if not (model.backends or model.upstream):
            raise SetupError(f"models[{number}].backends: a model needs at least one backend")
        _check_defaults(model.defaults, f"models[{number}]")
        for index, backend in enumerate(model.backends):
            place = f"models[{number}].backends[{index}]"
            if backend.type not in KINDS:
                raise unknown_name("value", backend.type, sorted(KINDS), f"{place}.type")
            if problem := backend_class(backend.type).config_problem(backend) or _spelling_problem(backend):
                raise SetupError(f"{place}: {problem}")
            if workers > 1 and backend.in_process:
                problem = f"each of the {workers} `server.workers` would load its own {backend.type} engine"
                raise SetupError(f"{place}: {problem}. Use one worker, or only remote backends")
            if (backend.max_concurrency or workers) < workers:
                raise SetupError(f"{place}.max_concurrency: too small to share among {workers} workers")
    for number, alias in enumerate(config.aliases):
        _check_defaults(alias.defaults, f"aliases[{number}]")
    for number, key in enumerate(config.keys):
        if key.metrics and (key.admin or key.models):
            raise SetupError(f"keys[{number}]: a key with `metrics` only reads /metrics. Remove `admin` and `models`")
    return with_all_paths_from(folder, config)


def _spelling_problem(backend: BackendConfig) -> str | None:
    """What is right for an engine's command line or an SDK, and not here."""
    for name in backend.engine_args:
        if not name.isidentifier():
            return f"`engine_args` has `{name}`. Write `{name.lstrip('-').replace('-', '_')}`"
    if route := _ROUTE.search(urlsplit(backend.url or "").path):
        return f"`url` must be the server's root, without {route[0].rstrip('/')}"
    return None


def _check_defaults(defaults: Defaults | None, place: str) -> None:
    if defaults and (reserved := sorted(RESERVED_VARIABLES.intersection(defaults.chat_template_kwargs))):
        raise SetupError(f"{place}.defaults.chat_template_kwargs: `{reserved[0]}` is set by the gateway")
