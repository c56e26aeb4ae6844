"""The table of live checks: what a replica is asked, when, and which requests wait for its answer."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

from msgspec import Struct

from gateway.backends import backend_class
from gateway.backends.base import Backend
from gateway.config.schema import CheckName, ModelConfig
from gateway.prompt.inputs import InputEncoder
from gateway.prompt.prompter import Prompter
from gateway.prompt.tokenizer import ModelTokenizer
from gateway.verify.adapters import check_adapters
from gateway.verify.agreement import score_reference_chat
from gateway.verify.cached_tokens import check_cached_tokens
from gateway.verify.engine_template import check_engine_template
from gateway.verify.grammar import check_grammar, grammar_error_finding
from gateway.verify.images import check_images, images_error_finding
from gateway.verify.live import Result, Subject
from gateway.verify.pooling import check_outputs, fixed_outputs
from gateway.verify.replica import check_tokenizer
from gateway.verify.report import Finding
from gateway.verify.weights import check_weights


class LiveCheck(Struct, frozen=True):
    name: CheckName
    tokenizer: type[ModelTokenizer]  # it is for the models that have one of this class
    ask: Callable[[Subject, Any], Awaitable[Result]]
    period: int | None  # in verifications. None: once for each start of the replica
    # Those that gate all requests run in turn, and the first to fail ends them. The others run beside the traffic.
    gates: Literal["all requests", "some requests", "by a vote", "nothing"]
    applies: Callable[[ModelConfig, Any], bool] = lambda _model, _tokenizer: True
    explain: Callable[[Backend, str], Finding] | None = None  # an engine's error, if that counts against it
    parts: Callable[[ModelConfig], int] = lambda _model: 1  # each may take as long as a first token


def _has_adapters(model: ModelConfig, _: Prompter) -> bool:
    return bool(model.adapters)


def _with_base(model: ModelConfig) -> int:
    return 1 + len(model.adapters)


def _has_peers(model: ModelConfig, _: ModelTokenizer) -> bool:
    return len(model.backends) > 1 or any(backend.discover for backend in model.backends)


def _has_server(model: ModelConfig, _: Prompter) -> bool:
    return not all(backend.in_process for backend in model.backends)


def _takes_images(model: ModelConfig, prompter: Prompter) -> bool:
    return prompter.image_id is not None and model.images.max_count > 0


def _may_hide_cached_tokens(model: ModelConfig, _: Prompter) -> bool:
    return any(backend_class(backend.type).cached_tokens_fix for backend in model.backends)


CHECKS = (
    # First, since with a tokenizer known to be wrong, the other probes' ids could crash the engine.
    LiveCheck("tokenize", ModelTokenizer, check_tokenizer, 1, "all requests"),
    LiveCheck("weights", Prompter, check_weights, None, "all requests"),
    LiveCheck("weights", InputEncoder, check_outputs, 1, "all requests"),  # a restart can change an engine's pooling
    LiveCheck("grammar", Prompter, check_grammar, None, "some requests", explain=grammar_error_finding),
    LiveCheck("adapters", Prompter, check_adapters, 1, "some requests", _has_adapters, parts=_with_base),
    # Weights seldom change without a restart.
    LiveCheck("agreement", Prompter, score_reference_chat, 10, "by a vote", _has_peers),
    LiveCheck("agreement", InputEncoder, fixed_outputs, 1, "by a vote", _has_peers),
    LiveCheck("images", Prompter, check_images, 1, "some requests", _takes_images, images_error_finding),
    LiveCheck("cached_tokens", Prompter, check_cached_tokens, None, "some requests", _may_hide_cached_tokens),
    LiveCheck("engine_template", Prompter, check_engine_template, 1, "nothing", _has_server),
)


def checks_for(model: ModelConfig, tokenizer: ModelTokenizer) -> list[LiveCheck]:
    return [check for check in CHECKS if isinstance(tokenizer, check.tokenizer) and check.applies(model, tokenizer)]
