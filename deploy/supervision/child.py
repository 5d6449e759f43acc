"""One running process and all that descends from it, under a subreaper."""

import asyncio
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from deploy.planning.programs import find_program
from deploy.supervision import subreaper
from schemas.errors import RunError

_TAIL_BYTES = 256 << 10
_CANCELLED_KILL_TIMEOUT_S = 10


class Child:
    def __init__(self, process: asyncio.subprocess.Process, pid: int, log: Path, log_start: int) -> None:
        self.pid = pid
        self._subreaper = process
        self._log = log
        self._log_start = log_start
        self._ended = asyncio.create_task(self._exit_code())

    @classmethod
    async def start(
        cls, command: Sequence[str], env: Mapping[str, str], log: Path, *, lifeline: int, shielded: bool = False
    ) -> Self:
        """Start `command` under a subreaper, with `env` added to our environment.

        The descriptor `lifeline` stays open until the process and its descendants are gone. If the start is
        cancelled, the process is killed. A `shielded` process starts with SIGTERM blocked.
        """
        command = [find_program(command[0]) or command[0], *command[1:]]
        if shielded:
            command = [subreaper.SHIELDED, *command]
        starting = asyncio.create_task(cls._start(command, env, log, lifeline))
        try:
            return await asyncio.shield(starting)
        except asyncio.CancelledError:
            # The caller never gets this child, so nothing else would end it.
            with suppress(RunError):
                child = await starting
                child.kill()
                await child.wait(_CANCELLED_KILL_TIMEOUT_S)
            raise

    @classmethod
    async def _start(cls, command: Sequence[str], env: Mapping[str, str], log: Path, lifeline: int) -> Self:
        try:
            log.parent.mkdir(parents=True, exist_ok=True)
            with log.open("ab") as output:
                log_start = output.tell()
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-I", "-S", subreaper.__file__, *command),
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.PIPE,
                    stderr=output,
                    env={**os.environ, **env},
                    pass_fds=[lifeline],
                    start_new_session=True,  # Ctrl-C reaches the launcher alone, which then stops things in order.
                )
        except OSError as error:
            raise RunError(f"cannot start {log.stem}: {error}") from None
        assert process.stdout
        if not (pid := await process.stdout.readline()):
            raise RunError(f"cannot start {log.stem}; see {log}")
        return cls(process, int(pid), log, log_start)

    async def wait(self, timeout_s: float) -> int | None:
        """Wait until no descendant is left, and return the exit code (negative for a signal), or None on a timeout."""
        await asyncio.wait([self._ended], timeout=timeout_s)
        return self._ended.result() if self._ended.done() else None

    def terminate(self) -> None:
        assert self._subreaper.stdin
        if not self._subreaper.stdin.is_closing():
            self._subreaper.stdin.write(b"t")

    def kill(self) -> None:
        assert self._subreaper.stdin
        self._subreaper.stdin.close()

    def is_working(self) -> bool:
        """Whether a thread of it or of a descendant is computing or waiting for a core or a disk, and none is stopped."""
        states = set()
        with suppress(psutil.Error):
            root = psutil.Process(self.pid)
            for process in [root, *root.children(recursive=True)]:
                for thread in process.threads():
                    with suppress(psutil.Error):
                        states.add(psutil.Process(thread.id).status())
        return psutil.STATUS_STOPPED not in states and bool(states & {psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP})

    def is_stopped(self) -> bool:
        with suppress(psutil.Error):
            root = psutil.Process(self.pid)
            return any(each.status() == psutil.STATUS_STOPPED for each in [root, *root.children(recursive=True)])
        return False

    def last_lines(self) -> list[str]:
        """Read the end of what the process has logged since this start. A log that was deleted has no lines."""
        try:
            with self._log.open("rb") as log:
                log.seek(max(self._log_start, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
                return log.read().decode(errors="replace").splitlines()
        except OSError:
            return []

    async def _exit_code(self) -> int:
        assert self._subreaper.stdout
        code = await self._subreaper.stdout.readline()
        if not code:
            # The subreaper was killed, and the kernel killed its command. This is all that can still be found.
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self.kill()
        await self._subreaper.wait()
        return int(code) if code else -signal.SIGKILL
