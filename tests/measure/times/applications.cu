// Kernels of applications, with the bounds tests, odd sizes and library calls that their authors write.
#include <cuda_fp16.h>
#include <mma.h>

__device__ float warp_sum(float value) {
  for (int offset = 16; offset > 0; offset /= 2) value += __shfl_xor_sync(0xffffffff, value, offset);
  return value;
}

__device__ float block_sum(float value) {
  __shared__ float partial[32];
  value = warp_sum(value);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? partial[threadIdx.x % 32] : 0.0f);
}

__global__ void bias_gelu(const half2* x, const half2* bias, half2* y, int n, int width) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  float2 v = __half22float2(__hadd2(x[i], bias[i % width]));
  v.x = 0.5f * v.x * (1.0f + tanhf(0.79788456f * (v.x + 0.044715f * v.x * v.x * v.x)));
  v.y = 0.5f * v.y * (1.0f + tanhf(0.79788456f * (v.y + 0.044715f * v.y * v.y * v.y)));
  y[i] = __float22half2_rn(v);
}

__global__ void rms_norm(const float4* __restrict__ x, const float4* __restrict__ weight, float4* __restrict__ y, int width) {
  x += (size_t)blockIdx.x * width, y += (size_t)blockIdx.x * width;
  float squares = 0;
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    float4 v = x[i];
    squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
  }
  float scale = rsqrtf(block_sum(squares) / (4 * width) + 1e-5f);
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    float4 v = x[i], w = weight[i];
    y[i] = make_float4(v.x * w.x * scale, v.y * w.y * scale, v.z * w.z * scale, v.w * w.w * scale);
  }
}

__global__ void embed(const float* table, const int* tokens, float* y, int width) {
  const float* row = table + (size_t)tokens[blockIdx.x] * width;
  for (int i = threadIdx.x; i < width; i += blockDim.x) y[(size_t)blockIdx.x * width + i] = row[i];
}

__global__ void adam(float* weights, const float* gradients, float* m, float* v, int n, int step) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
    float g = gradients[i];
    m[i] = 0.9f * m[i] + 0.1f * g;
    v[i] = 0.999f * v[i] + 0.001f * g * g;
    float m_hat = m[i] / (1 - powf(0.9f, step)), v_hat = v[i] / (1 - powf(0.999f, step));
    weights[i] -= 1e-3f * m_hat / (sqrtf(v_hat) + 1e-8f);
  }
}

__global__ void rotary(float* x, int heads, int depth) {
  int position = blockIdx.x, head = blockIdx.y, i = threadIdx.x;
  float* pair = x + ((size_t)position * heads + head) * depth + 2 * i;
  float angle = position * powf(10000.0f, -2.0f * i / depth), a = pair[0], b = pair[1];
  pair[0] = a * cosf(angle) - b * sinf(angle);
  pair[1] = a * sinf(angle) + b * cosf(angle);
}

__global__ void cross_entropy(const float* logits, const int* labels, float* losses, int classes) {
  const float* row = logits + (size_t)blockIdx.x * classes;
  float sum = 0;
  for (int i = threadIdx.x; i < classes; i += blockDim.x) sum += expf(row[i]);
  sum = block_sum(sum);
  if (threadIdx.x == 0) losses[blockIdx.x] = logf(sum) - row[labels[blockIdx.x]];
}

// Each thread has one query, and the block shares tiles of keys and values.
template <int depth>
__global__ void attention(const float* q, const float* k, const float* v, float* out, int length) {
  __shared__ float keys[32][depth], values[32][depth];
  size_t base = (size_t)blockIdx.y * length * depth;
  int row = blockIdx.x * blockDim.x + threadIdx.x;
  float query[depth], sums[depth] = {}, largest = -1e30f, total = 0;
  for (int d = 0; d < depth; d++) query[d] = q[base + row * depth + d];
  for (int start = 0; start < length; start += 32) {
    for (int i = threadIdx.x; i < 32 * depth; i += blockDim.x) {
      keys[i / depth][i % depth] = k[base + start * depth + i];
      values[i / depth][i % depth] = v[base + start * depth + i];
    }
    __syncthreads();
#pragma unroll 1
    for (int j = 0; j < 32; j++) {
      float score = 0;
      for (int d = 0; d < depth; d++) score += query[d] * keys[j][d];
      float next = fmaxf(largest, score), shrink = __expf(largest - next), weight = __expf(score - next);
      total = total * shrink + weight, largest = next;
      for (int d = 0; d < depth; d++) sums[d] = sums[d] * shrink + weight * values[j][d];
    }
    __syncthreads();
  }
  for (int d = 0; d < depth; d++) out[base + row * depth + d] = sums[d] / total;
}

