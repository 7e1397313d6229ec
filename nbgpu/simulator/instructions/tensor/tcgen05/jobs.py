"""Work that one thread gives to Blackwell's tensor core, for its block or for its pair of blocks.

It is all done at once, and only its completion comes late. Arrays have an axis for the blocks that are served, then
one for their quarters, and from there on are laid out as tensor memory is: by column, then by lane.
"""

from collections.abc import Iterator

import numpy as np

from nbgpu import errors
from nbgpu.dtypes import Array
from nbgpu.faults import NotSimulated
from nbgpu.ptx.matrices import PIECE_BYTES
from nbgpu.simulator.addresses import in_block
from nbgpu.simulator.codegen.form import Tagged
from nbgpu.simulator.engine.group import Group
from nbgpu.simulator.instructions.async_copy.tracking import AsyncActivity, queue
from nbgpu.simulator.instructions.tensor import descriptors, elements
from nbgpu.simulator.instructions.tensor.descriptors import Descriptor, MatrixShape
from nbgpu.simulator.instructions.tensor.tcgen05.patches import (
    QUARTERS,
    Issuers,
    Patch,
    all_quarters,
    require_pairs,
    split_address,
    started,
)
from nbgpu.simulator.instructions.tensor.tcgen05.tensor_memory import TensorMemory
from nbgpu.simulator.instructions.tensor.tcgen05.uses import TensorUse
from nbgpu.sizes import WARP_SIZE

QUEUE = "tcgen05"
VERSION_BITS = 0b111 << 46


def issues(group: Group, blocks: int, operands: list[Array]) -> Iterator[tuple[Issuers, list[int]]]:
    """Yields sets of issuers that agree in their operands, with no two for the same block."""
    everyone = Issuers.of(group)
    require_pairs(everyone, blocks)
    served = everyone.blocks // blocks
    turns = np.arange(len(served)) - np.searchsorted(served, served)
    for issuers, values in everyone.alike(turns, *map(everyone.pick, operands)):
        yield issuers, values[1:]


class CoreJob:
    """One `tcgen05.mma`, `cp` or `shift` of some issuers. It owns their asynchronous operations."""

    def __init__(self, issuers: Issuers, blocks: int, activity: AsyncActivity) -> None:
        self.issuers, self._machine = issuers, issuers.group.machine
        self.memory, self._task = self._machine.service(TensorMemory), issuers.start(activity)
        self._served = (issuers.blocks // blocks * blocks)[:, None] + np.arange(blocks)
        self._tokens = (started(self._task), self._task.tokens)
        queue(issuers.group, QUEUE).add(self._task)
        self.memory.uncommitted |= dict.fromkeys(issuers.threads.tolist(), issuers)

    def patch(self, address: int, columns: int, use: TensorUse, lanes: int = WARP_SIZE) -> Patch:
        """Claims some lanes of every quarter."""
        lane, column = split_address(address)
        if lane % lanes or lane >= WARP_SIZE:
            allowed = {WARP_SIZE: "0", 16: "0 or 16", 1: "below 32"}[lanes]
            cure = f"It spans all four quarters of the lanes, so the upper half of its address must be {allowed}."
            raise self.issuers.fault(errors.Misaligned, f"{use.doing} tensor memory from lane {lane}", cure)
        quarters = all_quarters(self._served)
        patch = Patch(self.issuers, quarters, slice(column, column + columns), slice(lane, lane + lanes))
        self.memory.touch(patch, use, self._tokens)
        return patch

    def read(self, patch: Patch) -> tuple[Array, Array]:
        cells, bad = self.memory.cells[patch.cells], self.memory.poison[patch.cells]
        return cells.reshape(-1, QUARTERS, *cells.shape[1:]), bad.reshape(-1, QUARTERS, *cells.shape[1:])

    def write(self, patch: Patch, cells: Array, bad: Array | None) -> None:
        self.memory.cells[patch.cells] = cells.reshape(-1, *cells.shape[2:])
        self.memory.poison[patch.cells] = (
            0 if bad is None else np.broadcast_to(bad, cells.shape).reshape(-1, *cells.shape[2:])
        )

    def read_operand(self, word: int, operand: MatrixShape) -> Tagged:
        """Returns codes by block, row and depth, and the poison of each row."""
        descriptor, words = self._parse(word, operand), np.full(len(self._served), word, np.uint64)
        parts = [descriptors.read(self._task, words, lambda _: descriptor, operand, rank) for rank in self._ranks()]
        return _by_block(parts)

    def read_rows(self, word: int, rows: int, row_bytes: int, packed_bits: int = 8) -> Tagged:
        """Returns K-major bytes with the poison of each. Sixteen narrower codes and their padding become 16 bytes."""
        operand = MatrixShape(False, rows, row_bytes, 8)
        descriptor = self._parse(word, operand)
        base = descriptors.base_of(self._machine, descriptor.start)
        places = descriptors.pieces(descriptor, operand).reshape(1, -1) + base
        own = np.repeat(places, len(self._served), axis=0)
        by_rank = (own if rank is None else in_block(own, rank[:, None]) for rank in self._ranks())
        data, bad = _by_block([self._task.read(descriptors.reading(8), addresses) for addresses in by_rank])
        if packed_bits < 8:
            used = PIECE_BYTES * packed_bits // 8
            data = elements.split(data[..., :used], packed_bits)
            bad = None if bad is None else bad[..., :used].max(axis=-1, keepdims=True).repeat(PIECE_BYTES, axis=-1)
        return data.reshape(-1, rows, row_bytes), None if bad is None else bad.reshape(-1, rows, row_bytes)

    def _ranks(self) -> list[Array | None]:
        return [None] if self._served.shape[1] == 1 else list(self._served.T % self._machine.launch.cluster_size)

    def _parse(self, word: int, operand: MatrixShape) -> Descriptor:
        if word >> 52 & 1:
            raise NotSimulated(self.issuers.site, "a descriptor whose leading offset is an address")
        swizzle, needs_wide_atoms = word >> 61, operand.is_mn_major and operand.bits == 32
        if word & VERSION_BITS != 1 << 46:
            cure = "Bit 46 must be set, unlike in a descriptor for wgmma, and bits 47 and 48 clear."
        elif swizzle not in descriptors.TCGEN05_SWIZZLES:
            cure = f"Its swizzle is {swizzle}. In bits 61 to 63, the codes for 32, 64 and 128 bytes are 6, 4 and 2."
        elif (swizzle == 1) != needs_wide_atoms:
            cure = "MN-major tf32 needs the swizzle with 32-byte atoms (code 1), and nothing else takes it."
        else:
            return descriptors.of_tcgen05(word)
        raise self.issuers.fault(errors.KernelFault, f"uses the bad shared-memory descriptor {word:#018x}", cure)


def _by_block(parts: list[Tagged]) -> Tagged:
    """Each part has a row for each issuer."""

    def interleave(arrays: list[Array]) -> Array:
        return np.stack(arrays, axis=1).reshape(-1, *arrays[0].shape[1:])

    some = next((bad for _, bad in parts if bad is not None), None)
    poisons = None if some is None else interleave([np.zeros_like(some) if bad is None else bad for _, bad in parts])
    return interleave([data for data, _ in parts]), poisons
