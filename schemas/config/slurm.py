"""Config of a SLURM job."""

from typing import Annotated

from pydantic import Field, StringConstraints

from schemas.config.section import PerCluster, Section

_Line = Annotated[str, StringConstraints(pattern=r"^[^\x00-\x1f]+$")]
_Option = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z_-]*$")]


class SlurmConfig(Section):
    partition: _Line | None = None
    """Unset, the cluster's default."""
    account: _Line | None = None
    """The account to charge."""
    time: _Line | None = None
    """The time limit, as sbatch takes it. A run that reaches it goes back into the queue."""
    job_name: _Line = "rollbus"
    """The name in `squeue`."""
    gpus_per_node: Annotated[int, Field(ge=0, le=1024)] = 8
    """GPUs to ask for on each node. 0 runs on CPUs."""
    trainer_nodes: PerCluster | None = None
    """Nodes for the trainer's ranks, beside the inference nodes. Unset, as few as hold them, and none for `single_node`."""
    teacher_nodes: PerCluster | None = None
    """Nodes for the teacher's replicas alone. Unset, none if the trainer's first node has GPUs to spare for them, and else as few as hold them."""
    checkpoint_before_s: Annotated[int, Field(ge=1, le=65535)] = 600
    """This long before the time limit, the job checkpoints after the present step and requeues itself."""
    options: dict[_Option, _Line | bool | int] = Field(default_factory=dict)
    """Further sbatch options, such as `qos = "high"`. `false` takes out one that rollbus sets."""
    setup: tuple[str, ...] = ()
    """Shell commands to run first, such as `module load cuda`. They go into the script as they are."""
