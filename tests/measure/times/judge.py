"""Compares the estimates with the recorded times, and fails if a set of kernels misses a target."""

import itertools
import json
import math
import statistics
import sys
import time
from typing import NamedTuple

import nbgpu
from tests.measure.times.launches import HERE, LATEST, LAUNCHES, SET_ASIDE

MEDIAN_ERROR, WITHIN, SHARE_WITHIN = 0.15, 1.5, 0.9
APART, SHARE_IN_ORDER = 1.15, 0.95


class Row(NamedTuple):
    kernel: str
    name: str
    measured: float
    estimated: float


class Score(NamedTuple):
    median_error: float
    share_within: float
    share_in_order: float  # Of the pairs whose times differ by 15% or more.
    share_in_order_by_kernel: float  # The same, of pairs of launches of one kernel.

    @property
    def passes(self):
        is_near = self.median_error <= MEDIAN_ERROR and self.share_within >= SHARE_WITHIN
        return is_near and self.share_in_order >= SHARE_IN_ORDER

    def __str__(self):
        return "median error {:.1%}, {:.0%} within 1.5x, {:.1%} of pairs in order ({:.1%} of one kernel's)".format(
            *self
        )


def recorded(model):
    return json.loads((HERE / f"{model}.json").read_text())["microseconds"]


def score(rows):
    ratios = [row.estimated / row.measured for row in rows]
    pairs = [
        (quick, slow) for quick, slow in itertools.permutations(rows, 2) if slow.measured >= APART * quick.measured
    ]
    alike = [(quick, slow) for quick, slow in pairs if quick.kernel == slow.kernel]
    return Score(
        statistics.median(abs(ratio - 1) for ratio in ratios),
        statistics.mean(1 / WITHIN <= ratio <= WITHIN for ratio in ratios),
        *(
            statistics.mean(quick.estimated < slow.estimated for quick, slow in some) if some else math.nan
            for some in (pairs, alike)
        ),
    )


def judge(model, title, launches):
    nbgpu.set_device(f"sim:{model}")
    times, rows, longest = recorded(model), [], 0
    for launch in (launch for launch in launches if launch.name in times):
        bound, start = launch.bound(), time.process_time()
        estimate = nbgpu.profile(bound).estimate
        row = Row(launch.kernel, launch.name, times[launch.name], 1000 * estimate.milliseconds)
        longest = max(longest, seconds := time.process_time() - start)
        ratio, verb = row.estimated / row.measured, "at least" if estimate.is_lower_bound else "estimated"
        print(f"{row.name:44}{row.measured:10.1f} µs, {verb} {ratio:5.2f}x in {seconds:.1f} s")
        rows += [row] * (ratio > 1 or not estimate.is_lower_bound)  # A lower bound counts only if it is too high.
    if rows:
        print(f"{model}, {len(rows)} launches {title}: {score(rows)}. The longest took {longest:.1f} CPU-seconds.")
    return not rows or score(rows).passes


def main():
    sets = {
        "that were set aside": [launch for launch in LAUNCHES if launch.kernel in SET_ASIDE],
        "of the latest family": [launch for launch in LAUNCHES if launch.family == LATEST],
    }
    if "--all" in sys.argv:
        sets["besides"] = [launch for launch in LAUNCHES if launch.kernel not in SET_ASIDE and launch.family != LATEST]
    verdicts = [judge(path.stem, *own) for path in sorted(HERE.glob("H*.json")) for own in sets.items()]
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
