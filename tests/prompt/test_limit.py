import pytest

from gateway.prompt.limit import PromptLimit, PromptTooLongError
from gateway.types.conversation import Conversation
from tests.support.folders import load_prompter
from tests.support.needs import SMOLLM2
from tests.support.process import user

LIMIT = PromptLimit(tokens=100_000, characters=10**6)


@pytest.fixture
def lengths():
    return []


@pytest.fixture
def encode(smollm2, lengths):
    def counted(text):
        lengths.append(len(text))
        return smollm2.vocabulary.encode(text)

    return counted


def test_a_long_text_that_fits_is_encoded_once(smollm2, encode, lengths):
    text = "The quick brown fox naps. " * 10_000
    assert LIMIT.encode(encode, text) == smollm2.vocabulary.encode(text)
    assert sum(lengths) < 1.05 * len(text)


@pytest.mark.parametrize("start", ["", " information" * 20_000], ids=["dense", "dense after long tokens"])
def test_encoding_stops_soon_after_the_limit(encode, lengths, start):
    with pytest.raises(PromptTooLongError, match="more than 100000 tokens"):
        LIMIT.encode(encode, start + "7" * 4_000_000)
    assert max(lengths) <= 2**16 and sum(lengths) < len(start) + 200_000


def test_the_limit_is_exact(encode):
    assert len(LIMIT.encode(encode, "7" * 100_000)) == 100_000
    with pytest.raises(PromptTooLongError):
        LIMIT.encode(encode, "7" * 100_001)


@pytest.mark.parametrize(
    "endless",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}text{% endfor %}{% endfor %}",
        "{% for a in range(99999) %}{% set unused = range(99999) | list | tojson(indent=4) %}{% endfor %}",
    ],
)
def test_rendering_stops_at_the_limit(tmp_path, endless):
    template = "{{ messages[0].content }}{% if messages[0].content == 'For ever' %}" + endless + "{% endif %}"
    (tmp_path / "chat.jinja").write_text(template)
    prompter = load_prompter(SMOLLM2, chat_template=str(tmp_path / "chat.jinja"))
    with pytest.raises(PromptTooLongError, match="more than 1000000 characters"):
        prompter.from_conversation(Conversation(user("For ever")), limit=LIMIT)


def test_under_a_grammar_a_reasoning_models_prompt_ends_with_one_closed_block(tmp_path):
    template = "{{ messages[0].content }}{% if closed %}<think></think>{% endif %}"
    (tmp_path / "chat.jinja").write_text(template)
    prompter = load_prompter(SMOLLM2, chat_template=str(tmp_path / "chat.jinja"))

    def made(closed=False, **options):
        prompt = prompter.from_conversation(Conversation(user("Hi"), template_kwargs={"closed": closed}), **options)
        return prompter.vocabulary.decode(prompt.ids), prompt.notices

    assert made() == ("Hi", ())
    assert made(skip_reasoning=True) == ("Hi<think></think>", ("reasoning_skipped",))
    assert made(closed=True, skip_reasoning=True) == ("Hi<think></think>", ())
