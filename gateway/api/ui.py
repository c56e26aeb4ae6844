"""/ui: static files that use the public routes, with the user's own key."""

from pathlib import Path

from litestar import Router
from litestar.static_files import create_static_files_router


def ui_routes() -> Router:
    return create_static_files_router("/ui", [Path(__file__).parent / "page"], html_mode=True)
