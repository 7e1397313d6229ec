// Microbenchmarks. Each keeps one resource busy, or waits for one thing again and again.
// All take an array of zeros, which they leave so; a count of rounds; and two numbers whose meaning is their own.
#include <cuda_fp16.h>
#include <nbgpu/memory.cuh>
#include <nbgpu/mma.cuh>
#include <nbgpu/tma.cuh>
#include <nbgpu/wgmma.cuh>
namespace mma = gpu::mma;

#define PROBE(name) __global__ void name(unsigned* data, int rounds, unsigned a, unsigned b)
constexpr int unrolled = 32;  // Operations in a round.

__device__ unsigned place() { return blockIdx.x * blockDim.x + threadIdx.x; }

// The compiler cannot tell that this never stores.
__device__ void keep(unsigned* data, unsigned value) {
  if (value == 0x13579bdf) data[0] = 0;
}

// Keeps the compiler from working an address out again for each load.
template <typename T>
__device__ T* opaque(T* pointer) {
  return (T*)__shfl_xor_sync(~0u, (size_t)pointer, blockIdx.z);
}

template <int Chains, typename T, typename Step>
__device__ void run_chains(unsigned* data, int rounds, Step step) {
  T values[Chains];
  for (int chain = 0; chain < Chains; chain++) values[chain] = T(data[threadIdx.x + chain]);
#pragma unroll 1
  for (int round = 0; round < rounds; round++) {
#pragma unroll
    for (int i = 0; i < unrolled; i++) step(values[i % Chains], i);
  }
  for (T value : values) keep(data, value);
}

