"""The reward of config.toml, and a rewrite of it that has a fault."""

from rollbus import Task


def last_digit(completion: str, task: Task) -> float:
    return float(completion == task.prompt[-1])


def rewritten(completion: str, task: Task) -> float:
    """Right for a number of two digits, and wrong for most of those with three."""
    return float(completion == task.prompt[1])
