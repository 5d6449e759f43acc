"""`rollbus doctor --submit`: the doctor as a short job. Its script runs `python -m deploy.slurm.doctor DIR`."""

import math
import os
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from deploy.console.display import say
from deploy.doctor.examination import Selection, examine, report_on_sigterm
from deploy.doctor.nodes import AGENT, Site
from deploy.multinode.layout import count_nodes
from deploy.planning.offline import cached_datasets_env
from deploy.slurm.commands import node_addresses, queued_job, slurm, srun_on_each_node
from deploy.slurm.script import sbatch_script
from deploy.startup.preflight import check_inputs
from schemas.config.loading import dump_config, load_config
from schemas.config.run import RunConfig
from schemas.config.slurm import SlurmConfig
from schemas.errors import EXIT_FAILED, RollbusError, RunError
from schemas.runtime.files import write_atomically, writing
from schemas.runtime.mode import RunMode
from schemas.runtime.run_dir import RunDir

_SELECTION = "checks.json"
_EXIT_CODE = "exit-code"
_TIME_OPTIONS = ("time", "time-min")
_LONGEST_POLL_S = 10
_FILE_DELAY_S = 60
"""How long NFS may take to show one machine what another has written."""


def submit_doctor(config: RunConfig, directory: Path, selection: Selection) -> int:
    """Queue the checks on as many nodes as the run would take, show their output, and return their exit code."""
    if not shutil.which("sbatch"):
        raise RunError(
            "sbatch is not on PATH; run this on a SLURM cluster, or leave out --submit to check this machine"
        )
    files, mode = RunDir(directory), RunMode("train", config.max_steps)
    nodes = sum(count_nodes(config, mode))
    if cached_datasets_env(config):  # As `submit` does, since compute nodes may not reach the hub.
        check_inputs(config, files, mode)
    minutes = math.ceil(sum(map(selection.timeout_of, selection.checks())) / 60) + 1
    settings = short_job(config.slurm, minutes)
    never_requeued = RunMode("serve", last_step=0)
    script = sbatch_script(
        settings, files, never_requeued, nodes=nodes, directory=Path.cwd(), module="deploy.slurm.doctor"
    )
    with writing(directory):
        write_atomically(files.config, dump_config(config).encode())
        write_atomically(files.path / _SELECTION, msgspec.json.encode(selection))
        write_atomically(files.job_script, script.encode())
        write_atomically(files.job_log)
        write_atomically(files.path / _EXIT_CODE)
    job = slurm("sbatch", "--parsable", str(files.job_script)).strip().partition(";")[0]
    say(f"job {job} checks {nodes} nodes, for at most {minutes} minutes; after Ctrl-C it goes on, into {files.job_log}")
    return _follow(files, job)


def short_job(settings: SlurmConfig, minutes: int) -> SlurmConfig:
    """Give the run's job the doctor's name and time limit. A limit in `slurm.options` would override that."""
    options = {name: value for name, value in settings.options.items() if name.replace("_", "-") not in _TIME_OPTIONS}
    update = {"time": str(minutes), "job_name": f"{settings.job_name}-doctor", "options": options}
    return settings.model_copy(update=update)


def _follow(files: RunDir, job: str) -> int:
    """Print the job's log as it grows, until the job has left the queue."""
    shown, pause_s = 0, 0.5
    while queued_job(files.job_script):
        shown = _show_new_lines(files.job_log, shown)
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.1, _LONGEST_POLL_S)
    deadline = time.monotonic() + _FILE_DELAY_S
    # Each file is opened anew, and existed before the job: NFS then shows all that has been written and closed.
    while not (code := (files.path / _EXIT_CODE).read_text()) and not files.job_log.read_bytes():
        if time.monotonic() > deadline:
            break
        time.sleep(1)
    if not _show_new_lines(files.job_log, shown):
        raise RunError(
            f"job {job} has ended, and wrote nothing to {files.job_log}. Unless it was cancelled, its first node "
            f"cannot write there: put --out on a file system that every node mounts at the same path"
        )
    if not code:
        raise RunError(f"job {job} ended before the checks did; its output is above. Look at slurm.setup first")
    return int(code)


def _show_new_lines(log: Path, shown: int) -> int:
    """Print the whole lines after the first `shown` bytes, and return how many bytes are shown now."""
    with suppress(OSError):
        lines, newline, _ = log.read_bytes()[shown:].rpartition(b"\n")
        if newline:
            say(lines.decode(errors="replace"))
            return shown + len(lines) + 1
    return shown


def _examine_job(files: RunDir) -> int:
    addresses = node_addresses(os.environ["SLURM_JOB_NODELIST"])
    site = Site(
        addresses=addresses,
        agent_commands=[srun_on_each_node(len(addresses), AGENT)],
        train_command=lambda run: [sys.executable, "-P", "-m", "deploy.slurm.job", str(run), "train"],
        in_job=True,
    )
    selection = msgspec.json.decode((files.path / _SELECTION).read_bytes(), type=Selection)
    config = load_config(files.config)
    for name, value in cached_datasets_env(config).items():
        os.environ.setdefault(name, value)
    return examine(config, files.path, site, selection)


def main(directory: Path) -> int:
    report_on_sigterm()
    try:
        code = _examine_job(RunDir(directory))
    except RollbusError as error:
        say(f"error: {error}")
        code = EXIT_FAILED
    (directory / _EXIT_CODE).write_text(str(code))  # Not every cluster keeps the accounts that sacct reads.
    return code


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
