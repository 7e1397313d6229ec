"""Searches for a kernel's best defines, template arguments and launch shape.

`search.py` lists the candidates, and hands each to `trials.py`, here or through an executor. A trial compiles its
candidate, runs it once with checks under a `deadline`, has `comparing.py` judge its outputs, and then times it. Three
tile sizes and two block sizes make six trials and three compilations, and a `Tuning` that ranks those that passed.

With a budget, `estimating.py` predicts the candidates' times, and `choosing.py` picks the ones to try.
`remembering.py` keeps estimates and finished searches on disk.
"""

from nbgpu.measure.autotune.search import autotune

__all__ = ["autotune"]
