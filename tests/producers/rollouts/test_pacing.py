import pytest

from bus.ledger import Ledger
from producers.rollouts.pacing import follow_weights, groups_to_open
from schemas.config.loading import load_config
from schemas.config.run import demo_config_path
from schemas.events import (
    AcceptedGroup,
    EnginesReported,
    EngineState,
    GroupDropped,
    GroupsOpened,
    PauseSet,
    RankPlan,
    SettingChange,
    SettingsChanged,
    StepCommitted,
    Totals,
)
from schemas.events.steering import SettingsRequest
from tests.producers.rollouts.scripted_engine import label


def serving(*steps):
    return EnginesReported(engines=[EngineState("e", None if step is None else label(step)) for step in steps])


def opened(worker, *bounds):
    return GroupsOpened(worker=worker, groups=list(range(*bounds)))


def trained(steps):
    """The manifest of the last of `steps`, as a reader of a trimmed log finds it."""
    taken = [AcceptedGroup(group, []) for group in range(4 * steps - 4, 4 * steps)]
    totals = Totals(step=steps, opened=4 * steps, trained=4 * steps)
    return StepCommitted(taken=taken, drops=[], plan=RankPlan(max_tokens=8, ranks=[]), totals=totals)


def to_open(events, *overrides, held=0, workers=1):
    """With 4 groups a step and a lag of 1."""
    config = load_config(demo_config_path(), ["packer.groups_per_step=4", "packer.max_policy_lag=1", *overrides])
    ledger = Ledger()
    for sequence, event in enumerate(events, start=1):
        ledger.apply(sequence, event.subject, event)
    return groups_to_open(
        ledger,
        config.packer,
        max_steps=config.max_steps,
        max_in_flight=config.rollouts.max_groups_in_flight,
        held=held,
        workers=workers,
        is_alive=lambda worker: worker == "alive",
    )


@pytest.mark.parametrize("lag", [0, 1, 3])
@pytest.mark.parametrize("steps", [0, 2])
def test_groups_open_up_to_the_lag_of_the_oldest_engine_that_serves(lag, steps):
    groups = to_open([trained(steps), serving(5, None, 2)], f"packer.max_policy_lag={lag}")

    assert groups == list(range(4 * steps, (2 + lag + 1) * 4))


@pytest.mark.parametrize("events", [[], [serving(None)], [serving(0), PauseSet(paused=True)]])
def test_nothing_opens_without_an_engine_or_during_a_pause(events):
    assert to_open(events) == []


def test_no_group_opens_that_the_run_will_not_train():
    assert to_open([trained(2), serving(2)], "max_steps=3") == [8, 9, 10, 11]


def test_a_drop_frees_its_slot_at_once():
    full = [serving(0), opened("alive", 8)]

    assert to_open(full, held=8) == []
    assert to_open([*full, GroupDropped(group=3, env="e", task=0, reason="r", detail="")], held=7) == [8]


def test_a_worker_takes_its_share_and_no_more_than_its_limit():
    assert to_open([serving(0)], workers=3) == [0, 1, 2]
    assert to_open([serving(0), opened("alive", 3)], workers=3, held=3) == []
    assert to_open([serving(0), opened("alive", 3)], "rollouts.max_groups_in_flight=4", held=3) == [3]


def test_a_dead_workers_groups_come_first():
    assert to_open([serving(0), opened("alive", 2), opened("dead", 2, 5)], held=2) == [2, 3, 4, 5, 6, 7]


def test_nothing_is_issued_again_that_an_engine_on_old_weights_would_make_stale():
    assert to_open([trained(5), opened("dead", 20, 24), serving(5, 0)]) == []


def test_a_dead_workers_group_that_a_step_waits_for_is_issued_again_even_without_room():
    awaited = GroupsOpened(worker="dead", groups=[20], served_step=5)

    assert to_open([trained(5), awaited, serving(5, 0)]) == [20]


def test_a_run_resumed_with_a_smaller_step_or_lag_goes_on():
    assert to_open([trained(10), serving(10)], "packer.groups_per_step=2") == [40, 41, 42, 43]
    assert to_open([serving(0), opened("dead", 8)], "packer.max_policy_lag=0") == [0, 1, 2, 3]


def test_no_group_is_opened_while_a_request_for_other_settings_is_open():
    request = SettingsRequest(id="a", values={"trainer.lr": 0.5})

    assert to_open([serving(0), SettingsChanged(changes=[], request=request)]) == []
    assert to_open([serving(0), SettingsChanged(changes=[])]) == list(range(8))


def test_a_drop_does_not_take_back_new_weights_and_a_rewind_does():
    config = load_config(demo_config_path(), ["packer.groups_per_step=4", "env.other.type=reverse_digits"])
    settings = SettingsChanged(changes=[SettingChange(step=2, key="env.other.weight", value=3.0, configured=1.0)])

    def after(*events):
        ledger = Ledger()
        for sequence, event in enumerate([settings, serving(0), *events], start=1):
            ledger.apply(sequence, event.subject, event)
        return follow_weights(ledger, config, 100)

    assert after() == 1
    order = after(opened("a", 4))
    assert [(stage.first_group, stage.weights["other"]) for stage in order.stages] == [(0, 1), (4, 3)]
    drops = [GroupDropped(group=group, env="other", task=0, reason="timeout", detail="") for group in (0, 1)]
    assert after(opened("a", 4), order, opened("a", 4, 5), *drops) == 100
    assert after(order).stages[-1].weights["other"] == 1


def test_weights_that_hold_for_fewer_steps_than_the_lag_are_not_skipped():
    overrides = ["packer.groups_per_step=4", "packer.max_policy_lag=8", "env.other.type=reverse_digits"]
    config, ledger = load_config(demo_config_path(), overrides), Ledger()
    schedule = {2: 3.0, 4: 9.0, 6: 3.0}
    changes = [SettingChange(step=at, key="env.other.weight", value=to, configured=1.0) for at, to in schedule.items()]

    def apply(event):
        ledger.apply(ledger.sequence + 1, event.subject, event)

    apply(SettingsChanged(changes=changes))
    apply(serving(0))
    for first in range(0, 28, 4):
        if not isinstance(order := follow_weights(ledger, config, 100), int):
            apply(order)
        apply(opened("a", first, first + 4))

    stages = [(stage.first_group, stage.weights["other"]) for stage in ledger.task_order.stages]
    assert stages == [(0, 1), (4, 3), (12, 9), (20, 3)]
