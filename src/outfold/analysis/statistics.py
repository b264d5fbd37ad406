"""Means with 95% intervals. Questions from one source rise and fall together, so errors are clustered by source."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from statistics import fmean

from scipy.special import stdtrit


@dataclass(frozen=True, slots=True)
class Estimate:
    mean: float
    variance: float  # of the mean
    clusters: int

    @property
    def _quantile(self) -> float:
        return float(stdtrit(self.clusters - 1, 0.975))

    def interval(self) -> list[float] | None:
        """Student's interval. None if there is one value only."""
        if self.clusters < 2:
            return None
        margin = self._quantile * sqrt(self.variance)
        return [self.mean - margin, self.mean + margin]

    def share_interval(self) -> list[float]:
        """Wilson's interval at the effective sample size. It stays within 0 to 1, and has a width at either end."""
        if self.clusters < 2:
            return [0.0, 1.0]
        spread = self.mean * (1 - self.mean)
        size = spread / self.variance if self.variance > 1e-12 else self.clusters
        pull = self._quantile**2 / size
        centre, margin = self.mean + pull / 2, sqrt(pull * spread + pull**2 / 4)
        return [max(0.0, (centre - margin) / (1 + pull)), min(1.0, (centre + margin) / (1 + pull))]


def estimate(values: Sequence[float], sources: Sequence[str | None]) -> Estimate:
    """A value with no source is its own cluster, and so is every value if all have the same source."""
    mean, clustered = fmean(values), len(set(sources)) > 1
    residuals: dict[str | int, float] = defaultdict(float)
    for place, (value, source) in enumerate(zip(values, sources, strict=True)):
        residuals[source if clustered and source is not None else place] += value - mean
    count = len(residuals)
    squares = sum(residual**2 for residual in residuals.values())
    return Estimate(mean, squares * count / max(count - 1, 1) / len(values) ** 2, count)


def average(parts: Sequence[Estimate]) -> Estimate:
    """The plain mean of independent estimates, with Welch's degrees of freedom."""
    if len(parts) == 1:
        return parts[0]
    total = sum(part.variance for part in parts)
    shares = sum(part.variance**2 / max(part.clusters - 1, 1) for part in parts)
    clusters = 1 + round(total**2 / shares) if shares else sum(part.clusters for part in parts)
    return Estimate(fmean(part.mean for part in parts), total / len(parts) ** 2, clusters)
