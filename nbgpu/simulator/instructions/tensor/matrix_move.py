"""`ldmatrix`, `stmatrix` and `movmatrix`: small matrices with rows of 16 bytes, to and from a warp's registers."""

import re
from collections.abc import Callable

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.ptx.matrices import PIECE_BYTES, matrix_rows
from nbgpu.ptx.syntax import Operand
from nbgpu.simulator.codegen.form import Form, Run
from nbgpu.simulator.codegen.table import Team, Unknown, address_operand, helper
from nbgpu.simulator.engine.group import Accesses, Group, MemoryOperation
from nbgpu.simulator.instructions.tensor import elements
from nbgpu.simulator.instructions.tensor.fast_paths import offer_move, offer_permutation
from nbgpu.simulator.instructions.tensor.warp_bytes import (
    WarpBytes,
    first_lanes,
    fragment_reader,
    fragment_writer,
    read_rows,
    write_rows,
)
from nbgpu.simulator.state.access import Mode
from nbgpu.sizes import WARP_SIZE

ROWS_PER_REGISTER = 8
# These come in any order.
MODIFIERS = r"((?:\.(?:sync|aligned|m\d+n\d+|x[124]|trans|shared(?:::cta)?))+)"
# By shape and `.trans`: the size of the units that move, and where in memory unit `i` of register `r` of a lane is.
LAYOUTS: dict[tuple[str, bool], tuple[int, Callable[[Array, Array, Array], Array]]] = {
    ("m8n8", False): (4, lambda lane, r, i: 32 * r + lane),
    ("m8n8", True): (2, lambda lane, r, i: 64 * r + (lane % 4 * 2 + i) * 8 + lane // 4),
    ("m8n16", False): (4, lambda lane, r, i: 32 * r + lane),
    ("m16n16", True): (1, lambda lane, r, i: r // 2 * 256 + (lane % 4 * 4 + i) * 16 + r % 2 * 8 + lane // 4),
    ("m16n8", True): (1, lambda lane, r, i: 128 * r + (lane % 4 * 2 + i % 2) * 16 + i // 2 * 8 + lane // 4),
}


def _layout(text: str, shapes: str) -> tuple[int, int, Array]:
    """Returns the number of registers, the size of a unit, and the place in memory of each unit that the warp holds."""
    if not (shape := re.search(rf"\.({shapes})\b", text)):
        raise Unknown
    unit_bytes, place = LAYOUTS[shape[1], ".trans" in text]
    registers = matrix_rows(text) // ROWS_PER_REGISTER
    return registers, unit_bytes, place(*np.indices((WARP_SIZE, registers, 4 // unit_bytes))).ravel()


def _operation(operand: Operand, mode: Mode, kind: str) -> MemoryOperation:
    return MemoryOperation(address_operand(operand), mode, PIECE_BYTES, 2 if kind == "b16" else 1)


def _locator(form: Form, operand: Operand, mode: Mode, kind: str, rows: int) -> Callable[[Group], Accesses]:
    operation = _operation(operand, mode, kind)
    read = form.address_reader(address_operand(operand), form.opcode.space)

    def locate(group: Group) -> Accesses:
        givers = group.part(first_lanes(group, rows))  # The other lanes' addresses may be anything.
        accesses = Accesses(group, operation, read(givers), givers.threads)
        accesses.require_shared(group)
        return accesses

    return locate


def _widen(held: WarpBytes, bits: int) -> WarpBytes:
    """Gives a byte to each of the 16 narrow elements that a row begins with. The rest of the row is padding."""
    rows = held.data.reshape(len(held.data), -1, PIECE_BYTES)
    data = elements.split(rows[..., : 2 * bits], bits).reshape(held.data.shape)
    if held.bad is None:
        return WarpBytes(data, None)
    bad, first_bits = held.bad.reshape(len(held.bad), -1, PIECE_BYTES), np.arange(PIECE_BYTES) * bits
    poison = np.maximum(bad[..., first_bits // 8], bad[..., (first_bits + bits - 1) // 8])
    return WarpBytes(data, poison.reshape(held.bad.shape))


@helper(rf"ldmatrix{MODIFIERS}\.(b16|b8|b8x16)(?:\.b(6)x16_p32|\.b(4)x16_p64)?", Team.WARP)
def load_matrix(form: Form, text: str, kind: str, six: str, four: str) -> Run:
    registers, unit_bytes, order = _layout(f".{text}", "m8n8" if kind == "b16" else "m8n16|m16n16")
    rows, bits = ROWS_PER_REGISTER * registers, int(six or four or 0)
    locate = _locator(form, form.operands[1], Mode.READS, kind, rows)
    write = fragment_writer(form, form.operands[0], registers)
    if not bits:
        offer_move(form, _operation(form.operands[1], Mode.READS, kind), rows, unit_bytes, order)

    def run(group: Group) -> None:
        accesses = locate(group)
        group.synchronize_warps()  # The warp touches memory as one, so this cannot race with its own lanes.
        held = read_rows(accesses, rows)
        group.synchronize_warps()
        write(group, (_widen(held, bits) if bits else held).take(order, unit_bytes))

    return run


@helper(rf"stmatrix{MODIFIERS}\.(b16|b8)", Team.WARP)
def store_matrix(form: Form, text: str, kind: str) -> Run:
    registers, unit_bytes, order = _layout(f".{text}", "m8n8" if kind == "b16" else "m16n8")
    rows, inverse = ROWS_PER_REGISTER * registers, np.argsort(order)
    locate = _locator(form, form.operands[0], Mode.WRITES, kind, rows)
    read = fragment_reader(form, form.operands[1], registers)
    offer_move(form, _operation(form.operands[0], Mode.WRITES, kind), rows, unit_bytes, order)

    def run(group: Group) -> None:
        accesses = locate(group)
        group.synchronize_warps()
        write_rows(accesses, read(group).take(inverse, unit_bytes))
        group.synchronize_warps()

    return run


@helper(r"movmatrix((?:\.(?:sync|aligned|m8n8|trans))+)\.b16", Team.WARP)
def transpose_matrix(form: Form, text: str) -> Run:
    _, unit_bytes, order = _layout(f".{text}", "m8n8")
    read, write = fragment_reader(form, form.operands[1], 1), fragment_writer(form, form.operands[0], 1)
    offer_permutation(form, order)
    return lambda group: write(group, read(group).take(order, unit_bytes))
