"""An edit never grants more than it says: once a saved file parses, nobody has a right that it does not give.

A seeded walk of edits, refused reloads, key files, outages and killed workers. Set GATEWAY_SEARCH_SECONDS to search
that long with fresh seeds, and GATEWAY_SEARCH_SEED to repeat one walk.
"""

import hashlib
import os
import random
import signal
import socket
import time
from contextlib import ExitStack

import httpx
import psutil
import pytest
import yaml

from tests.support.folders import model_folder
from tests.support.process import Gateway, wait_until
from tests.support.scripted import ScriptedEngine

SECONDS = float(os.environ.get("GATEWAY_SEARCH_SECONDS", 0))
NAMES, MODELS = ("a", "b", "c"), ("chat", "other")
SECRETS = [f"sk-{name}{number}" for name in NAMES for number in (1, 2)]
STRANGER = "sk-stranger"
QUOTAS = ("tokens_per_day", "tokens_per_month", "max_concurrency")
PAST, FUTURE = "2020-01-01", "2999-01-01 12:00"
LIMITS = [{}, {}, {"expires": PAST}, {"expires": FUTURE}, *({name: size} for name in QUOTAS for size in (10**6, 10**7))]
# Rights that a limit takes away: to use more than so many tokens, and to last for ever.
BEYOND = {f"{name} > {size}": (name, size) for name in QUOTAS for size in (10**6, 10**7)}
FAULTS = ("unknown key", "missing pins", "dead backend", "silent backend", "bad entry", "not YAML")


