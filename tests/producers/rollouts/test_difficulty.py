import random

import msgspec
import pytest
from msgspec.structs import replace

from bus.task_rewards import TaskRewards
from producers.envs.mixture import Assignment
from producers.rollouts.difficulty import DifficultySampler
from schemas.config.rollouts import DifficultyConfig
from schemas.events import Rollout
from tests.bus.histories import finished


def result(group, task, *rewards):
    return replace(finished(group), task=task, rollouts=[Rollout(reward, "stop", []) for reward in rewards])


@pytest.mark.parametrize(
    ("rewards", "reason", "share"),
    [((1, 1), "skipped_easy", 0.9), ((0, 0), "skipped_hard", 0.5), ((0, 1), None, 0), (None, None, 0)],
)
def test_a_task_is_skipped_as_often_as_its_latest_reward_says(rewards, reason, share):
    sampler = DifficultySampler({"env": DifficultyConfig()}, seed=0)
    if rewards:
        sampler.rewards.note(result(5, 7, *rewards))
        sampler.rewards.note(result(4, 7, 0.5, 0.5))

    skipped = [drop for group in range(4000) if (drop := sampler.skip(group, Assignment("env", None, 7)))]

    assert len(skipped) / 4000 == pytest.approx(share, abs=0.03)
    assert {drop.reason for drop in skipped} <= {reason}
    assert sampler.skip(0, Assignment("other", None, 7)) is None


@pytest.mark.parametrize("seed", range(5))
def test_the_saved_table_and_the_rest_of_the_log_give_the_whole_table_however_they_overlap(run_dir, seed):
    rng = random.Random(seed)
    events = [result(group, rng.randrange(20), rng.random()) for group in range(100)]
    expected = {event.task: event.rollouts[0].reward for event in events}
    rng.shuffle(events)
    saved_at = rng.randrange(100)
    recorder, worker = TaskRewards(["env"]), TaskRewards(["env"])

    for event in events[:saved_at]:
        recorder.note(event)
    recorder.save(run_dir)
    for event in events[rng.randint(0, saved_at) :]:
        worker.note(event)
    worker.load(run_dir)

    assert {task: worker.mean_reward("env", task) for task in expected} == expected


def test_any_flipped_bit_or_cut_in_the_saved_table_gets_a_warning_and_none_of_it_is_used(run_dir, caplog):
    saved = TaskRewards(["env"])
    saved.note(result(5, 3, 0.25))
    saved.save(run_dir)
    whole = run_dir.task_rewards.read_bytes()
    flipped = [(int.from_bytes(whole) ^ 1 << bit).to_bytes(len(whole)) for bit in range(8 * len(whole))]

    for data in [*flipped, *(whole[:size] for size in range(len(whole)))]:
        run_dir.task_rewards.write_bytes(data)
        caplog.clear()
        loaded = TaskRewards(["env"])
        loaded.load(run_dir)

        assert loaded.mean_reward("env", 3) is None
        assert f"{run_dir.task_rewards} is damaged" in caplog.text


def test_a_table_that_was_saved_without_a_checksum_still_loads(run_dir):
    run_dir.task_rewards.write_bytes(msgspec.msgpack.encode({"env": {3: [5, 0.25]}}))
    loaded = TaskRewards(["env"])

    loaded.load(run_dir)

    assert loaded.mean_reward("env", 3) == 0.25
