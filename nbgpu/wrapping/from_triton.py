"""The front end for `@triton.jit` functions."""

import contextlib
import dataclasses
import inspect
import itertools
import linecache
import math
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDAOptions

from nbgpu.backend import Backend
from nbgpu.compiler.cpp_types import CppType, Parameter, Pointer, Scalar, Struct
from nbgpu.errors import ArgumentError, CompileError
from nbgpu.ptx.inlining import with_inlined_at
from nbgpu.ptx.program import parse
from nbgpu.ptx.tensor_maps import MAP_BYTES
from nbgpu.runtime import buffer
from nbgpu.runtime.arguments.packing import split_keywords
from nbgpu.runtime.device_array import layout_of
from nbgpu.runtime.kernel import Kernel
from nbgpu.runtime.launch.shape import dimensions
from nbgpu.runtime.tensor_map import TensorMap
from nbgpu.sizes import WARP_SIZE
from nbgpu.wording import describe
from nbgpu.wrapping.arrays import ArrayArgument, as_array
from nbgpu.wrapping.front_end import FrontEnd, Translation
from nbgpu.wrapping.redundant_loads import with_barriers
from nbgpu.wrapping.variant import VariantDescription, is_same_file, kernel_from, source_of_function

DIVISOR = 16  # Triton compiles anew for integers and addresses that this divides.
FLOATS = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32, "fp64": np.float64}
COMPILER_OPTIONS = {field.name for field in dataclasses.fields(CUDAOptions)}  # Such as `num_warps`.
SWIZZLE_BYTES = (0, 32, 64, 128)
MASK = "Keep it in bounds with a mask, such as `mask=offsets < n`, and check the strides."
WORDING = {
    r"thread \((\d+), 0, 0\) of block (\(.*?\))": r"thread \1 of program \2",
    r"(?s)\A(\S+ \w+ \S+, but \S+ has \d+ elements?\n.*)": rf"\1\n  {MASK}",
    r"`__syncthreads\(\)`": "`tl.debug_barrier()`",
    r"`atomicAdd`": "`tl.atomic_add`",
    r"Blocks run in any order\..*": "Programs run in any order. Use `tl.atomic_add` and its kin, or a second launch.",
    r"other blocks": "other programs",
}
_attempts = itertools.count()


class TritonVariant(NamedTuple):
    kernel: Kernel
    types: Sequence[Any]  # Triton's name for the type of each parameter.
    metadata: Any
    scratch_count: int  # How many pointers Triton has added.
    options: dict[str, Any]  # Those of the launch that the compiler decides.


