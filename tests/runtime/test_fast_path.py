"""Every spelling of a call skips the general path after its first use, and still gets that path's answers."""

import array
import collections
import functools
import gc
import itertools
import sys

import ml_dtypes
import numpy as np
import pytest

import nbgpu
from nbgpu.runtime.arguments.arena import ARENA_BYTES
from nbgpu.runtime.launch.prepare import PreparedLaunch

SOURCE = """#include <cuda_bf16.h>
#include <cuda/std/array>
#define BODY(A, X, Y, N) int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < N) Y[i] += A * X[i]
struct Vector { float* data; int size; };
struct Job { float scales[2]; Vector from, to; };
__global__ void saxpy(float a, const float* x, float* y, int n) { BODY(a, x, y, n); }
__global__ void narrow(__nv_bfloat16 a, const float* x, float* y, int n) { BODY(float(a), x, y, n); }
__global__ void nested(Job job) { BODY(job.scales[1], job.from.data, job.to.data, job.to.size); }
__global__ void listed(cuda::std::array<float, 2> a, const float* x, float* y, int n) { BODY(a[1], x, y, n); }
template <typename T> __global__ void any(T a, const T* x, T* y, int n) { BODY(a, x, y, n); }
__global__ void shaped(float a, gpu::Tensor<const float, 1> x, gpu::Tensor<float, 1> y) { BODY(a, x, y, y.size()); }
__global__ void flagged(bool is_on, char letter, float a, const float* x, float* y, int n) {
  BODY(a * is_on * (letter - 'a'), x, y, n);
}
__global__ void sized(const float* x, float* y, int n) {
  unsigned a;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(a));
  BODY(a, x, y, n);
}
__global__ void quads(float4* x) {}
"""
Vector = collections.namedtuple("Vector", "data size")
stream_of = functools.cache(nbgpu.DeviceContext.create_stream)
SPELLINGS = {
    "positions": lambda m, a, x, y, n, **shape: m.saxpy(a, x, y, n, **shape),
    "names": lambda m, a, x, y, n, **shape: m.saxpy(a, n=n, y=y, x=x, **shape),
    "NumPy's scalars": lambda m, a, x, y, n, **shape: m.saxpy(np.float32(a), x, y, np.int64(n), **shape),
    "other kinds of number": lambda m, a, x, y, n, **shape: m.saxpy(np.int64(a), x, y, float(n), **shape),
    "arrays of no dimensions": lambda m, a, x, y, n, **shape: m.saxpy(np.array(a), x, y, np.array(n), **shape),
    "a number for a bool": lambda m, a, x, y, n, **shape: m.flagged(1, "b", a, x, y, n, **shape),
    "new shared memory": lambda m, a, x, y, n, **shape: m.sized(x, y, n, shared_mem_bytes=a, **shape),
    "bfloat16": lambda m, a, x, y, n, **shape: m.narrow(ml_dtypes.bfloat16(a), x, y, n, **shape),
    "tuples": lambda m, a, x, y, n, **shape: m.nested(([0, a], (x, n), Vector(y, n)), **shape),
    "dicts": lambda m, a, x, y, n, **shape: m.nested(
        {"to": {"size": n, "data": y}, "from": (x, n), "scales": (0, a)}, **shape
    ),
    "std::array": lambda m, a, x, y, n, **shape: m.listed((0, a), x, y, n, **shape),
    "deduced": lambda m, a, x, y, n, **shape: m.any(a, x, y=y, n=n, **shape),
    "brackets": lambda m, a, x, y, n, **shape: m.any[np.float32](a, x, y, n, **shape),
    "options": lambda m, a, x, y, n, **shape: m.saxpy(a, x, y, n, shared_mem_bytes=8, check="always", **shape),
    "a stream": lambda m, *args, **shape: m.saxpy(*args, stream=stream_of(nbgpu.context()), **shape),
    "lists": lambda m, a, x, y, n, grid_dim, block_dim: m.saxpy(
        a, x, y, n, grid_dim=[grid_dim, 1], block_dim=[block_dim]
    ),
    "arrays for a shape": lambda m, *args, grid_dim, block_dim: m.saxpy(
        *args, grid_dim=np.array([grid_dim, 1]), block_dim=np.array([block_dim, 1])
    ),
    "a float for a grid": lambda m, a, x, y, n, grid_dim, **shape: m.saxpy(
        a, x, y, n, grid_dim=np.ceil(n / 8), **shape
    ),
    "enqueue_function": lambda m, *args, **shape: nbgpu.context().enqueue_function(m.saxpy, *args, **shape),
}


