"""Answers a download in a later run from what the first run received.

Every run starts from the same files, so each finds its data set missing. urllib and requests both use http.client.
"""

import hashlib
import io
import multiprocessing
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ddpviz.emulate.imports import after_import
from ddpviz.internals.patching import wrapped


def replay_downloads(series: str) -> None:
    asked: Counter[tuple[object, ...]] = Counter()

    def send(original: Callable[..., None], connection: Any, body: Any = None, **options: Any) -> None:
        request = b"\r\n".join(connection._buffer)
        connection.ddpviz_answer = None
        if request.startswith(b"GET ") and body is None:
            # A server may answer each process, and each repeat of a request, differently.
            key = request, os.environ.get("RANK"), multiprocessing.current_process().name
            asked[key] += 1
            answer = Path(series, hashlib.sha256(repr((key, asked[key])).encode()).hexdigest())
            if answer.exists():
                connection._buffer.clear()
                if connection.sock:
                    connection.sock.close()
                connection.sock = _Replay(answer)
                return
            connection.ddpviz_answer = answer
        original(connection, body, **options)

    def receive(original: Callable[..., Any], connection: Any) -> Any:
        if isinstance(connection.sock, _Replay):
            response = original(connection)
            connection.sock = None  # so that the next request connects
            return response
        if answer := getattr(connection, "ddpviz_answer", None):
            kind = type(connection).response_class
            connection.response_class = lambda *args, **kwargs: _recorded(kind(*args, **kwargs), answer)
        try:
            return original(connection)
        finally:
            vars(connection).pop("response_class", None)

    def patch(client: Any) -> None:
        client.HTTPConnection._send_output = wrapped(client.HTTPConnection._send_output, send)
        client.HTTPConnection.getresponse = wrapped(client.HTTPConnection.getresponse, receive)

    after_import({"http.client": patch})


class _Replay:
    """Stands for the socket."""

    def __init__(self, answer: Path) -> None:
        self._answer = answer

    def makefile(self, mode: str) -> io.BufferedReader:
        return self._answer.open("rb")

    def settimeout(self, seconds: object = None) -> None:
        pass

    close = shutdown = settimeout


def _recorded(response: Any, answer: Path) -> Any:
    response.fp = io.BufferedReader(_Recording(response, answer))
    return response


class _Recording(io.RawIOBase):
    """Copies an answer as the program reads it. Only a whole one, with no error, is kept."""

    def __init__(self, response: Any, answer: Path) -> None:
        self._response, self._socket, self._answer = response, response.fp, answer
        self._copy = answer.with_suffix(f".{os.getpid()}").open("wb")
        self._last_bytes, self._has_ended = b"", False

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._socket.fileno()  # type: ignore[no-any-return]

    def readinto(self, buffer: Any) -> int:
        data = self._socket.read1(len(buffer))
        buffer[: len(data)] = data
        self._copy.write(data)
        self._last_bytes, self._has_ended = (self._last_bytes + data[-5:])[-5:], not data
        return len(data)

    def close(self) -> None:
        if self.closed:
            return
        super().close()
        self._socket.close()
        self._copy.close()
        if self._is_whole() and self._response.status < 400:
            os.replace(self._copy.name, self._answer)

    def _is_whole(self) -> bool:
        if self._response.chunked is True:
            return self._last_bytes == b"0\r\n\r\n"
        return self._has_ended if self._response.length is None else self._response.length == 0
