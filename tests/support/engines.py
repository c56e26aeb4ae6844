"""Real engines on a CPU, with SmolLM2's weights."""

import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import httpx
import psutil
from huggingface_hub import snapshot_download

from tests.support import needs
from tests.support.folders import smollm2_commit
from tests.support.needs import SMOLLM2
from tests.support.process import free_port, wait_until

REAL_TGI = os.environ.get("GATEWAY_TEST_TGI_URL")  # a TGI that serves SmolLM2, in place of the test server
FRANCE, PARIS = "What is the capital of France?", "The capital of France is Paris."
# Several engines share the cores, and idle OpenMP threads spin.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
DTYPE = os.environ.get("GATEWAY_TEST_DTYPE", "float32")  # on a GPU, bfloat16
VLLM_ON_CPU = {"dtype": DTYPE, "enforce_eager": True, "max_model_len": 1024, "kv_cache_memory_bytes": 2**29}
SGLANG_ON_CPU = (
    *("--device=cpu", "--attention-backend=torch_native", "--dtype=float32", "--disable-overlap-schedule"),
    *("--context-length=1024", "--max-total-tokens=4096", "--max-running-requests=4", "--sleep-on-idle"),
)
SGLANG_LORA = ("--enable-lora", "--lora-backend=torch_native", "--lora-paths")


def vllm_environment():
    return _environment("vLLM")


@cache
def _environment(engine):
    """The variables of the environment in which it runs on a CPU."""
    other = os.environ.get(f"GATEWAY_TEST_{engine.upper()}")  # a folder in which another release was built
    found = Path(other).glob("activate") if other else Path.home().glob(f".cache/{engine.lower()}-cpu-*/activate")
    activate = next(found, None) or needs.missing(engine)
    listing = subprocess.check_output(["bash", "-c", 'source "$0" && env -0', activate], text=True)
    return dict(entry.split("=", 1) for entry in listing.split("\0") if entry) | {"PYTHONPATH": str(needs.ROOT)}


def with_vllm():
    """Options for a Gateway that has vLLM in its process."""
    env = vllm_environment()
    return {"command": [f"{env['VIRTUAL_ENV']}/bin/python", "-m", "gateway"], "env": env}


def vllm_worker(**settings):
    return {"type": "vllm", "engine_args": dict(VLLM_ON_CPU), **settings}


def process_tree(pid):
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def text_of(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def endless(words=12):
    """Parameters of a chat that greedy decoding carries on for ever, one word to a token."""
    answer = {"role": "assistant", "content": " ".join(["red", "green", "blue"] * (words // 3))}
    messages = [{"role": "user", "content": "Repeat these colours for ever."}, answer]
    return {"messages": messages, "temperature": 0, "extra_body": {"continue_final_message": True}}


class EngineServer:
    """A server process on loopback. It starts at once; `wait` returns when it is healthy."""

    def __init__(self, kind, command, folder, env=None):
        self.kind, port = kind, free_port()
        self.url, self.log_path = f"http://127.0.0.1:{port}", folder / f"{kind}-{port}.log"
        with self.log_path.open("wb") as log:
            command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=env, cwd=folder)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            for process in process_tree(self.process.pid):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()

    def wait(self):
        def healthy():
            assert self.process.poll() is None, self.log_path.read_text()[-4000:]
            with suppress(httpx.TransportError):
                return httpx.get(f"{self.url}/health", verify=False).status_code == 200

        wait_until(healthy, 400, self.kind)
        return self

    def backend(self, **settings):
        return {"type": self.kind, "url": self.url, **settings}


def llama_server(folder, model="smollm2.gguf", *arguments, slots=2):
    """With `slots=-1` it has its default: four that share one cache."""
    path = needs.TOOLS / model
    if not path.is_file():
        needs.missing(f".tools/{model}")
    command = [needs.program("llama-server"), "--model", path, "--ctx-size", 2048, "--parallel", slots]
    return EngineServer("llamacpp", [*command, "--threads", 1, *arguments], folder)


def vllm_server(folder, *arguments, model=SMOLLM2, rust=False):
    env = vllm_environment() | {"VLLM_USE_RUST_FRONTEND": str(int(rust))}
    flags = [f"--{name.replace('_', '-')}" + f"={value}" * (value is not True) for name, value in VLLM_ON_CPU.items()]
    command = [f"{env['VIRTUAL_ENV']}/bin/vllm", "serve", model, *flags, "--enable-prompt-tokens-details"]
    command += [*arguments, *(["--revision", smollm2_commit()] if model == SMOLLM2 else [])]
    return EngineServer("vllm-http", command, folder, env)


def sglang_server(folder, *arguments):
    """It binds an internal port on every interface, so it gets a network of its own, with no way to the Hub."""
    env = _environment("SGLang") | {"HF_HUB_OFFLINE": "1"}
    weights = snapshot_download(SMOLLM2, revision=smollm2_commit(), allow_patterns=["*.json", "model.safetensors"])
    command = [sys.executable, "-P", Path(__file__).with_name("namespace.py"), f"{env['VIRTUAL_ENV']}/bin/sglang"]
    return EngineServer("sglang", [*command, "serve", "--model-path", weights, *SGLANG_ON_CPU, *arguments], folder, env)
