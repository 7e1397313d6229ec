import functools
import os
import types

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


def test_each_launch_takes_its_own_array_and_bounds(kernels, checking_device):
    device, place = checking_device, jax.devices("gpu" if checking_device.api == "cuda" else "cpu")[0]
    for out in (np.zeros(8, np.float32), device.to_device(np.zeros(8, np.float32))):
        for size in (3, 8, 5):
            kernels.twice(jax.device_put(jax.numpy.full(size, size, np.float32), place), out, size, **ONE)
        assert np.asarray(out).tolist() == [10] * 5 + [16] * 3
        with pytest.raises(nbgpu.OutOfBounds, match="has 2 elements"):
            kernels.twice(jax.device_put(jax.numpy.ones(2), place), out, 3, **ONE)
            device.synchronize()


def test_an_array_is_never_written(kernels, place):
    x = jax.device_put(jax.numpy.ones(4), place)
    with pytest.raises(nbgpu.ArgumentError, match=r"`float\* to` may be written, but the array is read-only"):
        kernels.twice(x, x, 4, **ONE)


def test_a_slow_producer_is_waited_for(kernels, gpu):
    @functools.partial(jax.jit, donate_argnums=0)  # So that we know beforehand where the result will be.
    def slowly(matrix):
        for _ in range(40):
            matrix = jax.numpy.minimum(matrix @ matrix, 1)
        return matrix + 100

    def result(is_ordered):
        matrix, out = (
            jax.numpy.ones((4096, 4096), np.float32).block_until_ready(),
            gpu.enqueue_create_buffer(32, np.float32),
        )
        bare = {"data": (matrix.unsafe_buffer_pointer(), True), "shape": (32,), "typestr": "<f4", "version": 2}
        produced = slowly(matrix)
        source = produced if is_ordered else types.SimpleNamespace(__cuda_array_interface__=bare)
        kernels.twice(source, out, 32, **ONE, check="never")
        return out[0], produced.block_until_ready().unsafe_buffer_pointer() == bare["data"][0]

    assert [result(True), result(True)] == [(202, True)] * 2
    assert result(False)[0] != 202


def test_a_tensor_parameter_takes_an_array(kernels, device, place):
    x, out = jax.device_put(jax.numpy.arange(6.0).reshape(2, 3), place), np.ones((2, 3), np.float32)
    kernels.add_to(x, out, 0, **ONE)
    assert out.tolist() == [[1, 2, 3], [4, 5, 6]]
