"""The chart on a real node. `make cluster-check` runs it there, and its name keeps it out of the ordinary test runs."""

import base64
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from tests.deploy.chart import CHART
from tests.deploy.cluster import Cluster
from tests.support.counting import TEXT
from tests.support.needs import SMOLLM2
from tests.support.process import stream_events, user, wait_until

pytestmark = pytest.mark.timeout(900)
FOLDER = Path(os.environ["NODE_CHECK_FOLDER"])
IMAGE = {"repository": "localhost/verbatim-gateway", "tag": "slim", "pullPolicy": "Never"}
IMAGE_NAME = "{repository}:{tag}".format(**IMAGE)
VOLUMES = [{"name": "mounted", "hostPath": {"path": str(FOLDER / "mounted")}}]
MOUNTS = [{"name": "mounted", "mountPath": "/mounted", "readOnly": True}]
OFFLINE = [{"name": "HF_HOME", "value": "/mounted/huggingface"}, {"name": "HF_HUB_OFFLINE", "value": "1"}]
POOL, TYPO = "http://pool.engines.svc:8000", "http://pol.engines.svc:8000"
WAIT = ("--wait", "--timeout=5m")
cluster = Cluster(FOLDER / "node")


def values(second=POOL, **changes):
    backends = {"chat": {"url": POOL, "discover": True}, "second": {"url": second, "discover": second == POOL}}
    return {
        "image": IMAGE,
        "replicas": 2,
        "models": [
            {"name": n, "model": SMOLLM2, "backends": [{"type": "vllm-http", **b}]} for n, b in backends.items()
        ],
        "auth": {"reloadKeys": True},
        "resources": {"requests": {"cpu": "50m", "memory": "128Mi"}},
        "extraEnv": OFFLINE,
        "extraVolumes": VOLUMES,
        "extraVolumeMounts": MOUNTS,
    } | changes


class Installed:
    def __init__(self, namespace, values):
        self.namespace, self.url = namespace, f"http://llm-gateway.{namespace}.svc.cluster.local:8000"
        self.notes = self.helm("install", "llm", CHART, "--create-namespace", *WAIT, values=values)

    def helm(self, *arguments, **options):
        return cluster.helm(self.namespace, *arguments, **options)

    def try_helm(self, *arguments, **options):
        return cluster.try_helm(self.namespace, *arguments, **options)

    def kubectl(self, *arguments):
        return cluster.kubectl("--namespace", self.namespace, *arguments)

    @property
    def key(self):
        return base64.b64decode(cluster.get(self.namespace, "secret/llm-gateway-keys")["data"]["default"]).decode()

    def set_keys(self, *keys):
        self.kubectl("patch", "secret/llm-gateway-keys", "-p", json.dumps({"stringData": {"default": "\n".join(keys)}}))
        # A pod that changes gets its Secrets at once, and not in a minute.
        self.kubectl("annotate", "pods", "--all", "--overwrite", f"keys={len(keys)}")

    def client(self, key=None):
        return httpx.Client(base_url=self.url, headers={"authorization": f"Bearer {key or self.key}"}, timeout=60)

    def post(self, model="chat", key=None):
        """On a connection of its own, so that it may reach any pod."""
        with self.client(key) as http:
            return http.post("/v1/chat/completions", json={"model": model, "messages": user("Hi"), "max_tokens": 1})

    def statuses(self, key):
        return {self.post(key=key).status_code for _ in range(12)}

    @contextmanager
    def under_load(self):
        """Four clients stream on connections that they keep, and never try again. Every reply must be whole."""
        key, is_over, outcomes = self.key, threading.Event(), []

        def stream(model):
            with self.client(key) as http:
                while not is_over.wait(0.05) and len(outcomes) < 2000:
                    try:
                        body = {"model": model, "messages": user("Count"), "stream": True}
                        events = stream_events(http.post("/v1/chat/completions", json=body))
                        outcomes.append("".join(each["choices"][0]["delta"].get("content", "") for each in events[:-1]))
                        assert events[-1] == "[DONE]", events[-1]
                    except Exception as error:
                        outcomes.append(repr(error))

        with ThreadPoolExecutor() as pool:
            clients = [pool.submit(stream, model) for model in ("chat", "second") * 2]
            try:
                wait_until(lambda: outcomes)
                yield
                so_far = len(outcomes)
                wait_until(lambda: len(outcomes) >= so_far + 8)
            finally:
                is_over.set()
        assert [client.result() for client in clients] and set(outcomes) == {TEXT}
        print(f"{len(outcomes)} streams were whole")


def pods(namespace):
    return {pod["metadata"]["name"] for pod in cluster.get(namespace, "pods")["items"]}


def wait_until_gone(namespace, names):
    cluster.kubectl("--namespace", namespace, "wait", "--for=delete", "--timeout=5m", *(f"pod/{n}" for n in names))


def change_pool(*arguments):
    cluster.kubectl("--namespace=engines", *arguments, "deployment/pool")
    cluster.kubectl("--namespace=engines", "rollout", "status", "deployment/pool", "--timeout=5m")


