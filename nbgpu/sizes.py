"""The sizes that all NVIDIA GPUs have in common, the host's cache line, and rounding up to a size."""

from typing import Any

WARP_SIZE = 32
WARPGROUP_WARPS = 4
WARPGROUP_SIZE = WARPGROUP_WARPS * WARP_SIZE
# Global memory moves in sectors, and is cached in lines. Each bank of shared memory gives one word at a time.
SECTOR_SHIFT, LINE_SHIFT, WORD_SHIFT = 5, 7, 2
SECTOR_BYTES, LINE_BYTES, WORD_BYTES = 1 << SECTOR_SHIFT, 1 << LINE_SHIFT, 1 << WORD_SHIFT
BANK_COUNT = 32
VECTOR_BYTES = 16  # Of a `float4`: the widest load or store of every GPU, and what TMA aligns to.
PORTABLE_CLUSTER_SIZE = 8  # The most blocks in a cluster, unless a kernel asks for more.
CACHE_LINE_BYTES = 64  # Of the host's processor.


def ceil_div(count: Any, size: Any) -> Any:
    """Returns how many pieces of `size` cover `count`. Either may be an array."""
    return -(-count // size)


def round_up(value: int, unit: int) -> int:
    return value + -value % unit


def warps_for(threads: int) -> int:
    return ceil_div(threads, WARP_SIZE)
