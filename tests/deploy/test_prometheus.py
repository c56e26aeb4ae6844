"""A real Prometheus scrapes a gateway through one of everything that the dashboards show."""

import json
import math
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import httpx
import pytest
import yaml

from tests.deploy.chart import CHART
from tests.deploy.cluster import running
from tests.support import needs
from tests.support.process import Gateway, free_port, one_model, user, wait_until
from tests.support.replies import tool
from tests.support.retrieval import LONG, MINILM
from tests.support.scripted import Script, ScriptedEngine
from tests.support.scripted_pooler import ScriptedPooler

pytestmark = pytest.mark.full
DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in sorted((CHART / "files/dashboards").glob("*.json"))}
PANELS = {f"{name}: {panel['title']}": panel for name, each in DASHBOARDS.items() for panel in each["panels"]}


class Prometheus:
    def __init__(self, stack, folder, target):
        job = {"job_name": "gateway", "static_configs": [{"targets": [target.removeprefix("http://")]}]}
        config = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "scrape_configs": [job],
            "rule_files": [str(CHART / "files/alerts.yaml")],
        }
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        address = f"127.0.0.1:{free_port()}"
        options = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
        stack.enter_context(running([needs.program("prometheus"), *options], folder / "prometheus.log"))
        self._http = stack.enter_context(httpx.Client(base_url=f"http://{address}/api/v1", timeout=60))
        self.started = time.time()

    def get(self, path, **parameters):
        response = self._http.get(path, params=parameters)
        assert response.status_code == 200, response.text
        return response.json()["data"]

    def wait_for(self, expression):
        def result():
            with suppress(httpx.TransportError, AssertionError):  # it is still starting
                return self.get("/query", query=expression)["result"]

        return wait_until(result, 90, expression)

    def values(self, expression):
        """Every number that a graph of the run would draw."""
        found = self.get("/query_range", query=expression, start=self.started, end=time.time() + 1, step=0.25)
        return [value for each in found["result"] for _, text in each["values"] if math.isfinite(value := float(text))]


def send_mixed_traffic(gateway, engine, prometheus):
    engine.say("Hello there.", cached_tokens=16, delay=0.005)
    assert gateway.post(stream=True).status_code == gateway.post().status_code == 200
    assert gateway.post(model="safe").status_code == 200
    assert gateway.post(messages=user(" word" * 9000)).status_code == 400
    assert gateway.post(temperature=9).status_code == 400
    gateway.client.embeddings.create(model="vectors", input=LONG)
    for said in ("Hello there.", "Hello, here."):
        gateway.post(messages=[*user("Hi"), {"role": "assistant", "content": said}, *user("Why?")])

    engine.say('{"names": ["a", "b", "c"', ends=False)
    gateway.chat(max_tokens=5, response_format={"type": "json_object"})
    gateway.chat(stop=",", response_format={"type": "json_object"})
    engine.say('["a"]')
    gateway.post(guided_json={"type": "array", "maxItems": 1})
    gateway.post(guided_json={"type": "object"})
    engine.say('<tool_call>\n{"name": "burn", "arguments": {}}\n</tool_call>')
    gateway.post(tools=[tool("look")])
    engine.say(" la", ends=False)
    gateway.chat(extra_body={"stop_loops": True})
    engine.say(" ".join(map(str, range(100))))
    gateway.chat()
    gateway.chat(" word" * 440)
    engine.say("<think>\nLet me count the ways in which")
    gateway.chat(max_tokens=8)

    with ThreadPoolExecutor() as threads:
        engine.say("Hello.")
        engine.frozen = True
        waiting = [threads.submit(gateway.chat) for _ in range(3)]
        try:
            prometheus.wait_for("gateway_queued_requests > 0")
            assert gateway.post().status_code == 429
        finally:
            engine.frozen = False
        assert [each.result().choices[0].finish_reason for each in waiting] == ["stop"] * 3

    engine.say("Hello.", miscount=1)
    gateway.post()
    scripts = iter([Script("One two three four", fault="die", fault_after=2), Script(" three four")])
    engine.script = lambda _: next(scripts)
    assert '"finish_reason":"stop"' in gateway.post(stream=True).text
    engine.say("Hello.", status=500)
    assert gateway.post().status_code == 502
    prometheus.wait_for('gateway_requests_total{status="502"} > 0')
    assert gateway.post(messages=user(" word" * 9000)).status_code == 400  # a key's errors do not start at zero
    prometheus.wait_for('rate(gateway_key_requests_total{model="chat", status="400"}[10m]) > 0')


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    with ExitStack() as stack:
        engine = stack.enter_context(ScriptedEngine(context=512))
        stranger = stack.enter_context(ScriptedEngine("openai-community/gpt2", end="<|endoftext|>"))
        odd = stack.enter_context(ScriptedEngine())
        odd.scoring_script = Script(logprob=-2)
        backends = [engine.backend(name="good", max_concurrency=2), stranger.backend(name="wrong")]
        backends.append(odd.backend(name="odd", drain=True))
        routing = {"queue_timeout_seconds": 120, "queue_size": 1}
        config = one_model(*backends, max_output_tokens=120, reasoning=True, routing=routing)
        config["models"][0]["adapters"] = [{"name": "absent"}]
        config["models"].append(one_model(engine.backend(), name="short", context_length=8)["models"][0])
        vectors = stack.enter_context(ScriptedPooler()).backend()
        config["models"] += one_model(vectors, name="vectors", model=MINILM, long_inputs="truncate")["models"]
        config["aliases"] = [{"name": "safe", "to": "short", "fallbacks": ["chat"]}]
        gateway = stack.enter_context(Gateway(folder / "gateway", config))
        gateway.wait_for_states("ready", "quarantined", "draining", "ready", "ready")
        prometheus = Prometheus(stack, folder, gateway.url)
        prometheus.wait_for("up == 1")
        send_mixed_traffic(gateway, engine, prometheus)
        yield SimpleNamespace(gateway=gateway, prometheus=prometheus)


