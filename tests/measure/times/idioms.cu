// Kernels that each show a way of using the GPU: queues, recursion, look-back, votes, spills and so on.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>
#include <nbgpu/memory.cuh>
namespace cg = cooperative_groups;
namespace wmma = nvcuda::wmma;

__device__ int thread() { return blockIdx.x * blockDim.x + threadIdx.x; }

__device__ unsigned mixed(unsigned x) {
  x = (x ^ x >> 16) * 0x7feb352d;
  x = (x ^ x >> 15) * 0x846ca68b;
  return x ^ x >> 16;
}

__global__ void queued_rows(const float* x, float* y, int* next, int rows, int width) {
  __shared__ int row;
  while (true) {
    if (threadIdx.x == 0) row = atomicAdd(next, 1);
    __syncthreads();
    if (row >= rows) return;
    for (int i = threadIdx.x; i < width; i += blockDim.x) y[row * width + i] = sqrtf(x[row * width + i]) + 1;
    __syncthreads();
  }
}

__device__ int queens_below(unsigned all, unsigned columns, unsigned left, unsigned right) {
  if (columns == all) return 1;
  int count = 0;
  for (unsigned open = all & ~(columns | left | right); open; open &= open - 1) {
    unsigned bit = open & -open;
    count += queens_below(all, columns | bit, (left | bit) << 1, (right | bit) >> 1);
  }
  return count;
}

// Each thread draws the first two rows of a board, and counts the ways to finish it.
__global__ void queens(int* counts, int n) {
  unsigned first = 1 << mixed(thread()) % n, second = 1 << mixed(~thread()) % n;
  if (second & (first | first << 1 | first >> 1)) return;
  counts[thread()] = queens_below((1 << n) - 1, first | second, first << 2 | second << 1, first >> 2 | second >> 1);
}

__global__ void random_walk(int* steps, int wall) {
  unsigned state = mixed(thread() + 1);
  int count = 0;
  for (int place = 0; abs(place) < wall; count++) place += (state = state * 1664525 + 1013904223) >> 31 ? 1 : -1;
  steps[thread()] = count;
}

__global__ void kepler(const double* anomalies, double* angles, double eccentricity) {
  double mean = 6 * anomalies[thread()], angle = 3.14, change;
  do angle -= change = (angle - eccentricity * sin(angle) - mean) / (1 - eccentricity * cos(angle));
  while (fabs(change) > 1e-12);
  angles[thread()] = angle;
}

// The block that ends last adds up the others' sums.
__global__ void last_block_sum(const float4* x, float* sums, unsigned* done, int n) {
  __shared__ float parts[32];
  __shared__ bool is_last;
  auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  float sum = 0;
  for (int i = thread(); i < n; i += gridDim.x * blockDim.x) sum += x[i].x + x[i].y + x[i].z + x[i].w;
  sum = cg::reduce(warp, sum, cg::plus<float>());
  if (warp.thread_rank() == 0) parts[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int i = 1; i < blockDim.x / 32; i++) sum += parts[i];
    sums[blockIdx.x] = sum;
    __threadfence();
    is_last = atomicInc(done, gridDim.x) == gridDim.x - 1;
  }
  __syncthreads();
  if (!is_last || threadIdx.x >= 32) return;
  sum = 0;
  for (int i = threadIdx.x; i < gridDim.x; i += 32) sum += __ldcg(sums + i);
  sum = cg::reduce(warp, sum, cg::plus<float>());
  if (threadIdx.x == 0) sums[gridDim.x] = sum;
}

__global__ void count_by_peers(const int* keys, int* counts) {
  int key = keys[thread()];
  unsigned peers = __match_any_sync(~0u, key);
  if (threadIdx.x % 32 == __ffs(peers) - 1) atomicAdd(&counts[key], __popc(peers));
}

