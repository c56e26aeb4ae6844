"""The known ways in which a model gets the wrong tokens, each shown on a tokenizer's files."""

import shutil

import pytest

from gateway.model.hub import locate
from gateway.types.conversation import Conversation
from gateway.verify.files import verify_files
from tests.support import needs
from tests.support.folders import (
    PUBLIC,
    add_tokens,
    copy_tokenizer,
    edited,
    load_prompter,
    model_config,
    model_folder,
    read,
    update,
    write,
)
from tests.support.process import user
from tests.support.small_tokenizers import SIZE, sentencepiece_ids, sentencepiece_model

METASPACE_FIRST = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
HELLO = "Hello, my name is"
IM_START, IM_END = SIZE, SIZE + 1


def findings(source, **settings):
    return {f.check: f for f in verify_files(load_prompter(source, **settings), model_config(source, **settings))}


def alarms(source, **settings):
    found = findings(source, **settings).values()
    return {f.check: f.status for f in found if f.status not in ("passed", "not checked")}


def explained(source, check, status="failed", **settings):
    finding = findings(source, **settings)[check]
    assert finding.status == status, finding
    assert finding.cause and finding.fix
    return finding


def first_difference(finding):
    """The expected and the actual id."""
    at = finding.difference.index
    return tuple(
        ids[at].id if at < len(ids) else None for ids in (finding.difference.expected, finding.difference.actual)
    )


def first_id(text, tokenizer="llama2"):
    return sentencepiece_ids(text, tokenizer)[0]


def assistant_with_and_without_a_space():
    """The first id of each."""
    _space, _newline, bare, *_ = sentencepiece_ids("\nassistant")
    return first_id("assistant"), bare


def pins(folder, text, ids):
    write(folder, "pins.json", [{"text": text, "ids": ids}])
    return str(folder / "pins.json")


@pytest.fixture
def llama(tmp_path):
    folder = model_folder(tmp_path, "llama2", None)
    update(folder, "tokenizer_config.json", legacy=True)
    return folder


@pytest.fixture
def chatml(llama):
    """Llama-2 as its ChatML fine-tunes have it."""
    with edited(llama, "tokenizer.json") as spec:
        add_tokens(spec, ["<|im_start|>", "<|im_end|>"])
    update(llama, "config.json", vocab_size=SIZE + 2)
    update(llama, "tokenizer_config.json", eos_token="<|im_end|>")
    return llama


@pytest.fixture
def t5(tmp_path):
    weights = shutil.ignore_patterns("*.safetensors", "*.bin")
    return shutil.copytree(locate("google/flan-t5-small", None), tmp_path / "t5", ignore=weights)


def with_template(folder, source):
    (folder / "chat_template.jinja").write_text(source)
    return folder


def test_sound_models_raise_no_alarm(llama):
    assert alarms("openai-community/gpt2") == {}
    assert alarms(llama) == {}
    assert findings(llama)["sentencepiece"].status == "passed"


def test_smollm2s_small_gap_only_warns():
    assert alarms(needs.SMOLLM2) == {"characters": "warning"}


@pytest.mark.parametrize("origin", ["", PUBLIC], ids=["small", "public"])
class TestFilesAsPublished:
    """The stand-ins have the faults of the files that they stand for."""

    def test_qwen3_raises_no_alarm(self, tmp_path, origin):
        assert alarms(copy_tokenizer(tmp_path, f"{origin}qwen3")) == {}

    def test_phi3s_gaps_only_warn(self, tmp_path, origin):
        phi3 = copy_tokenizer(tmp_path, f"{origin}phi3")
        assert alarms(phi3) == {"stop_tokens": "warning", "template": "warning", "legacy": "warning"}
        assert "drops tool messages" in findings(phi3)["template"].summary

    def test_the_older_llama_files_lose_their_markers(self, tmp_path, origin):
        assert alarms(copy_tokenizer(tmp_path, f"{origin}llama2")) == {"markers": "failed"}

    def test_a_slow_tokenizer_that_splits_differently_warns(self, tmp_path, origin):
        folder = model_folder(tmp_path, f"{origin}openllama", None)
        space = read(folder, "tokenizer.json")["model"]["vocab"]["▁"]
        assert first_difference(explained(folder, "sentencepiece", "warning"))[1] == space


@pytest.mark.parametrize(
    ("name", "ids"), [("llama2", [15043, 29892, 590, 1024, 338]), ("openllama", [16644, 31844, 629, 1382, 322])]
)
def test_public_tokenizers_give_their_publishers_ids(tmp_path, name, ids):
    folder = model_folder(tmp_path, PUBLIC + name, None)
    assert findings(folder, pins=pins(folder, HELLO, ids))["pins"].status == "passed"


