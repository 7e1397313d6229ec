"""The simulator's own form of a tensor map, and where the units of a box lie."""

from typing import NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.ptx.tensor_maps import UNIT_BYTES, Tiling
from nbgpu.sizes import ceil_div

MARKER = 0x70616D74
# The 128 bytes are opaque to kernels, so the layout is ours. The names and codes are those of `tensormap.replace`.
FORMAT = np.dtype(
    [
        ("global_address", "i8"),
        ("global_stride", "i8", 4),
        *((name, "u4", 5) for name in ("global_dim", "box_dim", "element_stride")),
        *((name, "u4") for name in ("rank", "elemtype", "interleave_layout", "swizzle_mode", "swizzle_atomicity")),
        *((name, "u4") for name in ("fill_mode", "marker")),
    ]
)
ELEMENTS = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32.ftz", "f64", "bf16")
ELEMENT_BYTES = np.array([1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2])
SWIZZLES = (0, 32, 64, 128)
ATOMS = (16, 32, 0, 64)  # The third also swaps halves of units, which is not simulated.


def encode(tiling: Tiling, address: int) -> bytes:
    record, rank = np.zeros((), FORMAT), len(tiling.shape)
    record["global_address"], record["rank"], record["marker"] = address, rank - 1, MARKER
    record["global_stride"][: rank - 1], record["global_dim"][:rank] = tiling.strides_bytes, tiling.shape
    record["box_dim"][:rank], record["element_stride"][:rank] = tiling.box, tiling.element_strides
    record["elemtype"], record["fill_mode"] = ELEMENTS.index(tiling.element), tiling.fills_nan
    record["swizzle_mode"] = SWIZZLES.index(tiling.swizzle)
    record["swizzle_atomicity"] = ATOMS.index(tiling.swizzle_atom)
    return record.tobytes()


class Boxes(NamedTuple):
    """A row for each box, and a column for each unit of 16 bytes."""

    exists: Array  # Boxes may differ in size.
    tensor: Array  # Its address in global memory.
    inside_bytes: Array  # How many of its first bytes lie within the tensor.
    tile: Array  # Its address in shared memory.


def lay_out(maps: Array, coordinates: list[Array], tiles: Array) -> Boxes:
    """Takes each box's map, the coordinates of its corner and its address in shared memory."""
    if (maps.view(np.uint8).reshape(len(maps), -1) == maps[:1].view(np.uint8)).all():
        maps = maps[:1]  # Then what depends on the map alone is worked out once.
    sizes, box, steps = (maps[name].astype(np.int64)[..., None] for name in ("global_dim", "box_dim", "element_stride"))
    element_bytes, swizzle = ELEMENT_BYTES[maps["elemtype"], None], np.take(SWIZZLES, maps["swizzle_mode"])[:, None]
    row_bytes, counts = box[:, 0] * element_bytes, ceil_div(box, np.maximum(steps, 1))[:, 1 : len(coordinates)]
    totals = row_bytes * counts.prod(axis=1)
    offsets = np.arange(0, totals.max(), UNIT_BYTES)
    row, column = np.divmod(offsets, row_bytes)
    # A row that is narrower than the swizzle still takes up its whole width.
    tile = tiles[:, None] + row * np.maximum(row_bytes, swizzle) + column
    atom = np.take(ATOMS, maps["swizzle_atomicity"])[:, None]
    tile ^= (tile >> 7) * atom & np.maximum(swizzle - atom, 0)
    column = column + coordinates[0][:, None] * element_bytes
    inside_bytes = np.clip(sizes[:, 0] * element_bytes - column, 0, UNIT_BYTES) * (column >= 0)
    tensor, exists = maps["global_address"][:, None] + column, offsets < totals
    for axis, corner in enumerate(coordinates[1:], 1):
        row, index = np.divmod(row, counts[:, axis - 1])
        index = corner[:, None] + index * steps[:, axis]
        inside_bytes *= (index >= 0) & (index < sizes[:, axis])
        tensor += index * maps["global_stride"][:, axis - 1, None]
    return Boxes(np.broadcast_to(exists, tile.shape), tensor, inside_bytes * exists, tile)
