"""The quickest ways to read an array's facts, by its Python type, for launches that are like an earlier one.

They explain nothing: for an array that is in any way unusual they raise, and the general path takes over.
"""

import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from nbgpu.backend import DEFAULT_STREAM, Backend, Stream
from nbgpu.dtypes import DLPACK_CUDA
from nbgpu.runtime.interop.exchange import LOWEST_ADDRESS, native_extractor, native_layout_key
from nbgpu.sizes import VECTOR_BYTES

# Returns an array's kind, its address and its size in bytes. Arrays of one kind suit the same parameters, and go
# on the same stream.
Extractor = Callable[[Any], tuple[object, Any, Any]]
# For a parameter that takes strides: the kind, the address, the size of an element, the shape, and strides in elements.
StridedExtractor = Callable[[Any], tuple[object, int, int, tuple[int, ...], tuple[int, ...] | None]]

CONTIGUOUS_AND_WRITABLE = 0x401  # Among NumPy's flags.

TO_READ: dict[type, Extractor] = {
    types.NoneType: lambda _: (None, 0, 0),
    int: lambda address: (int, address, 0),
    np.uint64: lambda address: (int, int(address), 0),
    np.ndarray: lambda array: ((array.dtype, array.flags.num & CONTIGUOUS_AND_WRITABLE), 0, array.nbytes),
}
TO_WRITE = dict(TO_READ)
STRIDED_TO_READ: dict[type, StridedExtractor] = {}
STRIDED_TO_WRITE: dict[type, StridedExtractor] = {}
# These take strided arrays too.
ADDRESS_TO_READ: dict[type, Callable[[Any], int]] = {types.NoneType: lambda _: 0}
ADDRESS_TO_WRITE = dict(ADDRESS_TO_READ)
LAYOUT_KEYS: dict[type, Callable[[Any], object]] = {}  # Type, shape, strides, alignment, device and stream.


class Bounds(int):
    """The size that lies behind a pointer into the middle of an array. It also knows how much lies before."""

    before_bytes: int

    @staticmethod
    def of(size_bytes: int, before_bytes: int) -> "Bounds":
        bounds = Bounds(size_bytes)
        bounds.before_bytes = before_bytes
        return bounds


def add_own(kind: type) -> None:
    """`kind` is a class of `DeviceArray`."""
    TO_READ[kind] = TO_WRITE[kind] = operator.attrgetter("layout.kind", "pointer", "layout.nbytes")
    ADDRESS_TO_READ[kind] = ADDRESS_TO_WRITE[kind] = operator.attrgetter("pointer")
    LAYOUT_KEYS[kind] = operator.attrgetter("layout.kind", "layout.shape", "misalignment")

    def extract_strided(buffer: Any) -> tuple[object, int, int, tuple[int, ...], None]:
        _, shape, dtype, _, own_kind = buffer.layout
        return own_kind, buffer.pointer, dtype.itemsize, shape, None

    STRIDED_TO_READ[kind] = STRIDED_TO_WRITE[kind] = extract_strided


@functools.cache
def torch_stream_getter(torch: Any) -> Callable[[int], Stream]:
    """The public way to the current stream makes an object, and costs as much as a launch."""
    return getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)


def torch_stream_probe(backend: Backend) -> Callable[[], object] | None:
    """Returns the quickest function that gives a false result only if PyTorch's current stream is the default one.

    Once PyTorch has used a GPU, that result is the stream itself. None means that the device has no such streams.
    """
    if backend.dlpack_device[0] != DLPACK_CUDA:
        return None
    torch = sys.modules.get("torch")
    is_initialized = getattr(getattr(torch, "cuda", None), "is_initialized", None)  # It may be half imported.
    if is_initialized and is_initialized():
        return functools.partial(torch_stream_getter(torch), backend.dlpack_device[1])
    return is_initialized or functools.partial(sys.modules.__contains__, "torch")


def captured_by_torch(backend: Backend) -> Stream:
    """Returns PyTorch's current stream if it is being captured, and else the default one."""
    probe = torch_stream_probe(backend)
    stream = probe and probe()
    return stream if type(stream) is int and backend.is_capturing(stream) else DEFAULT_STREAM


