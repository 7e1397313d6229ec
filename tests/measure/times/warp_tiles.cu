// A matmul with tiles for blocks, warps and threads, loads of four floats, and one or two buffers.
// A block makes BM by BN results, and a thread TM by TN of them, in pieces of four columns. A warp is LANES_N lanes wide.
#ifndef BM
#define BM 128
#endif
#ifndef BN
#define BN 128
#endif
#ifndef BK
#define BK 8
#endif
#ifndef TM
#define TM 8
#endif
#ifndef TN
#define TN 8
#endif
#ifndef LANES_N
#define LANES_N 8
#endif
#ifndef BUFFERS
#define BUFFERS 1
#endif
constexpr int THREADS = BM / TM * (BN / TN), WM = 32 / LANES_N * TM, WN = LANES_N * TN;
constexpr int A_LOADS = (BM * BK / 4 + THREADS - 1) / THREADS, B_LOADS = (BN * BK / 4 + THREADS - 1) / THREADS;

__global__ void __launch_bounds__(THREADS) matmul(const float* __restrict__ a, const float* __restrict__ b,
                                                  float* __restrict__ c, int n, int depth) {
  __shared__ __align__(16) float as[BUFFERS][BK][BM], bs[BUFFERS][BK][BN];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int row = warp / (BN / WN) * WM + lane / LANES_N * TM, column = warp % (BN / WN) * WN + lane % LANES_N * 4;
  a += blockIdx.y * BM * depth, b += blockIdx.x * BN, c += blockIdx.y * BM * n + blockIdx.x * BN;
  float4 next_a[A_LOADS], next_b[B_LOADS];
  float sums[TM][TN] = {};

  auto fetch = [&](int start) {
    for (int i = 0; i < A_LOADS; i++)
      if (unsigned at = i * THREADS + threadIdx.x; at < BM * BK / 4)
        next_a[i] = *(const float4*)&a[at / (BK / 4) * depth + start + at % (BK / 4) * 4];
    for (int i = 0; i < B_LOADS; i++)
      if (unsigned at = i * THREADS + threadIdx.x; at < BN * BK / 4)
        next_b[i] = *(const float4*)&b[(start + at / (BN / 4)) * n + at % (BN / 4) * 4];
  };
  auto stash = [&](int buffer) {
    for (int i = 0; i < A_LOADS; i++)
      if (unsigned at = i * THREADS + threadIdx.x; at < BM * BK / 4) {
        float* to = &as[buffer][at % (BK / 4) * 4][at / (BK / 4)];
        to[0] = next_a[i].x, to[BM] = next_a[i].y, to[2 * BM] = next_a[i].z, to[3 * BM] = next_a[i].w;
      }
    for (int i = 0; i < B_LOADS; i++)
      if (unsigned at = i * THREADS + threadIdx.x; at < BN * BK / 4)
        *(float4*)&bs[buffer][at / (BN / 4)][at % (BN / 4) * 4] = next_b[i];
  };

  fetch(0);
  for (int start = 0, buffer = 0; start < depth; start += BK, buffer = (buffer + 1) % BUFFERS) {
    stash(buffer);
    __syncthreads();
    if (start + BK < depth) fetch(start + BK);
#pragma unroll 4
    for (int k = 0; k < BK; k++)
      for (int i = 0; i < TM; i++)
        for (int j = 0; j < TN; j++) sums[i][j] += as[buffer][k][row + i] * bs[buffer][k][column + j / 4 * 4 * LANES_N + j % 4];
    if (BUFFERS == 1) __syncthreads();
  }
  for (int i = 0; i < TM; i++)
    for (int j = 0; j < TN; j += 4)
      *(float4*)&c[(row + i) * n + column + j * LANES_N] = {sums[i][j], sums[i][j + 1], sums[i][j + 2], sums[i][j + 3]};
}
