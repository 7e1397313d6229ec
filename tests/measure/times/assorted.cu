// Kernels of many fields.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <nbgpu/mma.cuh>
namespace mma = gpu::mma;
namespace wmma = nvcuda::wmma;

__device__ int thread() { return blockIdx.x * blockDim.x + threadIdx.x; }

__global__ void dropout(const half* x, half* y, unsigned char* kept, int n, unsigned seed) {
  int i = thread();
  if (i >= n) return;
  unsigned hash = (i ^ seed) * 747796405u + 2891336453u;
  hash = (hash >> ((hash >> 28) + 4) ^ hash) * 277803737u;
  kept[i] = (hash >> 22 ^ hash) > 429496730u;
  y[i] = kept[i] ? x[i] * half(1.11f) : half(0.0f);
}

__global__ void quantize_rows(const float* x, signed char* y, float* scales, int width) {
  using Reduce = cub::BlockReduce<float, 256>;
  __shared__ Reduce::TempStorage storage;
  __shared__ float scale;
  x += (size_t)blockIdx.x * width, y += (size_t)blockIdx.x * width;
  float most = 0;
  for (int i = threadIdx.x; i < width; i += 256) most = fmaxf(most, fabsf(x[i]));
  most = Reduce(storage).Reduce(most, [](float a, float b) { return fmaxf(a, b); });
  if (threadIdx.x == 0) scales[blockIdx.x] = scale = most / 127;
  __syncthreads();
  for (int i = threadIdx.x; i < width; i += 256) y[i] = rintf(x[i] / scale);
}

template <int each>
__global__ void sort_tiles(unsigned* keys) {
  using Sort = cub::BlockRadixSort<unsigned, 128, each>;
  __shared__ typename Sort::TempStorage storage;
  unsigned own[each];
  keys += blockIdx.x * 128 * each + threadIdx.x;
  for (int i = 0; i < each; i++) own[i] = keys[128 * i];
  Sort(storage).SortBlockedToStriped(own);
  for (int i = 0; i < each; i++) keys[128 * i] = own[i];
}

// A warp finds the column of a row's largest element.
__global__ void arg_max(const float* x, int* columns, int width) {
  int row = thread() / 32, best = 0;
  float most = -1e30f;
  for (int i = threadIdx.x % 32; i < width; i += 32)
    if (float value = x[(size_t)row * width + i]; value > most) most = value, best = i;
  for (int offset = 16; offset; offset /= 2) {
    float other = __shfl_down_sync(~0u, most, offset);
    int place = __shfl_down_sync(~0u, best, offset);
    if (other > most) most = other, best = place;
  }
  if (threadIdx.x % 32 == 0) columns[row] = best;
}

__global__ void image_to_columns(const float* x, float* columns, int channels, int side) {
  int i = thread(), column = i % side, row = i / side % side, channel = i / (side * side);
  if (channel >= channels) return;
  for (int k = 0; k < 9; k++) {
    int r = row + k / 3 - 1, s = column + k % 3 - 1;
    bool is_inside = r >= 0 && s >= 0 && r < side && s < side;
    columns[((channel * 9 + k) * side + row) * side + column] = is_inside ? x[(channel * side + r) * side + s] : 0;
  }
}

__global__ void upsample(const float* x, float* y, int side, int factor) {
  int column = thread(), row = blockIdx.y * blockDim.y + threadIdx.y, large = side * factor;
  if (column >= large || row >= large) return;
  float u = fminf((float)column / factor, side - 1.001f), v = fminf((float)row / factor, side - 1.001f);
  int i = u, j = v;
  const float* p = x + j * side + i;
  y[row * large + column] = (j + 1 - v) * ((i + 1 - u) * p[0] + (u - i) * p[1]) + (v - j) * ((i + 1 - u) * p[side] + (u - i) * p[side + 1]);
}

