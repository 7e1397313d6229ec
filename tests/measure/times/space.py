"""Searches spaces of matmuls with `budget=20`, and compares each winner with the best of its space.

On a GPU it runs the search, and then times every candidate. `--record` keeps those times. Without a GPU it makes the
same estimates and choices, and looks each chosen candidate's time up in the record.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import nbgpu
from nbgpu.measure import variants
from nbgpu.measure.autotune.choosing import Chooser
from nbgpu.measure.autotune.estimating import Estimator
from nbgpu.measure.autotune.trials import Arguments, Job
from nbgpu.measure.candidates import list_candidates
from tests.measure.times.launches import HERE, floats, halves, module, zeros

BUDGET, WITHIN = 20, 1.05


class Space(NamedTuple):
    name: str  # Of its source and its record.
    arguments: Callable
    defines: dict
    where: Callable
    block_dim: Callable
    grid_dim: Callable

    @property
    def kernel(self):
        return module(self.name).matmul

    @property
    def shape(self):
        return {"block_dim": self.block_dim, "grid_dim": self.grid_dim}

    def candidates(self):
        return list_candidates(self.kernel, self.defines, None, self.shape, self.where)


def register_tiles(n=2048):
    def threads(c):
        return c.ROWS // c.TALL * (c.COLUMNS // c.WIDE)

    sides = [32, 64, 128]
    return Space(
        "register_tiles",
        lambda: (floats(n * n), floats(n * n), zeros(n * n), n),
        {"ROWS": sides, "COLUMNS": sides, "DEPTH": [8, 16, 32], "TALL": [2, 4, 8], "WIDE": [1, 2, 4, 8]},
        lambda c: 64 <= threads(c) <= 1024,
        threads,
        lambda c: (n // c.COLUMNS, n // c.ROWS),
    )


def warp_tiles(m=3072, n=2304, depth=1536):
    def threads(c):
        return c.BM // c.TM * (c.BN // c.TN)

    def fits(c):
        has_whole_warps = c.BM % (32 // c.LANES_N * c.TM) == c.BN % (c.LANES_N * c.TN) == 0
        return has_whole_warps and 128 <= threads(c) <= 512 and 4 * c.BUFFERS * c.BK * (c.BM + c.BN) <= 48 << 10

    sides, each = [64, 128, 256], [4, 8]
    return Space(
        "warp_tiles",
        lambda: (floats(m * depth), floats(depth * n), zeros(m * n), n, depth),
        {"BM": sides, "BN": sides, "BK": [8, 16], "TM": each, "TN": each, "LANES_N": [4, 8, 16], "BUFFERS": [1, 2]},
        fits,
        threads,
        lambda c: (n // c.BN, m // c.BM),
    )


def tensor_tiles(m=4096, n=2560, depth=2048):
    def threads(c):
        return c.ROWS // c.TALL * (c.COLUMNS // c.WIDE) * 32

    def fits(c):
        shared_bytes = 2 * (c.ROWS * (c.DEPTH + c.PADDING) + c.DEPTH * (c.COLUMNS + c.PADDING))
        return 128 <= threads(c) <= 512 and shared_bytes <= 48 << 10

    sides, each = [64, 128, 256], [16, 32, 64]
    return Space(
        "tensor_tiles",
        lambda: (halves(m * depth), halves(depth * n), zeros(m * n), n, depth),
        {"ROWS": sides, "COLUMNS": sides, "DEPTH": each, "TALL": each, "WIDE": each, "PADDING": [0, 8]},
        fits,
        threads,
        lambda c: (n // c.COLUMNS, m // c.ROWS),
    )


SPACES = {make.__name__: make() for make in (register_tiles, warp_tiles, tensor_tiles)}


def search(space):
    """Returns the label of the winner."""
    start, options = time.perf_counter(), {"budget": BUDGET, "remember": False, "progress": False}
    result = nbgpu.autotune(
        space.kernel, *space.arguments(), defines=space.defines, where=space.where, **space.shape, **options
    )
    print(f"{space.name}: {len(result.ranking)} of {len(result.trials)} tried in {time.perf_counter() - start:.0f} s")
    return result.ranking[0].candidate.label


def time_all(space):
    """Yields each candidate's label and microseconds."""
    args = [value if isinstance(value, int) else nbgpu.context().to_device(value) for value in space.arguments()]
    for candidate in space.candidates():
        kernel = variants.variant(space.kernel, {}, candidate.defines, ())
        result = nbgpu.bench(kernel, *args, **candidate.shape, count=False, runs=5, check="never")
        yield candidate.label, round(1000 * result.median_ms, 1)


def replay(space, times):
    """Returns the label of the winner."""
    candidates, tried = space.candidates(), []
    job = Job(space.kernel, (), {})
    chooser = Chooser(candidates, BUDGET)
    with Estimator(job, Arguments(space.arguments()), nbgpu.context().info, chooser.estimate_count) as estimator:
        list(chooser.estimate(estimator.estimates))
    for index in chooser:
        tried.append(candidates[index].label)
        chooser.learn(index, times[tried[-1]] / 1000)
    return min(tried, key=times.get)


def judge(space):
    path = HERE / f"{space.name}.json"
    if nbgpu.context().api == "cuda":
        winner, times = search(space), dict(time_all(space))
        if "--record" in sys.argv:
            path.write_text(json.dumps({"gpu": nbgpu.context().info.name, "microseconds": times}, indent=1) + "\n")
    else:
        record = json.loads(path.read_text())
        nbgpu.set_device(f"sim:{record['gpu']}")
        winner = replay(space, times := record["microseconds"])
    ratio = times[winner] / min(times.values())
    print(f"{space.name}: the winner of budget={BUDGET}, {winner}, takes {ratio:.3f} times as long as the best.")
    return ratio <= WITHIN


if __name__ == "__main__":
    chosen = [space for name, space in SPACES.items() if name in sys.argv] or SPACES.values()
    sys.exit(not all([judge(space) for space in chosen]))  # noqa: C419
