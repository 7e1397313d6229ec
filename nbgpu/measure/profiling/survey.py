"""Decides how much of a launch to run, and runs it.

Blocks are sampled first. If one alone is too long, its counted loops skip passes. Where that would mislead or is not
enough, it is fast-forwarded. Unless the time runs out, only the launch decides, so a report is the same on every run.
"""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbgpu.backend import resident_blocks
from nbgpu.errors import Deadlock, KernelFault, Unsupported
from nbgpu.measure.profiling import sampling
from nbgpu.measure.profiling.budget import WATCHING_SECONDS, CpuTimer, TooLong
from nbgpu.measure.profiling.fast_forward import FastForward, OutOfTime
from nbgpu.measure.profiling.loop_sampling import LEVELS, LoopSampler, Nests
from nbgpu.measure.profiling.sampling import BlockSample
from nbgpu.measure.profiling.spinning import polling_loops
from nbgpu.measure.profiling.target import ProfileTarget
from nbgpu.measure.profiling.tracer import Tracer, room_for
from nbgpu.measure.profiling.work_queues import has_queue, observed_atomics
from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.sizes import WARP_SIZE, warps_for

MOST_THREADS = 1 << 20
MOST_EFFORT = 1 << 27  # Plain instructions of threads: up to a second or so.
# Shares of that: what a first run may take before its loops are sampled, and the least that such a sample gets.
PROBING, LEAST_FOR_LOOPS = 1 / 64, 1 / 4
GROWTH = 64  # From one sample's size to the next.
UNEVEN_BLOCKS = 24  # That run cut short, where one would tell little of the others.
LEAST_CAP, LEAST_CAP_IF_LARGE = 4, 2  # On the passes of a loop.
LARGE = 1 << 23  # Threads times instructions in the code.
FEWEST_TELLING = 4  # With fewer blocks than this, a report warns that data may decide their length.
EFFORT_OF_A_THREAD = 1 << 12  # What each thread may add to a run with capped loops, before that counts as too long.
MOST_FORWARDED = 8 * MOST_EFFORT  # Up to so much, fast-forwarding is preferred to a doubtful sample of passes.
ROUNDS_IN_A_TRACE = 4
MOST_TRACED_BLOCKS, MOST_TRACED_WARPS = 64, 512

SAMPLED = "Sampled: {ran:,} of the {total:,} blocks ran, and the counts are scaled to the whole grid."
LEADING = "Its blocks wait for each other, so those were the first ones."
TALKING = "Its blocks learn through memory what others have done, which a sample may get wrong."
TOO_FEW = "Their data may decide their length, so the others may be much longer or shorter."
SAMPLED_LOOPS = "Sampled: long loops ran only some of their passes."
DOUBTFUL = "Some branches depend on earlier passes, which a sample may get wrong."
FORWARDED = "Sampled: long loops were watched at their start, and after that their passes were only counted."
STANDING_IN = "Only {count:,} of the long warps had time to end, and they stand for the others."
INCOMPLETE = "The simulator ran out of time, so these are the counts of only a part of the launch."


class Survey(NamedTuple):
    tracer: Tracer
    sampled_blocks: int
    note: str
    has_sampled_loops: bool
    is_incomplete: bool


class Blocks(NamedTuple):
    """The blocks of one run. In a launch with clusters, these are clusters."""

    sample: BlockSample | None = None  # None is all of them.
    is_leading: bool = False
    has_neighbours: bool = False  # Some more run, for the model of L2.


def survey(target: ProfileTarget, max_blocks: int | None, effort: float = 1) -> Survey:
    """`effort` scales the size of the sample, unless `max_blocks` sets that."""
    size, total = target.cluster_size, math.prod(target.clusters)
    resident = resident_blocks(target.shape, target.entry.resources, target.info) // size
    surveyor = _Surveyor(target, max_blocks, effort)
    if target.shape.cooperative or (max_blocks or 0) >= total * size:
        return surveyor.run_all()
    try:
        return surveyor.grow(is_leading=False)
    except Deadlock:
        pass
    except KernelFault:
        if not has_queue(surveyor.kernel):
            raise
        return surveyor.run_all()  # What was taken for a ticket may have been a place in a short array.
    try:
        return surveyor.grow(is_leading=True)
    except Deadlock as error:
        if total <= resident or total * size * target.threads_per_block <= MOST_THREADS:
            return surveyor.run_all()
        raise Unsupported(
            f"{target.entry.name} cannot be sampled: its blocks wait for others, which the sample leaves out\n"
            f"  Profile a smaller grid, or run all of this one with max_blocks={total * size}.",
            error.line,
        ) from None


