// C = A B on Hopper. One thread keeps a ring of stages full by TMA, while `Groups` warpgroups each multiply 64 rows of
// what it has brought. Blocks stay for tile after tile, so that the next one's loads overlap the last one's stores.
// The blocks of a cluster work on tiles one above another, and each fetches its share of B for all.
#include <nbgpu/cluster.cuh>
#include <nbgpu/pipeline.cuh>
#include <nbgpu/tma.cuh>
#include <nbgpu/wgmma.cuh>

#include "matmul.cuh"

namespace tma = gpu::tma;
namespace wgmma = gpu::wgmma;

// TMA stores C if `StoreWidth` elements of it, which divide its rows, make 16 bytes. Otherwise threads do.
// Small tiles take little time beside their start and end, so an SM may hold several `Blocks`.
template <typename A, typename B, Major OrderA, Major OrderB, typename Out, bool IsTransposed, int StoreWidth,
          int Groups, int Columns, int Depth, int Stages, int Cluster, int Blocks, bool DefersStores>
struct Design {
  static constexpr int rows = 64 * Groups, cluster = Cluster, blocks = Blocks;
  // Only a whole warpgroup can hand its registers to the consumers. Otherwise the producer is one warp.
  static constexpr bool moves_registers = Groups > 1 && Blocks == 1;
  static constexpr int threads = (4 * Groups + (moves_registers ? 4 : 1)) * gpu::warp_size;
  // A warp's results leave in panels of this many columns.
  static constexpr int panel = Columns % 64 == 0 && sizeof(Out) == 2 ? 64 : Columns % 32 == 0 ? 32 : 16;
  using TileOfA = OperandTile<A, OrderA, rows, Depth>;
  using TileOfB = OperandTile<B, OrderB, Columns, Depth>;
  using Panel = gpu::SwizzledTile<Out, IsTransposed ? panel : 16, IsTransposed ? 16 : panel>;
  // A block fetches this many of the rows of each of B's panels.
  static constexpr int share = (OrderB == Major::k ? Columns : Depth) / Cluster;
  using Sums = wgmma::Accumulator<float, Columns>;

  // Maps have four dimensions: two of batches, and then the matrix as it lies in memory.
  using MapOfA = tma::Map<TileOfA, 4>;
  using MapOfB = tma::Map<gpu::SwizzledTile<B, share, TileOfB::panel_columns>, 4>;
  using Output = Conditional<StoreWidth == widest<Out>, tma::Map<Panel, 4>, Out*>;

  struct Shared {
    TileOfA a[Stages];
    TileOfB b[Stages];
    Panel c[4 * Groups][2];
    gpu::Pipeline<Stages> pipeline;
  };

  // TMA is slower to fill in what lies outside a matrix than to load, and one slow tile would hold up its wave. So a
  // tile at the edge moves back inside, by whole warps and panels, and leaves what it then shares to its neighbour.
  __device__ static int moved_back(int first, int extent, int size, int unit) {
    return max(min(first, ceiling(size, unit) * unit - extent), 0);
  }
  __device__ static int own_top(const Work& work) { return work.top + blockIdx.x % Cluster * rows; }
  __device__ static int2 corner(const Work& work, const Problem& p) {
    return {moved_back(own_top(work), rows, p.m, OrderA == Major::k ? 16 : 64),
            moved_back(work.left, Columns, p.n, panel)};
  }

  __device__ __forceinline__ static void produce(Shared& shared, const MapOfA& a, const MapOfB& b, const Problem& p) {
    int rank = blockIdx.x % Cluster;
    gpu::Ring<Stages> ring;
    for (int tile : gpu::TileScheduler<Cluster>(p.tiles(Cluster * rows, Columns))) {
      Work work = place_work<Cluster * rows, Columns, Depth>(tile, p);
      int2 first = corner(work, p);
      for (int step = work.steps.begin; step < work.steps.end; step++, ring.advance()) {
        gpu::Mbarrier& full = shared.pipeline.acquire(ring, sizeof(TileOfA) + sizeof(TileOfB));
        auto [a_row, a_column] = in_memory<OrderA>(first.x, step * Depth);
        auto [b_row, b_column] = in_memory<OrderB>(first.y, step * Depth);
        tma::load(shared.a[ring.slot], a, full, work.outer, work.inner, a_row, a_column);
#pragma unroll
        for (int i = 0; i < TileOfB::panels; i++) {
          B* place = shared.b[ring.slot].panel(i) + rank * share * TileOfB::panel_columns;
          int row = b_row + rank * share, column = b_column + i * TileOfB::panel_columns;
          if constexpr (Cluster == 1) tma::load(place, b, full, work.outer, work.inner, row, column);
          else tma::load_multicast(place, b, full, (1 << Cluster) - 1, work.outer, work.inner, row, column);
        }
      }
    }
    if constexpr (Cluster > 1) shared.pipeline.drain(ring);
  }

