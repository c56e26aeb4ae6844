"""The few kinds of Grafana panel that the dashboards use, and their layout."""

from collections.abc import Mapping, Sequence
from typing import Any

Json = dict[str, Any]

_SOURCE = {"type": "prometheus", "uid": "${datasource}"}
_GRID_COLUMNS = 24
_HEIGHTS = {"stat": 4, "timeseries": 8, "bargauge": 8}
_LAST_VALUE = {"calcs": ["lastNotNull"], "fields": "", "values": False}


def graph(title: str, about: str, unit: str, queries: Mapping[str, str], *, stacked: bool = False) -> Json:
    """`queries` maps a legend to its expression."""
    custom = {"fillOpacity": 35 if stacked else 8, "stacking": {"mode": "normal" if stacked else "none"}}
    options = {
        "legend": {"showLegend": True, "displayMode": "list", "placement": "bottom", "calcs": []},
        "tooltip": {"mode": "multi", "sort": "desc"},
    }
    targets = [{"expr": expression, "legendFormat": legend} for legend, expression in queries.items()]
    return _panel("timeseries", title, about, {"unit": unit, "min": 0, "custom": custom}, options, targets)


def number(title: str, about: str, unit: str, expression: str, *, red_from: float | None = None) -> Json:
    return _stat(title, about, unit, red_from, "value", [{"expr": expression}])


def numbers(title: str, about: str, unit: str, queries: Mapping[str, str], *, red_from: float | None = None) -> Json:
    """A number for each series, with its legend beside it."""
    targets = [{"expr": expression, "legendFormat": legend} for legend, expression in queries.items()]
    return _stat(title, about, unit, red_from, "value_and_name", targets)


def _stat(title: str, about: str, unit: str, red_from: float | None, text_mode: str, targets: list[Json]) -> Json:
    steps: list[Json] = [{"color": "text" if red_from is None else "green", "value": None}]
    if red_from is not None:
        steps.append({"color": "red", "value": red_from})
    options = {
        "reduceOptions": _LAST_VALUE,
        "orientation": "auto",
        "colorMode": "value",
        "graphMode": "none",
        "justifyMode": "auto",
        "textMode": text_mode,
        "wideLayout": True,
        "showPercentChange": False,
        "percentChangeColorMode": "standard",
    }
    field = {"unit": unit, "thresholds": {"mode": "absolute", "steps": steps}}
    return _panel("stat", title, about, field, options, [target | {"instant": True} for target in targets])


def distribution(title: str, about: str, buckets: str) -> Json:
    """A bar for each bucket of a histogram. The heatmap format turns cumulative counts into each bucket's own."""
    options = {
        "reduceOptions": _LAST_VALUE,
        "legend": {"showLegend": False, "displayMode": "list", "placement": "bottom", "calcs": []},
        "orientation": "vertical",
        "displayMode": "basic",
        "valueMode": "text",
        "namePlacement": "auto",
        "showUnfilled": False,
        "sizing": "auto",
        "minVizWidth": 8,
        "minVizHeight": 16,
        "maxVizHeight": 300,
    }
    field = {"min": 0, "decimals": 0, "color": {"mode": "fixed", "fixedColor": "blue"}}
    target = {"expr": buckets, "legendFormat": "{{le}}", "format": "heatmap", "instant": True}
    return _panel("bargauge", title, about, field, options, [target])


def dashboard(name: str, title: str, rows: Sequence[Sequence[Json]]) -> Json:
    """The panels of a row share its width."""
    panels: list[Json] = []
    top = 0
    for row in rows:
        width, height = _GRID_COLUMNS // len(row), _HEIGHTS[row[0]["type"]]
        for index, panel in enumerate(row):
            place = {"x": index * width, "y": top, "w": width, "h": height}
            panels.append({"id": len(panels) + 1, **panel, "gridPos": place})
        top += height
    variables = [
        {"name": "datasource", "label": "Data source", "type": "datasource", "query": "prometheus"},
        _label_variable("job", "gateway_replicas"),
        _label_variable("model", 'gateway_replicas{job=~"$job"}'),
    ]
    return {
        "uid": f"verbatim-gateway-{name}",
        "title": f"Verbatim Gateway: {title}",
        "tags": ["verbatim-gateway"],
        "schemaVersion": 39,
        "graphTooltip": 1,
        "refresh": "30s",
        "time": {"from": "now-1h", "to": "now"},
        "templating": {"list": variables},
        "panels": panels,
    }


def _panel(kind: str, title: str, about: str, field: Json, options: Json, targets: list[Json]) -> Json:
    return {
        "type": kind,
        "title": title,
        "description": about,
        "datasource": _SOURCE,
        "targets": [{"refId": chr(ord("A") + index), **target} for index, target in enumerate(targets)],
        "fieldConfig": {"defaults": field, "overrides": []},
        "options": options,
    }


def _label_variable(label: str, series: str) -> Json:
    return {
        "name": label,
        "label": label.title(),
        "type": "query",
        "datasource": _SOURCE,
        "query": f"label_values({series}, {label})",
        "refresh": 2,  # when the time range changes
        "sort": 1,
        "multi": True,
        "includeAll": True,
        "allValue": ".*",  # also matches requests that were refused before they had a model
        "current": {"text": "All", "value": "$__all"},
    }
