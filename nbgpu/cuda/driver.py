"""Finds the driver, and turns its status codes into errors."""

import ctypes
import functools
import os
import sys
from typing import Any, NamedTuple

from cuda.bindings import driver as api

from nbgpu.compiler.toolkit import bindings_major, install_command, toolkit
from nbgpu.errors import DeviceError
from nbgpu.native.builtins import c_function

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
DEVICE_FILES = ("/dev/nvidia0", "/dev/nvidiactl")
OLDEST_MAJOR = 12
USE_SIMULATOR = "To use the simulator instead, run `%gpu_device sim` or set NBGPU_DEVICE=sim."
# A toolkit's link-time stand-in for the driver is no driver at all.
NO_GPU = {
    "CUDA_ERROR_NO_DEVICE": "the NVIDIA driver sees no GPU",
    "CUDA_ERROR_STUB_LIBRARY": f"{LIBRARY} is only a stub, not a driver",
}
CURES = {
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "The driver was updated while the machine ran: reboot.",
    "CUDA_ERROR_NOT_INITIALIZED": "A forked process cannot use its parent's GPU: start processes with `spawn`.",
}


class Driver(NamedTuple):
    """What this machine has. `absence` says why there is no GPU, if there is none."""

    version: tuple[int, int] | None = None
    device_count: int = 0
    absence: str = ""


def call(function: Any, *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status:
        raise failure(status, function.__name__)
    return results[0] if len(results) == 1 else results


@functools.cache
def bare(name: str) -> Any:
    """Returns one of the driver's functions without the bindings around it."""
    return getattr(ctypes.CDLL(LIBRARY), name)


def bound(name: str, *words: int) -> functools.partial[int]:
    """Returns a call of the driver that starts with these arguments. The bindings take longer than many a call does."""
    return c_function(ctypes.cast(bare(name), ctypes.c_void_p).value or 0, *words)


def failure(status: Any, action: str) -> DeviceError:
    description = (api.cuGetErrorString(status)[1] or b"").decode()
    return DeviceError(f"{action} failed with {status.name}: {description}")


@functools.cache
def find_driver() -> Driver:
    """A driver that is there but does not work is an error: falling back would hide it."""
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError as error:
        if any(map(os.path.exists, DEVICE_FILES)):
            raise _broken(f"this machine has an NVIDIA GPU, but its driver does not load: {error}") from None
        return Driver(absence="no NVIDIA driver is installed")
    # The bindings may be too new for this driver, so these two calls go around them.
    number = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(number))
    version = (number.value // 1000, number.value % 1000 // 10)
    code = library.cuInit(0)
    status = next((item.name for item in api.CUresult if item == code), f"status {code}")
    if status in NO_GPU:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        return Driver(version, 0, NO_GPU[status] + ("" if hidden is None else f" (CUDA_VISIBLE_DEVICES is {hidden!r})"))
    if code:
        raise _broken(f"the NVIDIA driver does not start: {status}", CURES.get(status))
    if version[0] < OLDEST_MAJOR:
        raise _broken(f"the NVIDIA driver supports only CUDA {version[0]}.{version[1]}", "Update it to 525 or later.")
    if (installed := max(bindings_major(), toolkit().version[0])) > version[0]:
        problem = (
            f"the NVIDIA driver supports CUDA {version[0]}.{version[1]}, but CUDA {installed}'s packages are installed"
        )
        raise _broken(
            problem,
            (
                "Update the driver, or install the packages that fit it and restart Python:\n    "
                f"{install_command(version[0])}"
            ),
        )
    return Driver(version, call(api.cuDeviceGetCount))


def library_path() -> str:
    """Returns the file that was loaded as the driver. Under WSL it is sometimes the wrong one."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        return str(load_nvidia_dynamic_lib("cuda").abs_path)
    except (RuntimeError, KeyError, ValueError):  # Older versions do not know the driver.
        return LIBRARY


def _broken(problem: str, cure: str | None = None) -> DeviceError:
    return DeviceError(
        f"{problem}\n  {cure or 'See what `nvidia-smi` says; then reboot, or reinstall the driver.'}\n  {USE_SIMULATOR}"
    )


def compute_capability(ordinal: int) -> tuple[int, int]:
    """It needs no context."""
    device, names = call(api.cuDeviceGet, ordinal), api.CUdevice_attribute
    return (
        call(api.cuDeviceGetAttribute, names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device),
        call(api.cuDeviceGetAttribute, names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device),
    )


def device_of(address: int) -> int:
    """An empty array's null address counts as the first GPU's."""
    return (
        call(api.cuPointerGetAttribute, api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
        if address
        else 0
    )
