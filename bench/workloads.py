"""What the comparison sends. No prompt repeats, except as a conversation grows."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from bench import agent
from bench.client import Chat, Message, user
from bench.mock.server import Behaviour
from bench.text import AGENT_MODEL, MODEL, Prose

SHORT = Behaviour(reply_tokens=32)
STREAM = Behaviour(reply_tokens=128, token_seconds=0.005)
_TEMPLATE_TOKENS = 30  # SmolLM2's default system prompt, and the markers


class Workload(Struct, frozen=True):
    title: str
    conversation: Callable[[Prose], list[Chat]]
    behaviour: Behaviour
    clients: int
    conversations: int  # in a round
    unit: Literal["request", "token"] = "request"
    model: str = MODEL

    def batch(self, prose: Prose, share: float) -> list[list[Chat]]:
        return [self.conversation(prose) for _ in range(max(1, round(self.conversations * share)))]


def short_chat(prose: Prose, reply_tokens: int = SHORT.reply_tokens, stream: bool = False, **fields: object) -> Chat:
    return Chat.of([user(prose.text(200 - _TEMPLATE_TOKENS))], reply_tokens, stream, **fields)


def _growing_chat(prose: Prose) -> list[Chat]:
    """17 new turns of 400 tokens, then 19, 21 and 23: on average 20 turns and 8,000 tokens."""
    turns = [{"role": "assistant" if at % 2 else "user", "content": prose.text(395)} for at in range(23)]
    return [Chat.of(turns[:length], SHORT.reply_tokens) for length in (17, 19, 21, 23)]


def _agent_chat(messages: list[Message], tools: list[Message]) -> Chat:
    chat = Chat.of(messages, None, True, model=AGENT_MODEL, tools=tools, max_tokens=2 * STREAM.reply_tokens)
    return replace(chat, expected=agent.agent_reply_to(messages[-1]["content"], STREAM.reply_tokens))


def _agent_run(prose: Prose) -> list[Chat]:
    """13 requests, from 8,000 tokens to 32,000. Each adds the last reply, and a result that makes it 2,000 tokens."""
    messages, chats = [agent.instructions(), user(prose.text(3000))], []
    for _ in range(13):
        chats.append(chat := _agent_chat(messages, agent.tools()))
        assert chat.expected
        messages = messages + agent.turn_of(chat.expected, prose.text(1950))
    return chats


def _stream(prose: Prose, **fields: object) -> list[Chat]:
    return [short_chat(prose, STREAM.reply_tokens, True, **fields)]


def _parsed_stream(prose: Prose) -> list[Chat]:
    return [_agent_chat([user(prose.text(50))], agent.tools()[:1])]


WORKLOADS = {
    "short-chat": Workload("a chat of 200 tokens", lambda prose: [short_chat(prose)], SHORT, 8, 400),
    "stream": Workload("32 streams of 128 tokens", _stream, STREAM, 32, 64, "token"),
    "growing-chat": Workload("a chat of 8,000 tokens", _growing_chat, SHORT, 8, 64),
    # With no small budget, the gateway reads its backend token by token even for an unstreamed reply.
    "unlimited-chat": Workload(
        "a short chat without max_tokens", lambda prose: [short_chat(prose, max_tokens=None)], SHORT, 8, 400
    ),
    "agent": Workload("an agent with 20 tools", _agent_run, STREAM, 8, 8, model=AGENT_MODEL),
    "stop-loops": Workload(
        "streams with stop_loops", lambda prose: _stream(prose, stop_loops=True), STREAM, 32, 64, "token"
    ),
    "parsed-stream": Workload("streams of reasoning and a call", _parsed_stream, STREAM, 32, 64, "token", AGENT_MODEL),
}
