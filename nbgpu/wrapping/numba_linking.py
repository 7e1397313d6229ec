"""Links the code that a Numba kernel calls into its PTX: `float16` arithmetic, `grid.sync()`, and `link=` files."""

import functools
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any
from unittest import mock

from numba import cuda
from numba.cuda.cudadrv import nvrtc, nvvm
from numba.cuda.cudadrv.linkable_code import LinkableCode

from nbgpu.errors import Unsupported

GRID_SYNC = "cudaCGSynchronize"
# Numba's own launch finds these two in NVIDIA's device runtime, which comes only as machine code.
GRID_SYNC_SOURCE = """#include <cooperative_groups.h>
extern "C" __device__ unsigned long long cudaCGGetIntrinsicHandle(cudaCGScope) { return 0; }
extern "C" __device__ cudaError_t cudaCGSynchronize(unsigned long long, unsigned) {
  cooperative_groups::this_grid().sync();
  return cudaSuccess;
}"""


def linked_ptx(
    jit: Any, signature: Any, compute: tuple[int, int], options: dict[str, Any], calls: Collection[str]
) -> str:
    """`calls` are the functions that the kernel's own PTX leaves undefined."""
    from cuda.core import Linker, LinkerOptions, ObjectCode  # It is slow to import, and few kernels need it.

    with mock.patch.object(nvvm, "compile_ir", functools.partial(_compile_linkable_ir, nvvm.compile_ir)):
        codes, _ = cuda.compile_all(jit.py_func, signature, cc=compute, device=False, abi="numba", **options)
    sources = list(map(LinkableCode.from_path_or_obj, _files_for(jit, calls)))
    if any(item.kind != "cu" for item in (*codes, *sources) if isinstance(item, LinkableCode)):
        raise Unsupported(f"{jit.__name__} links code that is already compiled\n  Link its `.cu` source instead.")
    codes += [nvrtc.compile(item.data, item.name, compute, ltoir=True)[0] for item in sources]
    parts = [code if isinstance(code, ObjectCode) else ObjectCode.from_ltoir(bytes(code)) for code in codes]
    settings = LinkerOptions(
        arch="sm_{}{}".format(*compute),
        link_time_optimization=True,
        ptx=True,
        lineinfo=options.get("lineinfo"),
        debug=options.get("debug") or None,
    )
    return bytes(Linker(*parts, options=settings).link("ptx").code).rstrip(b"\0").decode()


def _compile_linkable_ir(compile_ir: Callable[..., bytes], modules: list[str], **options: Any) -> bytes:
    """The linker refuses modules that merge this flag differently, and Numba's way is not NVRTC's."""
    flag = ', !"Debug Info Version"'
    return compile_ir([text.replace(f"i32 2{flag}", f"i32 1{flag}") for text in modules], **options)


def _files_for(jit: Any, calls: Collection[str]) -> Iterable[Any]:
    """Yields what Numba adds only at a launch."""
    yield from jit.targetoptions.get("link") or ()
    if GRID_SYNC in calls:
        yield cuda.CUSource(GRID_SYNC_SOURCE, "grid_sync.cu")
    if any("reshape" in name for name in calls):
        yield str(Path(cuda.__file__).with_name("reshape_funcs.cu"))
