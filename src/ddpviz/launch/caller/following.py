"""Accepts a connection from each Python process that a program starts: on a socket file, or a named pipe."""

import os
import secrets
import sys
import sysconfig
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import Any

import psutil

from ddpviz.launch.caller.environment import put_first
from ddpviz.launch.protocol import ADDRESS_VARIABLE, FOLDER_VARIABLE, HOOK_VARIABLE, KEY_VARIABLE

_HOOK = str(Path(__file__).parents[1] / "rank" / "startup")


class Follower:
    def __init__(self, scratch: str) -> None:
        os.makedirs(scratch, mode=0o700, exist_ok=True)
        self._scratch, self._key = scratch, secrets.token_hex(16)
        is_windows = sys.platform == "win32"
        self._address = rf"\\.\pipe\{Path(scratch).name}" if is_windows else os.path.join(scratch, "calls")
        self._listener = Listener(self._address, backlog=64, authkey=self._key.encode())
        self._is_closed = False
        self._thread: threading.Thread | None = None

    def with_hook(self, variables: dict[str, str]) -> dict[str, str]:
        """Adds the variables that make each Python process connect as it imports torch."""
        # `python` and `torchrun` are to be those that ddpviz is installed for, activated or not.
        for folder in (sysconfig.get_path("scripts"), os.path.dirname(sys.executable)):
            if folder not in variables.get("PATH", "").split(os.pathsep)[:1]:
                variables = put_first(variables, "PATH", folder)
        return put_first(variables, "PYTHONPATH", _HOOK) | {
            HOOK_VARIABLE: _HOOK,
            FOLDER_VARIABLE: self._scratch,
            ADDRESS_VARIABLE: self._address,
            KEY_VARIABLE: self._key,
            "PYTHONUNBUFFERED": "1",  # or a process that is killed would take its output along
        }

    def start(self, on_call: Callable[[Any, int], None]) -> None:
        """`on_call` is given each connection, and the process id at its other end."""

        def accept() -> None:
            while not self._is_closed:
                with suppress(OSError, EOFError, AuthenticationError, psutil.Error):
                    channel = self._listener.accept()
                    on_call(channel, channel.recv())

        self._thread = threading.Thread(target=accept, name="ddpviz follower", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closed = True
        if self._thread:
            with suppress(OSError):
                Client(self._address).close()  # which ends the wait for a call
            self._thread.join(2)
        with suppress(OSError):
            self._listener.close()
