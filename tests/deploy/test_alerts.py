"""Each alert under `promtool test rules`: series that must make it fire, and near misses that must not."""

import subprocess

import pytest
import yaml

from tests.deploy.chart import CHART
from tests.support import needs

pytestmark = pytest.mark.full
RULES = CHART / "files/alerts.yaml"
MINUTES = 30


def rising(per_minute):
    return f"0+{per_minute}x{MINUTES}"


def level(value, minutes=MINUTES):
    return f"{value}+0x{minutes}"


def series(metric, **labels):
    labels = {"job": "gateway", "instance": "a"} | labels
    if not metric.startswith(("config_", "redis_")):
        labels = {"model": "chat"} | labels
    return f"gateway_{metric}{{" + ", ".join(f'{name}="{value}"' for name, value in labels.items()) + "}"


def cuts(replies, cut_short, cause, cut):
    return {
        series("finish_reasons_total", finish_reason="stop"): rising(replies - cut_short),
        series("finish_reasons_total", finish_reason="length"): rising(cut_short),
        series("truncations_total", cause=cause, cut=cut): rising(cut_short),
    }


def diagnosed(replies, cut_short, diagnosis, cut="text"):
    return cuts(replies, cut_short, "request_limit", cut) | {
        series("truncation_diagnoses_total", diagnosis=diagnosis): rising(cut_short),
        series("loops_total"): rising(cut_short if diagnosis == "loop" else 0),
    }


def failing(requests, failed, status):
    return {
        series("requests_total", status=200): rising(requests - failed),
        series("requests_total", status=status): rising(failed),
    }


def load(running, queued, capacity):
    return {
        series("in_flight_requests"): level(running),
        series("queued_requests"): level(queued),
        series("capacity_requests"): level(capacity),
    }


def replicas(state, **by_backend):
    return {series("replicas", state=state, backend=backend): values for backend, values in by_backend.items()}


def bounded(replies, at_bound, notice="schema_bound_reached"):
    return cuts(replies, 0, "request_limit", "text") | {series("notices_total", notice=notice): rising(at_bound)}


def calls(replies, invalid, kind="schema", backend="a"):
    return {
        series("finish_reasons_total", backend=backend, finish_reason="tool_calls"): rising(replies),
        series("invalid_calls_total", backend=backend, kind=kind): rising(invalid),
    }


def first_tokens(replies, slow):
    name = "time_to_first_token_seconds"
    buckets = {"1.0": replies - slow, "10.0": replies - slow, "30.0": replies, "+Inf": replies}
    counts = {series(f"{name}_bucket", le=le): rising(count) for le, count in buckets.items()}
    return counts | {series(f"{name}_count"): rising(replies)}


