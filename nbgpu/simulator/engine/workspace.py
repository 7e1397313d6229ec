"""The memory in which a kernel's resident blocks live. It serves one launch after another of the same shape."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nbgpu.dtypes import Array, DType
from nbgpu.faults import Dim
from nbgpu.info import Info
from nbgpu.simulator import addresses
from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.simulator.memory.heap import sparse_zeros
from nbgpu.simulator.state.access import WIDEST_BYTES, BoundedArray, Space
from nbgpu.simulator.state.instrumentation import Instrumentation, state_end
from nbgpu.simulator.state.records import Block, Launch, StackArray, Thread, Warp
from nbgpu.simulator.vectorizer.undo import UNDO_LOG_BYTES
from nbgpu.sizes import WARP_SIZE, round_up, warps_for

PART_ALIGNMENT = 128
SHADOW_BYTES_PER_SHARED_BYTE = 12


class Geometry(NamedTuple):
    """All that a workspace's layout depends on, beside its kernel."""

    block_dim: Dim
    cluster_dim: Dim | None
    dynamic_shared_bytes: int
    resident_limit: int  # How many blocks the simulated GPU holds.
    capacity: int  # How many this workspace does.


def block_bytes(kernel: LinkedKernel, threads: int, dynamic_shared_bytes: int) -> int:
    """Returns roughly what the state of one block takes."""
    words, stack_bytes = kernel.stack_sizes
    shared_bytes = kernel.shared.dynamic_start + dynamic_shared_bytes - kernel.shared.first_byte
    thread_bytes = 8 * words + 2 * stack_bytes + Thread.stride
    warp_bytes = 8 * WARP_SIZE * kernel.entry.slots.size + Warp.stride
    return threads * thread_bytes + warps_for(threads) * warp_bytes + SHADOW_BYTES_PER_SHARED_BYTE * shared_bytes


