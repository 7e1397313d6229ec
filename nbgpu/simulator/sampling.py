"""Runs a few blocks of a launch that another device is about to make, to find what only the simulator can.

Blocks may run in any order, so what some of them do on their own, a GPU may do too. Their memory is a private copy,
fetched a piece at a time as threads touch it. Whatever else goes wrong here may come from the missing blocks, or from
an address that only the GPU knows, so it ends the sample with nothing to report.
"""

import ctypes
import warnings
from collections.abc import Callable, Mapping

import numpy as np

from nbgpu import errors
from nbgpu.backend import LaunchShape, Memory, NamesFor
from nbgpu.compiler.assembler import Binary, Resources
from nbgpu.dtypes import Array
from nbgpu.faults import Names
from nbgpu.info import Info
from nbgpu.ptx.program import parse
from nbgpu.simulator.checks.races.checker import RaceChecker
from nbgpu.simulator.checks.races.report import Race
from nbgpu.simulator.engine.machine import Machine
from nbgpu.simulator.engine.plugin import Plugin
from nbgpu.simulator.libc.output import Silence
from nbgpu.simulator.memory.heap import Allocation, Buffer, sparse_zeros
from nbgpu.simulator.memory.translation import PagerCallback
from nbgpu.simulator.module import CHECKERS, DeviceState, SimulatedImage
from nbgpu.simulator.settings import launch_settings
from nbgpu.simulator.state.access import DEFINED, PAGE_SHIFT, WIDEST_BYTES, Space, TranslationStatus

PIECE_BYTES = 16 << PAGE_SHIFT
MOST_WARP_STEPS = 200_000
WARP_STEPS_AFTER_FAULT = 4_000  # For as long as the cure may depend on which other threads race too.
# Some of each family of instruction, to load what the first kernel would.
WARM_UP = """.version 7.0
.target sm_75
.address_size 64
.visible .entry warm_up(.param .u64 x) {
  .reg .pred %p<2>; .reg .b32 %r<3>; .reg .f32 %f<3>; .reg .b64 %rd<4>;
  .shared .align 4 .b8 tile[4];
  ld.param.u64 %rd1, [x]; cvta.to.global.u64 %rd1, %rd1;
  mov.u32 %r1, %tid.x; mad.lo.s32 %r2, %r1, 2, 1; setp.ne.s32 %p1, %r2, 1;
  @%p1 bra DONE;
  mul.wide.s32 %rd2, %r1, 4; add.s64 %rd3, %rd1, %rd2; ld.global.f32 %f1, [%rd3]; cvt.rn.f32.s32 %f2, %r2;
  fma.rn.f32 %f2, %f1, %f1, %f2; st.shared.f32 [tile], %f2; bar.sync 0; st.global.f32 [%rd3], %f2;
DONE:
  ret;
}
"""

Read = Callable[[int, int], bytes | None]  # Takes an offset and a size. None means that those bytes cannot be had.


class _Abandoned(Exception):
    """Ends a sample with nothing to report."""


class SampledLaunch(Plugin):
    """Owns a private device, and ends its one launch at a limit of steps."""

    is_brief = True
    services = (Silence,)
    fuel = 1 << 15

    def __init__(self, info: Info) -> None:
        self._device = DeviceState(info)
        self._last_step, self._has_fault = MOST_WARP_STEPS, False
        self._sources: dict[Buffer, tuple[Read, Array]] = {}  # With a flag for each page that has been filled.
        self._pager = PagerCallback(self._fill_page)

    def allocate(self, size_bytes: int, read: Read, space: str = "global", symbol: str = "") -> Memory:
        buffer = Buffer(Space[space.upper()], size_bytes, sparse_zeros(size_bytes + WIDEST_BYTES))
        pages = np.zeros((size_bytes >> PAGE_SHIFT) + 1, bool)
        buffer.record.pages = pages.ctypes.data
        buffer.track_validity(is_defined=False)  # Or the first store of poison would mark all the rest as defined.
        self._sources[buffer] = read, pages
        return self._device.heap.view(self._device.heap.adopt(buffer, 0), 0, size_bytes, symbol)

    def run(
        self,
        binary: Binary,
        symbol: str,
        shape: LaunchShape,
        arguments: bytes,
        variables: Mapping[str, Memory],
        names_for: NamesFor,
    ) -> errors.LocatedError | errors.KernelWarning | None:
        """Returns the report of a race or an uninitialized read, or the warning that a simulated launch would give."""
        image, plugins = SimulatedImage(self._device, binary, variables), [*(kind() for kind in CHECKERS), self]
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                image.run(symbol, shape, arguments, lambda: names_for(arguments), plugins, clusters=_neighbours(shape))
            except (errors.DataRace, errors.UninitializedRead) as error:
                return error.with_traceback(None)
            except (errors.Error, _Abandoned):
                pass
            finally:
                self._sources.clear()
        return next((item.message for item in caught if isinstance(item.message, errors.KernelWarning)), None)

    def start(self, machine: Machine) -> None:
        machine.launch.pager = self._pager.address

    def inspect(self, machine: Machine) -> None:
        self._pager.raise_failure()
        if machine.launch.fault_count:  # A thread that has ended early leaves its part unwritten.
            raise _Abandoned
        if machine.held_fault and not self._has_fault:
            self._last_step, self._has_fault = machine.launch.warp_steps + WARP_STEPS_AFTER_FAULT, True
        is_settled = isinstance(machine.held_fault, Race) and machine.held_fault.has_final_cure
        if is_settled or machine.launch.warp_steps > self._last_step:
            next(item for item in machine.plugins if isinstance(item, RaceChecker)).finish(machine)  # It may warn.
            raise machine.held_fault or _Abandoned

    def _fill_page(self, address: int) -> int:
        allocation = self._device.heap.find(address)
        assert isinstance(allocation, Allocation)
        buffer, offset = allocation.buffer, allocation.offset + address - allocation.address
        read, pages = self._sources[buffer]
        start = offset - offset % PIECE_BYTES
        if (content := read(start, min(PIECE_BYTES, buffer.size_bytes - start))) is None:
            return TranslationStatus.FAULT
        buffer.data[start : start + len(content)] = np.frombuffer(content, np.uint8)
        ctypes.memset(buffer.record.validity + start, DEFINED, len(content))
        pages[start >> PAGE_SHIFT : start + PIECE_BYTES >> PAGE_SHIFT] = True
        return TranslationStatus.DONE


def warm_up() -> None:
    """Does what only a process's first sample would: above all, it loads the runtime library."""
    sample = SampledLaunch(Info.from_name("H100"))
    address = sample.allocate(4, lambda offset, size_bytes: bytes(size_bytes)).address
    binary = Binary(parse(WARM_UP), b"", {"warm_up": Resources._make([1] * len(Resources._fields))})
    with launch_settings(waivers=False):  # It has no source to find them in.
        sample.run(binary, "warm_up", LaunchShape((1, 1, 1), (1, 1, 1)), address.to_bytes(8, "little"), {}, _no_names)


def _no_names(arguments: bytes) -> Names:
    raise AssertionError("the kernel that warms up has nothing to report")


def _neighbours(shape: LaunchShape) -> Array:
    """Returns the first cluster, and the next along each axis. With no clusters, each block is one."""
    x, y, z = (grid // size for grid, size in zip(shape.grid_dim, shape.cluster_dim or (1, 1, 1)))
    return np.array([0, *(stride for stride, count in ((1, x), (x, y), (x * y, z)) if count > 1)], np.int64)
