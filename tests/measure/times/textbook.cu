// Kernels from courses and textbooks, in their usual forms.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
#include <mma.h>
namespace cg = cooperative_groups;
namespace wmma = nvcuda::wmma;

__global__ void triad(double* a, const double* b, const double* c, double scalar, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) a[i] = b[i] + scalar * c[i];
}

// Each thread copies a run of its own.
__global__ void copy_runs(const int* x, int* y, int run) {
  size_t first = (size_t)(blockIdx.x * blockDim.x + threadIdx.x) * run;
  for (int i = 0; i < run; i++) y[first + i] = x[first + i];
}

__global__ void channels_last(const half* x, half* y, int channels, int pixels, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  int channel = i % channels, pixel = i / channels % pixels, image = i / (channels * pixels);
  y[i] = x[(image * channels + channel) * pixels + pixel];
}

__global__ void largest(const float* x, int* result, int n) {
  auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  float best = 0;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) best = fmaxf(best, fabsf(x[i]));
  best = cg::reduce(warp, best, cg::greater<float>());
  if (warp.thread_rank() == 0) atomicMax(result, __float_as_int(best));
}

__global__ void blelloch_scan(const int* x, int* y) {
  extern __shared__ int tree[];
  int t = threadIdx.x, n = 2 * blockDim.x, offset = 1;
  x += (size_t)blockIdx.x * n, y += (size_t)blockIdx.x * n;
  tree[2 * t] = x[2 * t], tree[2 * t + 1] = x[2 * t + 1];
  for (int d = n / 2; d > 0; d /= 2, offset *= 2) {
    __syncthreads();
    if (t < d) tree[offset * (2 * t + 2) - 1] += tree[offset * (2 * t + 1) - 1];
  }
  if (t == 0) tree[n - 1] = 0;
  for (int d = 1; d < n; d *= 2) {
    offset /= 2;
    __syncthreads();
    if (t < d) {
      int left = offset * (2 * t + 1) - 1, right = offset * (2 * t + 2) - 1, held = tree[left];
      tree[left] = tree[right], tree[right] += held;
    }
  }
  __syncthreads();
  y[2 * t] = tree[2 * t], y[2 * t + 1] = tree[2 * t + 1];
}

// Each thread finds its place in two sorted arrays, and merges `each` elements from there.
__global__ void merge_path(const int* a, const int* b, int* merged, int n, int each) {
  int k = (blockIdx.x * blockDim.x + threadIdx.x) * each, low = max(0, k - n), high = min(k, n);
  while (low < high) {
    int middle = (low + high) / 2;
    if (a[middle] <= b[k - 1 - middle]) low = middle + 1;
    else high = middle;
  }
  for (int i = low, j = k - low, end = k + each; k < end; k++) merged[k] = j >= n || (i < n && a[i] <= b[j]) ? a[i++] : b[j++];
}

__global__ void count_digits(const unsigned* keys, unsigned* counts, int n, int shift) {
  __shared__ unsigned own[256];
  for (int i = threadIdx.x; i < 256; i += blockDim.x) own[i] = 0;
  __syncthreads();
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) atomicAdd(&own[keys[i] >> shift & 255], 1);
  __syncthreads();
  for (int i = threadIdx.x; i < 256; i += blockDim.x) counts[i * gridDim.x + blockIdx.x] = own[i];
}

__global__ void bitonic_step(float* values, int j, int k) {
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x, other = i ^ j;
  if (other > i && (values[i] > values[other]) == ((i & k) == 0)) {
    float held = values[i];
    values[i] = values[other], values[other] = held;
  }
}

__global__ void visit_level(const int* starts, const int* targets, const int* levels, int* is_next, int nodes, int level) {
  int node = blockIdx.x * blockDim.x + threadIdx.x;
  if (node < nodes && levels[node] == level)
    for (int edge = starts[node]; edge < starts[node + 1]; edge++)
      if (levels[targets[edge]] > level) is_next[targets[edge]] = 1;
}

__global__ void ell_matvec(const double* values, const int* offsets, const double* x, double* y, int rows, int each) {
  int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  double sum = 0;
  for (int k = 0; k < each; k++) sum += values[k * rows + row] * x[min(row + offsets[k * rows + row], rows - 1)];
  y[row] = sum;
}

// A block marches along z, and keeps its column's values in registers.
__global__ void heat_march(const float* x, float* y, int n, int depth) {
  int i = blockIdx.x * blockDim.x + threadIdx.x, j = blockIdx.y * blockDim.y + threadIdx.y;
  if (i < 1 || j < 1 || i >= n - 1 || j >= n - 1) return;
  size_t at = j * n + i, plane = (size_t)n * n;
  float below = x[at], here = x[at + plane];
  for (int z = 1; z < depth - 1; z++) {
    at += plane;
    float above = x[at + plane];
    y[at] = 0.4f * here + 0.1f * (below + above + x[at - 1] + x[at + 1] + x[at - n] + x[at + n]);
    below = here, here = above;
  }
}

