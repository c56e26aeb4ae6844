"""The dashboards against the TypeScript types that Grafana publishes for them."""

import json
import subprocess

import pytest

from tests.deploy.chart import CHART
from tests.support import needs

pytestmark = pytest.mark.full
MODULES = needs.TOOLS / "grafana-schema/node_modules"
DASHBOARDS = sorted((CHART / "files/dashboards").glob("*.json"))

# JSON holds an enum's values, which TypeScript does not accept for the enum itself.
PRELUDE = """
import type { Dashboard, GraphFieldConfig } from "@grafana/schema";
import type { Options as timeseries } from "PANELS/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";
import type { Options as stat } from "PANELS/stat/panelcfg/x/StatPanelCfg_types.gen";
import type { Options as bargauge } from "PANELS/bargauge/panelcfg/x/BarGaugePanelCfg_types.gen";
type Json<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: Json<T[K]> } : T;
""".replace("PANELS", "@grafana/schema/dist/esm/raw/composable")


def type_errors(folder, dashboards):
    if not (MODULES / "@grafana/schema").exists():
        needs.missing("@grafana/schema")
    typed = [("Dashboard", dashboard) for dashboard in dashboards]
    for panel in (panel for dashboard in dashboards for panel in dashboard["panels"]):
        typed.append((panel["type"], panel["options"]))
        if panel["type"] == "timeseries":
            typed.append(("GraphFieldConfig", panel["fieldConfig"]["defaults"]["custom"]))
    lines = (f"({json.dumps(value)}) satisfies Json<{kind}>;\n" for kind, value in typed)
    (folder / "dashboards.ts").write_text(PRELUDE + "".join(lines))
    (folder / "node_modules").symlink_to(MODULES)
    command = [needs.program("node"), MODULES / "typescript/bin/tsc", "--noEmit", "--strict", "--skipLibCheck"]
    command += ["--module", "preserve", "--target", "es2022", "dashboards.ts"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert bool(result.returncode) == bool(result.stdout), result.stderr
    return result.stdout


def test_the_dashboards_fit_the_schema(tmp_path):
    assert type_errors(tmp_path, [json.loads(path.read_text()) for path in DASHBOARDS]) == ""


def test_the_check_finds_a_wrong_key_and_a_wrong_value(tmp_path):
    dashboard = json.loads(DASHBOARDS[0].read_text())
    dashboard["panels"][0]["gridPos"]["width"] = 4
    dashboard["panels"][0]["options"]["colorMode"] = "rainbow"
    errors = type_errors(tmp_path, [dashboard])
    assert "width" in errors
    assert "rainbow" in errors
