"""Reads a PyTorch tensor natively, through the table of C functions that DLPack lets a type offer.

That takes half as long as asking the tensor in Python. Each function here hands any tensor that is not quite plain
to the Python function that it stands in for.
"""

from collections.abc import Callable
from typing import Any

from nbgpu.native import (
    S32,
    U32,
    U64,
    Bool,
    Field,
    Function,
    Items,
    Record,
    Variable,
    count,
    cpython,
    function,
    load,
    ret,
    when,
)
from nbgpu.native.builtins import builtin
from nbgpu.native.cpython import ABSENT, Object
from nbgpu.native.records import scratch
from nbgpu.runtime.interop import dlpack
from nbgpu.runtime.interop.dlpack import DLTensor
from nbgpu.sizes import VECTOR_BYTES

LOWEST_ADDRESS = 1 << 32  # A tensor whose storage was freed has its offset for an address.
KIND_WORDS = 3  # The device, the type of the elements, and the stream.

DESCRIBE = Function("describe", [Object, U64], S32)
FIND_STREAM = Function("find_stream", [U32, U32, U64], S32)


def native_extractor(
    tensor: Any, in_python: Callable[[Any], Any], note_writes: Callable[[tuple[Any]], None] | None
) -> Callable[[Any], Any]:
    """Returns an `Extractor` for tensors of this one's type, on its kind of device."""
    return _reader(_extract, tensor, in_python, note_writes)


def native_layout_key(tensor: Any, in_python: Callable[[Any], object]) -> Callable[[Any], object]:
    return _reader(_layout_key, tensor, in_python, None)


def _reader(
    native: Function[Object], tensor: Any, in_python: Callable[[Any], Any], note_writes: Callable[..., None] | None
) -> Callable[[Any], Any]:
    if not (exchange := dlpack.exchange_for(tensor)):
        return in_python
    fields = {"in_python": in_python, "is_negated": type(tensor).is_neg, "note_writes": note_writes or ABSENT}
    return builtin(native, cpython.own(_Reader, **exchange._asdict(), **fields, exception=Exception))


class _Reader(Record):
    describe = Field(U64)
    find_stream = Field(U64)
    device_kind = Field(U32)
    in_python = Field(Object)
    is_negated = Field(Object)
    note_writes = Field(Object)
    exception = Field(Object)


@function
def _read(reader: _Reader, value: Object, tensor: DLTensor, stream: U64) -> Bool:
    """Says whether the tensor is plain: it has storage, and that holds its values as they are."""
    with when(DESCRIBE.call_at(reader.describe, value, tensor) != 0):
        ret(Bool(False))
    tensor.data += tensor.byte_offset
    is_real = (tensor.device_kind == reader.device_kind) & (tensor.data >= LOWEST_ADDRESS)
    with when(~is_real | (tensor.code == dlpack.CODES["c"]) | (tensor.lanes != 1) | (tensor.strides.address == 0)):
        ret(Bool(False))
    with when(FIND_STREAM.call_at(reader.find_stream, tensor.device_kind, tensor.device_number, stream) != 0):
        ret(Bool(False))
    return cpython.is_false(cpython.call_with(reader.is_negated, value))


@function
def _ask_python(reader: _Reader, value: Object) -> Object:
    with when(~cpython.clear_error_of(reader.exception)):
        ret(Object(0))
    return cpython.call_with(reader.in_python, value)


def _new_key(tensor: DLTensor, stream: U64, more_words: U64) -> tuple[Object, Items[U64]]:
    """Returns new bytes that start with the tensor's kind, and the words that follow that."""
    key = cpython.new_bytes(0, 8 * (more_words + KIND_WORDS))
    with when(~key.exists):
        ret(key)
    words = Items(U64, cpython.bytes_address(key))
    words[0] = U64(tensor.device_kind) << 32 | tensor.device_number
    words[1] = U64(tensor.code) << 8 | tensor.element_bits
    words[2] = load(U64, stream)
    return key, Items(U64, words.address + 8 * KIND_WORDS)


@function
def _extract(owned: Object, arguments: U64, argument_count: U64, keywords: Object) -> Object:
    reader, value = cpython.record_of(_Reader, owned), load(Object, arguments)
    tensor, stream = DLTensor(scratch(DLTensor.stride)), scratch(8)
    with when(~_read(reader, value, tensor, stream)):
        ret(_ask_python(reader, value))
    size = Variable(U64(1))
    for index in count(tensor.rank):
        axis = tensor.rank - 1 - index
        with when((tensor.shape[axis] != 1) & (tensor.strides[axis] != size.value)):
            ret(_ask_python(reader, value))
        size.value *= tensor.shape[axis]
    with when(reader.note_writes.exists):
        cpython.incref(value)
        tensors = cpython.tuple_of(value)
        with when(~tensors.exists):
            ret(tensors)
        result = cpython.call_with(reader.note_writes, tensors)
        cpython.decref(tensors)
        with when(~result.exists):
            ret(result)
        cpython.decref(result)
    kind, _ = _new_key(tensor, stream, U64(0))
    return cpython.tuple_of(kind, cpython.new_int(tensor.data), cpython.new_int(size.value * tensor.element_bits // 8))


@function
def _layout_key(owned: Object, arguments: U64, argument_count: U64, keywords: Object) -> Object:
    reader, value = cpython.record_of(_Reader, owned), load(Object, arguments)
    tensor, stream = DLTensor(scratch(DLTensor.stride)), scratch(8)
    with when(~_read(reader, value, tensor, stream)):
        ret(_ask_python(reader, value))
    key, words = _new_key(tensor, stream, 2 * U64(tensor.rank) + 1)
    words[0] = tensor.data % VECTOR_BYTES
    for axis in count(tensor.rank):
        words[2 * axis + 1], words[2 * axis + 2] = tensor.shape[axis], tensor.strides[axis]
    return key
