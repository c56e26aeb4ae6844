"""/tokenize and /detokenize, in vLLM's shape. They also serve a model that failed its checks, to show why."""

import asyncio

from msgspec import Struct

from gateway.access.limits import Limits
from gateway.api.exchange import Exchange
from gateway.api.messages import ChatMessages, conversation_of, read_messages
from gateway.api.parsing import Json, parse_body
from gateway.api.tools import read_tools
from gateway.config.schema import KeyConfig
from gateway.errors import invalid
from gateway.fleet.fleet import Fleet
from gateway.fleet.served import ServedModel
from gateway.prompt.prompter import Prompt, Prompter


class _Tokenize(Struct, forbid_unknown_fields=True):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True  # for `prompt`; a template writes its own
    messages: ChatMessages | None = None
    tools: list[Json] | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    return_token_strs: bool = False


class _Detokenize(Struct, forbid_unknown_fields=True):
    tokens: list[int]
    model: str | None = None


class TokenRoutes:
    def __init__(self, fleet: Fleet, limits: Limits) -> None:
        self._fleet = fleet
        self._limits = limits

    async def tokenize(self, exchange: Exchange, body: bytes, key: KeyConfig | None) -> None:
        request = parse_body(body, _Tokenize)
        model = await self._admit(request.model, exchange, key)
        prompt = await asyncio.to_thread(_prompt_of, request, model.prompter)
        exchange.record.notices.update(prompt.notices)
        reply = {"count": len(prompt.ids), "max_model_len": model.context_length, "tokens": prompt.ids}
        names = await asyncio.to_thread(_names, prompt.ids, model.prompter) if request.return_token_strs else {}
        await exchange.reply(reply | {"token_strs": None} | names)

    async def detokenize(self, exchange: Exchange, body: bytes, key: KeyConfig | None) -> None:
        request = parse_body(body, _Detokenize)
        prompter = (await self._admit(request.model, exchange, key)).prompter
        ids = prompter.from_ids(request.tokens, "tokens").ids
        await exchange.reply({"prompt": await asyncio.to_thread(prompter.vocabulary.text_of, ids)})

    async def _admit(self, name: str | None, exchange: Exchange, key: KeyConfig | None) -> ServedModel:
        if name is None:
            allowed = self._fleet.allowed(key)
            if len(allowed) > 1:
                raise invalid("model", "is required when there are several", "missing_required_parameter")
            name = allowed[0].config.name if allowed else ""
        model = self._fleet.find(name, key)
        exchange.record.model = name
        await self._limits.admit_request(key, exchange.record.headers)
        return model


def _prompt_of(request: _Tokenize, prompter: Prompter) -> Prompt:
    if request.messages is None and request.prompt is not None:
        return prompter.from_text(request.prompt, automatic_tokens=request.add_special_tokens)
    if request.messages is None or request.prompt is not None:
        raise invalid("prompt", "give either `prompt` or `messages`")
    conversation = conversation_of(
        read_messages(request.messages),
        read_tools(request.tools),
        request.chat_template_kwargs,
        request.add_generation_prompt,
        request.continue_final_message,
    )
    return prompter.from_conversation(conversation)


def _names(ids: list[int], prompter: Prompter) -> Json:
    vocabulary = prompter.vocabulary
    return {
        "token_strs": [vocabulary.piece(id_) for id_ in ids],
        "token_texts": [vocabulary.bytes_of(id_).decode(errors="backslashreplace") for id_ in ids],
        "control_ids": sorted(set(ids).intersection(prompter.markers.ids.values())),
    }
