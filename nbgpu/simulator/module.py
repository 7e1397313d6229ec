"""A program on a simulated device: its variables and its kernels, each made on first use."""

import contextlib
import ctypes
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nbgpu import errors
from nbgpu.backend import ImmediatePlan, LaunchShape, NamesFor, Plan, Stream, resident_blocks
from nbgpu.compiler.assembler import Binary
from nbgpu.dtypes import Array
from nbgpu.faults import Fault, Names, NotSimulated, Site
from nbgpu.info import Info
from nbgpu.ptx.opcode import type_bytes
from nbgpu.ptx.syntax import Variable
from nbgpu.ptx.variables import initial_values
from nbgpu.recent import keep_latest
from nbgpu.simulator import addresses, limits
from nbgpu.simulator.checks.cluster_lifetime import ClusterLifetime
from nbgpu.simulator.checks.races.checker import RaceChecker, StrictRaceChecker
from nbgpu.simulator.checks.scoreboard import Scoreboard
from nbgpu.simulator.checks.uninitialized import UninitializedChecker
from nbgpu.simulator.engine import scheduler
from nbgpu.simulator.engine.machine import Machine
from nbgpu.simulator.engine.plugin import Plugin
from nbgpu.simulator.engine.workspace import Geometry, Workspace, block_bytes
from nbgpu.simulator.executable import Executable, PluginKinds
from nbgpu.simulator.hidden_locals import HiddenLocals, NothingHidden
from nbgpu.simulator.launch import LaunchRunner
from nbgpu.simulator.memoization import LaunchMemo
from nbgpu.simulator.memory.heap import Allocation, Heap
from nbgpu.simulator.memory.paging import PrivateHeap
from nbgpu.simulator.settings import SETTINGS
from nbgpu.simulator.state.access import Space
from nbgpu.simulator.streams.checker import StreamChecker
from nbgpu.simulator.streams.facts import TRIGGER
from nbgpu.simulator.streams.recorder import ShadowKeeper

# The lifetime check comes first: it notes an access before the race checker starts a new epoch for its release.
CHECKERS: PluginKinds = (ClusterLifetime, RaceChecker, Scoreboard, UninitializedChecker)
STRICT_CHECKERS: PluginKinds = (ClusterLifetime, StrictRaceChecker, Scoreboard, UninitializedChecker)
GRID_WORKSPACE_BYTES = 8  # What `grid.sync()` counts in.
STACK_BYTES = 1024  # The driver's default, for a thread's recursive calls.
BLOCKS_PER_STARTER = 3  # With `try_cancel`, one block in so many starts at first, so that there is work to steal.
KEPT_WORKSPACES, LARGEST_KEPT_BYTES = 8, 8 << 20
# After a launch of so many warp steps, it costs little to see whether it has filled a buffer of so many bytes for each.
FEWEST_STEPS_TO_SCAN, BYTES_SCANNED_FOR_A_STEP = 4096, 64


class DeviceState:
    """Owns what the programs of one device share. One launch runs at a time."""

    def __init__(self, info: Info) -> None:
        self.info, self.heap, self.lock = info, Heap(), threading.RLock()
        self.stack_limit = STACK_BYTES
        self.streams = StreamChecker(self.heap, self.lock, has_dependent_launches=info.compute >= (9, 0))
        self.workspaces: dict[tuple[Executable, Geometry], Workspace] = {}  # The latest last.
        self.memo = LaunchMemo(self.heap)


