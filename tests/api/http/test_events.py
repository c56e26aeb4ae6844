"""Events stay on one line for a client that splits lines as Python does."""

import json

import pytest
from huggingface_hub import InferenceClient

from tests.support.process import user
from tests.support.replies import tool

TEXT = "a\u2028b\u2029c\x85d é"
CALL = f'<tool_call>\n{{"name": "say", "arguments": {{"text": "{TEXT}"}}}}\n</tool_call>'


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": user("Hi"), "tools": [tool("say", text={"type": "string"})]}),
        ("/v1/chat/completions", {"messages": user("Hi"), "logprobs": True}),
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/messages", {"messages": user("Hi"), "max_tokens": 200}),
        ("/", {"inputs": "Hi", "parameters": {"adapter_id": "chat"}}),
    ],
)
def test_no_event_has_a_line_break_of_unicodes(gateway, engine, path, body):
    engine.say(TEXT + CALL, delay=0.001)
    lines = gateway.post(path, stream=True, **body).text.splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: ") and line != "data: [DONE]"]
    assert set(TEXT) <= set(json.dumps(events, ensure_ascii=False))


def test_hugging_faces_client_reads_them(gateway, engine):
    engine.say(TEXT, delay=0.001)
    client = InferenceClient(gateway.url, token="none")
    chunks = client.chat_completion(user("Hi"), model="chat", stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == TEXT
    assert "".join(client.text_generation("Hi", adapter_id="chat", stream=True)) == f"{TEXT}<|im_end|>"
