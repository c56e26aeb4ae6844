"""A server process on loopback, and what it costs."""

import asyncio
import ipaddress
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
import psutil

ROOT = Path(__file__).parents[1]
TOOLS = ROOT / ".tools" / "bench"
_ports_given: set[int] = set()


class BenchError(Exception):
    """The run is void: a server did not start, or a reply was wrong."""


def free_port() -> int:
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port: int = probe.getsockname()[1]
        if port not in _ports_given:  # one given earlier may not be bound yet
            _ports_given.add(port)
            return port


class Server:
    def __init__(self, name: str, process: subprocess.Popen[bytes], port: int, log: Path) -> None:
        self.name = name
        self.pid = process.pid
        self.url = f"http://127.0.0.1:{port}"
        self.ready_seconds = 0.0
        self._process = process
        self.log = log
        self._started = time.monotonic()

    async def wait_until(self, attempt: Callable[[], Awaitable[object]], seconds: float = 180) -> None:
        """Until `attempt` raises nothing."""
        while True:
            try:
                await attempt()
            except (aiohttp.ClientError, BenchError) as error:
                if self._process.poll() is not None or time.monotonic() - self._started > seconds:
                    log = self.log.read_text(errors="replace")[-3000:]
                    raise BenchError(f"{self.name} did not start: {error}\n{log}") from None
                await asyncio.sleep(0.02)
            else:
                self.ready_seconds = time.monotonic() - self._started
                return

    def tree(self) -> list[psutil.Process]:
        root = psutil.Process(self.pid)
        return [root, *root.children(recursive=True)]

    def cpu_seconds(self) -> float:
        """User and system time, of all threads of all processes."""
        return sum(cpu_seconds(process.pid) for process in self.tree())

    def megabytes(self) -> float:
        return float(sum(process.memory_info().rss for process in self.tree()) / 1e6)

    def require_loopback(self) -> None:
        for process in self.tree():
            for connection in process.net_connections("tcp"):
                if not ipaddress.ip_address(connection.laddr.ip).is_loopback:
                    raise BenchError(f"{self.name} has a socket on {connection.laddr.ip}, beyond loopback")


def cpu_seconds(pid: int) -> float:
    if sys.platform == "linux":
        # The clock that clock_getcpuclockid(3) names. /proc counts in steps of 10 ms, too coarse for a round.
        return time.clock_gettime(~pid << 3 | 2)
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system


@contextmanager
def running(
    name: str, command: Sequence[object], port: int, env: Mapping[str, str] | None = None, folder: Path = ROOT
) -> Iterator[Server]:
    """Output goes to a file, so each server pays for writing its log."""
    with tempfile.NamedTemporaryFile(prefix=f"bench-{name}-", suffix=".log") as log:
        process = subprocess.Popen(
            [str(part) for part in command], stdout=log, stderr=log, cwd=folder, env=env, start_new_session=True
        )
        try:
            yield Server(name, process, port, Path(log.name))
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextmanager
def profiled(server: Server, path: Path) -> Iterator[None]:
    """A flame graph if the name ends in .svg, and otherwise collapsed stacks."""
    program = Path(sys.executable).with_name("py-spy")
    if not program.exists():
        raise BenchError(f"profiling needs py-spy: {sys.executable} -m pip install py-spy")
    form = "flamegraph" if path.suffix == ".svg" else "raw"
    options = ["--pid", str(server.pid), "--output", str(path), "--format", form, "--rate", "400", "--nonblocking"]
    with subprocess.Popen([str(program), "record", *options], stdout=subprocess.DEVNULL) as profiler:
        try:
            yield
        finally:
            profiler.send_signal(signal.SIGINT)
