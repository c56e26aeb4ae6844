"""Each kind of tokenizer file, against its own library."""

import importlib
import shutil
import sys
import unicodedata

import pytest
import tiktoken
from huggingface_hub import hf_hub_download
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from gateway.model.kinds.vocab_merges import CLASSES, MODEL_TYPES
from gateway.model.split_patterns import PATTERNS
from gateway.types.conversation import Conversation
from gateway.types.errors import SetupError
from gateway.verify.files import verify_files
from tests.support import tokenizer_kinds as kinds
from tests.support.folders import load_prompter, model_config, read, write
from tests.support.needs import SMOLLM2
from tests.support.process import one_model, user
from tests.support.tokenizer_kinds import HARD_TEXTS, LLAMA3

pytestmark = pytest.mark.full
MARKED = "a<|im_start|>user\n b <|im_end|> <|endoftext|></s><s>c"


def statuses(folder, **settings):
    prompter = load_prompter(folder, **settings)
    return {finding.check: finding.status for finding in verify_files(prompter, model_config(folder, **settings))}


def assert_same_as_transformers(folder):
    from transformers import AutoTokenizer, Qwen3_5Tokenizer

    theirs, ours = AutoTokenizer.from_pretrained(folder), load_prompter(folder).vocabulary
    if isinstance(theirs, Qwen3_5Tokenizer):  # which does not look for these files
        theirs = Qwen3_5Tokenizer(vocab=str(folder / "vocab.json"), merges=str(folder / "merges.txt"))
    for text in (*HARD_TEXTS, MARKED):
        assert ours.encode(text, add_special_tokens=True) == theirs.encode(text), text
    return theirs


@pytest.mark.parametrize("name", CLASSES)
def test_vocab_and_merges_follow_their_class(tmp_path, name):
    assert_same_as_transformers(kinds.write_vocab_and_merges(tmp_path, tokenizer_class=name))


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_without_a_class_the_model_type_decides(tmp_path, model_type):
    write(tmp_path, "config.json", {"model_type": model_type})
    assert_same_as_transformers(kinds.write_vocab_and_merges(tmp_path))


