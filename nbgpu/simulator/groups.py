"""Threads that run together, and their registers.

A group keeps the registers that it uses to itself, cut down to its own lanes, so that a step costs by the size of the
group. They go back to the batch's register file only when the group splits or merges.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.simulator.lanes import Lanes, union
from nbgpu.simulator.poison import CLEAN
from nbgpu.simulator.types import bits

if TYPE_CHECKING:
    from nbgpu.simulator.batch import Batch
    from nbgpu.simulator.frames import Frame


class RegisterFile:
    """Values of the whole batch, by register number."""

    def __init__(self) -> None:
        self.arrays: dict[int, Array] = {}
        self._unshared: set[int] = set()  # The others may be another register's too, and must not change in place.

    def read(self, register: int, lanes: Lanes) -> Array | None:
        array = self.arrays.get(register)
        if array is None:
            return None
        value = lanes.gather(array)
        if value is array:
            self._unshared.discard(register)
        return value

    def write(self, register: int, lanes: Lanes, value: Array) -> None:
        if lanes.is_everyone:
            self.arrays[register] = value
            self._unshared.discard(register)
            return
        array, value = self.arrays.get(register), bits(value)
        shape = lanes.room_for(array, value)
        if array is None:
            array = np.zeros(shape, value.dtype)
        elif register not in self._unshared or array.shape != shape:
            array = np.array(np.broadcast_to(bits(array), shape), order="C")
        self.arrays[register] = array
        self._unshared.add(register)
        lanes.scatter(array, value)

    def keep_only(self, live: int) -> None:
        self.arrays = {register: array for register, array in self.arrays.items() if live >> register & 1}


class Registers(dict[int, Array]):
    """Fetches a register from the file when it is first read. Arrays here are never changed in place."""

    __slots__ = ("fetched", "frame", "lanes", "poison")

    def __init__(self, lanes: Lanes, frame: "Frame") -> None:
        self.lanes, self.frame = lanes, frame
        self.fetched: dict[int, Array] = {}
        self.poison: dict[int, Array] = {}  # Only of registers that have some.

    def __missing__(self, register: int) -> Array:
        value = self.frame.values.read(register, self.lanes)
        value = self[register] = self.fetched[register] = self.frame.routine.zero(register) if value is None else value
        poison = self.frame.poison.read(register, self.lanes)
        if poison is not None and poison.any():
            self.poison[register] = poison.view(np.int64)
        return value


class Group:
    __slots__ = ("batch", "frame", "lanes", "pc", "registers")

    def __init__(self, batch: "Batch", frame: "Frame", lanes: Lanes, pc: int) -> None:
        self.batch, self.frame, self.lanes, self.pc = batch, frame, lanes, pc
        self.registers = Registers(lanes, frame)

    @property
    def key(self) -> tuple[int, ...]:
        """Groups with equal keys are at the same place. The lowest key runs first."""
        return (*self.frame.path, self.pc)

    def save(self, kept: dict[int, Array] | None = None) -> None:
        """Moves the registers that are still needed to the file, except for those that the caller has `kept`."""
        registers, frame, lanes = self.registers, self.frame, self.lanes
        live = frame.routine.steps[self.pc].live
        if lanes.is_everyone:
            frame.values.keep_only(live)
            frame.poison.keep_only(live)
        for register, value in registers.items():
            if not live >> register & 1 or (kept and register in kept):
                continue
            if value is not registers.fetched.get(register):
                frame.values.write(register, lanes, value)
            if register in registers.poison or register in frame.poison.arrays:
                frame.poison.write(register, lanes, registers.poison.get(register, CLEAN))
        self.registers = Registers(lanes, frame)

    def divide(self, parts: Sequence[Lanes]) -> list["Group"]:
        kept = self._uniform()
        self.save(kept)
        return [self._successor(lanes, kept) for lanes in parts]

    def split(self, mask: Array) -> tuple["Group | None", "Group | None"]:
        """Returns the lanes where `mask` holds, and the rest."""
        count = np.count_nonzero(mask)
        if count in (0, mask.size):
            return (self, None) if count else (None, self)
        chosen, rest = self.divide([self.lanes.select(mask)[0], self.lanes.select(~mask)[0]])
        return chosen, rest

    def by_value(self, value: Array) -> list[tuple[int, "Group"]]:
        """Returns each value that some lane holds, with those lanes."""
        distinct = np.unique(value).tolist() if value.size > 1 else [value.item()]
        if len(distinct) == 1:
            return [(distinct[0], self)]
        return list(zip(distinct, self.divide([self.lanes.select(value == item)[0] for item in distinct])))

    def _uniform(self) -> dict[int, Array]:
        """A loop's counter is cheap to carry along, and would become a whole table in the file."""
        registers, live = self.registers, self.frame.routine.steps[self.pc].live
        return {
            register: value
            for register, value in registers.items()
            if value.size == 1
            and live >> register & 1
            and value is not registers.fetched.get(register)
            and register not in registers.poison
        }

    def _successor(self, lanes: Lanes, kept: dict[int, Array]) -> "Group":
        group = Group(self.batch, self.frame, lanes, self.pc)
        group.registers.update(kept)
        return group


def merge(groups: Sequence[Group]) -> Group:
    """The groups must be at the same place."""
    if len(groups) == 1:
        return groups[0]
    kept = groups[0]._uniform()
    for group in groups[1:]:
        if kept:
            theirs = group._uniform()
            kept = {
                register: value
                for register, value in kept.items()
                if register in theirs and (theirs[register] is value or theirs[register].tobytes() == value.tobytes())
            }
    for group in groups:
        group.save(kept)
    return groups[0]._successor(union([group.lanes for group in groups]), kept)
