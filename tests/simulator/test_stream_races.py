"""Races between launches, copies and the host. Each planted bug has a correct twin."""

import contextlib
import copy
import gc
import pickle
import types

import numpy as np
import pytest

import nbgpu
from nbgpu.simulator.streams import checker
from tests.lines import marked_line

SOURCE = """#include <nbgpu/grid_controls.cuh>
__device__ int level;
__global__ void put(int* y, int first, int step) {
  y[first + step * threadIdx.x] = 7;  // put
}
__global__ void get(const int* x, int* y, int first, int step) {
  y[threadIdx.x] = x[first + step * threadIdx.x];  // get
}
__global__ void put_byte(int* y, int index) { reinterpret_cast<char*>(y)[index] = 1; }  // put_byte
__global__ void count(int* y) { atomicAdd(y, 1); }  // count
__global__ void count_with_fence(int* y) { __threadfence(), atomicAdd(y, 1); }
__global__ void raise_level() { level = 1; }  // raise_level
__global__ void get_level(int* y) { *y = level; }  // get_level
__global__ void peek(const int* x, int* y) {
  y[0] = x[0];  // race: ok
  y[1] = x[1];  // peek
}
__global__ void publish(int* y, bool raises_flag) { y[1] = 5, __threadfence(); if (raises_flag) atomicExch(y, 1); }
__global__ void consume(int* y) { atomicAdd(y + 2, atomicAdd(y, 0)), __threadfence(); y[3] = y[1]; }  // consume

__global__ void get_late(const int* x, int* y, const int* weights, int waiting_threads, bool meets) {
  int weight = weights[threadIdx.x];  // early
  if (threadIdx.x < waiting_threads) gpu::wait_on_dependent_grids();
  if (meets) __syncthreads();
  y[threadIdx.x] = x[threadIdx.x] + weight;  // late
}
__global__ void get_and_trigger(const int* x, int* y) {
  gpu::launch_dependent_grids();
  gpu::wait_on_dependent_grids();
  y[threadIdx.x] = x[threadIdx.x];
}
__global__ void wait_and_trigger() { gpu::DependentLaunch scope; }
__global__ void trigger_and_wait() { gpu::launch_dependent_grids(), gpu::wait_on_dependent_grids(); }
"""
WARP, ONE = {"grid_dim": 1, "block_dim": 32}, {"grid_dim": 1, "block_dim": 1}
BUGS = {}


@pytest.fixture(scope="module")
def module():
    return nbgpu.compile(SOURCE)


@pytest.fixture
def t(simulator, module):
    """Two streams, three buffers and a host buffer; and the kernels."""
    a, b, c = (simulator.to_device(np.zeros(2048, np.int32)) for _ in range(3))
    host = simulator.enqueue_create_host_buffer(2048, np.int32)
    first, second = simulator.create_stream(), simulator.create_stream()
    yield types.SimpleNamespace(device=simulator, k=module, a=a, b=b, c=c, host=host, first=first, second=second)
    simulator.synchronize()


def bug(pattern, marked=None):
    return lambda function: BUGS.setdefault(function.__name__, (function, pattern, marked))


def line_of(marked):
    return marked and marked_line(SOURCE, marked)


@bug(r"get has a race on x\[0\] with a launch of put on another stream", "get")
def no_event(t, fixed):
    t.k.put(t.a, 0, 1, **WARP, stream=t.first)
    if fixed:
        t.second.wait_event(t.first.record_event())
    t.k.get(t.a, t.b, 0, 1, **WARP, stream=t.second)


@bug(r"put has a race on y\[0\] with a launch of get.*put writes it.*get reads it", "put")
def overwriting_an_input(t, fixed):
    t.k.get(t.a, t.b, 0, 1, **WARP, stream=t.first)
    if fixed:
        t.first.synchronize()
    t.k.put(t.a, 0, 1, **WARP, stream=t.second)


@bug("get has a race", "get")
def an_event_recorded_too_soon(t, fixed):
    event = t.first.record_event()
    t.k.put(t.a, 0, 1, **WARP, stream=t.first)
    t.second.wait_event(event.record(t.first) if fixed else event)
    t.k.get(t.a, t.b, 0, 1, **WARP, stream=t.second)


