// What the two attention kernels share: the sharing out of the work, the mask, and the online softmax.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <nbgpu/scheduler.cuh>

#include "common.cuh"

struct Problem {
  int batches, heads, queries, keys;
  int group;   // How many heads of queries use each head of keys.
  int slices;  // Where tiles are too few to fill the GPU, this many blocks share each one's keys.
  int band;    // How many heads' keys and values fit in L2 together.

  __device__ int tiles(int rows) const { return batches * heads * slices * ceiling(queries, rows); }
};

// One tile of queries, and the steps that take it through its tiles of keys.
struct Work {
  int batch, head, slice, first_query;
  gpu::Steps steps;
};

// The last queries come first: under a causal mask they have the most keys, and short tiles then fill the gaps.
template <int Rows, int Keys, bool IsCausal>
__device__ Work place_work(int tile, const Problem& p) {
  int down = p.batches * p.heads * p.slices, across = ceiling(p.queries, Rows);
  auto [row, column] = gpu::banded_tile(down * across - 1 - tile, down, across, p.band);
  unsigned slice = unsigned(row) % p.slices, head = unsigned(row) / p.slices;
  int keys = IsCausal ? min(p.keys, (column + 1) * Rows) : p.keys;
  return {int(head / p.heads), int(head % p.heads), int(slice), column * Rows,
          gpu::share_of_steps(ceiling(keys, Keys), slice, p.slices)};
}

// A warp's 16 rows of a product lie alike after `mma` and `wgmma`. Four lanes share a row, and each has two rows.
__device__ constexpr int which_row(int index) { return index / 2 % 2; }
__device__ inline int row_of(int which) { return gpu::lane_id() / 4 + 8 * which; }
__device__ inline int column_of(int index, int lane = gpu::lane_id()) {
  return index / 4 * 8 + index % 2 + lane % 4 * 2;
}

// Hides the keys that do not exist, and with `IsCausal` those that come after the query.
template <bool IsCausal, int Count>
__device__ __forceinline__ void mask(float (&scores)[Count], int first_query, int first_key, int keys) {
  if (first_key + 2 * Count <= (IsCausal ? min(keys, first_query + 1) : keys)) return;
  auto end = [&](int row) { return (IsCausal ? min(keys, first_query + row_of(row) + 1) : keys) - first_key; };
  int ends[] = {end(0) - column_of(0), end(1) - column_of(0)};
#pragma unroll
  for (int i = 0; i < Count; i++) scores[i] = column_of(i, 0) < ends[which_row(i)] ? scores[i] : -INFINITY;
}

// A row whose scores are all minus infinity has no weight. It gives zeros, as in PyTorch, and so spoils no other slice.
__device__ inline float inverse_of_total(float total) { return total == 0 ? 0 : __fdividef(1, total); }

// The softmax of a warp's 16 rows, a tile of scores at a time. `scale` includes log2(e), so that the powers are of two.
class OnlineSoftmax {
 public:
  // Turns scores into weights. The peak need only be near the largest score, so it moves only when one would get a
  // weight above 2^8. That is rare after the first tile, and saves correcting the sums.
  template <int Count>
  __device__ __forceinline__ void weigh(float (&scores)[Count], float scale) {
    float top[2] = {peak_[0], peak_[1]};
#pragma unroll
    for (int i = 0; i < Count; i++) top[which_row(i)] = fmaxf(top[which_row(i)], scores[i]);
    // `score * scale - peak * scale` is one instruction, but loses the difference where both are huge.
    auto is_huge = [&](int row) { return fabsf(top[row] * scale) > 1024; };
    auto is_high = [&](int row) { return (top[row] - peak_[row]) * scale > 8; };
    float shift[2] = {peak_[0] * scale, peak_[1] * scale};
    has_moved_ = gpu::warp::vote(is_high(0) | is_high(1) | is_huge(0) | is_huge(1));
    if (has_moved_) {
#pragma unroll
      for (int row = 0; row < 2; row++) {
        top[row] = fmaxf(top[row], __shfl_xor_sync(~0u, top[row], 1));
        top[row] = fmaxf(top[row], __shfl_xor_sync(~0u, top[row], 2));
        correction_[row] = gpu::fast_exp2((peak_[row] - top[row]) * scale);
        total_[row] *= correction_[row], peak_[row] = top[row], shift[row] = top[row] * scale;
      }
      if (gpu::warp::vote(is_huge(0) | is_huge(1))) {
#pragma unroll
        for (int i = 0; i < Count; i++) scores[i] -= peak_[which_row(i)];
        shift[0] = shift[1] = 0;
      }
    }
#pragma unroll
    for (int i = 0; i < Count; i++) {
      scores[i] = gpu::fast_exp2(scores[i] * scale - shift[which_row(i)]);
      total_[which_row(i)] += scores[i];
    }
  }

  // Makes the weighted sums of the earlier tiles relative to the latest peak.
  template <int Count>
  __device__ __forceinline__ void correct(float (&sums)[Count]) const {
    if (!has_moved_) return;
#pragma unroll
    for (int i = 0; i < Count; i++) sums[i] *= correction_[which_row(i)];
  }

  // Divides the weighted sums by the total of the weights.
  template <int Count>
  __device__ __forceinline__ void finish(float (&sums)[Count]) {
#pragma unroll
    for (float& total : total_) total += __shfl_xor_sync(~0u, total, 1), total += __shfl_xor_sync(~0u, total, 2);
    float inverse[2] = {inverse_of_total(total_[0]), inverse_of_total(total_[1])};
#pragma unroll
    for (int i = 0; i < Count; i++) sums[i] *= inverse[which_row(i)];
  }

  // Writes a warp's finished rows from `first_query` on. A slice's rows are floats, and end with their peak and total.
  template <typename Out, int Count>
  __device__ __forceinline__ void write(Out* out, const float (&sums)[Count], int first_query, const Work& work,
                                        const Problem& p) const {
    constexpr bool is_slice = sizeof(Out) == 4;
#pragma unroll
    for (int row = 0; row < 2; row++) {
      int query = first_query + row_of(row);
      if (query >= p.queries) continue;
      long long number = ((1LL * work.batch * p.heads + work.head) * p.queries + query) * p.slices + work.slice;
      Out* start = out + number * (2 * Count + 4 * is_slice);
#pragma unroll
      for (int i = 2 * row; i < Count; i += 4) gpu::store<2>(start + column_of(i), {Out(sums[i]), Out(sums[i + 1])});
      if constexpr (is_slice) {
        if (column_of(0) == 0) gpu::store<2>(start + 2 * Count, {peak_[row], total_[row]});
      }
    }
  }

 private:
  static constexpr float lowest = -0x1.fffffep127f;  // Minus infinity would give NaN for a row with no score yet.
  float peak_[2] = {lowest, lowest}, total_[2] = {}, correction_[2] = {};
  bool has_moved_ = false;
};
