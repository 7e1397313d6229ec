"""Warp and block collectives against CUB's, for the same job: a result in every thread, and safe to repeat."""

import numpy as np

import nbgpu
from tests.benchmarks.measuring import race

# Our call, and the statements that do as much with CUB.
JOBS = {
    "warp::sum": "v = __shfl_sync(~0u, cub::WarpReduce<T>(reducing[threadIdx.x / 32]).Sum(v), 0);",
    "warp::max": "v = __shfl_sync(~0u, cub::WarpReduce<T>(reducing[threadIdx.x / 32]).Reduce(v, Larger{}), 0);",
    "warp::prefix_sum": "cub::WarpScan<T>(scanning[threadIdx.x / 32]).InclusiveSum(v, v);",
    "block::sum": "v = Reduce(reduce).Sum(v); if (threadIdx.x == 0) result = v; __syncthreads(); v = result;",
    "block::prefix_sum": "Scan(scan).InclusiveSum(v, v); __syncthreads();",
}
SOURCE = """
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
using T = TYPE;
using Larger = cuda::maximum<>;
using Reduce = cub::BlockReduce<T, 256>;
using Scan = cub::BlockScan<T, 256, cub::BLOCK_SCAN_WARP_SCANS>;
__global__ void __launch_bounds__(256) repeat(T* out, int rounds) {
  [[maybe_unused]] __shared__ cub::WarpReduce<T>::TempStorage reducing[8];
  [[maybe_unused]] __shared__ cub::WarpScan<T>::TempStorage scanning[8];
  [[maybe_unused]] __shared__ Reduce::TempStorage reduce;
  [[maybe_unused]] __shared__ Scan::TempStorage scan;
  [[maybe_unused]] __shared__ T result;
  T total = 0, own = threadIdx.x % 3;
  for (int round = 0; round < rounds; round++) {
    T v = own += 1;
    STEP
    total += v;
  }
  out[blockIdx.x * 256 + threadIdx.x] = total;
}"""


def contestant(device, out, name, step):
    kernel = nbgpu.compile(SOURCE.replace("TYPE", name).replace("STEP", step)).repeat

    def run(rounds=1000):
        kernel(out, rounds, grid_dim=out.size // 256, block_dim=256, check="never")
        device.synchronize()

    run(9)
    return run, out.to_numpy()


if __name__ == "__main__":
    device = nbgpu.set_device("cuda")
    print(f"Our time over CUB's, on {device}")
    for name, dtype in {"int": np.int32, "float": np.float32, "double": np.float64}.items():
        out = device.enqueue_create_buffer(device.info.sm_count * 32 * 256, dtype)
        for call, with_cub in JOBS.items():
            ours, actual = contestant(device, out, name, f"v = gpu::{call}(v);")
            theirs, expected = contestant(device, out, name, with_cub)
            assert np.array_equal(actual, expected)
            seconds = race({"nbgpu": ours, "CUB": theirs}, 11)
            print(f"  {call:20} {name:8} {seconds['nbgpu'] / seconds['CUB']:5.2f}")