class TritonFunction(FrontEnd):
    allows_empty_grid = True

    def __init__(self, function: Any) -> None:
        """`function` may be under `@triton.autotune` and `@triton.heuristics`."""
        self._decorators = []
        while not isinstance(function, triton.JITFunction):
            self._decorators.append(function)
            function = function.fn
        super().__init__(function.fn)
        self._jit = function
        self.constants = {parameter.name for parameter in function.params if parameter.is_constexpr}
        self._variants: dict[object, TritonVariant] = {}

    def launch_options(self, subscript: Any) -> dict[str, Any]:
        return {"grid_dim": subscript}

    def integer_traits(self, value: int) -> object:
        return _integer_traits(value)

    def complete(self, args: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
        for decorator in self._decorators:
            named = _decided_by(decorator, dict(zip(self.names, args)), named)
        return named

    def translate(self, backend: Backend, args: Sequence[Any], named: Mapping[str, Any]) -> Translation:
        name, names = self.name, self.names
        launch, given = split_keywords(named)
        options = {key: given.pop(key) for key in list(given) if key in COMPILER_OPTIONS and key not in names}
        values = dict(zip(names, self.bind(args, given)))
        arguments = [value if key in self.constants else _examine(name, key, value) for key, value in values.items()]

        # Host arrays that overlap keep their distance on the device, so one that is not aligned may upset the others.
        arrays = [item for item in arguments if isinstance(item, ArrayArgument)]
        is_host_aligned = not any(array.address % DIVISOR for array in arrays if array.is_on_host)
        has_aliases = len({array.address for array in arrays}) < len(arrays)
        traits = [
            (type(item), item) if key in self.constants else _traits(item, is_host_aligned)
            for key, item in zip(names, arguments)
        ]
        key = (backend.info.compute, has_aliases, *traits, repr(options))
        if (variant := self._variants.get(key)) is None:
            stand_ins = [_stand_in(item, is_host_aligned) for item in arguments]
            variant = self._variants[key] = self._compile(backend, stand_ins, options, has_aliases)

        metadata, (x, y, z) = variant.metadata, dimensions(name, "grid_dim", launch["grid_dim"])
        launch = variant.options | launch | {"grid_dim": (x * metadata.num_ctas, y, z)}
        maps = iter(metadata.tensordesc_meta or ())
        passed = [value for kind, item in zip(variant.types, arguments) for value in _passed(kind, item, maps)]
        scratch: list[Any] = [None] * variant.scratch_count
        if size_bytes := metadata.global_scratch_size * math.prod(launch["grid_dim"]):
            scratch[0] = buffer.create(layout_of(backend, (size_bytes,), np.dtype(np.uint8)))
        origins = [key for key, kind in zip(names, variant.types) if kind != "constexpr"] + [""] * len(scratch)
        can_repeat = metadata.num_ctas == 1 and not size_bytes and len(origins) == len(passed) + len(scratch)
        return Translation(variant.kernel, (*passed, *scratch), launch, origins if can_repeat else None)

    def _compile(
        self, backend: Backend, stand_ins: list[Any], options: dict[str, Any], has_aliases: bool
    ) -> TritonVariant:
        compiled = self._run_compiler(backend, stand_ins, options)
        # Triton's cache goes by the text, so it may hold the same kernel from another file, or from an earlier session.
        files = re.findall(r'\.file\s+\d+\s+"(.*)"', compiled.asm["ptx"])
        own = self.function.__code__.co_filename
        if not any(is_same_file(file, own) for file in files) or not all(map(linecache.getlines, files)):
            with mock.patch.object(triton.knobs.compilation, "always_compile", True):
                compiled = self._run_compiler(backend, stand_ins, options)
        ptx, metadata, kinds = compiled.asm["ptx"], compiled.metadata, compiled.src.signature
        kernel = parse(ptx).functions[metadata.name]
        ptx, declared = with_inlined_at(with_barriers(ptx, kernel, has_aliases)), kernel.parameters
        maps = iter(metadata.tensordesc_meta or ())
        leaves = [
            leaf for (name, kind), item in zip(kinds.items(), stand_ins) for leaf in _leaves(name, kind, item, maps)
        ]
        parameters = [
            Parameter(name, _scalar(kind, item.size_bytes) if isinstance(kind, str) else kind)
            for (name, kind), item in zip(leaves, declared)
        ]
        scratch = [Parameter("scratch", Pointer("void*", None))] * (len(declared) - len(leaves))
        launch = {"block_dim": WARP_SIZE * metadata.num_warps, "shared_mem_bytes": metadata.shared}
        flags = {"cooperative": metadata.launch_cooperative_grid, "dependent": metadata.launch_pdl}
        launch |= {name: True for name, is_set in flags.items() if is_set}
        launch |= {"cluster_dim": metadata.num_ctas} if metadata.num_ctas > 1 else {}
        description = VariantDescription(ptx, metadata.name, self.function, [*parameters, *scratch], WORDING)
        return TritonVariant(kernel_from(description), list(kinds.values()), metadata, len(scratch), launch)

    def _run_compiler(self, backend: Backend, stand_ins: list[Any], options: dict[str, Any]) -> Any:
        """Triton compiles for the device that its driver names, and keeps the result under that name."""
        major, minor = backend.info.compute
        device = f"nbgpu {next(_attempts)}"
        driver = types.SimpleNamespace(
            get_current_device=lambda: device,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", 10 * major + minor, WARP_SIZE),
        )
        try:
            with mock.patch.object(triton.runtime.jit, "driver", types.SimpleNamespace(active=driver)):
                return self._jit.run(*stand_ins, grid=None, warmup=True, **options)
        except triton.CompilationError as error:
            raise _compile_error(error, self.function) from None
        finally:
            self._jit.device_caches.pop(device, None)


def _decided_by(decorator: Any, positional: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Adds the constants that a decorator would. Of an autotuner's configurations, it takes the first that applies."""
    if isinstance(decorator, triton.runtime.Heuristics):
        for name, heuristic in decorator.values.items():
            given = {name: heuristic(positional | given)} | given
        return given
    prune, keywords = decorator.early_config_prune, {key: value for key, value in given.items() if key != "grid_dim"}
    configuration, *_ = prune(decorator.configs, positional, **keywords) if prune else decorator.configs
    given = configuration.all_kwargs() | given
    if configuration.pre_hook:
        configuration.pre_hook(positional | given)
    return given


def _is_descriptor(value: Any) -> bool:
    return type(value).__name__ == "TensorDescriptor"


def _is_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and not isinstance(value, ArrayArgument)


def _each(function: Any, values: Any) -> Any:
    """Keeps a named tuple's type."""
    return getattr(values, "_make", tuple)(map(function, values))


def _examine(kernel: str, name: str, value: Any) -> Any:
    if _is_tuple(value):
        return _each(lambda item: _examine(kernel, name, item), value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, triton.runtime.jit.TensorWrapper):  # From `triton.reinterpret`.
        return _examine(kernel, name, value.base)._replace(read_as=value.dtype)
    if array := as_array(kernel, name, value):
        return array
    if isinstance(value, list | range | dict):
        raise ArgumentError(f"{kernel}: `{name}` cannot be {describe(value)}\n  Make it an array with np.array(...).")
    return value


def _traits(item: Any, is_host_aligned: bool) -> object:
    """Returns all that Triton may compile differently for."""
    if isinstance(item, ArrayArgument):
        return item.dtype, item.read_as, _is_aligned(item, is_host_aligned)
    if type(item) is int:
        return _integer_traits(item)
    if isinstance(item, float | bool):
        return type(item)
    if _is_tuple(item):
        return type(item), *(_traits(part, is_host_aligned) for part in item)
    return (item.base.dtype, *item.block_shape, getattr(item, "layout", None)) if _is_descriptor(item) else item


def _integer_traits(value: int) -> object:
    return value == 1, value % DIVISOR == 0, -(2**31) <= value < 2**31, value < 2**63


def _is_aligned(array: ArrayArgument, is_host_aligned: bool) -> bool:
    return is_host_aligned if array.is_on_host else array.address % DIVISOR == 0


def _stand_in(item: Any, is_host_aligned: bool) -> Any:
    """Triton knows a tensor by its `dtype` and `data_ptr`."""
    if isinstance(item, ArrayArgument):
        address = 0 if _is_aligned(item, is_host_aligned) else 1
        return types.SimpleNamespace(dtype=item.read_as or item.dtype, data_ptr=lambda: address, stored=item.dtype)
    return _each(lambda part: _stand_in(part, is_host_aligned), item) if _is_tuple(item) else item


def _leaves(name: str, kind: Any, stand_in: Any, maps: Iterator[Any]) -> Iterator[tuple[str, CppType | str]]:
    """Yields the PTX parameters that stand for one of the function's, as `_passed` yields their values."""
    if isinstance(kind, tuple):
        for index, (part_kind, part) in enumerate(zip(kind, stand_in)):
            yield from _leaves(f"{name}[{index}]", part_kind, part, maps)
    elif kind.startswith("tensordesc"):
        if next(maps, None) is None:
            raise ArgumentError(f"`{name}` is a tensor descriptor, which nbgpu takes only on sm_90 or later")
        yield name, Struct("CUtensorMap", MAP_BYTES)
        yield from (
            (f"{name}.{part}[{axis}]", "i64") for part in ("shape", "strides") for axis in range(len(stand_in.shape))
        )
    elif kind.startswith("*"):
        yield name, Pointer(f"{stand_in.stored}*", Scalar(str(stand_in.stored), stand_in.stored))
    elif kind != "constexpr":
        yield name, kind


def _passed(kind: Any, item: Any, maps: Iterator[Any]) -> Sequence[Any]:
    if isinstance(item, ArrayArgument):
        return (item.memory(),)
    if isinstance(kind, tuple):
        return [value for part in zip(kind, item) for value in _passed(*part, maps)]
    if kind.startswith("tensordesc"):
        facts, base = next(maps), as_array("TensorDescriptor", "base", item.base)
        assert base is not None
        tensor_map = TensorMap(
            base.memory(),
            tuple(facts["block_size"]),
            swizzle=SWIZZLE_BYTES[facts["swizzle"]],
            shape=tuple(item.shape),
            strides=tuple(item.strides),
            fill=math.nan if item.padding == "nan" else 0,
        )
        return (tensor_map, *item.shape, *item.strides)
    return () if kind == "constexpr" else (item,)


def _scalar(kind: str, size_bytes: int) -> Scalar:
    return Scalar(kind, np.dtype(FLOATS.get(kind, f"{kind[0]}{size_bytes}")))


def _compile_error(error: Any, function: Any) -> CompileError:
    """Triton's lines count from the `def`. An error in a helper comes as the cause of one at its call."""
    cause: BaseException = error
    while cause.__cause__:
        cause = cause.__cause__
    message = getattr(cause, "error_message", None) or error.error_message or str(cause)
    lines, first = inspect.getsourcelines(function)
    line = first + next(index for index, text in enumerate(lines) if text.lstrip().startswith("def "))
    with contextlib.suppress(AttributeError):
        line += error.node.lineno - 1
    return CompileError(f"{message}\n  {source_of_function(function).quote(line)}", line)
