"""Borrows the arrays of PyTorch, CuPy, JAX and other libraries."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbgpu import dtypes
from nbgpu.backend import DEFAULT_STREAM, Backend, Queue, Stream
from nbgpu.dtypes import DLPACK_CPU, DLPACK_CUDA, DType
from nbgpu.runtime.device_array import DeviceArray, StridedArray
from nbgpu.runtime.devices import gpu_holding, open_backend
from nbgpu.runtime.host_arrays import array_at
from nbgpu.runtime.interop import dlpack, extractors
from nbgpu.runtime.interop.dlpack import ExchangedArray
from nbgpu.runtime.interop.stream_order import LEGACY_STREAM, Loan
from nbgpu.runtime.scalars import Mismatch
from nbgpu.runtime.strides import c_strides, is_dense, reach

DLPACK_PINNED = 3


class Export(NamedTuple):
    """Another library's array, as that library describes it."""

    description: ExchangedArray
    owner: object
    backend: Backend | None  # None for the host.
    cure: str  # How to make it contiguous.
    stream: Callable[[], Stream] | None = None
    note_write: Callable[[], None] | None = None
    is_unordered: bool = False


class ArrayFacts(NamedTuple):
    """The layout and the place of any library's device array."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements.
    dtype: DType
    address: int
    backend: Backend
    stream: Stream  # The one that a launch with it goes on.


def borrow(value: Any, *, strided: bool = False, strided_on_host: bool = True) -> Loan | None:
    """Returns None for what is not another library's array. A `strided` device array comes as its flat span."""
    if (export := _export(value)) is None:
        return None
    (address, shape, dtype, strides_bytes, is_read_only, is_copy), backend = export.description, export.backend
    assert dtype is not None
    is_contiguous = not strides_bytes or is_dense(shape, strides_bytes, dtype.itemsize)
    if not (is_contiguous or (strided_on_host if backend is None else strided)):
        raise Mismatch(f"is {'a device' if backend else 'an'} array that is not contiguous", export.cure)
    if backend is None:
        host = array_at(address, shape, dtype, strides_bytes, export.owner, is_read_only) if all(shape) else None
        return Loan(np.empty(shape, dtype) if host is None else host, None, export.note_write, is_read_only or is_copy)
    start, extent = 0, shape
    if not is_contiguous:
        strides = tuple(step // dtype.itemsize for step in strides_bytes or ())
        if any(step % dtype.itemsize for step in strides_bytes or ()):
            raise Mismatch("has strides that are not whole elements", export.cure)
        start, count = reach(shape, strides)
        extent = (count,)
    memory = backend.borrow(address - start * dtype.itemsize, math.prod(extent) * dtype.itemsize, export.owner)
    array = DeviceArray(backend, memory, extent, dtype)
    as_strided = None if is_contiguous else StridedArray(array, start, shape, strides)
    return Loan(array, export.stream, export.note_write, is_read_only or is_copy, export.is_unordered, as_strided)


def facts_of(value: Any) -> ArrayFacts | None:
    """Describes any library's device array, strided or not. Returns None for anything else."""
    if isinstance(value, DeviceArray):
        return ArrayFacts(value.shape, c_strides(value.shape), value.dtype, value.address, value.backend, 0)
    if (export := _export(value)) is None or export.backend is None:
        return None
    address, shape, dtype, strides_bytes, *_ = export.description
    assert dtype is not None and export.stream is not None
    strides = tuple(step // dtype.itemsize for step in strides_bytes) if strides_bytes else c_strides(shape)
    stream = DEFAULT_STREAM if export.is_unordered else export.stream()
    return ArrayFacts(shape, strides, dtype, address, export.backend, stream)


def current_streams(backend: Backend) -> list[Stream]:
    """Returns the streams that the loaded libraries are working on."""
    torch, cupy, number = sys.modules.get("torch"), sys.modules.get("cupy"), backend.dlpack_device[1]
    streams = [torch.cuda.current_stream(number).cuda_stream] if torch and torch.cuda.is_initialized() else []
    return [*streams, *([cupy.cuda.get_current_stream(number).ptr] if cupy else [])]


def _export(value: Any) -> Export | None:
    if isinstance(value, (DeviceArray, np.ndarray, np.generic)):
        return None
    try:
        if _is_from(value, "torch", "Tensor"):
            export = _from_torch(sys.modules["torch"], value)
        elif _is_from(value, "cupy", "ndarray"):
            export = _from_cupy(sys.modules["cupy"], value)
        elif hasattr(value, "__dlpack_device__"):
            export = _from_dlpack(value)
        elif hasattr(value, "__cuda_array_interface__"):
            export = _from_interface(value)
        else:
            return None
    except (BufferError, RuntimeError, TypeError, KeyError, ValueError) as error:
        raise Mismatch(f"cannot be taken from its library: {error}") from None
    if export.description.dtype is None:
        raise Mismatch("has a type of element that kernels cannot take")
    return export


def _is_from(value: Any, library: str, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))


@functools.cache
def _gpu(number: int) -> Backend:
    return open_backend(f"cuda:{number}")[0]


def _from_torch(torch: Any, tensor: Any) -> Export:
    if tensor.is_conj() or tensor.is_neg():
        raise Mismatch(
            "is a lazily conjugated or negated view, whose memory holds other values",
            "Pass `.resolve_conj().resolve_neg()`.",
        )
    if tensor.layout != torch.strided or tensor.is_nested or not (tensor.is_cuda or tensor.is_cpu):
        raise Mismatch(f"needs a dense tensor on the CPU or a GPU, but got a {tensor.layout} one on {tensor.device}")
    _require_storage(torch, tensor)
    element_bytes = tensor.element_size()
    strides = tuple([step * element_bytes for step in tensor.stride()])
    array = ExchangedArray(tensor.data_ptr(), tuple(tensor.shape), _numpy_type(tensor.dtype), strides)
    cure = "Pass `.contiguous()`. A gradient often needs it."
    # Autograd must learn of a write, or it would use a saved tensor's new values without a word.
    note_write = functools.partial(torch.autograd.graph.increment_version, tensor)
    if not tensor.is_cuda:
        return Export(array, tensor, None, cure, note_write=note_write)
    index, current_stream = tensor.get_device(), extractors.torch_stream_getter(torch)
    extractors.add_torch(torch, tensor)
    return Export(array, tensor, _gpu(index), cure, functools.partial(current_stream, index), note_write)


@functools.cache
def _numpy_type(torch_type: Any) -> DType | None:
    kind = dtypes.from_torch(torch_type)
    return None if kind is torch_type else np.dtype(kind)


def _require_storage(torch: Any, tensor: Any) -> None:
    if hasattr(tensor, "to_local"):
        raise Mismatch("is a distributed tensor, which has no memory of its own", "Pass `.to_local()`.")
    try:
        storage = tensor.untyped_storage()
        is_real = storage.device.type != "meta" and (storage.data_ptr() or not storage.nbytes())
    except RuntimeError:  # Under `vmap` or `grad`, or a subclass that wraps other tensors.
        is_real = False
    if not is_real:
        raise Mismatch(
            "is a tensor with no memory of its own: it is fake, or wraps another, as under `vmap` or tracing",
            "Launch inside a `torch.library.custom_op`, with `register_fake` or `register_vmap`.",
        )
    end = tensor.storage_offset() + reach(tensor.shape, tensor.stride())[1]
    if tensor.numel() and storage.nbytes() < end * tensor.element_size():
        raise Mismatch("is a tensor whose storage has been freed or shrunk", "Gather or allocate it again first.")


def _from_cupy(cupy: Any, array: Any) -> Export:
    extractors.add_cupy(cupy, type(array))
    index, description = array.device.id, ExchangedArray(array.data.ptr, array.shape, array.dtype, array.strides)
    cure = "Pass `cupy.ascontiguousarray(...)`."
    return Export(description, array, _gpu(index), cure, lambda: cupy.cuda.get_current_stream(index).ptr)


@functools.cache
def _receiving_queue(number: int) -> Queue:
    """A producer makes this wait for the array. JAX would not do that for the default stream."""
    return _gpu(number).create_stream(0)


def _from_dlpack(value: Any) -> Export:
    kind, number = value.__dlpack_device__()
    if kind not in (DLPACK_CPU, DLPACK_PINNED, DLPACK_CUDA):
        raise Mismatch("lives on a device that is neither the CPU nor an NVIDIA GPU")
    stream: Stream | None = _receiving_queue(number).handle if kind == DLPACK_CUDA else None
    try:
        capsule = value.__dlpack__(stream=stream, max_version=dlpack.VERSION)
    except TypeError:  # It predates versions.
        capsule = value.__dlpack__(stream=stream)
    array, cure = dlpack.read(capsule), "Pass a contiguous copy."
    if _is_from(value, "jax", "Array"):  # It is immutable, but its capsule does not say so.
        array = ExchangedArray(*array[:4], is_read_only=True)
    if stream is None:
        return Export(array, capsule, None, cure)
    return Export(array, capsule, _gpu(number), cure, lambda: stream, is_unordered=True)


def _from_interface(value: Any) -> Export:
    facts = value.__cuda_array_interface__
    if facts.get("mask") is not None:
        raise Mismatch("has a mask, which kernels cannot take")
    (address, is_read_only), stream = facts["data"], facts.get("stream")
    dtype = np.dtype(facts["descr"] if facts["typestr"][1] == "V" and "descr" in facts else facts["typestr"])
    array = ExchangedArray(address, tuple(facts["shape"]), dtype, facts.get("strides"), is_read_only)
    handle = DEFAULT_STREAM if stream in (None, LEGACY_STREAM) else stream
    return Export(
        array, value, _gpu(gpu_holding(address)), "Pass a contiguous copy.", lambda: handle, is_unordered=True
    )
