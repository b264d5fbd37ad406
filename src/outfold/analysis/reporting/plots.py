"""The geometry of a line plot with intervals. The page's template draws it as SVG."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 420, 190, 44, 8, 10, 24


class Point(NamedTuple):
    at: str
    share: float
    interval: Sequence[float]


class Mark(NamedTuple):
    x: float
    y: float
    low: float
    high: float
    share: float


@dataclass(frozen=True, slots=True)
class Plot:
    series: dict[str, list[Mark]]
    columns: list[tuple[float, str]]
    levels: list[tuple[float, float]]  # height on the page, and share


def ceiling(all_series: Sequence[dict[str, list[Point]]]) -> float:
    """One top for plots that stand side by side, so that they can be compared by eye."""
    highest = max((p.interval[1] for series in all_series for points in series.values() for p in points), default=0)
    return min(1.0, max(1, ceil(highest / 0.04)) * 0.04)


def plot(series: dict[str, list[Point]], top: float) -> Plot:
    names = list(dict.fromkeys(point.at for points in series.values() for point in points))
    across = {name: LEFT + (WIDTH - LEFT - RIGHT) * (place + 0.5) / len(names) for place, name in enumerate(names)}

    def height(share: float) -> float:
        return round(HEIGHT - BOTTOM - (HEIGHT - TOP - BOTTOM) * share / top, 1)

    marks = {}
    for number, (label, points) in enumerate(series.items()):
        aside = 6 * number - 3 * (len(series) - 1)  # so that intervals do not hide one another
        marks[label] = [
            Mark(round(across[p.at] + aside, 1), height(p.share), height(p.interval[0]), height(p.interval[1]), p.share)
            for p in points
        ]
    levels = [(height(top * step / 4), top * step / 4) for step in range(5)]
    return Plot(marks, [(round(x, 1), name) for name, x in across.items()], levels)
