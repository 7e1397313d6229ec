"""What the warp-level matrix instructions touch in memory, and which lane reads or writes each piece."""

import re
from typing import NamedTuple, TypeVar

from nbgpu.dtypes import Array
from nbgpu.ptx.opcode import type_bytes
from nbgpu.sizes import WARP_SIZE

PIECE_BYTES = 16
NARROW_BITS = {"s4": 4, "u4": 4, "b1": 1}
WHOLE_WARP_FAMILIES = ("ldmatrix", "stmatrix", "movmatrix", "mma", "wmma")
Number = TypeVar("Number", int, Array)


def shape_of(opcode: str) -> tuple[int, int, int]:
    """Returns M, N and K."""
    m, n, k = map(int, re.findall(r"m(\d+)n(\d+)k(\d+)", opcode)[0])
    return m, n, k


def matrix_rows(opcode: str) -> int:
    """Returns how many lanes give `ldmatrix` or `stmatrix` the address of a row."""
    matrices = re.search(r"\.x(\d)", opcode)
    return int(matrices[1] if matrices else 1) * (16 if ".m16n16" in opcode else 8)


class StoredMatrix(NamedTuple):
    """The matrix of a `wmma.load` or `wmma.store`. Its lines are its rows, or its columns if it is column-major.

    Lines are cut into pieces, which the lanes take in turn: down eight lines and then across, as `ldmatrix` would.
    """

    operand: str  # a, b or c.
    kind: str
    bits: int
    is_row_major: bool
    lines: int
    line_length: int

    @classmethod
    def of(cls, opcode: str) -> "StoredMatrix":
        words, (m, n, k) = opcode.split("."), shape_of(opcode)
        operand = "a" if "a" in words else "b" if "b" in words else "c"
        kind = [word for word in words if word in NARROW_BITS or type_bytes(word)][-1]
        sizes = {"a": (m, k), "b": (k, n), "c": (m, n)}[operand][:: 1 if "row" in words else -1]
        return cls(operand, kind, NARROW_BITS.get(kind) or 8 * (type_bytes(kind) or 0), "row" in words, *sizes)

    @property
    def element_bytes(self) -> int:
        return max(self.bits // 8, 1)

    @property
    def piece_bytes(self) -> int:
        return min(self.line_length * self.bits // 8, PIECE_BYTES)

    @property
    def across(self) -> int:
        """The pieces in a line."""
        return self.line_length * self.bits // 8 // self.piece_bytes

    @property
    def band(self) -> int:
        return min(self.lines, 8)

    @property
    def lanes(self) -> int:
        return min(self.lines * self.across, WARP_SIZE)

    @property
    def first_pieces(self) -> range:
        """A warp takes 32 pieces at a time. These are the first of each such round."""
        return range(0, self.lines * self.across, WARP_SIZE)

    def place(self, piece: Number) -> tuple[Number, Number]:
        """Returns a piece's line, and its first byte in that."""
        line = piece // (self.band * self.across) * self.band + piece % self.band
        return line, piece // self.band % self.across * self.piece_bytes
