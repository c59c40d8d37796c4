"""The process that ranks are forked from. It has imported torch, and has never run an operation."""

import os
import pickle
import select
import signal
import socket
import traceback
from contextlib import suppress
from typing import NamedTuple

from ddpviz.emulate.scratch_files.standard_library import search_modules_ahead
from ddpviz.launch.process_tree import kill_descendants, kill_group
from ddpviz.launch.protocol import REQUEST_BYTES
from ddpviz.launch.rank.main import main as run_rank
from ddpviz.launch.rank.preload import preload
from ddpviz.launch.scratch import remove_scratch


class _Child(NamedTuple):
    status: int  # the pipe on which the caller learns its process id, and later its exit code
    folders: list[str | None]


def main(control_fd: int) -> None:
    control = socket.socket(fileno=control_fd)
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    children: dict[int, _Child] = {}
    preload([])
    while True:
        ready, _, _ = select.select([control, woken], [], [])
        if woken in ready:
            woken.recv(4096)
            _reap(children)
        if control not in ready:
            continue
        request, pipes, _, _ = socket.recv_fds(control, REQUEST_BYTES, 4)
        if not request:
            break
        libraries, folders = pickle.loads(request)
        preload(libraries)
        search_modules_ahead()
        orders, reports, output, status = pipes
        # No order comes before the process id, so a readable pipe is one that the caller gave up.
        if select.select([orders], [], [], 0)[0]:
            os.close(status)
        elif pid := os.fork():
            children[pid] = _Child(status, folders)
            _tell(status, pid)
        else:
            try:
                os.setsid()
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for each in (control, woken, waker):
                    each.close()
                for target, pipe in enumerate((orders, reports, output)):
                    os.dup2(pipe, target)
                for pipe in (*pipes, *(child.status for child in children.values())):
                    os.close(pipe)
                run_rank(None)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        for pipe in (orders, reports, output):
            os.close(pipe)
    _abandon(children)


def _reap(children: dict[int, _Child]) -> None:
    for pid in list(children):
        ended, code = os.waitpid(pid, os.WNOHANG)
        if ended:
            status = children.pop(pid).status
            _tell(status, os.waitstatus_to_exitcode(code))
            os.close(status)


def _tell(status: int, number: int) -> None:
    with suppress(OSError):
        os.write(status, b"%d\n" % number)


def _abandon(children: dict[int, _Child]) -> None:
    """The caller is gone, and a rank that is stuck in native code cannot notice that itself."""
    for pid in children:
        kill_descendants(pid)
        kill_group(pid)
    for pid, child in children.items():
        os.waitpid(pid, 0)
        remove_scratch(*child.folders)
    os._exit(0)
