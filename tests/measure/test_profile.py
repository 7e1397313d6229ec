"""Expected counts here are worked out by hand. Those from a GPU are in test_nsight.py."""

import functools
import pickle

import numpy as np
import pytest

import nbgpu
from nbgpu.compiler.options import make_options
from nbgpu.compiler.source import Source
from nbgpu.measure.profiling.report import Counts
from nbgpu.runtime.module import compile_source
from nbgpu.simulator.memory import paging
from tests.lines import marked_line

SOURCE = """\
__device__ int calls;
__constant__ int step;
__device__ __noinline__ float fetch(const float* x, int i) {
  return x[i];  // fetch
}
template <typename T>
__global__ void strided(const T* x, T* y, int stride) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  // no code
  T value = x[i * stride];  // strided load
  y[i] = value + value;  // plain store
}
template <int Width>
__global__ void transpose(const float* x, float* y) {
  __shared__ float tile[32][Width];
  tile[threadIdx.y][threadIdx.x] = x[threadIdx.y * 32 + threadIdx.x];
  __syncthreads();  // barrier
  y[threadIdx.y * 32 + threadIdx.x] = tile[threadIdx.x][threadIdx.y];  // column
}
__global__ void layered(const float* x, float* y) {
  float value = gpu::ldg(x + threadIdx.x);  // header
  y[threadIdx.x] = value * fetch(x, 2 * threadIdx.x) + fetch(x, 0);
}
__global__ void uneven(const float* x, float* y) {
  float sum = 0;
#pragma unroll 1
  for (int k = 0; k < 10 * threadIdx.x + 1; k++) sum += x[k];  // uneven loop
  y[threadIdx.x] = sum;  // after the loop
}
__global__ void histogram(const int* x, int* bins) {
  atomicAdd(bins + x[threadIdx.x], 1);  // atomic
}
__global__ void stacked(const int* x, int* y) {
  int stack[128];
#pragma unroll 1
  for (int k = 0; k < blockDim.x; k++) stack[k] = x[k];  // stack filled
  y[threadIdx.x] = stack[threadIdx.x];  // stack
}
struct Pair { float* data; float** more; };
__global__ void meddle(Pair pair, float* y) {
  printf("hello");
  calls += 1;
  free(malloc(16));
  y[threadIdx.x * step] = pair.data[threadIdx.x] = pair.more[0][threadIdx.x] = 9;  // meddle
}
__global__ void chase(int* next, int* out) {
  int place = next[threadIdx.x * 1500];
  next[threadIdx.x * 1500] = place / 2;
  out[threadIdx.x] = next[next[threadIdx.x * 1500 + (place == 0)] + 1];  // chase
}
__global__ void scale(const float* x, float* y, float factor) {
  y[int(threadIdx.x * factor)] = x[threadIdx.x] * 3;  // by a parameter
}
__global__ void relay(const float* x, float* y) {
  __shared__ float places[32];
  places[threadIdx.x] = x[threadIdx.x] * threadIdx.x * 8;
  __syncthreads();
  y[int(places[31 - threadIdx.x])] = 1;  // through memory
}
__global__ void __launch_bounds__(1024, 2) crowded(float* x, int n) {
  float kept[48];
  for (int k = 0; k < 48; k++) kept[k] = x[k * 32 + threadIdx.x];
  for (int pass = 0; pass < n; pass++)
    for (int k = 0; k < 48; k++) kept[k] *= kept[(k + 1) % 48];
  for (int k = 0; k < 48; k++) x[k * 32 + threadIdx.x] = kept[k];
}
"""


@functools.cache
def module():
    return nbgpu.compile(SOURCE)


def line(mark):
    return marked_line(SOURCE, mark)


def floats(count=1024):
    return np.ones(count, np.float32)


def kinds(report):
    return [(finding.kind, finding.line) for finding in report.findings if finding.kind != "small_grid"]


@pytest.mark.parametrize(("stride", "sectors", "ideal"), [(0, 1, 1), (1, 4, 4), (2, 8, 4), (8, 32, 4), (9, 32, 4)])
def test_a_stride_shows_on_its_own_line(device, stride, sectors, ideal):
    report = nbgpu.profile(module().strided, floats(4096), floats(), stride, grid_dim=3, block_dim=128)
    load, store = report.lines[line("strided load")], report.lines[line("plain store")]
    assert (load.global_requests, load.global_sectors, load.ideal_sectors) == (12, 12 * sectors, 12 * ideal)
    assert (store.global_sectors, store.flops, report.totals.global_sectors) == (48, 384, 12 * sectors + 48)
    assert report.lines[line("no code")] == report.lines[1] == report.lines[len(SOURCE.splitlines())] == Counts()
    assert kinds(report) == [("uncoalesced", line("strided load"))] * (stride > 1)
    assert (report.roofline.intensity, report.roofline.bound) == (1 / (sectors + 4), "memory")


