"""Runs in vLLM's environment. Prints where its `repetition_detection` would end each generation, as JSON."""

import json

from vllm.sampling_params import RepetitionDetectionParams
from vllm.v1.core.sched.utils import check_sequence_repetition

from bench.loops.corpus import HELD_OUT, TUNING, generations

# It has no defaults. Each is the shortest pattern, the longest, and how often it must occur.
_SETTINGS = ((1, 20, 3), (1, 20, 10), (1, 128, 4), (8, 128, 2), (8, 128, 3), (16, 128, 3))


def stop_of(ids: list[int], settings: RepetitionDetectionParams) -> int | None:
    """vLLM's scheduler asks after every token."""
    return next((count for count in range(1, len(ids) + 1) if check_sequence_repetition(ids[:count], settings)), None)


if __name__ == "__main__":
    stops = {}
    for shortest, longest, count in _SETTINGS:
        settings = RepetitionDetectionParams(min_pattern_size=shortest, max_pattern_size=longest, min_count=count)
        name = f"vLLM, {shortest} to {longest} tokens {count} times"
        stops[name] = {each.name: stop_of(each.ids, settings) for each in generations(*TUNING, HELD_OUT)}
    print(json.dumps(stops))
