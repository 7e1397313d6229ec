"""What scalar code tells the vectorizer. Each hint is a comment in the IR, and changes nothing in scalar code."""

import enum
from collections.abc import Iterable

from nbgpu.native import U64, Bool, Value
from nbgpu.native.module import compute, emit


class LanePattern(enum.IntEnum):
    """The least regular offsets that vector code takes. Each allows those before it, and needs more code."""

    STRIDED = 0
    BROADCAST = 1  # All the same.
    SCATTERED = 2


def _comment(name: str, *operands: U64 | int) -> str:
    return f"; {name} " + ", ".join(U64(operand).typed for operand in operands)


def likely_stride(offset: U64, width: int, limit: U64, worst: LanePattern) -> U64:
    """Returns an access's offset, and hints that it grows evenly from lane to lane. A store aborts if not.

    Vector code also aborts if a lane `is_outside` the limit, for which it need test only the first and the last.
    """
    return U64.named(compute(f"add {offset.typed}, 0 {_comment('stride', offset, width, limit, worst)}"))


def known_false(condition: Bool) -> Bool:
    """Returns a condition that vector code has already ruled out."""
    return Bool.named(compute(f"or {condition.typed}, 0 {_comment('false')}"))


def uniform(value: U64, shift: int = 0) -> U64:
    """Returns `value >> shift`, and aborts unless all lanes agree on that."""
    return U64.named(compute(f"lshr {value.typed}, {shift} {_comment('uniform', value, shift)}"))


def streaming(address: U64) -> None:
    """Later warps will probably access what follows, and masked loads are not prefetched."""
    emit(_comment("streaming", address))


def scalar_only() -> None:
    """Aborts: what follows depends on the order in which lanes run."""
    emit("; scalar only")


def about_to_miss(address: U64) -> None:
    """Aborts too, but first prefetches each lane's address. Scalar code would wait for their cache misses in turn."""
    emit(_comment("miss", address))


def keep(words: Iterable[tuple[int, type[Value]]]) -> None:
    """Lists the words of the `Exclusive` parameter that may be read after the return which follows."""
    emit("; keep " + " ".join(f"{slot}:{kind.llvm}" for slot, kind in words))
