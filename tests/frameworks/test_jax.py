import os

import numpy as np
import pytest

import nbgpu

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax = pytest.importorskip("jax")
ONE = {"grid_dim": 1, "block_dim": 32}


@pytest.fixture
def place(device):
    return jax.devices("gpu" if device.api == "cuda" else "cpu")[0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_arrays_go_in_and_buffers_come_out(kernels, device, place, dtype):
    x = jax.device_put(jax.numpy.arange(4).astype(dtype), place)
    out = device.enqueue_create_buffer(4, x.dtype)
    kernels.twice(x, out, 4, **ONE)
    assert jax.numpy.from_dlpack(out).tolist() == [0, 2, 4, 6]


def test_an_array_is_never_written(kernels, place):
    x = jax.device_put(jax.numpy.ones(4), place)
    with pytest.raises(nbgpu.ArgumentError, match=r"`float\* to` may be written, but the array is read-only"):
        kernels.twice(x, x, 4, **ONE)


def test_a_slow_producer_is_waited_for(kernels, gpu, monkeypatch):
    @jax.jit
    def slowly(matrix):
        for _ in range(40):
            matrix = jax.numpy.minimum(matrix @ matrix, matrix[0, 0])
        return matrix[0, :32]

    out = gpu.enqueue_create_buffer(32, np.float32)

    def result(value):
        kernels.twice(slowly(jax.numpy.full((4096, 4096), value, np.float32)), out, 32, **ONE, check="never")
        return out[0]

    assert [result(1), result(2)] == [2, 4]
    unrelated = nbgpu.cuda.queues.GpuQueue(gpu._backend._gpu, is_independent=True)
    monkeypatch.setattr("nbgpu.runtime.foreign._receiving_queue", lambda _: unrelated)
    monkeypatch.setattr("nbgpu.cuda.queues.order", lambda *_: None)
    assert result(3) != 6
