import random

import pytest

from bus.ledger import Ledger
from bus.payload_files import PayloadFiles
from bus.recording import rewind as rewinding
from bus.recording.audit import audit
from bus.recording.reader import Recording
from bus.recording.rewind import plan_rewind, write_rewind
from bus.recording.segments import Record
from bus.recording.writer import RecordingWriter
from bus.task_rewards import TaskRewards
from consumers.recorder.refill import plan_refill
from schemas import events as e
from schemas.task_order import TaskOrder
from tests.bus.histories import MODEL, History, checkpoint, finished, random_history

WEIGHTS = {"a": 1, "b": 2}


def record(run_dir, events):
    run_dir.create()
    writer = RecordingWriter(Recording(run_dir)).begin_segment("epoch", 0)
    writer.append(Record(0, event) for event in events)
    writer.sync()


def rewind_to(run_dir, step):
    recording = Recording(run_dir)
    rewind = plan_rewind(recording, step, configured_weights=WEIGHTS, weights=None)
    write_rewind(recording, rewind, rewind.announce(["a change"]))
    return rewind


def surviving(run_dir):
    return [record.event for _, record in Recording(run_dir).history()]


def go_on(run_dir, steps):
    history = History(*surviving(run_dir))
    before = len(history.events)
    for _ in range(steps):
        history.step(*(finished(history.ledger.opened + offset) for offset in range(3)))
    record(run_dir, history.events[before:])


def settled_draws(events):
    """The environment and the draw of each group that was trained, or dropped for a reason of its own."""
    order, draws = TaskOrder.of(None, WEIGHTS), []
    for event in events:
        if isinstance(event, e.TasksOrdered):
            order = TaskOrder(event.stages)
        elif isinstance(event, e.StepCommitted | e.DropsCommitted):
            settled = [*getattr(event, "taken", []), *(drop for drop in event.drops if drop.reason != e.SUPERSEDED)]
            draws += [order.draw(each.group) for each in settled]
    return draws


@pytest.mark.parametrize("seed", range(12))
def test_after_any_rewinds_the_books_balance_and_every_task_has_had_one_turn(run_dir, seed, monkeypatch):
    monkeypatch.setattr(rewinding, "_DROPS_IN_A_DECISION", 7)
    rng = random.Random(seed)
    record(run_dir, random_history(seed, moves=200).events)
    for _ in range(3):
        before = audit(surviving(run_dir))
        step = rng.choice([0, *Recording(run_dir).checkpoints()])

        rewind = rewind_to(run_dir, step)

        after, recording = audit(surviving(run_dir)), Recording(run_dir)
        assert after.problems == []
        assert (after.steps, after.opened, after.pending) == (step, before.opened, 0)
        assert after.dropped.get(e.SUPERSEDED, 0) >= len(rewind.superseded)
        assert (recording.checkpoint_step(), recording.committed_step()) == (step, step)
        assert (wanted.step if (wanted := recording.control().wanted) else 0) == step
        assert recording.ledger().totals == History(*surviving(run_dir)).ledger.totals
        go_on(run_dir, rng.randrange(3))
    go_on(run_dir, 20)

    assert audit(surviving(run_dir)).problems == []
    draws = settled_draws(surviving(run_dir))
    for name in WEIGHTS:
        own = sorted(draw for env, draw in draws if env == name)
        assert own == list(range(len(own)))


def test_a_new_broker_gets_the_totals_and_the_order_and_none_of_the_superseded_groups(run_dir):
    history = History(MODEL)
    history.step(finished(0), finished(1))
    history.add(checkpoint(1))
    history.step(finished(2), finished(3))
    record(run_dir, history.events)
    rewind = rewind_to(run_dir, 1)

    events = list(plan_refill(Recording(run_dir), PayloadFiles(run_dir)).events())

    ledger = History(*events).ledger
    assert not [event for event in events if isinstance(event, e.GroupFinished | e.GroupsOpened)]
    assert (ledger.totals.step, ledger.opened, ledger.pending, ledger.dropped) == (1, 4, 0, {e.SUPERSEDED: 2})
    assert (ledger.checkpoint_step, ledger.wanted.step, ledger.task_order) == (1, 1, rewind.order)


def test_a_trimmed_log_keeps_the_order_of_tasks():
    order = TaskOrder.of(None, WEIGHTS).with_weights({"a": 1, "b": 1}, 0)
    history = History(MODEL, order)
    history.step(finished(0))
    history.add(checkpoint(1))

    trimmed = Ledger()
    for sequence, event in enumerate(history.events, start=1):
        if sequence >= history.ledger.needed_from(event.subject):
            trimmed.apply(sequence, event.subject, event)

    assert trimmed.task_order == order


def test_sampling_by_difficulty_forgets_what_a_changed_reward_gave(run_dir):
    def result(group, env):
        rollouts = [e.Rollout(1.0, "stop", [])]
        return e.GroupFinished(group=group, env=env, task=group, oldest_step=0, rollouts=rollouts, payload=None)

    run_dir.create()
    saved, rewards = TaskRewards("ab"), TaskRewards("ab")
    saved.note(result(0, "a"))
    saved.note(result(1, "b"))
    saved.save(run_dir)

    rewards.note(result(2, "a"))
    rewards.note(e.Rewound(step=1, first_group=3, superseded=1, changed_envs=["a"]))
    rewards.note(result(3, "a"))
    rewards.load(run_dir)

    assert [rewards.mean_reward(env, task) for task, env in enumerate("abaa")] == [None, 1, None, 1]
