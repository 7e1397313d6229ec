"""What `memory_map` returns. It is all plain data."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.errors import ArgumentError
from nbgpu.faults import Dim
from nbgpu.wording import counted

VERBS = ("reads", "writes", "updates")
MOST_ROWS = 24
TOUCH = np.dtype(
    [
        ("phase", np.int32),  # How many barriers the thread had passed.
        ("line", np.int32),
        ("verb", "U7"),
        ("thread", np.int32),  # Counted along x, then y, then z.
        ("element", np.int64),  # The first that it touched, counted in C order.
        ("byte", np.int64),  # From a 128-byte boundary at or before the array's start.
        ("width", np.int32),  # In bytes.
        ("sector", np.int64),
        ("bank", np.int32),
        ("request", np.int64),  # Its place in the array's `requests`, or -1 in a tile that moves as a whole.
    ]
)
REQUEST = np.dtype(  # One warp's running of one instruction.
    [
        ("cost", np.int32),  # Sectors of global memory, or passes through shared memory.
        ("ideal", np.int32),  # What it would cost if coalesced, or free of bank conflicts.
        ("shares", bool),  # See `Banking`.
        ("pairs", bool),
    ]
)


class Activity(NamedTuple):
    """What one line does to one array in one phase."""

    phase: int
    line: int
    array: str
    verb: str
    threads: int
    elements: int
    cost: int
    ideal: int


@dataclass(frozen=True, eq=False, repr=False)
class ArrayMap:
    name: str
    space: str  # "global" or "shared".
    shape: tuple[int, ...]
    element_bytes: int
    touches: Array  # Records of the type `TOUCH`, in the order in which they happened.
    requests: Array  # Records of the type `REQUEST`.

    def select(self, phase: int | None = None, verb: str | None = None) -> Array:
        """Returns the touches of one phase, or of one kind, or both."""
        touches = self.touches if phase is None else self.touches[self.touches["phase"] == phase]
        return touches if verb is None else touches[touches["verb"] == verb]

    def elements_of(self, touches: Array) -> tuple[Array, Array]:
        """Returns each element that is touched, all those of a vector too, and the thread that touches it."""
        counts = np.maximum(touches["width"] // self.element_bytes, 1)
        steps = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        return np.repeat(touches["element"], counts) + steps, np.repeat(touches["thread"], counts)

    def __repr__(self) -> str:
        return f"<{self.space} array {self.name}{list(self.shape)}, touched {len(self.touches):,} times>"


@dataclass(frozen=True, eq=False, repr=False)
class MemoryMap:
    kernel: str
    block: Dim
    block_dim: Dim
    arrays: dict[str, ArrayMap]  # In the order in which they were first touched.
    source: dict[int, str]  # The lines that touch them.
    phase_count: int
    note: str  # Says so if the record was cut short.

    @property
    def title(self) -> str:
        phases = f"{self.phase_count:,} phases between barriers" if self.phase_count > 1 else "no barriers"
        return f"{self.kernel}, block {self.block}: {phases}"

    def only(self, *names: str) -> "MemoryMap":
        """Returns the map of just these arrays."""
        if unknown := [name for name in names if name not in self.arrays]:
            raise ArgumentError(f"the block touches no array {unknown[0]!r}\n  Choose from {', '.join(self.arrays)}.")
        return dataclasses.replace(self, arrays={name: self.arrays[name] for name in names})

    def activities(self, phase: int) -> list[Activity]:
        found = []
        for array in self.arrays.values():
            for verb in VERBS:
                touches = array.select(phase, verb)
                for line in np.unique(touches["line"]).tolist():
                    own = touches[touches["line"] == line]
                    requests = array.requests[np.unique(own["request"][own["request"] >= 0])]
                    elements, threads = (len(np.unique(part)) for part in array.elements_of(own))
                    costs = int(requests["cost"].sum()), int(requests["ideal"].sum())
                    found.append(Activity(phase, line, array.name, verb, threads, elements, *costs))
        return sorted(found, key=lambda item: (item.line, VERBS.index(item.verb), item.array))

    def __repr__(self) -> str:
        every = (item for phase in range(self.phase_count) for item in self.activities(phase))
        shown = list(itertools.islice(every, MOST_ROWS + 1))
        rows = [("phase", "line", "", "threads", "elements", "")]
        for phase, line, name, verb, threads, elements, cost, ideal in shown[:MOST_ROWS]:
            verdict = describe_cost(self.arrays[name].space, cost, ideal)
            rows.append((str(phase), str(line or ""), f"{verb} {name}", f"{threads:,}", f"{elements:,}", verdict))
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["  ".join(map(format, row, map("{}{}".format, ">><>><", widths))).rstrip() for row in rows]
        rest = ["..."] * (len(shown) > MOST_ROWS) + [self.note] * bool(self.note)
        return "\n".join([self.title, *(lines if shown else ["It touches no global or shared memory."]), *rest])


def describe_cost(space: str, cost: int, ideal: int) -> str:
    if not cost:
        return "as a whole tile"
    if space == "shared":
        return counted(cost - ideal, "bank conflict") if cost > ideal else "no bank conflicts"
    return counted(cost, "sector") + (f", where {ideal:,} would do" if cost > ideal else "")
