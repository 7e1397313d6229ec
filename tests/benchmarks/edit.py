"""The time from an edit to its result: compile a new version, launch it, and read the answer. Needs a GPU and CuPy."""

import itertools
import os
import tempfile
import time

import cupy
import numpy as np
from IPython.core.interactiveshell import InteractiveShell

import nbgpu
from tests.benchmarks.measuring import race, report

PLAIN = """LINKAGE __global__ void edited(const float* x, float* y) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  y[i] = 256 * x[i] + EDIT;
}"""
WITH_CUB = """#include <cub/block/block_reduce.cuh>
LINKAGE __global__ void edited(const float* x, float* y) {
  using Reduce = cub::BlockReduce<float, 256>;
  __shared__ Reduce::TempStorage scratch;
  float sum = Reduce(scratch).Sum(x[threadIdx.x]);
  if (threadIdx.x == 0) y[0] = sum + EDIT;
}"""
EDITS = itertools.count(time.time_ns() // 10**6 % 10**6)  # New to every cache, the driver's too.


def with_nbgpu(shell, source, linkage="", check="auto"):
    x, y = (nbgpu.context().to_device(np.ones(256, np.float32)) for _ in range(2))

    def run():
        edit = next(EDITS)
        shell.run_cell_magic("gpu_kernel", "", source.replace("EDIT", str(edit)).replace("LINKAGE", linkage))
        shell.user_ns["edited"](x, y, grid_dim=1, block_dim=256, check=check)
        assert y.to_numpy()[0] == 256 + edit

    return run


def with_cupy(source):
    x, y = cupy.ones(256, np.float32), cupy.ones(256, np.float32)

    def run():
        edit = next(EDITS)
        kernel = cupy.RawKernel(source.replace("EDIT", str(edit)).replace("LINKAGE", 'extern "C"'), "edited")
        kernel((1,), (256,), (x, y))
        assert y.get()[0] == 256 + edit

    return run


def main():
    shell = InteractiveShell.instance()
    nbgpu.set_device("cuda")
    shell.run_line_magic("load_ext", "nbgpu")
    print("Both use NVRTC {}.{}".format(*cupy.cuda.nvrtc.getVersion()))
    for title, source, rounds in (("A plain kernel", PLAIN, 21), ("A kernel that includes CUB", WITH_CUB, 3)):
        contestants = {
            "CuPy": with_cupy(source),
            "nbgpu": with_nbgpu(shell, source),
            'nbgpu, check="never"': with_nbgpu(shell, source, check="never"),
            'nbgpu, extern "C" (two compilations)': with_nbgpu(shell, source, 'extern "C"'),
        }
        start = time.perf_counter()
        contestants["nbgpu"]()
        first_seconds = time.perf_counter() - start
        report(title, race(contestants, rounds) | {"nbgpu, the first time in a process": first_seconds}, "CuPy", "ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["NBGPU_CACHE_DIR"] = os.environ["CUPY_CACHE_DIR"] = folder
        main()
