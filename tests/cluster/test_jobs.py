"""Whole jobs on a real SLURM."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from schemas.events import CheckpointSaved, EnginesReported
from tests.cluster.conftest import output_of
from tests.deploy.held_rollouts import Hold
from tests.deploy.launching import EXAMPLES, assert_whole, listening, recorded

pytestmark = pytest.mark.cluster
TINY = {shape: EXAMPLES / "slurm" / f"tiny_{shape}.toml" for shape in ("single_node", "multi_node", "disaggregated")}


def processes_of(job):
    return {entry["name"]: entry for entry in json.loads((job.out / "processes.json").read_text())}


def assert_trained_on_every_engine(job, steps=5):
    assert job.wait() == "0:0", job.log
    assert [line["step"] for line in job.metrics] == list(range(1, steps + 1))
    assert not job.survivors()
    (weights,) = (job.out / "weights").iterdir()
    engines = recorded(job, EnginesReported)[-1].engines
    assert [engine.label for engine in engines] == [weights.name] * 2
    for engine in engines:
        log = (job.out / "logs" / f"{engine.name}.log").read_text()
        assert int(re.findall(r"stopping after (\d+) choices", log)[-1]) >= 8


@pytest.mark.parametrize(("shape", "nodes"), [("single_node", "1"), ("multi_node", "3"), ("disaggregated", "3")])
def test_each_shape_trains_with_every_engine_and_leaves_nothing(submit, shape, nodes):
    job = submit(TINY[shape], out="""it's 100% "a" $run""")

    assert_trained_on_every_engine(job)
    assert job.field("NumNodes") == nodes


def test_behind_a_real_envoy_a_job_trains_with_the_endpoints_that_the_picker_is_given(submit, servers, tmp_path):
    picker = tmp_path / "epp"
    picker.write_text(f'#!/bin/sh\nexec {servers}/python {Path(__file__).with_name("picker.py")} "$@"\n')
    picker.chmod(0o755)
    router = [f"inference.router.{each}" for each in ("type=llm-d", f"envoy={servers}/envoy", f"epp={picker}")]
    hold = Hold(tmp_path / "run", after_step=3)
    job = submit(TINY["multi_node"], *router, *hold.settings)
    job.wait_until(lambda: "every process is up" in job.log, "the start")

    url = processes_of(job)["router"]["url"]
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        assert client.get("/v1/models").status_code == 200
        assert client.post("/pause").status_code == 404
        # Were this followed, nothing would answer there.
        assert client.get("/v1/models", headers={"x-gateway-destination-endpoint": "127.0.0.1:1"}).status_code == 200
    hold.release()
    assert_trained_on_every_engine(job)


@pytest.mark.parametrize("name", ["multi_node_llmd", "disaggregated_llmd"])
def test_envoy_accepts_its_config(servers, tmp_path, name):
    output_of(
        sys.executable, "-m", "deploy", "submit", EXAMPLES / "slurm" / f"{name}.toml", "--dry-run", "--out", tmp_path
    )

    output_of(servers / "envoy", "--mode", "validate", "-c", tmp_path / "llm-d" / "envoy.json")


@pytest.mark.parametrize("config", sorted((EXAMPLES / "slurm").glob("*.toml")), ids=lambda path: path.stem)
def test_every_examples_script_passes_shellcheck(tmp_path, config):
    if not shutil.which("shellcheck") and os.geteuid() != 0:
        pytest.skip("shellcheck is not installed, and installing it needs root")
    out = tmp_path / "it's a run"
    output_of(sys.executable, "-m", "deploy", "submit", config, "--dry-run", "--out", out)

    output_of("shellcheck", out / "job.sbatch")


