"""The front end for Numba's `@cuda.jit` functions."""

import ast
import contextlib
import enum
import inspect
import itertools
import math
import re
import textwrap
import traceback
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numba
import numpy as np
from numba import cuda
from numba.cuda import dispatcher
from numba.cuda.cudadrv import nvvm

from nbgpu.backend import Backend
from nbgpu.compiler.cpp_types import CppType, FixedArray, Parameter, Pointer, Scalar
from nbgpu.dtypes import DType
from nbgpu.errors import ArgumentError, CompileError, DeviceError, Unsupported
from nbgpu.ptx.program import parse
from nbgpu.runtime.arguments.packing import split_keywords
from nbgpu.runtime.kernel import Kernel
from nbgpu.runtime.strides import c_strides
from nbgpu.wording import describe
from nbgpu.wrapping.arrays import ArrayArgument, as_array
from nbgpu.wrapping.front_end import FrontEnd, Translation
from nbgpu.wrapping.numba_linking import GRID_SYNC, linked_ptx
from nbgpu.wrapping.variant import VariantDescription, kernel_from, source_of_function

BRACKETS = ("grid_dim", "block_dim", "stream", "shared_mem_bytes")
COMPILER_OPTIONS = ("fastmath", "opt", "debug", "launch_bounds")
BUILT_IN = {"vprintf", "malloc", "free", "__assertfail"}
INSTALL = 'pip install "numba-cuda[cu13]"'
NUMBERS = (int, float, complex, np.number, np.bool_, np.datetime64)
INTEGER = Scalar("int64", np.dtype(np.int64))
SHARED_SYMBOL = re.compile(r"\b_cudapy_smem_(\d+)\b")
# With `debug=True`, a kernel ends by passing a code to this function. A code above zero is an exception.
EXCEPTION_CODE = re.compile(r"st\.param\.b32\s+\[[\w+]+\], ([^;]+);(?=[^;]*\bcall[^;]*__exc_helper__)")
WORDING = {
    r"(?<=\d)\]\[(?=-?\d)": ", ",
    SHARED_SYMBOL.pattern: "shared",
    r"\b(\w+)_in_shared\b": r"\1",
    r"`__syncthreads\(\)`": "`cuda.syncthreads()`",
    r"__syncwarp\(\)": "cuda.syncwarp()",
    r"`__threadfence\(\)`": "`cuda.threadfence()`",
    r"\A(\S+) traps": r"\1 raises an exception",
    r"`atomicAdd`": "`cuda.atomic.add`",
    r"Give the array values where.*": "`cuda.local.array` starts out with no values: write each element first.",
}


class NumberArgument(NamedTuple):
    value: Any  # A NumPy scalar.
    kind: Any  # Numba's type for it, which may be an enum's.


class TupleArgument(NamedTuple):
    """A tuple's arguments."""

    items: list[Any]
    kind: Any


class NumbaVariant(NamedTuple):
    kernel: Kernel
    options: dict[str, Any]  # Those of the launch that the code decides.


