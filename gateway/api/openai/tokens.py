"""/tokenize, /detokenize and /tokenizer_info, in vLLM's shape."""

from functools import partial
from typing import ClassVar

from gateway.access.caller import Caller
from gateway.api.http.exchange import Exchange
from gateway.api.http.parsing import Body, Json
from gateway.api.http.unread import ReadIf, where
from gateway.api.openai.chat import ChatRequest
from gateway.api.openai.messages import ChatMessages
from gateway.fleet.fleet import Fleet
from gateway.pipeline.counting import find_model, prompt_for
from gateway.pipeline.tokenized import prompt_details, token_names
from gateway.prompt.tokenizer import ModelTokenizer
from gateway.types.errors import invalid
from gateway.types.job import Job, Texts


class TokenizeRequest(ChatRequest, kw_only=True):
    """Any chat request, or a `prompt` in place of its messages."""

    read_if: ClassVar[ReadIf] = {
        name: where("prompt", None)
        for name in ChatRequest.__struct_fields__
        if name not in ("model", "return_token_strs")
    } | {"add_special_tokens": lambda request: request.get("prompt") is not None or not request["add_special_tokens"]}

    model: str = ""
    messages: ChatMessages | None = None  # type: ignore[assignment]
    prompt: str | None = None
    add_special_tokens: bool = True  # for `prompt`; a template writes its own

    def to_job(self, size: int) -> Job:
        if (self.messages is None) == (self.prompt is None):
            raise invalid("prompt", "give either `prompt` or `messages`")
        if self.prompt is None:
            return super().to_job(size)
        texts = Texts([self.prompt], self.add_special_tokens)
        return Job(model=self.model, input=texts, size=size, prompt_parameter="prompt")


class DetokenizeRequest(Body):
    api = "detokenize"

    tokens: list[int]
    model: str = ""
    return_token_strs: bool = False


async def tokenize(fleet: Fleet, exchange: Exchange, caller: Caller) -> Json:
    request, job = await exchange.parse(caller, TokenizeRequest, lambda body, size: (body, body.to_job(size)))
    model, prompt = await prompt_for(fleet, job, caller)
    reply = {"count": prompt.length, "max_model_len": model.context_length, "tokens": prompt.ids, "token_strs": None}
    details = partial(prompt_details, prompt.ids, prompt, job, model)
    return reply | (await caller.run(details) if request.return_token_strs else {})


async def detokenize(fleet: Fleet, exchange: Exchange, caller: Caller) -> Json:
    request = await exchange.parse(caller, DetokenizeRequest, lambda body, _: body)
    target = fleet.names.resolve(request.model, caller.key)[0]
    model = await find_model(fleet, target, caller)
    fleet.require_one_vocabulary(target, "tokens")
    ids, tokenizer = request.tokens, model.tokenizer
    if len(ids) > (most := model.prompt_limit(model.outer_window).tokens):
        raise invalid("tokens", f"at most {most} are allowed")
    reply: Json = {"prompt": await caller.run(partial(_text_of, ids, tokenizer))}
    return reply | (await caller.run(partial(token_names, ids, tokenizer)) if request.return_token_strs else {})


async def tokenizer_info(fleet: Fleet, exchange: Exchange, caller: Caller) -> Json:
    model = fleet.find(exchange.query.get("model", ""), caller.key)
    files = model.tokenizer.files
    return {name: files.special_token(name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")} | {
        "tokenizer_class": files.tokenizer_config.get("tokenizer_class"),
        "model_max_length": model.context_length,
        "chat_template": files.templates.get("default"),
    }


def _text_of(ids: list[int], tokenizer: ModelTokenizer) -> str:
    return tokenizer.vocabulary.text_of(tokenizer.from_ids(ids, "tokens").ids)
