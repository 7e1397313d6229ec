"""The device's facts and settings, and the last error. A program sees one device: the session's."""

import ctypes
import functools
import re
from typing import Any

from nbgpu.compiler.toolkit import toolkit
from nbgpu.info import Info
from nbgpu.programs.api.addresses import MemoryKind
from nbgpu.programs.api.state import Runtime
from nbgpu.programs.api.table import Address, CallFailed, Int, Size, Status, api, put
from nbgpu.programs.messages import LastErrorRead
from nbgpu.ptx import textures

PROPERTIES_BYTES = 1008  # sizeof(cudaDeviceProp)
# cudaDeviceProp's fields, where their attribute is not just the same words.
ATTRIBUTE_OF = {
    "major": "COMPUTE_CAPABILITY_MAJOR",
    "minor": "COMPUTE_CAPABILITY_MINOR",
    "multiProcessorCount": "MULTIPROCESSOR_COUNT",
    "maxThreadsPerMultiProcessor": "MAX_THREADS_PER_MULTIPROCESSOR",
    "maxBlocksPerMultiProcessor": "MAX_BLOCKS_PER_MULTIPROCESSOR",
    "regsPerBlock": "MAX_REGISTERS_PER_BLOCK",
    "regsPerMultiprocessor": "MAX_REGISTERS_PER_MULTIPROCESSOR",
    "sharedMemPerBlock": "MAX_SHARED_MEMORY_PER_BLOCK",
    "sharedMemPerBlockOptin": "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "sharedMemPerMultiprocessor": "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR",
    "reservedSharedMemPerBlock": "RESERVED_SHARED_MEMORY_PER_BLOCK",
    "totalConstMem": "TOTAL_CONSTANT_MEMORY",
    "memPitch": "MAX_PITCH",
    "memoryBusWidth": "GLOBAL_MEMORY_BUS_WIDTH",
    "persistingL2CacheMaxSize": "MAX_PERSISTING_L2_CACHE_SIZE",
    "accessPolicyMaxWindowSize": "MAX_ACCESS_POLICY_WINDOW_SIZE",
}
# What this runtime offers on any device. A GPU's own answers come first, and any other attribute is zero.
FEATURES = {
    **dict.fromkeys(("UNIFIED_ADDRESSING", "MANAGED_MEMORY", "CONCURRENT_MANAGED_ACCESS", "CAN_MAP_HOST_MEMORY"), 1),
    **dict.fromkeys(
        ("HOST_REGISTER_SUPPORTED", "CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM", "MEMORY_POOLS_SUPPORTED"), 1
    ),
    **dict.fromkeys(("CONCURRENT_KERNELS", "ASYNC_ENGINE_COUNT", "GPU_OVERLAP", "STREAM_PRIORITIES_SUPPORTED"), 1),
    "MAX_PITCH": 2**31 - 1,
    # Programs give up without these. What they then ask for is only a hint.
    **dict.fromkeys(("MAX_PERSISTING_L2_CACHE_SIZE", "MAX_ACCESS_POLICY_WINDOW_SIZE"), 1 << 20),
    "TEXTURE_ALIGNMENT": textures.START_ALIGNMENT_BYTES,
    "TEXTURE_PITCH_ALIGNMENT": textures.PITCH_ALIGNMENT_BYTES,
}
# The guards let a kernel reach only memory that CUDA knows, even where the hardware would reach any.
WITHHELD = dict.fromkeys(("PAGEABLE_MEMORY_ACCESS", "PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES"), 0)
HINTS = (
    *("cudaDeviceSetSharedMemConfig", "cudaFuncSetCacheConfig", "cudaFuncSetSharedMemConfig", "cudaMemAdvise"),
    *("cudaMemPrefetchAsync", "cudaStreamAttachMemAsync", "cudaMemPoolDestroy", "cudaMemPoolTrimTo"),
    *("cudaStreamSetAttribute", "cudaCtxResetPersistingL2Cache", "cudaGraphUpload", "cudaDeviceGraphMemTrim"),
    *("cudaProfilerStart", "cudaProfilerStop", "cudaMemPoolSetAccess", "cudaDeviceSetMemPool"),
    *("cudaThreadExchangeStreamCaptureMode", "cudaStreamCopyAttributes", "cudaDeviceSetGraphMemAttribute"),
)
FOUR_BYTE_BANKS = 1  # Of `cudaSharedMemConfig`. No GPU since Kepler has others.
LIMIT_NAMES = {0: "stack", 2: "heap"}
DEFAULT_LIMITS = {0: 1024, 1: 1 << 20, 2: 8 << 20}  # The stack, the `printf` buffer and the heap, by `cudaLimit`.


@api("cudaGetLastError")
def take_last_error(runtime: Runtime) -> int:
    status, runtime.last_error.status = peek_at_last_error(runtime), 0
    return status


@api("cudaPeekAtLastError")
def peek_at_last_error(runtime: Runtime) -> int:
    if runtime.last_error.status:
        runtime.send(LastErrorRead())
    return runtime.last_error.status


@api("cudaGetErrorString")
def error_string(runtime: Runtime, status: Int) -> int:
    return ctypes.addressof(_error_text("cudaGetErrorString", status))


@api("cudaGetErrorName")
def error_name(runtime: Runtime, status: Int) -> int:
    return ctypes.addressof(_error_text("cudaGetErrorName", status))


@api("cudaRuntimeGetVersion", "cudaDriverGetVersion")
def version(runtime: Runtime, result: Address) -> None:
    major, minor = toolkit().version
    put(result, 1000 * major + 10 * minor, ctypes.c_int)


@api("cudaGetDeviceCount")
def count_devices(runtime: Runtime, result: Address) -> None:
    put(result, 1, ctypes.c_int)


