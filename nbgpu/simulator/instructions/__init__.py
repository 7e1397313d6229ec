"""One file for each family of instructions. Importing a family enters it in the table."""

from nbgpu.simulator.instructions import (
    async_copy,
    atomic,
    barrier,
    bitwise,
    cluster,
    compare,
    control,
    convert,
    floating,
    integer,
    launch_control,
    mbarrier,
    memory,
    move,
    video,
    warp,
)

__all__ = [
    "async_copy",
    "atomic",
    "barrier",
    "bitwise",
    "cluster",
    "compare",
    "control",
    "convert",
    "floating",
    "integer",
    "launch_control",
    "mbarrier",
    "memory",
    "move",
    "video",
    "warp",
]
