"""From what an engine pooled to what the client gets."""

import math
from collections.abc import Collection

from gateway.backends.base import BackendError
from gateway.model.files import Pooler
from gateway.types.pooling import Batch, Vector, pack, unpack

_ROUNDING = 0.02  # of a length of 1, in bfloat16
_EXACTLY = 1e-6  # a vector that nobody normalised does not come this close to a length of 1


def validate_vectors(vectors: list[Vector], batch: Batch, pooler: Pooler, accept: Collection[str] = ()) -> None:
    validate_numbers(vectors, batch, pooler)
    if pooler.task != "embed":
        return
    lengths = [math.hypot(*unpack(vector)) for vector in vectors]
    if 0 in lengths:
        raise BackendError("a vector is all zeros")
    if "normalization" in accept:
        return
    worst = max(lengths, key=lambda length: abs(length - 1))
    if batch.normalize and abs(worst - 1) > _ROUNDING:
        raise BackendError(f"a vector has length {worst:.3g}, and this model's have length 1")
    if not batch.normalize and abs(worst - 1) < _EXACTLY:
        raise BackendError("the vectors have length 1, and this model's keep their own length")


def validate_numbers(vectors: list[Vector], batch: Batch, pooler: Pooler) -> None:
    if len(vectors) != len(batch.inputs):
        raise BackendError(f"the engine gave {len(vectors)} results for {len(batch.inputs)} inputs")
    for vector in vectors:
        if len(vector) != 4 * pooler.dimensions:
            raise BackendError(f"a result has {len(vector) // 4} numbers, and this model's have {pooler.dimensions}")
        exponents = vector[3::4]  # all ones in NaN and infinity, and otherwise only beyond 1e38
        if 0x7F in exponents or 0xFF in exponents:
            raise BackendError("a result has a number that is not finite; the engine may need a wider dtype")


def finished(vector: Vector, pooler: Pooler, dimensions: int | None) -> Vector:
    """A score after the model's activation, or the start of an embedding."""
    if pooler.sigmoid:
        (logit,) = unpack(vector)
        return pack([math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit)))])  # in this form it cannot overflow
    if dimensions in (None, pooler.dimensions):
        return vector
    numbers = unpack(vector)[:dimensions]
    length = (pooler.normalize and math.hypot(*numbers)) or 1
    return pack([number / length for number in numbers])
