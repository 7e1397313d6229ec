"""Remembers what `PreparedLaunch` found, so that a later call has only to pack its arguments and launch.

A `Repeat` serves any sizes, grid, shared memory and scalars. Where the back end also knows that a launch on buffers
needs no guards, its plan's `repeater` is kept: for that shape, those sizes and the integers that steer its addresses.
"""

import bisect
import itertools
import struct
import sys
import threading
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbgpu.backend import BEFORE, SIZE_FORMAT, BoundCall, Plan
from nbgpu.compiler.cpp_types import ArrayView, CppType, Pointer
from nbgpu.errors import STOPS, KernelFault, trim_traceback
from nbgpu.runtime.arguments.elements import is_map_type
from nbgpu.runtime.arguments.packing import LAUNCH_KEYWORDS
from nbgpu.runtime.arguments.tensor_maps import map_extractors
from nbgpu.runtime.arguments.views import view_extractors
from nbgpu.runtime.buffer import DeviceBuffer
from nbgpu.runtime.interop.extractors import STRIDED_TO_READ, STRIDED_TO_WRITE, TO_READ, TO_WRITE, torch_streams
from nbgpu.runtime.interop.stream_order import OPEN_BLOCKS
from nbgpu.runtime.launch.fast_path_source import Leaf, Signature
from nbgpu.runtime.launch.first_launch import run_with_sample
from nbgpu.runtime.launch.host_repeat import host_repeater
from nbgpu.runtime.launch.prepare import LoadedKernel, PreparedLaunch, record_end
from nbgpu.runtime.launch.shape import shape_limits
from nbgpu.runtime.pointer import ArrayPointer, pointer_extractor
from nbgpu.runtime.scalars import Mismatch

MOST_REMEMBERED = 4096  # In each thread, for each kernel.
MOST_KEYS = 64  # Python cannot compile a very long chain of lookups.
MISSING, REPEATS = object(), object()
CONSTANT_TYPES = (str, int, float, types.NoneType, np.generic)
# The back end's `SHAPE_FORMAT`, with the block and the stream as they lie in a record. So many values follow the sizes.
SHAPE_LAYOUT, AFTER_SIZES = "3I12sI4x8s", 6
OnFault = Callable[[KernelFault, list[Any], dict[str, Any]], None]


class Repeat(NamedTuple):
    """What launches with the same block, options and kinds of array share. It holds none of their arrays."""

    pack: Callable[..., None]  # It takes the record, 0, the arguments' leaves, the sizes and the shape.
    record: bytearray
    block: bytes
    stream: bytes
    most_blocks: int  # These three are a `ShapeLimits`.
    most_shared_bytes: int
    check_shape: Callable[[Any, Any], tuple[int, int, int, int]]
    run: Callable[..., Any]
    takes_arrays: bool  # Whether `run` takes the arrays, to stage them.
    plan: Plan | None  # If it may offer bound calls.