__global__ void conv_layer(const float* x, const float* weights, float* y, int channels, int side) {
  int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y, filter = blockIdx.z;
  if (row >= side || column >= side) return;
  float sum = 0;
  for (int c = 0; c < channels; c++)
    for (int i = 0; i < 3; i++)
      for (int j = 0; j < 3; j++) {
        int r = row + i - 1, s = column + j - 1;
        if (r >= 0 && r < side && s >= 0 && s < side)
          sum += x[(c * side + r) * side + s] * weights[((filter * channels + c) * 3 + i) * 3 + j];
      }
  y[(filter * side + row) * side + column] = fmaxf(sum, 0.0f);
}

__global__ void max_pool(const float* x, float* y, int planes, int side, int window) {
  int i = blockIdx.x * blockDim.x + threadIdx.x, small = side / window;
  if (i >= planes * small * small) return;
  int column = i % small, row = i / small % small, plane = i / (small * small);
  float best = -1e30f;
  for (int r = 0; r < window; r++)
    for (int s = 0; s < window; s++) best = fmaxf(best, x[(plane * side + row * window + r) * side + column * window + s]);
  y[i] = best;
}

__global__ void sobel(const unsigned char* image, unsigned char* edges, int width, int height) {
  __shared__ int tile[34][34];
  int left = blockIdx.x * blockDim.x, top = blockIdx.y * blockDim.y;
  for (int r = threadIdx.y; r < blockDim.y + 2; r += blockDim.y)
    for (int s = threadIdx.x; s < blockDim.x + 2; s += blockDim.x)
      tile[r][s] = image[min(max(top + r - 1, 0), height - 1) * width + min(max(left + s - 1, 0), width - 1)];
  __syncthreads();
  int r = threadIdx.y + 1, s = threadIdx.x + 1;
  if (left + s > width || top + r > height) return;
  int across = tile[r - 1][s + 1] + 2 * tile[r][s + 1] + tile[r + 1][s + 1] - tile[r - 1][s - 1] - 2 * tile[r][s - 1] - tile[r + 1][s - 1];
  int down = tile[r + 1][s - 1] + 2 * tile[r + 1][s] + tile[r + 1][s + 1] - tile[r - 1][s - 1] - 2 * tile[r - 1][s] - tile[r - 1][s + 1];
  edges[(top + r - 1) * width + left + s - 1] = min(255, (int)sqrtf(across * across + down * down));
}

__global__ void rotate_image(const float* image, float* turned, int side, float angle) {
  int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= side || y >= side) return;
  float middle = side / 2.0f, c = __cosf(angle), s = __sinf(angle), value = 0;
  float u = c * (x - middle) - s * (y - middle) + middle, v = s * (x - middle) + c * (y - middle) + middle;
  int i = floorf(u), j = floorf(v);
  if (i >= 0 && j >= 0 && i + 1 < side && j + 1 < side) {
    const float* p = image + j * side + i;
    float a = u - i, b = v - j;
    value = (1 - b) * ((1 - a) * p[0] + a * p[1]) + b * ((1 - a) * p[side] + a * p[side + 1]);
  }
  turned[y * side + x] = value;
}

__global__ void life(const unsigned char* cells, unsigned char* next, int side) {
  int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y, neighbours = 0;
  if (x >= side || y >= side) return;
  for (int dy = -1; dy <= 1; dy++)
    for (int dx = -1; dx <= 1; dx++)
      if (dx || dy) neighbours += cells[(y + dy + side) % side * side + (x + dx + side) % side];
  next[y * side + x] = neighbours == 3 || (neighbours == 2 && cells[y * side + x]);
}

__global__ void lattice_boltzmann(const float* from, float* to, int width, int height) {
  const int dx[9] = {0, 1, 0, -1, 0, 1, -1, -1, 1}, dy[9] = {0, 0, 1, 0, -1, 1, 1, -1, -1};
  int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x < 1 || y < 1 || x >= width - 1 || y >= height - 1) return;
  float f[9], density = 0, u = 0, v = 0;
  for (int k = 0; k < 9; k++) {
    f[k] = from[(k * height + y - dy[k]) * width + x - dx[k]];
    density += f[k], u += dx[k] * f[k], v += dy[k] * f[k];
  }
  u /= density, v /= density;
  for (int k = 0; k < 9; k++) {
    float along = 3 * (dx[k] * u + dy[k] * v), weight = k == 0 ? 4.0f / 9 : k < 5 ? 1.0f / 9 : 1.0f / 36;
    float balance = weight * density * (1 + along + 0.5f * along * along - 1.5f * (u * u + v * v));
    to[(k * height + y) * width + x] = f[k] + 1.2f * (balance - f[k]);
  }
}

