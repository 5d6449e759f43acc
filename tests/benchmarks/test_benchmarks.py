"""The benchmarks run, and notice data that arrives wrong. No speed is asserted."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from benchmarks import drops, planning
from benchmarks.history.building import Shape, build
from benchmarks.workloads import Arrivals, Workload
from schemas.runtime.run_dir import RunDir
from tests.deploy.launching import rollbus


def test_the_data_path_runs_and_prints_one_object():
    arguments = ["--workload=short", "--rollouts=64", "--repeats=1", "--json"]
    output = subprocess.run([sys.executable, "-m", "benchmarks.data_path", *arguments], capture_output=True, check=True)

    figures = json.loads(output.stdout)
    assert figures["cpu_seconds"] > 0
    assert figures["stored_over_raw"] > 1


@pytest.mark.runs
def test_every_gradient_equals_trls():
    done = subprocess.run([sys.executable, "-m", "benchmarks.trl_gradients"], capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    assert "DAPO, second update" in done.stdout


@pytest.mark.runs
def test_an_engine_that_freezes_in_an_update_holds_up_no_other_and_is_replaced():
    command = [sys.executable, "-m", "benchmarks.frozen_engine", "--set=supervisor.silence_timeout_s=10"]
    done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    figures = json.loads(done.stdout)
    assert figures["resumed_while_frozen"]
    assert figures["others_replaced"] == 0


def test_the_planning_benchmark_finds_that_sharing_computes_fewer_tokens():
    result = CliRunner().invoke(planning.main)

    assert result.exit_code == 0, result.output
    rows = [line.split() for line in result.output.splitlines()[1:]]
    assert {layout for _, layout, _, _, tokens, _ in rows if float(tokens) < 1} == {"shared_tokens"}


def test_the_drops_benchmark_finds_that_a_drop_takes_as_many_bytes_in_a_larger_step():
    result = CliRunner().invoke(drops.main, ["--groups=256", "--groups=1024"])

    assert result.exit_code == 0, result.output
    small, large = (int(line.split()[1]) for line in result.output.splitlines()[1:])
    assert small <= large < 1.1 * small


def test_the_history_benchmark_builds_a_run_whose_books_balance(tmp_path):
    seed = RunDir(Path(__file__).parents[1] / "data" / "format-3")

    built = build(seed, tmp_path / "run", Shape(steps=5, groups=8, drops=True, checkpoints={3}))

    books = json.loads(rollbus("audit", built.path, "--json"))
    assert (books["trained"], books["dropped"]) == (40, {"no_signal": 40})


def test_a_changed_or_missing_sample_fails_a_benchmark():
    first, second = samples = Workload(2, 40, 64, 1, routes=True).samples()
    arrivals = Arrivals(samples)

    assert arrivals.check(first.tokens, first.logprobs, first.routes) == len(first.tokens)
    with pytest.raises(AssertionError, match="did not arrive"):
        arrivals.finish()
    with pytest.raises(AssertionError, match="arrived changed"):
        arrivals.check(second.tokens, second.logprobs, second.routes[::-1])
