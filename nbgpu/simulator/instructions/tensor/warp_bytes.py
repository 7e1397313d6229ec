"""Values that are spread over the registers of a warp's 32 lanes, and the rows of memory that they come from."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.ptx.syntax import Operand
from nbgpu.simulator.codegen import array_poison
from nbgpu.simulator.codegen.form import Form, numpy_type
from nbgpu.simulator.codegen.table import Unknown, flatten
from nbgpu.simulator.engine.group import Accesses, Group
from nbgpu.sizes import WARP_SIZE, WORD_BYTES


class WarpBytes(NamedTuple):
    """The bytes that each warp holds, lane by lane: a row for each warp."""

    data: Array
    bad: Array | None  # The poison of each byte.

    @staticmethod
    def of(values: Array, poison: Array | None, rows_per_warp: int) -> "WarpBytes":
        """Each poison covers an equal share of its row's bytes."""
        data = values.reshape(len(values) // rows_per_warp, -1).view(np.uint8)
        if poison is None:
            return WarpBytes(data, None)
        return WarpBytes(data, array_poison.to_bytes(poison, data.size // poison.size).reshape(data.shape))

    def poison(self, size_bytes: int) -> Array | None:
        """Returns the poison of each value of this size."""
        if self.bad is None or not self.bad.any():
            return None
        return array_poison.of_bytes(self.bad.reshape(-1, size_bytes))

    def take(self, order: Array, unit_bytes: int) -> "WarpBytes":
        """Returns the units at the places in `order`."""
        data = self.data.view(f"u{unit_bytes}").take(order, axis=-1).view(np.uint8)
        if self.bad is None:
            return WarpBytes(data, None)
        return WarpBytes(data, self.bad.take((order[:, None] * unit_bytes + np.arange(unit_bytes)).ravel(), axis=-1))


def fragment_reader(form: Form, operand: Operand, count: int, kind: str = "b32") -> Callable[[Group], WarpBytes]:
    """The operand is a list of `count` registers."""
    read = form.table_reader(_registers(operand, count), kind)
    return lambda group: WarpBytes.of(*read(group), WARP_SIZE)


def fragment_writer(form: Form, operand: Operand, count: int, kind: str = "b32") -> Callable[[Group, WarpBytes], None]:
    write, dtype = form.table_writer(_registers(operand, count), kind), numpy_type(kind)
    return lambda group, held: write(group, held.data.view(dtype), held.poison(dtype.itemsize))


def _registers(operand: Operand, count: int) -> list[Operand]:
    if len(items := flatten([operand])) != count:
        raise Unknown
    return items


def first_lanes(group: Group, count: int) -> Array | slice:
    """Picks the lanes that each give the address of a row, or of a piece of one."""
    return slice(None) if count == WARP_SIZE else np.arange(group.count) % WARP_SIZE < count


def read_rows(rows: Accesses, count: int) -> WarpBytes:
    return WarpBytes.of(*rows.read(), count)


def write_rows(rows: Accesses, held: WarpBytes) -> None:
    rows.write(held.data, held.poison(WORD_BYTES))
