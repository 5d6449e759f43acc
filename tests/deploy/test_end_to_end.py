"""Whole runs, with nothing standing in for anything."""

import json
from pathlib import Path
from statistics import mean

import httpx
import pytest
from safetensors.numpy import load_file

from schemas.config.run import demo_config_path
from schemas.events import EnginesReported, GroupFinished, StepCommitted
from tests.base_models import read_tensors
from tests.consumers.trainer.training import write_model
from tests.deploy.launching import EXAMPLES, FREE_PORTS, Launch, alive, recorded
from tests.producers.engine.client import request_body

METRICS = {"step", "reward_mean", "loss", "grad_norm", "mismatch_kl", "route_disagreement", "policy_lag", "tokens"}
METRICS |= {"computed_tokens", "peak_memory_bytes", "mfu"}
ONE_ENGINE = "inference.deployment.engines_per_node=1"
on_served_engines = pytest.mark.xdist_group("served")  # Otherwise each worker would start its own.


def test_the_demo_learns_and_ends_on_its_last_weights_with_no_process_left(launch):
    run = launch("max_steps=40").wait_until_up()
    processes = run.descendants()

    assert run.wait() == 0, run.output
    assert not any(map(alive, processes))
    lines = run.metrics
    assert [line["step"] for line in lines] == list(range(1, 41))
    assert all(line.keys() >= METRICS for line in lines)
    assert mean(line["reward_mean"] for line in lines[-5:]) > mean(line["reward_mean"] for line in lines[:5]) + 0.03
    assert max(line["policy_lag"] for line in lines) <= 1
    (weights,) = (run.out / "weights").iterdir()
    assert weights.name.startswith("40-")
    assert load_file(weights / "model.safetensors")
    assert [engine.label for engine in recorded(run, EnginesReported)[-1].engines] == [weights.name] * 2
    assert json.loads((weights / "config.json").read_text())["mlp_only_layers"] == [0]

    again = launch("max_steps=40")
    assert again.wait() == 0
    assert "finished already" in again.output
    assert list((run.out / "weights").iterdir()) == [weights]


@pytest.mark.runs
def test_a_run_with_lag_0_and_half_its_groups_dropped_ends(launch):
    env = f"env.reverse.type={Path(__file__).with_name('flaky_env.py')}:HalfDropped"
    run = launch("max_steps=4", "packer.max_policy_lag=0", env, ONE_ENGINE)

    assert run.wait() == 0, run.output
    assert [(line["step"], line["policy_lag"]) for line in run.metrics] == [(step, 0) for step in (1, 2, 3, 4)]
    # On-policy, the trainer scores each token as the engine did.
    assert max(line["mismatch_kl"] for line in run.metrics) < 1e-8
    books = recorded(run, StepCommitted)[-1].totals
    assert books.trained == 4 * 32
    assert books.dropped.keys() == {"odd"}
    assert 0.35 < books.dropped["odd"] / books.opened < 0.65
    assert books.first_pending <= books.trained + books.dropped["odd"] <= books.opened


@pytest.mark.runs
def test_the_multi_turn_example_trains_on_whole_conversations_under_prefill_and_decode(launch):
    settings = ["max_steps=3", "packer.max_policy_lag=0", "inference.deployment.type=disaggregated", *FREE_PORTS]
    run = launch(*settings, command=("run", EXAMPLES / "multi_turn.toml"))

    assert run.wait() == 0, run.output
    assert [(line["step"], line["tokens"]) for line in run.metrics] == [(step, 16 * 8 * 3) for step in (1, 2, 3)]
    # A row that was lost or shifted at a turn's boundary would show in both.
    assert max(line["mismatch_kl"] for line in run.metrics) < 1e-8
    assert max(line["route_disagreement"] for line in run.metrics) < 1e-3
    assert {len(rollout.samples) for group in recorded(run, GroupFinished) for rollout in group.rollouts} == {1}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """`rollbus inference`, as a user would start it."""
    run = Launch(tmp_path_factory.mktemp("served") / "run", *FREE_PORTS, command=("inference", demo_config_path()))
    try:
        yield run.wait_until_up()
    finally:
        run.process.terminate()
        assert run.wait() == 0


@pytest.mark.runs
@on_served_engines
def test_the_one_url_serves_generation_and_no_admin_route(served):
    chat = {"messages": [{"role": "user", "content": "12"}], "max_tokens": 2}
    with httpx.Client(base_url=served.processes["router"]["url"], trust_env=False, timeout=60) as client:
        assert client.get("/v1/models").json()["data"][0]["id"] == "rollbus:tiny-moe"
        assert client.post("/v1/chat/completions", json=chat).json()["choices"]
        assert client.post("/inference/v1/generate", json=request_body([1, 2])).json()["choices"][0]["routed_experts"]
        for path in "/pause", "/collective_rpc":
            assert client.post(path, json={"method": "reload_weights"}).status_code == 401


@pytest.mark.runs
@on_served_engines
@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_short_run_on_engines_that_the_user_started_ends_with_no_process_left(launch, served, steps, lag):
    urls = {name: entry["url"] for name, entry in served.processes.items()}
    external = {"url": urls.pop("router"), "engines": list(urls.values()), "credential_file": served.out / "credential"}
    settings = [f"inference.external.{key}={value}" for key, value in external.items()]
    run = launch(f"max_steps={steps}", f"packer.max_policy_lag={lag}", *settings).wait_until_up()
    processes = run.descendants()

    assert run.wait() == 0, run.output
    assert not any(map(alive, processes))
    assert [line["step"] for line in run.metrics] == list(range(1, steps + 1))
    assert run.metrics[0]["mismatch_kl"] < 1e-8  # The engines had another run's weights before.
    assert not list((run.out / "logs").glob("engine-*"))


@pytest.mark.runs
def test_the_plain_loop_starts_from_a_models_pretrained_weights(launch, tmp_path):
    base = write_model(tmp_path / "base", "llama")
    loop = f"trainer.loop={EXAMPLES / 'own_trainer.py'}:train"

    # It knows nothing of updates, so it makes one, which moves no weight by more than the learning rate.
    run = launch("max_steps=1", f"model.name={base}", "trainer.lr=1e-5", "trainer.updates_per_step=4", loop, ONE_ENGINE)

    assert run.wait() == 0, run.output
    published = read_tensors(max((run.out / "weights").iterdir()))
    changes = [(published[name] - tensor).abs().max() for name, tensor in read_tensors(base).items()]
    assert 0 < max(changes) < 2e-5


@pytest.mark.runs
def test_a_plain_loop_in_the_trainers_place_learns(launch):
    run = launch("max_steps=40", f"trainer.loop={EXAMPLES / 'own_trainer.py'}:train", ONE_ENGINE)

    assert run.wait() == 0, run.output
    rewards = [line["reward_mean"] for line in run.metrics]
    assert mean(rewards[-5:]) > mean(rewards[:5]) + 0.03
    assert (run.out / "checkpoints" / "step_000040" / "state.pt").exists()
