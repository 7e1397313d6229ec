"""One file for each family of instructions. Importing a family enters it in the table."""

from nbgpu.simulator.instructions import (
    atomic,
    barrier,
    bitwise,
    compare,
    control,
    convert,
    floating,
    integer,
    memory,
    move,
    video,
    warp,
)

__all__ = [
    "atomic",
    "barrier",
    "bitwise",
    "compare",
    "control",
    "convert",
    "floating",
    "integer",
    "memory",
    "move",
    "video",
    "warp",
]
