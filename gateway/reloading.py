"""Follows the configuration file. A file that cannot be used changes nothing."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from gateway.app import App
from gateway.config.load import load_config
from gateway.config.schema import Config, ServerConfig
from gateway.errors import SetupError
from gateway.telemetry.logs import log, log_internal_error

_POLL_SECONDS = 0.5


class ConfigFile(Struct, frozen=True):
    path: Path
    flags: dict[str, Any]  # the keys of `server` that the command line sets

    def load(self) -> Config:
        return load_config(self.path, self.flags)

    def load_for(self, server: ServerConfig) -> Config:
        """With the `server` section in use, so that no file can leave an open host without keys."""
        return load_config(self.path, asdict(server))

    def content(self) -> bytes | None:
        with suppress(OSError):
            return self.path.read_bytes()
        return None


async def follow(file: ConfigFile, applied: bytes | None, app: App, asked: asyncio.Event) -> None:
    """By content, since Kubernetes swaps a link and editors replace the file."""
    seen = applied
    while True:
        with suppress(TimeoutError):
            await asyncio.wait_for(asked.wait(), _POLL_SECONDS)
        before, seen = seen, file.content()
        # A half-written file can be valid and lack its keys, so a change must stand for two looks.
        if asked.is_set() or applied != seen == before:
            asked.clear()
            applied = seen
            app.metrics.reloads.labels("applied" if await _reload(file, app) else "refused").inc()


async def _reload(file: ConfigFile, app: App) -> bool:
    try:
        config = file.load()
        if (config.server, config.redis_url) != (app.config.server, app.config.redis_url):
            log.warning("restart_needed", problem="`server` and `redis_url` keep their values until a restart")
            config = file.load_for(app.config.server)
        await app.reconfigure(config)
    except SetupError as error:
        log.error("reload_refused", problem=str(error))
        return False
    except Exception as error:  # the next file must still be read
        log_internal_error(error)
        return False
    log.info("reloaded", models=len(config.models), keys=len(config.keys))
    return True
