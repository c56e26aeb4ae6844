"""Reloads, discovery, workers and shutdown: changes that lose nothing."""

import json
import os
import signal
import socket
import sys
from contextlib import suppress

import httpx
import psutil
import pytest

from tests.support.counting import TEXT, counting
from tests.support.process import one_model, user, wait_until
from tests.support.replies import error_of
from tests.support.sockets import connect, open_request, read_all

pytestmark = pytest.mark.full


def text_of(stream):
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream)


def workers_of(gateway):
    return [child for child in psutil.Process(gateway.process.pid).children() if "spawn_main" in str(child.cmdline())]


def test_a_changed_file_swaps_keys_models_and_backends_under_a_running_stream(start_engine, start_gateway):
    old, new = counting(start_engine(), delay=0.02), start_engine()
    gateway = start_gateway(one_model(old.backend(name="old")))
    stream = gateway.chat(stream=True)
    old.frozen = True
    config = one_model(new.backend(name="new")) | {"keys": [{"name": "a", "key": "sk-a"}]}
    config["models"].append(config["models"][0] | {"name": "added"})
    gateway.write_config(config)
    gateway.wait_for_event("reloaded")
    assert gateway.post().status_code == 401
    for model in ("chat", "added"):
        reply = gateway.client_for("sk-a").chat.completions.with_raw_response.create(model=model, messages=user("Hi"))
        assert reply.headers["x-gateway-backend"] == "new"
    old.frozen = False
    assert text_of(stream) == TEXT
    assert 'gateway_tokenizer_verified{backend="old"' not in gateway.http.get("/metrics").text


def test_a_bad_file_changes_nothing_and_sighup_reads_a_template_again(start_engine, start_gateway, tmp_path):
    engine, template = start_engine(), tmp_path / "chat.jinja"
    turns = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    template.write_text(turns)
    config = one_model(engine.backend(), chat_template=str(template))
    gateway = start_gateway(config)
    bad_files = [
        (config | {"kyes": []}, "Did you mean `keys`"),
        (one_model(engine.backend(), model=str(tmp_path / "gone")), "no such folder"),
        (one_model({"type": "transformers"}), "restart"),
    ]
    for count, (bad, why) in enumerate(bad_files, 1):
        gateway.write_config(bad)
        assert why in gateway.wait_for_event("reload_refused", count=count)["problem"]
        assert gateway.post().status_code == 200
    assert gateway.metric("gateway_config_reloads_total", result="refused") == 3

    gateway.write_config(config)
    gateway.wait_for_event("reloaded")
    template.write_text(f"Changed.{turns}")
    gateway.process.send_signal(signal.SIGHUP)
    gateway.wait_for_event("reloaded", count=2)
    gateway.chat()
    assert engine.last_prompt.startswith("Changed.")


def test_a_removed_key_stops_working_whatever_the_replicas_do(start_engine, start_gateway, cleanup, tmp_path):
    engine, silent = start_engine(), cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    a, b, c = ({"name": name, "key": name} for name in "abc")
    gateway = start_gateway(one_model(engine.backend()) | {"keys": [a, b]})

    def working():
        replies = {key: gateway.http.get("/v1/models", headers={"authorization": f"Bearer {key}"}) for key in "abc"}
        return [key for key, reply in replies.items() if reply.status_code == 200]

    gateway.write_config(one_model(engine.backend(), model=str(tmp_path / "gone")) | {"keys": [c]})
    gateway.wait_for_event("reload_refused")
    assert working() == []

    stuck = one_model(engine.backend(url=f"http://127.0.0.1:{silent.getsockname()[1]}"))
    for keys, expected in (([b], ["b"]), ([c], [])):
        gateway.write_config(stuck | {"keys": keys})
        wait_until(lambda expected=expected: working() == expected)
    assert len(gateway.events("reload_refused")) == 1  # the edits wait for the replica
    silent.close()
    gateway.wait_for_event("reload_refused", count=2)
    assert working() == []
    gateway.write_config(one_model(engine.backend()) | {"keys": [c]})
    gateway.wait_for_event("reloaded")
    assert working() == ["c"]


# The gateway with a DNS in which the name pods.test has the addresses in a file.
WITH_FILE_DNS = """
import asyncio, os, pathlib, socket, uvloop
from gateway.cli import main

async def getaddrinfo(self, host, port, **options):
    addresses = pathlib.Path(os.environ["PODS"]).read_text().split() if host == "pods.test" else [host]
    if not addresses:
        raise socket.gaierror(socket.EAI_NONAME, "no such name")
    return [record for address in addresses for record in socket.getaddrinfo(address, port, **options)]

uvloop.Loop.getaddrinfo = getaddrinfo
main()
"""


