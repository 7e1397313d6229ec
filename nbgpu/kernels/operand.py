"""Gets an array to a library kernel, and its result back in the same manner."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Any

import numpy as np

from nbgpu import dtypes
from nbgpu.compiler.options import Options
from nbgpu.compiler.source import Source
from nbgpu.errors import ArgumentError
from nbgpu.runtime import copies
from nbgpu.runtime.buffer import DeviceBuffer
from nbgpu.runtime.context import DeviceContext, context
from nbgpu.runtime.kernel import Kernel
from nbgpu.runtime.module import Module, compile_source

WIDEST_BYTES = 16


@functools.cache
def _module(file: str) -> Module:
    source = Source.read(Path(__file__).with_name(file))
    return compile_source(dataclasses.replace(source, sees_cells=False), Options())


@functools.cache
def instance(file: str, name: str, *arguments: Any) -> Kernel:
    return _module(file)[name][arguments]


def launch(device: DeviceContext, kernel: Kernel, *arguments: Any, blocks: Any, threads: int, **options: Any) -> None:
    check = "always" if device.check == "always" else "never"  # The shapes are ours, and need no watching.
    kernel._launch_for(device)(*arguments, grid_dim=blocks, block_dim=threads, check=check, **options)


def blank(device: DeviceContext, shape: tuple[int, ...], dtype: dtypes.DType) -> DeviceBuffer:
    """Like `enqueue_create_buffer`, but quicker, since the shape and the type are known to be good."""
    backend = device._backend
    return DeviceBuffer(backend, backend.allocate(math.prod(shape) * dtype.itemsize), shape, dtype)


def ceiling(count: int, size: int) -> int:
    return -(-count // size)


_context_on = functools.cache(DeviceContext)


class Operand:
    def __init__(self, value: Any) -> None:
        array, _ = copies.take(value, "array")
        if isinstance(array, np.ndarray) and np.ma.is_masked(array):
            raise ArgumentError("the array has masked elements, which a kernel would count\n  Pass `.filled(value)`.")
        self.is_on_host = not isinstance(array, DeviceBuffer)
        self._array = copies.host_array(array) if self.is_on_host else array
        self._value, self.device = value, context()
        if not self.is_on_host and array._backend is not self.device._backend:
            self.device = _context_on(array._backend.spec)
        self.shape: tuple[int, ...] = self._array.shape
        self.size: int = self._array.size
        self.dtype = dtypes.native(self._array.dtype)

    @functools.cached_property
    def argument(self) -> Any:
        """Another library's array goes as it came, so that the launch keeps its place in that library's stream."""
        return self.device.to_device(self._array) if self.is_on_host else self._value

    def width(self, *lengths: int) -> int:
        """Returns how many elements one access can take, along rows of these lengths."""
        size_bytes = self.dtype.itemsize
        address = self._array.address if isinstance(self._array, DeviceBuffer) else 0
        return max(math.gcd(WIDEST_BYTES, address, *(length * size_bytes for length in lengths)) // size_bytes, 1)

    def result(self, buffer: DeviceBuffer) -> Any:
        return buffer.to_numpy()[()] if self.is_on_host else buffer
