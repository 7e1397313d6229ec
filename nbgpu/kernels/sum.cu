// Each block adds every gridDim.x-th tile. A few blocks then add their totals as a cluster. More must meet as a grid,
// and the first adds them. Nothing depends on which block runs first, so the bits are the same on every run.
#include <cooperative_groups.h>

#include <nbgpu/cluster.cuh>

#include "common.cuh"

// With `totals`, which has room for each block's, the launch is cooperative and has at most `Threads` blocks.
template <typename T, typename Total, typename Out, int Threads, int Loads, bool IsClustered>
__global__ void __launch_bounds__(Threads) sum(const T* x, Out* out, Total* totals, long long count) {
  constexpr int width = widest<T>, tile = Threads * Loads * width, warp_tile = gpu::warp_size * Loads * width;
  wait_for_previous_kernel();
  Total total = 0;
  for (long long start = 1LL * blockIdx.x * tile + gpu::warp_id() * warp_tile; start < count;
       start += 1LL * gridDim.x * tile) {
    Packed<T, width> held[Loads];
    load_tile(held, x, count, start + gpu::lane_id() * width, gpu::warp_size * width, start + warp_tile <= count);
    total += total_of<Total>(held);
  }
  if constexpr (IsClustered) total = gpu::cluster::sum(total);
  else total = gpu::block::sum(total);
  if (totals) {
    if (threadIdx.x == 0) totals[blockIdx.x] = total;
    cooperative_groups::this_grid().sync();
    if (blockIdx.x > 0) return;
    total = gpu::block::sum(threadIdx.x < gridDim.x ? totals[threadIdx.x] : 0);
  }
  if (gpu::global_idx().x == 0) *out = Out(total);
}
