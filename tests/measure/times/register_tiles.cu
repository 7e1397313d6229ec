// A matmul with a large space of tunings: a block makes ROWS by COLUMNS results, and a thread TALL by WIDE of them.
#ifndef ROWS
#define ROWS 64
#endif
#ifndef COLUMNS
#define COLUMNS 64
#endif
#ifndef DEPTH
#define DEPTH 8
#endif
#ifndef TALL
#define TALL 4
#endif
#ifndef WIDE
#define WIDE 4
#endif
constexpr int threads = ROWS / TALL * (COLUMNS / WIDE);

__global__ void __launch_bounds__(threads) matmul(const float* a, const float* b, float* c, int n) {
  __shared__ __align__(16) float left[DEPTH][ROWS + 4], right[DEPTH][COLUMNS];
  int x = threadIdx.x % (COLUMNS / WIDE) * WIDE, y = threadIdx.x / (COLUMNS / WIDE) * TALL;
  a += blockIdx.y * ROWS * n, b += blockIdx.x * COLUMNS, c += blockIdx.y * ROWS * n + blockIdx.x * COLUMNS;
  float sums[TALL][WIDE] = {};
  for (int start = 0; start < n; start += DEPTH) {
#pragma unroll
    for (int turn = 0; turn < ROWS * DEPTH; turn += threads)
      if (unsigned i = turn + threadIdx.x; i < ROWS * DEPTH) left[i % DEPTH][i / DEPTH] = a[i / DEPTH * n + start + i % DEPTH];
#pragma unroll
    for (int turn = 0; turn < COLUMNS * DEPTH; turn += threads)
      if (unsigned i = turn + threadIdx.x; i < COLUMNS * DEPTH) right[i / COLUMNS][i % COLUMNS] = b[(start + i / COLUMNS) * n + i % COLUMNS];
    __syncthreads();
#pragma unroll 8
    for (int k = 0; k < DEPTH; k++)
      for (int i = 0; i < TALL; i++)
        for (int j = 0; j < WIDE; j++) sums[i][j] += left[k][y + i] * right[k][x + j];
    __syncthreads();
  }
  for (int i = 0; i < TALL; i++)
    for (int j = 0; j < WIDE; j++) c[(y + i) * n + x + j] = sums[i][j];
}
