"""Appends a line to a file when SIGTERM ends this process, so that an interruption does not look like a crash.

A handler in Python would never run in a rank that waits in a collective, so that rank would not end.
faulthandler writes from C, and then lets the signal end the process. It writes the whole stack, with
absolute paths, so its text goes through `head`, which passes on only the heading.
"""

import faulthandler
import os
import signal
import subprocess
import threading
from pathlib import Path

_HEADING = "Stack (most recent call first):\n"
# A scheduler sends its signal to every process of the job.
_PASS_HEADING = f"trap '' TERM INT HUP; exec head -c {len(_HEADING)}"

_noting: list[subprocess.Popen[bytes]] = []


def note_in(file: Path) -> None:
    stop_noting()
    if hasattr(faulthandler, "register") and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        with open(file, "ab") as sign:
            head = subprocess.Popen(
                _PASS_HEADING,
                shell=True,
                stdin=subprocess.PIPE,
                stdout=sign,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        assert head.stdin
        _noting.append(head)
        faulthandler.register(signal.SIGTERM, head.stdin, all_threads=False, chain=True)


def stop_noting() -> None:
    if not _noting:
        return
    handler = signal.getsignal(signal.SIGTERM)
    faulthandler.unregister(signal.SIGTERM)
    with _noting.pop() as head:
        head.kill()  # does nothing in a fork, which is not its parent
    if handler not in (signal.SIG_DFL, None) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # `unregister` has removed the program's own handler


if hasattr(os, "register_at_fork"):  # a DataLoader worker that ends must not write to the rank's file
    os.register_at_fork(after_in_child=stop_noting)
