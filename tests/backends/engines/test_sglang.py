"""A real SGLang with other flags than the contract suite's, beside a real `vllm serve` that has its own template."""

import asyncio
import json
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from urllib.parse import urlsplit

import pytest

from tests.support import engines
from tests.support.adapters import write_adapter
from tests.support.engines import FRANCE, PARIS, endless, text_of
from tests.support.folders import add_tokens, copy_tokenizer, edited, load_prompter, write
from tests.support.namespace import relay
from tests.support.needs import SMOLLM2
from tests.support.process import Gateway, one_model, run_command, user, wait_until
from tests.support.scripted import in_background

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("sglang-and-vllm")]
KEY = "key-of-sglang"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sglang")
    own = load_prompter(SMOLLM2).files.templates["default"]
    house = own.replace("named SmolLM", "named House") + "{{ strftime_now('%A %d %B, %H:%M:%S.%f') }}"
    (folder / "house.jinja").write_text(house)
    write_adapter(folder / "inert")
    return folder


@pytest.fixture(scope="module")
def servers(folder):
    preferred = json.dumps({"top_k": 1, "stop": "capital", "repetition_penalty": 2})
    flags = ["--incremental-streaming-output", "--max-queued-requests=1", "--max-running-requests=1"]
    flags += [f"--api-key={KEY}", f"--preferred-sampling-params={preferred}"]
    with (
        engines.sglang_server(folder, *flags, *engines.SGLANG_LORA, f"inert={folder}/inert") as sglang,
        engines.vllm_server(folder, "--chat-template", folder / "house.jinja") as vllm,
    ):
        yield sglang.wait().backend(api_key=KEY), vllm.wait().backend()


@pytest.fixture(scope="module")
def gateway(folder, servers):
    config = one_model(servers[0], adapters=[{"name": "inert", "path": str(folder / "inert")}])
    with Gateway(folder / "gateway", config) as gateway:
        wait_until(lambda: all(each["status"] != "not checked" for each in gateway.replicas()[0]["findings"]), 120)
        yield gateway


def verify(folder, *models):
    """The exit status, and the one replica of each model."""
    write(folder, "verify.yaml", {"models": [each["models"][0] | {"name": f"m{n}"} for n, each in enumerate(models)]})
    result = run_command("verify", "--config", folder / "verify.yaml", "--json")
    return result.returncode, [model["replicas"][0] for model in json.loads(result.stdout)["models"]]


def finding(replica, check):
    return next(each for each in replica["findings"] if each["check"] == check)


def test_the_servers_preferred_sampling_does_not_apply(gateway):
    assert text_of(gateway.chat(FRANCE, temperature=0, stream=True)) == PARIS


def test_an_incremental_stream_has_the_logprobs_of_the_whole_reply(gateway):
    request = {"text": FRANCE, "temperature": 0, "logprobs": True, "top_logprobs": 2, "max_tokens": 5}
    whole = gateway.chat(**request).choices[0].logprobs.content
    choices = [chunk.choices[0] for chunk in gateway.chat(**request, stream=True)]
    streamed = [token for choice in choices if choice.logprobs for token in choice.logprobs.content]
    assert [each.token for each in streamed] == [each.token for each in whole] and len(whole) == 5
    assert [each.logprob for each in streamed] == pytest.approx([each.logprob for each in whole], abs=1e-3)


@pytest.mark.parametrize(
    ("parameters", "notice"),
    [
        ({"top_k": 2, "top_p": 0.5}, None),
        ({"temperature": 0.5}, "logprobs_processed"),
        ({"logit_bias": {"504": -5}}, "logprobs_processed"),
        ({"guided_choice": ["Paris"]}, "logprobs_processed"),
    ],
    ids=str,
)
def test_logprobs_that_are_not_the_models_own_have_a_notice(gateway, parameters, notice):
    def ask(**more):
        response = gateway.post(messages=user(FRANCE), max_tokens=1, logprobs=True, top_logprobs=20, **more)
        best = response.json()["choices"][0]["logprobs"]["content"][0]["top_logprobs"][0]["logprob"]
        return best, response.headers.get("x-gateway-notice")

    (own, _), (best, given) = ask(temperature=0), ask(**parameters)
    assert (given, math.isclose(own, best, abs_tol=1e-3)) == (notice, notice is None)


def test_a_repetition_penalty_has_a_notice_and_a_limit(gateway):
    assert gateway.post(repetition_penalty=2, max_tokens=1).headers["x-gateway-notice"] == "prompt_not_penalized"
    refused = gateway.post(repetition_penalty=2.1, max_tokens=1)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "repetition_penalty")


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {}, {"top_p": 0.9}, {"top_p": 0.9, "seed": 1}], ids=str)
def test_a_grammar_with_a_dead_end_is_a_400_and_ends_no_server(gateway, sampling):
    assert gateway.post(guided_grammar='root ::= "a" root2\nroot2 ::= root2', **sampling).status_code == 400
    assert gateway.post(max_tokens=1).status_code == 200


