"""One serving process, from its socket to its last stream."""

import asyncio
import json
import multiprocessing
import os
import resource
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import uvicorn
import uvloop
from msgspec import Struct
from msgspec.structs import replace

from gateway.api.http.connection import connection_class
from gateway.config.schema import Config, ServerConfig
from gateway.fleet.fleet import Fleet
from gateway.fleet.memory import settle_memory
from gateway.server.app import App
from gateway.server.board import Board
from gateway.server.config_file import ConfigFile
from gateway.server.credentials import follow_certificate
from gateway.server.reloading import Reloader, show_restart_needed
from gateway.server.snapshot import WITHOUT_FILE, Watcher
from gateway.telemetry.lines import LineWriter
from gateway.telemetry.logs import configure_logging, libraries_in_the_log, log, log_writer
from gateway.types.errors import NothingVerifiedError, SetupError
from gateway.verify.report import failures

HURRY = signal.SIGUSR1  # from the parent of several workers
LEAVE = signal.SIGUSR2  # a stop is near, so clients should take their connections elsewhere
_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 75  # longer than the 60 of common load balancers, so that they close first
_CLOSE = (b"connection", b"close")
_READY = """
Ready: {url}/v1    In a browser: {url}/ui

from openai import OpenAI

client = OpenAI(base_url="{url}/v1", api_key="{key}")
reply = client.chat.completions.create(
    model={model},
    messages=[{{"role": "user", "content": "What is the capital of France?"}}],
)
print(reply.choices[0].message.content)
"""


