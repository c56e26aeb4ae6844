"""Finds a model's files, and converts its tokenizer if that is not a tokenizer.json."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from gateway.config.schema import ModelConfig
from gateway.model import hub
from gateway.model.files import Json, ModelFiles, read_optional_json, templates_at, templates_in
from gateway.model.gguf_metadata import read_metadata
from gateway.model.kinds import GGUF, KINDS, Kind, find_file, gguf, ranks
from gateway.model.pooler import read_pooler
from gateway.model.split_patterns import parse_pattern
from gateway.types.errors import SetupError

_READ_FILES = (
    *("config.json", "generation_config.json", "params.json", "modules.json", "[0-9]_*/config.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *(name for kind in KINDS for name in kind.names),
    *(ranks.MODEL_CODE, "sentence_bert_config.json"),
    *("config_sentence_transformers.json", "chat_template.j*", "additional_chat_templates/*.jinja"),
)


def read_model_files(model: ModelConfig) -> ModelFiles:
    model_folder, model_gguf = _locate(model.model, model.revision)
    source = model.tokenizer or model.model
    folder, named_gguf = (model_folder, model_gguf) if source == model.model else _locate(source, None)
    kind, path = (GGUF, named_gguf) if named_gguf else _find_tokenizer(source, folder)
    if kind is GGUF and any(backend.in_process for backend in model.backends):
        raise SetupError(f"{path}: in-process engines do not load GGUF. Serve it with llama.cpp, as a remote backend")
    tokenizer_config = _json(folder, "tokenizer_config.json")
    if model.chat_template == "chatml":
        templates = {}
    elif model.chat_template:
        templates = templates_at(Path(model.chat_template))
    else:
        templates = _templates(folder) or _templates(model_folder)
    files = ModelFiles(
        tokenizer_folder=folder or path.parent,
        config=_json(model_folder, "config.json"),
        generation_config=_json(model_folder, "generation_config.json"),
        tokenizer_config=tokenizer_config,
        special_tokens_map=_json(folder, "special_tokens_map.json"),
        added_tokens=_json(folder, "added_tokens.json"),
        templates=templates,
        sentencepiece=folder and next((folder / name for name in hub.SENTENCEPIECE if (folder / name).is_file()), None),
        commit=hub.commit_of(model.model, model_folder) if model_folder else None,
    )
    configured = parse_pattern(model.split_pattern) if model.split_pattern else None
    if kind.convert:
        conversion = kind.convert(path, files, configured)
        files = replace(files, conversion=conversion, default_tokens=conversion.tokens)
        files = _with_defaults(files, model, conversion.config, conversion.templates)
    if model_gguf and model_gguf != path:
        metadata = read_metadata(model_gguf)
        files = _with_defaults(files, model, gguf.config_in(metadata), gguf.templates_in(metadata))
    split = files.conversion and files.conversion.split
    if configured and not (split and split.pattern == configured):
        raise SetupError(f"split_pattern: {path} has its own way to split text. Remove the setting")
    return replace(files, pooler=read_pooler(model, model_folder, files))


def version_of_files(model: ModelConfig) -> str:
    """It changes with the local files that `read_model_files` reads. Those of a commit on the Hub never change."""
    paths = [Path(model.chat_template)] if model.chat_template and model.chat_template != "chatml" else []
    for source in map(Path, filter(None, (model.model, model.tokenizer))):
        paths += [source, *sorted(path for pattern in _READ_FILES for path in source.glob(pattern))]
    return version_of(paths)


def version_of(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with suppress(OSError), path.open("rb") as file:
            if path.suffix == ".gguf":  # it holds the weights too
                version = f"{path.stat().st_size} {path.stat().st_mtime_ns}"
            else:
                version = hashlib.file_digest(file, "sha256").hexdigest()
            digest.update(f"{path!r} {version}".encode())
    return digest.hexdigest()


def _locate(source: str, revision: str | None) -> tuple[Path, None] | tuple[None, Path]:
    """A folder, or a GGUF file. Files beside a GGUF file are not read: they may be other models'."""
    if Path(source).is_dir() or not source.endswith(".gguf"):
        return hub.locate(source, revision), None
    if Path(source).is_file():
        return None, Path(source)
    if source.startswith((".", "/")) or source.count("/") < 2 or Path(source).parent.is_dir():
        raise SetupError(f"{source}: no such file. For one on the Hub, write ORG/REPO/FILE.gguf")
    owner, name, file = source.split("/", 2)
    repo = f"{owner}/{name}"
    return None, hub.download_gguf_metadata(repo, hub.locate(repo, revision).name, file)


def _find_tokenizer(source: str, folder: Path | None) -> tuple[Kind, Path]:
    assert folder is not None
    commit = hub.commit_of(source, folder)
    for kind in KINDS:
        if commit and kind.downloads:
            hub.download_more(source, commit, kind.downloads)
        path = _only_gguf(source, commit) if commit and kind is GGUF else find_file(kind, folder)
        if path:
            return kind, path
    raise SetupError(
        f"{source} has neither tokenizer.json nor tokenizer.model, nor tekken.json, vocab.json with merges.txt, "
        "tiktoken ranks or a GGUF file. Set `tokenizer` to a folder or Hub id that has one"
    )


def _only_gguf(repo: str, commit: str) -> Path | None:
    names = [name for name in hub.list_files(repo, commit) if gguf.holds_tokenizer(Path(name))]
    if len(names) > 1:
        raise SetupError(f"{repo} has {len(names)} GGUF files. Name one, such as {repo}/{names[0]}")
    return hub.download_gguf_metadata(repo, commit, names[0]) if names else None


def _with_defaults(files: ModelFiles, model: ModelConfig, config: Json, templates: dict[str, str]) -> ModelFiles:
    """Takes the config and templates in a tokenizer's file as defaults. The folder and the settings override them."""
    templates = files.templates if files.templates or model.chat_template else templates
    return replace(files, config=config | files.config, templates=templates)


def _json(folder: Path | None, name: str) -> Json:
    return read_optional_json(folder / name) if folder else {}


def _templates(folder: Path | None) -> dict[str, str]:
    return templates_in(folder) if folder else {}
