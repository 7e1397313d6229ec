"""A thread's registers, cached while straight-line code is being emitted."""

from collections.abc import Iterator
from typing import Any

from nbgpu.native import U64, Bool, Integer, Value, integer_type
from nbgpu.native.records import Exclusive
from nbgpu.ptx.syntax import Register
from nbgpu.simulator.analysis.routine import Routine
from nbgpu.simulator.codegen.table import Unknown, native_type, raw

Word = tuple[int, type[Integer]]  # Its slot, and the type that it holds.


class Registers:
    """Owns the values that have been loaded or computed since the last `flush`. A poison of None is zero."""

    def __init__(self, routine: Routine, file: Exclusive) -> None:
        self._routine, self._file = routine, file
        self._values: dict[str, Integer] = {}
        self._poisons: dict[str, U64 | None] = {}
        self._changed: dict[str, None] = {}

    def read(self, register: Register, kind: str) -> Any:
        held, wanted = self._types(register, kind)
        if register.name in self._routine.constants:
            self._values[register.name] = held(self._routine.constants[register.name])
        elif register.name not in self._values:
            low, *high = (self._file.read(*word) for word in self._words(register.name))
            self._values[register.name] = held(high[0]) << 64 | low if high else held(low)
        value = self._values[register.name]
        return ~value if register.negated else integer_type(wanted.bits)(value).view(wanted)

    def poison(self, register: Register) -> U64 | None:
        if register.name not in self._poisons:
            slot = self._routine.slots.poisons.get(register.name)
            self._poisons[register.name] = None if slot is None else self._file.read(slot, U64)
        return self._poisons[register.name]

    def trust(self, register: Register) -> None:
        """Its poison has been reported, so need not be looked at again."""
        self._poisons[register.name] = None

    def write(self, register: Register, kind: str, value: Value, poison: U64 | None) -> None:
        """A load or a conversion may write to a wider register than its type."""
        held, given = self._types(register, kind)
        self._values[register.name] = held(value.view(given) if kind[0] == "s" else raw(value))
        self._poisons[register.name], self._changed[register.name] = poison, None

    def flush(self, live: int) -> None:
        """Stores those of the changed registers that are `live`, and forgets all."""
        routine = self._routine
        for name in (name for name in self._changed if routine.liveness.contains(live, name)):
            value, poison = self._values[name], self._poisons[name]
            for index, (slot, kind) in enumerate(self._words(name)):
                self._file.write(slot, kind(value >> 64 if index else value))
            if name in routine.slots.poisons:
                self._file.write(routine.slots.poisons[name], U64(0) if poison is None else poison)
        self._values, self._poisons, self._changed = {}, {}, {}

    def words_of(self, live: int) -> Iterator[Word]:
        """Yields each word of the register file that holds some of the `live` registers, or their poison."""
        poisons = self._routine.slots.poisons
        for name in self._routine.liveness.names_in(live):
            yield from self._words(name)
            if name in poisons:
                yield poisons[name], U64

    def _words(self, name: str) -> list[Word]:
        slots, bits = self._routine.slots, native_type(self._routine.types[name]).bits
        if bits > 64:
            return [(slots.values[name], U64), (slots.values[name] + slots.spacing, U64)]
        return [(slots.values[name], integer_type(max(bits, 8)))]

    @staticmethod
    def _types(register: Register, kind: str) -> tuple[type[Integer], type[Any]]:
        held, other = integer_type(native_type(register.type).bits), native_type(kind)
        if held.bits < other.bits or (held is Bool) != (other is Bool):
            raise Unknown
        return held, other
