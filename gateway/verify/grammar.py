"""Asks a replica for JSON that no model would write unless the engine enforced the schema."""

import json
from contextlib import suppress

from gateway.backends.base import Backend
from gateway.prompt.budget import Window
from gateway.prompt.prompter import Prompter
from gateway.types.conversation import Conversation
from gateway.types.errors import ApiError
from gateway.types.generation import Sampling
from gateway.types.prompt import Prompt
from gateway.verify.live import Result, Subject
from gateway.verify.report import Finding
from gateway.verify.weights import greedy_reply

_QUESTION, _ANSWER = "Hi", {"probe": "ok"}
_SAMPLING = Sampling(
    temperature=0,
    schema={
        "type": "object",
        "properties": {"probe": {"type": "string", "enum": ["ok"]}},
        "required": ["probe"],
        "additionalProperties": False,
    },
)
_TOKENS = 64  # some grammars allow runs of whitespace


async def check_grammar(replica: Subject, prompter: Prompter) -> Result:
    return Result([await _ask(replica.backend, prompter, replica.window)])


async def _ask(backend: Backend, prompter: Prompter, window: Window) -> Finding:
    if refusal := backend.refusal(_SAMPLING):
        return Finding("grammar", "not checked", f"it gets no schema: {refusal.reason}")
    prompt = _prompt(prompter)
    if len(prompt.ids) > window.max_prompt_tokens or window.room_after(len(prompt.ids)) < _TOKENS:
        return Finding("grammar", "not checked", "the context is too short for the probe")
    reply = await greedy_reply(backend, prompter, prompt, _TOKENS, _SAMPLING)
    with suppress(ValueError):
        if json.loads(reply) == _ANSWER:
            return Finding("grammar", "passed", "a reply under a schema follows it")
    summary = f"under a schema that allows only {json.dumps(_ANSWER)}, the model wrote {reply[:60]!r}"
    cause, fix = "The engine ignores the schema, or applies it only after the model's reasoning.", _fix(backend)
    if prompter.encoder.losses.loses(json.dumps(_ANSWER)):
        cause, fix = "The tokenizer cannot spell JSON.", "Send requests that need a grammar to another model."
    return Finding("grammar", "warning", summary, _QUESTION, cause=cause, fix=fix)


def grammar_error_finding(backend: Backend, problem: str) -> Finding:
    summary = f"a request with a schema failed: {problem}"
    cause = "The engine does not take a schema in the form that the gateway sends."
    return Finding("grammar", "warning", summary, _QUESTION, cause=cause, fix=_fix(backend))


def _fix(backend: Backend) -> str:
    return f"{backend.grammar_fix} If the engine does enforce schemas, add `grammar` to `accept`.".lstrip()


def _prompt(prompter: Prompter) -> Prompt:
    """Built as a request's is, since an engine may wait for the end of reasoning before it applies a grammar."""
    with suppress(ApiError):
        return prompter.from_conversation(Conversation([{"role": "user", "content": _QUESTION}]), skip_reasoning=True)
    return prompter.from_text(_QUESTION)
