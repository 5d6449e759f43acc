"""The story of docs/going-back.md, with the commands that the page gives."""

import json
import re
import shlex
import subprocess
import sys

import pytest

from tests.deploy.launching import EXAMPLES, read_metrics, rollbus

PAGE = EXAMPLES.parent / "docs" / "going-back.md"


def held_out_reward(out):
    last = json.loads((out / "eval.jsonl").read_text().splitlines()[-1])
    assert last["step"] == 60
    return last["eval/held_out/reward_mean"]


@pytest.mark.runs
def test_a_fork_from_before_a_faulty_reward_ends_as_a_run_that_never_had_it(tmp_path):
    def run(command):
        arguments = [sys.executable, "-m", "deploy", *shlex.split(command)[1:]]
        done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=500, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    (tmp_path / "examples").symlink_to(EXAMPLES)
    begin, break_reward, rescore, fork, clean = re.findall(r"^rollbus .*", PAGE.read_text(), re.MULTILINE)
    parent, mended = tmp_path / "runs" / "parent", tmp_path / "runs" / "mended"

    run(begin)
    run(break_reward)
    found = json.loads(run(f"{rescore} --json"))
    forked = run(fork)
    run(clean)

    assert found["first_step"] == 10
    assert "--step 9 " in found["fork_command"]
    assert "9 steps" in forked
    assert [line["loss"] for line in read_metrics(mended)[:9]] == [line["loss"] for line in read_metrics(parent)[:9]]
    # Two standard errors of 80 tasks are at most 0.11.
    assert held_out_reward(mended) == pytest.approx(held_out_reward(tmp_path / "runs" / "clean"), abs=0.11)
    assert held_out_reward(mended) > 0.85
    assert held_out_reward(parent) < 0.7
    for out in parent, mended:
        assert "the books balance" in rollbus("audit", out)
