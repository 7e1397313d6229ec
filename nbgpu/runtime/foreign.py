"""Arrays that belong to PyTorch, CuPy, JAX and other libraries. None of those is ever imported here."""

import functools
import math
import sys
import types
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from nbgpu.backend import DEFAULT_STREAM, Backend, Queue, Stream
from nbgpu.dtypes import DLPACK_CPU, DLPACK_CUDA, Array
from nbgpu.runtime import dlpack
from nbgpu.runtime.buffer import DeviceBuffer
from nbgpu.runtime.devices import open_backend
from nbgpu.runtime.dlpack import Layout
from nbgpu.runtime.ordering import LEGACY_STREAM, Loan
from nbgpu.runtime.scalars import Mismatch

DLPACK_PINNED = 3
# For the fast path. Each returns what a launch's plan depends on, and the packed address.
Glance = Callable[[Any], tuple[object, bytes]]
TO_READ: dict[type, Glance] = {
    DeviceBuffer: lambda buffer: (buffer._likeness, buffer._packed_address),
    types.NoneType: lambda _: (None, bytes(8)),
}
TO_WRITE = dict(TO_READ)


def borrow(value: Any) -> Loan | None:
    """Returns None for what is not another library's array."""
    if isinstance(value, DeviceBuffer | np.ndarray | np.generic):
        return None
    if _is_from(value, "torch", "Tensor"):
        return _from_torch(sys.modules["torch"], value)
    if _is_from(value, "cupy", "ndarray"):
        return _from_cupy(sys.modules["cupy"], value)
    try:
        if hasattr(value, "__dlpack_device__"):
            return _from_dlpack(value, is_immutable=_is_from(value, "jax", "Array"))
        return _from_interface(value) if hasattr(value, "__cuda_array_interface__") else None
    except (BufferError, RuntimeError, TypeError, KeyError) as error:
        raise Mismatch(f"cannot be taken from its library: {error}") from None


def _is_from(value: Any, library: str, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))


def _gpu(number: int) -> Backend:
    return open_backend(f"cuda:{number}")[0]


def _on_gpu(backend: Backend, layout: Layout, owner: object, cure: str) -> DeviceBuffer:
    address, shape, dtype, strides, _ = layout
    if dtype is None:
        raise Mismatch("has a type of element that kernels cannot take")
    expected = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if strides and all(shape) and any(size > 1 and step != own for size, step, own in zip(shape, strides, expected)):
        raise Mismatch("is a device array that is not contiguous", cure)
    return DeviceBuffer(backend, backend.borrow(address, math.prod(shape) * dtype.itemsize, owner), shape, dtype)


def _on_host(layout: Layout, owner: object) -> Array:
    address, shape, dtype, strides, is_read_only = layout
    if dtype is None:
        raise Mismatch("has a type of element that kernels cannot take")
    if not all(shape):
        return np.empty(shape, dtype)
    interface = {
        "data": (address, is_read_only),
        "shape": shape,
        "strides": strides,
        "typestr": f"|V{dtype.itemsize}",
        "version": 3,
    }
    return np.asarray(types.SimpleNamespace(owner=owner, __array_interface__=interface)).view(dtype)


def _from_torch(torch: Any, tensor: Any) -> Loan:
    if tensor.is_conj() or tensor.is_neg():
        raise Mismatch(
            "is a lazily conjugated or negated view, whose memory holds other values",
            "Pass `.resolve_conj().resolve_neg()`.",
        )
    if tensor.layout != torch.strided or tensor.is_nested or tensor.device.type not in ("cpu", "cuda"):
        raise Mismatch(f"needs a dense tensor on the CPU or a GPU, but got a {tensor.layout} one on {tensor.device}")
    name = str(tensor.dtype).removeprefix("torch.")
    kind = getattr(ml_dtypes, name, None) or getattr(np, name, None)
    strides = tuple(step * tensor.element_size() for step in tensor.stride())
    layout = Layout(tensor.data_ptr(), tuple(tensor.shape), None if kind is None else np.dtype(kind), strides, False)
    # Autograd must learn of a write, or it would use a saved tensor's new values without a word.
    note_write = functools.partial(torch.autograd.graph.increment_version, tensor)
    if not tensor.is_cuda:
        return Loan(_on_host(layout, tensor), note_write=note_write)
    if type(tensor) not in TO_READ:
        _teach_torch(torch, type(tensor))
    buffer = _on_gpu(_gpu(tensor.device.index), layout, tensor, "Pass `.contiguous()`. A gradient often needs it.")
    return Loan(buffer, lambda: torch.cuda.current_stream(tensor.device).cuda_stream, note_write)


