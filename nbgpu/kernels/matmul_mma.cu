// C = A B on a warp's tensor cores. A block makes one tile of C from strips of A and B, which pass through a ring of
// stages in shared memory: later ones are on their way while the warps multiply the first.
#include <nbgpu/pipeline.cuh>

#include "matmul.cuh"
#include "warp_tiles.cuh"

// `ldmatrix` cannot transpose floats, so they are read one at a time. Padding spreads a warp's reads over the banks.
template <Major Order, int Extent, int Depth>
struct FloatTile {
  alignas(16) float elements[Order == Major::k ? Extent : Depth][Order == Major::k ? Depth + 4 : Extent + 8];

  __device__ float& operator()(int row, int column) { return elements[row][column]; }
  __device__ float at(int mn, int k) const { return Order == Major::k ? elements[mn][k] : elements[k][mn]; }
};

template <typename T, Major Order, int Extent, int Depth>
using Tile = Conditional<sizeof(T) == 4, FloatTile<Order, Extent, Depth>, OperandTile<T, Order, Extent, Depth>>;

// One thread's part in bringing tile after tile of A or B. `Width` divides the matrix's rows in memory.
template <typename T, Major Order, int Extent, int Depth, int Width, int Threads>
struct Strip
    : gpu::TileLoader<T, Order == Major::k ? Extent : Depth, Order == Major::k ? Depth : Extent, Width, Threads> {
  const T* corner;
  long long stride;
  int extent;

  __device__ Strip(const T* matrix, const Strides& strides, const Work& work, int first, int size)
      : corner(matrix + work.offset(strides) + first * strides.mn + work.steps.begin * Depth * strides.k),
        stride(Order == Major::k ? strides.mn : strides.k), extent(size - first) {}

  __device__ void start_next(Tile<T, Order, Extent, Depth>& tile, int depth) {
    auto [height, breadth] = in_memory<Order>(extent, depth);
    this->start(tile, corner, stride, height, breadth);
    corner += Order == Major::k ? Depth : Depth * stride;
  }
};

// A warp's operands for one product's steps along K.
template <typename T, Major OrderA, Major OrderB, int Rows, int Columns>
struct Operands {
  static constexpr int depth = 16;
  using Sums = mma::Accumulator<float, 16, 8>;
  mma::A<T, 16, depth> a[Rows / 16];
  mma::B<T, depth, 8> b[Columns / 16][2];

  template <typename Stage>
  __device__ void load(const Stage& stage, int top, int left, int k) {
#pragma unroll
    for (int i = 0; i < Rows / 16; i++) mma::load_matrix<OrderA>(a[i], stage.a, top + 16 * i, k);
#pragma unroll
    for (int j = 0; j < Columns / 16; j++) mma::load_matrix<OrderB>(b[j], stage.b, left + 16 * j, k);
  }

  __device__ void add_to(Sums& sums, int i, int j) const { multiply(sums, a[i], b[j / 2][j % 2]); }
};

// Hopper's tensor cores multiply doubles as fast as its other cores multiply floats, and leave those free to feed them.
// So there floats are widened, which loses nothing.
template <Major OrderA, Major OrderB, int Rows, int Columns>
struct Operands<float, OrderA, OrderB, Rows, Columns> {
  static constexpr int depth = 8;
  using Sums = mma::Accumulator<double, 16, 8>;
  using A = mma::A<double, 16, depth>;
  using B = mma::B<double, depth, 8>;
  float a[Rows / 16][A::size], b[Columns / 8][B::size];

  template <typename Stage>
  __device__ void load(const Stage& stage, int top, int left, int k) {
#pragma unroll
    for (int i = 0; i < Rows / 4; i++)
      a[i / 4][i % 4] = stage.a.at(top + i / 4 * 16 + A::row(i % 4), k + A::column(i % 4));
#pragma unroll
    for (int j = 0; j < Columns / 4; j++)
      b[j / 2][j % 2] = stage.b.at(left + j / 2 * 8 + B::column(0), k + B::row(j % 2));
  }

  __device__ void add_to(Sums& sums, int i, int j) const {
    mma::multiply(sums, A{{a[i][0], a[i][1], a[i][2], a[i][3]}}, B{{b[j][0], b[j][1]}});
  }
};

// Launch a block for each tile, with shared memory for the stages and, in their place, for a tile of C.
template <typename T, Major OrderA, Major OrderB, typename Out, bool IsScaled, int WidthA, int WidthB, int WidthC,
          int Rows, int Columns, int Depth, int Stages, int WarpsDown, int WarpsAcross,
          int Threads = 32 * WarpsDown * WarpsAcross>
