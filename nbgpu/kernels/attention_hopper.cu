// Attention on Hopper. One thread brings queries, keys and values by TMA, and each of `Groups` warpgroups takes 64
// queries through them. The tensor cores should never wait for a softmax, so two things overlap with it:
//
//   within a warpgroup   the weights of one tile of keys multiply its values while the next tile's scores are weighed;
//   between warpgroups   they take turns to start their products, so one weighs while another multiplies.
//
// Blocks stay for tile after tile of queries, and the overlap carries on from each tile into the next.
#include <nbgpu/cluster.cuh>
#include <nbgpu/pipeline.cuh>
#include <nbgpu/tma.cuh>
#include <nbgpu/wgmma.cuh>

#include "attention.cuh"

namespace tma = gpu::tma;
namespace wgmma = gpu::wgmma;
using gpu::Major;

// Maps have four dimensions: batch, head, token and width.
template <typename T, int Rows, int Columns>
using MapOf = tma::Map<gpu::SharedTile<T, Rows, Columns>, 4>;

template <typename T, int Width, int Groups, int Keys, int Stages>
struct Shared {
  gpu::SharedTile<T, 64 * Groups, Width> q[2];
  gpu::SharedTile<T, Keys, Width> k[Stages], v[Stages];
  gpu::SharedTile<T, 16, 64> out[4 * Groups][1];  // Each warp sends its results off by itself.
  Work work[2];                                   // What each tile of queries is. One with no steps ends the block.
  gpu::Pipeline<2> queries;
  gpu::Pipeline<Stages> keys, values;
};

