"""Checks a live replica's tokenizer against ours, and the model that it names."""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from gateway.backends.base import Backend, EngineInfo
from gateway.config.schema import BackendConfig, CheckName
from gateway.model.files import token_ids
from gateway.prompt import probes
from gateway.prompt.inputs import InputEncoder
from gateway.prompt.losses import same_text
from gateway.prompt.prompter import Prompter
from gateway.prompt.text_form import text_form
from gateway.prompt.tokenizer import ModelTokenizer
from gateway.types.errors import ApiError
from gateway.types.prompt import Prompt
from gateway.verify.chat import chat_probe
from gateway.verify.configs import compare_sizes
from gateway.verify.conversion import check_guess_on_replica
from gateway.verify.live import Result, Subject
from gateway.verify.report import Difference, Finding

_SAME_MODEL = "Serve the same model and revision on both sides, or set the model's `tokenizer` to the backend's."
_HUB_ID = re.compile(r"(?!models?/)\w[\w.-]*/([\w.-]+)(?<!\.gguf)")
_IN_HUB_CACHE = re.compile(r"/models--[^/]+?--([^/]+)/snapshots/[^/]+$")
_SIZE = re.compile(r"(?<![a-z\d.])\d+(?:\.\d+)?[mb](?![a-z\d])")
_prompts: WeakKeyDictionary[ModelTokenizer, list[Prompt]] = WeakKeyDictionary()  # the same for all its replicas


async def check_tokenizer(replica: Subject, tokenizer: ModelTokenizer) -> Result:
    found = await _compare(replica.backend, replica.engine, tokenizer, replica.window.max_prompt_tokens)
    found += _compare_names(replica.model.model, replica.engine.source or "", replica.backend.context.config)
    return Result(found + await check_guess_on_replica(replica.backend, tokenizer, replica.model))


def _compare_names(ours: str, theirs: str, backend: BackendConfig) -> list[Finding]:
    """Models of one family share a tokenizer, so only the name shows that a lone replica holds another of them."""
    (our_name, our_is_hub), (their_name, their_is_hub) = _name_in(ours), _name_in(theirs)
    if our_is_hub and their_is_hub:
        differ = not their_name.startswith(our_name) if backend.quantization else their_name != our_name
    else:  # a path may be called anything, so it tells only by a size
        our_sizes, their_sizes = set(_SIZE.findall(our_name)), set(_SIZE.findall(their_name))
        differ = bool(our_sizes and their_sizes) and our_sizes.isdisjoint(their_sizes)
    if not differ:
        return []
    summary = f"the model is {ours!r}, but the server says that it has loaded {theirs[:200]!r}"
    fix = "Correct the model's `model` or the backend's `url`. None is needed if both names mean the same weights."
    return [Finding("weights", "warning", summary, cause="The server may hold another model.", fix=fix)]


def _name_in(source: str) -> tuple[str, bool]:
    """A model's name without its owner, since mirrors have other owners, and whether it is from a Hub id."""
    source = source[-500:].lower().rstrip("/")
    if on_hub := _IN_HUB_CACHE.search(source) or _HUB_ID.fullmatch(source):
        return on_hub[1], True
    return source.rpartition("/")[2], False


async def _compare(backend: Backend, engine: EngineInfo, tokenizer: ModelTokenizer, window: int) -> list[Finding]:
    prompts = _prompts[tokenizer] = _prompts.get(tokenizer) or _probe_prompts(tokenizer)
    if backend.takes_text:
        # Prefill costs a forward pass and must fit the context, so it gets the short probes only.
        short = [prompt for prompt in prompts[:3] if len(prompt.ids) < window]
        return [
            await _check_exact("tokenize", backend.tokenize, tokenizer, prompts),
            await _check_exact("prefill", backend.prefill, tokenizer, short),
        ]
    findings = await _check_vocabulary_and_splitting(backend, engine, tokenizer, prompts)
    if backend.takes_pairs_as_text and isinstance(tokenizer, InputEncoder) and tokenizer.has_types:
        # A reranker that is sent pairs as text must split them as we do.
        fix = "Give both sides the same tokenizer.json, or use the backend vllm."
        findings = [replace(each, status="failed", fix=fix) if each.status == "warning" else each for each in findings]
    if engine.embedding_rows and (too_large := compare_sizes(tokenizer, engine.embedding_rows)):
        findings.append(too_large)
    if engine.decoder_start:
        findings.append(_check_decoder_start(tokenizer, engine.decoder_start))
    return findings


