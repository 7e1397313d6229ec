"""A helper's instruction: turns its operands into functions that read and write a group's values."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbgpu.dtypes import Array, DType
from nbgpu.native import Function
from nbgpu.ptx.syntax import SINK, Address, Immediate, Operand, Register, Symbol
from nbgpu.ptx.variables import immediate_bits
from nbgpu.simulator.addresses import SHARED_BASE
from nbgpu.simulator.analysis.linking import LinkedKernel, Location
from nbgpu.simulator.codegen.symbols import address_form, address_of
from nbgpu.simulator.codegen.table import Unknown, native_type
from nbgpu.simulator.engine import register_file
from nbgpu.simulator.engine.group import Group
from nbgpu.simulator.engine.register_file import ColumnList
from nbgpu.simulator.state.instrumentation import Instrumentation
from nbgpu.simulator.state.poison import ALL_BYTES

Reader = Callable[[Group], Array]
Run = Callable[[Group], None]
Tagged = tuple[Array, Array | None]  # Values, and any poison.


def numpy_type(kind: str) -> DType:
    return np.dtype(native_type(kind).ctype)


class Form:
    """One instruction, as its helper sees it while being built. It makes the readers and writers of the operands."""

    def __init__(self, kernel: LinkedKernel, location: Location, plugins: Sequence[Instrumentation]) -> None:
        self.plugins = plugins
        self.kernel, self.routine, self.instruction = kernel, location.routine, location.instruction
        self.operands, self.opcode = self.instruction.operands, self.instruction.decoded
        # A helper may offer a `FAST_PATH`, with its plan and whatever that points to.
        self.fast_path: tuple[Function[Any], Any, object] | None = None

    def table_reader(self, operands: Sequence[Operand], kind: str) -> Callable[[Group], Tagged]:
        """Returns a function that gives a row for each thread, and a column for each operand."""
        dtype, slots = numpy_type(kind), self.routine.slots
        names = [self._register(item, kind) if isinstance(item, Register) else "" for item in operands]
        tainted = [column for column, name in enumerate(names) if name in slots.poisons]
        poison_slots = [slots.poisons[names[column]] for column in tainted]
        values = ColumnList([slots.values.get(name, 0) for name in names], poison_slots)
        poisons = ColumnList(poison_slots)
        others = [(at, self._constant_reader(item, kind)) for at, item in enumerate(operands) if not names[at]]
        negated = [column for column, item in enumerate(operands) if isinstance(item, Register) and item.negated]

        def read(group: Group) -> Tagged:
            table, poison = np.empty((group.count, len(names)), dtype), None
            if any(names) and group.move_registers(register_file.gather, values, table):
                poison, found = (np.zeros((group.count, width), np.int64) for width in (len(names), len(tainted)))
                group.move_registers(register_file.gather, poisons, found)
                poison[:, tainted] = found
            for column, read_other in others:
                table[:, column] = read_other(group)
            if negated:
                table[:, negated] ^= True
            return table, poison

        return read

    def columns_of(self, operands: Sequence[Operand], kind: str) -> ColumnList:
        names, slots = [self._register(item, kind) for item in operands], self.routine.slots
        poisons = [slots.poisons[name] for name in names if name in slots.poisons]
        return ColumnList([slots.values[name] for name in names], poisons)

    def table_writer(self, operands: Sequence[Operand], kind: str) -> Callable[[Group, Array, Array | None], None]:
        columns = [column for column, item in enumerate(operands) if item != SINK]
        values = self.columns_of([operands[column] for column in columns], kind)
        poisons = ColumnList(values.poisons)
        chosen = slice(None) if len(columns) == len(operands) else columns

        def write(group: Group, table: Array, poison: Array | None) -> None:
            for own, items in ((values, table), (poisons, poison)):
                if own.length and items is not None:
                    rows = np.ascontiguousarray(items.reshape(group.count, -1)[:, chosen])
                    group.move_registers(register_file.scatter, own, rows)

        return write

    def reader(self, operand: Operand, kind: str, use: str) -> Reader:
        """Returns a reader that reports an uninitialized value. `use` says what the value would have decided."""
        read, used_bytes = self.table_reader([operand], kind), ~ALL_BYTES | (1 << numpy_type(kind).itemsize) - 1

        def read_initialized(group: Group) -> Array:
            values, poison = read(group)
            group.demand(None if poison is None else poison[:, 0] & used_bytes, use)
            return values[:, 0]

        return read_initialized

    def narrow_reader(self, operand: Address) -> Reader:
        """Reads an address of 32 bits, whose sum with its offset wraps."""
        read = self.reader(operand.base or Immediate(0), "u32", "goes into an address")
        offset = operand.offset % (1 << 32)
        return lambda group: read(group) + np.uint32(offset)

    def address_reader(self, operand: Address, space: str) -> Reader:
        """Returns a function that gives each thread's generic address."""
        base = operand.base or Immediate(0)
        is_shared, is_narrow = address_form(self.kernel, base, space)
        if is_narrow:
            read_narrow = self.narrow_reader(operand)
            return lambda group: read_narrow(group).view(np.int32).astype(np.int64) + SHARED_BASE * is_shared
        read = self.reader(base, "s64", "goes into an address")
        return lambda group: read(group) + operand.offset

    def _register(self, operand: Operand, kind: str) -> str:
        if not isinstance(operand, Register) or native_type(operand.type).bits < native_type(kind).bits:
            raise Unknown
        return operand.name

    def _constant_reader(self, operand: Operand, kind: str) -> Callable[[Group], object]:
        dtype = numpy_type(kind)
        if isinstance(operand, Immediate):
            number = np.array(immediate_bits(operand, kind) % (1 << 64), np.uint64).astype(f"u{dtype.itemsize}")
            return lambda group: number != 0 if kind == "pred" else number.view(dtype)
        if not isinstance(operand, Symbol) or operand.name.startswith("%"):
            raise Unknown

        def read(group: Group) -> Array:
            workspace = group.machine.workspace
            frames = lambda: workspace.threads["frame"][group.threads].astype(np.int64)  # noqa: E731
            address = address_of(self.kernel, self.routine, operand.name, frames, workspace.symbols.item)
            return np.asarray(address + operand.offset).astype(dtype)

        return read