class FastPath:
    """Owns one kernel's launch function, and what each thread has remembered for it."""

    def __init__(self, kernel: LoadedKernel, check: str, on_fault: OnFault) -> None:
        """`on_fault` is called with a launch's own fault, and the arguments of the call."""
        self._kernel, self._check, self._on_fault = kernel, check, on_fault
        self._signature = Signature(kernel.entry, kernel.backend)
        self._lock = threading.Lock()
        self._key_arguments: frozenset[Leaf] | None = None
        self._names: list[str] = []  # The parameters' names cost a compilation, so wait for a call that uses them.
        self._scope: dict[str, Any] = self._signature.scope | {
            "__name__": __name__,
            "MISSING": MISSING,
            "REPEATS": REPEATS,
            "BUFFER": DeviceBuffer,
            "NAMES": self._names,
            "OPEN_BLOCKS": OPEN_BLOCKS,
            "MODULES": sys.modules,
            "torch_streams": torch_streams(kernel.backend),
            "STOPS": STOPS,
            "trim_traceback": trim_traceback,
            "general": self._general,
            "promote": self._promote,
            "note_error": self._note_error,
            "attention": kernel.backend.attention,
            "warned_of_overlap": kernel.warned_of_overlap if check != "strict" else (),
            # Each thread has records of its own, since the driver reads them with the interpreter's lock released.
            "thread": threading.local(),
        }
        self.launch = self._write_function()

    def _write_function(self) -> Any:
        exec(self._signature.function(self._key_arguments), self._scope)
        return self._scope["launch"]

    def _general(
        self, args: list[Any], named: dict[str, Any], grid_dim: Any, block_dim: Any, shared_bytes: Any, stream: Any
    ) -> None:
        shape = {"grid_dim": grid_dim, "block_dim": block_dim, "shared_mem_bytes": shared_bytes, "stream": stream}
        if tuples := _as_tuples(block_dim=block_dim, cluster_dim=named.get("cluster_dim")):
            self.launch(*args, **named | shape | tuples)
            return
        args, named = self._as_given(args, named)
        launch = PreparedLaunch(self._kernel, args, named | shape, self._check)
        run_with_sample(launch)
        options = {name: value for name, value in named.items() if name in LAUNCH_KEYWORDS}
        if len(options) < len(named) and not self._names:
            self._names += ("" if name in LAUNCH_KEYWORDS else name for name, _ in self._kernel.entry.parameters)
        has_key = isinstance(stream, Hashable) and _is_constant((block_dim, *options.values()))
        if has_key and launch.route.can_repeat and not OPEN_BLOCKS:
            with self._lock:
                self._remember(launch, (stream, *options.items()) if options else stream, block_dim)

    def _as_given(self, args: list[Any], named: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The launch function has moved any arguments that came by name into their places."""
        count = next((index for index, value in enumerate(args) if value is MISSING), len(args))
        later = {
            self._names[index]: value for index, value in enumerate(args) if index > count and value is not MISSING
        }
        return args[:count], named | later

    def _note_error(self, error: BaseException, args: list[Any], named: dict[str, Any], *shape: Any) -> None:
        if not isinstance(error, KernelFault) or error.reopen:
            return
        if error.origin and error.origin.symbol == self._kernel.entry.symbol:
            named = named | dict(zip(("grid_dim", "block_dim", "shared_mem_bytes"), shape))
            self._on_fault(error, *self._as_given(args, named))

    def _remember(self, launch: PreparedLaunch, options: object, block_dim: Any) -> None:
        """`options` is the key that the launch function makes of the stream and the other keywords."""
        packing, arrays = launch.packing, self._signature.arrays
        if (run := self._runner(launch)) is None or packing.given.keys() != {leaf.offset for leaf in arrays}:
            return
        if launch.check == "strict" and self._check != "strict":
            self._scope["warned_of_overlap"] = ()
        kinds, bounded = [], sorted(packing.sizes)
        formats: list[str] = []
        befores: dict[int, int] = {}
        for name, kind, offset, _ in arrays:
            extractors = _extractors(launch, kind, is_written=offset in packing.written_offsets)
            try:
                kinds.append(extractors[type(value := packing.given[offset])](value)[0])
            except (LookupError, Mismatch):
                return
            # One launch with a tensor settles that a parameter is written, and one with a buffer does not unsettle it.
            if offset in packing.written_offsets or f"{name}_extractors" not in self._scope:
                self._scope[f"{name}_extractors"] = extractors
            count = bisect.bisect_left(bounded, offset + kind.size_bytes) - bisect.bisect_left(bounded, offset)
            if not is_map_type(kind) and offset + BEFORE in bounded:
                befores[len(formats) - len(arrays) - AFTER_SIZES] = bounded.index(offset + BEFORE)
                formats.append(f"{SIZE_FORMAT}8x")
            else:
                formats.append(SIZE_FORMAT if count == 1 else f"{8 * count}s")
        plan, has_only_buffers = launch.plan(), all(type(value) is DeviceBuffer for value in packing.given.values())
        is_bare = has_only_buffers and launch.route.is_direct and not launch.copies
        *_, block, _, stream = struct.unpack_from(f"<{SHAPE_LAYOUT}", plan.record, plan.shape_offset)
        layout = f"{self._signature.layout(plan.sizes_offset)}{''.join(formats)}{SHAPE_LAYOUT}"
        repeat = Repeat(
            _packer(layout, plan, befores),
            plan.record,
            block,
            stream,
            *shape_limits(launch.entry, launch.backend.info, launch.shape),
            run=run,
            takes_arrays=launch.staging is not None,
            plan=plan if is_bare and self._allow_bound_calls(plan) else None,
        )
        # A plain tuple is quicker to unpack.
        self._make_room().setdefault(options, {REPEATS: {}})[REPEATS][block_dim, *kinds] = tuple(repeat)

    def _runner(self, launch: PreparedLaunch) -> Callable[..., Any] | None:
        """Returns what does all the work of a launch whose record is packed. A true result means that it declined."""
        plan, backend, stream = launch.plan(), launch.backend, launch.route.stream
        if any(copy.home is not backend for copy in launch.copies):
            return None
        run: Callable[..., Any] = plan.launch
        if constants := launch.copies:

            def run() -> None:
                for copy in constants:
                    copy.fill(stream, ())
                plan.launch()

        if launch.staging is None:
            return launch.route.repeater(run)
        repeat = host_repeater(launch, [leaf.offset for leaf in self._signature.arrays], run)
        return launch.route.repeater(repeat) if repeat and launch.route.is_direct else None

    def _make_room(self) -> dict[Any, dict[Any, Any]]:
        """Returns this thread's caches, by launch options, with room for one more item."""
        thread = self._scope["thread"]
        if getattr(thread, "count", MOST_REMEMBERED) >= MOST_REMEMBERED:
            thread.cache = {REPEATS: {}}
            thread.caches, thread.count = {None: thread.cache}, 0
        thread.count += 1
        return thread.caches

    def _allow_bound_calls(self, plan: Plan) -> bool:
        """Makes the launch function look for bound calls by this plan's key arguments, if they are integers."""
        key_arguments = _leaves_in(self._signature, plan.key_arguments)
        if not all(leaf.is_integer for leaf in key_arguments):  # Equal floats may differ in their bits.
            return False
        if len(key_arguments) + len(self._signature.arrays) > MOST_KEYS:
            return False
        if self._key_arguments is None or not key_arguments <= self._key_arguments:
            self._key_arguments = key_arguments | (self._key_arguments or frozenset())
            layout = f"{self._signature.layout(plan.sizes_offset)}{record_end(plan) - plan.sizes_offset}s"
            self._scope["pack"] = struct.Struct(layout).pack_into
            self.launch.__code__ = self._write_function().__code__  # Its callers hold the function itself.
            self._scope["thread"] = threading.local()
        return True

    def _promote(self, cache: dict[Any, Any], plan: Plan, go: BoundCall, axes: tuple[bytes, ...], *keys: Any) -> None:
        if _is_constant(keys):
            self._make_room()
            for key in keys[:-1]:
                cache = cache.setdefault(key, {})
            ending = bytes(plan.record[plan.sizes_offset : record_end(plan)])
            cache[keys[-1]] = (plan.record, ending, plan.repeater(go), *axes)


def _extractors(launch: PreparedLaunch, kind: CppType, *, is_written: bool) -> Mapping[type, Callable[[Any], Any]]:
    if isinstance(kind, ArrayView):
        return view_extractors(kind, STRIDED_TO_WRITE if is_written else STRIDED_TO_READ)
    arrays = TO_WRITE if is_written else TO_READ
    arrays.setdefault(ArrayPointer, pointer_extractor(arrays))
    return arrays if isinstance(kind, Pointer) else map_extractors(launch.backend, arrays)


def _packer(layout: str, plan: Plan, befores: Mapping[int, int]) -> Callable[..., None]:
    """`befores` has the places of the values that are `Bounds`, each with that of its second number among the sizes."""
    pack, pack_size = struct.Struct(layout).pack_into, struct.Struct(f"<{SIZE_FORMAT}").pack_into
    places = [(index, plan.sizes_offset + 8 * place) for index, place in befores.items()]

    def pack_with_befores(record: bytearray, *values: Any) -> None:
        pack(record, *values)
        for index, offset in places:
            pack_size(record, offset, values[index].before_bytes)

    return pack_with_befores if befores else pack


def _as_tuples(**dimensions: Any) -> dict[str, tuple[Any, ...]]:
    """Converts those that are lists or arrays, which cannot be keys."""
    lists = {name: value.tolist() if type(value) is np.ndarray else value for name, value in dimensions.items()}
    return {name: tuple(value) for name, value in lists.items() if type(value) is list}


def _is_constant(key: object) -> bool:
    """A tensor can stand for a number and be a key, and then change its value."""
    return all(map(_is_constant, key)) if isinstance(key, tuple) else isinstance(key, CONSTANT_TYPES)


def _leaves_in(signature: Signature, ranges: Sequence[range]) -> frozenset[Leaf]:
    """A buffer's key has its shape, so of a view only the pointer counts."""
    ends = {leaf: leaf.offset + getattr(leaf.type, "pointer", leaf.type).size_bytes for leaf in signature.leaves}
    return frozenset(
        leaf for leaf, span in itertools.product(ends, ranges) if leaf.offset < span.stop and span.start < ends[leaf]
    )
