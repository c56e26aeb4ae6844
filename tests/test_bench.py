"""The benchmarks' harness works. Its figures are not judged here."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from bench.client import Chat, Reply, user
from bench.mock.prefix_cache import PrefixCache
from bench.process import BenchError
from bench.text import Prose, encode
from bench.workloads import WORKLOADS
from tests.support import needs
from tests.support.needs import ROOT


@pytest.mark.full
@pytest.mark.parametrize(
    "workloads", ["short-chat,stream,growing-chat,unlimited-chat,stop-loops", "agent,parsed-stream"]
)
def test_the_comparison_runs_every_workload_through_the_gateway(tmp_path, workloads):
    if "agent" in workloads:
        needs.shared("data/tokenizers/qwen3")
    options = ["-c", "gateway", "-w", workloads, "-r", "1", "--scale", "0.02", "--out", tmp_path]
    command = [sys.executable, "-m", "bench", *options, "--chart", tmp_path / "chart.png"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr

    costs = json.loads((tmp_path / "compare.json").read_text())["figures"]["costs"]
    assert [key for key in costs if costs[key]["gateway"]["cpu_us"] > 0] == workloads.split(",")
    assert "| gateway |" in (tmp_path / "compare.md").read_text()
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.full
def test_a_checkout_is_compared_with_a_commit(tmp_path):
    options = ["--against", "HEAD", "-w", "short-chat,embeddings", "-r", "2", "--scale", "0.05", "--out", tmp_path]
    run = subprocess.run([sys.executable, "-m", "bench", *options], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    results = json.loads((tmp_path / "against.json").read_text())["figures"]["results"]
    assert list(results) == ["short-chat", "embeddings"]
    for result in results.values():
        assert len(result["ratios"]) == 2
        assert min(result["calls"]) > 100


@pytest.mark.full
def test_the_flood_times_another_keys_requests(tmp_path):
    command = [sys.executable, "-m", "bench", "flood", "--requests", "2", "--out", tmp_path]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert [target["measured"] > 0 for target in json.loads((tmp_path / "flood.json").read_text())["targets"]] == [
        True
    ] * 2


@pytest.mark.full
def test_the_fleet_benchmark_starts_each_size(tmp_path):
    command = [sys.executable, "-m", "bench", "fleet", "--replicas", "20", "--models", "10", "--out", tmp_path]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    starts = json.loads((tmp_path / "fleet.json").read_text())["figures"]["starts"]
    assert list(starts) == ["2 replicas", "20 replicas", "1 models", "10 models"]
    assert all(start["cpu_seconds"] > 0 and start["longest_wait"] > 0 for start in starts.values())


@pytest.mark.full
def test_the_chaos_run_kills_a_replica_and_bills_every_token(tmp_path):
    command = [sys.executable, "-m", "bench", "chaos", "--streams", "400", "--out", tmp_path]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    figures = json.loads((tmp_path / "chaos.json").read_text())["figures"]
    assert figures["events"]["Streams resumed"] >= 1
    assert sum(tokens for name, tokens in figures["tokens"].items() if "completion" in name) == 400 * 12


@pytest.mark.full
def test_the_embeddings_workload_runs_through_the_gateway(tmp_path):
    options = ["-c", "gateway", "-w", "embeddings", "-r", "1", "--scale", "0.05", "--out", tmp_path]
    run = subprocess.run([sys.executable, "-m", "bench", *options], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert json.loads((tmp_path / "embeddings.json").read_text())["figures"]["cpu_ms"]["gateway"]["float"][0] > 0


def streamed(chat, pieces, finish="stop", tokens=8, end=b"data: [DONE]\n\n"):
    events = [{"choices": [{"delta": {"content": piece}}]} for piece in pieces]
    events += [{"choices": [{"finish_reason": finish}]}, {"choices": [], "usage": {"completion_tokens": tokens}}]
    reply = Reply(SimpleNamespace(name="contender"), chat)
    reply.status = 200
    reply.reads = list(enumerate([*(f"data: {json.dumps(event)}\n\n".encode() for event in events), end]))
    return reply


def test_only_the_whole_reply_to_this_chat_passes():
    chat, other = (Chat.of([user(text)], 8, stream=True) for text in ("This one", "Another"))
    assert streamed(chat, chat.expected.pieces).check() == 8
    for wrong in (
        streamed(chat, other.expected.pieces),
        streamed(chat, chat.expected.pieces[1:]),
        streamed(chat, chat.expected.pieces, finish="length"),
        streamed(chat, chat.expected.pieces, tokens=7),
        streamed(chat, chat.expected.pieces, end=b""),
    ):
        with pytest.raises(BenchError, match="contender gave"):
            wrong.check()


def test_an_agents_reply_passes_only_with_each_text_in_its_field():
    needs.shared("data/tokenizers/qwen3")
    chat = WORKLOADS["parsed-stream"].conversation(Prose("test"))[0]
    with pytest.raises(BenchError, match="contender gave"):
        streamed(chat, chat.expected.pieces, "tool_calls", 128).check()


def test_tokens_that_come_in_one_event_are_each_timed():
    chat = Chat.of([user("Hi")], 8, stream=True)
    events = ["".join(chat.expected.pieces[:3]), "".join(chat.expected.pieces[3:])]
    assert list(streamed(chat, events).token_times().values()) == [0, 0, 0, 1, 1, 1, 1]


def test_prose_has_the_length_asked_for_and_keeps_bringing_new_words():
    prose = Prose("test")
    assert len(encode(prose.text(8000))) == pytest.approx(8000, rel=0.05)
    seen = set(re.findall(r"\w+", prose.text(1_000_000)))
    words = re.findall(r"\w+", prose.text(10_000))
    assert sum(word not in seen for word in words) / len(words) > 0.04


def test_the_simulated_cache_matches_whole_blocks_and_evicts_from_the_end():
    cache, first, second = PrefixCache(64), list(range(48)), list(range(100, 132))
    assert cache.serve(first[:20], first[20:]) == 0
    assert cache.serve(first[:40], []) == 32
    assert cache.serve(second, []) == 0
    assert cache.serve(first, []) == 32
    assert cache.serve([-1, *first[1:]], []) == 0
