"""One `gateway verify` over servers that render chats with Jinja, each in its own way."""

import json
from contextlib import ExitStack
from datetime import datetime

import pytest
from aiohttp import web
from jinja2.sandbox import SandboxedEnvironment

from gateway.backends import create_backend
from gateway.backends.base import BackendContext
from gateway.config.schema import BackendConfig
from gateway.prompt.template import TOOL_ROUND
from gateway.types.conversation import Conversation
from tests.support.folders import load_prompter, model_config, write
from tests.support.needs import SMOLLM2
from tests.support.process import one_model, run_command, user, wait_until
from tests.support.scripted import ScriptedEngine

OWN = load_prompter(SMOLLM2).files.templates["default"]
DATED = "Today is {{ strftime_now('%A, %e %B %Y, %I:%M %p') }}.\n" + OWN
SWITCHED = OWN + "{{ '<think></think>' if enable_thinking is false }}"
LISTING = "{{ 'Tools: ' ~ tools[0].function.name if tools }}" + OWN
LONG_AGO = datetime(1999, 12, 1, 23, 59)
NO_THINKING = {"enable_thinking": False}
# The server's template and variables, the model's template and settings, and the result.
CASES = {
    "same": (OWN, {}, OWN, {}, "passed"),
    "other system prompt": (OWN.replace("helpful", "terse"), {}, OWN, {}, "warning"),
    "other system turn": ("{{ 'x' if messages[0].role == 'system' }}" + OWN, {}, OWN, {}, "warning"),
    "other whitespace": (OWN + " ", {}, OWN, {}, "warning"),
    "only it lists tools": (LISTING, {}, OWN, {}, "warning"),
    "both list tools": (LISTING, {}, LISTING, {}, "passed"),
    "other clock": (DATED, {}, DATED, {}, "passed"),
    "other words beside a date": (DATED.replace("Today", "It"), {}, DATED, {}, "warning"),
    "its date_string": (
        "{{ date_string }}" + OWN,
        {"date_string": "01 Dec 1999"},
        "{{ date_string }}" + OWN,
        {},
        "passed",
    ),
    "its variables": (SWITCHED, NO_THINKING, SWITCHED, {}, "warning"),
    "our variables": (SWITCHED, {}, SWITCHED, {"defaults": {"chat_template_kwargs": NO_THINKING}}, "passed"),
    "our effort": (SWITCHED, NO_THINKING, SWITCHED, {"defaults": {"reasoning_effort": "none"}}, "passed"),
    "accepted": (OWN + " ", {}, OWN, {"accept": ["engine_template"]}, "accepted"),
    "no template": (None, {}, OWN, {}, "not checked"),
}


class Rendering(ScriptedEngine):
    template, variables, splits = None, {}, False

    async def _tokenize(self, request):
        body = await request.json()
        if "messages" in body and self.template:
            variables = self.variables | body["chat_template_kwargs"] | {"strftime_now": LONG_AGO.strftime}
            template = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(self.template)
            text = template.render(body | variables, add_generation_prompt=True)
        elif (text := body.get("prompt")) is None:
            return web.Response(status=400, text="it has no chat template")
        pieces = text.partition("assis") if self.splits else [text]
        return web.json_response({"tokens": [id_ for piece in pieces for id_ in self.encode(piece)]})


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    folder, models = tmp_path_factory.mktemp("templates"), []
    with ExitStack() as stack:
        for number, (name, (theirs, variables, ours, settings, _)) in enumerate(CASES.items()):
            engine = stack.enter_context(Rendering())
            engine.template, engine.variables, engine.splits = theirs, variables, name == "same"
            (path := folder / f"{hash(ours)}.jinja").write_text(ours)
            models += one_model(engine.backend(), name=f"m{number}", chat_template=str(path), **settings)["models"]
        write(folder, "gateway.yaml", {"models": models})
        result = run_command("verify", "--config", folder / "gateway.yaml", "--json")
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr
    replicas = (model["replicas"][0] for model in json.loads(result.stdout)["models"])
    found = (next(each for each in replica["findings"] if each["check"] == "engine_template") for replica in replicas)
    return dict(zip(CASES, found, strict=True))


@pytest.mark.full
@pytest.mark.parametrize("case", CASES)
def test_only_another_prompt_is_a_warning(findings, case):
    assert findings[case]["status"] == CASES[case][-1], findings[case]["summary"]


@pytest.mark.full
def test_a_warning_is_logged_and_ends_when_the_server_changes(cleanup, start_gateway):
    engine = cleanup.enter_context(Rendering())
    engine.template = OWN.replace("helpful", "terse")
    gateway = start_gateway(one_model(engine.backend(), routing={"verify_interval_seconds": 0.3}))
    event = gateway.wait_for_event("template_differs")
    assert "a helpful AI" in event["problem"] and "a terse AI" in event["problem"] and "`chat_template`" in event["fix"]
    assert gateway.post().status_code == 200
    engine.template = OWN
    wait_until(lambda: all(each["status"] == "passed" for each in gateway.replicas()[0]["findings"]))
    assert len(gateway.events("template_differs")) == 1


class RenderingTgi(ScriptedEngine):
    def _routes(self):
        return [web.post("/chat_tokenize", self._chat)]

    async def _chat(self, request):
        text = (await request.json())["messages"][0]["content"]
        tokens = [{"id": id_, "text": "", "start": 0, "stop": 0} for id_ in self.encode(text)]
        return web.json_response({"tokenize_response": tokens, "templated_text": text})


async def test_tgi_is_asked_only_for_what_it_renders_as_given(cleanup):
    engine, prompter = cleanup.enter_context(RenderingTgi()), load_prompter(SMOLLM2)
    config = BackendConfig(type="tgi", url=engine.url)
    backend = create_backend(BackendContext(config, model_config(SMOLLM2), prompter.files, prompter.vocabulary))
    chats = Conversation(user("Hi")), Conversation(user("Hi"), None, NO_THINKING), TOOL_ROUND
    assert [await backend.tokenize_chat(chat) for chat in chats] == [engine.encode("Hi"), None, None]
    await backend.close()
