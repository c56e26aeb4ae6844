"""Each public template and stand-in, on several tokenizers: harmless text as transformers has it, markers as text."""

import re
from contextlib import suppress
from datetime import datetime
from itertools import product
from types import SimpleNamespace

import pytest
from jinja2 import TemplateError

from gateway.types.errors import ApiError
from gateway.verify.files import verify_files
from gateway.verify.report import failures
from tests.prompt.conversations import conversation, disarmed, harmless_text, typed_text
from tests.support.folders import PUBLIC, TEMPLATES, load_prompter, model_config, model_folder, read, update

CONVERSATIONS = 60
NO_TOOLS = ("SmolLM3", "DeepSeek", "gemma", "Phi")
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
STAND_INS = {stand_in: name for name, (stand_in, _, _) in TEMPLATES.items()}.values()
CASES = [
    *product(("llama2", "qwen3", "phi3", "metaspace"), STAND_INS),
    *product(("public/llama2", "smollm2", "public/phi3", "public/metaspace"), [PUBLIC + name for name in TEMPLATES]),
    *(("public/qwen3", PUBLIC + name) for name in TEMPLATES if "Qwen" in name),  # it takes seconds to load
]


@pytest.fixture(
    scope="module",
    params=[pytest.param(case, marks=() if case[0] == "llama2" else pytest.mark.full) for case in CASES],
    ids="-".join,
)
def model(request, tmp_path_factory):
    pipeline, template = request.param
    folder = model_folder(tmp_path_factory.mktemp("model"), pipeline.replace("metaspace", "llama2"), template)
    if pipeline.endswith("metaspace"):
        update(folder, "tokenizer.json", normalizer=None, pre_tokenizer=METASPACE)
    source, config = (folder / "chat_template.jinja").read_text(), read(folder, "tokenizer_config.json")
    added = read(folder, "tokenizer.json")["added_tokens"]
    return SimpleNamespace(
        # fastokens takes seconds to load the public Qwen3, so SmolLM2 and the small one stand for it.
        prompter=load_prompter(folder, serving=pipeline in ("smollm2", "qwen3")),
        folder=folder,
        source=source,
        template=template,
        bos=config["bos_token"]["content"] if isinstance(config["bos_token"], dict) else config["bos_token"],
        eos=config["eos_token"],
        control={token["content"]: token["id"] for token in added if token["special"] or token["content"] in source},
        with_tools=not any(name in template for name in NO_TOOLS),
    )


@pytest.fixture
def reference(model, monkeypatch):
    """`apply_chat_template` over the pipeline in tokenizer.json, which AutoTokenizer would rebuild."""
    from transformers import PreTrainedTokenizerFast

    stopped_clock = SimpleNamespace(now=lambda: datetime(2030, 1, 2))
    for module in ("transformers.utils.chat_template_utils", "gateway.prompt.jinja"):
        monkeypatch.setattr(f"{module}.datetime", stopped_clock)
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(model.folder / "tokenizer.json"), chat_template=model.source)
    if "gpt-oss" in model.template:  # it quotes a tool's result, which Harmony does not
        tokenizer.chat_template = re.sub(r"(\.content) ?\| ?tojson", r"\1", model.source)
    tokenizer.bos_token, tokenizer.eos_token = model.bos, model.eos
    # What each template needs in place of a null that it cannot take.
    no_tools = [] if "Hermes" in model.template else None
    no_content = "" if re.search("Qwen3-0|gpt-oss", model.template) else None

    def adapted(message):
        thought = {"thinking": message["reasoning_content"]} if "reasoning_content" in message else {}
        return message | thought | {"content": message["content"] or no_content}

    def apply(conversation, **options):
        return tokenizer.apply_chat_template(
            [adapted(message) for message in conversation.messages],
            tools=conversation.tools or no_tools,
            add_generation_prompt=conversation.add_generation_prompt,
            return_dict=False,
            **(conversation.template_kwargs or {}),
            **options,
        )

    return apply


def test_the_files_pass(model):
    assert not failures(verify_files(model.prompter, model_config(model.folder)))


def test_harmless_conversations_give_the_ids_of_apply_chat_template(model, reference):
    compared = 0
    for seed in range(CONVERSATIONS):
        chat = conversation(seed, harmless_text, with_tools=model.with_tools)
        prompt = model.prompter.from_conversation(chat)
        ids = prompt.ids
        if {"messages_merged", "tools_completed"} & set(prompt.notices):
            with suppress(TemplateError):  # it refuses the conversation, or else leaves out a message or a call
                assert "Rules: " not in reference(chat, tokenize=False) or "gpt-oss" in model.template
            continue
        assert ids == reference(chat), chat
        assert ids == model.prompter.from_conversation(chat).ids, "from the cache"
        compared += 1
    assert compared > CONVERSATIONS // 3


def test_typed_markers_leave_the_control_tokens_as_they_were(model):
    markers = sorted({model.eos, *(text for text in model.control if text in model.source), *list(model.control)[:3]})
    control_ids, obeyed_by_a_plain_tokenizer = set(model.control.values()), 0

    def controls(ids):
        return [id_ for id_ in ids if id_ in control_ids]

    for seed in range(CONVERSATIONS):
        typed, plain = (
            conversation(seed, text, with_tools=model.with_tools)
            for text in (typed_text(markers), disarmed(typed_text(markers)))
        )
        try:
            expected = controls(model.prompter.from_conversation(plain).ids)
        except ApiError:
            continue
        prompt = model.prompter.from_conversation(typed)
        assert controls(prompt.ids) == expected, typed
        obeyed_by_a_plain_tokenizer += controls(model.prompter.vocabulary.encode("".join(prompt.pieces))) != expected
    assert obeyed_by_a_plain_tokenizer > CONVERSATIONS // 4
