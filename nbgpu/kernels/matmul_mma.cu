// C = A B on a warp's tensor cores. A block makes one tile of C from strips of A and B, which pass through a ring of
// stages in shared memory: later ones are on their way while the warps multiply the first.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <nbgpu/memory.cuh>
#include <nbgpu/mma.cuh>

#include "tiles.cuh"

namespace mma = gpu::mma;

constexpr bool is_ampere_or_later = __CUDA_ARCH__ >= 800;

// Each row's 16-byte pieces change places, so that eight rows of one column lie in eight different sets of banks.
template <typename T, int Rows, int Columns>
struct Tile {
  T elements[Rows * Columns];

  __device__ T* at(unsigned row, unsigned column) {
    unsigned turn = Columns >= 64 ? row % 8 : row / 2 % 4;
    return elements + row * Columns + (column ^ 8 * turn);
  }
};

// One thread's part in bringing tiles of a matrix to shared memory. What lies outside the matrix becomes zero.
template <typename T, int Rows, int Columns, int Width, int Threads>
struct Fetcher {
  static constexpr int across = Columns / Width, step = Threads / across, count = Rows / step;
  static constexpr bool is_async = is_ampere_or_later && Width > 1;  // Otherwise it goes through registers.
  static_assert(Threads % across == 0 && Rows % step == 0, "the threads must share a tile evenly");
  int row = threadIdx.x / across, column = threadIdx.x % across * Width;
  using Piece = gpu::Vector<T, Width>;
  Piece held[is_async ? 1 : count];

  __device__ void start(Tile<T, Rows, Columns>& tile, const T* corner, long long stride, int height, int breadth) {
    const T* source = corner + row * stride + column;
    int rows_left = column < breadth ? height - row : 0;
#pragma unroll
    for (int i = 0; i < count; i++, source += step * stride) {
      asm("" : "+l"(source));  // Or the compiler works each address out from the start, at three times the cost.
      bool is_inside = i * step < rows_left;
      if constexpr (is_async) {
        constexpr auto hint = Width == 8 ? gpu::CacheOperation::global : gpu::CacheOperation::always;
        gpu::async_copy<Width, hint>(tile.at(row + i * step, column), source, is_inside ? Width : 0);
      } else {
        held[i] = is_inside ? gpu::ldg(reinterpret_cast<const Piece*>(source)) : Piece{};
      }
    }
  }

  __device__ void finish(Tile<T, Rows, Columns>& tile) {
#pragma unroll
    for (int i = 0; i < (is_async ? 0 : count); i++) gpu::store<Width>(tile.at(row + i * step, column), held[i]);
  }
};

// A warp's operands for 16 steps along K.
template <typename T, int Rows, int Columns>
struct Operands {
  gpu::Vector<unsigned, 4> a[Rows / 16], b[Columns / 16];

  template <typename Stage>
  __device__ void load(Stage& stage, int top, int left, int depth) {
    int row = gpu::lane_id() % 16, column = gpu::lane_id() / 16 * 8;
#pragma unroll
    for (int i = 0; i < Rows / 16; i++) a[i] = mma::load_matrix<4>(stage.a.at(top + 16 * i + row, depth + column));
#pragma unroll
    for (int j = 0; j < Columns / 16; j++) {
      b[j] = mma::load_matrix<4, true>(stage.b.at(depth + row, left + 16 * j + column));
    }
  }

  __device__ void add_to(mma::Accumulator<float, 16, 8> (&sums)[Rows / 16][Columns / 8]) const {
#pragma unroll
    for (int j = 0; j < Columns / 8; j++) {
#pragma unroll
      for (int i = 0; i < Rows / 16; i++) {
        unsigned upper = b[j / 2][j % 2 * 2], lower = b[j / 2][j % 2 * 2 + 1];
        if constexpr (is_ampere_or_later) {
          mma::A<T, 16, 16> factor = {{a[i][0], a[i][1], a[i][2], a[i][3]}};
          mma::multiply(sums[i][j], factor, mma::B<T, 16, 8>{{upper, lower}});
        } else {
          mma::multiply(sums[i][j], mma::A<T, 16, 8>{{a[i][0], a[i][1]}}, mma::B<T, 8, 8>{{upper}});
          mma::multiply(sums[i][j], mma::A<T, 16, 8>{{a[i][2], a[i][3]}}, mma::B<T, 8, 8>{{lower}});
        }
      }
    }
  }
};

__device__ int at_most(long long count, int limit) { return min(count, 1LL * limit); }

// `T` is half or __nv_bfloat16. The widths are 1, 2, 4 or 8 elements: `WidthA` divides `k` and the alignment of `a`,
// and `WidthB` divides `n` and the alignments of `b` and `c`.
// Launch a block for each tile of C, with `32 * WarpsDown * WarpsAcross` threads and
// `2 * Stages * Depth * (Rows + Columns)` bytes of shared memory. `Out` is `T`, or float for slices of K.
template <typename T, typename Out, int WidthA, int WidthB, int Rows, int Columns, int Depth, int Stages,
          int WarpsDown, int WarpsAcross>
