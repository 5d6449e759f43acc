import pytest
from msgspec.structs import replace

from bus.ledger import Ledger
from schemas.events import Decision, EnginesReported, EngineState, StepCommitted
from tests.bus.histories import History, dropped, finished, opened, random_history, summary, weights


@pytest.mark.parametrize("seed", range(20))
def test_the_books_balance_after_every_event_and_no_group_is_trained_twice(seed):
    ledger, ever_opened, taken = Ledger(), set(), []
    for sequence, event in enumerate(random_history(seed).events, start=1):
        ledger.apply(sequence, event.subject, event)
        ever_opened.update(getattr(event, "groups", []))
        if isinstance(event, StepCommitted):
            taken += [group.group for group in ledger.steps[event.step].groups]
        assert len(ever_opened) == ledger.opened == len(taken) + ledger.dropped.total() + ledger.pending
    assert len(set(taken)) == len(taken) > 10


@pytest.mark.parametrize("seed", range(20))
def test_a_reader_of_a_trimmed_log_gets_the_same_ledger(seed):
    whole, log, history = Ledger(), [], random_history(seed)
    for sequence, event in enumerate(history.events, start=1):
        whole.apply(sequence, event.subject, event)
        log = [entry for entry in [*log, (sequence, event.subject, event)] if entry[0] >= whole.needed_from(entry[1])]
        if sequence % 5 == 0:
            late = Ledger()
            for entry in log:
                late.apply(*entry)
            assert (summary(late), late.horizon, late.last) == (summary(whole), whole.horizon, whole.last)
    assert len(log) < len(history.events)


@pytest.mark.parametrize("seed", range(10))
def test_a_reader_may_start_anywhere_up_to_the_horizon_or_miss_any_stretch_before_it(seed):
    history = random_history(seed, moves=250)
    whole, entries = history.ledger, [(number, each.subject, each) for number, each in enumerate(history.events, 1)]
    assert whole.horizon.sequence > 1
    for start in range(1, whole.horizon.sequence + 1):
        for read_before in 0, start // 2:
            late = Ledger()
            for sequence, subject, event in entries:
                if sequence <= read_before or sequence >= min(start, whole.needed_from(subject)):
                    late.apply(sequence, subject, event)
            assert (summary(late), late.horizon) == (summary(whole), whole.horizon)


@pytest.mark.parametrize("seed", range(5))
def test_totals_that_list_their_pending_groups_give_the_same_ledger(seed):
    new, old = Ledger(), Ledger()
    for sequence, event in enumerate(random_history(seed).events, start=1):
        new.apply(sequence, event.subject, event)
        if isinstance(event, Decision):
            pending = sorted(each for each in [*new.running, *new.finished, *new.failed] if each < event.totals.opened)
            event = replace(event, totals=replace(event.totals, settled_before=None, listed_pending=pending))
        old.apply(sequence, event.subject, event)
        assert (old.running, old.finished, old.failed, old.horizon) == (
            new.running,
            new.finished,
            new.failed,
            new.horizon,
        )


@pytest.mark.parametrize("seed", range(5))
def test_a_ledger_without_steps_differs_in_nothing_else(seed):
    whole, lean = Ledger(), Ledger(holds_steps=False)
    for sequence, event in enumerate(random_history(seed).events, start=1):
        for ledger in whole, lean:
            ledger.apply(sequence, event.subject, event)
        assert summary(lean) == summary(whole) | {"steps": {}, "built": {}}
        assert lean.needed_from(event.subject) == whole.needed_from(event.subject)


def test_the_first_result_of_a_group_counts():
    ledger = History(opened(0, 1), finished(0), dropped(0), dropped(1), finished(1), opened(0, 1), finished(2)).ledger

    assert (list(ledger.finished), list(ledger.failed), ledger.running) == ([0], [1], {})


def test_the_wanted_weights_never_go_back_even_once_trimmed():
    history = History(weights(5), weights(3))
    history.ledger.horizon = history.ledger.horizon._replace(sequence=9)

    assert history.ledger.wanted == weights(5)
    assert history.ledger.needed_from("control.weights") == 1


def test_the_served_step_is_the_oldest_among_engines_that_serve():
    engines = [EngineState("a", weights(10).label), EngineState("b", None), EngineState("c", weights(9).label)]

    assert History(EnginesReported(engines=engines)).ledger.served_step == 9
