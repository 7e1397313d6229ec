"""Expected times were recorded on GPUs. `python -m tests.measure.times.judge` goes through all of them."""

import concurrent.futures
import dataclasses
import json
import pickle
import re
import time

import numpy as np
import pytest

import nbgpu
from nbgpu.cli import main
from nbgpu.measure.calibration.measuring import save
from nbgpu.measure.estimating.constants import constants_for, path_for
from nbgpu.measure.estimating.model import Model
from nbgpu.native import jit
from nbgpu.views.registry import all_displays
from tests.measure.times import judge
from tests.measure.times.launches import LAUNCHES, SET_ASIDE

BY_NAME = {launch.name: launch for launch in LAUNCHES}
# One launch for each mechanism, and what must limit it.
MECHANISMS = {
    "saxpy[1048576, 256]": "DRAM bandwidth",
    "to_gray[16777216, 64]": "the rate at which blocks start",
    "transpose_naive[1024, 32, 8]": "L2 bandwidth",
    "scale_small[100, 128]": "launch overhead",
    "sum_atomic[16384, 128]": "atomics on one address",
    "chase[4194304, 1, 1]": "the latency of global memory, on only 1 of the 132 SMs",
    "recurrence[1024, 512, 64]": "the latency of global memory, on only 16 of the 132 SMs",
    "logistic_map[132, 128, 5000]": "the latency of arithmetic",
    "shared_strides[1024, 32, 256]": "shared memory and L1",
    "hash_rounds[140, 1024, 1000]": "integer arithmetic and logic",  # Eight SMs run a second block.
    "tma_scale[1024, 16, 128]": "the latency of asynchronous copies and mbarriers, on only 32 of the 132 SMs",
    "wgmma_scores[132, 64, 3]": "the latency of",
}
PATHS = """
__device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
__global__ void paths(const float* x, float* y, int rounds) {
  __shared__ float tile[64];
  float sum = fibonacci(threadIdx.x % 4);
  for (int round = 0; round < rounds; round++) {
    for (int k = 0; k < 19 + round; k++) sum += x[k * 64 + threadIdx.x];
    tile[threadIdx.x] = tanhf(sum);
    __syncthreads();
    if (threadIdx.x % 3 == round % 3) y[threadIdx.x] = tile[round] / sum;
    else atomicAdd(&tile[round + 1], 1.f);
    __syncthreads();
  }
}
"""
COPY = (
    "__global__ void copy(const float* x, float* y) {\n  int i = blockIdx.x * 256 + threadIdx.x;\n  y[i] =\n x[i];\n}"
)


