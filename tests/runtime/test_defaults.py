"""Under default settings an argument is taken as it is meant or is refused, and no write is lost."""

import ctypes
import gc
import types
import warnings

import ml_dtypes
import numpy as np
import pytest

import nbgpu
from nbgpu.runtime.arguments.arena import ARENA_BYTES, StagingArena

ONE = {"grid_dim": 1, "block_dim": 1}
SOURCE = """#include <cuda/std/cstddef>
#define ALONE __restrict__
struct Flags { int count; bool is_set[2]; };
struct View { const float* data; };
__global__ void pixels(uint8_t* x) {}
__global__ void levels(const int8_t* x) {}
__global__ void raw(cuda::std::byte* x) {}
__global__ void cast(const float* p) { *(float2*)p = make_float2(1, 2); }
__global__ void cast_in_struct(View view) { atomicAdd((float*)view.data + 1, 2); atomicAdd((float*)view.data, 1); }
__device__ __noinline__ void put(float* p, int writes) { if (writes) p[0] = 1, p[1] = 2; }
__global__ void cast_in_call(const float* p, int writes) { put((float*)p, writes); }
__global__ void count(const bool* mask, const Flags* flags, int* out) { *out = mask[0] + mask[1] + flags->is_set[1]; }
__global__ void running(const float* __restrict__ from,
                        float* ALONE to, const float* __restrict__ other) { to[1] = from[0] + other[0]; }
__global__ void reads(float* __restrict__ x, float* __restrict__ y, float* out) { *out = *x + *y; }
__global__ void fill(int* first, int* second, int at) { first[at] = second[0] = 7; }
__global__ void increment(float* y) { y[1] = y[0] + 1; }
"""


@pytest.fixture(scope="module")
def module():
    return nbgpu.compile(SOURCE)


def test_only_byte_types_take_any_array(device, module):
    for kernel, wrong in ((module.pixels, np.float32), (module.pixels, np.int8), (module.levels, np.int32)):
        with pytest.raises(nbgpu.ArgumentError, match=r"(?s)needs u?int8 elements.*`char\*`"):
            kernel(np.zeros(4, wrong), **ONE)
    module.raw(np.zeros(4, np.float32), **ONE)


def test_a_write_through_a_cast_from_const_lands(device, module):
    for _ in range(2):
        whole = np.zeros((3, 2), np.float32)
        module.cast(whole[0], **ONE)
        module.cast_in_struct((whole[1],), **ONE)
        module.cast_in_call(whole[2, ::-1], 1, **ONE)
        assert whole.tolist() == [[1, 2], [1, 2], [2, 1]]
    nbgpu.bench(module.cast, buffer := device.to_device(np.zeros(2, np.float32)), **ONE, runs=1)
    assert not buffer.to_numpy().any()


def test_a_read_only_array_is_refused_only_if_a_cast_wrote_to_it(device, module):
    fixed = np.broadcast_to(np.float32(5), 2)
    module.cast_in_call(fixed, 0, **ONE)
    with pytest.raises(nbgpu.ArgumentError, match="cast from `const`, but the array is read-only"):
        module.cast_in_call(fixed, 1, **ONE)


def test_true_may_be_any_byte_but_zero(device, module):
    mask = np.full(2, 255, np.uint8).view(bool)
    flags = np.full(8, 255, np.uint8).view(np.dtype([("count", "i4"), ("is_set", "?", 2)], align=True))
    copied = device.enqueue_create_buffer(2, bool)
    copied[:] = mask
    for arguments in [(mask, flags)] * 2 + [(device.to_device(mask), device.to_device(flags)), (copied, flags)]:
        module.count(*arguments, out := np.zeros(1, np.int32), **ONE)
        assert out[0] == 3


def test_masked_elements_are_refused_wherever_an_array_goes(device, module):
    masked, buffer = np.ma.array([1, -9999], np.float32, mask=[0, 1]), device.enqueue_create_buffer(2, np.float32)
    for attempt in (
        lambda: module.increment(masked, **ONE),
        lambda: device.to_device(masked),
        lambda: device.to_device([masked, masked]),
        lambda: device.enqueue_copy(buffer, masked),
        lambda: device.enqueue_copy(masked, buffer),
    ):
        with pytest.raises(nbgpu.ArgumentError, match="masked elements"):
            attempt()
    module.increment(unmasked := np.ma.array([1, 0], np.float32), **ONE)
    assert unmasked.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(np.float16, 70000), (np.float32, 1e39), (ml_dtypes.float8_e4m3fn, 500.0), (np.complex64, 1e39j)],
)
def test_a_number_that_overflows_its_element_is_refused(device, dtype, value):
    buffer = device.to_device(np.ones(2, dtype))
    for given in ([2, value], value):
        with pytest.raises(nbgpu.ArgumentError, match=r"too narrow|cannot hold"):
            buffer[:] = given
    buffer[:1] = [np.nan]
    assert buffer[1] == 1


