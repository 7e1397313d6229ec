"""A loaded module, and the driver's call that launches one of its kernels."""

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Mapping
from typing import Any

from cuda.bindings import driver as api

from nbgpu.backend import SHAPE_BYTES, BoundCall, LaunchShape, Memory, Plan
from nbgpu.compiler.assembler import Binary
from nbgpu.compiler.cache import Output
from nbgpu.cuda import kernel_graphs
from nbgpu.cuda.driver import bound
from nbgpu.cuda.gpu import FATAL, Gpu
from nbgpu.cuda.memory import GpuMemory
from nbgpu.errors import LaunchError
from nbgpu.native.cpython import address_of
from nbgpu.ptx import relocation
from nbgpu.ptx.opcode import type_bytes
from nbgpu.ptx.program import Program
from nbgpu.ptx.variables import initial_values
from nbgpu.sizes import PORTABLE_CLUSTER_SIZE

DEFAULT_SHARED_LIMIT_BYTES = 48 << 10
MODULE_WEIGHT_BYTES = 4 << 20
GRID_AND_BLOCK = struct.Struct("<6I")
ATTRIBUTES_BYTES = 16  # The end of a `CUlaunchConfig`: their address and their count.


class LoadedModule:
    def __init__(self, gpu: Gpu, binary: Binary, borrowed: Mapping[str, Memory] | None = None) -> None:
        self.gpu, self.binary, self._borrowed = gpu, binary, borrowed or {}
        with gpu.current():
            gpu.collect()
            handle = self._handle = gpu.call(api.cuModuleLoadData, binary.cubin)
        self.companions: list[object] = []  # They are kept until its last launch has run.
        own = (item.size_bytes for name, item in binary.program.variables.items() if name not in self._borrowed)
        unload = functools.partial(_unload, handle, self.companions, self._borrowed)
        gpu.release_when_idle(self, unload, MODULE_WEIGHT_BYTES + sum(own))

    def variable(self, symbol: str) -> Memory:
        if symbol in self._borrowed:
            return self._borrowed[symbol]
        address, size_bytes = self.gpu.enter_and_call(api.cuModuleGetGlobal, self._handle, symbol.encode())
        return GpuMemory(int(address), size_bytes, self)

    def function(self, symbol: str) -> Any:
        return self.gpu.enter_and_call(api.cuModuleGetFunction, self._handle, symbol.encode())


def _unload(handle: Any, *_kept: object) -> None:
    api.cuModuleUnload(handle)


def load_rewritten(
    gpu: Gpu, program: Program, variables: Mapping[str, Memory], assemble: Callable[[str], Output]
) -> tuple[LoadedModule, str]:
    """Assembles and loads a program whose `variables` live elsewhere. Also returns the assembler's log."""
    text, symbols = relocation.relocate(program, variables)
    output = assemble(text)
    binary = Binary.of(output)
    module = LoadedModule(
        gpu, Binary(program, binary.cubin, binary.resources), {name: variables[name] for name in symbols}
    )
    if symbols:
        with gpu.current():
            table = struct.pack(f"<{len(symbols)}Q", *(variables[name].address for name in symbols))
            gpu.write(module.variable(relocation.TABLE).address, table)
            _point_to_borrowed(module, set(symbols))
    return module, output.log


def _point_to_borrowed(module: LoadedModule, borrowed: set[str]) -> None:
    """Mends the module's own variables that start out with the address of a borrowed one."""
    for name, variable in module.binary.program.variables.items():
        if name in borrowed or not any(symbol in variable.initializer for symbol in borrowed):
            continue
        size_bytes = type_bytes(variable.type) or 1
        for index, value in enumerate(initial_values(variable)):
            if not isinstance(value, int) and value[0].name in borrowed:
                address = module.variable(value[0].name).address + value[0].offset >> value[1]
                place = module.variable(name).address + index * size_bytes
                module.gpu.write(place, address.to_bytes(8, "little")[:size_bytes])


