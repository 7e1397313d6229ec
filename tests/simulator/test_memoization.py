import numpy as np
import pytest

import nbgpu
from nbgpu.simulator.launch import LaunchRunner
from nbgpu.simulator.settings import launch_settings

SOURCE = """
__global__ void add(const int* x, int* y, bool keeps) {
  y[threadIdx.x] = x[threadIdx.x] + (keeps ? y[threadIdx.x] : 1);
}
__global__ void show(const int* x) { printf("%d", *x); }
"""


@pytest.fixture
def runs(simulator, monkeypatch):
    """Has an item for each launch that was simulated."""
    found, run = [], LaunchRunner.run
    monkeypatch.setattr(LaunchRunner, "run", lambda self: found.append(1) or run(self))
    monkeypatch.setattr("nbgpu.simulator.memoization.SNAPSHOT_BYTES_PER_SECOND", float("inf"))
    with launch_settings(is_in_program=True):
        yield found


def test_a_loop_of_launches_runs_only_while_its_memory_changes(simulator, runs):
    add, numbers = nbgpu.compile(SOURCE).add, np.arange(8, dtype=np.int32)
    x, y = simulator.to_device(numbers), simulator.to_device(numbers)
    for start in (0, 100):
        simulator.enqueue_copy(x, numbers + start)
        for turn in range(8):
            runs.clear()
            add(x, y, False, grid_dim=1, block_dim=8)
            add(x, y, True, grid_dim=1, block_dim=8)
            np.testing.assert_array_equal(y.to_numpy(), 2 * (numbers + start) + 1)
            assert turn < 2 or not runs
    for _ in range(8):
        add(x, y, True, grid_dim=1, block_dim=8)
    np.testing.assert_array_equal(y.to_numpy(), 10 * (numbers + 100) + 1)


def test_a_launch_that_prints_always_runs(simulator, runs, capsys):
    show, x = nbgpu.compile(SOURCE).show, simulator.to_device(np.int32([7]))
    for _ in range(5):
        show(x, grid_dim=1, block_dim=1)
    assert capsys.readouterr().out == "77777"


def test_a_skipped_launch_still_races_with_another_stream(simulator, runs):
    add, (x, y) = nbgpu.compile(SOURCE).add, (simulator.to_device(np.int32([7])) for _ in range(2))
    first, second = simulator.create_stream(), simulator.create_stream()
    for _ in range(4):
        simulator.synchronize()
        runs.clear()
        add(x, y, False, stream=first, grid_dim=1, block_dim=1)
    assert not runs
    with pytest.raises(nbgpu.DataRace, match="on another stream"):
        add(y, x, False, stream=second, grid_dim=1, block_dim=1)
