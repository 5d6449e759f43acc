import json
import tracemalloc

import pytest
from msgspec.structs import replace

from bus.recording.audit import audit
from bus.recording.reader import Recording
from bus.recording.writer import RecordingWriter
from schemas.events import (
    AcceptedGroup,
    Drop,
    DropsCommitted,
    GroupFinished,
    GroupsOpened,
    RankPlan,
    StepCommitted,
    StepTrained,
    Totals,
)
from schemas.runtime.run_dir import RunDir
from tests.bus.histories import finished, opened, random_history, trained
from tests.deploy.launching import rollbus


@pytest.mark.parametrize("seed", range(10))
def test_the_audit_and_the_ledger_agree_on_a_history_full_of_races(seed):
    history = random_history(seed)
    ledger, found = history.ledger, audit(history.events)

    assert found.problems == []
    assert (found.opened, found.trained, found.pending) == (ledger.opened, ledger.totals.trained, ledger.pending)
    assert found.dropped == ledger.dropped


def doubled(event, first):
    return (
        replace(event, taken=[first, *event.taken[1:]])
        if isinstance(event, StepCommitted) and event.step == 3
        else event
    )


def forgotten(event, first):
    return replace(event, taken=event.taken[1:]) if isinstance(event, StepCommitted) and event.step == 3 else event


def without_its_result(event, first):
    return None if isinstance(event, GroupFinished) and event.group == first.group else event


def never_opened(event, first):
    return replace(event, groups=sorted({*event.groups} - {first.group})) if isinstance(event, GroupsOpened) else event


def without(kind):
    return lambda event, _: None if isinstance(event, kind) and event.step == 2 else event


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (doubled, "more than one step trained on group"),
        (forgotten, "the books of step 3 lose track of group"),
        (without_its_result, "step 1 has no rollouts for group"),
        (never_opened, "nobody opened group"),
        (without(StepCommitted), "step 3 comes where step 2 should"),
        (without(StepTrained), "finished without training step 2"),
    ],
)
def test_a_doubled_or_missing_group_or_step_fails_the_audit(recording, tmp_path, spoil, problem):
    records = [record for _, record in Recording(RunDir(recording)).history()]
    first = next(record.event for record in records if isinstance(record.event, StepCommitted)).taken[0]
    spoilt = [replace(record, event=event) for record in records if (event := spoil(record.event, first))]
    RecordingWriter(Recording(RunDir(tmp_path / "spoilt"))).begin_segment("", 0).append(spoilt)

    output = rollbus("audit", tmp_path / "spoilt", "--json", code=1)

    assert problem in output
    assert json.loads(output.splitlines()[0])["trained_twice"] == (spoil is doubled)


def long_history(steps):
    """Steps of one trained and three dropped groups, made as they are read. Group 0 never ends."""
    result, plan = finished(0), RankPlan(max_tokens=8, ranks=[])
    yield opened(0)
    for step in range(1, steps + 1):
        first, *others = range(4 * step - 3, 4 * step + 1)
        totals = Totals(step=step, opened=4 * step + 1, trained=step, dropped={"stale": 3 * step}, settled_before=0)
        drops = [Drop(group, "stale", "") for group in others]
        yield from (opened(first, *others), replace(result, group=first))
        yield StepCommitted(taken=[AcceptedGroup(first, [])], drops=drops, plan=plan, totals=totals)
        yield trained(step)


def test_the_audits_memory_does_not_grow_with_the_history():
    def peak_bytes(steps):
        tracemalloc.start()
        try:
            found = audit(long_history(steps))
            assert (found.problems, found.trained, found.pending) == ([], steps, 1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # Remembering 8 bytes for each of the further groups would take 64 KB.
    assert peak_bytes(2100) < peak_bytes(100) + 50_000


@pytest.mark.parametrize(
    ("taken", "dropped", "problem"),
    [
        ([1], [], "more than one step trained on group 1"),
        ([2], [], "a step trained on the dropped group 2"),
        ([], [1], "a step trained on the dropped group 1"),
        ([], [2], "more than one decision dropped group 2"),
        ([2**64 - 1], [], f"step 2001 has no rollouts for group {2**64 - 1}"),
    ],
)
def test_a_group_that_is_settled_again_thousands_of_steps_later_is_found(taken, dropped, problem):
    *_, last, _ = events = list(long_history(2000))
    taken, drops = [AcceptedGroup(group, []) for group in taken], [Drop(group, "stale", "") for group in dropped]

    found = audit([*events, replace(last, taken=taken, drops=drops, totals=replace(last.totals, step=2001))])

    assert problem in found.problems


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"settled_before": 1}, "the books of step 3 lose track of group 0"),
        ({"opened": 12}, "the books of step 3 lose track of group 12"),
        ({"opened": 15}, "the books of step 3 lose track of group 13, and 1 more"),
        ({"trained": 2}, "the totals in the books of step 3 are not those of its events"),
    ],
)
def test_totals_that_do_not_follow_from_the_events_are_found(changes, problem):
    *_, last, _ = events = list(long_history(3))

    assert audit([*events, DropsCommitted(drops=[], totals=replace(last.totals, **changes))]).problems == [problem]


def test_a_recording_that_is_wrong_throughout_gives_a_short_list():
    problems = audit(event for event in long_history(500) if not isinstance(event, GroupFinished)).problems

    assert (len(problems), problems[-1]) == (101, "400 more problems of those kinds are not listed")
