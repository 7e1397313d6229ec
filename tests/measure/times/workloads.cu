// Kernels from databases, graphics, signals, physics and language models.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <mma.h>
#include <cub/block/block_scan.cuh>
#include <nbgpu/mma.cuh>
namespace mma = gpu::mma;
namespace wmma = nvcuda::wmma;

__device__ int thread() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ int thread_row() { return blockIdx.y * blockDim.y + threadIdx.y; }

__device__ float warp_total(float value) {
  for (int offset = 16; offset; offset /= 2) value += __shfl_xor_sync(~0u, value, offset);
  return value;
}

__global__ void filtered_revenue(const int* dates, const float* prices, const float* discounts, double* total, int n, int last) {
  double sum = 0;
  for (int i = thread(); i < n; i += gridDim.x * blockDim.x)
    if (dates[i] < last && discounts[i] > 0.2f) sum += prices[i] * discounts[i];
  for (int offset = 16; offset; offset /= 2) sum += __shfl_down_sync(~0u, sum, offset);
  if (threadIdx.x % 32 == 0) atomicAdd(total, sum);
}

// A slot is empty if its key is a multiple of four.
__global__ void probe_table(const int* keys, const int2* table, int* found, int mask) {
  int key = keys[thread()], slot = key * 2654435761u >> 7 & mask;
  while (table[slot].x % 4 && table[slot].x != key) slot = slot + 1 & mask;
  found[thread()] = table[slot].y;
}

__global__ void unpack_bits(const unsigned* words, int* values, int bits) {
  long long first = (long long)thread() * bits;
  values[thread()] = __funnelshift_r(words[first / 32], words[first / 32 + 1], first % 32) & (1 << bits) - 1;
}

__global__ void expand_runs(const int* starts, const int* values, int* out) {
  for (int i = starts[thread()]; i < starts[thread() + 1]; i++) out[i] = values[thread()];
}

__global__ void scan_rows(int* x, int width) {
  using Scan = cub::BlockScan<int, 256>;
  __shared__ Scan::TempStorage storage;
  int4* row = (int4*)(x + (size_t)blockIdx.x * width);
  for (int i = threadIdx.x, before = 0, total; i < width / 4; i += 256, before += total) {
    int4 v = row[i];
    int own[4] = {v.x, v.y, v.z, v.w};
    Scan(storage).InclusiveSum(own, own, total);
    row[i] = {own[0] + before, own[1] + before, own[2] + before, own[3] + before};
    __syncthreads();
  }
}

__global__ void yuv_to_rgb(const unsigned char* luma, const uchar2* chroma, uchar3* rgb, int n) {
  int x = thread(), y = thread_row();
  uchar2 c = chroma[y / 2 * (n / 2) + x / 2];
  float l = luma[y * n + x], u = c.x - 128, v = c.y - 128;
  auto byte = [](float value) { return (unsigned char)fminf(fmaxf(value, 0), 255); };
  rgb[y * n + x] = {byte(l + 1.4f * v), byte(l - 0.34f * u - 0.71f * v), byte(l + 1.77f * u)};
}

__global__ void erode(const unsigned char* x, unsigned char* y, int n, int radius) {
  __shared__ unsigned char tile[48][48];
  int side = 16 + 2 * radius;
  for (int i = threadIdx.y * 16 + threadIdx.x; i < side * side; i += 256) {
    int row = min(max(int(blockIdx.y * 16) + i / side - radius, 0), n - 1);
    tile[i / side][i % side] = x[row * n + min(max(int(blockIdx.x * 16) + i % side - radius, 0), n - 1)];
  }
  __syncthreads();
  int least = 255;
  for (int i = 0; i <= 2 * radius; i++)
    for (int j = 0; j <= 2 * radius; j++) least = min(least, tile[threadIdx.y + i][threadIdx.x + j]);
  y[thread_row() * n + thread()] = least;
}

__global__ void jump_flood(const int* nearest, int* better, int n, int step) {
  int x = thread(), y = thread_row(), best = 0, least = 1 << 30;
  for (int k = 0; k < 9; k++) {
    int u = x + (k % 3 - 1) * step, v = y + (k / 3 - 1) * step;
    if (u < 0 || v < 0 || u >= n || v >= n) continue;
    int seed = nearest[v * n + u], dx = seed % 4096 - x, dy = seed / 4096 - y;
    if (dx * dx + dy * dy < least) least = dx * dx + dy * dy, best = seed;
  }
  better[y * n + x] = best;
}