def test_a_backend_follows_a_names_addresses(start_engine, start_gateway, tmp_path):
    first = start_engine()
    second = start_engine(host="127.0.0.2", port=first.port)
    pods = tmp_path / "pods"
    pods.write_text("")
    backend = {"type": "vllm-http", "url": f"http://pods.test:{first.port}", "discover": True}
    config = one_model(backend, routing={"health_interval_seconds": 0.3})
    gateway = start_gateway(config, ready=False, command=[sys.executable, "-c", WITH_FILE_DNS], env={"PODS": str(pods)})
    gateway.wait_for_event("not_ready")

    def serve_from(*engines):
        pods.write_text(" ".join(engine.host for engine in engines))
        expected = {(engine.url, "ready") for engine in engines}
        wait_until(lambda: {(replica["url"], replica["state"]) for replica in gateway.replicas()} == expected)
        first.requests.clear()
        second.requests.clear()
        for number in range(30):
            gateway.chat(f"Chat {number}")
        return [bool(engine.requests) for engine in (first, second)]

    assert serve_from(first, second) == [True, True]
    assert serve_from(second) == [False, True]

    first.health_hangs = True
    pods.write_text(first.host)
    gateway.wait_for_states("starting", "ready")
    assert gateway.post().status_code == 200  # from the one that has left DNS, until its replacement is verified
    first.health_hangs = False
    assert serve_from(first) == [True, False]


def test_sigterm_turns_readiness_off_and_lets_streams_finish(start_engine, start_gateway):
    engine = counting(start_engine(), delay=0.02)
    gateway = start_gateway(one_model(engine.backend()))
    stream = gateway.chat(stream=True)
    engine.frozen = True
    gateway.process.terminate()
    wait_until(lambda: gateway.http.get("/readyz").status_code == 503)
    assert error_of(gateway.post(), 503)["code"] == "shutting_down"
    engine.frozen = False
    assert text_of(stream) == TEXT
    assert gateway.process.wait(30) == 0