__global__ void segmented_sum(const float* x, float* sums, int length) {
  int segment = thread() / length, lane = threadIdx.x % 32;
  float sum = x[thread()];
  for (int offset = 1; offset < 32; offset *= 2) {
    float other = __shfl_down_sync(~0u, sum, offset);
    if (__shfl_down_sync(~0u, segment, offset) == segment && lane + offset < 32) sum += other;
  }
  if (__shfl_up_sync(~0u, segment, 1) != segment || lane == 0) atomicAdd(&sums[segment], sum);
}

// The list is indexed by data, and so lies in local memory.
__global__ void nearest_sixteen(const float2* points, float* radii, int count) {
  float best[16];
  for (float& distance : best) distance = 1e30f;
  float2 own = points[thread()];
  for (int i = 0; i < count; i++) {
    float dx = points[i].x - own.x, dy = points[i].y - own.y, distance = dx * dx + dy * dy;
    if (distance >= best[15]) continue;
    int place = 15;
#pragma unroll 1
    for (; place > 0 && best[place - 1] > distance; place--) best[place] = best[place - 1];
    best[place] = distance;
  }
  radii[thread()] = best[15];
}

__global__ void private_counts(const unsigned char* text, int* modes, int length) {
  int counts[64] = {}, mode = 0;
  for (int i = 0; i < length; i++) counts[text[(size_t)i * gridDim.x * blockDim.x + thread()] % 64]++;
  for (int i = 1; i < 64; i++) mode = counts[i] > counts[mode] ? i : mode;
  modes[thread()] = mode;
}

__constant__ float4 charges[1024];

__global__ void potential(float* field, int count) {
  float x = threadIdx.x * 0.1f + 1, y = blockIdx.x * 0.1f, sum = 0;
  for (int i = 0; i < count; i++) {
    float dx = x - charges[i].x, dy = y - charges[i].y;
    sum += charges[i].w * rsqrtf(dx * dx + dy * dy + charges[i].z);
  }
  field[thread()] = sum;
}

__global__ void base64(const unsigned char* bytes, uchar4* letters) {
  const char* alphabet = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  unsigned word = bytes[3 * thread()] << 16 | bytes[3 * thread() + 1] << 8 | bytes[3 * thread() + 2];
  letters[thread()] = make_uchar4(alphabet[word >> 18], alphabet[word >> 12 & 63], alphabet[word >> 6 & 63], alphabet[word & 63]);
}

__global__ void bloom_insert(unsigned* bits, unsigned mask, int hashes) {
  for (int i = 0; i < hashes; i++) {
    unsigned bit = mixed(thread() * hashes + i) & mask;
    atomicOr(&bits[bit / 32], 1 << bit % 32);
  }
}

__global__ void depth_buffer(const float3* points, unsigned long long* pixels, int side) {
  float3 p = points[thread()];
  unsigned long long packed = (unsigned long long)__float_as_uint(p.z) << 32 | thread();
  atomicMin(&pixels[int(p.y * side) * side + int(p.x * side)], packed);
}

__global__ void bit_reverse(const float2* x, float2* y, int bits) { y[__brev(thread()) >> 32 - bits] = x[thread()]; }

__global__ void haar_rows(float* rows) {
  extern __shared__ float row[];
  int t = threadIdx.x, n = 2 * blockDim.x;
  rows += (size_t)blockIdx.x * n;
  row[t] = rows[t], row[t + n / 2] = rows[t + n / 2];
  for (int pairs = n / 2; pairs; pairs /= 2) {
    __syncthreads();
    float a = t < pairs ? row[2 * t] : 0, b = t < pairs ? row[2 * t + 1] : 0;
    __syncthreads();
    if (t < pairs) row[t] = 0.7071f * (a + b), rows[pairs + t] = 0.7071f * (a - b);
  }
  if (t == 0) rows[0] = row[0];
}

