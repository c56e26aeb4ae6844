"""Asks the weights whether they understand our ids. It needs no second tokenizer to compare with."""

from contextlib import aclosing

from gateway.backends.base import Backend, Generation, Sampling
from gateway.prompt.prompter import Prompter
from gateway.prompt.text_form import text_form
from gateway.verify.report import Finding

SEQUENCES = (
    ("Monday, Tuesday, Wednesday, Thursday,", "friday"),
    ("January, February, March, April, May,", "june"),
    ("one, two, three, four, five, six,", "seven"),
)
# An encoder and decoder answer a text and do not carry it on.
QUESTIONS = (
    ("translate English to German: The house", "haus"),
    ("translate English to French: The house", "maison"),
)


async def continuation(backend: Backend, prompter: Prompter, text: str, tokens: int) -> str:
    prompt = prompter.from_text(text)
    form = text_form(prompter, prompt) if backend.takes_text else None
    generation = Generation(
        ids=prompt.ids,
        text=form.text if form else text,
        max_tokens=tokens,
        sampling=Sampling(temperature=0),
        stop_ids=prompter.stop_ids,
    )
    async with aclosing(backend.generate(generation)) as deltas:
        return prompter.vocabulary.decode([id_ async for delta in deltas for id_ in delta.ids])


async def check_weights(backend: Backend, prompter: Prompter) -> Finding:
    answers = []
    for text, expected in (QUESTIONS if prompter.files.is_encoder_decoder else ()) + SEQUENCES:
        answer = await continuation(backend, prompter, text, 4)
        if expected in answer.lower():
            return Finding("weights", "passed", f"{text!r} goes on with {answer!r}")
        answers.append((text, answer))
    return Finding(
        "weights",
        "failed",
        f"the model continued none of {len(answers)} easy texts; this one went on with {answers[0][1]!r}",
        answers[0][0],
        cause="The tokenizer is another model's, or the weights are damaged.",
        fix="Use the tokenizer that came with the weights. If the model knows no English, add `weights` to `accept`.",
    )