def test_its_limits_are_ours(gateway):
    reply = gateway.post("/v1/completions", prompt=[28] * 1018, ignore_eos=True).json()
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["truncation"]["cause"]) == (1024, "context_window")
    assert gateway.post("/v1/completions", prompt=[28] * 1019).json()["error"]["code"] == "context_length_exceeded"
    assert gateway.replicas()[0]["capacity"] == 1


def test_an_adapter_that_it_lists_and_ignores_gets_no_request(gateway):
    assert "base model's logprobs" in finding(gateway.replicas()[0], "adapters")["summary"]
    assert gateway.post(model="inert").status_code == 503


def test_a_request_that_finds_its_queue_full_waits_in_ours(servers, start_gateway):
    gateway = start_gateway(one_model(servers[0] | {"max_concurrency": 8}, routing={"max_attempts": 1}))
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda _: gateway.post(max_tokens=12, ignore_eos=True), range(6)))
    assert {reply.status_code for reply in replies} == {200}
    assert not gateway.replicas()[0]["suspect"]


def test_a_token_that_the_weights_lack_never_reaches_it(servers, start_gateway, tmp_path):
    """The files promise more rows than the server has loaded, as those of a fine-tune would."""
    model = copy_tokenizer(tmp_path, "smollm2")
    with edited(model, "tokenizer.json") as spec:
        add_tokens(spec, ["<|extra|>"])
    write(model, "config.json", {"vocab_size": 49153, "max_position_embeddings": 1024})
    gateway = start_gateway(one_model(servers[0], model=str(model)))
    refused = gateway.post("/v1/completions", prompt=[49152], max_tokens=1)
    assert refused.status_code == 400 and "49152 embeddings" in refused.text
    assert gateway.post("/v1/completions", prompt=[49151], max_tokens=1).status_code == 200


@contextmanager
def behind_a_relay(backend):
    """It breaks a stream once `events_left` is set and has run out."""
    state = {"events_left": math.inf}

    def passes(data):
        state["events_left"] -= data.count(b"data:")
        if is_cut := state["events_left"] < 0:
            state["events_left"] = math.inf
        return not is_cut

    connect = partial(relay, urlsplit(backend["url"]).port, passes=passes)
    server = in_background(asyncio.start_server(connect, "127.0.0.1", 0))
    try:
        yield backend | {"url": f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"}, state
    finally:
        server.get_loop().call_soon_threadsafe(server.close)


def test_a_stream_resumes_on_vllm_and_back(servers, tmp_path):
    with ExitStack() as stack:
        (sglang, first), (vllm, second) = (stack.enter_context(behind_a_relay(each)) for each in servers)
        config = one_model(sglang | {"name": "sglang"}, vllm | {"name": "vllm", "tier": 1})
        gateway = stack.enter_context(Gateway(tmp_path, config))
        wait_until(lambda: all(finding(each, "agreement")["status"] == "passed" for each in gateway.replicas()), 120)
        wait_until(lambda: all(finding(each, "grammar")["status"] == "passed" for each in gateway.replicas()), 120)
        first["events_left"], second["events_left"] = 7, 25
        *chunks, last = gateway.chat(**endless(), max_tokens=45, stream=True, stream_options={"include_usage": True})

        assert text_of(chunks) == " red green blue" * 15
        assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("length", 45)
        assert [event["backend"] for event in gateway.events("backend_failed")] == ["sglang", "vllm"]
        assert gateway.wait_for_event("request")["backend"] == "sglang"


def test_each_server_under_the_others_type_names_its_own(servers, folder):
    sglang, vllm = servers
    status, replicas = verify(folder, one_model(sglang | {"type": "vllm-http"}), one_model(vllm | {"type": "sglang"}))
    assert status == 2
    assert [replica["problem"].partition("`type` to ")[2] for replica in replicas] == ["sglang", "vllm-http"]


def test_a_servers_own_template_is_a_warning_until_the_model_has_it_too(servers, folder):
    house = {"chat_template": str(folder / "house.jinja")}
    status, replicas = verify(folder, one_model(servers[1]), one_model(servers[1], **house))
    bypassed, same = (finding(replica, "engine_template") for replica in replicas)
    assert (status, bypassed["status"], same["status"]) == (0, "warning", "passed")
    assert "`chat_template`" in bypassed["fix"] and "named House" in bypassed["summary"]
    assert bypassed["difference"]["actual"][bypassed["difference"]["index"]]["text"] == " House"