class _Surveyor:
    """Owns the time that one survey's runs have taken."""

    def __init__(self, target: ProfileTarget, max_blocks: int | None, effort: float) -> None:
        self._target, self._max_blocks, self._effort, self._timer = target, max_blocks, effort, CpuTimer()
        self._size, self._total = target.cluster_size, math.prod(target.clusters)

    @functools.cached_property
    def kernel(self) -> LinkedKernel:
        return self._target.image.executable(self._target.entry.symbol, (Tracer, LoopSampler)).kernel

    def run_all(self) -> Survey:
        return self._run(Blocks()) if self._max_blocks else self._run_briefly(Blocks())

    def grow(self, *, is_leading: bool) -> Survey:
        """Each sample tells what a block costs, and so how many there is time for."""
        size, total, timer = self._size, self._total, self._timer
        if self._max_blocks is not None:
            return self._run(self._choose(self._max_blocks // size, is_leading))
        most_clusters = MOST_THREADS / (size * WARP_SIZE * warps_for(self._target.threads_per_block))
        latest, asked = self._run_briefly(self._choose(1, is_leading)), 1
        if has_queue(self.kernel):  # Of several blocks, the first to run would take the others' shares too.
            return latest
        while (ran := latest.sampled_blocks // size) < total and not latest.tracer.loops.skipped_heights:
            forwards = isinstance(latest.tracer.loops, FastForward)
            affordable = int(self._effort * min(MOST_EFFORT * ran / max(latest.tracer.effort, 1), most_clusters))
            if affordable < min(2 * max(ran, asked), total) or timer.seconds > WATCHING_SECONDS / 2:
                break
            blocks = self._choose(asked := min(affordable, GROWTH * ran), is_leading)
            try:
                larger = self._run(blocks, forwards=True) if forwards else self._run(blocks, 2 * MOST_EFFORT)
            except TooLong:
                if timer.seconds > WATCHING_SECONDS:  # On a slow computer, the earlier sample must do.
                    break
                # The earlier sample had missed the longest blocks.
                return self._run_briefly(self._choose(min(asked, UNEVEN_BLOCKS), is_leading))
            if larger.is_incomplete and larger.tracer.effort <= MOST_EFFORT:  # Only the computer was slow.
                break
            latest = larger
        return latest

    def _choose(self, wanted: int, is_leading: bool) -> Blocks:
        grid, total = self._target.clusters, self._total
        if wanted >= total:
            return Blocks()
        if is_leading:
            return Blocks(sampling.leading_sample(total, max(wanted, min(total, 4))), is_leading=True)
        if self._max_blocks is None and wanted < sampling.fewest_spread(grid):
            return Blocks(sampling.thin_sample(grid, wanted))
        return Blocks(sampling.spread_sample(grid, wanted), has_neighbours=True)

    def _run_briefly(self, blocks: Blocks) -> Survey:
        """Runs the blocks in the most exact way that there is time for."""
        budget, sampled = MOST_EFFORT * max(self._effort, LEAST_FOR_LOOPS), None
        can_skip = bool(self.kernel.derived(Nests).loops)
        with contextlib.suppress(TooLong):
            return self._run(blocks, PROBING * MOST_EFFORT if can_skip else budget / 2)
        # Skipping changes what the kernel computes, and so may lead it into a fault.
        with contextlib.suppress(TooLong, KernelFault):
            sampled = self._sample_loops(blocks, budget) if can_skip else None
        if sampled and not (sampled.tracer.loops.is_doubtful and sampled.tracer.whole_effort <= MOST_FORWARDED):
            return sampled
        forwarded = self._run(blocks, forwards=True)
        return sampled if sampled and forwarded.is_incomplete else forwarded

    def _sample_loops(self, blocks: Blocks, budget: float) -> Survey:
        """Raises the caps while the effort allows. Inner loops come first, since the caches see their passes."""
        count = len(blocks.sample.numbers) if blocks.sample else self._total
        threads = count * self._size * self._target.threads_per_block
        caps = [LEAST_CAP if threads * len(self.kernel.instructions) <= LARGE else LEAST_CAP_IF_LARGE] * LEVELS
        limit = MOST_EFFORT + EFFORT_OF_A_THREAD * threads
        latest = self._run(blocks, limit, caps)
        with contextlib.suppress(TooLong):
            while heights := latest.tracer.loops.skipped_heights:
                if latest.tracer.whole_effort <= budget:
                    return self._run(blocks, 2 * budget)
                if (growth := min(budget / 2 / latest.tracer.effort, GROWTH)) < 2:
                    break
                caps[heights[0]] = int(caps[heights[0]] * growth)
                latest = self._run(blocks, limit, caps)
        return latest

    def _run(
        self,
        blocks: Blocks,
        most_effort: float = math.inf,
        caps: Sequence[int] | None = None,
        *,
        forwards: bool = False,
    ) -> Survey:
        """Raises `TooLong` beyond `most_effort`. `caps` are for a `LoopSampler`."""
        target, size, total = self._target, self._size, self._total
        sample, neighbours = blocks.sample or BlockSample(np.arange(total), np.ones(total, int)), np.zeros(0, int)
        ran, warps_per_block = len(sample.numbers), warps_for(target.threads_per_block)
        if blocks.has_neighbours or ran == total:
            sample, neighbours = sampling.with_neighbours(sample, target.clusters)
        most_traced = min(MOST_TRACED_BLOCKS, MOST_TRACED_WARPS // warps_per_block)
        traced = sampling.subsample(sample.weights, max(most_traced // size, 1))
        traced[np.isin(sample.numbers, neighbours) & np.isnan(traced)] = 0
        traced, loops = np.repeat(traced, size), LoopSampler(caps)
        if forwards:
            room = room_for(int(np.isfinite(traced).sum()) * warps_per_block)
            loops = FastForward(self._timer, np.isfinite(traced), room // ROUNDS_IN_A_TRACE)
        weights, places = np.repeat(sample.weights, size), target.blocks_of(sample.numbers)
        tracer = Tracer(target, weights, loops, self._timer, most_effort, places, traced)
        with contextlib.suppress(OutOfTime):
            target.replay([tracer, loops], None if ran == total else sample.numbers)
        of_loops = _notes_on_loops(loops)
        note = " ".join([*self._notes_on_blocks(ran, blocks.is_leading, FORWARDED in of_loops), *of_loops])
        return Survey(tracer, ran * size, note, bool(of_loops), INCOMPLETE in of_loops)

    def _notes_on_blocks(self, ran: int, is_leading: bool, was_forwarded: bool) -> list[str]:
        if ran == self._total:
            return []
        flags = [loop for loop in self.kernel.derived(polling_loops) if loop.poll.decoded.space != "shared"]
        talks = bool(flags) or any(map(observed_atomics, self.kernel.routines.values()))
        remarks = [LEADING] if is_leading else [TALKING] * talks
        remarks += [TOO_FEW] * (was_forwarded and ran < FEWEST_TELLING)
        return [SAMPLED.format(ran=ran * self._size, total=self._total * self._size), *remarks]


def _notes_on_loops(loops: LoopSampler) -> list[str]:
    if not isinstance(loops, FastForward):
        return [SAMPLED_LOOPS] * bool(loops.skipped_heights) + [DOUBTFUL] * loops.is_doubtful
    if loops.is_incomplete:
        return [INCOMPLETE]
    return [FORWARDED] * loops.was_used + [STANDING_IN.format(count=loops.stand_ins)] * bool(loops.stand_ins)
