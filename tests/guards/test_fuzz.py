"""Launches random kernels many times, with values that turn bad at random calls. Python says which launches are bad."""

import os

import numpy as np
import pytest

import nbgpu
from tests.guards.random_kernels import THREADS, RandomKernel, Values

SEEDS, LAUNCHES = int(os.environ.get("NBGPU_FUZZ_SEEDS", "8")), 16
MARGIN, CANARY = 64, -77
DTYPES = {"a": np.int32, "b": np.int32, "c": np.int16}
BOUNDED = [*DTYPES, "v"]


def usual_values(rng):
    data, reals = rng.permutation(THREADS).astype(np.int32), rng.permutation(THREADS).astype(np.float32) / 2
    return Values(data, reals, int(rng.integers(8, 20)), int(rng.integers(2, 6)), rng.integers(2, 9) + 0.5, 2)


def changed(values, sizes, rng):
    """One value moves by a little or a lot, or one array shrinks."""
    name, change = rng.choice([*Values._fields, *sizes]), int(rng.choice([1, 2, 9, 40, -40, 1 << 24, -1 << 24]))
    if name in sizes:
        return values, {**sizes, name: sizes[name] - 1}
    if name in ("data", "reals"):
        change *= np.arange(THREADS) == rng.integers(THREADS)
        return values._replace(**{name: (getattr(values, name) + change).astype(getattr(values, name).dtype)}), sizes
    return values._replace(**{name: 3 if name == "blocks" else getattr(values, name) + change}), sizes


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.filterwarnings("ignore::nbgpu.CompileWarning")
def test_each_bad_launch_raises_and_no_good_one_does(guarded_device, monkeypatch, seed):
    if seed % 2:  # As in a kernel's later life: no launch waits, only some are recorded, and repeats go by graphs.
        monkeypatch.setattr("nbgpu.guarding.policy.WAITING_LAUNCHES", 0)
        monkeypatch.setattr("nbgpu.guarding.policy.UNRECORDED_LAUNCHES", 1)
        monkeypatch.setattr("nbgpu.cuda.kernel_graphs.PLAIN_LAUNCHES", 1)
    device, rng, outcome = guarded_device, np.random.default_rng(seed), None
    while not outcome:
        twin, usual = RandomKernel(rng), usual_values(rng)
        outcome = twin.run(usual, dict.fromkeys(BOUNDED, 1 << 14))
    tight = {name: max(outcome[1][name], default=0) + 1 for name in BOUNDED}
    kernel, sums = nbgpu.compile(twin.source).k, device.enqueue_create_buffer(3 * THREADS, np.int32)
    data, reals = device.to_device(usual.data), device.to_device(usual.reals)

    for number in range(LAUNCHES):
        values, sizes = (
            changed(usual, tight, rng) if number and rng.random() < (0.4 if seed % 2 else 0.7) else (usual, tight)
        )
        data[:], reals[:] = values.data, values.reals
        hosts = {name: np.full(sizes[name] + 2 * MARGIN, CANARY, dtype) for name, dtype in DTYPES.items()}
        hosts["a"][MARGIN:-MARGIN] = 3 * np.arange(sizes["a"])
        wholes = {name: device.to_device(host) for name, host in hosts.items()}
        arrays = [whole[MARGIN : len(whole) - MARGIN] for whole in wholes.values()]
        try:
            kernel(data, reals, *values[2:5], *arrays, sums, sizes["v"], grid_dim=values.blocks, block_dim=THREADS)
            device.synchronize()
        except nbgpu.OutOfBounds:
            assert not twin.run(values, sizes), twin.source
        else:
            expected, touched = twin.run(values, sizes) or pytest.fail(f"launch {number} did not raise\n{twin.source}")
            assert sums.to_numpy()[: len(expected)].tolist() == np.array(expected).astype(np.int32).tolist()
            assert (arrays[1].to_numpy() - CANARY).tolist() == [touched["b"][index] for index in range(sizes["b"])]
        for whole in wholes.values():
            assert (np.delete(whole.to_numpy(), slice(MARGIN, len(whole) - MARGIN)) == CANARY).all()
