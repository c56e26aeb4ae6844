"""Checks that a model's files agree with each other."""

from collections.abc import Iterator

from msgspec.structs import replace
from tokenizers import Tokenizer, pre_tokenizers

from gateway.model.files import token_ids, token_text
from gateway.model.spec import declared_tokens, steps
from gateway.prompt import probes
from gateway.prompt.tokenizer import ModelTokenizer
from gateway.verify.report import Difference, Finding

_FROM_ONE_RELEASE = "Take the tokenizer and config files from one release of the model."


def check_special_tokens(tokenizer: ModelTokenizer) -> Finding:
    found = list(_disagreements(tokenizer))
    worst = next((finding for finding in found if finding.status == "failed"), found[0] if found else None)
    return worst or Finding("special_tokens", "passed", "the files name the same special tokens")


def _disagreements(tokenizer: ModelTokenizer) -> Iterator[Finding]:
    files, vocabulary = tokenizer.files, tokenizer.vocabulary
    fault = Finding(
        "special_tokens",
        "failed",
        "",
        cause="A file was edited, or comes from another model or a fine-tune that added tokens.",
        fix=_FROM_ONE_RELEASE,
    )

    def differ(summary: str, expected: list[int], actual: list[int], harmful: bool = True) -> Finding:
        difference = Difference.between(vocabulary, expected, actual)
        return replace(fault, summary=summary, difference=difference, status="failed" if harmful else "warning")

    for token in (*declared_tokens(files), *vocabulary.spec.added_tokens):
        if (id_ := vocabulary.id_of(token.content)) != token.id:
            yield differ(f"{token.content} is listed as {token.id}, but encodes as {id_}", [token.id], token_ids(id_))

    for role in ("bos_token", "eos_token", "pad_token", "unk_token"):
        name = files.special_token(role)
        if name is None:
            continue
        id_ = vocabulary.id_of(name)
        if id_ is None:
            yield replace(fault, summary=f"{role} is {name}, which the vocabulary lacks", input=name)
            continue
        if (other := token_text(files.special_tokens_map.get(role))) and other != name:
            summary = f"{role} is {name} in tokenizer_config.json and {other} in special_tokens_map.json"
            yield differ(summary, [id_], token_ids(vocabulary.id_of(other)), role != "eos_token")
        if role == "pad_token" and not files.is_encoder_decoder:  # only a decoder that starts from it ever reads it
            continue
        for file, config in (("config.json", files.text_config), ("generation_config.json", files.generation_config)):
            ids = token_ids(config.get(f"{role}_id"))
            if ids and id_ not in ids:
                harmful = role in ("bos_token", "pad_token")  # every EOS stops a reply
                # A fine-tune often keeps its base model's config.json, which the generation config overrides.
                harmful &= id_ not in token_ids(files.generation_config.get(f"{role}_id"))
                summary = f"{role} is {name} ({id_}) for the tokenizer, but {ids[0]} in {file}"
                yield replace(differ(summary, ids[:1], [id_], harmful and _is_used(tokenizer, role)), input=name)

    start = token_text(files.config.get("decoder_start_token"))
    if start and vocabulary.id_of(start) is None:
        yield replace(fault, summary=f"decoding starts from {start}, which the vocabulary lacks", input=start)


def _is_used(tokenizer: ModelTokenizer, role: str) -> bool:
    return role != "bos_token" or role in tokenizer.template_source or bool(tokenizer.vocabulary.special_prefix)


def check_vocabulary_size(tokenizer: ModelTokenizer) -> Finding:
    rows, size = tokenizer.files.text_config.get("vocab_size"), tokenizer.vocabulary.size
    if not isinstance(rows, int):
        return Finding("vocabulary_size", "not checked", "there is no config.json with a vocab_size")
    return compare_sizes(tokenizer, rows) or Finding(
        "vocabulary_size", "passed", f"{size:,} tokens fit the model's {rows:,} rows"
    )