class SimulatedImage:
    """A loaded program. It owns the module's variables, and each kernel's machine code."""

    def __init__(self, device: DeviceState, binary: Binary, variables: Mapping[str, Any]) -> None:
        self.device, self.binary, self.program = device, binary, binary.program
        self._variables: dict[str, Allocation] = dict(variables)
        self._declarations = {name: item for name, item in self.program.variables.items() if item.space != "shared"}
        self._executables: dict[tuple[str, PluginKinds], Executable] = {}
        self._geometry = functools.lru_cache(maxsize=64)(self._plan_geometry)

    def launcher(self, symbol: str, names_for: NamesFor) -> "SimulatedLauncher":
        return SimulatedLauncher(self, symbol, names_for)

    def variable(self, symbol: str) -> Allocation:
        with self.device.lock:
            if symbol not in self._variables:
                variable = self._declarations[symbol]
                space = Space[variable.space.upper()]
                allocation = self._variables[symbol] = self.device.heap.allocate(variable.size_bytes, space, symbol)
                allocation.buffer.define_all()  # Variables start as zero.
                content = self._initial_bytes(variable)[: variable.size_bytes]
                allocation.buffer.data[: len(content)] = np.frombuffer(content, np.uint8)
            return self._variables[symbol]

    def executable(self, symbol: str, kinds: PluginKinds) -> Executable:
        if (symbol, kinds) not in self._executables:
            binary = self.binary.plain if any(kind.runs_plain_build for kind in kinds) else self.binary
            executable = Executable(binary.program, symbol, kinds)
            self._declarations |= executable.kernel.variables
            for name in executable.kernel.variables:
                self.variable(name)
            self._executables[symbol, kinds] = executable
        return self._executables[symbol, kinds]

    def run(
        self,
        symbol: str,
        shape: LaunchShape,
        arguments: bytes,
        names: Callable[[], Names],
        plugins: Sequence[Plugin],
        private_heap: Callable[[Heap], Heap] | None = None,
        clusters: Array | None = None,
    ) -> None:
        """Runs a launch, or only some of its `clusters`, and raises the error that the user sees."""
        names = functools.cache(names)
        try:
            with self.device.lock:
                executable = self.executable(symbol, tuple(map(type, plugins)))
                self._run(executable, shape, arguments, names, plugins, private_heap, clusters)
        except Fault as fault:
            error = names().error(fault)
        else:
            return
        raise error  # Out here, it does not keep the launch's memory alive: a notebook holds on to its last error.

    def find_hidden_bug(
        self, symbol: str, shape: LaunchShape, arguments: bytes, names: Callable[[], Names]
    ) -> errors.Error | None:
        if shape.cooperative or not (program := names().unoptimized()):
            return None
        variables = {name: item for name, item in self._variables.items() if not name.startswith("$")}
        image = SimulatedImage(self.device, dataclasses.replace(self.binary, program=program), variables)
        plugins = [*(kind() for kind in CHECKERS), check := HiddenLocals()]
        try:
            with contextlib.suppress(NothingHidden):
                private = functools.partial(PrivateHeap, contents=())
                image.run(symbol, shape, arguments, names, plugins, private, np.zeros(1, np.int64))
        except (errors.Error, errors.KernelWarning) as error:
            if check.has_found and isinstance(error, errors.OutOfBounds | errors.UninitializedRead):
                return error.with_traceback(None)
        return None

    def _run(
        self,
        executable: Executable,
        shape: LaunchShape,
        arguments: bytes,
        names: Callable[[], Names],
        plugins: Sequence[Plugin],
        private_heap: Callable[[Heap], Heap] | None,
        clusters: Array | None,
    ) -> None:
        device, kernel = self.device, executable.kernel
        block_count = math.prod(shape.grid_dim)
        if clusters is not None:
            block_count = len(clusters) * math.prod(shape.cluster_dim or ())
        geometry, wave_limit, needed = self._geometry(executable, shape, block_count)
        if needed > geometry.capacity:
            size_bytes = block_bytes(kernel, math.prod(shape.block_dim), shape.shared_mem_bytes)
            raise limits.too_many_waiting(names().kernel, needed, size_bytes)
        device.heap.collect()
        heap = private_heap(device.heap) if private_heap else device.heap
        counter = heap.allocate(GRID_WORKSPACE_BYTES) if shape.cooperative else None
        if counter:
            counter.buffer.define_all()
        kept = device.workspaces.pop((executable, geometry), None)
        workspace = kept or self._new_workspace(executable, plugins, geometry, names)
        workspace.reset()
        launch = workspace.launch
        launch.grid_dim[:], launch.block_count, launch.wave_limit = shape.grid_dim, block_count, wave_limit
        launch.cluster_counts[:] = [blocks // size for blocks, size in zip(shape.grid_dim, launch.cluster_dim)]
        launch.chosen_clusters = 0 if clusters is None else clusters.ctypes.data
        launch.stack_limit = device.stack_limit
        launch.grid_workspace = counter.address if counter else 0
        ctypes.memmove(launch.arguments.data, arguments, min(len(arguments), kernel.function.parameter_offsets[-1]))
        machine = Machine(kernel, executable.library.code, workspace, heap, plugins, arguments, names)
        machine.point_at_heap()
        launch.waived_loads = executable.waived_loads(names) if machine.heeds_comments else 0
        try:
            device.heap.is_in_use = heap.is_in_use = True
            LaunchRunner(executable, machine, plugins, geometry.resident_limit).run()
            if heap is device.heap and launch.warp_steps >= FEWEST_STEPS_TO_SCAN:
                _drop_needless_validity(launch, heap)
        finally:
            machine.call(scheduler.end_launch)
            machine.services.clear()  # They refer to the machine, whose memory should go now.
            device.heap.is_in_use = heap.is_in_use = False
            heap.end_launch()
            if launch.prepared_slots * workspace.block_bytes <= LARGEST_KEPT_BYTES:
                keep_latest(device.workspaces, (executable, geometry), workspace, KEPT_WORKSPACES)

    def _new_workspace(
        self, executable: Executable, plugins: Sequence[Plugin], geometry: Geometry, names: Callable[[], Names]
    ) -> Workspace:
        try:
            workspace = Workspace(executable.kernel, plugins, geometry, self.device.info)
        except MemoryError:
            raise limits.too_large(names().kernel) from None
        workspace.launch.fast_paths = executable.fast_paths.ctypes.data
        workspace.symbols[:] = [self.variable(name).address for name in executable.kernel.variables]
        return workspace

    def _plan_geometry(self, executable: Executable, shape: LaunchShape, block_count: int) -> tuple[Geometry, int, int]:
        """Also returns how many blocks start side by side, and how many must. Neither depends on the host computer."""
        kernel, threads, size = executable.kernel, math.prod(shape.block_dim), math.prod(shape.cluster_dim or ())
        size_bytes = block_bytes(kernel, threads, shape.shared_mem_bytes)
        resident = resident_blocks(shape, self.binary.resources[kernel.function.name], self.device.info)
        resident = max(resident - resident % size, size)
        capacity = min(resident, block_count, limits.THREAD_STATE_LIMIT_BYTES // size_bytes // size * size)
        wave = min(limits.WAVE_THREADS // threads, limits.WAVE_BYTES // size_bytes, capacity)
        if "clusterlaunchcontrol.try_cancel" in kernel.opcode_names and not shape.cooperative:
            wave = min(wave, block_count // BLOCKS_PER_STARTER)
        geometry = Geometry(shape.block_dim, shape.cluster_dim, shape.shared_mem_bytes, resident, capacity)
        needed = block_count if shape.cooperative else size
        return geometry, max(wave - wave % size, needed), needed

    def _initial_bytes(self, variable: Variable) -> bytes:
        size_bytes = type_bytes(variable.type) or 1
        values = (
            value if isinstance(value, int) else self.address_of(value[0].name) + value[0].offset >> value[1]
            for value in initial_values(variable)
        )
        return b"".join((value % (1 << 8 * size_bytes)).to_bytes(size_bytes, "little") for value in values)

    def address_of(self, name: str) -> int:
        if name in self.program.functions:
            return addresses.function_address(name)
        if name not in self._variables and name not in self._declarations:
            raise NotSimulated(Site((), 0), f"the symbol `{name}`")
        return self.variable(name).address


class SimulatedLauncher:
    """Launches one kernel. Every launch is checked, and has ended when the call returns."""

    def __init__(self, image: SimulatedImage, symbol: str, names_for: NamesFor) -> None:
        self._image, self._symbol, self._names_for = image, symbol, names_for
        self._may_trigger = TRIGGER in image.program.text
        self._has_checked_locals = False

    def plan(self, bounded: Sequence[int], shape: LaunchShape, check: str) -> Plan:
        launch = functools.partial(self._launch, STRICT_CHECKERS if check == "strict" else CHECKERS)
        return ImmediatePlan(self._image.program.functions[self._symbol], bounded, shape, launch)

    def _launch(self, kinds: PluginKinds, shape: LaunchShape, arguments: bytes, stream: Stream) -> None:
        image, names = self._image, functools.partial(self._names_for, arguments)

        def run(recorder: Plugin) -> None:
            hidden = None if self._has_checked_locals else image.find_hidden_bug(self._symbol, shape, arguments, names)
            self._has_checked_locals = hidden is None
            image.run(self._symbol, shape, arguments, names, [*(kind() for kind in kinds), recorder])
            if hidden:  # The launch's own report comes first, since it counts every thread.
                raise hidden

        heeds_comments = SETTINGS.get().waivers and kinds is CHECKERS
        start: Callable[[ShadowKeeper], None] = run
        if SETTINGS.get().is_in_program and not (shape.dependent or self._may_trigger):
            key = self, kinds, shape, arguments, image.device.stack_limit
            start = functools.partial(image.device.memo.run, key, run)
        with image.device.lock:
            image.device.streams.launch(stream, start, names, heeds_comments, shape.dependent, self._may_trigger)


def _drop_needless_validity(launch: ctypes.Structure, heap: Heap) -> None:
    for allocation in filter(None, map(heap.find, {entry.start for entry in launch.tlb if entry.validity})):
        if allocation.buffer.size_bytes <= BYTES_SCANNED_FOR_A_STEP * launch.warp_steps:
            allocation.buffer.drop_needless_validity()
