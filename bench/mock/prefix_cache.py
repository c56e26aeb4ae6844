"""A replica's prefix cache, as vLLM keeps it: whole blocks, each known by all the tokens up to its end."""

from collections import OrderedDict

BLOCK_TOKENS = 16


class PrefixCache:
    def __init__(self, tokens: int) -> None:
        self._capacity = tokens // BLOCK_TOKENS
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def serve(self, prompt: list[int], reply: list[int]) -> int:
        """Gives how many of the prompt's tokens were cached, and keeps the prompt and the reply."""
        ids, chain, block = prompt + reply, [], 0
        for end in range(BLOCK_TOKENS, len(ids) + 1, BLOCK_TOKENS):
            block = hash((block, *ids[end - BLOCK_TOKENS : end]))
            chain.append(block)
        whole = len(prompt) // BLOCK_TOKENS
        hits = next((at for at in range(whole) if chain[at] not in self._blocks), whole)
        # A sequence is evicted from its end, since a block is of no use without those before it.
        for block in reversed(chain):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)
        return hits * BLOCK_TOKENS
