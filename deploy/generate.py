"""Writes the chart's generated files: python -m deploy.generate"""

import json
from pathlib import Path

import yaml

from deploy.dashboards import overview, truncation
from deploy.values_schema import values_schema

CHART = Path(__file__).parents[1] / "helm"


def generated_files() -> dict[Path, str]:
    documents = {
        "values.schema.json": values_schema(yaml.safe_load((CHART / "values.yaml").read_text())),
        "files/dashboards/overview.json": overview(),
        "files/dashboards/truncation.json": truncation(),
    }
    return {CHART / name: json.dumps(document, indent=2) + "\n" for name, document in documents.items()}


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)
