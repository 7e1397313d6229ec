"""Which lane holds which element of a matrix, for the warp-level tensor cores."""

import functools
from typing import NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.simulator.codegen import array_poison
from nbgpu.simulator.instructions.tensor import elements
from nbgpu.simulator.instructions.tensor.warp_bytes import WarpBytes
from nbgpu.sizes import WARP_SIZE


class FragmentLayout(NamedTuple):
    """The map between a warp's registers and the elements of its matrices."""

    kind: str
    bits: int  # For each element.
    shape: tuple[int, int, int]  # The number of matrices in the warp, their rows, and their columns.
    places: Array  # For each element that the warp holds, lane by lane: where it is in the matrices, read row by row.
    holders: Array  # For each element of the matrices: the first that stands for it.

    @property
    def registers(self) -> tuple[int, str]:
        """The number and type of each lane's registers."""
        size = max(self.bits, 32)
        return len(self.places) // WARP_SIZE * self.bits // size, f"b{size}"

    def codes(self, held: WarpBytes) -> Array:
        return self._arrange(elements.split(held.data, self.bits))

    def poison(self, held: WarpBytes) -> Array | None:
        if held.bad is None:
            return None
        if self.bits < 8:
            return self._arrange(np.repeat(held.bad, 8 // self.bits, axis=-1))
        return self._arrange(array_poison.any_of(held.bad.reshape(len(held.bad), -1, self.bits // 8)))

    def distribute(self, codes: Array, bad: Array | None) -> WarpBytes:
        """Hands the elements of matrices to their lanes."""
        data = codes.reshape(len(codes), -1).take(self.places, axis=-1).view(np.uint8)
        if bad is None:
            return WarpBytes(data, None)
        bad = np.broadcast_to(bad, (len(bad), *self.shape)).reshape(len(bad), -1)
        return WarpBytes(data, np.repeat(bad.take(self.places, axis=-1), self.bits // 8, axis=-1))

    def _arrange(self, held: Array) -> Array:
        return held.take(self.holders, axis=-1).reshape(len(held), *self.shape)


def _layout(
    kind: str, bits: int, shape: tuple[int, int, int], row: Array, column: Array, matrix: Array | int = 0
) -> FragmentLayout:
    places = ((matrix * shape[1] + row) * shape[2] + column).ravel()
    return FragmentLayout(kind, bits, shape, places, np.unique(places, return_index=True)[1])


def _tiles(rows: int, columns: int, run: int, down_first: bool) -> tuple[Array, Array]:
    """Each register is a tile of 8 rows, in each of which four lanes hold `run` elements apiece."""
    lane, tile, index = np.indices((WARP_SIZE, rows * columns // (WARP_SIZE * run), run))
    across, down = np.divmod(tile, rows // 8) if down_first else np.divmod(tile, columns // (4 * run))[::-1]
    return 8 * down + lane // 4, (4 * across + lane % 4) * run + index


@functools.cache
def mma_layout(operand: str, rows: int, columns: int, kind: str, bits: int) -> FragmentLayout:
    """`operand` is a, b or c."""
    run = 2 if operand == "c" else max(32 // bits, 1)
    row, column = _tiles(columns, rows, run, True)[::-1] if operand == "b" else _tiles(rows, columns, run, True)
    return _layout(kind, bits, (1, rows, columns), row, column)


@functools.cache
def quarter_layout(operand: str, order: str, kind: str) -> FragmentLayout:
    """The oldest shape, m8n8k4 on halves, in which each eight lanes have a product of their own."""
    lane, index = np.indices((WARP_SIZE, 8 if operand == "c" else 4))
    matrix, upper = lane // 4 % 4, lane // 16 * 4
    if operand == "c" and kind == "f32":
        return _layout(kind, 32, (4, 8, 8), (lane & 1) + (index & 2) + upper, (index & 5) + (lane & 2), matrix)
    if operand == "c":
        return _layout(kind, 16, (4, 8, 8), lane % 4 + upper, index, matrix)
    outer, depth = (lane % 4 + upper, index) if (operand == "a") == (order == "row") else (index + upper, lane % 4)
    if operand == "a":
        return _layout(kind, 16, (4, 8, 4), outer, depth, matrix)
    return _layout(kind, 16, (4, 4, 8), depth, outer, matrix)


@functools.cache
def wmma_layout(operand: str, shape: tuple[int, int, int], kind: str) -> FragmentLayout:
    """PTX leaves these unspecified. They are Hopper's: a fragment is several of `mma`'s, one after another."""
    (m, n, k), bits = shape, elements.BITS[kind]
    rows, columns = {"a": (m, k), "b": (k, n), "c": (m, n)}[operand]
    if m < n:  # It is done as the transpose of the tall shape.
        tall = wmma_layout({"a": "b", "b": "a", "c": "c"}[operand], (n, m, k), kind)
        column, row = np.divmod(tall.places, rows)
        return _layout(kind, bits, (1, rows, columns), row, column)
    height, breadth = (k, 8) if operand == "b" else (min(m, 16), k if operand == "a" else 8)
    row, column = np.divmod(mma_layout(operand, height, breadth, kind, bits).places.reshape(WARP_SIZE, 1, -1), breadth)
    top, left = np.divmod(np.arange(rows * columns // (height * breadth))[:, None], columns // breadth)
    # Halves always fill eight registers, with copies if need be.
    copies = 16 * WARP_SIZE // (rows * columns) if kind == "f16" and operand != "c" else 1
    row, column = (np.tile(item, (1, copies, 1)) for item in (row + top * height, column + left * breadth))
    return _layout(kind, bits, (1, rows, columns), row, column)