__global__ void bilateral(const float* x, float* y, int n, int radius) {
  int column = thread(), row = blockIdx.y * blockDim.y + threadIdx.y;
  if (column < radius || row < radius || column >= n - radius || row >= n - radius) return;
  float centre = x[row * n + column], sum = 0, total = 0;
  for (int i = -radius; i <= radius; i++)
    for (int j = -radius; j <= radius; j++) {
      float value = x[(row + i) * n + column + j], weight = expf(-0.1f * (i * i + j * j) - 8 * (value - centre) * (value - centre));
      sum += weight * value, total += weight;
    }
  y[row * n + column] = sum / total;
}

__constant__ float cosines[8][8];

__global__ void cosine_transform(const float* x, float* y, int n) {
  __shared__ float tile[8][8], half_done[8][8];
  int u = threadIdx.x, v = threadIdx.y, at = (blockIdx.y * 8 + v) * n + blockIdx.x * 8 + u;
  tile[v][u] = x[at];
  __syncthreads();
  float sum = 0;
  for (int k = 0; k < 8; k++) sum += cosines[u][k] * tile[v][k];
  half_done[v][u] = sum;
  __syncthreads();
  sum = 0;
  for (int k = 0; k < 8; k++) sum += cosines[v][k] * half_done[k][u];
  y[at] = sum;
}

__global__ void disparity(const unsigned char* left, const unsigned char* right, int* shifts, int n, int most) {
  int column = thread(), row = blockIdx.y * blockDim.y + threadIdx.y, least = 1 << 30, best = 0;
  if (column < most || column + 5 > n || row + 5 > n) return;
  for (int shift = 0; shift < most; shift++) {
    int sum = 0;
    for (int k = 0; k < 25; k++) sum += abs(left[(row + k / 5) * n + column + k % 5] - right[(row + k / 5) * n + column + k % 5 - shift]);
    if (sum < least) least = sum, best = shift;
  }
  shifts[row * n + column] = best;
}

__global__ void red_black(double* u, const double* f, int n, int colour) {
  int row = blockIdx.y * blockDim.y + threadIdx.y, column = 2 * thread() + (row + colour) % 2, at = row * n + column;
  if (row > 0 && column > 0 && row < n - 1 && column < n - 1) u[at] = 0.25 * (u[at - 1] + u[at + 1] + u[at - n] + u[at + n] - f[at]);
}

struct Particle {
  float x, y, z, mass, charge;
};

__global__ void deposit(const Particle* particles, float* grid, int n, int side) {
  if (thread() >= n) return;
  Particle p = particles[thread()];
  float x = p.x * (side - 1), y = p.y * (side - 1);
  int i = x, j = y;
  for (int k = 0; k < 4; k++) atomicAdd(&grid[(j + k / 2) * side + i + k % 2], p.charge * fabsf(i + 1 - k % 2 - x) * fabsf(j + 1 - k / 2 - y));
}

// A block prices one option on a binomial tree with as many steps as it has threads.
__global__ void binomial(const float* prices, float* calls) {
  __shared__ float values[1025];
  int t = threadIdx.x, steps = blockDim.x;
  for (int i = t; i <= steps; i += steps) values[i] = fmaxf(prices[blockIdx.x] * expf(0.02f * (2 * i - steps)) - 0.5f, 0);
  for (int step = steps; step > 0; step--) {
    __syncthreads();
    float value = t < step ? 0.4995f * values[t] + 0.5f * values[t + 1] : 0;
    __syncthreads();
    if (t < step) values[t] = value;
  }
  if (t == 0) calls[blockIdx.x] = values[0];
}