__global__ void csr_by_warp(const int* starts, const int* columns, const float* values, const float* x, float* y, int rows) {
  int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
  if (row >= rows) return;
  float sum = 0;
  for (int i = starts[row] + lane; i < starts[row + 1]; i += 32) sum += values[i] * x[columns[i]];
  sum = warp_sum(sum);
  if (lane == 0) y[row] = sum;
}

__global__ void push_ranks(const int* starts, const int* targets, const float* ranks, float* next, int nodes) {
  int node = blockIdx.x * blockDim.x + threadIdx.x;
  if (node >= nodes) return;
  int first = starts[node], last = starts[node + 1];
  for (int edge = first; edge < last; edge++) atomicAdd(&next[targets[edge]], 0.85f * ranks[node] / (last - first));
}

__global__ void monte_carlo_pi(unsigned long long* hits, int samples) {
  unsigned long long state = 0x9E3779B97F4A7C15ull * (blockIdx.x * blockDim.x + threadIdx.x + 1);
  unsigned inside = 0;
  for (int i = 0; i < samples; i++) {
    state = state * 6364136223846793005ull + 1442695040888963407ull;
    float x = (state >> 40) / 16777216.0f, y = (state >> 16 & 0xffffff) / 16777216.0f;
    inside += x * x + y * y <= 1.0f;
  }
  atomicAdd(hits, (unsigned long long)inside);
}

__global__ void trace_spheres(const float4* spheres, float* image, int side, int count) {
  int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= side || y >= side) return;
  float nearest = -1e30f, shade = 0;
  for (int i = 0; i < count; i++) {
    float4 sphere = spheres[i];
    float dx = (float)x / side - sphere.x, dy = (float)y / side - sphere.y, radius = 0.1f * sphere.w;
    if (dx * dx + dy * dy < radius * radius) {
      float dz = sqrtf(radius * radius - dx * dx - dy * dy);
      if (dz + sphere.z > nearest) nearest = dz + sphere.z, shade = dz / radius;
    }
  }
  image[y * side + x] = shade;
}

// A block transforms one signal of twice its size.
__global__ void fft(float2* signals) {
  __shared__ float2 s[2048];
  int n = 2 * blockDim.x, bits = __ffs(n) - 1;
  signals += (size_t)blockIdx.x * n;
  for (int i = threadIdx.x; i < n; i += blockDim.x) s[__brev(i) >> (32 - bits)] = signals[i];
  __syncthreads();
  for (int span = 1; span < n; span *= 2) {
    int k = threadIdx.x & (span - 1), i = 2 * (threadIdx.x - k) + k;
    float sine, cosine;
    __sincosf(-3.14159265f * k / span, &sine, &cosine);
    float2 a = s[i], b = s[i + span], t = {b.x * cosine - b.y * sine, b.x * sine + b.y * cosine};
    s[i] = {a.x + t.x, a.y + t.y}, s[i + span] = {a.x - t.x, a.y - t.y};
    __syncthreads();
  }
  for (int i = threadIdx.x; i < n; i += blockDim.x) signals[i] = s[i];
}

__global__ void shorten_paths(int* distances, int n, int via) {
  int j = blockIdx.x * blockDim.x + threadIdx.x, i = blockIdx.y * blockDim.y + threadIdx.y;
  if (i >= n || j >= n) return;
  int through = distances[i * n + via] + distances[via * n + j];
  if (through < distances[i * n + j]) distances[i * n + j] = through;
}

// A block compares two strings of its own size, one antidiagonal at a time.
__global__ void edit_distance(const unsigned char* a, const unsigned char* b, int* distances) {
  __shared__ int diagonals[3][1025];
  int n = blockDim.x, i = threadIdx.x + 1;
  unsigned char mine = a[blockIdx.x * n + i - 1];
  for (int d = 0; d <= 2 * n; d++) {
    int *now = diagonals[d % 3], *last = diagonals[(d + 2) % 3], *before = diagonals[(d + 1) % 3], j = d - i;
    if (i == 1) now[0] = d;
    if (j == 0) now[i] = i;
    else if (j > 0 && j <= n) now[i] = min(min(last[i], last[i - 1]) + 1, before[i - 1] + (mine != b[blockIdx.x * n + j - 1]));
    __syncthreads();
  }
  if (i == n) distances[blockIdx.x] = diagonals[2 * n % 3][n];
}

