"""One launch, which can be run again and again on the simulator from the same memory."""

import contextlib
import functools
import io
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np

from nbgpu.compiler.assembler import Binary
from nbgpu.compiler.build import Entry
from nbgpu.dtypes import Array
from nbgpu.errors import Deadlock, Error, KernelFault, UninitializedRead, trim_traceback
from nbgpu.faults import Dim, unflatten
from nbgpu.measure.debugging.arrays import Arrays, is_users
from nbgpu.measure.debugging.copied import CopiedTarget
from nbgpu.measure.debugging.instrumentation.program import instrument
from nbgpu.measure.debugging.instrumentation.stops import Stop
from nbgpu.measure.debugging.instrumentation.tracer import Enough, Observer, StepTracer
from nbgpu.measure.debugging.memory import HeapSnapshot, buffers_named_in
from nbgpu.measure.profiling.target import ProfileTarget
from nbgpu.simulator.engine.plugin import Plugin
from nbgpu.simulator.memory import textures
from nbgpu.simulator.memory.heap import Allocation
from nbgpu.simulator.module import CHECKERS, STRICT_CHECKERS, SimulatedImage
from nbgpu.simulator.settings import SETTINGS, STILL_RUNNING, launch_settings
from nbgpu.sizes import WARP_SIZE

STEPS_BEFORE_DEADLOCK_CHECK = 1 << 21
ONLY_UNOPTIMIZED = "The optimizer hides this from an ordinary launch, but the debugger's build stops at it."


class _Watchdog:
    """Ends the replays of a launch that never ends, all at one point.

    The simulator cannot see that the traced code is stuck, since its stacks keep changing. So this asks the usual code.
    """

    def __init__(self, deadlocks: Callable[[int], bool | None]) -> None:
        self._deadlocks, self._steps = deadlocks, STEPS_BEFORE_DEADLOCK_CHECK
        self._verdict: bool | None = None

    def __call__(self, steps: int) -> bool:
        if steps >= self._steps and self._verdict is None:
            self._verdict = self._deadlocks(steps)
            self._steps *= 4 if self._verdict is None else 1
        return steps >= self._steps and bool(self._verdict)


class _WholeLaunch(Observer):
    follows_block = False


