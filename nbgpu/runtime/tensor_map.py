"""Describes an array to TMA, the unit that copies whole tiles between global and shared memory."""

import functools
import math
import operator
from typing import Any

import numpy as np

from nbgpu import dtypes
from nbgpu.backend import Backend
from nbgpu.dtypes import Array, DType
from nbgpu.errors import ArgumentError, entry_point
from nbgpu.ptx.tensor_maps import MOST_DIMENSIONS, UNIT_BYTES, Tiling
from nbgpu.runtime.copies import take
from nbgpu.runtime.device_array import DeviceArray
from nbgpu.runtime.strides import c_strides, reach
from nbgpu.sizes import round_up
from nbgpu.wording import describe, with_cure

LONGEST_BOX, LONGEST_STEP = 256, 8
LONGEST_SIDE, STRIDE_LIMIT_BYTES, LARGEST_BOX_BYTES = 1 << 31, 1 << 40, 227 << 10
# TMA moves any other type as an unsigned integer of its size.
ELEMENTS = {"int32": "s32", "int64": "s64", "float16": "f16", "float32": "f32", "float64": "f64", "bfloat16": "bf16"}


class TensorMap:
    """An array, and the size of the boxes that a kernel copies from or to it. Pass it as a kernel's argument.

    Every tuple is in NumPy's order, outermost first, and counts elements.

    array: a DeviceBuffer or another library's array, which the map keeps alive; or a NumPy array, which each launch
        copies in and, if the kernel may store through the map, back.
    box: the size of one tile.
    swizzle: 0, or the width in bytes (32, 64 or 128) within which a row's 16-byte units are shuffled in shared memory.
    shape, strides: a view of the array's memory, such as one whose rows are padded. By default, the array's own.
    element_strides: take only every nth index of the box along each dimension but the last.
    fill: what a load gives outside the tensor: 0, or NaN for a float type.
    l2_promotion: how many bytes L2 fetches at a time: 64, 128, 256, or 0 for no more than is needed.
    swizzle_atom: from sm_100, a swizzle of 128 may move 32 or 64 bytes as one.
    """

    __slots__ = ("__weakref__", "_array", "_dtype", "_span", "_strides", "_tiling")

    @entry_point
    def __init__(
        self,
        array: Any,
        box: Any,
        *,
        swizzle: int = 0,
        shape: Any = None,
        strides: Any = None,
        element_strides: Any = None,
        fill: float = 0,
        l2_promotion: int = 128,
        swizzle_atom: int = 16,
    ) -> None:
        own = take(array, "array of a TensorMap")[0]
        if not isinstance(own, DeviceArray | np.ndarray):
            raise _refusal(f"it needs an array or a DeviceBuffer, but got {describe(array)}")
        self._array, self._dtype = array, dtypes.native(own.dtype)
        options = (box, swizzle, own.shape if shape is None else shape, strides, element_strides, fill, l2_promotion)
        try:
            self._tiling, self._strides, self._span = _known_tiling(self._dtype, own.size, *options, swizzle_atom)
        except TypeError:  # A list cannot be a key.
            self._tiling, self._strides, self._span = _checked_tiling(self._dtype, own.size, *options, swizzle_atom)
        if isinstance(own, DeviceArray):
            _check_address(own.address)

    @property
    def array(self) -> Any:
        return self._array

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._tiling.shape[::-1]

    @property
    def box(self) -> tuple[int, ...]:
        return self._tiling.box[::-1]

    @property
    def swizzle(self) -> int:
        return self._tiling.swizzle

    @property
    def tile_shape(self) -> tuple[int, ...]:
        """What one box is in shared memory: `box`, less what `element_strides` skips."""
        return self._tiling.tile[::-1]

    @property
    def tile_bytes(self) -> int:
        """What one load delivers to its mbarrier, even where the box overhangs the tensor."""
        return math.prod(self.tile_shape) * self._dtype.itemsize

    @property
    def tiling(self) -> Tiling:
        return self._tiling

    @property
    def span_bytes(self) -> int:
        """How much of the array the map reaches."""
        return self._span * self._dtype.itemsize

    @entry_point
    def over(self, array: Any) -> "TensorMap":
        """Returns the same map over another array."""
        tiling = self._tiling
        return TensorMap(
            array,
            self.box,
            swizzle=tiling.swizzle,
            shape=self.shape,
            strides=self._strides,
            element_strides=tiling.element_strides[::-1],
            fill=math.nan if tiling.fills_nan else 0,
            l2_promotion=tiling.l2_promotion,
            swizzle_atom=tiling.swizzle_atom,
        )

    @entry_point
    def encode(self) -> Array:
        """Returns the map's 128 bytes, to put in device memory yourself. They are valid while the array lives."""
        buffer = take(self._array, "array of a TensorMap")[0]
        if not isinstance(buffer, DeviceArray):
            raise _refusal("an array on the host has no device address to encode", "Make the map over a buffer.")
        return np.frombuffer(encoded(buffer.backend, self._tiling, buffer.address), np.uint8).copy()

    def __repr__(self) -> str:
        return f"TensorMap(shape={self.shape}, dtype={self._dtype}, box={self.box}, swizzle={self.swizzle})"

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        for name, value in state[1].items():
            if name in self.__slots__:  # Release 0.1.0 stored a cache key too.
                setattr(self, name, value)


