"""An operation on a stream, and the wording of a race between two."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from nbgpu import errors
from nbgpu.backend import Caller, Stream
from nbgpu.faults import Names, Place, Site, element
from nbgpu.ptx.program import argument_offsets
from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.simulator.streams.access_set import AccessSet, ByteUse
from nbgpu.simulator.streams.facts import LaunchFacts

Clock = dict[Stream, int]  # The number of the latest operation on each stream that happens before.
HOST = -1  # In place of a stream.


class Cause(NamedTuple):
    """The wording of one kind of race: where the other operation is, what order is missing, and the cure."""

    rival: str
    lack: str
    cure: str


STREAMS = Cause(
    "on another stream",
    "nothing orders the two",
    "Record an event on that stream after it, and have this stream wait for the event. Or put both on one stream.",
)
UNWAITED = Cause(
    "that it has not waited for",
    "may still be running",
    "First synchronize that stream, an event that was recorded on it since, or the device.",
)
DEPENDENT = Cause(
    "before it in the stream",
    "a dependent launch may overlap that",
    "Have each thread call `gpu::wait_on_dependent_grids()`, or `cudaGridDependencySynchronize()`, before it touches "
    "what an earlier kernel uses.",
)


@dataclass(eq=False)
class StreamOperation:
    """A launch, a copy or a fill; or an access by the host."""

    noun: str
    stream: Stream
    caller: Caller
    names: Callable[[], Names] | None = None
    heeds_comments: bool = True
    kernel: LinkedKernel | None = None
    facts: LaunchFacts | None = None
    number: int = 0
    clock: Clock = field(default_factory=dict)


class StreamSide(NamedTuple):
    """One of the two accesses of a race."""

    operation: StreamOperation
    access_set: AccessSet
    pc: int

    @property
    def site(self) -> Site | None:
        kernel = self.operation.kernel
        return kernel.locate(self.pc).site if kernel else None

    @property
    def is_waived(self) -> bool:
        names, site = self.operation.names, self.site
        return bool(names and site and names().waives(site, "race"))


def race_error(later: StreamSide, earlier: StreamSide, address: int, cause: Cause) -> errors.DataRace:
    own, other = (names().kernel if (names := side.operation.names) else "" for side in (later, earlier))
    subjects = own or later.operation.noun, other or earlier.operation.noun
    subjects = (f"this launch of {own}", "the earlier one") if own and own == other else subjects
    rival = f"a launch of {other}" if other else earlier.operation.noun
    lines = [f"{own or subjects[0]} has a race on {_element(address, later, earlier)} with {rival} {cause.rival}"]
    doings = f"{_verb(later)} it", f"{_verb(earlier)} it, and {cause.lack}"
    quotes: list[errors.Quote] = []
    numbers: list[int | None] = []
    for side, subject, doing in zip((later, earlier), subjects, doings):
        operation, texts = side.operation, list[str]()
        if operation.names and side.site:
            texts = (own_names := operation.names()).quote(side.site)
            quotes += own_names.quotes
            numbers.append(own_names.line(side.site))
        lead = "launched from " if operation.names else "" if operation.stream == HOST else "queued at "
        calls = operation.caller.quotes(lead)
        lines += [f"{subject} {doing}", *(f"  {text}" for text in [*texts, *(call.text for call in calls)])]
        quotes += [call for call in calls if call.code]
        numbers.append(operation.caller.line)
    lines.append(cause.cure)
    if later.site or earlier.site:
        lines.append("If the algorithm tolerates this race, end a kernel's line with `// race: ok`.")
    error = errors.DataRace("\n  ".join(lines), next(filter(None, numbers), None))
    error.quotes = tuple(quotes)
    return error


def _verb(side: StreamSide) -> str:
    if side.operation.stream == HOST and not side.access_set.use:
        return "uses"  # A protected page does not tell how.
    return {ByteUse.WRITES: "writes", ByteUse.WRITES | ByteUse.STRONG: "updates"}.get(side.access_set.use, "reads")


def _element(address: int, *sides: StreamSide) -> str:
    """Names the element at an address, as one of the kernels does."""
    for side in sides:
        names, site, extent, kernel = side.operation.names, side.site, side.access_set.extent, side.operation.kernel
        if names and site and extent and kernel:
            routine, _, instruction, _ = kernel.locate(side.pc)
            roots = argument_offsets(kernel.function, routine.provenance.of(instruction.address))
            place = Place(extent, address - side.access_set.origin, 1, instruction.decoded.element_bytes or 1, roots)
            return element(place, names().array(place, site), whole=False)
    return "pinned memory" if all(side.access_set.is_on_host for side in sides) else "a buffer"
