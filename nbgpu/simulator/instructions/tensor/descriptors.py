"""Shared-memory matrix descriptors, of wgmma and of tcgen05, and the operands that they describe.

An operand has `extent` rows of A or columns of B, each `depth` elements along K. It is read in pieces of 16 bytes.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from nbgpu import errors
from nbgpu.dtypes import Array
from nbgpu.faults import BadAccess, Names, Place, Site, Thread, ThreadFault
from nbgpu.ptx.matrices import PIECE_BYTES
from nbgpu.simulator.addresses import SHARED_BASE, SHARED_TAG_SHIFT, in_block
from nbgpu.simulator.codegen import array_poison
from nbgpu.simulator.codegen.form import Form
from nbgpu.simulator.engine.group import MemoryOperation
from nbgpu.simulator.engine.machine import Machine
from nbgpu.simulator.exemptions import Exemption
from nbgpu.simulator.instructions.async_copy.tracking import AsyncActivity, Task
from nbgpu.simulator.instructions.tensor import elements
from nbgpu.simulator.reports import LaneFault
from nbgpu.simulator.state.access import Mode
from nbgpu.sizes import ceil_div

FIELD = 0x3FFF  # The start and the two offsets count pieces.
# For each code: the span of the swizzle, and the size of what it moves.
WGMMA_SWIZZLES = {0: (0, 16), 1: (128, 16), 2: (64, 16), 3: (32, 16)}
TCGEN05_SWIZZLES = {1: (128, 32), **{2 * code: sizes for code, sizes in WGMMA_SWIZZLES.items()}}


class Descriptor(NamedTuple):
    """The fields of a matrix descriptor, in bytes."""

    start: int
    leading_bytes: int
    stride_bytes: int
    base_offset: int  # The swizzle's pattern starts this many 128-byte lines past its boundary.
    swizzle_bytes: int
    atom_bytes: int


class MatrixShape(NamedTuple):
    """What the instruction, rather than its descriptor, says of an operand."""

    is_mn_major: bool
    extent: int
    depth: int
    bits: int  # What each element takes up.
    shares: int = 1  # This many issuers in a row divide the extent between them.


@dataclass(eq=False, kw_only=True)
class DescriptorOverrun(ThreadFault):
    """A descriptor leads outside its shared array."""

    place: Place

    def explain(self, names: Names) -> errors.Error:
        name = names.array(self.place, self.site).name or "a shared array"
        headline = (
            f"has a matrix descriptor that reaches byte {self.place.offset} of {name}, "
            f"which has {self.place.extent.size_bytes} bytes"
        )
        cure = "Check where the descriptor starts, its two offsets, and that the tile is as large as the product."
        return self.report(errors.OutOfBounds, names, headline, cure)


def of_wgmma(bits: int) -> Descriptor:
    return _descriptor(bits, *WGMMA_SWIZZLES[bits >> 62 & 3])


def of_tcgen05(bits: int) -> Descriptor:
    """Raises KeyError for a swizzle that does not exist."""
    return _descriptor(bits, *TCGEN05_SWIZZLES[bits >> 61 & 7])


def pieces(descriptor: Descriptor, operand: MatrixShape) -> Array:
    """Returns the pieces' addresses: a row of them for each row of A or column of B; or, if MN-major, for each k."""
    start, _, _, base_offset, swizzle_bytes, atom_bytes = descriptor
    plain = start + _offsets(descriptor._replace(start=0), operand) & FIELD * PIECE_BYTES
    if not swizzle_bytes:
        return plain
    return plain ^ ((plain >> 7) - base_offset) * atom_bytes & swizzle_bytes - 1


def activity_of(form: Form, name: str, cure: str) -> AsyncActivity:
    is_exempt = "cp.async" in form.kernel.opcode_names and Exemption.COPIED_OPERAND.applies_under(form.plugins)
    return AsyncActivity(name, cure, needs_fence=not is_exempt)


def reading(bits: int) -> MemoryOperation:
    return MemoryOperation(None, Mode.READS, PIECE_BYTES, max(bits // 8, 1))


def base_of(machine: Machine, offset: int) -> int:
    """Returns what to add to the true offsets of the shared array that holds `offset`, to make generic addresses."""
    arrays = machine.workspace.shared_arrays.items()
    below = [(start, tag) for tag, (_, start, size_bytes) in arrays if size_bytes and start <= offset]
    return SHARED_BASE + (max(below, default=(0, 0))[1] << SHARED_TAG_SHIFT)


def read(
    task: Task,
    words: Array,
    parse: Callable[[int], Descriptor],
    operand: MatrixShape,
    rank: Array | None = None,
) -> tuple[Array, Array | None]:
    """Reads the operand that each issuer's descriptor in `words` names, in its own block or in the cluster's `rank`.

    There may instead be a descriptor for each team. For each, it returns codes of shape (extent, depth), and any
    poison, of shape (extent, 1).
    """
    operation = reading(operand.bits)
    distinct, which = np.unique(words, return_inverse=True)
    tables = [pieces(item, operand) + base_of(task.group.machine, item.start) for item in map(parse, distinct.tolist())]
    axis = 2 if operand.is_mn_major else 1
    shares = np.stack(np.split(np.stack(tables), operand.shares, axis), axis=1)
    located = shares[which.reshape(-1), np.arange(which.size) % operand.shares].reshape(which.size, -1)
    if rank is not None:
        located = in_block(located, rank.reshape(-1, 1))
    try:
        data, bad = (task.read if len(words) == task.issuers.count else task.read_as_team)(operation, located)
    except LaneFault as fault:
        make = fault.make

        def overrun(site: Site, thread: Thread) -> ThreadFault:
            return DescriptorOverrun(site, thread, place=cast(BadAccess, make(site, thread)).place)

        fault.make = overrun
        raise
    lines = (len(located), shares.shape[2], -1)

    def arranged(table: Array) -> Array:
        return (table.swapaxes(1, 2) if operand.is_mn_major else table)[:, : operand.extent, : operand.depth]

    codes = arranged(elements.split(data.reshape(lines), operand.bits))
    if bad is None:
        return codes, None
    by_element = array_poison.any_of(bad.reshape(-1, operation.element_bytes))
    return codes, arranged(by_element.reshape(lines)).max(axis=-1, keepdims=True)


def _descriptor(bits: int, swizzle_bytes: int, atom_bytes: int) -> Descriptor:
    start, leading_bytes, stride_bytes = ((bits >> shift & FIELD) * PIECE_BYTES for shift in (0, 16, 32))
    return Descriptor(start, leading_bytes, stride_bytes, bits >> 49 & 7, swizzle_bytes, atom_bytes)


@functools.lru_cache(maxsize=256)
def _offsets(descriptor: Descriptor, operand: MatrixShape) -> Array:
    _, leading_bytes, stride_bytes, _, swizzle_bytes, atom_bytes = descriptor
    lines, length = (operand.depth, operand.extent) if operand.is_mn_major else (operand.extent, operand.depth)
    line, along = np.arange(lines)[:, None], np.arange(0, ceil_div(length * operand.bits, 8), PIECE_BYTES)
    width, height = swizzle_bytes or PIECE_BYTES, 8 * PIECE_BYTES // atom_bytes
    if operand.is_mn_major and not swizzle_bytes:
        leading_bytes, stride_bytes = stride_bytes, leading_bytes
    elif swizzle_bytes and not operand.is_mn_major:
        leading_bytes = width  # It is ignored.
    return line // height * stride_bytes + line % height * width + along // width * leading_bytes + along % width
