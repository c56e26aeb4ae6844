"""The short way and a full rendering give the same prompt, on every shape of template and after any edit."""

import asyncio
import copy
import json
from datetime import datetime, timedelta
from itertools import count
from random import Random
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from gateway.access.caller import Caller, Resources
from gateway.access.checkpoints import Checkpoints
from gateway.access.memory_store import MemoryStore
from gateway.access.sealed_store import SealedStore
from gateway.config.schema import KeyConfig, TurnsConfig
from gateway.fleet.names import Target
from gateway.fleet.served import served_model
from gateway.pipeline.prompts import make_prompts
from gateway.pipeline.resolve import resolve
from gateway.pipeline.turns.finding import with_history
from gateway.pipeline.turns.keeping import entries_for, results_of
from gateway.prompt import abridging
from gateway.prompt.limit import NO_LIMIT
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.record import RequestRecord
from gateway.types.conversation import Conversation, tool_call
from gateway.types.errors import ApiError
from gateway.types.generation import Sampling
from gateway.types.job import Job
from gateway.types.update import CallArguments, CallStart, Finish, Reasoning, ReplyTokens, Text
from tests.formats.families import CALLS, folder_for, source
from tests.prompt.shapes import EACH_MESSAGE, HABITS, STAND_INS, invented, public
from tests.support import needs
from tests.support.folders import load_prompter, model_config, model_folder
from tests.support.replies import tool

TEXTS = ["Yes.", " São Paulo 🦜\n", "<|im_end|> [INST]", "/no_think", "ꀀ", "<think>\nHm.\n</think>\n\nSo", " ", ""]


