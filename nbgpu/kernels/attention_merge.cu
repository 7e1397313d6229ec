// Joins what the slices of the keys gave for each query, always in the same order. A warp takes up to `Loads` slices of
// one row, and asks for them all at once. Where there are more, the row `IsShared` among the warps of a block.
#include "attention.cuh"

template <typename T, int Width, int Loads, bool IsShared>
__global__ void __launch_bounds__(1024) attention_merge(const float* parts, T* out, float scale, int rows, int slices) {
  constexpr int pitch = Width + 4, count = Width / gpu::warp_size;  // A row ends with its peak and its total.
  long long row = IsShared ? blockIdx.x : gpu::global_idx().x / gpu::warp_size;
  int warp = IsShared ? threadIdx.x / gpu::warp_size : 0, lane = gpu::lane_id();
  if (row >= rows) return;
  parts += (row * slices + warp * Loads) * pitch;

  wait_for_previous_kernel();
  gpu::Vector<float, 2> summaries[Loads];
  gpu::Vector<float, count> values[Loads];
#pragma unroll
  for (int i = 0; i < Loads; i++) {
    const float* part = parts + min(i, slices - 1 - warp * Loads) * pitch;  // Repeats of the last one get no weight.
    summaries[i] = gpu::load<2>(part + Width), values[i] = gpu::load<count>(part + lane * count);
  }
  float peak = -INFINITY;
#pragma unroll
  for (auto summary : summaries) peak = fmaxf(peak, summary[0]);
  if constexpr (IsShared) peak = gpu::block::max(peak);

  float sums[count + 1] = {};  // The last is the total of the weights.
#pragma unroll
  for (int i = 0; i < Loads; i++) {
    if (warp * Loads + i >= slices) continue;
    float weight = summaries[i][1] * gpu::fast_exp2((summaries[i][0] - peak) * scale);
#pragma unroll
    for (int j = 0; j <= count; j++) sums[j] += j < count ? weight * values[i][j] : weight;
  }
  if constexpr (IsShared) {
    __shared__ float by_warp[32][count + 1][gpu::warp_size];
#pragma unroll
    for (int j = 0; j <= count; j++) by_warp[warp][j][lane] = sums[j];
    gpu::barrier();
    if (warp > 0) return;
    for (int other = 1; other < blockDim.x / gpu::warp_size; other++) {
#pragma unroll
      for (int j = 0; j <= count; j++) sums[j] += by_warp[other][j][lane];
    }
  }
  gpu::Vector<T, count> result;
#pragma unroll
  for (int j = 0; j < count; j++) result[j] = T(sums[j] * inverse_of_total(sums[count]));
  gpu::store<count>(out + row * Width + lane * count, result);
}
