"""The addresses behind a DNS name, such as a headless Service's pods."""

import asyncio
import socket

from yarl import URL

_NO_SUCH_NAME = (socket.EAI_NONAME, getattr(socket, "EAI_NODATA", socket.EAI_NONAME))


async def resolve(url: str) -> set[str] | None:
    """One URL an address. None if DNS did not answer, which says nothing of the replicas."""
    parsed = URL(url)
    try:
        records = await asyncio.get_running_loop().getaddrinfo(parsed.host, parsed.port, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        return set() if error.errno in _NO_SUCH_NAME else None
    except OSError:  # this process is out of files
        return None
    # A pod with two families of address is still one pod.
    family = min(record[0] for record in records)
    return {str(parsed.with_host(str(record[4][0]))) for record in records if record[0] == family}
