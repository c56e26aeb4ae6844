"""Runs the parser on a text, for the invented families."""

from functools import cache
from itertools import pairwise

from gateway.formats.parse_options import ParseOptions
from gateway.formats.parser import ReplyParser
from gateway.formats.probe import tools_for
from gateway.types.update import CallArguments, CallStart, Reasoning, Text
from tests.formats.families import CALLS, find, source


@cache
def family(shape):
    return find(source(CALLS[shape]))


def parse(form, text, cuts=(), was_cut=False):
    text = form.syntax.alphabet.encode(text)
    parser, edges = ReplyParser(form), sorted({0, len(text), *(cut % (len(text) + 1) for cut in cuts)})
    parts = [part for start, end in pairwise(edges) if not parser.done for part in parser.feed(text[start:end])]
    parts += [] if parser.done else parser.finish("", was_cut=was_cut)

    def joined(kind, index=None):
        return "".join(p.text for p in parts if isinstance(p, kind) and getattr(p, "index", None) == index)

    calls = [(part.name, joined(CallArguments, part.index)) for part in parts if isinstance(part, CallStart)]
    return joined(Reasoning), joined(Text), calls, parser.section


def form_for(found, calls):
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools_for(calls)}
    return ParseOptions(syntax=found.syntax, may_reason=True, tools=schemas)