@api("cudaGetDevice", "cudaChooseDevice")
def get_device(runtime: Runtime, result: Address) -> None:
    put(result, 0, ctypes.c_int)


@api("cudaSetDevice", "cudaInitDevice", "cudaDeviceEnablePeerAccess", "cudaDeviceDisablePeerAccess")
def require_device(runtime: Runtime, device: Int) -> None:
    if device:
        raise CallFailed(Status.InvalidDevice, f"is given device {device}, but a program sees only device 0")


@api("cudaDeviceCanAccessPeer")
def can_access_peer(runtime: Runtime, result: Address, device: Int, peer: Int) -> None:
    require_device(runtime, device or peer)
    put(result, 0, ctypes.c_int)


@api("cudaDeviceSynchronize")
def synchronize(runtime: Runtime) -> None:
    runtime.backend.synchronize()


@api("cudaDeviceReset")
def reset(runtime: Runtime) -> None:
    synchronize(runtime)
    calls = runtime.calls()
    for allocation in list(runtime.addresses.live.values()):
        if allocation.kind == MemoryKind.DEVICE:
            runtime.addresses.free(allocation, calls)


@api("cudaDeviceGetAttribute")
def get_attribute(runtime: Runtime, result: Address, number: Int, device: Int) -> None:
    require_device(runtime, device)
    if number not in _attribute_names():
        raise CallFailed(Status.InvalidValue, f"is given {number}, which is no cudaDeviceAttr")
    known = _attributes(runtime)
    put(result, max(known.get(name, 0) for name in _attribute_names()[number]), ctypes.c_int)


@api("cudaGetDeviceProperties")
def get_properties(runtime: Runtime, result: Address, device: Int) -> None:
    require_device(runtime, device)
    put(result, 0)
    ctypes.memset(result, 0, PROPERTIES_BYTES)
    properties, backend = _bindings().cudaDeviceProp(result), runtime.backend
    known = {name.replace("_", ""): value for name, value in _attributes(runtime).items()}
    for name in dir(properties):
        if value := known.get(ATTRIBUTE_OF.get(name, name).replace("_", "").upper()):
            setattr(properties, name, value)
    name = backend.info.name if backend.can_time else f"NVIDIA {backend.info.name} (simulated)"
    ctypes.memmove(result, name.encode(), len(name.encode()))
    (properties.maxTexture1D,), *sizes = (textures.MOST_SIZES["array", rank, False] for rank in (1, 2, 3))
    properties.maxTexture2D, properties.maxTexture3D = map(list, sizes)
    properties.totalGlobalMem = backend.total_bytes
    properties.maxThreadsDim, properties.maxGridSize = list(backend.info.max_block_dim), list(backend.info.max_grid_dim)


@api("cudaDeviceSetLimit")
def set_limit(runtime: Runtime, limit: Int, value: Size) -> None:
    runtime.settings["limit", limit] = value
    if limit in LIMIT_NAMES:  # The others are hints.
        runtime.backend.set_limit(LIMIT_NAMES[limit], value)


@api("cudaDeviceGetLimit")
def get_limit(runtime: Runtime, result: Address, limit: Int) -> None:
    put(result, runtime.settings.get(("limit", limit), DEFAULT_LIMITS.get(limit, 0)))


@api("cudaSetDeviceFlags")
def set_flags(runtime: Runtime, flags: Int) -> None:
    runtime.settings["flags"] = flags


@api("cudaGetDeviceFlags")
def get_flags(runtime: Runtime, result: Address) -> None:
    put(result, runtime.settings.get("flags", 0), ctypes.c_int)


@api("cudaDeviceSetCacheConfig")
def set_cache_preference(runtime: Runtime, preference: Int) -> None:
    runtime.settings["cache"] = preference


@api("cudaDeviceGetCacheConfig")
def get_cache_preference(runtime: Runtime, result: Address) -> None:
    put(result, runtime.settings.get("cache", 0), ctypes.c_int)


@api("cudaDeviceGetSharedMemConfig")
def get_bank_size(runtime: Runtime, result: Address) -> None:
    put(result, FOUR_BYTE_BANKS, ctypes.c_int)


@api(*HINTS)
def ignore_hint(runtime: Runtime) -> None:
    """These may change a program's speed, but never its results."""


def _attributes(runtime: Runtime) -> dict[str, int]:
    return FEATURES | {"CLOCK_RATE": _kilohertz(runtime.backend.info)} | runtime.backend.attributes() | WITHHELD


def _kilohertz(info: Info) -> int:
    """Returns the clock that gives the peak rate, at two FLOPs a cycle for each lane. Programs divide by it."""
    lanes = info.sm_count * (64 if info.compute <= (8, 0) else 128)
    return round(info.flops.fp32 * 1e9 / (2 * lanes)) if info.flops else 0


@functools.cache
def _attribute_names() -> dict[int, list[str]]:
    """The runtime numbers its attributes as the driver does, whose names the back ends use."""
    header = next(path for folder in toolkit().include_dirs if (path := folder / "cuda.h").is_file())
    names: dict[int, list[str]] = {}
    for name, number in re.findall(r"CU_DEVICE_ATTRIBUTE_(\w+)\s*=\s*(\d+)", header.read_text(errors="replace")):
        names.setdefault(int(number), []).append(name)
    return names


@functools.cache
def _error_text(function: str, status: int) -> ctypes.Array[ctypes.c_char]:
    """NVIDIA's own words. The cache keeps them alive."""
    return ctypes.create_string_buffer(getattr(_bindings(), function)(status)[1])


def _bindings() -> Any:
    from cuda.bindings import runtime  # It is slow to import, and most programs need none of it.

    return runtime
