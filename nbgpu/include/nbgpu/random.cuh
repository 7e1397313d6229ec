/// Random numbers from Philox4x32-10, the counter-based generator of Random123, cuRAND and PyTorch.
/// A generator is cheap to make and needs no memory: give all threads one seed, and each its own subsequence.
/// It is not for cryptography.
///
///     // Launch: grid_dim=1, block_dim=64
///     #include <nbgpu/random.cuh>
///     __global__ void example() {
///       gpu::Random random(42, threadIdx.x);
///       float4 first = random.step_uniform();
///       assert(0 <= first.x && first.x < 1);
///       gpu::Random skipped(42, threadIdx.x, 1);
///       assert(skipped.step().x == random.step().x);
///     }
#pragma once

namespace gpu {

/// A stream of random bits, 128 to a step.
class Random {
 public:
  /// Starts `offset` steps into one of the seed's 2^64 subsequences. Each repeats after 2^64 steps.
  /// Philox's key is `seed`, and its counter is `offset` and then `subsequence`, low words first.
  __device__ explicit Random(unsigned long long seed, unsigned long long subsequence = 0, unsigned long long offset = 0)
      : key_(split(seed)), subsequence_(split(subsequence)), offset_(offset) {}

  /// Returns the next four words.
  __device__ uint4 step() {
    uint2 key = key_, offset = split(offset_++);
    uint4 words = {offset.x, offset.y, subsequence_.x, subsequence_.y};
#pragma unroll
    for (int round = 0; round < 10; ++round) {
      uint2 first = multiply(words.x, 0xD2511F53), second = multiply(words.z, 0xCD9E8D57);
      words = {second.y ^ words.y ^ key.x, second.x, first.y ^ words.w ^ key.y, first.x};
      key = {key.x + 0x9E3779B9, key.y + 0xBB67AE85};
    }
    return words;
  }

  /// Returns four numbers that are uniform in [0, 1), from one step: the upper 24 bits of each word, times 2^-24.
  __device__ float4 step_uniform() {
    uint4 words = step();
    return {uniform(words.x), uniform(words.y), uniform(words.z), uniform(words.w)};
  }

 protected:
  // More bits than a float holds could round up to 1.
  __device__ static float uniform(unsigned word) { return float(word >> 8) * 0x1p-24f; }

 private:
  __device__ static uint2 split(unsigned long long value) { return {unsigned(value), unsigned(value >> 32)}; }

  // Written in C++, the rounds can be widened to 64-bit arithmetic, which costs several instructions a product.
  __device__ static uint2 multiply(unsigned a, unsigned b) {
    unsigned long long product;
    asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
    uint2 halves;
    asm("mov.b64 {%0, %1}, %2;" : "=r"(halves.x), "=r"(halves.y) : "l"(product));
    return halves;
  }

  uint2 key_, subsequence_;
  unsigned long long offset_;
};

/// A `Random` that also gives normally distributed numbers. It takes the same arguments.
class NormalRandom : public Random {
 public:
  using Random::Random;

  /// Returns four independent normal numbers, from one step, by the Box-Muller transform.
  /// They lie within 6.8 standard deviations of the mean.
  __device__ float4 step_normal(float mean = 0, float stddev = 1) {
    uint4 words = step();
    float2 first = pair(words.x, words.y, mean, stddev), second = pair(words.z, words.w, mean, stddev);
    return {first.x, first.y, second.x, second.y};
  }

 private:
  __device__ static float2 pair(unsigned radius_word, unsigned angle_word, float mean, float stddev) {
    // All 32 bits lengthen the tails, and the half step keeps zero out of the logarithm.
    float fraction = fmaf(float(radius_word), 0x1p-32f, 0x1p-33f);
    float radius = stddev * sqrtf(-2 * logf(fraction)), sine, cosine;
    sincospif(2 * uniform(angle_word), &sine, &cosine);
    return {fmaf(radius, cosine, mean), fmaf(radius, sine, mean)};
  }
};

}  // namespace gpu
