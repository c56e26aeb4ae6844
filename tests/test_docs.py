"""The README and the docs, as a reader follows them. Only the ports are changed."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.chart import helm
from tests.support.needs import ROOT, SMOLLM2
from tests.support.process import Gateway

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def readme_commands(program):
    lines = [shlex.split(line, comments=True) for block in blocks(README, "sh") for line in block.splitlines()]
    commands = [words[1:] for words in lines if words[0] == program]
    assert commands
    return commands


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def default_gateway(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("default")) as gateway:
        yield gateway


@pytest.mark.full
@pytest.mark.parametrize("page", [README, ROOT / "docs/truncation.md"], ids=lambda page: page.name)
def test_a_python_example_prints_what_its_last_comment_says(page, default_gateway, capsys):
    (example,) = blocks(page, "python")
    exec(example.replace("http://127.0.0.1:8000", default_gateway.url), {})
    assert f"# {capsys.readouterr().out}" == example.splitlines(keepends=True)[-1]


def test_the_readmes_gateway_commands_run(start_engine, start_gateway):
    engine = start_engine()
    script = "".join(block for block in blocks(README, "sh") if "\ngateway " in f"\n{block}")
    # `serve` would never return, so the shell only writes down its arguments.
    shell = 'gateway() { if [ "$1" = serve ]; then echo "$@"; else command gateway "$@"; fi; }\n'
    done = subprocess.run(
        ["bash", "-ec", shell + script.replace("http://127.0.0.1:8080", engine.url)],
        cwd=ROOT,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Control tokens" in done.stdout and "\nPassed" in done.stdout
    (arguments,) = re.findall(r"^serve (.*)", done.stdout, re.MULTILINE)
    assert start_gateway(arguments=arguments.split()).chat(model=SMOLLM2).choices[0].message.content == "Hello."


@pytest.mark.full
def test_the_chart_asks_for_the_image_that_the_readme_builds_and_pushes():
    recipes = "".join(
        subprocess.check_output(["make", "--dry-run", *arguments], cwd=ROOT, text=True)
        for arguments in readme_commands("make")
    )
    ((_, image),), ((_, *install),) = readme_commands("docker"), readme_commands("helm")
    assert f"--tag {image} " in recipes
    assert image in helm("template", *install, cwd=ROOT, check=True).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
