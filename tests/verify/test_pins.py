"""Pins files as people save them."""

import json

import pytest

from gateway.errors import SetupError
from gateway.verify.pins import check_pins, write_pins
from tests.support import needs
from tests.support.folders import load_prompter

HELLO = {"text": "Hello, my name is", "ids": [15043, 29892, 590, 1024, 338]}


@pytest.fixture(scope="module")
def llama():
    return load_prompter(needs.shared("data/tokenizers/llama2"))


@pytest.fixture
def check(llama, tmp_path):
    def check(text, encoding="utf-8"):
        (tmp_path / "pins.json").write_text(text, encoding)
        return check_pins(llama, str(tmp_path / "pins.json"))

    return check


@pytest.mark.parametrize("number", [int, float, str])
def test_a_file_from_windows_or_a_spreadsheet_is_read(check, number):
    text = json.dumps([HELLO | {"ids": list(map(number, HELLO["ids"]))}], indent=2).replace("\n", "\r\n")
    assert check(text, "utf-8-sig").status == "passed"


def test_no_pins_prove_nothing(check):
    assert check("[]").status == "not checked"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"ids": [1, *HELLO["ids"]]}, "BOS"),
        ({"text": "Hello,\u00a0my name is"}, "an editor changed"),
        ({"ids": [-1, 10**30]}, "another model's"),
    ],
)
def test_a_pin_that_is_itself_wrong_fails_with_its_cause(check, change, cause):
    finding = check(json.dumps([HELLO, HELLO | change]))
    assert finding.status == "failed"
    assert cause in finding.cause


@pytest.mark.parametrize(
    ("text", "words"),
    [("", "the file is empty"), ('[\n{"text": "", "ids": []},\n]', "line 3"), ('[{"ids": []}]', "field `text`")],
)
def test_a_malformed_file_is_refused_with_the_place_and_the_format(check, text, words):
    with pytest.raises(SetupError, match=f"{words}.*Pins are plain JSON"):
        check(text)


def test_writing_fills_an_empty_file_and_a_second_time_adds_nothing(llama, tmp_path):
    (path := tmp_path / "pins.json").touch()
    assert write_pins(llama, str(path)) == len(json.loads(path.read_bytes()))
    assert HELLO in json.loads(path.read_bytes())
    assert write_pins(llama, str(path)) == 0
