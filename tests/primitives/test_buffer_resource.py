import ml_dtypes
import numpy as np
import pytest

import nbgpu

HEADER = "#include <nbgpu/buffer_resource.cuh>\n"
SHAPES = [
    (np.uint8, 16),
    (np.float16, 8),
    (ml_dtypes.bfloat16, 2),
    (np.float32, 1),
    (np.float32, 3),
    (np.float32, 4),
    (np.int64, 2),
    (np.float64, 4),
]
FAR = [-(2**63), -(2**32), 2**32, 2**62, 2**63 - 1]  # A narrow or wrapping index would land in range.

GATHER = """
template <typename T>
__global__ void gather(const T* values, int skip, int count, const long long* starts, T* direct, T* staged) {
  __shared__ T tile[128 * N];
  auto buffer = gpu::make_buffer_resource(values + skip, count);
  int row = threadIdx.x * N, mirror = (blockDim.x - 1 - threadIdx.x) * N;
  auto loaded = gpu::buffer_load<N>(buffer, starts[threadIdx.x]);
  gpu::buffer_load_store_lds<N>(buffer, starts[threadIdx.x], tile + row);
  __syncthreads();
  for (int step = 0; step < N; ++step) direct[row + step] = loaded[step], staged[mirror + step] = tile[mirror + step];
}
"""


@pytest.mark.parametrize(("dtype", "width"), SHAPES)
@pytest.mark.parametrize(("skip", "count"), [(0, 41), (1, 40), (3, 1), (0, 0), (0, -5)])
def test_loads_give_zero_out_of_range(device, kernel_from, dtype, width, skip, count):
    values, starts = np.arange(1, 42).astype(dtype), np.array([*range(-20, 60), *FAR])
    expected = [[skip + i + 1 if 0 <= i < count else 0 for i in range(s, s + width)] for s in starts.tolist()]
    direct, staged = (np.ones((starts.size, width), dtype) for _ in range(2))
    kernel = kernel_from(f"{HEADER}[[maybe_unused]] constexpr int N = {width};{GATHER}")
    kernel(values, skip, count, starts, direct, staged, grid_dim=1, block_dim=starts.size)
    assert direct.tolist() == expected
    assert staged.tolist() == expected


SCATTER = """
template <typename T>
__global__ void scatter(T* rows, int skip, int count, const long long* starts) {
  gpu::Vector<T, N> values;
  for (int step = 0; step < N; ++step) values[step] = T(step + 1.0f);
  gpu::buffer_store(gpu::make_buffer_resource(rows + 48 * threadIdx.x + skip, count), starts[threadIdx.x], values);
}
"""


@pytest.mark.parametrize(("dtype", "width"), SHAPES)
@pytest.mark.parametrize(("skip", "count"), [(0, 41), (1, 40), (0, 0)])
def test_stores_are_dropped_out_of_range(device, kernel_from, dtype, width, skip, count):
    starts = np.array([*range(-20, 60), *FAR])
    rows = np.zeros((starts.size, 48), dtype)
    kernel = kernel_from(f"{HEADER}[[maybe_unused]] constexpr int N = {width};{SCATTER}")
    kernel(rows, skip, count, starts, grid_dim=1, block_dim=starts.size)
    assert rows.tolist() == [
        [i - s + 1 if 0 <= i < count and 0 <= i - s < width else 0 for i in range(-skip, 48 - skip)]
        for s in starts.tolist()
    ]


def test_a_stencil_needs_no_guards(device, kernel_from):
    kernel = kernel_from(f"""{HEADER}
    __global__ void stencil(const float* x, float* y, int n) {{
      auto input = gpu::make_buffer_resource(x, n);
      int i = threadIdx.x;
      float total = gpu::buffer_load(input, i - 1) + gpu::buffer_load(input, i + 1);
      gpu::buffer_store(gpu::make_buffer_resource(y, n), i, total);
    }}""")
    x, y = np.arange(1, 38, dtype=np.float32), np.zeros(37, np.float32)
    kernel(x, y, x.size, grid_dim=1, block_dim=64)
    np.testing.assert_array_equal(y, np.convolve(x, [1, 0, 1], "same"))


def test_whole_vectors_take_one_instruction(simulator, kernel_from):
    ptx = kernel_from(f"""#include <cuda_fp16.h>
    {HEADER}
    __global__ void copy(const __half* x, __half* y, int n, int i) {{
      gpu::buffer_store(gpu::make_buffer_resource(y, n), i, gpu::buffer_load<8>(gpu::make_buffer_resource(x, n), i));
    }}""").ptx
    assert (ptx.count("ld.global.v4"), ptx.count("st.v4"), ptx.count(".local")) == (1, 1, 0)


def test_a_store_through_const_does_not_compile(simulator):
    with pytest.raises(nbgpu.CompileError, match="without const"):
        nbgpu.compile(
            HEADER + "__global__ void f(const int* p) { gpu::buffer_store(gpu::make_buffer_resource(p, 1), 0, 1); }"
        )