@bug("get has a race", "get")
def a_chain_of_events_with_a_gap(t, fixed):
    between = t.device.create_stream()
    t.k.put(t.a, 0, 1, **WARP, stream=t.first)
    if fixed:
        between.wait_event(t.first.record_event())
    t.second.wait_event(between.record_event())
    t.k.get(t.a, t.b, 0, 1, **WARP, stream=t.second)


@bug("get has a race", "get")
def waiting_for_the_wrong_stream(t, fixed):
    t.k.put(t.a, 0, 1, **WARP, stream=t.first)
    assert (t.first if fixed else t.second).record_event().is_done()
    t.k.get(t.a, t.b, 0, 1, **WARP, stream=t.second)


@bug("get has a race", "get")
def no_work_on_the_default_stream_between(t, fixed):
    t.k.put(t.a, 0, 1, **WARP, stream=t.first)
    t.device.enqueue_memset(t.c, stream=None if fixed else t.second)
    t.k.get(t.a, t.b, 0, 1, **WARP, stream=t.second)


@bug("get has a race", "get")
def no_numpy_argument_between(t, fixed):
    t.k.put(t.a, 0, 1, **WARP, stream=t.first)
    t.k.get(t.a, np.zeros(32, np.int32) if fixed else t.b, 0, 1, **WARP, stream=t.second)


@bug(r"put has a race on y\[287\].*this launch of put writes it.*the earlier one writes it", "put")
def halves_that_overlap(t, fixed):
    t.k.put(t.a, 256, 1, **WARP, stream=t.first)
    t.k.put(t.a, 287 + fixed, 1, **WARP, stream=t.second)


@bug(r"get has a race on x\[3\]", "get")
def views_that_overlap(t, fixed):
    t.k.put(t.a[1003:], 0, 1, **WARP, stream=t.first)
    t.k.get(t.a[971 if fixed else 1000 :], t.b, 0, 1, **WARP, stream=t.second)


@bug(r"get has a race on x\[60\]", "get")
def strides_that_meet(t, fixed):
    t.k.put(t.a, 0, 60, **WARP, stream=t.first)
    t.k.get(t.a, t.b, 1 if fixed else 4, 14, **WARP, stream=t.second)


@bug(r"put_byte has a race on y\[1\]", "put_byte")
def one_byte(t, fixed):
    t.k.put_byte(t.a, 5, **ONE, stream=t.first)
    t.k.put_byte(t.a, 5 + fixed, **ONE, stream=t.second)


@bug("get has a race.*count updates it", "get")
def reading_a_counter(t, fixed):
    t.k.count(t.a, **WARP, stream=t.first)
    t.k.count(t.a, **WARP, stream=t.second)
    t.k.get(t.a, t.b, int(fixed), 1, **WARP, stream=t.second)


@bug("get_level has a race on level", "get_level")
def a_module_variable(t, fixed):
    t.k.raise_level(**ONE, stream=t.first)
    t.k.get_level(t.a, **ONE, stream=t.first if fixed else t.second)


@bug(r"peek has a race on x\[1\]", "peek")
def a_line_beside_a_waived_one(t, fixed):
    t.k.put(t.a, 0, 1 + fixed, **WARP, stream=t.first)
    t.k.peek(t.a, t.b, **ONE, stream=t.second)


@bug(r"consume has a race on y\[1\]", "consume")
def data_with_no_flag(t, fixed):
    t.k.publish(t.a, fixed, **ONE, stream=t.first)
    t.k.consume(t.a, **ONE, stream=t.second)


@bug(
    r"get has a race on x\[0\] with a copy.*queued at line \d+ of test_stream_races.py:   t.device.enqueue_copy", "get"
)
def an_upload(t, fixed):
    t.device.enqueue_copy(t.a, np.asarray(t.host).copy() if fixed else t.host, stream=t.first)
    t.k.get(t.a, t.b, 0, 1, **WARP, stream=t.second)


@bug(r"a copy has a race on y\[0\] with a launch of put", "put")
def a_download(t, fixed):
    t.k.put(t.a, 0, 1, **WARP, stream=t.first)
    t.device.enqueue_copy(np.zeros(2048, np.int32), t.a, stream=None if fixed else t.second)


@bug("a copy has a race on a buffer with a fill")
def a_fill_and_a_copy(t, fixed):
    t.device.enqueue_memset(t.a[:100], 0, stream=t.first)
    t.device.enqueue_copy(t.b[:9], t.a[99 + fixed :][:9], stream=t.second)


