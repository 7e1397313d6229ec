import numpy as np
import pytest

import nbgpu

REVERSE = """
#include <nbgpu/id.cuh>
#include <nbgpu/sync.cuh>
__global__ void reverse(int* values) {
  __shared__ int staged[256];
  int thread = gpu::thread_rank();
  staged[thread] = values[thread];
  MEET;
  values[thread] = staged[thread / TEAM * TEAM + TEAM - 1 - thread % TEAM];
}
"""

HAND_OVER = """
#include <nbgpu/sync.cuh>
__global__ void hand_over(const int* values, int* out, int rounds) {
  __shared__ int staged[32];
  int lane = threadIdx.x % 32;
  for (int round = 0; round < rounds; ++round) {
    if (threadIdx.x < 32) {
      if (round > 0) gpu::named_barrier<15>(64);
      staged[lane] = values[32 * round + lane];
      gpu::named_barrier_arrive<1>(64);
    } else if (threadIdx.x < 64) {
      gpu::named_barrier<1>(64);
      out[32 * round + lane] = staged[31 - lane];
      if (round + 1 < rounds) gpu::named_barrier_arrive<15>(64);
    }
  }
}
"""


@pytest.mark.parametrize(
    ("meet", "team", "block_dim"),
    [
        ("gpu::barrier()", 105, (7, 5, 3)),
        ("gpu::syncwarp()", 32, (16, 4)),
        ("gpu::syncwarp()", 19, (19,)),
        ("gpu::syncwarp(0xffffu << (thread & 16))", 16, (64,)),
        ("if (thread < 64) gpu::named_barrier<1>(64); else gpu::named_barrier<2>(64)", 64, (128,)),
    ],
)
def test_a_barrier_shows_each_thread_its_teams_writes(device, meet, team, block_dim):
    values = np.arange(np.prod(block_dim), dtype=np.int32)
    expected = values.reshape(-1, team)[:, ::-1].flatten()
    nbgpu.compile(f"#define MEET {meet}\n#define TEAM {team}{REVERSE}").reverse(values, grid_dim=1, block_dim=block_dim)
    np.testing.assert_array_equal(values, expected)


def test_a_warps_barrier_does_not_order_a_block(simulator):
    kernel = nbgpu.compile(f"#define MEET gpu::syncwarp()\n#define TEAM 64{REVERSE}").reverse
    with pytest.raises(nbgpu.DataRace):
        kernel(np.arange(64, dtype=np.int32), grid_dim=1, block_dim=64)


def test_one_warp_hands_over_to_another_without_the_third(device):
    values = np.arange(5 * 32, dtype=np.int32).reshape(5, 32)
    out = np.zeros_like(values)
    nbgpu.compile(HAND_OVER).hand_over(values, out, 5, grid_dim=1, block_dim=96)
    np.testing.assert_array_equal(out, values[:, ::-1])


@pytest.mark.parametrize("call", ["named_barrier<0>", "named_barrier<16>", "named_barrier_arrive<0>"])
def test_an_id_out_of_range_does_not_compile(simulator, call):
    with pytest.raises(nbgpu.CompileError, match="from 1 to 15"):
        nbgpu.compile(f"#include <nbgpu/sync.cuh>\n__global__ void kernel() {{ gpu::{call}(32); }}")


def test_barriers_count_against_occupancy(simulator):
    kernel = nbgpu.compile("__global__ void meet() { gpu::named_barrier<15>(32); }").meet
    assert kernel.occupancy(32) == (64 // 16) / 64  # An SM has 64 barriers and 64 warps.
