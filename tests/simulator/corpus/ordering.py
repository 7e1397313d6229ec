"""Kernels that order their threads with atomics, flags, locks and asynchronous copies."""

import numpy as np

import nbgpu
from tests.simulator.corpus.case import case, equal, numbers, zeros


@case("""
__global__ void every_atomic(const int* x, int* ints, unsigned* wrapped, double* sum, int* tickets) {
  int i = blockIdx.x * blockDim.x + threadIdx.x, value = x[i];
  atomicSub(ints, value); atomicMin(ints + 1, value); atomicMax(ints + 2, value);
  atomicAnd(ints + 3, value | 6); atomicOr(ints + 4, value & 77); atomicXor(ints + 5, value);
  atomicAdd(ints + 6, atomicExch(ints + 7, value));
  atomicInc(wrapped, 6); atomicDec(wrapped + 1, 6);
  atomicAdd(sum, 0.5 * value);
  tickets[atomicAdd(ints + 8, 1)] = value;
}""")
def every_atomic(kernel):
    x, ints = numbers(200, low=-99, high=99), np.array([0, 0, 0, -1, 0, 0, 0, 0, 0], "i4")
    wrapped, total, tickets = zeros(2, "u4"), zeros(1, "f8"), zeros(200)
    kernel(x, ints, wrapped, total, tickets, grid_dim=4, block_dim=50)
    folds = [np.bitwise_and.reduce(x | 6), np.bitwise_or.reduce(x & 77), np.bitwise_xor.reduce(x)]
    equal(ints, [-x.sum(), x.min(), x.max(), *folds, x.sum() - ints[7], ints[7], 200])
    equal([*wrapped, *total], [200 % 7, -200 % 7, x.sum() / 2])
    equal(np.sort(tickets), np.sort(x))


@case("""
__global__ void float_max(const float* x, float* largest) {
  float value = x[blockIdx.x * blockDim.x + threadIdx.x];
  int* place = reinterpret_cast<int*>(largest);
  int seen = *place, assumed;
  do {
    assumed = seen;
    seen = atomicCAS(place, assumed, __float_as_int(fmaxf(value, __int_as_float(assumed))));
  } while (seen != assumed);
}""")
def float_max(kernel):
    x, largest = numbers(512, "f4", high=10**6), zeros(1, "f4")
    kernel(x, largest, grid_dim=4, block_dim=128)
    equal(largest, x.max())


@case("""
__global__ void hash_set(const int* keys, int* table, int* added) {
  int key = keys[blockIdx.x * blockDim.x + threadIdx.x];
  for (unsigned slot = key * 2654435761u % 257;; slot = (slot + 1) % 257) {
    int found = atomicCAS(&table[slot], 0, key);
    if (found == 0) atomicAdd(added, 1);
    if (found == 0 || found == key) return;
  }
}""")
def hash_set(kernel):
    keys, table, added = numbers(256, low=1, high=300), zeros(257), zeros(1)
    kernel(keys, table, added, grid_dim=2, block_dim=128)
    equal(np.sort(table[table > 0]), np.unique(keys))
    equal(added, len(np.unique(keys)))


@case("""
__global__ void any_match(const int* x, int* found, int* out) {
  __shared__ int scale;
  scale = 3;
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (x[i] == 7) *found = 1;
  out[i] = x[i] * *(volatile int*)&scale;
}""")
def any_match(kernel):
    x, found, out = numbers(512), zeros(1), zeros(512)
    kernel(x, found, out, grid_dim=4, block_dim=128)
    equal([*found, *out], [1, *3 * x])


@case("""
__global__ void spin_lock(int* lock, int* total) {
  for (int tries = 0; atomicCAS(lock, 0, 1) != 0; tries++) if (tries > 100000000) return;
  __threadfence();
  *total += threadIdx.x;
  __threadfence();  // Before the release.
  atomicExch(lock, 0);
}""")
def spin_lock(kernel):
    total = zeros(1)
    kernel(zeros(1), total, grid_dim=3, block_dim=40)
    equal(total, 3 * sum(range(40)))


@case("""
__global__ void message(int* data, volatile int* flag, int* out) {
  if (blockIdx.x == gridDim.x - 1) {
    data[threadIdx.x] = 7 * threadIdx.x;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) *flag = 1;
  } else if (blockIdx.x == 0) {
    for (int tries = 0; *flag == 0 && tries < 100000000; tries++) {}
    __threadfence();  // After the wait.
    out[threadIdx.x] = data[63 - threadIdx.x];
  }
}""")
def message(kernel):
    out = zeros(64)
    kernel(zeros(64), zeros(1), out, grid_dim=1100, block_dim=64)
    equal(out, 7 * np.arange(64)[::-1])


