"""Compiles schemas in a child process, since a compilation can crash or exhaust memory.

A few bytes, such as a long chain of `$ref` or a huge `maxItems`, can overflow llguidance's stack or take gigabytes.
What compiles within these limits is safe to hand to an engine. The child runs this file, so it imports nothing of ours.
"""

import hashlib
import json
import resource
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from cachetools import LRUCache, cached

_CPU_SECONDS, _MEMORY_BYTES, _STACK_BYTES = 2, 2**28, 2**21
_TOO_COSTLY = (
    f"compiling it takes more than {_CPU_SECONDS} s or {_MEMORY_BYTES >> 20} MB, or nests too deeply. "
    "Look for a large `maxItems` or `minItems`, or a long chain of `$ref`"
)


def first_problem(sources: list[dict[str, Any] | tuple[str, str]]) -> tuple[int, str] | None:
    """The index of the first that no grammar can enforce, and why. Each is a schema, or a kind and a text."""
    return _try_in_child(json.dumps(sources).encode())


@cached(LRUCache(1024), key=lambda schemas: hashlib.sha256(schemas).digest(), condition=threading.Condition())
def _try_in_child(schemas: bytes) -> tuple[int, str] | None:
    # -P, or this folder's modules would hide the libraries of the same names.
    child = subprocess.run([sys.executable, "-P", __file__], input=schemas, capture_output=True)
    if child.returncode > 0 or not child.stdout:
        raise RuntimeError("the process that tries grammars did not run")
    *passed, last = child.stdout.decode().splitlines()
    if last == "done":
        return None
    return (len(passed), _TOO_COSTLY) if last == "next" else (len(passed) - 1, json.loads(last))


def _try_here() -> None:
    from llguidance import LLMatcher, grammar_from

    def compile_each() -> None:
        for source in json.load(sys.stdin):
            print("next", flush=True)
            try:
                is_schema = isinstance(source, dict)
                grammar = LLMatcher.grammar_from_json_schema(source) if is_schema else grammar_from(*source)
                problem = LLMatcher.validate_grammar(grammar)
            except ValueError as error:
                problem = str(error)
            if problem:
                return print(json.dumps(problem[:500]))
        return print("done")

    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: _CPU_SECONDS, resource.RLIMIT_DATA: _MEMORY_BYTES}
    for kind, limit in limits.items():
        with suppress(ValueError):  # a tighter limit is in force already
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=compile_each).start()


if __name__ == "__main__":
    _try_here()
