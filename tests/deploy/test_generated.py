import re
import tomllib

import yaml

from deploy.generate import CHART, generated_files
from gateway.telemetry.metrics import Metrics
from tests.support import needs


def test_the_generated_files_are_current():
    for path, text in generated_files().items():
        assert path.read_text() == text, f"{path.name} is out of date: run `make deploy-files`"


def test_the_chart_has_the_version_of_the_package():
    project = tomllib.loads((needs.ROOT / "pyproject.toml").read_text())["project"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == project["version"]


def test_every_metric_and_alert_is_in_the_manual():
    manual = (needs.ROOT / "docs/observability.md").read_text()
    metrics = re.findall(r"^# TYPE (gateway_\w+)", Metrics().render().decode(), re.MULTILINE)
    assert set(re.findall(r"`(gateway_\w+)`", manual)) == set(metrics)
    alerts = re.findall(r"alert: (\w+)", (CHART / "files/alerts.yaml").read_text())
    assert set(re.findall(r"`(Gateway\w+)`", manual)) == set(alerts)
