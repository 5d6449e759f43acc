"""Run a packed micro-batch so that its samples cannot see each other, and prove at start-up that they cannot."""

import enum
import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from consumers.trainer.pass_binding import PassBinding
from consumers.trainer.routing import replay_routes
from schemas.errors import ModelError, RoutingError
from schemas.moe_blocks import MoeBlocks, capture_routes, decoder_stack, find_moe_blocks, model_type
from schemas.routed_experts import filler_routes

# These kinds of layer depend on the distance between tokens alone. Others, such as chunked or block-sparse attention,
# may count from the start of the row, and would show it only on samples far longer than the proof's.
_SHIFTABLE_LAYERS = {"full_attention", "sliding_attention", "linear_attention", "conv", "moe", "mlp"}
_PROBE_LENGTHS = (5, 9, 3)


@dataclass(frozen=True)
class PackedOutput:
    output: Any
    """What the model returned."""
    disagrees: torch.Tensor | None
    """`[T, moe_layers]`: where a router's own set of experts differs from the routes. None without routes."""
    _places: torch.Tensor | None

    def flatten(self, values: torch.Tensor) -> torch.Tensor:
        """Per-token values in the model's `[batch, tokens, ...]` layout, as `[T, ...]` in the order of the tokens."""
        return _flatten(values, self._places)


class Packing(enum.Enum):
    """How the samples of a micro-batch are laid out for a model. `prove_model` finds the one that is exact."""

    ONE_ROW = "one row"
    """Positions restart at each sample, from which transformers derives the attention mask."""
    SPLIT_MIXERS = "one row, recurrent layers by sample"
    """As `ONE_ROW`, and each recurrent or convolutional mixer runs once for each sample."""
    ROW_PER_SAMPLE = "a row for each sample"
    """Padded on the right to the longest sample. It suits any causal model, at the cost of the padding."""

    @contextmanager
    def forward(
        self,
        model: nn.Module,
        tokens: torch.Tensor,
        lengths: Sequence[int],
        routes: torch.Tensor | None,
        *,
        replay: bool,
        **kwargs: Any,
    ) -> Iterator[PackedOutput]:
        """Run `tokens` `[T]`, the samples of `lengths` one after another, with `routes` `[T, moe_layers, top_k]`.

        Padding is a last sample. `kwargs` go to the model. Without `replay`, routes are only compared.
        """
        lengths = [int(length) for length in lengths if length]
        if sum(lengths) != len(tokens) or (routes is not None and len(routes) != len(tokens)):
            rows = "no" if routes is None else len(routes)
            raise RoutingError(f"samples of {sum(lengths)} tokens in all came with {len(tokens)} tokens, {rows} routes")
        if replay and routes is None and find_moe_blocks(model):
            raise RoutingError("replay is on and the model has MoE layers, but the micro-batch has no routes")
        positions = _positions(lengths).to(tokens.device)
        places = None
        if self is Packing.ROW_PER_SAMPLE:
            places = _places(lengths).to(tokens.device)
            tokens, routes = _as_rows(model, tokens, routes, places, len(lengths), max(lengths))
        else:
            tokens, routes = tokens[None], None if routes is None else routes[None]
            kwargs["position_ids"] = positions[None]
        with ExitStack() as contexts:
            if self is Packing.SPLIT_MIXERS:
                contexts.enter_context(_mixers_of(model).binding.bind(lengths))
            run = None if routes is None else contexts.enter_context(replay_routes(model, routes, force=replay))
            # With a cache or an attention mask, transformers ignores restarting positions and says nothing.
            output = model(input_ids=tokens.long(), attention_mask=None, use_cache=False, **kwargs)
            disagrees = None if run is None or run.disagrees is None else _flatten(run.disagrees, places)
            yield PackedOutput(output, disagrees, places)


def _positions(lengths: list[int]) -> torch.Tensor:
    sizes = torch.tensor(lengths)
    return torch.arange(sum(lengths)) - (sizes.cumsum(0) - sizes).repeat_interleave(sizes)


def _places(lengths: list[int]) -> torch.Tensor:
    """Where each token lies in a flattened grid of a row for each sample."""
    return (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).flatten().nonzero().squeeze(1)


def _flatten(values: torch.Tensor, places: torch.Tensor | None) -> torch.Tensor:
    flat = values.flatten(0, 1)
    return flat if places is None else flat[places]


def _as_rows(
    model: nn.Module, tokens: torch.Tensor, routes: torch.Tensor | None, places: torch.Tensor, rows: int, width: int
) -> tuple[torch.Tensor, torch.Tensor | None]:
    grid = torch.zeros(rows * width, dtype=torch.int64, device=tokens.device).index_copy(0, places, tokens.long())
    found = None if routes is None else find_moe_blocks(model)
    if routes is None or found is None or routes.shape[1:] != (len(found.blocks), found.layout.top_k):
        return grid.view(rows, width), None if routes is None else routes[None]  # For replay_routes to refuse.
    filled = torch.from_numpy(filler_routes(rows * width, found.layout)).to(routes.device, torch.int64)
    filled.index_copy_(0, places.to(routes.device), routes.long())
    return grid.view(rows, width), filled.unflatten(0, (rows, width))


def _find_mixers(model: nn.Module) -> list[nn.Module]:
    """Mamba, gated delta nets and short convolutions all own a 1-D convolution over the tokens."""
    modules = decoder_stack(model).modules()
    return [module for module in modules if any(isinstance(child, nn.Conv1d) for child in module.children())]


