// C = A B in true float32, with no tensor cores. Each value that a thread reads from shared memory feeds a whole row or
// column of its sums, which stay in registers.
#include "matmul.cuh"

// One thread's part in bringing tile after tile of A or B. In shared memory, both have K down and `Extent` across.
// `Width` divides the matrix's rows in memory.
template <Major Order, int Extent, int Depth, int Width, int Threads>
class Strip {
 public:
  using Tile = float[Depth][Extent + 4];  // The padding spreads a column over the banks.

  // Rows of A and columns of B past the edge repeat the last one. Their sums are never stored, so only K needs zeros.
  __device__ Strip(const float* matrix, const Strides& strides, const Work& work, int first, int size)
      : stride_(is_along_k ? 1 : strides.k) {
#pragma unroll
    for (int i = 0; i < count; i++) {
      long long mn = min(first + place(i).x, size - (is_along_k ? 1 : Width));
      sources_[i] = matrix + work.offset(strides) + mn * strides.mn + (work.steps.begin * Depth + place(i).y) * stride_;
    }
  }

  __device__ void fetch(int to_go) {
#pragma unroll
    for (int i = 0; i < count; i++) {
      pieces_[i] = place(i).y < to_go ? gpu::load<Width>(sources_[i]) : Piece{};
      sources_[i] += Depth * stride_;
    }
  }

  __device__ void fill(Tile& tile) const {
#pragma unroll
    for (int i = 0; i < count; i++) {
      auto [mn, k] = place(i);
      if constexpr (is_along_k) {
#pragma unroll
        for (int j = 0; j < Width; j++) tile[k + j][mn] = pieces_[i][j];
      } else {
        reinterpret_cast<Piece&>(tile[k][mn]) = pieces_[i];
      }
    }
  }

 private:
  using Piece = gpu::Vector<float, Width>;
  static constexpr bool is_along_k = Order == Major::k;
  static constexpr int across = (is_along_k ? Depth : Extent) / Width, count = Extent * Depth / Width / Threads;
  static_assert(count * Threads * Width == Extent * Depth, "the threads must share a tile evenly");

  __device__ static int2 place(int i) {
    unsigned piece = i * Threads + threadIdx.x;
    return in_memory<Order>(piece / across, piece % across * Width);
  }

  const float* sources_[count];
  long long stride_;
  Piece pieces_[count];
};

// A block makes `Rows` by `Columns` of C, and a thread `Down` by `Across` of those.
template <Major OrderA, Major OrderB, int WidthA, int WidthB, bool IsAligned, int Rows, int Columns, int Depth,
          int Down, int Across, int Threads = Rows / Down * Columns / Across>
__global__ void __launch_bounds__(Threads, Down * Across > 64 ? 256 / Threads : 512 / Threads)
    matmul_float(const float* a, const float* b, float* c, const __grid_constant__ Problem p) {
  Work work = place_work<Rows, Columns, Depth>(blockIdx.x, p);
  Strip<OrderA, Rows, Depth, WidthA, Threads> from_a(a, p.a, work, work.top, p.m);
  Strip<OrderB, Columns, Depth, WidthB, Threads> from_b(b, p.b, work, work.left, p.n);
  // Two stages: one is filled while the other is read.
  constexpr int row_step = Rows / Down * 4, column_step = Columns / Across * 4, warps_across = Columns / Across / 8;
  struct Stages {
    typename decltype(from_a)::Tile a[2];
    typename decltype(from_b)::Tile b[2];
  };
  __shared__ union {
    Stages stages;
    gpu::SharedTile<float, row_step, Columns> results;
  } shared;
  auto& a_tiles = shared.stages.a;
  auto& b_tiles = shared.stages.b;
  auto fetch = [&](int to_go) { from_a.fetch(to_go), from_b.fetch(to_go); };
  auto fill = [&](int stage) { from_a.fill(a_tiles[stage]), from_b.fill(b_tiles[stage]), gpu::barrier(); };

  // A thread's rows and columns come in fours. Neighbouring lanes share them, so that their reads merge.
  int lane = threadIdx.x % gpu::warp_size, warp = threadIdx.x / gpu::warp_size;
  int row = (warp / warps_across * 4 + lane / 16 * 2 + lane % 2) * 4,
      column = (warp % warps_across * 8 + lane / 2 % 8) * 4;
  using Four = gpu::Vector<float, 4>;
  Four a_values[2][Down / 4], b_values[2][Across / 4];
  auto read = [&](int stage, int depth) {
#pragma unroll
    for (int i = 0; i < Down / 4; i++) {
      a_values[depth % 2][i] = reinterpret_cast<Four&>(a_tiles[stage][depth][row + i * row_step]);
    }
#pragma unroll
    for (int j = 0; j < Across / 4; j++) {
      b_values[depth % 2][j] = reinterpret_cast<Four&>(b_tiles[stage][depth][column + j * column_step]);
    }
  };

  wait_for_previous_kernel();
  Four sums[Down][Across / 4] = {};
  int to_go = min(work.steps.end * Depth, p.k) - work.steps.begin * Depth;
  fetch(to_go);
  fill(0);
  read(0, 0);
  for (int stage = 0; to_go > 0;) {
    fetch(to_go -= Depth);
#pragma unroll
    for (int depth = 0; depth < Depth; depth++) {
      if (depth == Depth - 1) fill(stage ^= 1);
      read(stage, (depth + 1) % Depth);  // A step ahead, so that no sum waits for it.
#pragma unroll
      for (int i = 0; i < Down; i++) {
#pragma unroll
        for (int step = 0; step < Across; step++) {
          int j = i % 2 ? Across - 1 - step : step;  // Turning back reuses the last operand.
          sums[i][j / 4][j % 4] += a_values[depth % 2][i / 4][i % 4] * b_values[depth % 2][j / 4][j % 4];
        }
      }
    }
  }

  // Where C's rows are not aligned, a four would leave as single floats. They go by way of shared memory instead.
  Result result(c, work, p);
#pragma unroll
  for (int down = 0; down < Down / 4; down++) {
    int top = work.top + down * row_step;
    if (!IsAligned) gpu::barrier();
#pragma unroll
    for (int i = 0; i < Across; i++) {
      int y = i / (Across / 4), j = i % (Across / 4), x = column + j * column_step;
      if (IsAligned) result.store(top + row + y, work.left + x, sums[4 * down + y][j]);
      else gpu::store<4>(&shared.results(row + y, x), sums[4 * down + y][j]);
    }
    if constexpr (!IsAligned) {
      gpu::barrier();
      result.template copy<1, Threads>(top, work.left, shared.results, threadIdx.x);
    }
  }
}
