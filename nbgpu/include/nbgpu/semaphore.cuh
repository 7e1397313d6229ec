/// Lets blocks take turns, through an `int` in global memory.
///
/// A block may wait only for blocks that are already running, since the others may need its place to start. So hand out
/// turns with an atomic ticket, as here, or launch with `cooperative=True`.
///
///     // Launch: grid_dim=4, block_dim=32
///     #include <nbgpu/semaphore.cuh>
///     __device__ int tickets, turn, visits[32];
///     __global__ void example() {
///       __shared__ int ticket;
///       if (threadIdx.x == 0) ticket = atomicAdd(&tickets, 1);
///       gpu::barrier();
///       gpu::Semaphore semaphore(&turn);
///       semaphore.wait(ticket);
///       int earlier = visits[threadIdx.x]++;
///       assert(earlier == ticket);
///       semaphore.release(ticket + 1);
///     }
#pragma once

#include <nbgpu/id.cuh>
#include <nbgpu/intrinsics.cuh>
#include <nbgpu/sync.cuh>

namespace gpu {

/// A whole block waits for a value, and later sets the next. Each thread makes its own object.
class Semaphore {
 public:
  /// `lock` points to global memory, which holds its first value before the launch.
  __device__ explicit Semaphore(int* lock) : lock_(lock) {}

  /// Returns the lock's value now, without waiting. Any thread may call it; two threads may see different values.
  __device__ int fetch() { return state_ = load_acquire<Scope::gpu>(lock_); }

  /// Returns the value that this thread last fetched, waited for or released; -1 before any of those.
  [[nodiscard]] __device__ int state() const { return state_; }

  /// Waits until the lock holds `value`, and then sees what the block that released it wrote before.
  /// Every thread of the block must call it.
  __device__ void wait(int value) {
    if (thread_rank() == 0) {
      while (fetch() != value) {
      }
    }
    barrier();
    state_ = value;
  }

  /// Sets the lock to `value`, and publishes the block's earlier writes. Every thread of the block must call it.
  __device__ void release(int value) {
    barrier();
    if (thread_rank() == 0) store_release<Scope::gpu>(lock_, value);
    state_ = value;
  }

 private:
  int* lock_;
  int state_ = -1;
};

/// The same for a team of `Threads` threads, in whole warps, which meet at named barrier `Id`.
/// The rest of the block goes on meanwhile. Teams that run at once need different ids.
template <int Id, int Threads>
class NamedBarrierSemaphore {
  static_assert(Threads >= warp_size && Threads <= 1024 && Threads % warp_size == 0,
                "a team is made of whole warps: Threads must be a multiple of 32, up to 1024");

 public:
  /// `lock` points to global memory. `thread` is the caller's number in its team, from 0.
  __device__ NamedBarrierSemaphore(int* lock, int thread) : lock_(lock), is_leader_(thread == 0) {}

  /// Waits until the lock holds `value`, and then sees what the team that set it wrote before.
  /// Every thread of the team must call it.
  __device__ void wait_eq(int value) {
    while (is_leader_ && load_acquire<Scope::gpu>(lock_) != value) {
    }
    named_barrier<Id>(Threads);
  }

  /// The same as `wait_eq`, for `value` or more.
  __device__ void wait_ge(int value) {
    while (is_leader_ && load_acquire<Scope::gpu>(lock_) < value) {
    }
    named_barrier<Id>(Threads);
  }

  /// Sets the lock to `value`, and publishes the team's earlier writes. Every thread of the team must call it.
  __device__ void arrive_set(int value) {
    named_barrier<Id>(Threads);
    if (is_leader_) store_release<Scope::gpu>(lock_, value);
  }

 private:
  int* lock_;
  bool is_leader_;
};

}  // namespace gpu
