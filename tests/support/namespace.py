"""Runs a server in a network namespace of its own, and relays one port of our loopback to it.

python namespace.py COMMAND... --port PORT
"""

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import closing, suppress
from functools import partial


async def _pipe(reader, writer, passes=bool):
    with closing(writer), suppress(OSError):
        while (data := await reader.read(2**16)) and passes(data):
            writer.write(data)
            await writer.drain()


async def relay(port, reader, writer, passes=bool):
    """Joins a connection to a port of loopback, until either side leaves or `passes` stops a part of a reply."""
    with closing(writer), suppress(OSError):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(_pipe(reader, to_server), _pipe(from_server, writer, passes))


async def _serve(listener, port, command):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    await asyncio.start_server(partial(relay, port), sock=listener)
    os._exit(await (await asyncio.create_subprocess_exec(*command)).wait())


if __name__ == "__main__":
    port = int(sys.argv[-1])
    if descriptor := os.environ.pop("RELAYED_SOCKET", None):
        asyncio.run(_serve(socket.socket(fileno=int(descriptor)), port, sys.argv[1:]))
    # A socket stays in the namespace in which it was made.
    listener = socket.create_server(("127.0.0.1", port))
    listener.set_inheritable(True)
    env = os.environ | {"RELAYED_SOCKET": str(listener.fileno())}
    os.execvpe("unshare", ["unshare", "--map-root-user", "--net", sys.executable, "-P", *sys.argv], env)
