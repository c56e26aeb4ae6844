"""`gateway compare`: its files and figures, and the command on real weights."""

import asyncio
import codecs
import json
import math
import random
import signal
import subprocess
import sys

import pytest
import yaml

from gateway.api.tgi.generate import GenerateRequest
from gateway.cli.compare.command import compared, run_side, sample_of
from gateway.cli.compare.figures import Pair, figures_of
from gateway.cli.compare.sides import Reply
from gateway.cli.request_files import read_requests
from gateway.config.load import parse
from gateway.config.schema import Config
from gateway.pipeline.as_request import as_request
from gateway.types.errors import SetupError
from tests.support.needs import ROOT, SMOLLM2
from tests.support.process import one_model, run_command, user, wait_until
from tests.support.scripted import Script
from tests.support.scripted_host import ScriptedHost

LINE = json.dumps(
    {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": user("é\u2028")}},
    ensure_ascii=False,
)
SAME = Reply(text="a b", ids=[1, 2])
QUESTIONS = ROOT / "bench/compare-requests.jsonl"


@pytest.mark.parametrize(
    "content",
    [
        f"{LINE}\n{LINE}".encode(),
        codecs.BOM_UTF8 + f"{LINE}\r\n\r\n  {LINE} \r\n\r\n".encode(),
        (codecs.BOM_UTF8 + f"{LINE}\r".encode()) * 2,
        (json.dumps({"custom_id": "a", "messages": user("é\u2028")}) + "\n").encode() * 2,
    ],
)
def test_a_file_reads_as_people_save_it(tmp_path, content):
    (path := tmp_path / "requests.jsonl").write_bytes(content)
    assert [(each.id, each.job.input.messages) for each in read_requests(path)] == [("a", user("é\u2028"))] * 2


def test_a_capture_of_what_only_tgis_routes_take_is_read(tmp_path):
    job = GenerateRequest.read({"inputs": "Hi", "parameters": {"temperature": 5, "seed": 2**63}}, print).to_job(0)
    (path := tmp_path / "requests.jsonl").write_text(json.dumps({"body": as_request(job)[1]}))
    assert [each.job.settings.temperature for each in read_requests(path)] == [0]


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (LINE[:-1], "line 3: this is not valid JSON"),
        ("[]", "line 3: each line must hold one request"),
        (LINE.replace("chat/completions", "embeddings"), "line 3: `url` is /v1/embeddings"),
        (LINE.replace('"messages"', '"max_token": 1, "messages"'), "line 3: max_token: .*`max_tokens`"),
        ('{"body": 1}', "line 3: `body` must be an object"),
        ("\udcff", "not UTF-8"),
    ],
)
def test_a_bad_line_is_named(tmp_path, bad, problem):
    (path := tmp_path / "requests.jsonl").write_text(f"{LINE}\n\n{bad}\n", "utf-8", "surrogateescape")
    with pytest.raises(SetupError, match=problem):
        list(read_requests(path))


@pytest.mark.parametrize(
    ("verdict", "pairs"),
    [
        ("alike", [(SAME, [0.01])] * 10),
        ("undecided", [(SAME, [0.01])] * 9),
        ("undecided", [(SAME, [0.01]), (SAME, [0.17])] * 5),
        ("different", [(SAME, [0.2]), (SAME, [0.3])] * 5),
        ("alike", [(SAME, [])] * 10),
        ("undecided", [(SAME, [])] * 10 + [(Reply(text="a c", ids=[1, 3]), [])]),
        ("undecided", [(SAME, [0])] * 10 + [(Reply("Failed"), [])]),
        ("alike", [(SAME, [0])] * 10 + [(Reply(is_cut=True), [0])] * 5),
        ("different", [(SAME, [0])] * 10 + [(Reply(is_cut=True), [0])] * 6),
        ("different", [(Reply(has_invalid_call=True), [0])] * 6),
    ],
)
def test_the_verdict(verdict, pairs):
    assert figures_of([Pair("a", SAME, *each) for each in pairs], 0.1, by_token=True).verdict == verdict


def test_the_intervals_hold_the_true_value_about_95_times_in_100():
    chance, held = random.Random(0), [0, 0]
    for _ in range(400):
        pairs = [Pair("a", SAME, Reply(is_cut=chance.random() < 0.2), [chance.gauss(1, 0.2)]) for _ in range(20)]
        figures = figures_of(pairs, math.inf, by_token=True)
        for at, (estimate, true) in enumerate([(figures.logprobs.difference, 1), (figures.shares["cut"].b, 0.2)]):
            held[at] += estimate.low <= true <= estimate.high
    assert all(368 <= each <= 392 for each in held)


@pytest.mark.full
def test_cuts_and_invalid_calls_are_counted_for_each_backend(start_engine, tmp_path):
    good, bad = start_engine(), start_engine()
    call = '<tool_call>\n{"name": "%s", "arguments": {}}\n</tool_call>'
    good.say(call % "look")
    bad.script = lambda body: Script("On and on ", ends=False) if len(body["prompt"]) % 2 else Script(call % "leak")
    config = one_model(good.backend(name="good"), bad.backend(name="bad"))
    (tmp_path / "gateway.yaml").write_text(yaml.safe_dump(config))
    tools = [{"type": "function", "function": {"name": "look"}}]
    lines = [json.dumps({"messages": user("Hi" + " a" * count), "tools": tools}) for count in range(16)]
    (tmp_path / "requests.jsonl").write_text("\n".join(lines))
    command = ["compare", "requests.jsonl", "--config", "gateway.yaml", "--max-tokens", 40, "good"]
    done = run_command(*command, "chat/bad", cwd=tmp_path)
    assert done.returncode == 1 and "B has a larger share than A of: cut, invalid calls" in done.stdout, done.stderr
    assert done.stdout.count("50.0% (28.0% to 72.0%)") == 2 and "leak" in done.stdout and "16/16" in done.stderr
    assert "Choose from: bad, chat, chat/bad" in run_command(*command, "other", cwd=tmp_path).stderr


@pytest.mark.full
def test_ctrl_c_is_no_verdict(tmp_path):
    with ScriptedHost() as host:
        host.chunks = ["hang"]
        (path := tmp_path / "gateway.yaml").write_text(yaml.safe_dump({"models": [host.model()]}))
        command = [sys.executable, "-m", "gateway", "compare", QUESTIONS, "--config", path, "hosted", "hosted"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            wait_until(lambda: host.running, 120)
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate()[1] and process.returncode == 130


def real_side(requests, a, **settings):
    backend = {"type": "transformers", "engine_args": {"dtype": "float32"}} | settings
    return asyncio.run(run_side("chat", requests, parse(one_model(backend), Config), 10, a))


@pytest.fixture(scope="module")
def float32():
    import torch

    torch.set_num_threads(1)  # other tests share the cores, and idle OpenMP threads spin
    requests = sample_of(QUESTIONS, 5, 8)
    return requests, real_side(requests, None)


@pytest.mark.full
@pytest.mark.parametrize(
    ("other", "size"),
    [
        ({}, "none"),
        ({"engine_args": {"dtype": "bfloat16"}}, "small"),
        ({"quantization": "bitsandbytes-nf4"}, "clear"),
        ({"model": SMOLLM2.removesuffix("-Instruct")}, "large"),
    ],
    ids=["itself", "bfloat16", "nf4", "base"],
)
def test_the_size_of_a_real_difference(float32, other, size):
    figures = compared(*float32, real_side(*float32, **other), 0.1)
    assert figures.logprobs.size == size, figures
    assert bool(figures.examples) == (size != "none")
