import functools
import math

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbgpu
from nbgpu.measure.profiling import survey
from nbgpu.measure.profiling.sampling import spread_sample

SOURCE = """
__global__ void add(const float* a, const float* b, float* c, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) c[i] = a[i] + b[i];
}
__global__ void brighten(float* image, int width, int height) {
  int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x > 0 && y > 0 && x < width && y < height) image[y * 1024 + x] += 1;
}
__global__ void triangle(float* x) {
  float sum = 0;
  for (int k = 0; k <= blockIdx.x; k++) sum += x[k];
  x[1000 + blockIdx.x] = sum;
}
__global__ void chain(volatile int* flags) {
  if (threadIdx.x == 0) {
    while (blockIdx.x && !flags[blockIdx.x - 1]) {}
    atomicExch((int*)flags + blockIdx.x, 1);
  }
}
__global__ void meet(int* count, int blocks) {
  if (threadIdx.x == 0) {
    atomicAdd(count, 1);
    while (*(volatile int*)count < blocks) {}
  }
}
__global__ void queue(int* next, float* x, int n) {
  for (int job; (job = atomicAdd(next, 1)) < n;) x[job] += 1;
}
__global__ void spin(int* flag) {
  while (!*flag) {}
}
"""

LOOPS = """
__global__ void loops(const float* x, float* y, int n, int rounds) {
  __shared__ float tile[64];
  float sum = 0;
  int i = threadIdx.x;
  for (; i + 64 < n; i += 128) sum += x[i] * x[i + 64];
  for (; i < n; i += 64) sum += x[i];  // It goes on from where the first loop ended.
  for (const float* p = x + n - 1; p >= x + threadIdx.x; p -= 48) sum += *p;
#pragma unroll 1
  for (int k = threadIdx.x; k <= 64 * rounds - 1; k += 64) {  // Each warp has its own counter, and all meet.
    tile[threadIdx.x] = sum;
    __syncthreads();
#pragma unroll 1
    for (int j = 0; j != 100; j++) sum += tile[j % 64];
    __syncthreads();
  }
  y[threadIdx.x] = sum;
}
__global__ void total(const float* x, float* y, int n) {
  float sum = 0;
  for (int i = threadIdx.x; i < n; i += blockDim.x) sum += x[i];
  atomicAdd(y, sum);
}
"""


@functools.cache
def module():
    return nbgpu.compile(SOURCE + LOOPS)


def test_a_huge_add_is_counted_exactly_in_little_memory(simulator):
    n, process = 2**28 - 77, psutil.Process()
    arrays, before = [np.zeros(n, np.float32) for _ in range(3)], process.memory_info().rss
    peaks, replay = [], survey.ProfileTarget.replay
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            survey.ProfileTarget, "replay", lambda *args: (replay(*args), peaks.append(process.memory_info().rss))
        )
        report = nbgpu.profile(module().add, *arrays, n, grid_dim=2**20, block_dim=256)
    assert (report.totals.flops, report.totals.global_sectors) == (n, 3 * math.ceil(n / 8))
    assert (report.is_sampled, report.totals.divergent_branches) == (True, 1)
    assert f"Sampled: {report.sampled_blocks:,} of the 1,048,576 blocks" in repr(report)
    assert max(peaks) - before < arrays[0].nbytes / 2


@pytest.mark.parametrize("cluster_dim", [None, (2, 2)])
def test_the_edges_of_a_grid_count_once(simulator, cluster_dim):
    image, launch = np.zeros((700, 1024), np.float32), {"grid_dim": (32, 88), "block_dim": (32, 8)}
    sampled, whole = (
        nbgpu.profile(module().brighten, image, 1001, 699, **launch, cluster_dim=cluster_dim, max_blocks=blocks)
        for blocks in (1, 32 * 88)
    )
    assert (sampled.sampled_blocks <= 48, whole.is_sampled, whole.note) == (True, False, "")
    assert (sampled.lines, sampled.totals.flops) == (whole.lines, 1000 * 698)


def test_work_that_grows_across_the_grid_is_scaled_without_bias(device):
    report = nbgpu.profile(module().triangle, np.ones(2000, np.float32), grid_dim=501, block_dim=1, max_blocks=8)
    assert (report.is_sampled, report.totals.flops) == (True, 501 * 502 // 2)


@given(st.tuples(*[st.integers(1, 40)] * 3), st.integers(0, 300))
def test_a_sample_stands_for_the_whole_grid(grid, wanted):
    numbers, weights = spread_sample(grid, wanted)
    assert (weights.sum(), numbers[0], numbers[-1], weights.min()) == (math.prod(grid), 0, math.prod(grid) - 1, 1)
    assert (np.diff(numbers) > 0).all()


def test_blocks_that_wait_for_earlier_ones_are_sampled_from_the_start(device):
    report = nbgpu.profile(module().chain, np.zeros(10**6, np.int32), grid_dim=10**6, block_dim=32, max_blocks=20)
    assert (report.sampled_blocks, report.totals.atomics, "the first ones" in report.note) == (20, 10**6, True)


def test_blocks_that_all_meet_all_run(device):
    report = nbgpu.profile(module().meet, np.zeros(1, np.int32), 40, grid_dim=40, block_dim=32)
    assert (report.is_sampled, report.totals.atomics) == (False, 40)
    with pytest.raises(nbgpu.Deadlock):
        nbgpu.profile(module().meet, np.zeros(1, np.int32), 41, grid_dim=40, block_dim=32)
    with pytest.raises(nbgpu.Unsupported, match=r"cannot be sampled(.|\n)*max_blocks=100000"):
        nbgpu.profile(module().meet, np.zeros(1, np.int32), 100, grid_dim=100_000, block_dim=32)


@pytest.mark.parametrize("max_blocks", [None, 8, 40])
def test_a_sample_does_only_its_share_of_a_queue(device, max_blocks):
    arguments = np.zeros(1, np.int32), np.zeros(9999, np.float32), 9999
    report = nbgpu.profile(module().queue, *arguments, grid_dim=40, block_dim=1, max_blocks=max_blocks)
    assert report.totals.flops == pytest.approx(9999, rel=0.01 * report.is_sampled)
    assert report.is_sampled == (max_blocks != 40)


def test_one_block_with_a_huge_loop_is_counted_exactly(simulator):
    x = np.zeros(2**28, np.float32)
    report = nbgpu.profile(module().total, x, x[:1].copy(), x.size, grid_dim=1, block_dim=1024)
    assert (report.totals.flops, report.totals.global_sectors) == (x.size, x.size // 8 + 32)
    assert report.is_sampled and "long loops" in repr(report)


def test_a_sample_of_passes_counts_what_all_of_them_do(simulator, monkeypatch):
    monkeypatch.setattr(survey, "MOST_EFFORT", 1 << 20)
    x, launch = np.ones(96 * 2000, np.float32), {"grid_dim": 1, "block_dim": 64}
    sampled, whole = (
        nbgpu.profile(module().loops, x, x[:64].copy(), x.size, 333, **launch, max_blocks=most) for most in (None, 1)
    )
    assert (sampled.is_sampled, whole.is_sampled) == (True, False)
    assert (sampled.totals.barriers, whole.totals.barriers) == (2 * 2 * 333,) * 2
    for name in ("flops", "shared_requests", "global_requests"):
        assert getattr(sampled.totals, name) == pytest.approx(getattr(whole.totals, name), rel=0.001)


def test_a_loop_that_never_ends_is_reported(device):
    with pytest.raises(nbgpu.Deadlock):
        nbgpu.profile(module().spin, np.zeros(1, np.int32), grid_dim=1, block_dim=32)
