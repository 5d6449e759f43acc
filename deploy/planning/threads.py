"""How many threads each process that imports torch computes with."""

from typing import Literal

from deploy.planning.topology import Node, Placement
from schemas.config.run import RunConfig

_SPINS_BEFORE_SLEEP = 2_000
"""How long a thread of GNU OpenMP waits on its core for more work: some microseconds, where the default is milliseconds."""


def torch_threads(
    config: RunConfig, placement: Placement, node: Node, side: Literal["engines", "trainer"]
) -> dict[str, str]:
    """Return the environment that sets the threads of an engine or a teacher, or of a rank of the trainer, on `node`.

    On CPUs, the engines and the trainer each get every core, since either waits for the other for much of a step. The
    count depends on nothing that varies within a run or in its replay, because sums depend on it.
    """
    engines, ranks = _engines_on(node, config, placement), _ranks_on(node, placement)
    # Threads cost the tiny model more than they save, and beside a GPU they have little to do.
    if node.gpus or config.model.random_init:
        return {"OMP_NUM_THREADS": str(max(1, node.cores // (engines + ranks)))}
    threads = max(1, node.cores // (engines if side == "engines" else ranks))
    # Without huge pages, a fifth of a step goes to the page faults of new activations.
    env = {"OMP_NUM_THREADS": str(threads), "THP_MEM_ALLOC_ENABLE": "1"}
    if engines and ranks:
        env["GOMP_SPINCOUNT"] = str(_SPINS_BEFORE_SLEEP)
    return env


def _engines_on(node: Node, config: RunConfig, placement: Placement) -> int:
    deployment = config.inference.deployment
    if not placement.mode.needs_engines and deployment.fits_one_machine:
        return len(deployment.slots) + config.teacher_replicas  # As in the recorded run.
    return placement.engine_counts[node]


def _ranks_on(node: Node, placement: Placement) -> int:
    trainers = placement.training.trainers if placement.training else ()
    return sum(trainer.ranks for trainer in trainers if trainer.node == node)
