"""AdamW over float32 master weights."""

import math

import torch
from torch import Tensor, nn

from schemas.config.trainer import TrainerConfig


class Optimizer:
    """Trains those of a model's parameters that require a gradient.

    The model keeps the precision that engines compute in. A parameter narrower than float32 has a master copy,
    in which its gradients add up and its updates accumulate: one update is usually too small for bfloat16 to hold.
    A float32 parameter is its own master. Every buffer is made like its parameter, and known by that parameter's name.
    """

    def __init__(self, model: nn.Module, config: TrainerConfig) -> None:
        self._model = model
        self._max_grad_norm = config.max_grad_norm
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self._masters = {name: p if p.dtype == torch.float32 else p.detach().float() for name, p in trained.items()}
        self._copies = [(p, self._masters[name]) for name, p in trained.items() if self._masters[name] is not p]
        self._adamw = _adamw(list(self._masters.values()), config)

    def collect_gradients(self) -> None:
        """Add the latest backward pass to the step's gradient. Call it after each one."""
        for parameter, master in self._copies:
            if parameter.grad is not None:
                assert master.grad is not None
                master.grad += parameter.grad
                parameter.grad = None

    def step(self, lr: float) -> float:
        """Clip, apply and clear the gradient, and return its norm before clipping.

        If that norm is not finite, neither the weights nor AdamW's moments change.
        """
        masters = list(self._masters.values())
        norm = nn.utils.get_total_norm([master.grad for master in masters if master.grad is not None])
        grad_norm = norm.item()
        if math.isfinite(grad_norm):
            nn.utils.clip_grads_with_norm_(masters, self._max_grad_norm, norm)
            for group in self._adamw.param_groups:
                group["lr"] = lr
            self._adamw.step()
            self.refresh_model()
        self._adamw.zero_grad(set_to_none=False)
        return grad_norm

    @torch.no_grad()
    def refresh_model(self) -> None:
        """Round the masters into the model."""
        for parameter, master in self._copies:
            parameter.copy_(master)

    def weights(self) -> dict[str, Tensor]:
        """The model's live tensors, with masters in the place of trained parameters, and tied ones once."""
        names: dict[Tensor, str] = {}
        for name, tensor in self._model.state_dict(keep_vars=True).items():
            names.setdefault(tensor, name)
        return {name: self._masters.get(name, tensor).detach() for tensor, name in names.items()}

    def moments(self) -> dict[str, dict[str, Tensor]]:
        """AdamW's live state. Its settings are no part of that: they always come from the config."""
        return {name: dict(self._adamw.state[master]) for name, master in self._masters.items()}


def _adamw(masters: list[Tensor], config: TrainerConfig) -> torch.optim.AdamW:
    groups = [
        {"params": [master for master in masters if master.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [master for master in masters if master.ndim <= 1], "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(groups, betas=config.betas, eps=config.eps, fused=True)
    # Made now rather than in the first update, so that a checkpoint has somewhere to load and a lack of memory shows at once.
    for master in masters:
        master.grad = torch.zeros_like(master)
        adamw.state[master] = {
            "step": torch.zeros((), dtype=torch.float32, device=master.device),
            "exp_avg": torch.zeros_like(master),
            "exp_avg_sq": torch.zeros_like(master),
        }
    return adamw
