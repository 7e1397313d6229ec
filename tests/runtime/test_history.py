"""Which launches are checked. The simulator checks them all anyway, but is told the same as a GPU."""

import numpy as np
import pytest

import nbgpu
from nbgpu.simulator.image import SimulatedLauncher


@pytest.fixture
def is_checked(simulator, monkeypatch):
    kernel = nbgpu.compile("__global__ void k(float* x, int n, float scale) { x[n < 0 ? n : 0] = scale; }").k
    whole, told, launch = simulator.to_device(np.zeros(1000, np.float32)), [], SimulatedLauncher.launch
    monkeypatch.setattr(
        SimulatedLauncher, "launch", lambda *given: told.append(given[-1] is not None) or launch(*given)
    )

    def run(x=np.s_[:100], n=1, scale=1.0, grid_dim=1, **options):
        kernel(whole[x] if isinstance(x, slice) else x, n, scale, grid_dim=grid_dim, block_dim=1, **options)
        return told[-1]

    return run


@pytest.mark.parametrize(
    "change", [{"n": 2}, {"grid_dim": 2}, {"x": np.s_[:99]}, {"x": np.s_[1:101]}, {"shared_mem_bytes": 4}]
)
def test_each_new_combination_is_checked_once(is_checked, change):
    assert [is_checked(), is_checked(), is_checked(**change), is_checked(**change), is_checked()] == [
        True,
        False,
        True,
        False,
        False,
    ]


def test_floats_and_other_memory_of_the_same_shape_are_not_new(is_checked):
    assert [is_checked(), is_checked(scale=2.0), is_checked(np.s_[128:228])] == [True, False, False]


def test_numpy_arrays_are_always_checked(is_checked):
    assert [is_checked(np.zeros(4, np.float32)) for _ in range(3)] == [True] * 3


def test_a_loop_reaches_full_speed(is_checked):
    assert [step for step in range(1000) if is_checked(n=step)] == [*range(32), 63, 127, 255, 511]
    assert is_checked(np.s_[1:101])
    assert is_checked(np.s_[:101])


def test_a_launch_that_faulted_is_never_seen(is_checked):
    for _ in range(2):
        with pytest.raises(nbgpu.OutOfBounds):
            is_checked(n=-1)
    assert is_checked()


def test_modes(is_checked, simulator):
    assert [is_checked(check="never"), is_checked(), is_checked(), is_checked(check="always")] == [
        False,
        True,
        False,
        True,
    ]
    simulator.check = "always"
    assert [is_checked(), is_checked(), is_checked(check="auto")] == [True, True, False]
    simulator.check = "never"
    assert [is_checked(n=5), is_checked(n=6)] == [False, False]
    simulator.check = "auto"
    assert is_checked(n=6)
    with pytest.raises(nbgpu.ArgumentError, match='"always"'):
        is_checked(check=True)
    with pytest.raises(nbgpu.ArgumentError, match='"always"'):
        simulator.check = "sometimes"
