"""A whole run that keeps models, and `rollbus eval` on the best of them."""

import json
import os
import signal

import pytest

from schemas.config.run import demo_config_path
from tests.deploy.launching import FREE_PORTS

SETTINGS = ["inference.deployment.engines_per_node=1", "env.reverse.holdout=100", "eval.temperature=0"]
TRAINING = ["max_steps=6", "eval.every=2", "packer.groups_per_step=8", "trainer.warmup_steps=0", "checkpoint.every=2"]
METRIC = "eval/reverse/reward_mean"


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.runs
def test_after_a_killed_evaluator_the_best_model_scores_under_rollbus_eval_as_it_did_in_the_run(launch, tmp_path):
    run = launch(*SETTINGS, *TRAINING, "keep_models.every=3", f"keep_models.best={METRIC}", held_before=6)
    kept = run.out / "kept_models"
    run.wait_until((kept / "best").exists, "a best model")
    os.kill(run.processes["evaluator"]["pid"], signal.SIGKILL)
    run.release()

    assert run.wait() == 0, run.output
    best = max(read_lines(run.out / "eval.jsonl"), key=lambda line: line[METRIC])
    assert f"best model, of step {best['step']}: " in run.output
    name = f"best-{best['weights']}"
    assert {path.name for path in kept.iterdir()} == {"best", name, f"{name}.json", "step_000003", "step_000006"}
    [final] = (run.out / "weights").glob("6-*/model.safetensors")
    assert (kept / "step_000006" / "model.safetensors").read_bytes() == final.read_bytes()
    assert (kept / "step_000003" / "model.safetensors").read_bytes() != final.read_bytes()

    command = ("eval", demo_config_path())
    scoring = launch(*SETTINGS, *FREE_PORTS, f"model.name={kept / 'best'}", command=command, out=tmp_path / "scored")

    assert scoring.wait() == 0, scoring.output
    assert {path.stem for path in (scoring.out / "logs").iterdir()} == {"engine-0", "router", "evaluator"}
    tasks = [
        [
            (line["task"], line["rewards"])
            for line in read_lines(out / "evaluations" / f"step_{step:06}" / "tasks.jsonl")
        ]
        for out, step in ((run.out, best["step"]), (scoring.out, 0))
    ]
    assert tasks[0] == tasks[1]
