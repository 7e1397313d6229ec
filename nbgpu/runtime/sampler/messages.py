"""What the sampler's process and its parent send each other, as pickles."""

import pickle
from typing import IO, Any, NamedTuple

from nbgpu.backend import LaunchShape
from nbgpu.compiler.assembler import Resources
from nbgpu.errors import Error
from nbgpu.faults import Fault, Names
from nbgpu.info import Info


class ArrayPlace(NamedTuple):
    """Where an argument's array lies in its region."""

    pointer_offset: int  # Among the packed arguments.
    address: int  # On the GPU.
    start: int
    size_bytes: int


class Region(NamedTuple):
    """A module variable, or the memory that holds some overlapping arrays."""

    size_bytes: int
    arrays: list[ArrayPlace]
    variable: str = ""


class Job(NamedTuple):
    info: Info
    ptx: str
    resources: dict[str, Resources]
    symbol: str
    shape: LaunchShape
    arguments: bytes
    regions: list[Region]


class BytesWanted(NamedTuple):
    """The answer is what these bytes held before the launch, or None if they were not kept."""

    region: int
    offset: int
    size_bytes: int


class NameWanted(NamedTuple):
    """The answer is an attribute of the launch's `Names`, or the result of calling it."""

    packed: bytes  # The launch's arguments, with the child's addresses.
    attribute: str
    arguments: tuple[Any, ...] | None


class Finding(NamedTuple):
    """Ends a job. `report` is empty if the sample found nothing."""

    report: str
    line: int | None


class Explained(Fault):
    """A fault that the child has put in words, since a fault holds too much of the simulator to be sent."""

    def explain(self, names: Names) -> Error:
        return self.args[0]


def send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()
