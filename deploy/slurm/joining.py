"""An inference job that joins a live run: queueing it, its head, and its task on each node.

`job.sbatch` starts the head as `python -m deploy.slurm.joining DIR serve`, where DIR is the job's own directory. srun
starts each task with the rendezvous directory as a further argument.
"""

import asyncio
import os
import secrets
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from deploy.console.display import say
from deploy.joining.live_run import LiveRun
from deploy.joining.preparing import SERVING, create_directory
from deploy.joining.serving import join_as_node
from deploy.multinode.layout import count_nodes
from deploy.multinode.rendezvous import Rendezvous
from deploy.planning.topology import LOOPBACK
from deploy.slurm.commands import node_addresses, slurm, srun_on_each_node
from deploy.slurm.script import sbatch_script
from deploy.slurm.stale_locks import clear_stale_locks
from deploy.supervision.os_errors import explaining_os_errors
from schemas.config.run import RunConfig
from schemas.errors import RollbusError
from schemas.runtime.entrypoint import reporting_errors
from schemas.runtime.files import write_atomically
from schemas.runtime.run_dir import RunDir
from schemas.runtime.shared_files import forget_misses

_MODULE = "deploy.slurm.joining"


def submit_joining_job(run: LiveRun, config: RunConfig) -> None:
    """Queue a job whose engines join `run`, and print its id last."""
    nodes = sum(count_nodes(config, SERVING))
    # A job that is preempted goes back into the queue, and joins anew.
    settings = config.slurm.model_copy(update={"options": {"requeue": True, **config.slurm.options}})
    if settings.job_name == run.config.slurm.job_name:
        settings = settings.model_copy(update={"job_name": f"{settings.job_name}-joined"})
    own = create_directory(run.run_dir, config)
    try:
        with explaining_os_errors():
            script = sbatch_script(settings, own, SERVING, nodes=nodes, directory=Path.cwd(), module=_MODULE)
            write_atomically(own.job_script, script.encode())
            job = slurm("sbatch", "--parsable", str(own.job_script)).strip().partition(";")[0]
    except RollbusError:
        shutil.rmtree(own.path, ignore_errors=True)
        raise
    if f"//{LOOPBACK}:" in (run.addresses.own_bus_url or ""):
        say("warning: the run was launched with `rollbus run`, so the job can join it only on that same machine")
    engines = len(config.inference.deployment.slots)
    say(f"{engines} engine(s) on {nodes} node(s) will join as joined-{own.path.name}; the job's log is {own.job_log}")
    say(job)


def _run_head(own: RunDir) -> int:
    """Start a task on each node, and return srun's exit code. The end of a task's input asks it to drain."""
    addresses = node_addresses(os.environ["SLURM_JOB_NODELIST"])
    rendezvous = Rendezvous(own.job_attempt(secrets.token_hex(4)))
    with explaining_os_errors():
        clear_stale_locks(own, own_job=os.environ["SLURM_JOB_ID"])
        rendezvous.write_addresses(addresses)
    say(f"job {os.environ['SLURM_JOB_ID']} on {', '.join(addresses)}; its engines' logs are in {own.logs}")
    task = [sys.executable, "-P", "-m", _MODULE, str(own.path), SERVING.name, str(rendezvous.directory)]
    with subprocess.Popen(srun_on_each_node(len(addresses), task), stdin=subprocess.PIPE) as tasks:
        assert tasks.stdin
        close_input = tasks.stdin.close
        signal.signal(signal.SIGTERM, lambda *_: close_input())
        return tasks.wait()


def _run_task(own: RunDir, rendezvous: Rendezvous) -> None:
    forget_misses(rendezvous.directory, below=own.path)
    # A requeued job is on other nodes, so its engines get other names.
    restarts = os.environ.get("SLURM_RESTART_COUNT", "0")
    number = own.path.name if restarts == "0" else f"{own.path.name}.{restarts}"
    asyncio.run(join_as_node(own, rendezvous, os.environ["SLURMD_NODENAME"], number))


if __name__ == "__main__":
    with reporting_errors():
        if len(sys.argv) > 3:
            _run_task(RunDir(sys.argv[1]), Rendezvous(Path(sys.argv[3])))
        else:
            sys.exit(_run_head(RunDir(sys.argv[1])))
