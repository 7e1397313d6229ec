"""Reads and makes DLPack capsules."""

import ctypes
import types
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from nbgpu.dtypes import DType

CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
SMALL_FLOATS = {
    np.dtype(ml_dtypes.bfloat16): 4,
    np.dtype(ml_dtypes.float8_e4m3fn): 10,
    np.dtype(ml_dtypes.float8_e5m2): 12,
}
VERSIONED_HEADER_BYTES, FLAGS_OFFSET, READ_ONLY = 32, 24, 1

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_kind", ctypes.c_int32),
        ("device_number", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Layout(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: DType | None  # None for a type that NumPy cannot hold.
    strides_bytes: tuple[int, ...] | None
    is_read_only: bool


def can_describe(dtype: DType) -> bool:
    return dtype in SMALL_FLOATS or (dtype.kind in CODES and dtype.type.__module__ == "numpy")


def read(capsule: Any) -> Layout:
    """The capsule stays unconsumed: it keeps the memory alive, and releases it when it goes."""
    tensor, flags = _open(capsule)
    dtype = next((item for item, code in SMALL_FLOATS.items() if code == tensor.code), None)
    kind = next((letter for letter, code in CODES.items() if code == tensor.code), None)
    if kind and tensor.lanes == 1 and tensor.bits % 8 == 0:
        dtype = np.dtype(f"{kind}{tensor.bits // 8}")
    strides = tuple(step * tensor.bits // 8 for step in tensor.strides[: tensor.rank]) if tensor.strides else None
    return Layout(
        tensor.data + tensor.byte_offset, tuple(tensor.shape[: tensor.rank]), dtype, strides, bool(flags & READ_ONLY)
    )


def make(
    owner: object, address: int, shape: tuple[int, ...], dtype: DType, device: tuple[int, int], max_version: Any
) -> Any:
    """Lets NumPy make the capsule, as if the memory were its own, and then corrects it.

    NumPy's deleter is in C, and knows to do nothing once the interpreter has gone. One in Python would crash there.
    """
    stand_in = f"<u{dtype.itemsize}" if dtype in SMALL_FLOATS else dtype.str
    interface = {"data": (address, False), "shape": shape, "typestr": stand_in, "version": 3}
    array = np.asarray(types.SimpleNamespace(owner=owner, __array_interface__=interface))
    capsule = array.__dlpack__() if max_version is None else array.__dlpack__(max_version=max_version)
    tensor, _ = _open(capsule)
    tensor.device_kind, tensor.device_number = device
    tensor.code = SMALL_FLOATS.get(dtype, tensor.code)
    return capsule


def _open(capsule: Any) -> tuple[_Tensor, int]:
    name = _name_of(capsule)
    address = _pointer_in(capsule, name)
    if name != b"dltensor_versioned":
        return _Tensor.from_address(address), 0
    return _Tensor.from_address(address + VERSIONED_HEADER_BYTES), ctypes.c_uint64.from_address(
        address + FLAGS_OFFSET
    ).value
