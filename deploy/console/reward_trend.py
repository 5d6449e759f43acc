"""The reward of the latest steps, as one line with a sparkline."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from statistics import fmean

import msgspec

from schemas.runtime.run_dir import RunDir

_STEPS = 100
_TAIL_BYTES = 1 << 20
_BARS = 20
_HEIGHTS = "▁▂▃▄▅▆▇█"
_FEWEST_STEPS = 3


class _Line(msgspec.Struct):
    reward_mean: float | None = None
    sampled_reward_mean: float | None = None


def read_recent_rewards(run_dir: RunDir) -> list[float]:
    """The mean rewards of the last steps in `metrics.jsonl`. Groups that were dropped for no signal count too."""
    try:
        with run_dir.metrics.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            lines = file.read().splitlines()
    except OSError:
        return []
    rewards = []
    for text in lines[-_STEPS:]:
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):  # The first or the last may be cut.
            line = msgspec.json.decode(text, type=_Line)
            reward = line.reward_mean if line.sampled_reward_mean is None else line.sampled_reward_mean
            if reward is not None:
                rewards.append(reward)
    return rewards


def trend_lines(rewards: Sequence[float]) -> list[str]:
    """Each bar is the mean of some steps in a row, and the two numbers are the first bar and the last."""
    if len(rewards) < _FEWEST_STEPS:
        return []
    bars = min(len(rewards), _BARS)
    edges = [len(rewards) * bar // bars for bar in range(bars + 1)]
    means = [fmean(rewards[start:end]) for start, end in pairwise(edges)]
    return [f"reward over the last {len(rewards)} steps: {means[0]:.3f} {_sparkline(means)} {means[-1]:.3f}"]


def _sparkline(values: Sequence[float]) -> str:
    try:
        _HEIGHTS.encode(sys.stdout.encoding or "utf-8")
    except UnicodeEncodeError:
        return "to"
    low, span = min(values), max(values) - min(values)
    return "".join(_HEIGHTS[round((value - low) / span * (len(_HEIGHTS) - 1)) if span else 0] for value in values)
