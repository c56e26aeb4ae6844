"""A real Redis on loopback, and an address in front of it that can hold data back or lead elsewhere."""

import asyncio
import subprocess
from contextlib import contextmanager, suppress

import redis

from tests.support.needs import program
from tests.support.process import free_port, wait_until


@contextmanager
def redis_server(folder, *options):
    """Gives its address."""
    port = free_port()
    url = f"redis://127.0.0.1:{port}"

    def answers():
        with suppress(redis.ConnectionError), redis.from_url(url) as client:
            return client.ping()

    command = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", folder]
    with subprocess.Popen([*command, *map(str, options)], stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(answers)
            yield url
        finally:
            process.kill()


def port_of(url):
    return int(url.rpartition(":")[2])


def contents(client):
    """All of its strings, joined."""
    return b"".join(client.get(key) or b"" for key in client.scan_iter(_type="string", count=10_000))


class Relay:
    """New connections go to `target`. While `requests` or `replies` is cleared, those wait."""

    def __init__(self, target):
        self.target, self.requests, self.replies = target, asyncio.Event(), asyncio.Event()
        self.requests.set()
        self.replies.set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.url = f"redis://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()

    async def _connect(self, from_client, to_client):
        async def copy(reader, writer, gate):
            with suppress(ConnectionError):
                while data := await reader.read(2**16):
                    await gate.wait()
                    writer.write(data)
            writer.close()

        from_redis, to_redis = await asyncio.open_connection("127.0.0.1", port_of(self.target))
        await asyncio.gather(copy(from_client, to_redis, self.requests), copy(from_redis, to_client, self.replies))
