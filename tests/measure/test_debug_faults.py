import functools
import gc
import pickle
import sys
import weakref

import numpy as np
import pytest

import nbgpu
from nbgpu.measure.debugging import entry
from tests.guards.conftest import guarded_device, simulate_guards  # noqa: F401

SOURCE = """
__device__ float fetch(const float* row, int column) { return row[column]; }

__global__ void overrun(const float* x, float* y, int width) {
  int row = blockIdx.x * blockDim.x + threadIdx.x;
  float before = y[row];
  y[row] = 2 * before;
  for (int k = 0; k <= width; k++) {
    float item = fetch(x + row * width, k);
    y[row] += item;
  }
}

__global__ void checked(const float* x) {
  float item = x[threadIdx.y * 8 + threadIdx.x];
  assert(item < 20);
}

__global__ void racy(float* y) {
  __shared__ float sums[64];
  sums[threadIdx.x] = 1;
  for (int gap = 32; gap; gap /= 2) {
    if (gap > 8) __syncthreads();
    if (threadIdx.x < gap) sums[threadIdx.x] += sums[threadIdx.x + gap];
  }
  y[threadIdx.x] = sums[0];
}

__global__ void refills(float* y, bool waits_first) {
  __shared__ float tile[64];
  for (int start = 0; start < 192; start += 64) {
    tile[threadIdx.x] = y[start + threadIdx.x];
    if (waits_first) __syncthreads();
    y[start + threadIdx.x] = tile[63 - threadIdx.x];
    if (!waits_first) __syncthreads();
  }
}

__global__ void unwritten(float* y) {
  __shared__ float tile[8];
  if (threadIdx.x < 6) tile[threadIdx.x] = 1;
  __syncthreads();
  for (int k = 0; k < y[0]; k++) y[1 + threadIdx.x] += tile[k];
}

__global__ void stuck(int* flag) {
  int wanted = 7 + threadIdx.x, tries = 0;
  while (atomicAdd(flag, 0) != wanted) tries++;
  flag[1] = tries;
}
"""
compiled = functools.cache(lambda: nbgpu.compile(SOURCE))
X = np.arange(24, dtype=np.float32)


def fault_of(launch, *args, **named):
    with pytest.raises(nbgpu.KernelFault) as caught:
        launch(*args, **named)
    return caught.value.with_traceback(None)


def test_a_fault_has_its_thread_and_the_variables_of_its_line(checking_device):
    x, y = X.copy(), np.arange(8, dtype=np.float32)
    for _ in range(2):  # The second call takes the fast path.
        fault = fault_of(compiled().overrun, x, y, width=3, grid_dim=2, block_dim=4)
        compiled().overrun(np.zeros(25, np.float32), y.copy(), 3, grid_dim=2, block_dim=4)
    y[:] = -1
    assert (fault.thread, fault.block) == ((3, 0, 0), (1, 0, 0))
    assert {name: fault.locals[name] for name in ("column", "k", "width", "before")} == {
        "column": 3, "k": 3, "width": 3, "before": 7
    }  # fmt: skip
    assert "item" not in fault.locals  # It would be the pass before's.


def test_what_came_from_a_buffer_that_the_launch_has_changed_is_left_out(checking_device):
    x, y = checking_device.to_device(X), checking_device.to_device(np.ones(8, np.float32))
    fault = fault_of(compiled().overrun, x, y, 3, grid_dim=2, block_dim=4, check="always")
    assert fault.locals["column"] == 3 and "before" not in fault.locals


def test_a_graphs_fault_has_its_variables_while_its_buffers_live(checking_device):
    x, y = checking_device.to_device(X), checking_device.to_device(np.ones(8, np.float32))
    with checking_device.capture() as graph:
        compiled().overrun(x[3:], y, 3, grid_dim=2, block_dim=4)
    fault = fault_of(lambda: (graph.replay(), checking_device.synchronize()))
    assert (fault.thread, fault.locals["k"]) == ((2, 0, 0), 3) and "before" not in fault.locals
    assert nbgpu.debug(fault).value("item", "float item = fetch").tolist() == [15, 18, 21, None]


def test_a_late_fault_has_its_variables_until_its_buffers_are_freed(guarded_device):  # noqa: F811
    source = "__global__ void k(const int* at, int* y) {\n int place = at[threadIdx.x];\n y[place] = 7; }"
    kernel, y = nbgpu.compile(source).k, guarded_device.to_device(np.zeros(32, np.int32))
    good, bad = (guarded_device.to_device(np.arange(32, dtype=np.int32) * step) for step in (1, 3))
    for _ in range(40):  # The first launches wait.
        kernel(good, y, grid_dim=1, block_dim=32)
    fault = fault_of(lambda at: (kernel(at, y, grid_dim=1, block_dim=32), guarded_device.synchronize()), bad)
    assert "raised late" in str(fault) and fault.locals["place"] == 33
    del bad
    gc.collect()
    with pytest.raises(nbgpu.ArgumentError, match="no longer at hand"):
        nbgpu.debug(fault)


