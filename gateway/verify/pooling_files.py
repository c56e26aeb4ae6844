"""The checks of the files of a model that embeds or reranks."""

import re
from contextlib import suppress

from gateway.config.schema import ModelConfig
from gateway.model.files import token_ids
from gateway.model.hub import read_part
from gateway.prompt.inputs import InputEncoder
from gateway.types.errors import SetupError
from gateway.verify.report import Difference, Finding

_CARD_BYTES = 2**20
_QUOTED_PREFIX = re.compile(r"""["'`*]((?:search_)?(?:query|passage|document)): """)


def check_frame(inputs: InputEncoder) -> Finding:
    """An encoder has seen CLS and SEP around every input that it was trained on."""
    vocabulary = inputs.vocabulary
    first, last = (token_ids(vocabulary.id_of(inputs.files.special_token(f"{r}_token"))) for r in ("cls", "sep"))
    text = vocabulary.encode("a")
    if first and last and not (inputs.before and inputs.after):
        return Finding(
            "frame",
            "failed",
            f"the tokenizer does not put {vocabulary.piece(first[0])} and {vocabulary.piece(last[0])} around a text",
            "a",
            Difference.between(vocabulary, first + text + last, inputs.before + text + inputs.after),
            "tokenizer.json has lost its post-processor.",
            "Use the publisher's tokenizer.json. If the model was trained without them, add `frame` to `accept`.",
        )
    before, between, after = ([*map(vocabulary.piece, ids)] for ids in (inputs.before, inputs.between, inputs.after))
    form = " ".join([*before, *(["QUERY", *between, "DOCUMENT"] if between else ["TEXT"]), *after])
    return Finding("frame", "passed", f"an input is {form}, in at most {inputs.pooler.max_tokens} tokens")


def check_prefixes(inputs: InputEncoder, model: ModelConfig) -> Finding:
    """Some publishers name the prefixes in the model card alone."""
    prefixes, default = inputs.pooler.prefixes_under(model)
    if default and default not in {"query", "document", *prefixes}:
        raise SetupError(
            f"defaults.input_type: there is no prefix named `{default}` in `prefixes` or the model's files"
        )
    if not inputs.pooler.pools_prefix and any(prefixes.values()):
        raise SetupError("its pooling has `include_prompt: false`, and no engine can leave a prefix out of the pooling")
    if used := [f"{name} {text!r}" for name, text in prefixes.items() if text]:
        return Finding("prefixes", "passed", f"the prefixes are: {', '.join(used)}")
    if model.prefixes:
        return Finding("prefixes", "passed", "the configuration says that there are none")
    card = None
    with suppress(OSError):
        card = read_part(model.model, inputs.files.commit, "README.md", 0, _CARD_BYTES)
    if card is None:
        return Finding("prefixes", "not checked", "the files name none, and the model card could not be read")
    if len(named := sorted(set(_QUOTED_PREFIX.findall(card.decode(errors="replace"))))) < 2:
        return Finding("prefixes", "passed", "neither the files nor the model card name any")
    entries = ", ".join(f'{"query" if "query" in name else "document"}: "{name}: "' for name in named)
    return Finding(
        "prefixes",
        "warning",
        f"the model card has the prefixes {' and '.join(f'`{name}: `' for name in named)}, and none is configured",
        cause="The model was trained with them, and gives worse vectors without.",
        fix=f'Set `prefixes: {{{entries}}}`. If clients add them, set `prefixes: {{query: ""}}`.',
    )
