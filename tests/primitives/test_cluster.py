import numpy as np
import pytest

import nbgpu

SOURCE = """
#include <nbgpu/cluster.cuh>
namespace cluster = gpu::cluster;
__global__ void places(uint3* out) {
  out += 4 * ((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x);
  out[0] = cluster::dim();
  out[1] = cluster::idx();
  out[2] = cluster::block_idx();
  out[3] = make_uint3(cluster::rank(), cluster::size(), 0);
}
__global__ void rotate(double* values) {
  __shared__ double inbox[45];
  cluster::sync_relaxed();
  double* next = cluster::map_shared(inbox, (cluster::rank() + 1) % cluster::size());
  next[threadIdx.x] = values[45 * blockIdx.x + threadIdx.x];
  cluster::arrive();
  cluster::wait();
  values[45 * blockIdx.x + threadIdx.x] = inbox[44 - threadIdx.x];
}
__global__ void elect(int* elected) { elected[gpu::thread_rank()] = cluster::elect_one(); }
"""

REDUCE = """
#include <cuda_fp16.h>
#include <nbgpu/cluster.cuh>
__global__ void reduce(const TYPE* values, TYPE* sums, TYPE* maxima, TYPE* minima) {
  int index = blockIdx.x * gpu::block_size() + gpu::thread_rank();
  sums[index] = gpu::cluster::sum(values[index]);
  maxima[index] = gpu::cluster::max(values[index]);
  minima[index] = gpu::cluster::min(values[index]);
}
"""

STEAL = """
#include <nbgpu/cluster.cuh>
__global__ void steal(int* visits) {
  uint3 block = blockIdx;
  do atomicAdd(&visits[block.y * gridDim.x + block.x], 1); while (gpu::cluster::try_cancel(block));
}
"""


@pytest.fixture
def clusters(device):
    if device.info.max_cluster_size == 1:
        pytest.skip("clusters need sm_90")


@pytest.mark.parametrize("shape", [None, (4, 2, 1), (2, 1, 3)])
def test_a_block_knows_its_place(clusters, shape):
    out = np.zeros((6, 4, 8, 4, 3), np.uint32)
    nbgpu.compile(SOURCE).places(out, grid_dim=(8, 4, 6), block_dim=1, cluster_dim=shape)
    shape = shape or (1, 1, 1)
    for z, y, x in np.ndindex(6, 4, 8):
        cluster, block = np.divmod((x, y, z), shape)
        rank = np.ravel_multi_index(block, shape, order="F")
        np.testing.assert_array_equal(out[z, y, x], [shape, cluster, block, (rank, np.prod(shape), 0)])


def test_blocks_write_to_each_others_shared_memory(clusters):
    values = np.random.default_rng(0).random((2, 3, 45))
    expected = np.roll(values, 1, axis=1)[..., ::-1]
    nbgpu.compile(SOURCE).rotate(values, grid_dim=6, block_dim=45, cluster_dim=3)
    np.testing.assert_array_equal(values, expected)


def test_a_relaxed_arrival_publishes_nothing(simulator):
    kernel = nbgpu.compile(SOURCE.replace("cluster::arrive()", "cluster::arrive_relaxed()")).rotate
    with pytest.raises(nbgpu.DataRace, match="inbox"):
        kernel(np.zeros(90), grid_dim=2, block_dim=45, cluster_dim=2)


def test_one_lane_of_each_warp_is_elected(clusters):
    elected = np.zeros(96, np.int32)
    nbgpu.compile(SOURCE).elect(elected, grid_dim=1, block_dim=(15, 5))
    assert elected.reshape(3, 32).sum(axis=1).tolist() == [1, 1, 1]


def check_reductions(name, values, block_dim):
    """The axes of `values` are cluster, block, thread and component."""
    results = [np.zeros_like(values) for _ in range(3)]
    clusters, blocks = values.shape[:2]
    kernel = nbgpu.compile(REDUCE, defines={"TYPE": name}).reduce
    kernel(values, *results, grid_dim=clusters * blocks, block_dim=block_dim, cluster_dim=blocks)
    wide = values.astype(np.float64) if values.dtype.kind == "f" else values
    for result, reduce in zip(results, (np.sum, np.max, np.min)):
        expected = reduce(wide, axis=(1, 2), keepdims=True).astype(values.dtype)
        np.testing.assert_array_equal(result, np.broadcast_to(expected, values.shape))


@pytest.mark.parametrize(("blocks", "block_dim"), [(1, (1,)), (3, (45,)), (8, (8, 4, 3))])
@pytest.mark.parametrize(
    ("name", "dtype", "components", "limit"),
    [
        ("int8_t", np.int8, 1, 128),
        ("int", np.int32, 1, 1 << 20),
        ("int64_t", np.int64, 1, 1 << 50),
        ("__half", np.float16, 1, 500),
        ("double", np.float64, 1, 1 << 40),
        ("float4", np.float32, 4, 1000),
    ],
)
def test_every_thread_gets_the_clusters_reduction(clusters, name, dtype, components, limit, blocks, block_dim):
    # Whole numbers, so that the order of a floating sum does not matter.
    values = np.random.default_rng(0).integers(-limit, limit, (2, blocks, np.prod(block_dim), components))
    check_reductions(name, values.astype(dtype), block_dim)


def test_nan_and_infinity_reach_only_their_own_cluster(clusters):
    values = np.ones((3, 4, 45, 1), np.float32)
    values[0, 2, 44], values[1] = np.nan, -np.inf
    check_reductions("float", values, 45)


@pytest.mark.parametrize("cluster_dim", [None, (2, 2)])
def test_stealing_does_each_blocks_work_once(device, cluster_dim):
    if device.info.compute < (10, 0):
        if device.api != "sim":
            pytest.skip("needs sm_100")
        nbgpu.set_device("sim:B200")
    visits = np.zeros((4, 6), np.int32)
    nbgpu.compile(STEAL).steal(visits, grid_dim=(6, 4), block_dim=40, cluster_dim=cluster_dim)
    assert (visits == 40).all()


def test_stealing_assembles_for_sm_100_and_no_older(simulator):
    with pytest.raises(nbgpu.CompileError, match="needs sm_100"):
        nbgpu.compile(STEAL)
    nbgpu.set_device("sim:B200")
    assert nbgpu.compile(STEAL).steal.registers > 0


@pytest.mark.parametrize("call", ["rank()", "sync()", "sum(1.0f)", "elect_one()", "map_shared((int*)0, 0)"])
def test_an_older_target_refuses_clusters_only_when_used(assert_refused, call):
    assert_refused("T4", "#include <nbgpu/cluster.cuh>", f"(void)gpu::cluster::{call}", "needs sm_90")