def test_a_list_of_large_whole_numbers_keeps_every_bit(device):
    buffer = device.enqueue_create_buffer(2, np.uint64)
    buffer[:] = [2**63 + 1, 1]
    assert buffer.to_numpy().tolist() == [2**63 + 1, 1]
    with pytest.raises(nbgpu.ArgumentError):
        buffer[:] = [2**63 + 1, -1]


@pytest.mark.parametrize("on_device", [False, True])
def test_one_array_for_two_restrict_pointers_is_reported_once(device, module, on_device):
    running, x = module.running.afresh(), np.ones(8, np.float32)
    x = device.to_device(x) if on_device else x
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            running(x[:4], x[4:], x[:4], **ONE)
            module.reads(x[:4], x[:4], x[4:], **ONE)
        assert not caught
        for _ in range(3):
            running(x[:4], x[3:7], x[:4], **ONE)
    (warning,) = caught
    assert warning.category is nbgpu.KernelWarning and (warning.filename, warning.message.line) == (__file__, 13)
    assert "same memory for `from` and `to`" in str(warning.message)
    with pytest.raises(nbgpu.KernelWarning, match="__restrict__"):
        running.simulate(x, x, x, **ONE, check="strict")


def test_work_inside_map_to_host_sees_the_array_and_is_kept(device, module):
    buffer = device.to_device(np.zeros(4, np.float32))
    for _ in range(3):
        module.increment(buffer, **ONE)
    with buffer.map_to_host() as array:
        array[0] = 10
        module.increment(buffer, **ONE)
        assert array[1] == 11
        buffer[2] = 5
        array[3] = 6
    assert buffer.to_numpy().tolist() == [10, 11, 5, 6]


def test_an_element_that_nothing_wrote_cannot_pass_for_a_result(simulator):
    for dtype in (np.float16, np.float32, np.float64, "bfloat16", "float8_e4m3fn"):
        assert np.isnan(simulator.enqueue_create_buffer(3, np.dtype(dtype))[1:].to_numpy()).all()
    for dtype in (np.int16, np.int32, np.int64):
        assert (simulator.enqueue_create_buffer(3, dtype)[1:].to_numpy() > np.iinfo(dtype).max // 2).all()


def test_a_saved_error_holds_no_device_memory(simulator, module, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    large, saved = np.zeros(ARENA_BYTES, np.int32), []
    gc.collect()
    before = simulator.get_memory_info().free_bytes
    for at in (-1, 0.5, 0):
        if at == 0:
            monkeypatch.setattr(StagingArena, "wait", interrupt)
        try:
            module.fill(large, simulator.enqueue_create_buffer(ARENA_BYTES, np.int32), at, **ONE)
        except (nbgpu.Error, KeyboardInterrupt) as error:
            saved.append(error)
    gc.collect()
    assert len(saved) == 3 and before - simulator.get_memory_info().free_bytes < ARENA_BYTES


@pytest.mark.parametrize("size", [4, ARENA_BYTES])
def test_an_interrupt_leaves_all_outputs_new_or_all_old(device, module, monkeypatch, size):
    read, calls = StagingArena.read, []

    def interrupted_between_two(*args):
        calls.append(None)
        if len(calls) % 4 == 2:
            raise KeyboardInterrupt
        return read(*args)

    module.fill(np.zeros(4, np.int32), np.zeros(4, np.int32), 0, **ONE)
    monkeypatch.setattr(StagingArena, "read", interrupted_between_two)
    for options in ({}, {"check": "always"}):  # On the fast path, and then on the general one.
        first, second = np.zeros(size, np.int32), np.zeros(size, np.int32)
        with pytest.raises(KeyboardInterrupt):
            module.fill(first, second, 0, **ONE, **options)
        assert (first[0], second[0]) == (7, 7)


needs_dlpack_versions = pytest.mark.skipif(np.__version__.startswith("2.0."), reason="NumPy 2.0 predates DLPack 1")


def exporting(array, edit):
    """Returns a DLPack producer whose capsules have their header edited: its words are the version and the flags."""

    def export(**options):
        capsule = array.__dlpack__(**options)
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
        edit((ctypes.c_uint32 * 8).from_address(address))
        return capsule

    return types.SimpleNamespace(__dlpack__=export, __dlpack_device__=array.__dlpack_device__)


@needs_dlpack_versions
def test_an_export_says_whether_it_is_a_copy(device):
    flags, buffer = [], device.to_device(np.ones(2, np.float32))
    producer = exporting(buffer, lambda words: flags.append(words[6]))
    for options in ({}, {"copy": True}, {"dl_device": (1, 0)}):
        producer.__dlpack__(max_version=(1, 0), **options)
    assert flags == [0, 2, 2 * (device.api == "cuda")]


@needs_dlpack_versions
@pytest.mark.parametrize(("word", "value", "message"), [(0, 2, r"speaks DLPack 2\."), (6, 2, "read-only")])
def test_an_import_of_another_version_or_a_write_to_a_copy_is_refused(device, module, word, value, message):
    buffer = device.to_device(np.ones(2, np.float32))
    with pytest.raises(nbgpu.ArgumentError, match=message):
        module.increment(exporting(buffer, lambda words: words.__setitem__(word, value)), **ONE)
