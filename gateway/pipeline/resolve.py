"""Settles what a request left open: from its key, its alias's defaults, the model's, and generation_config.json."""

import hashlib
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

from msgspec.structs import replace

from gateway.access.caller import Caller
from gateway.config.schema import Defaults, KeyConfig
from gateway.fleet.hosted import HostedModel
from gateway.fleet.names import Target
from gateway.fleet.served import ChatModel
from gateway.pipeline.defaults import with_defaults
from gateway.pipeline.prompts import MAX_REQUEST_BYTES
from gateway.pipeline.tool_choice import with_allowed_tools
from gateway.telemetry.record import RequestRecord
from gateway.types.conversation import Conversation
from gateway.types.errors import invalid
from gateway.types.generation import Sampling
from gateway.types.job import Job, JobOptions, ResolvedJob, Texts
from gateway.types.settings import SamplingSettings

_SETTINGS = SamplingSettings.__struct_fields__
_COLDEST = 1e-5  # below it, sampling is greedy
_MIN_TEMPERATURE = 0.01  # as in vLLM. TGI divides the logits in float16, which overflows not far below


def resolve(job: Job, model: ChatModel | HostedModel, target: Target, caller: Caller) -> ResolvedJob:
    config = model.config
    layers = [layer for layer in (target.defaults, config.defaults) if layer]
    if isinstance(model, ChatModel) and first_set("generation_config", layers):
        layers.append(model.publisher_defaults)
    job = with_defaults(job, layers) if layers else job
    fields = job.shared_fields()
    fields["sampling"] = sampling = _sampling(job, _priority(job, caller.record))
    if isinstance(model, ChatModel):
        if job.lists_tokens and sampling.logprobs is None and _gives_logprobs(model):
            fields["sampling"] = replace(sampling, logprobs=0)
        if isinstance(job.input, Texts) and job.input.suffix and not sampling.ignore_eos:
            ends = sampling.stop_token_ids | model.prompter.infill_end_ids
            fields["sampling"] = replace(fields["sampling"], stop_token_ids=ends)
    tools, fields["template_defaults"] = {}, None
    if isinstance(job.input, Conversation):
        tools = {tool["function"]["name"]: tool for tool in (*(job.input.tools or ()), *job.loaded_tools)}
        if job.input.template_kwargs:
            fields["client_variables"] = frozenset(job.input.template_kwargs)
        fields |= _chat_defaults(job, job.input, layers) if layers else {}
    limit, setting = min(_limits(job, model, target, layers, caller.key), key=itemgetter(0), default=(None, None))
    resolved = ResolvedJob(
        **fields,
        adapter=None if target.name == config.name else target.name,
        cache_salt=_cache_salt(caller.key, sampling.cache_salt),
        stop_loops=config.stop_loops if job.stop_loops is None else job.stop_loops,
        configured_limit=limit,
        limit_setting=setting,
        tools=tools,
        needs_grammar=sampling.is_constrained or job.tool_choice.mode == "required",
    )
    return _within_memory(with_allowed_tools(resolved, model), model) if isinstance(model, ChatModel) else resolved


def _limits(
    job: Job, model: ChatModel | HostedModel, target: Target, layers: Sequence[Defaults], key: KeyConfig | None
) -> Iterator[tuple[int, str]]:
    """Tokens for each choice, and the setting that gives them."""
    config = model.config
    if not job.max_tokens and (default := first_set("max_tokens", layers)):
        if target.alias and target.defaults and target.defaults.max_tokens:
            yield default, f"aliases.{target.alias.name}.defaults.max_tokens"
        else:  # which also wins over generation_config.json
            yield default, f"models.{config.name}.defaults.max_tokens"
    if config.max_output_tokens:
        yield config.max_output_tokens, f"models.{config.name}.max_output_tokens"
    if key and key.tokens_per_minute:  # for all choices together
        yield max(1, key.tokens_per_minute // _choices(job)), f"keys.{key.name}.tokens_per_minute"


def _choices(job: JobOptions) -> int:
    return job.choices_per_prompt * (len(job.input.prompts) if isinstance(job.input, Texts) else 1)


def _within_memory(job: ResolvedJob, model: ChatModel) -> ResolvedJob:
    """All choices together write at most as many tokens as a request may hold."""
    if not (size := job.held_per_token):
        return job
    most = MAX_REQUEST_BYTES // ((choices := _choices(job)) * size)
    if choices > 1 and job.max_tokens and most < min(job.max_tokens, model.context_length or job.max_tokens):
        problem = f"{choices} such choices would take more than {MAX_REQUEST_BYTES >> 20} MiB until they are sent"
        raise invalid("n", f"{problem}. Stream them, or ask for fewer, for at most {most} tokens or fewer logprobs")
    is_least = 0 < most < (job.configured_limit or most + 1)
    return replace(job, configured_limit=most, limit_setting=None) if is_least else job


def _cache_salt(key: KeyConfig | None, own: str | None) -> str | None:
    """An engine's cache tells whether it has seen a text, so keys share it only within a `cache_group`."""
    return hashlib.sha256(f"{own} {key.cache_scope}".encode()).hexdigest() if key else own


def _priority(job: Job, record: RequestRecord) -> int:
    """The lowest number goes first, so a key's own is the lowest that its requests can have."""
    if job.priority is not None and record.key and job.priority < record.priority:
        record.notify("priority_clamped")
        return record.priority
    return record.priority if job.priority is None else job.priority


def _gives_logprobs(model: ChatModel) -> bool:
    return not any(replica.backend.refusal(Sampling(logprobs=0)) for replica in model.scheduler.replicas)


def first_set(name: str, layers: Sequence[object]) -> Any:
    for layer in layers:
        if (value := getattr(layer, name, None)) is not None:
            return value
    return None


def _sampling(job: Job, priority: int) -> Sampling:
    given = {name: value for name in _SETTINGS if (value := getattr(job.settings, name)) is not None}
    sampling = replace(job.sampling, priority=priority, **given)
    is_greedy = sampling.temperature < _COLDEST or sampling.top_p < _COLDEST
    return replace(
        sampling,
        temperature=0.0 if is_greedy else max(sampling.temperature, _MIN_TEMPERATURE),
        top_p=1.0 if is_greedy else sampling.top_p,
        top_k=max(sampling.top_k, 0),
    )


def _chat_defaults(job: Job, conversation: Conversation, layers: Sequence[Defaults]) -> dict[str, Any]:
    """An effort becomes template variables, and those must win over the variables of the layers below its own."""
    effort = job.reasoning_effort
    above_effort, below_effort = conversation.template_kwargs or {}, dict[str, Any]()
    for layer in layers:
        if effort is None:
            effort, above_effort = layer.reasoning_effort, layer.chat_template_kwargs | above_effort
        else:
            below_effort = layer.chat_template_kwargs | below_effort
    return {
        "input": replace(conversation, template_kwargs=above_effort or None),
        "reasoning_effort": effort,
        "template_defaults": below_effort or None,
    }
