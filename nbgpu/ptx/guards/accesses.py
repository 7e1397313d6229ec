"""Finds the memory that each instruction reads or writes."""

from typing import NamedTuple

from nbgpu.ptx.matrices import PIECE_BYTES, StoredMatrix, matrix_rows
from nbgpu.ptx.syntax import Address, Immediate, Instruction, Operand, Register, Vector, registers_in
from nbgpu.sizes import WARP_SIZE

ORDINARY = ("ld", "st", "atom", "red")
BARRIER_BYTES = 8


class MatrixPieces(NamedTuple):
    """Up to 32 pieces of a `wmma` matrix that begins at the address: one for each lane."""

    matrix: StoredMatrix
    first_piece: int
    stride: Operand


class MemoryOperand(NamedTuple):
    """The bytes that an instruction reads or writes through one address."""

    address: Address
    space: str  # Empty for a generic address.
    verb: str
    width: int
    element_bytes: int
    needed: range  # The compiler may load more of a vector than the code asks for.
    unless_zero: Operand | None = None  # A copy of no bytes reads nothing.
    lanes: int = WARP_SIZE  # Only so many of a warp's lanes take part.
    pieces: MatrixPieces | None = None
    to_end: str = ""  # Code that moves the address from the start of a run to its last piece.


def memory_operands(instruction: Instruction, used: set[str]) -> list[MemoryOperand]:
    """`used` has the registers that anything reads. Bulk copies are left to `bulk`, but for their mbarriers."""
    opcode, operands = instruction.decoded, instruction.operands
    addresses = [operand for operand in operands if isinstance(operand, Address)]

    def whole(address: Address, width: int, element_bytes: int) -> MemoryOperand:
        return MemoryOperand(address, opcode.space, opcode.verb, width, element_bytes, range(width))

    match opcode.name, addresses:
        case name, [address] if name in ORDINARY:
            size, kept = opcode.element_bytes, list(range(opcode.vector))
            if name == "ld" and isinstance(results := operands[0], Vector):
                kept = [place for place, item in enumerate(results.items) if used & {*registers_in(item)}] or kept
            return [whole(address, opcode.width, size)._replace(needed=range(kept[0] * size, (kept[-1] + 1) * size))]
        case "st.async" | "red.async", [address, *barriers]:
            return [whole(address, opcode.width, opcode.element_bytes), *map(_signal, barriers)]
        case "cp.async.bulk" | "cp.async.bulk.tensor" | "cp.reduce.async.bulk", [_, _, barrier]:
            return [_signal(barrier)]
        case "ldmatrix" | "stmatrix", [address]:
            row = whole(address, PIECE_BYTES, 2 if "b16" in opcode.types else 1)
            return [row._replace(lanes=matrix_rows(instruction.opcode))]
        case "wmma.load" | "wmma.store", [address]:
            matrix = StoredMatrix.of(instruction.opcode)
            stride = operands[2] if operands[2:] else Immediate(matrix.line_length)
            piece = whole(address, matrix.piece_bytes, matrix.element_bytes)._replace(lanes=matrix.lanes)
            return [piece._replace(pieces=MatrixPieces(matrix, first, stride)) for first in matrix.first_pieces]
        case name, [address] if "mbarrier." in name:
            return [whole(address, BARRIER_BYTES, BARRIER_BYTES)]
        case "cp.async", [destination, source] if isinstance(size_operand := operands[2], Immediate):
            width = int(size_operand.value)
            limit = operands[3] if len(operands) > 3 + ("L2::cache_hint" in opcode.modifiers) else size_operand
            count = int(limit.value) if isinstance(limit, Immediate) else 1
            unless_zero = limit if isinstance(limit, Register) else None
            reading = MemoryOperand(source, "global", "reads", width, 4, range(count), unless_zero)
            return [whole(destination, width, 4), *[reading] * bool(count)]
    return []


def _signal(barrier: Address) -> MemoryOperand:
    return MemoryOperand(barrier, "shared", "updates", BARRIER_BYTES, BARRIER_BYTES, range(BARRIER_BYTES))
