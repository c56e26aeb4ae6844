"""Model folders made of a tokenizer and a chat template, with no weights.

A name such as "llama2" or "Hermes" gives the small stand-in for that family, from small_tokenizers.py or templates/.
"public/llama2" and "public/Hermes" give the publisher's own files, and skip the test where ../shared/data is absent.
"""

import json
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import hf_hub_download

from gateway.config.schema import ModelConfig
from gateway.model.hub import commit_of, locate
from gateway.prompt.load import load_tokenizer
from tests.support import needs
from tests.support.small_tokenizers import TEMPLATE_FOLDER, tokenizer_files

PUBLIC = "public/"
# For each public template: its stand-in, its publisher's BOS if it writes one, and its end of turn.
TEMPLATES = {
    "HuggingFaceTB-SmolLM3-3B": ("smollm3", None, "<|im_end|>"),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("hermes", "<|begin_of_text|>", "<|im_end|>"),
    "Qwen-Qwen2.5-7B-Instruct": ("qwen2.5", None, "<|im_end|>"),
    "Qwen-Qwen3-0.6B": ("qwen3", None, "<|im_end|>"),
    "Qwen3-Coder": ("qwen3-coder", None, "<|im_end|>"),
    "Qwen3.5-4B": ("qwen3.5", None, "<|im_end|>"),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("deepseek-r1", "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),
    "google-gemma-2-2b-it": ("gemma", "<bos>", "<end_of_turn>"),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama3", "<|begin_of_text|>", "<|eot_id|>"),
    "meta-llama-Llama-3.2-3B-Instruct": ("llama3", "<|begin_of_text|>", "<|eot_id|>"),
    "microsoft-Phi-3.5-mini-instruct": ("phi3", None, "<|end|>"),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral", "<s>", "</s>"),
    "openai-gpt-oss-120b": ("gpt-oss", None, "<|return|>"),
}
_SPECIAL = re.compile(r"<[|｜][^\s<>]+[|｜]>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]")
_NOT_SPECIAL = re.compile(r"</?(?:think|tool_call|tool_response)>")  # as in Qwen's files


def template_name(part):
    """Any part of a name that fits one template only, such as "Hermes" or "Llama-3.2"."""
    (name,) = (name for name in TEMPLATES if part.removeprefix(PUBLIC) in name)
    return name


def end_of_turn(template):
    """For `ScriptedEngine(folder, end=...)`."""
    return TEMPLATES[template_name(template)][2]


def smollm2_commit():
    """For what loads the weights without the gateway."""
    return commit_of(needs.SMOLLM2, locate(needs.SMOLLM2, None))


def copy_tokenizer(tmp_path, tokenizer):
    """A tokenizer's files as they are, faults included. "smollm2" gives the default model's."""
    if tokenizer == "smollm2":
        names = ("tokenizer.json", "tokenizer_config.json")
        files = {name: Path(hf_hub_download(needs.SMOLLM2, name)).read_bytes() for name in names}
    elif tokenizer.startswith(PUBLIC):
        source = needs.shared(f"data/tokenizers/{tokenizer.removeprefix(PUBLIC)}")
        files = {path.name: path.read_bytes() for path in source.iterdir()}
    else:
        files = tokenizer_files(tokenizer)
    tmp_path.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{tokenizer.removeprefix(PUBLIC)}-", dir=tmp_path))
    for name, contents in files.items():
        (folder / name).write_bytes(contents)
    return folder


def model_folder(tmp_path, tokenizer="qwen3", template="Qwen3-Coder", *, context_length=8192):
    """A new folder that passes the file checks. With `template=None` it keeps the tokenizer's own, if any."""
    folder = copy_tokenizer(tmp_path, tokenizer)
    spec, config = read(folder, "tokenizer.json"), read(folder, "tokenizer_config.json")
    for token in spec["added_tokens"]:
        token["normalized"] = False  # the older Llama files lose `</s>` after a word
    if template:
        name = template_name(template)
        stand_in, bos, config["eos_token"] = TEMPLATES[name]
        if template.startswith(PUBLIC):
            source = needs.shared(f"data/templates/{name}.jinja").read_text("utf-8")
        else:
            source = (TEMPLATE_FOLDER / f"{stand_in}.jinja").read_text("utf-8")
        (folder / "chat_template.jinja").write_text(source, "utf-8")
        config.pop("chat_template", None)
        if not bos:
            spec["post_processor"], config["add_bos_token"] = None, False
        elif tokenizer.removeprefix(PUBLIC) in ("qwen3", "smollm2", "byte-level"):  # which have no BOS of their own
            config["bos_token"] = bos
            add_tokens(spec, [bos])
        add_tokens(spec, [config["eos_token"], *_SPECIAL.findall(source)])
        add_tokens(spec, _NOT_SPECIAL.findall(source), special=False)
    write(folder, "tokenizer.json", spec)
    write(folder, "tokenizer_config.json", config)
    write(folder, "config.json", {"vocab_size": _size(spec), "max_position_embeddings": context_length})
    return folder


def add_tokens(spec, texts, **flags):
    """Adds to the contents of a tokenizer.json the tokens that it lacks."""
    defaults = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    for text in dict.fromkeys(texts):
        if all(token["content"] != text for token in spec["added_tokens"]):
            id_ = spec["model"]["vocab"].get(text, _size(spec))
            spec["added_tokens"].append({"id": id_, "content": text, **defaults, **flags})


def _size(spec):
    return max(len(spec["model"]["vocab"]), *(token["id"] + 1 for token in spec["added_tokens"]))


def read(folder, name):
    return json.loads((folder / name).read_bytes()) if (folder / name).exists() else {}


def write(folder, name, document):
    (folder / name).write_text(json.dumps(document, ensure_ascii=False), "utf-8")


def update(folder, name, **fields):
    write(folder, name, read(folder, name) | fields)


@contextmanager
def edited(folder, name):
    document = read(folder, name)
    yield document
    write(folder, name, document)


def model_config(source, **settings):
    return ModelConfig(name="chat", model=str(source), backends=(), **settings)


def load_prompter(source, *, serving=False, **settings):
    return load_tokenizer(model_config(source, **settings), serving=serving)
