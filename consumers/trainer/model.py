"""Loading the model, and choosing which of its parameters train."""

import difflib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils.logging import disable_progress_bar

from schemas.config.run import ModelConfig, RunConfig
from schemas.errors import ConfigError, ModelError


def load_model(config: RunConfig) -> PreTrainedModel:
    """The model as an engine holds it, in `model.dtype`, with gradients on for the parameters to train."""
    disable_progress_bar()
    torch.manual_seed(config.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with _reading(config.model):
        model = _draw(config.model, device) if config.model.random_init else _read(config.model, device)
    # Dropout and router jitter would score tokens under another policy than the one that sampled them.
    model.eval()
    if config.trainer.train_only:
        _freeze_all_but(model, config.trainer.train_only)
    if config.trainer.activation_checkpointing:
        _checkpoint_layers(model)
    return model


def load_tokenizer(config: ModelConfig) -> PreTrainedTokenizerBase:
    with _reading(config):
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(config.source)
    return tokenizer


@contextmanager
def _reading(config: ModelConfig) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(f"cannot read the model {config.name}: {cause}") from None


def _draw(config: ModelConfig, device: torch.device) -> PreTrainedModel:
    """Drawn on the CPU, so that a seed gives the same weights on any device."""
    model: PreTrainedModel = AutoModelForCausalLM.from_config(
        AutoConfig.from_pretrained(config.source), dtype=getattr(torch, config.dtype)
    )
    torch.nn.Module.to(model, device)
    return model


def _read(config: ModelConfig, device: torch.device) -> PreTrainedModel:
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        config.source,
        dtype=getattr(torch, config.dtype),
        device_map=device,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    model: PreTrainedModel = loaded[0]
    found = loaded[1]
    # transformers fills such tensors with random numbers and carries on.
    if absent := sorted([*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])]):
        raise ModelError(
            f"the model {config.name} has no weights of the right shape for {absent[0]} ({len(absent)} such in all)"
        )
    return model


def _freeze_all_but(model: PreTrainedModel, patterns: Sequence[str]) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    model.requires_grad_(False)
    for pattern in patterns:
        names = [name for name in parameters if fnmatchcase(name, pattern)]
        if not names:
            nearest = difflib.get_close_matches(pattern, parameters, n=3, cutoff=0)
            raise ConfigError(
                f"trainer.train_only: {pattern!r} matches no parameter. "
                f"A pattern covers a whole name, with * for any text; the nearest names are {', '.join(nearest)}"
            )
        for name in names:
            parameters[name].requires_grad_(True)


def _checkpoint_layers(model: PreTrainedModel) -> None:
    """transformers' own switch works only in training mode."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise ConfigError(f"trainer.activation_checkpointing: {type(model).__name__} marks no layers to checkpoint")
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
