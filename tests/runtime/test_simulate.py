import numpy as np
import pytest

import nbgpu

SOURCE = """
__device__ int bias;
struct Output { int* data; };
template <typename T> __global__ void add(const T* from, Output to, int n) {
  for (int i = 0; i < n; i++) to.data[i] += from[i] + bias++;
}
__global__ void wide(int4* x) { *x = int4{}; }
"""
ONE = {"grid_dim": 1, "block_dim": 1}


@pytest.mark.parametrize("elsewhere", [False, True])
def test_results_land_in_buffers_and_variables_wherever_they_are(device, elsewhere):
    module = nbgpu.compile(SOURCE)
    values = (nbgpu.DeviceContext("sim:T4") if elsewhere else device).to_device(np.ones(4, np.int32))
    module.variable("bias")[...] = 10
    module.add.simulate(values[:3], (values[1:],), 3, **ONE)
    assert values.to_numpy().tolist() == [1, 12, 24, 37]
    assert module.variable("bias").to_numpy() == 13
    with pytest.raises(nbgpu.Misaligned):
        module.wide.simulate(device.to_device(np.ones(5, np.int32))[1:], **ONE)


def test_it_finds_races_whatever_the_sessions_device(device):
    with pytest.raises(nbgpu.DataRace, match="race on bias"):
        nbgpu.compile(SOURCE).add.simulate(
            np.ones(1, np.int32), (device.to_device(np.ones(1, np.int32)),), 1, grid_dim=2, block_dim=1
        )


def test_it_runs_code_for_a_gpu_that_the_session_lacks(device):
    x = device.to_device(np.zeros(1, np.int32))
    nbgpu.compile("__global__ void k(int* x) { *x = __CUDA_ARCH__; }", arch="sm_100a").k.simulate(x, **ONE)
    assert x[0] == 1000
