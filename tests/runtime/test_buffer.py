import gc
import itertools

import ml_dtypes
import numpy as np
import pytest

import nbgpu

DOUBLE = "__global__ void twice(int* values) { values[threadIdx.x] *= 2; }"


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, ">f8", np.complex64, ml_dtypes.bfloat16, "i1,f8"])
@pytest.mark.parametrize("shape", [(), (0,), (7,), (3, 0, 2), (3, 5)])
def test_there_and_back(device, dtype, shape):
    values = (np.arange(int(np.prod(shape))).reshape(shape) % 3).astype(dtype).T
    buffer = device.to_device(values)
    assert (buffer.shape, buffer.dtype, buffer.size) == (values.shape, values.dtype.newbyteorder("="), values.size)
    assert np.asarray(buffer).tolist() == values.tolist()


def test_a_slice_is_a_view_that_outlives_its_parent(device, kernel_from):
    whole = device.to_device(np.arange(12, dtype=np.int32).reshape(3, 4))
    row, part = whole[-1], whole[1, 1:3]
    kernel_from(DOUBLE)(part, grid_dim=1, block_dim=2)
    assert whole.reshape(-1).to_numpy().tolist() == [0, 1, 2, 3, 4, 10, 12, 7, 8, 9, 10, 11]
    del whole, part
    gc.collect()
    device.to_device(np.zeros(12, np.int32))
    assert (list(row), row[1]) == ([8, 9, 10, 11], 9)


def test_every_index_gives_numpys_view_or_is_refused(simulator):
    values = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
    buffer, parts = simulator.to_device(values), [0, -1, np.int8(1), 3, slice(None), slice(1, 9), slice(2, 1), ...]
    for index in (index for count in range(5) for index in itertools.product(parts, repeat=count)):
        try:
            expected = values[index]
        except IndexError:
            with pytest.raises(IndexError):
                buffer[index]
            continue
        if expected.flags.c_contiguous:
            np.testing.assert_array_equal(buffer[index], expected, strict=True)
        else:
            with pytest.raises(nbgpu.ArgumentError, match="not contiguous"):
                buffer[index]


@pytest.mark.parametrize("index", [np.s_[::2], np.s_[:, 0], np.s_[::-1], [0, 1], 1.5])
def test_other_slices_are_refused(device, index):
    with pytest.raises(nbgpu.ArgumentError, match="to_numpy"):
        device.enqueue_create_buffer((3, 4), np.int32)[index]


def test_copies_go_every_way(device):
    first, second = device.enqueue_create_buffer(6, np.int16), device.enqueue_create_buffer((2, 3), np.int16)
    device.enqueue_copy(first, [1, 2, 3, 4, 5, 6])
    device.enqueue_copy(first[1:], first[:-1])
    device.enqueue_copy(second, first)
    host = np.zeros((3, 2), ">i2")
    device.enqueue_copy(host.T, nbgpu.DeviceContext("sim:T4").to_device(second))
    assert host.T.tolist() == [[1, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (np.zeros((2, 3)), "float64"),
        (np.zeros(5, np.int16), "shape"),
        (np.zeros((3, 2), np.int16), "shape"),
        ([0.5] * 6, "float64"),
    ],
)
def test_a_copy_that_does_not_fit_changes_nothing(device, source, words):
    buffer = device.to_device(np.ones((2, 3), np.int16))
    with pytest.raises(nbgpu.ArgumentError, match=words):
        device.enqueue_copy(buffer, source)
    assert buffer.to_numpy().sum() == 6


@pytest.mark.parametrize(("dtype", "value"), [(np.float32, 0), (np.float64, 1.5), (np.int32, -1), (np.complex64, 2j)])
def test_memset_sets_elements(device, dtype, value):
    buffer = device.to_device(np.full(10_003, 9, dtype))
    device.enqueue_memset(buffer[1:-1], value)
    assert buffer.to_numpy().tolist() == [9, *[value] * 10_001, 9]


def test_writing_from_the_host(device):
    buffer = device.to_device(np.zeros(4, np.int32))
    buffer[1:3] = [5, 6]
    buffer[0] = 1
    with buffer.map_to_host() as host:
        host += 1
    assert buffer.to_numpy().tolist() == [2, 6, 7, 1]


@pytest.mark.parametrize(("shape", "dtype"), [(-1, "f4"), (2.5, "f4"), (3, object), (3, "nonsense"), (3, None)])
def test_a_bad_shape_or_type_is_refused(device, shape, dtype):
    with pytest.raises(nbgpu.ArgumentError):
        device.enqueue_create_buffer(shape, dtype)


def test_running_out_of_memory_is_survived(device):
    for size in (device.info.memory_bytes + 1, 2**70):
        with pytest.raises(nbgpu.DeviceError, match="out of memory"):
            device.enqueue_create_buffer(size, np.uint8)
    assert device.to_device([1, 2]).to_numpy().tolist() == [1, 2]


def test_memory_lives_until_queued_work_has_run(device, kernel_from):
    source = """__global__ void late(const int* from, int* to) {
      for (long long start = clock64(); clock64() - start < 20000;) {}
      to[threadIdx.x] += from[threadIdx.x];
    }"""
    total = device.to_device(np.zeros(64, np.int32))
    for value in range(20):
        kernel_from(source)(device.to_device(np.full(64, value, np.int32)), total, grid_dim=1, block_dim=64)
    assert total.to_numpy().tolist() == [190] * 64


def test_a_buffer_on_another_device_is_refused(device, kernel_from):
    kernel_from(DOUBLE)(device.to_device(np.zeros(4, np.int32)), grid_dim=1, block_dim=4)
    elsewhere = nbgpu.DeviceContext("sim:T4").to_device(np.zeros(4, np.int32))
    with pytest.raises(nbgpu.ArgumentError, match=r"`int\* values` is a buffer on sim:T4"):
        kernel_from(DOUBLE)(elsewhere, grid_dim=1, block_dim=4)
