"""The seam between the gateway and an engine. A backend does I/O and translates errors; policy sits above."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import ClassVar

from msgspec import Struct

from gateway.config.schema import BackendConfig, ModelConfig
from gateway.model.files import ModelFiles, Pooler
from gateway.model.vocabulary import Vocabulary
from gateway.telemetry.metrics import BackendMetrics
from gateway.types.generation import Delta, Generation, Sampling, Schema
from gateway.types.image import Image
from gateway.types.notice import Notices
from gateway.types.pooling import Batch, Pooled

# Fields of Sampling that few engines have. A server ignores what it does not know, so a backend must name them.
_OPTIONAL = (
    *("typical_p", "scaled_frequency_penalty", "watermark", "prompt_logprobs"),
    *("regex", "choice", "grammar", "min_tokens", "ignore_eos", "cache_salt"),
)


class EngineInfo(Struct, frozen=True, kw_only=True):
    context_length: int
    max_prompt_tokens: int | None = None
    max_grammar_tokens: int | None = None
    slots: int | None = None
    source: str | None = None  # the Hub id or path that a server says it has loaded
    adapters: frozenset[str] = frozenset()  # the names of those that it has loaded
    adapter_errors: dict[str, str] = {}  # why it could not load others
    # What an in-process engine lets verification see:
    embedding_rows: int | None = None
    pieces: dict[int, str] | None = None
    decoder_start: str | None = None


class Load(Struct, frozen=True):
    """An engine's generations, for all its clients. It may be a moment old."""

    running: int
    waiting: int  # for room


class Refusal(Struct, frozen=True):
    parameter: str  # a field of Sampling, or "alternatives" for the number in `logprobs`
    reason: str


class BackendError(Exception):
    """The generation failed. The engine may still be healthy.

    `summary` is in our words, and safe to show. `detail` is in the engine's, which may quote a prompt or a path.
    """

    def __init__(self, summary: str, detail: object = "") -> None:
        self.summary, self.detail = summary, str(detail)[:500]
        super().__init__(f"{summary}: {self.detail}" if self.detail else summary)


class UnreachableError(BackendError):
    """The engine is gone."""


class NotConnectedError(UnreachableError):
    """It was gone already, and never got the request."""


class StalledError(BackendError):
    """The engine sent nothing in time."""


class BusyError(BackendError):
    """The engine is healthy and full. A request that has no token yet goes back to the queue."""


class OutOfSocketsError(BusyError):
    """The gateway itself has no file or port left for a connection. The engine was never asked."""


class RejectedError(BackendError):
    """The engine calls the request invalid. That is no fault of the replica's, and another backend may take it."""


class BackendContext(Struct, frozen=True):
    config: BackendConfig
    model: ModelConfig
    files: ModelFiles
    vocabulary: Vocabulary
    metrics: BackendMetrics | None = None  # for an engine that has statistics of its own

    @property
    def pooler(self) -> Pooler:
        assert self.files.pooler is not None
        return self.files.pooler

    @property
    def weights(self) -> tuple[str, str | None]:
        """The folder or Hub id that an in-process engine loads, and its revision.

        That is the commit of the model's files: a branch may have moved by the time an engine restarts.
        """
        return (self.config.model, None) if self.config.model else (self.model.model, self.files.commit)


