"""Runs the image that `make image-check` built. Its name keeps it out of the ordinary test runs."""

import json
import os
import shutil
import signal
import subprocess

import psutil
import pytest
import yaml
from huggingface_hub import snapshot_download

from tests.support import needs
from tests.support.folders import smollm2_commit
from tests.support.process import Gateway, one_model, user

TARGET = os.environ.get("IMAGE_TARGET", "slim")
IMAGE = f"localhost/verbatim-gateway:{TARGET}"
STORE = needs.TOOLS / "image"
BUILDAH = ["buildah", "--root", STORE / "root", "--runroot", STORE / "run", "--storage-driver", "overlay"]


def buildah(*arguments):
    return subprocess.run([*BUILDAH, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@pytest.fixture
def container():
    name = buildah("from", "--pull-never", IMAGE)
    yield name
    buildah("rm", name)


def test_the_image_serves_a_chat_as_its_own_user_and_drains(container, start_engine, tmp_path):
    embedded = TARGET == "cpu"
    wanted = ["*.json", "*.safetensors"] if embedded else ["*.json"]
    mounted = tmp_path / "mounted"
    model = snapshot_download(needs.SMOLLM2, revision=smollm2_commit(), allow_patterns=wanted, ignore_patterns="*/*")
    shutil.copytree(model, mounted / "model")
    if embedded:
        backend = {"type": "transformers"}
    else:
        engine = start_engine()
        engine.say("The capital of France is Paris.", delay=0.2)
        backend = engine.backend()
    (mounted / "gateway.yaml").write_text(yaml.safe_dump(one_model(backend, model="./model")))
    subprocess.run(["chmod", "-R", "a+rX", mounted], check=True)

    image = json.loads(buildah("inspect", "--type", "image", IMAGE))["OCIv1"]["config"]
    run = [*BUILDAH, "run", "--isolation", "chroot", "--volume", f"{mounted}:/etc/gateway:ro", container, "--"]
    arguments = ["--config", "/etc/gateway/gateway.yaml"]
    with Gateway(tmp_path / "logs", command=[*run, *image["Entrypoint"]], arguments=arguments) as gateway:
        children = psutil.Process(gateway.process.pid).children(recursive=True)
        server = next(child for child in children if child.cmdline()[0].startswith("/opt/gateway/bin/python"))
        assert server.uids().effective == server.gids().effective == 10001

        question = user("What is the capital of France?")
        stream = gateway.client.chat.completions.create(model="chat", messages=question, temperature=0, stream=True)
        chunks = [next(stream)]
        server.send_signal(signal.SIGTERM)
        chunks += stream
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert chunks[-1].choices[0].finish_reason == "stop"
        assert gateway.process.wait(60) == 0
