"""The simulator, with all its checks, against scalar C; and what its small steps take. Needs gcc, and Numba if there.

Name some shapes to run only those.
"""

import concurrent.futures
import ctypes
import importlib.util
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import numpy as np

import nbgpu
from tests.benchmarks.measuring import race
from tests.benchmarks.simulator_kernels import SHAPES, WORST_SHAPES
from tests.simulator.corpus import CASES

WARM_UP_SECONDS, ROUNDS = 1.0, 5


def compile_c(source):
    with tempfile.TemporaryDirectory() as folder:
        command = ["gcc", "-O2", "-shared", "-fPIC", "-xc", "-", "-lm", "-o", library := Path(folder, "run.so")]
        subprocess.run(command, input=source.encode(), check=True)
        return ctypes.CDLL(library).run


def measure(name):
    """Returns the seconds of both at each size, and the process's peak memory. The arrays are on the device."""
    shape, device, results = (SHAPES | WORST_SHAPES)[name], nbgpu.set_device("sim"), []
    kernel, in_c = nbgpu.compile(shape.cuda).run, compile_c(shape.c)
    for size in shape.sizes:
        threads, *given = shape.arguments(size)

        def once(threads=threads, given=given):
            theirs = [item.copy() if isinstance(item, np.ndarray) else item for item in given]
            ours = [device.to_device(item) if isinstance(item, np.ndarray) else item for item in given]
            pointers = [ctypes.c_void_p(item.ctypes.data) if isinstance(item, np.ndarray) else item for item in theirs]
            start = time.perf_counter()
            in_c(threads, *pointers)
            middle = time.perf_counter()
            kernel(threads, *ours, grid_dim=-(-threads // shape.block), block_dim=shape.block)
            end = time.perf_counter()
            # C does not fuse its multiplications, which tips a few pixels over an edge.
            assert np.isclose(ours[-1].to_numpy(), theirs[-1], rtol=1e-3, atol=0.05).mean() > 0.99
            return middle - start, end - middle

        warm_at = time.perf_counter() + WARM_UP_SECONDS
        while once() and time.perf_counter() < warm_at:
            pass
        results.append([statistics.median(column) for column in zip(*(once() for _ in range(ROUNDS)))])
    return results, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def against_c(names):
    print(f"{'':18} {'small: ms':>10} {'over C':>7} {'large: ms':>10} {'over C':>7} {'growth':>7} {'peak MiB':>9}")
    context, ratios = multiprocessing.get_context("spawn"), []
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:  # For each one's own peak.
        for name, (sizes, peak) in zip(names, pool.map(measure, names)):
            ratios += [ours / theirs for theirs, ours in sizes]
            columns = " ".join(f"{ours * 1e3:10.1f} {ours / theirs:7.1f}" for theirs, ours in sizes)
            print(f"{name:18} {columns} {sizes[1][1] / sizes[0][1]:7.1f} {peak:9}", flush=True)
    print(f"Geometric mean {statistics.geometric_mean(ratios):.1f}x C, worst {max(ratios):.1f}x")


def small_steps():
    device = nbgpu.set_device("sim")
    twice = nbgpu.compile("__global__ void twice(float* x) { x[threadIdx.x] *= 2; }").twice
    array, buffer, lock = np.zeros(32, np.float32), device.to_device(np.zeros(32, np.float32)), np.zeros(1, np.int32)
    locked = nbgpu.compile(CASES["spin_lock"].source).spin_lock
    seconds = race(
        {
            "A launch of one warp, on a buffer": lambda: twice(buffer, grid_dim=1, block_dim=32),
            "A launch of one warp, on a NumPy array": lambda: twice(array, grid_dim=1, block_dim=32),
            "1,024 handovers of one lock": lambda: locked(lock, lock.copy(), grid_dim=4, block_dim=256),
        },
        200,
    )
    for name, value in seconds.items():
        print(f"{name}: {value * 1e6:,.0f} µs")
    for lines in (30, 1000):
        steps = "".join(f"sum = sum * x[t + {line}] + {line}; sum = fmaxf(sum, x[t]);" for line in range(lines))
        body = f"int t = threadIdx.x; float sum = {uuid.uuid4().int % 10**6}; {steps} x[1500 + t] = sum;"
        kernel = nbgpu.compile(f"__global__ void long_one(float* x) {{ {body} }}").long_one
        instructions, start = kernel.ptx.count(";\n"), time.perf_counter()
        kernel(np.zeros(2000, np.float32), grid_dim=1, block_dim=32)
        print(f"The first launch of {instructions:,} instructions: {(time.perf_counter() - start) * 1e3:.0f} ms")


def against_numba():
    os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
    global cuda  # Numba's simulator swaps this name in the kernel's globals.
    from numba import cuda

    @cuda.jit
    def add(a, b, c, n):
        i = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
        if i < n:
            c[i] = a[i] + b[i]

    few, many, ours = 1 << 12, 1 << 20, nbgpu.compile(SHAPES["vector add"].cuda).run
    a, theirs_out, ours_out = (np.ones(size, np.float32) for size in (many, few, many))
    contestants = {
        "Numba": lambda: add[few // 256, 256](a[:few], a[:few], theirs_out, few),
        "nbgpu": lambda: ours(many, a, a, ours_out, grid_dim=many // 256, block_dim=256),
    }
    seconds = race(contestants, ROUNDS)
    assert (theirs_out == 2).all() and (ours_out == 2).all()
    rates = few / seconds["Numba"], many / seconds["nbgpu"]
    print(f"Vector add: Numba {rates[0]:,.0f} threads/s, nbgpu {rates[1]:,.0f}: {rates[1] / rates[0]:,.0f}x")


if __name__ == "__main__":
    against_c(sys.argv[1:] or list(SHAPES))  # First, since a child's peak memory starts at its parent's.
    if not sys.argv[1:]:
        against_c(list(WORST_SHAPES))
        small_steps()
        if importlib.util.find_spec("numba"):
            against_numba()