@pytest.mark.parametrize("workers", [1, 2])
def test_sigusr2_sends_clients_elsewhere_and_no_kept_connection_gets_a_503(start_engine, start_gateway, workers):
    engine = counting(start_engine())
    gateway = start_gateway(one_model(engine.backend()) | {"server": {"workers": workers}})
    gateway.wait_for_event("ready", 120, count=workers)
    idle = connect(gateway, b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n")
    engine.frozen = True
    body = json.dumps({"model": "chat", "messages": user("Hi"), "stream": True})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n"
    busy = connect(gateway, (head + body).encode())
    wait_until(lambda: engine.requests)

    gateway.process.send_signal(signal.SIGUSR2)
    wait_until(lambda: gateway.http.get("/readyz").raise_for_status().headers.get("connection") == "close")
    gateway.process.terminate()
    assert read_all(idle).endswith('{"status":"ok"}')
    engine.frozen = False
    assert "[DONE]" in read_all(busy)
    assert gateway.process.wait(30) == 0


def test_a_stream_that_outlasts_the_drain_ends_in_an_error_event(start_engine, start_gateway):
    engine = start_engine()
    engine.say(" la", ends=False, delay=0.05)
    gateway = start_gateway(one_model(engine.backend()) | {"server": {"drain_seconds": 0.3}})
    connection = open_request(gateway, stream=True)
    connection.recv(1)
    gateway.process.terminate()
    events = read_all(connection)
    assert '"code":"shutting_down"' in events and "[DONE]" not in events
    assert gateway.process.wait(30) == 0


def test_workers_share_metrics_and_limits_and_one_that_dies_is_replaced(start_engine, start_gateway):
    config = one_model(start_engine().backend(max_concurrency=6)) | {"server": {"workers": 3}}
    config["keys"] = [{"name": "a", "key": "sk-a", "requests_per_minute": 3}, {"name": "b", "key": "sk-b"}]
    config["keys"].append({"name": "scraper", "key": "none", "metrics": True})
    gateway = start_gateway(config)
    gateway.wait_for_event("ready", 120, count=3)
    workers = workers_of(gateway)

    def chat(key):
        body, headers = {"model": "chat", "messages": user("Hi")}, {"authorization": f"Bearer {key}"}
        return httpx.post(f"{gateway.url}/v1/chat/completions", json=body, headers=headers).status_code

    def only_on(worker, action):
        others = [other for other in workers if other != worker]
        for other in others:
            other.suspend()
        try:
            return action()
        finally:
            for other in others:
                other.resume()

    assert [only_on(worker, lambda: chat("sk-a")) for worker in workers * 2] == [200] * 3 + [429] * 3
    assert [chat("sk-b") for _ in range(27)] == [200] * 27
    gateway.wait_for_event("request", count=33)
    for worker in workers:
        page = only_on(worker, lambda: httpx.get(f"{gateway.url}/metrics").text)
        assert 'gateway_requests_total{backend="vllm-http",model="chat",status="200"} 30.0' in page
    assert gateway.metric("gateway_capacity_requests") == 6

    gateway.process.send_signal(signal.SIGHUP)
    gateway.wait_for_event("reloaded", count=3)
    os.kill(workers[0].pid, signal.SIGKILL)
    gateway.wait_for_event("ready", 120, count=4)
    assert gateway.metric("gateway_capacity_requests") == 6
    assert gateway.metric("gateway_requests_total", status="200") == 30
    assert gateway.metric("gateway_key_requests_total", key="b", status="200") == 27
    billed = gateway.metric("gateway_key_tokens_total", kind="completion")
    assert billed == gateway.metric("gateway_tokens_total", kind="completion") > 0
    gateway.process.terminate()
    assert gateway.process.wait(30) == 0 and not any(worker.is_running() for worker in workers)


def test_a_reload_keeps_count_of_what_runs_and_never_swaps_in_a_dead_backend(start_engine, start_gateway):
    engine = counting(start_engine(), delay=0.02)
    gateway = start_gateway(one_model(engine.backend(max_concurrency=4)))
    streams = [gateway.chat(stream=True) for _ in range(3)]
    engine.frozen = True
    gateway.write_config(one_model(engine.backend(max_concurrency=2)))
    gateway.wait_for_event("reloaded")
    assert [(replica["in_flight"], replica["capacity"]) for replica in gateway.replicas()] == [(3, 2)]
    engine.frozen = False
    assert [text_of(stream) for stream in streams] == [TEXT] * 3

    gateway.write_config(one_model(engine.backend(url=f"{engine.url}/wrong")))
    assert "without /v1" in gateway.wait_for_event("reload_refused")["problem"]
    assert gateway.post().status_code == 200
    assert gateway.metric("gateway_config_current") == 0


def test_raising_a_limit_frees_a_key_that_is_in_debt(start_engine, start_gateway):
    engine = start_engine()
    engine.say(" la", ends=False)
    config, key = one_model(engine.backend()), {"name": "a", "key": "none"}
    gateway = start_gateway(config | {"keys": [key | {"tokens_per_minute": 100}]})
    assert [gateway.post(max_tokens=200).status_code for _ in range(2)] == [200, 429]
    gateway.write_config(config | {"keys": [key | {"tokens_per_minute": 1000}]})
    gateway.wait_for_event("reloaded")
    assert gateway.post(max_tokens=1).status_code == 200


def test_a_new_worker_takes_the_last_good_file_and_a_signal_to_all_still_drains(start_engine, start_gateway):
    engine = counting(start_engine(), delay=0.02)
    config = one_model(engine.backend()) | {"server": {"workers": 2}}
    gateway = start_gateway(config, ready=False)
    config["models"][0]["name"] = "renamed"
    gateway.write_config(config)  # while the workers start
    gateway.wait_for_event("reloaded", 120, count=2)
    assert 'gateway_replicas{backend="vllm-http",model="chat"' not in gateway.http.get("/metrics").text
    gateway.write_config(config | {"typo": 1})
    gateway.wait_for_event("reload_refused", count=2)
    ready = len(gateway.events("ready"))
    for worker in workers_of(gateway):
        worker.kill()
    gateway.wait_for_event("ready", 120, count=ready + 2)

    stream = gateway.client.chat.completions.create(model="renamed", messages=user("Hi"), stream=True)
    engine.frozen = True
    workers = workers_of(gateway)
    gateway.process.terminate()
    gateway.wait_for_event("draining", count=2)
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            worker.terminate()
    engine.frozen = False
    assert text_of(stream) == TEXT
    assert gateway.process.wait(30) == 0
