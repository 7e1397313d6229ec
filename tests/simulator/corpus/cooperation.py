"""Kernels whose threads work together within a warp or a block."""

import numpy as np

from tests.simulator.corpus.case import case, equal, numbers, zeros


@case("""
__global__ void reverse(int* values) {
  extern __shared__ int staged[];
  int i = threadIdx.x, base = blockIdx.x * blockDim.x;
  staged[i] = values[base + i];
  __syncthreads();
  values[base + i] = staged[blockDim.x - 1 - i];
}""")
def reverse(kernel):
    values = np.arange(300, dtype="i4").reshape(3, 100)
    kernel(values, grid_dim=3, block_dim=100, shared_mem_bytes=400)
    equal(values, np.arange(300).reshape(3, 100)[:, ::-1])


@case("""
__global__ void tree_sum(const float* x, float* sums, int n) {
  __shared__ float partial[128];
  int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
  partial[t] = i < n ? x[i] : 0;
  __syncthreads();
  for (int half = blockDim.x / 2; half > 0; half /= 2) {
    if (t < half) partial[t] += partial[t + half];
    __syncthreads();  // Each level.
  }
  if (t == 0) sums[blockIdx.x] = partial[0];
}""")
def tree_sum(kernel):
    x, sums = numbers(1000, "f4"), zeros(8, "f4")
    kernel(x, sums, x.size, grid_dim=8, block_dim=128)
    equal(sums, np.add.reduceat(x, range(0, 1000, 128)))


@case("""
__global__ void tiled_matmul(const float* a, const float* b, float* c, int n) {
  __shared__ float left[16][16], right[16][16];
  int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 16 + y, column = blockIdx.x * 16 + x;
  float sum = 0;
  for (int start = 0; start < n; start += 16) {
    left[y][x] = row < n && start + x < n ? a[row * n + start + x] : 0;
    right[y][x] = start + y < n && column < n ? b[(start + y) * n + column] : 0;
    __syncthreads();  // Filled.
    for (int k = 0; k < 16; k++) sum += left[y][k] * right[k][x];
    __syncthreads();  // Used.
  }
  if (row < n && column < n) c[row * n + column] = sum;
}""")
def tiled_matmul(kernel):
    a, b, c = numbers((41, 41), "f4"), numbers((41, 41), "f4", seed=1), zeros((41, 41), "f4")
    kernel(a, b, c, 41, grid_dim=(3, 3), block_dim=(16, 16))
    equal(c, a @ b)


@case("""
__global__ void transpose(const short* in, short* out, int n) {
  __shared__ short tile[32][33];
  int x = threadIdx.x, across = blockIdx.x * 32, down = blockIdx.y * 32;
  for (int y = threadIdx.y; y < 32; y += blockDim.y) tile[y][x] = in[(down + y) * n + across + x];
  __syncthreads();
  for (int y = threadIdx.y; y < 32; y += blockDim.y) out[(across + y) * n + down + x] = tile[x][y];
}""")
def transpose(kernel):
    values, out = numbers((64, 64), "i2", high=9999), zeros((64, 64), "i2")
    kernel(values, out, 64, grid_dim=(2, 2), block_dim=(32, 8))
    equal(out, values.T)


@case("""
__global__ void stencil(const int* padded, int* out) {
  __shared__ int tile[64 + 4], weights[5];
  int t = threadIdx.x, i = blockIdx.x * 64 + t;
  tile[t] = padded[i];
  if (t < 4) tile[t + 64] = padded[i + 64];
  if (t < 5) weights[t] = t + 1;
  __syncthreads();
  int sum = 0;
  for (int k = 0; k < 5; k++) sum += weights[k] * tile[t + k];
  out[i] = sum;
}""")
def stencil(kernel):
    padded, out = numbers(132), zeros(128)
    kernel(padded, out, grid_dim=2, block_dim=64)
    equal(out, np.correlate(padded, [1, 2, 3, 4, 5]))


@case("""
__global__ void scan(int* values) {
  __shared__ int sums[128];
  int t = threadIdx.x;
  sums[t] = values[t];
  for (int distance = 1; distance < blockDim.x; distance *= 2) {
    __syncthreads();
    int before = t >= distance ? sums[t - distance] : 0;
    __syncthreads();  // All have read.
    sums[t] += before;
  }
  values[t] = sums[t];
}""")
def scan(kernel):
    values = numbers(128)
    expected = values.cumsum()
    kernel(values, grid_dim=1, block_dim=128)
    equal(values, expected)


