"""An evaluation's main figures, as lines for a person. The rest are in `eval.jsonl`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

Metrics = Mapping[str, int | float | None]


@dataclass(frozen=True)
class _Row:
    env: str
    reward: str
    passes: dict[str, str]
    """The first and the last pass@K, by name."""
    tasks: int
    failed: str


def evaluation_lines(step: object, metrics: Metrics) -> Iterator[str]:
    """A line for each environment."""
    for row in _rows(metrics):
        parts = [f"{row.env}/reward_mean {row.reward}", *(f"{name} {value}" for name, value in row.passes.items())]
        parts.append(f"{row.tasks} tasks" + (f", and failed: {row.failed}" if row.failed else ""))
        yield f"evaluation of step {step}: {'  '.join(parts)}"


def evaluation_table(metrics: Metrics) -> Iterator[str]:
    rows = list(_rows(metrics))
    passes = list(dict.fromkeys(name for row in rows for name in row.passes))  # A reward's part may have such a name.
    table = [["environment", "tasks", "reward", *passes, "failed" if any(row.failed for row in rows) else ""]]
    for row in rows:
        table.append([row.env, str(row.tasks), row.reward, *(row.passes.get(name, "") for name in passes), row.failed])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        yield "  ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)).rstrip()


def unjudged_lines(metrics: Metrics) -> Iterator[str]:
    """Warn of each environment in which no rollout had the figure that decides a pass."""
    for env, own in _by_env(metrics).items():
        if own.get("tasks") and own.get("pass@1", 0) is None:
            yield f"warning: no rollout of {env} has the figure that eval.pass_metric names, so it has no pass@K"


def unscored_environments(metrics: Metrics) -> list[str]:
    return [row.env for row in _rows(metrics) if not row.tasks]


def passes_to_show(names: Iterable[str]) -> list[str]:
    """Choose among the names of metrics the `pass@K` of the smallest K and that of the largest, which may be the same."""
    passes = [name for name in names if name.startswith("pass@") and name.removeprefix("pass@").isdecimal()]
    passes.sort(key=lambda name: int(name.removeprefix("pass@")))
    return passes[:1] + passes[-1:]


def _by_env(metrics: Metrics) -> dict[str, dict[str, int | float | None]]:
    envs: dict[str, dict[str, int | float | None]] = {}
    for key, value in metrics.items():
        if key.startswith("eval/"):
            env, _, name = key.removeprefix("eval/").partition("/")
            envs.setdefault(env, {})[name] = value
    return envs


def _rows(metrics: Metrics) -> Iterator[_Row]:
    for env, own in _by_env(metrics).items():
        stderr = own.get("reward_stderr")
        failed = {name.removeprefix("failed/"): count for name, count in own.items() if name.startswith("failed/")}
        yield _Row(
            env,
            _number(own.get("reward_mean")) + ("" if stderr is None else f" +/- {_number(stderr)}"),
            {name: _number(own[name]) for name in passes_to_show(own)},
            int(own.get("tasks") or 0),
            ", ".join(f"{count} {reason}" for reason, count in failed.items()),
        )


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"
