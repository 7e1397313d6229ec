"""What scalar code tells the vectorizer. Each hint is a comment in the IR, and changes nothing in scalar code."""

import enum
from collections.abc import Iterable

from nbgpu.native import U64, Value
from nbgpu.native.module import compute, emit


class LanePattern(enum.IntEnum):
    """The least regular offsets that vector code takes. Each allows those before it, and needs more code."""

    STRIDED = 0
    BROADCAST = 1  # All the same.
    SCATTERED = 2


def likely_stride(offset: U64, stride: int, worst: LanePattern) -> U64:
    """Returns an offset below 2^62, and hints that it grows by `stride` from lane to lane. A store aborts if not."""
    return U64.named(compute(f"add {offset.typed}, 0 ; stride {stride} {worst}"))


def uniform(value: U64) -> U64:
    """Returns a value, and aborts unless all lanes agree on it."""
    return U64.named(compute(f"add {value.typed}, 0 ; uniform"))


def scalar_only() -> None:
    """Aborts: what follows depends on the order in which lanes run."""
    emit("; scalar only")


def keep(words: Iterable[tuple[int, type[Value]]]) -> None:
    """Lists the words of the `Exclusive` parameter that may be read after the return which follows."""
    emit("; keep " + " ".join(f"{slot}:{kind.llvm}" for slot, kind in words))
