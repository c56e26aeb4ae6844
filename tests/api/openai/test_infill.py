"""`suffix` on /v1/completions."""

import pytest

from gateway.prompt.limit import NO_LIMIT
from tests.support.folders import add_tokens, edited, load_prompter, model_folder
from tests.support.process import Gateway, one_model
from tests.support.replies import error_of
from tests.support.scripted import ScriptedEngine

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


def folder_with(tmp_path, tokenizer, tokens, template=None):
    folder = model_folder(tmp_path, tokenizer, template)
    with edited(folder, "tokenizer.json") as spec:
        add_tokens(spec, tokens)
    (folder / "config.json").unlink()
    return folder


@pytest.mark.parametrize(
    ("tokenizer", "tokens", "expected"),
    [
        ("byte-level", QWEN, "{0}a = {1}\nb{2}"),
        ("byte-level", ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"], "{0}a = {1}\nb{2}"),
        ("byte-level", ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"], "{0}a = {1}\nb{2}"),
        # SentencePiece's space goes before the prompt, which begins the file, and not before the suffix.
        ("llama2", ["▁<PRE>", "▁<SUF>", "▁<MID>"], "<s>{0} a = {1}\nb{2}"),
        ("llama2", ["[PREFIX]", "[SUFFIX]", "[MIDDLE]"], "<s>{1}\nb{0} a = "),
    ],
)
def test_each_family_gets_its_own_markers_in_its_own_order(tmp_path, tokenizer, tokens, expected):
    prompter = load_prompter(folder_with(tmp_path, tokenizer, tokens))
    vocabulary, ids = prompter.vocabulary, prompter.around_gap("a = ", "\nb", True, NO_LIMIT).ids
    assert vocabulary.decode(ids) == expected.format(*(vocabulary.decode([vocabulary.id_of(each)]) for each in tokens))


@pytest.mark.full
def test_the_reply_is_the_middle_and_typed_markers_stay_text(tmp_path):
    folder = str(folder_with(tmp_path, "qwen3", [*QWEN, "<|fim_pad|>"], "Qwen3-Coder"))
    with (
        ScriptedEngine(folder) as engine,
        Gateway(tmp_path / "gateway", one_model(engine.backend(), model=folder)) as gateway,
    ):
        engine.say(" 1 + 2<|fim_pad|>more")
        reply = gateway.client.completions.create(model="chat", prompt="a =", suffix=" # <|fim_middle|>")
        assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" 1 + 2", "stop")
        assert engine.last_prompt == "<|fim_prefix|>a =<|fim_suffix|> # <|fim_middle|><|fim_middle|>"
        assert engine.requests[-1]["prompt"].count(engine.tokenizer.token_to_id("<|fim_middle|>")) == 1
        for body in ({"prompt": [1, 2]}, {"prompt": "a", "echo": True}):
            response = gateway.http.post("/v1/completions", json={"model": "chat", "suffix": "b", **body})
            assert error_of(response)["param"] == "suffix"


def test_a_model_without_the_tokens_says_so(gateway):
    error = error_of(gateway.http.post("/v1/completions", json={"model": "chat", "prompt": "a", "suffix": "b"}))
    assert error["param"] == "suffix" and "no fill-in-the-middle tokens" in error["message"]
