"""Gives a job the values of its alias's and its model's `defaults`, where its request set none.

A key of `Defaults` fills the field of the same name, in the job or in one of its `_PARTS`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import asdict, replace

from gateway.config.schema import Defaults
from gateway.types.job import Job, Texts

_BLANK = Job(model="", input=Texts([]), size=0)
_PARTS = ("settings", "sampling", "tool_choice")
# These are not simply filled in: they are merged, or reported as the configuration's, or hold for embeddings too.
RESOLVED_APART = (
    *("generation_config", "max_tokens", "reasoning_effort", "chat_template_kwargs"),
    *("input_type", "dimensions", "fail_on_notice"),
)
# The fields that a key fills, where they do not have its name.
_FIELDS: dict[str, Callable[[Any], dict[str, object]]] = {
    "stop": lambda stop: {"stop_strings": tuple(filter(None, [stop] if isinstance(stop, str) else stop))},
    "stop_token_ids": lambda ids: {"stop_token_ids": frozenset(ids)},
    "include_stop_str_in_output": lambda value: {"includes_stop": value},
    "skip_special_tokens": lambda value: {"skips_special_tokens": value},
    "include_reasoning": lambda value: {"includes_reasoning": value},
    "parallel_tool_calls": lambda value: {"parallel": value},
    "tool_choice": lambda mode: {"allowed": frozenset()} if mode == "none" else {"mode": mode},
    "response_format": lambda form: {"schema": form.schema},
    "structured_outputs": lambda form: asdict(form) | {"schema_parameter": "structured_outputs"},
}
# Names for one setting, of which only the nearest counts.
_SYNONYMS = {
    "stop_sequences": "stop",
    "truncation": "trim_history",
    "thinking": "include_reasoning",
    "structured_outputs": "response_format",
}


def with_defaults(job: Job, layers: Sequence[Defaults]) -> Job:
    """The first layer wins. A value that the request named stays, even a neutral one."""
    settled = {*RESOLVED_APART, *map(_SYNONYMS.get, job.given, job.given)}
    if job.sampling.is_constrained:
        settled.add("response_format")
    if isinstance(job.input, Texts) or not (job.input.tools or job.loaded_tools):
        settled.add("tool_choice")
    values: dict[str, object] = {}
    for layer in layers:
        for name, value in asdict(layer).items():
            if value is not None and (setting := _SYNONYMS.get(name, name)) not in settled:
                settled.add(setting)
                values |= _FIELDS[name](value) if name in _FIELDS else {name: value}
    if values.get("ignore_eos") and job.stop_loops is None:  # as in a request: it is to run to its limit
        values.setdefault("stop_loops", False)
    for field, value in values.items():
        job = _filled(job, field, value)
    return job


def _filled(job: Job, field: str, value: object) -> Job:
    """Unless the request has set the field in some other way."""
    if hasattr(job, field):
        return replace(job, **{field: value}) if getattr(job, field) == getattr(_BLANK, field) else job
    name = next(name for name in _PARTS if hasattr(getattr(job, name), field))
    part, blank = getattr(job, name), getattr(_BLANK, name)
    return (
        replace(job, **{name: replace(part, **{field: value})})
        if getattr(part, field) == getattr(blank, field)
        else job
    )
