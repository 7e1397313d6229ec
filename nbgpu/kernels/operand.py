"""What a plan knows of an array: its layout, and nothing of its contents."""

import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple, Self

import ml_dtypes
import numpy as np

from nbgpu.dtypes import DType
from nbgpu.errors import ArgumentError
from nbgpu.sizes import VECTOR_BYTES

HALF, BFLOAT, FLOAT, DOUBLE = FLOATS = tuple(map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)))
REALS = (float, numbers.Real)  # `float` comes first, since `isinstance` is slow with `numbers.Real`.


class Operand(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements.
    dtype: DType
    alignment_bytes: int = VECTOR_BYTES  # Of its address, up to the widest.
    copy: "Copy | None" = None  # Where this is not the caller's array, but must be made from it.

    @classmethod
    def dense(cls, shape: tuple[int, ...], dtype: DType) -> Self:
        """Describes a new buffer."""
        return cls(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.strides, self.dense(self.shape, self.dtype).strides)
        return not self.size or all(size == 1 or stride == own for size, stride, own in steps)

    def width(self, *counts: int) -> int:
        """Returns the most elements that one access can take, at places that these numbers of elements lie apart."""
        size_bytes = self.dtype.itemsize
        return max(math.gcd(self.alignment_bytes, *(count * size_bytes for count in counts)) // size_bytes, 1)

    @property
    def has_aligned_rows(self) -> bool:
        """Whether each row is contiguous and starts on a 16-byte boundary, as TMA needs."""
        steps = [stride for size, stride in zip(self.shape[:-1], self.strides) if size > 1]
        is_dense = self.shape[-1] == 1 or self.strides[-1] == 1
        return is_dense and self.width(*steps) * self.dtype.itemsize == VECTOR_BYTES

    def view(self, shape: Sequence[int], strides: Sequence[int]) -> Self:
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def transposed(self) -> Self:
        """Swaps the last two axes, if it has two."""
        shape, strides = self.shape, self.strides
        return self.view(shape[:-2] + shape[:-3:-1], strides[:-2] + strides[:-3:-1])

    def broadcast(self, shape: Sequence[int]) -> Self:
        """An axis of one element, or one that it lacks, gets a stride of 0."""
        strides = [stride * (size > 1) for size, stride in zip(self.shape, self.strides)]
        return self.view(shape, [0] * (len(shape) - len(strides)) + strides)


class Copy(NamedTuple):
    source: Operand
    shape: tuple[int, ...]  # Its rows may be longer than the source's.
    dtype: DType


def require_floats(name: str, dtype: DType, wanted: str = "floats") -> None:
    if dtype not in FLOATS:
        raise ArgumentError(f"{name} needs {wanted} (float16, bfloat16, float32 or float64), but got {dtype}")
