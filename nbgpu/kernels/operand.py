"""Gets an array to a library kernel, and its result back in the same manner."""

import functools
import math
from typing import Any

import numpy as np

from nbgpu import dtypes
from nbgpu.backend import DEFAULT_STREAM
from nbgpu.errors import ArgumentError
from nbgpu.runtime import copies
from nbgpu.runtime.buffer import DeviceBuffer
from nbgpu.runtime.context import DeviceContext, context

WIDEST_BYTES = 16

_context_on = functools.cache(DeviceContext)


class Operand:
    def __init__(self, value: Any) -> None:
        array, loans = copies.take(value, "array")
        if isinstance(array, np.ndarray) and np.ma.is_masked(array):
            raise ArgumentError("the array has masked elements, which a kernel would count\n  Pass `.filled(value)`.")
        self.is_on_host = not isinstance(array, DeviceBuffer)
        self._array = copies.host_array(array) if self.is_on_host else array
        self._value, self.device = value, context()
        if not self.is_on_host and array._backend is not self.device._backend:
            self.device = _context_on(array._backend.spec)
        self.stream = next((loan.stream() for loan in loans if loan.stream and not loan.is_on_trust), DEFAULT_STREAM)
        self.shape: tuple[int, ...] = self._array.shape
        self.size: int = self._array.size
        self.dtype = dtypes.native(self._array.dtype)

    def argument(self, device: DeviceContext) -> Any:
        """Another library's array goes as it came, so that the launch keeps its place in that library's stream."""
        return device.to_device(self._array) if self.is_on_host else self._value

    def width(self, *lengths: int) -> int:
        """Returns how many elements one access can take, along rows of these lengths."""
        size_bytes = self.dtype.itemsize
        address = self._array.address if isinstance(self._array, DeviceBuffer) else 0
        return max(math.gcd(WIDEST_BYTES, address, *(length * size_bytes for length in lengths)) // size_bytes, 1)

    def result(self, buffer: DeviceBuffer) -> Any:
        return buffer.to_numpy()[()] if self.is_on_host else buffer
