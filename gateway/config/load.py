"""Reads a configuration file, with errors that name the place and the fix."""

import os
import re
import unicodedata
from collections.abc import Hashable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec
import yaml
from msgspec import inspect, structs
from msgspec.structs import replace

from gateway.config.litellm import advice_for, is_litellms
from gateway.config.mistakes import Mistakes, nearest, unknown_name
from gateway.config.schema import NOT_DEFAULTS, Config, Defaults, ModelConfig, TlsConfig
from gateway.types.errors import SetupError

T = TypeVar("T")
_VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)\}")
# How shells, LiteLLM, Windows, Kubernetes and template engines name a variable.
_OTHER_VARIABLE = re.compile(
    r"(?:\$[{(]+\s*(?:env[:.])?|^\$(?:env:)?(?=\w+$)|\$(?=[A-Z_]{3}[A-Z0-9_]*$)|^os\.environ\W+|^env:|^%(?=\w+%$)|^\{\{\W*)"
    r"([A-Za-z_][A-Za-z0-9_]*)"
)
_WITH_DEFAULT = re.compile(r"\$\{([A-Za-z_]\w*):?[-=?+]")
_SECRET_PLACE = re.compile(r"(^|\.)(key|api_key|hf_token)(\[\d+\])?$")
# Text from a web page or a word processor has these. They look like a space or like nothing, but not to YAML.
_INVISIBLE = r"[\u00a0\u1680\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]"
# In a value without quotes: anywhere but between two words. Or a curly quote, where only a straight one quotes.
_LOOKALIKE = re.compile(rf"(?<![^\s:]){_INVISIBLE}|(?<=^-){_INVISIBLE}|{_INVISIBLE}(?![^\s#])|^[\u201c\u201e\u2018]")
# The year comes first, since 01/02/2027 has two readings.
_TIME = re.compile(
    r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:(?:T|\s+)(\d\d?):(\d\d)(?::(\d\d)(?:\.\d*)?)?)?"
    r"\s*(?:Z|UTC|GMT|([-+])(\d\d?):?(\d\d)?)?",
    re.IGNORECASE | re.ASCII,
)


