"""Kernels that misuse the warp-level matrix instructions. Each takes two arrays and a number, which picks the bug."""

import functools
from typing import NamedTuple

import numpy as np

import nbgpu
from tests.lines import marked_line

SOURCE = """
#include <mma.h>
#include <nbgpu/mma.cuh>
using namespace nvcuda;
using namespace gpu::mma;

__global__ void rows(const half* x, float* y, int shift, int stride, int filled, int waits) {
  __shared__ __align__(16) half tile[256];
  for (int i = threadIdx.x; i < filled; i += blockDim.x) tile[i] = x[i];  // fill
  if (waits) __syncthreads();
  A<half, 16, 8> a;
  B<half, 8, 8> b = {};
  Accumulator<float, 16, 8> sums = {};
  load_matrix(a, tile + shift, stride);  // ldmatrix
  multiply(sums, a, b);
  store(sums, y + threadIdx.x / 32 * 128, 8);
}

__global__ void tiles(const half* x, float* y, int shift, int stride, int out, int by_lane) {
  wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> a;
  wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::col_major> b;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> sums;
  wmma::fill_fragment(sums, float(threadIdx.x / 32));
  wmma::fill_fragment(b, 1);
  wmma::load_matrix_sync(a, x + shift + by_lane * threadIdx.x, stride);  // load
  wmma::mma_sync(sums, a, b, sums);
  wmma::store_matrix_sync(y + out, sums, 16, wmma::mem_row_major);  // store
}

__global__ void partial(const half* x, float* y, int lanes, int waits, int, int) {
  Accumulator<float, 16, 8> sums = {};
  if (threadIdx.x < lanes) multiply(sums, A<half, 16, 8>{}, B<half, 8, 8>{});  // multiply
  if (waits) __syncthreads();
  y[threadIdx.x] = sums[0];
}

__global__ void generic(const half* x, float* y, int, int, int, int) {
  unsigned word;
  asm volatile("ldmatrix.sync.aligned.m8n8.x1.b16 {%0}, [%1];" : "=r"(word) : "l"(x + 8 * threadIdx.x));  // generic
  y[threadIdx.x] = word;
}

#if __CUDA_ARCH__ >= 900
__global__ void stores(const half* x, float* y, int shift, int stride, int, int) {
  __shared__ __align__(16) half tile[128];
  store_matrix(tile + shift + stride * gpu::lane_id(), gpu::Vector<unsigned, 2>{threadIdx.x, 1});  // stmatrix
  __syncthreads();
  y[threadIdx.x] = tile[threadIdx.x];
}
#endif
"""


class Bug(NamedTuple):
    kernel: str
    numbers: tuple[int, int, int, int]
    threads: int
    error: type[Exception]
    mark: str  # The comment on its line.
    words: str

    @property
    def line(self):
        return marked_line(SOURCE, self.mark)

    def run(self):
        arrays = np.ones(256, np.float16), np.zeros(256, np.float32)
        module()[self.kernel](*arrays, *self.numbers, grid_dim=1, block_dim=self.threads)


@functools.cache
def module():
    return nbgpu.compile(SOURCE)


OUTSIDE, MISALIGNED = nbgpu.OutOfBounds, nbgpu.Misaligned
# A GPU's guards find these too.
GUARDED = {
    "ldmatrix overruns": Bug(
        "rows", (32, 16, 256, 1), 32, OUTSIDE, "ldmatrix", r"(?s)tile\[256:264\].*\(14, 0, 0\).* 1 more"
    ),
    "ldmatrix is askew": Bug(
        "rows", (0, 12, 256, 1), 64, MISALIGNED, "ldmatrix", r"(?s)tile\[12\].*\(1, 0, 0\).* 15 more"
    ),
    "a lane is lost before": Bug("rows", (0, 16, 257, 1), 32, OUTSIDE, "fill", r"reads x\[256\]"),
    "ldmatrix of global": Bug(
        "generic", (0, 0, 0, 0), 32, OUTSIDE, "generic", r"(?s)outside the shared memory.* 7 more"
    ),
    "stmatrix overruns": Bug(
        "stores", (8, 8, 0, 0), 32, OUTSIDE, "stmatrix", r"(?s)writes tile\[128:136\].*\(15, 0, 0\)"
    ),
    "wmma reads too far": Bug("tiles", (16, 16, 0, 0), 32, OUTSIDE, "load", r"reads x\[256:264\], but x has 256"),
    "wmma has an odd stride": Bug("tiles", (0, 9, 0, 0), 32, MISALIGNED, "load", r"at x\[9\]"),
    "wmma writes too far": Bug("tiles", (0, 16, 16, 0), 32, OUTSIDE, "store", r"writes y\[256:260\], but y has 256"),
}
SIMULATED = {
    "no barrier before ldmatrix": Bug("rows", (0, 16, 256, 0), 64, nbgpu.DataRace, "ldmatrix", "tile"),
    "a row is not filled": Bug(
        "rows", (0, 16, 240, 1), 32, nbgpu.UninitializedRead, "ldmatrix", r"(?s)tile\[24\d\].*\(28, 0"
    ),
    "two warps store one tile": Bug("tiles", (0, 16, 0, 0), 64, nbgpu.DataRace, "store", r"y\[0"),
    "two warps stmatrix one tile": Bug("stores", (0, 8, 0, 0), 64, nbgpu.DataRace, "stmatrix", r"tile\[0"),
    "lanes disagree": Bug("tiles", (0, 0, 0, 8), 32, nbgpu.BadSync, "load", "another pointer"),
    "lanes skip it": Bug("partial", (48, 0, 0, 0), 64, nbgpu.BadSync, "multiply", r"(?s)only 16 of .*\(32, 0, 0\)"),
    "lanes wait elsewhere": Bug("partial", (16, 1, 0, 0), 32, nbgpu.BadSync, "multiply", "will never come"),
    "the block is ragged": Bug("partial", (99, 0, 0, 0), 40, nbgpu.BadSync, "multiply", "only 8 of"),
}
