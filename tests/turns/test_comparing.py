"""Anthropic's `diagnostics` and OpenAI's `comparison_response_id`, through their SDKs."""

import anthropic
import pytest

from tests.support.process import user

LONGER = [*user("Hi"), {"role": "assistant", "content": "Done."}, *user("And?")]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"messages": LONGER}, None),
        ({"messages": user("Ho")}, "messages_changed"),
        ({"system": "Be long."}, "system_changed"),
        ({"tools": [{"name": "look", "input_schema": {"type": "object"}}]}, "tools_changed"),
        ({"model": "other"}, "model_changed"),
        ({"diagnostics": {"previous_message_id": "msg_none"}}, "previous_message_not_found"),
        ({"extra_headers": {"Authorization": "Bearer bob-0123456789abcdef"}}, "previous_message_not_found"),
    ],
)
def test_a_message_says_what_changed(qwen, change, reason):
    qwen.engine.say("Done.")
    client = anthropic.Anthropic(base_url=qwen.gateway.url, api_key="ann-0123456789abcdef", max_retries=0)
    request = {"model": "chat", "max_tokens": 9, "system": "Be brief.", "messages": user("Hi")}
    first = client.messages.create(**request, diagnostics={"previous_message_id": None})
    request |= {"diagnostics": {"previous_message_id": first.id}} | change
    with client.messages.stream(**request) as events:
        replies = [events.get_final_message(), client.messages.create(**request)]
    for reply in replies:
        miss = reply.diagnostics and reply.diagnostics.cache_miss_reason
        assert (miss and miss.type) == reason
        if reason and reason.endswith("changed"):
            assert 0 < miss.cache_missed_input_tokens <= first.usage.input_tokens


@pytest.mark.parametrize(
    ("change", "kind", "reason"),
    [
        ({"input": LONGER}, "cache_hit", None),
        ({"input": "Ho"}, "cache_miss", "input_changed"),
        ({"tools": [{"type": "function", "name": "look"}]}, "cache_miss", "tools_changed"),
        ({"reasoning": {"effort": "none"}}, "cache_miss", "reasoning_effort_changed"),
        ({"prompt_cache_options": {"comparison_response_id": "resp_none"}}, "comparison_response_not_found", None),
        ({"extra_body": {"exact_turns": False}}, "unavailable", None),
    ],
)
def test_a_response_says_what_changed(qwen, change, kind, reason):
    qwen.engine.say("Done.")
    request = {"model": "chat", "input": "Hi", "store": False}
    first = qwen.gateway.client.responses.create(**request)
    request |= {"prompt_cache_options": {"comparison_response_id": first.id}} | change
    found = qwen.gateway.client.responses.create(**request).prompt_cache_diagnostics
    assert (found.type, getattr(found, "reason", None)) == (kind, reason)