def _version_incrementer(torch: Any) -> Callable[[tuple[Any]], None]:
    """The public function wraps a private one, and more than doubles its cost."""
    try:
        torch._C._increment_version(())
    except (AttributeError, TypeError, RuntimeError):  # In older versions it takes one tensor.
        return lambda tensors: torch.autograd.graph.increment_version(*tensors)
    return torch._C._increment_version


def add_torch(torch: Any, example: Any) -> None:
    """Adds the extractors for the type of a tensor that is on a GPU."""
    if (kind := type(example)) in TO_READ:
        return
    current_stream, note_writes = torch_stream_getter(torch), _version_incrementer(torch)
    complex_types = {torch.complex32, torch.complex64, torch.complex128}

    def extractor(is_written: bool) -> Extractor:
        """A closure is quicker to call than a `partial`."""

        def extract(tensor: Any) -> tuple[object, int, int]:
            address, index, dtype = tensor.data_ptr(), tensor.get_device(), tensor.dtype
            if (address < LOWEST_ADDRESS and tensor.nbytes) or not tensor.is_contiguous() or tensor.is_neg():
                raise LookupError
            if dtype in complex_types and tensor.is_conj():
                raise LookupError
            if is_written:
                note_writes((tensor,))
            return (dtype, index, current_stream(index)), address, tensor.nbytes

        return extract

    def extract_strided(is_written: bool, tensor: Any) -> tuple[object, int, int, Any, Any]:
        address, index, dtype = tensor.data_ptr(), tensor.get_device(), tensor.dtype
        if address < LOWEST_ADDRESS or tensor.is_neg() or (dtype in complex_types and tensor.is_conj()):
            raise LookupError
        if is_written:
            note_writes((tensor,))
        return (dtype, index, current_stream(index)), address, dtype.itemsize, tensor.shape, tensor.stride()

    def address_to_write(tensor: Any) -> int:
        note_writes((tensor,))
        return tensor.data_ptr()

    def layout_key(tensor: Any) -> object:
        address, index, dtype = tensor.data_ptr(), tensor.get_device(), tensor.dtype
        if address < LOWEST_ADDRESS or index < 0 or tensor.is_neg() or (dtype in complex_types and tensor.is_conj()):
            raise LookupError
        return dtype, tensor.shape, tensor.stride(), address % VECTOR_BYTES, index, current_stream(index)

    STRIDED_TO_READ[kind] = functools.partial(extract_strided, False)
    STRIDED_TO_WRITE[kind] = functools.partial(extract_strided, True)
    LAYOUT_KEYS[kind] = native_layout_key(example, layout_key)
    ADDRESS_TO_READ[kind], ADDRESS_TO_WRITE[kind] = kind.data_ptr, address_to_write
    TO_WRITE[kind] = native_extractor(example, extractor(is_written=True), note_writes)
    TO_READ[kind] = native_extractor(example, extractor(is_written=False), None)


def add_cupy(cupy: Any, kind: type) -> None:
    if kind in TO_READ:
        return
    current_stream = cupy.cuda.get_current_stream

    def extract(array: Any) -> tuple[object, int, int]:
        memory = array.data
        if not array.flags.c_contiguous:
            raise LookupError
        return (array.dtype, memory.device_id, current_stream(memory.device_id).ptr), memory.ptr, array.nbytes

    def extract_strided(array: Any) -> tuple[object, int, int, Any, Any]:
        memory, dtype = array.data, array.dtype
        kind = dtype, memory.device_id, current_stream(memory.device_id).ptr
        return kind, memory.ptr, dtype.itemsize, array.shape, _in_elements(array.strides, dtype.itemsize)

    def layout_key(array: Any) -> object:
        address, index = array.data.ptr, array.data.device_id
        return array.dtype, array.shape, array.strides, address % VECTOR_BYTES, index, current_stream(index).ptr

    TO_READ[kind] = TO_WRITE[kind] = extract
    STRIDED_TO_READ[kind] = STRIDED_TO_WRITE[kind] = extract_strided
    ADDRESS_TO_READ[kind] = ADDRESS_TO_WRITE[kind] = operator.attrgetter("data.ptr")
    LAYOUT_KEYS[kind] = layout_key


@functools.lru_cache(maxsize=1024)
def _in_elements(strides_bytes: tuple[int, ...], element_bytes: int) -> tuple[int, ...]:
    if any(step % element_bytes for step in strides_bytes):
        raise LookupError
    return tuple(step // element_bytes for step in strides_bytes)
