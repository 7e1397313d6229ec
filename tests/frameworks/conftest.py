import pytest

import nbgpu

SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp8.h>
template <typename T> __global__ void twice(const T* from, T* to, int n) {
  if (threadIdx.x < n) to[threadIdx.x] = T(2 * float(from[threadIdx.x]));
}
// On a GPU it takes some 20 ms, so that work which fails to wait for it sees the old values.
__global__ void slow_copy(const float* from, float* to) {
  for (long long end = clock64() + 40000000; clock64() < end;) __nanosleep(1000000);
  to[threadIdx.x] = from[threadIdx.x];
}
template <typename T> __global__ void add_to(gpu::Tensor<const T, 2> from, gpu::Tensor<T, 2> to, int skip) {
  int row = threadIdx.x / 8, column = threadIdx.x % 8;
  if (to.contains(row, column)) to(row, column) += from(row, column + skip);
}
__global__ void gather(const float* const* rows, float* out) { out[threadIdx.x] = rows[threadIdx.x][1]; }
"""


@pytest.fixture(scope="session")
def kernels():
    return nbgpu.compile(SOURCE)


@pytest.fixture
def disorder(monkeypatch):
    """Returns a function that takes the ordering out, to show that a test depends on it."""

    def take_out():
        monkeypatch.setattr("nbgpu.cuda.gpu.Gpu.order", lambda *_: None)

    return take_out
