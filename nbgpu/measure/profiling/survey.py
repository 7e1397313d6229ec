"""Decides how much of a launch to run, and runs it. Only the launch itself decides, never the clock."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from nbgpu.backend import resident_blocks
from nbgpu.errors import Deadlock, KernelFault, Unsupported
from nbgpu.measure.profiling import sampling
from nbgpu.measure.profiling.counter import TooLong
from nbgpu.measure.profiling.loop_sampling import LEVELS, LoopSampler, Skip
from nbgpu.measure.profiling.sampling import BlockSample
from nbgpu.measure.profiling.target import ProfileTarget
from nbgpu.measure.profiling.tracer import Tracer
from nbgpu.measure.profiling.work_queues import has_queue, observed_atomics
from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.sizes import WARP_SIZE, warps_for

MOST_THREADS = 1 << 20
MOST_EFFORT = 1 << 27  # Plain instructions of threads: a second or two.
# Parts of that effort: after which a first run is taken for a long one, and the least for a sample of loops.
PROBING, LEAST_FOR_LOOPS = 1 / 64, 1 / 4
GROWTH = 64  # From one sample's size to the next.
UNEVEN_BLOCKS = 24  # That run with sampled loops, where one would tell little of the others.
LEAST_CAP = 4  # On the passes of a loop.
EFFORT_OF_A_THREAD = 1 << 10  # What each thread may add to a run with capped loops, before that counts as astray.
MOST_TRACED_BLOCKS, MOST_TRACED_WARPS = 64, 512
SAMPLED = "Sampled: {ran:,} of the {total:,} blocks ran, and the counts are scaled to the whole grid."
LEADING = " Its blocks wait for each other, so those were the first ones."
TALKING = " Its blocks learn from atomics what others have done, which a sample may get wrong."
SAMPLED_LOOPS = " Sampled: long loops ran only some of their passes."


class Survey(NamedTuple):
    tracer: Tracer
    sampled_blocks: int
    note: str = ""


class BlockRunner(Protocol):
    """Runs some blocks, with some `caps` for a `LoopSampler`. Raises `TooLong` beyond `most_effort`."""

    def __call__(self, caps: Sequence[int] | None = None, most_effort: float = math.inf) -> Survey: ...


def survey(target: ProfileTarget, max_blocks: int | None, effort: float = 1) -> Survey:
    """`effort` scales the size of the sample, unless `max_blocks` sets that."""
    size, total = target.cluster_size, math.prod(target.clusters)
    resident = resident_blocks(target.shape, target.entry.resources, target.info) // size

    def run_all() -> Survey:
        run = functools.partial(_run, target, None, "")
        return run() if max_blocks else _within_effort(target, lambda _: run, total, effort)

    if target.shape.cooperative or (max_blocks or 0) >= total * size:
        return run_all()
    try:
        return _grow(target, max_blocks, effort, is_leading=False)
    except Deadlock:
        pass
    except KernelFault:
        if not has_queue(_linked(target)):
            raise
        return run_all()  # What was taken for a ticket may have been a place in a short array.
    try:
        return _grow(target, max_blocks, effort, is_leading=True)
    except Deadlock as error:
        if total <= resident or total * size * target.threads_per_block <= MOST_THREADS:
            return run_all()
        raise Unsupported(
            f"{target.entry.name} cannot be sampled: its blocks wait for others, which the sample leaves out\n"
            f"  Profile a smaller grid, or run all of this one with max_blocks={total * size}.",
            error.line,
        ) from None


def _grow(target: ProfileTarget, max_blocks: int | None, effort: float, *, is_leading: bool) -> Survey:
    """Each sample tells what a block costs, and so how many there is time for."""
    size, grid, total = target.cluster_size, target.clusters, math.prod(target.clusters)

    def run_of(wanted: int) -> BlockRunner:
        if wanted >= total:
            return functools.partial(_run, target, None, "")
        if is_leading:
            return functools.partial(_run, target, sampling.leading_sample(total, max(wanted, min(total, 4))), LEADING)
        if max_blocks is None and wanted < sampling.fewest_spread(grid):
            return functools.partial(_run, target, sampling.thin_sample(grid, wanted), "", has_neighbours=False)
        return functools.partial(_run, target, sampling.spread_sample(grid, wanted), "")

    if max_blocks is not None:
        return run_of(max_blocks // size)()
    latest, asked = _within_effort(target, run_of, 1, effort), 1
    if has_queue(_linked(target)):  # Of several blocks, the first to run would take the others' shares too.
        return latest
    while (ran := latest.sampled_blocks // size) < total and not latest.tracer.loops.skipped_heights:
        by_work = MOST_EFFORT * ran / max(latest.tracer.effort, 1)
        affordable = int(effort * min(by_work, MOST_THREADS / (size * WARP_SIZE * warps_for(target.threads_per_block))))
        if affordable < min(2 * max(ran, asked), total):
            break
        try:
            latest = run_of(asked := min(affordable, GROWTH * ran))(most_effort=2 * MOST_EFFORT)
        except TooLong:  # The earlier sample had missed the longest blocks.
            return _sample_loops(target, run_of, min(asked, UNEVEN_BLOCKS), MOST_EFFORT / 2)
    return latest


def _within_effort(target: ProfileTarget, run_of: Callable[[int], BlockRunner], count: int, effort: float) -> Survey:
    """Runs so many clusters. If they are too long, it samples their loops."""
    budget = MOST_EFFORT * max(effort, LEAST_FOR_LOOPS)
    can_skip = any(isinstance(item, Skip) for item in _linked(target).entry.instructions)
    with contextlib.suppress(TooLong):
        return run_of(count)(most_effort=PROBING * MOST_EFFORT if can_skip else math.inf)
    return _sample_loops(target, run_of, count, budget)


def _sample_loops(target: ProfileTarget, run_of: Callable[[int], BlockRunner], count: int, budget: float) -> Survey:
    """Raises the caps while the effort allows. Inner loops come first, since the caches see their passes."""
    run, caps = run_of(count), [LEAST_CAP] * LEVELS
    limit = 4 * MOST_EFFORT + EFFORT_OF_A_THREAD * count * target.cluster_size * target.threads_per_block
    # Skipping changes what the kernel computes, and so may lead it astray. It then runs whole.
    with contextlib.suppress(TooLong, KernelFault):
        latest = run(caps, limit)
        while (heights := latest.tracer.loops.skipped_heights) and latest.tracer.whole_effort > budget:
            if (growth := min(budget / 2 / latest.tracer.effort, GROWTH)) < 2:
                return latest
            caps[heights[0]] = int(caps[heights[0]] * growth)
            latest = run(caps, limit)
        if not heights:
            return latest
    return run()


def _run(
    target: ProfileTarget,
    sample: BlockSample | None,
    remark: str,
    caps: Sequence[int] | None = None,
    most_effort: float = math.inf,
    *,
    has_neighbours: bool = True,
) -> Survey:
    size, grid, total = target.cluster_size, target.clusters, math.prod(target.clusters)
    sample = sample or BlockSample(np.arange(total), np.ones(total, int))
    ran, neighbours = len(sample.numbers), np.zeros(0, int)
    if has_neighbours and remark != LEADING:
        sample, neighbours = sampling.with_neighbours(sample, grid)
    most_traced = min(MOST_TRACED_BLOCKS, MOST_TRACED_WARPS // warps_for(target.threads_per_block))
    traced = sampling.subsample(sample.weights, max(most_traced // size, 1))
    traced[np.isin(sample.numbers, neighbours) & np.isnan(traced)] = 0
    weights, loops = None if ran == total else np.repeat(sample.weights, size), LoopSampler(caps)
    tracer = Tracer(target, weights, loops, most_effort, target.blocks_of(sample.numbers), np.repeat(traced, size))
    target.replay([tracer, loops], None if ran == total else sample.numbers)
    note = SAMPLED_LOOPS * bool(loops.skipped_heights)
    if ran < total:
        remark = remark or TALKING * any(map(observed_atomics, _linked(target).routines.values()))
        note = SAMPLED.format(ran=ran * size, total=total * size) + remark + note
    return Survey(tracer, ran * size, note.strip())


def _linked(target: ProfileTarget) -> LinkedKernel:
    return target.image.executable(target.entry.symbol, (Tracer, LoopSampler)).kernel
