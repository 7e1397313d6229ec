"""Choosing kernels takes longer than most of them run, so a call that is like an earlier one reuses its plan."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nbgpu.backend import DEFAULT_STREAM, Stream
from nbgpu.compiler.options import Options, cpp_text
from nbgpu.compiler.source import Source
from nbgpu.dtypes import DType
from nbgpu.errors import ArgumentError
from nbgpu.info import Info
from nbgpu.kernels.operand import BFLOAT, Operand
from nbgpu.runtime import buffer, copies
from nbgpu.runtime.buffer import DeviceBuffer
from nbgpu.runtime.context import SESSION, DeviceContext
from nbgpu.runtime.device_array import layout_of
from nbgpu.runtime.interop.extractors import LAYOUT_KEYS
from nbgpu.runtime.interop.frameworks import ArrayFacts, facts_of
from nbgpu.runtime.kernel import Kernel
from nbgpu.runtime.module import Module, compile_source
from nbgpu.runtime.scalars import Mismatch
from nbgpu.runtime.tensor_map import TensorMap
from nbgpu.sizes import PORTABLE_CLUSTER_SIZE, VECTOR_BYTES

MOST_PLANS = 1024
GROUP_ROWS, WARP_ROWS = 64, 16  # Of a product, in a warpgroup and in each of its warps.
BARRIER_BYTES = 1024  # Of shared memory. A kernel's barriers come after its tiles, and are padded to their alignment.

Plan = Callable[..., DeviceBuffer]  # It takes a call's arrays and numbers, and returns its result.
Launch = Callable[..., None]
_plans: dict[object, Plan] = {}
_context_on = functools.cache(DeviceContext)


class _LentStream(NamedTuple):
    handle: Stream

    def __cuda_stream__(self) -> tuple[int, Stream]:
        return 0, self.handle


class Target(NamedTuple):
    """Where a plan's work goes. All of it follows the operands' stream, or a graph captured there would miss some."""

    device: DeviceContext
    check: str  # The device's mode of checking, when the plan was made.
    stream: Stream = DEFAULT_STREAM

    @property
    def info(self) -> Info:
        return self.device.info

    @property
    def most_cluster(self) -> int:
        return PORTABLE_CLUSTER_SIZE if self.info.compute >= (9, 0) else 1

    def require_tensor_cores(self, name: str, dtype: DType) -> None:
        if dtype == BFLOAT and self.info.compute < (8, 0):
            raise ArgumentError(
                f"{name} of bfloat16 needs sm_80 or newer, but the {self.info.name} is sm_75\n  Use float16."
            )

    def allocator(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], DeviceBuffer]:
        return functools.partial(buffer.create, layout_of(self.device.backend, shape, dtype))

    def launcher(
        self,
        kernel: Kernel,
        blocks: int,
        threads: int,
        *constants: Any,
        maps: Mapping[int, TensorMap] | None = None,
        shared_bytes: int = 0,
        cluster: int = 1,
        cooperative: bool = False,
    ) -> Launch:
        """Returns a function of the arguments that come before the `constants`. For a map, it takes the array."""
        options: dict[str, Any] = {"grid_dim": blocks, "block_dim": threads, "shared_mem_bytes": shared_bytes}
        options |= {"cluster_dim": cluster} if cluster > 1 else {}
        options |= {"cooperative": True} if cooperative else {"dependent": self.info.compute >= (9, 0)}
        options |= {"stream": _LentStream(self.stream)} if self.stream != DEFAULT_STREAM else {}
        check = "never" if self.check == "auto" else self.check  # The shapes are ours, so guards are only on request.
        return kernel.fix(self.device, check, constants, maps or {}, **options)


def plan_of(planner: Callable[..., Plan], arrays: tuple[Any, ...], options: tuple[Any, ...] = ()) -> Callable[..., Any]:
    """Returns what to call with these arrays. `planner` takes a `Target`, the options, and each array's `Operand`."""
    key: Any = (planner, options, SESSION.get().launch_key)
    try:
        for array in arrays:
            key += (LAYOUT_KEYS[type(array)](array),)
    except Exception:  # It is on the host, or unusual. What follows will say what is wrong, if anything.
        key = None
    return _plans.get(key) or _new_plan(planner, arrays, options, key)


