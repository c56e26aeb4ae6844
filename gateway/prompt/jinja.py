"""Jinja as transformers sets it up for chat templates, in a sandbox."""

import json
from collections.abc import Sized
from datetime import datetime
from math import prod
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes, pass_context
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from gateway.prompt.limit import TextMeter
from gateway.types.deadline import Deadline, require_thread
from gateway.types.errors import SetupError

_MAX_REPEATED, _MAX_POWER = 2**24, 2**16
_PLAIN = frozenset((str, int, bool, type(None), list, dict))
_OF_JINJA = frozenset(("_loop_vars", "_block_vars"))  # it adds these to calls
_OF_DICTS = frozenset(dir(dict))
# What the sandbox always allows. It looks into `format`, which can reach other attributes.
_OPEN_ATTRIBUTES = {
    LoopContext: frozenset(("first", "last", "index", "index0", "previtem", "nextitem")),
    str: frozenset(name for name in dir(str) if not name.startswith(("_", "format"))),
}


class Unquoted(str):
    """Text that `tojson` leaves as it is."""

    __slots__ = ()


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """One such step cannot be interrupted, so it must be small."""
        numbers = [abs(each) for each in (left, right) if isinstance(each, int)]
        size = prod(len(each) if isinstance(each, Sized) else 1 for each in (left, right)) * prod(numbers)
        if size > (_MAX_REPEATED if operator == "*" else _MAX_POWER) and (operator == "**" or len(numbers) < 2):
            raise TemplateError(f"the result of `{operator}` is too large")
        return super().call_binop(context, operator, left, right)

    def getattr(self, obj: Any, attribute: str) -> Any:
        # `message.role` is most of what a template does, and Jinja reaches it through a caught exception.
        if (kind := type(obj)) is dict and attribute not in _OF_DICTS:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _OPEN_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is Namespace and attribute[:1] != "_" and type(value := getattr(obj, attribute, obj)) in _PLAIN:
            return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is BuiltinMethodType and type(function.__self__) is str and kwargs.keys() <= _OF_JINJA:
            return function(*args)
        return super().call(context, function, *args, **kwargs)


@pass_context
def _tojson(
    context: Context,
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    if isinstance(value, Unquoted):
        return value
    if indent is not None:
        require_thread()
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    meter: TextMeter = context["_json_meter"]
    # Only indentation makes JSON much longer than it was in the request.
    text = meter.join([encoder.encode(value)] if indent is None else encoder.iterencode(value))
    guard: str = context["_guard"]
    return text.replace(json.dumps(guard)[1:-1], guard) if ensure_ascii else text


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def compile_template(source: str) -> tuple[Template, frozenset[str]]:
    """Also gives the names of the variables that it reads. Each round of a loop, and each macro, checks `_deadline`."""
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _tojson
    environment.filters["_check"] = Deadline.check
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        tree = environment.parse(source)
        variables = frozenset(node.name for node in tree.find_all(nodes.Name) if node.ctx == "load")
        for repeated in list(tree.find_all((nodes.For, nodes.Macro))):
            assert isinstance(repeated, nodes.For | nodes.Macro)
            check = nodes.ExprStmt(nodes.Filter(nodes.Name("_deadline", "load"), "_check", [], [], None, None))
            repeated.body.insert(0, check.set_lineno(repeated.lineno).set_environment(environment))
        template = environment.from_string(tree)
        template.globals = dict(template.globals)  # each rendering copies them, which is slow for a ChainMap
        return template, variables
    except TemplateSyntaxError as error:
        raise SetupError(f"chat template, line {error.lineno}: {error.message}") from None
