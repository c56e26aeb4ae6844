"""How each contender is installed and started. All keep their default logging, and stay on loopback."""

import os
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import yaml

from bench.client import KEY, Chat, ask_all, user
from bench.process import ROOT, TOOLS, BenchError, Server, free_port, running
from bench.text import MODEL, source_of

PEERS = {"litellm": "litellm[proxy]==1.108.22", "smg": "smg==1.13.0", "vllm-router": "vllm-router==0.1.17"}
CONTENDERS = ("gateway", *PEERS)
_LITELLM_DOWNLOADS = (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
)
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "LITELLM_TELEMETRY_DISABLED": "true",
    **{f"LITELLM_LOCAL_{name}": "True" for name in _LITELLM_DOWNLOADS},
}
Starting = AbstractContextManager[Server]


def contender(name: str, urls: list[str], model: str = MODEL) -> Starting:
    if name == "gateway":
        return gateway(remote(urls), model=model)
    return litellm(urls, model) if name == "litellm" else router(name, urls, "cache_aware")


@asynccontextmanager
async def serving(starting: Starting, seconds: float = 180, model: str = MODEL) -> AsyncIterator[Server]:
    """A server is ready when it has answered a chat."""
    chat = Chat.of([user("Are you there?")], None, model=model, max_tokens=256)
    with starting as server:
        await server.wait_until(lambda: ask_all(server, [[chat]], 1), seconds)
        yield server


def remote(urls: list[str], **settings: object) -> list[dict[str, Any]]:
    return [{"type": "vllm-http", "url": url, **settings} for url in urls]


@contextmanager
def gateway(
    backends: list[dict[str, Any]],
    python: str | None = None,
    other_keys: Sequence[object] = (),
    model: str = MODEL,
    checkout: Path = ROOT,
    program: Sequence[object] = ("-m", "gateway"),
    routing: object = None,
    **more: object,
) -> Iterator[Server]:
    """`more` has further keys of the configuration."""
    port, python = free_port(), python or base_install(checkout)
    # The limits are counted on every request, and never reached.
    key = {"name": "bench", "key": KEY, "models": [model], "requests_per_minute": 10**7, "tokens_per_minute": 10**11}
    served = {"name": model, "model": source_of(model), "backends": backends, "routing": routing or {}}
    settings = {"server": {"port": port, "drain_seconds": 1}, "keys": [key, *other_keys], "models": [served]}
    with (
        yaml_file(settings | more) as config,
        running("gateway", [python, *program, "serve", "--config", config], port, folder=checkout) as server,
    ):
        yield server


def router(name: str, urls: list[str], policy: str) -> Starting:
    """smg or vllm-router. Neither tokenizes in front of an HTTP server."""
    port = free_port()
    command: list[object] = [_installed(name)]
    if name == "smg":
        command += ["launch", "--backend", "vllm", "--disable-tokenizer-autoload"]
    command += ["--host", "127.0.0.1", "--port", port, "--policy", policy, "--worker-urls", *urls]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    return running(name, command, port, _peer_environment())


@contextmanager
def litellm(urls: list[str], model: str = MODEL) -> Iterator[Server]:
    port = free_port()
    # The `openai` provider costs LiteLLM less CPU than `hosted_vllm` does.
    deployments = [{"model": f"openai/{model}", "api_base": f"{url}/v1", "api_key": "none"} for url in urls]
    settings = {
        "model_list": [{"model_name": model, "litellm_params": deployment} for deployment in deployments],
        "general_settings": {"master_key": KEY},
    }
    with yaml_file(settings) as config:
        command = [_installed("litellm"), "--config", config, "--host", "127.0.0.1", "--port", port]
        with running("litellm", command, port, _peer_environment()) as server:
            yield server


def _peer_environment() -> dict[str, str]:
    """Nothing of the caller's, such as a provider's key or a database's address, reaches a peer."""
    return {"PATH": os.environ["PATH"], "HOME": str(TOOLS), **_OFFLINE}


def _installed(name: str) -> Path:
    return _environment(name, [PEERS[name]], PEERS[name]) / name


def base_install(checkout: Path = ROOT) -> str:
    """A Python that has the checkout's dependencies and no extra."""
    project, constraints = checkout / "pyproject.toml", checkout / "constraints.txt"
    wanted = ["--requirements", str(project), "--constraints", str(constraints)]
    name = "gateway" if checkout == ROOT else f"gateway-{checkout.name}"
    return str(_environment(name, wanted, project.read_text() + constraints.read_text()) / "python")


def _environment(name: str, requirements: list[str], version: str) -> Path:
    """Its folder of programs. It is made anew when `version` changes."""
    home = TOOLS / name
    stamp = home / "requirement"
    if not stamp.exists() or stamp.read_text() != version:
        print(f"Installing {name}", file=sys.stderr)
        for arguments in (
            ["venv", "--clear", "--python", sys.executable, str(home)],
            # Compiled now, or the first start would be charged for it.
            ["pip", "install", "--compile-bytecode", "--python", str(home / "bin/python"), *requirements],
        ):
            if subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments]).returncode:
                raise BenchError(f"{name} could not be installed")
        stamp.write_text(version)
    return home / "bin"


@contextmanager
def yaml_file(content: object) -> Iterator[str]:
    with tempfile.NamedTemporaryFile("w", prefix="bench-", suffix=".yaml") as file:
        yaml.safe_dump(content, file)
        file.flush()
        yield file.name
