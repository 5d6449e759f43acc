import numpy as np
import pytest

from producers.rollouts.trajectory import Trajectory
from router.generate_wire import Completion
from schemas.engine_api import VersionSpan


def add_turn(trajectory, prompt, reply):
    spans = [VersionSpan("0-00000000", 0, len(reply))]
    trajectory.add(prompt, [Completion(reply, np.full(len(reply), -1, np.float32), spans, "stop", None)], "stop")


@pytest.fixture
def trajectory():
    """Two turns of one sample, and a turn that begins another."""
    trajectory = Trajectory()
    add_turn(trajectory, [1], [2, 3])
    add_turn(trajectory, [1, 2, 3, 4], [5])
    add_turn(trajectory, [9], [6, 7])
    return trajectory


def test_a_column_is_set_on_the_tokens_of_the_chosen_turn_and_the_later_call_counts(trajectory):
    trajectory.set_column("credit", 8, 1)
    trajectory.set_column("credit", 9, 0)
    trajectory.set_column("credit", [0.5, 0.25], 0)
    trajectory.set_column("last", True, -1)

    first, second = (sample.columns for sample in trajectory.arrays())

    assert first["credit"].tolist() == [0, 0.5, 0.25, 0, 8]
    assert (second["last"].tolist(), "credit" in second) == ([0, 1, 1], False)


@pytest.mark.parametrize(
    ("name", "values", "turn", "message"),
    [
        ("logprobs", 1, -1, "none of .*logprobs, loss_mask, sampling_mask, .*tokens"),
        ("my column", 1, -1, "letters, digits and _"),
        ("mine", [1, 2, 3], -1, "one number, or 2"),
        ("mine", float("nan"), -1, "not a finite number"),
        ("mine", None, -1, "not a finite number"),
        ("mine", 2**24 + 1, -1, "would round one of its integers"),
        ("mine", 1, 3, "has replied 3 times"),
    ],
)
def test_a_column_that_cannot_be_stored_is_refused_with_the_cause(trajectory, name, values, turn, message):
    with pytest.raises(ValueError, match=message):
        trajectory.set_column(name, values, turn)


def test_the_column_that_passes_a_groups_limit_is_refused_by_name(trajectory):
    for number in range(30):
        trajectory.set_column(f"column_{number}", 1, number % 3)

    with pytest.raises(ValueError, match="at most 32 columns, and extra"):
        trajectory.set_column("extra", 1, 0)