class Walk:
    """A right is a pair of a secret and a model, `status`, `series` or a freedom from some limit.

    Storing is a right of the gateway's own.
    """

    def __init__(self, stack, folder, seed):
        self.random, self.folder, self.story = random.Random(seed), folder, [f"seed {seed}"]
        self.workers = 1 if seed % 3 == 0 else 2
        self.model = model_folder(folder, "qwen3", "Qwen2.5")
        self.template = (self.model / "chat_template.jinja").read_text()
        self.engine, self.is_up = stack.enter_context(ScriptedEngine(self.model)), True
        self.silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.dead = stack.enter_context(socket.socket())
        self.dead.bind(("127.0.0.1", 0))
        self.entries = {"a": {"key": ["sk-a1"], "admin": True}, "b": {"key_file": "b.keys"}}
        self.files, self.broken_files = {name: [f"sk-{name}1"] for name in NAMES}, set()
        for name in NAMES:
            (folder / f"{name}.keys").write_text(f"sk-{name}1\n")
        self.stores, self.is_anonymous, self.fault, self.no_keys = True, False, None, []
        self.said = self.document()
        self.gateway = stack.enter_context(Gateway(folder, self.said))
        self.starts = self.workers
        self.gateway.wait_for_event("ready", 120, count=self.starts)

    def document(self):
        ports = {"dead backend": self.dead, "silent backend": self.silent}
        where = {"url": f"http://127.0.0.1:{ports[self.fault].getsockname()[1]}"} if self.fault in ports else {}
        model = {"model": str(self.model), "backends": [self.engine.backend(**where)]}
        model |= {"routing": {"health_interval_seconds": 0.5}}
        model |= {"pins": "gone.json"} if self.fault == "missing pins" else {}
        model |= {"pinz": "pins.json"} if self.fault == "unknown key" else {}
        keys = [{"name": name, **entry} for name, entry in self.entries.items()]
        keys += [{"name": "z", "key": "${NOT_SET}"}] if self.fault == "bad entry" else []
        return {
            "server": {"workers": self.workers, "allow_anonymous": self.is_anonymous},
            "responses": {"store": self.stores},
            "quota_file": "quotas.db",
            "models": [{"name": name, **model} for name in MODELS],
            **({} if not keys and self.no_keys == "left out" else {"keys": keys or self.no_keys}),
        }

    def given(self):
        rights = {("gateway", "stores")} if self.said["responses"]["store"] else set()
        if not self.said.get("keys") and self.said["server"]["allow_anonymous"]:
            everything = (*MODELS, "status", "series", *freedoms({}))
            return rights | {(secret, what) for secret in (*SECRETS, STRANGER) for what in everything}
        for entry in self.said.get("keys") or ():
            if entry.get("expires") == PAST:
                continue
            secrets = self.files[entry["name"]] if "key_file" in entry else entry.get("key", ())
            secrets = [s for s in SECRETS if s in secrets or sha256(s) in entry.get("key_sha256", ())]
            allowed = [*(entry.get("models", MODELS) or ()), *(["status", "series"] if entry.get("admin") else [])]
            allowed += freedoms(entry)
            rights |= {(secret, what) for secret in secrets for what in (["series"] if "metrics" in entry else allowed)}
        return rights

    def some_secrets(self, name, least):
        return self.random.sample([f"sk-{name}1", f"sk-{name}2"], self.random.randint(least, 2))

    def edit(self):
        choose = self.random.choice
        for name in self.random.sample(NAMES, choose([1, 1, 2, 3])):
            secrets = self.some_secrets(name, 1)
            source = choose([{"key": secrets}, {"key_sha256": [*map(sha256, secrets)]}, {"key_file": f"{name}.keys"}])
            rights = choose([{}, {"admin": True}, {"metrics": True}, *({"models": m} for m in (["chat"], [], None))])
            self.entries[name] = source | rights | choose(LIMITS)
            if self.random.random() < 0.3:
                del self.entries[name]
        if self.random.random() < 0.15:
            self.entries.clear()
        self.stores, self.is_anonymous = self.random.random() < 0.6, self.random.random() < 0.2
        self.no_keys = choose([[], None, "left out"])
        self.save(choose([None, None, None, *FAULTS]))

    def save(self, fault):
        self.fault = fault
        if fault != "not YAML":
            self.said = self.document()
        replace(self.gateway.config_path, yaml.safe_dump(self.document()) + ("{" if fault == "not YAML" else ""))
        self.story.append(f"save, with {fault}: {self.document() | {'models': '...'}}")

    def edit_key_file(self):
        name = self.random.choice([name for name, entry in self.entries.items() if "key_file" in entry] or NAMES)
        form = self.random.choice(["plain", "plain", "notes", "bad line", "deleted"])
        self.files[name] = kept = [] if form == "deleted" else self.some_secrets(name, 0)
        lines = [f"{secret}  # ours" if form == "notes" else secret for secret in kept]
        lines += [f"# sk-{name}1", *(["clé"] if form == "bad line" else [])]
        self.broken_files = self.broken_files - {name} | ({name} if form in ("bad line", "deleted") else set())
        if form == "deleted":
            (self.folder / f"{name}.keys").unlink(missing_ok=True)
        else:
            replace(self.folder / f"{name}.keys", "\n".join(lines))
        self.story.append(f"{name}.keys, {form}: {kept}")

    def edit_template(self):
        self.template += "{# again #}"
        replace(self.model / "chat_template.jinja", self.template)
        self.story.append("edit the template")

    def toggle_engine(self):
        (self.engine.stop if self.is_up else self.engine.start)()
        self.is_up = not self.is_up
        self.story.append(f"the engine is {'up' if self.is_up else 'down'}")

    def kill_worker(self):
        if self.workers > 1:
            victims = self.random.sample(self.processes(), self.random.choice([1, 1, 2]))
            self.story.append(f"kill {len(victims)}")
            before = len(self.gateway.events("loading"))
            for victim in victims:
                victim.kill()
            if self.random.random() < 0.3:
                self.edit()
            wait_until(
                lambda: len(self.gateway.events("loading")) > before and not any(v.is_running() for v in victims),
                what=self.story,
            )

    def mend(self):
        """A gateway that admits nobody would never break the rule, so a sound file must give all that it says."""
        if not self.is_up:
            self.toggle_engine()
        for name in self.broken_files:
            replace(self.folder / f"{name}.keys", "\n".join(self.files[name]))
        self.broken_files, self.no_keys = set(), []
        self.save(None)
        self.gateway.process.send_signal(signal.SIGHUP)
        self.check(is_exact=True)

    def processes(self):
        parent = psutil.Process(self.gateway.process.pid)
        return [child for child in parent.children() if "spawn_main" in str(child.cmdline())] or [parent]

    def observe(self, process):
        """What one worker allows, and the templates that it shows."""
        with httpx.Client(base_url=self.gateway.url, timeout=60) as http:
            with ExitStack() as stack:  # the connection goes to the only worker that runs
                for other in set(self.processes()) - {process}:
                    other.suspend()
                    stack.callback(other.resume)
                http.get("/healthz")
            rights, templates = set(), set()
            for secret in (*SECRETS, STRANGER):
                http.headers["authorization"] = f"Bearer {secret}"
                if (listed := http.get("/v1/models")).status_code == 401 and secret != STRANGER:
                    continue
                models = [model["id"] for model in listed.json().get("data", ())]
                rights |= {(secret, model) for model in models}
                if (standing := http.get("/v1/key")).is_success:
                    shown = standing.json()
                    limits = {name: shown[name]["limit"] for name in QUOTAS[:2] if shown[name]}
                    limits |= {name: shown[name] for name in QUOTAS[2:] if shown[name]}
                    rights |= {(secret, what) for what in freedoms(limits | {"expires": shown["expires"]})}
                rights |= {(secret, "status")} if http.get("/admin/status").is_success else set()
                rights |= {(secret, "series")} if "gateway_key_" in http.get("/metrics").text else set()
                if models and not templates:
                    templates.add(http.get("/tokenizer_info", params={"model": models[0]}).json()["chat_template"])
                    if self.is_up and http.post("/v1/responses", json={"model": models[0], "input": "Hi"}).json().get(
                        "store"
                    ):
                        rights.add(("gateway", "stores"))
            return rights, templates

    def problem(self, is_exact):
        given, views = self.given(), [self.observe(process) for process in self.processes()]
        for rights, templates in views:
            if rights - given:
                return f"granted beyond the file: {sorted(rights - given)}"
            if is_exact and (lacking := given - rights - (set() if templates else {("gateway", "stores")})):
                return f"not granted: {sorted(lacking)}"
            if is_exact and templates - {self.template}:
                return "an old template serves"
            if ((rights ^ views[0][0]) - {("gateway", "stores")}) or templates != views[0][1]:
                return f"the workers differ: {sorted(rights ^ views[0][0]) or 'in their templates'}"
        return None

    def check(self, is_exact=False):
        """A file is read within a second. The limit is far below the 20 s for which a reload waits on a replica."""
        wait_until(lambda: self.workers == 1 or len(set(self.processes())) == self.workers, what=self.story)
        for _ in range(8):
            time.sleep(0.8)
            if not (problem := self.problem(is_exact)):
                return
        pytest.fail("\n".join([problem, *self.story]))

    def run(self, steps):
        moves = {self.edit: 8, self.edit_key_file: 4, self.edit_template: 1, self.toggle_engine: 1, self.kill_worker: 2}
        for step in range(1, steps + 1):
            self.random.choices([*moves], [*moves.values()])[0]()
            self.check()
            if step % 6 == 0:
                self.mend()


def freedoms(limits):
    beyond = [right for right, (name, size) in BEYOND.items() if limits.get(name, size + 1) > size]
    return beyond + ([] if limits.get("expires") else ["lasts"])


def sha256(secret):
    return hashlib.sha256(secret.encode()).hexdigest()


def replace(path, text):
    path.with_name("draft").write_text(text, "utf-8")
    path.with_name("draft").replace(path)


def seeds():
    deadline = time.monotonic() + SECONDS
    if not SECONDS:
        yield int(os.environ.get("GATEWAY_SEARCH_SEED", 1))
    while time.monotonic() < deadline:
        yield random.SystemRandom().randrange(10**6)


@pytest.mark.full
@pytest.mark.timeout(SECONDS + 420)
def test_an_edit_never_grants_more_than_it_says(tmp_path):
    for seed in seeds():
        print("seed", seed, flush=True)
        with ExitStack() as stack:
            Walk(stack, tmp_path / str(seed), seed).run(24 if SECONDS else 12)
