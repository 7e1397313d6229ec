"""Registering a program's device code, and the calls that launch or describe its kernels."""

import bisect
import ctypes
from typing import NamedTuple

from nbgpu.backend import Image, LaunchShape
from nbgpu.compiler.build import Entry
from nbgpu.compiler.mangling import demangle
from nbgpu.programs.api.addresses import MemoryKind, ProgramAllocation
from nbgpu.programs.api.kernel import ProgramKernel
from nbgpu.programs.api.state import CHEVRON_LAUNCH, Runtime
from nbgpu.programs.api.table import Address, CallFailed, Dim3, Handle, Int, Size, Status, api, put
from nbgpu.programs.device_code import ProgramBuild

COOPERATIVE, CLUSTER_DIMENSION, PROGRAMMATIC_SERIALIZATION = 2, 4, 6  # Of `cudaLaunchAttributeID`.
MAX_DYNAMIC_SHARED = 8  # Of `cudaFuncAttribute`.


class DeviceModule(NamedTuple):
    build: ProgramBuild
    image: Image


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int), ("padding", ctypes.c_int), ("value", ctypes.c_uint * 16))


class LaunchConfiguration(ctypes.Structure):
    _fields_ = (
        *(("grid", Dim3), ("block", Dim3), ("shared_bytes", ctypes.c_size_t), ("stream", ctypes.c_uint64)),
        *(("attributes", ctypes.POINTER(LaunchAttribute)), ("attribute_count", ctypes.c_uint)),
    )


class FunctionAttributes(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_size_t) for name in ("shared_bytes", "constant_bytes", "local_bytes")),
        *((name, ctypes.c_int) for name in ("most_threads", "registers", "ptx_version", "binary_version", "caches")),
        *(("most_dynamic_shared_bytes", ctypes.c_int), ("carveout", ctypes.c_int), ("cluster", ctypes.c_int * 6)),
    )


@api("__cudaRegisterFatBinary")
def register_module(runtime: Runtime) -> Handle:
    """Each object file registers its device code from a constructor, and those run in the order of linking."""
    build = ProgramBuild(runtime.executable, *next(runtime.unregistered_modules))
    return runtime.new_handle(DeviceModule(build, runtime.backend.load(build.binary)))


@api("__cudaRegisterFatBinaryEnd", "__cudaUnregisterFatBinary", "__cudaInitModule")
def keep_module(runtime: Runtime) -> int:
    """A module is ready once it is registered, and stays so. `__cudaInitModule` returns true."""
    return 1


@api("__cudaRegisterFunction")
def register_kernel(runtime: Runtime, module: Handle, stub: Address, _: Address, name: Address) -> None:
    build, image = runtime.handles[module]
    if function := build.binary.program.functions.get(ctypes.string_at(name).decode()):
        runtime.handles[stub] = ProgramKernel(runtime, Entry(build, function), image)


@api("__cudaRegisterVar")
def register_variable(runtime: Runtime, module: Handle, stand_in: Address, _: Address, name: Address) -> None:
    build, image = runtime.handles[module]
    if (symbol := ctypes.string_at(name).decode()) in build.binary.program.variables:
        memory = image.variable(symbol)
        variable = ProgramAllocation(
            MemoryKind.VARIABLE, memory.address, memory.size_bytes, memory, name=demangle(symbol)
        )
        runtime.addresses.add(variable)
        runtime.handles[stand_in] = variable


@api("__cudaRegisterManagedVar")
def register_managed(runtime: Runtime, module: Handle, pointer: Address, _: Address, name: Address) -> None:
    symbol = ctypes.string_at(name).decode()
    memory = runtime.handles[module].image.variable(symbol)
    address = runtime.backend.lend(memory)
    on_both = runtime.backend.borrow(address, memory.size_bytes, memory)
    variable = runtime.handles[address] = ProgramAllocation(
        MemoryKind.MANAGED, address, memory.size_bytes, on_both, name=demangle(symbol)
    )
    runtime.addresses.add(variable)
    put(pointer, address)


@api(CHEVRON_LAUNCH)
def launch_from_chevrons(
    runtime: Runtime, stub: Address, grid: Dim3, block: Dim3, arguments: Address, shared_bytes: Size, stream: Handle
) -> None:
    launch(runtime, stub, grid, block, arguments, shared_bytes, stream)
    if not runtime.stream(stream).capture:
        find_kernel(runtime, stub).allow_repeats()


