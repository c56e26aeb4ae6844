"""Tools, replies and scripts for the tests of replies that take several generations."""

import json

from tests.support.replies import tool
from tests.support.scripted import Script

NOTE, TICK = tool("note", text={"type": "string"}, count={"type": "integer"}), tool("tick")
STRICT = {"type": "function", "function": NOTE["function"] | {"strict": True}}
PLUMS = '{"text": "plums", "count": 3}'
HERMES = f'<tool_call>\n{{"name": "note", "arguments": {PLUMS}}}\n</tool_call>'
TEXT, COUNT = "<parameter=text>\nplums\n</parameter>\n", "<parameter=count>\n3\n</parameter>\n"
XML = f"<tool_call>\n<function=note>\n{TEXT}{COUNT}</function>\n</tool_call>"
THOUGHT = "<think>\nCount them.\n</think>\n\n"
JSON = {"response_format": {"type": "json_object"}}


def spelt(engine, text):
    return [id_ for character in text for id_ in engine.encode(character)]


def schema_of(body):
    tag = body.get("structured_outputs", {}).get("structural_tag")
    return json.loads(tag)["format"]["json_schema"] if tag else None


def behave(engine, free, answer='{"n": 3}', name="note"):
    """`free` is what the model writes with no grammar, by how its prompt ends. It ends its turn after anything else."""

    def script(body):
        prompt = engine.tokenizer.decode(body["prompt"], skip_special_tokens=False)
        if (schema := schema_of(body)) is None:
            return Script(next((text for ending, text in free.items() if prompt.endswith(ending)), ""))
        keys = list(schema.get("properties", ()))
        return Script(json.dumps({"name": name}) if keys == ["name"] else PLUMS if "text" in keys else answer)

    engine.script = script


def generations(engine, after="assistant\n"):
    """Of the first of `in_both_modes`'s requests: what stood in the reply before each, and whether it had a grammar."""
    bodies = engine.requests[: len(engine.requests) // 2]
    prompts = (engine.tokenizer.decode(body["prompt"], skip_special_tokens=False) for body in bodies)
    return [(prompt.partition(after)[2], bool(schema_of(body))) for prompt, body in zip(prompts, bodies, strict=True)]