class TestAnotherModelsTokenizer:
    def test_only_pins_tell_llama2s_from_openllamas(self, tmp_path, llama):
        openllama = model_folder(tmp_path, "openllama", None)
        published = pins(openllama, HELLO, sentencepiece_ids(HELLO, "openllama"))
        assert findings(openllama, pins=published)["pins"].status == "passed"
        assert alarms(openllama, tokenizer=str(llama)) == {}
        finding = explained(openllama, "pins", tokenizer=str(llama), pins=published)
        assert (finding.input, first_difference(finding)) == (HELLO, (first_id(HELLO, "openllama"), first_id(HELLO)))
        assert "another model's tokenizer" in finding.cause

    def test_slow_and_fast_files_of_different_models(self, llama):
        (llama / "tokenizer.model").write_bytes(sentencepiece_model("openllama"))
        assert first_difference(explained(llama, "sentencepiece")) == (first_id(HELLO, "openllama"), first_id(HELLO))

    def test_more_tokens_than_the_model_has_rows(self, tmp_path, llama):
        finding = explained(llama, "vocabulary_size", tokenizer=str(copy_tokenizer(tmp_path, "smollm2")))
        assert "49,152 tokens" in finding.summary

    def test_a_token_with_no_row_fails_only_if_a_prompt_can_hold_it(self, chatml):
        with edited(chatml, "tokenizer.json") as spec:
            add_tokens(spec, ["[PAD]"])
        assert alarms(chatml) == {"vocabulary_size": "warning"}
        update(chatml, "config.json", vocab_size=SIZE)
        assert alarms(chatml) == {"vocabulary_size": "failed"}


class TestMarkers:
    def test_the_wrong_piece_after_a_marker(self, chatml):
        published = pins(chatml, "<|im_start|>assistant\n", [IM_START, *sentencepiece_ids("assistant\n")])
        assert alarms(chatml, pins=published) == {}
        update(chatml, "tokenizer.json", normalizer=None, pre_tokenizer=METASPACE_FIRST)
        finding = explained(chatml, "pins", pins=published)
        assert first_difference(finding) == assistant_with_and_without_a_space()
        assert "legacy" in finding.cause

    @pytest.mark.parametrize("legacy", [False, None])
    def test_a_legacy_setting_that_disagrees_with_the_file_warns(self, chatml, legacy):
        update(chatml, "tokenizer_config.json", legacy=legacy)
        assert first_difference(explained(chatml, "legacy", "warning")) == assistant_with_and_without_a_space()

    @pytest.mark.parametrize("flag", ["normalized", "single_word"])
    def test_a_marker_that_splits_after_a_word(self, chatml, flag):
        with edited(chatml, "tokenizer.json") as spec:
            spec["added_tokens"][-1][flag] = True
        finding = explained(chatml, "markers")
        assert (finding.input, first_difference(finding)[0]) == ("x<|im_end|>", IM_END)

    def test_a_marker_that_is_no_token(self, llama):
        assert explained(llama, "markers", chat_template="chatml").input == "<|im_start|>"

    def test_a_template_that_writes_the_unknown_token(self, chatml):
        with_template(chatml, "{{ bos_token }}<|im_start|>{{ unk_token }}" + TURNS)
        assert first_difference(explained(chatml, "unknown_token")) == (None, 0)


class TestBos:
    def test_doubled_by_the_template_is_mended(self, llama):
        with_template(llama, "{{ bos_token }}<s>" + TURNS)
        explained(llama, "bos", "warning")
        prompt = load_prompter(llama).from_conversation(Conversation(user("Hi")))
        assert (prompt.ids.count(1), "".join(prompt.pieces)) == (1, "<s>user: Hi</s>")

    def test_doubled_by_the_tokenizer(self, llama):
        with edited(llama, "tokenizer.json") as spec:
            spec["post_processor"]["single"].insert(0, spec["post_processor"]["single"][0])
        assert first_difference(explained(llama, "bos")) == (None, 1)

    @pytest.mark.parametrize(("start", "actual"), [("", None), ("{{ eos_token }}", 2)])
    def test_missing_or_another_token_in_the_template(self, llama, start, actual):
        assert first_difference(explained(with_template(llama, start + TURNS), "bos")) == (
            1,
            actual or first_id("user"),
        )

    def test_another_token_in_the_tokenizer(self, llama):
        with edited(llama, "tokenizer.json") as spec:
            spec["post_processor"]["special_tokens"]["<s>"]["ids"] = [2]
        assert first_difference(explained(llama, "bos")) == (1, 2)

    def test_asked_for_by_the_config_and_added_by_nothing(self, llama):
        update(llama, "tokenizer.json", post_processor=None)
        assert "add_bos_token" in explained(llama, "bos", "warning").summary
        assert load_prompter(llama).from_text("Hi").ids == sentencepiece_ids("Hi")


