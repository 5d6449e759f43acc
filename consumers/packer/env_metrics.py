"""A step's metrics for each environment: the means of its rewards and of the other figures of its rollouts."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from schemas.events import GroupFinished
from schemas.metric_names import split_name

MAX_ENV_METRICS = 2000
_MAX_NAMES_BYTES = 400_000
"""A step's metrics must fit in one event, whatever names the rewards make up."""


def env_metrics(groups: Sequence[GroupFinished]) -> dict[str, float]:
    """Compute `env/NAME/KEY`, also for each value of `split_by`. Beyond the limit, rewards and whole environments stay."""
    figures: dict[tuple[bool, bool, str], list[float]] = defaultdict(list)
    for group in groups:
        reported = group.metrics | {"reward_mean": [rollout.reward for rollout in group.rollouts]}
        for name in [group.env] if group.split is None else [group.env, split_name(group.env, group.split)]:
            for key, values in reported.items():
                priority = key != "reward_mean", name != group.env
                figures[*priority, f"env/{name}/{key}"] += [value for value in values if value is not None]
    means = [(name, sum(values) / len(values)) for (*_, name), values in sorted(figures.items()) if values]
    sizes = accumulate(len(name.encode()) for name, _ in means[:MAX_ENV_METRICS])
    kept = sum(size <= _MAX_NAMES_BYTES for size in sizes)
    metrics = dict(sorted(means[:kept]))
    if len(means) > kept:
        metrics["env_metrics_left_out"] = len(means) - kept
    return metrics
