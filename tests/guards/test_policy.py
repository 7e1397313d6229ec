"""Which guards a launch runs with, and when its fault is raised."""

import numpy as np
import pytest

import nbgpu
from nbgpu.guarding.policy import UNRECORDED_LAUNCHES, WAITING_LAUNCHES
from nbgpu.ptx.guards.survey import GuardSurvey
from nbgpu.ptx.program import parse

WARP = {"grid_dim": 1, "block_dim": 32}
PARAMETERS = ("x", "y", "n", "seed", "f")
OFFSETS = dict(zip((0, 8, 16, 20, 24), PARAMETERS))
# Each body, with its key arguments and the arrays that keep a guard.
BODIES = {
    "if (t < n) y[t] += f * x[t] + seed;": ("n", ""),
    "y[(int)f] = 1;": ("f", ""),
    "if (f > 0) y[t] = 1;": ("f", ""),
    "for (int i = t; i < n; i += 32) y[i] = x[i + seed];": ("n seed", ""),
    "for (const int* p = x; p < x + n; p++) atomicAdd(y, *p);": ("n", ""),
    "if ((size_t)x % 16 == 0) y[t] = 1;": ("x", ""),
    "y[(size_t)x % 4096] = 1;": ("x", ""),
    "if (x) y[t] = 1;": ("x", ""),
    "(n ? y : (int*)x)[t] = 1;": ("x y n", ""),
    "y[__shfl_sync(~0u, t, n)] = 1;": ("n", ""),
    "assert(n > 0); y[t] = 1;": ("n", ""),
    "y[t] = x[x[t]];": ("", "x"),
    "if (x[t]) y[t] = 1;": ("", "y"),
    "if (x[t]) return; y[t] = 1;": ("", "y"),
    "int i = 0; while (x[i]) i++; y[i] = 1;": ("", "x y"),
    "y[atomicAdd((int*)x, 1)] = 1;": ("", "y"),
    "y[clock() & 7] = 1;": ("", "y"),
    'int i; asm("mov.u32 %0, %%smid;" : "=r"(i)); y[i] = 1;': ("", "y"),
    "y[__activemask() & 7] = 1;": ("", "y"),
    "y[__shfl_sync(~0u, t, 0)] = x[x[t]];": ("", "x y"),  # A lane that ends at the guard has no value to give.
    "y[__syncthreads_count(x[t])] = 1;": ("", "y"),
    "y[offset] = 1;": ("", "y"),
    "leave_if(x[t]); y[t] = 1;": ("", "x y"),
    "assert(x[t]); y[t] = 1;": ("", "assert"),
}


@pytest.fixture(scope="module")
def surveys():
    signature = "(const int* x, int* y, int n, int seed, float f)"
    kernels = (
        f'extern "C" __global__ void k{k}{signature} {{ int t = threadIdx.x; {body} }}' for k, body in enumerate(BODIES)
    )
    start = '__constant__ int offset; __noinline__ void leave_if(int yes) { if (yes) asm("exit;"); }\n'
    program = parse(nbgpu.compile(start + "\n".join(kernels), options=["-w"]).k0.ptx)
    return {body: GuardSurvey(program, f"k{k}", (0, 8)) for k, body in enumerate(BODIES)}


@pytest.mark.parametrize("body", BODIES)
def test_a_guard_goes_only_if_the_launchs_numbers_decide_it(surveys, body):
    remaining, key_arguments = surveys[body].repeats
    arrays = {OFFSETS[array.offset] for guards in remaining.values() for item in guards for array in item.arrays}
    kept = " ".join(sorted(arrays)) or "assert" * bool(remaining)
    assert (" ".join(OFFSETS[span.start] for span in key_arguments), kept) == BODIES[body]
    assert surveys[body].can_run_plain == (not kept)


SOURCE = """
__global__ void fill(float* y, int n, int seed) { if (threadIdx.x < n) y[threadIdx.x] = seed; }
__global__ void wide(float4* y) { *y = float4{}; }
__global__ void pick(float place, float* y) { y[(int)place] = 1; }
__global__ void scatter(const int* places, float* y) { y[places[threadIdx.x]] = 7; }"""


@pytest.fixture
def module():
    """Its kernels have no history."""
    return nbgpu.compile(SOURCE)


def zeros(size):
    return nbgpu.context().to_device(np.zeros(size, np.float32))


def places(first):
    return nbgpu.context().to_device(np.arange(first, first + 32, dtype=np.int32))


def test_a_repeat_runs_plain_whatever_its_other_arguments(guards, module):
    for n, seed in [(20, 0), (20, 1), (20, 2), (21, 2), (21, 3), (20, 4)]:
        module.fill(zeros(32), n, seed, **WARP)
    assert guards.launches == ["first", "plain", "plain", "first", "plain", "plain"]
    assert guards.waits == 2


def test_a_known_launch_serves_only_its_own_key(guards, module):
    whole = zeros(64)

    def way(start=0, size=16, n=16, seed=0, grid_dim=1, block_dim=32, shared_mem_bytes=0):
        shape = {"grid_dim": grid_dim, "block_dim": block_dim, "shared_mem_bytes": shared_mem_bytes}
        module.fill(whole[start : start + size], n, seed, **shape)
        assert whole.to_numpy()[start : start + n].tolist() == [seed] * n
        return guards.launches[-1]

    assert [way(), way(), way(seed=1), way(start=8, seed=2)] == ["first", "plain", "plain", "plain"]
    for change in ({"n": 15}, {"size": 17}, {"start": 1}, {"grid_dim": 2}, {"block_dim": 16}, {"shared_mem_bytes": 4}):
        assert (way(**change), way()) == ("first", "plain")


