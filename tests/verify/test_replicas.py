"""One `gateway verify` over many live replicas, each sound or wrong in its own way."""

import json
from contextlib import ExitStack

import pytest
from aiohttp import web

from tests.support.folders import add_tokens, edited, model_folder, update, write
from tests.support.needs import SMOLLM2
from tests.support.process import one_model, run_command
from tests.support.scripted import Script, ScriptedEngine
from tests.support.tgi_server import TgiServer

PROBES = ("weights", "grammar", "agreement")
VLLM_PROBES = (*PROBES, "cached_tokens")
METASPACE_FIRST = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}


class Babbler(ScriptedEngine):
    """Has the right tokenizer, and weights that were trained with another."""

    def _script_for(self, request, body):
        return Script("zq zq zq")


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    root = tmp_path_factory.mktemp("replicas")
    ours, not_legacy, no_bos, no_tool_tags, unk = (model_folder(root, "llama2", "Hermes") for _ in range(5))
    foreign = model_folder(root, "openllama", "Hermes")
    update(not_legacy, "tokenizer.json", normalizer=None, pre_tokenizer=METASPACE_FIRST)
    update(no_bos, "tokenizer.json", post_processor=None)
    with edited(no_tool_tags, "tokenizer.json") as spec:
        spec["added_tokens"] = [token for token in spec["added_tokens"] if token["special"]]
    with edited(unk, "tokenizer.json") as spec:  # as transformers 4.31 has the word after <|im_start|>
        spec["normalizer"]["normalizers"].insert(
            0, {"type": "Replace", "pattern": {"Regex": "^assistant"}, "content": "<unk>"}
        )
        spec["added_tokens"] = spec["added_tokens"][1:]
        add_tokens(spec, ["<unk>"], normalized=True)
    engines = {
        "tgi": TgiServer(ours),
        "tgi-no-prefill": TgiServer(ours, prefill=False),
        "tgi-foreign": TgiServer(foreign),
        "tgi-not-legacy": TgiServer(not_legacy),
        "tgi-no-bos": TgiServer(no_bos),
        "tgi-no-tool-tags": TgiServer(no_tool_tags),
        "shard-not-legacy": TgiServer(ours),
        "shard-unk": TgiServer(ours),
        "ids": ScriptedEngine(ours),
        "ids-foreign": ScriptedEngine(foreign),
        "ids-not-legacy": ScriptedEngine(not_legacy),
        "ids-babbler": Babbler(ours),
    }
    engines["shard-not-legacy"].use_tokenizer(not_legacy, router=False)
    engines["shard-unk"].use_tokenizer(unk, router=False)
    with ExitStack() as stack:
        backends = [stack.enter_context(engine).backend(name=name) for name, engine in engines.items()]
        write(root, "gateway.yaml", one_model(*backends, model=str(ours)))
        result = run_command("verify", "--config", root / "gateway.yaml", "--json")
    assert result.returncode == 1, result.stderr
    return {replica["name"]: replica for replica in json.loads(result.stdout)["models"][0]["replicas"]}


def statuses(replica):
    found = {finding["check"]: finding["status"] for finding in replica["findings"]}
    assert found.pop("engine_template") == "not checked"  # these servers render no chat
    return replica["state"], found


def test_sound_replicas_pass(replicas):
    assert statuses(replicas["tgi"]) == ("ready", dict.fromkeys(("tokenize", "prefill", *PROBES), "passed"))
    assert statuses(replicas["ids"]) == ("ready", dict.fromkeys(("vocabulary", "splitting", *VLLM_PROBES), "passed"))


def test_tgi_without_prefill_is_not_checked_and_ready(replicas):
    expected = dict.fromkeys(("tokenize", *PROBES), "passed") | dict.fromkeys(("prefill", "agreement"), "not checked")
    assert statuses(replicas["tgi-no-prefill"]) == ("ready", expected)


def test_other_splitting_only_warns_where_the_engine_takes_ids(replicas):
    expected = dict.fromkeys(("vocabulary", *VLLM_PROBES), "passed") | {"splitting": "warning"}
    assert statuses(replicas["ids-not-legacy"]) == ("ready", expected)


@pytest.mark.parametrize(
    ("name", "check", "cause"),
    [
        ("tgi-foreign", "tokenize", "another model's tokenizer"),
        ("tgi-not-legacy", "tokenize", "`legacy`"),
        ("tgi-no-bos", "tokenize", "does not add the BOS"),
        ("tgi-no-tool-tags", "tokenize", "has no token <tool_call>"),
        ("shard-not-legacy", "prefill", "`legacy`"),
        ("shard-unk", "prefill", "unknown token"),
        ("ids-foreign", "vocabulary", "another model's tokenizer"),
    ],
)
def test_a_wrong_tokenizer_is_quarantined_with_its_cause(replicas, name, check, cause):
    state, found = statuses(replicas[name])
    first = next(finding for finding in replicas[name]["findings"] if finding["status"] == "failed")
    assert (state, first["check"], found["weights"]) == ("quarantined", check, "not checked")
    assert cause in first["cause"]
    at, expected, actual = (first["difference"][field] for field in ("index", "expected", "actual"))
    assert expected[:at] == actual[:at] and expected[at] != actual[at]
    assert first["input"] and first["fix"]


def test_weights_that_continue_nothing_are_quarantined(replicas):
    expected = dict.fromkeys(VLLM_PROBES, "not checked") | {
        "vocabulary": "passed",
        "splitting": "passed",
        "weights": "failed",
    }
    assert statuses(replicas["ids-babbler"]) == ("quarantined", expected)


class Named(ScriptedEngine):
    root = None

    async def _models(self, _):
        return web.json_response({"data": [{"id": "served", "root": self.root, "max_model_len": self.context}]})


def test_a_server_that_names_another_model_gets_a_warning_with_both_names(cleanup, tmp_path):
    larger = "HuggingFaceTB/SmolLM2-360M-Instruct"
    others = [larger, "HuggingFaceTB/SmolLM2-135M", "/models/smollm2-360m", "/hub/models--a--SmolLM2-135M/snapshots/1f"]
    silent = [None, SMOLLM2, "mirror/smollm2-135m-instruct", "served", "/mnt/models", "models/chat", "/data/smol-135m/"]
    backends = []
    for number, root in enumerate(others + silent):
        engine = cleanup.enter_context(Named())
        engine.root = root
        backends.append(engine.backend(name=f"r{number}"))
    write(tmp_path, "gateway.yaml", one_model(*backends))
    result = run_command("verify", "--config", tmp_path / "gateway.yaml", "--json")
    assert result.returncode == 0, result.stderr
    for root, replica in zip(others + silent, json.loads(result.stdout)["models"][0]["replicas"], strict=True):
        warnings = [each["summary"] for each in replica["findings"] if each["status"] == "warning"]
        assert [SMOLLM2 in each and repr(root) in each for each in warnings] == [True] * (root in others), root
