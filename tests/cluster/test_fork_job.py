"""A fork that is prepared on the login node, and catches up in its job."""

import shutil
from pathlib import Path

import pytest

from schemas.runtime.run_dir import RunDir
from tests.deploy.launching import assert_whole, rollbus

pytestmark = pytest.mark.cluster


def test_a_submitted_fork_catches_up_on_the_trainers_node_and_goes_on(submit, tmp_path):
    parent = shutil.copytree(Path(__file__).parents[1] / "data" / "format-1", tmp_path / "parent")
    fork = RunDir(tmp_path / "run")
    rollbus("fork", parent, "--step=3", "--out", fork.path, "--no-run", "--set=trainer.lr=1e-4")
    assert list(fork.saved_checkpoints()) == [2]

    job = submit(fork.config, "slurm.gpus_per_node=0", "slurm.trainer_nodes=1")

    assert job.wait() == "0:0", job.log
    assert f"job {job.id} on node2; run directory: {fork.catch_up}" in job.log
    assert f"job {job.id} on node1, node2; run directory: {fork.path}\n" in job.log
    assert "trained step 3 again" in job.log
    assert job.metrics[3]["mismatch_kl"] < 1e-9
    assert_whole(job, 4)
    assert not job.survivors()
