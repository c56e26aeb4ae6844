"""For each protocol, a request that has every kind of part."""

from tests.api.fields import SCHEMA
from tests.support.vision import as_url, picture

RED = as_url(picture())
FUNCTION = {"name": "look", "description": "Looks.", "parameters": {"type": "object"}}


def text(kind="text"):
    return {"type": kind, "text": "So."}


CHAT = {
    "model": "chat",
    "messages": [
        {"role": "system", "content": [text()]},
        {"role": "user", "content": [text(), {"type": "image_url", "image_url": {"url": RED}}]},
        {
            "role": "assistant",
            "content": [text()],
            "reasoning_content": "Hm.",
            "tool_calls": [{"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}],
        },
        {"role": "tool", "tool_call_id": "a", "content": [text()]},
    ],
    "tools": [{"type": "function", "function": FUNCTION}, {"type": "function", "function": {"name": "plum"}}],
}
RESPONSES = {
    "model": "chat",
    "input": [
        {"role": "user", "content": [text("input_text"), {"type": "input_image", "image_url": RED, "detail": "auto"}]},
        {"type": "reasoning", "id": "r", "summary": [], "content": [text("reasoning_text")]},
        {"type": "message", "role": "assistant", "content": [text("output_text")]},
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [text("input_text")]},
        {"type": "message", "role": "assistant", "content": "So."},
        {"type": "tool_search_call", "call_id": "b", "arguments": {}},
        {"type": "tool_search_output", "call_id": "b", "tools": [{"type": "function", **FUNCTION, "name": "found"}]},
    ],
    "tools": [
        {"type": "function", "strict": False, **FUNCTION},
        {"type": "custom", "name": "plum"},
        {"type": "tool_search", "execution": "client"},
        {"type": "namespace", "name": "box", "description": "A box.", "tools": [{"type": "function", "name": "lid"}]},
    ],
}
_IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": RED.partition(",")[2]}}
MESSAGES = {
    "model": "chat",
    "max_tokens": 600,
    "system": [text()],
    "messages": [
        {"role": "user", "content": [text(), _IMAGE]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": "unsigned"},
                text(),
                {"type": "tool_use", "id": "a", "name": "look", "input": {}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [text()]}]},
    ],
    "tools": [{"name": "look", "input_schema": {"type": "object"}}, {"name": "plum", "input_schema": SCHEMA}],
}
COMPLETION = {"model": "chat", "prompt": "Hi"}
TGI = {"inputs": "One two three four", "parameters": {"do_sample": True, "details": True}}
RERANK = {"model": "rerank", "query": "Which fruit?", "documents": [{"text": "A red ripe fruit."}, "A stone."]}
