"""Streams that fall behind real vLLM in process. The model recites known words, and is quick."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from bench.reciter import write_reciter
from tests.support.engines import VLLM_ON_CPU, process_tree, text_of, vllm_worker, with_vllm
from tests.support.process import Gateway, one_model, wait_until

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("vllm-backlog")]
TOKENS, STREAMS = 160, 136  # vLLM hands on a step in slices of 128
STREAMED = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reciter")
    return folder, write_reciter(folder, TOKENS)


@pytest.fixture(scope="module")
def words(model):
    return model[1].pieces[:-1]


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, model):
    """Its cache has a block of 128 tokens for each stream and few more, so that vLLM must preempt some."""
    worker = vllm_worker(engine_args=VLLM_ON_CPU | {"max_num_seqs": STREAMS, "num_gpu_blocks_override": STREAMS + 60})
    config = one_model(worker, model=str(model[0]), accept=["weights"], routing={"token_timeout_seconds": 600})
    with Gateway(tmp_path_factory.mktemp("backlog"), config, ready=False, **with_vllm()) as gateway:
        gateway.wait_for_event("replica_ready", 600)
        gateway.wait_for_states("ready")
        yield gateway


@contextmanager
def paused(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def is_at_rest(processes):
    """By their states: on a busy machine, a process that has work may get hardly any CPU."""
    for _ in range(20):
        if any(process.status() != psutil.STATUS_SLEEPING for process in processes):
            return False
        time.sleep(0.05)
    return True


def after_a_backlog(gateway, requests):
    """The chunks of each stream, when the engine has written them all while the gateway stood still."""
    own, *engine = process_tree(gateway.process.pid)
    (core,) = (process for process in engine if "EngineCor" in process.name())
    with ThreadPoolExecutor(len(requests)) as pool:
        with paused(core):
            replies = pool.map(lambda request: list(gateway.chat(**STREAMED, **request)), requests)
            wait_until(lambda: gateway.replicas()[0]["in_flight"] == len(requests), 120)
            with paused(own):
                core.resume()
                wait_until(lambda: is_at_rest(engine), 300)
        return list(replies)


def texts_of(chunks):
    return [text for chunk in chunks if (text := text_of([chunk]))]


def logprobs_of(chunks):
    choices = [chunk.choices[0] for chunk in chunks if chunk.choices and chunk.choices[0].logprobs]
    return [token for choice in choices for token in choice.logprobs.content]


def test_a_stream_that_keeps_up_gets_single_tokens(gateway, words):
    texts = texts_of(gateway.chat(**STREAMED))
    assert "".join(texts) == "".join(words) and len(texts) > TOKENS / 2


def test_a_reply_that_nobody_watches_is_whole(gateway, words):
    reply = gateway.chat(temperature=0)
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("".join(words), TOKENS)


def test_a_backlog_comes_in_one_chunk_with_exact_stops_and_logprobs(gateway, model, words):
    stop = words[140][-1] + words[141] + words[142]
    special = [
        ({"logprobs": True}, "".join(words), TOKENS),
        ({"stop": stop}, "".join(words[:141])[:-1], 143),
        ({"extra_body": {"stop_token_ids": [model[1].ids[130]]}}, "".join(words[:130]), 131),
        ({"max_tokens": 120}, "".join(words[:120]), 120),
    ]
    cases = [({}, "".join(words), TOKENS)] * (STREAMS - len(special)) + special
    alone = logprobs_of(list(gateway.chat(**STREAMED, logprobs=True)))
    replies = after_a_backlog(gateway, [request for request, *_ in cases])
    for chunks, (_, text, tokens) in zip(replies, cases, strict=True):
        assert (text_of(chunks), chunks[-1].usage.completion_tokens) == (text, tokens)
        assert len(texts_of(chunks)) <= 12  # what the socket could not hold arrives in a few more reads
    behind = logprobs_of(replies[-len(special)])
    assert [token.token for token in behind] == words
    assert [token.logprob for token in behind] == pytest.approx([token.logprob for token in alone], abs=1e-3)
    assert gateway.metric("gateway_preemptions_total") > 0
