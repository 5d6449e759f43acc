"""The names for writing a loss or a training loop of your own. Importing it imports torch."""

from rollbus._shadowing import refuse_hidden_packages

refuse_hidden_packages("bus", "consumers")

from consumers.trainer.client.batches import MicroBatch, Step
from consumers.trainer.client.session import TrainerSession
from consumers.trainer.client.snapshot import Snapshot
from consumers.trainer.losses import ScoredTokens
from consumers.trainer.modeling.logprobs import sampled_logprobs
from consumers.trainer.modeling.routing_replay import Replay, replay_routes
from consumers.trainer.state.export import Exporter
from schemas.config.model import ModelConfig
from schemas.config.run import RunConfig
from schemas.config.trainer import LossConfig
from schemas.model.moe_blocks import moe_layout

__all__ = [
    "Exporter",
    "LossConfig",
    "MicroBatch",
    "ModelConfig",
    "Replay",
    "RunConfig",
    "ScoredTokens",
    "Snapshot",
    "Step",
    "TrainerSession",
    "moe_layout",
    "replay_routes",
    "sampled_logprobs",
]
