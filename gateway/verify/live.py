"""What a check of a running replica is given, and what it gives back."""

from msgspec import Struct

from gateway.backends.base import Backend, EngineInfo
from gateway.config.schema import ModelConfig
from gateway.prompt.budget import Window
from gateway.types.image import ImageProfile
from gateway.verify.report import Finding


class Result(Struct, frozen=True):
    """As it was found. `accept` is applied when it is read."""

    findings: list[Finding]
    is_settled: bool = True  # by an answer or a refusal. Any other error may pass, so the probe is sent again
    adapters: frozenset[str] = frozenset()
    inert_adapters: frozenset[str] = frozenset()  # under these names it answers as the base model does
    image_profile: ImageProfile | None = None
    scores: list[float] = []


class Subject(Struct, frozen=True):
    """A replica that has started."""

    backend: Backend
    engine: EngineInfo
    window: Window
    model: ModelConfig
    earlier: Result = Result([])  # what this check found the last time
