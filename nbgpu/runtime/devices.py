"""Picks a back end. No other code asks which one it has."""

import functools
import os
import re
import threading
from typing import NamedTuple

from nbgpu.backend import Backend
from nbgpu.compiler.options import can_compile_for, runs_on
from nbgpu.errors import ArgumentError, DeviceError
from nbgpu.info.facts import Info, nvidia_target
from nbgpu.runtime.sampler.process import SAMPLER

SPEC = re.compile(r"cuda(?:\s*:\s*(?P<ordinal>\d{1,4}))?|(?P<sim>sim)(?:\s*:(?P<model>.+))?", re.IGNORECASE | re.ASCII)
DEFAULT_MODEL = "H100"
LOCK = threading.RLock()


class DeviceName(NamedTuple):
    """What another process needs to open a device, and a compiler to build for it."""

    spec: str
    api: str
    target: str


def open_backend(spec: str | Info | None) -> tuple[Backend, str]:
    """Returns the device's one back end and, if the simulator was taken for want of a GPU, the reason."""
    with LOCK:
        chosen, reason = _choose(spec)
        return simulator_like(chosen) if isinstance(chosen, Info) else _gpu(chosen), reason


def identify(spec: str | None) -> DeviceName:
    """Names the device that `open_backend` would open. Opening it takes a few tenths of a second."""
    chosen, _ = _choose(spec)
    if isinstance(chosen, Info):
        _require_nvidia(chosen)
        return DeviceName(f"sim:{chosen.name}", "sim", chosen.target())
    from nbgpu.cuda.driver import compute_capability

    return DeviceName(f"cuda:{chosen}", "cuda", nvidia_target(compute_capability(chosen)))


def count_gpus() -> int:
    from nbgpu.cuda.driver import find_driver

    return find_driver().device_count


def gpu_holding(address: int) -> int:
    from nbgpu.cuda.driver import device_of

    return device_of(address)


def model_that_runs(target: str) -> Info | None:
    """Returns the oldest GPU in the table that can run code for an architecture."""
    usable = (info for info in Info.known() if info.api == "cuda" and can_compile_for(info.arch_name))
    return next((info for info in usable if runs_on(target, info.compute)), None)


def simulator_like(info: Info) -> Backend:
    _require_nvidia(info)
    # A real GPU equals its row of the table, but has a name and a memory size of its own.
    with LOCK:  # Or two threads that ask at once would each make a simulator.
        return _simulator(info, tuple(vars(info).values()))


def _choose(spec: str | Info | None) -> tuple[Info | int, str]:
    """Returns a model to simulate, or a GPU's ordinal; and the reason, if there is no GPU to take by default."""
    if isinstance(spec, Info):
        return spec, ""
    if spec is None:
        spec = os.environ.get("NBGPU_DEVICE", "").strip() or None
    match = SPEC.fullmatch("cuda" if spec is None else str(spec).strip().strip("\"'"))
    if not match:
        raise ArgumentError(f"{spec!r} is not a device\n  Choose one like cuda, cuda:1, sim, sim:B200 or sim:sm_80.")
    if match["sim"]:
        return Info.from_name(match["model"] or DEFAULT_MODEL), ""
    from nbgpu.cuda.driver import USE_SIMULATOR, find_driver

    driver, ordinal = find_driver(), int(match["ordinal"] or 0)
    if spec is None and driver.absence:
        return Info.from_name(DEFAULT_MODEL), driver.absence
    if ordinal >= driver.device_count:
        reason = driver.absence or f"the last GPU here is cuda:{driver.device_count - 1}"
        raise DeviceError(f"there is no cuda:{ordinal}: {reason}\n  {USE_SIMULATOR}")
    return ordinal, ""


def _require_nvidia(info: Info) -> None:
    if info.api != "cuda":
        raise DeviceError(
            f"the simulator runs only NVIDIA's code, and the {info.name} is an {info.vendor} GPU\n"
            f'  Choose one like sim:H100. `Info.from_name("{info.name}")` gives its facts without a device.'
        )


# Each back end is imported on first use.
@functools.cache
def _simulator(info: Info, fields: tuple[object, ...]) -> Backend:
    from nbgpu.simulator.device import Simulator

    return Simulator(info)


@functools.cache
def _gpu(ordinal: int) -> Backend:
    SAMPLER.start()  # It loads the simulator while we wait for the driver and the compiler.
    from nbgpu.cuda.device import CudaBackend

    return CudaBackend(ordinal)
