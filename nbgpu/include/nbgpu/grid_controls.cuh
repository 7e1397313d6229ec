/// Lets a kernel start while the one before it in the stream is still running. It needs sm_90.
///
/// Launch the later kernel with `dependent=True`. Without that the two run one after the other, and these do nothing.
///
///     // Launch: grid_dim=2, block_dim=32, dependent=True
///     #include <nbgpu/grid_controls.cuh>
///     __device__ int values[64];
///     __global__ void example() {
///       int index = gpu::global_idx().x;  // This much may overlap the previous kernel.
///       gpu::DependentLaunch scope;
///       int before = values[index]++;
///       assert(values[index] == before + 1);
///     }
#pragma once

#include <nbgpu/detail/common.cuh>

namespace gpu {

/// Lets the next kernel start, once every block of this one has called it or ended. It publishes no writes.
/// Every thread of the block should call it; a second call does nothing.
template <typename... Delay>
__device__ void launch_dependent_grids() {
  static_assert(detail::is_at_least<90, Delay...>, "gpu::launch_dependent_grids needs sm_90 or newer");
  asm volatile("griddepcontrol.launch_dependents;" : : : "memory");
}

/// Waits until the previous kernel has ended, and then sees all that it wrote.
/// Each thread must call it before it touches memory that the previous kernel uses.
template <typename... Delay>
__device__ void wait_on_dependent_grids() {
  static_assert(detail::is_at_least<90, Delay...>, "gpu::wait_on_dependent_grids needs sm_90 or newer");
  asm volatile("griddepcontrol.wait;" : : : "memory");
}

/// Waits for the previous kernel where it is declared, and lets the next one start where its scope ends.
/// Every thread declares one.
class DependentLaunch {
 public:
  template <typename... Delay>
  __device__ DependentLaunch() {
    static_assert(detail::is_at_least<90, Delay...>, "gpu::DependentLaunch needs sm_90 or newer");
    if constexpr (detail::is_at_least<90, Delay...>) wait_on_dependent_grids<Delay...>();
  }

  // A destructor cannot be a template, so calling launch_dependent_grids would refuse old targets even when unused.
  __device__ ~DependentLaunch() { asm volatile("griddepcontrol.launch_dependents;" : : : "memory"); }

  DependentLaunch(const DependentLaunch&) = delete;
  DependentLaunch& operator=(const DependentLaunch&) = delete;
};

}  // namespace gpu
