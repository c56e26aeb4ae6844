"""Holds a new pod back while it would take a model away from the pods that are running.

With no running pod, it waits only for the first verdicts on its backends. What it prints becomes the pod's event.
"""

import argparse
import json
import os
import ssl
import sys
from collections import defaultdict
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families


def get(url, path, headers=None):
    """The status and the body. Only open pages are asked of other pods, so no certificate is checked."""
    address = urlsplit(url)
    if address.scheme == "https":
        connection = HTTPSConnection(address.netloc, timeout=10, context=ssl._create_unverified_context())
    else:
        connection = HTTPConnection(address.netloc, timeout=10)
    try:
        connection.request("GET", path, headers=headers or {})
        response = connection.getresponse()
        return response.status, response.read().decode()
    except (OSError, HTTPException):
        return None, ""


def replica_states(url):
    """The states of each model's replicas, or None if no gateway answers."""
    status, page = get(url, "/metrics")
    if status != 200:
        return None
    series = "\n".join(line for line in page.split("\n") if line.startswith("gateway_replicas{"))
    states = defaultdict(set)
    for family in text_string_to_metric_families(series):
        for sample in family.samples:
            states[sample.labels["model"]].update([sample.labels["state"]] if sample.value else [])
    return dict(states)


def causes(options):
    """For each model, what is wrong with its replicas. That takes an admin's key, where the gateway has keys."""
    keys = Path(options.key_file).read_text("utf-8-sig") if options.key_file else os.getenv(options.key_variable, "")
    lines = map(str.split, keys.splitlines())
    key = next((words[0] for words in lines if words and not words[0].startswith("#")), "none")
    status, page = get(options.pod, "/admin/status", {"authorization": f"Bearer {key}"})
    found = {}
    for model in json.loads(page)["models"] if status == 200 else ():
        problems = [f"{each['check']}: {each['summary']}" for each in model["findings"] if each["status"] == "failed"]
        problems += [f"{r['url'] or r['name']}: {r['problem'] or r['state']}" for r in model["replicas"]]
        found[model["name"]] = "; ".join(problems) or "its backends' names have no address"
    return found


def problem(options):
    status, body = get(options.pod, "/readyz")
    # A restart may cure an engine that never loads. It cannot cure a remote backend.
    if status != 200 and (options.has_engine or "no verified replica" not in body):
        return "The gateway is starting."
    if (own := replica_states(options.pod)) is None:
        return "The gateway is starting."
    lacking = [model for model, states in own.items() if "ready" not in states and states != {"draining"}]
    if not lacking or not (running := replica_states(options.service)):
        return None
    # One that the running pods do not have may be where an alias now leads.
    lost = [model for model in lacking if "ready" in running.get(model, {"ready"})]
    why = causes(options) if lost else {}
    return " ".join(
        f"The model {model} has no ready replica in this pod ({why.get(model, 'its log says why')})." for model in lost
    )


parser = argparse.ArgumentParser()
parser.add_argument("--pod")
parser.add_argument("--service")
parser.add_argument("--has-engine", action="store_true")
parser.add_argument("--key-file")
parser.add_argument("--key-variable", default="")
sys.exit(problem(parser.parse_args()) or 0)
