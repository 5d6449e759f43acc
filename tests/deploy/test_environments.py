"""Other projects' environments, evaluation and the monitor's sinks, through the whole loop."""

import json
from pathlib import Path

import httpx
import pytest

from schemas.events import GroupFinished, WeightsPublished
from schemas.runtime.ports import PortClaims
from tests.deploy.launching import assert_whole, recorded, rollbus

SMALL = ["inference.deployment.engines_per_node=1", "packer.groups_per_step=6", "rollouts.group_size=4"]
REPEATED_DIGIT = Path(__file__).parents[1] / "producers" / "envs" / "repeated_digit.py"


def evaluations(run):
    return [json.loads(line) for line in (run.out / "eval.jsonl").read_text().splitlines()]


def scrape(port):
    """What the monitor serves to Prometheus, which is nothing until that sink has opened."""
    try:
        return httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False, timeout=60).text
    except httpx.ConnectError:
        return ""


@pytest.mark.runs
def test_a_reasoning_gym_task_and_a_verifiers_environment_train_with_their_routes_replayed(launch):
    gym = ["type=reasoning_gym", "name=chain_sum", "args.size=50", "args.max_digits=1", "args.max_terms=2"]
    envs = [*(f"env.gym.{each}" for each in gym), "env.vf.type=verifiers", f"env.vf.name={REPEATED_DIGIT}"]
    run = launch(
        "max_steps=3", "packer.max_policy_lag=0", "sampling.max_tokens=1", "rollouts.reward_processes=1", *SMALL, *envs
    )

    assert run.wait() == 0, run.output
    assert assert_whole(run, 3)["dropped"] == {}, (run.out / "logs" / "rollouts-0.log").read_text()
    assert all(line.keys() >= {"env/gym/reward_mean", "env/vf/reward_mean"} for line in run.metrics)
    assert max(line["mismatch_kl"] for line in run.metrics) < 1e-8
    assert max(line["route_disagreement"] for line in run.metrics) < 0.01
    conversations = [
        line for line in map(json.loads, rollbus("export", run.out, "--routes").splitlines()) if line["env"] == "vf"
    ]
    assert len(conversations) == 24
    assert all(line["metrics"] == {"repeated": line["reward"], "turns": 2} for line in conversations)
    assert all(line["env/vf/repeated"] == line["env/vf/reward_mean"] for line in run.metrics)
    for line in conversations:
        [sample] = line["samples"]
        first, second = (part["text"] for part in sample["parts"] if part["weights"])
        assert line["reward"] == (first == second)
        assert len(sample["routes"]) == len(sample["tokens"]) - 1


@pytest.mark.runs
def test_held_out_tasks_are_evaluated_on_one_version_each_and_every_sink_hears_of_it(launch):
    with PortClaims() as ports:
        port = ports.claim("127.0.0.1", 0, key="prometheus")
        sinks = ["tensorboard=true", f"prometheus.port={port}", "wandb.project=test", "wandb.mode=offline"]
        run = launch(
            "max_steps=20",
            "env.reverse.holdout=900",
            "eval.every=8",
            "eval.temperature=0",
            "supervisor.stop_timeout_s=120",  # It is also the time that a slow sink gets to catch up.
            *SMALL,
            *(f"monitor.{each}" for each in sinks),
            held_before=20,
        )
        # Training never waits for the monitor, so no step shows that a sink has heard of an evaluation.
        for text in 'rollbus_eval_tasks{name="reverse"} 900', "rollbus_eval_step ":
            run.wait_until(lambda text=text: text in scrape(port), f"Prometheus to get {text}")
        run.release()

    assert run.wait() == 0, run.output
    labels = {event.step: event.label for event in recorded(run, WeightsPublished)}
    assert [(line["weights"], line["eval/reverse/tasks"]) for line in evaluations(run)] == [
        (labels[step], 900) for step in (0, 8, 16, 20)
    ]
    assert len({group.task for group in recorded(run, GroupFinished)}) == 100
    assert "evaluation of step 20: reverse/reward_mean" in run.output
    for pattern in "tensorboard/events.*", "wandb/offline-run-*/*.wandb":
        [written] = [path.read_bytes() for path in run.out.glob(pattern)]
        assert written.count(b"eval/reverse/reward_mean") >= 4
        assert written.count(b"mismatch_kl") >= 20


@pytest.mark.runs
def test_an_evaluation_that_never_ends_delays_the_exit_and_is_recorded_as_far_as_it_got(launch):
    env = [f"type={Path(__file__).with_name('flaky_env.py')}:HalfStuck", "args.digits=1"]
    run = launch("max_steps=1", "eval.timeout_s=5", *SMALL, *(f"eval.env.slow.{each}" for each in env))

    assert run.wait() == 0, run.output
    last = evaluations(run)[-1]
    assert (last["step"], last["eval/slow/tasks"] + last["eval/slow/failed/unfinished"]) == (1, 10)
    assert last["eval/slow/failed/unfinished"] >= 5
