"""Asks a replica for the vectors or scores of fixed inputs, and checks that they are made as the model's files say."""

import math
from collections.abc import Sequence
from functools import partial
from operator import mul
from statistics import fmean
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from gateway.backends.base import Backend, BackendContext, BackendError
from gateway.backends.embedded import in_daemon_thread
from gateway.model.final_norm import FinalNorm, read_final_norm
from gateway.output.vectors import validate_numbers
from gateway.prompt.inputs import InputEncoder
from gateway.types.pooling import Batch, ModelInput, unpack
from gateway.verify.live import Result, Subject
from gateway.verify.report import Finding

Numbers = tuple[float, ...]
QUESTION = "How many people live in Berlin?"
ANSWER = "Berlin has a population of about 3.7 million people."
UNRELATED = "Whisk two eggs with sugar, add flour, and bake the cake at 180 degrees until it is golden on top."
_TOLERANCE = 0.02
_LONGEST_MEAN = 0.95  # as a mean square. Over UNRELATED, small BERTs have 0.5 to 0.7
_FAINT = 1e-3  # training can shrink a dimension's scale to 1e-33, and half precision then loses it
_OTHER_MODEL = "Serve the same model and revision on both sides."
_final_norms: WeakKeyDictionary[InputEncoder, FinalNorm | None] = WeakKeyDictionary()


def probe_inputs(encoder: InputEncoder, length: int) -> list[ModelInput]:
    question, *others = (encoder.encode(text) for text in (QUESTION, ANSWER, UNRELATED))
    if encoder.pooler.task == "rerank":
        return [encoder.pair(question, each, length, as_text=True) for each in others]
    return [encoder.single(each, length) for each in (question, *others)]


async def ask(backend: Backend, inputs: list[ModelInput], normalize: bool = False) -> list[Numbers]:
    batch = Batch(inputs, normalize)
    pooled = await backend.pool(batch)
    if pooled.prompt_tokens not in (None, batch.tokens):
        raise BackendError(f"the engine read {pooled.prompt_tokens} tokens in place of {batch.tokens}")
    validate_numbers(pooled.vectors, batch, backend.context.pooler)  # the lengths have a check of their own
    return [unpack(vector) for vector in pooled.vectors]


def cosine(left: Sequence[float], right: Sequence[float]) -> float:
    return math.fsum(map(mul, left, right)) / (math.hypot(*left) * math.hypot(*right) or 1)


async def fixed_outputs(replica: Subject, encoder: InputEncoder) -> Result:
    """For `agreement`: the vectors or scores of the probes, end to end."""
    inputs = probe_inputs(encoder, replica.window.max_prompt_tokens)
    scores = [number for output in await ask(replica.backend, inputs, encoder.pooler.normalize) for number in output]
    return Result([Finding("agreement", "not checked", "no other replica has given its outputs")], scores=scores)


async def check_outputs(replica: Subject, encoder: InputEncoder) -> Result:
    backend, pooler, inputs = replica.backend, encoder.pooler, probe_inputs(encoder, replica.window.max_prompt_tokens)
    outputs = await ask(backend, inputs, pooler.normalize)
    if pooler.task == "rerank":
        (right,), (wrong,) = outputs
        return Result([_check_ranking(right, wrong, "score"), await _check_scores(backend, encoder, inputs, outputs)])
    ranking = _check_ranking(cosine(outputs[0], outputs[1]), cosine(outputs[0], outputs[2]), "cosine")
    return Result(
        [ranking, _check_lengths(outputs, pooler.normalize), await _check_pooling(backend, encoder, inputs[-1])]
    )


def _check_ranking(right: float, wrong: float, measure: str) -> Finding:
    summary = f"a question and its answer have the {measure} {right:.2f}, and an unrelated text {wrong:.2f}"
    if right > wrong + 0.05:
        return Finding("weights", "passed", summary)
    cause = "The tokenizer is another model's, the pooling is wrong, or the weights are damaged."
    fix = "Use the files that came with the weights. If the model knows no English, add `weights` to `accept`."
    return Finding("weights", "failed", summary, QUESTION, cause=cause, fix=fix)


def _check_lengths(vectors: list[Numbers], normalize: bool) -> Finding:
    lengths = [math.hypot(*vector) for vector in vectors]
    if _are_unit(vectors) == normalize:
        how = "have length 1" if normalize else "keep their own length"
        return Finding("normalization", "passed", f"vectors {how}, as the model's files say")
    summary = (
        f"a vector has length {lengths[0]:.3f}, and the model's files say {'' if normalize else 'not '}to normalise"
    )
    cause = "The engine ignores the request's setting."
    fix = "Upgrade the engine, or give it the model's modules.json."
    return Finding("normalization", "failed", summary, QUESTION, cause=cause, fix=fix)


