"""Collects what is wrong with a configuration, so that all of it is shown at once, each with its line."""

import difflib
import re
from collections.abc import Iterable

import yaml

from gateway.types.errors import SetupError

_CLOSE_GUESS = 0.85  # a slip of a letter or two. At 0.8, `min_tokens` would pass for `max_tokens`
_MOST_SHOWN = 200


class Mistakes:
    """A place is a path such as `models[0].name`."""

    def __init__(self) -> None:
        self._found: list[tuple[str, str]] = []
        self._unread: set[str] = set()
        self._incomplete: set[str] = set()

    def __len__(self) -> int:
        return len(self._found)

    def add(self, place: str, problem: str, key: str | None = None) -> None:
        """Of a value that cannot be read, or of one `key` of the section at this place."""
        at = place if key is None else f"{place}.{key}".lstrip(".")
        self._unread.add(at)
        self._incomplete.add(at.rpartition(".")[0])
        self._found.append((at, f"{place or 'top level'}: {problem}"))

    def add_broken_rule(self, place: str, problem: str) -> None:
        """Unless it may only follow from a value that could not be read."""
        if self._unread.isdisjoint((place, place.rpartition(".")[0])) and place not in self._incomplete:
            self._found.append((place, f"{place or 'top level'}: {problem}"))

    def raise_any(self, content: bytes | None = None) -> None:
        """`content` is the file, if there is one."""
        if not self._found:
            return
        messages = [message for _, message in self._found[:_MOST_SHOWN]]
        if content and (root := yaml.compose(content, yaml.SafeLoader)):
            lines = [_line_of(root, f".{place}") for place, _ in self._found[:_MOST_SHOWN]]
            messages = [f"line {line}: {message}" for line, message in sorted(zip(lines, messages, strict=True))]
        count = f"{len(self)} mistakes" + (f", of which {_MOST_SHOWN} follow" if len(self) > _MOST_SHOWN else "")
        raise SetupError("\n  ".join([count, *messages]) if len(self) > 1 else messages[0])


def nearest(name: str, choices: Iterable[str]) -> str | None:
    """Only one that is close, or has the same letters."""
    name, choices = name.lower(), list(choices)
    swapped = (choice for choice in choices if len(choice) == len(name) and sorted(choice) == sorted(name))
    return next(iter(difflib.get_close_matches(name, choices, 1, _CLOSE_GUESS) or swapped), None)


def unknown_name(what: str, name: str, choices: list[str]) -> str:
    guess = nearest(name, choices)
    return f"unknown {what} `{name}`. " + (
        f"Did you mean `{guess}`?" if guess else f"Choose from: {', '.join(choices)}"
    )


def _line_of(node: yaml.Node, place: str) -> int:
    """For a key that is missing, the line of its section."""
    line: int = node.start_mark.line
    while True:
        steps = []
        if isinstance(node, yaml.MappingNode):
            steps = [(f".{key.value}", key, value) for key, value in node.value]
        elif isinstance(node, yaml.SequenceNode) and (index := re.match(r"\[(\d+)\]", place)):
            steps = [(index[0], item, item) for item in node.value[int(index[1]) :][:1]]
        if not (step := next((each for each in steps if f"{place}.".startswith((f"{each[0]}.", f"{each[0]}["))), None)):
            return line + 1
        place, line, node = place.removeprefix(step[0]), step[1].start_mark.line, step[2]
