"""One of a program's kernels: checks a launch's shape, finds its pointers' bounds, and runs it."""

import ctypes
import functools
import threading

from nbgpu.backend import BEFORE, Image, Launcher, LaunchShape, Plan, Step, Stream
from nbgpu.compiler.build import Entry
from nbgpu.errors import LaunchError
from nbgpu.programs.api.addresses import MemoryKind, words_of
from nbgpu.programs.api.names import ProgramNames
from nbgpu.programs.api.state import Runtime
from nbgpu.programs.api.table import CallFailed, Status
from nbgpu.programs.host_lines import Calls
from nbgpu.programs.loader import ParameterSpan
from nbgpu.programs.messages import FirstLaunch
from nbgpu.ptx.tensor_maps import MAP_BYTES
from nbgpu.recent import keep_latest
from nbgpu.runtime.launch import first_launch
from nbgpu.runtime.launch.packed import PackedLaunch
from nbgpu.runtime.launch.shape import launch_shape

DEFAULT_SHARED_BYTES = 48 << 10  # What a block has until the program asks for more.
MOST_REMEMBERED = 1024
ON_DEVICE = (MemoryKind.DEVICE, MemoryKind.VARIABLE, MemoryKind.MANAGED)
# The code for a shape that cannot launch, by a word of our report. Any other gets cudaErrorInvalidValue.
REFUSALS = {
    "registers per thread": Status.LaunchOutOfResources,
    "cooperative": Status.CooperativeLaunchTooLarge,
    "cluster": Status.InvalidClusterSize,
}


