"""Prints untrusted text with its invisible characters and terminal escapes spelt out."""

import sys
from io import TextIOWrapper
from typing import cast

from rich.console import Console

from gateway.telemetry.visible import visible as visible


def new_console() -> Console:
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")  # for a locale that is not UTF-8
    return Console(markup=False, emoji=False, highlight=False)
