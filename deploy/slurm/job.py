"""Runs a job's head under SLURM. `job.sbatch` starts it as `python -m deploy.slurm.job DIR train|serve|replay`."""

import os
import signal
import sys
from functools import partial
from pathlib import Path

from deploy.console.display import say
from deploy.forking.catching_up import next_replay
from deploy.multinode.head import Allocation, OutOfTime, collect_signals, run_head
from deploy.multinode.layout import count_nodes
from deploy.planning.offline import cached_datasets_env
from deploy.slurm.commands import node_addresses, slurm, srun_on_each_node
from deploy.slurm.stale_locks import clear_stale_locks
from deploy.startup.prepare import LauncherLock
from deploy.supervision.failures import exit_code
from deploy.supervision.os_errors import explaining_os_errors
from schemas.config.loading import load_config
from schemas.config.run import RunConfig
from schemas.errors import RollbusError, RunError
from schemas.runtime.mode import RunMode, resolve_mode
from schemas.runtime.run_dir import RunDir


def run_job(run_dir: RunDir, *, serve: bool) -> int:
    """Run the head on the job's nodes, requeue the job if its time runs out, and return the exit code."""
    signals = collect_signals()
    config = load_config(run_dir.config)
    for name, value in cached_datasets_env(config).items():  # `submit` has loaded them.
        os.environ.setdefault(name, value)
    mode = resolve_mode(run_dir, config.max_steps, serve=serve)
    addresses = node_addresses(os.environ["SLURM_JOB_NODELIST"])
    if len(addresses) != (needed := sum(count_nodes(config, mode))):
        raise RunError(f"the job has {len(addresses)} nodes, and the config needs {needed}; submit it again")
    allocation = _allocation(config, run_dir, mode, addresses)
    with explaining_os_errors():
        clear_stale_locks(run_dir, own_job=allocation.job_id)
        saved_before = set(run_dir.saved_checkpoints())
        outcome = _catch_up(config, run_dir, mode, allocation, signals)
    if outcome is None:
        outcome = run_head(config, run_dir, mode, allocation, signals)
    if not isinstance(outcome, OutOfTime):
        return outcome
    if not outcome.made_progress and set(run_dir.saved_checkpoints()) <= saved_before:
        raise RunError("the job neared its time limit with no new step, so it is not requeued; raise slurm.time")
    say("requeueing the job")
    slurm("scontrol", "requeue", allocation.job_id)
    return 0


def _catch_up(
    config: RunConfig, run_dir: RunDir, mode: RunMode, allocation: Allocation, signals: list[signal.Signals]
) -> int | OutOfTime | None:
    """Train a fork up to the step where it begins, on the trainer's nodes. Return how the job ends, if it does so."""
    inference_nodes, trainer_nodes, _ = count_nodes(config, mode)
    nodes = list(allocation.addresses.items())
    addresses = dict(nodes[inference_nodes : inference_nodes + trainer_nodes] or nodes[:1])
    with LauncherLock(run_dir) as lock:
        while replay := next_replay(config, run_dir, mode, lock, on_gpus=config.slurm.gpus_per_node > 0):
            clear_stale_locks(replay.run_dir, own_job=allocation.job_id)
            trainers = _allocation(replay.config, replay.run_dir, replay.mode, addresses)
            if outcome := run_head(replay.config, replay.run_dir, replay.mode, trainers, signals):
                return outcome
            if signals:  # One came too late to stop the replay. The next attempt takes over its checkpoint.
                return 128 + signal.SIGTERM if signal.SIGTERM in signals else OutOfTime(made_progress=True)
    return None


def _allocation(config: RunConfig, run_dir: RunDir, mode: RunMode, addresses: dict[str, str]) -> Allocation:
    return Allocation(
        job_id=os.environ["SLURM_JOB_ID"],
        addresses=addresses,
        agents_command=partial(_srun_command, run_dir, mode, list(addresses)),
        warning_s=config.slurm.checkpoint_before_s,
    )


def _srun_command(run_dir: RunDir, mode: RunMode, nodes: list[str], rendezvous: Path) -> list[str]:
    task = [sys.executable, "-P", "-m", "deploy.slurm.task", str(run_dir.path), mode.name, str(rendezvous)]
    return srun_on_each_node(len(nodes), [f"--nodelist={','.join(nodes)}", *task])


if __name__ == "__main__":
    try:
        sys.exit(run_job(RunDir(sys.argv[1]), serve=sys.argv[2] == "serve"))
    except RollbusError as error:
        say(f"error: {error}")
        sys.exit(exit_code(error))
