"""One case of an exercise: its buffers, its launches, and what must come of them."""

import dataclasses
from collections import Counter
from typing import Any

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.exercises.comparing import first_difference
from nbgpu.measure.profiling.entry import study
from nbgpu.measure.profiling.report import Counts, Detail
from nbgpu.runtime.buffer import DeviceBuffer
from nbgpu.runtime.context import context
from nbgpu.runtime.kernel import Kernel
from nbgpu.simulator.memory.heap import Allocation
from nbgpu.sizes import ceil_div

MEASURES = [field.name for field in dataclasses.fields(Counts)]


class NotYet(Exception):
    """The student's kernel gave a wrong result."""


def blocks_for(count: int, per_block: int) -> int:
    """Returns how many blocks cover `count` things. A grid cannot be empty, so it is at least one."""
    return max(1, ceil_div(count, per_block))


class Trial:
    """One case of an exercise. It owns the buffers that it makes, and knows their names for the verdict.

    While a trial lasts, this thread's `context()` is the exercise's simulator.
    """

    def __init__(self, kernel: Kernel, has_fractions: bool = False) -> None:
        self.kernel = kernel
        self._has_fractions = has_fractions
        self.random = np.random.RandomState(0)  # Unlike a `Generator`, it gives the same numbers in every NumPy.
        self.shortfalls: list[str] = []  # These count only once every answer is right.
        self.comparisons = 0
        self.budget: dict[str, int] = {}
        self._spent: dict[str, Counter[int]] = {}
        self._names: dict[int, tuple[DeviceBuffer, str]] = {}
        self._inputs: list[tuple[DeviceBuffer, Array]] = []

    def numbers(self, shape: Any, dtype: Any = np.float32, low: int = 1, high: int = 10) -> Array:
        """Returns whole numbers from `low` up to `high`. Small ones add up exactly, in any order.

        In one case of each exercise, floats are quarters of these: as exact, but spoiled by a stray `int`.
        """
        whole = self.random.randint(low, high, shape, np.int64)
        return (whole / 4 if self._has_fractions and np.dtype(dtype).kind == "f" else whole).astype(dtype)

    def input(self, name: str, values: Array) -> DeviceBuffer:
        """Returns a buffer that the kernel must leave as it is."""
        buffer = self.in_out(name, values)
        self._inputs.append((buffer, buffer.to_numpy()))
        return buffer

    def in_out(self, name: str, values: Array) -> DeviceBuffer:
        """Returns a buffer that starts with these values, and that the kernel may change."""
        return self._named(name, context().to_device(values))

    def output(self, name: str, shape: Any, dtype: Any = np.float32) -> DeviceBuffer:
        """Returns an uninitialized buffer."""
        return self._named(name, context().enqueue_create_buffer(shape, dtype))

    def variable(self, name: str) -> DeviceBuffer:
        """Returns one of the student's `__device__` or `__constant__` variables."""
        return self._named(name, self.kernel.module.variable(name))

    def launch(self, *args: Any, kernel: Kernel | str | None = None, **options: Any) -> None:
        """Launches the student's kernel. `kernel` picks an instance of it, or names another in the same cell."""
        chosen = self.kernel.module[kernel] if isinstance(kernel, str) else kernel or self.kernel
        if self.budget:
            for number, line in study(chosen, args, options, Detail.COUNTS).lines.items():
                for measure in self.budget:
                    self._spent[measure][number] += getattr(line, measure)
        chosen(*args, **options)

    def expect(self, buffer: DeviceBuffer, expected: Any, *, rtol: float = 0, atol: float = 0) -> None:
        """The buffer must hold these values, or begin with them if it is longer. NaN equals NaN."""
        self.comparisons += 1
        if id(buffer) not in self._names:
            raise TypeError("expect needs a buffer from this trial's input, in_out, output or variable")
        name = self._names[id(buffer)][1]
        if difference := first_difference(name, buffer.to_numpy(), _written(buffer), expected, rtol, atol):
            raise NotYet(difference)

    def verify(self, is_right: Any, otherwise: str) -> None:
        """For a result that `expect` cannot describe, such as one in no particular order."""
        self.comparisons += 1
        if not is_right:
            raise NotYet(otherwise)

    def limit(self, **budget: int) -> None:
        """Sets a budget for the launches that follow, together, in the measures of `profile`'s lines."""
        if unknown := budget.keys() - set(MEASURES):
            raise TypeError(f"limit has no measure {min(unknown)!r}. Choose from {', '.join(MEASURES)}.")
        self.budget = budget
        self._spent = {measure: Counter() for measure in budget}

    def require(self, is_met: Any, otherwise: str) -> None:
        """Asks for more than right answers, such as that `kernel.ptx` has some instruction."""
        if not is_met:
            self.shortfalls.append(otherwise)

    def finish(self) -> None:
        for buffer, before in self._inputs:
            name = self._names[id(buffer)][1]
            if difference := first_difference(name, buffer.to_numpy(), _written(buffer), before):
                raise NotYet(f"the kernel changed its input: {difference}")
        for measure, lines in self._spent.items():
            if lines.total() > self.budget[measure]:
                ((worst, share),) = lines.most_common(1)
                self.shortfalls.append(
                    f"{measure} is {lines.total():,}, and the budget is {self.budget[measure]:,}. "
                    f"Line {worst} accounts for {share:,}"
                )

    def _named(self, name: str, buffer: DeviceBuffer) -> DeviceBuffer:
        self._names[id(buffer)] = (buffer, name)  # Holding the buffer keeps its id from being used again.
        return buffer


def _written(buffer: DeviceBuffer) -> Array:
    """Says which elements hold a value. No filler could tell: a kernel may copy it, add to it, or store the same."""
    memory = buffer.memory
    assert isinstance(memory, Allocation)
    return ~memory.unwritten().reshape(*buffer.shape, buffer.dtype.itemsize)