def _are_unit(vectors: list[Numbers]) -> bool:
    return all(abs(math.hypot(*vector) - 1) < _TOLERANCE / 2 for vector in vectors)


async def _check_pooling(backend: Backend, encoder: InputEncoder, text: ModelInput) -> Finding:
    """The last layer gives each token's vector a mean square of exactly 1, before it scales and shifts it.

    With the scale and shift undone, one token's vector has a mean square of 1, and a mean of several has less.
    A one-token input gives 1 in every pooling mode, so it confirms that the replica has this same layer.
    """
    context, pooler = backend.context, backend.context.pooler

    def skipped(reason: str) -> Finding:
        return Finding(
            "pooling", "not checked", reason, fix="A transformers backend beside it would let `agreement` show it."
        )

    if pooler.dense:
        return skipped("a Dense step hides how the vector was pooled")
    try:
        norm = await _final_norm(context, encoder)
    except (OSError, ValueError) as error:
        return skipped(f"the model's weights could not be read: {error}")
    if norm is None or len(norm.scale) != pooler.dimensions or 0 in norm.scale:
        return skipped("it needs the last normalisation layer, from the model's safetensors file")
    vectors = await ask(backend, [ModelInput(text.ids[1:2] or text.ids), text])
    if _are_unit(vectors):
        return skipped("the engine gives only normalised vectors")
    one, pooled = (_mean_square(vector, norm) for vector in vectors)
    faint = [abs(value) for value, scale in zip(vectors[0], norm.scale, strict=True) if abs(scale) < _FAINT]
    if faint and max(faint) < _FAINT and (0 in faint or abs(one - 1) > _TOLERANCE):
        return skipped("for this model it needs an engine that computes in float32")
    if abs(one - 1) > _TOLERANCE:
        if norm.shift is None:  # some families keep the scale in another form
            return skipped("the model's last layer is not of a known kind")
        summary = f"its vectors do not come from this model's last layer (mean square {one:.3g}, not 1)"
        return Finding("pooling", "failed", summary, cause="The replica has another model's weights.", fix=_OTHER_MODEL)
    is_mean = pooled < _LONGEST_MEAN
    summary = f"a vector is {'the mean of its tokens' if is_mean else 'that of one token'} (mean square {pooled:.3f})"
    if is_mean == (pooler.mode == "mean"):
        return Finding("pooling", "passed", f"{summary}, as the model's files say")
    cause = "The engine was started with another pooling, or its copy of the model lacks the pooling's files."
    fix = f"Start llama-server with --pooling {pooler.mode}, or `vllm serve` without --pooler-config."
    return Finding("pooling", "failed", f"{summary}, but the model pools by {pooler.mode}", UNRELATED, None, cause, fix)


async def _final_norm(context: BackendContext, encoder: InputEncoder) -> FinalNorm | None:
    """Kept for all replicas and verifications, since it may come from the Hub."""
    config = context.files.text_config
    layers = config.get("num_hidden_layers") or config.get("n_layers") or 0
    if encoder not in _final_norms:
        read = partial(read_final_norm, context.model.model, context.files.commit, layers)
        _final_norms[encoder] = await in_daemon_thread(read)
    return _final_norms[encoder]


def _mean_square(vector: Numbers, norm: FinalNorm) -> float:
    shift = norm.shift or [0.0] * len(vector)
    return fmean(((value - by) / scale) ** 2 for value, by, scale in zip(vector, shift, norm.scale, strict=True))


async def _check_scores(
    backend: Backend, encoder: InputEncoder, inputs: list[ModelInput], scores: list[Numbers]
) -> Finding:
    """The engine must read the token types, and leave the activation to the gateway."""
    if encoder.pooler.sigmoid and all(0 <= score <= 1 for (score,) in scores):
        cause = "The engine ignores `use_activation: false`, so the sigmoid would be applied twice."
        fix = "Upgrade the engine. If these are the model's own logits, add `scores` to `accept`."
        return Finding("scores", "failed", "its logits are all between 0 and 1", QUESTION, cause=cause, fix=fix)
    if not encoder.has_types:
        return Finding("scores", "passed", "scores are logits, and the model has no token types")
    untyped = await ask(backend, [replace(each, second_type_at=None, texts=None) for each in inputs])
    if all(math.isclose(left, right, abs_tol=1e-3) for (left,), (right,) in zip(scores, untyped, strict=True)):
        cause, fix = "The engine cannot tell the query from the document.", "Use a version of vLLM that is listed."
        return Finding("scores", "failed", "it ignores token types", QUESTION, cause=cause, fix=fix)
    return Finding("scores", "passed", "scores are logits, and the engine reads the token types")