class Backend(ABC):
    # The engine-specific configuration keys that it takes. The default suits an in-process engine.
    options: ClassVar[tuple[str, ...]] = ("model", "devices", "engine_args")
    quantizations: ClassVar[tuple[str, ...] | None] = None  # None: any name
    extra: ClassVar[tuple[str, str] | None] = None  # the library that it imports, and the extra that installs it
    restarts_when_down: ClassVar[bool] = False  # its health check would take a hung engine for a live one
    takes_text: ClassVar[bool] = False
    takes_images: ClassVar[bool] = False
    images_fix: ClassVar[str] = ""  # for an engine of this kind that fails the check `images`
    grammar_fix: ClassVar[str] = ""  # and the check `grammar`
    cached_tokens_fix: ClassVar[str] = ""  # for one that reports them only under a flag
    tasks: ClassVar[tuple[str, ...]] = ("generate",)
    takes_pairs_as_text: ClassVar[bool] = False  # it has no way to be given token types beside ids
    hides_adapters: ClassVar[bool] = False  # it lists none, and runs the base model for a name that it does not know
    adapter_fix: ClassVar[str] = "Give the adapter's requests another kind of backend: this one loads no adapters."
    default_concurrency: ClassVar[int] = 256
    unsupported: ClassVar[tuple[str, ...]] = ()  # fields of Sampling
    supported: ClassVar[tuple[str, ...]] = ()  # of the optional ones
    # It has a grammar, and a `logit_bias` that the gateway may add by itself. One engine of such a kind may lack that.
    forbids_tokens = False

    def __init__(self, context: BackendContext) -> None:
        self.context = context
        self._lacking = [name for name in (*self.unsupported, *_OPTIONAL) if name not in self.supported]

    @classmethod
    def config_problem(cls, config: BackendConfig) -> str | None:
        for key in ("url", "api_key", "ca_file", "discover", "model", "devices", "engine_args"):
            if getattr(config, key) and key not in cls.options:
                return f"`{key}` does not apply to a {config.type} backend"
        if "url" in cls.options and not config.url:
            return "`url` must be an address such as http://host:8080"
        if cls.quantizations and config.quantization not in (None, *cls.quantizations):
            return f"`quantization` on a {config.type} backend can only be {', '.join(cls.quantizations)}"
        return None

    @classmethod
    def model_problem(cls, files: ModelFiles) -> str | None:
        return None if files.task in cls.tasks else f"it cannot {files.task}, which is this model's task"

    @classmethod
    def gpu_shares(cls, config: BackendConfig) -> dict[object, float]:
        """The share of each GPU's memory that it reserves, where the configuration alone says that."""
        return {}

    @abstractmethod
    async def start(self) -> EngineInfo:
        """Loads or reaches the engine. Called again after a failure, and harmless while it runs."""

    @abstractmethod
    async def check_health(self) -> None:
        """Raises a BackendError unless the engine is there."""

    @abstractmethod
    def generate(self, generation: Generation) -> AsyncGenerator[Delta, None]:
        """Closing the generator aborts the generation."""

    @abstractmethod
    async def close(self) -> None:
        """Frees the engine or its connections. An engine in this process may then be started again."""

    async def pool(self, batch: Batch) -> Pooled:
        """For the tasks other than `generate`. Cancelling it aborts the batch."""
        raise NotImplementedError

    async def reported_load(self) -> Load | None:
        """None if the engine does not report it."""
        return None

    async def count_image(self, image: Image) -> int:
        """The length of a prompt with this image. The rest of the prompt may be anything, but always the same."""
        raise NotImplementedError

    async def tokenize(self, text: str) -> list[int] | None:
        """The engine's own ids for a text, if it has a tokenizer."""
        return None

    async def prefill(self, text: str) -> list[int] | None:
        """The ids that the weights got for a text, if the engine takes text and reports them."""
        return None

    async def score(self, generation: Generation) -> list[float]:
        """The logprob of each token of a short prompt but the first. Raises RejectedError if the engine cannot tell."""
        if refusal := self.refusal(generation.sampling):
            raise RejectedError("it gives a prompt no logprobs", refusal.reason)
        async with aclosing(self.generate(generation)) as deltas:
            async for delta in deltas:
                if delta.prompt_logprobs:
                    return [each.chosen for each in delta.prompt_logprobs]
        raise RejectedError("it gave the prompt no logprobs")

    def notices(self, sampling: Sampling) -> Notices:
        """What the client must be told when this engine serves such a request."""
        return ()

    def enforced(self, schema: Schema) -> Schema:
        """Without the keywords that this engine is not given."""
        return schema

    def refusal(self, sampling: Sampling) -> Refusal | None:
        parameter = next(filter(sampling.uses, self._lacking), None)
        return Refusal(parameter, f"{self.context.config.type} cannot honour it") if parameter else None
