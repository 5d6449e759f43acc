"""`rollbus set` in the middle of faults. It is no fault itself: the replay must repeat whatever it got through."""

import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def changing_settings(target, rng):
    trainer = target.config.trainer
    rate, coefficient = (value * rng.uniform(0.9, 1.1) for value in (trainer.lr, trainer.loss.kl_coef))
    changes = [f"trainer.lr={rate}", f"trainer.loss.kl_coef={coefficient}"]
    command = [sys.executable, "-m", "deploy", "set", target.out, *changes, "--timeout=5"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            yield
            said, _ = process.communicate(timeout=120)
        finally:
            process.kill()
    assert "Traceback" not in said, said
