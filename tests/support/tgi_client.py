"""Runs in the environment of TGI's own client, which cannot be installed beside ours. JSON in, JSON out."""

import json
import sys

from text_generation import Client
from text_generation.types import Request


def call(url, method, prompt, parameters):
    try:
        result = getattr(Client(url, timeout=120), method)(prompt, **parameters)
        return result.model_dump() if method == "generate" else [event.model_dump() for event in result]
    except Exception as error:
        return {"raised": type(error).__name__, "message": str(error)}


def parse(body):
    """What is left of a request once the client's types have validated it. They drop keys that they do not know."""
    return Request(**body).model_dump(exclude_unset=True)


if __name__ == "__main__":
    function = {"call": call, "parse": parse}[sys.argv[1]]
    json.dump([function(*arguments) for arguments in json.load(sys.stdin)], sys.stdout)
