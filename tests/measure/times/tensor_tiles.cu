// A matmul of halves with `wmma`. A block makes ROWS by COLUMNS results, and a warp TALL by WIDE of them.
#include <cuda_fp16.h>
#include <mma.h>
namespace wmma = nvcuda::wmma;
#ifndef ROWS
#define ROWS 128
#endif
#ifndef COLUMNS
#define COLUMNS 128
#endif
#ifndef DEPTH
#define DEPTH 32
#endif
#ifndef TALL
#define TALL 32
#endif
#ifndef WIDE
#define WIDE 32
#endif
#ifndef PADDING
#define PADDING 8
#endif
constexpr int threads = ROWS / TALL * (COLUMNS / WIDE) * 32;

__global__ void __launch_bounds__(threads) matmul(const half* a, const half* b, float* c, int n, int depth) {
  __shared__ __align__(32) half left[ROWS][DEPTH + PADDING], right[DEPTH][COLUMNS + PADDING];
  int warp = threadIdx.x / 32, row = warp / (COLUMNS / WIDE) * TALL, column = warp % (COLUMNS / WIDE) * WIDE;
  a += blockIdx.y * ROWS * depth, b += blockIdx.x * COLUMNS, c += blockIdx.y * ROWS * n + blockIdx.x * COLUMNS;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> sums[TALL / 16][WIDE / 16];
  for (auto& line : sums)
    for (auto& sum : line) wmma::fill_fragment(sum, 0.0f);
  for (int start = 0; start < depth; start += DEPTH) {
#pragma unroll
    for (unsigned turn = 0; turn < ROWS * DEPTH; turn += 8 * threads)
      if (unsigned i = turn + 8 * threadIdx.x; i < ROWS * DEPTH)
        *(int4*)&left[i / DEPTH][i % DEPTH] = *(const int4*)&a[i / DEPTH * depth + start + i % DEPTH];
#pragma unroll
    for (unsigned turn = 0; turn < COLUMNS * DEPTH; turn += 8 * threads)
      if (unsigned i = turn + 8 * threadIdx.x; i < COLUMNS * DEPTH)
        *(int4*)&right[i / COLUMNS][i % COLUMNS] = *(const int4*)&b[(start + i / COLUMNS) * n + i % COLUMNS];
    __syncthreads();
    for (int k = 0; k < DEPTH; k += 16) {
      wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> x[TALL / 16];
      wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::row_major> y;
      for (int i = 0; i < TALL / 16; i++) wmma::load_matrix_sync(x[i], &left[row + 16 * i][k], DEPTH + PADDING);
      for (int j = 0; j < WIDE / 16; j++) {
        wmma::load_matrix_sync(y, &right[k][column + 16 * j], COLUMNS + PADDING);
        for (int i = 0; i < TALL / 16; i++) wmma::mma_sync(sums[i][j], x[i], y, sums[i][j]);
      }
    }
    __syncthreads();
  }
  for (int i = 0; i < TALL / 16; i++)
    for (int j = 0; j < WIDE / 16; j++) wmma::store_matrix_sync(c + (row + 16 * i) * n + column + 16 * j, sums[i][j], n, wmma::mem_row_major);
}
