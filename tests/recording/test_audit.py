import json

import pytest
from msgspec.structs import replace

from bus.recording.audit import audit
from bus.recording.reader import Recording
from bus.recording.writer import RecordingWriter
from schemas.events import GroupFinished, GroupsOpened, StepCommitted, StepTrained
from schemas.runtime.run_dir import RunDir
from tests.bus.histories import random_history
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
        (without(StepCommitted), "in the place of step 2 is step 3"),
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
