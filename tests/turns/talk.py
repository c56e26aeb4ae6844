"""A client that keeps a conversation, and knows what the model has seen and written in it."""

import json

import jinja2

from tests.support.process import stream_events, user
from tests.support.replies import tool

TOOLS = [tool("weigh", item={"type": "string"}, kg={"type": "number"}), tool("look", path={"type": "string"})]


class Talk:
    def __init__(self, gateway, opening="Hi", key=None, **parameters):
        self.gateway, self.messages, self.parameters = gateway, user(opening), parameters
        self.headers = {"authorization": f"Bearer {key}"} if key else {}
        self.seen = []  # the last prompt and its reply

    def body(self, **parameters):
        return {"model": "chat", "messages": self.messages, **self.parameters, **parameters}

    def ask(self, **parameters):
        """Adds the reply to the conversation, as an SDK would."""
        body = self.body(return_token_ids=True, **parameters)
        self.response = response = self.gateway.http.post("/v1/chat/completions", json=body, headers=self.headers)
        assert response.status_code == 200, response.text
        chunks = stream_events(response)[:-1] if body.get("stream") else [response.json()]
        choices = [chunk["choices"][0] for chunk in chunks]
        self.choice, self.prompt = choices[-1], chunks[0]["prompt_token_ids"]
        self.ids = [id_ for choice in choices for id_ in choice.get("token_ids", ())]
        self.extends = self.prompt[: len(self.seen)] == self.seen
        self.turns = response.headers.get("x-gateway-turns")
        self.seen = self.prompt + self.ids
        self.messages = [
            *self.messages,
            _message_of([choice.get("delta") or choice.get("message") for choice in choices]),
        ]
        return self.messages[-1]

    def go_on(self, **parameters):
        """Continues a cut reply, and joins the two."""
        parameters["unfinished_ids"] = self.choice["truncation"].get("unfinished_ids", [])
        more = self.ask(continue_final_message=True, add_generation_prompt=False, **parameters)
        *earlier, begun, _ = self.messages
        fields = {name: begun.get(name, "") + more.get(name, "") for name in ("content", "reasoning_content")}
        self.messages = [*earlier, begun | {name: text for name, text in fields.items() if text}]

    def answer(self, text="Go on."):
        """With a result for each call, or else as the user."""
        calls = self.messages[-1].get("tool_calls", ())
        results = [{"role": "tool", "tool_call_id": call["id"], "content": text} for call in calls]
        self.messages = self.messages + (results or user(text))
        return self


def _message_of(deltas):
    message, calls = {"role": "assistant", "content": ""}, []
    for delta in filter(None, deltas):
        for name in ("content", "reasoning_content"):
            if delta.get(name):
                message[name] = message.get(name, "") + delta[name]
        for call in delta.get("tool_calls", ()):
            if "id" in call:
                calls.append({"id": call["id"], "type": "function", "function": {**call["function"], "arguments": ""}})
            calls[call.get("index", -1)]["function"]["arguments"] += call["function"]["arguments"]
    for call in calls:  # clients parse them, and write them anew
        call["function"]["arguments"] = _respelt(call["function"]["arguments"])
    return message | {"tool_calls": calls} if calls else message


def _respelt(arguments):
    try:
        return json.dumps(json.loads(arguments), indent=1, sort_keys=True)
    except ValueError:
        return arguments


def oddly_split(engine, text, random=None):
    """The ids of a text as no encoder would give them: some of its tokens are spelt byte by byte."""
    ids, added = [], engine.tokenizer.get_added_tokens_decoder()
    for id_ in engine.encode(text):
        is_whole = id_ in added or (random and random.random() < 0.6)
        ids += [id_] if is_whole else map(engine.tokenizer.token_to_id, engine.tokenizer.id_to_token(id_))
    return ids


def written_by(template, message, **style):
    """What a model of an invented family writes for a message. `style` is how it spells JSON."""
    environment = jinja2.Environment()
    environment.filters["tojson"] = lambda value: json.dumps(value, **style)
    text = environment.from_string(template).render(messages=[{"role": "assistant", **message}])
    return text.partition("assistant\n")[2].removesuffix("<|fin|>")