// With one chain, each operation waits for the last. With eight, many warps fill the pipe.
#define CHAINS(name, T, setup, ...)                                                                           \
  PROBE(name##_latency) { setup; run_chains<1, T>(data, rounds, [&](T& x, int i) { __VA_ARGS__; }); } \
  PROBE(name##_rate) { setup; run_chains<8, T>(data, rounds, [&](T& x, int i) { __VA_ARGS__; }); }

#define SHARED_ZEROS                                                    \
  __shared__ __align__(16) unsigned table[2048];                        \
  for (int i = threadIdx.x; i < 2048; i += blockDim.x) table[i] = data[i]; \
  __syncthreads();                                                      \
  [[maybe_unused]] unsigned own = __cvta_generic_to_shared(table) + threadIdx.x % 32 * a

__constant__ unsigned constants[1024];

PROBE(empty) {}

PROBE(spin) {
  for (long long start = clock64(); clock64() - start < rounds;) {}
}

CHAINS(fp32, float, , x = x * x + 0.5f)
CHAINS(fp64, double, , x = x * x + 0.125)
CHAINS(fp16, unsigned, , asm volatile("fma.rn.f16x2 %0, %0, %0, %1;" : "+r"(x) : "r"(a)))
CHAINS(multiply, unsigned, , x = x * x + a)
CHAINS(logic, unsigned, , x = __funnelshift_l(x, a, x))
CHAINS(special, float, , asm volatile("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)))
CHAINS(convert, unsigned, , x = __float2int_rz(__uint_as_float(x)))
CHAINS(shuffle, unsigned, , x = __shfl_xor_sync(~0u, x, 1))
CHAINS(match, unsigned, , x = __match_any_sync(~0u, (x & a) + threadIdx.x))
CHAINS(barrier, unsigned, , __syncthreads())
CHAINS(constant, unsigned, , x = constants[x + threadIdx.x % 32 * a])
CHAINS(shared, unsigned, SHARED_ZEROS, asm volatile("ld.volatile.shared.u32 %0, [%1];" : "=r"(x) : "r"(own + x)))
CHAINS(shared_wide, unsigned, SHARED_ZEROS, uint4 v;
       asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                    : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(own + x));
       x = v.x | v.y | v.z | v.w)
CHAINS(shared_atomic, unsigned, SHARED_ZEROS, x = atomicAdd(&table[threadIdx.x % 32 * a], x))
CHAINS(shared_float_atomic, float, SHARED_ZEROS, atomicAdd((float*)&table[threadIdx.x * a % 2048], x + 1))
// The lanes are `a` words apart, and so are successive loads of a chain `b`.
CHAINS(l1, unsigned, unsigned* own = opaque(data + threadIdx.x % 32 * a), x = __ldca(own + x))
CHAINS(l1_wide, unsigned, uint4* own = opaque((uint4*)data + threadIdx.x % 32 * a), uint4 v = __ldca(own + x);
       x = v.x | v.y | v.z | v.w)
CHAINS(l2, unsigned, unsigned* own = data + threadIdx.x * a, x = __ldcg((own += b) + x))
CHAINS(atomic, unsigned, unsigned* own = data + threadIdx.x * a, x = atomicAdd((own += b) + x, x))

// Each round reads the next of `a` lines of constants, at a uniform index. Blocks start `b` lines apart.
PROBE(uniform_table) {
  unsigned sum = threadIdx.x;
#pragma unroll 1
  for (int round = 0; round < rounds; round++) {
    unsigned line = round + blockIdx.x * b & a - 1;
#pragma unroll
    for (int i = 0; i < 16; i++) sum = sum * sum + constants[16 * line + i];
  }
  keep(data, sum);
}

// A loop of so many KiB of code, with four chains of arithmetic.
template <int KiB>
__device__ void run_long_loop(unsigned* data, int rounds) {
  float values[4] = {1, 2, 3, float(threadIdx.x)};
#pragma unroll 1
  for (int round = 0; round < rounds; round++) {
#pragma unroll
    for (int i = 0; i < 64 * KiB; i++) values[i % 4] = values[i % 4] * values[i % 4] + 0.5f;
  }
  for (float value : values) keep(data, value);
}

#define LONG_LOOP(KiB) PROBE(code_##KiB) { run_long_loop<KiB>(data, rounds); }
LONG_LOOP(15) LONG_LOOP(31) LONG_LOOP(47) LONG_LOOP(63) LONG_LOOP(127)

__device__ __noinline__ float square_and_add(float value) { return value * value + 0.5f; }

PROBE(call) {
  float value = a;
#pragma unroll 1
  for (int round = 0; round < rounds; round++) value = square_and_add(value);
  keep(data, value);
}

// Each round has an inner loop of eight passes. With `a` of 7 and `b` of 0, some lanes leave it in each of them.
PROBE(diverge) {
  float value = a;
#pragma unroll 1
  for (int round = 0; round < rounds; round++, value++) {
    unsigned pass = 0;
#pragma unroll 1
    do value = value * value + 0.5f;
    while (pass++ < (b | threadIdx.x & a));
  }
  keep(data, value);
}

PROBE(branch) {
  float value = a;
#pragma unroll 1
  for (int round = 0; round < rounds; round++) value = value * value + 0.5f;
  keep(data, value);
}

// Threads go through the first `b` + 1 elements, `a` apart. With `a` of zero, they go at random.
__device__ unsigned element(int round, unsigned a, unsigned b) {
  unsigned index = round * gridDim.x * blockDim.x + place(), hash = index * 0x9e3779b1;
  hash = (hash ^ hash >> 15) * 0x85ebca6b;
  return (a ? index * a : hash ^ hash >> 13) & b;
}

#define SWEEP(name, ...)                                                      \
  PROBE(name) {                                                               \
    unsigned sum = 0;                                                         \
    uint4* wide = (uint4*)data;                                               \
    _Pragma("unroll 4") for (int round = 0; round < rounds; round++) {        \
      unsigned i = element(round, a, b);                                      \
      __VA_ARGS__;                                                            \
    }                                                                         \
    keep(data, sum + !wide);                                                  \
  }

SWEEP(read, sum += __ldcg(data + i))
SWEEP(read_wide, uint4 v = __ldcg(wide + i); sum += v.x | v.y | v.z | v.w)
SWEEP(write, __stcg(data + i, 0))
SWEEP(write_wide, __stcg(wide + i, uint4{}))
SWEEP(copy_wide, __stcg(wide + i + b + 1, __ldcg(wide + i)))
SWEEP(add, atomicAdd((float*)data + i, 0.f))
SWEEP(add_integer, atomicAdd(data + i, i >> 31))
SWEEP(add_by_warp, if (threadIdx.x % 32 == 0) atomicAdd((float*)data + (i / 32), 0.f))

template <int Chains, typename T, typename Sum, int Height, int Depth>
__device__ void run_products(unsigned* data, int rounds) {
  mma::A<T, Height, Depth> left;
  mma::B<T, Depth, 8> right;
  mma::Accumulator<Sum, Height, 8> sums[Chains];
  memcpy(&left, data + threadIdx.x, sizeof(left));
  memcpy(&right, data + threadIdx.x + 8, sizeof(right));
  memcpy(&sums, data + threadIdx.x + 16, sizeof(sums));
#pragma unroll 1
  for (int round = 0; round < rounds; round++) {
#pragma unroll
    for (int i = 0; i < unrolled; i++) mma::multiply(sums[i % Chains], left, right);
  }
  for (auto& sum : sums) keep(data, sum[0]);
}

PROBE(mma_latency) { run_products<1, half, float, 16, 8>(data, rounds); }
PROBE(mma_shallow_rate) { run_products<4, half, float, 16, 8>(data, rounds); }

#if __CUDA_ARCH__ >= 800
PROBE(mma_rate) { run_products<4, half, float, 16, 16>(data, rounds); }
PROBE(mma_deep_latency) { run_products<1, half, float, 16, 16>(data, rounds); }
PROBE(mma_tf32_rate) { run_products<4, mma::Tf32, float, 16, 8>(data, rounds); }
PROBE(mma_int8_rate) { run_products<4, signed char, int, 16, 32>(data, rounds); }
PROBE(mma_fp64_rate) { run_products<4, double, double, 8, 4>(data, rounds); }

PROBE(async_copy_latency) {
  __shared__ __align__(16) unsigned tile[128];
  for (int round = 0; round < rounds; round++) {
    gpu::async_copy<4>(tile + 4 * threadIdx.x, data + round * b + 4 * threadIdx.x);
    gpu::async_copy_commit_group();
    gpu::async_copy_wait_group<0>();
  }
  keep(data, tile[4 * threadIdx.x]);
}
#endif

#if __CUDA_ARCH__ >= 900
// Each round copies `a` words, from among the first `b` + 1.
PROBE(bulk_copy) {
  __shared__ __align__(128) unsigned tile[8192];
  __shared__ gpu::Mbarrier filled;
  filled.init(1);
  gpu::fence_async_shared();
  for (int round = 0; round < rounds; round++) {
    filled.arrive_expect_tx(4 * a);
    gpu::tma::copy(tile, data + ((round * gridDim.x + blockIdx.x) * a & b), a, filled);
    filled.wait(round);
  }
}
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// Each round makes `Products` products, and waits for them.
template <int Width, int Products>
__device__ void run_warpgroup(unsigned* data, int rounds) {
  namespace wgmma = gpu::wgmma;
  __shared__ gpu::SharedTile<half, 256, 64, 128> tile;
  for (int i = threadIdx.x; i < 256 * 64; i += blockDim.x) tile.elements[i] = (i * 0x9e3779b1 >> 20) / 4096.f - 0.5f;
  gpu::fence_async_shared();
  __syncthreads();
  wgmma::Accumulator<float, Width> sums = {};
  for (int round = 0; round < rounds; round++) {
    wgmma::fence(sums);
    for (int i = 0; i < Products; i++) {
      auto part = wgmma::describe<gpu::Major::k>(tile, 0, i % 4 * 16);
      wgmma::multiply(sums, part, part);
    }
    wgmma::commit();
    wgmma::wait<0>(sums);
  }
  keep(data, sums[0]);
}

PROBE(wgmma_latency) { run_warpgroup<64, 1>(data, rounds); }
PROBE(wgmma_narrow_rate) { run_warpgroup<32, 8>(data, rounds); }
PROBE(wgmma_rate) { run_warpgroup<128, 8>(data, rounds); }
#endif
