"""Loads machine code, and launches it."""

import contextlib
import ctypes
import functools
from typing import Any

from cuda.bindings import driver as api

from nbgpu.backend import LaunchShape, NamesFor, Shortcut
from nbgpu.compiler.assembler import Binary
from nbgpu.cuda import printing
from nbgpu.cuda.gpu import FATAL, Gpu
from nbgpu.cuda.memory import GpuMemory
from nbgpu.errors import LaunchError

DEFAULT_SHARED_LIMIT_BYTES = 48 << 10


class GpuImage:
    def __init__(self, gpu: Gpu, binary: Binary) -> None:
        self.gpu, self.binary = gpu, binary
        with gpu.current():
            gpu.collect()
            if "vprintf" in binary.program.text:
                # Refused once any kernel has printed; the old size then stays.
                api.cuCtxSetLimit(api.CUlimit.CU_LIMIT_PRINTF_FIFO_SIZE, printing.BUFFER_BYTES)
            module = self.module = gpu.call(api.cuModuleLoadData, binary.cubin)

        def unload() -> None:
            gpu.wait()
            api.cuModuleUnload(module)

        gpu.release_later(self, unload)

    def variable(self, symbol: str) -> GpuMemory:
        with self.gpu.current():
            address, size_bytes = self.gpu.call(api.cuModuleGetGlobal, self.module, symbol.encode())
        return GpuMemory(int(address), size_bytes, self)

    def launcher(self, symbol: str, names_for: NamesFor) -> "GpuLauncher":
        return GpuLauncher(self, symbol)


class GpuLauncher:
    def __init__(self, image: GpuImage, symbol: str) -> None:
        self._image, self._gpu = image, image.gpu
        program = image.binary.program
        self._offsets = program.functions[symbol].parameter_offsets[:-1]
        self._prints = "vprintf" in program.reachable(symbol)
        self._shared_limit_bytes = DEFAULT_SHARED_LIMIT_BYTES - image.binary.resources[symbol].shared_bytes
        with self._gpu.current():
            self._function = self._gpu.call(api.cuModuleGetFunction, image.module, symbol.encode())

    def launch(self, shape: LaunchShape, arguments: bytearray) -> None:
        gpu = self._gpu
        with gpu.current(), printing.forwarded() if self._prints else contextlib.nullcontext():
            if shape.shared_mem_bytes > self._shared_limit_bytes:
                limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                gpu.call(api.cuFuncSetAttribute, self._function, limit, shape.shared_mem_bytes)
                self._shared_limit_bytes = shape.shared_mem_bytes
            (status,) = self._bind(shape, arguments)()
            if status:
                error = gpu.failure(status, "the launch")
                raise error if status.name in FATAL else LaunchError(str(error))
            if self._prints:
                gpu.wait()

    def shortcut(self, shape: LaunchShape, arguments: bytearray) -> Shortcut | None:
        return None if self._prints else self._bind(shape, arguments)

    def _bind(self, shape: LaunchShape, arguments: bytearray) -> Any:
        configuration = api.CUlaunchConfig()
        configuration.gridDimX, configuration.gridDimY, configuration.gridDimZ = shape.grid_dim
        configuration.blockDimX, configuration.blockDimY, configuration.blockDimZ = shape.block_dim
        configuration.sharedMemBytes = shape.shared_mem_bytes
        configuration.hStream = self._gpu.stream
        attributes = []
        if shape.cooperative:
            attributes.append(api.CUlaunchAttribute())
            attributes[-1].id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
            attributes[-1].value.cooperative = 1
        configuration.attrs, configuration.numAttrs = attributes, len(attributes)
        pinned = (ctypes.c_char * len(arguments)).from_buffer(arguments)
        start = ctypes.addressof(pinned)
        pointers = (ctypes.c_void_p * len(self._offsets))(*[start + offset for offset in self._offsets])
        launch: Any = functools.partial(
            api.cuLaunchKernelEx, configuration, self._function, ctypes.addressof(pointers), 0
        )
        launch.keep_alive = (pinned, pointers, self)
        return launch
