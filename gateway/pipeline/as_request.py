"""A job as the body of a chat or completions request, whichever protocol it came by. It undoes `to_job`."""

from typing import Any

import msgspec
from msgspec.structs import asdict

from gateway.types.conversation import Conversation, Message
from gateway.types.generation import TextConstraint
from gateway.types.job import Job, Texts

Json = dict[str, Any]
CHAT, COMPLETIONS = "/chat/completions", "/completions"
_IMAGE_KINDS = {"iVBOR": "png", "/9j/": "jpeg", "R0lG": "gif", "UklG": "webp"}  # by how their base64 begins


def as_request(job: Job) -> tuple[str, Json]:
    """The path below /v1, and the body. It has only what was set, and nothing of how the reply is to be delivered."""
    sampling = job.sampling
    body = asdict(job.settings) | {
        "model": job.model,
        "seed": sampling.seed,
        "max_tokens": job.max_tokens,
        "stop_loops": job.stop_loops,
    }
    switches: Json = {
        "n": job.choices_per_prompt > 1 and job.choices_per_prompt,
        "stop": job.stop_strings,
        "stop_token_ids": sorted(sampling.stop_token_ids),
        "include_stop_str_in_output": job.includes_stop,
        "skip_special_tokens": job.skips_special_tokens,
        "logit_bias": {str(id_): bias for id_, bias in (sampling.logit_bias or {}).items()},
        "min_tokens": sampling.min_tokens,
        "ignore_eos": sampling.ignore_eos,
    }
    if isinstance(constraint := sampling.constraint, TextConstraint):
        body["structured_outputs"] = {constraint.kind: constraint.value}
    elif constraint is not None and isinstance(job.input, Texts):
        body["structured_outputs"] = {"json": constraint}
    elif constraint == {"type": "object"}:
        body["response_format"] = {"type": "json_object"}
    elif constraint is not None:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": constraint}}
    body |= {name: value for name, value in switches.items() if value}
    body |= _completion(job.input) if isinstance(job.input, Texts) else _chat(job, job.input)
    path = COMPLETIONS if isinstance(job.input, Texts) else CHAT
    return path, {name: value for name, value in body.items() if value is not None}


def _completion(texts: Texts) -> Json:
    return {
        "prompt": texts.prompts if len(texts.prompts) > 1 else texts.prompts[0],
        "suffix": texts.suffix or None,
        "add_special_tokens": texts.add_special_tokens and None,
    }


def _chat(job: Job, chat: Conversation) -> Json:
    return {
        "messages": list(map(_message, chat.messages)),
        **_tools(job, chat),
        "reasoning_effort": job.reasoning_effort,
        "max_reasoning_tokens": job.max_reasoning_tokens,
        "chat_template_kwargs": chat.template_kwargs or None,
        "add_generation_prompt": chat.add_generation_prompt and None,
        "continue_final_message": chat.continue_final_message or None,
        "unfinished_ids": job.unfinished_ids or None,
        "trim_history": job.trim_history or None,
    }


def _tools(job: Job, chat: Conversation) -> Json:
    if not (tools := [*(chat.tools or ()), *job.loaded_tools]):
        return {}
    choice = job.tool_choice
    allowed = [tool for tool in tools if choice.allowed is None or tool["function"]["name"] in choice.allowed]
    mode = (
        {"type": "function", "function": {"name": choice.only}} if choice.only else choice.mode if allowed else "none"
    )
    return {"tools": allowed or tools, "tool_choice": mode, "parallel_tool_calls": choice.parallel and None}


def _message(message: Message) -> Json:
    sent = {name: value for name, value in message.items() if name != "images"}
    if calls := message.get("tool_calls"):
        sent["tool_calls"] = [call | {"function": _with_text_arguments(call["function"])} for call in calls]
        sent["content"] = message["content"] or None
    if images := message.get("images"):
        text, start, parts = message["content"], 0, list[Json]()
        for image in images:
            link = {"url": _with_media_type(image.url)} | ({"detail": "low"} if image.wants_low_detail else {})
            parts += [{"type": "text", "text": text[start : image.offset]}, {"type": "image_url", "image_url": link}]
            start = image.offset
        sent["content"] = [part for part in (*parts, {"type": "text", "text": text[start:]}) if part.get("text") != ""]
    return sent


def _with_media_type(url: str) -> str:
    """The gateway needs none, so an image from Messages has none. A host does need it."""
    kind = next((kind for start, kind in _IMAGE_KINDS.items() if url.startswith(f"data:;base64,{start}")), None)
    return url.replace("data:", f"data:image/{kind}", 1) if kind else url


def _with_text_arguments(function: Json) -> Json:
    arguments = function["arguments"]
    return function if isinstance(arguments, str) else function | {"arguments": msgspec.json.encode(arguments).decode()}
