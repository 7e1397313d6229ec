"""`wmma`: the loads, stores and product behind CUDA's `<mma.h>`."""

from collections.abc import Callable

import numpy as np

from nbgpu import errors
from nbgpu.dtypes import Array
from nbgpu.ptx.matrices import StoredMatrix, shape_of
from nbgpu.ptx.syntax import Immediate, Operand
from nbgpu.simulator.codegen.form import Form, Run
from nbgpu.simulator.codegen.table import Team, address_operand, helper
from nbgpu.simulator.engine.group import Accesses, Group, MemoryOperation
from nbgpu.simulator.instructions.tensor import elements
from nbgpu.simulator.instructions.tensor.fast_paths import offer_move
from nbgpu.simulator.instructions.tensor.fragments import FragmentLayout, wmma_layout
from nbgpu.simulator.instructions.tensor.mma import MODIFIERS as PRODUCT_MODIFIERS
from nbgpu.simulator.instructions.tensor.mma import matrix_sources, multiply
from nbgpu.simulator.instructions.tensor.warp_bytes import (
    WarpBytes,
    first_lanes,
    fragment_reader,
    fragment_writer,
    read_rows,
    write_rows,
)
from nbgpu.simulator.reports import LaneFault
from nbgpu.simulator.state.access import Mode
from nbgpu.sizes import WARP_SIZE

# These come in any order.
MODIFIERS = (
    r"(?:\.(?:sync|aligned|m\d+n\d+k\d+|row|col|global|shared(?:::cta)?|f16|f32|f64|bf16|tf32|s32|[su][48]|b1))+"
)


@helper(rf"wmma\.mma{PRODUCT_MODIFIERS}", Team.WARP)
def product(form: Form, text: str) -> Run:
    words = text.split(".")
    kinds = [word for word in words if word in elements.BITS]
    d, a, b, c = (kinds[0], "f16", "f16", kinds[1]) if len(kinds) == 2 else kinds
    operands = (("c", d), ("a", a), ("b", b), ("c", c))
    result, *layouts = (wmma_layout(operand, shape_of(text), kind) for operand, kind in operands)
    return multiply(form, words, [result, *layouts], matrix_sources(form, layouts))


@helper(rf"wmma\.load\.[abc]{MODIFIERS}", Team.WARP)
def load(form: Form) -> Run:
    matrix = StoredMatrix.of(form.instruction.opcode)
    layout, unit_bytes, order = _arrangement(form, matrix)
    locate = _locator(form, matrix, Mode.READS, form.operands[1])
    write = fragment_writer(form, form.operands[0], *layout.registers)
    _offer(form, matrix, Mode.READS, form.operands[1], unit_bytes, order)

    def run(group: Group) -> None:
        turns = locate(group)
        group.synchronize_warps()
        parts = [read_rows(accesses, matrix.lanes) for accesses in turns]
        group.synchronize_warps()
        write(group, _joined(parts).take(order, unit_bytes))

    return run


@helper(rf"wmma\.store\.d{MODIFIERS}", Team.WARP)
def store(form: Form) -> Run:
    matrix = StoredMatrix.of(form.instruction.opcode)
    layout, unit_bytes, order = _arrangement(form, matrix)
    locate = _locator(form, matrix, Mode.WRITES, form.operands[0])
    read = fragment_reader(form, form.operands[1], *layout.registers)
    orders = np.split(np.argsort(order), len(matrix.first_pieces))
    _offer(form, matrix, Mode.WRITES, form.operands[0], unit_bytes, order)

    def run(group: Group) -> None:
        turns, held = locate(group), read(group)
        group.synchronize_warps()
        for accesses, part in zip(turns, orders):
            write_rows(accesses, held.take(part, unit_bytes))
        group.synchronize_warps()

    return run


def _offer(form: Form, matrix: StoredMatrix, mode: Mode, address: Operand, unit_bytes: int, order: Array) -> None:
    pieces = matrix.place(np.concatenate([np.arange(matrix.lanes) + first for first in matrix.first_pieces]))
    operation = MemoryOperation(address_operand(address), mode, matrix.piece_bytes, matrix.element_bytes)
    offer_move(form, operation, matrix.lanes, unit_bytes, order, (_stride(form, matrix), matrix.bits, *pieces))


def _arrangement(form: Form, matrix: StoredMatrix) -> tuple[FragmentLayout, int, Array]:
    """Returns the layout, the size of the units that move, and where each that the warp holds is among the pieces."""
    layout = wmma_layout(matrix.operand, shape_of(form.instruction.opcode), matrix.kind)
    row, column = np.divmod(layout.places[:: max(8 // matrix.bits, 1)], layout.shape[2])
    line, along = (row, column) if matrix.is_row_major else (column, row)
    across, byte = np.divmod(along * matrix.bits // 8, matrix.piece_bytes)
    lines, first_bytes = matrix.place(np.arange(matrix.lines * matrix.across))
    pieces = np.argsort(lines * matrix.across + first_bytes // matrix.piece_bytes)[line * matrix.across + across]
    return layout, matrix.element_bytes, (pieces * matrix.piece_bytes + byte) // matrix.element_bytes


def _stride(form: Form, matrix: StoredMatrix) -> Operand:
    return form.operands[2] if form.operands[2:] else Immediate(matrix.line_length)


def _locator(form: Form, matrix: StoredMatrix, mode: Mode, operand: Operand) -> Callable[[Group], list[Accesses]]:
    """Returns a function that finds the accesses of each turn."""
    operation = MemoryOperation(address_operand(operand), mode, matrix.piece_bytes, matrix.element_bytes)
    read_start = form.address_reader(address_operand(operand), form.opcode.space)
    read_stride = form.reader(_stride(form, matrix), "u32", "goes into an address")

    def locate(group: Group) -> list[Accesses]:
        starts, strides = _agreed(read_start(group), "pointer"), _agreed(read_stride(group), "stride")
        threads, turns = group.threads[first_lanes(group, matrix.lanes)], []
        for first in matrix.first_pieces:
            line, byte = matrix.place(np.arange(matrix.lanes) + first)
            addresses = starts + byte + line * strides * matrix.bits // 8
            turns.append(Accesses(group, operation, addresses.ravel(), threads))
        return turns

    return locate


def _agreed(value: Array, name: str) -> Array:
    """Returns a column with each warp's value."""
    by_warp = value.reshape(-1, WARP_SIZE)
    if (differs := by_warp != by_warp[:, :1]).any():
        headline = f"gives `wmma` another {name} than the first lane of its warp does"
        cure = "The warp moves one matrix: work its place out from the warp's number, not the thread's."
        raise LaneFault.plain(differs.ravel(), errors.BadSync, headline, cure)
    return by_warp[:, :1]


def _joined(parts: list[WarpBytes]) -> WarpBytes:
    if len(parts) == 1:
        return parts[0]
    data = np.hstack([part.data for part in parts])
    if all(part.bad is None for part in parts):
        return WarpBytes(data, None)
    poisons = [np.zeros(part.data.shape, np.int64) if part.bad is None else part.bad for part in parts]
    return WarpBytes(data, np.hstack(poisons))