@bug("a copy has a race on pinned memory with a copy")
def two_copies_through_a_host_buffer(t, fixed):
    t.device.enqueue_copy(t.host, t.a, stream=t.first)
    t.device.enqueue_copy(t.b, t.host, stream=t.first if fixed else t.second)


@bug("get has a race", "get")
def a_graph(t, fixed):
    with t.device.capture() as graph:
        t.k.put(t.a, 0, 1, **WARP)
    graph.replay(t.first)
    if fixed:  # A graph's replays are in order.
        graph.replay(t.second)
    t.k.get(t.a, t.b, 0, 1, **WARP, stream=t.second)


@bug(r"the host has a race on pinned memory with a copy.*line \d+ of test_stream_races.py:   assert t.host\[5\]")
def reading_a_download(t, fixed):
    t.device.enqueue_copy(t.host[:8], t.a[:8], stream=t.first)
    assert t.host[8:].sum() == 0
    (t.first if fixed else t.second).synchronize()
    assert t.host[5] == 0


@bug("the host has a race on pinned memory.*the host writes it")
def refilling_an_upload(t, fixed):
    t.device.enqueue_copy(t.a[:8], t.host[1:9], stream=t.first)
    assert t.host.sum() == 0
    t.host[:: 9 if fixed else 8] = 1


@bug("the host has a race on pinned memory")
def passing_a_download_to_a_kernel(t, fixed):
    t.device.enqueue_copy(t.host, t.a, stream=t.first)
    if fixed:
        t.device.synchronize()
    t.k.get(t.host, t.b, 0, 1, **WARP, stream=t.first)


@bug(r"get has a race on x\[0\] with a launch of put before it.*put writes it.*line 4.*wait_on_dependent_grids", "get")
def a_dependent_launch_that_never_waits(t, fixed):
    t.k.put(t.a, 0, 2, **WARP)
    t.k.get(t.a, t.b, int(fixed), 2, **WARP, dependent=True)


@bug("put has a race.*with a launch of count before it", "put")
def a_dependent_launch_that_resets_a_counter(t, fixed):
    t.k.count(t.a, **WARP)
    t.k.count(t.a, **WARP, dependent=True)
    t.k.put(t.a, 0, 1, **ONE, dependent=not fixed)


@bug(r"get has a race on x\[0\].*count_with_fence updates it", "get")
def a_dependent_launch_that_reads_a_busy_counter(t, fixed):
    t.k.count_with_fence(t.a, grid_dim=4, block_dim=64)
    t.k.get(t.a, t.b, int(fixed), 1, **WARP, dependent=True)


@bug(r"get_late has a race on weights\[0\]", "early")
def a_read_before_the_wait(t, fixed):
    t.k.put(t.a, 0, 1, **WARP, stream=t.first)
    t.k.get_late(t.a, t.b, t.a[32:] if fixed else t.a, 32, False, **WARP, stream=t.first, dependent=True)


@bug(r"get_late has a race on x\[1\]", "late")
def one_thread_waits_for_all(t, fixed):
    t.k.put(t.a, 0, 1, grid_dim=1, block_dim=64)
    t.k.get_late(t.a, t.b, t.c, 1, fixed, grid_dim=1, block_dim=64, dependent=True)


@bug("put has a race.*get_and_trigger reads it", "put")
def overwriting_the_input_of_a_kernel_that_triggers(t, fixed):
    t.k.get(t.a, t.b, 0, 1, **WARP) if fixed else t.k.get_and_trigger(t.a, t.b, **WARP)
    t.k.put(t.a, 0, 1, **WARP, dependent=True)


@bug("get_late has a race on weights.*with a launch of put", "early")
def a_trigger_that_comes_before_its_own_wait(t, fixed):
    t.k.put(t.c, 0, 1, **WARP)
    (t.k.wait_and_trigger if fixed else t.k.trigger_and_wait)(**WARP, dependent=True)
    t.k.get_late(t.a, t.b, t.c, 32, False, **WARP, dependent=True)