class Worker(Struct, frozen=True):
    number: int
    shared_folder: Path


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would close the port at once, and /readyz must answer while streams finish."""
        yield

    def stop_keeping_connections(self) -> None:
        """uvicorn adds these headers to every reply, from its next second on."""
        if _CLOSE not in self.config.encoded_headers:
            self.config.encoded_headers.append(_CLOSE)

    def close_kept_connections(self) -> None:
        """Those that no reply has told to leave. A busy one is closed when its reply ends."""
        if _CLOSE in self.config.encoded_headers:
            for connection in list(self.server_state.connections):
                connection.shutdown()


def listen(config: ServerConfig) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        listener = socket.create_server(
            (config.host, config.port), family=family, backlog=_BACKLOG, dualstack_ipv6=config.host == "::"
        )
    except OSError as error:
        problem = (error.strerror or str(error)).partition(" (while")[0]
        raise SetupError(
            f"Cannot listen on {config.host}:{config.port}: {problem}. Try another --port or --host"
        ) from None
    if sys.platform == "linux":  # closing waits for what is unsent, which a stalled client never takes
        listener.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(2000 * config.client_timeout_seconds) + 5000
        )
    log.info("listening", url=_url_of(listener, config))
    return listener


def serve(
    config: Config,
    file: ConfigFile | None,
    watcher: Watcher | None,
    listener: socket.socket,
    worker: Worker | None = None,
) -> None:
    configure_logging()
    try:
        with libraries_in_the_log():
            uvloop.run(_serve(config, file, watcher, listener, worker))
    finally:
        # An engine that was still starting has no handle by which to shut it down.
        for child in multiprocessing.active_children():
            child.terminate()
            child.join(5)
            child.kill()
        log_writer().flush()  # before an error is printed


async def _serve(
    config: Config, file: ConfigFile | None, watcher: Watcher | None, listener: socket.socket, worker: Worker | None
) -> None:
    source = Board(worker.shared_folder) if worker and file else watcher
    applied = source.applied() if isinstance(source, Board) else source.newest if source else WITHOUT_FILE
    app = App(config, applied.grants, worker.shared_folder if worker else None)
    if file and applied.number:  # this worker replaces one that died after a reload
        file = replace(file, content=applied.content)
        config = file.load_for(config.server)
        app.use(config, applied.grants)
        show_restart_needed(app, file.load())
    reloader = Reloader(file, app, source, applied) if file and source else None
    tls = app.certificate.context if app.certificate else None
    stop, hurry, reload = _signals(is_worker=worker is not None)
    options = uvicorn.Config(
        app.api,
        http=connection_class(config.server.client_timeout_seconds, _raise_open_files_limit(), tls),
        interface="asgi3",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="critical",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=2,
    )
    http, is_loaded, url = _Uvicorn(options), asyncio.Event(), _url_of(listener, config.server)
    asyncio.get_running_loop().add_signal_handler(LEAVE, http.stop_keeping_connections)

    async def accept() -> None:
        if worker:  # it must not take requests from the others only to refuse them
            await is_loaded.wait()
        await http.serve([listener])

    async def operate() -> None:
        has_started = is_loaded if worker else asyncio.Event()  # a worker judges a reload for all, by its replicas
        async with asyncio.TaskGroup() as tasks:
            if reloader:
                tasks.create_task(reloader.follow(reload, has_started))
            if app.certificate:
                tasks.create_task(follow_certificate(app.certificate, app.metrics))
            tasks.create_task(app.frontend.drop_stalled_clients())
            await app.fleet.start(config.models, config.aliases, applied.number)
            if not worker:
                has_started.set()
            await _announce(app, url, is_loaded, not (worker and worker.number))

    accepting, operating, stopping = map(asyncio.create_task, (accept(), operate(), stop.wait()))
    try:
        await asyncio.wait([accepting, operating, stopping], return_when=asyncio.FIRST_COMPLETED)
        if operating.done():
            error = operating.exception()
            assert error is not None
            raise error.exceptions[0] if isinstance(error, ExceptionGroup) else error
        http.close_kept_connections()
        await app.frontend.drain(hurry)
    finally:
        operating.cancel()
        http.should_exit = True
        is_loaded.set()
        await accepting
        await app.close()


def _signals(*, is_worker: bool) -> tuple[asyncio.Event, asyncio.Event, asyncio.Event]:
    """The first SIGTERM or Ctrl-C drains, a second ends the open streams, and SIGHUP reloads."""
    loop = asyncio.get_running_loop()
    stop, hurry, reload = asyncio.Event(), asyncio.Event(), asyncio.Event()
    if is_worker:  # a terminal or systemd signals it as well as its parent does, so only the parent can count
        loop.add_signal_handler(signal.SIGTERM, stop.set)
        loop.add_signal_handler(HURRY, hurry.set)
    else:
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, lambda: (hurry if stop.is_set() else stop).set())
    loop.add_signal_handler(signal.SIGHUP, reload.set)
    if is_worker and (parent := multiprocessing.parent_process()):

        def on_orphaned() -> None:
            loop.remove_reader(parent.sentinel)
            stop.set()

        loop.add_reader(parent.sentinel, on_orphaned)
    return stop, hurry, reload


async def _announce(app: App, url: str, is_loaded: asyncio.Event, with_example: bool) -> None:
    fleet = app.fleet
    verdicts = asyncio.create_task(fleet.first_verdicts())
    # One slow replica must not hold up the word that others are ready.
    while not verdicts.done() and not fleet.is_ready:
        await asyncio.wait([verdicts], timeout=0.05)
    await asyncio.wait([verdicts], timeout=1)
    is_loaded.set()
    if not fleet.is_ready:
        _exit_if_nothing_can_recover(fleet)
        details = f"`gateway verify` with the same options, or {url}/ui#fleet"
        log.warning("not_ready", problem="no replica is verified yet; they are tried again and again", see=details)
    while not fleet.is_ready:
        await asyncio.sleep(0.1)
    settle_memory()
    if with_example and (os.isatty(1) or os.isatty(2)):  # a container's log takes both, and holds only JSON
        name = [*(name for name, model in fleet.models.items() if model.scheduler.ready), *fleet.hosted][0]
        example = _READY.format(url=url, model=json.dumps(name), key="YOUR_KEY" if app.config.keys else "unused")
        LineWriter(1).write(example.encode())
    log.info("ready", url=url)


def _raise_open_files_limit() -> int:
    """Gives the limit that then holds."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS names a hard limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def _exit_if_nothing_can_recover(fleet: Fleet) -> None:
    """A remote backend may come up, and a drain may end. Files and in-process engines stay as they are."""
    groups = [group for model in fleet.models.values() for group in model.groups.values()]
    if any(group.config.drain or not group.config.in_process for group in groups):
        return
    problems = [f"{name}: {f.check}: {f.summary}" for name, m in fleet.models.items() for f in failures(m.findings)]
    replicas = [replica for group in groups for replica in group.replicas]
    problems += [f"{replica.name}: {replica.status.problem}" for replica in replicas]
    message = "\n  ".join(["No model can be served.", *problems])
    if any(replica.state == "down" for replica in replicas):
        raise SetupError(message)
    raise NothingVerifiedError(f"{message}\n  `gateway verify` shows each cause and its fix.")


def _url_of(listener: socket.socket, config: ServerConfig) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    scheme = "https" if config.tls else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
