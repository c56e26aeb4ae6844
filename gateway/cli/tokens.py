"""`gateway tokens`: what the model gets for a conversation, each token over its id."""

import asyncio
import re
from collections.abc import Iterator, Sequence
from itertools import cycle
from pathlib import Path

import httpx
import msgspec
from msgspec import Struct
from msgspec.structs import asdict
from rich.cells import cell_len
from rich.text import Text

from gateway.access.caller import Caller, Resources
from gateway.api.http.parsing import Json, convert, decode
from gateway.api.openai.tokens import TokenizeRequest
from gateway.cli.request_files import find_captures
from gateway.cli.terminal import new_console, visible
from gateway.config.schema import Config
from gateway.fleet.names import Names
from gateway.fleet.served import served_model
from gateway.model.files import read_text
from gateway.pipeline.counting import prompt_on
from gateway.pipeline.tokenized import token_names
from gateway.prompt.load import load_tokenizer
from gateway.prompt.prompter import Prompter
from gateway.telemetry.captures import CapturedChoice
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.record import RequestRecord
from gateway.types.errors import ApiError, SetupError

_TEXT_STYLES = ("cyan", "green", "yellow", "blue")
_REPLY_PREFIX = re.compile("^(chatcmpl-|cmpl-|resp_|msg_)")
_CONTROL_STYLE = "bold reverse magenta"


class _Tokens(Struct, frozen=True):
    """As /tokenize gives them."""

    tokens: list[int]
    token_texts: list[str]
    control_ids: frozenset[int]


def show_tokens(config: Config, name: str | None, fields: Json) -> None:
    names = Names(config.models, config.aliases)
    name, choices = name or names.only(None), ", ".join(names.allowed(None))
    if name is None:
        raise SetupError(f"Choose a model with --model: {choices}")
    if not names.targets(name):
        raise SetupError(f"The file has no model named {name}. It has: {choices}")
    record = RequestRecord("tokens")
    try:
        job = TokenizeRequest.read(fields, record.notify, ignores_unknown=True).to_job(0)
        target = names.resolve(name, None, job.input, by_opening=not config.turns.keep)[0]
        model = next(model for model in config.models if model.name == target.model)
        if model.upstream:
            raise SetupError(f"{visible(model.name)} is hosted by someone else, so its tokens cannot be shown")
        tokenizer, kind = load_tokenizer(model, serving=False), f" for {visible(target.name)}" if target.alias else ""
        if (text := _lone_text(fields)) is not None and not (isinstance(tokenizer, Prompter) and tokenizer.template):
            job = TokenizeRequest(prompt=text).to_job(0)
            kind = kind if tokenizer.files.pooler else " (as a completion: the model has no chat template)"
        caller = Caller(None, record, Resources(metrics := Metrics()))
        prompt = asyncio.run(prompt_on(served_model(model, tokenizer, metrics, 1), target, job, caller))
    except ApiError as error:
        raise SetupError(visible(error.message)) from None
    turns = None
    if record.turns and config.turns.keep and job.exact_turns:
        turns = "written by the template. A running gateway uses the ids that it kept, which --server shows"
    tokens = convert({"tokens": prompt.ids, **token_names(prompt.ids, tokenizer)}, _Tokens)
    _show(tokens, kind, sorted(record.notices), turns)


def show_served_tokens(url: str, key: str | None, name: str | None, fields: Json) -> None:
    """Only a running gateway knows the turns that it has kept."""
    body = fields | {"return_token_strs": True} | ({"model": name} if name else {})
    address = url.rstrip("/").removesuffix("/v1") + "/tokenize"
    try:
        reply = httpx.post(address, json=body, headers={"authorization": f"Bearer {key}"} if key else {}, timeout=60)
        if reply.status_code != 200:
            raise SetupError(f"{visible(address)} answered {reply.status_code}: {visible(reply.text[:500])}")
        tokens = msgspec.json.decode(reply.content, type=_Tokens)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, msgspec.MsgspecError) as error:
        raise SetupError(f"{visible(address)} gave no tokens: {visible(str(error))}") from None
    notices = reply.headers.get_list("x-gateway-notice", split_commas=True)
    _show(tokens, "", notices, reply.headers.get("x-gateway-turns"))