def test_an_inference_job_answers_at_one_url_and_scancel_leaves_nothing(submit):
    job = submit(
        TINY["multi_node"],
        "slurm.gpus_per_node=2",
        "inference.deployment.engines_per_node=2",
        flags=["--inference-only"],
    )
    job.wait_until(lambda: "the URL for generation is" in job.log, "the URL")
    url, processes = re.search(r"the URL for generation is (\S+)", job.log)[1], processes_of(job)
    engines = [processes[f"engine-{rank}"] for rank in range(4)]

    assert url == "http://127.0.0.11:8000"
    assert [each["url"] for each in engines] == [
        f"http://127.0.0.{n}:{port}" for n in (11, 12) for port in (8100, 8101)
    ]
    assert [psutil.Process(each["pid"]).environ()["CUDA_VISIBLE_DEVICES"] for each in engines] == ["0", "1"] * 2
    chat = {"messages": [{"role": "user", "content": "12"}], "max_tokens": 2}
    assert httpx.post(f"{url}/v1/chat/completions", json=chat, trust_env=False, timeout=60).json()["choices"]
    second = subprocess.run(job.command, capture_output=True, text=True)
    assert second.returncode
    assert "another launcher is running" in second.stderr
    assert job.survivors()

    output_of("scancel", job.id)
    job.wait()
    assert not job.survivors()
    assert not any(listening(entry["url"]) for entry in processes.values())


def test_the_jobs_exit_code_is_the_culprits(submit, tmp_path):
    (tmp_path / "env.py").write_text(
        "import os\nfrom producers.envs.reverse_digits import ReverseDigits\n"
        "class Env(ReverseDigits):\n    async def rollout(self, task, chat):\n        os._exit(3)\n"
    )
    job = submit(TINY["multi_node"], f"env.reverse.type={tmp_path}/env.py:Env", "supervisor.max_restarts=0")

    assert job.wait() == "3:0", job.log
    assert "error: on node2: rollouts-0 exited with code 3" in job.log
    assert not job.survivors()


def test_at_the_time_limit_a_job_checkpoints_and_is_requeued_onto_an_empty_broker(submit, tmp_path):
    hold = Hold(tmp_path / "run", after_step=6)
    settings = ["max_steps=10", "checkpoint.every=1000", "inference.deployment.engines_per_node=1"]
    job = submit(TINY["single_node"], *settings, *hold.settings)
    job.wait_until(lambda: job.metrics, "a step")

    output_of("scancel", "--batch", "--signal=USR1", job.id)
    job.wait_until(lambda: job.field("JobState") == "PENDING", "the job to be requeued")
    hold.release()
    # SLURM would wait two minutes, until the first attempt's credential has expired. It takes a new one a second later.
    output_of("scontrol", "update", f"JobId={job.id}", "StartTime=now+2")

    assert job.wait() == "0:0", job.log
    assert job.field("Restarts") == "1"
    assert_whole(job, 10)
    assert recorded(job, CheckpointSaved)[0].step < 10
    assert len(list((job.out / "recording").glob("*.log"))) == 2


def test_scancel_checkpoints_though_every_process_gets_its_sigterm(submit):
    settings = ["max_steps=1000", "checkpoint.every=1000", "trainer.ranks=2"]
    job = submit(TINY["multi_node"], *settings)
    job.wait_until(lambda: len(job.metrics) >= 2, "two steps")
    trained = len(job.metrics)

    output_of("scancel", job.id)

    job.wait()
    (saved,) = recorded(job, CheckpointSaved)
    assert saved.step == len(job.metrics) >= trained
    assert f"stopped by SIGTERM\nsaved through step {saved.step}" in job.log
    assert not job.survivors()


def test_a_trainer_on_two_nodes_is_replaced_whole_when_a_rank_dies(submit, tmp_path):
    hold = Hold(tmp_path / "run", after_step=6)
    settings = ["max_steps=8", "checkpoint.every=2", "trainer.ranks=2", "slurm.trainer_nodes=2"]
    job = submit(TINY["single_node"], *settings, "inference.deployment.engines_per_node=1", *hold.settings)
    job.wait_until(lambda: len(job.metrics) >= 3, "a step past the checkpoint")

    psutil.Process(processes_of(job)["trainer-node1"]["pid"]).kill()
    job.wait_until(lambda: "; restart 1 of" in job.log, "the restart")
    hold.release()

    assert job.wait() == "0:0", job.log
    assert_whole(job, 8)
