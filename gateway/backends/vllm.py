"""vLLM's AsyncLLM in this process, with ids in and out. Each backend is one engine on its own GPUs."""

import asyncio
import dataclasses
import itertools
import os
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any

from gateway.backends.base import (
    Backend,
    BackendContext,
    BackendError,
    BusyError,
    EngineInfo,
    Load,
    Refusal,
    RejectedError,
    UnreachableError,
)
from gateway.backends.embedded import detach_child_processes, load_in_turn, log_loaded, naming_the_cause
from gateway.backends.vllm_arguments import engine_arguments, reserved_shares, tunes_embeddings
from gateway.backends.vllm_common import SUPPORTED, beyond_limits, finish_of, sampling_arguments, text_constraint
from gateway.backends.vllm_steps import Shortcut, Steps
from gateway.config.schema import BackendConfig
from gateway.grammar.schemas import for_guidance
from gateway.model.adapter import read_adapters
from gateway.model.image_files import pixels_of
from gateway.telemetry.metrics import BackendMetrics
from gateway.types.generation import Delta, Generation, Logprobs, Sampling
from gateway.types.image import Image
from gateway.types.pooling import Batch, ModelInput, Pooled, pack


class VllmBackend(Backend):
    extra = ("vllm", "vllm")
    restarts_when_down = True
    takes_images = True
    forbids_tokens = True
    images_fix = "Check that vLLM supports this model's images, and that `engine_args` does not turn them off."
    tasks = ("generate", "embed", "rerank")
    adapter_fix = "Check that the adapter was trained on this model, and that vLLM supports what it uses."
    supported = SUPPORTED
    # Of the engine that was loaded last:
    _steps: Steps
    _takes_shortcuts: bool

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        self._engine: Any = None
        self._stats: _StatLogger | None = None
        self._request_ids = itertools.count()
        self._adapters: dict[str, Any] = {}
        self._adapter_errors: dict[str, str] = {}
        self._rendering = asyncio.Lock()  # vLLM processes images one at a time, and decoded ones are large

    @classmethod
    def gpu_shares(cls, config: BackendConfig) -> dict[object, float]:
        return reserved_shares(config)

    async def start(self) -> EngineInfo:
        if self._engine is not None and self._engine.errored:
            await self.close()
        if self._engine is None:
            self._adapter_errors = {}
        while self._engine is None:
            try:
                self._engine = await load_in_turn(self._load)
            except Exception as error:
                if "Unknown quantization method: bitsandbytes" in str(error):
                    raise BackendError("vLLM needs a plugin for bitsandbytes: pip install vllm-bnb-plugin") from None
                raise BackendError("vLLM did not start", error) from None
            if not await self._load_adapters():
                await self.close()
        config, scheduler = self._engine.model_config, self._engine.scheduler_config
        ranks = self._engine.vllm_config.parallel_config.data_parallel_size
        self.forbids_tokens = self._engine.vllm_config.speculative_config is None  # with which it refuses a bias
        return EngineInfo(
            context_length=config.max_model_len,
            slots=(scheduler.max_num_active_seqs or scheduler.max_num_seqs) * ranks,
            adapters=frozenset(self._adapters),
            adapter_errors=self._adapter_errors,
            embedding_rows=config.get_vocab_size(),
            pieces={id_: piece for piece, id_ in self._engine.tokenizer.get_vocab().items()},
        )

    def _load(self) -> Any:
        # A fork would copy this process's threads and listening socket.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
        detach_child_processes()
        from vllm.config import StructuredOutputsConfig
        from vllm.engine.arg_utils import AsyncEngineArgs
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        arguments = engine_arguments(self.context)
        # A release with this setting would otherwise leave those weights out. With it, it scores no prompt.
        if "enable_lora_embedding_modules" in {field.name for field in dataclasses.fields(AsyncEngineArgs)}:
            adapters = read_adapters(self.context.model, self.context.files)
            arguments.setdefault("enable_lora_embedding_modules", any(tunes_embeddings(a.folder) for a in adapters))
        # llguidance is the one grammar engine for which a request can bound whitespace and nothing is ignored.
        grammar = StructuredOutputsConfig(backend="guidance", **arguments.pop("structured_outputs_config", {}))
        stat_logger = self._stats = _StatLogger(self.context.metrics) if self.context.metrics else None
        with naming_the_cause():
            engine = AsyncLLM.from_engine_args(
                AsyncEngineArgs(**arguments, structured_outputs_config=grammar),
                usage_context=UsageContext.OPENAI_API_SERVER,  # for the batch sizes of `vllm serve`
                stat_loggers=[lambda _config, _rank: stat_logger] if stat_logger else None,
            )
        self._steps = Steps(engine.engine_core)
        # vLLM must see each token if the operator has it count them or hold them back.
        is_counting = not arguments["disable_log_stats"] or arguments.get("otlp_traces_endpoint")
        self._takes_shortcuts = not is_counting and engine.scheduler_config.stream_interval == 1
        device = engine.vllm_config.device_config.device_type
        log_loaded(self.context, [f"{device}:{id_}" for id_ in arguments.get("device_ids") or ()] or [device])
        return engine

    async def _load_adapters(self) -> bool:
        """At the start, where a bad adapter only raises. If a request loaded it first, the engine would die.

        Gives whether the engine is still sound. With several workers, vLLM reads the first one's error and leaves the
        others' queued as the answers to later calls. Such an engine must start again without that adapter.
        """
        from vllm.lora.request import LoRARequest

        self._adapters = {}
        adapters = await asyncio.to_thread(read_adapters, self.context.model, self.context.files)
        for number, adapter in enumerate(adapters, 1):
            if adapter.name in self._adapter_errors:
                continue
            request = LoRARequest(adapter.name, number, str(adapter.folder))
            try:
                await self._engine.add_lora(request)
                self._adapters[adapter.name] = request
            except Exception as error:
                self._adapter_errors[adapter.name] = f"vLLM did not load it: {str(error)[:300]}"
                if self._engine.vllm_config.parallel_config.world_size > 1:
                    return False
        return True

    def refusal(self, sampling: Sampling) -> Refusal | None:
        return super().refusal(sampling) or beyond_limits(sampling)

    async def check_health(self) -> None:
        if self._engine is None or self._engine.errored:
            raise UnreachableError("the vLLM engine died")

    async def reported_load(self) -> Load | None:
        ranks = self._stats.load_by_rank.values() if self._stats else ()
        return Load(sum(each.running for each in ranks), sum(each.waiting for each in ranks)) if ranks else None

    async def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            await asyncio.to_thread(engine.shutdown)
            if self.context.metrics:
                self.context.metrics.show_kv_cache(usage=0)

    async def tokenize(self, text: str) -> list[int]:
        return list(self._engine.tokenizer.encode(text, add_special_tokens=False))

    async def generate(self, generation: Generation) -> AsyncGenerator[Delta, None]:
        from vllm.inputs import tokens_input

        await self.check_health()
        with _translating_errors():
            request_id, sampling = str(next(self._request_ids)), generation.sampling
            if generation.images:
                prompt = await self._with_images(generation.ids, generation.images, sampling.cache_salt)
            else:
                prompt = tokens_input(generation.ids, cache_salt=sampling.cache_salt)
            adapter = self._adapters[generation.adapter] if generation.adapter else None
            engine, steps = self._engine, self._steps
            is_plain = self._takes_shortcuts and sampling.logprobs is None and sampling.prompt_logprobs is None
            params = _params(generation, 1 if is_plain else generation.tokens_per_delta)
            collector = await engine.add_request(
                request_id, prompt, params, lora_request=adapter, priority=sampling.priority
            )
            ready, is_finished = collector.ready, False
            shortcut = Shortcut(ready, generation.tokens_per_delta)
            if is_plain:
                steps.shortcuts[collector.request_id] = shortcut
            try:
                while not is_finished:
                    await ready.wait()
                    if steps.is_behind:
                        await steps.caught_up.wait()
                    ready.clear()
                    ids, shortcut.ids = shortcut.ids, []
                    if output := collector.get_nowait():
                        is_finished = output.finished
                        yield _delta(output, ids)
                    else:
                        yield Delta(ids)
            finally:
                steps.shortcuts.pop(collector.request_id, None)
                if not is_finished:
                    await engine.abort(collector.request_id, internal=True)

    async def count_image(self, image: Image) -> int:
        await self.check_health()
        with _translating_errors():
            return len((await self._with_images([image.placeholder], (image,), None))["prompt_token_ids"])

    async def _with_images(self, ids: list[int], images: tuple[Image, ...], cache_salt: str | None) -> Any:
        """The engine's input. `tokens_input` would take the images too, and then drop them."""
        async with self._rendering:
            pixels = [await asyncio.to_thread(pixels_of, image) for image in images]
            prompt = {"prompt_token_ids": ids, "multi_modal_data": {"image": pixels}}
            salt = {"cache_salt": cache_salt} if cache_salt else {}
            # With the cache, an image that is rendered and then not generated fails the next request for it.
            (rendered,) = await self._engine.renderer.render_cmpl_async([prompt | salt], skip_mm_cache=True)
        return rendered

    async def pool(self, batch: Batch) -> Pooled:
        await self.check_health()
        reading = [asyncio.create_task(self._pool_one(each, batch.normalize)) for each in batch.inputs]
        try:
            with _translating_errors():
                outputs = await asyncio.gather(*reading)
        finally:
            for task in reading:
                task.cancel()
        vectors = [pack(output.outputs.data.tolist()) for output in outputs]
        return Pooled(vectors, sum(len(output.prompt_token_ids) for output in outputs))

    async def _pool_one(self, given: ModelInput, normalize: bool) -> Any:
        from vllm.inputs import tokens_input
        from vllm.pooling_params import PoolingParams

        task = "embed" if self.context.pooler.task == "embed" else "classify"
        # vLLM ignores `token_type_ids` in a prompt. Its own rerank route uses this field.
        types = {"compressed_token_type_ids": (given.second_type_at, len(given.ids))} if given.second_type_at else None
        params = PoolingParams(task=task, use_activation=normalize, extra_kwargs=types)
        outputs = self._engine.encode(tokens_input(given.ids), params, str(next(self._request_ids)))
        return [output async for output in outputs][-1]