@case("""
__device__ unsigned finished;
__global__ void last_block_sum(const int* x, int* partials, int* total) {
  __shared__ int sum;
  __shared__ bool is_last;
  if (threadIdx.x == 0) sum = 0;
  __syncthreads();
  atomicAdd(&sum, x[blockIdx.x * blockDim.x + threadIdx.x]);
  __syncthreads();
  if (threadIdx.x == 0) {
    partials[blockIdx.x] = sum;
    __threadfence();
    is_last = atomicInc(&finished, gridDim.x - 1) == gridDim.x - 1;
  }
  __syncthreads();
  if (is_last)
    for (int i = threadIdx.x; i < gridDim.x; i += blockDim.x) atomicAdd(total, partials[i]);
}""")
def last_block_sum(kernel):
    x, total = numbers(300 * 256), zeros(1)
    kernel(x, nbgpu.context().enqueue_create_buffer(300, np.int32), total, grid_dim=300, block_dim=256)
    equal(total, x.sum())


@case("""
#include <cuda/atomic>
__global__ void chained_scan(const int* x, int* prefixes, int* ready, int* ticket) {
  int turn = atomicAdd(ticket, 1), before = 0;
  if (turn > 0) {
    cuda::atomic_ref<int, cuda::thread_scope_device> previous(ready[turn - 1]);
    for (int tries = 0; !previous.load(cuda::memory_order_acquire) && tries < 100000000; tries++) {}
    before = prefixes[turn - 1] + prefixes[turn / 2 - (turn > 1)] * (x[0] < 0);
  }
  prefixes[turn] = before + x[turn];
  cuda::atomic_ref<int, cuda::thread_scope_device>(ready[turn]).store(1, cuda::memory_order_release);
}""")
def chained_scan(kernel):
    x, prefixes = numbers(60), zeros(60)
    kernel(x, prefixes, zeros(60), zeros(1), grid_dim=60, block_dim=1)
    equal(prefixes, x.cumsum())


@case("""
__global__ void warp_to_warp(int* out) {
  __shared__ int data[32];
  __shared__ volatile int ready;
  if (threadIdx.x == 0) ready = 0;
  __syncthreads();
  if (threadIdx.x < 32) {
    for (int tries = 0; !ready && tries < 100000000; tries++) {}
    __threadfence_block();
    out[threadIdx.x] = data[31 - threadIdx.x];
  } else {
    data[threadIdx.x - 32] = threadIdx.x;
    __syncwarp();
    __threadfence_block();  // Before the flag.
    if (threadIdx.x == 32) ready = 1;
  }
}""")
def warp_to_warp(kernel):
    out = zeros(32)
    kernel(out, grid_dim=1, block_dim=64)
    equal(out, np.arange(63, 31, -1))


@case("""
__global__ void relax(const int* from, const int* to, int* level, int depth) {
  int edge = blockIdx.x * blockDim.x + threadIdx.x;
  if (level[from[edge]] == depth && level[to[edge]] < 0)
    level[to[edge]] = depth + 1;  // race: ok
}""")
def relax(kernel):
    sources, targets, level = numbers(256, high=90), numbers(256, high=90, seed=1), np.full(90, -1, "i4")
    level[0] = 0
    expected = level.copy()
    for depth in range(4):
        kernel(sources, targets, level, depth, grid_dim=2, block_dim=128)
        expected[targets[(expected[sources] == depth) & (expected[targets] < 0)]] = depth + 1
    equal(level, expected)


@case("""
#include <cooperative_groups.h>
__global__ void heat(int* current, int* next, int steps) {
  auto grid = cooperative_groups::this_grid();
  int i = grid.thread_rank(), n = grid.size();
  for (int step = 0; step < steps; step++) {
    next[i] = (current[(i + 70) % n] + current[(i + n - 1) % n]) % 1000;
    grid.sync();
    std::swap(current, next);
  }
}""")
def heat(kernel):
    current = numbers(5 * 64, high=1000)
    expected = current.copy()
    kernel(current, np.zeros_like(current), 4, grid_dim=5, block_dim=64, cooperative=True)
    for _ in range(4):
        expected = (np.roll(expected, -70) + np.roll(expected, 1)) % 1000
    equal(current, expected)


@case("""
__device__ unsigned retired;
__global__ void reset_counter(int* partials, int* total) {
  __shared__ bool is_last;
  partials[blockIdx.x * blockDim.x + threadIdx.x] = blockIdx.x;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) is_last = atomicAdd(&retired, 1) == gridDim.x - 1;
  __syncthreads();
  if (!is_last) return;
  for (int block = 0; block < gridDim.x; block++) atomicAdd(total, partials[block * blockDim.x + threadIdx.x]);
  if (threadIdx.x == 5) retired = 0;
}""")
def reset_counter(kernel):
    total = zeros(1)
    for _ in range(2):
        kernel(zeros(7 * 64), total, grid_dim=7, block_dim=64)
    equal(total, 2 * 64 * sum(range(7)))


