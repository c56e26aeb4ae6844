import json

import pytest
import yaml

from tests.deploy.chart import CHART, EVERY_OPTION, EXAMPLES
from tests.deploy.cluster import start_cluster

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with start_cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


def admit(cluster, namespace, level, pod):
    """Pod Security refuses pods, not Deployments, so this asks as the controller would."""
    label = "pod-security.kubernetes.io/enforce"
    cluster.kubectl("label", "namespace", namespace, f"{label}={level}")
    document = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": pod["spec"]}
    result = cluster.try_kubectl("create", "--namespace", namespace, "--dry-run=server", document=document)
    cluster.kubectl("label", "namespace", namespace, f"{label}-")
    return result


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_installs_upgrades_and_rolls_back(cluster, example):
    namespace = example.stem

    def state():
        config = yaml.safe_load(cluster.get(namespace, "configmap/llm-gateway")["data"]["gateway.yaml"])
        pod = cluster.get(namespace, "deployment/llm-gateway")["spec"]["template"]
        return config["server"]["drain_seconds"], pod, len(cluster.get(namespace, "prometheusrules")["items"])

    cluster.helm(namespace, "install", "llm", CHART, "--create-namespace", "--values", example)
    installed = drain_seconds, pod, rules = state()
    assert (drain_seconds, rules) == (120, 0)
    hooks = yaml.safe_load_all(cluster.helm(namespace, "get", "hooks", "llm"))
    (test_pod,) = (each for each in hooks if each and each["kind"] == "Pod")
    for each in (pod, test_pod):
        admission = admit(cluster, namespace, "restricted", each)
        assert admission.returncode == 0, admission.stderr

    changes = EVERY_OPTION | {"server": {"drain_seconds": 200}}
    cluster.helm(namespace, "upgrade", "llm", CHART, "--values", example, values=changes)
    drain_seconds, upgraded_pod, rules = state()
    assert (drain_seconds, rules) == (200, 1)
    assert upgraded_pod["metadata"]["annotations"] != pod["metadata"]["annotations"]

    cluster.helm(namespace, "rollback", "llm", "1")
    assert state() == installed


def test_tgi_pods_meet_the_baseline_level_only(cluster):
    metric = {"metric": {"name": "tgi_queue_size"}, "target": {"type": "AverageValue", "averageValue": "4"}}
    tgi = {
        "enabled": True,
        "cache": {"size": "100Gi", "accessMode": "ReadWriteMany"},
        "autoscaling": {"enabled": True, "metrics": [{"type": "Pods", "pods": metric}]},
    }
    cluster.helm("pool", "install", "llm", CHART, "--create-namespace", values={"tgi": tgi})
    pod = cluster.get("pool", "deployment/llm-gateway-tgi")["spec"]["template"]
    assert admit(cluster, "pool", "baseline", pod).returncode == 0
    assert "runAsNonRoot" in admit(cluster, "pool", "restricted", pod).stderr


def test_a_rollback_leaves_the_generated_keys_alone_and_brings_no_removed_key_back(cluster):
    def keys():
        return cluster.get("bare", "secret/llm-gateway-keys")["data"]

    notes = cluster.helm("bare", "install", "llm", CHART, "--create-namespace")
    assert 'client.chat.completions.create(model="chat"' in notes
    entries = {"stringData": {"default": "# ours\r\nsk-one  # old\r\nsk-two\r\n", "own": "not the chart's"}}
    cluster.kubectl("patch", "--namespace=bare", "secret/llm-gateway-keys", "--patch", json.dumps(entries))
    before = keys()
    export = next(line for line in notes.splitlines() if "export" in line)
    assert cluster.shell(f'{export}; echo "$OPENAI_API_KEY"') == "sk-one\n"

    cluster.helm("bare", "upgrade", "llm", CHART, values={"auth": {"keys": [{"name": "default"}, {"name": "team-b"}]}})
    after = keys()
    assert after.keys() == {"default", "admin", "own", "team-b"}
    assert {name for name in before if after[name] == before[name]} == {"default", "own"}
    cluster.helm("bare", "rollback", "llm", "1")
    assert keys() == after
