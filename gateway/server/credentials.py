"""Files that hold keys and certificates. They are followed apart from the configuration, which may stand refused."""

import asyncio
from collections.abc import Callable, Iterable
from pathlib import Path

from gateway.access.keys import Keyring
from gateway.backends.http import client_context
from gateway.config.schema import Config
from gateway.server.tls import Certificate
from gateway.telemetry.logs import log
from gateway.telemetry.metrics import Metrics
from gateway.types.errors import SetupError

Files = tuple[str, ...]
# For files that belong together, what puts their new content to use or raises a SetupError.
Readers = dict[Files, Callable[[], None]]
_Content = list[bytes | None]
_POLL_SECONDS = 0.25


def check_credentials(config: Config) -> None:
    Keyring.read(config.keys)
    check_ca_files(config)
    if config.server.tls:
        Certificate(config.server.tls)


def check_ca_files(config: Config) -> None:
    for path in {backend.ca_file for model in config.models for backend in model.backends if backend.ca_file}:
        client_context(path)


async def follow_credentials(current_readers: Callable[[], Readers], metrics: Metrics) -> None:
    seen: dict[Files, _Content] = {}
    in_use: dict[Files, _Content] = {}
    problems: dict[Files, str] = {}
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        readers = current_readers()
        before, seen = seen, await asyncio.to_thread(_contents, readers) if readers else {}
        in_use = {files: content for files, content in in_use.items() if files in readers}
        problems = {files: problem for files, problem in problems.items() if files in readers}
        for files, content in seen.items():
            # A file may be half written, so a change must stand for two looks.
            if content != before.get(files) or (content == in_use.get(files) and files not in problems):
                continue
            try:
                readers[files]()
            except SetupError as error:
                if problems.get(files) != str(error):
                    log.error("reload_refused", problem=str(error))
                    metrics.reloads.labels("refused").inc()
                problems[files] = str(error)
                continue
            if problems.pop(files, None) or files in in_use:
                log.info("reloaded", file=files[0])
                metrics.reloads.labels("applied").inc()
            in_use[files] = content
        metrics.show_refused("credentials", is_refused=bool(problems))


def _contents(groups: Iterable[Files]) -> dict[Files, _Content]:
    return {files: [_content(path) for path in files] for files in groups}


def _content(path: str) -> bytes | None:
    try:
        return Path(path).read_bytes()
    except OSError:
        return None
