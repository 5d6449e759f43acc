"""The names for reading routed experts from an engine's reply, and for planning micro-batches.

They work without a rollbus run, and importing them does not import torch.
"""

from rollbus._shadowing import refuse_hidden_packages

refuse_hidden_packages("consumers")

from consumers.packer.plan import plan_step
from schemas.routed_experts import MoeLayout, decode_response

__all__ = ["MoeLayout", "decode_response", "plan_step"]
