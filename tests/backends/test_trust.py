"""A backend's `ca_file` is followed as it changes, with no reload."""

import asyncio

import pytest

from gateway.backends.base import UnreachableError
from gateway.backends.http import HttpClient
from tests.support.certificates import serving, write_certificate

BODY = {"prompt": [1], "max_tokens": 1000, "stream": True}


@pytest.fixture
async def trusted(start_engine, tmp_path):
    """An engine, a client with an open connection to it, its `ca_file`, and another authority."""
    (ca_file, key), (other, _) = write_certificate(tmp_path, "ours"), write_certificate(tmp_path, "other")
    engine = start_engine(tls=serving(ca_file, key))
    client = HttpClient(engine.url, None, str(ca_file))
    await client.request("/health", bytes)
    yield engine, client, ca_file, other.read_bytes()
    await client.close()


@pytest.mark.parametrize("edit", ["replaced", "emptied", "deleted"])
async def test_no_prompt_goes_to_a_server_whose_authority_is_gone(trusted, edit):
    engine, client, ca_file, other = trusted
    ours = ca_file.read_bytes()
    ca_file.write_bytes(other if edit == "replaced" else b"")
    if edit == "deleted":
        ca_file.unlink()
    with pytest.raises(UnreachableError, match="CERTIFICATE_VERIFY_FAILED" if edit == "replaced" else "ca_file"):
        async with client.generation("/v1/completions", BODY, None):
            pass
    assert not engine.requests
    ca_file.write_bytes(ours)
    assert await client.request("/health", bytes) == b""


async def test_a_running_reply_ends_only_if_its_server_is_no_longer_trusted(trusted):
    engine, client, ca_file, other = trusted
    engine.say(" word", ends=False, delay=0.01, fault="hang", fault_after=60)
    events = []

    async def read():
        async with client.generation("/v1/completions", BODY, None) as call:
            while True:
                events.extend(await call.events())

    async def until(count):
        while len(events) < count:
            assert not reading.done()
            await asyncio.sleep(0.01)

    reading = asyncio.create_task(read())
    await until(1)
    ca_file.write_bytes(ca_file.read_bytes() + other)
    await client.request("/health", bytes)
    await until(60)
    ca_file.write_bytes(other)
    with pytest.raises(UnreachableError):
        await client.request("/health", bytes)
    with pytest.raises(UnreachableError):
        await asyncio.wait_for(reading, 10)