__global__ void lorenz(float3* points, int steps) {
  auto slope = [](float3 p) { return float3{10 * (p.y - p.x), p.x * (28 - p.z) - p.y, p.x * p.y - 2.667f * p.z}; };
  auto moved = [](float3 p, float3 v, float h) { return float3{p.x + h * v.x, p.y + h * v.y, p.z + h * v.z}; };
  float3 p = points[thread()];
  for (int i = 0; i < steps; i++) {
    float3 a = slope(p), b = slope(moved(p, a, 0.005f)), c = slope(moved(p, b, 0.005f)), d = slope(moved(p, c, 0.01f));
    p = moved(moved(moved(moved(p, a, 0.01f / 6), b, 0.01f / 3), c, 0.01f / 3), d, 0.01f / 6);
  }
  points[thread()] = p;
}

__global__ void collatz(int* lengths, unsigned long long first) {
  int length = 0;
  for (unsigned long long n = first + thread(); n != 1; length++) n = n % 2 ? 3 * n + 1 : n / 2;
  lengths[thread()] = length;
}

__global__ void modular_power(unsigned* values, unsigned exponent, unsigned modulus) {
  unsigned long long base = values[thread()], result = 1;
  for (; exponent; exponent /= 2, base = base * base % modulus)
    if (exponent % 2) result = result * base % modulus;
  values[thread()] = result;
}

__global__ void chacha(uint4* blocks, int rounds) {
  unsigned s[16];
  for (int i = 0; i < 4; i++) ((uint4*)s)[i] = blocks[4 * thread() + i];
  auto mix = [&](int a, int b, int c, int by) { s[a] += s[b], s[c] = __funnelshift_l(s[c] ^ s[a], s[c] ^ s[a], by); };
  auto quarter = [&](int a, int b, int c, int d) { mix(a, b, d, 16), mix(c, d, b, 12), mix(a, b, d, 8), mix(c, d, b, 7); };
  for (int round = 0; round < rounds; round += 2) {
    quarter(0, 4, 8, 12), quarter(1, 5, 9, 13), quarter(2, 6, 10, 14), quarter(3, 7, 11, 15);
    quarter(0, 5, 10, 15), quarter(1, 6, 11, 12), quarter(2, 7, 8, 13), quarter(3, 4, 9, 14);
  }
  for (int i = 0; i < 4; i++) blocks[4 * thread() + i] = ((uint4*)s)[i];
}

__global__ void count_matches(const unsigned char* text, const unsigned char* pattern, int* count, int n, int length) {
  int i = thread(), k = 0;
  while (k < length && i + k < n && text[i + k] == pattern[k]) k++;
  unsigned found = __ballot_sync(~0u, k == length);
  if (threadIdx.x % 32 == 0 && found) atomicAdd(count, __popc(found));
}

// Each tree is complete, and stored level by level.
__global__ void forest(const float* samples, const int* features, const float* limits, float* votes, int trees, int depth) {
  float sum = 0;
  for (int tree = 0; tree < trees; tree++) {
    int node = 1, first = tree << depth;
    for (int level = 1; level < depth; level++) node = 2 * node + (samples[thread() * 16 + features[first + node]] > limits[first + node]);
    sum += limits[first + node];
  }
  votes[thread()] = sum;
}

__global__ void matvec_transposed(const float* matrix, const float* x, float* y, int width, int rows_each) {
  int column = thread(), first = blockIdx.y * rows_each;
  float sum = 0;
  for (int row = first; row < first + rows_each; row++) sum += matrix[(size_t)row * width + column] * x[row];
  atomicAdd(&y[column], sum);
}

// Sixteen threads multiply each pair of 4 by 4 matrices.
__global__ void small_products(const float* a, const float* b, float* c) {
  int first = thread() & ~15, row = thread() / 4 % 4, column = thread() % 4;
  float sum = 0;
  for (int k = 0; k < 4; k++) sum += a[first + 4 * row + k] * b[first + 4 * k + column];
  c[thread()] = sum;
}

