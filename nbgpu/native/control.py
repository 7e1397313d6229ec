"""Branches, loops and variables."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Generic

from nbgpu.native.module import UNLIKELY, compute, current_body, emit, new_label, place, terminate
from nbgpu.native.values import U32, Bool, Integer, Kind, Value


class Variable(Generic[Kind]):
    """A value that can change."""

    def __init__(self, initial: Kind | type[Kind]) -> None:
        self._kind: type[Kind] = initial if isinstance(initial, type) else type(initial)
        self._name = current_body().fresh("%a")
        current_body().allocas.append(f"{self._name} = alloca {self._kind.llvm}")
        if isinstance(initial, Value):
            self.value = initial

    @property
    def value(self) -> Kind:
        return self._kind.named(compute(f"load {self._kind.llvm}, {self._kind.llvm}* {self._name}"))

    @value.setter
    def value(self, value: Value | float) -> None:
        emit(f"store {self._kind(value).typed}, {self._kind.llvm}* {self._name}")

    def pinned(self) -> Kind:
        """Reads it in a way that the compiler can neither move nor see through."""
        return self._kind.named(compute(f"load volatile {self._kind.llvm}, {self._kind.llvm}* {self._name}"))

    def pin(self, value: Kind) -> None:
        emit(f"store volatile {value.typed}, {self._kind.llvm}* {self._name}")


def jump(label: str) -> None:
    terminate(f"br label %{label}")


def jump_if(condition: Bool, label: str, *, unlikely: bool = False) -> None:
    following = new_label()
    terminate(f"br {condition.typed}, label %{label}, label %{following}{f', {UNLIKELY}' * unlikely}", following)


def switch(value: Integer, labels: Sequence[str]) -> None:
    """The value must be the index of a label."""
    cases = " ".join(f"{value.llvm} {number}, label %{label}" for number, label in enumerate(labels))
    terminate(f"switch {value.typed}, label %{(never := new_label())} [{cases}]", never)
    terminate("unreachable")


def ret(value: Value | None = None) -> None:
    terminate("ret void" if value is None else f"ret {value.typed}")


@contextlib.contextmanager
def when(condition: Bool, *, unlikely: bool = False) -> Iterator[None]:
    """A native `if`."""
    taken, skipped, end = new_label(), new_label(), new_label()
    terminate(f"br {condition.typed}, label %{taken}, label %{skipped}{f', {UNLIKELY}' * unlikely}", taken)
    yield
    terminate(f"br label %{end}", skipped)
    place(end)


@contextlib.contextmanager
def otherwise() -> Iterator[None]:
    """A native `else`. It must follow a `when` at once."""
    ending = current_body().lines.pop()
    yield
    emit(ending)


class LoopLabels:
    """The labels of a `loop`: `leave` is `break`, and `repeat_if` is `continue`."""

    def __init__(self) -> None:
        self.head, self.end = new_label(), new_label()

    def leave(self) -> None:
        jump(self.end)

    def leave_if(self, condition: Bool) -> None:
        jump_if(condition, self.end)

    def repeat_if(self, condition: Bool) -> None:
        jump_if(condition, self.head)


@contextlib.contextmanager
def loop() -> Iterator[LoopLabels]:
    """Repeats until it is left."""
    labels = LoopLabels()
    place(labels.head)
    yield labels
    terminate(f"br label %{labels.head}", labels.end)


def count(stop: Any, start: Integer | int = 0) -> Iterator[Any]:
    """Python goes through a `for` over this once, and native code once for each number."""
    number = Variable(U32(start) if isinstance(stop, int) else type(stop)(start))
    with loop() as numbers:
        current = number.value
        numbers.leave_if(current >= stop)
        yield current
        number.value = current + 1


def unrolled(stop: Any) -> Iterator[Any]:
    """As `count`, for a multiple of eight, and a body so short that counting would be half its time."""
    for eighth in count(stop // 8):
        yield from (eighth * 8 + index for index in range(8))


def set_bits(mask: U32) -> Iterator[U32]:
    """As `count`, for the place of each bit that is set, from the lowest."""
    left = Variable(mask)
    with loop() as bits:
        current = left.value
        bits.leave_if(current == 0)
        left.value = current & current - 1
        yield current.trailing_zeros()
