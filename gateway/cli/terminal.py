"""Prints untrusted text with its invisible characters and terminal escapes spelt out."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from typing import cast

import structlog
from rich.console import Console

from gateway.telemetry.visible import visible as visible


def new_console() -> Console:
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")  # for a locale that is not UTF-8
    return Console(markup=False, emoji=False, highlight=False)


@contextmanager
def engines_kept_quiet() -> Iterator[None]:
    """Engines print from native code and from child processes, which replacing `sys.stdout` would not redirect."""
    # The report says all that the supervisors would log.
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL))
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
