"""A `trainer.loop`: rollbus's own, in which a rank stops itself in the middle of a write when the test asks for that.

The test asks with the file `$CHAOS_NOTES/stop-rank-R-in-FOLDER`. The rank renames it to `stopped`, with its pid and the
draft in it, and stays stopped until it gets SIGCONT.
"""

import json
import os
import signal
from contextlib import suppress
from dataclasses import replace
from pathlib import Path


def stop_if_asked(draft):
    notes = Path(os.environ["CHAOS_NOTES"])
    with suppress(FileNotFoundError):
        claim = (notes / f"stop-rank-{os.environ['RANK']}-in-{draft.parent.name}").rename(notes / "claimed")
        claim.write_text(json.dumps({"pid": os.getpid(), "draft": str(draft)}))
        claim.rename(notes / "stopped")
        signal.raise_signal(signal.SIGSTOP)


def stoppable(hand_over):
    def with_a_stop(snapshot):
        def write(draft):
            snapshot.write(draft)
            stop_if_asked(draft)

        return replace(snapshot, write=write)

    return lambda step, take: hand_over(step, lambda: with_a_stop(take()))


def train(config, session):
    from consumers.trainer import loop  # Each launcher loads this file, and would spend seconds importing torch.

    session.publish_snapshot = stoppable(session.publish_snapshot)
    session.save_checkpoint_snapshot = stoppable(session.save_checkpoint_snapshot)
    loop.train(config, session)
