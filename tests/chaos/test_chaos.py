"""A real run under seeded faults of every kind. It must end with balanced books, and with the weights of its replay.

A seed decides the faults, and the machine's timing what they meet. A case's temporary directory has the run, each
launcher's output, and the list of its faults, `faults.log`.
"""

import os
import random
import time
from contextlib import closing
from statistics import mean

import pytest

from tests.chaos.full_disk import on_a_small_disk
from tests.chaos.journal import Journal
from tests.chaos.outcome import assert_same_as_replay, assert_survived
from tests.chaos.schedule import INJECTORS, LIGHT, Schedule
from tests.chaos.target import Target

FIRST_SEED = int(os.environ.get("CHAOS_SEED", "0"))
SEEDS = 6
FAULTS_OF_A_SEED = 167
STOPS = ["SIGTERM", "full disk", "power cut"]
FLIPS_WHILE_DOWN = ["flip in the recording", "flip in the index"]


def recipes(seed, write_model):
    """The settings of a seed beyond `run.toml`. A teacher does not go with dropping groups that lack a signal."""
    settings = [f"seed={seed}", f"model.name={write_model('model', seed)}"]
    if seed % 3 == 1:
        settings += [f"teacher.name={write_model('teacher', seed + 1)}", "trainer.loss.distill_coef=0.02"]
        settings.append("packer.drop_no_signal=false")
    if seed % 4 == 2:
        settings += ["trainer.lora.rank=4", "trainer.lr=5e-3"]
    return settings


def survive(target, journal, play, lacking, launch):
    """Start the run, `play` faults against it until none is `lacking`, and check it. Return its books.

    `play` ends with an outage that gives the run its last step. Whether a fault has struck is known only after that,
    so the finished run is now and then continued for those that missed.
    """
    for _ in range(10):
        target.start()
        steps = play()
        assert target.launch.wait() == 0, target.launch.output
        journal.settle()
        if not lacking():
            break
        journal.note(f"continuing for {lacking()}")
    assert not lacking()
    books = assert_survived(target, steps)
    journal.note("replaying")
    assert_same_as_replay(target, launch(command=("replay", target.out, "--from", "1"), out="replay"), steps)
    return books


@pytest.mark.timeout(1800)
def test_a_run_survives_one_fault_of_each_kind_that_needs_no_root(tmp_path, notes, write_model, launch):
    settings = [*recipes(0, write_model), "inference.deployment.engines_per_node=1", "checkpoint.every=2"]
    journal = Journal(tmp_path / "faults.log")

    def lacking():
        return [kind for kind in INJECTORS if kind != "full disk" and not journal.counts[kind]]

    with closing(Target(tmp_path / "run", notes, settings)) as target:
        schedule = Schedule(target, journal, random.Random(FIRST_SEED))

        def play():
            schedule.recover()
            while light := [kind for kind in ["hiccup in a write", *reversed(LIGHT)] if kind in lacking()]:
                schedule.light(light)
                schedule.recover()
            schedule.damage()
            schedule.recover()
            if "torn write" in lacking():
                schedule.strike("torn write", "weights")
                schedule.recover()
            return schedule.outage(["power cut", "SIGTERM"], FLIPS_WHILE_DOWN, is_last=True, spares_a_record=True)

        survive(target, journal, play, lacking, launch)


@pytest.mark.chaos
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + SEEDS), ids="seed{}".format)
def test_a_run_survives_many_faults_of_every_kind(seed, tmp_path, notes, write_model, launch, record_property):
    rng, journal = random.Random(seed), Journal(tmp_path / "faults.log")
    print(f"the faults are listed in {tmp_path / 'faults.log'}")

    def lacking():
        return max(FAULTS_OF_A_SEED - journal.counts.total(), 0)

    out = tmp_path / "run"
    with on_a_small_disk(out), closing(Target(out, notes, recipes(seed, write_model))) as target:
        schedule = Schedule(target, journal, rng)

        def light_burst(size):
            schedule.light(["hiccup in a write", *schedule.draw_light(size - 1)])
            schedule.recover()

        def play():
            schedule.recover()
            first_stops = rng.sample(STOPS, len(STOPS))
            for first in first_stops:
                light_burst(14)
                light_burst(14)
                for burst in [schedule.damage, schedule.crash] if first == "power cut" else [schedule.damage]:
                    burst()
                    time.sleep(rng.uniform(1, 4))  # By then the services' successors are starting.
                    schedule.light(schedule.draw_light(8))
                    schedule.recover()
                is_last = first == first_stops[-1]
                while is_last and lacking() > len(STOPS):
                    light_burst(min(lacking(), 14))
                stops = [first, *rng.sample([kind for kind in STOPS if kind != first], 2)]
                # A stop often leaves the recording no tail, so a tail that is there gets two flips.
                last_step = schedule.outage(stops, [*FLIPS_WHILE_DOWN, "flip in the recording"], is_last=is_last)
                if not is_last:
                    schedule.recover()
            return last_step

        books = survive(target, journal, play, lacking, launch)

    rewards = [line["reward_mean"] for line in target.launch.metrics]
    before, after = mean(rewards[:5]), mean(rewards[-5:])
    record_property("faults", dict(journal.counts))
    record_property("outcome", f"{journal.counts.total()} faults, reward {before:.2f} to {after:.2f}, {books}")
    assert after > before + 0.05
    assert len({line["lr"] for line in target.launch.metrics}) > 1