def test_a_fault_is_found_while_every_size_is_new(guarded_device, module):
    whole = zeros(200)
    for size in range(1, 100):
        module.fill(whole[:size], 1, 0, **WARP)
    with pytest.raises(nbgpu.OutOfBounds, match=r"(?s)y has 3 elements.*launch 100 of fill.*# The bad one"):
        module.fill(whole[:3], 4, 1, **WARP)  # The bad one.
        guarded_device.synchronize()
    assert whole[3] == 0


def test_a_repeated_scatter_keeps_a_guard_and_does_not_wait(guards, module):
    for first in range(3):
        module.scatter(places(first), zeros(64), **WARP)
    assert (guards.launches, guards.waits) == (["first", "repeat", "repeat"], 1)


def test_new_sizes_stop_waiting_and_those_that_come_back_run_plain(guards, module):
    y = zeros(100)
    for size in range(1, WAITING_LAUNCHES + 4):
        module.fill(y[:size], 1, 0, **WARP)
    assert set(guards.launches) == {"first"}
    for _ in range(3 * (UNRECORDED_LAUNCHES + 1)):
        module.fill(y, 1, 0, **WARP)
    assert (guards.launches[-1], guards.waits) == ("plain", WAITING_LAUNCHES)
    for _ in range(
        4 * (UNRECORDED_LAUNCHES + 1)
    ):  # A launch that did not wait counts as clean only once that is known.
        with pytest.raises(nbgpu.OutOfBounds):
            module.fill(y[:3], 4, 0, **WARP)
            nbgpu.context().synchronize()


@pytest.mark.usefixtures("guarded_device")
class TestLateFaults:
    @pytest.mark.parametrize("first", [128, 2**30, -1])
    def test_a_bad_index_in_a_later_launch_names_its_line_and_launch(self, module, first):
        whole = zeros(256)
        for _ in range(2):
            module.scatter(places(0), whole[64:192], **WARP)
        module.scatter(places(first), whole[64:192], **WARP)  # The bad one.
        with pytest.raises(nbgpu.OutOfBounds) as caught:
            nbgpu.context().synchronize()
        assert caught.value.line == 5
        assert str(caught.value).startswith(f"scatter writes y[{first}], but y has 128 elements")
        assert all(words in str(caught.value) for words in ("launch 3 of scatter", "test_policy.py", "# The bad one."))
        assert not whole.to_numpy()[:64].any() and not whole.to_numpy()[96:].any()

    def test_no_download_returns_a_faulted_launchs_data(self, module):
        y = zeros(32)
        module.scatter(places(0), y, **WARP)
        module.scatter(places(1), y, **WARP)
        with pytest.raises(nbgpu.OutOfBounds):
            y.to_numpy()
        assert (y.to_numpy() == 7).all()

    def test_numpy_arguments_raise_at_once_and_are_left_alone(self, module):
        y = np.zeros(32, np.float32)
        for _ in range(3):
            module.scatter(np.zeros(32, np.int32), y, **WARP)
        with pytest.raises(nbgpu.OutOfBounds) as caught:
            module.scatter(np.arange(1, 33, dtype=np.int32), y, **WARP)
        assert y.tolist() == [7] + [0] * 31
        assert "late" not in str(caught.value)

    def test_a_launch_of_another_kernel_raises_it(self, module):
        y, bad = zeros(32), places(1)
        for _ in range(3):
            module.fill(y, 1, 0, **WARP)
        module.scatter(places(0), y, **WARP)
        with pytest.raises(nbgpu.OutOfBounds, match="scatter"):
            module.scatter(bad, y, **WARP)
            for _ in range(100_000):
                module.fill(y, 1, 0, **WARP)

    def test_an_address_depends_on_a_float(self, module):
        y = zeros(128)
        for _ in range(3):
            module.pick(1.0, y, **WARP)
        with pytest.raises(nbgpu.OutOfBounds, match=r"y\[1000000000\]"):
            module.pick(1e9, y, **WARP)

    def test_a_new_alignment_is_checked(self, module):
        y = zeros(16)
        for _ in range(3):
            module.wide(y[:4], grid_dim=1, block_dim=1)
        with pytest.raises(nbgpu.Misaligned):
            module.wide(y[1:5], grid_dim=1, block_dim=1)

    def test_a_graph_keeps_its_guards(self, module):
        device, indices, y = nbgpu.context(), places(0), zeros(32)
        with device.capture() as graph:
            module.scatter(indices, y, **WARP)
        for first in (0, 2**30, 0, 1):
            indices[:] = np.arange(first, first + 32, dtype=np.int32)
            try:
                graph.replay()
                device.synchronize()
            except nbgpu.OutOfBounds as error:
                assert f"y[{max(first, 32)}]" in str(error) and first
            else:
                assert first == 0


def test_a_new_size_of_cluster_is_checked(guards):
    kernel = nbgpu.compile("__global__ void k(float* y) { y[__clusterRelativeBlockRank()] = 1; }").k
    for _ in range(2):
        kernel(zeros(1), grid_dim=2, block_dim=1, cluster_dim=1)
    with pytest.raises(nbgpu.OutOfBounds):
        kernel(zeros(1), grid_dim=2, block_dim=1, cluster_dim=2)
    assert guards.launches == ["first", "plain", "first"]
