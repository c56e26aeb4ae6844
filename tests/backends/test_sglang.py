"""What a real SGLang on a CPU cannot be made to do: other settings, broken streams and very long ones."""

import msgspec
import pytest
from aiohttp import web

from gateway.backends import create_backend, sglang
from gateway.backends.base import BackendContext, BackendError, BusyError, Load, RejectedError
from gateway.config.schema import BackendConfig
from gateway.types.generation import Generation, Sampling
from tests.support.folders import load_prompter, model_config
from tests.support.needs import SMOLLM2
from tests.support.scripted import Script, ScriptedEngine, send_raw


class ScriptedSglang(ScriptedEngine):
    """Follows a script's `raw` only."""

    settings = {}  # noqa: RUF012

    def _routes(self):
        async def server_info(_):
            schedulers = [{"effective_max_running_requests_per_dp": 3}] * 2
            limits = {"max_req_len": 8192, "max_req_input_len": 8186, "internal_states": schedulers}
            return web.json_response(limits | self.settings)

        def answering(document):
            async def answer(_):
                return web.json_response(document)

            return answer

        return [
            web.get("/v1/models", self._models),
            web.get("/server_info", server_info),
            web.get("/model_info", answering({"model_path": SMOLLM2})),
            web.get("/v1/loads", answering({"loads": [{"num_running_reqs": 3, "num_waiting_reqs": 1}] * 2})),
            web.post("/generate", self._generate),
        ]

    async def _generate(self, request):
        if not (body := await request.json()).get("stream"):
            return web.json_response({"error": {"message": "logit_bias must has keys in [0, 999]"}}, status=400)
        self.requests.append(body)
        return await send_raw(request, self.script)


@pytest.fixture
def engine(cleanup):
    return cleanup.enter_context(ScriptedSglang())


@pytest.fixture
async def backend(engine):
    config, prompter = BackendConfig(type="sglang", url=engine.url), load_prompter(SMOLLM2)
    backend = create_backend(BackendContext(config, model_config(SMOLLM2), prompter.files, prompter.vocabulary))
    yield backend
    await backend.close()


def event(ids, finish=None, count=None, **meta):
    meta |= {"completion_tokens": len(ids) if count is None else count, "finish_reason": finish}
    return b"data: " + msgspec.json.encode({"output_ids": ids, "meta_info": meta}) + b"\n\n"


async def generate(backend, ids=(1,), max_tokens=3, **sampling):
    await backend.start()
    generation = Generation(ids=list(ids), max_tokens=max_tokens, sampling=Sampling(**sampling))
    return [delta async for delta in backend.generate(generation)]


STOP, LENGTH = {"type": "stop", "matched": 2}, {"type": "length"}


async def test_of_a_cumulative_stream_no_id_is_parsed_twice(engine, backend, monkeypatch):
    parsed, decode, ids = [], sglang._decode_ids, list(range(500))
    monkeypatch.setattr(sglang, "_decode_ids", lambda items: parsed.extend(decode(items)) or decode(items))
    engine.script = Script(raw=[*(event(ids[:count]) for count in (0, 1, 1, *range(2, 501, 3))), event(ids, STOP)])
    deltas = await generate(backend, max_tokens=600)
    assert [id_ for delta in deltas for id_ in delta.ids] == parsed == ids


@pytest.mark.parametrize(
    ("incremental", "second"),
    [(True, [5, 123]), (False, [123]), (False, [1, 2])],
    ids=["no longer incremental", "no longer cumulative", "two new ids that look cumulative"],
)
async def test_a_restart_with_the_other_kind_of_stream_is_a_failure(engine, backend, incremental, second):
    engine.settings = {"incremental_streaming_output": incremental}
    engine.script = Script(raw=[event([5]), event(second, STOP, count=2 if incremental else 1 + len(second))])
    with pytest.raises(BackendError, match=r"do not add up|does not extend"):
        await generate(backend)


@pytest.mark.parametrize(
    ("last", "kind"),
    [
        (event([], {"type": "abort", "status_code": 503, "message": "The request queue is full."}), BusyError),
        (event([], {"type": "abort", "status_code": 400, "message": "bad regex"}), RejectedError),
        (b'data: {"error": {"message": "too long", "code": 400}}\n\n', RejectedError),
        (event([5], {"type": "abort", "status_code": None, "message": "Aborted"}), BackendError),
        (event([5, 2], {"type": "stop", "matched": "NaN happened"}), BackendError),
        (b"data: [DONE]\n\n", BackendError),
    ],
    ids=["full", "aborted as invalid", "invalid", "aborted", "NaN", "no finish"],
)
async def test_no_failure_passes_for_an_end(engine, backend, last, kind):
    engine.script = Script(raw=[last])
    with pytest.raises(kind) as failure:
        await generate(backend)
    assert kind is not BackendError or not isinstance(failure.value, BusyError | RejectedError)


async def test_a_budget_that_the_scheduler_lowered_is_a_cut(engine, backend):
    engine.script = Script(raw=[event([5, 6], LENGTH)])
    assert [(delta.ids, delta.finish, delta.notices) for delta in await generate(backend)] == [([5, 6], "length", ())]


async def test_draft_tokens_shorten_the_context_and_every_scheduler_counts(engine, backend):
    engine.settings = {"max_req_input_len": 8186 - 4}
    info = await backend.start()
    assert (info.context_length, info.slots, await backend.reported_load()) == (8188, 6, Load(6, 2))


async def test_what_would_end_the_server_is_never_sent(engine, backend):
    engine.adapters, engine.settings = ["tuned"], {"lora_strict_loading": True}
    info = await backend.start()
    assert not info.adapters and "--lora-strict-loading" in info.adapter_errors["tuned"]
    with pytest.raises(RejectedError, match="1000 embeddings"):
        await generate(backend, ids=[1, 1000])
    assert not engine.requests


async def test_a_seed_is_refused_where_it_would_be_ignored_and_drawn_where_all_would_share_one(engine, backend):
    engine.script, engine.settings = Script(raw=[event([2], STOP)]), {"speculative_algorithm": "EAGLE"}
    with pytest.raises(RejectedError, match="--enable-deterministic-inference"):
        await generate(backend, seed=7)
    engine.settings |= {"enable_deterministic_inference": True}
    for seed in (0, None, None):
        await generate(backend, seed=seed)
    given, *drawn = (request["sampling_params"]["sampling_seed"] for request in engine.requests)
    assert given == 0 and None not in drawn and drawn[0] != drawn[1]
