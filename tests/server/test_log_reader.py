"""A log's reader may stall or leave. Requests go on, and each line is either written or counted."""

import json
import os
import signal
import subprocess
import sys

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from gateway.telemetry.lines import LineWriter
from tests.support.process import one_model, user, wait_until


@pytest.fixture
def piped(start_engine, tmp_path):
    (tmp_path / "gateway.yaml").write_text(yaml.safe_dump(one_model(start_engine().backend())))
    command = [sys.executable, "-m", "gateway", "serve", "--port", "0", "--config", tmp_path / "gateway.yaml"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        try:
            url = next(json.loads(line)["url"] for line in process.stderr if b'"event":"ready"' in line)
            with httpx.Client(base_url=url, timeout=30) as http:
                yield process, http
        finally:
            process.kill()


def chat(http):
    return http.post("/v1/chat/completions", json={"model": "chat", "messages": user("Hi")}).status_code


def total(http, name):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


@pytest.mark.full
def test_a_stalled_reader_holds_up_no_request_and_gets_every_line_at_the_exit(piped):
    process, http = piped
    assert [chat(http) for _ in range(250)] == [200] * 250
    process.terminate()
    assert process.stderr.read().count(b'"event":"request"') == 250 and process.wait() == 0


@pytest.mark.full
def test_lines_for_a_closed_pipe_are_counted(piped):
    process, http = piped
    process.stderr.close()
    process.send_signal(signal.SIGHUP)
    wait_until(lambda: total(http, "gateway_config_reloads_total"))
    assert chat(http) == 200
    wait_until(lambda: total(http, "gateway_log_lines_dropped_total") >= 2)


# An engine's library, as it loads a model.
NOISY = """
import warnings
from gateway.cli import main
from gateway.fleet.fleet import Fleet

async def start(*arguments, start=Fleet.start):
    from huggingface_hub.utils import logging, tqdm

    list(tqdm(range(3)))
    logging.get_logger().warning("Retrying")
    warnings.warn("Outdated")
    await start(*arguments)

Fleet.start = start
main()
"""


def test_a_log_that_no_terminal_reads_holds_only_json(start_engine, start_gateway):
    gateway = start_gateway(one_model(start_engine().backend()), command=[sys.executable, "-c", NOISY])
    lines = (gateway.out_path.read_text() + gateway.log_path.read_text()).splitlines()
    problems = [event["problem"] for event in map(json.loads, lines) if event["event"] == "library_warning"]
    assert problems[0] == "Retrying" and "Outdated" in problems[1] and "3/3" not in str(problems)


def test_waiting_lines_are_bounded_and_the_rest_are_counted():
    reading, writing = os.pipe()
    writer, dropped = LineWriter(writing), []
    writer.on_drop = dropped.append
    for _ in range(20_000):
        writer.write(b"x" * 999)
    assert 10_000 < sum(dropped) < 12_000
    with open(reading, "rb") as reader:
        assert reader.read(1000 * (20_000 - sum(dropped))).count(b"\n") == 20_000 - sum(dropped)
    os.close(writing)
