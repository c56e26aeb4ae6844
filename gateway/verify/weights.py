"""Checks that the model continues easy texts correctly, which shows that our ids suit its weights."""

from contextlib import aclosing

from gateway.backends.base import Backend
from gateway.output.validation import DeltaValidator
from gateway.prompt.text_form import text_form
from gateway.prompt.tokenizer import ModelTokenizer
from gateway.types.generation import Generation, Sampling
from gateway.types.prompt import Prompt
from gateway.verify.live import Result, Subject
from gateway.verify.report import Finding

SEQUENCES = (
    ("Monday, Tuesday, Wednesday, Thursday,", "friday"),
    ("January, February, March, April, May,", "june"),
    ("one, two, three, four, five, six,", "seven"),
)
# An encoder-decoder model answers a text, and does not continue it.
QUESTIONS = (("translate English to German: The house", "haus"), ("translate English to French: The house", "maison"))


async def continuation(backend: Backend, tokenizer: ModelTokenizer, text: str, tokens: int) -> str:
    return await greedy_reply(backend, tokenizer, tokenizer.from_text(text), tokens, Sampling(temperature=0))


def probe_generation(
    backend: Backend, tokenizer: ModelTokenizer, prompt: Prompt, tokens: int, sampling: Sampling
) -> Generation:
    form = text_form(tokenizer, prompt) if backend.takes_text else None
    return Generation(
        ids=prompt.ids,
        text=form.text if form else "".join(prompt.pieces or ()),
        max_tokens=tokens,
        sampling=sampling,
        stop_ids=tokenizer.stop_ids,
    )


async def greedy_reply(
    backend: Backend, tokenizer: ModelTokenizer, prompt: Prompt, tokens: int, sampling: Sampling
) -> str:
    """The text of a probe's reply, without special tokens."""
    generation = probe_generation(backend, tokenizer, prompt, tokens, sampling)
    validator, vocabulary = DeltaValidator(tokenizer, generation), tokenizer.vocabulary
    ids: list[int] = []
    async with aclosing(backend.generate(generation)) as deltas:
        async for delta in deltas:
            validator.validate(delta)
            ids += delta.ids
            if len(ids) > tokens:
                break
    ends = tokenizer.stop_ids | vocabulary.special_ids
    return vocabulary.decode(id_ for id_ in ids[:tokens] if id_ not in ends)


async def check_weights(replica: Subject, tokenizer: ModelTokenizer) -> Result:
    answers = []
    for text, expected in (QUESTIONS if tokenizer.files.is_encoder_decoder else ()) + SEQUENCES:
        answer = await continuation(replica.backend, tokenizer, text, 4)
        if expected in answer.lower():
            return Result([Finding("weights", "passed", f"{text!r} goes on with {answer!r}")])
        answers.append((text, answer))
    summary = f"the model continued none of {len(answers)} easy texts; this one went on with {answers[0][1]!r}"
    cause = "The tokenizer is another model's, or the weights are damaged."
    fix = "Use the tokenizer that came with the weights. If the model knows no English, add `weights` to `accept`."
    return Result([Finding("weights", "failed", summary, answers[0][0], cause=cause, fix=fix)])