def test_padding_cures_a_32_way_conflict(device):
    plain, padded = (
        nbgpu.profile(module().transpose[width], floats(), floats(), grid_dim=1, block_dim=(32, 32))
        for width in (32, 33)
    )
    assert plain.lines[line("column")].bank_conflicts == plain.totals.bank_conflicts == 32 * 31
    assert kinds(plain) == [("bank_conflicts", line("column"))]
    assert "Reading `tile` has 32-way" in plain.findings[0].problem
    assert (padded.totals.bank_conflicts, padded.lines[line("barrier")].barriers, kinds(padded)) == (0, 32, [])
    assert (padded.shared_bytes, padded.occupancy, padded.blocks_per_sm > 0) == (32 * 33 * 4, 1, True)


def test_a_header_counts_towards_its_caller_and_a_function_towards_its_own_lines(device):
    report = nbgpu.profile(module().layered, floats(), floats(), grid_dim=1, block_dim=32)
    assert (report.lines[line("header")].global_sectors, report.lines[line("fetch")].global_sectors) == (4, 8 + 1)
    assert (report.totals.local_sectors, report.totals.flops) == (0, 64)
    assert list(report.source) == [*range(3, 6), *range(line("header") - 1, line("header") + 3)]
    assert sum(counts.instructions for counts in report.lines.values()) == report.totals.instructions


def test_a_warp_meets_again_after_a_long_uneven_loop(device):
    report = nbgpu.profile(module().uneven, floats(), floats(), grid_dim=1, block_dim=32)
    loop, after = report.lines[line("uneven loop")], report.lines[line("after the loop")]
    assert (loop.global_requests, loop.divergent_branches, loop.flops) == (311, 31, sum(range(1, 312, 10)))
    assert (after.global_requests, after.global_sectors, after.active_lanes) == (1, 4, 32)
    assert ("divergence", line("uneven loop")) in kinds(report)


@pytest.mark.parametrize("bins", [2, 32])
def test_atomics_collide_as_the_data_says(device, bins):
    values = np.arange(128, dtype=np.int32) % bins
    report = nbgpu.profile(module().histogram, values, np.zeros(32, np.int32), grid_dim=1, block_dim=128)
    assert (report.totals.atomics, report.totals.atomic_collisions) == (128, 128 - 4 * bins)
    assert kinds(report) == [("atomic_contention", line("atomic"))] * (bins == 2)


def test_local_memory_and_spills_are_told_apart(device):
    numbers = np.zeros(128, np.int32)
    report = nbgpu.profile(module().stacked, numbers, numbers.copy(), grid_dim=1, block_dim=128)
    assert (report.lines[line("stack")].local_sectors, report.local_bytes, report.spill_bytes) == (4 * 32, 512, 0)
    assert ("local_memory", line("stack filled")) in kinds(report)
    report = nbgpu.profile(module().crowded, floats(2048), 1, grid_dim=1, block_dim=128)
    assert (report.registers <= 64, report.spill_bytes > 0, kinds(report)[:1]) == (True, True, [("spills", None)])


def test_arithmetic_that_steers_is_not_skipped(device):
    report = nbgpu.profile(module().scale, floats(), floats(), 8.0, grid_dim=1, block_dim=32)
    assert (report.lines[line("by a parameter")].global_sectors, report.totals.flops) == (4 + 32, 64)
    report = nbgpu.profile(module().relay, floats(), floats(), grid_dim=1, block_dim=32)
    assert report.lines[line("through memory")].global_sectors == 32


def test_occupancy_is_that_of_the_sessions_device():
    for spec, blocks in [("sim:H100", 2), ("sim:A100", 1)]:
        nbgpu.set_device(spec)
        launch = {"grid_dim": 1, "block_dim": 128, "shared_mem_bytes": 100_000}
        report = nbgpu.profile(module().layered, floats(), floats(), **launch)
        assert (report.device, report.blocks_per_sm, report.occupancy) == (spec[4:], blocks, blocks / 16)
        assert (report.limited_by, ("occupancy", None) in kinds(report)) == (("shared memory",), True)


