"""The embedded engine: its threads, its seeds and nf4."""

import asyncio
import re
import threading
from contextlib import aclosing

import pytest
from structlog.testing import capture_logs

from gateway.backends import create_backend
from gateway.backends.base import BackendContext, RejectedError
from gateway.config.schema import BackendConfig
from gateway.types.generation import Generation, Sampling
from tests.support.engines import FRANCE, ONE_THREAD, PARIS
from tests.support.folders import load_prompter, model_config
from tests.support.needs import SMOLLM2
from tests.support.process import one_model

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def backend():
    import torch

    torch.set_num_threads(1)
    prompter = load_prompter(SMOLLM2)
    context = BackendContext(
        BackendConfig(type="transformers"), model_config(SMOLLM2), prompter.files, prompter.vocabulary
    )
    backend = create_backend(context)
    asyncio.run(backend.start())
    yield backend
    asyncio.run(backend.close())


def test_the_weights_come_from_the_commit_of_the_tokenizer(backend):
    commit = backend.context.files.tokenizer_folder.name
    assert re.fullmatch("[0-9a-f]{40}", commit)
    assert backend.context.weights == (SMOLLM2, commit)


async def written(backend, prompt="A random word:", tokens=6, stop_ids=frozenset(), **sampling):
    ids = backend.context.vocabulary.encode(prompt)
    generation = Generation(ids=ids, max_tokens=tokens, sampling=Sampling(**sampling), stop_ids=stop_ids)
    async with aclosing(backend.generate(generation)) as deltas:
        return backend.context.vocabulary.decode([id_ async for delta in deltas for id_ in delta.ids])


async def test_a_grammar_that_fails_is_an_error_and_no_empty_reply(backend):
    with pytest.raises(RejectedError, match="the grammar cannot go on"):
        await written(backend, stop_ids=frozenset([2]), schema={"type": "array", "uniqueItems": True})


async def test_a_seed_reproduces_under_load(backend):
    alone = await written(backend, seed=1)
    first, other, unseeded, second = await asyncio.gather(*(written(backend, seed=seed) for seed in (1, 2, None, 1)))
    assert alone == first == second
    assert alone not in (other, unseeded)


async def test_forward_passes_run_side_by_side_and_leave_the_event_loop_free(backend):
    """Each pass waits inside the model for the other one, and for this coroutine."""
    meeting = threading.Barrier(3, timeout=60)

    def wait(*_):
        meeting.wait()

    with backend._models[None].register_forward_pre_hook(wait):
        replies = asyncio.gather(*(written(backend, "one, two, three,", 1, temperature=0) for _ in range(2)))
        await asyncio.to_thread(wait)
        assert await replies == [" four", " four"]


async def test_a_long_prompt_is_read_in_chunks_to_the_same_effect(backend):
    prompt = "The password is banana." + " Nothing happens." * 180 + " The password is"
    assert len(backend.context.vocabulary.encode(prompt)) > 512
    assert await written(backend, prompt, 1, temperature=0) == " banana"


async def test_the_default_type_that_another_load_sets_changes_no_reply(backend):
    import torch
    from transformers.modeling_utils import local_torch_dtype

    encode = backend.context.vocabulary.encode
    (five,), (six,) = encode(" five"), encode(" six")

    async def first_delta(**sampling):
        generation = Generation(ids=encode("one, two,"), max_tokens=1, sampling=Sampling(temperature=0, **sampling))
        (delta,) = [delta async for delta in backend.generate(generation)]
        return delta

    chosen = [await first_delta(logprobs=5, logit_bias={id_: 99.0}) for id_ in (five, six)]
    lead = chosen[1].logprobs[0].chosen - chosen[0].logprobs[0].chosen
    # Each puts one word ahead by less than bfloat16 can tell.
    biases = [{five: 80 + lead + margin, six: 80.0} for margin in (0.001, -0.001)]
    with local_torch_dtype(torch.bfloat16):
        assert [await first_delta(logprobs=5, logit_bias=bias) for bias in biases] == chosen


@pytest.mark.parametrize(("visible", "warnings"), [("0", ["gpu_unusable"]), ("", [])])
def test_a_gpu_that_torch_cannot_use_is_reported_unless_it_is_hidden(backend, visible, warnings, monkeypatch, tmp_path):
    monkeypatch.setattr("gateway.backends.gpus._NVIDIA_DRIVER", tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with capture_logs() as events:
        create_backend(backend.context).load()
    assert [event["event"] for event in events] == [*warnings, "engine_loaded"]
    assert events[-1]["devices"] == ["cpu"]


def test_nf4(start_gateway):
    gateway = start_gateway(one_model({"type": "transformers", "quantization": "bitsandbytes-nf4"}), env=ONE_THREAD)
    reply = gateway.chat(FRANCE, temperature=0, max_tokens=9)
    assert reply.usage.prompt_tokens == 37
    # The full weights stop after this sentence. That these go on shows that they are other weights.
    assert reply.choices[0].message.content.startswith(PARIS.removesuffix("."))
    assert reply.choices[0].finish_reason == "length"