// A block factors one matrix, a thread to a row.
template <int n>
__global__ void cholesky(float* matrices) {
  __shared__ float a[n][n + 1];
  int t = threadIdx.x;
  matrices += (size_t)blockIdx.x * n * n;
  for (int i = 0; i < n; i++) a[i][t] = matrices[i * n + t] + (i == t) * n;
  for (int k = 0; k < n; k++) {
    __syncthreads();
    float pivot = rsqrtf(a[k][k]);
    __syncthreads();
    if (t >= k) a[t][k] *= pivot;
    __syncthreads();
    for (int j = k + 1; j <= t; j++) a[t][j] -= a[t][k] * a[j][k];
  }
  __syncthreads();
  for (int i = 0; i < n; i++) matrices[i * n + t] = a[i][t];
}

// A block follows one sequence, a thread to a state.
__global__ void viterbi(const float* transitions, const float* emissions, float* scores, int steps) {
  __shared__ float best[2][256];
  int t = threadIdx.x, states = blockDim.x;
  best[0][t] = 0;
  for (int step = 0; step < steps; step++) {
    __syncthreads();
    float most = -1e30f;
    for (int from = 0; from < states; from++) most = fmaxf(most, best[step % 2][from] + transitions[from * states + t]);
    best[1 - step % 2][t] = most + emissions[((size_t)blockIdx.x * steps + step) * states + t];
  }
  scores[thread()] = best[steps % 2][t];
}

__global__ void back_project(const float* sinogram, float* image, int n, int angles) {
  int column = thread(), row = blockIdx.y * blockDim.y + threadIdx.y;
  float sum = 0;
  for (int angle = 0; angle < angles; angle++) {
    float sine, cosine;
    __sincosf(3.14159f * angle / angles, &sine, &cosine);
    float at = (column - n / 2) * cosine + (row - n / 2) * sine + n;
    const float* p = sinogram + angle * 2 * n + int(at);
    sum += p[0] + (at - int(at)) * (p[1] - p[0]);
  }
  image[row * n + column] = sum;
}

__global__ void ising(signed char* spins, int n, float coldness) {
  int row = blockIdx.y * blockDim.y + threadIdx.y, column = 2 * thread() + row % 2;
  auto at = [&](int r, int c) -> signed char& { return spins[(r + n) % n * n + (c + n) % n]; };
  int around = at(row - 1, column) + at(row + 1, column) + at(row, column - 1) + at(row, column + 1);
  if (mixed(row * n + column) * 2.3283e-10f < expf(-2 * coldness * around * at(row, column))) at(row, column) *= -1;
}

__global__ void lstm_cell(const __nv_bfloat162* gates, float2* cells, __nv_bfloat162* hidden, int pairs) {
  auto gate = [&](int k) { return __bfloat1622float2(gates[(thread() / pairs * 4 + k) * pairs + thread() % pairs]); };
  auto sigmoid = [](float x) { return 1 / (1 + expf(-x)); };
  float2 in = gate(0), keep = gate(1), fresh = gate(2), out = gate(3), cell = cells[thread()];
  cell.x = sigmoid(keep.x) * cell.x + sigmoid(in.x) * tanhf(fresh.x);
  cell.y = sigmoid(keep.y) * cell.y + sigmoid(in.y) * tanhf(fresh.y);
  cells[thread()] = cell;
  hidden[thread()] = __floats2bfloat162_rn(sigmoid(out.x) * tanhf(cell.x), sigmoid(out.y) * tanhf(cell.y));
}

__global__ void depthwise(const half* x, const half* weights, half* y, int side, int channels) {
  int channel = thread() % channels, column = thread() / channels % side, row = thread() / channels / side;
  float sum = 0;
  for (int i = max(row - 3, 0); i <= min(row + 3, side - 1); i++)
    for (int j = max(column - 3, 0); j <= min(column + 3, side - 1); j++)
      sum += float(x[(i * side + j) * channels + channel] * weights[((i - row + 3) * 7 + j - column + 3) * channels + channel]);
  y[thread()] = sum;
}

// A warp takes the dot product of the two nodes of an edge.
__global__ void edge_scores(const float* features, const int2* edges, float* scores, int width) {
  int2 edge = edges[thread() / 32];
  float sum = 0;
  for (int i = threadIdx.x % 32; i < width; i += 32) sum += features[(size_t)edge.x * width + i] * features[(size_t)edge.y * width + i];
  for (int offset = 16; offset; offset /= 2) sum += __shfl_xor_sync(~0u, sum, offset);
  if (threadIdx.x % 32 == 0) scores[thread() / 32] = sum;
}

