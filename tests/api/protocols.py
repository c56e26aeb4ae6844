"""Asks one question in each protocol's own words, and reads how the reply ended."""

import json
from dataclasses import dataclass

from tests.support.process import user
from tests.support.replies import notices_of

PROTOCOLS = ("chat", "completions", "responses", "messages", "tgi")
WITH_TOOLS = ("chat", "responses", "messages")
# As SmolLM2's template begins, for the routes that take a prompt.
_SYSTEM = "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"


@dataclass
class Ending:
    reason: str  # the protocol's own
    truncation: dict | None
    notices: set[str]

    @property
    def cut(self):
        return self.truncation and (self.truncation["cause"], self.truncation["cut"])


def ask(gateway, protocol, stream, text="Hi", *, model="chat", limit=100, stop=(), schema=None, functions=()):
    """Greedily. With `functions`, the model must call one."""
    path, body = _request(protocol, text, model, limit, stop, schema, functions)
    response = gateway.http.post(path, json=_given(body) | {"stream": stream})
    notices = set(notices_of(response).replace(",", " ").split())
    events = [json.loads(line[5:]) for line in response.text.splitlines() if line.startswith("data: {")]
    last = events[-1] if stream else response.json()
    if protocol == "responses":
        last = last.get("response", last)
        return Ending(last["status"], (last["incomplete_details"] or {}).get("truncation"), notices)
    if protocol == "messages":
        last = events[-2]["delta"] if stream else last
        return Ending(last["stop_reason"], last.get("truncation"), notices)
    if protocol == "tgi":
        last = last if stream else last[0]
        return Ending(last["details"]["finish_reason"], last.get("truncation"), notices)
    return Ending(last["choices"][0]["finish_reason"], last["choices"][0].get("truncation"), notices)


def _request(protocol, text, model, limit, stop, schema, functions):
    common, required = {"model": model, "temperature": 0}, "required" if functions else None
    prompt = f"{_SYSTEM}<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
    if protocol == "tgi":
        grammar = schema and {"type": "json", "value": schema}
        given = {"max_new_tokens": limit, "stop": stop, "grammar": grammar, "adapter_id": model, "details": True}
        return "/", {"inputs": prompt, "parameters": _given(given)}
    if protocol == "messages":
        tools = [{"name": each["name"], "input_schema": each["parameters"]} for each in functions]
        body = {"messages": user(text), "max_tokens": limit, "stop_sequences": stop}
        body["output_config"] = schema and {"format": {"type": "json_schema", "schema": schema}}
        return "/v1/messages", common | body | {"tools": tools or None, "tool_choice": required and {"type": "any"}}
    if protocol == "responses":
        tools = [{"type": "function"} | each for each in functions]
        body = {"input": text, "max_output_tokens": limit, "stop": stop}
        body["text"] = schema and {"format": {"type": "json_schema", "name": "answer", "schema": schema}}
        return "/v1/responses", common | body | {"tools": tools or None, "tool_choice": required}
    common |= {"max_tokens": limit, "stop": stop}
    if protocol == "completions":
        return "/v1/completions", common | {"prompt": prompt, "guided_json": schema}
    tools = [{"type": "function", "function": each} for each in functions]
    body = {"messages": user(text), "tools": tools or None, "tool_choice": required}
    body["response_format"] = schema and {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return "/v1/chat/completions", common | body


def _given(body):
    return {name: value for name, value in body.items() if value is not None}
