"""The debugger on launches of a million threads: the first view, each step, and the peak memory over the buffers.

Each launch is in a new process, whose cache has only what an earlier launch of another kernel would have left there.
"""

import concurrent.futures
import multiprocessing
import resource
import statistics
import time
import uuid

import numpy as np
import psutil

import nbgpu

SOURCE = """
__global__ void saxpy(const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  float scaled = 2 * x[i];
  y[i] += scaled;
}

__global__ void matmul(const float* x, float* y, int n) {
  __shared__ float left[32][32], right[32][32];
  int row = blockIdx.y * 32 + threadIdx.y, column = blockIdx.x * 32 + threadIdx.x;
  float sum = 0;
  for (int start = 0; start < n; start += 32) {
    left[threadIdx.y][threadIdx.x] = x[row * n + start + threadIdx.x];
    right[threadIdx.y][threadIdx.x] = x[(start + threadIdx.y) * n + column];
    __syncthreads();
    for (int k = 0; k < 32; k++) sum += left[threadIdx.y][k] * right[k][threadIdx.x];
    __syncthreads();
  }
  y[row * n + column] = sum;
}

__global__ void compact(const float* x, float* y, int n) {
  __shared__ int start;
  if (threadIdx.x == 0) start = atomicAdd(reinterpret_cast<int*>(y), 255);
  __syncthreads();
  if (threadIdx.x) y[start + threadIdx.x] = x[blockIdx.x * blockDim.x + threadIdx.x];
}

__global__ void loop(const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  float value = x[i];
  for (int round = 0; round < n; round++) {
    value = 0.5f * value + 1;
  }
  y[i] = value;
}
"""
WITH_CUB = """#include <cub/cub.cuh>
__global__ void scan(const float* x, float* y, int n) {
  using Reduce = cub::BlockReduce<float, 256>;
  using Scan = cub::BlockScan<float, 256>;
  __shared__ Reduce::TempStorage for_sum;
  __shared__ Scan::TempStorage for_scan;
  __shared__ float total;
  int i = blockIdx.x * 256 + threadIdx.x;
  float value = x[i], before, sum = Reduce(for_sum).Sum(value);
  if (threadIdx.x == 0) total = sum;
  Scan(for_scan).InclusiveSum(value, before);
  __syncthreads();
  y[i] = before / total;
}
"""
LINEAR = {"grid_dim": 1 << 15, "block_dim": 32, "block": (1 << 15) - 1}
# The kernel, its `n`, and the launch. Each is opened at its last block.
LAUNCHES = [
    ("saxpy", 0, {"grid_dim": 4096, "block_dim": 256, "block": 4095}),
    ("matmul", 1024, {"grid_dim": (32, 32), "block_dim": (32, 32), "block": (31, 31)}),
    ("compact", 0, {"grid_dim": 4096, "block_dim": 256, "block": 4095}),
    ("scan", 0, {"grid_dim": 4096, "block_dim": 256, "block": 4095}),
    ("loop", 10_000, LINEAR),
    ("loop", 1_000_000, LINEAR),
]
STEPS = 400


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def measure(name, n, launch):
    device = nbgpu.set_device("sim")
    x, y = device.to_device(np.ones(1 << 20, np.float32)), device.to_device(np.zeros(1 << 20, np.float32))
    source, fresh = WITH_CUB if name == "scan" else SOURCE, f"{name}_{uuid.uuid4().hex}"
    kernel = nbgpu.compile(source.replace(f" {name}(", f" {fresh}("))[fresh]
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    view = nbgpu.views.debugger(nbgpu.debug(kernel, x, y, n, **launch))
    view.bundle()
    first_view = time.perf_counter() - start
    controls = {control.description: control for control in view.widget.children[0].children}
    steps = [seconds(controls["Step ▶"].click) for _ in range(STEPS)]
    controls["line"].value = "y["
    to_end = seconds(controls["Run ▶"].click)
    back = [seconds(controls["◀ Back"].click) for _ in range(STEPS)]
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    times = first_view, statistics.median(steps), max(steps), to_end, statistics.median(back), max(back)
    return (
        f"| {name}{f' of {n:,}' * bool(n)} | {' | '.join(f'{item:.2f} s' for item in times)} | {peak_bytes >> 20} MiB |"
    )


def main():
    print("| Kernel | First view | A step | The slowest | Run to the end | A step back | The slowest | Memory |")
    print("|---" * 8 + "|")
    for number, launch in enumerate([LAUNCHES[0], *LAUNCHES]):
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            row = pool.submit(measure, *launch).result()
        if number:  # The first may have had to build the debugger's runtime library.
            print(row, flush=True)


if __name__ == "__main__":
    main()
