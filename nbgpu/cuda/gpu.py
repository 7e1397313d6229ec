"""One GPU's context: keeps it current, waits for it, and releases what Python has dropped."""

import collections
import contextlib
import os
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from cuda.bindings import driver as api

from nbgpu.cuda.driver import call, failure
from nbgpu.errors import DeviceError
from nbgpu.info import Info

# After one of these, every later call in the process fails too.
FATAL = {
    f"CUDA_ERROR_{name}"
    for name in (
        *("ILLEGAL_ADDRESS", "MISALIGNED_ADDRESS", "INVALID_ADDRESS_SPACE", "ILLEGAL_INSTRUCTION", "INVALID_PC"),
        *("HARDWARE_STACK_ERROR", "ASSERT", "LAUNCH_FAILED", "LAUNCH_TIMEOUT", "ECC_UNCORRECTABLE"),
    )
}
SPIN_SECONDS = 0.002
LONGEST_NAP_SECONDS = 0.005


class Gpu:
    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.device = call(api.cuDeviceGet, ordinal)
        # The primary context is the one that PyTorch and CuPy use. It is never released: that would reset it.
        self._context = call(api.cuDevicePrimaryCtxRetain, self.device)
        self._process = os.getpid()
        self._garbage: collections.deque[Callable[[], object]] = collections.deque()
        self.info = self._describe()
        with self.current():
            self.stream = self.call(api.cuStreamCreate, api.CUstream_flags.CU_STREAM_NON_BLOCKING)

    def attribute(self, name: str) -> int:
        return call(
            api.cuDeviceGetAttribute, getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), self.device
        )

    def call(self, function: Any, *arguments: object) -> Any:
        status, *results = function(*arguments)
        if status:
            raise self.failure(status, function.__name__)
        return results[0] if len(results) == 1 else results

    def failure(self, status: Any, action: str) -> DeviceError:
        if status.name not in FATAL:
            return failure(status, action)
        return DeviceError(
            f"{failure(status, 'a kernel')}\n"
            "  This process can no longer use the GPU, through nbgpu or any other library: restart it.\n"
            "  To find the line at fault, run the launch on the simulator: `%gpu_device sim`."
        )

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes our context the calling thread's. One that belongs to another device is put back afterwards."""
        if os.getpid() != self._process:
            raise DeviceError("a forked process cannot use its parent's GPU\n  Start processes with `spawn` instead.")
        previous = int(call(api.cuCtxGetCurrent))
        if previous != int(self._context):
            call(api.cuCtxSetCurrent, self._context)
        try:
            yield
        finally:
            if previous not in (0, int(self._context)):
                api.cuCtxSetCurrent(previous)

    def wait(self) -> None:
        """Polls, because Ctrl-C cannot reach a thread that waits inside the driver."""
        start = time.perf_counter()
        while api.cuStreamQuery(self.stream)[0] == api.CUresult.CUDA_ERROR_NOT_READY:
            if (waited := time.perf_counter() - start) > SPIN_SECONDS:
                time.sleep(min(waited / 50, LONGEST_NAP_SECONDS))
        self.call(api.cuStreamSynchronize, self.stream)

    def release_later(self, owner: object, release: Callable[[], object]) -> None:
        """A finalizer may run on any thread at any moment, so it only leaves a note for `collect`."""
        weakref.finalize(owner, self._garbage.append, release).atexit = False

    def collect(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._garbage.popleft()()

    def _describe(self) -> Info:
        x, y, z = (self.attribute(f"MAX_BLOCK_DIM_{axis}") for axis in "XYZ")
        grid_x, grid_y, grid_z = (self.attribute(f"MAX_GRID_DIM_{axis}") for axis in "XYZ")
        return Info(
            name=call(api.cuDeviceGetName, 256, self.device).partition(b"\0")[0].decode(),
            compute=(self.attribute("COMPUTE_CAPABILITY_MAJOR"), self.attribute("COMPUTE_CAPABILITY_MINOR")),
            sm_count=self.attribute("MULTIPROCESSOR_COUNT"),
            threads_per_sm=self.attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
            max_blocks_per_multiprocessor=self.attribute("MAX_BLOCKS_PER_MULTIPROCESSOR"),
            shared_memory_per_multiprocessor=self.attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
            reserved_shared_bytes=self.attribute("RESERVED_SHARED_MEMORY_PER_BLOCK"),
            memory_bytes=call(api.cuDeviceTotalMem, self.device),
            max_thread_block_size=self.attribute("MAX_THREADS_PER_BLOCK"),
            max_block_dim=(x, y, z),
            max_grid_dim=(grid_x, grid_y, grid_z),
            register_file_size=self.attribute("MAX_REGISTERS_PER_MULTIPROCESSOR"),
        )