def _probe_prompts(tokenizer: ModelTokenizer) -> list[Prompt]:
    vocabulary = tokenizer.vocabulary
    spread = (vocabulary.decode([id_]).strip() for id_ in range(0, vocabulary.size, 1 + vocabulary.size // 300))
    words = " ".join(word for word in spread if word.isalpha())
    texts = [" ".join(group) for group in (probes.WORDS, probes.WHITESPACE, probes.CHARACTERS)] + [words]
    if isinstance(tokenizer, Prompter):
        with suppress(ApiError):
            return [*(tokenizer.from_conversation(chat_probe(text)) for text in texts), _marker_probe(tokenizer)]
    return [tokenizer.from_text(text) for text in texts]


def _marker_probe(tokenizer: ModelTokenizer) -> Prompt:
    """A plain chat leaves out the markers of tools and reasoning, which a base model's tokenizer lacks."""
    source = tokenizer.template_source
    return tokenizer.from_text("a" + "".join(f"{marker}b" for marker in tokenizer.markers.ids if marker in source))


async def _check_exact(
    check: CheckName,
    ask: Callable[[str], Awaitable[list[int] | None]],
    tokenizer: ModelTokenizer,
    prompts: list[Prompt],
) -> Finding:
    """A backend that takes text must make exactly our ids of it."""
    if not prompts:
        return Finding(check, "not checked", "the context is too short for the probes")
    for prompt in prompts:
        form = text_form(tokenizer, prompt)
        text = form.text if form else "".join(prompt.pieces or ())
        actual = await ask(text)
        if actual is None:
            fix = "Start TGI with --enable-prefill-logprobs."
            return Finding(check, "not checked", "the backend does not show the ids that its weights get", fix=fix)
        if actual != prompt.ids:
            difference = Difference.between(tokenizer.vocabulary, prompt.ids, actual)
            where = "the backend" if check == "tokenize" else "the backend's model server"
            cause, fix = _diagnosis(tokenizer, prompt.ids, actual)
            return Finding(check, "failed", f"{where} makes other ids of our text", text, difference, cause, fix)
    return Finding(check, "passed", f"{len(prompts)} probes give exactly our ids")


def _diagnosis(tokenizer: ModelTokenizer, ours: list[int], theirs: list[int]) -> tuple[str, str]:
    if theirs[1:] == ours:
        return (
            "The backend adds a BOS that our prompt does not have, or has already.",
            "Give both sides the same tokenizer files, and begin the template with {{ bos_token }} if they add one.",
        )
    if ours[1:] == theirs:
        return "The backend's tokenizer does not add the BOS that ours does.", _SAME_MODEL
    if tokenizer.vocabulary.unknown_id in set(theirs) - set(ours):
        return "The backend makes an unknown token, as old slow tokenizers do after a marker.", _SAME_MODEL
    if _spell_the_same(tokenizer, ours, theirs):
        if lacking := [id_ for id_ in tokenizer.encoder.control_ids(ours) if id_ not in theirs]:
            piece = tokenizer.vocabulary.piece(lacking[0])
            return (
                f"The backend has no token {piece}, and spells it out: is it the base model's tokenizer?",
                _SAME_MODEL,
            )
        suspect = "its merges or pre-tokenizer" if tokenizer.vocabulary.is_byte_level else "`legacy`"
        return (
            f"The vocabulary is the same, but the backend splits differently: {suspect}, or its transformers version.",
            "Give both sides the same tokenizer.json, or use a backend that takes ids.",
        )
    return "The backend has another model's tokenizer.", _SAME_MODEL


def _spell_the_same(tokenizer: ModelTokenizer, ours: list[int], theirs: list[int]) -> bool:
    """Ignores spaces and unknown tokens, which come from splitting and not from the vocabulary."""
    vocabulary = tokenizer.vocabulary
    skipped = {vocabulary.unknown_id, *vocabulary.special_prefix, *vocabulary.special_suffix}
    left, right = ("".join(vocabulary.decode(i for i in ids if i not in skipped).split()) for ids in (ours, theirs))
    return same_text(left, right)


async def _check_vocabulary_and_splitting(
    backend: Backend, engine: EngineInfo, tokenizer: ModelTokenizer, prompts: list[Prompt]
) -> list[Finding]:
    """A backend that takes ids must mean the same by them. How it would split text is never used."""
    vocabulary = tokenizer.vocabulary
    if engine.pieces and (renamed := _first_renamed_piece(tokenizer, engine.pieces)):
        return [renamed]
    splitting = Finding("splitting", "passed", f"{len(prompts)} probes give exactly our ids")
    for prompt in prompts:
        text = "".join(prompt.pieces or ())
        ours, theirs = vocabulary.encode(text), await backend.tokenize(text)
        if theirs is None:
            splitting = Finding("splitting", "not checked", "the engine has no tokenizer")
        elif theirs != ours:
            difference = Difference.between(vocabulary, ours, theirs)
            # BERT's tokenizers drop accents and unknown letters, and llama.cpp's copy drops others.
            is_comparable = text.isascii() or isinstance(tokenizer, Prompter)
            if is_comparable and not engine.pieces and not _spell_the_same(tokenizer, ours, theirs):
                summary, cause = "the backend's ids mean other text", "It has another model's tokenizer."
                return [Finding("vocabulary", "failed", summary, text, difference, cause, _SAME_MODEL)]
            if splitting.status == "passed":
                splitting = Finding(
                    "splitting",
                    "warning",
                    "the engine's own tokenizer splits some text differently",
                    text,
                    difference,
                    "transformers rebuilt the tokenizer, or a conversion recorded the wrong pre-tokenizer.",
                    "None is needed: the engine gets our ids. Clients that reach it directly get the second form.",
                )
    how = "every id means the same piece" if engine.pieces else "its ids for the probes spell the same text"
    return [Finding("vocabulary", "passed", how), splitting]


def _first_renamed_piece(tokenizer: ModelTokenizer, pieces: dict[int, str]) -> Finding | None:
    vocabulary = tokenizer.vocabulary
    for id_, theirs in pieces.items():
        if id_ < vocabulary.size and (ours := vocabulary.piece(id_)) != theirs and ours != f"<id {id_}>":
            summary = f"id {id_} is {ours!r} for us and {theirs!r} for the engine"
            difference = Difference.between(vocabulary, token_ids(vocabulary.id_of(theirs)), [id_])
            cause = "The engine has another model's tokenizer."
            return Finding("vocabulary", "failed", summary, theirs, difference, cause, _SAME_MODEL)
    return None


def _check_decoder_start(tokenizer: ModelTokenizer, actual: str) -> Finding:
    files, vocabulary = tokenizer.files, tokenizer.vocabulary
    declared = token_ids((files.config | files.generation_config).get("decoder_start_token_id"))
    actual_ids = token_ids(vocabulary.id_of(actual))
    if not declared and actual_ids:
        return Finding("decoder_start", "not checked", "the model's files name no decoder_start_token_id")
    if declared and actual_ids == declared:
        return Finding("decoder_start", "passed", f"decoding starts from {actual}")
    summary = f"the converted model starts decoding from {actual}"
    difference = Difference.between(vocabulary, declared, actual_ids)
    cause = "The converter took the padding token from a tokenizer to which another had been added."
    fix = "Correct decoder_start_token in the converted model's config.json."
    return Finding("decoder_start", "failed", summary, actual, difference, cause, fix)
