"""The type and layout of any library's array."""

import types
from typing import Any, NamedTuple

import numpy as np

from nbgpu.dtypes import DType
from nbgpu.errors import ArgumentError
from nbgpu.runtime.interop import frameworks
from nbgpu.runtime.scalars import Mismatch
from nbgpu.runtime.strides import is_dense, reach

NOT_ARRAYS = (int, float, complex, str, tuple, type(None), np.generic)


class ArrayArgument(NamedTuple):
    value: Any
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements.
    address: int
    is_on_host: bool
    stream: int = 0
    read_as: Any = None  # The kernel's own type for the elements, if that is not `dtype`.

    @property
    def is_contiguous(self) -> bool:
        return is_dense(self.shape, self.strides)

    def memory(self) -> Any:
        """Returns a flat array from its first element to its last, for a kernel that applies the strides itself."""
        if self.is_contiguous:
            return self.value
        if min(self.strides) < 0:
            raise ArgumentError("an array with a negative stride cannot be passed\n  Pass a copy.")
        _, count = reach(self.shape, self.strides)
        if isinstance(self.value, np.ndarray):
            as_bits = self.value.view(f"V{self.dtype.itemsize}")  # `as_strided` cannot describe such as bfloat16.
            return np.lib.stride_tricks.as_strided(as_bits, (count,), (self.dtype.itemsize,)).view(self.dtype)
        if hasattr(self.value, "as_strided"):  # PyTorch.
            return self.value.as_strided((count,), (1,))
        flat = {"shape": (count,), "strides": None, "version": 3, "stream": self.stream or None}
        interface = self.value.__cuda_array_interface__ | flat
        return types.SimpleNamespace(__cuda_array_interface__=interface, owner=self.value)


def as_array(kernel: str, name: str, value: Any) -> ArrayArgument | None:
    """Returns None for what is not an array."""
    if isinstance(value, NOT_ARRAYS):
        return None
    try:
        if not isinstance(value, np.ndarray) and (facts := frameworks.facts_of(value)):
            return ArrayArgument(value, facts.dtype, facts.shape, facts.strides, facts.address, False, facts.stream)
        host = loan.array if (loan := frameworks.borrow(value)) else value
    except Mismatch as mismatch:
        raise ArgumentError(f"{kernel}: `{name}` {mismatch}") from None
    if not isinstance(host, np.ndarray):
        return None
    if any(step % host.itemsize for step in host.strides):
        raise ArgumentError(f"{kernel}: `{name}` has strides that are not whole elements\n  Pass a copy.")
    strides = tuple(step // host.itemsize for step in host.strides)
    return ArrayArgument(value, host.dtype, host.shape, strides, host.ctypes.data, True)
