"""Prints the given index of torch's CPU builds, if this machine should use it. `make` runs this before any install."""

import shutil
import sys
import threading
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from urllib.request import Request, urlopen

_PATIENCE_SECONDS = 5


def has_gpu() -> bool:
    return bool(shutil.which("nvidia-smi")) or Path("/dev/nvidiactl").exists()


def has_cpu_builds(index: str) -> bool:
    """pip would try an index that does not answer again and again, for each package."""
    pages: list[bytes] = []

    def ask() -> None:
        with (
            suppress(OSError, HTTPException),
            urlopen(Request(f"{index}/torch/", headers={"user-agent": "pip"})) as page,
        ):
            pages.append(page.read())

    asking = threading.Thread(target=ask, daemon=True)  # a socket's timeout would not cover looking up the name
    asking.start()
    asking.join(_PATIENCE_SECONDS)
    return any(b"+cpu" in page for page in pages)


if __name__ == "__main__" and sys.platform == "linux" and not has_gpu():
    if has_cpu_builds(sys.argv[1]):
        print(sys.argv[1])
    else:
        print(f"{sys.argv[1]} cannot be reached, so torch comes from PyPI, with its CUDA libraries.", file=sys.stderr)
