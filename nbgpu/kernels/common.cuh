// What the kernels share.
#pragma once

#include <nbgpu/grid_controls.cuh>
#include <nbgpu/memory.cuh>

// The widest load or store, in elements.
template <typename T>
constexpr int widest = 16 / sizeof(T);

template <bool Condition, typename IfTrue, typename IfFalse> struct Choice { using Type = IfTrue; };
template <typename IfTrue, typename IfFalse> struct Choice<false, IfTrue, IfFalse> { using Type = IfFalse; };
template <bool Condition, typename IfTrue, typename IfFalse>
using Conditional = typename Choice<Condition, IfTrue, IfFalse>::Type;

// A vector that waits in registers as whole words. Where a load may be skipped, the compiler would take a vector of
// smaller elements apart at once, and so wait for each load before it starts the next.
template <typename T, int Width>
class Packed {
 public:
  static constexpr int width = Width;

  template <auto Hint = gpu::CacheEviction::normal>
  __device__ void load(const T* pointer) {
    words_ = gpu::load<count, Hint>(reinterpret_cast<const Word*>(pointer));
  }

  __device__ void pack(gpu::Vector<T, Width> vector) { memcpy(&words_, &vector, sizeof(vector)); }

  __device__ gpu::Vector<T, Width> unpack() const {
    gpu::Vector<Word, count> words = words_;
    if constexpr (sizeof(T) < 4 && sizeof(Word) == 4) {
#pragma unroll
      for (int i = 0; i < count; i++) asm("" : "+r"(words[i]));
    }
    gpu::Vector<T, Width> vector;
    memcpy(&vector, &words, sizeof(vector));
    return vector;
  }

 private:
  using Word = Conditional<Width * sizeof(T) >= 4, unsigned, Conditional<Width * sizeof(T) == 2, short, char>>;
  static constexpr int count = Width * sizeof(T) / sizeof(Word);
  gpu::Vector<Word, count> words_ = {};
};

// Loads `Count` vectors that lie `stride` elements apart, with zeros past the end. Memory is slow to answer, so a
// thread must ask for all before it uses any; and `is_whole` keeps the tests for the end out of the way of that.
template <auto Hint = gpu::CacheEviction::normal, typename T, int Width, int Count>
__device__ void load_tile(Packed<T, Width> (&held)[Count], const T* x, long long count, long long first, int stride,
                          bool is_whole) {
  if (is_whole && reinterpret_cast<size_t>(x) % (Width * sizeof(T)) == 0) {
#pragma unroll
    for (int i = 0; i < Count; i++) held[i].template load<Hint>(x + first + i * stride);
  } else {
    int left = max(min(count - first, 1LL << 30), 0LL);
#pragma unroll
    for (int i = 0; i < Count; i++) {
      gpu::Vector<T, Width> vector;
#pragma unroll
      for (int j = 0; j < Width; j++) vector[j] = i * stride + j < left ? x[first + i * stride + j] : T(0.0f);
      held[i].pack(vector);
    }
  }
}

template <typename Total, typename T, int Width, int Count>
__device__ Total total_of(const Packed<T, Width> (&held)[Count]) {
  Total total = 0;
#pragma unroll
  for (int i = 0; i < Count; i++) {
    auto vector = held[i].unpack();
    Total part = 0;  // Short sums round less than one long one, and do not wait for each other.
#pragma unroll
    for (int j = 0; j < Width; j++) part += Total(vector[j]);
    total += part;
  }
  return total;
}

// For a `count` of at least 1.
__host__ __device__ constexpr int ceiling(int count, unsigned size) { return (count - 1) / size + 1; }

// From sm_90 every kernel here is a dependent launch, which saves a microsecond or two. It calls this before it touches
// global memory. None lets the next start before its own end: that was up to a fifth slower.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  gpu::wait_on_dependent_grids();
#endif
}