def compare_sizes(tokenizer: ModelTokenizer, rows: int) -> Finding | None:
    """Spare rows are usual. A token beyond the last row crashes the engine, if a prompt can hold it."""
    vocabulary = tokenizer.vocabulary
    if vocabulary.size <= rows:
        return None
    source = tokenizer.template_source
    unused = {id_ for text, id_ in tokenizer.markers.ids.items() if text not in source} - tokenizer.stop_ids
    return Finding(
        "vocabulary_size",
        "warning" if unused.issuperset(range(rows, vocabulary.size)) else "failed",
        f"the tokenizer has {vocabulary.size:,} tokens and the model only {rows:,} rows",
        input=vocabulary.piece(rows),
        cause="This is another model's tokenizer, or tokens were added and the embeddings not resized.",
        fix=_FROM_ONE_RELEASE,
    )


def check_sentencepiece(tokenizer: ModelTokenizer) -> Finding:
    path, vocabulary = tokenizer.files.sentencepiece, tokenizer.vocabulary
    if path is None:
        return Finding("sentencepiece", "not checked", "there is no tokenizer.model to compare with")
    from sentencepiece import SentencePieceProcessor

    try:
        slow = SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError):
        return Finding("sentencepiece", "not checked", f"{path.name} is not a SentencePiece model")
    # XLM-R and its kind shift every id, so the pieces are compared, not their numbers.
    pieces = [slow.id_to_piece(id_) for id_ in range(slow.get_piece_size())]
    ours = [vocabulary.id_of(piece) for piece in pieces]
    is_foreign = ours.count(None) > len(ours) // 20
    for text in probes.TEXTS:
        theirs = slow.encode(text)
        expected = theirs if is_foreign else [i for id_ in theirs for i in token_ids(ours[id_])]
        if expected == (actual := vocabulary.encode(text)):
            continue
        difference = Difference.between(vocabulary, expected, actual)
        if is_foreign:
            summary = f"{path.name} and tokenizer.json have different vocabularies"
            cause = "One of them is another model's tokenizer."
            return Finding("sentencepiece", "failed", summary, text, difference, cause, _FROM_ONE_RELEASE)
        summary = f"the slow tokenizer ({path.name}) splits some text differently"
        cause = "The fast form is an inexact conversion. The gateway follows tokenizer.json."
        fix = "Pin the publisher's ids for this text to settle which is right."
        return Finding("sentencepiece", "warning", summary, text, difference, cause, fix)
    return Finding("sentencepiece", "passed", f"{path.name} gives the same ids")


def check_legacy(tokenizer: ModelTokenizer) -> Finding:
    """transformers 5 rebuilds a Llama tokenizer from `legacy`, whatever tokenizer.json says."""
    config, vocabulary = tokenizer.files.tokenizer_config, tokenizer.vocabulary
    spec = vocabulary.spec
    kinds = {step.get("type") for step in steps(spec.normalizer) + steps(spec.pre_tokenizer)}
    if not str(config.get("tokenizer_class")).startswith("Llama") or not kinds & {"Prepend", "Metaspace"}:
        return Finding("legacy", "not checked", "it applies to Llama's tokenizers only")
    rebuilt = Tokenizer(vocabulary.reference.model)
    scheme = "always" if config.get("legacy") else "first"
    rebuilt.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    for _, token in sorted(vocabulary.reference.get_added_tokens_decoder().items()):
        rebuilt.add_tokens([token])
    source = tokenizer.template_source
    for marker in sorted(tokenizer.markers.ids, key=lambda text: text not in source)[:8]:
        text = f"{marker}assistant\n"
        ours, theirs = vocabulary.encode(text), rebuilt.encode(text).ids
        if ours != theirs:
            return Finding(
                "legacy",
                "warning",
                "tokenizer.json and the `legacy` setting disagree on the word after a marker",
                text,
                Difference.between(vocabulary, ours, theirs),
                f"With `legacy` {'on' if config.get('legacy') else 'off or unset'}, transformers gives the second "
                "form. The gateway follows tokenizer.json.",
                "Pin the publisher's ids for this text to settle which is right.",
            )
    return Finding("legacy", "passed", "tokenizer.json and the `legacy` setting agree")
