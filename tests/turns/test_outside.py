"""Exact turns as others see them: beside the library `renderers`, and through real agents."""

import json
import random

import pytest

from tests.support.clients import documented, installed, run_client, run_codex
from tests.support.folders import model_folder
from tests.support.needs import program
from tests.support.process import one_model
from tests.support.scripted import Script
from tests.turns.talk import TOOLS, Talk, oddly_split

pytestmark = pytest.mark.full

BRIDGE = """
import json, sys, renderers, tokenizers

class Tokenizer:
    own, unk_token_id = tokenizers.Tokenizer.from_file(sys.argv[1]), None
    convert_tokens_to_ids = own.token_to_id
    def encode(self, text, **options): return self.own.encode(text, **options).ids
    def decode(self, ids, **_): return self.own.decode(list(ids), skip_special_tokens=False)

def bridge(thinks, prompt, reply, messages):
    config = getattr(renderers, sys.argv[2] + "RendererConfig")(enable_thinking=thinks)
    bridged = renderers.create_renderer(Tokenizer(), config).bridge_to_next_turn(prompt, reply, messages)
    return bridged and list(bridged.token_ids)

print(json.dumps([bridge(*case) for case in json.load(sys.stdin)]))
"""
JSON_CALL = '<tool_call>\n{"name":"weigh","arguments":{"kg":1.50,"item":"S\\u00e3o"}}\n</tool_call>'
TAG_CALL = "<tool_call>\n<function=weigh>\n<parameter=kg>\n1.50\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("template", "family", "call"), [("Qwen3-0.6B", "Qwen3", JSON_CALL), ("Qwen3.5", "Qwen35", TAG_CALL)]
)
def test_wherever_renderers_bridges_our_ids_are_its_ids(template, family, call, start_engine, start_gateway, tmp_path):
    folder = model_folder(tmp_path, "public/qwen3", f"public/{template}")
    engine = start_engine(folder)
    gateway, cases, ours = start_gateway(one_model(engine.backend(), model=str(folder))), [], []
    for seed in range(24):
        rng, thinks = random.Random(seed), seed % 2 == 0
        talk = Talk(gateway, f"Number {seed}", tools=TOOLS, chat_template_kwargs={"enable_thinking": thinks})
        thought = ("<think>\n" * (family == "Qwen3") + "Let me see.\n</think>\n\n") * thinks
        for turn in range(5):
            reply = rng.choice([call, f"{call}\n{call}", f"I will look.\n\n{call}", f"Hm.\n{call}", "It is  so.\n"])
            engine.say(oddly_split(engine, thought + reply, rng))
            talk.ask(stream=rng.random() < 0.5)
            ours += [talk.prompt] if turn else []
            before = len(talk.messages)
            talk.answer(rng.choice(["3", "São 🦜", '{"a": "b"}', "One.\n\nTwo."]))
            cases += [(thinks, talk.prompt, talk.ids, talk.messages[before:])] if turn < 4 else []
    command = [installed("renderers/bin/python"), "-c", BRIDGE, folder / "tokenizer.json", family]
    theirs = json.loads(run_client(command, None, tmp_path, stdin=json.dumps(cases)))
    pairs = [(own, other) for own, other in zip(ours, theirs, strict=True) if other]
    assert len(pairs) > len(cases) * 3 // 4
    for own, other in pairs:
        assert engine.tokenizer.decode(own, False) == engine.tokenizer.decode(other, False)
        assert own == other
    print(f"{len(pairs)} of {len(cases)} turns were bridged")


def _loop(start_engine, start_gateway, folder, name, arguments):
    """A model that thinks and calls three times and then answers; and the check that each step extended the last."""
    engine = start_engine(folder, context=65536)
    call = f'<tool_call>\n{{"name":"{name}","arguments":{arguments}}}\n</tool_call>'
    texts = [
        f"<think>\nStep {step}.\n</think>\n\n{said}" for step, said in enumerate([call, f"So.\n{call}", call, "Done."])
    ]
    replies = [oddly_split(engine, text) for text in texts]
    scripts = map(Script, replies)
    engine.script = lambda _: next(scripts)
    gateway = start_gateway(one_model(engine.backend(), model=str(folder)) | {"keys": [{"name": "a", "key": "none"}]})

    def check():
        prompts = [request["prompt"] for request in engine.requests]
        assert len(prompts) == len(replies)
        for before, reply, after in zip(prompts, replies, prompts[1:], strict=False):
            assert after[: len(before + reply)] == before + reply
        assert [line["turns"] for line in gateway.events("request") if line["turns"]] == ["1/1", "2/2", "3/3"]

    return gateway, check


@pytest.fixture
def folder(tmp_path):
    return model_folder(tmp_path, "qwen3", "Qwen3-0.6B", context_length=65536)


def test_codex_keeps_its_prefix_through_a_tool_loop(start_engine, start_gateway, folder, tmp_path):
    gateway, check = _loop(start_engine, start_gateway, folder, "exec_command", '{"cmd":"echo caf\\u00e9"}')
    assert run_codex(gateway, tmp_path) == "Done.\n"
    check()


VERCEL = """
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const weigh = tool({ inputSchema: z.object({ kg: z.number(), item: z.string() }), execute: async () => "Heavy" });
const loop = streamText({ prompt: "Weigh it.", tools: { weigh }, stopWhen: stepCountIs(5), OPTIONS });
console.log(await loop.text);
"""


@pytest.mark.parametrize(
    "options", ["model", "model, providerOptions: { openai: { store: false } }", 'model: gateway.chat("chat")']
)
def test_the_vercel_ai_sdk_keeps_its_prefix_through_a_tool_loop(options, start_engine, start_gateway, folder, tmp_path):
    gateway, check = _loop(start_engine, start_gateway, folder, "weigh", '{"item":"caf\\u00e9","kg":1.0}')
    (tmp_path / "node_modules").symlink_to(installed("node-clients/node_modules"))
    (tmp_path / "loop.mjs").write_text(documented("Vercel AI SDK", gateway) + VERCEL.replace("OPTIONS", options))
    assert run_client([program("node"), "loop.mjs"], gateway, tmp_path) == "Done.\n"
    check()