__global__ void matmul_halves(const half2* a, const half2* b, half* c, int n) {
  __shared__ half2 left[32][17], right[32][17];
  int x = threadIdx.x, y = threadIdx.y;
  half2 sums[2][2] = {};
  for (int start = 0; start < n / 2; start += 16) {
    for (int i = 0; i < 32; i += 16) {
      left[y + i][x] = a[(blockIdx.y * 32 + y + i) * (n / 2) + start + x];
      right[y + i][x] = b[(blockIdx.x * 32 + y + i) * (n / 2) + start + x];
    }
    __syncthreads();
    for (int k = 0; k < 16; k++)
      for (int i = 0; i < 4; i++) sums[i / 2][i % 2] = __hfma2(left[y + i / 2 * 16][k], right[x + i % 2 * 16][k], sums[i / 2][i % 2]);
    __syncthreads();
  }
  for (int i = 0; i < 4; i++) c[(blockIdx.y * 32 + y + i / 2 * 16) * n + blockIdx.x * 32 + x + i % 2 * 16] = sums[i / 2][i % 2].x + sums[i / 2][i % 2].y;
}

// A warp takes 16 rows through layers of 64 by 64 weights, and keeps them in shared memory between layers.
__global__ void small_network(half* x, const half* weights, int layers) {
  __shared__ __align__(32) half rows[4][16][72];
  auto own = rows[threadIdx.x / 32];
  x += thread() / 32 * 16 * 64;
  for (int i = threadIdx.x % 32; i < 128; i += 32) *(int4*)&own[i / 8][i % 8 * 8] = ((int4*)x)[i];
  for (int layer = 0; layer < layers; layer++) {
    wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> inputs[4];
    __syncwarp();
    for (int k = 0; k < 4; k++) wmma::load_matrix_sync(inputs[k], &own[0][16 * k], 72);
    __syncwarp();
    for (int j = 0; j < 4; j++) {
      wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::col_major> w;
      wmma::fragment<wmma::accumulator, 16, 16, 16, half> sums;
      wmma::fill_fragment(sums, 0.0f);
      for (int k = 0; k < 4; k++) {
        wmma::load_matrix_sync(w, weights + (layer * 64 + 16 * j) * 64 + 16 * k, 64);
        wmma::mma_sync(sums, inputs[k], w, sums);
      }
      for (int i = 0; i < sums.num_elements; i++) sums.x[i] = __hmax(sums.x[i], half(0.0f));
      wmma::store_matrix_sync(&own[0][16 * j], sums, 72, wmma::mem_row_major);
    }
  }
  __syncwarp();
  for (int i = threadIdx.x % 32; i < 128; i += 32) ((int4*)x)[i] = *(int4*)&own[i / 8][i % 8 * 8];
}

// A warp has 16 queries of 64 numbers, and sums the exponentials of their products with all keys.
__global__ void partition_sums(const __nv_bfloat16* queries, const __nv_bfloat16* keys, float* totals, int key_count) {
  __shared__ __align__(16) __nv_bfloat16 tile[64][72];
  mma::A<__nv_bfloat16, 16, 16> own[4];
  for (int k = 0; k < 4; k++) mma::load(own[k], queries + thread() / 32 * 16 * 64 + 16 * k, 64);
  float total = 0;
  for (int start = 0; start < key_count; start += 64) {
    for (int i = threadIdx.x; i < 512; i += blockDim.x) *(int4*)&tile[i / 8][i % 8 * 8] = ((const int4*)(keys + start * 64))[i];
    __syncthreads();
    for (int j = 0; j < 8; j++) {
      mma::B<__nv_bfloat16, 16, 8> some;
      mma::Accumulator<float, 16, 8> scores = {};
      for (int k = 0; k < 4; k++) {
        mma::load_matrix<mma::Layout::column_major>(some, &tile[8 * j][16 * k], 72);
        mma::multiply(scores, own[k], some);
      }
      for (int i = 0; i < scores.size; i++) total += __expf(scores[i]);
    }
    __syncthreads();
  }
  totals[thread()] = total;
}
