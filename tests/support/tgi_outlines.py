"""Runs with outlines-core 0.1.26, which TGI pins and ours cannot be installed beside. A line of JSON in, one out."""

import json
import sys
from functools import cache

import interegular
from outlines_core.fsm import regex as fsm
from outlines_core.fsm.json_schema import build_regex_from_schema
from tokenizers import Tokenizer


@cache
class Vocabulary:
    """The tokens of up to two characters. They can spell all that the others can, and are indexed much sooner."""

    def __init__(self, path):
        self._tokenizer = Tokenizer.from_file(path)
        self.vocabulary = {piece: id_ for piece, id_ in self._tokenizer.get_vocab().items() if len(piece) <= 2}
        self.special_tokens, self.eos_token_id = set(), self._tokenizer.get_vocab_size()

    def convert_token_to_string(self, piece):
        return self._tokenizer.decoder.decode([piece])


def index(regex, tokenizer_path):
    """The steps of RegexGuide.from_regex, which the shard calls, without its import of torch."""
    by_byte = fsm.make_byte_level_fsm(interegular.parse_pattern(regex).to_fsm().reduce(), keep_utf8=True)
    fsm.create_fsm_index_tokenizer(fsm.make_deterministic_fsm(by_byte)[0], Vocabulary(tokenizer_path))


def to_regex(schema):
    return build_regex_from_schema(json.dumps(schema))


if __name__ == "__main__":
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        try:
            reply = {"value": {"index": index, "to_regex": to_regex}[function](*arguments)}
        except Exception as error:
            reply = {"raised": str(error)}
        print(json.dumps(reply), flush=True)
