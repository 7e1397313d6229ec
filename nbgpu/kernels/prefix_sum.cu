// One pass: each block sums a tile, tells later blocks the total, and learns the total of all earlier tiles.
//
// Where all the blocks run at once, they simply meet as a grid. Otherwise totals form a tree with 32 children to a
// node. What precedes a tile is its earlier siblings, its parent's earlier siblings, and so on: one warp fetches each
// level. No block waits on a long chain, and the additions have a fixed order, so the bits are the same on every run.
#include <cooperative_groups.h>

#include "common.cuh"

// Each word holds a flag beside 32 bits of a total, so that no fence is needed.
using Word = unsigned long long;

template <typename Total>
__device__ void publish(Word* node, Total total) {
  unsigned parts[sizeof(Total) / 4];
  memcpy(parts, &total, sizeof(Total));
  for (unsigned part : parts) gpu::store_volatile(node++, Word(1) << 32 | part);
}

template <typename Total>
__device__ Total await(const Word* node) {
  unsigned parts[sizeof(Total) / 4];
  for (unsigned& part : parts) {
    Word word;
    while ((word = gpu::load_volatile(node)) == 0) {}
    part = unsigned(word), node++;
  }
  Total total;
  memcpy(&total, parts, sizeof(Total));
  return total;
}

// Returns this thread's share of all that precedes `tile`. The last tile under a node also publishes that node.
template <typename Total>
__device__ Total look_back(Word* tree, unsigned tile) {
  constexpr int words = sizeof(Total) / 4;
  unsigned node = tile, level_size = gridDim.x;
  bool is_last = true;
  for (int level = 0; level < gpu::warp_id(); level++) {
    is_last &= node % 32 == 31;
    tree += 1LL * level_size * words, level_size /= 32, node /= 32;
  }
  is_last &= node % 32 == 31;
  bool is_earlier = gpu::lane_id() < node % 32;
  Total sibling = is_earlier || is_last ? await<Total>(tree + 1LL * (node / 32 * 32 + gpu::lane_id()) * words) : 0;
  if (is_last) {
    Total total = gpu::warp::sum(sibling);
    if (gpu::lane_id() == 0) publish(tree + 1LL * (level_size + node / 32) * words, total);
  }
  return is_earlier ? sibling : 0;
}

// A grid that `IsResident` is one block, or is cooperative and has `scratch` for each block's total.
// For any other, `scratch` is cleared: a ticket counter, and then the tree.
template <typename T, typename Total, typename Out, int Threads, int Items, bool IsResident>
__global__ void __launch_bounds__(Threads, 3)
    prefix_sum(const T* x, Out* out, Word* scratch, long long count, int tiles_ahead) {
  constexpr auto once = gpu::CacheOperation::streaming;
  constexpr int width = widest<Out>, rows = Items / width, row_size = gpu::warp_size * width;
  wait_for_previous_kernel();
  // With tickets, every tile that a block waits for is already running.
  unsigned tile = blockIdx.x;
  if (!IsResident) tile = gpu::block::broadcast(threadIdx.x == 0 ? unsigned(atomicAdd(scratch, 1)) : 0);
  long long start = 1LL * tile * Threads * Items;
  long long warp_start = start + gpu::warp_id() * rows * row_size, first = warp_start + gpu::lane_id() * width;
  bool is_whole = warp_start + rows * row_size <= count;

  Packed<T, width> held[rows];
  load_tile<once>(held, x, count, first, row_size, is_whole);
  Total warp_total = gpu::warp::sum(total_of<Total>(held));
  Total before = gpu::block::exclusive_prefix_sum(gpu::lane_id() == 31 ? warp_total : 0);
  Total earlier = 0;  // This thread's share of the earlier tiles.
  if constexpr (!IsResident) {
    if (threadIdx.x == Threads - 1) publish(scratch + 1 + 1LL * tile * (sizeof(Total) / 4), before + warp_total);
    // While this block waits for earlier ones, memory can be fetching a later one's tile.
    long long later = start + 1LL * tiles_ahead * Threads * Items;
    if (tiles_ahead && later + Threads * Items <= count) {
      constexpr int line = 128 / sizeof(T);
      for (int i = threadIdx.x * line; i < Threads * Items; i += Threads * line) gpu::prefetch(x + later + i);
    }
    earlier = look_back<Total>(scratch + 1, tile);
  } else if (gridDim.x > 1) {
    auto* totals = reinterpret_cast<Total*>(scratch);
    if (threadIdx.x == Threads - 1) totals[tile] = before + warp_total;
    cooperative_groups::this_grid().sync();
    for (int other = threadIdx.x; other < tile; other += Threads) earlier += totals[other];
  }
  before += gpu::block::sum(earlier);

  auto results = gpu::make_buffer_resource(out, count);
#pragma unroll
  for (int i = 0; i < rows; i++) {
    auto elements = held[i].unpack();
    Total sums[width], running = 0;
    // Adding zero makes the assembler widen the elements again. Those that it widened above would not fit in registers.
#pragma unroll
    for (int j = 0; j < width; j++) sums[j] = running += Total(elements[j] + T(0.0f));
    before += gpu::warp::exclusive_prefix_sum(running);
    gpu::Vector<Out, width> vector;
#pragma unroll
    for (int j = 0; j < width; j++) vector[j] = Out(before + sums[j]);
    if (is_whole) gpu::store<width, once>(out + first + i * row_size, vector);
    else gpu::buffer_store<width>(results, first + i * row_size, vector);
    before = gpu::warp::shuffle_idx(before + running, 31);
  }
}
