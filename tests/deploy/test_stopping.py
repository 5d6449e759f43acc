"""Stopping a run by a signal, and on a disk that takes no more writes."""

import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from deploy.startup.rollback import read_settings_files
from schemas.runtime.run_dir import RunDir
from tests.deploy.launching import alive, assert_whole, rollbus, write_metrics
from tests.waiting import wait_until

ONE_ENGINE = "inference.deployment.engines_per_node=1"


@pytest.mark.runs
def test_a_stopped_run_keeps_its_steps_and_a_resume_that_the_trainer_refuses_keeps_its_settings(launch):
    settings = [ONE_ENGINE, "max_steps=1000", "checkpoint.every=1000"]
    run = launch(*settings)
    run.wait_until(lambda: run.metrics, "a step")
    asked_at = len(run.metrics)
    answered = int(re.search(r"checkpoint of step (\d+)", rollbus("checkpoint", run.out))[1])
    assert answered >= asked_at
    run.wait_until(lambda: len(run.metrics) > answered, "a step past the checkpoint")
    signalled_at = len(run.metrics)

    run.process.terminate()

    assert run.wait() == 143
    saved = max(RunDir(run.out).saved_checkpoints())
    assert saved >= signalled_at
    assert run.output.endswith(f"saved through step {saved}: {RunDir(run.out).checkpoint(saved)}\n")
    assert "out of rotation" not in run.output
    # The packer works until it is stopped, and the weights of `saved` let it commit max_policy_lag + 1 more steps.
    assert_whole(run, saved, ahead=2)

    before = read_settings_files(RunDir(run.out))
    (run.out.parent / "loop.py").write_text("def train(config, session):\n    pass\n")
    refused = launch(*settings, f"trainer.loop={run.out.parent}/loop.py:train")
    assert refused.wait() == 2
    assert "trainer.loop returned" in refused.output
    assert read_settings_files(RunDir(run.out)) == before


def test_the_deadline_ends_the_wait_for_a_checkpoint_and_names_the_lost_steps(launch):
    run = launch(ONE_ENGINE, "supervisor.checkpoint_timeout_s=0.5", stand_ins=True).wait_until_up()
    write_metrics(run.out, 3)

    run.process.terminate()

    assert run.wait() == 143
    assert "no checkpoint came in 0.5 s (supervisor.checkpoint_timeout_s)" in run.output
    assert "lost: the training of steps 1 to 3" in run.output


def test_only_a_second_ctrl_c_cuts_the_wait_short_and_meanwhile_only_what_a_checkpoint_needs_restarts(launch):
    run = launch(ONE_ENGINE, "supervisor.checkpoint_timeout_s=3600", stand_ins=True).wait_until_up()
    write_metrics(run.out, 3)
    descendants, before = run.descendants(), run.processes

    run.process.send_signal(signal.SIGINT)
    run.wait_until(lambda: "stopping after a checkpoint that holds step 3" in run.output, "the notice")
    run.process.terminate()
    for name in "engine-0", "nats":
        psutil.Process(before[name]["pid"]).kill()
    run.wait_until(lambda: run.processes.get("nats", before["nats"]) != before["nats"], "a new broker")
    assert run.processes["trainer"] == before["trainer"]
    run.process.send_signal(signal.SIGINT)

    assert run.wait() == 130
    assert "engine-0 was ended" not in run.output
    assert "lost: the training of steps 1 to 3" in run.output
    assert not any(map(alive, descendants))


def test_steps_that_an_earlier_launch_trained_are_not_waited_for(launch, run_dir):
    write_metrics(run_dir.path, 3)
    run = launch(ONE_ENGINE, "supervisor.checkpoint_timeout_s=3600", stand_ins=True)
    run.wait_until(run_dir.processes.exists, "the first process")

    run.process.terminate()

    assert run.wait() == 143
    assert "after a checkpoint" not in run.output


@pytest.fixture
def own_mounts(tmp_path):
    """A command prefix for a mount namespace in which `tmp_path/disk` is a small disk, and that disk as seen from here."""
    if os.geteuid() != 0 or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("a mount namespace needs root")
    (disk := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=8m disk "$0" && echo mounted && read -r _'
    command = ["unshare", "--mount", "sh", "-c", script, disk]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this container forbids mounting")
        yield (
            ["nsenter", f"--target={holder.pid}", "--mount", f"--wd={Path.cwd()}"],
            Path(f"/proc/{holder.pid}/root{disk}"),
        )


@pytest.mark.runs
@pytest.mark.parametrize("cause", ["Read-only file system", "No space left on device"])
def test_a_disk_that_takes_no_more_writes_gives_one_line_in_mid_run_and_at_launch(launch, own_mounts, tmp_path, cause):
    under, seen_from_here = own_mounts
    disk = tmp_path / "disk"
    run = launch(ONE_ENGINE, out="disk", stand_ins=True, under=under).wait_until_up()
    descendants = run.descendants()

    def fill_and_see_if_it_has_ended():
        """Replacing a file frees the old one's page, and one free page is enough for every heartbeat."""
        has_ended = run.process.poll() is not None  # First, so that what the run frees as it ends is filled too.
        with suppress(OSError), (seen_from_here / "filler").open("ab", buffering=0) as filler:
            filler.write(bytes(8 << 20))
        return has_ended

    if cause.startswith("Read-only"):
        subprocess.run([*under, "mount", "--bind", "-o", "ro", disk, disk], check=True)
    else:
        wait_until(fill_and_see_if_it_has_ended, what="the run to end")

    assert run.wait() == 2
    again = launch(ONE_ENGINE, "max_steps=7", out="disk", stand_ins=True, under=under)
    assert again.wait() == 2
    for output in run.output, again.output:
        assert re.search(rf"^error: .*cannot write to .*: {cause}\n\Z", output, re.MULTILINE), output
        assert "Traceback" not in output
    assert not any(map(alive, descendants))