// Numbers of eight 64-bit limbs, multiplied again and again modulo 2 ** 512.
__global__ void long_products(unsigned long long* numbers, int rounds) {
  unsigned long long a[8];
  for (int i = 0; i < 8; i++) a[i] = numbers[i * gridDim.x * blockDim.x + thread()] + thread();
  for (int round = 0; round < rounds; round++) {
    unsigned long long product[8] = {};
    for (int i = 0; i < 8; i++) {
      unsigned long long carry = 0;
      for (int j = 0; i + j < 8; j++) {
        unsigned long long low = a[i] * a[j] + carry;
        carry = __umul64hi(a[i], a[j]) + (low < carry);
        carry += (product[i + j] += low) < low;
      }
    }
    for (int i = 0; i < 8; i++) a[i] = product[i] | 1;
  }
  for (int i = 0; i < 8; i++) numbers[i * gridDim.x * blockDim.x + thread()] = a[i];
}

// Every thread runs a program of its own on two registers.
__global__ void interpret(const unsigned char* programs, float* results, int length, int sharing) {
  float a = thread(), b = 1.5f;
  for (int i = 0; i < length; i++) {
    switch (programs[(thread() / sharing % 1024) * length + i]) {
      case 0: a += b; break;
      case 1: b = __sinf(a) + 2; break;
      case 2: a = a / b; break;
      case 3: a = sqrtf(fabsf(a)); break;
      case 4: b = __logf(b + 3); break;
      default: a = fmaxf(a * b, 1) - 0.5f;
    }
  }
  results[thread()] = a + b;
}

// A warp multiplies a strip of 16 rows, of whose tiles only some are stored, by 64 columns.
__global__ void block_sparse(const half* tiles, const int* columns, const half* dense, float* y, int each, int width) {
  int strip = blockIdx.y, first = thread() / 32 * 64;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> sums[4];
  for (auto& sum : sums) wmma::fill_fragment(sum, 0);
  for (int tile = strip * each; tile < (strip + 1) * each; tile++) {
    wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> a;
    wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::row_major> b;
    wmma::load_matrix_sync(a, tiles + tile * 256, 16);
    for (int j = 0; j < 4; j++) {
      wmma::load_matrix_sync(b, dense + columns[tile] * 16 * width + first + 16 * j, width);
      wmma::mma_sync(sums[j], a, b, sums[j]);
    }
  }
  for (int j = 0; j < 4; j++) wmma::store_matrix_sync(y + strip * 16 * width + first + 16 * j, sums[j], width, wmma::mem_row_major);
}

// A block sums the products of 64 columns with each other, over its share of the rows, with two tiles in flight.
__global__ void gram(const float* x, float* sums, int tiles) {
  __shared__ __align__(16) float tile[2][16][64];
  int t = threadIdx.x;
  x += (size_t)blockIdx.x * tiles * 1024 + 4 * t;
  float own[4][4] = {};
  gpu::async_copy<4>(&tile[0][0][0] + 4 * t, x);
  gpu::async_copy_commit_group();
  for (int i = 0; i < tiles; i++) {
    if (i + 1 < tiles) gpu::async_copy<4>(&tile[1 - i % 2][0][0] + 4 * t, x + (i + 1) * 1024);
    gpu::async_copy_commit_group();
    gpu::async_copy_wait_group<1>();
    __syncthreads();
    for (int k = 0; k < 16; k++)
      for (int j = 0; j < 16; j++) own[j / 4][j % 4] += tile[i % 2][k][t / 16 * 4 + j / 4] * tile[i % 2][k][t % 16 * 4 + j % 4];
    __syncthreads();
  }
  for (int j = 0; j < 16; j++) atomicAdd(&sums[j * 256 + t], own[j / 4][j % 4]);
}
