"""The start-up check that, on the loaded model, routing replay takes effect and packed samples do not leak."""

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from consumers.trainer.modeling.attention import Survey, attention_by
from consumers.trainer.modeling.context_parallel import gather_nodes
from consumers.trainer.modeling.kernel_check import choose_kernel
from consumers.trainer.modeling.packed import Packing, find_mixers
from consumers.trainer.modeling.positions import position_ids
from consumers.trainer.modeling.prefix_tree import Branch, PrefixTree
from consumers.trainer.modeling.segments import SegmentLayout
from consumers.trainer.parallel import Axis, ParallelDims
from schemas.errors import ConfigError, ModelError
from schemas.model.moe_blocks import MoeBlocks, capture_routes, find_moe_blocks, model_type

log = logging.getLogger("rollbus.trainer")

# These kinds of layer depend on the distance between tokens alone. Others, such as chunked or block-sparse attention,
# may count from the start of the row, and would show it only on samples far longer than the proof's.
_SHIFTABLE_LAYERS = {"full_attention", "sliding_attention", "linear_attention", "conv", "moe", "mlp"}
# The two samples have one length, so that rows need no padding, and replaying the model's own routes changes no bit.
_PROBE_LENGTHS = (7, 7)


def prove_model(
    model: nn.Module, world: Axis | None = None, *, replay: bool, segments_over: Axis | None = None
) -> SegmentLayout | Packing:
    """Prove on the loaded model that replay takes effect, and find the cheapest layout in which samples do not leak.

    Segments are tried first if `segments_over` gives the context axis for them. The proof takes six to nine forward
    passes of at most 18 tokens, and two more for a layout that seems to leak. It is a collective over `world`, whose
    ranks all get the same result, and it changes no weight and no mode.
    `ROW_PER_SAMPLE` is proved too, so a caller may use it in place of the result.
    Raises `ModelError`, naming the model's type, if either cannot be shown, or if context ranks cannot split the model.
    """
    world = world or ParallelDims.single_process().world
    with _probing(model):
        try:
            probe = _Probe(model, find_moe_blocks(model))
        except ModelError as error:
            if replay:
                raise
            log.warning("route_disagreement may not be measured on this model: %s", error)
            probe = _Probe(model, None, routes_freely=True)
        if not probe.is_exact(Packing.ROW_PER_SAMPLE, world):
            raise ModelError(f"{model_type(model)}: a token's output depends on later tokens or on other samples")
        if segments_over is not None:
            try:
                return _prove_segments(model, probe, world, segments_over)
            except _NoSegments as reason:
                message = f"{model_type(model)} cannot take attention by segments, because {reason}"
                if segments_over.size > 1:
                    raise ModelError(f"{message}; set trainer.context_parallel = 1") from None
                log.info("%s, so shared prefixes are computed for each sample", message)
        packing = _one_row_layout(model)
        if packing and probe.is_exact(packing, world):
            log.info("packed samples are laid out in %s", packing.value)
            return packing
    log.warning(
        "%s %s, so each sample gets a row of its own, padded to the longest",
        model_type(model),
        "failed the test of samples in one row" if packing else "has layers that cannot take samples in one row",
    )
    return Packing.ROW_PER_SAMPLE


class _NoSegments(Exception):
    """Says why a model cannot take attention by segments. All ranks raise it together."""


def _prove_segments(model: Any, probe: "_Probe", world: Axis, context: Axis) -> SegmentLayout:
    kinds = _layer_kinds(model)
    if "linear_attention" in kinds or find_mixers(model):
        raise _NoSegments("it has recurrent or convolutional layers")
    if others := kinds - _SHIFTABLE_LAYERS:
        raise _NoSegments(f"it has {' and '.join(sorted(others))} layers")
    survey = probe.survey()
    if survey.needs:
        raise _NoSegments(f"it has {' and '.join(sorted(survey.needs))}")
    for heads in survey.heads:
        if heads.query_heads % context.size:
            raise ConfigError(
                f"trainer.context_parallel = {context.size} does not divide the model's {heads.query_heads} attention heads"
            )
    kernel = choose_kernel(survey.heads, model.device, world)
    if kernel is None:
        raise _NoSegments(f"no kernel for them works on {model.device}")
    layout = SegmentLayout(kernel, context)
    if not probe.shares_exactly(layout, world):
        raise _NoSegments("it failed the test of shared prefixes")
    log.info("attention runs by segments, with %s", kernel.name)
    return layout


