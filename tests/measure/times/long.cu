// Kernels whose threads run for long, each in a way that the simulator must cut short differently.
#include <cooperative_groups.h>

__device__ int thread() { return blockIdx.x * blockDim.x + threadIdx.x; }

__device__ unsigned next_random(unsigned& state) { return state = state * 1664525 + 1013904223; }

__global__ void count_to(float* x, long long steps) {
  float value = x[thread()];
  for (long long i = 0; i < steps; i++) value = 3.9f * value * (1 - value);
  x[thread()] = value;
}

__global__ void oscillate(double* x, double end) {
  double place = x[thread()], speed = 0;
  for (double time = 0; time < end; time += 0.001) speed -= 0.001 * place, place += 0.001 * speed;
  x[thread()] = place;
}

__global__ void find_first(const int* x, int* found, int n, int wanted) {
  for (int i = thread(); i < n; i += gridDim.x * blockDim.x) {
    if (x[i] == wanted) {
      atomicMin(found, i);
      break;
    }
  }
}

__global__ void walk_list(const int* next, int* lengths) {
  int length = 0;
  for (int node = thread(); node >= 0; node = next[node]) length++;
  lengths[thread()] = length;
}

__device__ __noinline__ float polish(float value, int steps) {
  for (int i = 0; i < steps; i++) value = value * value * 0.25f + 0.5f;
  return value;
}

__global__ void call_often(float* x, int calls, int steps) {
  for (int call = 0; call < calls; call++) x[thread()] = polish(x[thread()] + 0.1f, steps);
}

__device__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }

__global__ void recurse(int* results, int n) { results[thread()] = fibonacci(n); }

// Only one thread of each block has much to do.
__global__ void straggle(unsigned* draws, unsigned rarity) {
  unsigned state = threadIdx.x, count = 0;
  while (next_random(state) > (threadIdx.x == 37 ? 0xffffffff / rarity : 0x00ffffff)) count++;
  draws[thread()] = count;
}

__global__ void escape(int* counts, int side, int most) {
  float re = 2.5f * thread() / side - 2, im = 2.5f * (blockIdx.y * blockDim.y + threadIdx.y) / side - 1.25f, x = 0, y = 0;
  int count = 0;
  for (; count < most && x * x + y * y < 4; count++) {
    float old = x;
    x = x * x - y * y + re, y = 2 * old * y + im;
  }
  counts[(blockIdx.y * blockDim.y + threadIdx.y) * side + thread()] = count;
}

// The inner loop's sum decides how often the outer one runs.
__global__ void decay(float* x, int n, float limit) {
  x += (size_t)blockIdx.x * n;
  bool is_large;
  do {
    float sum = 0;
    for (int i = threadIdx.x; i < n; i += blockDim.x) sum += x[i] *= 0.9f;
    is_large = sum * blockDim.x > limit * n;
  } while (__syncthreads_or(is_large));
}

// Arithmetic first, and then memory.
__global__ void two_phases(const int* x, unsigned* results, int draws, int mask) {
  unsigned state = thread(), sum = 0;
  for (int i = 0; i < draws && next_random(state) != 12345; i++) sum += __popc(state);
  for (int i = 0; i < draws / 64 && sum != 12345; i++) sum += x[(next_random(state) >> 4) + sum % 2 & mask];
  results[thread()] = sum;
}

__global__ void bounce(float* light, int samples) {
  unsigned state = thread() * 2654435761u;
  float sum = 0;
  for (int sample = 0; sample < samples; sample++) {
    float weight = 1;
    while (next_random(state) > 0x30000000) weight *= __cosf(state * 1e-9f);
    sum += weight;
  }
  light[thread()] = sum;
}

__global__ void drain_queue(float* x, int* next, int jobs, int steps) {
  __shared__ int job;
  while (true) {
    if (threadIdx.x == 0) job = atomicAdd(next, 1);
    __syncthreads();
    if (job >= jobs) return;
    float& own = x[job % 4096 * blockDim.x + threadIdx.x];
    float value = own;
    for (int i = 0; i < steps; i++) value = value * value * 0.25f + 0.5f;
    own = value;
    __syncthreads();
  }
}

__global__ void relax_grid(float* x, float* y, int n, int steps) {
  auto grid = cooperative_groups::this_grid();
  for (int step = 0; step < steps; step++) {
    for (int i = thread() + 1; i < n - 1; i += gridDim.x * blockDim.x) y[i] = 0.5f * (x[i - 1] + x[i + 1]);
    grid.sync();
    float* old = x;
    x = y, y = old;
  }
}

__global__ void relay(volatile int* flags) {
  if (threadIdx.x) return;
  while (blockIdx.x && !flags[blockIdx.x - 1]) {}
  flags[blockIdx.x] = 1;
}

__global__ void take_turns(int* lock, volatile int* total, int times) {
  for (int i = 0; i < times && threadIdx.x == 0; i++) {
    while (atomicCAS(lock, 0, 1)) {}
    __threadfence();
    *total = *total + 1;
    __threadfence();
    atomicExch(lock, 0);
  }
}

__global__ void idle(long long cycles) {
  for (long long start = clock64(); clock64() - start < cycles;) {}
}