  // One warp's way to C. Its 16 rows of a tile leave a panel at a time, through two buffers. That takes as long as
  // several steps along K, so with `DefersStores` they wait in registers, rounded, and leave during the next tile.
  class Writer {
   public:
    __device__ Writer(const Output& c, Panel (&buffers)[2], const Problem& p)
        : c_(c), p_(p), buffer_(buffers[0]), stores_(buffers) {}

    __device__ __forceinline__ void take(const Sums& sums, const Work& work, int top, int left) {
      work_ = work, top_ = top, left_ = left;
      begin_ = work.left - left, end_ = top >= own_top(work) && top < p_.m ? min(p_.n - left, Columns) : 0;
      if constexpr (DefersStores) {
#pragma unroll
        for (int i = 0; i < Columns / 16; i++) rounded_[i] = wgmma::to_fragment<Out>(sums, 16 * i);
      } else {
        write(sums, end_);
      }
    }

    // Writes one waiting panel, or as many as it takes to finish within so many `calls`.
    __device__ __forceinline__ void catch_up(int calls) {
      if constexpr (DefersStores) {
        if (begin_ < end_) write(rounded_, max(begin_ + 1, end_ - (calls - 1) * panel));
      }
    }

   private:
    template <typename Results>
    __device__ __forceinline__ void write(const Results& results, int end) {
#pragma unroll
      for (int column = 0; column < Columns; column += panel) {
        if (column < begin_ || column >= end) continue;
        auto [y, x] = in_memory<IsTransposed ? Major::mn : Major::k>(top_, left_ + column);
        auto fill = [&](Panel& buffer) { wgmma::store<IsTransposed>(buffer, results, column); };
        if constexpr (StoreWidth == widest<Out>) {
          stores_.store(c_, fill, work_.slice * p_.outer + work_.outer, work_.inner, y, x);
        } else {
          gpu::syncwarp(), fill(buffer_), gpu::syncwarp();
          Result<Out, IsTransposed> result(c_, work_, p_);
          result.template copy<StoreWidth, gpu::warp_size>(y, x, buffer_, gpu::lane_id());
        }
        begin_ = column + panel;
      }
    }

    const Output& c_;
    const Problem& p_;
    Panel& buffer_;
    tma::StoreQueue<Panel, 2> stores_;
    wgmma::Fragment<Out> rounded_[Columns / 16];
    Work work_;
    int top_, left_, begin_ = 0, end_ = 0;  // The last two span the tile's columns that are still to write.
  };

