"""What TGI's grammars can enforce, and the form in which they take a schema. It has outlines-core 0.1.26."""

import json
import math
import re
import string
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

from gateway.backends.base import Refusal
from gateway.backends.keywords import ignored_keyword, lost_in_pasting
from gateway.grammar.schemas import BOUNDS, children, regex_of, resolve, subschemas
from gateway.model.vocabulary import Vocabulary
from gateway.types.generation import Sampling, Schema

# TGI compiles a new grammar while every request on the server waits, and writes out each repeat that a bound allows.
_MAX_REPEATS, _MAX_PATTERN_CHARACTERS = 32, 1000
# What its regular expressions surely have: no anchors, flags, lazy repeats, nested classes or Unicode properties.
_ESCAPE = r"\\[dDwWsSnrt\W]"
_CLASS = rf"\[(?:{_ESCAPE}|(?!&&|--|~~|\|\|)[^][\\])++\]"
_PLAIN_REGEX = re.compile(
    rf"(?:{_ESCAPE}|{_CLASS}|\(\?:|\((?!\?)|(?:[*+?]|{{\d+,?\d*}})(?![*+?{{])|[^][\\^$(*+?{{}}])*+"
)
_DEFINITIONS = ("$defs", "definitions")
_GIVES_A_TYPE = ("type", "properties", "enum", "const", "$ref", "anyOf", "oneOf", "allOf")
_NO_CHARACTER = re.compile(r"\(\?:|\{[\d,]*\}|[()|*+?]")
_NEVER_REPEATED = re.compile(r"\{0+(?:,0+)?\}")
_KEYWORDS_OF_TYPE = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("minLength", "maxLength", "pattern", "format"),
}
# Its own allows a year of any length, and no offset.
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_DATE_TIME = (
    rf"[0-9]{{4}}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])T{_CLOCK}:[0-5][0-9](\.[0-9]{{1,6}})?(Z|[+-]{_CLOCK})"
)


def grammar_refusal(sampling: Sampling, vocabulary: Vocabulary) -> Refusal | None:
    """TGI does not check a pattern, and one that it cannot compile fails every request in the batch."""
    if sampling.schema is not None:
        return _schema_refusal(sampling.schema) or _token_refusal(
            "schema", _rare_characters(sampling.schema), vocabulary
        )
    if not (regex := regex_of(sampling)):
        return None
    if len(regex) > _MAX_PATTERN_CHARACTERS:
        return Refusal("regex", f"tgi stalls while it compiles more than {_MAX_PATTERN_CHARACTERS} characters")
    if sampling.regex and (refusal := _regex_refusal(regex)):
        return refusal
    if _may_write_nothing(regex):
        return Refusal("regex", "tgi fails on a pattern that is empty, or has a part that can match no character")
    return _token_refusal("regex", regex, vocabulary)


def for_tgi(schema: Schema) -> Schema:
    """The same schema, in a form that its grammar reads rightly."""
    written = _with_plain_references(schema)
    for part in subschemas(written):  # which goes on into what each step has put there
        _spell_out_values(part)
        if isinstance(part.get("type"), list):
            _split_types(part, is_root=part is written)
        if part.get("format") == "date-time" and "pattern" not in part:
            part["pattern"] = _DATE_TIME
        # It is pasted between the quotes with no brackets, and loses its anchors only if it has both.
        if "pattern" in part:
            part["pattern"] = f"^({_unanchored(part['pattern'])})$"
        if isinstance(part.get("properties"), dict):  # the names are pasted too
            part["properties"] = {_escaped(name): value for name, value in part["properties"].items()}
            if isinstance(part.get("required"), list):
                part["required"] = list(map(_escaped, part["required"]))
    return written


def _with_plain_references(schema: Schema) -> Schema:
    """A copy whose every `$ref` is a number in `$defs`. TGI reads no escape in one, and rewriting moves its target."""

    def copy_of(part: Schema | None) -> Schema:
        copy: Schema = json.loads(json.dumps(part or {}))  # in which no part stands in two places
        for each in subschemas(copy):
            for keyword in _DEFINITIONS:
                each.pop(keyword, None)
            if isinstance(each.get("$ref"), str):
                each["$ref"] = f"#/$defs/{numbers[each['$ref']]}"
        return copy

    numbers = {pointer: str(number) for number, pointer in enumerate(sorted(_references_in_order(schema)))}
    definitions = {number: copy_of(resolve(schema, pointer)) for pointer, number in numbers.items()}
    return copy_of(schema) | ({"$defs": definitions} if definitions else {})


