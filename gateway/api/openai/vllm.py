"""The parameters that vLLM adds to OpenAI's."""

import hashlib
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from gateway.api.http.parsing import Json, without_nulls
from gateway.api.http.unread import ReadIf, where
from gateway.api.protocol import GenerationBody
from gateway.api.shapes import read_schema
from gateway.types.errors import invalid, unsupported
from gateway.types.job import Job, Texts
from gateway.types.settings import Priority

_Text = Annotated[str, Meta(min_length=1)]
_Choice = Annotated[list[_Text], Meta(min_length=1)]
_NO_BUDGET = -1
_GUIDED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")


class _StructuredOutputs(Struct, forbid_unknown_fields=True):
    read_if: ClassVar[ReadIf] = {"disable_any_whitespace": where("disable_any_whitespace", False)}

    json: str | Json | None = None
    json_object: bool | None = None
    regex: _Text | None = None
    choice: _Choice | None = None
    grammar: _Text | None = None
    disable_any_whitespace: bool | None = None  # the gateway always bounds whitespace
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None
    structural_tag: str | None = None


class VllmParameters(GenerationBody, kw_only=True):
    min_tokens: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    ignore_eos: bool = False
    stop_token_ids: Annotated[tuple[int, ...], Meta(max_length=128)] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = False  # not vLLM's default: the client gets what the model wrote
    include_reasoning: bool = True
    thinking_token_budget: Annotated[int, Meta(ge=_NO_BUDGET, le=2**63 - 1)] = _NO_BUDGET
    priority: Priority | None = None
    cache_salt: _Text | None = None
    structured_outputs: _StructuredOutputs | None = None
    guided_json: str | Json | None = None
    guided_regex: _Text | None = None
    guided_choice: _Choice | None = None
    guided_grammar: _Text | None = None

    def extend(self, job: Job) -> Job:
        """The job with these parameters."""
        if job.max_tokens and self.min_tokens > job.max_tokens:
            raise invalid("min_tokens", f"is more than the limit of {job.max_tokens} tokens")
        parameter, constraint = self._constraint(job)
        sampling = replace(
            job.sampling,
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
            stop_token_ids=frozenset(self.stop_token_ids),
            # `vllm serve` takes only some characters, and the salt is a secret that no engine needs to see.
            cache_salt=self.cache_salt and hashlib.sha256(self.cache_salt.encode()).hexdigest(),
            **constraint,
        )
        return replace(
            self._with_reasoning(job),
            sampling=sampling,
            includes_stop=self.include_stop_str_in_output,
            skips_special_tokens=self.skip_special_tokens,
            stop_loops=False if self.ignore_eos and job.stop_loops is None else job.stop_loops,
            priority=self.priority,
            given=self.given,
            schema_parameter=parameter,
        )

    def _with_reasoning(self, job: Job) -> Job:
        budget = None if self.thinking_token_budget == _NO_BUDGET else self.thinking_token_budget
        if budget is None and self.include_reasoning:
            return job
        if isinstance(job.input, Texts):
            name = "include_reasoning" if budget is None else "thinking_token_budget"
            raise unsupported(name, "the gateway looks for reasoning only in the reply to a conversation")
        if job.max_reasoning_tokens is None:
            job = replace(job, max_reasoning_tokens=budget)
        elif budget not in (None, job.max_reasoning_tokens):
            job = replace(job, notices=(*job.notices, "parameter_ignored"))
        return replace(job, includes_reasoning=self.include_reasoning)

    def _constraint(self, job: Job) -> tuple[str, dict[str, Any]]:
        """The parameter that constrains the answer, and the field of Sampling that it sets."""
        given = without_nulls({name: getattr(self, name) for name in _GUIDED})
        if self.structured_outputs:
            fields = without_nulls(asdict(self.structured_outputs))
            fields.pop("disable_any_whitespace", None)
            given |= {f"structured_outputs.{name}": value for name, value in fields.items() if value is not False}
        if not given:
            return job.schema_parameter, {}
        parameter, *others = [*given, *[job.schema_parameter] * (job.sampling.schema is not None)]
        kinds = {name: name.removeprefix("guided_").removeprefix("structured_outputs.") for name in given}
        for name, kind in kinds.items():
            if kind not in ("json", "json_object", "regex", "choice", "grammar"):
                raise unsupported(name, "the gateway takes `json`, `json_object`, `regex`, `choice` or `grammar`")
        if others:
            raise invalid(parameter, f"cannot be used together with `{others[0]}`")
        kind, value = kinds[parameter], given[parameter]
        if kind in ("json", "json_object"):
            return parameter, {"schema": read_schema(value, parameter) if kind == "json" else {"type": "object"}}
        return parameter, {kind: tuple(value) if kind == "choice" else value}
