"""Reads a request's JSON into typed values, with errors that name the field."""

import codecs
import re
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self, TypeVar

import msgspec
from msgspec import Struct

from gateway.api.http.no_effect import Api
from gateway.api.http.unread import has_unread
from gateway.config.mistakes import nearest
from gateway.types.errors import ApiError, invalid, unsupported
from gateway.types.notice import FatalNotices, Notice

MAX_NESTING = 64
# The parser holds the GIL, and `[],` takes 20 times its size in memory.
_MAX_VALUES, _MAX_CONTAINERS = 2_000_000, 250_000
_SLICE_BYTES = 2**16
NOT_BRACKET_OR_COMMA = bytes(set(range(256)) - set(b"[{,"))
_NOT_BRACKET = NOT_BRACKET_OR_COMMA + b","
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[{,'))
T = TypeVar("T")
Json = dict[str, Any]
_FIELD_PROBLEM = re.compile(r"Object (missing required|contains unknown) field `(.*)`", re.DOTALL)
_WRONG_VALUE = re.compile(r"(Invalid (?:enum )?value) ")
_CHOICES = {  # for the two fields that other providers' clients most often fill otherwise
    "role": "system, developer, user, assistant, and in a chat tool",
    "tool_choice": "none, auto, required, or an object that names a function",
}


def decode(data: bytes | str) -> Any:
    if len(data) > 2 * _MAX_CONTAINERS:  # each has two brackets
        _require_few_values(data.encode() if isinstance(data, str) else data)
    try:
        return msgspec.json.decode(data)
    except RecursionError:
        raise _too_deep(None) from None
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        hint = r" (or it has half of a character, such as \ud83d)" if "truncated" in str(error) else ""
        raise invalid(None, f"The body is not valid JSON. {error}{hint}", "invalid_json") from None


def _require_few_values(data: bytes) -> None:
    """Counts the brackets and commas outside strings, in a few passes that are much quicker than parsing."""
    marks = data.translate(None, NOT_BRACKET_OR_COMMA)
    if len(marks) <= _MAX_CONTAINERS:  # even with those inside strings
        return
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    structure = b"".join(b"".join(parts) for parts in _outside_strings(marks))
    commas = structure.count(b",")
    if commas >= _MAX_VALUES or len(structure) - commas > _MAX_CONTAINERS:
        problem = f"The body has more than {_MAX_VALUES} values, or more than {_MAX_CONTAINERS} arrays and objects."
        raise invalid(None, problem, "too_many_values")


def _outside_strings(marks: bytes) -> Iterator[list[bytes]]:
    """In slices, since a list of all the parts could be as costly as the parse."""
    quotes = 0
    for start in range(0, len(marks), _SLICE_BYTES):
        parts = marks[start : start + _SLICE_BYTES].split(b'"')
        yield parts[quotes % 2 :: 2]
        quotes += len(parts) - 1


class Body(Struct, kw_only=True, forbid_unknown_fields=True, dict=True):
    """A request's body. A field that is null counts as absent."""

    api: ClassVar[Api]
    # Parameters that are accepted and not read. They have a notice, unless `NO_EFFECT` lists them.
    ignored: ClassVar[tuple[str, ...]] = ()
    ignores_unknown: ClassVar[bool] = False  # its protocol does, whatever `server.unknown_parameters` says
    # Parameters that would change the reply: the one value that does not, and why the others are refused.
    refused: ClassVar[dict[str, tuple[object, str]]] = {}

    fail_on_notice: FatalNotices | None = None

    @property
    def given(self) -> tuple[str, ...]:
        """The parameters that the client set. `defaults` leave those alone."""
        names: tuple[str, ...] = self.__dict__.get("given", ())
        return names

    @classmethod
    def parse(cls, body: bytes, notify: Callable[[Notice], None], ignores_unknown: bool = False) -> Self:
        return cls.read(decode(body.removeprefix(codecs.BOM_UTF8)), notify, ignores_unknown)

    @classmethod
    def read(cls, document: object, notify: Callable[[Notice], None], ignores_unknown: bool = False) -> Self:
        """An unknown parameter at the top is refused. Any other field that is not read has a notice."""
        if not isinstance(document, dict):
            raise invalid(None, "The body must be a JSON object.", "invalid_type")
        for name, (harmless, reason) in cls.refused.items():
            if document.pop(name, None) not in (None, [], harmless):
                raise unsupported(name, reason)
        fields = {name: value for name, value in document.items() if value is not None and name not in cls.ignored}
        if ignores_unknown:
            fields = {name: fields[name] for name in cls.__struct_encode_fields__ if name in fields}
        request = convert(fields, cls)
        request.__dict__["given"] = tuple(fields)
        if has_unread(document, cls, cls.api):
            notify("parameter_ignored")
        return request


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def convert(value: object, shape: type[T], place: str = "", *, strict: bool = True) -> T:
    try:
        return msgspec.convert(value, shape, strict=strict)
    except msgspec.ValidationError as error:
        raise _explained(str(error), shape, place) from None


def require_shallow(value: object, place: str) -> None:
    """For the values whose shape is the client's own: schemas, arguments and template variables."""
    try:
        text = msgspec.json.encode(value)
        if len(text.translate(None, _NOT_BRACKET)) <= MAX_NESTING:  # much quicker than the walk below
            return
    except RecursionError:
        raise _too_deep(place) from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        ]
        if not containers:
            return
        level = [inner for container in containers for inner in container]
    raise _too_deep(place)


def _too_deep(place: str | None) -> ApiError:
    return invalid(place, f"{'is' if place else 'The body is'} nested more than {MAX_NESTING} levels deep", "too_deep")


def _explained(message: str, shape: type, place: str) -> ApiError:
    problem, _, path = message.rpartition(" - at `$") if " - at `$" in message else (message, "", "")
    place += path.removesuffix("`")
    if not (match := _FIELD_PROBLEM.fullmatch(problem)):
        if not (value := _WRONG_VALUE.match(problem)):
            return invalid(place.lstrip(".") or None, problem[:300])
        choices = _CHOICES.get(place.rpartition(".")[2])
        quote = problem[value.end() : 300] + (f". Choose from: {choices}" if choices else "")
        return invalid(place.lstrip(".") or None, value[1], quote=quote)
    field = f"{place}.{match[2][:100]}".lstrip(".")
    if match[1] == "missing required":
        return invalid(field, "is required", "missing_required_parameter")
    guess = nearest(field, getattr(shape, "__struct_encode_fields__", ()))
    hint = f". Did you mean `{guess}`?" if guess else ""
    return invalid(field, f"is not a parameter that the gateway knows{hint}", "unknown_parameter")
