"""Choosing kernels takes longer than most of them run, so a call that is like an earlier one takes its plan."""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from nbgpu.backend import DEFAULT_STREAM, Stream
from nbgpu.compiler.options import Options
from nbgpu.compiler.source import Source
from nbgpu.dtypes import DType
from nbgpu.kernels.operand import Operand
from nbgpu.runtime.buffer import DeviceBuffer
from nbgpu.runtime.context import SESSION, DeviceContext
from nbgpu.runtime.foreign import TO_READ
from nbgpu.runtime.kernel import Kernel
from nbgpu.runtime.module import Module, compile_source

MOST_PLANS = 256
# It takes a call's arguments and returns its result. It outlives the call, so it must hold no `Operand`.
Plan = Callable[..., DeviceBuffer]
_plans: dict[object, Plan] = {}


class _LentStream(NamedTuple):
    handle: Stream

    def __cuda_stream__(self) -> tuple[int, Stream]:
        return 0, self.handle


class Place:
    """Where a plan's work goes. All of it follows the operands' stream, or a graph captured there would miss some."""

    def __init__(self, device: DeviceContext, stream: Stream = DEFAULT_STREAM) -> None:
        self.device, self.info = device, device.info
        self.stream = None if stream == DEFAULT_STREAM else _LentStream(stream)

    def allocator(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], DeviceBuffer]:
        backend, size_bytes = self.device._backend, math.prod(shape) * dtype.itemsize
        return lambda: DeviceBuffer(backend, backend.allocate(size_bytes), shape, dtype)

    def launcher(self, kernel: Kernel, blocks: Any, threads: int, **options: Any) -> Callable[..., None]:
        options |= {"stream": self.stream} if self.stream else {}
        return functools.partial(_launch_for(kernel, self.device), grid_dim=blocks, block_dim=threads, **options)


def compute(planner: Callable[..., Plan], arrays: tuple[Any, ...], *numbers: Any) -> Any:
    """`planner` takes a `Place`, and an `Operand` for each array. Its plan takes the arrays and the numbers."""
    key = _likeness(planner, arrays)
    if plan := _plans.get(key):
        return plan(*arrays, *numbers)
    operands = list(map(Operand, arrays))
    leader = min(operands, key=lambda operand: (operand.is_on_host, operand.stream == DEFAULT_STREAM))
    plan = planner(Place(leader.device, leader.stream), *operands)
    result = plan(*(operand.argument(leader.device) for operand in operands), *numbers)
    if key and not any(operand.is_on_host for operand in operands):
        if len(_plans) >= MOST_PLANS:
            _plans.clear()
        _plans[key] = plan
    return leader.result(result)


@functools.cache
def instance(file: str, name: str, *arguments: Any) -> Kernel:
    kernel = _module(file)[name]
    return kernel[arguments] if arguments else kernel


def ceiling(count: int, size: int) -> int:
    return -(-count // size)


@functools.lru_cache(maxsize=MOST_PLANS)
def _launch_for(kernel: Kernel, device: DeviceContext) -> Callable[..., None]:
    """Like the kernel's own, but checked only on request: the shapes are ours, and need no watching."""
    return kernel._prepare(device._backend, None, lambda: "always" if device.check == "always" else "never")


def _likeness(planner: object, arrays: tuple[Any, ...]) -> object:
    key: tuple[object, ...] = (planner, SESSION.get())
    try:
        for array in arrays:
            key += (TO_READ[type(array)](array)[0], array.shape)
    except Exception:  # Not an array on a device. `Operand` will say what is wrong, if anything.
        return None
    return key


@functools.cache
def _module(file: str) -> Module:
    source = Source.read(Path(__file__).with_name(file))
    return compile_source(dataclasses.replace(source, sees_cells=False), Options())
