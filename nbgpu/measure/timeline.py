"""Records the regions of <nbgpu/profiler.cuh>."""

import numbers
from typing import Any

import numpy as np

from nbgpu.compiler.mangling import demangle
from nbgpu.dtypes import Array, as_bytes
from nbgpu.errors import ArgumentError, entry_point
from nbgpu.measure import variants
from nbgpu.measure.regions import RECORD, Timeline
from nbgpu.measure.replay import KernelReplay, read
from nbgpu.measure.stopwatch import ONE_AT_A_TIME
from nbgpu.runtime.context import context
from nbgpu.runtime.kernel import Kernel, launch_given_to
from nbgpu.wording import describe

RECORDS, COUNTERS = "gpu::detail::region_records", "gpu::detail::region_counters"
SHARES = 1024
MOST_RECORDS = 1 << 30
SPARE_RECORDS = 64 * SHARES  # A kernel need not enter the same regions on every run.
RAW_RECORD = np.dtype(
    [
        *(("name", "S32"), ("start", "u8"), ("packed", "u8")),
        *(("first_cycle", "u4"), ("cycles", "u4"), ("block", "u4"), ("lanes", "u4")),
    ]
)


@entry_point
def timeline(kernel: Kernel, /, *args: Any, max_records: int = 1 << 18, **named: Any) -> Timeline:
    """Launches a kernel with its `gpu::Region`s switched on, and leaves its arguments unchanged.

    Each time that a warp enters a region takes one record, of 64 bytes. At most `max_records` are kept.
    """
    kernel, args, named = launch_given_to("timeline", kernel, args, named)
    if not isinstance(max_records, numbers.Integral) or not 1 <= int(max_records) <= MOST_RECORDS:
        raise ArgumentError(f"max_records must be a whole number from 1 to 2**30, but got {describe(max_records)}")
    device, name = context(), kernel.spelling
    backend = device.backend
    variants.unit_of(kernel, "with its regions on")
    recorder = variants.variant(kernel, kernel.code.values(), {}, (), ["-DNBGPU_TIMELINE"])

    with ONE_AT_A_TIME, KernelReplay(device, recorder, args, named) as work:
        variables = {demangle(symbol): memory for symbol, memory in work.variables.items()}
        if COUNTERS not in variables:
            raise ArgumentError(
                f"{name} has no regions to show\n"
                '  Add #include <nbgpu/profiler.cuh>, and start a scope with gpu::Region region("name");'
            )
        work.check()  # With no room for records, it only counts them.
        counters = read(backend, variables[COUNTERS]).view(np.uint32).reshape(SHARES, -1)
        bounds = _divide_room(counters[:, 0].astype(np.int64), int(max_records))
        counters[:, 0], counters[:, 1] = bounds[:-1], bounds[1:]
        records = backend.allocate(int(bounds[-1]) * RAW_RECORD.itemsize)
        backend.upload(variables[RECORDS], as_bytes(np.array([records.address], np.uint64)))
        for _ in range(2 if backend.can_time else 1):  # On a GPU, the first run of any code is slower.
            work.reset()
            backend.fill(records, 0, work.stream)
            backend.upload(variables[COUNTERS], as_bytes(counters), work.stream)
            backend.synchronize()
            work.run()
            backend.synchronize()
        ends = read(backend, variables[COUNTERS]).view(np.uint32).reshape(SHARES, -1)[:, 0]
        raw = read(backend, records).view(RAW_RECORD)
    raw, dropped = raw[raw["lanes"] != 0], int(np.maximum(ends - bounds[1:], 0).sum())
    names, decoded = _decode(raw, 1 if backend.can_time else _nanoseconds_per_step())
    if not backend.can_time:
        decoded["cycles"] = 0
    return Timeline(name, device.info.name if backend.can_time else None, names, decoded, dropped)


def _divide_room(counts: Array, max_records: int) -> Array:
    """Returns the bounds of each counter's share. If there is too little room, each keeps its earliest records."""
    total = int(counts.sum())
    if total > max_records:
        ends = [end * max_records // total for end in counts.cumsum().tolist()]
    else:
        ends = (counts + min(max_records - total, total + SPARE_RECORDS) // SHARES).cumsum().tolist()
    return np.array([0, *ends])


def _nanoseconds_per_step() -> int:
    from nbgpu.simulator.codegen.special import NANOSECONDS_PER_TICK  # Importing nbgpu must not load the simulator.

    return NANOSECONDS_PER_TICK


def _decode(raw: Array, tick: int) -> tuple[tuple[str, ...], Array]:
    """Sorts the records by warp, and each warp's in the order that it entered them, which is that of their slots."""
    raw = raw[np.lexsort((raw["packed"] >> 56, raw["block"]))]
    names, first, which = np.unique(raw["name"], return_index=True, return_inverse=True)
    order = np.argsort(first)
    records = np.zeros(len(raw), RECORD)
    records["region"], records["lanes"] = np.argsort(order)[which], np.bitwise_count(raw["lanes"])
    start = raw["start"] - raw["start"].min(initial=2**64 - 1)
    records["start"], records["end"] = start // tick, (start + raw["packed"] % 2**40) // tick
    records["sm"], records["warp"] = (raw["packed"] >> 40) % 2**16, raw["packed"] >> 56
    records["block"], records["cycles"] = raw["block"], raw["cycles"]
    records["depth"] = _depths(records, raw)
    return tuple(name.decode(errors="replace") for name in names[order]), records


def _depths(records: Array, raw: Array) -> list[int]:
    """A region lies inside those of its warp that are still open, and that hold some of its lanes."""
    depths, last_warp = [], None
    around: list[tuple[int, int, int, int]] = []
    for (block, warp, start, end), (first_cycle, cycles, lanes) in zip(
        records[["block", "warp", "start", "end"]].tolist(), raw[["first_cycle", "cycles", "lanes"]].tolist()
    ):
        if (block, warp) != last_warp:
            around, last_warp = [], (block, warp)
        # The timer is coarse. Within one of its ticks, the cycles decide.
        around = [
            (until, since, length, mask)
            for until, since, length, mask in around
            if start < until or (start == until and (first_cycle - since) % 2**32 < length)
        ]
        depths.append(sum(bool(lanes & mask) for *_, mask in around))
        around.append((end, first_cycle, cycles, lanes))
    return depths
