"""A kernel that is launched often goes by a graph of its own, and nothing else about its launches changes."""

import importlib.util
import threading

import numpy as np
import pytest

import nbgpu
from nbgpu.cuda import kernel_graphs

MANY = 200
SOURCE = """
__global__ void note(unsigned* notes, unsigned* count, unsigned value) {
  if (blockIdx.x + threadIdx.x) return;
  unsigned shared_bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(shared_bytes));
  reinterpret_cast<uint4*>(notes)[(*count)++] = {value, gridDim.x, blockDim.x, shared_bytes};
}
__global__ void add(int* total, int amount) { *total += amount; }
__global__ void linger() { for (long long end = clock64() + 40000000; clock64() < end;) {} }
"""
ONE = {"grid_dim": 1, "block_dim": 1}


@pytest.fixture
def module(gpu, monkeypatch):
    """The test must make a graph."""
    if not kernel_graphs.are_used():
        pytest.skip("this driver, or a profiler, keeps launches plain")
    monkeypatch.setattr(kernel_graphs, "PLAIN_LAUNCHES", 4)
    graphs, make = [], kernel_graphs.KernelGraph
    monkeypatch.setattr(kernel_graphs, "KernelGraph", lambda *args: graphs.append(make(*args)) or graphs[-1])
    yield nbgpu.compile(SOURCE)
    assert graphs


@pytest.mark.parametrize("stream_count", [0, 2])
def test_each_queued_launch_keeps_its_own_arguments_and_shape(gpu, module, stream_count):
    streams, rng = [gpu.create_stream() for _ in range(stream_count)] or [None], np.random.default_rng(0)
    choices = [[1, 2, 3], [1, 7, 900], [1, 64], [0, 16, 40 << 10, 60 << 10]]
    launches = np.stack([rng.choice(values, 4 * MANY) for values in choices], 1).repeat(2, 0)
    outputs = [(gpu.to_device(np.zeros_like(launches, np.uint32)), gpu.to_device(np.uint32([0]))) for _ in streams]
    for number, (value, grid, block, shared_bytes) in enumerate(launches.tolist()):
        if number % MANY == 0:  # The next launches queue up behind it.
            module.linger(**ONE, check="never")
        shape = {"grid_dim": grid, "block_dim": block, "shared_mem_bytes": shared_bytes}
        for stream, (notes, count) in zip(streams, outputs):
            module.note(notes, count, value, **shape, stream=stream, check="never")
    for notes, _ in outputs:
        np.testing.assert_array_equal(notes, launches)


def test_it_raises_another_kernels_late_fault(gpu, module):
    notes, count, total = (gpu.to_device(np.zeros(4, dtype)) for dtype in (np.uint32, np.uint32, np.int32))
    module.note(notes, count, 0, **ONE)
    for _ in range(MANY):
        module.add(total, 1, **ONE)
    with pytest.raises(nbgpu.OutOfBounds, match="launch 2 of note"):
        module.note(notes, count, 0, **ONE)
        for _ in range(100_000):
            module.add(total, 1, **ONE)


def test_a_guard_that_stays_still_names_its_launch(gpu, module):
    notes, count = gpu.to_device(np.zeros((MANY, 4), np.uint32)), gpu.to_device(np.uint32([0]))
    for value in range(MANY):
        module.note(notes, count, value, **ONE)
    assert notes.to_numpy()[:, 0].tolist() == [*range(MANY)]
    with pytest.raises(nbgpu.OutOfBounds, match=f"(?s)launch {MANY + 1} of note.*# The bad one"):
        module.note(notes, count, 0, **ONE)  # The bad one.
        gpu.synchronize()


def test_it_keeps_its_place_among_other_streams_work(gpu, module):
    total, stream = gpu.to_device(np.int32([0])), gpu.create_stream()
    for _ in range(MANY):
        module.add(total, 1, **ONE)
    module.linger(**ONE, stream=stream, check="never")
    gpu.enqueue_memset(total, 0, stream)
    module.add(total, 5, **ONE)
    assert total[0] == 5


def test_a_thread_with_no_context_or_another_one_launches_in_order(gpu, module):
    from cuda.bindings import driver

    total = gpu.to_device(np.int32([0]))

    def work():
        for _ in range(MANY):
            module.add(total, 1, **ONE)
        module.linger(**ONE, check="never")
        gpu.enqueue_memset(total, 0)
        _, other = driver.cuCtxCreate(None, 0, 0)
        module.add(total, 2, **ONE)
        driver.cuCtxDestroy(other)
        module.add(total, 3, **ONE)

    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert total[0] == 5


@pytest.mark.filterwarnings("ignore:ExternalStream is deprecated")
@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")
def test_cupy_can_still_capture_its_stream_or_another(gpu, module):
    import cupy

    total, stream = gpu.to_device(np.int32([0])), gpu.create_stream()
    for on in [stream] * MANY + [None] * MANY:
        module.add(total, 0, **ONE, stream=on)
    captured = cupy.cuda.ExternalStream(stream.__cuda_stream__()[1])
    captured.begin_capture()
    module.add(total, 1, **ONE, stream=stream)
    graph = captured.end_capture()
    (other := cupy.cuda.Stream(non_blocking=True)).begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
    module.add(total, 10, **ONE)
    other.end_capture()
    for _ in range(3):
        graph.launch(captured)
    assert total[0] == 13
