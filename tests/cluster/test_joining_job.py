"""An inference job that joins a training job."""

import re
import subprocess
import sys

import pytest

from schemas.events import RosterChanged
from tests.cluster.conftest import Job, output_of
from tests.deploy.joined_runs import ON_POLICY, assert_nothing_lost_and_on_policy, steps_sampled_by
from tests.deploy.launching import EXAMPLES, recorded

pytestmark = pytest.mark.cluster
NAMES = ["joined-1-0", "joined-1-1"]


class JoiningJob(Job):
    def __init__(self, run, *overrides):
        self.out, self._login = run.out / "joined" / "1", ()
        command = [sys.executable, "-m", "deploy", "join", run.out, "--submit"]
        self.id = output_of(*command, *(f"--set={each}" for each in overrides)).split()[-1]


def test_a_job_of_two_nodes_joins_serves_and_is_cancelled_and_the_run_loses_nothing(submit):
    run = submit(EXAMPLES / "slurm" / "tiny_single_node.toml", *ON_POLICY, "inference.deployment.engines_per_node=1")
    run.wait_until(lambda: run.metrics, "a step")

    joining = JoiningJob(run, "inference.deployment.type=multi_node")
    try:
        joining.wait_until(lambda: all(len(steps_sampled_by(run, name)) >= 4 for name in NAMES), "both to serve")
        assert joining.field("NumNodes") == "2"
    finally:
        subprocess.run(["scancel", joining.id])
    joining.wait()
    changed = output_of(sys.executable, "-m", "deploy", "set", run.out, "trainer.lr=1e-5")
    first = int(re.search(r"from step (\d+)", changed)[1])
    run.wait_until(lambda: len(run.metrics) >= first + 1, "steps without that job, at another rate")
    output_of("scancel", run.id)
    run.wait()

    rosters = recorded(run, RosterChanged)
    departures = {each.name: each.reason for roster in rosters for each in roster.departures}
    assert (departures, rosters[-1].engines) == (dict.fromkeys(NAMES, "drained"), []), joining.log
    assert not joining.survivors()
    assert run.metrics[first - 2]["lr"] > 1e-5 >= run.metrics[first - 1]["lr"]
    assert_nothing_lost_and_on_policy(run)
