"""What this computer has to work with."""

import os


def core_count() -> int:
    """Returns how many cores this process may use, which in a container or under `taskset` is not all of them."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
