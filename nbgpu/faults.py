"""What went wrong in a kernel, and its wording.

A back end knows addresses and PTX, and finds a `Fault`. The runtime knows the user's `Names` and source. Together they
make the error that the user sees, so both back ends report the same bug in the same words.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from nbgpu import errors
from nbgpu.ptx.program import Program
from nbgpu.ptx.syntax import SourceLine
from nbgpu.wording import plural

Dim = tuple[int, int, int]
RANK_STRIDE = 1 << 24  # How far apart the shared addresses of a cluster's blocks lie.


class Site(NamedTuple):
    """An instruction's place in the source: the innermost line first, then each call that led to it."""

    trace: tuple[SourceLine, ...]
    ptx_line: int


class Statement(NamedTuple):
    """One statement of a function's source."""

    keyword: str  # Such as "if" or "for"; "{" for a block; or empty for a plain statement.
    first: int  # A line.
    last: int
    parts: tuple["Statement", ...]  # Those of a plain statement are the bodies of its lambdas.


class Thread(NamedTuple):
    block: Dim
    thread: Dim

    def __str__(self) -> str:
        return f"thread {self.thread} of block {self.block}"


def unflatten(number: int, size: Dim) -> Dim:
    return (number % size[0], number // size[0] % size[1], number // (size[0] * size[1]))


class Extent(NamedTuple):
    """A piece of memory with bounds of its own."""

    # global, shared, local, const or param; "null", "nowhere" or "not shared" for an address that belongs to nothing.
    space: str
    start: int = 0
    size_bytes: int = 0  # Negative if unknown.
    symbol: str = ""


class Place(NamedTuple):
    """The bytes that one thread touched."""

    extent: Extent
    offset: int
    width: int
    element_bytes: int  # Of the instruction's own type: the best guess where the array's is unknown.
    roots: frozenset[int] = frozenset()  # The offsets of the kernel's parameters that the address may come from.


class ArrayName(NamedTuple):
    name: str  # Empty where the compiler keeps none.
    element_bytes: int = 0  # Zero if unknown.
    shape: tuple[int, ...] | None = None  # Where it is declared with one; () for a plain variable, 0 if open.
    is_of_numbers: bool = False  # As opposed to structs, or unknown.
    before_bytes: int = 0  # How far into the array the pointer of that name is.
    axes: tuple[tuple[int, int], ...] = ()  # The size and stride of each, for a tensor.


class ViewName(NamedTuple):
    name: str = ""  # Empty unless the tensor or span is a parameter.
    is_span: bool = False


class Names(Protocol):
    """The user's side of one launch."""

    @property
    def kernel(self) -> str: ...

    @property
    def reaches_other_blocks(self) -> bool: ...

    def array(self, place: Place, site: Site) -> ArrayName: ...

    def view(self, address: int, rank: int, roots: frozenset[int]) -> ViewName: ...

    def line(self, site: Site) -> int | None: ...

    def quote(self, site: Site) -> list[str]: ...

    @property
    def quotes(self) -> tuple[errors.Quote, ...]:
        """All that `quote` has given, with their sources."""

    def may_waive(self, check: str) -> bool:
        """Says whether any of the kernel's sources has a comment that waives a check."""

    def waives(self, site: Site, check: str) -> bool:
        """Says whether a comment there, such as `// race: ok`, waives a check: "race" or "bounds"."""

    def function_body(self, line: SourceLine) -> Statement | None:
        """Returns the body of the function that holds a line, if that is in the main source."""

    def unoptimized(self) -> Program | None:
        """Returns the kernel's `-G` build, if the optimizer may have hidden a bug in its local variables."""

    def error(self, fault: "Fault") -> errors.Error:
        """Returns the fault in the user's words, with the sources that they quote."""

    def keep_launch(self, fault: errors.KernelFault, shape: Any, sizes: Mapping[int, int]) -> None:
        """Lets the debugger find a launch whose call has returned. `shape` and `sizes` are those of its `Plan`."""


class Fault(Exception):
    @property
    def culprit(self) -> Thread | None:
        """The first thread that its report names."""
        return getattr(self, "thread", None)

    @property
    def touched(self) -> tuple[Place, Site] | None:
        """The access that was at fault, for a fault that does not end its thread."""
        return None

    @property
    def rival(self) -> tuple[Thread, Site] | None:
        """In a race: the other thread, and its access."""
        return None

    def explain(self, names: Names) -> errors.Error:
        raise NotImplementedError


@dataclass(eq=False)
class ThreadFault(Fault):
    """A fault that ends one thread. The report names the lowest-numbered such thread, and counts the `others`."""

    site: Site
    thread: Thread
    others: int = 0
    all_counted: bool = True

    def report(self, kind: type[errors.LocatedError], names: Names, headline: str, *cure: str) -> errors.Error:
        others = f", and {'' if self.all_counted else 'at least '}{self.others} more" if self.others else ""
        lines = [f"{names.kernel} {headline}", *names.quote(self.site), f"{self.thread}{others}", *cure]
        return kind("\n  ".join(lines), names.line(self.site))


@dataclass(eq=False, kw_only=True)
class BadAccess(ThreadFault):
    verb: str  # reads, writes or updates.
    place: Place

    def explain(self, names: Names) -> errors.Error:
        extent, offset, width, *_ = self.place
        array = names.array(self.place, self.site)
        if extent.space == "null":
            subject = f"{element(self.place, array)}, but {array.name} is" if array.name else "through"
            return self.report(errors.OutOfBounds, names, f"{self.verb} {subject} a null pointer")
        if extent.space == "nowhere":
            headline = f"{self.verb} through a pointer to no memory of the device's"
            return self.report(
                errors.OutOfBounds, names, headline, "It may be uninitialized, freed, or a host address."
            )
        if extent.space == "not shared":
            headline = f"{self.verb} shared memory through a pointer to global or local memory"
            cure = "This instruction reaches only shared memory: give it a pointer into a `__shared__` array."
            return self.report(errors.OutOfBounds, names, headline, cure)
        if extent.size_bytes < 0:
            return self.report(errors.OutOfBounds, names, f"{self.verb} outside the {extent.space} memory that it has")
        blocks_away, within = divmod(offset, RANK_STRIDE)
        if extent.space == "shared" and blocks_away and within < extent.size_bytes and names.reaches_other_blocks:
            subject = element(self.place._replace(offset=within), array)
            cure = "A rank must be less than the cluster's size, which is 1 unless the launch gives `cluster_dim`."
            headline = f"{self.verb} {subject} in a block that its cluster does not have"
            return self.report(errors.OutOfBounds, names, headline, cure)
        if offset < 0 or offset + width > extent.size_bytes:
            return self.report(errors.OutOfBounds, names, *self._overrun(array))
        if (extent.start + offset) % width:
            headline = f"{self.verb} {width} bytes at {element(self.place, array, whole=False)}"
            cure = f"A {width}-byte access must start on a {width}-byte boundary: check slices and pointer casts."
            return self.report(
                errors.Misaligned, names, f"{headline}, whose address is not a multiple of {width}", cure
            )
        return self.report(errors.OutOfBounds, names, f"{self.verb} {element(self.place, array)}, which is read-only")

    def _overrun(self, array: ArrayName) -> list[str]:
        extent = self.place.extent
        count = extent.size_bytes // (array.element_bytes or self.place.element_bytes)
        count = math.prod(array.shape or ()) if array.shape and array.shape[0] else count
        size = f"{count} {plural(count, 'element')}"
        if array.shape and len(array.shape) > 1:
            sizes = (count // math.prod(array.shape[1:]), *array.shape[1:])
            size = f"{' by '.join(map(str, sizes))} elements"
        subject = element(self.place, array._replace(shape=array.shape or None))
        if array.before_bytes:
            first = -(array.before_bytes // (array.element_bytes or self.place.element_bytes))
            size += f", from {array.name}[{first}] to {array.name}[{first + count - 1}]"
        lines = [f"{self.verb} {subject}, but {array.name or 'it'} has {size}"]
        if extent.space == "shared" and array.shape == (0,):
            lines.append(f"The launch gave it shared_mem_bytes={extent.size_bytes}.")
        return lines


UNNAMED = {"shared": "a shared array", "local": "a local array", "param": "a parameter", "const": "a constant array"}


def element(place: Place, array: ArrayName, whole: bool = True) -> str:
    """Returns such as `x[12]`, or `x[12:16]` for an access that spans several elements."""
    size = array.element_bytes or place.element_bytes
    offset = place.offset - array.before_bytes
    first, last = offset // size, (offset + place.width - 1) // size
    if not array.name:
        return f"element {first} of {UNNAMED.get(place.extent.space, 'a buffer')}"
    if array.shape == ():
        return array.name
    if array.axes and (indices_in_tensor := _indices_at(first, array.axes)):
        return f"{array.name}({', '.join(map(str, indices_in_tensor))})"
    inner = (array.shape or (0,))[1:]
    if inner:
        row, rest = divmod(first, math.prod(inner))
        indices = [row, *(rest // math.prod(inner[axis + 1 :]) % inner[axis] for axis in range(len(inner)))]
        return array.name + "".join(f"[{index}]" for index in indices)
    return (
        f"{array.name}[{first}:{last + 1}]"
        if whole and last > first and place.width > size
        else f"{array.name}[{first}]"
    )


def _indices_at(offset: int, axes: Sequence[tuple[int, int]]) -> list[int]:
    """Returns the indices of the element that lies `offset` elements after the first, or nothing if none does."""
    left = offset - sum((size - 1) * stride for size, stride in axes if stride < 0)  # From the lowest.
    indices = [0] * len(axes)
    for axis, (size, stride) in sorted(enumerate(axes), key=lambda item: -abs(item[1][1])):
        steps = min(max(left, 0) // abs(stride), size - 1) if stride else 0
        indices[axis], left = size - 1 - steps if stride < 0 else steps, left - steps * abs(stride)
    return [] if left or not all(size for size, _ in axes) else indices


@dataclass(eq=False, kw_only=True)
class BadIndex(ThreadFault):
    """An index of a tensor or a span is outside its axis."""

    verb: str
    address: int  # Of the first element.
    roots: frozenset[int]  # As for a `Place`.
    numbers: Sequence[int]  # The indices, and then the shape, as 64 bits each.

    def explain(self, names: Names) -> errors.Error:
        signed, rank = [number - (number >> 63 << 64) for number in self.numbers], len(self.numbers) // 2
        indices, shape = ", ".join(map(str, signed[:rank])), tuple(signed[rank:])
        name, is_span = names.view(self.address, rank, self.roots)
        if not name:
            headline = f"element {f'({indices})' if rank > 1 else indices} of an array whose shape is {shape}"
        elif is_span:
            headline = f"{name}[{indices}], but {name} has {shape[0]} {plural(shape[0], 'element')}"
        else:
            headline = f"{name}({indices}), but {name} has shape {shape}"
        return self.report(errors.OutOfBounds, names, f"{self.verb} {headline}")


@dataclass(eq=False, kw_only=True)
class FailedAssert(ThreadFault):
    condition: str | None  # None for a trap.

    def explain(self, names: Names) -> errors.Error:
        headline = "traps" if self.condition is None else f"fails assert({self.condition})"
        is_grid_sync = self.condition is None and any("cooperative_groups" in file for file, _ in self.site.trace)
        cure = ["To use `grid.sync()`, launch with cooperative=True."] if is_grid_sync else []
        return self.report(errors.DeviceAssert, names, headline, *cure)


@dataclass(eq=False, kw_only=True)
class BadCall(ThreadFault):
    is_too_deep: bool  # Otherwise it goes through a bad pointer.

    def explain(self, names: Names) -> errors.Error:
        if self.is_too_deep:
            return self.report(errors.KernelFault, names, "overflows its stack", "Recurse less deeply, or use a loop.")
        headline = "calls through a pointer that leads to no function"
        return self.report(errors.KernelFault, names, headline, "Take the address in device code, in the same module.")


class BadFormat(ThreadFault):
    def explain(self, names: Names) -> errors.Error:
        headline = "gives printf fewer arguments than its format asks for"
        return self.report(errors.OutOfBounds, names, headline, "Check the format.")


@dataclass(eq=False)
class NotSimulated(Fault):
    site: Site
    what: str

    def explain(self, names: Names) -> errors.Error:
        lines = [f"{names.kernel} uses {self.what}, which the simulator cannot run", *names.quote(self.site)]
        return errors.Unsupported("\n  ".join(lines), names.line(self.site))