@contextmanager
def _translating_errors() -> Iterator[None]:
    from vllm.exceptions import GracefulHTTPError, MaxQueuedTokensError, QueueOverflowError, VLLMClientError
    from vllm.v1.engine.exceptions import EngineDeadError

    try:
        yield
    except EngineDeadError:
        raise UnreachableError("the vLLM engine died") from None
    except (VLLMClientError, ValueError) as error:
        raise RejectedError("vLLM refused the request", error) from None
    except (QueueOverflowError, MaxQueuedTokensError) as error:
        raise BusyError("vLLM's queue is full", error) from None
    except GracefulHTTPError as error:
        raise UnreachableError("the vLLM engine takes no requests", error) from None
    except BackendError:
        raise
    except Exception as error:
        raise BackendError("vLLM failed", error.__cause__ or error) from None


class _StatLogger:
    """vLLM's StatLoggerBase. It is called after each step, for each data parallel rank."""

    def __init__(self, metrics: BackendMetrics) -> None:
        self._metrics = metrics
        self._usage_by_rank: dict[int, float] = {}
        self.load_by_rank: dict[int, Load] = {}

    def log_engine_initialized(self) -> None:
        self._metrics.show_kv_cache(usage=0)

    def record(self, scheduler_stats: Any, iteration_stats: Any, engine_idx: int = 0, **_: Any) -> None:
        if scheduler_stats is not None:
            self._usage_by_rank[engine_idx] = scheduler_stats.kv_cache_usage
            self.load_by_rank[engine_idx] = Load(scheduler_stats.num_running_reqs, scheduler_stats.num_waiting_reqs)
        # Which of the two has the count depends on the release.
        preemptions = sum(getattr(stats, "num_preempted_reqs", 0) for stats in (scheduler_stats, iteration_stats))
        self._metrics.show_kv_cache(max(self._usage_by_rank.values(), default=0), preemptions)