__global__ void march_rays(float* image, int n, int most) {
  float u = 2.f * thread() / n - 1, v = 2.f * thread_row() / n - 1, scale = rsqrtf(u * u + v * v + 1), depth = 0;
  for (int step = 0; step < most && depth < 30; step++) {
    auto wrapped = [&](float along) { return along * scale * depth - 2 * floorf(along * scale * depth / 2) - 1; };
    float gap = sqrtf(wrapped(u) * wrapped(u) + wrapped(v) * wrapped(v) + wrapped(1) * wrapped(1)) - 0.4f;
    if (gap < 0.001f) break;
    depth += gap;
  }
  image[thread_row() * n + thread()] = depth;
}

__global__ void skin_vertices(const float4* places, const uchar4* bones, const float4* weights, const float4* poses, float4* moved) {
  float4 p = places[thread()], w = weights[thread()];
  uchar4 b = bones[thread()];
  auto along = [&](int row) {
    auto by = [&](int bone) { float4 m = poses[3 * bone + row]; return m.x * p.x + m.y * p.y + m.z * p.z + m.w; };
    return w.x * by(b.x) + w.y * by(b.y) + w.z * by(b.z) + w.w * by(b.w);
  };
  moved[thread()] = {along(0), along(1), along(2), 1};
}

__global__ void autocorrelate(const float* x, float* sums, int length) {
  x += (size_t)blockIdx.x * (length + blockDim.x);
  float sum = 0;
  for (int i = 0; i < length; i++) sum += x[i] * x[i + threadIdx.x];
  sums[thread()] = sum;
}

__constant__ float sections[8][5];

// Each thread filters a channel of its own.
__global__ void biquads(float* x, int channels, int length) {
  float first[8] = {}, second[8] = {};
  for (int t = 0; t < length; t++) {
    float value = x[(size_t)t * channels + thread()];
    for (int k = 0; k < 8; k++) {
      float out = sections[k][0] * value + first[k];
      first[k] = sections[k][1] * value - sections[k][3] * out + second[k];
      second[k] = sections[k][2] * value - sections[k][4] * out;
      value = out;
    }
    x[(size_t)t * channels + thread()] = value;
  }
}

__global__ void hadamard(float4* x) {
  float4 v = x[thread()];
  float own[4] = {v.x + v.y + v.z + v.w, v.x - v.y + v.z - v.w, v.x + v.y - v.z - v.w, v.x - v.y - v.z + v.w};
  for (int bit = 1; bit < 32; bit *= 2)
    for (float& value : own) value = __shfl_xor_sync(~0u, value, bit) + (threadIdx.x & bit ? -value : value);
  x[thread()] = {own[0], own[1], own[2], own[3]};
}

__global__ void apply_gate(double2* state, int qubit) {
  int low = thread() >> qubit << qubit + 1 | thread() & (1 << qubit) - 1, high = low | 1 << qubit;
  double2 a = state[low], b = state[high];
  state[low] = {0.6 * a.x - 0.8 * b.y, 0.6 * a.y + 0.8 * b.x}, state[high] = {0.6 * b.x - 0.8 * a.y, 0.6 * b.y + 0.8 * a.x};
}

// A thread marches up a column of the volume, with its neighbours above and below in registers.
__global__ void wave_step(const float* now, float* before, int n) {
  int at = (thread_row() + 2) * (n + 4) + thread() + 2, plane = (n + 4) * (n + 4);
  float column[5] = {0, now[at], now[at + plane], now[at + 2 * plane], now[at + 3 * plane]};
  for (int z = 2; z < n + 2; z++) {
    int i = at + z * plane;
    for (int k = 0; k < 4; k++) column[k] = column[k + 1];
    column[4] = now[i + 2 * plane];
    float near = column[1] + column[3] + now[i - 1] + now[i + 1] + now[i - n - 4] + now[i + n + 4];
    float far = column[0] + column[4] + now[i - 2] + now[i + 2] + now[i - 2 * n - 8] + now[i + 2 * n + 8];
    before[i] = 1.25f * column[2] - before[i] + 0.133f * near - 0.0083f * far;
  }
}

