import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.deploy.chart import CHART, EVERY_OPTION, EXAMPLES, Release, environment_of, helm, with_secrets_mounted
from tests.support.certificates import trusting, write_certificate
from tests.support.process import one_model, run_command

pytestmark = pytest.mark.full
TGI = "llm-gateway-tgi"
REMOTE = {"type": "tgi", "url": "http://tgi"}
HOSTED = {"url": "https://api.example.com/v1", "model": "theirs"}
ANONYMOUS = {"keys": [], "allowAnonymous": True}


def test_lint():
    result = helm("lint", "--strict", CHART, values=EVERY_OPTION)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    "options",
    [{}, {"auth": ANONYMOUS}, {"server": {"max_body_bytes": 2**25, "drain_seconds": 0.5}}]
    + [{"example": path.stem} for path in EXAMPLES],
    ids=str,
)
def test_the_gateway_accepts_the_rendered_configuration(options, tmp_path):
    release = Release(**options)
    path = tmp_path / "gateway.yaml"
    path.write_text(with_secrets_mounted(release, tmp_path))
    result = run_command("check", "--config", path, env=os.environ | environment_of(release.container()))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"auth": {"keys": []}}, "anyone could use the gateway"),
        ({"auth": {"allowAnonymous": True}}, "needs `auth.keys: []`"),
        ({"server": {"allow_anonymous": True}}, "allow_anonymous"),
        ({"auth": {"keys": [{"name": "a", "key": "sk-secret"}]}}, "/auth/keys/0"),
        ({"auth": {"keys": [{"name": "a", "models": ["other"]}]}}, "names the model other"),
        (one_model(REMOTE | {"api_key": "sk-secret"}), "would be stored in a ConfigMap"),
        ({"models": [{"name": "a", "upstream": HOSTED | {"api_key": "sk-secret"}}]}, "would be stored in a ConfigMap"),
        (one_model(REMOTE | {"url": "http://me:secret@tgi"}), "holds credentials"),
        (one_model({"type": "transformers", "engine_args": {"hf_token": "hf_x"}}), "would be stored in a ConfigMap"),
        ({"redisUrl": "redis://:secret@redis"}, "would be stored in a ConfigMap"),
        ({"aliases": [{"name": "a", "to": {"chat": 9, "caht": 1}}]}, "names the model caht"),
        ({"aliases": [{"name": "a", "to": "chat", "fallbacks": ["a"]}]}, "the alias a names the model a"),
        ({"aliases": [{"name": "chat", "to": "chat"}]}, "is used twice"),
        ({"replica": 2}, "'replica' not allowed"),
        (one_model(REMOTE | {"max_concurency": 2}), "'max_concurency' not allowed"),
        (one_model({"type": "tgi"}), "needs a url"),
        (one_model({"type": "ctranslate2"}) | {"gpus": 1}, "has no ctranslate2"),
        ({"auth": {"keys": [{"name": "a"}, {"name": "a"}]}}, "two keys named a"),
        (one_model(), "has no backends"),
        (one_model({"type": "vllm"}), "needs gpus"),
        (one_model({"type": "vllm", "devices": [0, 1]}) | {"gpus": 1}, "names GPU 1"),
        ({"server": {"workers": 2}}, "Use one worker"),
        ({"gpus": 1, "autoscaling": {"enabled": True}}, "set autoscaling.metrics"),
        ({"tgi": {"enabled": True, "autoscaling": {"enabled": True}}}, "set tgi.autoscaling.metrics"),
        ({"replicas": 2, "cache": {"size": "1Gi"}}, "must be ReadWriteMany"),
        ({"tgi": {"enabled": True, "model": "other"}}, "none of: chat"),
        (one_model(adapters=[{"name": "a", "path": "org/a"}]) | {"tgi": {"enabled": True}}, "only under its Hub id"),
        (one_model(adapters=[{"name": "a", "path": "/a,b"}]) | {"tgi": {"enabled": True}}, "TGI takes no `,`"),
        ({"tgi": {"maxTotalTokens": 4096}}, "must be less than"),
        (one_model(REMOTE, pins="pins.json"), "names the file pins.json, which is not in `files`"),
        (one_model(REMOTE | {"ca_file": "/etc/gateway/ca.pem"}), "which is not in `files`"),
        ({"podLabels": {"app.kubernetes.io/name": "a"}}, "podLabels cannot hold"),
        ({"image": {"digest": "abc"}}, "/image/digest"),
        ({"ingress": {"enabled": True}}, "ingress.host"),
        ({"httpRoute": {"enabled": True}}, "httpRoute.parentRefs"),
    ],
)
def test_a_mistake_stops_the_install_and_is_named(values, message):
    result = helm("template", CHART, values=values)
    assert result.returncode != 0
    assert message in result.stderr


