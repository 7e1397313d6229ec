"""A launch's memory, described so that a simulator can make the same launch on a copy, in this process or another."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from nbgpu.backend import LaunchShape, Memory
from nbgpu.info import Info

ADDRESS = struct.Struct("<Q")


class ArrayPlace(NamedTuple):
    """Where an argument's array lies in its region."""

    pointer_offset: int  # Among the packed arguments.
    address: int  # On the launch's own device.
    start: int
    size_bytes: int


class LaunchRegion(NamedTuple):
    """A module variable, or the memory that holds some overlapping arrays."""

    size_bytes: int
    arrays: list[ArrayPlace]
    variable: str = ""


class LaunchLayout(NamedTuple):
    """All of a launch but its code and what its regions hold. It pickles."""

    info: Info
    symbol: str
    shape: LaunchShape
    arguments: bytes
    regions: list[LaunchRegion]

    def arguments_for(self, copies: Sequence[Memory]) -> bytes:
        """Takes a copy of each region, and points the arguments into those."""
        arguments = bytearray(self.arguments)
        for region, copy in zip(self.regions, copies):
            for offset, address, start, size_bytes in region.arrays:
                within = ADDRESS.unpack_from(arguments, offset)[0] - address
                ADDRESS.pack_into(arguments, offset, copy.view(start, size_bytes).address + within)
        return bytes(arguments)


class LaunchCopy(NamedTuple):
    layout: LaunchLayout
    contents: list[bytes]  # Of each region.
