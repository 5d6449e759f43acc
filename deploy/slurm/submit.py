"""Writing and queueing a SLURM job, for `rollbus submit`."""

from collections.abc import Iterator
from pathlib import Path

from deploy.console.display import say
from deploy.estimate import report
from deploy.estimate.model_config import find_settings
from deploy.estimate.run import Estimate, Options, estimate_run
from deploy.multinode.layout import count_nodes
from deploy.slurm.commands import queued_job, slurm
from deploy.slurm.preview import preview
from deploy.slurm.script import sbatch_script
from deploy.slurm.stale_locks import clear_stale_locks
from deploy.startup.disk_estimate import disk_warning
from deploy.startup.packages import EnginePythonError, require_packages
from deploy.startup.parallel_sizes import check_parallel_sizes
from deploy.startup.preflight import check_contents, check_inputs, check_programs
from deploy.startup.prepare import LauncherLock, adopt_unless_finished
from deploy.startup.rollback import Files, leave_for_job, read_settings_files, restore
from deploy.startup.snapshots import with_snapshots
from deploy.supervision.os_errors import explaining_os_errors
from schemas.config.run import RunConfig
from schemas.errors import ConfigError, ModelError, RunError
from schemas.model.hf_config import Settings
from schemas.runtime.files import write_atomically
from schemas.runtime.mode import RunMode
from schemas.runtime.run_dir import RunDir


def submit(config: RunConfig, run_dir: RunDir, mode: RunMode, options: Options, *, dry_run: bool) -> None:
    """Check the config, write `job.sbatch` and queue it. Downloads the model, as compute nodes often cannot.

    A job that the estimate says cannot fit is still queued, since the estimate may be wrong about the GPU.
    """
    path = run_dir.job_script
    script = sbatch_script(config.slurm, run_dir, mode, nodes=sum(count_nodes(config, mode)), directory=Path.cwd())
    if not dry_run:
        with explaining_os_errors():
            clear_stale_locks(run_dir)
    with explaining_os_errors(), LauncherLock(run_dir) as lock:
        mixture = check_inputs(config, run_dir, mode)
        if dry_run and (run_dir.recording.exists() or run_dir.job_log.exists()):
            raise RunError(f"a dry run would overwrite the config of the run in {run_dir.path}; choose another --out")
        if not dry_run and (job := queued_job(path)):
            raise RunError(f"job {job} is already in the queue for {run_dir.path}")
        _check_packages(config, mode, dry_run=dry_run)
        identity = None
        if not dry_run:
            _warn_of_missing_programs(config, mode)
            config = with_snapshots(config, run_dir, mode)
            identity = check_contents(config, run_dir, mode, mixture, reaches_servers=False)
        settings, estimate = _estimate(config, mode, options)
        before = read_settings_files(run_dir)
        # Locking a new directory too shows a file system without locks now, and not after the wait in the queue.
        if not adopt_unless_finished(config, run_dir, mode, identity, None if dry_run else lock):
            return
        run_dir.logs.mkdir(exist_ok=True)
        write_atomically(path, script.encode())
        if dry_run:
            preview(config, run_dir, mode, settings)
    deployment = config.inference.deployment
    if deployment.type == "disaggregated" and deployment.engines_per_node > 1:
        say("note: under prefill/decode, prefill_engines and decode_engines count, and engines_per_node does not")
    for line in _estimate_lines(estimate, run_dir):
        say(line)
    say(f"wrote {path}")
    if not dry_run:
        with explaining_os_errors():
            job = _queue(run_dir, before)
        say(f"the job prints its URL and its progress to {run_dir.job_log}; `rollbus status` shows both too")
        say(job)


def _queue(run_dir: RunDir, before: Files) -> str:
    """Submit the job's script, and return the job's id. If sbatch refuses it, the settings go back to `before`."""
    leave_for_job(run_dir, before)
    try:
        job = slurm("sbatch", "--parsable", str(run_dir.job_script)).strip().partition(";")[0]
    except RunError:
        run_dir.before_submit.unlink()
        restore(run_dir, before)
        raise
    run_dir.job_log.open("a").close()
    return job


def _check_packages(config: RunConfig, mode: RunMode, *, dry_run: bool) -> None:
    """Refuse a job that lacks a package, and only warn where the compute nodes may have what this machine lacks."""
    try:
        require_packages(config, mode)
    except ConfigError as error:
        if not (dry_run or config.slurm.setup or isinstance(error, EnginePythonError)):
            raise
        for line in str(error).splitlines():
            say(f"warning: {line}")
        say("warning: the job checks this again when it starts, after slurm.setup, and ends at once if it still holds")


def _warn_of_missing_programs(config: RunConfig, mode: RunMode) -> None:
    """This is no error, since `slurm.setup` or the compute nodes' own image may provide the program."""
    try:
        check_programs(config.inference, config.bus, mode)
    except ConfigError as error:
        say(f"warning: the job will end at its start unless the compute nodes have what this one lacks: {error}")


def _estimate(config: RunConfig, mode: RunMode, options: Options) -> tuple[Settings | None, Estimate | ModelError]:
    """Return the model's config if it can be had, and the estimate or why there is none. Refuses impossible sizes."""
    settings = None
    try:
        settings = find_settings(config.model)
        check_parallel_sizes(config, mode, settings)
        return settings, estimate_run(config, mode, settings, options)
    except ModelError as error:
        return settings, error


def _estimate_lines(estimate: Estimate | ModelError, run_dir: RunDir) -> Iterator[str]:
    """The warnings come last, where they are seen."""
    if isinstance(estimate, ModelError):
        yield f"note: there is no estimate, and parallel sizes may not have been checked: {estimate}"
        return
    if estimate.config.slurm.gpus_per_node:
        yield from report.estimate_lines(estimate)
        yield from report.verdict_lines(estimate)
    else:
        yield from report.lines_without_gpus(estimate)
    if estimate.training and (warning := disk_warning(estimate.training.disk, run_dir)):
        yield warning
