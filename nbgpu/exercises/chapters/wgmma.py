"""Matrix descriptors, and a ring of stages between a producer and a consumer."""

import numpy as np

from nbgpu.exercises.catalog import exercise
from nbgpu.exercises.trial import Trial
from nbgpu.runtime.tensor_map import TensorMap
from nbgpu.sizes import WARP_SIZE, WARPGROUP_SIZE


@exercise(
    cases=(32,),
    label="64 rows of {} columns",
    hint="""Take the address of two elements and subtract. From tile[0][0] to tile[1][0] is one step along K, which is
    the leading offset. From tile[0][0] to tile[0][1] is eight rows, which is the stride offset.""",
    solution="""
    #include <cuda_fp16.h>
    #include <nbgpu/wgmma.cuh>
    namespace wgmma = gpu::wgmma;

    __global__ void gram(const half* input, float* output) {
      constexpr int height = 64, depth = 32;
      __shared__ __align__(16) half tile[depth / 8][height / 8][8][8];
      for (int index = threadIdx.x; index < height * depth; index += blockDim.x) {
        int row = index / depth, column = index % depth;
        tile[column / 8][row / 8][row % 8][column % 8] = input[index];
      }
      gpu::fence_async_shared();
      __syncthreads();  // The tile is full before the tensor cores read it.

      int leading_bytes = sizeof(tile[0]);    // To the next 16 bytes along K.
      int stride_bytes = sizeof(tile[0][0]);  // To the next 8 rows.
      auto start = wgmma::Descriptor<half, gpu::Major::k, 0>::at(tile[0][0][0], leading_bytes, stride_bytes);
      auto later = start + 16 * height;       // The first 16 columns of every row come before it.

      wgmma::Accumulator<float, height> sums = {};
      wgmma::fence(sums);
      wgmma::multiply(sums, start, start);
      wgmma::multiply(sums, later, later);
      wgmma::commit();
      wgmma::wait<0>(sums);
      for (int i = 0; i < sums.size; i++) output[sums.row(i) * height + sums.column(i)] = sums[i];
    }
    """,
)
def gram(trial: Trial, depth: int) -> None:
    values = trial.numbers((64, depth), np.float16, -3, 4)
    output = trial.output("output", (64, 64))
    trial.launch(trial.input("input", values), output, grid_dim=1, block_dim=WARPGROUP_SIZE)
    trial.expect(output, values.astype(np.float32) @ values.T)
    trial.require("wgmma.mma_async" in trial.kernel.ptx, "the kernel has no wgmma instruction")


@exercise(
    cases=(1, 2, 5),
    label="step_count = {}",
    hint="""Add an `empty` barrier for each stage, which expects one arrival. The consumer's first thread arrives there
    once the stage's products have been waited for. From step 2 on, the producer waits for phase step / 2 - 1 of it.""",
    solution="""
    #include <cuda_fp16.h>
    #include <nbgpu/tma.cuh>
    #include <nbgpu/wgmma.cuh>
    namespace wgmma = gpu::wgmma;
    constexpr int height = 64, depth = 16, stages = 2;
    using Tile = gpu::SharedTile<half, height, depth, 32>;

    __global__ void long_gram(const __grid_constant__ gpu::tma::Map<Tile> input, float* output, int step_count) {
      __shared__ Tile tiles[stages];
      __shared__ gpu::Mbarrier full[stages], empty[stages];
      if (threadIdx.x < stages) {
        full[threadIdx.x].init(1);
        empty[threadIdx.x].init(1);
        gpu::fence_async_shared();
      }
      __syncthreads();  // The barriers are ready before anyone uses them.

      if (threadIdx.x == gpu::warpgroup_size) {
        for (int step = 0; step < step_count; step++) {
          int stage = step % stages;
          if (step >= stages) empty[stage].wait(step / stages - 1);  // The stage's last use is over.
          full[stage].arrive_expect_tx(sizeof(Tile));
          gpu::tma::load(tiles[stage], input, full[stage], 0, step * depth);
        }
      }
      if (threadIdx.x >= gpu::warpgroup_size) return;

      wgmma::Accumulator<float, height> sums = {};
      for (int step = 0; step < step_count; step++) {
        int stage = step % stages;
        full[stage].wait(step / stages);
        auto tile = wgmma::describe<gpu::Major::k>(tiles[stage]);
        wgmma::fence(sums);
        wgmma::multiply(sums, tile, tile);
        wgmma::commit();
        wgmma::wait<1>();  // The step before this one has finished, so its stage can go back.
        if (step > 0 && threadIdx.x == 0) empty[(step - 1) % stages].arrive();
      }
      wgmma::wait<0>(sums);
      for (int i = 0; i < sums.size; i++) output[sums.row(i) * height + sums.column(i)] = sums[i];
    }
    """,
)
def long_gram(trial: Trial, step_count: int) -> None:
    values = trial.numbers((64, 16 * step_count), np.float16, -3, 4)
    tiles = TensorMap(trial.input("input", values), (64, 16), swizzle=32)
    output = trial.output("output", (64, 64))
    trial.launch(tiles, output, step_count, grid_dim=1, block_dim=WARPGROUP_SIZE + WARP_SIZE)
    trial.expect(output, values.astype(np.float32) @ values.T)
    trial.require("wgmma.mma_async" in trial.kernel.ptx, "the kernel has no wgmma instruction")
