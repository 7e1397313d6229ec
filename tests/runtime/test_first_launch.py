import warnings

import numpy as np
import pytest

import nbgpu
from nbgpu.runtime import devices
from nbgpu.runtime.launch import first_launch
from nbgpu.runtime.sampler import process
from nbgpu.simulator import sampling
from nbgpu.simulator.checks.uninitialized import UninitializedChecker
from nbgpu.simulator.device import Simulator
from tests.conftest import HAS_GPU
from tests.guards.simulated import SimulatedGuards
from tests.simulator.corpus import CASES

pytestmark = pytest.mark.filterwarnings("error::nbgpu.KernelWarning")

REVERSE = """__global__ void k(const int* x, int* y) {
  __shared__ int tile[64];
  int i = blockIdx.x * 64 + threadIdx.x;
  tile[threadIdx.x] = x[i];
  BARRIER
  y[i] = tile[63 - threadIdx.x];
}"""
SCATTER = """__device__ int scale; __constant__ int shift;
__global__ void k(const int* places, int* y) {
  y[places[blockIdx.x * 40000 + threadIdx.x] * scale + shift] = threadIdx.x;
}"""
# The first counts on lockstep, and is rightly warned of. The others are slow to compile.
LEFT_OUT = {"volatile_tail", "cub_collectives", "split_barrier", "pipeline", "semaphore"}
BLOCK = {"grid_dim": 1, "block_dim": 64}


@pytest.fixture(params=["sim", "cuda"] if HAS_GPU else ["sim"])
def gpu_like(request, monkeypatch):
    """A GPU, or a simulator that passes for one."""
    if request.param == "sim":
        backend, inspect = Simulator(nbgpu.Info.from_name("H100")), UninitializedChecker.inspect
        backend.api = "cuda"
        monkeypatch.setattr(devices, "simulator_like", lambda info: backend)
        monkeypatch.setattr(
            UninitializedChecker, "inspect", lambda own, machine: machine.heap is backend.heap or inspect(own, machine)
        )
        SimulatedGuards(backend, monkeypatch)
    return nbgpu.set_device(request.param)


def reverse(barrier=""):
    return nbgpu.compile(REVERSE.replace("BARRIER", barrier)).k


@pytest.mark.parametrize("on_device", [False, True])
def test_a_missing_barrier_is_a_warning_once(gpu_like, on_device):
    kernel, arrays = reverse(), [np.arange(128, dtype=np.int32) for _ in range(2)]
    arrays = [*map(gpu_like.to_device, arrays)] if on_device else arrays
    with pytest.warns(nbgpu.KernelWarning, match=r"(?s)race on tile\[.*line 6.*__syncthreads.*first launch") as caught:
        kernel(*arrays, **BLOCK)
    (warning,) = (item for item in caught if item.category is nbgpu.KernelWarning)
    assert (warning.message.line, warning.filename) == (6, __file__)
    kernel(*arrays, grid_dim=2, block_dim=64)


def test_a_race_that_shows_first_within_a_warp_still_gets_the_blocks_barrier(gpu_like):
    kernel = nbgpu.compile(REVERSE.replace("BARRIER", "").replace("63 - threadIdx.x", "(threadIdx.x + 63) % 64")).k
    with pytest.warns(nbgpu.KernelWarning, match=r"Put `__syncthreads\(\)`"):
        kernel(np.arange(64, dtype=np.int32), np.zeros(64, np.int32), **BLOCK)


def test_a_sample_that_is_cut_short_still_warns_of_counting_on_lockstep(gpu_like):
    source = """__global__ void k(int* y, int rounds) { __shared__ volatile int s[64]; int t = threadIdx.x, sum = 0;
      for (int i = 0; i < rounds; i++) { s[t] = i + t;
        sum += s[t ^ 1]; }
      y[t] = sum; }"""
    with pytest.warns(nbgpu.KernelWarning) as caught:
        nbgpu.compile(source).k(np.zeros(64, np.int32), 30_000, **BLOCK)
    assert any("first launch" in str(item.message) and "__syncwarp" in str(item.message) for item in caught)


