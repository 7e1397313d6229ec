// What the kernels share.
#pragma once

#include <nbgpu/memory.cuh>

// The widest load or store, in elements.
template <typename T>
constexpr int widest = 16 / sizeof(T);

template <int Width, typename T>
__device__ bool is_aligned(const T* pointer) {
  return reinterpret_cast<size_t>(pointer) % (Width * sizeof(T)) == 0;
}

// Loads `Count` vectors that lie `stride` elements apart, with zeros past the end. Memory is slow to answer, so a thread
// must ask for all before it uses any; and `is_whole` keeps the tests for the end out of the way of that.
template <auto Hint = gpu::CacheEviction::normal, typename T, int Width, int Count>
__device__ void load_tile(gpu::Vector<T, Width> (&vectors)[Count], const T* x, long long count, long long first,
                          int stride, bool is_whole) {
  if (is_whole && is_aligned<Width>(x)) {
#pragma unroll
    for (int i = 0; i < Count; i++) vectors[i] = gpu::load<Width, Hint>(x + first + i * stride);
  } else {
#pragma unroll
    for (int i = 0; i < Count; i++) {
#pragma unroll
      for (int j = 0; j < Width; j++) {
        long long index = first + i * stride + j;
        vectors[i][j] = index < count ? x[index] : T(0.0f);
      }
    }
  }
}

struct Corner {
  int top, left;
};

// Numbers the tiles of an `m` by `n` matrix down bands a few tiles high, so that blocks that run together need the same
// rows of A and columns of B, and find them in L2.
template <int Rows, int Columns, unsigned Band = 8>
__device__ Corner place_tile(unsigned tile, unsigned m, unsigned n) {
  unsigned down = (m - 1) / Rows + 1, across = (n - 1) / Columns + 1;
  unsigned first = tile / across / Band * Band, height = min(Band, down - first), rest = tile - first * across;
  return {int(first + rest % height) * Rows, int(rest / height) * Columns};
}

struct Slice {
  int start, length;
};

// Where tiles are too few to fill the GPU, the grid's rows share K out, in whole steps. Each makes a C of its own.
template <int Depth>
__device__ Slice place_slice(long long k) {
  long long steps = (k + Depth - 1) / Depth;
  long long start = steps * blockIdx.y / gridDim.y * Depth, end = steps * (blockIdx.y + 1) / gridDim.y * Depth;
  return {int(start), int(min(end, k) - start)};
}

// A place in a ring of buffers. A new mbarrier counts as past the lap before, so a producer's first lap does not wait.
template <int Size>
struct Ring {
  int slot = 0, lap = 0;
  __device__ void advance() {
    if (++slot == Size) slot = 0, lap ^= 1;
  }
};

// Rounds two sums to half or bfloat16, and packs them in a word.
template <typename T>
__device__ unsigned round_pair(float low, float high) {
  gpu::Vector<T, 2> pair = {T(low), T(high)};
  return reinterpret_cast<unsigned&>(pair);
}
