"""What is read from the files of a model that embeds or reranks, and the checks of them and of its replicas."""

import random
import sys

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from msgspec.structs import replace
from safetensors.numpy import save_file

from gateway.cli.replicas import verify_replicas
from gateway.config.schema import AdapterConfig, AliasConfig, BackendConfig, Defaults
from gateway.fleet.tasks import require_alike_targets
from gateway.model.adapter import read_adapters
from gateway.model.final_norm import FinalNorm, read_final_norm
from gateway.model.hub import commit_of, locate
from gateway.types.errors import SetupError
from gateway.verify.files import verify_files
from gateway.verify.report import failures
from tests.support.folders import edited, load_prompter, model_config, update, write
from tests.support.needs import SMOLLM2
from tests.support.retrieval import CROSS_ENCODER, E5, E5_PREFIXES, MINILM, copy_model
from tests.support.scripted_pooler import Faults, ScriptedPooler


def findings(source, **settings):
    found = verify_files(load_prompter(source, **settings), model_config(source, **settings))
    return {finding.check: finding for finding in found}


@pytest.fixture(scope="module")
def minilm():
    return load_prompter(MINILM, serving=True)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (MINILM, ("embed", 256, "mean", True)),
        (E5, ("embed", 512, "mean", True)),
        (CROSS_ENCODER, ("rerank", 512, None, False)),
    ],
)
def test_a_publishers_files_give_the_task_and_pass(source, expected):
    prompter = load_prompter(source)
    pooler = prompter.files.pooler
    assert (pooler.task, pooler.max_tokens, pooler.mode, pooler.normalize) == expected
    assert not failures(verify_files(prompter, model_config(source)))


@given(
    st.text(
        st.sampled_from(" \t\n\x00\u00a0\u0301\u200bAaeΣİ#.'篇한🦙")
        | st.characters(codec="utf-8", exclude_characters="[")
    )
)
@example("ab" * 40_000)
@example("a\x7fb")
def test_the_fast_encoder_gives_the_tokenizers_own_ids(minilm, text):
    assert minilm.encoder.is_fast or sys.platform != "linux"
    assert minilm.encode(text).ids == minilm.vocabulary.encode(text)


def test_prefixes_that_only_the_model_card_names_are_asked_for():
    warning = findings(E5)["prefixes"]
    assert warning.status == "warning" and 'document: "passage: ", query: "query: "' in warning.fix
    assert findings(E5, prefixes=E5_PREFIXES)["prefixes"].status == "passed"


def test_prefixes_and_lower_case_come_from_the_files_too(tmp_path):
    folder = copy_model(tmp_path, MINILM)
    prompts = {"query": "Q [SEP] ", "document": "", "passage": "P: "}
    write(folder, "config_sentence_transformers.json", {"prompts": prompts, "default_prompt_name": "query"})
    update(folder, "sentence_bert_config.json", do_lower_case=True)
    with edited(folder, "tokenizer.json") as spec:
        spec["normalizer"]["lowercase"] = False
    prompter = load_prompter(folder)
    prefixes, default = prompter.files.pooler.prefixes_under(model_config(folder))
    assert (prefixes["document"], default) == ("P: ", "query")
    assert prompter.encode("Hi", prefixes["query"]).ids == prompter.vocabulary.encode("q [SEP] hi")


def test_a_tokenizer_that_adds_no_cls_and_sep_fails(tmp_path):
    update(copy_model(tmp_path, MINILM), "tokenizer.json", post_processor=None)
    assert findings(tmp_path)["frame"].status == "failed"


