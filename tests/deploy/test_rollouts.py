"""The chart's startup probe and its test, run as the chart runs them, against gateway processes."""

import subprocess
import sys

import pytest

from tests.deploy.chart import CHART, Release, environment_of
from tests.support.needs import SMOLLM2
from tests.support.process import free_port, one_model
from tests.support.scripted_host import ScriptedHost

pytestmark = pytest.mark.full


def release_of(**backends):
    return Release(models=[{"name": name, "model": SMOLLM2, "backends": [each]} for name, each in backends.items()])


def nowhere():
    return {"type": "vllm-http", "url": f"http://127.0.0.1:{free_port()}"}


@pytest.fixture
def start_pod(start_gateway, tmp_path):
    def start(release, **options):
        (path := tmp_path / f"{id(release)}.yaml").write_text(release.config_text)
        arguments = ["--config", path, "--host", "127.0.0.1"]
        gateway = start_gateway(arguments=arguments, env=environment_of(release.container()), **options)
        gateway.release, gateway.config_path = release, path
        return gateway

    return start


def probe(pod, running=None, *options):
    """Its complaint, or None."""
    container = pod.release.container()
    _, _, _, *arguments = container["startupProbe"]["exec"]["command"]
    addresses = [f"--pod={pod.url}", f"--service={running.url if running else nowhere()['url']}"]
    command = [sys.executable, "-I", CHART / "files/startup_probe.py", *arguments, *addresses, *options]
    result = subprocess.run(command, env=environment_of(container), capture_output=True, text=True)
    assert bool(result.returncode) == bool(result.stderr) and "Traceback" not in result.stderr, result.stderr
    return result.stderr.strip() or None


def helm_test(release, gateway):
    (container,) = release.one("Pod", "llm-gateway-test")["spec"]["containers"]
    environment = environment_of(container) | {"GATEWAY_URL": gateway.url, "PATIENCE_SECONDS": "0"}
    return subprocess.run([sys.executable, *container["command"][1:]], env=environment, capture_output=True, text=True)


def test_a_new_pod_is_held_back_only_while_it_would_take_a_model_away(start_engine, start_pod):
    engine, second, typo = start_engine(), start_engine(), nowhere()
    old = start_pod(release_of(a=engine.backend(), b=second.backend()))
    new = start_pod(release_of(a=engine.backend(), b=typo, drained=typo | {"drain": True}))
    old.wait_for_event("replica_ready", count=2)
    new.wait_for_event("replica_down")
    assert probe(new, old).startswith(f"The model b has no ready replica in this pod ({typo['url']}: ")
    assert "drained" not in probe(new, old)
    assert probe(new, old, "--key-variable=UNSET") == "The model b has no ready replica in this pod (its log says why)."
    assert probe(new) is None  # a cold start
    second.stop()
    old.wait_for_event("replica_down", 60)
    assert probe(new, old) is None  # an outage, which the upgrade did not cause


def test_a_pod_waits_for_its_first_verdicts_and_then_starts_with_no_backend_unless_it_has_an_engine(
    start_engine, start_pod
):
    engine = start_engine()
    engine.health_hangs = True
    pod = start_pod(release_of(a=engine.backend()), ready=False)
    assert pod.http.get("/readyz").json() == {"status": "starting"}
    assert probe(pod) == "The gateway is starting."
    engine.stop()
    pod.wait_for_event("not_ready")
    assert probe(pod) is None
    assert probe(pod, None, "--has-engine") == "The gateway is starting."


def test_a_release_with_only_a_hosted_model_starts_and_passes_its_test(cleanup, start_pod):
    host = cleanup.enter_context(ScriptedHost())
    release = Release(models=[{"name": "hosted", "upstream": {"url": host.url, "model": "theirs"}}])
    pod = start_pod(release)
    assert probe(pod) is None
    assert helm_test(release, pod).returncode == 0 and host.requests


def test_helm_test_fails_until_the_gateway_runs_on_the_releases_configuration(start_engine, start_pod):
    engine = start_engine()
    engine.say(" Paris.")
    release = Release(**one_model(engine.backend()))
    gateway = start_pod(release)
    passed = helm_test(release, gateway)
    assert (passed.returncode, passed.stdout) == (0, "chat: ' Paris.'\n"), passed.stderr

    upgrade = Release(**one_model(engine.backend(), pins="/nowhere/pins.json"))
    assert "has not read this release's configuration" in helm_test(upgrade, gateway).stderr
    gateway.config_path.write_text(upgrade.config_text)
    gateway.wait_for_event("reload_refused")
    failed = helm_test(upgrade, gateway)
    assert failed.returncode == 1 and "refused" in failed.stderr and "/nowhere/pins.json" in failed.stderr

    gateway.config_path.write_text(release.config_text)
    gateway.wait_for_event("reloaded")
    engine.stop()
    assert helm_test(release, gateway).stderr.startswith("/v1/completions: 50")
