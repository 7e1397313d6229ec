/// A few elements that move together, in one instruction.
///
///     // Launch: grid_dim=1, block_dim=1
///     #include <nbgpu/vector.cuh>
///     __global__ void example() {
///       gpu::Vector<float, 4> values = {1, 2, 3, 4};
///       for (float& value : values) value *= 2;
///       assert(values[3] == 8 && alignof(decltype(values)) == 16);
///     }
#pragma once

#include <nbgpu/detail/access.cuh>

namespace gpu {

namespace detail {

template <typename T, int N>
inline constexpr int vector_alignment = is_access_size(N * sizeof(T), 32) ? N * sizeof(T) : alignof(T);

}  // namespace detail

/// `N` elements of any type, aligned to their total size where that is a power of two up to 32 bytes.
/// It stays in registers as long as its indices are known at compile time.
template <typename T, int N>
struct alignas(detail::vector_alignment<T, N>) Vector {
  static_assert(N > 0, "a vector needs at least one element");

  /// The elements, in the order that they have in memory.
  T elements[N];

  /// The number of elements.
  static constexpr int size = N;

  /// Returns an element.
  __host__ __device__ constexpr T& operator[](int index) { return elements[index]; }
  __host__ __device__ constexpr const T& operator[](int index) const { return elements[index]; }

  /// Returns where the elements start, for a range `for`.
  __host__ __device__ constexpr T* begin() { return elements; }
  __host__ __device__ constexpr const T* begin() const { return elements; }

  /// Returns where the elements end.
  __host__ __device__ constexpr T* end() { return elements + N; }
  __host__ __device__ constexpr const T* end() const { return elements + N; }
};

namespace detail {

// As words: the compiler would copy a struct of halves or bytes in pieces.
template <int N, typename T>
__device__ __forceinline__ Vector<T, N> load_vector(const T* pointer) {
  auto bits = *reinterpret_cast<const Bits<Vector<T, N>>*>(pointer);
  return copy_bits<Vector<T, N>>(bits);
}

template <int N, typename T>
__device__ __forceinline__ void store_vector(T* pointer, const Vector<T, N>& values) {
  if constexpr (N * sizeof(T) == 8 || N * sizeof(T) == 16) {  // The compiler may split a plain assignment into words.
    qualified_store<no_qualifier, no_qualifier>(reinterpret_cast<Vector<T, N>*>(pointer), values);
  } else {
    *reinterpret_cast<Bits<Vector<T, N>>*>(pointer) = copy_bits<Bits<Vector<T, N>>>(values);
  }
}

}  // namespace detail
}  // namespace gpu
