"""Turns a job of embeddings or rerank into batches for replicas, and runs one of them."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from gateway.access.caller import Caller
from gateway.backends import backend_class
from gateway.fleet.names import Target
from gateway.fleet.served import EmbeddingModel
from gateway.output.vectors import finished
from gateway.pipeline.plan import INLINE_BYTES, INLINE_BYTES_FAST, Plan
from gateway.prompt.inputs import InputEncoder, Passage
from gateway.prompt.limit import PromptTooLongError, input_too_long
from gateway.routing.batch import BatchRequest, run_batch
from gateway.routing.slot import Slot
from gateway.telemetry.record import RequestRecord
from gateway.types.errors import invalid, unsupported
from gateway.types.notice import Notice
from gateway.types.pooling import Batch, ModelInput, PoolingJob, PoolingResult

# A batch holds one slot of a replica. A larger request is several, so that it spreads, and other keys get turns.
_BATCH_INPUTS, _BATCH_TOKENS = 64, 8192
_MAX_REQUEST_TOKENS, _ID_BYTES = 2**20, 48
# The names that Cohere's, Jina's and NVIDIA's clients have for the two usual types.
_INPUT_TYPES = {"search_query": "query", "search_document": "document", "passage": "document"}
_FOREIGN_IDS = (
    "these ids do not begin and end with this model's special tokens, so they may be another tokenizer's, which "
    "would give a wrong vector. Send text: in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False. "
    "Or send the ids that /tokenize gives"
)


def can_encode_inline(job: PoolingJob, model: EmbeddingModel) -> bool:
    uses_fast_encoder = model.tokenizer.encoder.is_fast and job.task == "embed"
    return job.size <= (INLINE_BYTES_FAST if uses_fast_encoder else INLINE_BYTES) and len(job.inputs) <= _BATCH_INPUTS


def plan_batches(job: PoolingJob, model: EmbeddingModel, target: Target, record: RequestRecord) -> Plan[BatchRequest]:
    job = replace(job, input_type=_input_type(job.input_type, model, target))
    encoder, unknown = model.encoder, {model.tokenizer.vocabulary.unknown_id}
    _require_sound_dimensions(job, model, encoder.pooler.dimensions)
    batches: list[list[ModelInput]] = []
    notices, total, room = set[Notice](), 0, 0
    for each in _make_inputs(job, model):
        if (total := total + len(each.ids)) > _MAX_REQUEST_TOKENS:
            raise invalid(job.parameter, f"has more than {_MAX_REQUEST_TOKENS} tokens in all. Send fewer at a time")
        if not batches or len(batches[-1]) == _BATCH_INPUTS or len(each.ids) > room:
            batches.append([])
            room = _BATCH_TOKENS
        batches[-1].append(each)
        room -= len(each.ids)
        if each.is_truncated:
            notices.add("input_truncated")
        if not unknown.isdisjoint(each.ids):
            notices.add("characters_lost")
    if _lacks_prefix(job, model, encoder):
        notices.add("prefix_missing")
    shared: dict[str, Any] = {"parameter": job.parameter, "key_name": record.key, "priority": record.priority}
    requests = [
        BatchRequest(batch=Batch(each, encoder.pooler.normalize, record.traceparent), **shared) for each in batches
    ]
    return Plan(requests, total, tuple(notices), _ID_BYTES * total + 4 * encoder.pooler.dimensions * len(job.inputs))


async def pool_batch(
    job: PoolingJob, model: EmbeddingModel, caller: Caller, request: BatchRequest
) -> list[PoolingResult]:
    slot = Slot(model.scheduler, caller.record, caller.confirm_quota)
    vectors, inputs = await run_batch(slot, request, caller.record), request.batch.inputs
    model.input_count.inc(len(inputs))
    model.truncation_count.inc(sum(each.is_truncated for each in inputs))
    return [
        PoolingResult(finished(vector, model.encoder.pooler, job.dimensions), each.is_truncated)
        for vector, each in zip(vectors, inputs, strict=True)
    ]


def _make_inputs(job: PoolingJob, model: EmbeddingModel) -> Iterator[ModelInput]:
    """Stops at the first input that is too long, unless it may be cut."""
    encoder = model.encoder
    length, prefix = _length(job, model, encoder), _prefix(model, encoder, job.input_type)
    may_cut = model.config.long_inputs == "truncate" or job.truncate_to or job.max_document_tokens
    query = None if job.query is None else encoder.encode(prefix + job.query)
    as_text = any(backend_class(backend.type).takes_pairs_as_text for backend in model.config.backends)
    for index, given in enumerate(job.inputs):
        if isinstance(given, str):
            passage = encoder.encode(given, "" if query else prefix)
        else:
            passage = _unframed(given, model, encoder, f"{job.parameter}[{index}]")
        if not may_cut and (query or not passage.is_whole or len(passage.ids) + encoder.frame_tokens > length):
            _require_fit([query, passage] if query else [passage], encoder, length, f"{job.parameter}[{index}]")
        if query:
            yield encoder.pair(query, passage, length, job.max_document_tokens, as_text)
        else:
            yield encoder.single(passage, length)


def _require_fit(passages: list[Passage], encoder: InputEncoder, length: int, parameter: str) -> None:
    tokens = encoder.frame_tokens + sum(len(each.ids) for each in passages)
    is_whole = all(each.is_whole for each in passages)
    if tokens > length:
        size = f"{tokens} tokens" if is_whole else f"more than {tokens} tokens"
    elif not is_whole:
        size = f"more than {sum(len(each.text) for each in passages)} characters"
    else:
        return
    raise input_too_long(parameter, size + (" with the query" if len(passages) > 1 else ""), length)


def uncut_ids(text: str, model: EmbeddingModel, target: Target) -> list[int]:
    """For /tokenize and `gateway tokens`, which also count a text that is too long to be served."""
    encoder = model.encoder
    passage = encoder.encode(text, _prefix(model, encoder, _input_type(None, model, target)))
    if not passage.is_whole:
        raise PromptTooLongError(f"more than {len(passage.text)} characters")
    return encoder.before + passage.ids + encoder.after


def _input_type(requested: str | None, model: EmbeddingModel, target: Target) -> str | None:
    _, default = model.encoder.pooler.prefixes_under(model.config)
    return requested or (target.defaults.input_type if target.defaults else None) or default


def _prefix(model: EmbeddingModel, encoder: InputEncoder, name: str | None) -> str:
    prefixes, _ = encoder.pooler.prefixes_under(model.config)
    for candidate in (name, _INPUT_TYPES.get(name or "")):
        if candidate in prefixes:
            return prefixes[candidate]
    known = sorted({"query", "document", *prefixes})
    if name and _INPUT_TYPES.get(name, name) not in known:
        raise invalid("input_type", f"this model has no prefix for it. Choose from: {', '.join(known)}")
    return ""


def _lacks_prefix(job: PoolingJob, model: EmbeddingModel, encoder: InputEncoder) -> bool:
    """Whether an input has no prefix, though its type asks for one, or the model has one for documents too."""
    prefixes, _ = encoder.pooler.prefixes_under(model.config)
    if job.input_type and _prefix(model, encoder, job.input_type):
        return not all(isinstance(each, str) for each in job.inputs)  # ids are sent as they are
    if job.input_type:
        # Many models have a prefix only for queries. An empty one says as much only where it is configured.
        name = _INPUT_TYPES.get(job.input_type, job.input_type)
        return name not in model.config.prefixes and (name == "query" or not any(prefixes.values()))
    if job.query or not prefixes.get("document"):
        return False
    openings = tuple(filter(None, prefixes.values()))
    return any(isinstance(each, str) and not each.startswith(openings) for each in job.inputs)


def _length(job: PoolingJob, model: EmbeddingModel, encoder: InputEncoder) -> int:
    length = min(encoder.pooler.max_tokens, model.context_length or encoder.pooler.max_tokens)
    if job.truncate_to in (None, -1):
        return length
    least = encoder.frame_tokens + (2 if job.query else 1)
    if job.truncate_to is None or not least <= job.truncate_to <= length:
        raise invalid("truncate_prompt_tokens", f"must be from {least} to {length}, or -1 for {length}")
    return job.truncate_to


def _unframed(ids: list[int], model: EmbeddingModel, encoder: InputEncoder, parameter: str) -> Passage:
    """Only the special tokens around them show that ids are in this model's vocabulary."""
    inner = ids[len(encoder.before) : len(ids) - len(encoder.after)]
    if not encoder.frame_tokens:
        problem = "this model has no special tokens by which to tell its ids from another tokenizer's. Send text: "
        raise invalid(parameter, problem + "in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False")
    if encoder.before + inner + encoder.after != ids:
        raise invalid(parameter, _FOREIGN_IDS)
    model.tokenizer.from_ids(ids, parameter)
    return Passage("", inner, True)


def _require_sound_dimensions(job: PoolingJob, model: EmbeddingModel, full: int) -> None:
    """The start of a vector means something only in a model that was trained for that."""
    config = model.tokenizer.files.config
    trained = model.config.matryoshka_dimensions or config.get("matryoshka_dimensions") or ()
    allows_any = config.get("is_matryoshka") and not trained
    sizes = sorted({full, *(size for size in trained if size < full)})
    if job.dimensions is None or job.dimensions in sizes or (allows_any and job.dimensions < full):
        return
    if allows_any:
        raise invalid("dimensions", f"can be at most {full}")
    hint = "" if trained else ". If it was trained for shorter vectors, list their sizes in `matryoshka_dimensions`"
    raise unsupported("dimensions", f"for this model it can only be {' or '.join(map(str, sizes))}{hint}")
