"""Write CUDA C++ in a notebook cell and call it from the next one, with or without a GPU."""

from typing import Any

from nbgpu import kernels
from nbgpu.compiler.standard import include_dir
from nbgpu.errors import (
    ArgumentError,
    BadSync,
    CompileError,
    CompileWarning,
    DataRace,
    Deadlock,
    DeviceAssert,
    DeviceError,
    Error,
    KernelFault,
    LaunchError,
    Misaligned,
    OutOfBounds,
    UninitializedRead,
    Unsupported,
)
from nbgpu.info import Info
from nbgpu.runtime.buffer import DeviceBuffer
from nbgpu.runtime.context import DeviceContext, context, set_device
from nbgpu.runtime.kernel import Kernel
from nbgpu.runtime.module import Module, compile, load_ptx
from nbgpu.runtime.streams import DeviceEvent, DeviceGraph, DeviceStream

__version__ = "0.1.0"
__all__ = [
    "ArgumentError",
    "BadSync",
    "CompileError",
    "CompileWarning",
    "DataRace",
    "Deadlock",
    "DeviceAssert",
    "DeviceBuffer",
    "DeviceContext",
    "DeviceError",
    "DeviceEvent",
    "DeviceGraph",
    "DeviceStream",
    "Error",
    "Info",
    "Kernel",
    "KernelFault",
    "LaunchError",
    "Misaligned",
    "Module",
    "OutOfBounds",
    "UninitializedRead",
    "Unsupported",
    "compile",
    "context",
    "include_dir",
    "kernels",
    "load_ptx",
    "set_device",
]


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext nbgpu`."""
    from nbgpu.notebook.extension import load

    load(shell)
