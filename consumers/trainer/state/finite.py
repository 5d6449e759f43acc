"""Checking that a model's weights have not diverged."""

import math

from torch import nn

from consumers.trainer.parallel import local_shard


def has_finite_weights(model: nn.Module) -> bool:
    """Whether this rank's part of the trained parameters has a finite norm, in the precision that engines get.

    Weights so large that their squares overflow count as not finite, since a forward pass would overflow too.
    """
    shards = [local_shard(parameter) for parameter in model.parameters() if parameter.requires_grad]
    return math.isfinite(nn.utils.get_total_norm(shards))
