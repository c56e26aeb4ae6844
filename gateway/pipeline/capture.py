"""Notes what a model got and wrote for one request, however that request ends."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine
from datetime import UTC, datetime
from functools import partial
from itertools import chain

from msgspec.structs import replace

from gateway.pipeline.as_request import as_request
from gateway.pipeline.choice import Deliver
from gateway.pipeline.plan import Choice, Plan
from gateway.prompt.prompter import Prompter
from gateway.telemetry.captures import VERSION, Capture, CapturedChoice, Captures
from gateway.telemetry.record import RequestRecord
from gateway.types.job import Job
from gateway.types.update import Update

Write = Callable[[Deliver], Coroutine[None, None, list[Update]]]


async def captured(
    captures: Captures,
    asked: Job,
    plan: Plan[Choice],
    prompter: Prompter,
    record: RequestRecord,
    write: Write,
    deliver: Deliver,
) -> list[Update]:
    streamed, endings = defaultdict[int, list[int]](list), list[Update]()

    def note(update: Update) -> Awaitable[None]:
        streamed[update.choice] += update.ids
        return deliver(update)

    try:
        endings += await write(note)
        return endings
    finally:
        per_prompt = asked.choices_per_prompt
        choices = [_ended(each, per_prompt) for each in endings]
        choices = choices or [CapturedChoice(each.index // per_prompt, streamed[each.index]) for each in plan.parts]
        prompts = [each.prompt.ids for each in plan.parts[::per_prompt]]
        as_it_stands = replace(record, notices=set(record.notices))  # a fallback would change it
        size = plan.size + asked.size + 40 * record.usage.completion_tokens
        captures.add(partial(_capture, asked, prompts, choices, prompter, as_it_stands, datetime.now(UTC)), size)


def _ended(update: Update, per_prompt: int) -> CapturedChoice:
    finish = update.finish
    assert finish is not None and finish.tokens is not None
    tokens, prompt = finish.tokens, update.choice // per_prompt
    return CapturedChoice(
        prompt, tokens.ids, tokens.inserted, finish.ended_by, finish.requested_stop, finish.truncation
    )


def _capture(
    asked: Job,
    prompts: list[list[int]],
    choices: list[CapturedChoice],
    prompter: Prompter,
    record: RequestRecord,
    time: datetime,
) -> Capture:
    path, body = as_request(asked)
    ids = sorted(set(chain(*prompts, *(choice.token_ids for choice in choices))))
    return Capture(
        version=VERSION,
        custom_id=record.id,
        time=time.isoformat(timespec="seconds"),
        key=record.key,
        url=f"/v1{path}",
        body=body,
        model=record.served_name,
        backend=record.backend,
        replica=record.url,
        provenance=record.provenance.get(record.backend),
        sampling=record.shown_sampling,
        notices=sorted(record.notices),
        prompt_token_ids=prompts,
        choices=choices,
        token_texts={id_: prompter.vocabulary.bytes_of(id_).decode(errors="backslashreplace") for id_ in ids},
        control_ids=[id_ for id_ in ids if id_ in prompter.marker_ids],
    )
