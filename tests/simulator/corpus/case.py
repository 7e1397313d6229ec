from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import nbgpu


class Case(NamedTuple):
    source: str
    check: Callable  # Takes the kernel, launches it, and asserts its results.

    def run(self):
        module = nbgpu.compile(self.source)
        self.check(module[self.check.__name__])


CASES = {}


def case(source):
    def register(check):
        CASES[check.__name__] = Case(source, check)

    return register


def numbers(shape, dtype=np.int32, low=0, high=10, seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


def zeros(shape, dtype=np.int32):
    return np.zeros(shape, dtype)


def equal(actual, expected):
    np.testing.assert_array_equal(actual, expected)
