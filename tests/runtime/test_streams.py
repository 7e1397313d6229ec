import gc
import weakref

import numpy as np
import pytest

import nbgpu
from nbgpu.runtime.launch.first_launch import wait_for_samples

ONE = {"grid_dim": 1, "block_dim": 32}
# On a GPU it takes about a millisecond, so that work which fails to wait for it sees the old values.
SLOW_ADD = """__global__ void slow_add(const int* from, int* to, int more, long long cycles) {
  for (long long end = clock64() + cycles; clock64() < end;) __nanosleep(20000);
  to[threadIdx.x] = from[threadIdx.x] + more;
}"""
SLOW = 2_000_000


@pytest.fixture
def add(kernel_from):
    return kernel_from(SLOW_ADD)


def zeros(device):
    return device.to_device(np.zeros(32, np.int32))


def test_events_order_streams(device, add):
    first, second, a, b = device.create_stream(), device.create_stream(priority=-1), zeros(device), zeros(device)
    for _ in range(3):
        add(b, a, 1, SLOW, **ONE, stream=first)
        second.wait_event(first.record_event())
        add(a, b, 10, 0, **ONE, stream=second)
        first.wait_event(done := second.record_event())
    done.synchronize()
    assert done.is_done()
    assert b[0] == 33


def test_work_with_no_stream_is_ordered_with_every_stream(device, add):
    values = zeros(device)
    for _ in range(3):
        add(values, values, 1, SLOW, **ONE)
        add(values, values, 10, SLOW, **ONE, stream=device.create_stream())
    assert values[31] == 33


def test_times_come_only_from_a_gpu(device, add):
    values, start = zeros(device), device.create_event().record()
    add(values, values, 1, SLOW, **ONE)
    end = device.create_event().record()
    with pytest.raises(nbgpu.ArgumentError, match="recorded"):
        start.elapsed_ms(device.create_event())
    if device.api == "sim":
        with pytest.raises(nbgpu.Unsupported, match="no GPU times"):
            start.elapsed_ms(end)
    else:
        assert start.elapsed_ms(end) > 0


def test_host_buffers_are_copied_in_stream_order(device, add):
    stream, values, host = device.create_stream(), zeros(device), device.enqueue_create_host_buffer((2, 32), np.int32)
    host[0], host[1] = 5, 0
    device.enqueue_copy(values, host[0], stream=stream)
    add(values, values, 1, SLOW, **ONE, stream=stream)
    device.enqueue_memset(values[:1], 7, stream=stream)
    device.enqueue_copy(host[1], values, stream=stream)
    stream.synchronize()
    assert host[1].tolist() == [7] + [6] * 31


def test_a_host_buffer_is_free_on_return_if_no_stream_is_given(device, add):
    values, host = zeros(device), device.enqueue_create_host_buffer(32, np.int32)
    add(values, values, 1, SLOW, **ONE)
    host[:] = 3
    device.enqueue_copy(values, host)
    host[:] = 4
    assert values[0] == 3


def test_a_graph_runs_only_when_replayed_and_keeps_what_it_needs(device, capsys):
    module = nbgpu.compile(SLOW_ADD + '__global__ void show(const int* x) { printf("%d ", *x); }')
    total, host = zeros(device), device.enqueue_create_host_buffer(32, np.int32)
    module.slow_add(total, total, 0, 0, **ONE)
    with device.capture() as graph:
        scratch = device.enqueue_create_buffer(32, np.int32)
        module.slow_add(total, total, 0, 0, **ONE)
        module.slow_add(total, scratch, 2, SLOW, **ONE, stream=device.create_stream())
        device.enqueue_copy(total, scratch)
        device.enqueue_memset(total[1:], 300)
        device.enqueue_copy(host, total)
        module.show(total, grid_dim=1, block_dim=1)
    del module, scratch
    device.empty_cache()
    assert total[0] == 0
    for stream in (None, device.create_stream(), None):
        graph.replay(stream)
    device.synchronize()
    assert host[:2].tolist() == [6, 300]
    assert capsys.readouterr().out == "2 4 6 "


@pytest.mark.parametrize("misuse", ["host array", "read", "synchronize", "copy", "nested"])
def test_what_cannot_be_captured_is_refused_and_does_no_harm(device, add, misuse):
    values = zeros(device)
    attempts = {
        "host array": lambda: add(np.zeros(32, np.int32), values, 1, 0, **ONE),
        "read": values.to_numpy,
        "synchronize": device.synchronize,
        "copy": lambda: device.enqueue_copy(values, np.ones(32, np.int32)),
        "nested": lambda: device.capture().__enter__(),
    }
    with pytest.raises(nbgpu.LaunchError, match="cannot be captured"), device.capture() as graph:
        attempts[misuse]()
    with pytest.raises(nbgpu.LaunchError, match="no work to replay"):
        graph.replay()
    add(values, values, 1, 0, **ONE)
    assert values[0] == 1


def test_a_wrong_stream_is_refused(device, add):
    values = zeros(device)
    for stream in (1234, "fast", nbgpu.DeviceContext("sim:T4").create_stream()):
        with pytest.raises(nbgpu.ArgumentError, match="stream"):
            add(values, values, 1, 0, **ONE, stream=stream)


def test_contexts_on_one_device_share_buffers_but_not_settings(device, add):
    other, values = nbgpu.DeviceContext(device.api), zeros(device)
    other.check, mode = "never", device.check
    other.enqueue_function(add, values, values, 1, SLOW, **ONE)
    add(values, values, 1, 0, **ONE)
    assert (values[0], device.check) == (2, mode)


def test_nothing_outlives_a_rerun_cell(device):
    def run_cell():
        kernel, values = nbgpu.compile(SLOW_ADD).slow_add, device.enqueue_create_buffer(1 << 20, np.int32)
        device.enqueue_memset(values)
        for start in (0, 32):
            kernel(values[start:], values[start:], 1, 0, **ONE, stream=device.create_stream())
        image = kernel.code.load(device.backend, kernel.entry()).image
        return [weakref.ref(item) for item in (kernel, kernel.module, values, image)]

    references = run_cell() + run_cell()
    wait_for_samples()
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)


def test_large_arrays_go_there_and_back(device):
    values = np.arange((70 << 20) // 4 + 3, dtype=np.uint32)
    buffer = device.to_device(values)
    assert np.array_equal(buffer[5:].to_numpy(), values[5:])


@pytest.mark.parametrize("has_streams", [False, True])
def test_a_new_buffer_is_safe_from_work_queued_on_a_dropped_one(device, add, has_streams):
    first, second = (device.create_stream() if has_streams else None for _ in range(2))
    source = zeros(device)
    for _ in range(3):
        add(source, device.enqueue_create_buffer(32, np.int32), 1, SLOW, **ONE, stream=first, check="never")
        new = device.enqueue_create_buffer(32, np.int32)
        add(source, new, 2, 0, **ONE, stream=second, check="never")
        assert new[0] == 2
