import pytest

from gateway.output.open_json import ends_inside_json

VALUE = '{"a": [1.5e-3, -2, true, null, "x\\u00e9\\n"],\n "b": {"c": false}}'


@pytest.mark.parametrize(
    "before", ["", " \n", "```json\n", "```\n", "Here it is:\n\n```json\n", "Sure:\n", '{"z": 1}\n']
)
def test_json_is_open_wherever_it_is_cut(before):
    assert [at for at in range(1, len(VALUE) + 1) if not ends_inside_json(before + VALUE[:at])] == [len(VALUE)]


@pytest.mark.parametrize(
    "text",
    [
        "[",
        "[1, 2",
        'It is {"a": "b',
        '```jsonc\n{ // why\n"a": 1',
        '{"a": "one\ntwo',
        '1. {"é": 1}\n2. {"é": ',
        'For {"a": 1} it is {"a": 2, "b',
        '{"a": 1}{"a',
        'The names: ["a", "b',
    ],
)
def test_other_open_json(text):
    assert ends_inside_json(text)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[1",
        "[1] Smith wrote",
        "[note",
        "[größe",
        'Read row["na',
        "[the link](http",
        "[Verse 1]\nOh",
        "{name} is a",
        '"Hello',
        '{"a": 1} is what',
        '```python\nx = {"a": ',
        '```json\n{"a": 1}\n``',
        '```json\n{"a": 1}\n```\nThat is',
    ],
)
def test_prose_and_code_are_not(text):
    assert not ends_inside_json(text)
