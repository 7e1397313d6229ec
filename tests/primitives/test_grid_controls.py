import numpy as np
import pytest

import nbgpu

SOURCE = """
#include <nbgpu/grid_controls.cuh>
__device__ void step(const int* from, int* to) {
  int index = blockIdx.x * blockDim.x + threadIdx.x;
  to[index] = from[(index + 100) % (gridDim.x * blockDim.x)] + index;
}
__global__ void by_calls(const int* from, int* to) {
  gpu::launch_dependent_grids();
  gpu::wait_on_dependent_grids();
  step(from, to);
}
__global__ void by_scope(const int* from, int* to) {
  gpu::DependentLaunch scope;
  step(from, to);
}
"""


@pytest.mark.parametrize("name", ["by_calls", "by_scope"])
def test_each_kernel_of_a_chain_sees_the_last_ones_writes(device, name):
    if device.info.compute < (9, 0):
        pytest.skip("needs sm_90")
    kernel, indices = nbgpu.compile(SOURCE)[name], np.arange(6 * 50, dtype=np.int32)
    expected, source, target = indices, device.to_device(indices), device.to_device(indices)
    for _ in range(8):
        kernel(source, target, grid_dim=6, block_dim=50, dependent=True)
        expected, source, target = np.roll(expected, -100) + indices, target, source
    np.testing.assert_array_equal(source.to_numpy(), expected)


def test_a_scope_waits_before_its_work_and_launches_after(simulator):
    ptx = nbgpu.compile(SOURCE).by_scope.ptx.partition(".entry _Z8by_scope")[2]
    steps = ["griddepcontrol.wait", "ld.global", "st.global", "griddepcontrol.launch_dependents"]
    assert sorted(steps, key=ptx.index) == steps


@pytest.mark.parametrize("use", ["launch_dependent_grids()", "wait_on_dependent_grids()", "DependentLaunch scope"])
def test_an_older_target_refuses_them_only_when_used(assert_refused, use):
    assert_refused("T4", "#include <nbgpu/grid_controls.cuh>", f"gpu::{use}", "needs sm_90")
