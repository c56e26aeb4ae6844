"""What a release's files mean, as plain data. It was recorded by that release's own code and chart."""

import json
import subprocess
from pathlib import Path

import msgspec
import yaml

from tests.support import needs

RELEASES = [Path(__file__).parent / commit for commit in ("874ff83", "aa3c0a0")]
VARIABLES = {name: name.lower() for name in ("TEAM_A_KEY", "TEAM_B_KEY", "OPS_KEY", "TGI_KEY")}
_SETTINGS = ("replicas", "ports", "type", "rules", "tls", "ingress", "minReplicas", "maxReplicas", "maxUnavailable")
_POD_SETTINGS = ("nodeSelector", "tolerations", "securityContext", "terminationGracePeriodSeconds")
_CONTAINER_SETTINGS = ("args", "ports", "resources", "securityContext")


def of_config(config, path):
    return json.loads(msgspec.json.encode(config).decode().replace(str(path.parents[1]), "RELEASE"))


def of_values(path, chart):
    """Each object that the chart makes, with what the values decide of it."""
    command = [needs.program("helm"), "template", "llm", chart, "--namespace", "serving", "--values", path]
    objects = filter(None, yaml.safe_load_all(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))
    return {f"{each['kind']}/{each['metadata']['name']}": _settings(each) for each in objects}


def _settings(manifest):
    spec = manifest.get("spec", {})
    found = _only(spec, (*_SETTINGS, "selector"))
    if text := manifest.get("data", {}).get("gateway.yaml"):
        found["gateway.yaml"] = yaml.safe_load(text)
    if pod := spec.get("template", {}).get("spec"):
        found |= _only(pod, _POD_SETTINGS) | {"container": _only(pod["containers"][0], _CONTAINER_SETTINGS)}
    return found


def _only(mapping, names):
    return {name: mapping[name] for name in names if name in mapping}