def test_a_correct_kernel_runs_once_and_prints_once(gpu_like, capsys):
    values = gpu_like.to_device(np.arange(256, dtype=np.int32))
    reverse('__syncthreads(); if (!i) printf("hello");')(values, values, grid_dim=4, block_dim=64)
    assert np.array_equal(values.to_numpy().reshape(4, 64), np.arange(256).reshape(4, 64)[:, ::-1])
    assert capsys.readouterr().out == "hello"


@pytest.mark.parametrize("declaration", ["__shared__ int part[64];", "int part[64];"])
def test_an_uninitialized_read_is_a_warning(gpu_like, declaration):
    source = f"__global__ void k(int* y, int a, int b) {{ {declaration} if (!threadIdx.x) part[a] = 1, *y = part[b]; }}"
    nbgpu.compile(source).k(np.zeros(1, np.int32), 3, 3, **BLOCK)
    with pytest.warns(nbgpu.KernelWarning, match=r"reads part\[4\], which nothing has written"):
        nbgpu.compile(source).k(np.zeros(1, np.int32), 3, 4, **BLOCK)


def test_a_new_buffer_is_not_taken_for_uninitialized(gpu_like):
    new = gpu_like.enqueue_create_buffer(64, np.int32)
    reverse("__syncthreads();")(new, np.zeros(64, np.int32), **BLOCK)


@pytest.mark.parametrize("repeats", [False, True])
def test_the_sample_has_the_real_data_and_variables_and_two_blocks(gpu_like, repeats):
    module, places = nbgpu.compile(SCATTER), np.arange(80_000, dtype=np.int32)
    module.variable("scale")[()], module.variable("shift")[()] = 2, 1
    places[40_005] = 7 if repeats else 100
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        module.k(gpu_like.to_device(places), np.zeros(160_000, np.int32), grid_dim=2, block_dim=64)
    assert ["race on y[15]" in str(item.message) for item in caught] == [True] * repeats


def test_views_overlap_as_they_do_on_the_gpu(gpu_like):
    source = "__global__ void k(const int* x, int* y) { y[threadIdx.x] = x[threadIdx.x] + 1; }"
    values = gpu_like.to_device(np.arange(0, 600, 3, dtype=np.int32))
    nbgpu.compile(source).k(values[1:65], values[65:], **BLOCK)
    with pytest.warns(nbgpu.KernelWarning, match="has a race"):
        nbgpu.compile(source).k(values[1:], values[40:], **BLOCK)


def test_the_gpus_result_stands_when_warnings_are_errors(gpu_like):
    kernel = nbgpu.compile("__global__ void k(int* y) { *y += 1; y[1 + threadIdx.x] = 5; }").k
    values = np.zeros(65, np.int32)
    with pytest.raises(nbgpu.KernelWarning):
        kernel(values, **BLOCK)
    assert (values[1:] == 5).all()


def test_a_launch_that_faults_does_not_count_as_the_first(gpu_like):
    kernel, values = reverse(), np.zeros(64, np.int32)
    with pytest.raises(nbgpu.OutOfBounds):
        kernel(values[:9], values.copy(), **BLOCK)
    with pytest.warns(nbgpu.KernelWarning, match="has a race"):
        kernel(values, values.copy(), **BLOCK)


def test_a_waived_race_is_not_reported(gpu_like):
    nbgpu.compile("__global__ void k(int* y) { *y += 1; } // race: ok").k(np.zeros(1, np.int32), **BLOCK)


def test_a_pointer_that_only_the_gpu_knows_gives_no_false_alarm(gpu_like):
    source = """__global__ void k(unsigned long long address, int* y) { __shared__ int first;
      if (!threadIdx.x) first = *(int*)address;
      __syncthreads();
      y[threadIdx.x] = first; }"""
    seven, result = gpu_like.to_device(np.array([7], np.int32)), np.zeros(64, np.int32)
    nbgpu.compile(source).k(seven.address, result, **BLOCK)
    assert (result == 7).all()


def test_blocks_that_wait_for_the_others_give_no_false_alarm(gpu_like):
    source = (
        """__global__ void k(unsigned* count) { atomicAdd(count, 1); while (atomicAdd(count, 0) < gridDim.x) {} }"""
    )
    count = np.zeros(1, np.uint32)
    nbgpu.compile(source).k(count, grid_dim=5, block_dim=1)
    assert count == 5


