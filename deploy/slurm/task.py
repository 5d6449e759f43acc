"""Runs a node's agent under SLURM. srun starts it as `python -m deploy.slurm.task DIR MODE RENDEZVOUS`."""

import asyncio
import os
import sys
from pathlib import Path

from deploy.multinode.agent import run_agent
from deploy.multinode.rendezvous import Rendezvous
from schemas.config.loading import load_config
from schemas.runtime.entrypoint import reporting_errors
from schemas.runtime.mode import resolve_mode
from schemas.runtime.run_dir import RunDir
from schemas.runtime.shared_files import forget_misses


def run_task(run_dir: RunDir, rendezvous: Rendezvous, *, serve: bool) -> None:
    forget_misses(rendezvous.directory, below=run_dir.path)  # This node may remember an earlier attempt's end.
    config = load_config(run_dir.config)
    mode = resolve_mode(run_dir, config.max_steps, serve=serve)
    asyncio.run(run_agent(config, run_dir, mode, rendezvous, os.environ["SLURMD_NODENAME"]))


if __name__ == "__main__":
    with reporting_errors():
        run_task(RunDir(sys.argv[1]), Rendezvous(Path(sys.argv[3])), serve=sys.argv[2] == "serve")
