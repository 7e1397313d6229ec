"""Kernels that use none of our tensor-core headers, and what their authors are told when they get one thing wrong."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest

import nbgpu

PIPELINE = Path(__file__).with_name("raw_pipeline.cu").read_text(encoding="utf-8")
BUGS = dict(zip(dict.fromkeys(re.findall(r"bug [=!]= (\w+)", PIPELINE)), range(1, 99)))
A, B = (np.random.default_rng(rows).integers(-3, 4, (rows, 320)).astype(np.float16) for rows in (128, 16))
# Each bug's error, the comment on a line that the report must quote, and its words.
ON_BOTH = {
    "COUNT_TOO_HIGH": (nbgpu.Deadlock, "empty", r"finish\n.*empty\[0\], which has had (1 of its 2|2 of its 3) arr"),
    "PRODUCER_PARITY": (nbgpu.Deadlock, "empty", r"parity 0 of empty\[0\], which has had 0 of"),
    "NO_EXPECT": (nbgpu.Deadlock, "full", r"finish\n.*full\[0\], which has had 0 of its 1 arrival, and 18432 bytes"),
    "MORE_BYTES": (nbgpu.Deadlock, "expect", "expect 18448 bytes, but its copies deliver 18432"),
    "FEWER_BYTES": (nbgpu.BadSync, "expect", "expect 18416 bytes, but its copies deliver 18432"),
    "NO_WAIT_FOR_EMPTY": (nbgpu.DataRace, "load", "starts a TMA load that writes it"),
    "STALE_PARITY": (nbgpu.DataRace, "load", "the right phase"),
}
ON_HOPPER = {"NO_COMMIT": (nbgpu.DataRace, "load", "Commit the product")}
ON_BLACKWELL = {
    "NO_COMMIT": (nbgpu.Deadlock, "done", "parity 0 of done, which has had 0 of its 1 arrival"),
    "NO_WAIT_FOR_SUMS": (nbgpu.DataRace, "read", "started an MMA that writes it"),
    "ONE_LANE_ALLOCATES": (nbgpu.BadSync, "allocate", r"(?s)the rest of its warp.*It takes whole warps"),
}


@functools.cache
def pipeline(spec):
    return nbgpu.compile(PIPELINE, defines=BUGS).pipeline


def multiply(spec, bug=0):
    nbgpu.set_device(spec)
    maps = [nbgpu.TensorMap(matrix, (len(matrix), 64), swizzle=128) for matrix in (A, B)]
    c = np.zeros((len(A), len(B)), np.float32)
    pipeline(spec)(*maps, c, bug, grid_dim=1, block_dim=288)
    return c


@pytest.mark.parametrize("spec", ["sim", "sim:B200"])
def test_the_pipeline_matches_numpy(simulator, spec):
    np.testing.assert_array_equal(multiply(spec), A.astype(np.float32) @ B.T)


@pytest.mark.parametrize(
    ("spec", "bug", "error", "mark", "words"),
    [
        pytest.param(spec, bug, *report, id=f"{spec} {bug}")
        for spec, own in [("sim", ON_HOPPER), ("sim:B200", ON_BLACKWELL)]
        for bug, report in (ON_BOTH | own).items()
    ],
)
def test_a_report_quotes_the_kernels_own_line(simulator, spec, bug, error, mark, words):
    with pytest.raises(error, match=words) as caught:
        multiply(spec, BUGS[bug])
    assert re.search(rf"// {mark}$", str(caught.value), re.MULTILINE)


LATE_READER = """
#include <nbgpu/mbarrier.cuh>
__global__ void refill(int* seen, int count) {
  __shared__ gpu::Mbarrier empty;
  __shared__ int slot;
  if (threadIdx.x == 0) slot = 7, empty.init(count);
  __syncthreads();
  for (int reader = 1; reader < 4; ++reader) {
    if (threadIdx.x == 32 * reader) seen[reader] = slot, empty.arrive();
    __syncwarp();
  }
  if (threadIdx.x == 0) empty.wait(0), seen[0] = atomicExch(&slot, 8);
}
"""


def test_a_wait_is_not_ordered_after_arrivals_of_the_next_phase(simulator):
    refill, seen = nbgpu.compile(LATE_READER).refill, np.zeros(4, np.int32)
    refill(seen, 3, grid_dim=1, block_dim=128)
    assert (seen == 7).all()
    with pytest.raises(nbgpu.DataRace, match=r"(?s)slot.*\(96, 0, 0\)"):
        refill(seen, 2, grid_dim=1, block_dim=128)


NOT_SHARED = """
__global__ void rows(unsigned* x) {
  extern __shared__ unsigned tile[];
  for (int i = threadIdx.x; i < 1024; i += 32) tile[i] = i;
  __syncwarp();
  unsigned row = __cvta_generic_to_shared(x + 256 + 4 * threadIdx.x);
  asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(x[threadIdx.x]) : "r"(row));
}
"""


def test_a_global_pointer_does_not_pass_for_a_shared_address(simulator):
    with pytest.raises(nbgpu.OutOfBounds, match="reads shared memory through a pointer to global") as caught:
        nbgpu.compile(NOT_SHARED).rows(np.zeros(512, np.uint32), grid_dim=1, block_dim=32, shared_mem_bytes=4096)
    assert caught.value.line == 7


EVEN_BLOCK = """
#include <nbgpu/cluster.cuh>
__global__ void even(int* out) {
  __shared__ int own;
  own = blockIdx.x;
  gpu::cluster::sync();
  asm volatile("{ .reg .b32 at; and.b32 at, %1, %2; ld.shared::cluster.b32 %0, [at]; }"
               : "=r"(out[blockIdx.x]) : "r"(unsigned(__cvta_generic_to_shared(&own))), "r"(0xfeffffff));
  gpu::cluster::sync();
}
"""


def test_the_mask_for_the_even_block_may_be_in_a_register(simulator):
    nbgpu.set_device("sim:B200")
    out = np.zeros(4, np.int32)
    nbgpu.compile(EVEN_BLOCK).even(out, grid_dim=4, block_dim=1, cluster_dim=2)
    assert out.tolist() == [0, 0, 2, 2]


TAKE_OVER = """
#include <nbgpu/cluster.cuh>
__global__ void owners(int* out) {
  uint3 block = blockIdx;
  do out[block.y * gridDim.x + block.x] = blockIdx.y * gridDim.x + blockIdx.x; while (gpu::cluster::try_cancel(block));
}
"""


@pytest.mark.parametrize("cluster_dim", [1, 2])
def test_the_first_third_of_a_grid_takes_over_the_rest(simulator, cluster_dim):
    nbgpu.set_device("sim:B200")
    owners = np.full((3, 4), -1, np.int32)
    nbgpu.compile(TAKE_OVER).owners(owners, grid_dim=(4, 3), block_dim=1, cluster_dim=cluster_dim)
    assert owners.tolist() == [[0, 1, 2, 3]] * 3


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_barrier_is_not_offered_where_other_blocks_race_too(simulator, blocks):
    source = "__global__ void shift(int* x) {\n int i = blockIdx.x * 8 + threadIdx.x, next = x[i + 1];\n x[i] = next; }"
    with pytest.raises(nbgpu.DataRace, match="second array" if blocks > 1 else "__sync") as caught:
        nbgpu.compile(source).shift(np.arange(17, dtype=np.int32), grid_dim=blocks, block_dim=8)
    assert ("__sync" in str(caught.value)) != ("second array" in str(caught.value))
