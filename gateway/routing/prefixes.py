"""What recent prompts have in common: a tree of their prefixes, each known by its hash. No I/O."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable
from itertools import accumulate

import msgspec
from msgspec import Struct

from gateway.types.conversation import Conversation, Message
from gateway.types.image import ImagePart, added_tokens

_TOKEN_BYTES = 4  # roughly
# In bytes. Each prefix is an eighth longer than the last, so a prompt has few.
_SHORTEST, _GROWTH = 512, 1.125
_MESSAGE_ENDS = 8  # so many more end where a message does, since the next turn begins with exactly those
_REMEMBERED = 50_000
_LEARNED_AT_ONCE = 8  # most of a prompt is never seen again, so the tree grows only along what comes back
_FORK_BRANCHES = 3  # one conversation makes fewer, even with an edited message
_DECAY = 1 - 1 / 4000  # a share is of about so many recent requests


class Affinity(Struct, frozen=True):
    """A prompt as routing sees it. Prompts in different namespaces share no prefix."""

    prefixes: tuple[bytes, ...]  # their hashes, from the shortest on
    size: int
    is_later_turn: bool = False

    @classmethod
    def of_chat(cls, chat: Conversation, namespace: str = "") -> "Affinity":
        messages = chat.messages
        parts = [msgspec.json.encode(chat.tools) if chat.tools else b"", *map(_bytes_of, messages)]
        question = next((at for at, message in enumerate(messages, 1) if message["role"] == "user"), len(messages))
        ends = list(accumulate(map(len, parts[: question + _MESSAGE_ENDS])))[question:]
        data = b"".join(parts)
        return cls(_hashes(data, ends, namespace), len(data), len(messages) > question)

    @classmethod
    def of_ids(cls, ids: list[int], namespace: str = "") -> "Affinity":
        data = array("I", ids).tobytes()
        return cls(_hashes(data, [min(len(data), _SHORTEST)], namespace), len(data))


def _bytes_of(message: Message) -> bytes:
    text = message["content"]
    if "images" not in message:
        return f"{message['role']}:{text}".encode()
    pieces, start = [f"{message['role']}:".encode()], 0
    for part in message["images"]:
        pieces += [text[start : part.offset].encode(), _image_bytes(part)]
        start = part.offset
    return b"".join([*pieces, text[start:].encode()])


def _image_bytes(part: ImagePart) -> bytes:
    """Made from the file, wherever it came from, and as long as a text of as many tokens."""
    assert part.image is not None
    return hashlib.shake_128(hashlib.sha256(part.image.data).digest()).digest(
        _TOKEN_BYTES * (1 + added_tokens([part.image]))
    )


def _hashes(data: bytes, ends: Iterable[int], namespace: str) -> tuple[bytes, ...]:
    lengths, length = set(ends), _SHORTEST
    while length <= len(data):
        lengths.add(length)
        length = int(length * _GROWTH)
    hasher, view, start, hashes = hashlib.sha256(f"{namespace}\0".encode()), memoryview(data), 0, []
    for end in sorted(lengths):
        hasher.update(view[start:end])
        hashes.append(hasher.digest()[:8])
        start = end
    return tuple(hashes)


class Node(Struct, gc=False):
    replica: bytes = b""  # where the last prompt with this prefix went
    overflow: tuple[bytes, ...] = ()  # of a fork: the replicas beyond its own that load has pushed its prompts to
    branches: int = 0  # the ways in which prompts have gone on from here
    largest: int = 0  # of the prompts with this prefix
    weight: float = 0
    weighed_at: int = 0

    @property
    def is_fork(self) -> bool:
        """Separate conversations share this prefix, and part after it."""
        return self.branches >= _FORK_BRANCHES


class PrefixTree:
    def __init__(self) -> None:
        self._nodes: OrderedDict[bytes, Node] = OrderedDict()  # from the least recently used on
        self._requests = 0

    def path(self, affinity: Affinity) -> list[Node]:
        """The nodes of the leading prefixes that have been seen before."""
        path = []
        for prefix in affinity.prefixes:
            if (node := self._nodes.get(prefix)) is None:
                break
            self._nodes.move_to_end(prefix)
            path.append(node)
        return path

    def share(self, node: Node) -> float:
        """The part of recent requests that had this prefix."""
        return self._weight(node) * (1 - _DECAY) / (1 - _DECAY**self._requests)

    def add(self, affinity: Affinity, path: list[Node], replica: bytes) -> None:
        self._requests += 1
        new = {prefix: Node() for prefix in affinity.prefixes[len(path) :][:_LEARNED_AT_ONCE]}
        # A prompt that ends before the next prefix does is a conversation's next turn only if it is the largest yet.
        if path and (new or affinity.size <= path[-1].largest):
            path[-1].branches += 1
        for prefix, node in new.items():
            self._nodes[prefix] = node
            self._nodes.move_to_end(prefix)  # it may have outlived a shorter one
        while len(self._nodes) > _REMEMBERED:
            self._nodes.popitem(last=False)
        for node in (*path, *new.values()):
            node.replica, node.largest = replica, max(node.largest, affinity.size)
            node.weight, node.weighed_at = self._weight(node) + 1, self._requests

    def _weight(self, node: Node) -> float:
        return node.weight * _DECAY ** (self._requests - node.weighed_at)
