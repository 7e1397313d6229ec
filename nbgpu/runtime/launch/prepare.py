"""Checks one launch, and makes it ready to run."""

import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nbgpu.backend import Backend, Image, LaunchShape, Plan, Step, Stream
from nbgpu.compiler.build import Entry
from nbgpu.compiler.undefined import restricted_shared_pointer
from nbgpu.errors import ArgumentError, KernelFault, KernelWarning, LaunchError, warn
from nbgpu.runtime.arguments.aliasing import is_written, overlap_warning, restrictions, shared_memory_warning
from nbgpu.runtime.arguments.arena import Upload, uninterrupted
from nbgpu.runtime.arguments.device_copies import DeviceCopy, copy_buffers
from nbgpu.runtime.arguments.packing import Packing, split_keywords
from nbgpu.runtime.arguments.staging import Staging
from nbgpu.runtime.interop.stream_order import MemoryUses, Route, merge_mappings
from nbgpu.runtime.launch.packed import LoadedNames
from nbgpu.runtime.launch.shape import launch_shape

MODES = ("auto", "always", "never", "strict")


def check_mode(mode: object, api: str) -> str:
    if not isinstance(mode, str) or mode not in MODES:
        raise ArgumentError(f'check must be "auto", "always", "never" or "strict", but got {mode!r}')
    if mode == "strict" and api != "sim":
        raise ArgumentError('check="strict" needs the simulator\n  Give it to `kernel.simulate`.')
    return mode


class LoadedKernel:
    """One compiled kernel on one device. It owns each thread's plans for it."""

    def __init__(
        self, entry: Entry, backend: Backend, image: Image, variables: Sequence[DeviceCopy], takes_any_buffer: bool
    ) -> None:
        """`variables` are those that `image` holds only a copy of."""
        self.entry, self.backend, self.image, self.variables = entry, backend, image, variables
        self.takes_any_buffer = takes_any_buffer
        self.was_sampled = False
        self.warned_of_overlap: list[tuple[int, int]] = []
        self.has_checked_shared_pointers = False
        self.names_for = functools.partial(LoadedNames, backend, weakref.ref(image), entry)
        self._launcher = image.launcher(entry.symbol, self.names_for)
        self._thread = threading.local()

    def plan(self, sizes: Mapping[int, int], shape: LaunchShape, check: str) -> Plan:
        plans, bounded = vars(self._thread), tuple(sorted(sizes))
        key: Any = (bounded, shape.cluster_dim, shape.cooperative, shape.dependent, check)
        if key not in plans:
            plans[key] = self._launcher.plan(bounded, shape, check)
        return plans[key]


class PreparedLaunch:
    """A launch that has passed every check. It owns the device's copies of its host arrays.

    `run` makes the launch as a call does. A tool may instead `enqueue` it any number of times, and never copy back.
    """

    def __init__(
        self,
        kernel: LoadedKernel,
        args: Sequence[Any],
        named: Mapping[str, Any],
        check: str,
        upload: Upload | None = None,
    ) -> None:
        """`check` is the default. With `upload`, each host array has an allocation, which that function fills."""
        entry, backend = kernel.entry, kernel.backend
        options, by_name = split_keywords(named)
        self.kernel, self.entry, self.backend, self.options = kernel, entry, backend, options
        self.check = check if options.get("check") is None else check_mode(options["check"], backend.api)
        self.packing = packing = Packing(entry, None if kernel.takes_any_buffer else backend, args, by_name)
        self.shape = launch_shape(entry, backend.info, options)
        uses = MemoryUses(packing.loans, packing.written_loans, [*packing.own, *kernel.variables])
        self.route = Route(backend, None if kernel.takes_any_buffer else options.get("stream"), uses)
        if self.route.is_captured and (packing.host_arguments or kernel.takes_any_buffer):
            raise LaunchError(
                f"{entry.name}: a launch with arrays on the host cannot be captured in a graph\n  Pass buffers."
            )
        self._check_overlap()
        self._check_shared_pointers()
        self.copies = list(kernel.variables)
        if kernel.takes_any_buffer:
            self.copies += copy_buffers(backend, packing, kernel.variables)
        # Some guards know only whole allocations. In a shared one, they would let an array overrun into the next.
        self.upload = upload or (backend.upload if packing.host_arguments and self.plan().follows_pointers else None)
        self.staging = Staging(entry, backend, packing, self.upload) if packing.host_arguments else None
        packing.encode_maps(backend)

    def plan(self, check: str | None = None) -> Plan:
        return self.kernel.plan(self.packing.sizes, self.shape, check or self.check)

    def fill_copies(self, stream: Stream) -> None:
        for copy in self.copies:
            copy.fill(stream, self.copies)

    def enqueue(self, stream: Stream, check: str | None = None) -> None:
        plan = self.plan(check)
        plan.fill(self.shape, self.packing.bytes, self.packing.sizes, stream)
        plan.launch()

    def run(self, before: Step | None = None) -> None:
        """`before` comes when all that the kernel depends on has been queued."""
        homes = {copy.home for copy in self.copies} - {self.backend}
        for home in homes:
            merge_mappings(home)
        self.route.run(functools.partial(self._step, before), self.kernel)
        if self.staging or homes:
            uninterrupted(functools.partial(self._deliver, self.staging.collect() if self.staging else None))
        for home in homes:
            merge_mappings(home)

    def _step(self, before: Step | None, stream: Stream) -> None:
        self.fill_copies(stream)
        if before:
            before(stream)
        try:
            self.enqueue(stream)
        except KernelFault as fault:
            if self.route.is_captured and fault.origin and fault.origin.symbol == self.entry.symbol:
                self.kernel.names_for(bytes(self.packing.bytes)).keep_launch(fault, self.shape, self.packing.sizes)
            raise

    def _deliver(self, deliver_arrays: Callable[[], None] | None) -> None:
        if deliver_arrays:
            deliver_arrays()
        for copy in self.copies:
            if copy.is_written:
                copy.write_back(self.copies)

    def _check_overlap(self) -> None:
        if self.kernel.warned_of_overlap and self.check != "strict":
            return
        overlapping = (pair for pair in restrictions(self.entry).pairs if self.packing.overlap(*pair))
        if pair := next((pair for pair in overlapping if is_written(self.entry, pair)), None):
            self._warn(overlap_warning(self.entry, pair))
            self.kernel.warned_of_overlap.append(pair)

    def _check_shared_pointers(self) -> None:
        if self.check == "strict" or not self.kernel.has_checked_shared_pointers:
            if pointer := restricted_shared_pointer(self.entry):
                self._warn(shared_memory_warning(self.entry, pointer))
            self.kernel.has_checked_shared_pointers = True

    def _warn(self, warning: KernelWarning) -> None:
        if self.check == "strict":
            raise warning
        warn(warning)