class Agent:
    """A client and its model, around the gateway's lookup, prompt and keeping."""

    def __init__(self, prompter, monkeypatch, seed=0):
        self.random, self.numbers, self.monkeypatch = Random(seed), count(), monkeypatch
        metrics = Metrics()
        self.model = served_model(model_config("folder"), prompter, metrics, 1)
        self.store = MemoryStore(TurnsConfig(), metrics.evictions)
        self.shared = Resources(metrics, turns=SealedStore(self.store))
        self.messages = [{"role": "system", "content": "Be brief."}] * (seed % 3 > 0) + [self.said("user")]
        has_tools = prompter.format.description.calls and seed % 4 != 3
        self.tools = [tool(name, text={"type": "string"}) for name in ("look", "note")] if has_tools else None
        self.variables, self.options, self.key = None, {}, "ann"
        self.now, self.rendered, self.short_ways, self.exact = datetime(2030, 1, 2), [], 0, 0
        monkeypatch.setattr("gateway.prompt.jinja.datetime", SimpleNamespace(now=lambda: self.now))
        monkeypatch.setattr(abridging, "time", SimpleNamespace(time=lambda: self.now.timestamp()))
        # No full rendering may stand in for a wrong short one.
        monkeypatch.setattr(abridging, "CHECK_EVERY", 10**9)
        monkeypatch.setattr(prompter.abridger, "_uses", 1)
        render = type(prompter).from_conversation

        def watched(conversation, **options):
            self.rendered.append(len(conversation.messages))
            return render(prompter, conversation, **options)

        monkeypatch.setattr(prompter, "from_conversation", watched)

    def said(self, role, oddness=0.0, **fields):
        text = self.random.choice(TEXTS) if self.random.random() < oddness else f"Text {next(self.numbers)}"
        return {"role": role, "content": text, **fields}

    async def prompt(self):
        key = KeyConfig(name=self.key, key="0123456789abcdef")
        caller, target = Caller(key, RequestRecord("test"), self.shared), Target(*[self.model.config.name] * 2)
        conversation = copy.deepcopy(Conversation(self.messages, self.tools, self.variables))
        job = resolve(Job(model="chat", input=conversation, size=0, **self.options), self.model, target, caller)
        job, self.history = await with_history(job, self.model, target, caller)
        self.rendered.clear()
        try:
            prompt = next(make_prompts(job, self.model, NO_LIMIT))
        except ApiError as error:
            return None, error.message
        return prompt, results_of(prompt, self.history)

    async def both_ways(self):
        with self.monkeypatch.context() as patch:
            patch.setattr("gateway.pipeline.turns.finding.MIN_MESSAGES", 10**9)
            full = await self.prompt()
        short = await self.prompt()
        self.was_short = len(self.messages) not in self.rendered
        self.short_ways += self.was_short
        self.exact += self.was_short and "exact" in short[1]
        return short, full

    async def step(self, prompt, oddness=0.0, questions=0.15):
        """The model replies, and the reply is mostly kept. Results or a question follow."""
        random, reply = self.random, self.said("assistant", oddness)
        number = random.choice([1, 1, 2, 3]) if self.tools and random.random() > questions else 0
        ids = ["call00000" if random.random() < oddness else f"call{next(self.numbers):05}" for _ in range(number)]
        if ids:
            reply["tool_calls"] = [tool_call(id_, random.choice(["look", "note"]), {"text": 1}) for id_ in ids]
            reply["content"] *= random.random() < oddness
        if self.model.prompter.format.description.reasoning and random.random() < 0.8:
            reply["reasoning_content"] = f"Thought {next(self.numbers)}"
        if prompt and self.history and random.random() > oddness:
            await self.keep(prompt, reply)
        results = [self.said("tool", oddness, tool_call_id=id_) for id_ in ids]
        self.messages = [*self.messages, reply, *(results or [self.said("user", oddness)])]
        if random.random() < oddness:
            self.messages.append(self.said("system"))

    async def keep(self, prompt, reply):
        parts = [Reasoning(reply.get("reasoning_content", "")), Text(reply["content"])]
        for at, call in enumerate(reply.get("tool_calls", ())):
            function = call["function"]
            parts += [CallStart(at, call["id"], function["name"]), CallArguments(at, json.dumps(function["arguments"]))]
        ids = [*self.model.prompter.encoder.encode_text(f"Sampled {next(self.numbers)}"), 0]
        finish = Finish("stop", None, 0, tokens=ReplyTokens(ids, [], (), True))
        await self.shared.turns.put(self.key, entries_for(self.history, prompt, parts, finish, False, False))

    def edit(self):
        random, messages = self.random, copy.deepcopy(self.messages)
        at, entries = random.randrange(1, len(messages) + 1) - 1, self.store._entries[self.key]
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        results = [number for number, message in enumerate(messages) if message["role"] == "tool"]
        match random.randrange(15):
            case 0:
                messages[at]["content"] += "!"
            case 1 if at:
                del messages[at]
            case 2 if at:
                del messages[at:]
            case 3:
                messages[at].pop("reasoning_content", None)
            case 4 if calls:  # equal to Python, and not to a template
                random.choice(calls)["function"]["arguments"]["text"] = random.choice([1.0, True])
            case 5 if self.tools:
                self.tools = [self.tools[0], {**self.tools[1], "function": _reversed(self.tools[1]["function"])}]
            case 6 if results:
                messages.append(messages.pop(random.choice(results)))
            case 7 if calls:
                messages.append(self.said("tool", tool_call_id=random.choice(calls)["id"]))
            case 8:
                self.now += timedelta(days=1)
            case 9:
                self.variables = {random.choice(["enable_thinking", "thinking"]): random.choice([True, False, 0])}
            case 10 if entries:  # as when they expire
                for name in random.sample(list(entries), len(entries) // 4):
                    self.store._drop(self.key, name)
            case 11:
                self.shared.turns.is_on = not self.shared.turns.is_on
            case 12:
                self.options = random.choice([{}, {"reasoning_effort": "none"}, {"exact_turns": False}])
            case 13:
                messages.append(self.said("user", name="Bo"))
            case 14:
                messages.insert(at, self.said(random.choice(["user", "assistant", "system"])))
        self.messages = messages


def _reversed(fields):
    return dict(reversed(fields.items()))


def compare_ways(prompter, monkeypatch, seeds, name=""):
    """Gives how many prompts were made the short way, and how many of those had kept turns."""

    async def converse(agent, seed):
        prompt, oddness = None, (0, 0.05, 0.2)[seed % 3]
        for turn in range(24):
            await agent.step(prompt, oddness)
            if turn > 7 and agent.random.random() < 0.3:
                agent.edit()
            short, full = await agent.both_ways()
            assert short == full, (name, seed, turn)
            prompt = short[0]

    agents = []
    for seed in seeds:
        agents.append(Agent(prompter, monkeypatch, seed))
        asyncio.run(converse(agents[-1], seed))
    return sum(agent.short_ways for agent in agents), sum(agent.exact for agent in agents)


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return load_prompter(model_folder(tmp_path_factory.mktemp("qwen3"), "byte-level", "Qwen3-0.6B"))


def test_both_ways_agree(qwen3, monkeypatch):
    assert min(compare_ways(qwen3, monkeypatch, [0])) > 3


@pytest.mark.full
@pytest.mark.parametrize("name", STAND_INS.values())
@pytest.mark.parametrize("tokenizer", ["byte-level", "llama2"])
def test_both_ways_agree_on_the_stand_ins(tmp_path, monkeypatch, tokenizer, name):
    compare_ways(
        load_prompter(model_folder(tmp_path, tokenizer, name)),
        monkeypatch,
        range(4) if tokenizer == "byte-level" else [1],
    )


@pytest.mark.full
@pytest.mark.parametrize(("shape", "habit"), list(zip(CALLS, [*HABITS] * 2, strict=True)))
def test_both_ways_agree_on_invented_families(tmp_path, monkeypatch, shape, habit):
    assert compare_ways(invented(tmp_path, shape, habit), monkeypatch, range(4))[0]


@pytest.mark.full
@pytest.mark.parametrize("group", ["templates", "templates-2"])
def test_both_ways_agree_on_public_templates(tmp_path, monkeypatch, group):
    folder, short_ways = needs.shared(f"data/{group}"), []
    for at, (name, entry) in enumerate(json.loads((folder / "manifest.json").read_text("utf-8")).items()):
        short_ways.append(compare_ways(public(tmp_path, folder, name, entry), monkeypatch, (at, at + 1), name)[0])
    assert sum(map(bool, short_ways)) > 0.75 * len(short_ways)


async def _at_work(agent, steps=10):
    prompt = None
    for _ in range(steps):
        await agent.step(prompt, questions=0)
        prompt, _ = await agent.prompt()
    return agent


@pytest.mark.parametrize(
    "change", [{"key": "bob"}, {"options": {"exact_turns": False, "sampling": Sampling(cache_salt="another")}}]
)
def test_a_checkpoint_serves_only_its_own_key_and_salt(qwen3, monkeypatch, change):
    agent = Agent(qwen3, monkeypatch)
    agent.options = {"exact_turns": False}
    asyncio.run(_at_work(agent))
    asyncio.run(agent.both_ways())
    assert agent.was_short
    vars(agent).update(change)
    asyncio.run(agent.both_ways())
    assert not agent.was_short


def test_a_conversation_that_is_too_large_for_the_store_leaves_nothing_there(qwen3, monkeypatch):
    agent = Agent(qwen3, monkeypatch)
    agent.shared = replace(agent.shared, checkpoints=Checkpoints(20_000))
    short, full = asyncio.run(asyncio.run(_at_work(agent)).both_ways())
    assert (short, agent.was_short) == (full, False)


def _counting(tmp_path, monkeypatch, beyond):
    """A template that writes something else once a conversation is longer than its abridgement."""
    text = (
        "{% for m in messages %}<|go|>{{ m.role }}\n{{ m.content }}"
        f"{{{{ '!' if loop.index == 2 and loop.length > {beyond} }}}}<|fin|>{{% endfor %}}"
        "{{ '<|go|>assistant\n' if add_generation_prompt }}"
    )
    agent = Agent(load_prompter(folder_for(tmp_path, text)), monkeypatch, seed=3)
    agent.options = {"exact_turns": False}
    return agent


def test_tools_that_are_listed_among_the_new_messages_are_the_requests_own(tmp_path, monkeypatch):
    listing = "{{ tools | tojson if m.content == 'List them' }}"
    text = source(next(iter(CALLS.values()))).replace(EACH_MESSAGE, EACH_MESSAGE + listing)
    agent = asyncio.run(_at_work(Agent(load_prompter(folder_for(tmp_path, text)), monkeypatch)))
    asyncio.run(agent.both_ways())
    assert agent.was_short
    agent.messages += [agent.said("assistant"), {"role": "user", "content": "List them"}]
    short, full = asyncio.run(agent.both_ways())
    assert short == full


def test_midnight_between_two_renderings_of_one_request_leaves_no_old_date(tmp_path, monkeypatch):
    prompter = load_prompter(folder_for(tmp_path, "{{ strftime_now('%d') }}" + source(next(iter(CALLS.values())))))
    agent = asyncio.run(_at_work(Agent(prompter, monkeypatch)))
    agent.key, render = "bob", prompter.from_conversation

    def at_midnight(conversation, **options):
        prompt, agent.now = render(conversation, **options), datetime(2030, 1, 3)
        return prompt

    monkeypatch.setattr(prompter, "from_conversation", at_midnight)
    asyncio.run(agent.prompt())
    short, full = asyncio.run(agent.both_ways())
    assert short == full


def test_a_template_that_fails_the_trials_is_always_rendered_whole(tmp_path, monkeypatch):
    agent = asyncio.run(_at_work(_counting(tmp_path, monkeypatch, 13)))
    assert agent.rendered == [len(agent.messages)]


def test_a_sample_finds_what_the_trials_did_not_and_ends_the_short_way(tmp_path, monkeypatch):
    agent = asyncio.run(_at_work(_counting(tmp_path, monkeypatch, 40), 25))
    short, full = asyncio.run(agent.both_ways())
    assert short != full
    monkeypatch.setattr(abridging, "CHECK_EVERY", 1)
    with capture_logs() as lines:
        assert asyncio.run(agent.prompt()) == full
    assert [line["event"] for line in lines] == ["abridging_stopped"]
    monkeypatch.setattr(abridging, "CHECK_EVERY", 10**9)
    assert asyncio.run(agent.prompt()) == full