class _Mixers:
    """Runs each of a model's recurrent mixers once for each sample. No collective runs in one, so ranks may differ."""

    def __init__(self, model: nn.Module) -> None:
        self._lengths: list[int] | None = None
        self.binding: PassBinding[list[int]] = PassBinding(decoder_stack(model), self._point_at)
        for mixer in _find_mixers(model):
            mixer.forward = functools.partial(self._by_sample, mixer.forward)

    def _point_at(self, lengths: list[int] | None) -> None:
        self._lengths = lengths

    def _by_sample(self, forward: Any, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._lengths is None:
            return forward(hidden_states, *args, **kwargs)
        return torch.cat([forward(part, *args, **kwargs) for part in hidden_states.split(self._lengths, dim=1)], dim=1)


def _mixers_of(model: nn.Module) -> _Mixers:
    state = vars(decoder_stack(model))
    if "_rollbus_mixers" not in state:
        state["_rollbus_mixers"] = _Mixers(model)
    mixers: _Mixers = state["_rollbus_mixers"]
    return mixers


def prove_model(model: nn.Module, *, replay: bool) -> Packing:
    """Prove on the loaded model that replay takes effect, and find the cheapest layout in which samples do not leak.

    It takes six forward passes of under 30 tokens, the same on every rank, and leaves the model as it was.
    Raises `ModelError`, naming the model's type, if either cannot be shown.
    """
    with _probing(model):
        probe = _Probe(model)
        try:
            probe.prove_replay()
        except ModelError:
            if replay:
                raise
            probe.route_freely()
        exact = [packing for packing in _candidates(model) if probe.is_exact(packing)]
    if not exact:
        raise ModelError(f"{model_type(model)}: a token's output depends on later tokens or on other samples")
    return exact[0]


def _candidates(model: Any) -> list[Packing]:
    if not set(getattr(model.config.get_text_config(), "layer_types", None) or ()) <= _SHIFTABLE_LAYERS:
        return [Packing.ROW_PER_SAMPLE]
    return [Packing.SPLIT_MIXERS if _find_mixers(model) else Packing.ONE_ROW, Packing.ROW_PER_SAMPLE]


@contextmanager
def _probing(model: nn.Module) -> Iterator[None]:
    """No dropout, no gradients, and no graph compiled for the proof's own shapes and hooks."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, training in modes:
            module.training = training


class _Probe:
    """Three short samples, and their logits with a row each and free routing."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._vocab = min(model.config.get_text_config().vocab_size, 1000)  # Image and audio markers come later.
        tokens = torch.randint(self._vocab, (sum(_PROBE_LENGTHS),), generator=torch.Generator().manual_seed(0))
        self._tokens = tokens.to(model.device)
        self._routes: torch.Tensor | None = None
        self._reference = self._logits(Packing.ROW_PER_SAMPLE, self._tokens, None)
        if not self._reference.isfinite().all():
            raise ModelError(f"{model_type(model)}: its logits are not finite")
        # What another order of summation may cost. Wrong positions or a wrong mask cost far more.
        self._rounding = max(torch.finfo(self._reference.dtype).eps, torch.finfo(model.dtype).eps, 1e-4) ** 0.5
        self._noise = 0.0

    def prove_replay(self) -> None:
        found = find_moe_blocks(self._model)
        _, own = self._captured(None) if found else (None, None)
        again = self._logits(Packing.ROW_PER_SAMPLE, self._tokens, own)
        self._noise = _distance(again, self._reference)  # Zero, unless the kernels do not repeat themselves.
        if self._noise > self._rounding:
            raise ModelError(f"{model_type(self._model)}: the same tokens and routes do not give the same logits")
        if found and own is not None:
            self._prove_other_routes(found, (own + found.layout.num_experts // 2) % found.layout.num_experts)
        self._routes = own

    def route_freely(self) -> None:
        """Without fixed routes, one sample changes the size of the others' expert batches, and so their rounding."""
        self._noise = self._rounding / 8

    def is_exact(self, packing: Packing) -> bool:
        """The middle sample must not move when all before it and its own last token change."""
        first, second, _ = _PROBE_LENGTHS
        kept = slice(first, first + second - 1)
        changed = (self._tokens + 1) % self._vocab
        changed[kept] = self._tokens[kept]
        before = self._logits(packing, self._tokens, self._routes)
        after = self._logits(packing, changed, self._routes)
        sealed = _distance(after[kept], before[kept]) <= 4 * self._noise
        return sealed and _distance(before, self._reference) <= self._rounding

    def _prove_other_routes(self, found: MoeBlocks, routes: torch.Tensor) -> None:
        weights: list[torch.Tensor] = []
        with ExitStack() as hooks:
            for block in found.blocks:
                if block.hands_ids_to_experts:
                    hook = block.experts.register_forward_pre_hook(
                        lambda _, args: weights.append(args[2]), prepend=True
                    )
                    hooks.enter_context(hook)
            _, ran = self._captured(routes)
        if not torch.equal(ran.sort().values, routes.sort().values):
            raise ModelError(f"{model_type(self._model)}: replayed routes do not reach its experts")
        if not all((layer.abs() > 0).all() for layer in weights):
            raise ModelError(f"{model_type(self._model)}: a replayed expert gets no weight")

    def _captured(self, routes: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        with capture_routes(self._model) as capture:
            logits = self._logits(Packing.ROW_PER_SAMPLE, self._tokens, routes)
            return logits, capture.take()[_places(list(_PROBE_LENGTHS))]

    def _logits(self, packing: Packing, tokens: torch.Tensor, routes: torch.Tensor | None) -> torch.Tensor:
        with packing.forward(self._model, tokens, _PROBE_LENGTHS, routes, replay=routes is not None) as out:
            return out.flatten(out.output.logits)


def _distance(logits: torch.Tensor, reference: torch.Tensor) -> float:
    """Relative L2 distance."""
    return float((logits.float() - reference.float()).norm() / reference.float().norm().clamp_min(1e-30))
