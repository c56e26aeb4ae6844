"""`helm test`: the gateway runs on this release's configuration, and every model of the first key answers."""

import json
import os
import ssl
import sys
import time
from urllib.error import HTTPError
from urllib.request import Request, urlopen

TRUST = ssl.create_default_context(cadata=os.environ.get("GATEWAY_CA") or None)
DEADLINE = time.monotonic() + float(os.environ.get("PATIENCE_SECONDS", 0))


def wait_or_fail(problem):
    if time.monotonic() > DEADLINE:
        sys.exit(problem)
    time.sleep(2)


def ask(path, body=None, key="GATEWAY_KEY"):
    lines = map(str.split, os.environ.get(key, "none").removeprefix("\ufeff").splitlines())
    first = next(words[0] for words in lines if words and not words[0].startswith("#"))
    headers = {"authorization": f"Bearer {first}", "content-type": "application/json"}
    request = Request(os.environ["GATEWAY_URL"] + path, body and json.dumps(body).encode(), headers)
    while True:
        try:
            with urlopen(request, timeout=120, context=TRUST) as response:
                return json.load(response)
        except HTTPError as error:  # a 503 may come from a pool that the gateway is still verifying
            (wait_or_fail if error.code == 503 else sys.exit)(f"{path}: {error.code} {error.read().decode()}")


def generate(model):
    """Not every model has a chat template, and not every hosted one has completions."""
    request, text = {"model": model, "max_tokens": 8}, "The capital of France is"
    try:
        return ask("/v1/completions", request | {"prompt": text})["choices"][0]["text"]
    except SystemExit as failure:
        print(failure, file=sys.stderr)
    reply = ask("/v1/chat/completions", request | {"messages": [{"role": "user", "content": text}]})
    return reply["choices"][0]["message"]["content"]


if "GATEWAY_KEY" in os.environ and "GATEWAY_ADMIN_KEY" not in os.environ:
    print("configuration: not checked, since the Secret has no key with `admin: true`")
else:
    while (config := ask("/admin/status", key="GATEWAY_ADMIN_KEY")["config"])["sha256"] != os.environ["CONFIG_SHA256"]:
        wait_or_fail("the gateway has not read this release's configuration")
    if config["problem"]:
        sys.exit(f"the gateway refused this release's configuration, and runs on an older one: {config['problem']}")

models = {model["id"]: model["task"] for model in ask("/v1/models")["data"]}
if not models:
    sys.exit("this key may use no model")
for model, task in models.items():
    if task == "embed":
        reply = ask("/v1/embeddings", {"model": model, "input": "Paris"})
        print(f"{model}: {len(reply['data'][0]['embedding'])} dimensions")
    elif task == "rerank":
        reply = ask("/v1/rerank", {"model": model, "query": "The capital of France", "documents": ["Paris"]})
        print(f"{model}: score {reply['results'][0]['relevance_score']:.2f}")
    else:
        print(f"{model}: {generate(model)!r}")