def filled(expression, model=".*"):
    variables = {"__rate_interval": "10m", "__range": "10m", "job": ".*", "model": model}
    return re.sub(r"\$(\w+)", lambda match: variables[match[1]], expression)


@pytest.mark.parametrize("panel", PANELS)
def test_each_query_shows_the_traffic_of_the_chosen_model(observed, panel):
    """Above zero, since counters that start at zero would give data to a query with a wrong label too."""
    for target in PANELS[panel]["targets"]:
        for model in (".*", "vectors" if "gateway_input" in target["expr"] else "chat"):
            assert any(value > 0 for value in observed.prometheus.values(filled(target["expr"], model))), target
        assert not observed.prometheus.values(filled(target["expr"], "another"))


@pytest.mark.parametrize("dashboard", DASHBOARDS)
def test_the_variables_offer_the_job_and_the_model(observed, dashboard):
    source, *queried = DASHBOARDS[dashboard]["templating"]["list"]
    assert {panel["datasource"]["uid"] for panel in DASHBOARDS[dashboard]["panels"]} == {f"${{{source['name']}}}"}
    offered = {}
    for variable in queried:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled(variable["query"])).groups()
        offered[variable["name"]] = observed.prometheus.get(f"/label/{label}/values", **{"match[]": series})
    assert offered == {"job": ["gateway"], "model": ["chat", "short", "vectors"]}


def test_the_first_row_gives_each_cut_reply_one_remedy(observed):
    *row, keys = [panel for panel in DASHBOARDS["truncation"]["panels"] if panel["gridPos"]["y"] == 0]
    remedies = [panel["title"].partition(": ")[2] for panel in row]
    assert remedies[:4] == ["raise them", "raise it, or trim", "set stop_loops", "set max_reasoning_tokens"]
    assert (remedies[4:], keys["title"]) == (["drop the stop, or widen the bound"], "Keys that are hit")
    queries = [filled(target["expr"], "chat") for panel in row for target in panel["targets"]]
    parts = " + ".join(query for query in queries if "schema_bound_reached" not in query)  # that is no `truncation`
    (truncated,) = PANELS["truncation: Truncated"]["targets"]
    whole = filled(truncated["expr"], "chat")
    ((_, ratio),) = (each["value"] for each in observed.prometheus.wait_for(f"sum({parts}) / ({whole})"))
    assert float(ratio) == pytest.approx(1)


def test_the_first_truncation_shows_in_a_rate(observed):
    series = 'gateway_truncations_total{cause="configured_limit", backend="good"}'
    assert max(observed.prometheus.values(f"sum({series})")) == 1
    assert observed.prometheus.wait_for(f"rate({series}[10m]) > 0")


def test_the_rules_see_the_real_series(observed):
    (mismatch,) = observed.prometheus.wait_for('ALERTS{alertname="GatewayTokenMismatch", alertstate="firing"}')
    assert mismatch["metric"]["backend"] == "good"
    alerts = {alert["labels"]["alertname"]: alert for alert in observed.prometheus.get("/alerts")["alerts"]}
    assert (
        "A replica of wrong failed verification for chat"
        in alerts["GatewayReplicaQuarantined"]["annotations"]["summary"]
    )
    for selector in set(re.findall(r"gateway_\w+(?:\{.*?\})?", (CHART / "files/alerts.yaml").read_text())):
        assert observed.prometheus.values(selector), selector


def test_promtool_passes_the_metrics_page(observed):
    page = observed.gateway.http.get("/metrics").text
    result = subprocess.run([needs.program("promtool"), "check", "metrics"], input=page, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
