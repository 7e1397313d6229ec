// C = A B where A is only a few rows. That takes as long as reading B, so B goes straight to registers, once.
#include "matmul.cuh"

// A block makes `Vectors` rows by `Across * Outputs` columns of C. `Along` threads share the K of each `Outputs`
// columns, and each asks for `Unroll` steps of B before it uses any. One load takes `Width` elements of B: along K,
// which A must then allow too, or along N.
// Its bounds allow 128 registers. Left to itself, the assembler saves some by waiting for loads before it starts more.
template <typename T, Major Order, typename Out, bool IsTransposed, int Vectors, int Width, int Outputs, int Unroll,
          int Along, int Across>
__global__ void __launch_bounds__(Along * Across, 512 / (Along * Across))
    matmul_vectors(const T* a, const T* b, Out* c, const __grid_constant__ Problem p) {
  constexpr bool is_along_k = Order == Major::k;
  constexpr int run = is_along_k ? Width : 1, span = Width / run;  // One load's elements along K, and along N.
  constexpr int loads = Outputs / span, depth = Along * run * Unroll;
  Work work = place_work<Vectors, Across * Outputs, depth>(blockIdx.x, p);
  // Neighbouring threads read neighbouring memory.
  int along = is_along_k ? threadIdx.x % Along : threadIdx.x / Across;
  int across = is_along_k ? threadIdx.x / Along : threadIdx.x % Across;
  auto column = [=](int output) { return (output / span * Across + across) * span + output % span; };

  // Rows and columns past the edge repeat the last one. Their sums are never stored.
  const T *rows[Vectors], *columns[loads];
#pragma unroll
  for (int v = 0; v < Vectors; v++) rows[v] = a + work.offset(p.a) + min(work.top + v, p.m - 1) * p.a.mn;
#pragma unroll
  for (int i = 0; i < loads; i++) {
    columns[i] = b + work.offset(p.b) + min(work.left + column(i * span), p.n - span) * p.b.mn;
  }

  wait_for_previous_kernel();
  float sums[Vectors][Outputs] = {};
  auto add = [&](long long first, auto is_inside) {
    Packed<T, Width> from_b[Unroll][loads];
    Packed<T, run> from_a[Unroll][Vectors];
#pragma unroll
    for (int u = 0; u < Unroll; u++) {
      long long k = first + u * Along * run;
      if (!is_inside(k)) continue;
#pragma unroll
      for (int i = 0; i < loads; i++) from_b[u][i].load(columns[i] + (is_along_k ? k : k * p.b.k));
#pragma unroll
      for (int v = 0; v < Vectors; v++) from_a[u][v].load(rows[v] + (run > 1 ? k : k * p.a.k));
    }
#pragma unroll
    for (int i = 0; i < Unroll * Vectors * loads; i++) {
      int u = i / loads / Vectors, v = i / loads % Vectors, load = i % loads;
      auto x = from_a[u][v].unpack();
      auto y = from_b[u][load].unpack();
#pragma unroll
      for (int j = 0; j < Width; j++) sums[v][load * span + j % span] += float(x[j % run]) * float(y[j]);
    }
  };
  int whole = min(work.steps.end, p.k / depth);
#pragma unroll 1
  for (int step = work.steps.begin; step < whole; step++)
    add(step * depth + along * run, [](long long) { return true; });
  if (whole < work.steps.end) add(1LL * whole * depth + along * run, [&](long long k) { return k < p.k; });

  // The threads that share an output add up, first within each warp and then through shared memory.
  constexpr int stride = is_along_k || Across > 32 ? 1 : Across;
  constexpr int lanes = is_along_k ? (Along < 32 ? Along : 32) : (Across < 32 ? 32 / Across : 1);
  __shared__ float parts[Along / lanes][Vectors][Across * Outputs];
#pragma unroll
  for (int i = 0; i < Vectors * Outputs; i++) {
    float sum = gpu::warp::lane_group_sum<lanes, stride>(sums[i / Outputs][i % Outputs]);
    if (along % lanes == 0) parts[along / lanes][i / Outputs][column(i % Outputs)] = sum;
  }
  gpu::barrier();
  Result<Out, IsTransposed> result(c, work, p);
  for (int i = threadIdx.x; i < Vectors * Across * Outputs; i += Along * Across) {
    int v = IsTransposed ? i % Vectors : i / (Across * Outputs),
        j = IsTransposed ? i / Vectors : i % (Across * Outputs);
    float sum = 0;
#pragma unroll
    for (int part = 0; part < Along / lanes; part++) sum += parts[part][v][j];
    auto [y, x] = in_memory<IsTransposed ? Major::mn : Major::k>(work.top + v, work.left + j);
    result.template store<1>(y, x, {Out(sum)});
  }
}
