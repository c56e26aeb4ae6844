"""Runs the gateway of the current folder, and counts its Python calls: `count_calls.py FILE ARGUMENTS...`.

Each SIGRTMIN adds the count so far to FILE. A coroutine that resumes counts as a call.
"""

import itertools
import os
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


def main() -> None:
    path, calls = sys.argv.pop(1), itertools.count()

    def count(_frame: object, event: str, _argument: object) -> None:
        if event == "call":
            next(calls)

    def counted(work: Callable[..., object], *arguments: object) -> object:
        sys.setprofile(count)
        return work(*arguments)

    def report(*_: object) -> None:
        if sys.getprofile() is None:  # not from the start, which would take many times as long
            sys.setprofile(count)
            submit = ThreadPoolExecutor.submit  # a thread that runs already can only turn counting on by itself
            ThreadPoolExecutor.submit = lambda pool, *work: submit(pool, counted, *work)
        with open(path, "a") as file:
            print(next(calls), file=file)

    signal.signal(signal.SIGRTMIN, report)
    sys.path[0] = os.getcwd()
    from gateway.cli import main as gateway_main

    gateway_main()


if __name__ == "__main__":
    main()
