"""`gateway tokens`: what the model gets for a conversation, each token over its id."""

import asyncio
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

from rich.cells import cell_len
from rich.text import Text

from gateway.access.caller import Caller, Resources
from gateway.api.http.parsing import convert, decode
from gateway.api.openai.tokens import TokenizeRequest
from gateway.cli.terminal import new_console, visible
from gateway.config.schema import Config
from gateway.fleet.names import Names, placed_by
from gateway.fleet.served import served_model
from gateway.model.files import read_text
from gateway.pipeline.counting import prompt_on
from gateway.prompt.load import load_tokenizer
from gateway.prompt.prompter import Prompter
from gateway.prompt.tokenizer import ModelTokenizer
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.record import RequestRecord
from gateway.types.errors import ApiError, SetupError
from gateway.types.prompt import Prompt

_TEXT_STYLES = ("cyan", "green", "yellow", "blue")
_CONTROL_STYLE = "bold reverse magenta"


def show_tokens(
    config: Config, name: str | None, *, text: str | None, system: str | None, messages_file: Path | None
) -> None:
    names = Names(config.models, config.aliases)
    name, choices = name or names.only(None), ", ".join(names.allowed(None))
    if name is None:
        raise SetupError(f"Choose a model with --model: {choices}")
    if not names.targets(name):
        raise SetupError(f"The file has no model named {name}. It has: {choices}")
    record = RequestRecord("tokens")
    try:
        job = _request(text, system, messages_file, record).to_job(0)
        target = names.resolve(name, None, placed_by(job.input, by_opening=not config.turns.keep))[0]
        model = next(model for model in config.models if model.name == target.model)
        tokenizer, kind = load_tokenizer(model, serving=False), f" for {visible(target.name)}" if target.alias else ""
        if text is not None and system is None and not (isinstance(tokenizer, Prompter) and tokenizer.template):
            job = TokenizeRequest(prompt=text).to_job(0)
            kind = kind if tokenizer.files.pooler else " (as a completion: the model has no chat template)"
        caller = Caller(None, record, Resources(metrics := Metrics()))
        prompt = asyncio.run(prompt_on(served_model(model, tokenizer, metrics, 1), target, job, caller))
    except ApiError as error:
        raise SetupError(visible(error.message)) from None

    console = new_console()
    for pieces, ids in _rows(tokenizer, prompt, console.width):
        console.print(Text("\n").join([pieces, ids]), soft_wrap=True)
    controls = len(tokenizer.encoder.control_ids(prompt.ids))
    console.print(f"\n{len(prompt.ids):,} tokens{kind}. Control tokens, with ids in brackets: {controls:,}.")
    for notice in sorted(record.notices):
        console.print(f"Notice: {notice}", style="yellow")


def _request(
    text: str | None, system: str | None, messages_file: Path | None, record: RequestRecord
) -> TokenizeRequest:
    if messages_file is not None:
        if text is not None or system is not None:
            raise SetupError("Give either a file of messages or a text, not both")
        try:
            saved = decode(read_text(messages_file))
            fields = saved if isinstance(saved, dict) else {"messages": saved}
            return TokenizeRequest.read(fields, record.notify, ignores_unknown=True)
        except ApiError as error:
            raise SetupError(f"{messages_file}: {visible(error.message)}") from None
    if text is None:
        raise SetupError("Give the user's text, or a file of messages")
    try:
        (text + (system or "")).encode()
    except UnicodeEncodeError:
        raise SetupError("The text is not UTF-8") from None
    instructions = [] if system is None else [{"role": "system", "content": system}]
    return convert({"messages": [*instructions, {"role": "user", "content": text}]}, TokenizeRequest)


def _rows(tokenizer: ModelTokenizer, prompt: Prompt, width: int) -> Iterator[tuple[Text, Text]]:
    """A row ends where the screen or the prompt's line does."""
    control_ids = set(tokenizer.encoder.control_ids(prompt.ids))
    pieces, ids, used = Text(), Text(), 0
    for id_, style in zip(prompt.ids, cycle(_TEXT_STYLES)):
        data = tokenizer.vocabulary.bytes_of(id_)
        # A token may hold part of a character.
        piece = visible(data.decode(errors="backslashreplace")).replace(" ", "␣")
        number, style = (f"[{id_}]", _CONTROL_STYLE) if id_ in control_ids else (str(id_), style)
        cell = 1 + max(cell_len(piece), len(number))
        if used and used + cell > width:
            yield pieces, ids
            pieces, ids, used = Text(), Text(), 0
        pieces.append(piece, style).append(" " * (cell - cell_len(piece)))
        ids.append(number.ljust(cell), "magenta" if id_ in control_ids else "dim")
        used = width if data.endswith(b"\n") else used + cell
    if used:
        yield pieces, ids
