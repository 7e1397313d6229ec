/// A pointer that knows its range: loads outside it give zero, and stores outside it are dropped.
/// The edges of an array then need no `if`. Elements out of range are never accessed.
///
///     // Launch: grid_dim=1, block_dim=1
///     __global__ void example() {
///       __shared__ int values[3];
///       auto buffer = gpu::make_buffer_resource(values, 3);
///       gpu::buffer_store<4>(buffer, 0, {1, 2, 3, 4});
///       auto last = gpu::buffer_load<2>(buffer, 2);
///       assert(last[0] == 3 && last[1] == 0);
///       assert(gpu::buffer_load(buffer, -1) == 0);
///     }
#pragma once

#include <nbgpu/vector.cuh>

namespace gpu {

/// A range of elements in global or shared memory, as `make_buffer_resource` returns it.
template <typename T>
struct BufferResource {
  T* pointer;
  unsigned long long count;
};

namespace detail {

template <typename T> struct WithoutConst : Identity<T> {};
template <typename T> struct WithoutConst<const T> : Identity<T> {};
template <typename T>
using Mutable = typename WithoutConst<T>::Type;

// Indices are unsigned here, so that one comparison catches a negative one too.
template <int N, typename T>
__device__ __forceinline__ bool holds_vector(BufferResource<T> buffer, unsigned long long first) {
  auto address = reinterpret_cast<unsigned long long>(buffer.pointer) + first * sizeof(T);
  return first < buffer.count && buffer.count - first >= N && address % (N * sizeof(T)) == 0;
}

}  // namespace detail

/// Returns the range of `count` elements at `pointer`. A negative count makes it empty. Any thread may call it.
template <typename T>
[[nodiscard]] __device__ __forceinline__ BufferResource<T> make_buffer_resource(T* pointer, long long count) {
  return {pointer, static_cast<unsigned long long>(count < 0 ? 0 : count)};
}

/// Returns the `N` elements from `index` on, with zero for each one out of range. Any thread may call it.
/// It is one access where they are all in range, fill 2, 4, 8 or 16 bytes, and are aligned to that.
template <int N, typename T>
[[nodiscard]] __device__ __forceinline__ Vector<detail::Mutable<T>, N> buffer_load(BufferResource<T> buffer,
                                                                                   long long index) {
  unsigned long long first = index;
  if constexpr (N > 1 && detail::is_access_size(N * sizeof(T), 16)) {
    if (detail::holds_vector<N>(buffer, first)) return detail::load_vector<N>(buffer.pointer + first);
  }
  Vector<detail::Mutable<T>, N> values = {};
#pragma unroll
  for (int step = 0; step < N; ++step) {
    if (first + step < buffer.count) values[step] = buffer.pointer[first + step];
  }
  return values;
}

/// Returns the element at `index`, or zero if it is out of range. Any thread may call it.
template <typename T>
[[nodiscard]] __device__ __forceinline__ detail::Mutable<T> buffer_load(BufferResource<T> buffer, long long index) {
  return buffer_load<1>(buffer, index)[0];
}

/// Stores `N` elements from `index` on, and drops each one out of range. Any thread may call it.
/// It is one access where they are all in range, fill 2, 4, 8 or 16 bytes, and are aligned to that.
template <int N, typename T>
__device__ __forceinline__ void buffer_store(BufferResource<T> buffer, long long index,
                                             const Vector<detail::Mutable<T>, N>& values) {
  static_assert(detail::is_same<T, detail::Mutable<T>>, "buffer_store needs a resource over a pointer without const");
  unsigned long long first = index;
  if constexpr (N > 1 && detail::is_access_size(N * sizeof(T), 16)) {
    if (detail::holds_vector<N>(buffer, first)) return detail::store_vector(buffer.pointer + first, values);
  }
#pragma unroll
  for (int step = 0; step < N; ++step) {
    if (first + step < buffer.count) buffer.pointer[first + step] = values[step];
  }
}

/// Stores one element at `index`, unless that is out of range. Any thread may call it.
template <typename T>
__device__ __forceinline__ void buffer_store(BufferResource<T> buffer, long long index, detail::Mutable<T> value) {
  buffer_store<1>(buffer, index, Vector<detail::Mutable<T>, 1>{{value}});
}

/// Copies the `N` elements from `index` on to `shared[0]` onwards, with zero for each one out of range.
/// Any thread may call it. Other threads see the copy after a barrier.
template <int N = 1, typename T>
__device__ __forceinline__ void buffer_load_store_lds(BufferResource<T> buffer, long long index,
                                                      detail::Mutable<T>* shared) {
  buffer_store<N>(make_buffer_resource(shared, N), 0, buffer_load<N>(buffer, index));
}

}  // namespace gpu
