"""Runs a routine for some lanes of a warp: 16 at once where there is vector code for that, or else one by one."""

import contextlib
import functools
from collections.abc import Mapping

from nbgpu.native import U32, U64, Function, Value, Variable, minimum, ret, select, set_bits, when
from nbgpu.native.control import jump, jump_if, switch
from nbgpu.native.module import IrModule, new_label, place
from nbgpu.simulator.engine.scheduler import RESUME_LANES
from nbgpu.simulator.state.records import BACKOFF_COUNT, Thread, Warp
from nbgpu.simulator.vectorizer.parser import ParsedFunction
from nbgpu.simulator.vectorizer.region import NotVectorizable, ResumeRegion
from nbgpu.simulator.vectorizer.translator import FEWEST_LANES, Attempt, write_region
from nbgpu.simulator.vectorizer.undo import UndoEntry
from nbgpu.simulator.vectorizer.values import LANES
from nbgpu.sizes import WARP_SIZE

# Takes the first of 16 lanes, and a bit for each of those that run. Returns an `Attempt`.
RUN_REGION: Function[U32] = Function("run_region", [Warp, U32, U32], U32)
MOST_STATEMENTS = 6000  # In all of a kernel's regions. LLVM takes about a second over so many.
MOST_PENALTY, FREE_ABORTS = 4095, 2


def scalar_runner(name: str, resume: Function[None], *, is_entry: bool) -> Function[None]:
    """Returns a `RESUME_LANES` that runs the scalar code."""

    def body(warp: Warp, lanes: U32) -> None:
        shared = _shared_arguments(warp)
        for lane in set_bits(lanes):
            thread = warp.threads[lane]
            resume(thread, warp.registers + lane * 8 if is_entry else thread.registers, lane, *shared)

    return Function(name, RESUME_LANES.parameters, None, body, "noinline")


def vector_runner(
    name: str, module: IrModule, resume: str, labels: Mapping[int, str], scalar: Function[None]
) -> Function[None]:
    """Returns a `RESUME_LANES` that tries vector code first, for those of the resume points that can have any."""
    parsed, vectors, room = ParsedFunction(module.definitions, resume), {}, MOST_STATEMENTS
    for point, label in labels.items():
        with contextlib.suppress(NotVectorizable):
            region = ResumeRegion(parsed, label, room)
            body = functools.partial(_run_region, region)
            function = Function(f"{name}/{point}", RUN_REGION.parameters, U32, body, "noinline")
            function.define(module)
            vectors[point], room = function, room - region.size
    return Function(name, RESUME_LANES.parameters, None, functools.partial(_dispatch, vectors, scalar))


def _shared_arguments(warp: Warp) -> list[Value]:
    return [warp.block.launch, warp.block, warp, warp.threads[0].index]


def _run_region(region: ResumeRegion, warp: Warp, first: U32, lanes: U32) -> U32:
    file, shared = warp.registers + first * 8, ((value, 0) for value in _shared_arguments(warp))
    arguments = [(warp.threads[first], Thread.stride), (file, 8), (first, 1), *shared]
    return write_region(region, arguments, file, lanes, UndoEntry(warp.block.launch.undo_log))


def _dispatch(vectors: Mapping[int, Function[U32]], scalar: Function[None], warp: Warp, lanes: U32) -> None:
    # Lanes at one position share a resume point, except after a call's return, which has no vector code.
    point = warp.resume_points[lanes.trailing_zeros()]
    address, found, missing = Variable(U64), new_label(), new_label()
    labels = [new_label() if number in vectors else missing for number in range(max(vectors, default=0) + 2)]
    switch(minimum(point, len(labels) - 1), labels)
    place(missing)
    scalar(warp, lanes)
    ret()
    for number, function in vectors.items():
        place(labels[number])
        address.value = function.address()
        jump(found)
    place(found)
    for half, first in enumerate(range(0, WARP_SIZE, LANES)):
        own, end = lanes >> first & (1 << LANES) - 1, new_label()
        backoff = warp.backoffs[point * 2 % BACKOFF_COUNT + half]
        with when((own.population() >= FEWEST_LANES) & (backoff.skips_left == 0)):
            attempt, penalty = RUN_REGION.call_at(address.value, warp, first, own), backoff.penalty
            backoff.penalty = select(attempt == Attempt.ABORTED, penalty * 2 + 1 & MOST_PENALTY, penalty >> 1)
            jump_if(attempt == Attempt.COMMITTED, end)
            backoff.skips_left = (backoff.penalty >> FREE_ABORTS) + 1
        with when(own != 0):
            backoff.skips_left -= backoff.skips_left != 0
            scalar(warp, own << first)
        place(end)
