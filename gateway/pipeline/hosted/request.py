"""A job as a request of OpenAI's API. What that API has no word for is refused, or left out with a notice."""

from typing import Any

import msgspec

from gateway.config.schema import ModelConfig
from gateway.pipeline.image_urls import allowed_url, is_data_url
from gateway.telemetry.record import RequestRecord
from gateway.types.conversation import Conversation, Message
from gateway.types.errors import unsupported
from gateway.types.job import ResolvedJob, Texts
from gateway.types.settings import SamplingSettings

Json = dict[str, Any]
_SETTINGS = ("temperature", "top_p", "frequency_penalty", "presence_penalty")
# Without these, a reply is sampled a little differently.
_LEFT_OUT = ("top_k", "min_p", "typical_p", "repetition_penalty", "scaled_frequency_penalty", "watermark", "min_tokens")
# Without these, it is not what was asked for.
_REFUSED = ("regex", "choice", "grammar", "ignore_eos", "stop_token_ids", "return_token_ids")


def request_for(job: ResolvedJob, given: list[SamplingSettings], model: ModelConfig, record: RequestRecord) -> Json:
    """`given` has the request's settings and the defaults. A value that none of them sets is left to the host."""
    assert model.upstream is not None
    _require_expressible(job)
    if _loses_settings(job):
        record.notify("parameter_ignored")
    sampling = job.sampling
    body: Json = {
        "model": model.upstream.model,
        "stream": True,
        "stream_options": {"include_usage": True},
        "n": job.choices_per_prompt if job.choices_per_prompt > 1 else None,
        "stop": job.stop_strings or None,
        "seed": sampling.seed,
        "logit_bias": sampling.logit_bias,
    }
    body |= {name: getattr(sampling, name) for name in _SETTINGS if any(getattr(g, name) is not None for g in given)}
    if sampling.schema == {"type": "object"}:
        body["response_format"] = {"type": "json_object"}
    elif sampling.schema is not None:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": sampling.schema}}
    if isinstance(job.input, Texts):
        prompts = job.input.prompts
        body |= {"prompt": prompts if len(prompts) > 1 else prompts[0], "suffix": job.input.suffix or None}
        body |= {"logprobs": sampling.logprobs, "max_tokens": record.max_tokens or msgspec.Raw(b"null")}  # absent is 16
    else:
        body |= {"messages": [_message(each, model) for each in job.input.messages], **_tools(job)}
        body |= {"reasoning_effort": job.reasoning_effort, model.upstream.max_tokens_field: record.max_tokens}
        if sampling.logprobs is not None:
            body |= {"logprobs": True, "top_logprobs": sampling.logprobs}
    return {name: value for name, value in body.items() if value is not None}


def _require_expressible(job: ResolvedJob) -> None:
    asked = {name: job.sampling.uses(name) for name in _REFUSED} | {"echo": job.echoes_prompt}
    if isinstance(job.input, Conversation):
        asked["continue_final_message"] = job.input.continue_final_message
        asked["add_generation_prompt"] = not job.input.add_generation_prompt
    else:
        asked |= {"add_special_tokens": not job.input.add_special_tokens, "truncate": bool(job.input.keep_last)}
    if name := next((name for name, is_asked in asked.items() if is_asked), None):
        parameter = job.schema_parameter if name in ("regex", "choice", "grammar") else name
        raise unsupported(parameter, "this model is hosted by someone else, and OpenAI's API cannot ask for that")


def _loses_settings(job: ResolvedJob) -> bool:
    variables = isinstance(job.input, Conversation) and (job.input.template_kwargs or job.template_defaults)
    flags = (variables, job.stop_loops, job.trim_history, job.includes_stop, job.sampling.cache_salt)
    return any(flags) or job.max_reasoning_tokens is not None or any(map(job.sampling.uses, _LEFT_OUT))


def _tools(job: ResolvedJob) -> Json:
    if not job.tools:
        return {}
    choice, names = job.tool_choice, job.callable_tools
    mode = {"type": "function", "function": {"name": choice.only}} if choice.only else choice.mode if names else "none"
    tools = [job.tools[name] for name in names or job.tools]
    return {"tools": tools, "tool_choice": mode, "parallel_tool_calls": None if choice.parallel else False}


def _message(message: Message, model: ModelConfig) -> Json:
    sent = {name: value for name, value in message.items() if name != "images"}
    if calls := message.get("tool_calls"):
        sent["tool_calls"] = [call | {"function": _with_text_arguments(call["function"])} for call in calls]
        sent["content"] = message["content"] or None
    if images := message.get("images"):
        text, start, parts = message["content"], 0, list[Json]()
        for image in images:
            # The host would fetch it, perhaps from inside your own network.
            url = image.url if is_data_url(image.url) else str(allowed_url(image.url, model.images, image.place))
            link = {"url": url} | ({"detail": "low"} if image.wants_low_detail else {})
            parts += [{"type": "text", "text": text[start : image.offset]}, {"type": "image_url", "image_url": link}]
            start = image.offset
        sent["content"] = [part for part in (*parts, {"type": "text", "text": text[start:]}) if part.get("text") != ""]
    return sent


def _with_text_arguments(function: Json) -> Json:
    arguments = function["arguments"]
    return function if isinstance(arguments, str) else function | {"arguments": msgspec.json.encode(arguments).decode()}