@pytest.mark.parametrize("name", ["GPT2TokenizerFast", "Qwen2Tokenizer"])
@pytest.mark.parametrize(
    "config",
    [
        {"add_prefix_space": True},
        {"add_bos_token": True, "bos_token": "</s>"},
        {"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]},
        {"added_tokens_decoder": kinds.listed(kinds.marker_ids()), "eos_token": "<|im_end|>", "unk_token": None},
    ],
    ids=lambda config: next(iter(config)),
)
def test_vocab_and_merges_follow_their_config(tmp_path, name, config):
    assert_same_as_transformers(kinds.write_vocab_and_merges(tmp_path, tokenizer_class=name, **config))


def test_a_model_type_that_transformers_prefers_to_the_class(tmp_path):
    write(tmp_path, "config.json", {"model_type": "qwen3_5"})
    assert_same_as_transformers(kinds.write_vocab_and_merges(tmp_path, tokenizer_class="Qwen2Tokenizer"))


def test_smollm2_serves_from_vocab_and_merges(tmp_path, start_engine, start_gateway):
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json", "special_tokens_map.json", "config.json"):
        shutil.copy(hf_hub_download(SMOLLM2, name), tmp_path)
    theirs, engine = assert_same_as_transformers(tmp_path), start_engine()
    gateway = start_gateway(one_model(engine.backend(), model=str(tmp_path)))
    assert gateway.chat("x\n\n1. a").choices[0].message.content == "Hello."
    expected = theirs.apply_chat_template(user("x\n\n1. a"), add_generation_prompt=True)["input_ids"]
    assert engine.requests[-1]["prompt"] == expected


def test_files_saved_on_windows_read_the_same(tmp_path):
    ids = load_prompter(kinds.write_vocab_and_merges(tmp_path, tokenizer_class="GPT2Tokenizer")).from_text(MARKED).ids
    merges = tmp_path / "merges.txt"
    merges.write_bytes(b"\xef\xbb\xbf" + merges.read_bytes().replace(b"\n", b"\r\n"))
    assert load_prompter(tmp_path).from_text(MARKED).ids == ids


KIMI = PATTERNS["kimi-k2"][0]
CL100K = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s"  # noqa: E501
NEVER_RUN = "raise SystemExit('the code ran')\n"


@pytest.mark.parametrize(
    ("name", "pattern", "layout"),
    [
        ("tiktoken.model", KIMI, {"code": f"{NEVER_RUN}class T:\n  pat_str = '|'.join({KIMI.split('|')!r})"}),
        ("cl100k.tiktoken", CL100K, {"code": f"{NEVER_RUN}PAT_STR: str = {CL100K!r}\nt.pat_str = PAT_STR"}),
        ("tokenizer.model", LLAMA3, {"pat_str": LLAMA3}),
    ],
    ids=["joined", "possessive", "config"],
)
def test_ranks_give_tiktokens_ids(tmp_path, name, pattern, layout):
    prompter = load_prompter(kinds.write_ranks(tmp_path, name, **layout), serving=True)
    theirs = tiktoken.Encoding("t", pat_str=pattern, mergeable_ranks=kinds.ranks(), special_tokens=kinds.marker_ids(2))
    for text in (*HARD_TEXTS, MARKED):
        assert prompter.vocabulary.encode(text) == theirs.encode(text, allowed_special="all"), text
        start, end = kinds.marker_ids(2)["<|im_start|>"], kinds.marker_ids(2)["<|im_end|>"]
        chat = prompter.from_conversation(Conversation(user(text), add_generation_prompt=False)).ids
        assert chat == [start, *theirs.encode_ordinary(f"user\n{text}"), end, *theirs.encode("\n")]
    assert statuses(tmp_path)["conversion"] == "passed"


def test_the_first_qwen_normalizes_and_computes_its_special_tokens(tmp_path):
    code = f'PAT_STR = {LLAMA3!r}\ndef tokenize(text):\n  text = unicodedata.normalize("NFC", text)'
    kinds.write_ranks(tmp_path, "qwen.tiktoken", code, tokenizer_class="QWenTokenizer", added_tokens_decoder={})
    theirs = tiktoken.Encoding("t", pat_str=LLAMA3, mergeable_ranks=kinds.ranks(), special_tokens=kinds.marker_ids())
    text = f"{MARKED} e\u0301"
    expected = theirs.encode(unicodedata.normalize("NFC", text), allowed_special="all")
    assert load_prompter(tmp_path).from_text(text).ids == expected


def test_a_conversion_that_tiktoken_contradicts_fails(tmp_path):
    assert statuses(kinds.write_ranks(tmp_path, pat_str=r"\p{L}+|\s+"))["conversion"] == "failed"


V7_TOKENS = "<unk> <s> </s> [INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CALLS] [AVAILABLE_TOOLS] <pad>"
V7_TOKENS += " [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CONTENT] [PREFIX] [MIDDLE] [SUFFIX]"
CHAT = [
    {"role": "system", "content": "Be brief."},
    *user("Hi"),
    {"role": "assistant", "content": "Yes?"},
    *user("a [INST]"),
]


def assert_same_as_mistral_common(folder):
    theirs, ours = MistralTokenizer.from_file(folder / "tekken.json"), load_prompter(folder, serving=True)
    for text in HARD_TEXTS:
        assert ours.from_text(text).ids == theirs.instruct_tokenizer.tokenizer.encode(text, bos=True, eos=False), text
    expected = theirs.encode_chat_completion(ChatCompletionRequest(messages=CHAT)).tokens
    assert ours.from_conversation(Conversation(CHAT)).ids == expected
    assert ours.stop_ids == {2}
    return ours


@pytest.mark.parametrize(("version", "special_tokens"), [("v3", None), ("v7", V7_TOKENS.split())], ids=["v3", "v7"])
def test_tekken_gives_mistral_commons_ids_and_chats(tmp_path, version, special_tokens):
    write(tmp_path, "params.json", {"max_position_embeddings": 555})
    ours = assert_same_as_mistral_common(kinds.write_tekken(tmp_path, version, special_tokens))
    assert ours.files.context_length == 555


def test_mistrals_own_tekken_passes_every_check(tmp_path):
    shutil.copy(MistralTokenizer._data_path() / "tekken_240718.json", tmp_path / "tekken.json")
    found = verify_files(assert_same_as_mistral_common(tmp_path), model_config(tmp_path))
    assert [finding for finding in found if finding.status == "failed"] == []
    assert PATTERNS["tekken"] == (read(tmp_path, "tekken.json")["config"]["pattern"],)


def test_the_pattern_of_gpt_4o_is_tiktokens(monkeypatch):
    definitions = importlib.import_module("tiktoken_ext.openai_public")
    monkeypatch.setattr(definitions, "load_tiktoken_bpe", lambda *_, **__: {})  # it would download the ranks
    assert PATTERNS["gpt-4o"] == (definitions.o200k_base()["pat_str"],)


@pytest.mark.parametrize(
    ("write_files", "module", "extra"),
    [
        (kinds.write_ranks, "tiktoken", "tiktoken"),
        (kinds.write_tekken, "mistral_common.tokens.tokenizers.tekken", "mistral"),
    ],
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, write_files, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SetupError, match=f"needs the `{extra}` extra"):
        load_prompter(write_files(tmp_path))


def gpt2(folder):
    return kinds.write_vocab_and_merges(folder, tokenizer_class="GPT2Tokenizer")


def llama3(folder):
    return kinds.write_ranks(folder, pat_str=LLAMA3)


@pytest.mark.parametrize(
    ("write_files", "name", "text", "words"),
    [
        (gpt2, "tokenizer_config.json", '{"tokenizer_class": "CLIPTokenizer"}', "CLIPTokenizer.*`split_pattern`"),
        (gpt2, "tokenizer_config.json", "{}", "names no tokenizer_class.*`split_pattern`"),
        (gpt2, "merges.txt", "a b c\n", "merges.txt, line 1: not a merge"),
        (gpt2, "merges.txt", "", "has no merges"),
        (gpt2, "vocab.json", "[]", "vocab.json: Expected `object`"),
        (llama3, "tokenizer_config.json", "{}", "no single `pat_str`.*`split_pattern`"),
        (llama3, "tokenizer_config.json", '{"pat_str": "."}', "has no special tokens"),
        (llama3, "tiktoken.model", "IQ== 0\n!\n", "line 2: expected a token in base64"),
        (llama3, "tiktoken.model", "IQ== 0\n", "some bytes have no rank"),
        (llama3, "tiktoken.model", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (llama3, "added_tokens.json", '{"<x>": 5}', "<x> is listed as 5"),
        (kinds.write_ranks, "tokenization_x.py", "pat_str = load()", "no single `pat_str`"),
        (kinds.write_ranks, "tokenization_x.py", "pat_str = 'a'\npat_str += 'b'", "no single `pat_str`"),
        (kinds.write_ranks, "tokenization_x.py", "pat_str = '('", "tiktoken cannot use the pattern"),
        (kinds.write_tekken, "tekken.json", "{}", "missing required field `config`"),
        (kinds.write_tekken, "tekken.json", '{"config": {"pattern": ".", "version": "v99"}}', "Unknown version"),
    ],
)
def test_what_a_folder_lacks_is_named(tmp_path, write_files, name, text, words):
    (write_files(tmp_path) / name).write_text(text)
    with pytest.raises(SetupError, match=words):
        load_prompter(tmp_path)