__global__ void euler_fluxes(const double* density, const double* momentum, const double* energy, double* fluxes, int n) {
  double flux[3] = {}, fastest = 0;
  int i = thread();
  for (int side = 0; side < 2; side++) {
    double speed = momentum[i + side] / (density[i + side] + 1), pressure = 0.4 * (energy[i + side] + 2 - 0.5 * speed * momentum[i + side]);
    fastest = fmax(fastest, fabs(speed) + sqrt(1.4 * pressure / (density[i + side] + 1)));
    flux[0] += momentum[i + side], flux[1] += momentum[i + side] * speed + pressure, flux[2] += speed * (energy[i + side] + pressure);
  }
  fluxes[i] = flux[0] - fastest * (density[i + 1] - density[i]);
  fluxes[n + i] = flux[1] - fastest * (momentum[i + 1] - momentum[i]);
  fluxes[2 * n + i] = flux[2] - fastest * (energy[i + 1] - energy[i]);
}

__global__ void haversine(const float2* from, const float2* to, float* distances, int count) {
  float2 a = from[thread_row()], b = to[thread()];
  float north = sinf((b.x - a.x) / 2), east = sinf((b.y - a.y) / 2);
  distances[thread_row() * count + thread()] = 12742 * asinf(sqrtf(north * north + cosf(a.x) * cosf(b.x) * east * east));
}

// Each node's neighbours are sorted.
__global__ void count_triangles(const int* starts, const int* neighbours, const int2* edges, int* counts) {
  int2 edge = edges[thread()];
  int i = starts[edge.x], j = starts[edge.y], count = 0;
  while (i < starts[edge.x + 1] && j < starts[edge.y + 1]) {
    int a = neighbours[i], b = neighbours[j];
    count += a == b, i += a <= b, j += b <= a;
  }
  counts[thread()] = count;
}

__global__ void sha1_rounds(unsigned* digests, int messages) {
  unsigned h[5] = {0x67452301, 0xefcdab89, 0x98badcfe, 0x10325476, unsigned(thread())};
  for (int message = 0; message < messages; message++) {
    unsigned w[16], a = h[0], b = h[1], c = h[2], d = h[3], e = h[4];
    for (int i = 0; i < 16; i++) w[i] = h[i % 5] + i;
#pragma unroll
    for (int i = 0; i < 80; i++) {
      unsigned mix = w[(i + 13) % 16] ^ w[(i + 8) % 16] ^ w[(i + 2) % 16] ^ w[i % 16];
      if (i >= 16) w[i % 16] = mix << 1 | mix >> 31;
      unsigned f = i < 20 ? b & c | ~b & d : i / 20 == 2 ? b & c | b & d | c & d : b ^ c ^ d;
      unsigned next = (a << 5 | a >> 27) + f + e + 0x5a827999 * (i / 20 + 1) + w[i % 16];
      e = d, d = c, c = b << 30 | b >> 2, b = a, a = next;
    }
    h[0] += a, h[1] += b, h[2] += c, h[3] += d, h[4] += e;
  }
  digests[thread()] = h[0] ^ h[1] ^ h[2] ^ h[3] ^ h[4];
}

__global__ void run_automaton(const unsigned char* text, const int* moves, int* states, int length) {
  int state = 0;
  for (int i = 0; i < length; i++) state = moves[state * 32 + text[(size_t)thread() * length + i]];
  states[thread()] = state;
}

// A block takes one head's query through its pages of 16 keys and values, a warp to a page.
__global__ void paged_attention(const half2* queries, const half2* cache, const int* pages, float2* out, int count) {
  int lane = threadIdx.x % 32;
  float2 query = __half22float2(queries[blockIdx.x * 32 + lane]), sum = {};
  float most = -1e30f, total = 0;
  for (int i = threadIdx.x / 32; i < count; i += blockDim.x / 32) {
    const half2* page = cache + (size_t)pages[blockIdx.x * count + i] * 1024 + lane;
    for (int t = 0; t < 16; t++) {
      float2 key = __half22float2(page[32 * t]), value = __half22float2(page[512 + 32 * t]);
      float score = warp_total(query.x * key.x + query.y * key.y), old = most;
      most = fmaxf(most, score);
      float kept = __expf(old - most), weight = __expf(score - most);
      total = total * kept + weight, sum = {sum.x * kept + weight * value.x, sum.y * kept + weight * value.y};
    }
  }
  out[thread()] = {sum.x / total, sum.y / total};
}

