"""Tells whether a reply gave the client a control token, a marker or a call that the model's format did not explain."""

import re
from collections.abc import Collection, Sequence

from gateway.formats.parse_options import HeldCall
from gateway.output.parts import Parts
from gateway.prompt.prompter import Prompter
from gateway.types.job import JobOptions, Texts
from gateway.types.update import CallArguments, Reasoning

_JSON_CALL = re.compile(r"""name["']\s*:\s*["']([\w./:-]{1,256})["']\s*,\s*["'](?:arguments|parameters|args)["']""")


def has_unexplained_marker(
    prompter: Prompter, job: JobOptions, tools: Collection[str], ids: Sequence[int], parts: Parts
) -> bool:
    """Of a generation that has ended. `tools` are those that the parser knew, and `ids` lack the end token."""
    vocabulary, found = prompter.vocabulary, prompter.format
    if vocabulary.unknown_id is not None and vocabulary.unknown_id in ids:
        return True
    if isinstance(job.input, Texts) or found is None:  # the caller writes the template, and knows its markers
        return False
    answer, controls = parts.answer, prompter.markers.ids
    if added := vocabulary.added.keys() & ids:
        written, delivered = vocabulary.decode(ids), answer + _beside_answer(parts)
        for id_ in added:
            if (token := vocabulary.added[id_]) in controls and token not in found.kept_markers:
                spelt = written.count(token) - ids.count(id_)  # in ordinary tokens, which are text
                if delivered.count(token) > spelt:
                    return True
    if not controls.keys() >= set(filter(answer.__contains__, found.tags)):
        return True
    if job.tool_choice.allowed == frozenset():  # the parser knows no tool, and the prompt may not show them
        return not job.sampling.is_constrained and bool(_JSON_CALL.search(answer))
    return bool(tools) and any(name in tools for name in _JSON_CALL.findall(answer))


def _beside_answer(parts: Parts) -> str:
    others = (part for part in parts.written if isinstance(part, Reasoning | CallArguments | HeldCall))
    return "".join(part.arguments if isinstance(part, HeldCall) else part.text for part in others)
