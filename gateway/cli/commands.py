"""The `gateway` command. Each command imports what it needs, so that `check` and `--help` answer at once."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from gateway.backends import DEFAULT_KIND, KINDS, backend_class
from gateway.backends.gpus import fastest_kind, require_room_on_gpus
from gateway.config.load import parse, read_config, with_paths_from
from gateway.config.schema import DEFAULT_MODEL, Config, ModelConfig
from gateway.server.config_file import ConfigFile, config_from, load_config
from gateway.telemetry.visible import error_text, visible
from gateway.types.errors import ApiError, SetupError

F = TypeVar("F", bound=Callable[..., Any])
_FILE, _POSITIVE = click.Path(path_type=Path), click.IntRange(1)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (SetupError, ApiError) as error:
            click.echo(error_text(error), err=True)
            sys.exit(error.exit_status if isinstance(error, SetupError) else 2)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="verbatim-gateway")
def main() -> None:
    """An OpenAI-compatible inference gateway that verifies every token it sends."""


def _model_options(command: F) -> F:
    for option in (
        click.option("--chat-template", metavar="FILE", help="A Jinja file, or chatml. Default: the model's own."),
        click.option("--tokenizer", metavar="ID", help="A Hub id or folder. Default: the model's own."),
        click.option("--model", metavar="ID", help="A Hub id or folder; with --config, the name of a model in it."),
        click.option("--config", "path", type=_FILE, metavar="FILE", help="A configuration file."),
    ):
        command = option(command)
    return command


def _backend_options(command: F) -> F:
    command = click.option("--url", help="The root address of a remote backend.")(command)
    return click.option("--backend", type=click.Choice(list(KINDS)), help="Its engine.")(command)


@main.command()
@_model_options
@_backend_options
@click.option("--host", help="Default: 127.0.0.1.")
@click.option("--port", type=int, help="Default: 8000.")
def serve(path: Path | None, host: str | None, port: int | None, **flags: str | None) -> None:
    """Serve the models of a file, or one model.

    --model runs on vLLM if that is installed and there is a GPU, and else on the embedded engine.
    With neither, it serves SmolLM2-135M-Instruct on the embedded engine.
    """
    from gateway.access.redis import require_usable_redis
    from gateway.server import process
    from gateway.server.credentials import check_credentials
    from gateway.server.snapshot import Watcher
    from gateway.telemetry.logs import configure_logging, log

    address = {name: value for name, value in (("host", host), ("port", port)) if value is not None}
    file = watcher = None
    kind = fastest_kind() if flags["model"] and not flags["backend"] else DEFAULT_KIND
    if path:
        _refuse_beside_file(flags)
        file = ConfigFile(path, read_config(path), address)
        config = file.load()
        watcher = Watcher(file, config)
    else:
        config = config_from({"server": address, "models": [_model_entry(flags, kind)]}, Path.cwd())
    check_credentials(config)
    configure_logging()
    if kind != DEFAULT_KIND:
        log.info("engine_chosen", backend=kind, reason="it is installed, and there is a GPU; --backend names another")
    if config.redis_url:
        require_usable_redis(config.redis_url)
    listener = process.listen(config.server)
    if config.server.workers > 1:
        from gateway.server.workers import run_workers

        sys.exit(run_workers(config, file, watcher, listener))
    process.serve(config, file, watcher, listener)


@main.command()
@_model_options
@_backend_options
@click.option("--pins", metavar="FILE", help="Pinned ids to check or write, for --model.")
@click.option("--write-pins", is_flag=True, help="Pin the ids that the tokenizer gives today.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def verify(path: Path | None, as_json: bool, write_pins: bool, **flags: str | None) -> None:
    """Check that models get the right tokens.

    With --model alone, it checks the files only. Exit status: 0 passed, perhaps with warnings; 1 a check failed;
    2 could not run.
    """
    from gateway.cli.verify import run_verify

    sys.exit(run_verify(_chosen_models(path, flags), as_json=as_json, write_pins=write_pins))


@main.command()
@click.option("--config", "path", type=_FILE, metavar="FILE", required=True, help="A configuration file.")
def check(path: Path) -> None:
    """Validate a configuration file, without loading a model."""
    from gateway.server.credentials import check_credentials
    from gateway.server.snapshot import Watcher

    file = ConfigFile(path, read_config(path), {})
    config = file.load()
    Watcher(file, config)  # reads the keys
    check_credentials(config)
    require_room_on_gpus(config)
    backends = sum(len(model.backends) for model in config.models)
    counts = ((len(config.models), "model"), (backends, "backend"), (len(config.keys), "key"))
    click.echo(f"{visible(str(path))} is valid: {', '.join(f'{n} {what}' + 's' * (n != 1) for n, what in counts)}")


@main.command()
@click.argument("text", required=False)
@_model_options
@click.option("--system", help="A system message to go before TEXT.")
@click.option("--messages", type=_FILE, metavar="FILE", help="A JSON list of messages, or a chat request.")
@click.option("--server", metavar="URL", help="Ask this running gateway, with the key in $GATEWAY_API_KEY.")
@click.option("--capture", type=_FILE, metavar="FOLDER", help="Show the captured request whose id is TEXT.")
def tokens(
    text: str | None,
    capture: Path | None,
    path: Path | None,
    system: str | None,
    messages: Path | None,
    server: str | None,
    **flags: str | None,
) -> None:
    """Show the tokens that a model gets for a user's TEXT, or for a conversation."""
    from gateway.cli.tokens import request_fields, show_captured, show_served_tokens, show_tokens

    if capture:
        if not text or any((path, system, messages, server, *flags.values())):
            raise SetupError("--capture takes a folder, then a request's id, and nothing else")
        show_captured(capture, text)
        return
    fields, name = request_fields(text, system, messages), flags.pop("model") if path or server else None
    if server:
        if path or any(flags.values()):
            raise SetupError("--server takes only --model, since that gateway has its own configuration")
        show_served_tokens(server, os.environ.get("GATEWAY_API_KEY"), name, fields)
        return
    if path:
        _refuse_beside_file(flags)
    config = load_config(path) if path else Config(models=tuple(_chosen_models(None, flags)))
    show_tokens(config, name, fields)


