"""Tells whether a reply gave the client a control token, a marker or a call that the model's format did not explain."""

import io
import re
from collections.abc import Collection, Sequence

from gateway.formats.parse_options import HeldCall
from gateway.prompt.prompter import Prompter
from gateway.types.update import CallArguments, Part, Reasoning, Text

_JSON_CALL = re.compile(r"""name["']\s*:\s*["']([\w./:-]{1,256})["']\s*,\s*["'](?:arguments|parameters|args)["']""")


class MarkerWatch:
    """It looks once, when a generation ends, so that a token costs it next to nothing."""

    def __init__(self, prompter: Prompter, tools: Collection[str], *, is_chat: bool) -> None:
        self._prompter, self._tools, self._is_chat = prompter, tools, is_chat
        self._answer, self._others = io.StringIO(), io.StringIO()

    def add(self, part: Part | HeldCall) -> None:
        if isinstance(part, Text):
            self._answer.write(part.text)
        elif isinstance(part, Reasoning | CallArguments):
            self._others.write(part.text)
        elif isinstance(part, HeldCall):
            self._others.write(part.arguments)

    def has_found(self, ids: Sequence[int], *, is_plain: bool) -> bool:
        """`ids` lack the end token. A plain reply is all their text, and need not have been added."""
        vocabulary, found = self._prompter.vocabulary, self._prompter.format
        if vocabulary.unknown_id is not None and vocabulary.unknown_id in ids:
            return True
        if not self._is_chat or found is None:  # the caller writes the template, and knows its markers
            return False
        written, controls = vocabulary.decode(ids), self._prompter.markers.ids
        answer = written if is_plain else self._answer.getvalue()
        delivered = answer + self._others.getvalue()
        for id_ in vocabulary.added.keys() & ids:
            if (token := vocabulary.added[id_]) in controls and token not in found.kept_markers:
                spelt = written.count(token) - ids.count(id_)  # in ordinary tokens, which are text
                if delivered.count(token) > spelt:
                    return True
        if not controls.keys() >= set(filter(answer.__contains__, found.tags)):
            return True
        return bool(self._tools) and any(name in self._tools for name in _JSON_CALL.findall(answer))