__global__ void __launch_bounds__(Threads)
    matmul_mma(const T* a, const T* b, Out* c, const float* a_scales, const float* b_scales, float scale,
               const __grid_constant__ Problem p) {
  constexpr int warp_rows = Rows / WarpsDown, warp_columns = Columns / WarpsAcross;
  using WarpOperands = Operands<T, OrderA, OrderB, warp_rows, warp_columns>;
  constexpr int products = Depth / WarpOperands::depth;
  static_assert(products % 2 == 0 && Stages >= 2);
  struct Stage {
    Tile<T, OrderA, Rows, Depth> a;
    Tile<T, OrderB, Columns, Depth> b;
  }* stages = gpu::external_memory<Stage>();
  Work work = place_work<Rows, Columns, Depth>(blockIdx.x, p);
  int warp = threadIdx.x / gpu::warp_size;
  int warp_top = warp / WarpsAcross * warp_rows, warp_left = warp % WarpsAcross * warp_columns;

  Strip<T, OrderA, Rows, Depth, WidthA, Threads> from_a(a, p.a, work, work.top, p.m);
  Strip<T, OrderB, Columns, Depth, WidthB, Threads> from_b(b, p.b, work, work.left, p.n);
  int unfetched = min(work.steps.end * Depth, p.k) - work.steps.begin * Depth;
  auto start = [&](Stage& stage) {
    if (unfetched > 0) from_a.start_next(stage.a, unfetched), from_b.start_next(stage.b, unfetched);
    unfetched -= Depth;
  };
  auto finish = [&](Stage& stage) {
    if (unfetched > -Depth) from_a.finish(stage.a), from_b.finish(stage.b);
    commit_loads();
  };

  wait_for_previous_kernel();
#pragma unroll
  for (int stage = 0; stage < Stages - 1; stage++) start(stages[stage]), finish(stages[stage]);
  wait_for_loads<Stages - 2>();
  start(stages[Stages - 1]);

  // One set of operands is loaded while the other is multiplied, across the barrier too.
  typename WarpOperands::Sums sums[warp_rows / 16][warp_columns / 8] = {};
  WarpOperands operands[2];
  operands[0].load(stages[0], warp_top, warp_left, 0);
  gpu::Ring<Stages> reading;
  int filling = Stages - 1;
#pragma unroll 1
  for (int step = work.steps.begin; step < work.steps.end; step++) {
#pragma unroll
    for (int product = 0; product < products; product++) {
      if (product == products - 1) {
        finish(stages[filling]);
        wait_for_loads<Stages - 2>();
        filling = reading.slot;
        reading.advance();
      }
      int next = (product + 1) % products;
      operands[next % 2].load(stages[reading.slot], warp_top, warp_left, next * WarpOperands::depth);
      if (product == products - 1) start(stages[filling]);
#pragma unroll
      for (int j = 0; j < warp_columns / 8; j++) {
#pragma unroll
        for (int i = 0; i < warp_rows / 16; i++) operands[product % 2].add_to(sums[i][j], i, j);
      }
    }
  }
  commit_loads();
  wait_for_loads<0>();

  // A lane's sums are scattered. By way of shared memory they leave in whole rows.
  auto& staged = *gpu::external_memory<gpu::SwizzledTile<Out, Rows, Columns>>();
  Scales scales = {a_scales, b_scales, scale};
#pragma unroll
  for (int i = 0; i < warp_rows / 16; i++) {
#pragma unroll
    for (int j = 0; j < warp_columns / 4; j++) {
      auto& sum = sums[i][j / 2];
      int first = j % 2 * 2, row = warp_top + 16 * i + sum.row(first),
          column = warp_left + j / 2 * 8 + sum.column(first);
      gpu::Vector<Out, 2> pair;
#pragma unroll
      for (int half = 0; half < 2; half++) {
        float value = sum[first + half];
        if (IsScaled)
          value = value * scales.of_column(work, work.left + column + half, p) * scales.of_row(work, work.top + row, p);
        pair[half] = Out(value);
      }
      reinterpret_cast<decltype(pair)&>(staged(row, column)) = pair;
    }
  }
  gpu::barrier();
  Result(c, work, p).template copy<WidthC, Threads>(work.top, work.left, staged, threadIdx.x);
}
