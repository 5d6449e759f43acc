"""Keeping a trainer that has been replaced from changing the run.

The trainer's lock does that only where `flock` crosses hosts. So the newest trainer also names itself in a file, which
each trainer reads before it changes anything. A trainer may be frozen just after that read, so its events are chained
by compare-and-set too.
"""

import secrets

from bus.log import Log
from schemas.errors import BusError, RunError
from schemas.events import CheckpointSaved, WeightsPublished
from schemas.runtime.files import write_atomically, writing
from schemas.runtime.lock_holder import LockHolder
from schemas.runtime.run_dir import RunDir


class Fence:
    """Rank 0's claim to be the run's one trainer."""

    def __init__(self, run_dir: RunDir) -> None:
        self._run_dir = run_dir
        self._claim = f"{secrets.token_hex(8)} {LockHolder.this_process()}"
        self._chains: dict[str, int] = {}
        """By subject, the sequence of the last entry that this trainer knows of."""

    async def claim(self, log: Log) -> None:
        """Take the run over from any other trainer. Call it before reading where to start."""
        with writing(self._run_dir.trainer_claim):
            write_atomically(self._run_dir.trainer_claim, self._claim.encode())
        self._chains = {topic: await log.end(topic) for topic in (WeightsPublished.topic, CheckpointSaved.topic)}

    def check(self) -> None:
        """Raise `RunError` if a newer trainer has claimed the run."""
        try:
            claim = self._run_dir.trainer_claim.read_text(errors="replace")
        except OSError:  # Somebody has cleared `live/`, or NFS is in the middle of replacing the file.
            return
        if claim != self._claim:
            raise RunError(
                f"another trainer ({claim.partition(' ')[2]:.200}) has taken over {self._run_dir.path}, so this one "
                "stops. The file system's locks do not reach from one host to another"
            )

    async def publish(self, log: Log, event: WeightsPublished | CheckpointSaved) -> int:
        """Append `event` unless another trainer has written to its subject, and return the subject's last sequence."""
        self.check()
        while (end := await log.publish_after(event, self._chains[event.subject])) is None:
            known, end = self._chains[event.subject], await log.end(event.subject)
            last = await log.last(event.subject)
            if last and last.sequence > known:
                if last.event == event:  # An earlier try, whose answer was lost.
                    break
                self.check()
                raise BusError(
                    f"an earlier trainer has announced {last.event}; started again, this one goes on from it"
                )
            self._chains[event.subject] = end  # Only a malformed message came between.
        self._chains[event.subject] = end
        return end
