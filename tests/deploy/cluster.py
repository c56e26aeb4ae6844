"""A real Kubernetes API server on loopback. It has no kubelet, so pods are admitted and never run."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

from tests.deploy.chart import helm
from tests.support import needs
from tests.support.process import free_port, wait_until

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

    def get(self, namespace, what):
        return json.loads(self.kubectl("get", "--namespace", namespace, what, "--output", "json"))

    def helm(self, namespace, *arguments, values=None):
        result = helm("--namespace", namespace, *arguments, values=values, **self._options)
        assert result.returncode == 0, result.stderr
        assert "Warning" not in result.stderr, result.stderr  # such as an unknown field
        return result.stdout


@contextmanager
def start_cluster(folder):
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, token = free_port(), secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    subprocess.run([needs.program("openssl"), "genrsa", "-out", folder / "accounts.key"], check=True)
    etcd = [
        needs.program("etcd"),
        "--unsafe-no-fsync",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    ]
    api_server = [
        needs.program("kube-apiserver"),
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={port}",
        "--endpoint-reconciler-type=none",
        "--cert-dir=certificates",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        f"--service-account-issuer=https://127.0.0.1:{port}",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
        "--service-cluster-ip-range=10.96.0.0/24",
    ]
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "certificates/apiserver.crt"}
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").touch(0o600)
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    cluster = Cluster(folder)
    with ExitStack() as stack:
        stack.enter_context(running(etcd, folder / "etcd.log"))
        stack.enter_context(running(api_server, folder / "api-server.log"))
        wait_until(lambda: cluster.try_kubectl("get", "--raw", "/readyz").returncode == 0, 180, "the API server")
        for kind, group in CUSTOM_KINDS.items():
            cluster.kubectl("create", document=_definition(kind, group))
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all", "--timeout=60s")
        yield cluster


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