class NumbaFunction(FrontEnd):
    passes_shapes = True

    def __init__(self, jit: Any) -> None:
        if jit.targetoptions.get("device"):
            raise ArgumentError(f"{jit.__name__} is a device function\n  Wrap the kernel that calls it.")
        if not nvvm.is_available():
            raise DeviceError(f"Numba needs NVIDIA's NVVM library, which is not installed\n  {INSTALL}")
        super().__init__(jit.py_func)
        self._jit = jit
        self._declared = [] if jit._can_compile else jit.signatures  # Otherwise they are those of earlier launches.
        self._variants: dict[object, NumbaVariant] = {}

    def launch_options(self, subscript: Any) -> dict[str, Any]:
        """Reads the brackets of `kernel[blocks, threads, stream, shared_bytes](...)`."""
        given = dict(zip(BRACKETS, subscript if isinstance(subscript, tuple) else [subscript]))
        return {name: value for name, value in given.items() if name != "stream" or value}

    def integer_traits(self, value: int) -> object:
        return value < 2**63

    def translate(self, backend: Backend, args: Sequence[Any], named: Mapping[str, Any]) -> Translation:
        launch, given = split_keywords(named)
        values = self.bind(args, given)
        arguments = list(map(self._examine, self.names, map(self._as_declared, itertools.count(), values)))
        key = (backend.info.compute, *map(_traits, arguments))
        if key not in self._variants:
            self._variants[key] = self._compile(backend, arguments)
        kernel, options = self._variants[key]
        parameters = kernel.entries(backend)[0].parameters
        origins = [name if name in self.names else "" for name, _ in parameters]
        return Translation(kernel, [value for item in arguments for value in _passed(item)], options | launch, origins)

    def _as_declared(self, position: int, value: Any) -> Any:
        """A number takes its type from the function's signature, if `@cuda.jit` was given one."""
        if len(self._declared) != 1 or not isinstance(value, NUMBERS):
            return value
        kind = self._declared[0][position]
        return np.dtype(str(kind)).type(value) if isinstance(kind, numba.types.Number) else value

    def _examine(self, name: str, value: Any) -> Any:
        """Returns an `ArrayArgument`, a `NumberArgument` or a `TupleArgument`."""
        if isinstance(value, tuple):
            items = [self._examine(name, item) for item in value]
            return TupleArgument(items, numba.types.BaseTuple.from_types(list(map(_numba_type, items)), type(value)))
        if isinstance(value, enum.Enum):
            return self._examine(name, value.value)._replace(kind=numba.typeof(value))
        if isinstance(value, NUMBERS):
            return NumberArgument(number := np.asarray(value)[()], numba.from_dtype(number.dtype))
        if not (array := as_array(self.name, name, value)):
            raise ArgumentError(f"{self.name}: `{name}` needs an array or a number, but got {describe(value)}")
        # A launch copies a host array to the device in C order.
        return array._replace(strides=c_strides(array.shape)) if array.is_on_host else array

    def _compile(self, backend: Backend, arguments: list[Any]) -> NumbaVariant:
        options = {name: value for name, value in self._jit.targetoptions.items() if name in COMPILER_OPTIONS}
        signature, compute = tuple(map(_numba_type, arguments)), backend.info.compute
        options |= {"opt": False} if options.get("debug") else {"lineinfo": True}
        try:
            with _compiling_for(compute):
                ptx, _ = cuda.compile_ptx(self.function, signature, cc=compute, **options)
                if calls := _undefined_in(ptx):
                    ptx = linked_ptx(self._jit, signature, compute, options, calls)
        except (numba.NumbaError, cuda.core.errors.NumbaError) as error:
            raise _compile_error(error, self.function) from None
        if undefined := _undefined_in(ptx):
            raise Unsupported(
                f"{self.name} calls {', '.join(undefined)}, from a library that only Numba's launch links"
            )
        (kernel,) = parse(ptx).kernels
        ptx = EXCEPTION_CODE.sub(r"{ .reg .pred %raises; setp.gt.s32 %raises, \1, 0; @%raises trap; } \g<0>", ptx)
        name = re.sub(r"\W", "_", self.name, flags=re.ASCII)
        ptx, variables = _with_shared_names(ptx.replace(kernel.name, name), self.function)
        leaves = [leaf for item in zip(self.names, arguments) for leaf in _leaves(*item)]
        ranks = {offset: rank for (_, rank), offset in zip(leaves, kernel.parameter_offsets) if rank}
        parameters = [parameter for parameter, _ in leaves]
        description = VariantDescription(ptx, name, self.function, parameters, WORDING, ranks, variables)
        return NumbaVariant(kernel_from(description), {"cooperative": True} if GRID_SYNC in calls else {})


@contextlib.contextmanager
def _compiling_for(compute: tuple[int, int]) -> Iterator[None]:
    """Numba compiles the device functions that a kernel calls for the GPU that it finds, and with no lines."""
    compile_helper = dispatcher.compile_cuda

    def compile_with_lines(*args: Any, **named: Any) -> Any:
        return compile_helper(*args, **named | {"lineinfo": not named.get("debug")})

    device = types.SimpleNamespace(compute_capability=compute)
    with (
        mock.patch.multiple(dispatcher, get_current_device=lambda: device, compile_cuda=compile_with_lines),
        # numba-cuda 0.30 registers this function at its first compilation, and NumPy 2.5 has dropped it.
        mock.patch.object(np, "row_stack", getattr(np, "row_stack", lambda arrays: np.vstack(arrays)), create=True),
    ):
        yield


def _undefined_in(ptx: str) -> list[str]:
    program = parse(ptx)
    return sorted(program.prototypes.keys() - program.functions.keys() - BUILT_IN)


def _traits(item: Any) -> object:
    return (item.dtype, len(item.shape), item.is_contiguous) if isinstance(item, ArrayArgument) else item.kind