def show_captured(folder: Path, id_: str) -> None:
    """A reply's own id is the request's, with a prefix."""
    if not (captures := find_captures(folder, id_) or find_captures(folder, _REPLY_PREFIX.sub("", id_))):
        raise SetupError(f"{folder} has no capture with the id {visible(id_)}. That is a reply's `x-request-id`")
    console = new_console()
    for capture in captures:
        about = {name: getattr(capture, name) for name in ("time", "key", "model", "backend", "replica")}
        about |= asdict(capture.provenance) | {"model": capture.model} if capture.provenance else {}
        about |= capture.sampling | {"stop": capture.body.get("stop"), "notices": capture.notices or None}
        console.print(_listed(about), soft_wrap=True)
        for number, ids in enumerate(capture.prompt_token_ids):
            runs = [(f"The model got {len(ids):,} tokens.", ids)]
            runs += [(_ending(choice), choice.token_ids) for choice in capture.choices if choice.prompt == number]
            for heading, run in runs:
                console.print(f"\n{heading}", style="bold", soft_wrap=True)
                _print_rows(_Tokens(run, [capture.token_texts[id_] for id_ in run], frozenset(capture.control_ids)))


def _ending(choice: CapturedChoice) -> str:
    about = {
        name: getattr(choice, name) or None for name in ("ended_by", "stop_reason", "truncation", "inserted_tokens")
    }
    return f"It wrote {len(choice.token_ids):,} tokens. {_listed(about) or 'The request failed, or its client left.'}"


def _listed(values: Json) -> str:
    shown = (f"{name}={msgspec.json.encode(value).decode()}" for name, value in values.items() if value is not None)
    return visible(" ".join(shown))


def _print_rows(tokens: _Tokens) -> None:
    console = new_console()
    for pieces, ids in _rows(tokens, console.width):
        console.print(Text("\n").join([pieces, ids]), soft_wrap=True)


def _show(tokens: _Tokens, kind: str, notices: Sequence[str], turns: str | None) -> None:
    console = new_console()
    _print_rows(tokens)
    controls = sum(id_ in tokens.control_ids for id_ in tokens.tokens)
    console.print(f"\n{len(tokens.tokens):,} tokens{kind}. Control tokens, with ids in brackets: {controls:,}.")
    if turns:
        console.print(f"The model's own turns: {visible(turns)}.")
    for notice in notices:
        console.print(f"Notice: {visible(notice)}", style="yellow")


def _lone_text(fields: Json) -> str | None:
    match fields.get("messages"):
        case [{"role": "user", "content": str(text)}]:
            return text
    return None


def request_fields(text: str | None, system: str | None, messages_file: Path | None) -> Json:
    if messages_file is not None:
        if text is not None or system is not None:
            raise SetupError("Give either a file of messages or a text, not both")
        try:
            saved = decode(read_text(messages_file))
            fields = saved if isinstance(saved, dict) else {"messages": saved}
            TokenizeRequest.read(fields, lambda *_: None, ignores_unknown=True)  # so that an error names the file
            return fields
        except ApiError as error:
            raise SetupError(f"{messages_file}: {visible(error.message)}") from None
    if text is None:
        raise SetupError("Give the user's text, or a file of messages")
    try:
        (text + (system or "")).encode()
    except UnicodeEncodeError:
        raise SetupError("The text is not UTF-8") from None
    instructions = [] if system is None else [{"role": "system", "content": system}]
    return {"messages": [*instructions, {"role": "user", "content": text}]}


def _rows(tokens: _Tokens, width: int) -> Iterator[tuple[Text, Text]]:
    """A row ends where the screen or the prompt's line does."""
    pieces, ids, used = Text(), Text(), 0
    for id_, text, style in zip(tokens.tokens, tokens.token_texts, cycle(_TEXT_STYLES)):
        piece = visible(text).replace(" ", "␣")
        number, style = (f"[{id_}]", _CONTROL_STYLE) if id_ in tokens.control_ids else (str(id_), style)
        cell = 1 + max(cell_len(piece), len(number))
        if used and used + cell > width:
            yield pieces, ids
            pieces, ids, used = Text(), Text(), 0
        pieces.append(piece, style).append(" " * (cell - cell_len(piece)))
        ids.append(number.ljust(cell), "magenta" if id_ in tokens.control_ids else "dim")
        used = width if text.endswith("\n") else used + cell
    if used:
        yield pieces, ids