@case("""
__global__ void bitonic_sort(float* keys) {
  int i = threadIdx.x;
  for (int size = 2; size <= blockDim.x; size *= 2)
    for (int step = size / 2; step > 0; step /= 2) {
      int other = i ^ step;
      if (other > i && (keys[i] > keys[other]) == !(i & size)) std::swap(keys[i], keys[other]);
      __syncthreads();
    }
}""")
def bitonic_sort(kernel):
    keys = numbers(128, "f4", high=1000)
    expected = np.sort(keys)
    kernel(keys, grid_dim=1, block_dim=128)
    equal(keys, expected)


@case("""
__global__ void histogram(const unsigned char* data, int n, unsigned* bins) {
  __shared__ unsigned own[16];
  if (threadIdx.x < 16) own[threadIdx.x] = 0;
  __syncthreads();  // Cleared.
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
    atomicAdd(&own[data[i] / 16], 1);
  __syncthreads();  // Counted.
  if (threadIdx.x < 16) atomicAdd(&bins[threadIdx.x], own[threadIdx.x]);
}""")
def histogram(kernel):
    data, bins = numbers(3000, "u1", high=256), zeros(16, "u4")
    kernel(data, data.size, bins, grid_dim=4, block_dim=96)
    equal(bins, np.bincount(data // 16))


@case("""
__global__ void shuffle_sum(const long long* x, unsigned long long* total, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  long long value = i < n ? x[i] : 0;
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_down_sync(0xffffffff, value, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(total, value);
}""")
def shuffle_sum(kernel):
    x, total = numbers(333, "i8", high=2**40), zeros(1, "u8")
    kernel(x, total, x.size, grid_dim=6, block_dim=64)
    equal(total, x.sum())


@case("""
__global__ void two_level_max(const float* x, float* out) {
  __shared__ float maxima[32];
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  float value = x[blockIdx.x * blockDim.x + threadIdx.x];
  for (int mask = 16; mask; mask /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, mask));
  if (lane == 0) maxima[warp] = value;
  __syncthreads();
  if (warp > 0) return;
  value = lane < blockDim.x / 32 ? maxima[lane] : -INFINITY;
  for (int mask = 16; mask; mask /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, mask));
  if (lane == 0) out[blockIdx.x] = value;
}""")
def two_level_max(kernel):
    x, out = numbers((3, 160), "f4", low=-9999, high=0), zeros(3, "f4")
    kernel(x, out, grid_dim=3, block_dim=160)
    equal(out, x.max(1))


@case("""
__global__ void warp_tree(const int* x, int* out) {
  __shared__ int sums[64];
  int t = threadIdx.x;
  sums[t] = x[t];
  for (int half = 16; half > 0; half /= 2) {
    __syncwarp();
    if (t % 32 < half) sums[t] += sums[t + half];
  }
  if (t % 32 == 0) out[t / 32] = sums[t];
}""")
def warp_tree(kernel):
    x, out = numbers((2, 32)), zeros(2)
    kernel(x, out, grid_dim=1, block_dim=64)
    equal(out, x.sum(1))


@case("""
__device__ void finish(volatile int* sums, int t) {
  for (int half = 32; half > 0; half /= 2) sums[t] += sums[t + half];
}
__global__ void volatile_tail(const int* x, int* out) {
  __shared__ int sums[64];
  sums[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  if (threadIdx.x < 32) finish(sums, threadIdx.x);
  if (threadIdx.x == 0) *out = sums[0];
}""")
def volatile_tail(kernel):
    x, out = numbers(64), zeros(1)
    kernel(x, out, grid_dim=1, block_dim=64)
    equal(out, x.sum())


@case("""
__global__ void compact(const int* x, int n, int* kept, int* count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x, lane = threadIdx.x % 32;
  bool keep = i < n && x[i] > 5;
  unsigned keepers = __ballot_sync(~0u, keep);
  if (keep) {
    int leader = __ffs(keepers) - 1, start;
    if (lane == leader) start = atomicAdd(count, __popc(keepers));
    start = __shfl_sync(keepers, start, leader);
    kept[start + __popc(keepers & ((1u << lane) - 1))] = x[i];
  }
}""")
def compact(kernel):
    x, kept, count = numbers(500), zeros(500), zeros(1)
    kernel(x, x.size, kept, count, grid_dim=4, block_dim=128)
    equal(np.sort(kept[: count[0]]), np.sort(x[x > 5]))


@case("""
__global__ void votes(const int* x, int* out) {
  int i = threadIdx.x, value = x[i], agree;
  unsigned half = i < 16 ? 0xffff : 0xffff0000;
  out[i] = __popc(__match_any_sync(~0u, value));
  out[32 + i] = __any_sync(half, value == 9) + 2 * __all_sync(half, value > 0);
  out[64 + i] = __match_all_sync(half, i / 16, &agree) == half && agree;
  out[96 + i] = __shfl_up_sync(~0u, value, 3, 8);
  out[128 + i] = __syncthreads_count(value > 4) + 100 * __syncthreads_or(value == 9) + 1000 * __syncthreads_and(value);
}""")
def votes(kernel):
    x, out, i = numbers(32), zeros((5, 32)), np.arange(32)
    kernel(x, out, grid_dim=1, block_dim=32)
    halves = x.reshape(2, 16)
    equal(out[0], np.bincount(x)[x])
    equal(out[1], np.repeat((halves == 9).any(1) + 2 * (halves > 0).all(1), 16))
    equal(out[2], 1)
    equal(out[3], x[np.where(i % 8 < 3, i, i - 3)])
    equal(out[4], (x > 4).sum() + 100 * (x == 9).any() + 1000 * x.all())


@case("""
__global__ void meet_from_two_lines(int* out, int* other) {
  __shared__ int box[64];
  int i = threadIdx.x;
  if (i % 2) {
    box[i] = __shfl_xor_sync(~0u, 10 * i, 1);
    __syncwarp();
    out[i] = box[i - 1];
  } else {
    other[i] = box[i] = -__shfl_xor_sync(~0u, i, 1);
    __syncwarp();
    out[i] = box[i + 1] + 1000;
  }
}""")
def meet_from_two_lines(kernel):
    out, i = zeros(64), np.arange(64)
    kernel(out, zeros(64), grid_dim=1, block_dim=64)
    equal(out, np.where(i % 2, -10 * i, i + 1000))


@case("""
__global__ void early_exit(int* values, int n) {
  __shared__ int staged[96];
  int i = threadIdx.x;
  if (i >= n) return;
  staged[i] = values[i];
  __syncthreads();
  values[i] = staged[n - 1 - i] + __shfl_sync(~0u, i, 0);
}""")
def early_exit(kernel):
    values = np.arange(50, dtype="i4")
    kernel(values, 50, grid_dim=1, block_dim=96)
    equal(values, np.arange(50)[::-1] + np.arange(50) // 32 * 32)


@case("""
__global__ void softmax(float* rows, int n) {
  __shared__ float largest, total;
  float* row = rows + blockIdx.x * n;
  if (threadIdx.x == 0) {
    largest = row[0];
    for (int i = 1; i < n; i++) largest = fmaxf(largest, row[i]);
    total = 0;
  }
  __syncthreads();  // Published.
  float value = threadIdx.x < n ? expf(row[threadIdx.x] - largest) : 0;
  atomicAdd(&total, value);
  __syncthreads();  // Summed.
  if (threadIdx.x < n) row[threadIdx.x] = value / total;
}""")
def softmax(kernel):
    rows = numbers((5, 50), "f4")
    expected = np.exp(rows) / np.exp(rows).sum(1, keepdims=True)
    kernel(rows, 50, grid_dim=5, block_dim=64)
    np.testing.assert_allclose(rows, expected, rtol=1e-5)


@case("""
__global__ void speculated_load(int* out, int value) {
  __shared__ int kept;
  int result = value;
  if (threadIdx.x == 0) kept = out[0] + value;
  __syncwarp();
  if (threadIdx.x < 32) result = kept;
  out[threadIdx.x + 1] = result;
}""")
def speculated_load(kernel):
    out = np.full(65, 4, "i4")
    kernel(out, 1, grid_dim=1, block_dim=64)
    equal(out[1:], [5] * 32 + [1] * 32)


@case("""
__global__ void unused_lanes(float* out) {
  __shared__ __align__(16) float cells[4 * 32];
  float* own = cells + 4 * threadIdx.x;
  own[0] = own[1] = own[2] = threadIdx.x;
  __syncthreads();
  float4 four = reinterpret_cast<float4*>(cells)[31 - threadIdx.x];
  own[3] = four.x + four.y + four.z;
  __syncthreads();
  out[threadIdx.x] = cells[4 * (threadIdx.x ^ 1) + 3];
}""")
def unused_lanes(kernel):
    out = zeros(32, "f4")
    kernel(out, grid_dim=1, block_dim=32)
    equal(out, 3 * (31 - (np.arange(32) ^ 1)))


@case("""
__global__ void producer_consumer(const int* x, int* out, int rounds) {
  __shared__ int slot[32];
  int lane = threadIdx.x % 32, sum = 0;
  for (int round = 0; round < rounds; round++) {
    if (threadIdx.x < 32) {
      if (round > 0) asm volatile("bar.sync 2, 64;" ::: "memory");
      slot[lane] = x[32 * round + lane];
      asm volatile("bar.arrive 1, 64;" ::: "memory");
    } else if (threadIdx.x < 64) {
      asm volatile("bar.sync 1, 64;" ::: "memory");
      sum += slot[31 - lane];
      if (round + 1 < rounds) asm volatile("bar.arrive 2, 64;" ::: "memory");
    }
  }
  __syncthreads();
  if (threadIdx.x / 32 == 1) out[lane] = sum;
}""")
def producer_consumer(kernel):
    x, out = numbers((5, 32)), zeros(32)
    kernel(x, out, 5, grid_dim=1, block_dim=96)
    equal(out, x.sum(0)[::-1])


@case("""
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
namespace cg = cooperative_groups;
__global__ void groups(const int* x, int* out) {
  __shared__ int staged[128];
  auto block = cg::this_thread_block();
  auto tile = cg::tiled_partition<8>(block);
  int i = block.thread_rank();
  staged[i] = x[i];
  tile.sync();
  out[i] = cg::reduce(tile, staged[i ^ 7], cg::plus<int>());
  out[128 + i] = cg::inclusive_scan(cg::tiled_partition<64>(block), x[i]);
  out[384 + i] = cg::reduce(cg::tiled_partition<128>(block), x[i], cg::plus<int>());
  auto alike = cg::binary_partition(cg::tiled_partition<32>(block), x[i] % 2);
  out[256 + i] = cg::reduce(alike, x[i], cg::greater<int>());
}""")
def groups(kernel):
    x, out = numbers(128, high=1000), zeros((4, 128))
    kernel(x, out, grid_dim=1, block_dim=128)
    equal(out[0], np.repeat(x.reshape(-1, 8).sum(1), 8))
    equal(out[1], x.reshape(-1, 64).cumsum(1).ravel())
    equal(out[3], x.sum())
    equal(out[2], [warp[warp % 2 == value % 2].max() for warp in x.reshape(-1, 32) for value in warp])


@case("""
#include <cub/block/block_load.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>
#include <cub/warp/warp_merge_sort.cuh>
#include <cub/warp/warp_reduce.cuh>
using Load = cub::BlockLoad<int, 96, 3, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
using Sort = cub::BlockRadixSort<int, 96, 3>;
using Scan = cub::BlockScan<int, 96>;
using Reduce = cub::BlockReduce<float, 96>;
using Store = cub::BlockStore<int, 96, 3, cub::BLOCK_STORE_TRANSPOSE>;
using WarpSort = cub::WarpMergeSort<int, 1, 16>;
__global__ void cub_collectives(int* values, int n, float* total, int* sorted) {
  __shared__ union {
    Load::TempStorage load; Sort::TempStorage sort; Scan::TempStorage scan; Reduce::TempStorage reduce;
    Store::TempStorage store; WarpSort::TempStorage warps[6];
  } scratch;
  int items[3], key[1] = {values[threadIdx.x]};
  WarpSort(scratch.warps[threadIdx.x / 16]).Sort(key, [](int a, int b) { return a < b; });
  sorted[threadIdx.x] = key[0];
  __syncthreads();
  Load(scratch.load).Load(values, items, n, 1000);
  __syncthreads();
  Sort(scratch.sort).Sort(items);
  __syncthreads();  // Sorted.
  float sum = Reduce(scratch.reduce).Sum(float(items[0]), 70);
  if (threadIdx.x == 0) *total = sum;
  __syncthreads();
  Scan(scratch.scan).InclusiveSum(items, items);
  __syncthreads();
  Store(scratch.store).Store(values, items, n);
}""")
def cub_collectives(kernel):
    values, total, in_warps = numbers(250, low=-99, high=99), zeros(1, "f4"), zeros((6, 16))
    original = values.copy()
    kernel(values, values.size, total, in_warps, grid_dim=1, block_dim=96)
    equal(values, np.sort(original).cumsum())
    equal(total, np.sort(original)[:210:3].sum())
    equal(in_warps, np.sort(original[:96].reshape(6, 16)))