def read_config(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None


def parse(document: Any, section: type[T]) -> T:
    value = read_section(document, section, mistakes := Mistakes())
    mistakes.raise_any()
    return value


def read_section(document: Any, section: type[T], mistakes: Mistakes) -> T:
    """With mistakes, it gives what could be read, which is only good for finding more of them."""
    try:
        return cast(T, _section(document, section, "", mistakes))
    except RecursionError:
        raise SetupError("it is nested too deeply, or refers to itself") from None


def with_all_paths_from(folder: Path, config: Config) -> Config:
    if tls := config.server.tls:
        tls = TlsConfig(cert_file=path_from(folder, tls.cert_file), key_file=path_from(folder, tls.key_file))
    return replace(
        config,
        server=replace(config.server, tls=tls),
        quota_file=config.quota_file and path_from(folder, config.quota_file),
        capture=replace(config.capture, path=path_from(folder, config.capture.path)),
        keys=tuple(replace(key, key_file=key.key_file and path_from(folder, key.key_file)) for key in config.keys),
        models=tuple(with_paths_from(folder, model) for model in config.models),
    )


def path_from(folder: Path, value: str) -> str:
    return os.path.normpath(folder / os.path.expanduser(value))


def with_paths_from(folder: Path, model: ModelConfig) -> ModelConfig:
    def path(value: str | None) -> str | None:
        return value and path_from(folder, value)

    def path_or_hub_id(value: str | None) -> str | None:
        is_path = value and (value.startswith((".", "/", "~")) or (folder / value).exists())
        return path(value) if is_path else value

    adapters = model.adapters
    if any(backend.in_process for backend in model.backends):  # otherwise the paths are the servers' own
        adapters = tuple(replace(adapter, path=path_or_hub_id(adapter.path)) for adapter in adapters)
    return replace(
        model,
        adapters=adapters,
        model=path_or_hub_id(model.model),
        tokenizer=path_or_hub_id(model.tokenizer),
        chat_template="chatml" if model.chat_template == "chatml" else path(model.chat_template),
        pins=path(model.pins),
        backends=tuple(
            replace(backend, model=path_or_hub_id(backend.model))
            if backend.in_process
            else replace(backend, ca_file=path(backend.ca_file))
            for backend in model.backends
        ),
    )


class _Loader(yaml.SafeLoader):
    """Refuses what PyYAML silently misreads: a character that only looks like syntax, and a key given twice."""

    def scan_plain(self) -> yaml.ScalarToken:
        start, line = self.pointer, self.line + 1
        token: yaml.ScalarToken = super().scan_plain()
        source = self.buffer[start : token.end_mark.pointer]
        if found := _LOOKALIKE.search(source):
            line += source.count("\n", 0, found.start())
            what = f"a {unicodedata.name(found[0]).lower()} (U+{ord(found[0]):04X})"
            fix = "Type a straight quote" if "quotation" in what else "Delete it or type an ordinary space"
            raise SetupError(f"line {line}: YAML reads {what} as text. {fix}. If it is meant, put the value in quotes")
        return token

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# A date stays text, so that a wrong one is a mistake in its own place, and the rest of the file is still read.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


class _JoiningLoader(_Loader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        joined: dict[object, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            name = key.value if isinstance(key, yaml.ScalarNode) else key
            if name in joined and type(first := joined[name][1]) is type(value) is not yaml.ScalarNode:
                value = type(value)(value.tag, [*first.value, *value.value], value.start_mark, value.end_mark)
            joined[name] = key, value
        return super().construct_mapping(yaml.MappingNode(node.tag, list(joined.values())), deep)


def read_yaml(content: bytes, *, joins_repeats: bool = False) -> dict[str, Any]:
    """`joins_repeats`: a key that is given twice has both its lists or mappings, or else its last value."""
    try:
        document = yaml.load(content, _JoiningLoader if joins_repeats else _Loader)
    except yaml.MarkedYAMLError as error:
        # Not str(error): that quotes the line, which may hold a key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise SetupError(f"line {line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise SetupError(f"not YAML in UTF-8: {str(error).splitlines()[0]}") from None
    if not isinstance(document, dict):
        raise SetupError("expected a mapping with a `models` list")
    return document


def _section(given: Any, section: type, place: str, mistakes: Mistakes) -> Any:
    """Reads each key by itself, so that one mistake hides no other."""
    fields, values, before = _fields(section), {}, len(mistakes)
    if not isinstance(given, dict):
        _converted(given, section, place, mistakes)
        return _unchecked(section, {})
    meant = set(given)
    for key, value in given.items():
        if key not in fields and is_litellms(str(key)):
            for advice in advice_for(place, key, value):
                mistakes.add(*advice)
        elif section is Defaults and key in NOT_DEFAULTS:
            why = "It changes the shape of the reply, which a client must expect and not every protocol can carry"
            mistakes.add(place, f"only a request can set `{key}`. {why}", key)
        elif key not in fields:
            mistakes.add(place, unknown_name("key", str(key), list(fields)), str(key))
            meant.add(nearest(str(key), fields))
        elif value is not None or _is_optional_list(fields[key][1]):
            (hint, expected, _), inner, count = fields[key], f"{place}.{key}".lstrip("."), len(mistakes)
            value = _clean([] if value is None else value, expected, inner, mistakes)
            if len(mistakes) == count:
                value = _converted(value, hint, inner, mistakes)
            if value is not None:
                values[key] = tuple(value) if isinstance(value, list) else value
    for key, (_, _, is_required) in fields.items():
        if is_required and given.get(key) is None and (key in given or key not in meant):
            mistakes.add(place, f"missing required field `{key}`", key)
    is_whole, draft = len(mistakes) == before, _unchecked(section, values)
    try:
        checked = section(**structs.asdict(draft))
    except ValueError as error:  # from the rules between its keys. At the top level, each names its own place
        for problem in error.args:
            mistakes.add_broken_rule(*(problem.split(": ", 1) if section is Config else (place, problem)))
        return draft
    return checked if is_whole else draft


@cache
def _fields(section: type) -> dict[str, tuple[Any, inspect.Type, bool]]:
    """Each key's annotation, its type, and whether it is required."""
    return {
        field.name: (field.type, inspect.type_info(field.type), field.required) for field in structs.fields(section)
    }


def _unchecked(section: type, values: dict[str, Any]) -> Any:
    """The section without its rules. A required key that could not be read is empty."""
    empty = {key: "" for key, (_, _, is_required) in _fields(section).items() if is_required}
    return _without_rules(section)(**empty | values)


@cache
def _without_rules(section: type) -> type:
    return type(section.__name__, (section,), {"__post_init__": lambda _: None})


def _converted(value: Any, hint: Any, place: str, mistakes: Mistakes) -> Any:
    """None for a mistake."""
    try:
        return msgspec.convert(value, hint, strict=False)  # not strict, because a variable's value is always a string
    except msgspec.ValidationError as error:
        problem, _, inner = str(error).replace("`key` in ", "").partition(" - at `$")
    if "matching regex" in problem and "key_sha256" in place:
        problem = "must be 64 hexadecimal digits, as `printf %s KEY | sha256sum` prints"
    elif "matching regex" in problem:
        problem = "must be printable ASCII, not empty, with no space or newline at either end"
    elif problem.startswith("Expected `object") and problem.endswith("got `str`"):
        problem += ". Write `key: value`, with a space after the colon"
    mistakes.add(place + inner.removesuffix("`"), problem)
    return None


def _clean(value: Any, expected: inspect.Type | None, place: str, mistakes: Mistakes) -> Any:
    """Fills in variables, and reads the sections inside. None for a mistake that is not inside a section."""
    if isinstance(expected, inspect.UnionType):
        expected = expected.types[0]
    if isinstance(expected, inspect.StructType):
        return _section(value, expected.cls, place, mistakes)
    before = len(mistakes)
    if isinstance(value, list):
        item = expected.item_type if isinstance(expected, inspect.VarTupleType) else _inside(expected)
        value = [_clean(each, item, f"{place}[{index}]", mistakes) for index, each in enumerate(value)]
        if isinstance(item, inspect.StructType):
            return value
    elif isinstance(value, dict):
        value = {key: _clean(each, _inside(expected), f"{place}.{key}", mistakes) for key, each in value.items()}
    else:
        try:
            return _scalar(value, expected, place)
        except SetupError as error:
            mistakes.add(place, str(error))
    return value if len(mistakes) == before else None


def _scalar(value: Any, expected: inspect.Type | None, place: str) -> Any:
    if isinstance(value, str):
        value = _filled_in(value, place, is_typed=not isinstance(expected, inspect.AnyType))
        if isinstance(expected, inspect.LiteralType) and value not in expected.values:
            raise SetupError(unknown_name("value", value, [str(choice) for choice in expected.values]))
    return _time_of(value) if isinstance(expected, inspect.DateTimeType) else value


def _inside(expected: inspect.Type | None) -> inspect.Type | None:
    if isinstance(expected, inspect.DictType):
        return expected.value_type
    return expected if isinstance(expected, inspect.AnyType) else None


def _is_optional_list(expected: inspect.Type) -> bool:
    """To leave such a list out means "all". To comment out its last line must not."""
    kinds = [type(each) for each in expected.types] if isinstance(expected, inspect.UnionType) else []
    return kinds == [inspect.VarTupleType, inspect.NoneType]


def unfilled_variable(secret: str) -> str | None:
    """The variable that this text seems to name. As a key, anyone could guess it."""
    found = _OTHER_VARIABLE.search(secret)
    return found[1] if found else None


def _time_of(value: object) -> datetime:
    """In UTC. A date alone lasts to its end."""
    with suppress(ValueError, OverflowError):
        if found := _TIME.fullmatch(str(value).strip()):
            clock = found.groups("0")[3:6] if found[4] else (23, 59, 59)
            text = "{}-{:0>2}-{:0>2}T{:0>2}:{}:{:0>2}".format(*found.groups()[:3], *clock)
            offset = f"{found[7] or '+'}{found[8] or '':0>2}:{found[9] or '00'}"
            return datetime.fromisoformat(text + offset).astimezone(UTC)
    raise SetupError("must be a date such as 2027-03-31, or a time such as 2027-03-31 18:00. Both are in UTC")


def _filled_in(text: str, place: str, *, is_typed: bool) -> Any:
    rest = _VARIABLE.sub(" ", text)
    if found := (_OTHER_VARIABLE if _SECRET_PLACE.search(place) else _WITH_DEFAULT).search(rest):
        name = found[1] if found[1].isupper() else "NAME"  # anything else may be part of a secret
        raise SetupError(f"this form of variable is not filled in. Write ${{{name}}}")
    filled = _VARIABLE.sub(_variable, text)
    if is_typed or not _VARIABLE.fullmatch(text):
        return filled
    # No schema says what the value is, so it is what it would be if it were written here.
    with suppress(yaml.YAMLError, ValueError):
        if isinstance(value := yaml.safe_load(filled), bool):
            return value
    with suppress(msgspec.DecodeError, ValueError):
        return msgspec.json.decode(filled)
    return filled


def _variable(match: re.Match[str]) -> str:
    escaped, name = match.groups()
    if escaped:
        return match[0][1:]
    if name not in os.environ:
        raise SetupError(f"the environment variable {name} is not set")
    return os.environ[name]