@api("cudaLaunchKernel")
def launch(
    runtime: Runtime,
    stub: Address,
    grid: Dim3,
    block: Dim3,
    arguments: Address,
    shared_bytes: Size,
    stream: Handle,
    is_cooperative: bool = False,
) -> None:
    shape = LaunchShape(grid.sizes, block.sizes, shared_bytes, cooperative=is_cooperative)
    runtime.stream(stream).submit(find_kernel(runtime, stub).step(shape, arguments))


@api("cudaLaunchCooperativeKernel")
def launch_cooperative(
    runtime: Runtime, stub: Address, grid: Dim3, block: Dim3, arguments: Address, shared_bytes: Size, stream: Handle
) -> None:
    launch(runtime, stub, grid, block, arguments, shared_bytes, stream, is_cooperative=True)


@api("cudaLaunchKernelExC")
def launch_configured(runtime: Runtime, description: Address, stub: Address, arguments: Address) -> None:
    configuration = LaunchConfiguration.from_address(description)
    values = {item.id: item.value[:3] for item in configuration.attributes[: configuration.attribute_count]}
    x, y, z = values.get(CLUSTER_DIMENSION, (0, 0, 0))
    shape = LaunchShape(
        *(configuration.grid.sizes, configuration.block.sizes, configuration.shared_bytes),
        cluster_dim=(x, y, z) if x else None,
        cooperative=bool(values.get(COOPERATIVE, [0])[0]),
        dependent=bool(values.get(PROGRAMMATIC_SERIALIZATION, [0])[0]),
    )
    runtime.stream(configuration.stream).submit(find_kernel(runtime, stub).step(shape, arguments))


@api("cudaFuncSetAttribute")
def set_attribute(runtime: Runtime, stub: Address, attribute: Int, value: Int) -> None:
    """The others are hints, or allow what nbgpu always allows."""
    kernel, info = find_kernel(runtime, stub), runtime.backend.info
    if attribute == MAX_DYNAMIC_SHARED:
        most = info.max_shared_bytes_per_block - kernel.entry.resources.shared_bytes
        if not 0 <= value <= most:
            problem = (
                f"asks for {value} bytes of shared memory, but {kernel.entry.name} can have {most} on the {info.name}"
            )
            raise CallFailed(Status.InvalidValue, problem)
        kernel.allow_dynamic_shared(value)


@api("cudaFuncGetAttributes")
def get_attributes(runtime: Runtime, result: Address, stub: Address) -> None:
    kernel, (major, minor) = find_kernel(runtime, stub), runtime.backend.info.compute
    resources, variables = kernel.entry.resources, kernel.entry.build.binary.program.variables.values()
    attributes = FunctionAttributes(
        shared_bytes=resources.shared_bytes,
        constant_bytes=sum(item.size_bytes for item in variables if item.space == "const"),
        local_bytes=resources.local_bytes,
        most_threads=min(kernel.most_threads, kernel.entry.function.most_threads or kernel.most_threads),
        registers=resources.registers,
        ptx_version=10 * major + minor,
        binary_version=10 * major + minor,
        most_dynamic_shared_bytes=kernel.most_dynamic_shared_bytes,
        carveout=-1,
    )
    ctypes.memmove(result, bytes(attributes), ctypes.sizeof(attributes))


@api("cudaOccupancyMaxActiveBlocksPerMultiprocessor", "cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags")
def resident_blocks(runtime: Runtime, result: Address, stub: Address, threads: Int, shared_bytes: Size) -> None:
    put(result, find_kernel(runtime, stub).resident_blocks(threads, shared_bytes), ctypes.c_int)


@api("cudaOccupancyAvailableDynamicSMemPerBlock")
def available_shared(runtime: Runtime, result: Address, stub: Address, blocks: Int, threads: Int) -> None:
    kernel = find_kernel(runtime, stub)
    sizes = range(1, kernel.most_dynamic_shared_bytes + 1)
    put(result, bisect.bisect(sizes, False, key=lambda size: kernel.resident_blocks(threads, size) < blocks))


def find_kernel(runtime: Runtime, stub: int) -> ProgramKernel:
    kernel = runtime.handles.get(stub)
    if not isinstance(kernel, ProgramKernel):
        raise CallFailed(Status.InvalidResourceHandle, "is given a function that is not a kernel")
    return kernel