@pytest.fixture(scope="module")
def module():
    return nbgpu.compile(SOURCE)


@pytest.fixture
def general_launches(monkeypatch):
    runs, run = [], PreparedLaunch.run
    monkeypatch.setattr(PreparedLaunch, "run", lambda *args, **named: runs.append(None) or run(*args, **named))
    return runs


@pytest.mark.parametrize("place", ["buffers", "slices", "NumPy"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_new_sizes_and_values_need_no_second_preparation(device, module, general_launches, spelling, place):
    convert = {"NumPy": np.copy, "buffers": device.to_device, "slices": lambda x: device.to_device(np.r_[x[:1], x])[1:]}
    for a, n in enumerate([5, 19, 8], 1):
        x, y = (convert[place](np.arange(n, dtype=np.float32)) for _ in range(2))
        SPELLINGS[spelling](module, a, x, y, n, grid_dim=-(-n // 8), block_dim=8)
        np.testing.assert_array_equal(y, (1 + a) * np.arange(n))
    assert len(general_launches) <= 1


@pytest.mark.parametrize("size", [5, ARENA_BYTES // 4 + 1])
def test_strided_and_repeated_host_arrays_need_none_either(device, module, general_launches, size):
    for _ in range(3):
        x, y, shape = np.arange(size, dtype=np.float32), np.zeros(2 * size, np.float32), {"grid_dim": 1, "block_dim": 8}
        module.saxpy(1, x[::-1], y[::2], 2, **shape)
        module.saxpy(2, x, x, 3, **shape)
        assert (y[:4].tolist(), x[:4].tolist()) == ([size - 1, 0, size - 2, 0], [0, 3, 6, 3])
    assert len(general_launches) <= 2
    with pytest.raises(nbgpu.ArgumentError, match="share memory"):
        module.saxpy(1, x[::-1], np.lib.stride_tricks.as_strided(y, [2], [0]), 2, **shape)


def test_host_arrays_of_other_sizes_share_an_arena(device, module, monkeypatch):
    monkeypatch.setattr(device.backend, "host_races", None)  # Otherwise the simulator gives each its own allocation.
    larger = [120] * (device.api == "cuda")  # On the simulator, an arena's first arrays set its bounds.
    for n in (100, 100, 70, 90, *larger, 128, 0, 70):
        x, y = np.arange(n, dtype=np.float32), np.ones(n + 3, np.float32)
        module.saxpy(2, x, y, n, grid_dim=4, block_dim=32)
        assert y.tolist() == [*(1 + 2 * x), 1, 1, 1]


def test_tensors_and_pointers_into_arrays_need_none_either(device, module, general_launches):
    for n in (5, 9, 7):
        for place in (device.to_device, np.copy, lambda x: np.repeat(x, 3)[::3], lambda x: x[::-1].copy()[::-1]):
            x, y = (place(np.arange(n, dtype=np.float32)) for _ in range(2))
            module.shaped(2, x, y, grid_dim=2, block_dim=8)
            module.saxpy(1, nbgpu.pointer(x, n - 2), nbgpu.pointer(y, n - 4), 2, grid_dim=1, block_dim=8)
            assert np.asarray(y).tolist() == [3 * i + (i + 2) * (n - 4 <= i < n - 2) for i in range(n)]
    assert len(general_launches) <= 7


def test_what_is_refused_at_first_is_refused_later_too(device, module):
    x, shape = device.to_device(np.ones(8, np.float32)), {"grid_dim": 1, "block_dim": 8}
    host, fixed = np.ones(8, np.float32), np.broadcast_to(np.ones(8, np.float32), 8)
    for _ in range(3):
        module.saxpy(1, x, x, n=8, **shape)
        module.saxpy(1, fixed, host, 8, **shape)
        module.nested(((0, 1), (x, 8), (x, 8)), **shape)
        module.quads(x, **shape)
        module.flagged(1, "a", 1, x, x, 8, **shape)
    for attempt, words in [
        (lambda: module.saxpy(1, x, x, 8, n=8, **shape), "given twice"),
        (lambda: module.saxpy(1, x, n=8, **shape), "no value was given for `y`"),
        (lambda: module.saxpy(1, x, x, 2**31, **shape), "holds"),
        (lambda: module.saxpy(1, x, x, np.int64(2**31), **shape), "holds"),
        (lambda: module.saxpy(1, x, x, 7.5, **shape), "whole number"),
        (lambda: module.saxpy(1, x, x, np.ma.masked_array(8, True), **shape), "whole number"),
        (lambda: module.flagged(2, "a", 1, x, x, 8, **shape), "holds 0 to 1"),
        (lambda: module.saxpy(1j, x, x, 8, **shape), "real number"),
        (lambda: module.saxpy(1, x, x, 8, shared_mem_bytes=1 << 20, **shape), "bytes of shared memory"),
        (lambda: module.saxpy(1, x, x, 8, shared_mem_bytes=-4, **shape), "bytes of shared memory"),
        (lambda: module.saxpy(1e39, x, x, 8, **shape), "too narrow"),
        (lambda: module.saxpy("1", x, x, 8, **shape), "real number"),
        (lambda: module.saxpy(1, x, x.address, 8, **shape), "needs an array"),
        (lambda: module.saxpy(1, host, fixed, 8, **shape), "read-only"),
        (lambda: module.saxpy(1, x, x, 8, grid_dim=0, block_dim=8), "from 1 to"),
        (lambda: module.saxpy(1, x, x, 8, grid_dim=(1, 65536), block_dim=8), "from 1 to"),
        (lambda: module.nested(((0, 1), (x, 8), {"data": x, "size": 8, "more": 1}), **shape), "no field `more`"),
        (lambda: module.nested(({0, 1}, (x, 8), (x, 8)), **shape), "needs 2 values"),
        (lambda: module.quads(x[:6], **shape), "multiple of 4"),
    ]:
        with pytest.raises((nbgpu.ArgumentError, nbgpu.LaunchError), match=words):
            attempt()


def test_host_arrays_that_come_to_overlap_share_their_memory(device, module):
    x, shape = np.ones(4, np.float32), {"grid_dim": 1, "block_dim": 1}
    follow = nbgpu.compile("__global__ void k(float* p, float* q) { p[1] = 5; q[1] = q[0]; }").k
    for _ in range(2):
        follow(x.copy(), x.copy(), **shape)
    follow(x, x[1:], **shape)
    assert x.tolist() == [1, 5, 5, 1]


def test_a_saved_pointer_to_a_host_array_dangles_however_often_it_is_saved(simulator):
    module = nbgpu.compile("""__device__ float* saved;
      __global__ void save(float* x) { saved = x; }
      __global__ void use() { *saved = 1; }""")
    for _ in range(3):
        module.save(np.zeros(4, np.float32), grid_dim=1, block_dim=1)
    gc.collect()
    with pytest.raises(nbgpu.OutOfBounds):
        module.use(grid_dim=1, block_dim=1)


@pytest.mark.parametrize("place", ["buffers", "NumPy"])
def test_each_array_keeps_its_own_bounds(checking_device, module, place):
    convert = checking_device.to_device if place == "buffers" else np.copy
    for size in (8, 8, 8, 7):
        x, y = convert(np.ones(size, np.float32)), convert(np.ones(8, np.float32))
        try:
            module.saxpy(1, x, y, 8, grid_dim=1, block_dim=8)
            checking_device.synchronize()
        except nbgpu.OutOfBounds as error:
            assert size == 7 and "x[7], but x has 7" in str(error)
        else:
            assert size == 8
    assert place == "buffers" or y.tolist() == [1] * 8


@pytest.mark.parametrize("spell", [tuple, list, np.array])
def test_new_grids_and_blocks_need_none_but_keep_their_limits(device, general_launches, spell):
    kernel = nbgpu.compile("__global__ void __launch_bounds__(96) k(int* count) { atomicAdd(count, 1); }").k
    count, expected = device.to_device(np.int32([0])), 0
    for grid, block in [((2, 1), (4, 3, 1)), ((4, 3), (1, 2, 48)), ((2, 2), (96, 1, 1))]:
        kernel(count, grid_dim=spell(grid), block_dim=spell(block), cluster_dim=2)
        expected += np.prod(grid + block)
    assert (count[0], len(general_launches)) == (expected, 1)
    for grid, block, words in [
        ((2, 1), (10, 10, 1), "allow 96"),
        ((2, 1), (1, 1, 65), "z must be"),
        ((3, 1), (1, 1, 1), "multiple of"),
        ((2, 0), (1, 1, 1), "y must be"),
        ((2, 1), (2**32 + 1, 1, 1), "at most"),
    ]:
        with pytest.raises(nbgpu.LaunchError, match=words):
            kernel(count, grid_dim=spell(grid), block_dim=spell(block), cluster_dim=2)


def test_a_cooperative_grid_stays_within_what_is_resident(device, module):
    for grid_dim in (1, (1, 2)):
        module.quads(None, grid_dim=grid_dim, block_dim=1024, cooperative=True)
    for grid_dim in (10_000, (100, 100)):
        with pytest.raises(nbgpu.LaunchError, match="cooperative"):
            module.quads(None, grid_dim=grid_dim, block_dim=1024, cooperative=True)


def test_the_ends_of_each_numbers_range_are_packed_as_at_first(device, general_launches):
    kernel = nbgpu.compile("""
    __global__ void k(signed char a, unsigned b, long long c, size_t d, float e, double* out) {
      out[0] = a, out[1] = b, out[2] = c >> 32, out[3] = d >> 32, out[4] = e; }""").k
    lowest, highest = (-128, 0, -(2**63), 0, -np.inf), (127, 2**32 - 1, 2**63 - 1, 2**64 - 1, 3.4028235e38)
    out = np.zeros(5)
    for a, b, c, d, e in (lowest, highest, (-1, 1, -1, 2**63, -1.0), (0, 0, 0, 0, np.nan)):
        kernel(a, b, c, d, e, out, grid_dim=1, block_dim=1)
        np.testing.assert_array_equal(out, [a, b, c >> 32, d >> 32, np.float32(e)])
    assert len(general_launches) == 1
    for index, (ends, beyond) in itertools.product(range(4), [(lowest, -1), (highest, 1)]):
        with pytest.raises(nbgpu.ArgumentError, match="holds"):
            kernel(*ends[:index], ends[index] + beyond, *ends[index + 1 :], out, grid_dim=1, block_dim=1)


def test_any_memory_of_the_hosts_needs_no_second_preparation(device, module, general_launches):
    for n in (3, 8, 5):
        x, y = array.array("f", range(n)), np.ma.masked_array(np.ones(n, np.float32))
        module.saxpy(2, x, y, n, grid_dim=1, block_dim=8)
        assert y.tolist() == [1 + 2 * value for value in x]
    assert len(general_launches) <= 1
    y[0] = np.ma.masked
    with pytest.raises(nbgpu.ArgumentError, match="masked"):
        module.saxpy(2, x, y, n, grid_dim=1, block_dim=8)


def test_a_repeat_keeps_none_of_its_arguments(device, module):
    x, y, a, n = np.ones(8, np.float32), device.to_device(np.ones(8, np.float32)), float("2"), int("1000")
    job = ((0, a), (x, n), (y, 8))

    def counts_after(launches):
        for _ in range(launches):
            module.nested(job, grid_dim=1, block_dim=8)
            with pytest.raises(nbgpu.ArgumentError):
                module.nested((*job[:2], (y, 2**40)), grid_dim=1, block_dim=8)
        gc.collect()
        return [*map(sys.getrefcount, (x, y, a, n, job))]

    assert counts_after(0) == counts_after(5)


def test_an_interrupt_while_packing_is_not_lost(device, module):
    class Count:
        calls = 0

        def __index__(self):
            self.calls += 1
            if self.calls == self.last:
                raise KeyboardInterrupt
            return 0

    count = Count()
    count.last = None
    module.saxpy(1, None, None, count, grid_dim=1, block_dim=8)
    count.last = count.calls + 1
    with pytest.raises(KeyboardInterrupt):
        module.saxpy(1, None, None, count, grid_dim=1, block_dim=8)


def test_a_number_that_changes_in_place_is_read_anew(device, module):
    class Count:
        value = 1

        def __index__(self):
            return self.value

    count, ones, total = Count(), device.to_device(np.ones(8, np.float32)), device.to_device(np.zeros(8, np.float32))
    for count.value in (1, 1, 1, 8):
        module.saxpy(1, ones, total, 8, grid_dim=1, block_dim=count)
    assert total.to_numpy().tolist() == [4] + [1] * 7


def test_a_fixed_launch_takes_each_calls_own_arrays_and_scalars(device, module, general_launches):
    launch = module.saxpy.fix(device, "never", [8], {}, grid_dim=1, block_dim=8)
    for a in range(4):
        x, y = device.to_device(np.arange(8, dtype=np.float32)), device.to_device(np.ones(8, np.float32))
        launch(a, x, y)
        module.saxpy(1, x, y, 1, grid_dim=1, block_dim=1, check="never")
        np.testing.assert_array_equal(y, 1 + a * np.arange(8))
    assert len(general_launches) <= 2


def test_finding_kernels_by_name_reads_the_program_once(simulator, monkeypatch):
    module = nbgpu.compile("namespace deep {" + "".join(f"__global__ void k{n}() {{}}" for n in range(50)) + "}")
    assert module["k0"].name == "deep::k0"
    monkeypatch.setattr(module["k0"].code.base(), "declarations", None)
    monkeypatch.setattr(module["k0"].code.base(), "by_name", None)
    assert [module[f"k{n}"] for n in range(50)] == [module[name] for name in module]