@pytest.mark.parametrize(
    ("source", "file", "fields", "settings", "problem"),
    [
        (MINILM, "1_Pooling/config.json", {"pooling_mode_max_tokens": True}, {}, "pools by mean and pooling_mode_max"),
        (MINILM, "1_Pooling/config.json", {"include_prompt": False}, {"prefixes": E5_PREFIXES}, "include_prompt"),
        (MINILM, "sentence_bert_config.json", {"max_seq_length": "long"}, {}, "max_seq_length"),
        (MINILM, "config.json", {}, {"task": "rerank"}, "needs a sequence classifier"),
        (MINILM, "config.json", {}, {"defaults": Defaults(input_type="poem")}, "no prefix named `poem`"),
        (CROSS_ENCODER, "config.json", {}, {"task": "embed"}, "needs a Pooling step"),
        (CROSS_ENCODER, "config.json", {"id2label": {"0": "no", "1": "yes"}}, {}, "has 2 labels"),
        (CROSS_ENCODER, "tokenizer.json", {"post_processor": None}, {}, "no token between a query and a document"),
    ],
)
def test_what_would_be_served_wrongly_is_refused_with_its_cause(tmp_path, source, file, fields, settings, problem):
    update(copy_model(tmp_path, source), file, **fields)
    with pytest.raises(SetupError, match=problem):
        findings(tmp_path, **settings)


def test_a_reload_cannot_add_a_prefix_that_the_start_would_refuse(tmp_path):
    update(copy_model(tmp_path, MINILM), "1_Pooling/config.json", include_prompt=False)
    prompter = load_prompter(tmp_path)  # a reload keeps it
    with pytest.raises(SetupError, match="include_prompt"):
        verify_files(prompter, model_config(tmp_path, prefixes=E5_PREFIXES))


def test_a_model_that_embeds_takes_no_adapters(minilm):
    with pytest.raises(SetupError, match="`adapters` are for a model that generates"):
        read_adapters(model_config(MINILM, adapters=(AdapterConfig(name="a", path="a"),)), minilm.files)


@pytest.mark.parametrize(("source", "kind"), [(MINILM, "tgi"), (CROSS_ENCODER, "llamacpp")])
def test_an_engine_without_the_task_is_refused(source, kind):
    config = replace(model_config(source), backends=(BackendConfig(type=kind, url="http://127.0.0.1:1"),))
    with pytest.raises(SetupError, match=f"the backend {kind} cannot serve this model: it cannot (embed|rerank)"):
        verify_files(load_prompter(source), config)


def test_an_alias_cannot_mix_tasks_or_two_models_vectors():
    sources = {"a": MINILM, "same": MINILM, "other": E5, "chat": SMOLLM2}
    configs = [replace(model_config(source), name=name) for name, source in sources.items()]
    tasks = dict.fromkeys(sources, "embed") | {"chat": "generate"}
    require_alike_targets([AliasConfig(name="x", to={"a": 1, "other": 0}, fallbacks=("same",))], tasks, configs)
    with pytest.raises(SetupError, match="vectors cannot be compared"):
        require_alike_targets([AliasConfig(name="x", to="a", fallbacks=("other",))], tasks, configs)
    with pytest.raises(SetupError, match="tasks are embed and generate"):
        require_alike_targets([AliasConfig(name="x", to={"a": 1, "chat": 1})], tasks, configs)


def test_an_alias_cannot_mix_vectors_with_and_without_a_prefix():
    settings = {"bare": {}, "prefixed": {"prefixes": E5_PREFIXES}}
    settings["queries"] = settings["prefixed"] | {"defaults": Defaults(input_type="query")}
    configs = [replace(model_config(E5, **each), name=name) for name, each in settings.items()]
    tasks = dict.fromkeys(settings, "embed")
    for fallback in ("bare", "queries"):
        with pytest.raises(SetupError, match="vectors cannot be compared"):
            require_alike_targets([AliasConfig(name="x", to="prefixed", fallbacks=(fallback,))], tasks, configs)
    alias = AliasConfig(name="x", to="prefixed", fallbacks=("queries",), defaults=Defaults(input_type="document"))
    require_alike_targets([alias], tasks, configs)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
