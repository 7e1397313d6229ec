"""Launches whose caller vouches that only their leading arguments change, and those only in address or value."""

import functools
import operator
import struct
import sys
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nbgpu.compiler.cpp_types import Scalar
from nbgpu.runtime.arguments.packing import Strided
from nbgpu.runtime.interop.extractors import ADDRESS_TO_READ, ADDRESS_TO_WRITE, torch_streams
from nbgpu.runtime.interop.stream_order import OPEN_BLOCKS
from nbgpu.runtime.launch.fast_path_source import CODES
from nbgpu.runtime.launch.prepare import LoadedKernel, PreparedLaunch, record_end
from nbgpu.runtime.scalars import scalar_bytes
from nbgpu.runtime.tensor_map import TensorMap, encoded, moved

RECENT_MAPS = 16
# This function is generated for each number of arguments, because a loop over them would double a launch's cost. It
# only calls the driver, unless a fault awaits its report or PyTorch may be capturing a graph.
FUNCTION = """
def launch({arguments}):
    try:
        pack, record, rest, bare, run, is_settled, {converters}= thread.repeat
        pack(record, 0, {values}rest)
    except Exception:
        pass
    else:
        may_capture = not is_settled and "torch" in MODULES and torch_streams.current()
        if bare and not (OPEN_BLOCKS or attention[0] or may_capture or bare()):
            return
        if not (OPEN_BLOCKS or run()):
            return
    prepare([{arguments}])
"""


def fixed_launch(
    kernel: LoadedKernel, check: str, trailing: Sequence[Any], maps: Mapping[int, TensorMap], options: Mapping[str, Any]
) -> Callable[..., None]:
    """Returns a function of the leading arguments: scalars, and arrays that may be strided.

    Each array must keep its Python type, element type, shape, strides, alignment and stream. For an index in `maps` the
    function takes a bare array, and lays that map over it.
    """
    thread, streams = threading.local(), torch_streams(kernel.backend)

    def prepare(leading: Sequence[Any]) -> None:
        kinds = kernel.entry.types
        args = [value if isinstance(kind, Scalar) else Strided(value) for kind, value in zip(kinds, leading)]
        args = [moved(maps[index], value) if index in maps else value for index, value in enumerate(args)]
        prepared = PreparedLaunch(kernel, [*args, *trailing], options, check)
        prepared.run()
        if not prepared.route.can_repeat or prepared.staging or prepared.copies or OPEN_BLOCKS:
            return
        layout, converters, plan = "<", [], prepared.plan()
        for index, (value, offset) in enumerate(zip(leading, kernel.entry.function.parameter_offsets)):
            code, convert = _converter(prepared, index, type(value), maps.get(index))
            layout += f"{offset - struct.calcsize(layout)}x{code}"
            converters.append(convert)
        # Other launches of this kernel share the record, so each call writes the whole of it.
        rest = bytes(plan.record[struct.calcsize(layout) : record_end(plan)])
        if all(converters):
            pack = struct.Struct(f"{layout}{len(rest)}s").pack_into
            bare = plan.bound_call() if check == "never" and prepared.route.is_direct else None
            # A tensor keeps its stream, so with one on the default stream PyTorch is not capturing.
            tensor_type = getattr(sys.modules.get("torch"), "Tensor", ())
            is_settled = any(isinstance(value, tensor_type) for value in leading) and not streams.current()
            run = prepared.route.repeater(plan.launch)
            thread.repeat = (pack, plan.record, rest, bare, run, is_settled, *converters)

    scope = {"thread": thread, "prepare": prepare, "OPEN_BLOCKS": OPEN_BLOCKS, "MODULES": sys.modules}
    scope |= {"attention": kernel.backend.attention, "torch_streams": streams}
    return types.FunctionType(_code(len(kernel.entry.types) - len(trailing)), scope)


@functools.cache
def _code(count: int) -> types.CodeType:
    def listed(pattern: str) -> str:
        return "".join(pattern.format(index) + ", " for index in range(count))

    source = FUNCTION.format(
        arguments=listed("argument_{}"), converters=listed("convert_{}"), values=listed("convert_{0}(argument_{0})")
    )
    code: types.CodeType = compile(source, "<launch>", "exec").co_consts[0]
    return code


def _converter(
    launch: PreparedLaunch, index: int, python_type: type, model: TensorMap | None
) -> tuple[str, Callable[[Any], Any] | None]:
    """Returns an argument's `struct` code, and what makes it ready for that, if there is a quick way."""
    kind, offset = launch.entry.types[index], launch.entry.function.parameter_offsets[index]
    if isinstance(kind, Scalar):
        if (code := CODES.get(kind.dtype.str[1:], "?")) != "?":  # `struct` refuses a number that does not fit.
            return code, operator.pos
        return f"{kind.size_bytes}s", functools.partial(scalar_bytes, kind)
    address_of = (ADDRESS_TO_WRITE if offset in launch.packing.written_offsets else ADDRESS_TO_READ).get(python_type)
    if model is None or address_of is None:
        return "Q", address_of
    encode = functools.lru_cache(RECENT_MAPS)(functools.partial(encoded, launch.backend, model.tiling))
    return f"{kind.size_bytes}s", lambda array: encode(address_of(array))
