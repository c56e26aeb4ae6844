"""Several serving processes on one socket, which share their metrics and limits through a private folder."""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from prometheus_client.multiprocess import mark_process_dead

from gateway.config.schema import Config
from gateway.errors import SetupError
from gateway.reloading import ConfigFile
from gateway.server import Worker, serve
from gateway.telemetry.logs import log


def run_workers(config: Config, file: ConfigFile | None, listener: socket.socket) -> int:
    """Replaces a worker that was killed. One that ends by itself ends them all, with its exit status."""
    running: dict[int, BaseProcess] = {}
    status: int | None = None

    def forward(number: int, _frame: object = None) -> None:
        nonlocal status
        if number != signal.SIGHUP:
            number, status = signal.SIGTERM, status or 0
        for process in running.values():
            if process.pid and process.exitcode is None:
                os.kill(process.pid, number)

    with tempfile.TemporaryDirectory(prefix="gateway-") as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder

        def start(number: int, is_replacement: bool) -> None:
            arguments = (config, file, listener, Worker(number, Path(folder)), is_replacement)
            running[number] = multiprocessing.get_context("spawn").Process(target=_work, args=arguments)
            # An ignored signal stays ignored in the child, until it has handlers of its own.
            for ignored in (signal.SIGHUP, signal.SIGINT):
                signal.signal(ignored, signal.SIG_IGN)
            running[number].start()
            for handled in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
                signal.signal(handled, forward)

        for number in range(config.server.workers):
            start(number, False)
        while running:
            wait([process.sentinel for process in running.values()])
            for number, code in [(n, p.exitcode) for n, p in running.items() if p.exitcode is not None]:
                mark_process_dead(running.pop(number).pid)  # type: ignore[no-untyped-call]
                if status is None and code > 0:
                    status = code
                    forward(signal.SIGTERM)
                elif status is None:
                    log.error("worker_died", worker=number, exit_code=code)
                    time.sleep(0.5)
                    if status is None:
                        start(number, True)
    return status or 0


def _work(config: Config, file: ConfigFile | None, listener: socket.socket, worker: Worker, reread: bool) -> None:
    try:
        # A replacement must not bring back keys that a reload has revoked.
        serve(file.load_for(config.server) if file and reread else config, file, listener, worker)
    except SetupError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
