"""A loss that waits for the file GATES/GATE, so that a test can hold the trainer at the step where `gate` changes."""

import time
from pathlib import Path


def loss(tokens, config):
    deadline = time.monotonic() + 300
    while not Path(config.args["gates"], str(config.args["gate"])).exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    return -tokens.advantages * tokens.log_ratio.exp()