def _spell_out_values(part: Schema) -> None:
    """It takes no object or array in an `enum` or a `const`, so each becomes a schema that allows only that value."""

    def only(value: object) -> Schema:
        if isinstance(value, dict):
            properties = {name: {"const": each} for name, each in value.items()}
            return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
        if isinstance(value, list):
            items = {"prefixItems": [{"const": each} for each in value]} if value else {"maxItems": 0}
            return {"type": "array", **items}
        return {"const": value}

    values = _values(part)
    if any(isinstance(value, dict | list) for value in values):
        part.clear()
        part["anyOf"] = list(map(only, values))


def _values(part: Schema) -> list[object]:
    values = [part["const"]] if "const" in part else part.get("enum")
    return values if isinstance(values, list) else []


def _rare_characters(schema: Schema) -> str:
    """Those beyond ASCII that it makes the model write. The check `grammar` finds a model that cannot write JSON."""
    literals = [(list(_named(part)), _values(part), part.get("pattern")) for part in subschemas(schema)]
    return re.sub("[ -~]+", "", json.dumps(literals, ensure_ascii=False))


def _named(part: Schema) -> Schema:
    properties = part.get("properties")
    return properties if isinstance(properties, dict) else {}


def _token_refusal(parameter: str, text: str, vocabulary: Vocabulary) -> Refusal | None:
    characters = set(text) - {" "}
    if characters and characters - set(vocabulary.decode(vocabulary.encode(" ".join(characters)))):
        return Refusal(parameter, "tgi fails on a character for which the model has no token")
    return None


def is_narrowed(schema: Schema | None) -> bool:
    """Whether it allows a value that TGI cannot write. Its strings have no escape but for a quote and a backslash."""

    def has_free_text(part: Schema) -> bool:
        if not part.keys().isdisjoint(("enum", "const", "pattern", "format")):
            return False
        types = _types(part)
        is_open_object = "object" in types and "properties" not in part
        return "string" in types or is_open_object or ("array" in types and not any(children(part)))

    return any(map(has_free_text, subschemas(schema)))


def _types(part: Schema) -> list[object]:
    given = part.get("type")
    return given if isinstance(given, list) else [given]


def _split_types(part: Schema, is_root: bool) -> None:
    """It refuses a list as `type`, or beside `properties` ignores it."""
    types = part.pop("type")
    if is_root:  # which must have `properties`
        part["type"] = "object"
    elif part.keys().isdisjoint(("enum", "const", "$ref", "anyOf", "oneOf")):
        moved = {each: {key: part.pop(key) for key in keys if key in part} for each, keys in _KEYWORDS_OF_TYPE.items()}
        part["anyOf"] = [{"type": each, **moved.get(each, {})} for each in types]


def _escaped(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)[1:-1]


def _unanchored(pattern: str) -> str:
    return pattern.removeprefix("^").removesuffix("$")


def _may_write_nothing(regex: str) -> bool:
    classes = (each for each in re.findall(rf"\\.|{_CLASS}", regex, re.DOTALL) if each[0] == "[")
    if not all(_matches_a_character(each) for each in classes):
        return True
    return bool(_NEVER_REPEATED.search(regex)) or not _NO_CHARACTER.sub("", regex)


def _matches_a_character(character_class: str) -> bool:
    try:  # TGI's \w, \d and \s are ASCII's
        return bool(re.search(character_class, f"{string.printable}é字{character_class}", re.ASCII))
    except re.error:
        return False


def _regex_refusal(regex: str) -> Refusal | None:
    if not _PLAIN_REGEX.fullmatch(regex):
        return Refusal("regex", "tgi takes no anchors, flags, lazy repeats or Unicode classes in a pattern")
    if _pattern_repeats(regex) > _MAX_REPEATS:
        return Refusal("regex", f"tgi stalls while it compiles a pattern whose counts add up to over {_MAX_REPEATS}")
    return None


