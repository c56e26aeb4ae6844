"""A LoRA adapter's files, as peft saves them."""

from pathlib import Path

from msgspec import Struct

from gateway.config.schema import AdapterConfig, ModelConfig
from gateway.model.files import ModelFiles, read_json, read_optional_json, templates_in
from gateway.model.hub import commit_of, download_more, locate
from gateway.types.errors import SetupError

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PROMPT_FILES = ("chat_template.jinja", "tokenizer_config.json")


class _PeftConfig(Struct):
    peft_type: str = "LORA"
    r: int = 8
    rank_pattern: dict[str, int] | None = None
    bias: str = "none"
    init_lora_weights: bool | str = True


class AdapterFiles(Struct, frozen=True):
    name: str
    folder: Path
    rank: int


def read_adapters(model: ModelConfig, files: ModelFiles) -> list[AdapterFiles]:
    """Those that this process loads. A remote engine has its own files."""
    if model.adapters and files.pooler:
        raise SetupError("`adapters` are for a model that generates text. Merge the adapter, and serve it as a model")
    is_loaded_here = any(backend.in_process for backend in model.backends)
    return [_read(adapter, model, files) for adapter in model.adapters if is_loaded_here]


def _read(adapter: AdapterConfig, model: ModelConfig, files: ModelFiles) -> AdapterFiles:
    try:
        if adapter.path is None:
            raise SetupError("an in-process engine needs its `path`")
        folder = locate(adapter.path, None)
        if commit := commit_of(adapter.path, folder):
            download_more(adapter.path, commit, (_CONFIG, _WEIGHTS, *_PROMPT_FILES))
        if absent := [name for name in (_CONFIG, _WEIGHTS) if not (folder / name).is_file()]:
            raise SetupError(f"{adapter.path} holds no adapter: it has no {absent[0]}")
        config = read_json(folder / _CONFIG, _PeftConfig)
        if config.peft_type != "LORA":
            raise SetupError(f"{adapter.path} is a {config.peft_type} adapter, not LoRA")
        if config.bias != "none" or str(config.init_lora_weights).startswith(("pissa", "olora", "corda", "loftq")):
            raise SetupError(f"{adapter.path} changes the base model's own weights. Merge it, and serve it as a model")
        _require_same_prompts(folder, model, files)
    except SetupError as error:
        raise SetupError(f"adapter {adapter.name}: {error}") from None
    return AdapterFiles(adapter.name, folder, max([config.r, *(config.rank_pattern or {}).values()]))


def _require_same_prompts(folder: Path, model: ModelConfig, files: ModelFiles) -> None:
    """Trainers save the tokenizer beside an adapter. One that the configuration names is the operator's choice."""
    own = templates_in(folder).get("default")
    if own and not model.chat_template and own.split() != files.templates.get("default", "").split():
        problem = "it was saved with another chat template than the model's"
        raise SetupError(
            f"{problem}. Name the one to use in `chat_template`, under a separate model if both are needed"
        )
    known = files.tokenizer_config.get("added_tokens_decoder")
    added = read_optional_json(folder / "tokenizer_config.json").get("added_tokens_decoder")
    if isinstance(known, dict) and isinstance(added, dict) and not model.tokenizer and added.keys() - known.keys():
        raise SetupError("it was saved with tokens that the model lacks. Name the tokenizer to use in `tokenizer`")
