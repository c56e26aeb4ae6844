"""Compares our rendering of a chat with the server's own. It is sent finished prompts, so that is never used."""

import re
from datetime import datetime
from itertools import zip_longest
from typing import Any

from msgspec.structs import replace

from gateway.backends.base import Backend, BackendError, BusyError, StalledError, UnreachableError
from gateway.backends.remote import RemoteBackend
from gateway.config.schema import ModelConfig
from gateway.prompt.prompter import Prompter
from gateway.prompt.template import TOOL_ROUND
from gateway.types.conversation import Conversation
from gateway.verify.chat import WITH_SYSTEM, chat_probe
from gateway.verify.live import Result, Subject
from gateway.verify.report import Difference, Finding

_CHATS = (chat_probe(), WITH_SYSTEM, Conversation(TOOL_ROUND.messages[:1], TOOL_ROUND.tools))
# They differ in every field, so the words in which their renderings differ are those that tell the time.
_CLOCKS = (datetime(2001, 2, 13, 10, 5, 6, 7), datetime(2012, 11, 25, 23, 38, 49, 50))
_WORDS = re.compile(r"\w+|\W")
_TOKENS_BEFORE, _TOKENS_AFTER = 4, 8
_CAUSE = "The server has a template or template variables of its own. They do not apply to the gateway's requests."
_FIX = (
    "Set the model's `chat_template` to the server's file, and `defaults.chat_template_kwargs` to its variables. "
    "If ours is the right one, add `engine_template` to `accept`."
)


async def check_engine_template(replica: Subject, prompter: Prompter) -> Result:
    backend, template = replica.backend, prompter.template
    if not isinstance(backend, RemoteBackend) or template is None or prompter.format is None:
        return Result([])
    variables = {name: value for name, value in _variables(replica.model, prompter) if name in template.variables}
    compared, problem = 0, "it has no route for that, or takes no template variables"
    for chat in (replace(each, template_kwargs=variables) for each in _CHATS):
        # Where the template has no place for tools, the gateway lists them itself, and no server does.
        ours = chat if prompter.format.lists_tools else replace(chat, tools=None)
        if (text := template.attempt(ours)) is None:
            continue
        try:
            theirs = await backend.tokenize_chat(chat)
        except (BusyError, StalledError, UnreachableError):
            raise
        except BackendError as error:
            problem, theirs = str(error), None
        if theirs is None:
            continue
        ids, compared = prompter.vocabulary.encode(text), compared + 1
        if ids != theirs and not await _reads_alike(backend, prompter, ours, theirs):
            return Result([_warning(prompter, text, ids, theirs)])
    if not compared:
        return Result([Finding("engine_template", "not checked", f"the server did not render a chat: {problem}")])
    return Result([Finding("engine_template", "passed", f"the server renders {compared} chats as we do")])


def _variables(model: ModelConfig, prompter: Prompter) -> list[tuple[str, Any]]:
    """Those that the configuration gives every request. The server gets them too. Of two, the later counts."""
    if model.defaults is None:
        return []
    effort = model.defaults.reasoning_effort
    for_effort = prompter.efforts.variables(effort)[0] if effort and prompter.efforts else {}
    return [*for_effort.items(), *model.defaults.chat_template_kwargs.items()]


async def _reads_alike(backend: Backend, prompter: Prompter, chat: Conversation, theirs: list[int]) -> bool:
    """But for the server's clock, and for how its tokenizer splits, which has a check of its own."""
    assert prompter.template is not None
    vocabulary, renderings = prompter.vocabulary, []
    for now in _CLOCKS:
        clock = {"strftime_now": now.strftime, "date_string": now.strftime("%d %b %Y")}  # llama.cpp sets the second
        text = prompter.template.attempt(replace(chat, template_kwargs=clock | (chat.template_kwargs or {}))) or ""
        ids = vocabulary.encode(text) if backend.takes_text else await backend.tokenize(text)
        renderings.append(_WORDS.findall(vocabulary.decode(ids or ())))
    pattern = "".join(re.escape(one) if one == other else r" ?\w++" for one, other in zip_longest(*renderings))
    return bool(re.fullmatch(pattern, vocabulary.decode(theirs)))


def _warning(prompter: Prompter, text: str, ours: list[int], theirs: list[int]) -> Finding:
    difference = Difference.between(prompter.vocabulary, ours, theirs)
    shown = slice(max(0, difference.index - _TOKENS_BEFORE), difference.index + _TOKENS_AFTER)
    left, right = (prompter.vocabulary.decode(ids[shown]) for ids in (ours, theirs))
    summary = f"our `chat_template` writes {left!r} where the server's writes {right!r}"
    return Finding("engine_template", "warning", summary, text, difference, _CAUSE, _FIX)
