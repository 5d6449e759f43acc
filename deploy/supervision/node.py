"""Setting up the supervisor of one node's processes, for the local launcher and for a job's agents."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from deploy.planning.nats_server import write_nats_config
from deploy.planning.processes import plan
from deploy.planning.topology import Node, Placement
from deploy.supervision.cleanup import cleanup_after_exit
from deploy.supervision.limits import limit_problems
from deploy.supervision.scratch import is_on_network, scratch_parent
from deploy.supervision.supervisor import Supervisor
from schemas.config.loading import dump_config
from schemas.config.run import RunConfig
from schemas.runtime.files import write_atomically
from schemas.runtime.limits import raise_limits
from schemas.runtime.live import ProcessEntry, loop_note
from schemas.runtime.run_dir import RunDir
from schemas.runtime.shared_files import forget_misses


def live_files(run_dir: RunDir) -> list[Path]:
    """List the files to remove when the run's processes have gone, as they would then mislead a reader."""
    return [run_dir.processes, run_dir.addresses, run_dir.heartbeats, run_dir.launched_config, loop_note(run_dir)]


@contextmanager
def supervising(
    config: RunConfig,
    run_dir: RunDir,
    placement: Placement,
    node: Node,
    *,
    leftovers: Sequence[Path],
    say: Callable[[str], None],
    on_change: Callable[[list[ProcessEntry]], None],
    shields: bool = False,
) -> Iterator[Supervisor]:
    """Yield a supervisor for the processes on `node`. `leftovers` are removed once they have all gone."""
    raise_limits()
    for problem in limit_problems(config, placement.mode, has_gpus=bool(node.gpus)):
        say(f"warning: on {node.name}, {problem}")
    parent, broker = scratch_parent(config.bus.max_bytes), placement.training and placement.training.broker
    if broker and broker.node == node and is_on_network(parent):
        say(
            f"warning: on {node.name}, the broker's store is in {parent}, and NATS is slow on a network file system; "
            "set TMPDIR to a directory on the node's own disk"
        )
    with cleanup_after_exit(run_dir, node=node.name, parent=parent, leftovers=leftovers) as cleanup:
        forget_misses(run_dir.launched_config, below=run_dir.path)
        if not run_dir.launched_config.exists():  # A job's head clears the live files before it starts its agents.
            write_atomically(run_dir.launched_config, dump_config(config).encode())
        write_nats_config(cleanup.scratch, token=run_dir.credential)
        specs = [spec for spec in plan(config, run_dir, placement, scratch=cleanup.scratch) if spec.node == node.name]
        yield Supervisor(
            specs, config.supervisor, run_dir, lifeline=cleanup.lifeline, say=say, on_change=on_change, shields=shields
        )
