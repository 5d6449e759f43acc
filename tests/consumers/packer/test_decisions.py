from collections import Counter

import numpy as np
import pytest

from bus.ledger import Ledger
from consumers.packer.decisions import Stragglers
from consumers.packer.drop_watch import DropWatch
from consumers.packer.updates import UpdateSplitter
from schemas.config.loading import load_config
from schemas.config.run import demo_config_path
from schemas.errors import RunError
from schemas.events import MAX_EVENT_BYTES, AcceptedGroup, Drop, GroupsOpened, StepCommitted, decode_event, encode_event
from tests.consumers.packer.deciding import decide
from tests.groups import dropped_group, fake_group


class Run:
    """A packer's decisions over a log in memory."""

    def __init__(self, *overrides):
        self.config = load_config(demo_config_path(), list(overrides))
        self.ledger = Ledger()
        self.watch = DropWatch(self.ledger, self.config.rollouts)
        self.verdicts = {}
        self.pending_after = {}

    def append(self, event):
        data = encode_event(event)
        assert len(data) <= MAX_EVENT_BYTES
        event = decode_event(event.subject, data)
        self.ledger.apply(self.ledger.sequence + 1, event.subject, event)
        self.watch.note(event)

    def open(self):
        self.append(GroupsOpened(worker="w", groups=[self.ledger.opened]))
        return self.ledger.opened - 1

    def finish(self, *, step=0, rejected=None, detail="", number=None):
        number = self.open() if number is None else number
        self.append(fake_group(number, step=step).unstored())
        self.verdicts[number] = Drop(number, rejected, detail) if rejected else AcceptedGroup(number, [-0.5, 0.5])
        return number

    def fail(self, *why):
        self.append(dropped_group(self.open(), *why))

    def commit(self):
        decisions = []
        while decision := decide(
            self.ledger,
            self.verdicts,
            self.config.packer,
            max_steps=self.config.max_steps,
            data_ranks=self.config.trainer.data_ranks,
            splitter=UpdateSplitter(self.config.trainer.updates_per_step, self.config.seed),
        ):
            if isinstance(decision, Stragglers):
                break
            self.append(decision)
            self.pending_after[id(decision)] = [*self.ledger.running, *self.ledger.finished, *self.ledger.failed]
            decisions.append(decision)
        return decisions

    def check(self):
        self.commit()
        self.watch.check(self.verdicts)


def taken(decision):
    return [group.group for group in decision.taken]


def test_a_step_waits_until_it_is_full_and_none_follows_the_last():
    run = Run("packer.groups_per_step=2", "max_steps=1")
    run.finish()
    assert run.commit() == []

    for _ in range(3):
        run.finish()

    assert [taken(step) for step in run.commit()] == [[0, 1]]


def test_groups_from_the_oldest_weights_go_first():
    run = Run("packer.groups_per_step=1", "packer.max_policy_lag=5")
    for step in 1, 0, 1, 0:
        run.finish(step=step)

    assert [taken(step) for step in run.commit()] == [[1], [3], [0], [2]]


@pytest.mark.parametrize("lag", [0, 1, 3])
def test_lag_is_measured_against_the_step_that_would_train_on_a_group(lag):
    run = Run("packer.groups_per_step=1", f"packer.max_policy_lag={lag}")
    for _ in range(lag + 2):
        run.finish(step=0)

    *steps, last = run.commit()

    assert [step.step for step in steps] == list(range(1, lag + 2))
    assert last.drops == [Drop(lag + 1, "stale", f"{lag + 1} steps behind at step {lag + 2}")]


@pytest.mark.parametrize("seed", range(10))
def test_the_books_balance_and_no_group_is_settled_twice_or_trained_stale(seed):
    rng = np.random.default_rng(seed)
    run = Run("packer.groups_per_step=3", "packer.max_policy_lag=1")
    running, sampled_at, settled, reasons = [], {}, [], Counter()
    for _ in range(200):
        running += [run.open() for _ in range(rng.integers(1, 3))]
        number, fate = running.pop(rng.integers(len(running))), rng.random()
        sampled_at[number] = max(run.ledger.totals.step - int(rng.integers(3)), 0)
        if fate < 0.2:
            run.append(dropped_group(number))
        else:
            run.finish(number=number, step=sampled_at[number], rejected="malformed" if fate < 0.3 else None)

        for decision in run.commit() if rng.random() < 0.5 else []:
            books, trained = decision.totals, taken(decision) if isinstance(decision, StepCommitted) else []
            settled += trained + [drop.group for drop in decision.drops]
            reasons.update(drop.reason for drop in decision.drops)
            assert all(books.step - 1 - sampled_at[group] <= 1 for group in trained)
            assert sorted([*settled, *run.pending_after[id(decision)]]) == list(range(books.opened))
            assert books.first_pending == min(set(range(books.opened + 1)) - set(settled))
            assert (books.trained, books.dropped) == (3 * books.step, reasons)

    assert set(reasons) == {"env_failed", "malformed", "stale"}
    assert run.ledger.totals.step > 10


def test_a_flood_of_drops_with_any_text_is_committed_in_events_that_fit():
    run = Run("packer.groups_per_step=1")
    run.fail("r" * 900_000)
    run.finish(rejected="advantage_failed", detail="no such file: \udcff")
    for _ in range(600):
        run.fail("env_failed", "🙂" * 500)
    run.finish()

    run.commit()

    assert (run.ledger.totals.step, sum(run.ledger.totals.dropped.values()), run.ledger.pending) == (1, 602, 0)


def test_too_many_routing_drops_stop_the_run_and_say_why():
    run = Run("rollouts.drop_window=100", "rollouts.max_routing_drop_fraction=0.07", "packer.groups_per_step=500")
    for _ in range(6):
        run.fail("bad_routes", "an older fault")
        run.fail("timeout")
        run.finish()
    run.check()

    run.fail("bad_routes", "token 4, layer 1 has [0, 0]")

    with pytest.raises(RunError, match=r"7 of the last 19 .*max_routing_drop_fraction\. Group 18: token 4, layer 1"):
        run.check()


def test_drops_of_every_kind_count_towards_the_limit_whatever_waits_to_be_checked():
    run = Run("rollouts.drop_window=10", "packer.groups_per_step=1", "packer.max_policy_lag=0")
    run.finish()
    run.check()
    for _ in range(3):
        run.fail("timeout")
        run.finish(step=0)
        run.finish(rejected="malformed")
    for _ in range(20):
        del run.verdicts[run.finish()]

    with pytest.raises(RunError, match=r"9 of the last 10 .*3 timeout, 3 stale, 3 malformed.*max_drop_fraction"):
        run.check()


def test_a_bearable_share_of_drops_does_not_stop_a_step_larger_than_the_window():
    run = Run("rollouts.drop_window=40", "packer.groups_per_step=150")
    for number in range(320):
        if number % 20 == 0:
            run.fail("bad_routes")
        else:
            run.finish(rejected="no_signal" if number % 2 == 0 else None)
        run.check()

    assert run.ledger.totals.step == 1


def test_a_second_result_of_a_group_is_not_counted():
    run = Run("rollouts.drop_window=1")
    run.append(dropped_group(run.finish(), "bad_routes"))

    run.check()

    assert run.ledger.dropped == {}