def moved(model: TensorMap, array: Any) -> TensorMap:
    """Like `over`, but checks nothing. A launch still checks the array's size and alignment."""
    result = object.__new__(TensorMap)
    result._array, result._dtype = array, model._dtype
    result._span, result._strides, result._tiling = model._span, model._strides, model._tiling
    return result


def _checked_tiling(
    dtype: DType,
    size: int,
    box: Any,
    swizzle: Any,
    shape: Any,
    strides: Any,
    element_strides: Any,
    fill: Any,
    l2_promotion: Any,
    swizzle_atom: Any,
) -> tuple[Tiling, tuple[int, ...], int]:
    """Returns the tiling, the strides in elements, and how many of the array's `size` elements the map spans."""
    element, sizes = _element(dtype), _numbers("shape", shape, None, 1, LONGEST_SIDE)
    rank = len(sizes)
    sides = _numbers("box", box, rank, 1, LONGEST_BOX)
    steps = _numbers(
        "element_strides", (1,) * rank if element_strides is None else element_strides, rank, 1, LONGEST_STEP
    )
    if steps[-1] != 1:
        raise _refusal(f"TMA cannot skip along the last dimension, but element_strides is {steps}")
    strides, span = _strides(sizes, strides, dtype.itemsize, size)
    if not isinstance(fill, int | float | np.number) or not (fill == 0 or math.isnan(fill)):
        raise _refusal(f"fill must be 0 or np.nan, but got {describe(fill)}")
    if fill and "f" not in element:
        raise _refusal(f"only float16, bfloat16, float32 and float64 can be filled with NaN, not {dtype}")
    tiling = Tiling(
        element,
        sizes[::-1],
        tuple(stride * dtype.itemsize for stride in strides[-2::-1]),
        sides[::-1],
        steps[::-1],
        _choice("swizzle", swizzle, (0, 32, 64, 128)),
        _choice("swizzle_atom", swizzle_atom, (16, 32, 64) if swizzle == 128 else (16,)),
        bool(fill),
        _choice("l2_promotion", l2_promotion, (0, 64, 128, 256)),
    )
    _check_box(tiling, dtype)
    return tiling, strides, span


_known_tiling = functools.lru_cache(maxsize=1024, typed=True)(_checked_tiling)


def _check_box(tiling: Tiling, dtype: DType) -> None:
    element_bytes, swizzle = dtype.itemsize, tiling.swizzle
    row_bytes = tiling.box[0] * element_bytes
    row = f"a row of the box is {tiling.box[0]} {dtype} elements, or {row_bytes} bytes"
    if row_bytes % UNIT_BYTES:
        raise _refusal(
            f"{row}, which is not a multiple of 16", f"Make box[-1] a multiple of {UNIT_BYTES // element_bytes}."
        )
    if 0 < swizzle < row_bytes:
        cure = f"Make box[-1] {swizzle // element_bytes}, and copy a wider tile as several boxes."
        raise _refusal(f"{row}, which is wider than the swizzle of {swizzle}", cure)
    if (tile_bytes := math.prod(tiling.tile) * element_bytes) > LARGEST_BOX_BYTES:
        raise _refusal(f"the box takes {tile_bytes:,} bytes, but shared memory holds {LARGEST_BOX_BYTES:,}")


