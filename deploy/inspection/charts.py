"""The geometry of the report's charts. The page's template draws them.

A place is a pair of percentages of the plot, from its top left corner, so that a chart can take any width.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_MOST_POINTS = 400
_LETTERS_WIDTH = 7
_LARGEST, _SMALLEST = 1e300, 1e-300
"""Beyond these, the arithmetic of an axis would overflow or underflow."""
Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Line:
    """Values by step. Lines of one `style` look alike on every chart."""

    name: str
    points: Points
    style: int
    dots: bool = False


@dataclass(frozen=True)
class Rule:
    """A vertical line just before `step`, with a letter above it."""

    step: int
    letter: str
    words: str
    style: int | None
    """That of its run's lines, or None if it needs no colour."""


@dataclass(frozen=True)
class Series:
    line: Line
    places: list[tuple[float, float, str]]
    """Each place in the plot, with its words."""


@dataclass(frozen=True)
class Chart:
    title: str
    series: list[Series]
    rules: list[tuple[float, Rule]]
    letters: list[tuple[float, list[Rule]]]
    """The rules again, grouped where their letters would overlap."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def line_chart(title: str, lines: Sequence[Line], rules: Sequence[Rule], last_step: int) -> Chart | None:
    """Lay out a chart of the steps up to `last_step` or its last point, or return None if there are no values."""
    if not (lines := [line for line in lines if line.points]):
        return None
    steps, values = zip(*(point for line in lines for point in line.points), strict=True)
    last = max(*steps, last_step, 1)
    levels = ticks(_bounded(min(*values, 0)), _bounded(max(*values, 0)), cover=True)

    def across(step: float) -> float:
        return round(100 * step / last, 2)

    def down(value: float) -> float:
        return round((levels[-1] - _bounded(value)) / (levels[-1] - levels[0]) * 100, 1)

    series = [
        Series(
            line, [(across(step), down(value), f"step {step}: {value:.4g}") for step, value in _thinned(line.points)]
        )
        for line in lines
    ]
    placed = [(across(rule.step - 0.5), rule) for rule in rules if rule.step <= last]
    return Chart(
        title,
        series,
        rules=placed,
        letters=_grouped(placed),
        x_ticks=[(across(step), f"{step:,.0f}") for step in ticks(0, last) if step == int(step)],
        y_ticks=[(down(level), f"{level:,.6g}") for level in levels],
    )


def ticks(low: float, high: float, *, cover: bool = False) -> list[float]:
    """Choose about five round numbers within the range, or around it with `cover`."""
    high = high if high - low > _SMALLEST else low + 1
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (unit * factor) <= 5)
    first, last = (
        (math.floor(low / gap), math.ceil(high / gap)) if cover else (math.ceil(low / gap), math.floor(high / gap))
    )
    return [round(index * gap / unit) * unit for index in range(first, last + 1)]


def _grouped(rules: list[tuple[float, Rule]]) -> list[tuple[float, list[Rule]]]:
    """Group `rules`, which are in the order of their steps, under the place of each group's first."""
    groups: list[tuple[float, list[Rule]]] = []
    for place, rule in rules:
        if not groups or place - groups[-1][0] > _LETTERS_WIDTH:
            groups.append((place, []))
        groups[-1][1].append(rule)
    return groups


def _bounded(value: float) -> float:
    return min(max(value, -_LARGEST), _LARGEST)


def _thinned(points: Points) -> Points:
    """Reduce a long series to the least and the greatest point of each stretch, so that no spike is lost."""
    size = math.ceil(2 * len(points) / _MOST_POINTS)
    if len(points) <= _MOST_POINTS:
        return points
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    return sorted({pick(stretch, key=lambda point: point[1]) for stretch in stretches for pick in (min, max)})
