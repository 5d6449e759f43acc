"""Config of a SLURM job."""

from typing import Annotated

from pydantic import Field, StringConstraints

from schemas.config.section import PerCluster, Section

_Line = Annotated[str, StringConstraints(pattern=r"^[^\x00-\x1f]+$")]
_Option = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z_-]*$")]


class SlurmConfig(Section):
    partition: _Line | None = None
    """The partition to submit to. Unset: the cluster's default."""
    account: _Line | None = None
    """The account to charge."""
    time: _Line | None = None
    """The job's time limit, in a form that `sbatch --time` takes. A run that reaches the limit is requeued, and resumes."""
    job_name: _Line = "rollbus"
    """The job's name, as `squeue` shows it."""
    gpus_per_node: Annotated[int, Field(ge=0, le=1024)] = 8
    """GPUs to ask for on each node. 0 runs on CPUs."""
    trainer_nodes: PerCluster | None = None
    """Nodes for the trainer, in addition to the inference nodes. Unset: the fewest nodes that hold `trainer.ranks`, except that in a `single_node` deployment the trainer shares the engines' node."""
    teacher_nodes: PerCluster | None = None
    """Nodes for the teacher alone. Unset: the teacher shares the trainer's first node if that node has enough free GPUs, and otherwise gets the fewest nodes that hold its replicas."""
    checkpoint_before_s: Annotated[int, Field(ge=1, le=65535)] = 600
    """This long before the time limit, the job finishes its current step, saves a checkpoint and requeues itself."""
    options: dict[_Option, _Line | bool | int] = Field(default_factory=dict)
    """Further sbatch options, such as `qos = "high"`. The value `false` removes an option that rollbus would set."""
    setup: tuple[str, ...] = ()
    """Shell commands to run at the start of the job, such as `module load cuda`. They are copied into the batch script unchanged."""