@functools.lru_cache(maxsize=1024)
def encoded(backend: Backend, tiling: Tiling, address: int) -> bytes:
    needed = (10, 0) if tiling.swizzle_atom > 16 else (9, 0)
    if backend.info.compute < needed:
        problem = f"it needs sm_{needed[0]}0 or newer, but the {backend.info.name} is {backend.info.arch_name}"
        raise _refusal(problem, "The simulator has TMA: `%gpu_device sim`, or `sim:B200`.")
    _check_address(address)
    return backend.encode_tensor_map(tiling, address)


def _refusal(problem: str, cure: str = "") -> ArgumentError:
    return ArgumentError(with_cure(f"TensorMap: {problem}", cure))


def _element(dtype: DType) -> str:
    if dtype.hasobject or dtype.itemsize not in (1, 2, 4, 8):
        raise _refusal(f"TMA moves numbers of 1, 2, 4 or 8 bytes, not {dtype}")
    return ELEMENTS.get(dtype.name, f"u{8 * dtype.itemsize}")


def _choice(name: str, value: Any, allowed: tuple[int, ...]) -> int:
    if not isinstance(value, int | np.integer) or value not in allowed:
        raise _refusal(f"{name} must be {' or '.join(map(str, allowed))}, but got {describe(value)}")
    return int(value)


def _numbers(name: str, value: Any, rank: int | None, least: int, most: int) -> tuple[int, ...]:
    try:
        numbers = tuple(map(operator.index, value if np.iterable(value) else [value]))
    except TypeError:
        raise _refusal(f"{name} must be whole numbers, but got {value!r}") from None
    if rank is None and not 1 <= len(numbers) <= MOST_DIMENSIONS:
        raise _refusal(f"a tensor has 1 to {MOST_DIMENSIONS} dimensions, but the shape is {numbers}")
    if rank is not None and len(numbers) != rank:
        raise _refusal(f"{name} needs a number for each of the tensor's {rank} dimensions, but got {numbers}")
    if not all(least <= number <= most for number in numbers):
        raise _refusal(f"each number of {name} must be from {least} to {most:,}, but got {numbers}")
    return numbers


def _strides(shape: tuple[int, ...], given: Any, element_bytes: int, size: int) -> tuple[tuple[int, ...], int]:
    """Returns the strides, and how many of the array's `size` elements the view spans."""
    most, per_unit = (STRIDE_LIMIT_BYTES - 1) // element_bytes, UNIT_BYTES // element_bytes
    strides = _numbers("strides", c_strides(shape) if given is None else given, len(shape), 0, most)
    if strides[-1] != 1:
        raise _refusal(f"the last dimension must be contiguous, but strides is {strides}", "Strides count elements.")
    for axis, (side, stride) in enumerate(zip(shape, strides[:-1])):
        if side > 1 and stride % per_unit:
            raise _refusal(
                f"a step along dimension {axis} is {stride * element_bytes} bytes, which is not a multiple of 16",
                f"Pad each row to a multiple of {per_unit} elements, and give the true size as `shape` and the padded "
                "one in `strides`.",
            )
    if (span := reach(shape, strides)[1]) > size:
        raise _refusal(f"shape {shape} with strides {strides} spans {span:,} elements, but the array has {size:,}")
    # The stride of a dimension of one is never used, but the driver checks it.
    return (*(round_up(stride, per_unit) for stride in strides[:-1]), 1), span


def _check_address(address: int) -> None:
    if address % UNIT_BYTES:
        raise _refusal("the array does not start on a 16-byte boundary", "Check how it was sliced, or copy it.")
