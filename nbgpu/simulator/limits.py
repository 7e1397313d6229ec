"""Whether simulating a launch fits in this computer."""

import functools
from collections.abc import Callable, Iterable

import psutil

from nbgpu.errors import LaunchError

THREAD_STATE_LIMIT_BYTES = 4 << 30
WAVE_THREADS, WAVE_BYTES = 1 << 13, 192 << 20  # How much runs side by side, unless blocks wait for more.
CHECKED_BYTES_PER_BYTE = 4  # A word that is written also gets its validity, and a shadow access.
SMALLEST_SHARE_BYTES = 4  # Of each output, for each thread.


@functools.cache
def host_bytes() -> int:
    return psutil.virtual_memory().total


def too_large(kernel: str, shortage: str = "") -> LaunchError:
    shortage = shortage or f"more than this computer has, which is {host_bytes() >> 30} GiB"
    return LaunchError(f"simulating {kernel} needs {shortage}\n  Debug it on a smaller problem.")


def require_room_to_write(kernel: Callable[[], str], sizes: Iterable[int], threads: int) -> None:
    """Takes the size of each buffer that the launch may write. Running out later would end the process."""
    needed = CHECKED_BYTES_PER_BYTE * sum(min(size, SMALLEST_SHARE_BYTES * threads) for size in sizes)
    if needed > host_bytes():
        raise too_large(kernel(), f"about {needed >> 30} GiB, but this computer has {host_bytes() >> 30} GiB")


def too_many_waiting(kernel: str, blocks: int, block_bytes: int) -> LaunchError:
    needed, limit = blocks * block_bytes / 2**30, THREAD_STATE_LIMIT_BYTES >> 30
    return too_large(
        kernel, f"{needed:.1f} GiB for {blocks:,} blocks that wait for each other, but the limit is {limit} GiB"
    )