def _teach_torch(torch: Any, kind: type) -> None:
    # The public way to the current stream makes an object, and costs as much as a launch.
    current_stream = getattr(
        torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
    )
    is_capturing, note_write = torch.cuda.is_current_stream_capturing, torch.autograd.graph.increment_version

    def to_read(tensor: Any) -> tuple[object, bytes]:
        address, index = tensor.data_ptr(), tensor.get_device()
        stream = current_stream(index)
        is_plain = tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_conj() or (stream and is_capturing()))
        return (tensor.dtype, tensor.numel(), address & 255, index, stream, is_plain), address.to_bytes(8, "little")

    def to_write(tensor: Any) -> tuple[object, bytes]:
        note_write(tensor)
        return to_read(tensor)

    TO_READ[kind], TO_WRITE[kind] = to_read, to_write


def _from_cupy(cupy: Any, array: Any) -> Loan:
    def glance(array: Any) -> tuple[object, bytes]:
        memory = array.data
        address, index = memory.ptr, memory.device_id
        stream = cupy.cuda.get_current_stream(index)
        is_plain = array.flags.c_contiguous and not (stream.ptr and stream.is_capturing())
        return (array.dtype, array.size, address & 255, index, stream.ptr, is_plain), address.to_bytes(8, "little")

    TO_READ[type(array)] = TO_WRITE[type(array)] = glance
    layout = Layout(array.data.ptr, array.shape, array.dtype, array.strides, False)
    buffer = _on_gpu(_gpu(array.device.id), layout, array, "Pass `cupy.ascontiguousarray(...)`.")
    return Loan(buffer, lambda: cupy.cuda.get_current_stream(array.device.id).ptr)


@functools.cache
def _receiving_queue(number: int) -> Queue:
    """A producer makes this wait for the array. JAX would not do that for the default stream."""
    return _gpu(number).create_stream(0)


def _from_dlpack(value: Any, is_immutable: bool) -> Loan:
    kind, number = value.__dlpack_device__()
    if kind not in (DLPACK_CPU, DLPACK_PINNED, DLPACK_CUDA):
        raise Mismatch("lives on a device that is neither the CPU nor an NVIDIA GPU")
    stream: Stream | None = _receiving_queue(number).handle if kind == DLPACK_CUDA else None
    try:
        capsule = value.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # It predates versions.
        capsule = value.__dlpack__(stream=stream)
    layout = dlpack.read(capsule)
    layout = layout._replace(is_read_only=layout.is_read_only or is_immutable)
    if stream is None:
        return Loan(_on_host(layout, capsule))
    buffer = _on_gpu(_gpu(number), layout, capsule, "Pass a contiguous copy.")
    # Nothing will order the owner's later work, so a write must be over before the call returns.
    return Loan(buffer, lambda: stream, is_read_only=layout.is_read_only, is_on_trust=True)


def _from_interface(value: Any) -> Loan:
    facts = value.__cuda_array_interface__
    if facts.get("mask") is not None:
        raise Mismatch("has a mask, which kernels cannot take")
    (address, is_read_only), stream = facts["data"], facts.get("stream")
    dtype = np.dtype(facts["descr"] if facts["typestr"][1] == "V" and "descr" in facts else facts["typestr"])
    layout = Layout(address, tuple(facts["shape"]), dtype, facts.get("strides"), is_read_only)
    from nbgpu.cuda.driver import device_of  # The interface does not say.

    buffer = _on_gpu(_gpu(device_of(address)), layout, value, "Pass a contiguous copy.")
    return Loan(buffer, lambda: DEFAULT_STREAM if stream in (None, LEGACY_STREAM) else stream, None, is_read_only, True)
