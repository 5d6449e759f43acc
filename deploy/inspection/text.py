"""Rollouts and metrics, as lines for a person."""

from collections.abc import Iterable, Iterator
from typing import Any

from deploy.inspection.views import Json


def rollout_lines(view: Json) -> Iterator[str]:
    trained = f"advantage {view['advantage']:.3g} at step {view['step']}" if view["step"] else "not trained on"
    if view["dropped"]:
        trained = f"dropped as {view['dropped']}"
    name = f"group {view['group']} rollout {view['rollout']}"
    yield f"{name}  reward {view['reward']:.3g}  {trained}  {view['finish_reason']}{on_engines(view['engines'])}"
    yield from sample_lines(view["samples"])


def on_engines(names: list[str]) -> str:
    """Words that name the engines, or none for a recording that has no names."""
    return f" on {', '.join(names)}" if names else ""


def sample_lines(samples: list[Json]) -> Iterator[str]:
    for sample in samples:
        for part in sample["parts"]:
            source = f"sampled from {part['weights']}" if part["weights"] else "given"
            content = sample["tokens"][part["start"] : part["end"]] if part["text"] is None else part["text"]
            yield f"  {source}: {content!r}"
        if sample.get("routes"):
            yield "  position   token   logprob  experts of each MoE layer"
            for position, token in enumerate(sample["tokens"]):
                row = sample["routes"][position] if position < len(sample["routes"]) else []
                experts = " ".join(",".join(map(str, layer)) for layer in row)
                yield f"  {position:>8} {token:>7} {sample['logprobs'][position]:>9.4f}  {experts}".rstrip()


def metric_pairs(metrics: dict[str, Any], names: Iterable[str]) -> str:
    values = ((name, metrics.get(name)) for name in names)
    return "  ".join(f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in values)
