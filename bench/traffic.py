"""Users of a fleet, for the routing benchmark. Time runs about 25 times faster than on real replicas."""

import math
import random
from collections.abc import Callable

from msgspec import Struct

from bench.client import Chat, Message, user
from bench.mock.server import Behaviour
from bench.text import Prose

REPLICAS = 8
USERS = 192  # with their pauses, about 8 requests run on each replica at a time
# The fleet's caches hold the live conversations about twice over, but no replica can hold them all.
REPLICA = Behaviour(reply_tokens=150, token_seconds=0.001, prefill_seconds=0.00001, cache_tokens=65_536)
_MEAN_PAUSE_SECONDS = 0.3
_MEAN_TURNS, _MOST_TURNS = 6, 20
_APPLICATIONS = 12


class Turn(Struct, frozen=True):
    pause: float  # before it
    chat: Chat


class Traffic:
    """The same seed gives every contender the same conversations."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._prose = Prose(f"traffic {seed}")
        self._brief = self._prose.text(30)
        self._long = [self._prose.text(2000) for _ in range(_APPLICATIONS)]

    def chat(self) -> list[Turn]:
        return self._conversation(self._brief, self._turns())

    def question_under_hot_prompt(self) -> list[Turn]:
        return self._conversation(self._long[0], 1)

    def chat_in_an_application(self) -> list[Turn]:
        popularity = [1 / rank for rank in range(1, _APPLICATIONS + 1)]
        return self._conversation(self._random.choices(self._long, popularity)[0], self._turns())

    def _turns(self) -> int:
        """Many conversations are short, and a few long."""
        return min(_MOST_TURNS, math.ceil(self._random.expovariate(1 / (_MEAN_TURNS - 0.5))))

    def _conversation(self, system: str, length: int) -> list[Turn]:
        messages: list[Message] = [{"role": "system", "content": system}]
        turns = []
        for _ in range(length):
            # Mostly a few lines, and now and then a pasted page.
            messages.append(user(self._prose.text(min(2000, self._random.lognormvariate(math.log(60), 1)))))
            chat = Chat.of(messages, REPLICA.reply_tokens, max_tokens=256)
            turns.append(Turn(self._random.expovariate(1 / _MEAN_PAUSE_SECONDS), chat))
            messages.append(chat.answer())
        return turns


PATTERNS: dict[str, tuple[str, Callable[[Traffic], list[Turn]]]] = {
    "chats": ("Multi-turn chats", Traffic.chat),
    "hot": ("Single questions under one system prompt of 2,000 tokens", Traffic.question_under_hot_prompt),
    "apps": ("Multi-turn chats under 12 system prompts of 2,000 tokens", Traffic.chat_in_an_application),
}