// A warp picks a token's best experts, one at a time.
__global__ void route_tokens(const float4* scores, int* experts, int picks) {
  float4 v = scores[thread()];
  float own[4] = {v.x, v.y, v.z, v.w};
  for (int pick = 0; pick < picks; pick++) {
    float best = fmaxf(fmaxf(own[0], own[1]), fmaxf(own[2], own[3])), most = best;
    for (int offset = 16; offset; offset /= 2) most = fmaxf(most, __shfl_xor_sync(~0u, most, offset));
    if (threadIdx.x % 32 != __ffs(__ballot_sync(~0u, best == most)) - 1) continue;
    for (int k = 0; k < 4; k++)
      if (own[k] == most) own[k] = -1, experts[thread() / 32 * picks + pick] = threadIdx.x % 32 * 4 + k;
  }
}

__global__ void cast_to_fp8(const __nv_bfloat16* x, __nv_fp8_e4m3* y, unsigned* largest, int n) {
  float most = 0;
  for (int i = thread(); i < n; i += gridDim.x * blockDim.x) most = fmaxf(most, fabsf(x[i])), y[i] = __nv_fp8_e4m3(float(x[i]) * 100);
  unsigned bits = __reduce_max_sync(~0u, __float_as_uint(most));
  if (threadIdx.x % 32 == 0) atomicMax(largest, bits);
}

__global__ void norm_gradient(const float* x, const float* dy, const float* gains, float* dx, int width) {
  size_t first = (size_t)(thread() / 32) * width;
  float plain = 0, weighted = 0;
  for (int i = threadIdx.x % 32; i < width; i += 32) plain += dy[first + i] * gains[i], weighted += dy[first + i] * gains[i] * x[first + i];
  plain = warp_total(plain) / width, weighted = warp_total(weighted) / width;
  for (int i = threadIdx.x % 32; i < width; i += 32) dx[first + i] = dy[first + i] * gains[i] - plain - x[first + i] * weighted;
}

// A thread has one channel of one sequence, with 16 states.
__global__ void selective_scan(const float* x, const float* gates, float* y, int channels, int length) {
  float states[16] = {};
  for (int t = blockIdx.y * length; t < (blockIdx.y + 1) * length; t++) {
    float in = x[(size_t)t * channels + thread()], sum = 0;
    for (int k = 0; k < 16; k++) {
      states[k] = states[k] * __expf(-in * (k + 1)) + gates[32 * t + k] * in;
      sum += states[k] * gates[32 * t + 16 + k];
    }
    y[(size_t)t * channels + thread()] = sum;
  }
}

// A 3 by 3 convolution of 64 channels to 64, as nine products. A warp makes 16 pixels of a row.
__global__ void wmma_convolution(const half* x, const half* weights, float* y, int side) {
  int column = thread() / 32 * 16, row = blockIdx.y;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> sums[4];
  for (auto& sum : sums) wmma::fill_fragment(sum, 0);
  for (int k = 0; k < 36; k++) {
    wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> a;
    wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::col_major> b;
    wmma::load_matrix_sync(a, x + ((row + k / 12) * (side + 2) + column + k / 4 % 3) * 64 + k % 4 * 16, 64);
    for (int j = 0; j < 4; j++) {
      wmma::load_matrix_sync(b, weights + (k * 4 + j) * 256, 16);
      wmma::mma_sync(sums[j], a, b, sums[j]);
    }
  }
  for (int j = 0; j < 4; j++) wmma::store_matrix_sync(y + (row * side + column) * 64 + 16 * j, sums[j], 64, wmma::mem_row_major);
}

// A warp finds the best product of each of 16 points with 256 codes of 64 numbers, which lie in shared memory.
__global__ void best_codes(const half* points, const half* codes, float* scores, int tiles) {
  __shared__ __align__(16) half book[256][72];
  for (int i = threadIdx.x; i < 2048; i += blockDim.x) *(int4*)&book[i / 8][i % 8 * 8] = ((const int4*)codes)[i];
  __syncthreads();
  for (int tile = thread() / 32 * tiles; tile < (thread() / 32 + 1) * tiles; tile++) {
    mma::A<half, 16, 16> own[4];
    for (int k = 0; k < 4; k++) mma::load(own[k], points + (size_t)tile * 1024 + 16 * k, 64);
    float best = 0;
    for (int j = 0; j < 32; j++) {
      mma::B<half, 16, 8> some;
      mma::Accumulator<float, 16, 8> sums = {};
      for (int k = 0; k < 4; k++) {
        mma::load_matrix<mma::Layout::column_major>(some, &book[8 * j][16 * k], 72);
        mma::multiply(sums, own[k], some);
      }
      for (int i = 0; i < sums.size; i++) best = fmaxf(best, sums[i]);
    }
    scores[tile * 32 + threadIdx.x % 32] = best;
  }
}
