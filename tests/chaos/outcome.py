"""What must hold of a run that has finished, whatever struck it."""

import json

from schemas.events import SKIP_REASONS
from tests.base_models import read_tensors
from tests.chaos.flips import reported_damage
from tests.deploy.launching import alive, assert_whole
from tests.waiting import wait_until

EXPECTED_DROPS = {*SKIP_REASONS, "no_signal", "stale", "timeout", "payload_lost"}
"""The recipes' own, and those of a group that a fault has delayed or damaged."""


def assert_survived(target, steps):
    """Check the books, the metrics, the evaluations and the processes. Return the books."""
    config, run_dir = target.config, target.run_dir
    books = assert_whole(target.launch, steps)
    assert books["trained"] == config.packer.groups_per_step * steps
    assert books["dropped"].keys() <= EXPECTED_DROPS

    evaluated = [json.loads(line)["step"] for line in run_dir.evaluations.read_text().splitlines()]
    assert evaluated == list(run_dir.saved_evaluations()) == list(range(0, steps + 1, config.eval.every))

    # Going back to the checkpoint before would hide one that was announced before it was synced.
    checkpoints = {path for path in reported_damage(run_dir) if path.parent == run_dir.checkpoints}
    assert checkpoints <= target.damaged

    wait_until(lambda: not any(map(alive, target.seen)), 30, "the run's processes to end")
    return books


def assert_same_as_replay(target, replay, steps):
    assert replay.wait() == 0, replay.output
    for name in "step", "loss", "grad_norm", "lr":
        assert [line[name] for line in replay.metrics] == [line[name] for line in target.launch.metrics]
    ours, replayed = (_final_weights(out, steps) for out in (target.out, replay.out))
    assert ours
    assert [name for name in ours | replayed if ours.get(name) != replayed.get(name)] == []


def _final_weights(out, step):
    (directory,) = (out / "weights").glob(f"{step}-*")
    return {name: tensor.numpy().tobytes() for name, tensor in read_tensors(directory).items()}
