// A block passes one square tile through shared memory, so that it both reads and writes along rows.
#include "tiles.cuh"

// `T` only gives the size of an element. `Width` divides `rows` and `columns`.
template <typename T, int Side, int Width, int Threads>
__global__ void __launch_bounds__(Threads) transpose(const void* from, void* to, long long rows, long long columns) {
  constexpr int across = Side / Width, step = Threads / across, count = Side / step;
  __shared__ T tile[Side][Side + 1];  // The padding spreads a column over the banks.
  // Blocks that run together go down the input, and so along the output: memory minds scattered writes the most.
  unsigned tiles_down = (rows + Side - 1) / Side;
  long long top = 1LL * (blockIdx.x % tiles_down) * Side, left = 1LL * (blockIdx.x / tiles_down) * Side;
  int height = min(rows - top, 1LL * Side), breadth = min(columns - left, 1LL * Side);
  int x = threadIdx.x % across * Width, y = threadIdx.x / across;

  const T* source = static_cast<const T*>(from) + (top + y) * columns + left + x;
  gpu::Vector<T, Width> vectors[count] = {};
#pragma unroll
  for (int i = 0; i < count; i++) {
    if (y + i * step < height && x < breadth) vectors[i] = gpu::load<Width>(source + i * step * columns);
  }
#pragma unroll
  for (int i = 0; i < count; i++) {
#pragma unroll
    for (int j = 0; j < Width; j++) tile[y + i * step][x + j] = vectors[i][j];
  }
  gpu::barrier();

  T* destination = static_cast<T*>(to) + (left + y) * rows + top + x;
#pragma unroll
  for (int i = 0; i < count; i++) {
#pragma unroll
    for (int j = 0; j < Width; j++) vectors[i][j] = tile[x + j][y + i * step];
    if (y + i * step < breadth && x < height) gpu::store<Width>(destination + i * step * rows, vectors[i]);
  }
}
