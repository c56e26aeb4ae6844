"""Files that hold certificates. The listener's are followed apart from the configuration, which may stand refused."""

import asyncio
from pathlib import Path

from gateway.backends.http import client_context
from gateway.config.schema import Config
from gateway.server.snapshot import LOOK_SECONDS
from gateway.server.tls import Certificate
from gateway.telemetry.logs import log
from gateway.telemetry.metrics import Metrics
from gateway.types.errors import SetupError


def check_credentials(config: Config) -> None:
    check_ca_files(config)
    if config.server.tls:
        Certificate(config.server.tls)


def check_ca_files(config: Config) -> None:
    for path in {backend.ca_file for model in config.models for backend in model.backends if backend.ca_file}:
        client_context(path)


async def follow_certificate(certificate: Certificate, metrics: Metrics) -> None:
    seen = in_use = problem = None
    while True:
        await asyncio.sleep(LOOK_SECONDS)
        before, seen = seen, await asyncio.to_thread(lambda: list(map(_content, certificate.files)))
        # A file may be half written, so a change must stand for two looks.
        if seen != before or (seen == in_use and not problem):
            continue
        try:
            certificate.reread()
        except SetupError as error:
            if problem != str(error):
                log.error("reload_refused", problem=(problem := str(error)))
                metrics.reloads.labels("refused").inc()
        else:
            if problem or in_use:
                log.info("reloaded", file=certificate.files[0])
                metrics.reloads.labels("applied").inc()
            in_use, problem = seen, None
        metrics.show_refused("certificate", is_refused=bool(problem))


def _content(path: str) -> bytes | None:
    try:
        return Path(path).read_bytes()
    except OSError:
        return None
