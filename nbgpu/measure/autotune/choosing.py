"""Chooses the candidates that a search with a budget tries, by Bayesian optimization.

A Gaussian process learns the logarithm of the time from the settings, and the next candidate is the one that could
plausibly be quickest. That is done twice. First it picks which candidates to estimate, if the space has too many.
Then it picks which of those to measure, and learns how far off the estimates are.
"""

import functools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.measure.candidates import Candidate

ESTIMATES_PER_TRIAL, MOST_ESTIMATES, BATCH = 16, 1024, 32
LENGTH_SCALE = 1.5  # In settings that each run from 0 to 1.
NOISE = 0.05  # What the settings cannot explain, as a part of the variance.
DARING = 1.5  # How many standard deviations quicker than expected a candidate may plausibly be.
ESTIMATE_ERROR = 0.1  # In the logarithm.


def _points(candidates: Sequence[Candidate]) -> Array:
    """Returns a row for each candidate. Those that lie near each other should take similar times."""
    return np.hstack([_axes([candidate.settings[name] for candidate in candidates]) for name in candidates[0].settings])


def _axes(values: list[Any]) -> Array:
    """Sizes and shapes are compared by their ratios. Anything else is the same or not."""
    rows = [(*value, 1, 1)[:3] if isinstance(value, tuple) else (value, 1, 1) for value in values]
    if all(isinstance(number, numbers.Real) and float(number) >= 0 for row in rows for number in row):
        points = np.log(np.array(rows, float).clip(0.5))
        return points / np.maximum(np.ptp(points, axis=0), math.log(2))
    kinds, codes = np.unique(list(map(repr, values)), return_inverse=True)
    return (codes[:, None] == np.arange(len(kinds))) / math.sqrt(2)


def _predict(points: Array, known: Mapping[int, float], deviation: float | None = None) -> tuple[Array, Array]:
    """Returns each candidate's expected value, and the standard deviation of that."""
    if not known:
        return np.zeros(len(points)), np.ones(len(points))
    indices, values, squares = list(known), np.array(list(known.values())), np.square(points).sum(axis=1)
    distances = squares[indices, None] + squares - 2 * points[indices] @ points.T
    covariance = np.exp(-distances / LENGTH_SCALE**2)
    weights = np.linalg.solve(covariance[:, indices] + NOISE * np.eye(len(indices)), covariance)
    unexplained = np.maximum(1 + NOISE - (weights * covariance).sum(axis=0), 0)
    spread = deviation or max(float(values.std()), ESTIMATE_ERROR)
    return values.mean() + (values - values.mean()) @ weights, spread * np.sqrt(unexplained)


class Chooser:
    """Owns what is known of the candidates' times. Iterating over it gives the ones to try, one at a time."""

    def __init__(self, candidates: Sequence[Candidate], budget: int) -> None:
        self.takes_all = budget >= len(candidates)
        self.estimate_count = (
            0 if self.takes_all else min(ESTIMATES_PER_TRIAL * budget, MOST_ESTIMATES, len(candidates))
        )
        self._candidates, self._budget, self._count = candidates, budget, len(candidates)
        self._points = np.zeros((0, 0)) if self.takes_all else _points(candidates)
        self._estimates: dict[int, float] = {}  # These two are logarithms.
        self._errors: dict[int, float] = {}
        self._failed: list[int] = []

    def estimate(self, estimator: Callable[[Sequence[Candidate]], Iterable[float]]) -> Iterator[int]:
        """Estimates some candidates, a batch at a time, and yields how many are done. Infinity is a failure."""
        while left := self.estimate_count - len(self._estimates) - len(self._failed):
            batch = range(left) if left == self._count else self._worth_estimating(min(left, BATCH))
            for index, milliseconds in zip(batch, estimator([self._candidates[index] for index in batch])):
                if milliseconds < math.inf:
                    self._estimates[index] = math.log(milliseconds)
                else:
                    self._failed.append(index)
                yield len(self._estimates) + len(self._failed)

    def learn(self, index: int, milliseconds: float | None) -> None:
        if milliseconds and not self.takes_all:
            self._errors[index] = math.log(milliseconds) - self._prior[index]

    def __iter__(self) -> Iterator[int]:
        if self.takes_all:
            yield from range(self._count)
            return
        tried: list[int] = []
        for _ in range(self._budget):
            # With no estimate at all, as for a kernel that the simulator cannot run, the times are all there is.
            errors, deviations = _predict(self._points, self._errors, ESTIMATE_ERROR if self._estimates else None)
            daring = DARING * bool(self._errors)
            tried.append(_most_promising(self._prior + errors - daring * deviations, tried))
            yield tried[-1]

    @functools.cached_property
    def _prior(self) -> Array:
        """Each candidate's estimate, or a guess at it."""
        known = self._with_failures()
        expected = _predict(self._points, known)[0]
        expected[list(known)] = list(known.values())
        return expected

    def _worth_estimating(self, count: int) -> list[int]:
        known, batch = self._with_failures(), []
        for _ in range(count):
            expected, deviations = _predict(self._points, known)
            batch.append(_most_promising(expected - DARING * deviations, known))
            known[batch[-1]] = expected[batch[-1]]  # So that the batch's others go elsewhere.
        return batch

    def _with_failures(self) -> dict[int, float]:
        """A candidate that fails counts as the slowest."""
        return self._estimates | dict.fromkeys(self._failed, max(self._estimates.values(), default=0))


def _most_promising(bounds: Array, excluded: Iterable[int]) -> int:
    bounds[list(excluded)] = np.inf
    return int(np.argmin(bounds))