def _new_plan(
    planner: Callable[..., Plan], arrays: tuple[Any, ...], options: tuple[Any, ...], key: object
) -> Callable[..., Any]:
    facts = list(map(_facts, arrays))
    on_device, device = list(filter(None, facts)), SESSION.get()
    if on_device and on_device[0].backend is not device.backend:
        device = _context_on(on_device[0].backend.spec)
    stream = next((item.stream for item in on_device if item.stream != DEFAULT_STREAM), DEFAULT_STREAM)
    arguments, operands = zip(
        *(_in_place(array, item) if item else _uploaded(device, array) for array, item in zip(arrays, facts))
    )
    plan = _plan(planner, Target(device, device.check, stream), options, operands)
    if key and all(facts):
        if len(_plans) >= MOST_PLANS:
            _plans.clear()
        _plans[key] = plan

    def run_once(*given: Any) -> Any:
        result = plan(*arguments, *given[len(arguments) :])
        return result if on_device else result.to_numpy()[()]

    return run_once


def forget() -> None:
    """Drops every plan, so that the next calls choose afresh."""
    _plans.clear()
    _plan.cache_clear()


def one_launch(new: Callable[[], DeviceBuffer], launch: Launch) -> Plan:
    """Returns the plan for a kernel that takes an array and its result."""

    def run(array: Any) -> DeviceBuffer:
        launch(array, out := new())
        return out

    return run


@functools.cache
def instance(file: str, name: str, *arguments: Any) -> Kernel:
    return _module(file)[name][arguments]


def template(name: str, *arguments: Any) -> str:
    """Returns the C++ name of an instance of a class template."""
    return f"{name}<{', '.join(map(cpp_text, arguments))}>"


def tensor_map(x: Operand, rows: int, columns: int) -> TensorMap:
    """Returns the map that fills panels of a `SwizzledTile` from `x`, which has four axes."""
    strides, row_bytes = (*x.strides[:-1], 1), columns * x.dtype.itemsize
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, strides))
    stand_in = np.broadcast_to(np.zeros((), x.dtype), span)  # Each launch brings the real array.
    return TensorMap(stand_in, (1, 1, rows, columns), swizzle=row_bytes, shape=x.shape, strides=strides)


def power_of_two(count: int) -> int:
    """Returns the least that is not below `count`."""
    return 1 << (count - 1).bit_length()


@functools.lru_cache(maxsize=MOST_PLANS)
def _plan(
    planner: Callable[..., Plan], target: Target, options: tuple[Any, ...], operands: tuple[Operand, ...]
) -> Plan:
    return planner(target, *options, *operands)


def _facts(array: Any) -> ArrayFacts | None:
    try:
        return facts_of(array)
    except Mismatch as mismatch:
        raise ArgumentError(f"the array {mismatch}") from None


def _in_place(array: Any, facts: ArrayFacts) -> tuple[Any, Operand]:
    if min(facts.strides, default=0) < 0:
        raise ArgumentError("the array runs backwards in a device's memory\n  Pass a contiguous copy.")
    return array, Operand(facts.shape, facts.strides, facts.dtype, math.gcd(VECTOR_BYTES, facts.address))


def _uploaded(device: DeviceContext, values: Any) -> tuple[Any, Operand]:
    """A transposed view goes as it lies in memory, so that the host need not rearrange it."""
    array = copies.host_array(copies.take(values, "array")[0])
    if array.dtype.kind in "OSU":
        raise ArgumentError(f"the array must hold numbers, but got {array.dtype}")
    is_transposed = array.ndim > 1 and not array.flags.c_contiguous and array.swapaxes(-1, -2).flags.c_contiguous
    uploaded = device.to_device(array.swapaxes(-1, -2) if is_transposed else array)
    operand = Operand.dense(uploaded.shape, uploaded.dtype)
    return uploaded, operand.transposed() if is_transposed else operand


@functools.cache
def _module(file: str) -> Module:
    source = Source.read(Path(__file__).with_name(file))
    return compile_source(dataclasses.replace(source, sees_cells=False), Options())
