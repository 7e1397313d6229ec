"""The special registers."""

from collections.abc import Callable
from typing import Any

from nbgpu.native import U32, U64
from nbgpu.simulator import addresses
from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.simulator.state.records import Thread
from nbgpu.sizes import WARP_SIZE

# Time is counted in a warp's steps, so that every run sees the same. A step is long, or timed waits would take ages.
NANOSECONDS_PER_TICK = 16
CYCLES_PER_NANOSECOND = 2
# What each clock reads after some ticks.
CLOCKS: dict[str, Callable[[U64], U64]] = {
    **dict.fromkeys(("%clock", "%clock64"), lambda now: now * (NANOSECONDS_PER_TICK * CYCLES_PER_NANOSECOND)),
    **dict.fromkeys(("%globaltimer", "%globaltimer_lo"), lambda now: now * NANOSECONDS_PER_TICK),
    "%globaltimer_hi": lambda now: now * NANOSECONDS_PER_TICK >> 32,
}


def reads_clock(kernel: LinkedKernel) -> bool:
    return not kernel.names.isdisjoint(CLOCKS)


def _axis(axis: int) -> dict[str, Callable[[Thread], Any]]:
    return {
        "%tid": lambda thread: getattr(thread.warp, "xyz"[axis])[thread.lane],
        "%ctaid": lambda thread: thread.block.index[axis],
        "%ntid": lambda thread: thread.launch.block_dim[axis],
        "%nctaid": lambda thread: thread.launch.grid_dim[axis],
        "%clusterid": lambda thread: thread.block.index[axis] // thread.launch.cluster_dim[axis],
        "%cluster_ctaid": lambda thread: thread.block.index[axis] % thread.launch.cluster_dim[axis],
        "%nclusterid": lambda thread: thread.launch.grid_dim[axis] // thread.launch.cluster_dim[axis],
        "%cluster_nctaid": lambda thread: thread.launch.cluster_dim[axis],
    }


REGISTERS: dict[str, Callable[[Thread], Any]] = {
    **{f"{name}.{letter}": read for axis, letter in enumerate("xyz") for name, read in _axis(axis).items()},
    "WARP_SZ": lambda thread: U32(WARP_SIZE),
    "%laneid": lambda thread: thread.lane,
    "%warpid": lambda thread: thread.index // WARP_SIZE,
    "%nwarpid": lambda thread: thread.launch.warps_per_sm,
    "%smid": lambda thread: thread.block.number % thread.launch.sm_count,
    "%nsmid": lambda thread: thread.launch.sm_count,
    "%cluster_ctarank": lambda thread: thread.block.rank,
    "%cluster_nctarank": lambda thread: thread.launch.cluster_size,
    "%is_explicit_cluster": lambda thread: thread.launch.is_explicit_cluster,
    "%gridid": lambda thread: U32(1),
    "%lanemask_eq": lambda thread: thread.bit,
    "%lanemask_lt": lambda thread: thread.bit - 1,
    "%lanemask_le": lambda thread: thread.bit * 2 - 1,
    "%lanemask_gt": lambda thread: -(thread.bit * 2),
    "%lanemask_ge": lambda thread: -thread.bit,
    "%dynamic_smem_size": lambda thread: thread.launch.dynamic_shared_bytes,
    "%total_smem_size": lambda thread: thread.launch.shared_end - addresses.RESERVED_SHARED_BYTES,
    "%reserved_smem_offset_1": lambda thread: U32(addresses.RESERVED_SHARED_TAG << addresses.SHARED_TAG_SHIFT),
    # Where cooperative groups find the counter behind `grid.sync()`.
    "%envreg1": lambda thread: thread.launch.grid_workspace >> 32,
    "%envreg2": lambda thread: thread.launch.grid_workspace,
}
