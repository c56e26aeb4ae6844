"""Reads a configuration file, with errors that name the place and the fix."""

import difflib
import os
import re
import unicodedata
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml
from msgspec import inspect
from msgspec.structs import replace

from gateway.config.schema import Config, ModelConfig, TlsConfig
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


def read_config(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None


def parse(document: Any, section: type[T]) -> T:
    try:
        # Not strict, because a variable's value is always a string.
        return msgspec.convert(_clean(document, inspect.type_info(section), ""), section, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        if "matching regex" in problem and "key_sha256" in place:
            problem = "must be 64 hexadecimal digits, as `printf %s KEY | sha256sum` prints"
        elif "matching regex" in problem:
            problem = "must be printable ASCII, not empty, with no space or newline at either end"
        elif problem.startswith("Expected `object") and problem.endswith("got `str`"):
            problem += ". Write `key: value`, with a space after the colon"
        raise SetupError(f"{place.strip('.`')}: {problem}" if place else problem) from None
    except RecursionError:
        raise SetupError("it is nested too deeply, or refers to itself") from None


def with_all_paths_from(folder: Path, config: Config) -> Config:
    if tls := config.server.tls:
        tls = TlsConfig(cert_file=path_from(folder, tls.cert_file), key_file=path_from(folder, tls.key_file))
    return replace(
        config,
        server=replace(config.server, tls=tls),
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


def _clean(value: Any, expected: inspect.Type | None, place: str) -> Any:
    """Fills in variables, drops keys left empty, and offers the nearest name for a misspelt one."""
    if isinstance(expected, inspect.UnionType):
        expected = expected.types[0]
    if isinstance(value, str):
        value = _filled_in(value, place, is_typed=not isinstance(expected, inspect.AnyType))
        if isinstance(expected, inspect.LiteralType) and value not in expected.values:
            raise unknown_name("value", value, [str(choice) for choice in expected.values], place)
    elif isinstance(value, list):
        item = expected.item_type if isinstance(expected, inspect.VarTupleType) else _inside(expected)
        return [_clean(each, item, f"{place}[{index}]") for index, each in enumerate(value)]
    elif isinstance(value, dict):
        if not isinstance(expected, inspect.StructType):
            return {key: _clean(each, _inside(expected), f"{place}.{key}") for key, each in value.items()}
        fields = {field.name: field.type for field in expected.fields}
        for key in value:
            if key not in fields:
                raise unknown_name("key", str(key), list(fields), place)
        return {
            key: _clean([] if each is None else each, fields[key], f"{place}.{key}".lstrip("."))
            for key, each in value.items()
            if each is not None or _is_optional_list(fields[key])
        }
    return value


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


def _filled_in(text: str, place: str, *, is_typed: bool) -> Any:
    rest = _VARIABLE.sub(" ", text)
    if found := (_OTHER_VARIABLE if _SECRET_PLACE.search(place) else _WITH_DEFAULT).search(rest):
        name = found[1] if found[1].isupper() else "NAME"  # anything else may be part of a secret
        raise SetupError(f"{place}: this form of variable is not filled in. Write ${{{name}}}")
    filled = _VARIABLE.sub(lambda match: _variable(match, place), text)
    if is_typed or not _VARIABLE.fullmatch(text):
        return filled
    # No schema says what the value is, so it is what it would be if it were written here.
    with suppress(yaml.YAMLError, ValueError):
        if isinstance(value := yaml.safe_load(filled), bool):
            return value
    with suppress(msgspec.DecodeError, ValueError):
        return msgspec.json.decode(filled)
    return filled


def _variable(match: re.Match[str], place: str) -> str:
    escaped, name = match.groups()
    if escaped:
        return match[0][1:]
    if name not in os.environ:
        raise SetupError(f"{place}: the environment variable {name} is not set")
    return os.environ[name]


def unknown_name(what: str, name: str, choices: list[str], place: str) -> SetupError:
    nearest = difflib.get_close_matches(name.lower(), choices, n=1)
    hint = f"Did you mean `{nearest[0]}`?" if nearest else f"Choose from: {', '.join(choices)}"
    return SetupError(f"{place or 'top level'}: unknown {what} `{name}`. {hint}")
