// Each block adds every gridDim.x-th tile, and writes one total. A second launch, of one block, adds those.
// Nothing depends on which block runs first, so the bits are the same on every run.
#include "tiles.cuh"

template <typename T, typename Total, typename Out, int Threads, int Loads>
__global__ void __launch_bounds__(Threads) sum(const T* x, Out* totals, long long count) {
  constexpr int width = widest<T>, tile = Threads * Loads * width;
  Total total = 0;
  for (long long start = 1LL * blockIdx.x * tile; start < count; start += 1LL * gridDim.x * tile) {
    gpu::Vector<T, width> vectors[Loads];
    load_tile(vectors, x, count, start + threadIdx.x * width, Threads * width, start + tile <= count);
    Total part = 0;  // Short sums of like size round less than one long one.
#pragma unroll
    for (int i = 0; i < Loads; i++) {
#pragma unroll
      for (int j = 0; j < width; j++) part += Total(vectors[i][j]);
    }
    total += part;
  }
  total = gpu::block::sum(total);
  if (threadIdx.x == 0) totals[blockIdx.x] = Out(total);
}
