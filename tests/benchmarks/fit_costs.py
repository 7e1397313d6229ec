"""Fits the constants of `kernels/product_costs.py` to this GPU, and prints them: `fit_costs [SHAPES]`. Needs SciPy too.

For that many random products of each type, it times the designs that the model now likes best. Most of its time goes on
compiling them. Run it again with the new constants, since the designs that a model underrates are the ones it picks.
"""

import collections
import itertools
import random
import sys
from unittest import mock

import numpy as np
from scipy import optimize

import nbgpu
from nbgpu.kernels import plans, product_choice, product_costs, products
from tests.benchmarks import contests, shapes

KINDS = ("matmul", "matmul_float32", "matmul_fp8")
FAMILIES = {name: value for name, value in vars(product_costs).items() if isinstance(value, product_costs.Costs)}
SHARED = {name: value for name, value in vars(product_costs).items() if name.isupper() and isinstance(value, float)}
DESIGNS_PER_FAMILY, FARTHEST, CALLS = 4, 1.5, 10
COMMON_ERROR_IGNORED = 0.7  # An error that all of a product's designs share does not change the choice.
PULL = 0.05  # Towards the old constants, for those that the times say little about.


def with_choice(contest, choose):
    plans.forget()
    with mock.patch.object(products, "choose", choose):
        contest.ours()


def time_designs(contest):
    """Yields the family's name, the arguments of the estimate, and the time."""
    spy = mock.Mock(wraps=product_choice.choose)
    with_choice(contest, spy)
    estimates = [(family, *family.estimates()) for family in product_choice.families(*spy.call_args.args)]
    least_us = min(times.min() for _, _, times in estimates)
    for family, slices, times in estimates:
        name, designs = next(name for name, costs in FAMILIES.items() if costs is family.costs), list(family.tilings)
        ranked = sorted({(times[at], int(slices[at]), at[1]) for at in zip(*np.nonzero(times < FARTHEST * least_us))})
        for _, count, index in ranked[:DESIGNS_PER_FAMILY]:
            with_choice(contest, mock.Mock(return_value=(family.product._replace(slices=count), designs[index])))
            seconds = min(contests.seconds_per_call(contest.ours, CALLS)[1] for _ in range(3))
            yield name, family.sizes, family.tilings[designs[index]], count, 1e6 * seconds


def stacked(items):
    """Turns a list of records into a record of arrays."""
    return type(items[0])(*map(stacked, zip(*items))) if isinstance(items[0], tuple) else np.array(items)


def fit(records, info):
    """Returns the constants by family and name. A record is a product's number, and what `time_designs` yields."""
    by_family = collections.defaultdict(list)
    for number, name, *rest in records:
        by_family[name].append((number, *rest))
    columns = {name: list(map(stacked, zip(*rows))) for name, rows in by_family.items()}
    numbers, times = (np.concatenate([family[index] for family in columns.values()]) for index in (0, -1))
    least = np.full(numbers.max() + 1, np.inf)
    np.minimum.at(least, numbers, times)
    weights = least[numbers] / times  # Only the designs near a product's best can change its choice.
    old = {("", name): value for name, value in SHARED.items()}
    for name in columns:  # Whole numbers are facts, or mechanisms that a kernel lacks.
        old |= {(name, field): value for field, value in FAMILIES[name]._asdict().items() if isinstance(value, float)}

    def constants(logarithms):
        new = collections.defaultdict(dict)
        for ((family, name), value), logarithm in zip(old.items(), logarithms):
            new[family][name] = value * np.exp(logarithm)
        return new

    def residuals(logarithms):
        new = constants(logarithms)
        with mock.patch.multiple(product_costs, **new[""]):
            estimates = [
                product_costs.estimate_us(FAMILIES[name]._replace(**new[name]), sizes, tiling, slices, info)
                for name, (_, sizes, tiling, slices, _) in columns.items()
            ]
        errors = np.log(np.concatenate(estimates) / times)
        common = np.bincount(numbers, weights * errors)[numbers] / np.bincount(numbers, weights)[numbers]
        return np.append(weights * (errors - COMMON_ERROR_IGNORED * common), PULL * logarithms)

    return constants(optimize.least_squares(residuals, np.zeros(len(old)), loss="soft_l1", f_scale=0.06, max_nfev=20).x)


if __name__ == "__main__":
    device, count = nbgpu.set_device("cuda"), int(sys.argv[1]) if sys.argv[1:] else 500
    generator = random.Random("fit")
    draws = (filter(None, map(shapes.KERNELS[kind], itertools.repeat(generator))) for kind in KINDS)
    drawn = itertools.chain.from_iterable(itertools.islice(draw, count) for draw in draws)
    records = [(number, *record) for number, contest in enumerate(drawn) for record in time_designs(contest)]
    print(f"{device}: {len(records)} times")
    for family, values in fit(records, device.info).items():
        print(family, *(f"{name}={value:.3g}" for name, value in values.items()))
