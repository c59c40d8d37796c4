"""Makes `mp.spawn` quick. Before a script runs, its process forks children that wait to be spawned.

They have loaded torch and have run nothing, so they are what a new interpreter would be seconds later.
"""

import multiprocessing.util
import os
import signal
import socket
import sys
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

from ddpviz.internals.patching import wrapped
from ddpviz.launch.protocol import receive

MOST_FILES = 200  # that one message can carry, with room to spare

_waiting: dict[int, socket.socket] = {}  # by process id
_parent = 0


def fork_ahead(count: int) -> str | None:
    """Returns None at once. In each child it returns once that is spawned, with the code to run."""
    global _parent
    _parent = os.getpid()
    for _ in range(count):
        ours, theirs = socket.socketpair()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about threads: the only other one waits for an order
            pid = os.fork()
        if not pid:
            for line in (ours, *_waiting.values()):
                line.close()
            _waiting.clear()
            return _wait_to_be_spawned(theirs)
        theirs.close()
        _waiting[pid] = ours

    def spawn(original: Callable[..., int], python: Any, words: Sequence[Any], files: Sequence[int]) -> int:
        is_plain = os.fsdecode(python) == sys.executable and words[-1] == "--multiprocessing-fork"
        numbers = sorted({0, 1, 2, *map(int, files)})
        if not (_waiting and is_plain and os.getpid() == _parent and len(numbers) <= MOST_FILES):
            return original(python, words, files)
        pid, line = _waiting.popitem()
        socket.send_fds(line, [b"!"], numbers)
        with Connection(line.detach()) as connection:
            connection.send((numbers, words[-2], dict(os.environ), count - len(_waiting)))
        return pid

    multiprocessing.util.spawnv_passfds = wrapped(multiprocessing.util.spawnv_passfds, spawn)
    return None


def dismiss() -> None:
    """Ends the children that still wait."""
    while _waiting and os.getpid() == _parent:
        pid, line = _waiting.popitem()
        line.close()
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _wait_to_be_spawned(line: socket.socket) -> str:
    import fcntl

    _, files, _, _ = socket.recv_fds(line, 1, MOST_FILES)
    with Connection(line.detach()) as connection:
        numbers, code, variables, nth = next(receive(connection), None) or os._exit(0)
    # Each must have the number that it has in the parent, which another of them may have now.
    out_of_the_way = [fcntl.fcntl(file, fcntl.F_DUPFD, numbers[-1] + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(file, number)
        os.close(file)
    os.environ.clear()
    os.environ.update(variables)
    # A new interpreter has its name by the time it imports torch, and `compare` seeds it by that.
    multiprocessing.current_process().name = f"SpawnProcess-{nth}"
    sys.argv = ["-c", "--multiprocessing-fork"]
    return str(code)