@bug("get has a race", "get")
def no_copy_before_a_dependent_launch(t, fixed):
    t.k.put(t.a, 0, 1, **WARP, stream=t.first)
    t.device.enqueue_memset(t.c, stream=None if fixed else t.second)
    t.k.get(t.a, t.b, 0, 1, **WARP, stream=t.first, dependent=True)


@pytest.mark.parametrize("name", BUGS)
def test_a_missing_wait_is_a_race_at_its_line_and_its_twin_is_clean(t, name):
    run, pattern, marked = BUGS[name]
    with pytest.raises(nbgpu.DataRace, match=f"(?s)^{pattern}") as caught:
        run(t, False)
    assert caught.value.line == line_of(marked)
    run(t, True)


@pytest.mark.parametrize("name", ["strides_that_meet", "one_thread_waits_for_all"])
def test_optimized_code_finds_the_same(t, optimize, name):
    optimize(True)
    test_a_missing_wait_is_a_race_at_its_line_and_its_twin_is_clean(t, name)


def test_a_report_quotes_both_kernels_and_both_launches(t):
    with pytest.raises(nbgpu.DataRace) as caught:
        BUGS["no_event"][0](t, False)
    quoted = [line.partition(":   ")[2].strip()[:9] for line in str(caught.value).splitlines() if ":   " in line]
    assert quoted == ["y[threadI", "t.k.get(t", "y[first +", "t.k.put(t"]
    assert [quote.line for quote in caught.value.quotes] == [line_of("get"), line_of("put")]


def test_races_follow_the_bytes_that_were_touched(t):
    """Python's sets are the judge."""
    for first, step, other_first, other_step in np.random.default_rng(0).integers(1, 60, (40, 4)).tolist():
        common = {*range(first, first + 32 * step, step)} & {*range(other_first, 2048, other_step)[:32]}
        for streams in ((t.first, t.second), (None, None)):
            t.k.put(t.a, first, step, **WARP, stream=streams[0])
            try:
                t.k.get(t.a, t.b, other_first, other_step, **WARP, stream=streams[1], dependent=True)
                found = ""
            except nbgpu.DataRace as error:
                found = str(error).split()[5]
            assert found == (f"x[{min(common)}]" if common else "")
            t.device.synchronize()


def test_strict_checking_ignores_a_waiver(t):
    t.k.put(t.a, 0, 1, **ONE, stream=t.first)
    with pytest.raises(nbgpu.DataRace, match=r"race on x\[0\]"):
        t.k.peek(t.a, t.b, **ONE, stream=t.second, check="strict")


def test_older_gpus_never_start_a_launch_early():
    device = nbgpu.set_device("sim:A100")
    kernel, values = nbgpu.compile("__global__ void k(int* y) { ++*y; }").k, device.to_device(np.zeros(1, np.int32))
    for _ in range(2):
        kernel(values, **ONE, dependent=True)
    assert values[0] == 2


def test_new_memory_does_not_inherit_a_race_from_freed_memory(t):
    for options in ({"stream": t.first}, {"stream": t.second}, {"dependent": True}) * 4:
        t.k.put(t.device.enqueue_create_buffer(32, np.int32), 0, 1, **WARP, **options)
        gc.collect(0)


def test_instances_of_a_template_share_constants_across_streams(t):
    module = nbgpu.compile("__constant__ int c = 3; template <class T> __global__ void k(T* y) { *y = c; }")
    module.k(t.a, **ONE, stream=t.first)
    module.k(t.b, **ONE, stream=t.second)
    assert t.a[0] == t.b[0] == 3


def test_a_loop_of_launches_is_remembered_once(t, monkeypatch):
    monkeypatch.setattr(checker, "MOST_ACCESS_SETS", 3)
    t.k.put(t.a, 0, 1, **WARP, stream=t.first)
    for _ in range(5):
        t.k.get(t.b, t.c, 0, 1, **WARP, stream=t.first)
    with pytest.raises(nbgpu.DataRace):
        t.k.put(t.a, 0, 1, **WARP, stream=t.second)


