"""The views of a recording, as lines for a person."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

from deploy.inspection.views import Json

_STEP_METRICS = ("reward_mean", "loss", "grad_norm", "mismatch_kl", "route_disagreement", "policy_lag")


def timeline_lines(entries: Iterable[Json]) -> Iterator[str]:
    for entry in entries:
        yield f"{time.strftime('%m-%d %H:%M:%S', time.localtime(entry['time']))}  {_describe(entry)}"


def _describe(entry: Json) -> str:
    match entry["kind"]:
        case "step":
            return f"step {entry['step']}  " + _pairs(entry["metrics"], _STEP_METRICS)
        case "evaluation":
            means = [name for name in entry["metrics"] if name.split("/", 2)[-1] in ("reward_mean", "tasks")]
            return f"evaluation of {entry['label']}  " + _pairs(entry["metrics"], means)
        case "weights":
            return f"  weights {entry['label']} published"
        case "update" if entry["label"]:
            return f"  {entry['engine']} serves {entry['label']}, after a pause of {entry['paused_s']:.2f} s"
        case "update":
            cause = f": {entry['problem']}" if entry["problem"] else ""
            return f"  {entry['engine']} serves nothing{cause}"
        case "pause" | "resume":
            return f"an operator's {entry['kind']}"
        case "damage":
            return f"damage: {entry['problem']}"
        case "set_aside":
            return f"a message on {entry['subject']} was set aside: {entry['reason']}"
    return f"{entry['kind']} at step {entry['step']}"


def step_lines(view: Json) -> Iterator[str]:
    yield f"step {view['step']}, sampled from {', '.join(view['weight_versions'])}"
    metrics = view["metrics"] or {}
    yield from (f"  {_pairs(metrics, [name])}" for name in metrics if name != "step")
    yield from (f"{engine['name']} served {engine['label'] or 'nothing'}" for engine in view["engines"])
    for group in view["groups"]:
        rewards = " ".join(f"{reward:.3g}" for reward in group["rewards"])
        where = f"group {group['group']}  {group['env']} task {group['task']}"
        yield f"{where}  {sum(group['tokens'])} tokens from {', '.join(group['weight_versions'])}  rewards {rewards}"
    for drop in view["drops"]:
        task = f"  {drop['env']} task {drop['task']}" if drop["env"] else ""
        yield f"dropped group {drop['group']}{task}  {drop['reason']}: {drop['detail']}"


def rollout_lines(view: Json) -> Iterator[str]:
    trained = f"advantage {view['advantage']:.3g} at step {view['step']}" if view["step"] else "not trained on"
    if view["dropped"]:
        trained = f"dropped as {view['dropped']}"
    yield f"group {view['group']} rollout {view['rollout']}  reward {view['reward']:.3g}  {trained}  {view['finish_reason']}"
    yield from sample_lines(view["samples"])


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


def _pairs(metrics: dict[str, Any], names: Iterable[str]) -> str:
    values = ((name, metrics.get(name)) for name in names)
    return "  ".join(f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in values)
