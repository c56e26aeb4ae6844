"""/v1/rerank, and /v2/rerank, where Cohere's newer client posts."""

from typing import ClassVar

from msgspec import Struct

from gateway.api.http.parsing import Json
from gateway.api.retrieval.serve import PoolingBody, require_inputs, with_truncation
from gateway.config.schema import Positive
from gateway.telemetry.record import RequestRecord
from gateway.types.errors import invalid
from gateway.types.pooling import PoolingJob, PoolingResult, unpack


class Document(Struct):
    text: str


class RerankRequest(PoolingBody, kw_only=True):
    refused: ClassVar[dict[str, tuple[object, str]]] = {
        "rank_fields": (["text"], "only `text` is scored. Join the fields in it"),
        "max_chunks_per_doc": (1, "a document is scored in one piece. Split it first"),
    }

    query: str
    documents: list[str | Document]
    top_n: Positive | None = None
    return_documents: bool = False
    max_tokens_per_doc: Positive | None = None

    @property
    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

    def to_job(self, size: int) -> PoolingJob:
        if not self.query:
            raise invalid("query", "cannot be empty")
        require_inputs(texts := self.texts, "documents")
        return PoolingJob(
            model=self.model,
            inputs=texts,
            size=size,
            query=self.query,
            truncate_to=self.truncate_prompt_tokens,
            max_document_tokens=self.max_tokens_per_doc,
        )

    def reply(self, results: list[PoolingResult], record: RequestRecord) -> Json:
        scored = [
            with_truncation({"index": index, "relevance_score": unpack(result.vector)[0]}, result)
            for index, result in enumerate(results)
        ]
        best = sorted(scored, key=lambda item: -item["relevance_score"])[: self.top_n]
        if self.return_documents:
            texts = self.texts
            best = [item | {"document": {"text": texts[item["index"]]}} for item in best]
        return {"id": record.id, "results": best}