// A lone warpgroup has none to take turns with, so an SM may hold several such `Blocks`, each with one producer warp.
template <typename T, int Width, bool IsCausal, bool IsSliced, int Groups, int Keys, int Stages, int Blocks>
__global__ void __launch_bounds__(Groups > 1 ? (Groups + 1) * 128 : 128 + 32, Blocks)
    attention_hopper(const __grid_constant__ MapOf<T, 64 * Groups, Width> q,
                     const __grid_constant__ MapOf<T, Keys, Width> k, const __grid_constant__ MapOf<T, Keys, Width> v,
                     const __grid_constant__ Conditional<IsSliced, float*, MapOf<T, 16, 64>> out, float scale,
                     unsigned* counter, Problem p) {
  auto& shared = *gpu::external_memory<Shared<T, Width, Groups, Keys, Stages>>();
  // A shuffle tells the compiler that the whole warp agrees, so that descriptors stay in uniform registers.
  int warp = gpu::warp::broadcast(int(threadIdx.x / gpu::warp_size)), group = warp / 4;
  if (threadIdx.x == 0) {
    tma::prefetch(q), tma::prefetch(k), tma::prefetch(v);
    shared.queries.init(4 * Groups), shared.keys.init(4 * Groups), shared.values.init(4 * Groups);
    gpu::fence_mbarrier_init();
  }
  gpu::barrier();
  wait_for_previous_kernel();
  gpu::Ring<2> q_ring;
  gpu::Ring<Stages> k_ring, v_ring;

  if (group == Groups) {
    gpu::become_producer<Groups>();
    if (warp % 4 || !gpu::cluster::elect_one()) return;
    for (int tile : gpu::TileScheduler(p.tiles(64 * Groups), counter)) {
      Work work = place_work<64 * Groups, Keys, IsCausal>(tile, p);
      gpu::Mbarrier& full = shared.queries.acquire(q_ring);
      shared.work[q_ring.slot] = work;
      full.arrive_expect_tx(sizeof(shared.q[0]));
      tma::load(shared.q[q_ring.slot], q, full, work.batch, work.head, work.first_query, 0);
      q_ring.advance();
      for (int step = work.steps.begin, head = work.head / p.group; step < work.steps.end; step++, k_ring.advance()) {
        constexpr int bytes = sizeof(shared.k[0]);
        tma::load(shared.k[k_ring.slot], k, shared.keys.acquire(k_ring, bytes), work.batch, head, step * Keys, 0);
        tma::load(shared.v[k_ring.slot], v, shared.values.acquire(k_ring, bytes), work.batch, head, step * Keys, 0);
      }
    }
    gpu::Mbarrier& full = shared.queries.acquire(q_ring);
    shared.work[q_ring.slot].steps.end = 0;
    full.arrive();
    return;
  }

  gpu::become_consumer<Groups>();
  gpu::Turns<Groups> turns(group);
  tma::StoreQueue stores(shared.out[warp]);
  wgmma::Accumulator<float, Keys> scores;
  wgmma::Fragment<T> weights[Keys / 16];
  wgmma::Accumulator<float, Width> sums = {};
  bool has_sums = false;  // If not, the next product overwrites them.

  auto release = [](auto& pipeline, auto& ring) {  // One lane speaks for its warp.
    if (gpu::lane_id() == 0) pipeline.release(ring);
    ring.advance();
  };
  auto next_work = [&] {
    shared.queries.wait(q_ring);
    Work work = gpu::warp::broadcast(shared.work[q_ring.slot]);
    gpu::syncwarp();
    return work;
  };
  auto start_scores = [&] {
    wgmma::fence(scores);
#pragma unroll
    for (int i = 0; i < Width; i += 16) {
      wgmma::multiply(scores, wgmma::describe<Major::k>(shared.q[q_ring.slot], 64 * group, i),
                      wgmma::describe<Major::k>(shared.k[k_ring.slot], 0, i), i > 0);
    }
    wgmma::commit();
  };
  auto start_sums = [&] {
    shared.values.wait(v_ring);
    wgmma::fence(sums, weights);
#pragma unroll
    for (int i = 0; i < Keys; i += 16) {
      wgmma::multiply(sums, weights[i / 16], wgmma::describe<Major::mn>(shared.v[v_ring.slot], i), has_sums || i);
    }
    wgmma::commit();
    has_sums = true;
  };
  // Makes the weights of one tile of keys. Meanwhile, if it `has_weights` from the tile before, adds those to the sums.
  auto advance = [&](const Work& work, int step, OnlineSoftmax& softmax, bool has_weights) {
    shared.keys.wait(k_ring);
    turns.wait();
    start_scores();
    if (has_weights) start_sums();
    turns.pass();
    has_weights ? wgmma::wait<1>(scores) : wgmma::wait<0>(scores);
    release(shared.keys, k_ring);
    mask<IsCausal>(scores.registers, work.first_query + 16 * warp, step * Keys, p.keys);
    softmax.weigh(scores.registers, scale);
    if (has_weights) {
      wgmma::wait<0>(sums, scores, weights);
      release(shared.values, v_ring);
    }
#pragma unroll
    for (int i = 0; i < Keys; i += 16) weights[i / 16] = wgmma::to_fragment<T>(scores, i);
  };
  auto write = [&](const Work& work, OnlineSoftmax& softmax) {
    int first_query = work.first_query + 16 * warp;
    softmax.finish(sums.registers);
    if constexpr (IsSliced) {
      softmax.write(out, sums.registers, first_query, work, p);
    } else {
#pragma unroll
      for (int column = 0; column < Width; column += 64) {
        auto fill = [&](auto& tile) { wgmma::store(tile, sums, column); };
        stores.store(out, fill, work.batch, work.head, first_query, column);
      }
    }
  };

  Work work = next_work();
  OnlineSoftmax softmax;
  advance(work, work.steps.begin, softmax, false);
  while (true) {
    for (int step = work.steps.begin + 1; step < work.steps.end; step++) {
      advance(work, step, softmax, true);
      softmax.correct(sums.registers);
    }
    release(shared.queries, q_ring);
    Work next = next_work();
    if (next.steps.end == 0) break;
    OnlineSoftmax next_softmax;
    advance(next, next.steps.begin, next_softmax, true);  // This completes the sums of `work`.
    write(work, softmax);
    work = next, softmax = next_softmax, has_sums = false;
  }
  start_sums();
  wgmma::wait<0>(sums);
  write(work, softmax);
}
