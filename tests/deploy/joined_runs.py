"""Checking a run that engines have joined and left."""

import json

from bus.recording.reader import Recording
from schemas.events import GroupFinished, StepCommitted, WeightsPublished
from schemas.runtime.run_dir import RunDir
from tests.deploy.launching import recorded, rollbus

ON_POLICY = ["max_steps=100000", "packer.max_policy_lag=0", "packer.groups_per_step=8", "trainer.warmup_steps=0"]
"""With these, each step has one set of wanted weights, and `mismatch_kl` shows whether the engines had them."""
ROUNDING_KL = 1e-9
"""float32's rounding gives under 1e-12. An engine that is one update behind gives over 1e-5."""


def steps_sampled_by(run, name):
    """The steps of the weights with which the engine `name` has sampled a rollout."""
    if not Recording(RunDir(run.out)).committed_step():
        return set()
    return {group.oldest_step for group in recorded(run, GroupFinished) if [name] in group.engines}


def assert_nothing_lost_and_on_policy(run):
    books = json.loads(rollbus("audit", run.out, "--json"))
    assert (books["dropped"], books["trained_twice"], books["opened"]) == ({}, 0, books["trained"] + books["pending"])
    assert max(line["mismatch_kl"] for line in run.metrics) < ROUNDING_KL
    labels = {weights.step: weights.label for weights in recorded(run, WeightsPublished)}
    groups = {group.group: group for group in recorded(run, GroupFinished)}
    for manifest in recorded(run, StepCommitted):
        for group in (groups[taken.group] for taken in manifest.taken):
            assert {span.label for sample in group.samples() for span in sample.sampled} == {labels[manifest.step - 1]}
            assert len(group.engines) == len(group.rollouts)
            assert all(group.engines)