class GpuFunction:
    def __init__(self, module: LoadedModule, symbol: str) -> None:
        self._module, self._gpu, self._handle = module, module.gpu, module.function(symbol)
        self._offsets = module.binary.program.functions[symbol].parameter_offsets[:-1]
        self._has_dependents = "griddepcontrol" in module.binary.program.text  # They could not overlap a graph.
        self._shared_limit_bytes = DEFAULT_SHARED_LIMIT_BYTES - module.binary.resources[symbol].shared_bytes

    def bind(self, plan: Plan, shape: LaunchShape) -> BoundCall:
        """Returns the driver's call that launches whatever the plan's record holds. Its last bytes must be spare."""
        configuration = api.CUlaunchConfig()
        if attributes := self._attributes(shape):
            configuration.attrs, configuration.numAttrs = attributes, len(attributes)
        whole = ctypes.string_at(configuration.getPtr(), len(plan.record) - plan.shape_offset)
        plan.record[-ATTRIBUTES_BYTES:] = whole[-ATTRIBUTES_BYTES:]
        start, pointers = address_of(plan.record), self._pointers(plan)
        addresses = (start + plan.shape_offset, int(self._handle), ctypes.addressof(pointers))
        launch: Any = bound("cuLaunchKernelEx", *addresses, 0)
        launch.keep_alive = (configuration, plan.stream, pointers, self)  # That view keeps the record in its place.
        return launch

    def repeater(self, plan: Plan, call: BoundCall) -> Callable[[], int]:
        """Returns what does the same as a bound call, sooner, while the record keeps its present shape and stream."""

        def new_node() -> kernel_graphs.Node:
            shape = tuple(plan.record[plan.shape_offset :][:SHAPE_BYTES])
            return kernel_graphs.Node(int(self._handle), shape, self._pointers(plan))

        info, threads = self._gpu.info, math.prod(GRID_AND_BLOCK.unpack_from(plan.record, plan.shape_offset))
        is_small = threads <= kernel_graphs.MOST_WAVES * info.sm_count * info.threads_per_sm
        if not is_small or any(plan.settings[3:]) or self._has_dependents or not kernel_graphs.are_used():
            return call
        return kernel_graphs.repeater(self._gpu, plan, new_node, call)

    def retry(self, launch: BoundCall, shape: LaunchShape) -> None:
        """After a refusal: the thread may lack the context, or the kernel its opt-in to large sizes."""
        with self._gpu.current():
            if shape.shared_mem_bytes > self._shared_limit_bytes and self._allow(
                "MAX_DYNAMIC_SHARED_SIZE_BYTES", shape.shared_mem_bytes
            ):
                self._shared_limit_bytes = shape.shared_mem_bytes
            if math.prod(shape.cluster_dim or ()) > PORTABLE_CLUSTER_SIZE:
                self._allow("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
            if code := launch():
                status = api.CUresult(code)
                error = self._gpu.failure(status, "the launch")
                raise error if status.name in FATAL else LaunchError(str(error))

    def _pointers(self, plan: Plan) -> ctypes.Array[ctypes.c_void_p]:
        """Returns the address of each parameter within the plan's record."""
        start = address_of(plan.record)
        return (ctypes.c_void_p * len(self._offsets))(*[start + offset for offset in self._offsets])

    def _allow(self, name: str, value: int) -> bool:
        key = getattr(api.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        return not api.cuFuncSetAttribute(self._handle, key, min(value, 2**31 - 1))[0]

    def _attributes(self, shape: LaunchShape) -> list[Any]:
        attributes: list[Any] = []

        def add(name: str) -> Any:
            attributes.append(api.CUlaunchAttribute())
            attributes[-1].id = getattr(api.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
            return attributes[-1].value

        if shape.cooperative:
            add("COOPERATIVE").cooperative = 1
        if shape.cluster_dim:
            sizes = add("CLUSTER_DIMENSION").clusterDim
            sizes.x, sizes.y, sizes.z = shape.cluster_dim
        if shape.dependent and self._gpu.info.compute >= (9, 0):  # Earlier GPUs simply do not overlap the two.
            add("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
        return attributes
