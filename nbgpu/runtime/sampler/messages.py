"""What the sampler's process and its parent send each other, as pickles."""

import pickle
from typing import IO, Any, NamedTuple

from nbgpu.compiler.assembler import Resources
from nbgpu.errors import Error
from nbgpu.faults import Fault, Names
from nbgpu.runtime.regions import LaunchLayout


class SampleJob(NamedTuple):
    ptx: str
    resources: dict[str, Resources]
    layout: LaunchLayout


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


class SampleResult(NamedTuple):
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
