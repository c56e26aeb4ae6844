"""A web page cannot use a gateway that has no keys through its visitor's browser."""

import json

import pytest

from tests.support.process import one_model, user
from tests.support.replies import error_of

BODY = json.dumps({"model": "chat", "messages": user("Hi"), "max_tokens": 9})


@pytest.mark.parametrize("origin", ["https://evil.example", "null", "http://127.0.0.1:1"])
def test_another_sites_plain_post_runs_no_model(gateway, engine, origin):
    headers = {"origin": origin, "content-type": "text/plain"}
    response = gateway.http.post("/v1/chat/completions", content=BODY, headers=headers)
    assert error_of(response, 403)["code"] == "origin_not_allowed"
    assert gateway.http.post("/v1/messages", content=BODY, headers=headers).json()["type"] == "error"
    assert not engine.requests


@pytest.mark.parametrize("path", ["/admin/status", "/v1/models", "/metrics"])
@pytest.mark.parametrize("host", ["evil.example:8000", "127.0.0.1.evil.example", "localhost.evil.example"])
def test_a_name_that_points_at_loopback_reads_nothing(gateway, path, host):
    assert error_of(gateway.http.get(path, headers={"host": host}), 403)["code"] == "host_not_allowed"


@pytest.mark.parametrize("host", ["localhost:8000", "[::1]:8000", "127.0.0.1:9", "app.localhost"])
def test_the_gateways_own_page_is_served(gateway, host):
    headers = {"host": host, "origin": f"http://{host}"}
    assert gateway.http.post("/v1/chat/completions", content=BODY, headers=headers).status_code == 200


def test_a_listed_site_is_served_and_with_keys_any_is(start_gateway, engine):
    headers = {"origin": "https://app.example", "host": "app.example"}
    for settings in ({"server": {"cors_origins": ["https://app.example"]}}, {"keys": [{"name": "a", "key": "none"}]}):
        gateway = start_gateway(one_model(engine.backend()) | settings)
        assert gateway.http.post("/v1/chat/completions", content=BODY, headers=headers).status_code == 200