__global__ void __launch_bounds__(32 * WarpsDown * WarpsAcross)
    matmul_mma(const T* a, const T* b, Out* c, long long m, long long n, long long k) {
  constexpr int threads = 32 * WarpsDown * WarpsAcross;
  constexpr int warp_rows = Rows / WarpsDown, warp_columns = Columns / WarpsAcross;
  struct Stage {
    Tile<T, Rows, Depth> a;
    Tile<T, Depth, Columns> b;
  };
  using Result = Tile<T, Rows, Columns>;
  static_assert(Depth % 32 == 0 && Stages >= 2 && sizeof(Result) <= Stages * sizeof(Stage));
  Stage* stages = gpu::external_memory<Stage>();

  // Blocks go down a band of a few tiles before they go across, so that those that run together share L2.
  constexpr unsigned band = 8;
  unsigned tiles_down = (m + Rows - 1) / Rows, tiles_across = (n + Columns - 1) / Columns;
  unsigned first = blockIdx.x / tiles_across / band * band, place = blockIdx.x - first * tiles_across;
  unsigned band_rows = min(band, tiles_down - first);
  long long top = 1LL * (first + place % band_rows) * Rows, left = 1LL * (place / band_rows) * Columns;
  int height = at_most(m - top, Rows), breadth = at_most(n - left, Columns);
  int warp_top = gpu::warp_id() / WarpsAcross * warp_rows, warp_left = gpu::warp_id() % WarpsAcross * warp_columns;

  Fetcher<T, Rows, Depth, WidthA, threads> from_a;
  Fetcher<T, Depth, Columns, WidthB, threads> from_b;
  a += top * k, b += left;
  long long unfetched = k;
  constexpr bool is_sliced = sizeof(Out) > sizeof(T);
  if constexpr (is_sliced) {
    Slice slice = place_slice<Depth>(k);
    a += slice.start, b += slice.start * n, c += blockIdx.y * m * n, unfetched = slice.length;
  }
  auto start = [&](Stage& stage) {
    int depth = at_most(unfetched, Depth);
    from_a.start(stage.a, a, k, height, depth);
    from_b.start(stage.b, b, n, depth, breadth);
    a += Depth, b += Depth * n, unfetched -= Depth;
  };
  auto finish = [&](Stage& stage) {
    from_a.finish(stage.a);
    from_b.finish(stage.b);
    if constexpr (is_ampere_or_later) gpu::async_copy_commit_group<T>();
  };
  auto wait_for_oldest = [] {
    if constexpr (is_ampere_or_later) gpu::async_copy_wait_group<Stages - 2>();
    gpu::barrier();
  };

#pragma unroll
  for (int stage = 0; stage < Stages - 1; stage++) start(stages[stage]), finish(stages[stage]);
  wait_for_oldest();
  start(stages[Stages - 1]);

  // One set of operands is loaded while the other is multiplied, across the barrier too.
  mma::Accumulator<float, 16, 8> sums[warp_rows / 16][warp_columns / 8] = {};
  Operands<T, warp_rows, warp_columns> operands[2];
  operands[0].load(stages[0], warp_top, warp_left, 0);
  int reading = 0, filling = Stages - 1;
#pragma unroll 1
  while (unfetched + Stages * Depth > 0) {
#pragma unroll
    for (int step = 0; step < Depth / 16; step++) {
      if (step == Depth / 16 - 1) {
        finish(stages[filling]);
        wait_for_oldest();
        filling = reading;
        reading = reading == Stages - 1 ? 0 : reading + 1;
      }
      operands[(step + 1) % 2].load(stages[reading], warp_top, warp_left, 16 * (step + 1) % Depth);
      if (step == Depth / 16 - 1) start(stages[filling]);
      operands[step % 2].add_to(sums);
    }
  }
  if constexpr (is_ampere_or_later) gpu::async_copy_wait_all<T>();
  gpu::barrier();

  auto for_each_pair = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < warp_rows / 16; i++) {
#pragma unroll
      for (int j = 0; j < warp_columns / 8; j++) {
        auto& sum = sums[i][j];
#pragma unroll
        for (int index = 0; index < sum.size; index += 2) {
          visit(warp_top + 16 * i + sum.row(index), warp_left + 8 * j + sum.column(index), sum[index], sum[index + 1]);
        }
      }
    }
  };
  c += top * n + left;
  if constexpr (is_sliced) {
    for_each_pair([&](int row, int column, float first, float second) {
      if (row < height && column < breadth) c[row * n + column] = first;
      if (row < height && column + 1 < breadth) c[row * n + column + 1] = second;
    });
  } else {
    // A lane's sums are scattered. By way of shared memory they leave in whole rows.
    Result& result = *reinterpret_cast<Result*>(stages);
    for_each_pair([&](int row, int column, float first, float second) {
      gpu::store<2>(result.at(row, column), {T(first), T(second)});
    });
    gpu::barrier();
    if (from_b.column >= breadth) return;
    c += from_b.row * n + from_b.column;
#pragma unroll 8
    for (int row = from_b.row; row < height; row += from_b.step, c += from_b.step * n) {
      gpu::store<WidthB>(c, gpu::load<WidthB>(result.at(row, from_b.column)));
    }
  }
}