def test_generated_keys_are_random_and_only_in_the_secret():
    first, second = (Release(tgi={"enabled": True}) for _ in range(2))
    keys = [release.one("Secret", "llm-gateway-keys")["data"] for release in (first, second)]
    assert keys[0].keys() == {"default", "admin", "tgi_api_key"}
    assert len({*keys[0].values(), *keys[1].values()}) == 6
    assert [each for each in first.objects if each not in second.objects] == first.all("Secret")


@pytest.mark.parametrize(
    ("example", "variant"),
    [
        ("cpu-demo", "cpu"),
        ("vllm-a100", "gpu"),
        ("tgi-nf4", "slim"),
        ("vllm-tgi-overflow", "gpu"),
        ("external", "slim"),
    ],
)
def test_the_image_and_the_startup_probe_follow_the_backends(example, variant):
    release = Release(example)
    assert release.container()["image"].endswith(f"-{variant}")
    assert ("--has-engine" in release.container()["startupProbe"]["exec"]["command"]) == (variant != "slim")
    assert not release.all("Secret")


def test_a_gpu_pod_rolls_in_place_and_has_time_to_load_and_to_drain():
    release = Release("vllm-a100", server={"drain_seconds": 300})
    deployment, container = release.one("Deployment")["spec"], release.container()
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 4, "memory": "192Gi"}
    assert deployment["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    assert release.one("PodDisruptionBudget")["spec"]["maxUnavailable"] == deployment["replicas"] == 1
    assert not release.all("HorizontalPodAutoscaler")
    probe = container["startupProbe"]
    assert deployment["progressDeadlineSeconds"] > probe["periodSeconds"] * probe["failureThreshold"] >= 3600
    wait = int(container["lifecycle"]["preStop"]["exec"]["command"][-1].split()[-1])
    assert release.pod()["spec"]["terminationGracePeriodSeconds"] > wait + 300
    assert environment_of(container)["HF_TOKEN"] == "hub-token/token"


def test_a_pod_without_gpus_is_replaced_before_it_stops_and_the_autoscaler_owns_the_count():
    deployment = Release("external").one("Deployment")["spec"]
    assert deployment["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
    assert "replicas" not in deployment


def test_the_tgi_pool_loads_the_models_adapters():
    adapters = [{"name": "org/sql-lora", "path": "org/sql-lora"}, {"name": "legal", "path": "/data/legal"}]
    release = Release("vllm-tgi-overflow", **one_model({"type": "vllm"}, adapters=adapters, require_agreement=True))
    assert "--lora-adapters org/sql-lora,legal=/data/legal " in " ".join(release.container(TGI)["args"])
    assert release.config["models"][0]["adapters"] == adapters


def test_the_gateway_finds_the_tgi_pool_and_both_load_the_same_revision():
    release = Release("vllm-tgi-overflow", **one_model({"type": "vllm"}, revision="abc123"))
    service, container = release.one("Service", TGI)["spec"], release.container(TGI)
    engine, pool = release.config["models"][0]["backends"]
    assert service["clusterIP"] == "None"
    assert service["selector"] == release.pod(TGI)["metadata"]["labels"]
    assert pool["url"] == f"http://{TGI}.serving.svc:{container['ports'][0]['containerPort']}"
    assert (engine["type"], pool["discover"], pool["tier"], pool["quantization"]) == (
        "vllm",
        True,
        1,
        "bitsandbytes-nf4",
    )
    model = release.config["models"][0]["model"]
    assert f"--model-id {model} --revision abc123 --quantize bitsandbytes-nf4" in " ".join(container["args"])
    assert environment_of(container)["API_KEY"] == environment_of(release.container())[pool["api_key"].strip("${}")]
    (rule,) = release.one("NetworkPolicy", TGI)["spec"]["ingress"]
    assert rule["from"] == [{"podSelector": {"matchLabels": release.pod()["metadata"]["labels"]}}]


def test_the_pools_launcher_does_not_log_its_key_unless_asked_to():
    def levels(**tgi):
        variables = Release(tgi={"enabled": True, **tgi}).container(TGI)["env"]
        return [each["value"] for each in variables if each["name"] == "LOG_LEVEL"]

    assert levels() == ["info,text_generation_launcher=warn"]
    assert levels(extraEnv=[{"name": "LOG_LEVEL", "value": "debug"}]) == ["debug"]


def test_prometheus_can_be_let_in_to_scrape_the_pool():
    peer = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
    tgi = {"enabled": True, "serviceMonitor": True, "networkPolicyFrom": [peer]}
    release = Release(tgi=tgi, serviceMonitor={"enabled": True, "labels": {"release": "monitoring"}})
    assert release.one("NetworkPolicy", TGI)["spec"]["ingress"][0]["from"][1:] == [peer]
    for name in ("llm-gateway", TGI):
        monitor = release.one("ServiceMonitor", name)
        selector = monitor["spec"]["selector"]["matchLabels"].items()
        (service,) = (each for each in release.all("Service") if selector <= each["metadata"]["labels"].items())
        assert service["metadata"]["name"] == name
        assert monitor["spec"]["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]
        assert monitor["metadata"]["labels"]["release"] == "monitoring"


def test_the_service_monitor_has_a_key_of_its_own_beside_an_existing_secret(tmp_path):
    release = Release("external", serviceMonitor={"enabled": True})
    credentials = release.one("ServiceMonitor")["spec"]["endpoints"][0]["authorization"]["credentials"]
    assert credentials["key"] in release.one("Secret", credentials["name"])["data"]
    key = yaml.safe_load(with_secrets_mounted(release, tmp_path))["keys"][-1]
    assert key["metrics"] and Path(key["key_file"]).read_text() == "{name}/{key}".format(**credentials)
    anonymous = Release(auth=ANONYMOUS, serviceMonitor={"enabled": True})
    assert "authorization" not in anonymous.one("ServiceMonitor")["spec"]["endpoints"][0]
    assert not anonymous.config["keys"]


def test_a_pod_with_an_engine_restarts_only_for_what_cannot_be_reloaded():
    def pod(*backends, limit=1, **server):
        keys = [{"name": "a", "requests_per_minute": limit}]
        return Release(**one_model(*backends, max_output_tokens=limit), auth={"keys": keys}, server=server).pod()

    engine = {"type": "transformers"}
    before = pod(engine)
    assert pod(engine, REMOTE, limit=2) == before
    assert pod(engine | {"drain": True}) == before
    assert pod(engine | {"quantization": "bitsandbytes-nf4"}) != before
    assert pod(engine, max_body_bytes=1000) != before
    assert pod(REMOTE, limit=2) != pod(REMOTE)


def test_a_release_with_tls_key_files_and_an_alias_passes_its_own_test(start_engine, start_gateway, tmp_path):
    keys = [{"name": "hashed", "key_sha256": "ab" * 32}, {"name": "team", "models": ["prod"]}]
    release = Release(
        **one_model(start_engine().backend()),
        aliases=[{"name": "prod", "to": {"chat": 1}, "defaults": {"temperature": 0.5}}],
        auth={"keys": keys, "reloadKeys": True},
        tls={"existingSecret": "llm-tls"},
        serviceMonitor={"enabled": True},
    )
    container = release.container()
    assert release.one("Secret", "llm-gateway-keys")["data"].keys() == {"team"}
    assert not [each for each in container["env"] if "valueFrom" in each]
    assert {container[f"{kind}Probe"]["httpGet"]["scheme"] for kind in ("readiness", "liveness")} == {"HTTPS"}
    (endpoint,) = release.one("ServiceMonitor")["spec"]["endpoints"]
    assert (endpoint["scheme"], endpoint["tlsConfig"]["serverName"]) == ("https", "llm-gateway.serving.svc")

    config = yaml.safe_load(with_secrets_mounted(release, tmp_path))
    certificate, _ = write_certificate(tmp_path / "gateway-tls", "tls")
    gateway = start_gateway(config, arguments=["--host", "127.0.0.1"], verify=trusting(certificate))
    (test,) = release.one("Pod", "llm-gateway-test")["spec"]["containers"]
    environment = environment_of(test)
    assert environment["GATEWAY_URL"] == "https://llm-gateway.serving.svc:8000"
    assert environment["GATEWAY_CA"] == "llm-tls/ca.crt"
    environment |= {"GATEWAY_URL": gateway.url, "GATEWAY_CA": certificate.read_text()}
    passed = subprocess.run([sys.executable, *test["command"][1:]], env=environment, capture_output=True, text=True)
    assert passed.stdout.endswith("\nprod: 'Hello.'\n") and "not checked" in passed.stdout, passed.stderr
    probe = container["startupProbe"]["exec"]["command"]
    assert "--pod=https://127.0.0.1:8000" in probe
    addresses = [f"--pod={gateway.url}", f"--service={gateway.url}"]
    subprocess.run(
        [sys.executable, "-c", release.one("ConfigMap")["data"][Path(probe[2]).name], *addresses], check=True
    )


def test_the_settings_of_stored_responses_reach_the_gateway_by_a_restart():
    default, off = Release(), Release(responses={"store": False, "max_bytes": 2**30})
    assert off.config["responses"] == {"store": False, "ttl_seconds": 3600, "max_bytes": 2**30}
    assert off.pod() != default.pod()


def test_an_alias_and_a_key_may_name_an_adapter():
    models = one_model({"type": "transformers"}, adapters=[{"name": "sql", "path": "/adapters/sql"}])
    release = Release(**models, aliases=[{"name": "a", "to": "sql"}], auth={"keys": [{"name": "k", "models": ["sql"]}]})
    assert release.config["aliases"] == [{"name": "a", "to": "sql"}]


def test_routes_expose_only_the_api():
    release = Release(**EVERY_OPTION)
    ingress = [each["path"] for each in release.one("Ingress")["spec"]["rules"][0]["http"]["paths"]]
    route = [each["path"]["value"] for each in release.one("HTTPRoute")["spec"]["rules"][0]["matches"]]
    assert ingress == route == ["/v1", "/tokenize", "/detokenize"]


def test_an_extra_path_exposes_nothing_below_it():
    release = Release(**EVERY_OPTION, extraPaths=["/"])
    ingress = release.one("Ingress")["spec"]["rules"][0]["http"]["paths"][-1]
    route = release.one("HTTPRoute")["spec"]["rules"][0]["matches"][-1]["path"]
    assert (ingress["path"], ingress["pathType"]) == (route["value"], route["type"]) == ("/", "Exact")


def test_files_rules_and_dashboards_arrive_unchanged():
    release = Release(**EVERY_OPTION)
    assert release.one("ConfigMap")["data"]["pins.json"] == EVERY_OPTION["files"]["pins.json"]
    assert release.one("PrometheusRule")["spec"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    for name in ("overview", "truncation"):
        (text,) = release.one("ConfigMap", f"llm-gateway-{name}")["data"].values()
        assert json.loads(text) == json.loads((CHART / f"files/dashboards/{name}.json").read_text())
    selector = release.one("ServiceMonitor")["spec"]["selector"]["matchLabels"]
    assert selector.items() <= release.one("Service")["metadata"]["labels"].items()


def test_an_alert_can_be_left_out():
    rules = json.dumps(Release(prometheusRule={"enabled": True, "skip": ["GatewayGone"]}).one("PrometheusRule"))
    assert "GatewayGone" not in rules
    assert "GatewayErrors" in rules


def test_pods_take_labels_a_digest_an_existing_account_and_more_containers():
    digest, sidecar = f"sha256:{'ab' * 32}", {"name": "proxy", "image": "proxy:1"}
    own = {"podLabels": {"team": "a"}, "image": {"digest": digest}, "extraContainers": [sidecar]}
    release = Release(**own, tgi={"enabled": True, **own}, serviceAccount={"create": False, "name": "ours"})
    for name in ("llm-gateway", TGI):
        pod, selector = release.pod(name), release.one("Deployment", name)["spec"]["selector"]["matchLabels"]
        assert pod["metadata"]["labels"] == selector | {"team": "a"} != selector
        assert pod["spec"]["containers"][0]["image"].endswith(f"@{digest}")
        assert (pod["spec"]["containers"][1:], pod["spec"]["serviceAccountName"]) == ([sidecar], "ours")
    assert release.one("Pod", "llm-gateway-test")["spec"]["serviceAccountName"] == "ours"
    assert not release.all("ServiceAccount")


def test_a_pod_that_serves_nothing_leaves_the_service_only_where_another_has_an_engine():
    def path(**values):
        return Release(**values).container()["readinessProbe"]["httpGet"]["path"]

    assert [path(), path(**one_model(REMOTE), replicas=2), path(replicas=2)] == ["/healthz", "/healthz", "/readyz"]


def test_a_file_that_the_configuration_names_may_come_from_files_or_from_a_volume():
    mounts = [{"name": "pins", "mountPath": "/etc/gateway/pins.json", "subPath": "pins.json"}]
    model = one_model(REMOTE | {"ca_file": "/certs/ca.pem"}, pins="./pins.json", chat_template="chatml")
    for source in ({"files": {"pins.json": "[]"}}, {"extraVolumeMounts": mounts}):
        assert Release(**model, **source).config["models"][0]["pins"] == "./pins.json"


def test_state_is_kept_on_the_cache_unless_pods_share_that():
    def places(**values):
        return [each["value"] for each in Release(**values).container()["env"] if each["name"] == "XDG_STATE_HOME"]

    assert places(cache={"size": "1Gi"}) == ["/cache/state"]
    assert places(cache={"size": "1Gi", "accessMode": "ReadWriteMany"}) == ["/tmp/state"]
    assert places(extraEnv=[{"name": "XDG_STATE_HOME", "value": "/own"}]) == ["/own"]


QUOTA = {"auth": {"keys": [{"name": "a", "tokens_per_day": 1000}]}}


@pytest.mark.parametrize(
    ("values", "losses"),
    [
        ({}, []),
        ({"replicas": 2}, ["`previous_response_id`", "A turn"]),
        ({"autoscaling": {"enabled": True}, "responses": {"store": False}}, ["A turn"]),
        ({"replicas": 2, "responses": {"store": False}, "turns": {"keep": False}}, []),
        ({"replicas": 2, **QUOTA}, ["`previous_response_id`", "A turn", "Each pod allows", "A new pod counts"]),
        ({"replicas": 2, "redisUrl": "redis://redis", **QUOTA}, []),
        (QUOTA, ["A new pod counts"]),
        ({"cache": {"size": "1Gi"}, **QUOTA}, []),
    ],
    ids=str,
)
def test_the_notes_say_what_is_lost_without_redis(values, losses):
    result = helm("install", "llm", CHART, "--dry-run=client", values=values)
    assert result.returncode == 0, result.stderr
    lines = result.stdout.partition("WARNING: set `redisUrl`")[2].strip().splitlines()[1:]
    assert all(line.startswith(f"  - {loss}") for line, loss in zip(lines, losses, strict=True))


def test_captures_go_to_a_folder_that_the_pod_may_write():
    assert Release(auth={"keys": [{"name": "app", "capture": True}]}).config["capture"] == {"path": "/tmp/captures"}
    assert Release(capture={"share": 0.5, "path": "/data"}).config["capture"] == {"share": 0.5, "path": "/data"}
