"""What the commands make of the files that they are given."""

import json

import pytest

from gateway.model.load import read_model_files
from gateway.types.errors import SetupError
from tests.support.folders import model_config, model_folder, update, write
from tests.support.process import one_model, run_command

ESCAPES = "\x1b]0;title\x07\x9b2J\u202e"
REMOTE = {"type": "tgi", "url": "http://tgi"}


def assert_is_text(result):
    printed = result.stdout + result.stderr
    assert "title" in printed and printed.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "section", [{ESCAPES: 1}, {"keys": [{"name": "a", "key_file": ESCAPES}]}], ids=["key", "missing key file"]
)
def test_an_escape_in_a_configuration_is_shown_as_text(tmp_path, section):
    (tmp_path / "gateway.yaml").write_text(json.dumps(one_model(REMOTE) | section))
    result = run_command("check", "--config", tmp_path / "gateway.yaml")
    assert result.returncode == 2
    assert_is_text(result)


@pytest.mark.full
@pytest.mark.parametrize("command", [["verify"], ["verify", "--json"], ["serve", "--port", "0"]], ids=" ".join)
def test_an_escape_in_a_models_files_is_shown_as_text(tmp_path, command):
    folder = model_folder(tmp_path)
    update(folder, "tokenizer_config.json", eos_token=ESCAPES)
    assert_is_text(run_command(*command, "--model", folder))


def test_a_template_is_taken_out_of_the_json_that_holds_it(tmp_path):
    folder = model_folder(tmp_path)

    def templates(name, document):
        write(tmp_path, name, document)
        return read_model_files(model_config(folder, chat_template=str(tmp_path / name))).templates

    assert templates("chat_template.json", {"chat_template": "{{ a }}"}) == {"default": "{{ a }}"}
    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    assert templates("renamed.jinja", {"chat_template": named}) == {"default": "a", "tool_use": "b"}
    with pytest.raises(SetupError, match="has no `chat_template`"):
        templates("tokenizer_config.json", {"eos_token": "</s>"})
