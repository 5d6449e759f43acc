"""The real trainer, which does not begin the step that the file `$HELD_STEP_FILE` names while that file exists."""

import os
import time
from pathlib import Path

from consumers.trainer.__main__ import main
from consumers.trainer.client.session import TrainerSession

own_steps = TrainerSession.steps


def is_held(step):
    try:
        return step.number == int(Path(os.environ["HELD_STEP_FILE"]).read_text())
    except FileNotFoundError:
        return False


def steps(session, checkpoint_if_due=None):
    for step in own_steps(session, checkpoint_if_due):
        while is_held(step):
            time.sleep(0.02)
        yield step


TrainerSession.steps = steps
main()