@pytest.fixture(scope="module")
def pool():
    """One pod, so that no other covers for it in a restart. It stops as the chart's TGI pods do, only sooner."""
    container = {
        "name": "engine",
        "image": IMAGE_NAME,
        "command": ["python3", "-m", "tests.engine_pod"],
        "workingDir": "/mounted",
        "env": OFFLINE,
        "volumeMounts": MOUNTS,
        "readinessProbe": {"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 2, "timeoutSeconds": 10},
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", "20"]}}},
    }
    labels = {"app": "pool"}
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [container], "volumes": VOLUMES}}
    cluster.kubectl("create", "namespace", "engines")
    for version, kind, spec in (
        ("apps/v1", "Deployment", {"selector": {"matchLabels": labels}, "template": pod}),
        ("v1", "Service", {"clusterIP": "None", "selector": labels, "ports": [{"port": 8000}]}),
    ):
        document = {"apiVersion": version, "kind": kind, "metadata": {"name": "pool"}, "spec": spec}
        cluster.kubectl("create", "--namespace=engines", document=document)
    change_pool("scale", "--replicas=1")


@pytest.fixture(scope="module")
def release(pool):
    return Installed("serving", values())


def test_an_install_passes_its_test_with_no_network_and_logs_only_json(release):
    output = release.helm("test", "llm", "--logs")
    assert "chat: ' Paris.'\nsecond: ' Paris.'\n" in output
    assert "WARNING: set `redisUrl`" in release.notes
    assert "ready" in [json.loads(line)["event"] for line in release.kubectl("logs", "deploy/llm-gateway").splitlines()]
    assert len(pods("serving")) == 2


def test_a_key_is_rotated_and_an_upgrade_and_its_rollback_lose_no_stream_and_leave_it_alone(release):
    old, new = release.key, "sk-rotated"
    release.set_keys(old, new)
    wait_until(lambda: release.statuses(new) == {200}, 150)
    export = next(line for line in release.notes.splitlines() if "export" in line)
    assert cluster.shell(f'{export}; echo "$OPENAI_API_KEY"') == f"{old}\n"
    release.set_keys(new)
    wait_until(lambda: release.statuses(old) == {401}, 150)

    with release.under_load():
        before = pods("serving")
        release.helm("upgrade", "llm", CHART, *WAIT, values=values(server={"drain_seconds": 100}))
        wait_until_gone("serving", before)
        before = pods("serving")
        release.helm("rollback", "llm", "1", *WAIT)
        wait_until_gone("serving", before)
    assert (release.statuses(old), release.statuses(new)) == ({401}, {200})


def test_a_restart_of_the_pool_loses_no_stream(release):
    before = pods("engines")
    with release.under_load():
        change_pool("rollout", "restart")
        wait_until_gone("engines", before)


def test_a_typo_in_a_url_fails_the_upgrade_with_its_cause_while_the_old_pods_serve(release):
    before = pods("serving")
    with release.under_load():
        upgrade = release.try_helm("upgrade", "llm", CHART, "--wait", "--timeout=45s", values=values(TYPO))
        assert upgrade.returncode != 0
        cause = f"The model second has no ready replica in this pod ({TYPO}: "
        wait_until(lambda: cause in release.kubectl("events"), 120)
        test = release.try_helm("test", "llm", "--logs")
        assert test.returncode != 0 and "second would have no ready replica" in test.stdout, test
        stuck = pods("serving") - before
        release.helm("rollback", "llm", *WAIT)
        wait_until_gone("serving", stuck)
    assert pods("serving") == before


def test_with_every_backend_down_clients_get_the_gateways_503(release):
    before = pods("engines")
    change_pool("scale", "--replicas=0")
    try:
        wait_until_gone("engines", before)
        wait_until(lambda: release.statuses(release.key) == {503}, 60)  # a 502, until each pod has noticed
        for _ in range(20):  # seconds, in which a readiness probe would fail three times
            assert release.post().json()["error"]["code"] == "no_replica_available"
            time.sleep(1)
    finally:
        change_pool("scale", "--replicas=1")
        wait_until(lambda: release.statuses(release.key) == {200}, 120)


def test_a_cold_start_with_a_dead_model_serves_the_other_and_an_uninstall_leaves_only_the_keys(pool):
    sidecar = {"name": "side", "image": IMAGE_NAME, "command": ["sh", "-c", "trap exit TERM; sleep 1d & wait"]}
    own = {"extraContainers": [sidecar], "podLabels": {"team": "a"}, "serviceAccount": {"create": False}}
    cold = Installed("cold", values(TYPO, replicas=1, preStopSeconds=0, **own))
    key = cold.key

    def first_model_answers():
        with suppress(httpx.ConnectError):  # until the node has learnt of the pod
            return cold.post(key=key).status_code == 200

    wait_until(first_model_answers, 60)
    assert cold.post("second").status_code == 503

    (pod,) = cold.kubectl("get", "pods", "--selector=team=a", "--output=name").split()
    shell = ("exec", pod, "--container=gateway", "--", "sh", "-c")
    cold.kubectl(*shell, 'mkdir -p "$XDG_STATE_HOME" && echo kept >"$XDG_STATE_HOME/count" && kill 1')
    cold.kubectl("wait", pod, "--for=jsonpath={.status.containerStatuses[0].restartCount}=1", "--timeout=2m")
    wait_until(first_model_answers, 120)
    assert cold.kubectl(*shell, 'cat "$XDG_STATE_HOME/count"') == "kept\n"

    cold.helm("uninstall", "llm", *WAIT)
    wait_until(lambda: not pods("cold"), 120)
    left = cold.kubectl("get", "all,secrets,configmaps,pdb", "--selector=app.kubernetes.io/instance=llm", "-oname")
    assert left.split() == ["secret/llm-gateway-keys"]