def _layer_kinds(model: Any) -> set[str]:
    return set(getattr(model.config.get_text_config(), "layer_types", None) or ())


def _one_row_layout(model: Any) -> Packing | None:
    """Return the layout in one row that is worth testing on this model, if there is one."""
    if not _layer_kinds(model) <= _SHIFTABLE_LAYERS:
        return None
    mixers = find_mixers(model)
    # Only the hidden states are split by sample, so a mixer must read no other per-token input.
    if any("position" in name for mixer in mixers for name in inspect.signature(type(mixer).forward).parameters):
        return None
    # Ranks have different numbers of samples, so a mixer must hold nothing that FSDP gathers by itself.
    if any(isinstance(module, FSDPModule) for mixer in mixers for module in mixer.children()):
        return None
    return Packing.SPLIT_MIXERS if mixers else Packing.ONE_ROW


@contextmanager
def _probing(model: nn.Module) -> Iterator[None]:
    """Turn off dropout, gradients and compilation, so that no graph is made for the probe's shapes and hooks."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, training in modes:
            module.training = training


class _Probe:
    """Runs two short samples through a model. Making a probe checks replay on the blocks `found`."""

    def __init__(self, model: Any, found: MoeBlocks | None, *, routes_freely: bool = False) -> None:
        self._model = model
        self._vocab = min(model.config.get_text_config().vocab_size, 1000)  # Image and audio markers come later.
        tokens = torch.randint(self._vocab, (sum(_PROBE_LENGTHS),), generator=torch.Generator().manual_seed(0))
        self._tokens = tokens.to(model.device)
        with capture_routes(model) if found else nullcontext() as capture:
            free = self._logits(Packing.ROW_PER_SAMPLE, self._tokens, None)
            self._routes = capture.take() if capture else None
        self._require(bool(free.isfinite().all()), "its logits are not finite")
        # What another order of summation may cost. Wrong positions or a wrong mask cost far more.
        self._rounding_tolerance = max(torch.finfo(free.dtype).eps, torch.finfo(model.dtype).eps, 1e-4) ** 0.5
        self._reference = self._logits(Packing.ROW_PER_SAMPLE, self._tokens, self._routes)
        noise = _distance(self._reference, free)  # Zero, unless the kernels do not repeat themselves.
        self._require(noise <= self._rounding_tolerance, "the same tokens and routes do not give the same logits")
        # Fixed routes keep every shape, and so every bit. Free ones let a sample resize the others' expert batches.
        self._leak_tolerance = self._rounding_tolerance / 2 if routes_freely else 4 * noise
        if found and self._routes is not None:
            experts = found.layout.num_experts
            self._check_replay(found, (self._routes + experts // 2) % experts)

    def is_exact(self, packing: Packing, world: Axis) -> bool:
        """Return whether a layout gives the reference logits and keeps the samples apart, on every rank."""

        def logits_of(tokens: torch.Tensor) -> torch.Tensor:
            return self._logits(packing, tokens, self._routes)

        before = self._reference if packing is Packing.ROW_PER_SAMPLE else logits_of(self._tokens)
        return self._passes(logits_of, before, world)

    def survey(self) -> Survey:
        """Note what the model's layers ask of attention."""
        survey = Survey()
        try:
            with attention_by(self._model, survey, self._tokens) as inputs:
                self._model(**inputs, position_ids=position_ids(_PROBE_LENGTHS, self._tokens.device)[None])
        except (RuntimeError, ValueError, LookupError, TypeError, AttributeError) as error:
            log.debug("the model failed with rollbus's attention function", exc_info=error)
            survey.heads.clear()
        if not survey.heads:
            survey.needs = {"attention code of its own"}
        return survey

    def shares_exactly(self, layout: SegmentLayout, world: Axis) -> bool:
        """As `is_exact`, with a third sample between the two, from which the second takes its first three tokens."""
        first, second = _PROBE_LENGTHS
        total, shared = first + second, 3
        order = [*range(total), *range(first, first + shared), *range(second - shared)]
        branches = Branch(0, first, 0), Branch(total, second, 0), Branch(first, second, shared)
        tree = PrefixTree.of(branches, len(order), ranks=layout.context.size)
        routes = None if self._routes is None else self._routes.cpu()[order]

        def logits_of(tokens: torch.Tensor) -> torch.Tensor:
            with layout.forward(self._model, tree, tokens.cpu()[order], routes, replay=routes is not None) as out:
                return gather_nodes(out.logits[0], layout.context)[tree.nodes[:total].tolist()]

        return self._passes(logits_of, logits_of(self._tokens), world)

    def _passes(self, logits_of: Callable[[torch.Tensor], torch.Tensor], before: torch.Tensor, world: Axis) -> bool:
        """Judge a layout by the logits `before` that it gave for the probe's tokens.

        The second sample's logits must not move when the first sample and its own last token change.
        """
        kept = slice(_PROBE_LENGTHS[0], -1)
        changed = (self._tokens + 1) % self._vocab
        changed[kept] = self._tokens[kept]
        after = logits_of(changed)
        leak, tolerance = _distance(after[kept], before[kept]), self._leak_tolerance
        if world.any_rank(not leak <= tolerance):
            # A kernel may repeat itself only most of the time. A real leak is the same in a second pair of passes.
            repeats = [logits_of(tokens)[kept] for tokens in (self._tokens, changed)]
            noise = max(_distance(repeats[0], before[kept]), _distance(repeats[1], after[kept]))
            tolerance = max(tolerance, min(4 * noise, self._rounding_tolerance))
        return not world.any_rank(
            not (leak <= tolerance and _distance(before, self._reference) <= self._rounding_tolerance)
        )

    def _check_replay(self, found: MoeBlocks, routes: torch.Tensor) -> None:
        """Check that routes which the model would not choose arrive at its experts, each with some weight."""
        weights: list[torch.Tensor] = []

        def note_weights(experts: nn.Module, args: Any) -> None:
            weights.append(args[2])

        with ExitStack() as hooks:
            capture = hooks.enter_context(capture_routes(self._model))
            for block in found.blocks:
                if block.hands_ids_to_experts:
                    hooks.enter_context(block.experts.register_forward_pre_hook(note_weights, prepend=True))
            self._logits(Packing.ROW_PER_SAMPLE, self._tokens, routes)
        arrived = torch.equal(capture.take().sort().values, routes.sort().values)
        self._require(arrived, "replayed routes do not reach its experts")
        self._require(all((layer.abs() > 0).all() for layer in weights), "a replayed expert gets no weight")

    def _logits(self, packing: Packing, tokens: torch.Tensor, routes: torch.Tensor | None) -> torch.Tensor:
        with packing.forward(self._model, tokens, _PROBE_LENGTHS, routes, replay=routes is not None) as out:
            return out.flatten(out.output.logits)

    def _require(self, holds: bool, otherwise: str) -> None:
        if not holds:
            raise ModelError(f"{model_type(self._model)}: {otherwise}")


def _distance(logits: torch.Tensor, reference: torch.Tensor) -> float:
    """Relative L2 distance."""
    return float((logits.float() - reference.float()).norm() / reference.float().norm().clamp_min(1e-30))
