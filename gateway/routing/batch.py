"""Carries one batch of inputs to a replica, and to another if that one fails."""

import asyncio

from gateway.backends.base import BackendError, StalledError
from gateway.output.vectors import validate_vectors
from gateway.prompt.limit import input_too_long
from gateway.replicas.replica import Replica
from gateway.routing.request import Request
from gateway.routing.slot import Slot
from gateway.telemetry.record import RequestRecord
from gateway.types.errors import ApiError, invalid
from gateway.types.pooling import Batch, Vector


class BatchRequest(Request, frozen=True, kw_only=True):
    batch: Batch
    parameter: str

    def refusal_by(self, replica: Replica) -> ApiError | None:
        if error := super().refusal_by(replica):
            return error
        inputs, window = self.batch.inputs, replica.window
        longest = max(len(each.ids) for each in inputs)
        if window and longest > window.max_prompt_tokens:
            return input_too_long(self.parameter, f"{longest} tokens", window.max_prompt_tokens)
        if replica.backend.takes_pairs_as_text and any(each.second_type_at and not each.texts for each in inputs):
            problem = "this model's backend takes only text, and no text gives these tokens"
            return invalid(self.parameter, problem, "not_expressible_as_text")
        rows = replica.engine.embedding_rows if replica.engine else None
        if rows and rows < replica.backend.context.vocabulary.size and max(max(each.ids) for each in inputs) >= rows:
            return invalid(self.parameter, f"has a token beyond the model's {rows} embeddings")
        return None


async def run_batch(slot: Slot, request: BatchRequest, record: RequestRecord) -> list[Vector]:
    attempts = 0
    with slot:
        while True:
            replica = await slot.take(request)
            try:
                return await _attempt(slot, replica, request.batch, record)
            except BackendError as failure:
                if slot.put_back(failure):
                    continue
                slot.fail(failure)
                slot.raise_if_spent(attempts := attempts + 1, request, failure)


async def _attempt(slot: Slot, replica: Replica, batch: Batch, record: RequestRecord) -> list[Vector]:
    """Counts its tokens if they were read, and also if the client leaves while they are."""
    tokens, timeout = batch.tokens, slot.scheduler.config.first_token_timeout_seconds
    try:
        async with asyncio.timeout(timeout):
            pooled = await replica.backend.pool(batch)
        if pooled.prompt_tokens not in (None, tokens):
            # It cut or added tokens, so these are the vectors of other inputs.
            slot.report_token_mismatch(replica, tokens, pooled.prompt_tokens or 0)
            raise BackendError(f"the engine read {pooled.prompt_tokens} tokens in place of {tokens}")
        validate_vectors(pooled.vectors, batch, replica.backend.context.pooler, replica.model.accept)
        replica.deltas += 1
        return pooled.vectors
    except (TimeoutError, BackendError) as error:
        tokens = 0
        raise error if isinstance(error, BackendError) else StalledError(f"no answer came in {timeout:g} s") from None
    finally:
        record.usage.prompt_tokens += tokens
        replica.metrics.prompt_tokens.inc(tokens)
