"""One process that calls a reward, with a socket of its own, so that its death concerns no other process.

Calls and results are pickled, as `multiprocessing` would. They pass only between a worker and its own child.
"""

import asyncio
import multiprocessing
import os
import pickle
import signal
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Self

import psutil

from schemas.runtime.escaping import escape_logs

_LENGTH = struct.Struct("<Q")
_EXIT_TIMEOUT_S = 10


class Usage(NamedTuple):
    """What a process holds, and could leak."""

    memory_bytes: int
    open_files: int


class ProcessDied(Exception):
    """The process ended before it answered."""


class RewardProcess:
    def __init__(self, process: multiprocessing.process.BaseProcess, channel: socket.socket) -> None:
        self._process = process
        self._identity = psutil.Process(process.pid)
        self._channel = channel
        self._killed = False

    @classmethod
    def start(cls) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            process = multiprocessing.get_context("spawn").Process(target=_serve, args=[theirs], daemon=True)
            process.start()
        ours.setblocking(False)
        return cls(process, ours)

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive()

    async def call(self, function: Callable[..., Any], *arguments: Any) -> tuple[Any, Usage]:
        """Return `function(*arguments)`, and what the process holds after it. Raises `ProcessDied`."""
        request = _framed((function, arguments))
        exchange = asyncio.create_task(self._exchange(request))
        try:
            # A child that the reward forked holds the socket open, so its end does not tell of every death.
            while not (await asyncio.wait([exchange], timeout=0.5))[0]:
                if not self.is_alive:
                    raise ProcessDied
            return exchange.result()
        finally:
            if exchange.cancel():
                await asyncio.wait([exchange])

    def kill(self) -> None:
        """Kill the process, its descendants, and whatever else is left in its process group."""
        if self._killed:
            return
        self._killed = True
        pid = self._identity.pid
        if psutil.pid_exists(pid) and not self._identity.is_running():
            return  # It died long ago, and its pid is another process's now.
        descendants = []
        with suppress(psutil.Error):
            descendants = self._identity.children(recursive=True)
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        for process in self._identity, *descendants:
            with suppress(psutil.Error):
                process.kill()

    async def close(self) -> int | None:
        """`kill`, and return the exit code, which is negative for a signal. None if the kernel does not let it end."""
        self.kill()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_EXIT_TIMEOUT_S):
                    while self.is_alive:
                        await asyncio.sleep(0.005)
        finally:
            self._channel.close()
        return self._process.exitcode

    async def _exchange(self, request: bytes) -> tuple[Any, Usage]:
        try:
            await asyncio.get_running_loop().sock_sendall(self._channel, request)
            (length,) = _LENGTH.unpack(await self._receive(_LENGTH.size))
            answer: tuple[Any, Usage] = pickle.loads(await self._receive(length))
        except ConnectionError:
            raise ProcessDied from None
        return answer

    async def _receive(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (more := await asyncio.get_running_loop().sock_recv(self._channel, size - len(data))):
                raise ProcessDied
            data += more
        return data


def _framed(value: object) -> bytes:
    data = pickle.dumps(value)
    return _LENGTH.pack(len(data)) + data


def _serve(channel: socket.socket) -> None:
    """Answer calls until the worker has gone. This is the child's main function."""
    os.setpgid(0, 0)
    multiprocessing.current_process().daemon = False  # Or the reward could not use `multiprocessing` itself.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    escape_logs()
    channel.set_inheritable(False)
    me, requests = psutil.Process(), channel.makefile("rb")
    with suppress(ConnectionError):
        while len(header := requests.read(_LENGTH.size)) == _LENGTH.size:
            function, arguments = pickle.loads(requests.read(*_LENGTH.unpack(header)))
            value = function(*arguments)
            del arguments  # A large task is no leak.
            channel.sendall(_framed((value, Usage(me.memory_info().rss, me.num_fds()))))
    os.killpg(0, signal.SIGKILL)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.killpg(0, signal.SIGKILL)
