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

// Where the rows of C are not multiples of 16 bytes, TMA cannot store them, and threads do. Small tiles take little
// time beside their start and end, so an SM then holds several `Blocks`, each with a lone producer warp.
template <typename A, typename B, Major OrderA, Major OrderB, typename Out, bool IsTransposed, bool StoresByTma,
          int Groups, int Columns, int Depth, int Stages, int Cluster, int Blocks>
struct Design {
  static constexpr int rows = 64 * Groups, cluster = Cluster, blocks = Blocks;
  static constexpr int threads = Groups * gpu::warpgroup_size + (Blocks > 1 ? gpu::warp_size : gpu::warpgroup_size);
  // A warp's results leave in panels of this many columns.
  static constexpr int panel = Columns % 64 == 0 && sizeof(Out) == 2 ? 64 : Columns % 32 == 0 ? 32 : 16;
  using TileOfA = OperandTile<A, OrderA, rows, Depth>;
  using TileOfB = OperandTile<B, OrderB, Columns, Depth>;
  using Panel = gpu::SwizzledTile<Out, IsTransposed ? panel : 16, IsTransposed ? 16 : panel>;
  // A block fetches this many of the rows of each of B's panels.
  static constexpr int share = (OrderB == Major::k ? Columns : Depth) / Cluster;

  // Maps have four dimensions: two of batches, and then the matrix as it lies in memory.
  using MapOfA = tma::Map<TileOfA, 4>;
  using MapOfB = tma::Map<gpu::SwizzledTile<B, share, TileOfB::panel_columns>, 4>;
  using Output = Conditional<StoresByTma, tma::Map<Panel, 4>, Out*>;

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

  // Sends off a warp's 16 rows, a panel at a time, but for the columns that the tile has moved back over.
  __device__ __forceinline__ static void write(const Output& c, const wgmma::Accumulator<float, Columns>& sums, int top,
                                               int left, Panel* buffers, tma::StoreQueue<Panel, 2>& stores,
                                               const Work& work, const Problem& p) {
    auto buffer = [&](unsigned column) -> Panel& { return buffers[column / panel % 2]; };
    auto fill = [&](int column) {
      gpu::syncwarp(), wgmma::store<IsTransposed>(buffer(column), sums, column), gpu::syncwarp();
    };
    if constexpr (!StoresByTma && !IsTransposed && is_worth_realigning<Out, Columns>) {
      auto element = [&](int row, unsigned column) -> Out& { return buffer(column)(row, column % panel); };
      Result result(c, work, p);
      result.template copy_realigned<gpu::warp_size, 16, Columns, panel>(top, left, work.left - left, gpu::lane_id(),
                                                                         fill, element);
    } else {
#pragma unroll
      for (int column = 0; column < Columns; column += panel) {
        if (left + column < work.left || left + column >= p.n) continue;
        auto [y, x] = in_memory<IsTransposed ? Major::mn : Major::k>(top, left + column);
        if constexpr (StoresByTma) {
          auto fill_free = [&](Panel& free) { wgmma::store<IsTransposed>(free, sums, column); };
          stores.store(c, fill_free, work.slice * p.outer + work.outer, work.inner, y, x);
        } else {
          fill(column);
          Result<Out, IsTransposed>(c, work, p).template copy<1, gpu::warp_size>(y, x, buffer(column), gpu::lane_id());
        }
      }
    }
  }

  __device__ __forceinline__ static void consume(Shared& shared, int warp, const Output& c, Scales scales,
                                                 const Problem& p) {
    gpu::Ring<Stages> ring;
    tma::StoreQueue stores(shared.c[warp]);
    auto release = [&](gpu::Ring<Stages> stage) {  // One thread speaks for its warpgroup to each block.
      if (warp % 4 >= Cluster || gpu::lane_id()) return;
      if constexpr (Cluster == 1) shared.pipeline.release(stage);
      else shared.pipeline.release(stage, warp % 4);
    };
    auto start = [&](auto& sums, int column, bool accumulate) {
      wgmma::fence(sums);
#pragma unroll
      for (int k = 0; k < Depth; k += 32 / sizeof(A)) {
        auto [a_row, a_column] = in_memory<OrderA>(warp / 4 * 64, k);
        auto [b_row, b_column] = in_memory<OrderB>(column, k);
        wgmma::multiply(sums, wgmma::describe<OrderA>(shared.a[ring.slot], a_row, a_column),
                        wgmma::describe<OrderB>(shared.b[ring.slot], b_row, b_column), accumulate || k);
      }
      wgmma::commit();
    };

    wgmma::Accumulator<float, Columns> sums;
    for (int tile : gpu::TileScheduler<Cluster>(p.tiles(Cluster * rows, Columns))) {
      Work work = gpu::warp::broadcast(place_work<Cluster * rows, Columns, Depth>(tile, p));
      int steps = work.steps.end - work.steps.begin, top = corner(work, p).x + 16 * warp, left = corner(work, p).y;
      if constexpr (sizeof(A) == 2) {
        gpu::Ring<Stages> previous;
        for (int step = 0; step < steps; step++, previous = ring, ring.advance()) {
          shared.pipeline.wait(ring);
          start(sums, 0, step > 0);
          wgmma::wait<1>();  // This step's products run on while the last step's stage is refilled.
          if (step) release(previous);
        }
        wgmma::wait<0>(sums);
        release(previous);
      } else {
        // The scales are fetched while the first stage is on its way. One for all columns spares a load for each.
        int row = top + gpu::lane_id() / 4;
        float common = p.b_scales.mn ? 1 : scales.of_column(work, 0, p);
        float row_scales[] = {common * scales.of_row(work, row, p), common * scales.of_row(work, row + 8, p)};
        // The tensor cores add fp8's products with only 14 bits, so each step's sums are added again, as true floats.
        constexpr int span = Columns > 192 ? Columns / 2 : Columns;
        wgmma::Accumulator<float, span> part;
        sums = {};
        for (int step = 0; step < steps; step++, ring.advance()) {
          shared.pipeline.wait(ring);
#pragma unroll
          for (int column = 0; column < Columns; column += span) {
            start(part, column, false);
            wgmma::wait<0>(part);
            if (column + span == Columns) release(ring);
#pragma unroll
            for (int i = 0; i < part.size; i++) sums[column / 2 + i] += part[i];
          }
        }
        if (scales.columns && p.b_scales.mn) {
#pragma unroll
          for (int i = 0; i < sums.size; i++) sums[i] *= scales.of_column(work, left + sums.column(i), p);
        }
#pragma unroll
        for (int i = 0; i < sums.size; i++) sums[i] *= row_scales[i / 2 % 2];
      }

      if (top >= own_top(work) && top < p.m) write(c, sums, top, left, shared.c[warp], stores, work, p);
    }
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
    if constexpr (Design::blocks == 1) gpu::become_producer<Groups>();
    if (warp % 4 == 0 && gpu::cluster::elect_one()) Design::produce(shared, a, b, p);
  } else {
    if constexpr (Design::blocks == 1) gpu::become_consumer<Groups>();
    Design::consume(shared, warp, c, {a_scales, b_scales, scale}, p);
  }
}
