/// What a kernel with specialized warps needs: a ring of stages between a producer and its consumers, the sharing out
/// of registers, and turns at the tensor cores.
///
///     // Launch: grid_dim=1, block_dim=64
///     #include <nbgpu/pipeline.cuh>
///     __global__ void example() {
///       __shared__ gpu::Pipeline<2> pipeline;
///       __shared__ int stages[2];
///       if (threadIdx.x == 0) pipeline.init(32);
///       gpu::barrier();
///       gpu::Ring<2> ring;
///       for (int step = 0; step < 5; step++, ring.advance()) {
///         if (threadIdx.x == 0) {
///           gpu::Mbarrier& full = pipeline.acquire(ring);
///           stages[ring.slot] = step;
///           full.arrive();
///         } else if (gpu::warp_id() == 1) {
///           pipeline.wait(ring);
///           assert(stages[ring.slot] == step);
///           pipeline.release(ring);
///         }
///       }
///     }
#pragma once

#include <nbgpu/id.cuh>
#include <nbgpu/mbarrier.cuh>
#include <nbgpu/sync.cuh>

namespace gpu {

/// A place in a ring of `Stages` buffers. Each thread keeps its own.
template <int Stages>
struct Ring {
  /// The buffer's number, and whether the ring has been gone round an odd number of times.
  int slot = 0, lap = 0;

  /// Moves on to the next buffer.
  __device__ void advance() {
    if (++slot == Stages) slot = 0, lap ^= 1;
  }
};

/// The barriers of a ring of stages: for each, one that says that it is full and one that it is empty.
/// Declare it `__shared__`, beside the stages. It needs sm_80.
template <int Stages>
class Pipeline {
 public:
  /// Makes every stage empty. Each use of a stage will take one arrival to fill it and `consumers` calls of `release`.
  /// One thread calls it, and a barrier must follow, as for `Mbarrier::init`.
  __device__ void init(int consumers) {
    for (int slot = 0; slot < Stages; slot++) {
      full_[slot].template init<Pipeline>(1);
      empty_[slot].template init<Pipeline>(consumers);
    }
  }

  /// Waits until the stage is empty, and returns the barrier to arrive at once it is full. The producer calls it.
  /// With `Scope::cluster`, it then sees what consumers in other blocks wrote before they released the stage.
  template <Scope From = Scope::block>
  __device__ Mbarrier& acquire(Ring<Stages> ring) {
    // A new mbarrier counts as past the phase before its first, so the first lap does not wait.
    empty_[ring.slot].template wait<From>(ring.lap ^ 1);
    return full_[ring.slot];
  }

  /// Waits until the stage is empty, and arrives: it is full once bulk copies have brought `size_bytes`. It needs
  /// sm_90.
  __device__ Mbarrier& acquire(Ring<Stages> ring, int size_bytes) {
    auto& full = acquire(ring);
    full.template arrive_expect_tx<Pipeline>(size_bytes);
    return full;
  }

  /// Waits until the stage is full. Each thread that will read it calls this. `From` is as for `Mbarrier::wait`.
  template <Scope From = Scope::block>
  __device__ void wait(Ring<Stages> ring) { full_[ring.slot].template wait<From>(ring.lap); }

  /// Says that one consumer has finished with the stage.
  __device__ void release(Ring<Stages> ring) { empty_[ring.slot].template arrive<Pipeline>(); }

  /// Tells block `rank` of the cluster, whose producer fills this block's stage too, that one consumer has finished.
  /// `To` is as for `Mbarrier::arrive_remote`. It needs sm_90.
  template <Scope To = Scope::block>
  __device__ void release(Ring<Stages> ring, int rank) { empty_[ring.slot].template arrive_remote<To>(rank); }

  /// Waits until every stage is empty. Where other blocks release them, the producer calls it before its block ends.
  __device__ void drain(Ring<Stages> ring) {
    for (int i = 0; i < Stages; i++, ring.advance()) acquire(ring);
  }

  /// Returns the barrier that `release` arrives at, for a unit that arrives by itself, as with `tcgen05::commit`.
  __device__ Mbarrier& empty(Ring<Stages> ring) { return empty_[ring.slot]; }

 private:
  Mbarrier full_[Stages], empty_[Stages];
};

/// Gives up registers, in a block of one producer warpgroup and one to four `Consumers`. The whole warpgroup must call
/// it, and the kernel needs `__launch_bounds__(threads, 1)`. It needs what `warpgroup_reg_dealloc` needs.
template <int Consumers>
__device__ __forceinline__ void become_producer() {
  static_assert(Consumers >= 1 && Consumers <= 4, "a producer warpgroup serves one to four consumer warpgroups");
  if constexpr (Consumers > 1)
    warpgroup_reg_dealloc<Consumers == 2 ? 40 : 32>();  // A lone consumer has all it can use.
}

/// Takes a share of the registers that `become_producer` gives up. Each consumer warpgroup must call it.
template <int Consumers>
__device__ __forceinline__ void become_consumer() {
  if constexpr (Consumers > 1) warpgroup_reg_alloc<Consumers == 2 ? 232 : Consumers == 3 ? 160 : 112>();
}

/// Makes a block's first `Groups` warpgroups take turns, so that one uses the tensor cores while the others do other
/// work. Each of their threads declares one, and all take equally many turns. It uses named barriers 1 to `Groups`.
template <int Groups>
class Turns {
 public:
  /// `group` is the caller's warpgroup. Warpgroup 0 goes first.
  __device__ explicit Turns(int group) : group_(group) {
    if (group == Groups - 1) pass();
  }

  __device__ ~Turns() {
    if (group_ == 0) wait();  // The last turn that was passed on.
  }

  /// Waits for this warpgroup's turn.
  __device__ void wait() {
    if constexpr (Groups > 1) named_barrier(1 + group_, 2 * warpgroup_size);
  }

  /// Ends this warpgroup's turn, and lets the next one go.
  __device__ void pass() {
    if constexpr (Groups > 1) named_barrier_arrive(group_ == Groups - 1 ? 1 : 2 + group_, 2 * warpgroup_size);
  }

 private:
  int group_;
};

}  // namespace gpu
