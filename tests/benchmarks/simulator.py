"""The simulator, with all its checks, against Numba's and against plain C; and how it scales. Needs Numba and gcc."""

import concurrent.futures
import ctypes
import multiprocessing
import os
import resource
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import nbgpu
from tests.benchmarks.measuring import race, report
from tests.simulator.corpus import CASES

MATMUL = """void matmul(const float* a, const float* b, float* c, int n) {
  for (int row = 0; row < n; row++) for (int column = 0; column < n; column++) {
    float sum = 0;
    for (int k = 0; k < n; k++) sum += a[row * n + k] * b[k * n + column];
    c[row * n + column] = sum;
  }
}"""


def kernel(name):
    return nbgpu.compile(CASES[name].source)[name]


def ones(size, dtype=np.float32):
    return np.ones(size, dtype)


def against_numba():
    os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
    global cuda  # Numba's simulator swaps this name in the kernel's globals.
    from numba import cuda

    @cuda.jit
    def add(a, b, c, n):
        i = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
        if i < n:
            c[i] = a[i] + b[i]

    few, many, ours = 1 << 12, 1 << 20, kernel("vector_add")
    a, theirs_out, ours_out = ones(many), ones(few), ones(many)
    contestants = {
        "Numba": lambda: add[few // 256, 256](a[:few], a[:few], theirs_out, few),
        "nbgpu": lambda: ours(a, a + 1, ours_out, many, grid_dim=many // 256, block_dim=256),
    }
    seconds = race(contestants, 5)
    assert (theirs_out == 2).all() and (ours_out == 3).all()
    rates = few / seconds["Numba"], many / seconds["nbgpu"]
    print(f"\nVector add: Numba {rates[0]:,.0f} threads/s, nbgpu {rates[1]:,.0f}: {rates[1] / rates[0]:,.0f}x")


def against_c(size):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "matmul.so")
        subprocess.run(["gcc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", library], input=MATMUL.encode(), check=True)
        theirs = ctypes.CDLL(library).matmul
    a, b = np.random.default_rng(0).random((2, size, size), np.float32)
    outputs, ours, blocks = np.zeros((2, size, size), np.float32), kernel("tiled_matmul"), -(-size // 16)
    contestants = {
        "C": lambda: theirs(*(ctypes.c_void_p(array.ctypes.data) for array in (a, b, outputs[0])), size),
        "nbgpu": lambda: ours(a, b, outputs[1], size, grid_dim=(blocks, blocks), block_dim=(16, 16)),
    }
    seconds = race(contestants, 5)
    np.testing.assert_allclose(outputs, [a @ b] * 2, rtol=1e-4)
    report(f"Tiled matmul, {size}", seconds, "C", "ms")


# For each kernel: the smaller number of blocks, their size, and the arguments for n threads.
SCALING = {
    "vector_add": (4000, 256, lambda n: (ones(n), ones(n), ones(n), n)),
    "grid_stride": (4000, 256, lambda n: (ones(n, np.float64), n)),
    "tree_sum": (4000, 128, lambda n: (ones(n), ones(n // 128), n)),
    "histogram": (2000, 256, lambda n: (np.arange(n).astype(np.uint8), n, ones(16, np.uint32))),
    "last_block_sum": (400, 256, lambda n: (ones(n, np.int32), ones(n // 256, np.int32), ones(1, np.int32))),
    "spin_lock": (4, 256, lambda n: (np.zeros(1, np.int32), ones(1, np.int32))),
    "chained_scan": (
        200,
        1,
        lambda n: (ones(n, np.int32), ones(n, np.int32), np.zeros(n, np.int32), np.zeros(1, np.int32)),
    ),
}


def measure_scaling(name, factor):
    nbgpu.set_device("sim")
    blocks, threads, make = SCALING[name]
    launch = kernel(name)
    launch(*make(threads), grid_dim=1, block_dim=threads)
    seconds = []
    for _ in range(5):
        arguments, start = make(factor * blocks * threads), time.perf_counter()
        launch(*arguments, grid_dim=factor * blocks, block_dim=threads)
        seconds.append(time.perf_counter() - start)
    buffer_bytes = sum(getattr(argument, "nbytes", 0) for argument in arguments)
    return statistics.median(seconds), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10, buffer_bytes


def scaling():
    print("\nTen times the threads")
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:  # For each one's own peak.
        for name, (blocks, threads, _) in SCALING.items():
            (small, *_), (large, peak, buffers) = pool.map(measure_scaling, [name] * 2, [1, 10])
            print(
                f"  {name:16} {blocks * threads:9,} threads {small:6.2f} s, then {large:6.2f} s: {large / small:4.1f}x;"
                f" peak {peak >> 20} MiB with {buffers >> 20} MiB of buffers"
            )


if __name__ == "__main__":
    nbgpu.set_device("sim")
    scaling()  # First, since a child's peak memory starts at its parent's.
    against_numba()
    against_c(250)
    against_c(256)