READS = [
    *(str, repr, list, np.sum, np.sort, np.copy, np.argmax, np.mean, pickle.dumps, copy.copy, copy.deepcopy),
    *(
        lambda x: x + 1,
        lambda x: x.tolist(),
        lambda x: x.astype(float),
        lambda x: np.array_equal(x, x),
        lambda x: x @ x,
    ),
    *(lambda x: np.testing.assert_array_equal(x, 0), lambda x: x.reshape(2, 4)[1, 2], lambda x: np.concatenate([x, x])),
]
WRITES = [
    *(lambda x: x.fill(0), lambda x: x.__iadd__(0), lambda x: np.copyto(x, 0), lambda x: np.add(0, 0, out=x)),
    lambda x: x.reshape(2, 4).T.__setitem__((1, ...), 0),
]


@pytest.mark.parametrize("use", READS + WRITES)
def test_each_use_of_a_host_buffer_is_checked_and_acts_as_on_any_array(t, use):
    host = t.host[:8]
    t.device.enqueue_copy(*((host, t.a[:8]) if use in READS else (t.a[:8], host)), stream=t.first)
    assert host[2:].reshape(2, 3).shape == (2, 3)
    with pytest.raises(nbgpu.DataRace, match="the host has a race"):
        use(host)
    result, expected = use(host), use(np.zeros(8, np.int32))
    assert np.array_equal(result, expected)
    assert type(result) is type(expected) or np.shares_memory(result, host)


@pytest.mark.parametrize("seed", range(40))
def test_random_work_races_exactly_where_no_path_of_waits_orders_it(t, seed):
    """The judge keeps, for each stream, event and the host, the set of all the copies that come before."""
    random, streams = np.random.default_rng(seed), [None, t.first, t.second, t.device.create_stream()]
    events = [t.device.create_event() for _ in range(2)]
    before, copies = {key: set() for key in (*streams, *events, "host")}, []
    for _ in range(60):
        stream, event = streams[random.choice(4, p=[0.07, 0.31, 0.31, 0.31])], events[random.integers(2)]
        action, (to, source) = random.integers(10), random.choice(6, 2, replace=False)
        if action == 0:
            event.synchronize()
            before["host"] |= before[event]
            continue
        known = before[stream]
        known.update(before["host"], *(before[other] for other in (streams if stream is None else [None])))
        if action == 1:
            (stream or t.device).synchronize()
            before["host"] |= known
        elif action < 4:
            event.record(stream)
            before[event] = set(known)
        elif action < 7 and stream:
            stream.wait_event(event)
            known |= before[event]
        else:
            unordered = (item for number, item in enumerate(copies) if number not in known)
            races = any(to in item or source == item[0] for item in unordered)
            known.add(len(copies))
            copies.append((to, source))
            with pytest.raises(nbgpu.DataRace) if races else contextlib.nullcontext():
                t.device.enqueue_copy(t.a[to : to + 1], t.a[source : source + 1], stream=stream)
            if races:
                before["host"] = set(range(len(copies)))


STRIDED = """template <typename T> __global__ void touch(T* x, T* out, int first, int step, int count, bool writes) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  if (writes) x[first + i * step] = 1; else out[i] = x[first + i * step];
}"""


@pytest.mark.parametrize("is_optimized", [False, True])
def test_two_launches_race_just_where_their_elements_meet(simulator, optimize, is_optimized):
    optimize(is_optimized)
    kernel, generator, verdicts = nbgpu.compile(STRIDED).touch, np.random.default_rng(0), []
    x, out = (simulator.to_device(np.zeros(1 << 16, np.int16)) for _ in range(2))
    streams = [simulator.create_stream() for _ in range(2)]
    for _ in range(60):
        (step, other_step), (count, other_count) = generator.choice([1, 1, 2, 3], 2), generator.integers(1, 9000, 2)
        first = generator.choice([0, 8191, 8192, 5])
        other_first = first + generator.choice([1, (count - 1) * step, (count - 1) * step + 1])
        walks = [(int(first), int(step), int(count)), (int(other_first), int(other_step), int(other_count))]
        shared = np.intersect1d(*(start + stride * np.arange(length) for start, stride, length in walks))
        expected = (
            pytest.raises(nbgpu.DataRace, match=rf"x\[{shared[0]}\]") if shared.size else contextlib.nullcontext()
        )
        with expected:
            for stream, walk, writes in zip(streams, walks, generator.permutation([True, False]).tolist()):
                kernel(x, out, *walk, writes, grid_dim=36, block_dim=256, stream=stream)
        simulator.synchronize()
        verdicts.append(shared.size > 0)
    assert 0.2 < np.mean(verdicts) < 0.8
