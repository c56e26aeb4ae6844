"""The real Codex CLI. The engine is scripted, since the small model can neither read its prompt nor write its calls."""

import json

import pytest

from tests.support.clients import run_codex
from tests.support.process import Gateway, one_model
from tests.support.scripted import Script, ScriptedEngine

pytestmark = pytest.mark.full
KNOWN_NAME = "gpt-5.5"  # for which Codex sends its editor as a custom tool


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with ScriptedEngine(context=32768) as engine:
        config = one_model(engine.backend()) | {"aliases": [{"name": KNOWN_NAME, "to": "chat"}]}
        with Gateway(tmp_path_factory.mktemp("codex"), config | {"keys": [{"name": "a", "key": "none"}]}) as gateway:
            yield gateway, engine


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def codex(pair, home, replies, *options):
    gateway, engine = pair
    scripts = map(Script, replies)
    engine.script = lambda _: next(scripts)
    return run_codex(gateway, home, *options)


def test_a_loop_through_a_function_and_a_namespace(pair, tmp_path):
    (tmp_path / "note.txt").write_text("Plums are ripe.")
    calls = [call("exec_command", cmd="cat note.txt"), call("goals__create_goal", objective="Pick plums")]
    assert codex(pair, tmp_path, [*calls, call("goals__update_goal", status="complete"), "Done."]) == "Done.\n"
    _, after_command, after_goal = pair[1].last_prompt.replace(calls[1], calls[0]).split(calls[0])
    assert "Plums are ripe." in after_command and "Pick plums" in after_goal
    assert "tool_dropped" in pair[0].events("request")[-1]["notices"]


def test_a_loop_through_a_custom_tool(pair, tmp_path):
    patch = call("apply_patch", input='*** Begin Patch\n*** Add File: new.txt\n+Say "fig"\n*** End Patch\n')
    assert codex(pair, tmp_path, [patch, "Done."], "--model", KNOWN_NAME, "--sandbox", "workspace-write") == "Done.\n"
    assert (tmp_path / "new.txt").read_text() == 'Say "fig"\n' and patch in pair[1].last_prompt
