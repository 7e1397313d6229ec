/// Where a thread is: its indices, and the sizes of a warp and a warpgroup.
///
///     // Launch: grid_dim=2, block_dim=(8, 8)
///     __global__ void example() {
///       assert(gpu::global_idx().x == blockIdx.x * 8 + threadIdx.x);
///       assert(gpu::warp_id() * gpu::warp_size + gpu::lane_id() == threadIdx.y * 8 + threadIdx.x);
///     }
#pragma once

namespace gpu {

/// The threads in a warp.
inline constexpr int warp_size = 32;

/// The threads in a warpgroup.
inline constexpr int warpgroup_size = 128;

/// A place in a grid, which may be wider than 32 bits can count.
struct GlobalIndex {
  long long x, y, z;
};

/// Returns the thread's place in its block.
[[nodiscard]] __device__ inline uint3 thread_idx() { return threadIdx; }

/// Returns the block's place in the grid.
[[nodiscard]] __device__ inline uint3 block_idx() { return blockIdx; }

/// Returns the block's shape, in threads.
[[nodiscard]] __device__ inline dim3 block_dim() { return blockDim; }

/// Returns the grid's shape, in blocks.
[[nodiscard]] __device__ inline dim3 grid_dim() { return gridDim; }

/// Returns the thread's place in the grid.
[[nodiscard]] __device__ inline GlobalIndex global_idx() {
  using Wide = unsigned long long;
  return {static_cast<long long>(Wide(blockIdx.x) * blockDim.x + threadIdx.x),
          static_cast<long long>(Wide(blockIdx.y) * blockDim.y + threadIdx.y),
          static_cast<long long>(Wide(blockIdx.z) * blockDim.z + threadIdx.z)};
}

/// Returns the thread's number in its block, with x varying fastest. Warps are made of threads in this order.
[[nodiscard]] __device__ inline int thread_rank() {
  return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

/// Returns the number of threads in the block.
[[nodiscard]] __device__ inline int block_size() { return blockDim.x * blockDim.y * blockDim.z; }

/// Returns the thread's number in its warp, from 0 to 31.
[[nodiscard]] __device__ inline int lane_id() {
  int lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane >= 0 && lane < warp_size);
  return lane;
}

/// Returns the warp's number in its block.
[[nodiscard]] __device__ inline int warp_id() { return unsigned(thread_rank()) / warp_size; }

/// Returns the number of the multiprocessor that is running the thread. It may change during a kernel.
[[nodiscard]] __device__ inline int sm_id() {
  int number;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(number));
  return number;
}

}  // namespace gpu