class TestSpecialTokensAndWhitespace:
    def test_a_pad_id_that_nothing_reads_is_no_fault(self, chatml):
        update(chatml, "tokenizer_config.json", pad_token="</s>")
        update(chatml, "config.json", pad_token_id=0)
        assert alarms(chatml) == {}

    def test_an_added_pad_where_decoding_starts_from_the_real_one(self, t5):
        with edited(t5, "tokenizer.json") as spec:
            spec["added_tokens"].append(spec["added_tokens"][0] | {"id": 32100, "content": "[PAD]"})
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            update(t5, name, pad_token="[PAD]")
        assert first_difference(explained(t5, "special_tokens")) == (0, 32100)

    @pytest.mark.parametrize(
        ("file", "fields", "words"),
        [
            ("tokenizer_config.json", {"pad_token": "[PAD]"}, "the vocabulary lacks"),
            ("special_tokens_map.json", {"bos_token": "</s>"}, "special_tokens_map.json"),
            ("config.json", {"bos_token_id": 0}, "0 in config.json"),
            ("generation_config.json", {"bos_token_id": 2}, "2 in generation_config.json"),
            ("added_tokens.json", {"<|im_end|>": IM_START}, f"listed as {IM_START}, but encodes as {IM_END}"),
        ],
    )
    def test_files_that_disagree(self, chatml, file, fields, words):
        update(chatml, file, **fields)
        assert words in explained(chatml, "special_tokens").summary

    def test_t5s_own_losses_fail_until_each_is_accepted(self, t5):
        assert alarms(t5) == {"whitespace": "failed", "characters": "failed"}
        assert alarms(t5, accept=("whitespace",)) == {"whitespace": "accepted", "characters": "failed"}

    @pytest.mark.parametrize(("pattern", "lost"), [(" {2,}", "a  b"), ("\n", "a\nb")])
    def test_a_normalizer_that_folds_whitespace(self, llama, pattern, lost):
        with edited(llama, "tokenizer.json") as spec:
            spec["normalizer"]["normalizers"].insert(
                0, {"type": "Replace", "pattern": {"Regex": pattern}, "content": " "}
            )
        assert explained(llama, "whitespace").input == lost


class TestBytes:
    def test_no_byte_fallback(self, llama):
        with edited(llama, "tokenizer.json") as spec:
            spec["model"]["byte_fallback"] = False
        finding = explained(llama, "characters")
        assert (finding.input[0], first_difference(finding)[1]) == ("篇", 0)

    def test_a_decoder_that_leaves_bytes_as_their_names(self, llama):
        with edited(llama, "tokenizer.json") as spec:
            spec["decoder"]["decoders"].remove({"type": "ByteFallback"})
        assert "<0xE7>" in explained(llama, "characters").summary

    def test_a_decoder_that_leaves_stand_in_glyphs(self, tmp_path):
        folder = copy_tokenizer(tmp_path, "smollm2")
        update(folder, "tokenizer.json", decoder=None)
        assert "Ġ" in explained(folder, "characters").summary

    def test_a_decoder_that_spoils_what_the_gateway_streams_whole(self, llama):
        with edited(llama, "tokenizer.json") as spec:
            spec["decoder"]["decoders"].sort(key=lambda step: step["type"] != "Fuse")
        assert alarms(llama) == {"decoding": "warning"}


class TestTurns:
    def test_an_end_of_turn_that_is_not_eos_is_added_to_the_stops(self, chatml):
        update(chatml, "tokenizer_config.json", eos_token="</s>")
        assert first_difference(explained(chatml, "stop_tokens", "warning")) == (IM_END, 2)
        assert load_prompter(chatml).stop_ids == {2, IM_END}

    def test_an_end_of_turn_that_is_spelt_out_becomes_a_stop_string(self, llama):
        settings = {"chat_template": "chatml", "accept": ("markers",)}
        assert alarms(llama, **settings) == {"markers": "accepted", "stop_tokens": "warning"}
        assert load_prompter(llama, **settings).stop_strings == ("<|im_end|>",)

    def test_no_end_at_all(self, llama):
        update(llama, "tokenizer_config.json", eos_token=None)
        explained(llama, "stop_tokens")

    @pytest.mark.parametrize(
        ("kept", "status", "words"),
        [
            ("messages if m.role != 'assistant'", "failed", "drops assistant messages"),
            ("messages if m.role != 'user'", "failed", "drops user messages"),
            ("messages[-1:]", "failed", "drops user messages"),
            ("messages if m.role != 'system'", "warning", "drops system messages"),
            ("messages if raise_exception('No')", "failed", "cannot render"),
        ],
    )
    def test_a_template_that_drops_messages(self, llama, kept, status, words):
        with_template(llama, "{{ bos_token }}" + TURNS.replace("messages", kept))
        assert words in explained(llama, "template", status).summary
