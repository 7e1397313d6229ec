"""The tensor maps among a launch's arguments."""

import functools
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbgpu import dtypes
from nbgpu.backend import SIZE_FORMAT, Backend, Memory
from nbgpu.compiler.cpp_types import CppType, FixedArray, Pointer, Scalar, Struct, shape_and_element
from nbgpu.ptx.tensor_maps import MAP_BYTES, Tiling
from nbgpu.runtime.interop.extractors import Extractor
from nbgpu.runtime.scalars import Mismatch
from nbgpu.runtime.tensor_map import TensorMap, encoded


@dataclass(eq=False)
class MapArgument:
    """A tensor map, with the address that it is encoded for."""

    map: TensorMap
    address: int = 0  # Of the memory that this launch works on.


@dataclass(eq=False)
class MapParameter:
    """Maps that go into the packed arguments at `offset`: one by value, or else a pointer to a table of them."""

    offset: int
    is_table: bool
    maps: list[MapArgument] = field(default_factory=list)
    _table: Memory | None = None

    def encode(self, backend: Backend) -> bytes:
        content = b"".join(encoded(backend, item.map.tiling, item.address) for item in self.maps)
        if not self.is_table:
            return content
        self._table = backend.allocate(len(content))
        backend.upload(self._table, np.frombuffer(content, np.uint8))
        return self._table.address.to_bytes(8, "little")


def map_extractors(backend: Backend, arrays: Mapping[type, Extractor]) -> dict[type, Extractor]:
    """A map's address is its 128 bytes, and its size is its packed `Fact`s."""

    def extract(tensor_map: TensorMap) -> tuple[object, bytes, bytes]:
        array, tiling = tensor_map.array, tensor_map.tiling
        kind, address, size_bytes = arrays[type(array)](array)
        if not address or size_bytes < tensor_map.span_bytes:
            raise LookupError
        key, facts = _traits(tiling)
        return (kind, key), encoded(backend, tiling, address), facts

    return {TensorMap: extract}


@functools.lru_cache(maxsize=1024)
def _traits(tiling: Tiling) -> tuple[str, bytes]:
    """Returns what `check_type` depends on, and the facts."""
    facts = [number for _, number in sorted(tiling.facts.items())]
    return f"{tiling.box} {tiling.element_strides} {tiling.swizzle}", struct.pack(f"<{len(facts)}{SIZE_FORMAT}", *facts)


def maps_in(value: Any) -> list[TensorMap]:
    """Returns the maps that a pointer's argument stands for, if it is one or a list of them."""
    items = value if isinstance(value, list | tuple) else [value]
    return list(items) if items and all(isinstance(item, TensorMap) for item in items) else []


def check_type(kind: CppType | None, tensor_map: TensorMap) -> None:
    """A `gpu::tma::Map<Tile>` says what its maps must be, through the types of two fields. None is `void`."""
    if kind is None:
        return
    if not isinstance(kind, Struct) or kind.size_bytes != MAP_BYTES:
        raise Mismatch(
            "cannot take a TensorMap",
            "Declare it `const __grid_constant__ gpu::tma::Map<>`, or pass the map's array.",
        )
    match {item.name: item.type for item in kind.fields}:
        case {"box_": Pointer(_, FixedArray() as box), "swizzle_": Pointer(_, FixedArray(_, _, (width,)))}:
            shape, element = shape_and_element(box)
            if element.size_bytes != tensor_map.dtype.itemsize or (
                isinstance(element, Scalar) and not element.either_sign and element.dtype != tensor_map.dtype
            ):
                wanted = dtypes.spell(element.dtype) if isinstance(element, Scalar) else element.name
                raise Mismatch(f"needs a map of {wanted} elements, but got {tensor_map.dtype}")
            if (shape, width - 1) != (tensor_map.tile_shape, tensor_map.swizzle):
                raise Mismatch(
                    f"needs a map with box={shape} and swizzle={width - 1}, but got box={tensor_map.box} and "
                    f"swizzle={tensor_map.swizzle}"
                )
