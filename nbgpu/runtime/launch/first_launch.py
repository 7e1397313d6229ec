"""Simulates a sample of a kernel's first launch on a GPU, whose guards see neither races nor uninitialized values.

The sample runs in another process, on a snapshot of the launch's memory that stays on the GPU. The launch waits a
little for it. One that takes longer goes on in the background, and warns when it ends.
"""

import contextlib
import contextvars
import functools
import threading
import time
from collections.abc import Callable
from typing import Self

from nbgpu.backend import DEFAULT_STREAM, Backend, NamesFor, Stream
from nbgpu.compiler.build import Build
from nbgpu.errors import DeviceError, Error, KernelWarning, warner
from nbgpu.host import start_thread
from nbgpu.runtime.launch.names import LaunchNames
from nbgpu.runtime.launch.packed import PackedLaunch
from nbgpu.runtime.launch.prepare import PreparedLaunch
from nbgpu.runtime.sampler.messages import SampleJob
from nbgpu.runtime.sampler.process import SAMPLER

SECONDS = 0.09  # For the snapshot and the wait together, so that the launch is delayed by less than 0.1 s.
MOST_UNDER_WAY = 16
SNAPSHOTS_SHARE = 64  # The snapshots together take at most this fraction of the GPU's memory.
EXPLANATION = "The simulator found this in a sample of the kernel's first launch. The result is the GPU's own."

_UNDER_WAY: dict[threading.Thread, int] = {}  # Each sample's thread, and the size of its snapshot.


def is_sampled(backend: Backend, check: str) -> bool:
    return backend.api != "sim" and check != "never"


def run_with_sample(launch: PreparedLaunch) -> None:
    """Makes the launch, and warns of what its sample found. One that faults or is captured does not count as first."""
    kernel, packing = launch.kernel, launch.packing
    if kernel.was_sampled or not is_sampled(launch.backend, launch.check) or launch.route.is_captured:
        launch.run()
        return
    slots = [(slot, buffer.memory) for slot, buffer in packing.buffers]
    slots += [(argument.slot, memory) for argument, memory in launch.staging.memories] if launch.staging else []
    arrays = [(slot.offset, memory) for slot, memory in slots if not slot.map]
    packed = PackedLaunch(launch.backend, kernel.image, launch.entry, launch.shape, bytes(packing.bytes), arrays)
    with Sample() as sample:
        launch.run(before=functools.partial(sample.start, packed, functools.partial(LaunchNames, launch.entry)))
        kernel.was_sampled = True


def wait_for_samples() -> None:
    """Python does so by itself before it exits."""
    for thread in list(_UNDER_WAY):
        thread.join()


class Sample:
    """One launch's sample. The launch is made inside its `with` block, and if that raises, nothing is reported."""

    def __init__(self) -> None:
        self._warn: Callable[[Warning], None] | None = warner()  # None once there is nothing more to warn of.
        self._warning: KernelWarning | None = None
        self._seconds_left = 0.0
        self._naming: Callable[[], None] | None = None
        self._has_ended, self._has_launch_returned = threading.Event(), threading.Event()

    def __enter__(self) -> Self:
        return self

    def start(self, launch: PackedLaunch, names_for: NamesFor, stream: Stream) -> None:
        """Comes just before the launch is queued."""
        backend, binary = launch.backend, launch.entry.build.binary
        if len(_UNDER_WAY) >= MOST_UNDER_WAY:
            return
        backend.synchronize(stream)  # It costs nothing: a kernel's first launch waits anyway.
        deadline = time.perf_counter() + SECONDS
        room_bytes = backend.total_bytes // SNAPSHOTS_SHARE - sum(list(_UNDER_WAY.values()))
        with contextlib.suppress(DeviceError):  # The GPU's memory is full.
            snapshot = DeviceSnapshot(launch, stream, room_bytes // 2)  # The other half is for the next kernels.
            job = SampleJob(binary.program.text, binary.resources, snapshot.layout)
            # A notebook tells by the context which cell a late warning belongs to.
            run = functools.partial(contextvars.copy_context().run, self._run, job, snapshot, names_for)
            if not (thread := start_thread(run, "sample", daemon=False)):
                return
            _UNDER_WAY[thread] = snapshot.size_bytes
            if launch.entry.resources.shared_bytes and launch.entry.build.is_quick_to_compile:
                self._naming = functools.partial(_describe_shared_arrays, launch.entry.build)
            self._seconds_left = deadline - time.perf_counter()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        deadline = time.perf_counter() + self._seconds_left
        try:
            naming = None if kind or self._has_ended.is_set() else self._naming  # Only now is the compiler free.
            if naming and (thread := start_thread(naming, "names", daemon=False)):
                thread.join(self._seconds_left)
            if kind or self._has_ended.wait(max(deadline - time.perf_counter(), 0)):
                warn, self._warn = self._warn, None
                if not kind and warn and self._warning:
                    warn(self._warning)
        finally:
            self._has_launch_returned.set()

    def _run(self, job: SampleJob, snapshot: "DeviceSnapshot", names_for: NamesFor) -> None:
        try:
            if (finding := SAMPLER.run(job, snapshot.read, names_for)) and finding.report:
                self._warning = KernelWarning(f"{finding.report}\n  {EXPLANATION}", finding.line)
            self._has_ended.set()
            self._has_launch_returned.wait()
            if self._warn and self._warning:
                self._warn(self._warning)
        finally:
            self._has_ended.set()
            self._has_launch_returned.wait()  # By then this thread has been listed.
            _UNDER_WAY.pop(threading.current_thread(), None)


def _describe_shared_arrays(build: Build) -> None:
    """A report needs a compilation for this, which would not fit in the launch's wait if it came after the sample."""
    with contextlib.suppress(Error):
        build.local_variables(())


class DeviceSnapshot:
    """Owns a copy, on the device, of a launch's arrays and variables. Of those that do not fit it has the starts."""

    def __init__(self, launch: PackedLaunch, stream: Stream, room_bytes: int) -> None:
        self._backend = backend = launch.backend
        self.layout, sources = launch.lay_out()
        sizes = [region.size_bytes for region in self.layout.regions]
        most_bytes = _fair_share(sizes, room_bytes)
        self._copies = [backend.allocate(min(size_bytes, most_bytes)) for size_bytes in sizes]
        self.size_bytes = sum(copy.size_bytes for copy in self._copies)
        if stream != DEFAULT_STREAM:  # Memory is allocated in the default stream's order.
            backend.order(stream, DEFAULT_STREAM)
        for copy, parts in zip(self._copies, sources):
            for start, memory in parts:
                if (size_bytes := min(memory.size_bytes, copy.size_bytes - start)) > 0:
                    backend.copy(copy.view(start, size_bytes), memory.view(0, size_bytes), stream)
        backend.synchronize(stream)

    def read(self, region: int, offset: int, size_bytes: int) -> bytes | None:
        copy = self._copies[region]
        is_kept = offset + size_bytes <= copy.size_bytes
        return self._backend.read_aside(copy.view(offset, size_bytes)) if is_kept else None


def _fair_share(sizes: list[int], room: int) -> int:
    """Returns the largest limit under which the sizes fit in the room together."""
    for count, size in zip(range(len(sizes), 0, -1), sorted(sizes)):
        if size * count > room:
            return room // count
        room -= size
    return max(sizes, default=0)