__constant__ float bell[33];

__global__ void blur_columns(const float* x, float* y, int n, int radius) {
  int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
  if (column >= n || row >= n) return;
  float sum = 0;
  for (int k = -radius; k <= radius; k++) sum += bell[k + radius] * x[min(max(row + k, 0), n - 1) * n + column];
  y[row * n + column] = sum;
}

__global__ void median_filter(const unsigned char* x, unsigned char* y, int n) {
  int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y, v[9];
  if (column < 1 || row < 1 || column >= n - 1 || row >= n - 1) return;
  for (int k = 0; k < 9; k++) v[k] = x[(row + k / 3 - 1) * n + column + k % 3 - 1];
  for (int i = 0; i < 5; i++)
    for (int j = i + 1; j < 9; j++) {
      int low = min(v[i], v[j]);
      v[j] = max(v[i], v[j]), v[i] = low;
    }
  y[row * n + column] = v[4];
}

__global__ void adjust_gamma(uchar4* pixels, int n, float gamma) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  uchar4 p = pixels[i];
  p.x = 255 * powf(p.x / 255.0f, gamma), p.y = 255 * powf(p.y / 255.0f, gamma), p.z = 255 * powf(p.z / 255.0f, gamma);
  pixels[i] = p;
}

__global__ void coulomb(const float4* atoms, float* potentials, int n, int count) {
  int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  float sum = 0;
  for (int i = 0; i < count; i++) {
    float dx = (float)x / n - atoms[i].x, dy = (float)y / n - atoms[i].y, dz = atoms[i].z;
    sum += atoms[i].w / sqrtf(dx * dx + dy * dy + dz * dz);
  }
  potentials[y * n + x] = sum;
}

__global__ void swing_pendulums(double2* states, int steps) {
  double2 s = states[blockIdx.x * blockDim.x + threadIdx.x];
  for (int i = 0; i < steps; i++) s.y -= 0.01 * sin(s.x), s.x += 0.01 * s.y;
  states[blockIdx.x * blockDim.x + threadIdx.x] = s;
}

__global__ void count_primes(int* count, unsigned first) {
  unsigned n = first + 2 * (blockIdx.x * blockDim.x + threadIdx.x);
  for (unsigned d = 3; d * d <= n; d += 2)
    if (n % d == 0) return;
  atomicAdd(count, 1);
}

__global__ void crc32(const unsigned* words, const unsigned* table, unsigned* sums, int length) {
  __shared__ unsigned own[256];
  for (int i = threadIdx.x; i < 256; i += blockDim.x) own[i] = table[i];
  __syncthreads();
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x, crc = ~0u;
  for (int k = 0; k < length; k++) {
    crc ^= words[k * gridDim.x * blockDim.x + i];
    for (int part = 0; part < 4; part++) crc = own[crc & 255] ^ crc >> 8;
  }
  sums[i] = ~crc;
}

__global__ void hamming(const unsigned long long* a, const unsigned long long* b, int* distances, int n, int words) {
  int j = blockIdx.x * blockDim.x + threadIdx.x, i = blockIdx.y * blockDim.y + threadIdx.y, sum = 0;
  for (int k = 0; k < words; k++) sum += __popcll(a[i * words + k] ^ b[j * words + k]);
  distances[i * n + j] = sum;
}

// Each thread solves one tridiagonal system. They are interleaved.
__global__ void thomas(const float* lower, float* upper, float* x, int systems, int n) {
  int s = blockIdx.x * blockDim.x + threadIdx.x;
  for (int i = 1; i < n; i++) {
    int at = i * systems + s;
    float scale = 1 / (4 - lower[at] * upper[at - systems]);
    upper[at] *= scale;
    x[at] = (x[at] - lower[at] * x[at - systems]) * scale;
  }
  for (int i = n - 2; i >= 0; i--) x[i * systems + s] -= upper[i * systems + s] * x[(i + 1) * systems + s];
}

__global__ void matmul_double(const double* a, const double* b, double* c, int n) {
  __shared__ double left[32][32], right[32][32];
  int x = threadIdx.x, y = threadIdx.y;
  double sums[4] = {};
  for (int start = 0; start < n; start += 32) {
    for (int i = 0; i < 4; i++) {
      left[y + 8 * i][x] = a[(blockIdx.y * 32 + y + 8 * i) * n + start + x];
      right[y + 8 * i][x] = b[(start + y + 8 * i) * n + blockIdx.x * 32 + x];
    }
    __syncthreads();
    for (int k = 0; k < 32; k++)
      for (int i = 0; i < 4; i++) sums[i] += left[y + 8 * i][k] * right[k][x];
    __syncthreads();
  }
  for (int i = 0; i < 4; i++) c[(blockIdx.y * 32 + y + 8 * i) * n + blockIdx.x * 32 + x] = sums[i];
}

