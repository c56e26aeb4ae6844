"""What the page is given: `return_token_strs` on chat."""

import re
from itertools import accumulate

import pytest

from gateway.pipeline.origins import PromptText
from gateway.types.conversation import Conversation
from tests.support.folders import TEMPLATES, load_prompter, model_folder
from tests.support.process import stream_events, user
from tests.support.replies import tool

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("page")]
# Each is also a word of some template, or a part of one, or of another of them.
AWKWARD = ["a", "user", "assistant", "You", "system", "model", "Yes, a", "你好", "n"]


def conversation_of(texts):
    roles = ["system", *["user", "assistant"] * len(texts)]
    return Conversation([{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)])


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_users_tokens_are_those_that_stand_where_the_template_puts_the_messages(tmp_path, template):
    prompter = load_prompter(model_folder(tmp_path, "byte-level", template))
    vocabulary = prompter.vocabulary
    marked = prompter.from_conversation(conversation_of([f"Zq{at}z" for at in range(6)]))
    # There a role's name stands between two control tokens, just as a message does.
    awkward = [text for text in AWKWARD if not ("gpt-oss" in template and text in ("user", "assistant", "system"))]
    for first in range(len(awkward)):
        texts = (awkward * 2)[first : first + 6]
        parts = re.split(r"Zq(\d)z", vocabulary.decode(marked.ids))
        is_users = [at % 2 for at, part in enumerate(parts) for _ in (texts[int(part)] if at % 2 else part).encode()]
        prompt = prompter.from_conversation(conversation := conversation_of(texts))
        ends = list(accumulate(len(vocabulary.bytes_of(id_)) for id_ in prompt.ids))
        assert ends[-1] == len(is_users)
        expected = ["user" if any(is_users[a:b]) else "template" for a, b in zip([0, *ends], ends, strict=False)]
        text = PromptText(prompt.ids, vocabulary.joined_texts(prompt.ids), prompter)
        assert text.origins(prompt, conversation, "") == expected, texts


def spelt(tokenized, origin):
    pairs = zip(tokenized["joined_texts"], tokenized["origins"], strict=True)
    return "".join(text or "" for text, each in pairs if each == origin)


def test_a_stream_and_a_body_list_the_ids_of_each_choice_and_keep_characters_whole(site, engine):
    engine.say("好 so", delay=0.02)
    body = site.gateway.post(return_token_strs=True, return_token_ids=True, n=2).json()
    assert body["tokenized_prompt"]["tokens"] == body["prompt_token_ids"] == engine.requests[-1]["prompt"]
    *chunks, _ = stream_events(site.gateway.post(return_token_strs=True, n=2, stream=True))
    assert [each["tokenized_prompt"] for each in chunks if "tokenized_prompt" in each] == [body["tokenized_prompt"]]
    for whole in body["choices"]:
        assert whole["tokenized"]["tokens"] == whole["token_ids"]
        own = [each["choices"][0] for each in chunks if each["choices"][0]["index"] == whole["index"]]
        parts = [each["tokenized"] for each in own if "tokenized" in each]
        assert "".join(spelt(part, "model") for part in parts) == "好 so<|im_end|>"
        assert [id_ for part in parts for id_ in part["tokens"]] == whole["token_ids"]


def test_tools_calls_and_results_are_the_users_and_a_forced_opening_is_the_gateways(site, engine):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": '{"path": "here"}'}}
    result = {"role": "tool", "tool_call_id": "a", "content": "rain"}
    messages = [*user("Will it rain"), {"role": "assistant", "tool_calls": [call]}, result]
    engine.say('{"path": "x"}')
    tools = [tool("look", path={"type": "string"})]
    reply = site.gateway.post(
        model="pair", messages=messages, tools=tools, tool_choice="required", return_token_strs=True
    )
    prompt = reply.json()["tokenized_prompt"]
    assert re.fullmatch(r'.*"look".*"path".*Will it rainlookhererain', spelt(prompt, "user"), re.DOTALL)
    assert spelt(prompt, "gateway") == '<tool_call>\n{"name": "look", "arguments":'


def test_the_block_that_skips_reasoning_is_the_gateways(site, engine):
    settings = {"chat_template_kwargs": {"opens": True}, "max_reasoning_tokens": 0}
    reply = site.gateway.post(return_token_strs=True, **settings).json()
    assert spelt(reply["tokenized_prompt"], "gateway").strip() == "></think>"  # one token has both "><"


def test_thousands_of_turns_are_each_found(site, engine):
    messages = conversation_of([f"Turn {at % 7}" for at in range(4000)]).messages
    prompt = site.gateway.post(messages=messages, return_token_strs=True).json()["tokenized_prompt"]
    assert spelt(prompt, "user") == "".join(message["content"] for message in messages)