  __device__ __forceinline__ static void consume(Shared& shared, int warp, const Output& c, Scales scales,
                                                 const Problem& p) {
    Writer writer(c, shared.c[warp], p);
    gpu::Ring<Stages> to_start, to_release;
    auto start = [&](Sums& sums, bool accumulate) {  // The next step's products.
      shared.pipeline.wait(to_start);
      wgmma::fence(sums);
#pragma unroll
      for (int k = 0; k < Depth; k += 32 / sizeof(A)) {
        auto [a_row, a_column] = in_memory<OrderA>(warp / 4 * 64, k);
        auto [b_row, b_column] = in_memory<OrderB>(0, k);
        wgmma::multiply(sums, wgmma::describe<OrderA>(shared.a[to_start.slot], a_row, a_column),
                        wgmma::describe<OrderB>(shared.b[to_start.slot], b_row, b_column), accumulate || k);
      }
      wgmma::commit();
      to_start.advance();
    };
    auto release = [&] {  // The oldest step's stage. One thread speaks for its warpgroup to each block.
      if (warp % 4 < Cluster && gpu::lane_id() == 0) {
        if constexpr (Cluster == 1) shared.pipeline.release(to_release);
        else shared.pipeline.release(to_release, warp % 4);
      }
      to_release.advance();
    };

    Sums sums;
    for (int tile : gpu::TileScheduler<Cluster>(p.tiles(Cluster * rows, Columns))) {
      Work work = gpu::warp::broadcast(place_work<Cluster * rows, Columns, Depth>(tile, p));
      int steps = work.steps.end - work.steps.begin, top = corner(work, p).x + 16 * warp, left = corner(work, p).y;
      if constexpr (sizeof(A) == 2) {
        for (int step = 0; step < steps; step++) {
          start(sums, step > 0);
          wgmma::wait<1>();  // This step's products run on while the last step's stage is refilled.
          if (step > 0) release();
          writer.catch_up(steps - step);
        }
        wgmma::wait<0>(sums), release();
      } else {
        // The scales are fetched while the first stage is on its way. One for all columns spares a load for each.
        int row = top + gpu::lane_id() / 4;
        float common = p.b_scales.mn ? 1 : scales.of_column(work, 0, p);
        float row_scales[] = {common * scales.of_row(work, row, p), common * scales.of_row(work, row + 8, p)};
        // The tensor cores add fp8's products with only 14 bits, so each step's sums are added again, as true floats.
        // Two sets take turns: one is added while the other is being made.
        auto add = [&](const Sums& part) {
          release();
#pragma unroll
          for (int i = 0; i < sums.size; i++) sums[i] += part[i];
          wgmma::fence(sums);  // Or the compiler may put these off until `part` is in use again.
        };
        Sums even, odd;
        sums = {};
        start(even, false);
        for (int step = 2; step < steps; step += 2) {
          start(odd, false), wgmma::wait<1>(even), add(even);
          start(even, false), wgmma::wait<1>(odd), add(odd);
        }
        if (steps % 2) wgmma::wait<0>(even), add(even);
        else start(odd, false), wgmma::wait<1>(even), add(even), wgmma::wait<0>(odd), add(odd);
        if (scales.columns && p.b_scales.mn) {
#pragma unroll
          for (int i = 0; i < sums.size; i++) sums[i] *= scales.of_column(work, left + sums.column(i), p);
        }
#pragma unroll
        for (int i = 0; i < sums.size; i++) sums[i] *= row_scales[i / 2 % 2];
      }
      writer.take(sums, work, top, left);
    }
    writer.catch_up(1);
  }
};

template <typename Design, int Groups = Design::rows / 64>
__global__ void __launch_bounds__(Design::threads, Design::blocks)
    matmul_hopper(const __grid_constant__ typename Design::MapOfA a, const __grid_constant__ typename Design::MapOfB b,
                  const __grid_constant__ typename Design::Output c, const float* a_scales, const float* b_scales,
                  float scale, const __grid_constant__ Problem p) {
  auto& shared = *gpu::external_memory<typename Design::Shared>();
  // A shuffle tells the compiler that the whole warp agrees, so that descriptors stay in uniform registers.
  int warp = gpu::warp::broadcast(int(threadIdx.x / gpu::warp_size));
  if (threadIdx.x == 0) {
    tma::prefetch(a), tma::prefetch(b);
    shared.pipeline.init(Groups * Design::cluster);
    gpu::fence_mbarrier_init();
  }
  gpu::barrier();
  if constexpr (Design::cluster > 1) gpu::cluster::sync_relaxed();
  wait_for_previous_kernel();

  if (warp >= 4 * Groups) {
    if constexpr (Design::moves_registers) gpu::become_producer<Groups>();
    if (warp % 4 == 0 && gpu::cluster::elect_one()) Design::produce(shared, a, b, p);
  } else {
    if constexpr (Design::moves_registers) gpu::become_consumer<Groups>();
    Design::consume(shared, warp, c, {a_scales, b_scales, scale}, p);
  }
}