@pytest.fixture
def copying(kernel_from):
    x = np.zeros(2**22, np.float32)
    return (kernel_from(COPY), x, x.copy()), {"grid_dim": x.size // 256, "block_dim": 256}


@pytest.mark.parametrize("name", MECHANISMS)
def test_each_mechanism_gives_the_recorded_time(simulator, name):
    report = nbgpu.profile(BY_NAME[name].bound(), max_blocks=8)
    assert 1000 * report.estimate_ms == pytest.approx(judge.recorded("H100")[name], rel=0.2)
    assert report.bottleneck.startswith(MECHANISMS[name])


@pytest.mark.parametrize(
    ("name", "bottleneck"),
    [
        ("fir_filter[480000, 127, 256]", "constant memory"),
        ("partition_sums[32768, 2048, 128]", "the latency of global memory"),  # All blocks wait for the same misses.
        ("random_walk[10, 8192, 256]", "integer arithmetic"),  # One of its sums has two instructions.
        ("relax_grid[16777216, 200, 264, 1024]", "the latency of global memory"),  # Skipped passes evict lines.
    ],
)
def test_rarer_mechanisms_give_the_recorded_time(name, bottleneck):
    nbgpu.set_device("sim:H200")
    report = nbgpu.profile(BY_NAME[name].bound(), max_blocks=None if "relax" in name else 8)
    assert 1000 * report.estimate_ms == pytest.approx(judge.recorded("H200")[name], rel=0.2)
    assert report.bottleneck.startswith(bottleneck)


def test_the_h200_has_constants_of_its_own():
    nbgpu.set_device("sim:H200")
    report, name = (
        nbgpu.profile(BY_NAME["fill[67108864, 8192, 512]"].bound(), max_blocks=8),
        "fill[67108864, 8192, 512]",
    )
    assert 1000 * report.estimate_ms == pytest.approx(judge.recorded("H200")[name], rel=0.15)
    assert judge.recorded("H200")[name] < 0.85 * judge.recorded("H100")[name] and report.estimate.is_calibrated


def test_the_record_is_whole_and_a_third_is_set_aside():
    assert judge.recorded("H100").keys() | judge.recorded("H200").keys() <= BY_NAME.keys()
    assert len(SET_ASIDE) == 19


def test_a_path_through_the_machine_code_runs_each_access_as_often_as_the_ptx(simulator, monkeypatch):
    models, make = [], Model.of
    monkeypatch.setattr(Model, "of", lambda *parts: models.append(make(*parts)) or models[0])
    x, rounds = np.ones(4096, np.float32), 7
    nbgpu.profile(nbgpu.compile(PATHS).paths, x, x.copy(), rounds, grid_dim=1, block_dim=64)
    names = [models[0].code.instructions[index].name for index in models[0].streams.instructions]
    per_warp = {"LDG": sum(range(19, 19 + rounds)), "BAR": 2 * rounds, "STG": rounds, "ATOMS": rounds}
    assert {name: names.count(name) / 2 for name in per_warp} == pytest.approx(per_warp, rel=0.02)
    assert names.count("RET") > 2


def test_the_report_says_where_the_time_goes_and_that_it_is_an_estimate(device, copying):
    report = nbgpu.profile(*copying[0], **copying[1], max_blocks=8)
    estimate = pickle.loads(pickle.dumps(report)).estimate
    # Where DRAM is quicker than an H100's, starting the blocks may take longer.
    assert ("DRAM bandwidth" in list(estimate.busy_ms)[:2], next(iter(estimate.line_ms))) == (True, 4)
    assert sum(estimate.waiting_ms.values()) + estimate.launch_ms == pytest.approx(report.estimate_ms)
    assert (report.measured_ms is None) == (device.api == "sim") == ("measured " not in repr(report))
    for text in (repr(report), all_displays()[type(report)](report)):
        assert "estimate" in text and "DRAM bandwidth" in text
    assert f"{report.totals.cost:,.0f}        total" in repr(report.table("cost"))


def test_ptx_with_no_lines_gets_the_same_estimate(simulator, copying):
    (kernel, *args), launch = copying
    bare = nbgpu.load_ptx(re.sub(r"(?m)^\s*\.(loc|file)\s.*$", "", kernel.ptx)).copy
    estimates = [nbgpu.profile(each, *args, **launch, max_blocks=8).estimate_ms for each in (kernel, bare)]
    assert estimates[0] == pytest.approx(estimates[1], rel=0.02)


def test_another_gpu_is_scaled_and_says_so_until_it_is_calibrated(copying, monkeypatch, tmp_path):
    info = nbgpu.set_device("sim:L4").info
    result = nbgpu.bench(*copying[0], **copying[1])
    assert 1 < result.estimate_ms / (2 * 4 * 2**22 / info.peak_bandwidth / 1e6) < 1.4
    assert (result.median_ms, "uncalibrated" in repr(result)) == (None, True)
    monkeypatch.setattr("nbgpu.measure.estimating.constants.path_for", lambda info, _=None: path_for(info, tmp_path))
    save(dataclasses.replace(constants_for(info), launch_us=1000), path_for(info, tmp_path))
    report = nbgpu.profile(*copying[0], **copying[1], max_blocks=8)
    assert (report.estimate_ms > 1, "uncalibrated" in repr(report)) == (True, False)


def test_threads_that_ask_at_once_get_the_same_native_code():
    """If a second thread's replaced the first's, that would be freed while it ran."""

    @jit.once
    def make():
        time.sleep(0.02)
        return object()

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(lambda _: make(), range(4)))) == 1


def test_calibrating_needs_a_gpu(simulator, capsys):
    assert (main(["calibrate"]), "needs a GPU" in capsys.readouterr().err) == (1, True)


def test_calibrating_measures_every_constant(gpu, tmp_path):
    assert main(["calibrate", str(tmp_path)]) == 0
    measured = json.loads(path_for(gpu.info, tmp_path).read_text())
    assert measured.keys() | {"is_calibrated"} == vars(constants_for(gpu.info)).keys()
