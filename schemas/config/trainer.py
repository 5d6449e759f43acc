"""Config of the trainer and its checkpoints."""

from pydantic import PositiveFloat, PositiveInt

from schemas.config.section import Section


class TrainerConfig(Section):
    ranks: PositiveInt = 1
    """Trainer processes, over all nodes."""
    replay_routes: bool = True
    """Run each token through the experts that the engine used."""
    lr: PositiveFloat = 1e-6
    """AdamW's learning rate."""


class CheckpointConfig(Section):
    every: PositiveInt = 50
    """Steps between checkpoints. The last step always has one."""
    keep: PositiveInt = 2
    """Complete checkpoints to keep."""
