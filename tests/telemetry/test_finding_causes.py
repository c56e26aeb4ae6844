"""From the id of a wrong answer to its cause, with only the log and the commands. The weights are real."""

import json
import re

import pytest

from tests.support.engines import FRANCE, PARIS
from tests.support.needs import SMOLLM2
from tests.support.process import Gateway, one_model, run_command, wait_until

pytestmark = pytest.mark.full
# It opens the reply as the user's.
WRONG_TEMPLATE = """\
{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}\
{% if add_generation_prompt %}{{ '<|im_start|>user\\n' }}{% endif %}"""


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("causes")
    (folder / "house.jinja").write_text(WRONG_TEMPLATE)
    good = {"type": "transformers", "name": "good"}
    bad = {"type": "transformers", "name": "bad", "model": SMOLLM2.removesuffix("-Instruct")}
    config = one_model(good) | {"capture": {"share": 1}}
    config["models"] += [
        {"name": "house", "model": SMOLLM2, "backends": [good], "chat_template": "house.jinja", "accept": ["replies"]},
        {"name": "pair", "model": SMOLLM2, "backends": [good, bad]},
    ]
    config["aliases"] = [{"name": "short", "to": "chat", "defaults": {"stop": [" is"]}}]
    with Gateway(folder, config) as gateway:
        gateway.wait_for_states(*["ready"] * 4, seconds=300)
        yield gateway


def ask(gateway, model, question=FRANCE):
    """Gives the answer, and the log's line for its id."""
    response = gateway.post(model=model, messages=[{"role": "user", "content": question}], temperature=0, max_tokens=8)
    return response.json()["choices"][0]["message"]["content"], gateway.line_of(response)


def command(gateway, *arguments):
    wait_until(lambda: gateway.metric("gateway_captures_total") == len(gateway.events("request")))
    return run_command(*arguments, cwd=gateway.config_path.parent).stdout


def test_a_stop_string(gateway):
    answer, line = ask(gateway, "short")
    assert answer != PARIS and (line["ended_by"], line["alias"]) == ("stop_string", "short")
    assert 'stop_reason=" is"' in command(gateway, "tokens", "--capture", "captures", line["id"])


def test_a_wrong_template(gateway):
    (right, good), (wrong, line) = ask(gateway, "chat"), ask(gateway, "house")
    assert right == PARIS != wrong
    parts = {each["system_fingerprint"]: each for each in gateway.events("serving")}
    ours, theirs = (parts[each["system_fingerprint"]] for each in (good, line))
    assert [part for part in ("model", "commit", "tokenizer", "template") if ours[part] != theirs[part]] == ["template"]
    prompt = command(gateway, "tokens", "--capture", "captures", line["id"]).partition("It wrote")[0]
    assert re.findall(r"<\|im_start\|> +(\w+)", prompt) == ["user", "user"]


def test_one_bad_replica(gateway):
    replies = [ask(gateway, "pair", f"{number}. {FRANCE}") for number in range(12)]
    (suspect,) = {line["backend"] for answer, line in replies if "Paris" not in answer}
    (other,) = {line["backend"] for _, line in replies} - {suspect}
    arguments = f"pair/{other}", f"pair/{suspect}", "--limit", 10, "--json"
    figures = json.loads(command(gateway, "compare", "captures", "--config", "gateway.yaml", *arguments))
    assert (suspect, figures["verdict"]) == ("bad", "different")
