"""Chooses the schemas that an engine enforces for a job, and refuses one that no grammar can enforce."""

from msgspec import Struct
from msgspec.structs import replace

from gateway.formats.grammar import NO_ARGUMENTS, arguments_schema, name_schema
from gateway.grammar.relaxing import Relaxation, beyond_every_grammar, relaxed
from gateway.grammar.schemas import for_guidance, guidance_source
from gateway.grammar.trial import first_problem
from gateway.types.errors import invalid
from gateway.types.generation import Constraint, Schema, TextConstraint
from gateway.types.job import ResolvedJob


class Grammars(Struct, frozen=True):
    answer: Constraint | None = None
    arguments: dict[str, Schema] = {}  # of the tools whose calls must follow their schema
    unchecked: frozenset[str] = frozenset()  # of those: only a call that replaces a forbidden one must
    name: Schema | None = None  # under which a model that must call says which tool
    has_unenforced_tools: bool = False
    is_relaxed: bool = False

    def relaxed(self, relaxation: Relaxation) -> "Grammars":
        answer = relaxed(self.answer, relaxation) if isinstance(self.answer, dict) else self.answer
        arguments = {name: relaxed(schema, relaxation) for name, schema in self.arguments.items()}
        if answer == self.answer and arguments == self.arguments:
            return self
        return replace(self, answer=answer, arguments=arguments, is_relaxed=True)

    @property
    def schemas(self) -> list[tuple[Constraint, bool]]:
        """Each that an engine may get, and whether it is the answer's."""
        for_calls = [schema for schema in (self.name, *self.arguments.values()) if schema and schema != NO_ARGUMENTS]
        return [*((schema, False) for schema in for_calls), *([] if self.answer is None else [(self.answer, True)])]


def grammars_for(job: ResolvedJob) -> Grammars:
    if not (job.needs_grammar or job.tools):
        return Grammars()
    answer, choice, tools = job.sampling.constraint, job.tool_choice, job.tools
    if isinstance(answer, TextConstraint):
        if tools:
            raise invalid(job.schema_parameter, "only a JSON schema can be combined with `tools`")
        if problem := first_problem([guidance_source(job.sampling)]):
            raise invalid(job.schema_parameter, "no grammar can enforce it", quote=problem[1])
        return Grammars(answer)
    if not job.needs_grammar:
        strict = [name for name in job.callable_tools if tools[name]["function"].get("strict")]
        arguments = {name: arguments_schema(job.schema_of(name)) for name in strict}
        grammars = Grammars(None, arguments).relaxed(beyond_every_grammar)
        is_refused = bool(strict and first_problem(list(map(for_guidance, grammars.arguments.values()))))
        grammars = Grammars(has_unenforced_tools=True) if is_refused else grammars
        return _with_replacements(grammars, job) if len(job.callable_tools) < len(tools) else grammars

    arguments = {name: arguments_schema(job.schema_of(name)) for name in job.callable_tools}
    grammars = Grammars(answer, arguments).relaxed(beyond_every_grammar)
    parts = [(grammars.answer, job.schema_parameter, "")] if isinstance(grammars.answer, dict) else []
    parts += [(schema, "tools", f"the parameters of {name}: ") for name, schema in grammars.arguments.items()]
    if parts and (problem := first_problem([for_guidance(schema) for schema, _, _ in parts])):
        _, parameter, what = parts[problem[0]]
        raise invalid(parameter, "no grammar can enforce this schema", "invalid_json_schema", what + problem[1])
    if choice.mode == "auto":
        return grammars
    return replace(grammars, answer=None, name=_name_among(arguments))


def _with_replacements(grammars: Grammars, job: ResolvedJob) -> Grammars:
    """With what it takes to call an allowed tool, should the model begin to call another."""
    names = [name for name in job.callable_tools if name not in grammars.arguments]
    schemas = {name: relaxed(arguments_schema(job.schema_of(name)), beyond_every_grammar) for name in names}
    if schemas and first_problem(list(map(for_guidance, schemas.values()))):
        schemas = {name: {"type": "object"} for name in names}
    arguments = grammars.arguments | schemas
    return replace(grammars, arguments=arguments, unchecked=frozenset(names), name=_name_among(arguments))


def _name_among(arguments: dict[str, Schema]) -> Schema | None:
    """A tool with no arguments has its name written, or there would be nothing for the model to do."""
    return None if len(arguments) == 1 and NO_ARGUMENTS not in arguments.values() else name_schema(arguments)
