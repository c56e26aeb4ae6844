"""TGI's own client, specification and grammar library, for its test server and for the gateway's routes."""

import json
import subprocess
import sys
from types import SimpleNamespace

import jsonschema
import pytest
from huggingface_hub import hf_hub_download

from tests.support import needs
from tests.support.clients import run_client

OUTLINES = needs.TOOLS / "tgi-outlines"


@pytest.fixture(scope="session")
def tgi_client(tmp_path_factory):
    """Calls a function of tests/support/tgi_client.py once for each list of arguments."""
    python = needs.TOOLS / "tgi-client/bin/python"
    if not python.exists():
        needs.missing("the text-generation client")

    def run(function, *calls):
        command = [python, needs.ROOT / "tests/support/tgi_client.py", function]
        return json.loads(run_client(command, None, tmp_path_factory.mktemp("home"), stdin=json.dumps(calls)))

    return run


@pytest.fixture(scope="session")
def tgi_outlines(tmp_path_factory):
    """The router's `to_regex(schema)`, and the shard's `index(regex)` for SmolLM2. Errors are ValueErrors."""
    if not OUTLINES.exists():
        needs.missing("TGI's outlines-core")
    tokenizer = hf_hub_download(needs.SMOLLM2, "tokenizer.json")
    command = [sys.executable, "-P", needs.ROOT / "tests/support/tgi_outlines.py"]
    environment = {"PYTHONPATH": str(OUTLINES), "HOME": str(tmp_path_factory.mktemp("home"))}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

        def call(*arguments):
            print(json.dumps(arguments), file=child.stdin, flush=True)
            reply = json.loads(child.stdout.readline())
            if "raised" in reply:
                raise ValueError(reply["raised"])
            return reply["value"]

        yield SimpleNamespace(
            to_regex=lambda schema: call("to_regex", schema), index=lambda regex: call("index", regex, tokenizer)
        )


@pytest.fixture(scope="session")
def check_tgi_spec():
    """Validates against a schema of TGI's openapi.json, and allows no key that it does not name."""

    def translated(node):
        if "properties" in node:
            node = {"additionalProperties": False} | node
        return {"anyOf": [node, {"type": "null"}]} if node.get("nullable") is True else node

    spec = json.loads(needs.shared("data/tgi/openapi.json").read_text(), object_hook=translated)

    def check(name, value):
        schema = {"$ref": f"#/components/schemas/{name}", "components": spec["components"]}
        jsonschema.Draft202012Validator(schema).validate(value)

    return check
