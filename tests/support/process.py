"""The gateway as users run it: a process of its own, on loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from typing import ClassVar

import httpx
import openai
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.needs import SMOLLM2

_HELD = re.compile(
    r"^(gateway_(?:(?:in_flight|queued|open|capped)_requests|reserved_tokens|held_bytes)\b.*) (\S+)$",
    re.MULTILINE,
)


def wait_until(condition, seconds=30, what=None):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what or condition}"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def one_model(*backends, **settings):
    """A configuration whose one model is called "chat"."""
    return {"models": [{"name": "chat", "model": SMOLLM2, "backends": list(backends), **settings}]}


def user(text):
    return [{"role": "user", "content": text}]


def run_command(*arguments, **options):
    command = [sys.executable, "-m", "gateway", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def limited(**limits):
    """A `command` for a Gateway that runs under resource limits, such as NOFILE=(soft, hard)."""
    settings = [f"resource.setrlimit(resource.RLIMIT_{name}, {pair})" for name, pair in limits.items()]
    return [sys.executable, "-c", "; ".join(["import resource", *settings, "from gateway.cli import main", "main()"])]


def capped_gateway(folder, config, **options):
    """A gateway with 2 GB of address space. Beyond that, an allocation fails."""
    return Gateway(folder, config, command=limited(AS=(2 * 10**9, 2 * 10**9)), **options)


class Gateway:
    """Takes a configuration, or arguments for `gateway serve`.

    Leaving it fails on any logged traceback, and on anything that it still holds.
    """

    running: ClassVar[list["Gateway"]] = []

    def __init__(
        self, folder, config=None, *, arguments=(), ready=True, command=None, env=None, key="none", verify=True
    ):
        folder.mkdir(parents=True, exist_ok=True)
        self.config_path, self.log_path, self.out_path = (folder / n for n in ("gateway.yaml", "stderr", "stdout"))
        if config is not None:
            self.write_config(config)
            arguments = ["--config", self.config_path, *arguments]
        with self.log_path.open("wb") as log, self.out_path.open("wb") as out:
            self.process = subprocess.Popen(
                [*(command or [sys.executable, "-m", "gateway"]), "serve", "--port", "0", *map(str, arguments)],
                stdout=out,
                stderr=log,
                cwd=folder,
                env=os.environ | (env or {}),
            )
        try:
            self.url = self.wait_for_event("listening", 120)["url"]
            self.http = httpx.Client(
                base_url=self.url, headers={"authorization": f"Bearer {key}"}, timeout=120, verify=verify
            )
            self.client = self.client_for(key)
            if ready:
                self.wait_for_event("ready", 400)
        except BaseException:
            self.stop()
            raise

    def __enter__(self):
        self.running.append(self)
        return self

    def __exit__(self, kind, *_):
        self.running.remove(self)
        try:
            if kind is None:
                self.assert_holds_nothing()
        finally:
            self.stop()
        if kind is None:
            assert not self.events("internal_error"), self.log_path.read_text()[-4000:]

    def assert_holds_nothing(self, seconds=15):
        """Every slot, queue place, held byte and charge is back. Noticing that a client has left takes a moment."""
        deadline, held = time.monotonic() + seconds, "its metrics, which cannot be read"
        while self.process.poll() is None:
            with suppress(httpx.TransportError):  # it may be on its way out
                series = _HELD.findall(self.http.get("/metrics").raise_for_status().text)
                if not (held := {name: value for name, value in series if float(value)}):
                    return
            assert time.monotonic() < deadline, f"the idle gateway holds {held}"
            time.sleep(0.05)

    def client_for(self, key):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120)

    def chat(self, text="Hi", **parameters):
        return self.client.chat.completions.create(**{"model": "chat", "messages": user(text), **parameters})

    def post(self, path="/v1/chat/completions", **body):
        """With no SDK in the way. A chat has one user message, unless `messages` is given."""
        defaults = {"messages": user("Hi")} if path == "/v1/chat/completions" else {}
        return self.http.post(path, json={"model": "chat", **defaults, **body})

    def write_config(self, config):
        draft = self.config_path.with_suffix(".new")
        draft.write_text(yaml.safe_dump(config))
        draft.replace(self.config_path)

    def events(self, name):
        lines = self.log_path.read_text(errors="replace").split("\n")[:-1]
        events = (json.loads(line[line.index('{"') :]) for line in lines if '"event":' in line)
        return [event for event in events if event["event"] == name]

    def line_of(self, response):
        id_ = response.headers["x-request-id"]
        return wait_until(lambda: [line for line in self.events("request") if line["id"] == id_])[0]

    def wait_for_event(self, name, seconds=30, count=1):
        def logged():
            exited = self.process.poll() is not None
            found = self.events(name)
            assert len(found) >= count or not exited, self.log_path.read_text()[-4000:]
            return found[count - 1 :]

        return wait_until(logged, seconds, f"the event {name}")[0]

    def metric(self, name, **labels):
        """The sum of all series with these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [s for f in families for s in f.samples if s.name == name and labels.items() <= s.labels.items()]
        assert samples, f"there is no series {name} {labels}"
        return sum(sample.value for sample in samples)

    def replicas(self):
        return [replica for model in self.http.get("/admin/status").json()["models"] for replica in model["replicas"]]

    def wait_for_states(self, *states, seconds=30):
        wait_until(lambda: [replica["state"] for replica in self.replicas()] == list(states), seconds, states)

    def wait_until_trusted(self):
        """The checks that an earlier fault set off have ended well."""
        wait_until(lambda: all(r["state"] == "ready" and r["capacity"] and not r["suspect"] for r in self.replicas()))

    def stop(self):
        if self.process.poll() is None:
            children = psutil.Process(self.process.pid).children(recursive=True)
            self.process.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(20)
            for process in (self.process, *children):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        return self.process.wait()


def stream_events(response):
    """The data of each server-sent event, parsed unless it is [DONE]."""
    data = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: ")]
    assert data, f"there is no event in this {response.status_code}: {response.text[:500]}"
    return [each if each == "[DONE]" else json.loads(each) for each in data]
