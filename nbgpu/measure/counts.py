"""What `bench` and `autotune` take from `profile`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from nbgpu.errors import Error
from nbgpu.measure.profiling.entry import study
from nbgpu.measure.profiling.report import Counts, Detail, Profile
from nbgpu.measure.timings import Timing
from nbgpu.runtime.kernel import Kernel

BY_ESTIMATE = "estimate_ms"
RANKS = (BY_ESTIMATE, "cost", *(item.name for item in dataclasses.fields(Counts)))


def profile_of(kernel: Kernel, args: Sequence[Any], named: Mapping[str, Any], detail: Detail) -> Profile:
    return study(kernel, args, {name: value for name, value in named.items() if name != "stream"}, detail)


def with_rates(row: Timing, kernel: Kernel, args: Sequence[Any], named: Mapping[str, Any], *, must: bool) -> Timing:
    """Unless it `must` count, a kernel that the simulator cannot run keeps its time and goes without rates."""
    try:
        roofline = profile_of(kernel, args, named, Detail.COUNTS).roofline
    except Error:
        if must:
            raise
        return row
    return dataclasses.replace(row, bytes_moved=roofline.footprint_bytes, flops=roofline.flops, is_counted=True)