def test_the_last_layer_is_read_from_its_shard(tmp_path, dtype):
    tensors = {"model.layers.1.input_layernorm.weight": [9, 9], "model.norm.weight": [0.5, -3]}
    save_file({name: np.array(values, dtype) for name, values in tensors.items()}, tmp_path / "second.safetensors")
    assert read_final_norm(str(tmp_path), None, 2) is None
    write(tmp_path, "model.safetensors.index.json", {"weight_map": dict.fromkeys(tensors, "second.safetensors")})
    assert read_final_norm(str(tmp_path), None, 2) == FinalNorm((0.5, -3), None)


def test_the_last_layer_is_read_from_the_hub_without_the_weights():
    source = "sentence-transformers/all-MiniLM-L12-v2"
    folder = locate(source, None)
    norm = read_final_norm(source, commit_of(source, folder), 12)
    assert len(norm.scale) == len(norm.shift) == 384 and sorted(norm.scale)[190] == pytest.approx(0.470, abs=1e-3)


@pytest.mark.parametrize(
    ("source", "faults", "problem"),
    [
        (MINILM, Faults(normalizes=False), "normalization: a vector has length 3"),
        (CROSS_ENCODER, Faults(reads_types=False), "scores: it ignores token types"),
        (CROSS_ENCODER, Faults(sigmoid=True), "scores: its logits are all between 0 and 1"),
    ],
)
def test_a_replica_that_makes_its_outputs_otherwise_is_quarantined(tmp_path, source, faults, problem):
    update(copy_model(tmp_path, source), "config.json", sbert_ce_default_activation_function=None)
    with ScriptedPooler() as sound, ScriptedPooler() as faulty:
        faulty.faults = faults
        backends = tuple(BackendConfig(**engine.backend()) for engine in (sound, faulty))
        first, second = verify_replicas(replace(model_config(tmp_path), backends=backends), load_prompter(tmp_path))
    assert (first.state, second.state) == ("ready", "quarantined") and second.problem.startswith(problem)


@pytest.mark.parametrize(("source", "words"), [(MINILM, "cosine distance of 0.9"), (CROSS_ENCODER, "differ by 1.00")])
def test_a_replica_with_other_weights_disagrees_with_the_rest(tmp_path, source, words):
    copy_model(tmp_path, source)
    with ScriptedPooler() as sound, ScriptedPooler() as odd:
        odd.faults = Faults(shift=1)
        backends = tuple(BackendConfig(**engine.backend()) for engine in (odd, sound, sound))
        config = replace(model_config(tmp_path), backends=backends)
        verdicts = verify_replicas(config, load_prompter(tmp_path))
    assert [verdict.state for verdict in verdicts] == ["quarantined", "ready", "ready"]
    assert verdicts[0].problem.startswith("agreement: ") and words in verdicts[0].problem


@pytest.mark.full
def test_tokie_gives_the_ids_of_tokenizers_on_mixed_texts(minilm):
    draw, words = random.Random(1), sorted(word.removeprefix("##") for word in minilm.vocabulary.reference.get_vocab())
    blocks = [0, 0x80, 0x100, 0x300, 0x400, 0x600, 0x900, 0xE00, 0x1100, 0x2000]
    blocks += [0x3040, 0x4E00, 0xAC00, 0xFF00, 0x1F600]
    parts = [
        *[lambda: draw.choice([str.lower, str.upper, str.title])(draw.choice(words))] * 4,
        *[lambda: draw.choice([" ", " ", "\n", "\t", "  ", "\r\n", "\u00a0"])] * 2,
        lambda: draw.choice(["[cls]", "##", "3.5%", "it's", "a" * draw.randint(95, 105), "é" * draw.randint(45, 105)]),
        lambda: "".join(chr(draw.choice(blocks) + draw.randrange(128)) for _ in range(draw.randint(1, 3))),
    ]
    texts = ["".join(draw.choice(parts)() for _ in range(draw.randint(1, 14))) for _ in range(200_000)]
    assert minilm.encoder.is_fast
    fast, standard = minilm.encoder.encode_text, load_prompter(MINILM).encoder.encode_text
    assert [text for text in texts if fast(text) != standard(text)] == []