def test_a_failed_assert_has_its_variables(checking_device):
    fault = fault_of(compiled().checked, X, grid_dim=1, block_dim=(8, 3))
    assert fault.thread == (4, 2, 0) and fault.locals["item"] == 20


def test_faults_that_let_the_thread_go_on_are_found_at_their_own_pass():
    race = fault_of(compiled().racy.simulate, np.zeros(64, np.float32), grid_dim=1, block_dim=64)
    assert isinstance(race, nbgpu.DataRace) and f"thread {race.thread}" in str(race)
    assert f"race on sums[{race.thread[0] + race.locals['gap']}]" in str(race)
    unwritten = fault_of(compiled().unwritten.simulate, np.full(9, 8, np.float32), grid_dim=1, block_dim=8)
    assert isinstance(unwritten, nbgpu.UninitializedRead) and unwritten.locals["k"] == 6
    deadlock = fault_of(compiled().stuck.simulate, np.zeros(2, np.int32), grid_dim=1, block_dim=2)
    assert isinstance(deadlock, nbgpu.Deadlock) and deadlock.locals["wanted"] == 7 + deadlock.thread[0]


@pytest.mark.parametrize("waits_first", [False, True])
def test_a_races_variables_are_from_the_pass_that_races(waits_first):
    race = fault_of(
        compiled().refills.simulate, np.arange(192, dtype=np.float32), waits_first, grid_dim=1, block_dim=64
    )
    overwrites = waits_first and "tile[threadIdx.x] =" in SOURCE.split("\n")[race.line - 1]
    assert race.locals["start"] == 64 * overwrites


def test_a_racing_read_of_global_memory_has_the_variables_of_its_pass():
    source = """__global__ void k(int* x, int n) {
      int sum = 0;
      if (threadIdx.x == 0) x[3] = 7;
      for (int k = 0; k < n * (threadIdx.x == 40); k++)
        sum += x[k];
      x[n + threadIdx.x] = sum;
    }"""
    race = fault_of(nbgpu.compile(source).k.simulate, np.ones(70, np.int32), 6, grid_dim=1, block_dim=64)
    assert race.thread == (40, 0, 0) and race.locals["k"] == 3


def test_the_trace_of_a_launch_that_never_ends_does(monkeypatch):
    monkeypatch.setattr("nbgpu.measure.debugging.replay.STEPS_BEFORE_DEADLOCK_CHECK", 1 << 16)
    trace = nbgpu.debug(compiled().stuck, np.zeros(2, np.int32), grid_dim=1, block_dim=32)
    assert trace.value("tries", "flag[1] =").mask.all() and trace.writes("flag", 1) == []
    assert (trace.value("tries", "while", -1) == trace.visits("while")).all()
    assert isinstance(trace.fault, nbgpu.Deadlock)


def test_a_trace_holds_the_fault_and_goes_up_to_it():
    launch = X, np.arange(8, dtype=np.float32), 3
    trace = nbgpu.debug(compiled().overrun, *launch, grid_dim=2, block_dim=4, block=1)
    assert str(trace.fault) == str(fault_of(compiled().overrun.simulate, *launch, grid_dim=2, block_dim=4))
    assert trace.fault.locals["before"] == 7
    assert trace.value("item", "float item = fetch", visit=3).tolist() == [15, 18, 21, None]


def test_the_debugger_opens_at_the_last_fault(monkeypatch):
    monkeypatch.setattr(sys, "last_value", ValueError(), raising=False)
    with pytest.raises(nbgpu.ArgumentError, match="not a kernel's fault"):
        nbgpu.debug()
    sys.last_value = fault_of(compiled().overrun, X, np.ones(8, np.float32), 3, grid_dim=2, block_dim=4)
    assert nbgpu.debug().value("row", "int row").tolist() == [4, 5, 6, 7]


def test_a_fault_keeps_no_array_alive_and_pickles(simulator, monkeypatch):
    for most_bytes in (entry.MOST_COPIED_BYTES, 0):
        monkeypatch.setattr(entry, "MOST_COPIED_BYTES", most_bytes)
        x = simulator.to_device(X)
        fault, alive = fault_of(compiled().checked, x, grid_dim=1, block_dim=(8, 3)), weakref.ref(x)
        del x
        gc.collect()
        assert alive() is None and bool(fault.locals) == bool(most_bytes)
        copy = pickle.loads(pickle.dumps(fault))
        assert (str(copy), copy.thread, copy.locals) == (str(fault), fault.thread, fault.locals)
    with pytest.raises(nbgpu.ArgumentError, match="no longer at hand"):
        nbgpu.debug(fault)