__global__ void swiglu(const __nv_bfloat16* x, __nv_bfloat16* y, int width) {
  const __nv_bfloat16* row = x + (size_t)blockIdx.x * 2 * width;
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    float gate = row[i];
    y[(size_t)blockIdx.x * width + i] = gate / (1 + expf(-gate)) * (float)row[width + i];
  }
}

__global__ void batch_statistics(const float* x, float2* moments, int images, int pixels) {
  __shared__ float2 totals;
  if (threadIdx.x == 0) totals = {0, 0};
  __syncthreads();
  float sum = 0, squares = 0;
  for (int image = 0; image < images; image++)
    for (int i = threadIdx.x; i < pixels; i += blockDim.x) {
      float value = x[((size_t)image * gridDim.x + blockIdx.x) * pixels + i];
      sum += value, squares += value * value;
    }
  for (int offset = 16; offset > 0; offset /= 2) sum += __shfl_down_sync(~0u, sum, offset), squares += __shfl_down_sync(~0u, squares, offset);
  if (threadIdx.x % 32 == 0) atomicAdd(&totals.x, sum), atomicAdd(&totals.y, squares);
  __syncthreads();
  if (threadIdx.x == 0) moments[blockIdx.x] = totals;
}

__global__ void add_by_label(const float* points, const int* labels, float* sums, int n, int width) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n * width) atomicAdd(&sums[labels[i / width] * width + i % width], points[i]);
}

// A block of 8 warps makes 128 by 128 results, while the next tiles arrive.
__global__ void __launch_bounds__(256) wmma_prefetched(const half* a, const half* b, float* c, int n, int depth) {
  __shared__ __align__(32) half left[2][128][40], right[2][32][136];
  int row = threadIdx.x / 64 * 32, column = threadIdx.x / 32 % 2 * 64;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> sums[2][4];
  for (auto& line : sums)
    for (auto& sum : line) wmma::fill_fragment(sum, 0.0f);
  auto fetch = [&](int start, int buffer) {
    for (int i = threadIdx.x; i < 512; i += 256) {
      __pipeline_memcpy_async(&left[buffer][i / 4][i % 4 * 8], a + (blockIdx.y * 128 + i / 4) * depth + start + i % 4 * 8, 16);
      __pipeline_memcpy_async(&right[buffer][i / 16][i % 16 * 8], b + (start + i / 16) * n + blockIdx.x * 128 + i % 16 * 8, 16);
    }
    __pipeline_commit();
  };
  fetch(0, 0);
  for (int start = 0, buffer = 0; start < depth; start += 32, buffer ^= 1) {
    __pipeline_wait_prior(0);
    __syncthreads();
    if (start + 32 < depth) fetch(start + 32, buffer ^ 1);
    for (int k = 0; k < 32; k += 16) {
      wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> x[2];
      wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::row_major> y;
      for (int i = 0; i < 2; i++) wmma::load_matrix_sync(x[i], &left[buffer][row + 16 * i][k], 40);
      for (int j = 0; j < 4; j++) {
        wmma::load_matrix_sync(y, &right[buffer][k][column + 16 * j], 136);
        for (int i = 0; i < 2; i++) wmma::mma_sync(sums[i][j], x[i], y, sums[i][j]);
      }
    }
  }
  for (int i = 0; i < 2; i++)
    for (int j = 0; j < 4; j++)
      wmma::store_matrix_sync(c + (blockIdx.y * 128 + row + 16 * i) * n + blockIdx.x * 128 + column + 16 * j, sums[i][j], n, wmma::mem_row_major);
}

// Each warp makes 32 by 32 results, straight from global memory.
__global__ void wmma_bytes(const signed char* a, const signed char* b, int* c, int n, int depth) {
  int row = (blockIdx.y * blockDim.y + threadIdx.y) * 32, column = blockIdx.x * 32;
  wmma::fragment<wmma::matrix_a, 16, 16, 16, signed char, wmma::row_major> x[2];
  wmma::fragment<wmma::matrix_b, 16, 16, 16, signed char, wmma::col_major> y[2];
  wmma::fragment<wmma::accumulator, 16, 16, 16, int> sums[4];
  for (auto& sum : sums) wmma::fill_fragment(sum, 0);
  for (int k = 0; k < depth; k += 16) {
    for (int i = 0; i < 2; i++) {
      wmma::load_matrix_sync(x[i], a + (row + 16 * i) * depth + k, depth);
      wmma::load_matrix_sync(y[i], b + (column + 16 * i) * depth + k, depth);
    }
    for (int i = 0; i < 4; i++) wmma::mma_sync(sums[i], x[i / 2], y[i % 2], sums[i]);
  }
  for (int i = 0; i < 4; i++) wmma::store_matrix_sync(c + (row + i / 2 * 16) * n + column + i % 2 * 16, sums[i], n, wmma::mem_row_major);
}
