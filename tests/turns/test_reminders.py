"""Kept turns in a history that is reshaped."""

import pytest

from tests.support.folders import PUBLIC, model_folder
from tests.support.process import Gateway, one_model
from tests.support.scripted import ScriptedEngine
from tests.turns.talk import TOOLS, Talk, oddly_split

CALL = "<tool_call>\n<function=look>\n<parameter=path>\n{}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.full
@pytest.mark.parametrize("template", ["Qwen3.5", PUBLIC + "Qwen3.5"])
def test_a_loop_with_reminders_and_results_out_of_order_extends_itself(tmp_path, template):
    folder = str(model_folder(tmp_path, "qwen3", template))
    with (
        ScriptedEngine(folder) as engine,
        Gateway(tmp_path / "gateway", one_model(engine.backend(), model=folder)) as gateway,
    ):
        talk = Talk(gateway, tools=TOOLS)
        for step in range(4):
            engine.say(oddly_split(engine, f"Thought {step}.\n</think>\n\n{CALL.format('a')}\n{CALL.format('b')}"))
            first, second = talk.ask()["tool_calls"]
            assert (talk.extends, talk.turns) == (True, f"{step}/{step}" if step else None)
            talk.messages += [
                {"role": "tool", "tool_call_id": second["id"], "content": "Second" * (step != 1)},
                {"role": "tool", "tool_call_id": first["id"], "content": "First"},
                {"role": "system", "content": f"Reminder {step}."},
            ]
        assert engine.last_prompt.index("First") < engine.last_prompt.index("Second")