def _params(generation: Generation, stream_interval: int) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

    sampling = generation.sampling
    constraint = text_constraint(sampling) if sampling.schema is None else {"json": for_guidance(sampling.schema)}
    return SamplingParams(
        **sampling_arguments(generation),
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        stream_interval=stream_interval,
        prompt_logprobs=sampling.prompt_logprobs,
        structured_outputs=StructuredOutputsParams(**constraint) if constraint else None,
    )


def _delta(output: Any, later_ids: list[int]) -> Delta:
    choice = output.outputs[0]
    ids = [*choice.token_ids, *later_ids]
    logprobs = None if choice.logprobs is None else _logprobs(ids, choice.logprobs)
    scores = _logprobs(output.prompt_token_ids[1:], output.prompt_logprobs[1:]) if output.prompt_logprobs else None
    finish = finish_of(choice.finish_reason) if choice.finish_reason else None
    return Delta(ids, logprobs, finish, len(output.prompt_token_ids), output.num_cached_tokens, prompt_logprobs=scores)


def _logprobs(ids: list[int], rankings: Any) -> list[Logprobs]:
    return [
        Logprobs(ranked[id_].logprob, [(other, entry.logprob) for other, entry in ranked.items()])
        for id_, ranked in zip(ids, rankings, strict=True)
    ]
