"""Follows the snapshots. What one takes away goes at once, and what it adds comes when it is verified."""

import asyncio
import hashlib
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from gateway.config.schema import Config
from gateway.server.app import App
from gateway.server.board import Board
from gateway.server.config_file import ConfigFile
from gateway.server.credentials import check_ca_files
from gateway.server.snapshot import LOOK_SECONDS, Snapshot, Watcher
from gateway.telemetry.logs import log, log_internal_error
from gateway.types.errors import SetupError

_BOARD_SECONDS = 0.1


class Reloader:
    """A lone process has the `Watcher` itself. A worker reads the `Board`, where its parent posts each snapshot."""

    def __init__(self, file: ConfigFile, app: App, source: Watcher | Board, applied: Snapshot) -> None:
        self._file, self._app, self._source = file, app, source
        self._board = source if isinstance(source, Board) else None
        self._applied = self._newest = self._tried = applied
        self._reloading: asyncio.Task[None] | None = None
        self._show(applied, None)
        if self._board:
            self._see(self._board.newest())

    async def follow(self, asked: asyncio.Event, has_started: asyncio.Event) -> None:
        async with asyncio.TaskGroup() as reloads:
            while True:
                with suppress(OSError):  # such as a lack of open files, which passes
                    self._see(await self._look(asked))
                    if has_started.is_set() and (due := self._due()):
                        self._reloading = reloads.create_task(self._reload(due))

    async def _look(self, asked: asyncio.Event) -> Snapshot:
        if isinstance(self._source, Board):
            await asyncio.sleep(_BOARD_SECONDS)
            return self._source.newest()
        with suppress(TimeoutError):
            async with asyncio.timeout(LOOK_SECONDS):
                await asked.wait()
        is_asked = asked.is_set()
        asked.clear()
        await asyncio.to_thread(self._source.look, is_asked=is_asked)
        return self._source.newest

    def _see(self, snapshot: Snapshot) -> None:
        if snapshot.number > self._newest.number:
            self._newest = snapshot
            self._app.restrict_to(snapshot.grants)
            if self._reloading:
                self._reloading.cancel()

    def _due(self) -> Snapshot | None:
        if self._reloading and not self._reloading.done():
            return None
        if self._tried.number < self._newest.number:
            return self._newest
        # Another worker may have applied a snapshot just before a newer one, which was refused, cut it short here.
        agreed = self._board.applied() if self._board else self._applied
        return agreed if self._applied.number < agreed.number < self._newest.number else None

    async def _reload(self, snapshot: Snapshot) -> None:
        problem = None
        try:
            config = await self._apply(snapshot)
            log.info("reloaded", models=len(config.models), keys=len(config.keys))
        except SetupError as error:
            problem = str(error)
            log.error("reload_refused", problem=problem)
        except Exception as error:  # the next file must still be read
            problem = "an internal error, which is in the log"
            log_internal_error(error)
        if snapshot is self._newest:
            self._tried = snapshot
            self._app.metrics.count_reload(applied=problem is None)
            self._show(snapshot, problem)
        else:
            self._applied = snapshot  # it is caught up with once, whatever came of it

    def _show(self, snapshot: Snapshot, problem: str | None) -> None:
        self._app.frontend.config_file = {"sha256": hashlib.sha256(snapshot.content).hexdigest(), "problem": problem}

    async def _apply(self, snapshot: Snapshot) -> Config:
        file, app = replace(self._file, content=snapshot.content), self._app
        try:
            if snapshot.problem and not snapshot.content:
                raise SetupError(snapshot.problem)
            as_written, config = file.load(), file.load_for(app.config.server)
            if snapshot.problem:
                raise SetupError(snapshot.problem)
            check_ca_files(config)
            await app.fleet.reload(config.models, config.aliases, snapshot.number, partial(self._agree, snapshot))
        except SetupError as error:
            self._agree(snapshot, str(error))
            raise
        self._applied = snapshot
        app.use(config, snapshot.grants)
        show_restart_needed(app, as_written)
        return config

    def _agree(self, snapshot: Snapshot, problem: str | None) -> str | None:
        """The first worker to judge a snapshot does so for all."""
        if self._board is None:
            return problem
        if (verdict := self._board.once(f"verdict {snapshot.number}", lambda: problem)) is None:
            self._board.post_applied(snapshot)
        return verdict


def show_restart_needed(app: App, config: Config) -> None:
    running, wanted = _fixed_settings(app.config), _fixed_settings(config)
    if changed := [f"`{name}`" for name in running if running[name] != wanted[name]]:
        log.warning("restart_needed", problem=f"a restart is needed for the changes to {', '.join(changed)}")
    app.metrics.show_refused("restart", is_refused=bool(changed))


def _fixed_settings(config: Config) -> dict[str, object]:
    return {
        "server": replace(config.server, allow_anonymous=False),
        "responses": replace(config.responses, store=False),
        "turns": replace(config.turns, keep=False),
        "capture": replace(config.capture, share=0),
        "redis_url": config.redis_url,
        "quota_file": config.quota_file,
    }