def test_what_is_never_sampled(gpu_like, monkeypatch):
    monkeypatch.setattr(first_launch.Sample, "start", lambda *_: pytest.fail("it was sampled"))
    kernel, values = reverse("__syncthreads();"), gpu_like.to_device(np.arange(64, dtype=np.int32))
    kernel(values, values, **BLOCK, check="never")
    with gpu_like.capture() as graph:
        kernel(values, values, **BLOCK)
    graph.replay()
    assert np.array_equal(nbgpu.kernels.transpose(values.reshape(8, 8)).to_numpy(), np.arange(64).reshape(8, 8).T)


def test_a_late_sample_sees_the_data_as_they_were_and_blames_the_launch(gpu_like, monkeypatch):
    monkeypatch.setattr(first_launch, "SECONDS", 0)
    kernel = nbgpu.compile("__global__ void k(int* at, int* y) { int t = threadIdx.x; y[at[t]] = t, at[t] = t; }").k
    places = gpu_like.to_device(np.maximum(np.arange(64, dtype=np.int32), 1))
    with pytest.warns(nbgpu.KernelWarning, match=r"race on y\[1\]") as caught:
        with process.SAMPLER._turn:  # As if it were busy with another kernel.
            kernel(places, np.zeros(64, np.int32), **BLOCK)
            assert np.array_equal(places.to_numpy(), np.arange(64)) and not caught
        first_launch.wait_for_samples()
    assert (len(caught), caught[0].filename) == (1, __file__)


def test_a_script_that_ends_at_once_still_hears_of_its_race(python):
    result = python(f"""
        import nbgpu, numpy as np
        from nbgpu.runtime.launch import first_launch
        from nbgpu.simulator.module import SimulatedLauncher
        first_launch.is_sampled, first_launch.SECONDS, SimulatedLauncher._launch = lambda *_: True, 0, lambda *_: None
        nbgpu.set_device("sim")
        nbgpu.compile({REVERSE.replace("BARRIER", "")!r}).k(np.zeros(64, np.int32), np.zeros(64, np.int32), **{BLOCK})
        """)
    assert "KernelWarning: k has a race on tile[" in result.stderr


def test_a_race_at_the_end_of_a_large_kernel_is_found(gpu_like):
    steps = "int v = x[i];\n#pragma unroll\nfor (int j = 0; j < 1200; j++) v = v * v + j; tile[threadIdx.x] = v;"
    kernel = nbgpu.compile(REVERSE.replace("BARRIER", "").replace("tile[threadIdx.x] = x[i];", steps)).k
    with pytest.warns(nbgpu.KernelWarning, match="race on tile"):
        kernel(np.arange(64, dtype=np.int32), np.zeros(64, np.int32), **BLOCK)


@pytest.mark.parametrize(("offset", "warnings_given"), [(0, 1), (1 << 19, 0)])
def test_of_a_large_array_only_the_start_is_kept(gpu_like, monkeypatch, offset, warnings_given):
    monkeypatch.setattr(first_launch, "SNAPSHOTS_SHARE", gpu_like.backend.total_bytes >> 20)
    kernel = nbgpu.compile("__global__ void k(const int* at, int* y, int first) { y[at[first + threadIdx.x]] += 1; }").k
    with warnings.catch_warnings(record=True, action="always") as caught:
        kernel(gpu_like.to_device(np.ones(1 << 20, np.int32)), np.zeros(2, np.int32), offset, **BLOCK)
    assert len(caught) == warnings_given


def test_a_gpu_works_without_the_simulator(gpu_like, monkeypatch):
    values = np.arange(64, dtype=np.int32)
    monkeypatch.setattr(first_launch, "SAMPLER", process.Sampler())
    monkeypatch.setattr(process, "MOST_SECONDS", 0)  # Its process dies at once.
    reverse("__syncthreads();")(values, values, **BLOCK)
    assert np.array_equal(values, np.arange(64)[::-1])


@pytest.mark.parametrize("name", sorted(CASES.keys() - LEFT_OUT))
def test_no_sample_of_a_correct_kernel_raises_an_alarm(simulator, monkeypatch, name):
    monkeypatch.setattr(first_launch, "is_sampled", lambda backend, check: True)
    CASES[name].run()


def test_warming_up_has_nothing_to_report():
    assert sampling.warm_up() is None
