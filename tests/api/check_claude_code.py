"""The real Claude Code on a scripted engine. It is not run in CI, and only where there is no network but loopback:

npm install --prefix /tmp/claude @anthropic-ai/claude-code
export CLAUDE_CODE=/tmp/claude/node_modules/@anthropic-ai/claude-code-linux-x64/claude HF_HUB_OFFLINE=1
unshare -rn sh -c 'ip link set lo up && .venv/bin/pytest tests/api/check_claude_code.py'
"""

import json
import os
from itertools import pairwise
from os.path import commonprefix

import psutil
import pytest

from tests.support.clients import documented, run_client
from tests.support.process import Gateway, one_model
from tests.support.scripted import Script, ScriptedEngine


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"], __doc__
    with ScriptedEngine(context=65536) as engine:
        config = one_model(engine.backend()) | {"keys": [{"name": "a", "key": "none"}]}
        with Gateway(tmp_path_factory.mktemp("claude"), config) as gateway:
            yield gateway, engine


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def claude(pair, home, task, calls, env=None):
    """The prompts of one conversation, in which the model makes these calls and then answers."""
    gateway, engine = pair
    scripts = map(Script, [*calls, "Done."])
    engine.requests.clear()
    engine.script = lambda _: next(scripts)
    script = documented("Claude Code", gateway) + 'exec "$0" --print "$1"'
    assert run_client(["sh", "-c", script, os.environ["CLAUDE_CODE"], task], gateway, home, env) == "Done.\n"
    return [request["prompt"] for request in engine.requests]


def assert_each_extends_the_last(prompts):
    assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(prompts))


def test_a_tool_loop_and_a_second_conversation_that_shares_its_instructions(pair, tmp_path):
    (tmp_path / "note.txt").write_text("Plums are ripe.")
    calls = [call("Read", file_path=str(tmp_path / name)) for name in ("note.txt", "absent.txt")]
    prompts = claude(pair, tmp_path, "Read the notes.", calls)
    assert "Plums are ripe." in pair[1].last_prompt and "The tool call failed." in pair[1].last_prompt
    assert_each_extends_the_last(prompts)

    (other,) = claude(pair, tmp_path, "Say that you are done.", [])
    shared = commonprefix([prompts[0], other])  # noqa: RUF071 (these are not paths)
    print(f"Two conversations share {len(shared)} of {len(other)} tokens")
    assert "<|im_start|>user" in pair[1].tokenizer.decode(shared, skip_special_tokens=False)


def test_a_deferred_tool_is_found_and_called(pair, tmp_path):
    calls = [call("ToolSearch", query="select:CronList"), call("CronList")]
    prompts = claude(pair, tmp_path, "List the jobs.", calls, {"ENABLE_TOOL_SEARCH": "true"})
    assert "You can now call this tool too" in pair[1].last_prompt
    assert "The tool call failed." not in pair[1].last_prompt
    assert_each_extends_the_last(prompts)
    assert {event["status"] for event in pair[0].events("request") if event["route"] == "/v1/messages"} == {200}
