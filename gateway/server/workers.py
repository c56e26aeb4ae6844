"""Several serving processes on one socket, with a private folder for their metrics, limits and responses."""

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
from gateway.server.board import Board
from gateway.server.config_file import ConfigFile
from gateway.server.process import HURRY, LEAVE, Worker, serve
from gateway.server.snapshot import LOOK_SECONDS, Watcher
from gateway.telemetry.logs import log
from gateway.telemetry.visible import error_text
from gateway.types.errors import SetupError

_RESTART_SECONDS = 1


def run_workers(config: Config, file: ConfigFile | None, watcher: Watcher | None, listener: socket.socket) -> int:
    """Replaces a worker that dies. One of the first that cannot start ends them all, with its exit status."""
    running: dict[int, BaseProcess] = {}
    replaced: set[int] = set()
    due: dict[int, float] = {}  # when each dead worker is replaced
    is_asked = False
    status: int | None = None

    def forward(number: int, _frame: object = None) -> None:
        nonlocal status, is_asked
        if number == signal.SIGHUP:
            is_asked = True
            return
        if number != LEAVE:
            number, status = signal.SIGTERM if status is None else HURRY, status or 0
        for process in running.values():
            if process.pid and process.exitcode is None:
                os.kill(process.pid, number)

    with tempfile.TemporaryDirectory(prefix="gateway-") as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        board = Board(Path(folder))
        if watcher:
            board.post_newest(watcher.newest)
            board.post_applied(watcher.newest)

        def start(number: int) -> None:
            arguments = (config, file, listener, Worker(number, Path(folder)))
            running[number] = multiprocessing.get_context("spawn").Process(target=_work, args=arguments)
            # An ignored signal stays ignored in the child, until it has handlers of its own.
            for ignored in (signal.SIGHUP, signal.SIGINT, LEAVE):
                signal.signal(ignored, signal.SIG_IGN)
            running[number].start()
            for handled in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, LEAVE):
                signal.signal(handled, forward)

        for number in range(config.server.workers):
            start(number)
        while running or (due and status is None):
            wait([process.sentinel for process in running.values()], LOOK_SECONDS)
            if was_asked := is_asked:
                is_asked = False
            if watcher and watcher.look(is_asked=was_asked):
                board.post_newest(watcher.newest)
            for number, code in [(n, p.exitcode) for n, p in running.items() if p.exitcode is not None]:
                mark_process_dead(running.pop(number).pid)  # type: ignore[no-untyped-call]
                if status is None and code > 0 and number not in replaced:
                    forward(signal.SIGTERM)
                    status = code
                elif status is None:
                    log.error("worker_died", worker=number, exit_code=code)
                    replaced.add(number)
                    due[number] = time.monotonic() + _RESTART_SECONDS
            for number in [n for n, when in due.items() if when < time.monotonic() and status is None]:
                del due[number]
                start(number)
    return status or 0


def _work(config: Config, file: ConfigFile | None, listener: socket.socket, worker: Worker) -> None:
    try:
        serve(config, file, None, listener, worker)
    except SetupError as error:
        print(error_text(error), file=sys.stderr)
        sys.exit(error.exit_status)
