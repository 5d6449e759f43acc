"""A whole run with a group reward, metrics by source, the rules for long replies, and credit for turns."""

import json
from pathlib import Path

import pytest

from tests.deploy.launching import assert_whole, rollbus

pytestmark = pytest.mark.runs

TWO_TURNS = Path(__file__).parents[2] / "benchmarks" / "learning_tasks" / "credit.py"
RANKING = """
async def rank(completions, task):
    order = sorted(range(len(completions)), key=completions.__getitem__)
    return [{"score": order.index(index), "size": len(order), "pred": text} for index, text in enumerate(completions)]
"""


def test_they_train_evaluate_export_and_replay_to_the_same_losses(launch, tmp_path):
    rows = [{"prompt": str(number), "about": {"source": f"set/{number % 2}"}} for number in range(20)]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "ranking.py").write_text(RANKING)
    ranked = [f"tasks={tmp_path}/tasks.jsonl", f"reward={tmp_path}/ranking.py:rank", "score_groups=true", "holdout=11"]
    turns = [f"type={TWO_TURNS}:FirstTurnMatters", "args.credit=true", "turn_discount=0.5", "overlong_buffer_tokens=2"]
    settings = ["max_steps=3", "packer.groups_per_step=6", "rollouts.group_size=4", "eval.rollouts=3"]
    settings.append("packer.max_policy_lag=0")  # With a lag, a step takes the quickest groups, and may lack an env.
    settings += [f"env.ranked.{each}" for each in [*ranked, "split_by=about.source"]]
    settings += [f"env.turns.{each}" for each in turns]
    run = launch(*settings, "env.reverse.at_limit=mask", "inference.deployment.engines_per_node=1")

    assert run.wait() == 0, run.output
    assert assert_whole(run, 3)["dropped"] == {}
    assert {(line["env/ranked/reward_mean"], line["env/ranked/size"]) for line in run.metrics} == {(1.5, 4)}
    evaluation = json.loads((run.out / "eval.jsonl").read_text().splitlines()[-1])
    assert (evaluation["eval/ranked.set_0/reward_mean"], evaluation["eval/ranked.set_1/size"]) == (1, 3)
    exported = [json.loads(line) for line in rollbus("export", run.out).splitlines()]
    assert {line["finish_reason"] for line in exported if line.get("masked")} == {"length"}
    assert {len(line["turn_returns"]) for line in exported if line["env"] == "turns"} == {2}

    replay = launch(command=("replay", run.out), out="replay")
    assert replay.wait() == 0, replay.output
    for name in "loss", "grad_norm", "tokens":
        assert [line[name] for line in replay.metrics] == pytest.approx([line[name] for line in run.metrics], abs=1e-6)