def test_nothing_is_changed_or_printed(simulator, capsys):
    data, hidden, y = simulator.to_device(floats(32)), simulator.to_device(floats(32)), floats(256)
    table = simulator.to_device(np.array([hidden.address], np.uint64))
    simulator.enqueue_copy(module().variable("step"), np.array(8, np.int32))
    report = nbgpu.profile(module().meddle, {"data": data, "more": table}, y=y, grid_dim=1, block_dim=32)
    assert report.lines[line("meddle")].global_sectors == 1 + 4 + 4 + 32
    assert [set(np.asarray(array)) for array in (data, hidden, y)] == [{1}] * 3
    assert (module().variable("calls").to_numpy(), capsys.readouterr().out) == (0, "")


def test_printf_may_be_the_first_to_read_an_array(simulator):
    kernel = nbgpu.compile('__global__ void k(const char* text) { printf("%s", text + 2); }').k
    text = simulator.to_device(np.frombuffer(b"hello\0", np.int8))
    assert nbgpu.profile(kernel, text, grid_dim=1, block_dim=2).lines.keys() == {1}


@pytest.mark.parametrize("home", ["host", "device", "another device"])
def test_large_arrays_are_read_in_by_the_page(device, monkeypatch, home):
    monkeypatch.setattr(paging, "COPIED_WHOLE_BYTES", 0)
    places = np.zeros(48_001, np.int32)
    places[1::1500] = np.arange(1, 33) * 64
    owner = {"host": None, "device": device, "another device": nbgpu.DeviceContext("sim:A10")}[home]
    whole = owner.to_device(places) if owner else places.copy()
    out = device.enqueue_create_buffer(32, np.int32)
    report = nbgpu.profile(module().chase, whole[1:], out, grid_dim=1, block_dim=32)
    assert report.lines[line("chase")].global_sectors == 32 + 32 + 4  # Zeros would all lead to one sector.
    np.testing.assert_array_equal(np.asarray(whole), places)


def test_foreign_ptx_is_counted_by_its_own_lines(device):
    text = module().histogram.ptx
    kernel, numbers = nbgpu.load_ptx(text).histogram, np.arange(32, dtype=np.int32)
    report = nbgpu.profile(kernel, numbers, numbers.copy(), grid_dim=1, block_dim=32)
    (number,) = [number for number, counts in report.lines.items() if counts.atomics == 32]
    assert ".global.add" in text.splitlines()[number - 1]
    assert ".global.add" in report.source[number]


def test_a_cells_lines_count_from_its_first(device):
    source = Source("__global__ void fill(int* x) {\n  x[threadIdx.x] = 1;\n}", "In [2]", first_line=2)
    report = nbgpu.profile(
        compile_source(source, make_options(None, (), None, False, ())).fill,
        np.zeros(32, np.int32),
        grid_dim=1,
        block_dim=32,
    )
    assert repr(report.table("global_sectors", "coalescing", "bank_conflicts")).splitlines() == [
        " global                   bank",
        "sectors  coalescing  conflicts  line",
        "                                   2  __global__ void fill(int* x) {",
        "      4        100%                3    x[threadIdx.x] = 1;",
        "                                   4  }",
        "      4        100%          0        total",
    ]
    assert pickle.loads(pickle.dumps(report)) == report
    assert "occupancy" in repr(report)


def test_bad_input_is_refused_by_name(device):
    kernel, launch = module().strided, {"grid_dim": 1, "block_dim": 32}
    with pytest.raises(nbgpu.OutOfBounds, match=r"reads x\[1024\]") as caught:
        nbgpu.profile(kernel, floats(), floats(), 64, **launch)
    assert caught.value.line == line("strided load")
    assert [quote.line for quote in caught.value.quotes] == [line("strided load")]  # For the notebook's excerpt.
    for words, call in {
        "needs a kernel": lambda: nbgpu.profile(print, **launch),
        "needs grid_dim": lambda: nbgpu.profile(kernel, floats(), floats(), 1),
        "max_blocks must be": lambda: nbgpu.profile(kernel, floats(), floats(), 1, max_blocks=0, **launch),
        "no column 'time'": lambda: nbgpu.profile(kernel, floats(), floats(), 1, **launch).table("time"),
    }.items():
        with pytest.raises(nbgpu.ArgumentError, match=words):
            call()


@pytest.mark.parametrize(("stride", "cure"), [(1, "part of a 12-byte element"), (8, "Let neighbouring threads")])
def test_neighbours_in_an_array_of_structs_are_not_told_to_be_neighbours(device, kernel_from, stride, cure):
    kernel = kernel_from("__global__ void k(float3* points, int stride) { points[stride * threadIdx.x] = {1, 2, 3}; }")
    assert cure in nbgpu.profile(kernel, floats(768), stride, grid_dim=1, block_dim=32).findings[0].cure
