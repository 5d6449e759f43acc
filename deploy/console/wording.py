"""Words for counts, ranges of steps and durations."""

from datetime import timedelta


def step_range(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first} to {last}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
