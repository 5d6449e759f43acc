"""The committed LoRA run of format 4. It has the stored files that the other committed runs lack."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from bus.recording.best_model import read_best
from bus.recording.evaluations import read_results, read_rollouts, read_summaries
from bus.recording.fates import fates
from bus.recording.history import History
from bus.task_rewards import TaskRewards
from consumers.monitor.feed import Feed, Point
from consumers.trainer.modeling.lora import adapted_weights
from consumers.trainer.state.checkpoint import load_checkpoint
from deploy.startup.final_weights import final_weights
from deploy.startup.preflight import check_contents, check_inputs
from deploy.startup.resume import ResumeRefused
from schemas.config.loading import load_config
from schemas.events import Rewound
from schemas.model.adapter_files import read_adapter
from schemas.runtime.bad_tasks import BadTasks
from schemas.runtime.mode import resolve_mode
from schemas.runtime.run_dir import RunDir
from schemas.runtime.task_table import Job
from tests.consumers.trainer.training import ONE_RANK, assert_identical, learner_for, model_for
from tests.deploy.launching import rollbus

FORMAT_4_LORA = Path(__file__).parents[1] / "data" / "format-4-lora"


@pytest.fixture
def run_dir(tmp_path):
    """A copy of the committed run: 5 steps of 2 groups, with a checkpoint at step 5."""
    return RunDir(shutil.copytree(FORMAT_4_LORA, tmp_path / "recorded", symlinks=True))


def test_its_payloads_are_read_from_events_and_from_the_recorders_file(run_dir):
    history = History(run_dir)
    inline, in_a_file = (history.groups_of(step)[0] for step in (2, 3))
    dropped = [json.loads(line) for line in rollbus("export", run_dir.path, "--dropped").splitlines()]

    assert json.loads(rollbus("audit", run_dir.path, "--json"))["trained"] == 10
    assert inline.payload.inline
    assert in_a_file.payload.inline is None
    assert (len(history.samples(inline)), len(history.samples(in_a_file))) == (4, 96)
    unwanted = next(group for group in dropped if group["reason"] == "unwanted")
    assert (unwanted["task"], unwanted["prompt"], unwanted["engines"]) == (1, "001", ["engine-0"])


def test_its_checkpoint_holds_the_adapter_that_it_published(run_dir):
    config = load_config(run_dir.config)
    weights = final_weights(run_dir, resolve_mode(run_dir, config.max_steps))
    model = model_for(config)

    load_checkpoint(learner_for(model, config).optimizer, ONE_RANK, 5, run_dir.checkpoint(5))

    assert (weights.step, weights.damage) == (5, None)
    published = read_adapter(weights.path / "adapter").factors
    assert {factors.up.ndim for factors in published.values()} == {2, 3}
    assert all(torch.any(factors.up != 0) for factors in published.values())
    assert_identical(dict(adapted_weights(model)), published)


def test_its_identity_allows_a_resume_with_the_same_adapters_only(run_dir):
    def check(*overrides):
        config = load_config(run_dir.config, overrides)
        mode = resolve_mode(run_dir, config.max_steps)
        check_contents(config, run_dir, mode, check_inputs(config, run_dir, mode))

    check()
    with pytest.raises(ResumeRefused, match=r"trainer\.lora\.rank: the run has 2"):
        check("trainer.lora.rank=4")


def test_its_evaluations_and_kept_models_are_whole(run_dir):
    results = list(read_results(run_dir, 5))
    verdicts = rollbus("verify", run_dir.path).splitlines()

    assert [summary.step for summary in read_summaries(run_dir)] == [0, 3, 5]
    assert {result.split for result in results} == {"0", "1"}
    assert [len(read_rollouts(run_dir, 5, result)) for result in results] == [2] * 4
    assert read_best(run_dir) == read_summaries(run_dir)[1]
    assert [line.rpartition(": ")[2] for line in verdicts] == ["whole"] * 4


def test_its_tasks_rewards_are_those_of_its_latest_groups(run_dir):
    saved, recorded = TaskRewards(["digits"]), TaskRewards(["digits"])
    saved.load(run_dir)
    for fate in fates(History(run_dir)):
        recorded.note(fate.result)

    rewards = [saved.mean_reward("digits", task) for task in range(6)]
    assert rewards == [recorded.mean_reward("digits", task) for task in range(6)]
    assert [task for task, reward in enumerate(rewards) if reward is None] == [1, 2]


def test_its_bad_task_stays_dropped(run_dir):
    bad_tasks = BadTasks(run_dir)
    bad_tasks.refresh()

    assert bad_tasks.verdict(Job("digits", 2, held_out=False, number=100)).reason == "worker_killed"


def test_its_sink_gets_no_step_twice(run_dir):
    sent = []
    sink = SimpleNamespace(write=lambda step, _: sent.append(step), close=lambda: None)
    feed = Feed("tensorboard", lambda: sink, run_dir.sink_cursor("tensorboard"))

    feed.rewind(Rewound(step=2, first_group=10, superseded=0))
    for step in range(1, 7):
        feed.put(Point("trained", step, {"loss": 0}))
    feed.finish()

    assert feed.join(60)
    assert sent == [6]


def test_its_bundle_has_what_a_replay_of_the_superseded_step_needs(run_dir):
    bundle = RunDir(run_dir.path / "bundle")
    config, history = load_config(bundle.config), History(bundle)
    mode = resolve_mode(bundle, config.max_steps)
    original = json.loads((run_dir.superseded(10) / "metrics.jsonl").read_text().splitlines()[-1])

    check_contents(config, bundle, mode, None)
    load_checkpoint(learner_for(model_for(config), config).optimizer, ONE_RANK, 2, bundle.checkpoint(2))

    assert (mode.name, mode.replay.first_step, mode.last_step) == ("replay", 3, 3)
    assert mode.replay.recorded == {3: {name: original[name] for name in ("loss", "grad_norm")}}
    assert history.recording.checkpoint_step() == 2
    assert [len(history.samples(group)) for group in history.groups_of(3)] == [4, 4]
