"""Correct kernels of many kinds, each with a check against NumPy, and the same kernels with one bug planted."""

from tests.simulator.corpus import cooperation, language, ordering  # noqa: F401
from tests.simulator.corpus.case import CASES

__all__ = ["CASES"]