DRAINED = replicas("ready", a=level(0)) | replicas("draining", a=level(1))
REDIS = series("redis_failures_total")
REFUSED = series("config_reloads_total", result="refused")
CURRENT = series("config_current")
ONE_REPLY_CUT = {series("truncations_total", cause="request_limit", cut="json"): f"{level(0, 22)} {level(1)}"}
# Alert: (situations in which it fires, situations in which it is quiet). Rates are per minute.
CASES = {
    "GatewayUnrequestedTruncations": (
        {cause: cuts(100, 6, cause, "text") for cause in ("configured_limit", "context_window", "backend_limit")},
        {
            "the caller set the limit": cuts(100, 50, "request_limit", "text"),
            "the caller's stop": cuts(100, 50, "stop_string", "json"),
            "loops were stopped": cuts(100, 50, "loop", "text"),
            "a small share": cuts(100, 4, "context_window", "text"),
            "little traffic": cuts(4, 4, "context_window", "text"),
        },
    ),
    "GatewayModelLoops": (
        {"3 in 100": diagnosed(100, 3, "loop")},
        {
            "sound replies were cut": diagnosed(100, 50, "request_limit"),
            "a small share": diagnosed(100, 1, "loop"),
            "little traffic": diagnosed(4, 4, "loop"),
            "two replies of 60": cuts(6, 0, "loop", "text") | {series("loops_total"): f"{level(0, 22)} {level(2)}"},
        },
    ),
    "GatewayReasoningEatsBudget": (
        {"6 in 100": diagnosed(100, 6, "reasoning", "reasoning")},
        {
            "the reasoning loops": diagnosed(100, 50, "loop", "reasoning"),
            "a small share": diagnosed(100, 4, "reasoning", "reasoning"),
            "little traffic": diagnosed(4, 4, "reasoning", "reasoning"),
        },
    ),
    "GatewayStructuredOutputCut": (
        {cut: cuts(100, 2, "request_limit", cut) for cut in ("json", "tool_call")}
        | {"by a stop": cuts(100, 2, "stop_string", "json")},
        {
            "text was cut": cuts(100, 50, "request_limit", "text"),
            "a small share": cuts(200, 1, "request_limit", "json"),
            "little traffic": cuts(4, 4, "request_limit", "json"),
            "one reply of 60": cuts(6, 0, "request_limit", "text") | ONE_REPLY_CUT,
        },
    ),
    "GatewaySchemaBoundReached": (
        {"6 in 100": bounded(100, 6)},
        {
            "another notice": bounded(100, 50, "schema_relaxed"),
            "a small share": bounded(100, 4),
            "little traffic": bounded(4, 4),
        },
    ),
    "GatewayInvalidCalls": (
        {kind: calls(100, 6, kind) for kind in ("invalid_json", "unknown_tool", "schema")}
        | {
            "every call is broken off": calls(0, 1, "invalid_json"),
            "a small backend beside a sound one": calls(10, 1) | calls(1000, 0, backend="b"),
        },
        {
            "a small share": calls(100, 4),
            "four calls": calls(0, 0) | {series("invalid_calls_total", backend="a"): f"{level(0, 22)} {level(4)}"},
            "calls were cut": calls(50, 0) | cuts(100, 50, "request_limit", "tool_call"),
        },
    ),
    "GatewayReplicaQuarantined": (
        {"one of two": replicas("quarantined", a=level(1), b=level(0))},
        {
            "only down": replicas("down", a=level(1)) | replicas("quarantined", a=level(0)),
            "back in service": replicas("quarantined", a=f"{level(1, 20)} {level(0)}"),
        },
    ),
    "GatewayReplicasDisagree": (
        {"one replica": {series("disagreeing_replicas"): level(1)}},
        {
            "a declared quantization": {
                series("disagreeing_replicas"): level(0),
                series("replica_divergence"): level(1),
            },
            "a rollout of new weights": {series("disagreeing_replicas"): f"{level(0, 20)} {level(1)}"},
        },
    ),
    "GatewayAdapterMissing": (
        {"one adapter": {series("missing_adapters"): level(1)}},
        {"loaded since": {series("missing_adapters"): f"{level(1, 20)} {level(0)}"}},
    ),
    "GatewayTokenMismatch": (
        {"the first one": {series("token_mismatches_total"): f"{level(0, 27)} {level(1)}"}},
        {"long ago": {series("token_mismatches_total"): f"0 {level(1)}"}},
    ),
    "GatewayNoUsableReplica": (
        {
            "all backends out": replicas("ready", a=level(0), b=level(0)),
            "one drained, and the other died": DRAINED | replicas("down", b=level(1)),
            "none listed": replicas("ready", a=level(0)) | replicas("draining", a=level(0)),
        },
        {
            "drained on purpose": DRAINED,
            "one backend left": replicas("ready", a=level(0), b=level(1)),
            "for one minute": replicas("ready", a=f"{level(1, MINUTES - 2)} 0 0"),
        },
    ),
    "GatewayReplicaDown": (
        {"one of two": replicas("down", a=level(1)) | replicas("ready", a=level(1))},
        {"drained": DRAINED, "a restart": replicas("down", a=f"{level(0, MINUTES - 3)} {level(1)}")},
    ),
    "GatewayGone": (
        {"the last process": {REFUSED: f"{level(0, 20)} stale"}},
        {"a rollout": {REFUSED: f"{level(0, 20)} stale", series("config_reloads_total", instance="b"): level(0)}},
    ),
    "GatewayErrors": (
        {str(status): failing(100, 6, status) for status in (500, 503)},
        {
            "drained on purpose": failing(100, 100, 503) | DRAINED,
            "the caller's fault": failing(100, 50, 400),
            "a small share": failing(100, 4, 502),
            "little traffic": failing(2, 2, 502),
        },
    ),
    "GatewaySaturated": (
        {"nearly full": load(95, 0, 100), "a queue beside idle replicas": load(10, 5, 100)},
        {"busy": load(85, 0, 100), "no replica": load(1, 0, 0)},
    ),
    "GatewaySlowFirstToken": (
        {"6 in 100": first_tokens(100, 6)},
        {"a small share": first_tokens(100, 4), "little traffic": first_tokens(2, 2)},
    ),
    "GatewayClientsGiveUp": (
        {"11 in 100": failing(100, 11, 499)},
        {
            "a small share": failing(100, 9, 499),
            "refusals": failing(100, 50, 429),
            "little traffic": failing(4, 4, 499),
        },
    ),
    "GatewayRedisFailing": (
        {"it goes on": {REDIS: rising(1)}},
        {"one failure": {REDIS: f"{level(0, 27)} {level(1)}"}, "it is over": {REDIS: f"0+9x20 {level(180)}"}},
    ),
    "GatewayConfigRefused": (
        {"still refused": {CURRENT: f"{level(1, 5)} {level(0)}"}},
        {"replaced": {CURRENT: f"{level(0, 20)} stale"}, "mended": {CURRENT: f"{level(0, 20)} {level(1)}"}},
    ),
}


def promtool_test(folder, alert, situations, firing):
    samples = [{"labels": "{}", "value": 1}] if firing else []
    query = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})'
    tests = [
        {
            "name": name,
            "interval": "1m",
            "input_series": [{"series": key, "values": values} for key, values in inputs.items()],
            "promql_expr_test": [{"expr": query, "eval_time": f"{MINUTES}m", "exp_samples": samples}],
        }
        for name, inputs in situations.items()
    ]
    (folder / "tests.yaml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": tests}))
    promtool("test", "rules", folder / "tests.yaml")


def promtool(*arguments):
    result = subprocess.run([needs.program("promtool"), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_alert_is_valid_and_has_a_runbook_and_cases():
    promtool("check", "rules", "--lint-fatal", RULES)
    rules = [rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]]
    assert [rule["alert"] for rule in rules] == list(CASES)
    assert all(rule["annotations"].keys() == {"summary", "runbook"} for rule in rules)


@pytest.mark.parametrize("alert", CASES)
def test_fires(alert, tmp_path):
    promtool_test(tmp_path, alert, CASES[alert][0], firing=True)


@pytest.mark.parametrize("alert", CASES)
def test_stays_quiet(alert, tmp_path):
    promtool_test(tmp_path, alert, CASES[alert][1], firing=False)
