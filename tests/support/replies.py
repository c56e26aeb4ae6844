"""Reads chat replies, streamed or not, into one shape that can be compared."""

import re

from tests.support.process import stream_events


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": parameters}}


def error_of(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]


def in_both_modes(gateway, **body):
    """The reply's one choice, after checking that its stream adds up to the same."""
    response = gateway.post(**body)
    assert response.status_code == 200, response.text
    choice = response.json()["choices"][0]
    whole = _summary([choice["message"]], choice, response.json()["usage"])
    *chunks, totals, done = stream_events(gateway.post(stream=True, stream_options={"include_usage": True}, **body))
    assert done == "[DONE]"
    choices = [chunk["choices"][0] for chunk in chunks]
    assert _summary([choice["delta"] for choice in choices], choices[-1], totals["usage"]) == whole
    return whole


def _summary(deltas, last, usage):
    calls = []
    for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
        if "id" in call:
            calls.append([call["function"]["name"], ""])
        calls[call.get("index", -1)][1] += call["function"]["arguments"]
    return {
        "text": "".join(delta.get("content") or "" for delta in deltas),
        "reasoning": "".join(delta.get("reasoning_content", "") for delta in deltas),
        "calls": calls,
        "finish": last["finish_reason"],
        "truncation": last.get("truncation"),
        "usage": usage,
    }


def notices_of(response):
    """The header's value. A stream ends with it again, as a comment, if it has changed."""
    assert response.status_code == 200, response.text
    late = re.findall(r"^: x-gateway-notice: (.*)$", response.text, re.MULTILINE)
    return late[-1] if late else response.headers.get("x-gateway-notice", "")