def _numba_type(item: Any) -> Any:
    if isinstance(item, ArrayArgument):
        return numba.types.Array(numba.from_dtype(item.dtype), len(item.shape), "C" if item.is_contiguous else "A")
    return item.kind


def _leaves(name: str, item: Any) -> Iterator[tuple[Parameter, int]]:
    """Yields the PTX parameters that stand for one of the function's, as `_passed` yields their values.

    The pointer to a contiguous array comes with its rank.
    """
    if isinstance(item, TupleArgument):
        for index, part in enumerate(item.items):
            yield from _leaves(f"{name}[{index}]", part)
    elif isinstance(item, ArrayArgument):
        rank, element = len(item.shape), None if item.dtype.names else _scalar(item.dtype)
        yield from ((Parameter(f"{name}.{part}", INTEGER), 0) for part in ("meminfo", "parent", "size", "itemsize"))
        yield Parameter(name, Pointer(f"{item.dtype}*", element)), rank * item.is_contiguous
        for part, axis in itertools.product(("shape", "strides"), range(rank)):
            yield Parameter(f"{name}.{part}[{axis}]", INTEGER), 0
    else:
        values = _passed(item)
        names = [f"{name}.real", f"{name}.imag"] if len(values) == 2 else [name]
        yield from ((Parameter(own, _scalar(value.dtype)), 0) for own, value in zip(names, values))


def _passed(item: Any) -> Sequence[Any]:
    if isinstance(item, ArrayArgument):
        size, itemsize = math.prod(item.shape), item.dtype.itemsize
        return (0, 0, size, itemsize, item.memory(), *item.shape, *(step * itemsize for step in item.strides))
    if isinstance(item, TupleArgument):
        return [value for part in item.items for value in _passed(part)]
    value = item.value
    if value.dtype.kind == "c":
        return value.real, value.imag
    return (value.view(np.int64) if value.dtype.kind in "mM" else value,)


def _scalar(dtype: DType) -> Scalar:
    return Scalar(str(dtype), dtype)


def _with_shared_names(ptx: str, function: Any) -> tuple[str, dict[str, CppType]]:
    """Numba numbers the shared arrays in the order of the source. Where all are the kernel's own, this names them."""
    numbers = sorted(set(map(int, SHARED_SYMBOL.findall(ptx))))
    declared = list(_shared_arrays(function)) if numbers else []
    if len(declared) != len(numbers) or len({name for name, _ in declared}) != len(declared):
        return ptx, {}
    # The suffix keeps them apart from PTX's own words.
    symbols = {number: f"{name}_in_shared" for number, (name, _) in zip(numbers, declared)}
    variables = {symbol: kind for symbol, (_, kind) in zip(symbols.values(), declared) if kind}
    return SHARED_SYMBOL.sub(lambda match: symbols[int(match[1])], ptx), variables


def _shared_arrays(function: Any) -> Iterator[tuple[str, CppType | None]]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return
    scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    assignments = sorted(
        (node for node in ast.walk(tree) if isinstance(node, ast.Assign)), key=lambda node: node.lineno
    )
    for node in assignments:
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(called) as call) if ast.unparse(called).endswith("shared.array"):
                yield (name if name.isascii() else "shared"), _declared_type(call, scope)


def _declared_type(call: ast.Call, scope: dict[str, Any]) -> CppType | None:
    """Returns None if the shape or the type depends on the kernel's own variables."""
    nodes = dict(zip(("shape", "dtype"), call.args)) | {item.arg: item.value for item in call.keywords if item.arg}
    try:
        shape, element = (eval(ast.unparse(nodes[name]), scope) for name in ("shape", "dtype"))
    except NameError:
        return None
    dtype = np.dtype(str(element) if isinstance(element, numba.types.Number | numba.types.Boolean) else element)
    return FixedArray("", _scalar(dtype), tuple(np.atleast_1d(shape).tolist()))


def _compile_error(error: Any, function: Any) -> CompileError:
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error))
    lines = re.split(r'\n(?:During: |File "|There are \d+ candidate)', text)[0].splitlines()
    reason = [line.strip() for line in lines if line.strip() and not line.startswith("Failed in ")]
    # Some errors have no place of their own, but the step of type inference that raised them does.
    steps = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    places = [place for item in (*steps, error) if (place := getattr(item, "loc", None))]
    line = next((place.line for place in places if place.filename == function.__code__.co_filename), None)
    line = line or function.__code__.co_firstlineno
    return CompileError("\n  ".join([*reason, source_of_function(function).quote(line)]), line)