class Workspace:
    """Owns one mapping, of which only the pages that a launch touches cost anything."""

    def __init__(
        self, kernel: LinkedKernel, plugins: Sequence[Instrumentation], geometry: Geometry, info: Info
    ) -> None:
        block_dim, cluster_dim, dynamic_bytes, resident_limit, capacity = geometry
        threads = math.prod(block_dim)
        warps = warps_for(threads)
        words, stack_bytes = kernel.stack_sizes
        offsets = kernel.function.parameter_offsets
        shared_end = kernel.shared.dynamic_start + dynamic_bytes
        shared_stride = round_up(shared_end, WIDEST_BYTES)
        shared_bytes = capacity * shared_stride
        stacks_bytes = capacity * threads * stack_bytes + WIDEST_BYTES
        parts = self._allocate_parts(
            # These two come first, so that `reset` clears them, from `Launch.fuel` on, in one call.
            launch=(np.uint8, state_end(plugins)),
            finish_times=(np.uint64, min(resident_limit, max(capacity, 1))),
            code=(np.uint64, len(kernel.routines)),
            symbols=(np.uint64, len(kernel.variables)),
            local_variables=(StackArray.dtype, len(kernel.local_numbers)),
            parameters=(BoundedArray.dtype, len(kernel.function.parameters)),
            arguments=(np.uint8, offsets[-1] + WIDEST_BYTES),
            queue=(np.uint32, capacity),
            blocks=(Block.dtype, capacity),
            warps=(Warp.dtype, capacity * warps),
            threads=(Thread.dtype, capacity * threads),
            waiting=(np.int64, capacity * threads),
            registers=(np.uint64, capacity * warps * WARP_SIZE * kernel.entry.slots.size),
            call_registers=(np.uint64, capacity * threads * words),
            undo_log=(np.uint8, UNDO_LOG_BYTES),
            shared=(np.uint8, 4 * shared_bytes),
            stacks=(np.uint8, 4 * stacks_bytes),
        )
        self.address = parts["launch"].ctypes.data
        launch = self.launch = Launch.struct.from_address(self.address)
        self.blocks, self.warps, self.threads = parts["blocks"], parts["warps"], parts["threads"]
        self.waiting = parts["waiting"]  # Where the scheduler lists a helper's threads.
        self.code, self.symbols, self.shared = parts["code"], parts["symbols"], parts["shared"][:shared_bytes]
        self._fresh = self.address + Launch.struct.fuel.offset
        self._fresh_bytes = parts["code"].ctypes.data - self._fresh
        self.block_bytes = block_bytes(kernel, threads, dynamic_bytes)

        for name in parts.keys() - {"launch", "arguments", "waiting", "shared", "stacks"}:  # The rest are pointers.
            setattr(launch, name, parts[name].ctypes.data)
        launch.threads_per_block, launch.warps_per_block, launch.capacity = threads, warps, capacity
        launch.block_dim[:], launch.cluster_dim[:] = block_dim, cluster_dim or (1, 1, 1)
        launch.cluster_size, launch.is_explicit_cluster = math.prod(launch.cluster_dim), cluster_dim is not None
        launch.resident_limit, launch.sm_count = len(parts["finish_times"]), info.sm_count
        launch.warps_per_sm, launch.entry_pc = info.warps_per_multiprocessor, kernel.bases[kernel.entry]
        launch.has_calls = len(kernel.routines) > 1
        launch.has_cluster_barriers = "barrier.cluster.wait" in kernel.opcode_names
        launch.register_words, launch.call_words, launch.stack_bytes = kernel.entry.slots.size, words, stack_bytes
        launch.dynamic_shared_bytes, launch.shared_stride = dynamic_bytes, shared_stride
        launch.shared_start, launch.shared_end = kernel.shared.first_byte, shared_end
        _set_storage(launch.shared, Space.SHARED, parts["shared"], shared_bytes)
        _set_storage(launch.stacks, Space.LOCAL, parts["stacks"], stacks_bytes)
        launch.arguments.data, launch.arguments.space = parts["arguments"].ctypes.data, Space.PARAM

        spans = [routine.spans[name] for routine, name in kernel.local_numbers]
        parts["local_variables"][:] = [(span.start, len(span)) for span in spans]
        launch.local_variable_count = len(spans)
        launch.parameter_count = len(kernel.function.parameters)
        for index, (parameter, offset) in enumerate(zip(kernel.function.parameters, offsets)):
            start = addresses.middle_of(addresses.FIRST_PARAMETER + index) + offset
            parts["parameters"][index] = start, parameter.size_bytes, offset, ctypes.addressof(launch.arguments)
        self.shared_arrays = kernel.shared.arrays(dynamic_bytes)
        for tag, (_, offset, size_bytes) in self.shared_arrays.items():
            start = addresses.SHARED_BASE + (tag << addresses.SHARED_TAG_SHIFT) + offset
            launch.shared_arrays[tag] = BoundedArray.struct(start, size_bytes, offset, ctypes.addressof(launch.shared))

    def reset(self) -> None:
        ctypes.memset(self._fresh, 0, self._fresh_bytes)

    def _allocate_parts(self, **shapes: tuple[Any, int]) -> dict[str, Array]:
        dtypes: list[DType] = [np.dtype(dtype) for dtype, _ in shapes.values()]
        sizes = [dtype.itemsize * length for dtype, (_, length) in zip(dtypes, shapes.values())]
        starts = np.cumsum([0, *(round_up(size, PART_ALIGNMENT) for size in sizes)]).tolist()
        self._memory = sparse_zeros(starts[-1])
        return {
            name: self._memory[start:][:size].view(dtype)
            for name, dtype, start, size in zip(shapes, dtypes, starts, sizes)
        }


def _set_storage(storage: Any, space: Space, planes: Array, size_bytes: int) -> None:
    """The data comes first, then its validity, and then its origins, which take twice as much."""
    storage.data, storage.validity, storage.origins = (planes.ctypes.data + plane * size_bytes for plane in range(3))
    storage.size_bytes, storage.space = size_bytes, space
