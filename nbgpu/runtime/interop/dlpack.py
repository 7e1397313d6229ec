"""Reads and makes DLPack capsules."""

import ctypes
import functools
import types
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from nbgpu.dtypes import DType
from nbgpu.native import U8, U16, U32, U64, Field, Indirect, Record

VERSION = (1, 0)
CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
SMALL_FLOATS = {
    np.dtype(ml_dtypes.bfloat16): 4,
    np.dtype(ml_dtypes.float8_e4m3fn): 10,
    np.dtype(ml_dtypes.float8_e5m2): 12,
}
READ_ONLY, IS_COPIED = 1, 2

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_Describe = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)


class DLTensor(Record):
    """An array's description. Its strides count elements, and their address may be zero for C order."""

    data = Field(U64)
    device_kind = Field(U32)
    device_number = Field(U32)
    rank = Field(U32)
    code = Field(U8)
    element_bits = Field(U8)
    lanes = Field(U16)
    shape = Indirect(U64)
    strides = Indirect(U64)
    byte_offset = Field(U64)


class _Header(ctypes.Structure):
    """What precedes the tensor in a versioned capsule."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


class _ExchangeTable(ctypes.Structure):
    """`DLPackExchangeAPI`."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("unused", ctypes.c_void_p * 4),
        ("describe", ctypes.c_void_p),
        ("find_stream", ctypes.c_void_p),
    )


class Exchange(NamedTuple):
    """The addresses of a type's C functions that fill in a `DLTensor`, and give a device's current stream."""

    describe: int
    find_stream: int
    device_kind: int


class ExchangedArray(NamedTuple):
    """What any of the exchange protocols says of an array."""

    address: int
    shape: tuple[int, ...]
    dtype: DType | None  # None for a type that NumPy cannot hold.
    strides_bytes: tuple[int, ...] | None
    is_read_only: bool = False
    is_copy: bool = False  # Its owner would never see a write.


def can_describe(dtype: DType) -> bool:
    return dtype in SMALL_FLOATS or (dtype.kind in CODES and dtype.type.__module__ == "numpy")


def read(capsule: Any) -> ExchangedArray:
    """The capsule stays unconsumed: it keeps the memory alive, and releases it when it goes."""
    tensor, header = _open(capsule)
    return _described(tensor, header.flags)


def exchange_for(tensor: Any) -> Exchange | None:
    """Returns the C functions of a PyTorch tensor's type, if it has any and they agree with Python about the tensor."""
    try:
        capsule = type(tensor).__dlpack_c_exchange_api__
        table = _ExchangeTable.from_address(_pointer_in(capsule, b"dlpack_exchange_api"))
        if table.major != VERSION[0] or not (table.describe and table.find_stream):
            return None
        _Describe(table.describe)(tensor, ctypes.addressof(found := DLTensor.struct()))
    except (AttributeError, ValueError, RuntimeError, BufferError):
        return None
    address, shape, _, strides_bytes, *_ = _described(found, 0)
    own_strides = tuple(step * tensor.element_size() for step in tensor.stride())
    agrees = (address, shape, strides_bytes or ()) == (tensor.data_ptr(), tensor.shape, own_strides)
    return Exchange(table.describe, table.find_stream, found.device_kind) if agrees else None


def make(owner: object, array: ExchangedArray, device: tuple[int, int], max_version: Any) -> Any:
    """Lets NumPy make the capsule, as if the memory were its own, and then corrects it.

    NumPy's deleter is in C, and knows to do nothing once the interpreter has gone. One in Python would crash there.
    """
    assert array.dtype is not None
    stand_in = f"<u{array.dtype.itemsize}" if array.dtype in SMALL_FLOATS else array.dtype.str
    interface = {"data": (array.address, False), "shape": array.shape, "typestr": stand_in, "version": 3}
    exporter = np.asarray(types.SimpleNamespace(owner=owner, __array_interface__=interface))
    capsule = exporter.__dlpack__() if max_version is None else exporter.__dlpack__(max_version=max_version)
    tensor, header = _open(capsule)
    tensor.device_kind, tensor.device_number = device
    tensor.code = SMALL_FLOATS.get(array.dtype, tensor.code)
    header.flags |= IS_COPIED * array.is_copy
    return capsule


def _described(tensor: Any, flags: int) -> ExchangedArray:
    numbers, bits = ctypes.c_int64 * tensor.rank, tensor.element_bits
    return ExchangedArray(
        tensor.data + tensor.byte_offset,
        tuple(numbers.from_address(tensor.shape)[:]),
        _numpy_type(tensor.code, bits) if tensor.lanes == 1 else None,
        tuple([step * bits // 8 for step in numbers.from_address(tensor.strides)[:]]) if tensor.strides else None,
        bool(flags & READ_ONLY),
        bool(flags & IS_COPIED),
    )


@functools.cache
def _numpy_type(code: int, bits: int) -> DType | None:
    letter = next((letter for letter, own in CODES.items() if own == code), None)
    if letter and bits % 8 == 0:
        return np.dtype(f"{letter}{bits // 8}")
    return next((dtype for dtype, own in SMALL_FLOATS.items() if own == code), None)


def _open(capsule: Any) -> tuple[Any, _Header]:
    name = _name_of(capsule)
    address = _pointer_in(capsule, name)
    if name == b"dltensor":
        return DLTensor.struct.from_address(address), _Header()
    if name != b"dltensor_versioned":
        raise BufferError(f"its DLPack capsule is called {name!r}, so it is used up or is not DLPack's")
    header = _Header.from_address(address)
    if header.major != VERSION[0]:  # The rest may be laid out differently.
        raise BufferError(f"it speaks DLPack {header.major}.{header.minor}, and nbgpu reads only version {VERSION[0]}")
    return DLTensor.struct.from_address(address + ctypes.sizeof(_Header)), header