@main.command()
@click.argument("file", type=_FILE)
@click.argument("a")
@click.argument("b")
@click.option("--config", "path", type=_FILE, metavar="FILE", required=True, help="The file that has A and B.")
@click.option("--limit", type=_POSITIVE, default=200, show_default=True, help="Of more requests, take a sample.")
@click.option("--max-tokens", type=_POSITIVE, default=512, show_default=True, help="For a request with no limit.")
@click.option("--max-difference", type=click.FloatRange(0), default=0.1, show_default=True, help="In nats a token.")
@click.option("--concurrency", type=_POSITIVE, default=8, show_default=True, help="Requests at a time.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def compare(file: Path, a: str, b: str, path: Path, **options: Any) -> None:
    """Say whether A and B behave alike on the requests in FILE.

    Each is a model, an adapter, a backend or MODEL/BACKEND. FILE is a folder of captures, or is in OpenAI's batch
    format. Exit status: 0 alike; 1 different; 2 could not run; 3 undecided.
    """
    from gateway.cli.compare.command import Options, run_compare

    sys.exit(run_compare(file, load_config(path), (a, b), Options(**options)))


def _chosen_models(path: Path | None, flags: dict[str, str | None]) -> list[ModelConfig]:
    if path is None:
        return [with_paths_from(Path.cwd(), parse(_model_entry(flags, None), ModelConfig))]
    name = flags.pop("model")
    _refuse_beside_file(flags)
    models = load_config(path).models
    if not (chosen := [model for model in models if name in (None, model.name)]):
        raise SetupError(f"{path} has no model named {name}. It has: {', '.join(model.name for model in models)}")
    return chosen


def _refuse_beside_file(flags: dict[str, str | None]) -> None:
    if given := [name for name, value in flags.items() if value is not None]:
        raise SetupError(f"--{given[0].replace('_', '-')} cannot go with --config. Set it in the file")


def _model_entry(flags: dict[str, str | None], default_backend: str | None) -> dict[str, Any]:
    kind, url = flags.pop("backend", None), flags.pop("url", None)
    remote = [name for name in KINDS if "url" in backend_class(name).options] if kind or url else []
    if url and kind not in remote:
        raise SetupError(f"--url needs --backend, one of: {', '.join(remote)}")
    if kind in remote and not (url and flags["model"]):
        raise SetupError(f"--backend {kind} needs --url, and --model to name the model that it serves")
    kind, source = kind or default_backend, flags["model"] or DEFAULT_MODEL
    return flags | {"name": source, "model": source, "backends": [{"type": kind, "url": url}] if kind else []}