class ProgramKernel:
    """Owns the kernel's plans."""

    def __init__(self, runtime: Runtime, entry: Entry, image: Image) -> None:
        self._runtime, self.entry, self._image = runtime, entry, image
        self.most_dynamic_shared_bytes = DEFAULT_SHARED_BYTES - entry.resources.shared_bytes
        self._checked_shape = functools.lru_cache(MOST_REMEMBERED)(self._check_shape)
        self._plans: dict[object, Plan] = {}
        self._latest_plan: Plan | None = None
        self._needs_sample = first_launch.is_sampled(runtime.backend, runtime.check)
        self._launched_at: dict[bytes, tuple[Calls, LaunchShape]] = {}  # By the arguments: a fault may come late.

    @property
    def most_threads(self) -> int:
        """In a block, for its registers."""
        info, registers = self._runtime.backend.info, max(self.entry.resources.registers, 1)
        return min(info.max_thread_block_size, info.warps_that_fit(registers) * info.warp_size)

    def resident_blocks(self, threads: int, dynamic_shared_bytes: int) -> int:
        """On one SM."""
        if threads < 1:
            raise CallFailed(Status.InvalidValue, f"is given a block of {threads} threads")
        if threads > self.most_threads or dynamic_shared_bytes > self.most_dynamic_shared_bytes:
            return 0
        resources = self.entry.resources
        return self._runtime.backend.info.residency(
            threads_per_block=threads,
            registers_per_thread=resources.registers,
            shared_mem_bytes=resources.shared_bytes + dynamic_shared_bytes,
            barriers=resources.barriers,
        )[0]

    def allow_dynamic_shared(self, size_bytes: int) -> None:
        self.most_dynamic_shared_bytes = size_bytes
        self._checked_shape.cache_clear()
        self._runtime.loader.forget_repeats()

    def step(self, shape: LaunchShape, pointers: int) -> Step:
        """`pointers` is the address of an array with the address of each argument. They are copied now."""
        addresses, sizes = self._layout
        places = addresses.from_address(pointers) if sizes else ()
        arguments = b"".join(
            [ctypes.string_at(place, size).ljust(room, b"\0") for place, (size, room) in zip(places, sizes)]
        )
        return functools.partial(self._launch, self._checked_shape(shape), arguments, self._runtime.calls())

    def allow_repeats(self) -> None:
        """If the latest launch needed no guards, lets those that are just as safe bypass Python."""
        runtime, plan = self._runtime, self._latest_plan
        if not plan or not (call := plan.bound_call()) or runtime.surfaces:
            return
        function = self.entry.function
        mask = bytearray(size_bytes := function.parameter_offsets[-1])
        pointers = (range(offset, offset + 8) for offset in plan.bounded if offset % 8 == 0)
        may_have_maps = runtime.tensor_maps and size_bytes >= MAP_BYTES
        for span in [range(size_bytes)] if may_have_maps else [*pointers, *plan.key_arguments]:
            mask[span.start : span.stop] = b"\xff" * len(span)
        places = [
            ParameterSpan(offset, item.size_bytes)
            for offset, item in zip(function.parameter_offsets, function.parameters)
        ]
        runtime.loader.allow_repeats((ParameterSpan * len(places))(*places), bytes(mask), plan.record, call)

    @functools.cached_property
    def _layout(self) -> tuple[type[ctypes.Array[ctypes.c_uint64]], list[tuple[int, int]]]:
        """The type of the array of addresses; and each parameter's size, without and with the padding after it."""
        function = self.entry.function
        offsets = function.parameter_offsets
        sizes = [(item.size_bytes, end - start) for item, start, end in zip(function.parameters, offsets, offsets[1:])]
        return ctypes.c_uint64 * len(sizes), sizes

    @functools.cached_property
    def _launcher(self) -> Launcher:
        return self._image.launcher(self.entry.symbol, self._names)

    def _names(self, arguments: bytes) -> ProgramNames:
        calls, shape = self._launched_at.get(arguments, ((), None))
        launch = functools.partial(self._packed, shape, arguments) if shape else None
        return ProgramNames(self.entry, arguments, self._runtime, calls, launch)

    def _launch(self, shape: LaunchShape, arguments: bytes, calls: Calls, stream: Stream) -> None:
        runtime = self._runtime
        if not runtime.has_launched:
            runtime.has_launched = True
            runtime.send(FirstLaunch())
        runtime.loader.flush_output()  # What the host has printed comes before what the kernel prints.
        keep_latest(self._launched_at, arguments, (calls, shape), MOST_REMEMBERED)
        if not self._needs_sample:
            self._run(shape, arguments, stream)
            return
        self._needs_sample = False
        with first_launch.Sample() as sample:
            names_for = functools.partial(ProgramNames, self.entry, runtime=runtime, calls=calls)
            sample.start(self._packed(shape, arguments), names_for, stream)
            self._run(shape, arguments, stream)

    def _run(self, shape: LaunchShape, arguments: bytes, stream: Stream) -> None:
        sizes = self._bounds(arguments)
        key = (*sizes, shape.cluster_dim, shape.cooperative, shape.dependent, threading.get_ident())
        if key not in self._plans:
            self._plans[key] = self._launcher.plan(list(sizes), shape, self._runtime.check)
        plan = self._latest_plan = self._plans[key]
        plan.fill(shape, arguments, sizes, stream)
        plan.launch()
        for refresh in self._runtime.surfaces.values():
            refresh(stream)

    def _packed(self, shape: LaunchShape, arguments: bytes) -> PackedLaunch:
        runtime = self._runtime
        targets = ((offset, runtime.addresses.around(word)) for offset, word in words_of(arguments))
        arrays = [(offset, item.memory) for offset, item in targets if item and item.memory and item.kind in ON_DEVICE]
        return PackedLaunch(runtime.backend, self._image, self.entry, shape, arguments, arrays)

    def _bounds(self, arguments: bytes) -> dict[int, int]:
        """The types are not at hand, so any word that points into an allocation gets its bounds."""
        addresses, maps = self._runtime.addresses, self._runtime.tensor_maps
        sizes: dict[int, int] = {}
        for offset, word in words_of(arguments):
            if maps and (tiling := maps.get(arguments[offset : offset + MAP_BYTES])):
                sizes |= {offset + fact: number for fact, number in tiling.facts.items()}
            elif allocation := addresses.around(word):
                sizes[offset] = allocation.end - word
                if word > allocation.start:
                    sizes[offset + BEFORE] = word - allocation.start
            elif addresses.was_freed(word):
                sizes[offset] = 0
        return sizes

    def _check_shape(self, shape: LaunchShape) -> LaunchShape:
        name = self.entry.name
        try:
            shape = launch_shape(self.entry, self._runtime.backend.info, shape._asdict())
        except LaunchError as error:
            problem, *cures = str(error).removeprefix(f"{name}: ").split("\n  ")
            status = next((status for word, status in REFUSALS.items() if word in problem), Status.InvalidValue)
            raise CallFailed(status, f"does not launch: {problem}", *cures, subject=name) from None
        if (wanted := shape.shared_mem_bytes) > self.most_dynamic_shared_bytes:
            problem = f"it asks for {wanted} bytes of shared memory, and may have {self.most_dynamic_shared_bytes}"
            cure = f"First call cudaFuncSetAttribute({name}, cudaFuncAttributeMaxDynamicSharedMemorySize, {wanted})."
            raise CallFailed(Status.InvalidValue, f"does not launch: {problem}", cure, subject=name)
        return shape