__global__ void dot_double(const double* x, const double* y, double* total, int n) {
  __shared__ double partial[1024];
  double sum = 0;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) sum += x[i] * y[i];
  partial[threadIdx.x] = sum;
  __syncthreads();
  for (int stride = 1; stride < blockDim.x; stride *= 2) {
    if (threadIdx.x % (2 * stride) == 0) partial[threadIdx.x] += partial[threadIdx.x + stride];
    __syncthreads();
  }
  if (threadIdx.x == 0) atomicAdd(total, partial[0]);
}

// Each word holds four bytes of a row of `a`, or of a column of `b`.
template <int tile>
__global__ void matmul_bytes(const int* a, const int* b, int* c, int n, int words) {
  __shared__ int left[tile][tile], right[tile][tile + 1];
  int x = threadIdx.x, y = threadIdx.y, sum = 0;
  for (int start = 0; start < words; start += tile) {
    left[y][x] = a[(blockIdx.y * tile + y) * words + start + x];
    right[y][x] = b[(blockIdx.x * tile + y) * words + start + x];
    __syncthreads();
    for (int k = 0; k < tile; k++) sum = __dp4a(left[y][k], right[x][k], sum);
    __syncthreads();
  }
  c[(blockIdx.y * tile + y) * n + blockIdx.x * tile + x] = sum;
}

__global__ void matvec_nibbles(const unsigned* weights, const half* scales, const half* x, float* y, int width) {
  int row = blockIdx.x * blockDim.y + threadIdx.y;
  float sum = 0;
  for (int word = threadIdx.x; word < width / 8; word += 32) {
    unsigned packed = weights[(size_t)row * (width / 8) + word];
    float scale = __half2float(scales[row * (width / 128) + word / 16]);
    for (int i = 0; i < 8; i++) sum += scale * ((int)(packed >> 4 * i & 15) - 8) * __half2float(x[8 * word + i]);
  }
  sum = warp_sum(sum);
  if (threadIdx.x == 0) y[row] = sum;
}

__global__ void hash_insert(const int* keys, int* table, int n, unsigned mask) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  int key = keys[i] + 1;
  for (unsigned slot = key * 2654435761u >> 4 & mask;; slot = (slot + 1) & mask) {
    int old = atomicCAS(&table[slot], 0, key);
    if (old == 0 || old == key) return;
  }
}

__constant__ float taps[128];

__global__ void fir_filter(const float* x, float* y, int n, int count) {
  extern __shared__ float window[];
  int first = blockIdx.x * blockDim.x;
  for (int i = threadIdx.x; i < blockDim.x + count; i += blockDim.x) window[i] = first + i < n ? x[first + i] : 0;
  __syncthreads();
  float sum = 0;
  for (int k = 0; k < count; k++) sum += taps[k] * window[threadIdx.x + k];
  if (first + threadIdx.x < n) y[first + threadIdx.x] = sum;
}

// A block multiplies one pair of a batch, and each warp makes a strip of the product.
template <int n>
__global__ void wmma_batched(const half* a, const half* b, half* c) {
  using namespace nvcuda::wmma;
  size_t base = (size_t)blockIdx.x * n * n;
  int row = threadIdx.x / 32 * 16;
  for (int column = 0; column < n; column += 16) {
    fragment<matrix_a, 16, 16, 16, half, row_major> left;
    fragment<matrix_b, 16, 16, 16, half, row_major> right;
    fragment<accumulator, 16, 16, 16, half> sums;
    fill_fragment(sums, 0.0f);
    for (int k = 0; k < n; k += 16) {
      load_matrix_sync(left, a + base + row * n + k, n);
      load_matrix_sync(right, b + base + k * n + column, n);
      mma_sync(sums, left, right, sums);
    }
    store_matrix_sync(c + base + row * n + column, sums, n, mem_row_major);
  }
}

__global__ void lennard_jones(const float4* atoms, const int* neighbours, float4* forces, int n, int each) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  float4 mine = atoms[i], force = {};
  for (int k = 0; k < each; k++) {
    float4 other = atoms[(i + 1 + neighbours[k * n + i]) % n];
    float dx = mine.x - other.x, dy = mine.y - other.y, dz = mine.z - other.z, squared = dx * dx + dy * dy + dz * dz;
    if (squared < 0.5f) {
      float inverse = 1.0f / squared, sixth = inverse * inverse * inverse, size = inverse * sixth * (48 * sixth - 24);
      force.x += size * dx, force.y += size * dy, force.z += size * dz;
    }
  }
  forces[i] = force;
}
