"""kubectl and Helm on a cluster, and a real API server on loopback, whose pods are admitted and never run."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager, suppress

from tests.deploy.chart import helm
from tests.support import needs
from tests.support.process import free_port

# The operators' own definitions are not at hand, so these take any `spec`.
CUSTOM_KINDS = {
    "ServiceMonitor": "monitoring.coreos.com",
    "PrometheusRule": "monitoring.coreos.com",
    "HTTPRoute": "gateway.networking.k8s.io",
}


@contextmanager
def running(command, log):
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output, cwd=log.parent) as process:
        try:
            yield process
        finally:
            process.kill()


class Cluster:
    def __init__(self, folder):
        self._options = {"env": os.environ | {"KUBECONFIG": str(folder / "kubeconfig"), "HOME": str(folder)}}

    def try_kubectl(self, *arguments, document=None):
        command = [needs.program("kubectl"), *arguments, *(["--filename", "-"] if document else [])]
        return subprocess.run(command, input=json.dumps(document), capture_output=True, text=True, **self._options)

    def kubectl(self, *arguments, document=None):
        result = self.try_kubectl(*arguments, document=document)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def shell(self, script):
        kubectl = f'kubectl() {{ {needs.program("kubectl")} "$@"; }}'
        return subprocess.check_output(["sh", "-c", f"{kubectl}; {script}"], text=True, **self._options)

    def get(self, namespace, what):
        return json.loads(self.kubectl("get", "--namespace", namespace, what, "--output", "json"))

    def try_helm(self, namespace, *arguments, values=None):
        return helm("--namespace", namespace, *arguments, values=values, **self._options)

    def helm(self, namespace, *arguments, values=None):
        result = self.try_helm(namespace, *arguments, values=values)
        assert result.returncode == 0, result.stderr + result.stdout
        assert "Warning" not in result.stderr, result.stderr  # such as an unknown field
        return result.stdout


@contextmanager
def start_cluster(folder):
    programs = [os.path.dirname(needs.program(name)) for name in ("etcd", "kube-apiserver", "kubectl", "openssl")]
    env = os.environ | {"PATH": os.pathsep.join([*programs, os.environ["PATH"]])}
    command = [needs.ROOT / ".ci/kube-api-up", folder, *(str(free_port()) for _ in range(3))]
    # The servers outlive the script, and stay in its process group.
    script = subprocess.Popen(command, env=env, process_group=0)
    try:
        assert script.wait() == 0
        cluster = Cluster(folder)
        for kind, group in CUSTOM_KINDS.items():
            cluster.kubectl("create", document=_definition(kind, group))
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all", "--timeout=60s")
        yield cluster
    finally:
        with suppress(ProcessLookupError):
            os.killpg(script.pid, signal.SIGKILL)


def _definition(kind, group):
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved, a test"}},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }
