"""The public function, and what a fault keeps of its launch. They load the simulator only when they are called."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbgpu.compiler.build import Entry
from nbgpu.errors import ArgumentError, Error, KernelFault, entry_point
from nbgpu.measure.arguments import Snapshot, array_of, leaves_of, map_leaves
from nbgpu.runtime.devices import simulator_like
from nbgpu.runtime.kernel import FAULT_HOOKS, Kernel
from nbgpu.runtime.launch.packed import MOST_COPIED_BYTES, TRACERS
from nbgpu.runtime.regions import LaunchCopy

if TYPE_CHECKING:
    from nbgpu.measure.debugging.trace import Trace

USAGE = "Call it as debug(kernel, ..., grid_dim=blocks, block_dim=threads_per_block)."


@entry_point
def debug(kernel: Kernel | KernelFault | None = None, /, *args: Any, block: Any = 0, **named: Any) -> "Trace":
    """Returns a trace of one launch on the simulator: any variable at any line, who wrote what, and the first NaN.

    It takes the arguments of a launch, and leaves them unchanged. `block` is the index of the block to look at: a
    number or a tuple. A fault is not raised: it is `trace.fault`. Given a fault instead, or nothing after a cell has
    ended in one, it opens that launch at the fault.
    """
    if kernel is None and not (args or named):
        kernel = getattr(sys, "last_value", None)
        if not isinstance(kernel, KernelFault):
            raise ArgumentError(f"the last error was not a kernel's fault\n  {USAGE}")
    if not isinstance(kernel, KernelFault):
        return _trace(kernel, args, named, block, None)
    if not (trace := kernel.reopen and kernel.reopen(kernel)):
        raise ArgumentError(f"the arguments of that launch are no longer at hand\n  {USAGE}")
    return trace


def _trace(
    kernel: Any, args: Sequence[Any], named: Mapping[str, Any], block: Any, fault: KernelFault | None
) -> "Trace":
    from nbgpu.measure.debugging.replay import TracedLaunch
    from nbgpu.measure.debugging.trace import Trace
    from nbgpu.measure.profiling.target import ProfileTarget

    target = ProfileTarget("debug", kernel, args, named)
    index = target.block_index(block)
    return Trace(TracedLaunch(target, fault), index)


def _keep_launch(kernel: Kernel, fault: KernelFault, args: Sequence[Any], named: Mapping[str, Any]) -> None:
    """A notebook holds on to its last error. So small arguments are copied, and no array is kept alive."""
    size_bytes = sum(getattr(array_of(value), "nbytes", 0) for value in leaves_of((args, named)))

    def weaken(value: Any) -> Any:
        array = array_of(value)
        is_at_hand = isinstance(array, np.ndarray) or (array is not None and array.backend.api == "sim")
        return value if array is None or (is_at_hand and size_bytes <= MOST_COPIED_BYTES) else weakref.ref(value)

    with contextlib.suppress(Error, MemoryError, TypeError):  # The fault is what matters.
        fault.reopen = functools.partial(_reopen, kernel, Snapshot(map_leaves(weaken, (args, named))))


def _reopen(kernel: Kernel, arguments: Snapshot, fault: KernelFault) -> "Trace | None":
    def strengthen(value: Any) -> Any:
        if isinstance(value, weakref.ref) and (value := value()) is None:
            raise ReferenceError
        return value

    try:
        args, named = map_leaves(strengthen, arguments.copies(simulator_like(kernel.home().info)))
    except ReferenceError:
        return None
    return _trace(kernel, args, named, fault.block, fault).at(fault)


def _trace_copy(entry: Entry, copy: LaunchCopy, fault: KernelFault) -> "Trace":
    from nbgpu.measure.debugging.copied import CopiedTarget
    from nbgpu.measure.debugging.replay import TracedLaunch
    from nbgpu.measure.debugging.trace import Trace

    return Trace(TracedLaunch(CopiedTarget(entry, copy), fault), fault.block or (0, 0, 0)).at(fault)


FAULT_HOOKS.append(_keep_launch)
TRACERS.append(_trace_copy)
