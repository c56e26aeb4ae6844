"""Runs a client's own program against a gateway, set up as docs/clients.md says."""

import os
import re
import subprocess

from tests.support.needs import ROOT, TOOLS, missing


def documented(heading, gateway):
    """The first code block under a heading, with this gateway's address."""
    page = (ROOT / "docs/clients.md").read_text()
    block = re.search(rf"^## {re.escape(heading)}\n.*?^```\w+\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[1]
    return block.replace("http://127.0.0.1:8000", gateway.url)


def installed(path):
    return TOOLS / path if (TOOLS / path).exists() else missing(f".tools/{path}")


def run_client(command, gateway, home, env=None, stdin=""):
    """With none of our variables. The gateway is its proxy and refuses that role, so it can reach no other host."""
    environment = {"PATH": os.environ["PATH"], **(env or {}), "HOME": str(home), "GATEWAY_KEY": "none"}
    environment |= dict.fromkeys(("DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "VLLM_NO_USAGE_STATS"), "1")
    if gateway:
        environment |= {"HTTP_PROXY": gateway.url, "HTTPS_PROXY": gateway.url, "NO_PROXY": "127.0.0.1"}
    done = subprocess.run(command, cwd=home, env=environment, input=stdin, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_codex(gateway, home, *options):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(documented("Codex CLI", gateway))
    offline = ["analytics.enabled=false", "feedback.enabled=false", 'otel.metrics_exporter="none"']
    offline += ["check_for_update_on_startup=false", "features.plugins=false", "features.apps=false"]
    command = [installed("node-clients/node_modules/.bin/codex"), "exec", "--skip-git-repo-check", *options]
    return run_client([*command, *(f"--config={each}" for each in offline), "Do it."], gateway, home)
