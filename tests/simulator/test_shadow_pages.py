"""The race checker forgets nothing when it compresses the shadow that a launch has left behind."""

import numpy as np
import pytest

import nbgpu
from nbgpu.simulator.checks.races.records import PAGE_CELLS, RECENT_PAGES
from tests.lines import marked_line

SOURCE = """
__global__ void scatter(const int* places, int* y, int count, int late) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count && places[i] >= 0) y[places[i]] = i;  // writes
  if (i == count) y[count] = y[late];  // reads
}
__global__ void count(const int* places, int* y, int count, int late) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count && places[i] >= 0) atomicAdd(y + places[i], 1);  // counts
}
__global__ void fields(int* y, int count, int late) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (3 * i == count) y[count] = y[late];
  if (3 * i >= count) return;
  y[3 * i] = 1;  // field 0
  y[3 * i + 1] = 2;  // field 1
  y[3 * i + 2] = 3;  // field 2
}
__global__ void fetch(const int* y, int* out, int late) { *out = y[late]; }
"""
BLOCK, COUNT = 96, 96 * (5 * RECENT_PAGES * PAGE_CELLS // 96)
GRID = {"grid_dim": COUNT // BLOCK + 1, "block_dim": BLOCK}
THREADS = np.arange(COUNT, dtype=np.int32)
# Where each thread writes. The runs rise, fall, are too short to compress, or lie in pages that are needed again.
ORDERS = {
    "in order": THREADS,
    "reversed": THREADS[::-1],
    "swapped in pairs": THREADS ^ 1,
    "tiles": THREADS.reshape(-1, 6, 2, 16).transpose(0, 2, 1, 3).ravel(),
    "transposed": THREADS.reshape(BLOCK, -1).T.ravel(),
    "shuffled": np.random.default_rng(0).permutation(THREADS),
}
LATE = [0, PAGE_CELLS - 1, PAGE_CELLS, 5 * PAGE_CELLS + 97, COUNT // 2, COUNT - 1]


@pytest.mark.parametrize("order", ORDERS)
def test_a_late_read_races_with_the_very_thread_that_wrote(simulator, optimize, order):
    optimize(True)
    scatter, places = nbgpu.compile(SOURCE).scatter, ORDERS[order].copy()
    for late in LATE:
        block, thread = divmod(int(np.flatnonzero(places == late)[0]), BLOCK)
        with pytest.raises(nbgpu.DataRace, match=rf"thread \({thread}, 0, 0\) of block \({block}, 0, 0\) wrote"):
            scatter(places, np.zeros(COUNT + 1, np.int32), COUNT, late, **GRID)


def test_each_field_of_a_struct_keeps_its_line(simulator, optimize):
    optimize(True)
    fields = nbgpu.compile(SOURCE).fields
    for late in [*LATE, *range(3 * BLOCK - 4, 3 * BLOCK + 4)]:
        (block, thread), line = divmod(late // 3, BLOCK), marked_line(SOURCE, f"field {late % 3}")
        writer = rf"\({thread}, 0, 0\) of block \({block}, 0, 0\) wr[io]te.*\n.*line {line}:"
        with pytest.raises(nbgpu.DataRace, match=writer):
            fields(np.zeros(COUNT + 1, np.int32), COUNT, late, **GRID)


@pytest.mark.parametrize("order", ["in order", "transposed"])
def test_a_gap_in_the_writes_stays_a_gap(simulator, optimize, order):
    optimize(True)
    scatter = nbgpu.compile(SOURCE).scatter
    for late in LATE:
        places, y = np.where(ORDERS[order] == late, -1, ORDERS[order]), np.full(COUNT + 1, -7, np.int32)
        scatter(places, y, COUNT, late, **GRID)
        assert y[COUNT] == -7 and (y[places[places >= 0]] == THREADS[places >= 0]).all()


@pytest.mark.parametrize(("name", "mark"), [("scatter", "writes"), ("count", "counts")])
def test_a_dependent_launch_sees_what_a_compressed_page_holds(optimize, name, mark):
    device, (gap, written) = nbgpu.set_device("sim:H100"), LATE[2:4]
    optimize(True)
    module, places = nbgpu.compile(SOURCE), device.to_device(np.where(gap == THREADS, -1, THREADS))
    y, out = (device.to_device(np.zeros(size, np.int32)) for size in (COUNT + 1, 1))
    module[name](places, y, COUNT, gap, **GRID)
    module.fetch(y, out, gap, grid_dim=1, block_dim=1, dependent=True)
    module[name](places, y, COUNT, gap, **GRID)
    with pytest.raises(nbgpu.DataRace, match=rf"(?s)y\[{written}\].*line {marked_line(SOURCE, mark)}"):
        module.fetch(y, out, written, grid_dim=1, block_dim=1, dependent=True)
