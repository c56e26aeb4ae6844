"""TLS on the listener and to a backend, with real certificates."""

import socket
import ssl
from contextlib import suppress

import httpx
import pytest

from gateway.server.config_file import config_from
from gateway.server.credentials import check_credentials
from gateway.types.errors import SetupError
from tests.support.certificates import serving, trusting, write_certificate
from tests.support.counting import TEXT, counting
from tests.support.process import limited, one_model, user, wait_until


@pytest.mark.full
def test_the_listener_takes_a_renewed_certificate_under_a_running_stream(start_engine, start_gateway, tmp_path):
    engine = counting(start_engine(), delay=0.02)
    (certificate, key), renewed = write_certificate(tmp_path, "tls"), write_certificate(tmp_path, "renewed")
    config = one_model(engine.backend()) | {"server": {"tls": {"cert_file": "../tls.crt", "key_file": "../tls.key"}}}
    trust = trusting(certificate)
    trust.load_verify_locations(renewed[0])
    gateway = start_gateway(config, verify=trust)
    assert gateway.url.startswith("https://")
    with pytest.raises(httpx.TransportError):
        httpx.get(gateway.url.replace("https", "http") + "/healthz")

    def presented():
        return ssl.get_server_certificate(("127.0.0.1", httpx.URL(gateway.url).port))

    client, first = gateway.client.with_options(http_client=gateway.http), certificate.read_text()
    stream = client.chat.completions.create(model="chat", messages=user("Hi"), stream=True)
    engine.frozen = True
    certificate.write_bytes(renewed[0].read_bytes())
    assert "its own key" in gateway.wait_for_event("reload_refused")["problem"]
    assert presented() == first
    key.write_bytes(renewed[1].read_bytes())
    gateway.wait_for_event("reloaded")
    assert presented() == renewed[0].read_text()
    assert httpx.get(f"{gateway.url}/readyz", verify=trusting(renewed[0])).is_success
    engine.frozen = False
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == TEXT

    gateway.write_config(config | {"server": {}})
    gateway.wait_for_event("reloaded", count=2)
    assert gateway.events("restart_needed") and presented() == renewed[0].read_text()


@pytest.mark.full
def test_a_backend_is_trusted_by_its_own_ca_file_and_only_under_its_name(start_engine, start_gateway, tmp_path):
    right, other = write_certificate(tmp_path, "right"), write_certificate(tmp_path, "other", "DNS:other.test")
    engine, misnamed = start_engine(tls=serving(*right)), start_engine(tls=serving(*other))
    stale = tmp_path / "stale.crt"
    stale.write_bytes(other[0].read_bytes())
    backends = [engine.backend(ca_file="../right.crt"), engine.backend(), engine.backend(ca_file=str(stale))]
    backends.append(misnamed.backend(ca_file=str(other[0])))
    gateway = start_gateway(one_model(*backends, routing={"health_interval_seconds": 0.2}))
    gateway.wait_for_states("ready", "down", "down", "down")
    assert all("CERTIFICATE_VERIFY_FAILED" in replica["problem"] for replica in gateway.replicas()[1:])
    assert gateway.chat().choices[0].message.content == "Hello."
    stale.write_bytes(right[0].read_bytes())
    wait_until(lambda: gateway.replicas()[2]["state"] == "ready")


@pytest.mark.full
def test_a_handshake_counts_as_a_connection_and_has_the_clients_timeout(start_engine, start_gateway, cleanup, tmp_path):
    certificate, key = write_certificate(tmp_path, "tls")
    server = {"tls": {"cert_file": str(certificate), "key_file": str(key)}, "client_timeout_seconds": 3}
    config = one_model(start_engine().backend()) | {"server": server}
    gateway = start_gateway(config, verify=trusting(certificate), command=limited(NOFILE=(256, 256)))
    address = ("127.0.0.1", httpx.URL(gateway.url).port)
    silent = [cleanup.enter_context(socket.create_connection(address)) for _ in range(300)]

    def still_open():
        count = 0
        for connection in silent:
            try:
                with suppress(ConnectionError):
                    connection.recv(1, socket.MSG_DONTWAIT)
            except BlockingIOError:
                count += 1
        return count

    assert wait_until(lambda: (count := still_open()) <= 96 and count, 10) > 0
    assert gateway.post().status_code == 200
    wait_until(lambda: not still_open(), 15)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"server": {"tls": {"cert_file": "a.crt", "key_file": "gone"}}}, "server.tls: .*No such file"),
        ({"server": {"tls": {"cert_file": "a.key", "key_file": "a.crt"}}}, "server.tls: .*in PEM"),
        (one_model({"type": "tgi", "url": "https://a", "ca_file": "a.key"}), "ca_file .*a.key: it has no certificate"),
    ],
)
def test_a_file_that_cannot_be_used_is_named(tmp_path, section, message):
    write_certificate(tmp_path, "a")
    with pytest.raises(SetupError, match=message):
        check_credentials(config_from(one_model({"type": "tgi", "url": "https://a"}) | section, tmp_path))