def _schema_refusal(schema: Schema) -> Refusal | None:
    if not schema.get("properties") or "anyOf" in schema or _values(schema):
        return Refusal("schema", "tgi's grammar needs one object with named `properties` at the top")
    try:
        references = _references_in_order(schema)
    except CycleError:
        return Refusal("schema", "tgi's grammar is a regular expression, and cannot follow a recursive `$ref`")
    if not all(pointer.startswith("#/") and resolve(schema, pointer) for pointer in references):
        return Refusal("schema", "tgi's grammar follows only a `$ref` that is a path to a schema, such as #/$defs/name")
    if any(map(_allows_any_value, subschemas(schema))):
        # Its alternatives for "any value" lack their brackets, so the reply may end after one of them.
        return Refusal("schema", "tgi's grammar needs a `type` for every value")
    if _repeats(schema, references) > _MAX_REPEATS:
        return Refusal(
            "schema",
            "tgi stalls while it compiles large bounds: `minLength`, `maxLength`, `minItems`, `maxItems` and the "
            f"counts in a `pattern` may add up to {_MAX_REPEATS} repeats, and nested ones multiply",
        )
    return ignored_keyword(schema, "tgi", _ignored)


def _allows_any_value(part: Schema) -> bool:
    lists = (part.get(keyword) for keyword in ("anyOf", "oneOf", "prefixItems"))
    listed = (each for held in lists if isinstance(held, list) for each in held)
    inner = (part.get("items"), *_named(part).values(), *listed)
    return part.keys().isdisjoint(_GIVES_A_TYPE) or any(each is True for each in inner)


def _ignored(part: Schema) -> Iterator[str]:
    yield from (*BOUNDS, *lost_in_pasting(part))
    if "properties" not in part and part.get("additionalProperties") is False:
        yield "additionalProperties"
    if not _PLAIN_REGEX.fullmatch(_unanchored(str(part.get("pattern", "")))):
        yield "pattern"
    if not _values(part):
        yield "enum"


def _references_in_order(root: Schema) -> list[str]:
    """Each `$ref` after those that its target uses. Raises CycleError if one is recursive."""

    def references(pointer: str) -> set[str]:
        target = resolve(root, pointer) or {}
        used = {key: value for key, value in target.items() if key not in _DEFINITIONS}
        return {part["$ref"] for part in subschemas(used) if isinstance(part.get("$ref"), str)}

    pointers = {part["$ref"] for part in subschemas(root) if isinstance(part.get("$ref"), str)}
    return list(TopologicalSorter({pointer: references(pointer) for pointer in pointers}).static_order())


def _repeats(root: Schema, references: list[str]) -> int:
    """How many characters and values the schema's bounds add to its regular expression."""
    targets: dict[str, tuple[int, int]] = {}

    def measure(part: Schema) -> tuple[int, int]:
        """The number of values that the part has, and the repeats within it."""
        inner = [measure(child) for keyword, child in children(part) if keyword not in _DEFINITIONS]
        if isinstance(part.get("$ref"), str):
            inner.append(targets[part["$ref"]])
        values, repeats = max(1, sum(each for each, _ in inner)), sum(each for _, each in inner)
        items = max(1, _largest(part, "minItems", "maxItems"))
        characters = _largest(part, "minLength", "maxLength") + _pattern_repeats(str(part.get("pattern", "")))
        return values, items * repeats + (items - 1) * values + characters

    for pointer in references:
        targets[pointer] = measure(resolve(root, pointer) or {})
    return measure(root)[1]


def _largest(part: Schema, *keywords: str) -> int:
    return max((int(bound) for bound in map(part.get, keywords) if isinstance(bound, int | float)), default=0)


def _pattern_repeats(pattern: str) -> int:
    counts = [max(1, int(count)) for count in re.findall(r"(\d{1,18}),?\}", pattern)]
    return math.prod(counts) if "){" in pattern and sum(counts) <= _MAX_REPEATS else sum(counts)
