"""The CUDA runtime API, on any `Backend`. Importing this fills `FUNCTIONS`.

Each function takes the `Runtime` and then the C arguments. It returns nothing for `cudaSuccess`, or raises `CallFailed`
with CUDA's code and our report. To add a call, write such a function under `@api("cudaName")`.

    table        the decorator, the C types and the error codes
    addresses    the allocations, and which one an address lies in
    state        the `Runtime`: the device, the handles, and the error that is waiting to be read
    unwaited     memory that the host must not use until it has waited
    kernel       one kernel's launches
    names        the host's part in a kernel's reports
    the rest     the calls, by topic
"""

from nbgpu.programs.api import (  # noqa: F401
    allocation,
    array_copies,
    arrays,
    copies,
    devices,
    graph_nodes,
    graphs,
    launches,
    pools,
    streams,
    surfaces,
    tensor_maps,
    textures,
)
from nbgpu.programs.api.table import FUNCTIONS

__all__ = ["FUNCTIONS"]
