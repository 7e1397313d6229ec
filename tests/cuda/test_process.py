"""What needs a GPU, and a process of its own or a lot of memory."""

import concurrent.futures
import sys

import numpy as np
import pytest

import nbgpu

START = """
import nbgpu, numpy as np
device = nbgpu.set_device("cuda")
put = nbgpu.compile("__global__ void put(const long long* index, int* x) { x[*index] = 1; }").put
index, x = device.to_device([0]), device.to_device(np.zeros(4, np.int32))
launch = lambda **options: put(index, x, grid_dim=1, block_dim=1, **options)
launch()
"""


def test_a_fault_that_reaches_the_driver_is_one_clear_error(gpu, python):
    result = python(
        START + "index[0] = 2**40\nlaunch(check='never')\n"
        "try: device.synchronize()\nexcept nbgpu.DeviceError as error: print(error)"
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert all(
        words in result.stdout for words in ("ILLEGAL_ADDRESS", "PyTorch", "restart", "checks: put", 'check="always"')
    )


def test_a_process_ends_cleanly_whatever_is_alive(gpu, python):
    script = """
stream, host, capsule = device.create_stream(), device.enqueue_create_host_buffer(4, np.int32), x.__dlpack__()
with device.capture() as graph: launch()
graph.replay(stream); event = stream.record_event(); launch()
"""
    result = python(START + script)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_a_forked_child_is_told_to_use_spawn(gpu, python):
    script = """
import os, sys, warnings
warnings.simplefilter("ignore")
if os.fork() == 0:
    for attempt in (launch, x.to_numpy, lambda: device.to_device([1])):
        try: attempt()
        except nbgpu.DeviceError as error: print("spawn" in str(error))
    del x
    sys.exit()
print(os.wait()[1], x[0])
"""
    result = python(START + script)
    assert (result.stdout.split(), result.stderr) == (["True", "True", "True", "0", "1"], "")


def test_arrays_past_four_gibibytes(gpu):
    if gpu.info.memory_bytes < 12 << 30:
        pytest.skip("needs a larger GPU")
    values = np.zeros((4 << 30) + 4099, np.uint8)
    values[[5, -2]] = 7
    kernel = nbgpu.compile("__global__ void k(unsigned char* x, size_t i) { x[i] = x[i - 1] + x[5]; }").k
    kernel(values, values.size - 1, grid_dim=1, block_dim=1)
    assert (values[-3:].tolist(), np.count_nonzero(values)) == ([0, 7, 14], 3)
    with pytest.raises(nbgpu.OutOfBounds, match=rf"x\[{values.size}\]"):
        kernel(gpu.enqueue_create_buffer(values.size, np.uint8), values.size, grid_dim=1, block_dim=1)


def test_freed_memory_is_reused_and_can_be_given_back(gpu):
    allocator = gpu.backend._allocator
    gpu.empty_cache()
    before = allocator._pool_bytes("RESERVED")
    for _ in range(2 * gpu.info.memory_bytes >> 30):
        gpu.enqueue_create_buffer(1 << 30, np.uint8)
    gpu.empty_cache()
    assert allocator._pool_bytes("RESERVED") <= before


@pytest.mark.parametrize(
    "size", [1, 4099, (16 << 10) + 1, (256 << 10) + 1, (2 << 20) + 5, (9 << 20) + 3, (70 << 20) + 1]
)
def test_transfers_of_each_kind_keep_every_byte(gpu, size):
    values = np.random.default_rng(size).integers(256, size=size, dtype=np.uint8)
    values.flags.writeable = False
    assert np.array_equal(gpu.to_device(values).to_numpy(), values)


def test_threads_take_turns_in_the_pinned_chunks_and_may_reuse_their_arrays_at_once(gpu):
    def work(number):
        stream, values = gpu.create_stream(), np.empty((number + 1 << 20) + 3, np.int32)
        buffers = [gpu.enqueue_create_buffer(values.size, np.int32) for _ in range(4)]
        for index, buffer in enumerate(buffers):
            values[:] = 10 * number + index
            gpu.enqueue_copy(buffer, values, stream)
        return [np.unique(buffer.to_numpy()).tolist() for buffer in buffers]

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        assert list(threads.map(work, range(3))) == [[[10 * n + i] for i in range(4)] for n in range(3)]