class TracedLaunch:
    """Owns the snapshot of the launch's memory, and the instrumented program."""

    def __init__(self, target: ProfileTarget, fault: KernelFault | None) -> None:
        """With a `fault`, the launch has already run: the buffers that it may have changed count as unknown."""
        self._fault, self._is_checked = fault, fault is not None
        self.target, self.traced = target, instrument(target.entry)
        self._watchdogs: dict[int | None, _Watchdog] = {}  # By the cluster that runs alone.
        self.main_source = target.entry.build.source
        original, symbol, self._arguments = target.image, target.entry.symbol, target.arguments
        self._runs_alone = not (target.shape.cooperative or _depends_on_other_blocks(target.entry))
        program, heap = original.program, original.device.heap
        with original.device.lock:
            reached = [program.variables[name] for name in program.reachable(symbol) & program.variables.keys()]
            variables = {item.name: original.variable(item.name) for item in reached if item.space != "shared"}
            binary = Binary(self.traced.program, b"", original.binary.resources)
            self._image = SimulatedImage(
                original.device, binary, {name: variables[name] for name in filter(is_users, variables)}
            )
            self.kernel = self._image.executable(symbol, (StepTracer,)).kernel
            roots = buffers_named_in(np.frombuffer(self._arguments, np.uint8), heap)
            roots |= {self._image.variable(name).buffer for name in self.kernel.variables}
            roots |= {memory.buffer for memory in variables.values()}
            words = np.frombuffer(self._arguments, np.uint64, len(self._arguments) // 8).tolist()
            texels = [texture.address for word in words if (texture := textures.LIVE.get(word))]
            roots |= buffers_named_in(np.array(texels, np.uint64).view(np.uint8), heap)
            self.arrays = Arrays(target, self._image, self.kernel, self.traced)
            written = [item.address for item in self.arrays.in_global_memory.values() if item.may_have_changed]
            if isinstance(fault, UninitializedRead) and isinstance(target, CopiedTarget):  # It has only the bytes.
                written = [item.address for item in self.arrays.in_global_memory.values()]
            overwritten = {cast(Allocation, heap.find(address)).buffer for address in written if fault}
            self._snapshot = HeapSnapshot(heap, roots, target.contents, overwritten)

    def run(self, block: Dim, observer: Observer) -> KernelFault | None:
        """Runs as much of the launch as the observer needs. It goes no further than a fault that ends a thread."""
        target = self.target
        cluster, rank = target.cluster_and_rank(block)
        is_alone = self._runs_alone and observer.follows_block
        clusters = np.array([cluster], np.int64) if is_alone else None
        if (key := cluster if is_alone else None) not in self._watchdogs:
            self._watchdogs[key] = _Watchdog(functools.partial(self._deadlocks, clusters))
        tracer = StepTracer(rank if is_alone else cluster * target.cluster_size + rank, observer, self._watchdogs[key])
        with contextlib.suppress(Enough):
            return self._run(self._image, [tracer], clusters)
        return None

    def fault(self) -> KernelFault | None:
        """Runs the kernel's usual code once, with all the checks; and then, if that passes, the traced code."""
        if not self._is_checked:
            self._fault = self._check(None)
            if not self._fault and (fault := self.run((0, 0, 0), _WholeLaunch())):
                self._fault, fault.args = fault, (f"{fault}\n  {ONLY_UNOPTIMIZED}",)
            self._is_checked = True
        return self._fault

    def initial_bytes(self, address: int, size_bytes: int) -> bytearray:
        allocation = cast(Allocation, self._snapshot.heap(self._image.device.heap).find(address))
        return bytearray(allocation.buffer.data[allocation.offset + address - allocation.address :][:size_bytes].data)

    def stops_leading_to(self, pc: int) -> list[Stop]:
        """Returns the user's line that an instruction is on, and those of the calls that it is in."""
        build = self.target.entry.build
        lines = [(build.source_of(file), line) for file, line in self.kernel.locate(pc).site.trace]
        return [
            stop
            for stop in self.traced.stops
            if any(stop.source is source and stop.covers(line) for source, line in lines)
        ]

    def thread_name(self, number: int) -> Dim:
        return unflatten(number, self.target.shape.block_dim)

    def _check(self, clusters: Array | None) -> KernelFault | None:
        kinds = STRICT_CHECKERS if self.target.launch.check == "strict" else CHECKERS
        with contextlib.redirect_stdout(io.StringIO()) if "vprintf" in self.kernel.names else contextlib.nullcontext():
            return self._run(self.target.image, [kind() for kind in kinds], clusters)

    def _deadlocks(self, clusters: Array | None, steps: int) -> bool | None:
        """Returns None if so many warp instructions do not tell. A narrow block needs more, and they are cheaper."""
        if self._is_checked:
            return isinstance(self._fault, Deadlock)
        with if_quick(steps * max(WARP_SIZE // self.target.threads_per_block, 1)):
            return isinstance(self._check(clusters), Deadlock)
        return None

    def _run(self, image: SimulatedImage, plugins: Sequence[Plugin], clusters: Array | None) -> KernelFault | None:
        target, heap = self.target, self._snapshot.heap
        try:
            image.run(target.entry.symbol, target.shape, self._arguments, lambda: target.names, plugins, heap, clusters)
        except KernelFault as fault:
            if isinstance(fault, Deadlock) and STILL_RUNNING in str(fault):
                raise StepLimitReached from None
            trim_traceback(fault)
            return fault
        return None


class StepLimitReached(Error):
    pass


@contextlib.contextmanager
def if_quick(steps: int) -> Iterator[None]:
    """Gives up on what it holds once a replay has run so many warp instructions."""
    with contextlib.suppress(StepLimitReached), launch_settings(step_limit=steps, waivers=SETTINGS.get().waivers):
        yield


def _depends_on_other_blocks(entry: Entry) -> bool:
    """Without a race, it takes an atomic or a strong load to see what another block has done."""
    for function in entry.build.binary.program.functions_reached(entry.symbol):
        used = {name for instruction in function.body.instructions for name in instruction.reads}
        for instruction in function.body.instructions:
            opcode = instruction.decoded
            is_strong = opcode.name == "atom" or (opcode.name == "ld" and opcode.order != "weak")
            if is_strong and opcode.space in ("", "global") and used.intersection(instruction.writes):
                return True
            if opcode.name == "clusterlaunchcontrol.try_cancel":
                return True
    return False
