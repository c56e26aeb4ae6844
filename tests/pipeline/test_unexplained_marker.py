"""A control token that reaches the client has a notice, streamed or not."""

import pytest


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("written", "has_notice"), [("A<|as|>B", True), ("<|hmm|>A<|aha|>B", False)])
def test_the_client_is_told(gateway, engines, written, has_notice, stream):
    engines["keyed"].say(written)
    response = gateway.post(model="keyed", stream=stream)
    told = response.text if stream else response.headers.get("x-gateway-notice", "")
    assert (response.status_code, "unexplained_marker" in told) == (200, has_notice)
