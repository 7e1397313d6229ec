"""The public functions. They load the simulator only when they are called."""

import contextlib
import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from nbgpu.errors import ArgumentError, entry_point, require_count
from nbgpu.measure.profiling.maps import MemoryMap
from nbgpu.measure.profiling.report import Detail, Profile
from nbgpu.measure.replay import KernelReplay
from nbgpu.measure.stopwatch import FEWEST_RUNS, ONE_AT_A_TIME, time_runs
from nbgpu.runtime.context import context
from nbgpu.runtime.kernel import Kernel, launch_given_to


@entry_point
def profile(kernel: Kernel, /, *args: Any, max_blocks: int | None = None, **named: Any) -> Profile:
    """Estimates a launch's time, counts what each line does, and says what holds it back. It needs no GPU.

    It takes the arguments of a launch, and leaves them unchanged. Of a large launch it runs a sample: `max_blocks` sets
    the sample's size, and with the grid's own size every block runs. With a GPU it also measures the time.
    """
    if max_blocks is not None:
        require_count("max_blocks", max_blocks, least=1)
    report = study(kernel, args, named, Detail.ALL, None if max_blocks is None else int(max_blocks))
    kernel, args, named = launch_given_to("profile", kernel, args, named)
    if not kernel.home().can_time:
        return report
    # The simulator also takes other devices' buffers, which the GPU would refuse.
    with contextlib.suppress(ArgumentError), ONE_AT_A_TIME, KernelReplay(context(), kernel, args, named) as work:
        work.check(is_silent=True)
        times = time_runs(work, runs=FEWEST_RUNS).milliseconds
        report = dataclasses.replace(report, measured_ms=statistics.median(times))
    return report


def study(
    kernel: Kernel, args: Sequence[Any], named: Mapping[str, Any], detail: Detail, max_blocks: int | None = None
) -> Profile:
    """Returns the part of a profile that another tool needs. It never uses a GPU."""
    from nbgpu.measure.profiling.summary import summarize
    from nbgpu.measure.profiling.target import ProfileTarget

    return summarize(ProfileTarget("profile", kernel, args, named), max_blocks, detail)


@entry_point
def memory_map(kernel: Kernel, /, *args: Any, block: Any = 0, **named: Any) -> MemoryMap:
    """Records which thread of one block touches which element, sector and bank, between which barriers.

    It takes the arguments of a launch, and leaves them unchanged. `block` is the block's index: a number or a tuple.
    """
    from nbgpu.measure.profiling.recorder import record
    from nbgpu.measure.profiling.target import ProfileTarget

    return record(ProfileTarget("memory_map", kernel, args, named), block)
