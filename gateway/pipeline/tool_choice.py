"""Keeps a model from the tools that a request does not allow, if possible without changing its prompt.

Tools stand at a prompt's top, so a request that hides some shares nothing with the rest of its conversation.
"""

from msgspec.structs import replace

from gateway.backends import backend_class
from gateway.fleet.served import ChatModel
from gateway.types.conversation import Conversation
from gateway.types.job import ResolvedJob

_NEVER = -100.0  # the strongest bias that engines take


def with_allowed_tools(job: ResolvedJob, model: ChatModel) -> ResolvedJob:
    allowed = job.tool_choice.allowed
    if allowed is None or allowed == job.tools.keys() or not isinstance(job.input, Conversation):
        return job
    if not (openers := _openers_to_forbid(model)):
        tools = {name: tool for name, tool in job.tools.items() if name in allowed}
        return replace(job, input=replace(job.input, tools=list(tools.values()) or None), tools=tools)
    if allowed:  # their calls open as the others' do, so the parser has the gateway take over at a forbidden name
        return job
    bias = (job.sampling.logit_bias or {}) | dict.fromkeys(openers, _NEVER)
    return replace(job, sampling=replace(job.sampling, logit_bias=bias), tools={})


def _openers_to_forbid(model: ChatModel) -> list[int]:
    """Empty unless every replica can, since all get the same prompt."""
    prompter = model.prompter
    if prompter.format is None or prompter.format.calls_problem:
        return []
    if not all(backend_class(backend.type).forbids_tokens for backend in model.config.backends):
        return []
    for replica in model.scheduler.replicas:
        doubt = replica.status.grammar_problem
        if not replica.backend.forbids_tokens or (doubt and doubt.status == "warning"):
            return []
    return sorted(prompter.markers.ids[token] for token in prompter.format.syntax.call_openers)
