import numpy as np
import pytest

import nbgpu

PIPELINE = """
#include <nbgpu/mbarrier.cuh>
__global__ void pipeline(const long long* values, long long* out, int rounds, int width) {
  __shared__ gpu::Mbarrier filled, emptied;
  __shared__ long long staged[64];
  if (threadIdx.x == 0) filled.init(width), emptied.init(width);
  __syncthreads();
  int column = threadIdx.x % width;
  for (int round = 0; round < rounds; ++round) {
    if (threadIdx.x < width) {
      if (round > 0) emptied.wait(round - 1);
      staged[column] = values[round * width + column];
      filled.arrive();
    } else {
      filled.wait(round);
      out[round * width + column] = staged[width - 1 - column];
      emptied.arrive();
    }
  }
}
"""

POLL = """
#include <nbgpu/mbarrier.cuh>
__global__ void poll(bool* seen) {
  __shared__ gpu::Mbarrier barrier;
  barrier.init(2);
  for (int arrival = 0; arrival < 6; ++arrival) {
    barrier.arrive();
    seen[arrival] = barrier.POLL(arrival / 2);
  }
}
"""

COPY = """
#include <nbgpu/mbarrier.cuh>
__global__ void copy(const int* values, int* out) {
  __shared__ gpu::Mbarrier landed;
  __shared__ alignas(16) int staged[40];
  if (threadIdx.x == 0) landed.init(BULK ? 1 : 40);
  unsigned own = __cvta_generic_to_shared(staged + threadIdx.x);
  auto source = __cvta_generic_to_global(values + threadIdx.x);
#if BULK
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();
  if (threadIdx.x == 0) {
    landed.arrive_expect_tx(sizeof(staged));
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 160, [%2];"
                 :: "r"(own), "l"(source), "r"(landed.shared_address()) : "memory");
  }
#else
  __syncthreads();
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(own), "l"(source) : "memory");
  gpu::async_copy_arrive(landed);
#endif
  landed.wait(0);
  out[threadIdx.x] = staged[39 - threadIdx.x];
}
"""

RING = """
#include <nbgpu/cluster.cuh>
__global__ void ring(const int* values, int* out) {
  __shared__ gpu::Mbarrier delivered;
  __shared__ int inbox[40];
  if (threadIdx.x == 0) delivered.init(40);
  gpu::cluster::sync();
  int next = (gpu::cluster::rank() + 1) % gpu::cluster::size();
  gpu::cluster::map_shared(inbox, next)[threadIdx.x] = values[40 * blockIdx.x + threadIdx.x];
  delivered.arrive_remote(next);
  delivered.wait<gpu::Scope::cluster>(0);
  out[40 * blockIdx.x + threadIdx.x] = inbox[39 - threadIdx.x];
}
"""


def require(device, compute):
    if device.info.compute < compute:
        pytest.skip(f"needs compute capability {compute}")


def run_pipeline(source, width):
    values = np.random.default_rng(0).integers(1 << 62, size=(5, width))
    out = np.zeros_like(values)
    nbgpu.compile(source).pipeline(values, out, 5, width, grid_dim=1, block_dim=2 * width)
    np.testing.assert_array_equal(out, values[:, ::-1])


@pytest.mark.parametrize("width", [1, 19, 64])
def test_producers_and_consumers_take_turns(device, width):
    require(device, (8, 0))
    run_pipeline(PIPELINE, width)


def test_waiting_works_without_try_wait(simulator):
    nbgpu.set_device("sim:sm_80")
    run_pipeline(PIPELINE, 19)


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("if (round > 0) emptied.wait(round - 1);", "", nbgpu.DataRace),
        ("filled.init(width)", "filled.init(width + 1)", nbgpu.Deadlock),
    ],
)
def test_a_broken_pipeline_is_reported(simulator, old, new, fault):
    with pytest.raises(fault):
        run_pipeline(PIPELINE.replace(old, new), 32)


@pytest.mark.parametrize(
    ("poll", "compute"), [("test_wait", (8, 0)), ("try_wait", (9, 0)), ("test_wait<gpu::Scope::cluster>", (9, 0))]
)
def test_a_phase_ends_with_its_last_arrival(device, poll, compute):
    require(device, compute)
    seen = np.zeros(6, bool)
    nbgpu.compile(POLL, defines={"POLL": poll}).poll(seen, grid_dim=1, block_dim=1)
    assert seen.tolist() == [False, True] * 3


@pytest.mark.parametrize(("is_bulk", "compute"), [(0, (8, 0)), (1, (9, 0))])
def test_a_phase_waits_for_copies(device, is_bulk, compute):
    require(device, compute)
    values, out = np.arange(40, dtype=np.int32), np.zeros(40, np.int32)
    nbgpu.compile(COPY, defines={"BULK": is_bulk}).copy(values, out, grid_dim=1, block_dim=40)
    np.testing.assert_array_equal(out, values[::-1])


def test_a_remote_arrival_publishes_writes_to_another_block(device):
    require(device, (9, 0))
    values = np.arange(2 * 4 * 40, dtype=np.int32).reshape(2, 4, 40)
    out = np.zeros_like(values)
    nbgpu.compile(RING).ring(values, out, grid_dim=8, block_dim=40, cluster_dim=4)
    np.testing.assert_array_equal(out, np.roll(values, 1, axis=1)[..., ::-1])


def test_arriving_at_ones_own_barrier_publishes_nothing_to_another_block(simulator):
    kernel = nbgpu.compile(RING.replace("arrive_remote(next)", "arrive()")).ring
    with pytest.raises(nbgpu.DataRace, match="inbox"):
        kernel(np.zeros(80, np.int32), np.zeros(80, np.int32), grid_dim=2, block_dim=40, cluster_dim=2)


@pytest.mark.parametrize(
    ("target", "call", "words"),
    [
        ("T4", "barrier.init(1)", "needs sm_80"),
        ("T4", "barrier.arrive()", "needs sm_80"),
        ("T4", "barrier.wait(0)", "needs sm_80"),
        ("T4", "gpu::async_copy_arrive(barrier)", "needs sm_80"),
        ("sm_80", "barrier.arrive_expect_tx(16)", "needs sm_90"),
        ("sm_80", "barrier.arrive_remote(1)", "needs sm_90"),
        ("sm_80", "(void)barrier.try_wait(0)", "needs sm_90"),
        ("sm_80", "barrier.wait<gpu::Scope::cluster>(0)", "needs sm_90"),
        ("H100", "barrier.wait<gpu::Scope::gpu>(0)", "Scope::block or Scope::cluster"),
    ],
)
def test_what_the_target_lacks_does_not_compile(assert_refused, target, call, words):
    assert_refused(target, "#include <nbgpu/mbarrier.cuh>\n__shared__ gpu::Mbarrier barrier;", call, words)