@case("""
#include <cuda_pipeline.h>
__global__ void double_buffer(const float4* x, float* sums, int tiles) {
  __shared__ float4 stages[2][64];
  int t = threadIdx.x;
  float sum = 0;
  __pipeline_commit();
  __pipeline_memcpy_async(&stages[0][t], &x[t], 16);
  __pipeline_commit();
  for (int tile = 0; tile < tiles; tile++) {
    if (tile + 1 < tiles) __pipeline_memcpy_async(&stages[(tile + 1) % 2][t], &x[(tile + 1) * 64 + t], 16, 4);
    __pipeline_commit();
    __pipeline_wait_prior(1);
    __syncthreads();  // Landed.
    sum += stages[tile % 2][63 - t].x + stages[tile % 2][63 - t].w;
    __syncthreads();  // Used.
  }
  sums[t] = sum;
}""")
def double_buffer(kernel):
    x, sums = numbers((5, 64, 4), "f4"), zeros(64, "f4")
    kernel(x, sums, 5, grid_dim=1, block_dim=64)
    equal(sums[::-1], x[:, :, 0].sum(0) + x[0, :, 3])


@case("""
#include <cooperative_groups.h>
#include <cuda/barrier>
#pragma nv_diag_suppress static_var_with_dynamic_init
__global__ void split_barrier(const int* x, int* out, int rounds) {
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  __shared__ alignas(16) int tile[96], ring[96];
  auto block = cooperative_groups::this_thread_block();
  int t = threadIdx.x, sum = 0;
  if (t == 0) init(&barrier, block.size());
  block.sync();
  for (int round = 0; round < rounds; round++) {
    cuda::memcpy_async(block, tile, x + 96 * round, cuda::aligned_size_t<16>(sizeof tile), barrier);
    ring[t] = t * round;
    auto token = barrier.arrive();
    sum += round;
    barrier.wait(cuda::std::move(token));
    sum += tile[95 - t] + ring[(t + 40) % 96];
    barrier.arrive_and_wait();
  }
  out[t] = sum;
}""")
def split_barrier(kernel):
    x, out = numbers((3, 96)), zeros(96)
    kernel(x, out, 3, grid_dim=1, block_dim=96)
    equal(out, 3 + x.sum(0)[::-1] + 3 * np.roll(np.arange(96), -40))


@case("""
#include <cooperative_groups.h>
#include <cuda/pipeline>
#pragma nv_diag_suppress static_var_with_dynamic_init
__global__ void pipeline(const int* x, int* out, int tiles) {
  __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state;
  __shared__ int stages[2][64];
  auto block = cooperative_groups::this_thread_block();
  auto pipe = cuda::make_pipeline(block, &state);
  int sum = 0;
  for (int used = 0, fetched = 0; used < tiles; used++) {
    for (; fetched < tiles && fetched < used + 2; fetched++) {
      pipe.producer_acquire();
      cuda::memcpy_async(block, stages[fetched % 2], x + 64 * fetched, sizeof stages[0], pipe);
      pipe.producer_commit();
    }
    pipe.consumer_wait();
    sum += stages[used % 2][63 - threadIdx.x];
    pipe.consumer_release();
  }
  out[blockIdx.x * 64 + threadIdx.x] = sum;
}""")
def pipeline(kernel):
    x, out = numbers((5, 64)), zeros((2, 64))
    kernel(x, out, 5, grid_dim=2, block_dim=64)
    equal(out, [x.sum(0)[::-1]] * 2)


@case("""
#include <cuda/atomic>
#include <cuda/semaphore>
__device__ cuda::binary_semaphore<cuda::thread_scope_device> guard(1);
__global__ void semaphore(int* total, float* sum, unsigned char* small) {
  cuda::atomic_ref<float, cuda::thread_scope_device>(*sum).fetch_add(0.5f, cuda::memory_order_relaxed);
#if __CUDACC_VER_MAJOR__ >= 13
  cuda::atomic_ref<unsigned char, cuda::thread_scope_device>(small[threadIdx.x % 4]).fetch_add(1);
#else  // CUDA 12.8's atomic_ref updates eight bytes for one, which is a real overrun.
  atomicAdd(reinterpret_cast<unsigned*>(small), 1u << threadIdx.x % 4 * 8);
#endif
  if (threadIdx.x % 16) return;
  guard.acquire();
  *total += blockIdx.x;
  guard.release();
}""")
def semaphore(kernel):
    total, halves, small = zeros(1), zeros(1, "f4"), zeros(4, "u1")
    kernel(total, halves, small, grid_dim=4, block_dim=32)
    equal([*total, *halves, *small], [12, 64, 32, 32, 32, 32])
