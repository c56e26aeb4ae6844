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
    *("input_type", "fail_on_notice"),
)
_RENAMED: dict[str, tuple[str, Callable[[Any], object]]] = {
    "stop": ("stop_strings", lambda stop: tuple(filter(None, [stop] if isinstance(stop, str) else stop))),
    "stop_token_ids": ("stop_token_ids", frozenset),
    "include_stop_str_in_output": ("includes_stop", bool),
    "skip_special_tokens": ("skips_special_tokens", bool),
    "parallel_tool_calls": ("parallel", bool),
    "response_format": ("schema", lambda response_format: response_format.schema),
}
# What other protocols call a setting.
_SYNONYMS = {"stop_sequences": "stop", "truncation": "trim_history"}


def with_defaults(job: Job, layers: Sequence[Defaults]) -> Job:
    """The first layer wins. A value that the request named stays, even a neutral one."""
    values = {name: value for layer in layers[::-1] for name, value in asdict(layer).items() if value is not None}
    for name in (*RESOLVED_APART, *job.given, *map(_SYNONYMS.get, job.given, job.given)):
        values.pop(name, None)
    if job.sampling.is_constrained:
        values.pop("response_format", None)
    if values.get("ignore_eos") and job.stop_loops is None:  # as in a request: it is to run to its limit
        values.setdefault("stop_loops", False)
    for name, value in values.items():
        field, translate = _RENAMED.get(name, (name, None))
        job = _filled(job, field, translate(value) if translate else value)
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
