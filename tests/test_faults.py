import _thread
import threading

import numpy as np
import pytest

import nbgpu

pytestmark = pytest.mark.usefixtures("checking_device")
ONE = {"grid_dim": 1, "block_dim": 1}


def report(kernel, *args, **shape):
    with pytest.raises(nbgpu.Error) as caught:
        kernel(*args, **ONE | shape)
    return type(caught.value), caught.value.line, str(caught.value).splitlines()


def test_the_report_of_the_main_job(kernel_from):
    source = """__global__ void saxpy(float a, const float* x, float* y, int n) {
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      y[i] += a * x[i];
    }"""
    x, y = np.ones(1000, np.float32), np.ones(1000, np.float32)
    assert report(kernel_from(source), 2, x, y, 1000, grid_dim=4, block_dim=256) == (
        nbgpu.OutOfBounds,
        3,
        [
            "saxpy reads x[1000], but x has 1000 elements",
            "  source, line 3:   y[i] += a * x[i];",
            "  thread (232, 0, 0) of block (3, 0, 0), and 23 more",
        ],
    )
    assert (y == 1).all()
    assert report(kernel_from(source), 2, x, y, 1000, grid_dim=400, block_dim=256)[2][2].endswith("and 101399 more")


ACCESSES = {
    "below": ("x[i - 6] = 1", "writes x[-1], but x has 8 elements"),
    "unsigned wrap": ("x[unsigned(i) - 6] = 1", "writes x[4294967295], but x has 8 elements"),
    "atomic": ("atomicAdd(x + 2 * i, 1)", "updates x[10], but x has 8 elements"),
    "vector": ("((int4*)x)[i - 3] = int4{}", "writes x[8:12], but x has 8 elements"),
    "null": ("*x = absent[i]", "reads absent[5], but absent is a null pointer"),
    "field": ("view.data[i] = 1", "writes view.data[5], but view.data has 3 elements"),
    "shared": ("__shared__ volatile int s[5], t[9]; t[i] = 1; s[i] = 1", "writes s[5], but s has 5 elements"),
    "matrix": (
        "__shared__ View m[5][3]; m[i][1] = view; view = m[*x][0]; *view.data = 0",
        "writes m[5][1], but m has 5 by 3",
    ),
    "dynamic": ("extern __shared__ volatile int d[]; d[i] = 1", "writes d[5], but d has 0 elements"),
    "local": (
        "int a[5] = {}, b[9] = {}; a[*x] = b[x[1]] = 1; *x = a[i] + b[i]",
        "reads a[5], but a has 5 elements",
    ),
    "constant": ("*x = table[i - 3][1]", "reads table[2][1], but table has 2 by 3 elements"),
    "wild": ("*(int*)(0x7f0000001000 + 4ll * i) = 1", "writes through a pointer to no memory"),
    "misaligned": ("*(volatile double*)(x + i) = 1", "writes 8 bytes at x[5], whose address is not a multiple of 8"),
    "assert": ("assert(i < 5)", "fails assert(i < 5)"),
    "trap": ("if (i) __trap()", "traps"),
    "through a call": ("put(x, i + 3)", "writes x[8], but x has 8 elements"),
    "either of two": ("*x = *(volatile int*)((*x ? absent : x) + i + 4)", "reads x[9], but x has 8"),
}
KINDS = {"misaligned": nbgpu.Misaligned, "assert": nbgpu.DeviceAssert, "trap": nbgpu.DeviceAssert}


@pytest.mark.parametrize("name", ACCESSES)
def test_each_kind_of_fault_is_named(kernel_from, name):
    statement, words = ACCESSES[name]
    source = f"""struct View {{ double* data; }}; __constant__ short table[2][3]; DEFINE_PUT
    __global__ void k(int* x, const int* absent, View view, int i) {{
      {statement};
    }}""".replace("DEFINE_PUT", "__noinline__ void put(int* to, int i) { to[i] = 1; }")
    kind, line, text = report(kernel_from(source), np.zeros(8, np.int32), None, (np.zeros(3),), 5)
    assert (kind, line) == (KINDS.get(name, nbgpu.OutOfBounds), 1 if "put" in statement else 3)
    assert words in text[0]


def test_the_lowest_thread_is_named_even_if_it_faults_later(kernel_from):
    source = """__global__ void k(volatile int* x, int* out) {
      int i = (blockIdx.y * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
      int right = x[i + 1];
      out[i] = right + x[i - 1];
    }"""
    _, line, text = report(
        kernel_from(source), np.zeros(64, "i4"), np.zeros(64, "i4"), grid_dim=(1, 2), block_dim=(8, 4)
    )
    assert (line, text[2]) == (4, "  thread (0, 0, 0) of block (0, 0, 0), and 1 more")


def test_a_buffer_passed_twice_and_a_view_keep_their_own_names_and_bounds(kernel_from):
    kernel = kernel_from("__global__ void k(const int* a, const int* b, int* out, int i) { *out = a[0] + b[i]; }")
    whole = nbgpu.context().to_device(np.zeros(9, np.int32))
    kernel(whole[2:5], whole[2:5], whole[8:], 2, **ONE)
    assert report(kernel, whole[2:5], whole[2:5], whole[8:], 3)[2][0] == "k reads b[3], but b has 3 elements"
    vectors = kernel_from("__global__ void k(float4* x) { *x = float4{}; }")
    assert report(vectors, nbgpu.context().to_device(np.zeros(5, np.float32))[1:])[0] is nbgpu.Misaligned


@pytest.mark.parametrize("inlining", ["__forceinline__", "__noinline__"])
def test_a_fault_in_a_header_names_both_lines(tmp_path, inlining):
    (tmp_path / "get.h").write_text(f"\n{inlining} __device__ int get(int* x, int i) {{ return x[i]; }}")
    source = '#include "get.h"\n__global__ void k(int* x, int i) {\n  x[0] = get(x, i);\n}'
    _, line, text = report(nbgpu.compile(source, include_dirs=[tmp_path]).k, np.zeros(2, np.int32), 2)
    assert (line, text[0]) == (3, "k reads x[2], but x has 2 elements")
    assert [item.split(":")[0] for item in text[1:3]] == ["  get.h, line 2", "  called from source, line 3"]


def test_an_unknown_instruction_is_named_if_it_is_reached(kernel_from):
    nbgpu.set_device("sim")
    source = """__global__ void k(float* x, unsigned long long texture) {
      if (texture)
        surf1Dwrite(*x, texture, 0);
    }"""
    kernel_from(source)(np.zeros(1, np.float32), 0, **ONE)
    kind, line, text = report(kernel_from(source), np.zeros(1, np.float32), 1)
    assert (kind, line, text[0]) == (
        nbgpu.Unsupported,
        3,
        "k uses `sust.b.1d.b32.trap`, which the simulator cannot run",
    )


def test_an_endless_kernel_can_be_interrupted(kernel_from):
    kernel = kernel_from(
        "__global__ void k(volatile int* x, int step) "
        "{ for (int n = 1 << 26; x[0] != 1 && --n;) x[1] += step; x[1] = 9; }"
    )
    x = np.zeros(2, np.int32)
    timers = [threading.Timer(seconds, _thread.interrupt_main) for seconds in (0.3, 15)]  # A finalizer may swallow one.
    with pytest.raises(KeyboardInterrupt):
        for timer in timers:
            timer.start()
        kernel(x, 1, **ONE)
    timers[-1].cancel()
    assert x.tolist() == [0, 0]
    x[0] = 1
    kernel(x, 1, **ONE)
    assert x.tolist() == [1, 9]


def test_other_buffers_keep_their_contents(checking_device, kernel_from):
    kernel = kernel_from("__global__ void k(int* x) { x[int(blockIdx.x * blockDim.x + threadIdx.x) - 4096] = 9; }")
    before, target, after = (checking_device.to_device(np.zeros(128, np.int32)) for _ in range(3))
    for _ in range(2):  # A launch that faulted never counts as seen.
        assert report(kernel, target, grid_dim=32, block_dim=256)[2][0] == "k writes x[-4096], but x has 128 elements"
    assert not before.to_numpy().any()
    assert not after.to_numpy().any()


def test_a_pointer_in_a_table_has_its_buffers_bounds(checking_device, kernel_from):
    kernel, row = (
        kernel_from("__global__ void k(int** rows, int i) { rows[0][i] = 1; }"),
        checking_device.to_device([0, 0]),
    )
    kernel(np.array([row.address]), 3, **ONE)
    assert report(kernel, np.array([row.address]), 4)[2][0] == "k writes element 4 of a buffer, but it has 4 elements"
    assert report(kernel, np.array([0]), 4)[2][0] == "k writes through a null pointer"
    assert "no memory of the device's" in report(kernel, np.array([0x7E00_0000_0000]), 0)[2][0]


def test_threads_that_wait_for_one_that_faulted_do_not_hang(kernel_from):
    source = """__global__ void k(volatile int* x, int i) {
      if (blockIdx.x == 0) x[i] = 1;
      else for (long long end = clock64() + 20000000000; !x[0] && clock64() < end;) {}
    }"""
    assert report(kernel_from(source), np.zeros(1, np.int32), 1, grid_dim=2)[:2] == (nbgpu.OutOfBounds, 2)


def test_bad_calls(kernel_from):
    source = """int count(int n) { return n ? count(n + 1) * 3 + count(n / 99999) : 1; }
    __device__ int (*table[2])(int) = {count};
    __global__ void k(int* x, int i) { *x = table[i](*x); }"""
    assert report(kernel_from(source), np.ones(1, np.int32), 0)[2][0] == "k overflows its stack"
    assert "leads to no function" in report(kernel_from(source), np.ones(1, np.int32), 1)[2][0]


def test_always_checks_a_repeat_launch_whose_data_has_changed(checking_device, kernel_from):
    kernel = kernel_from("__global__ void k(const int* index, int* x) { x[*index] = 1; }")
    index, x = (checking_device.to_device(np.zeros(size, np.int32)) for size in (1, 4))
    for index[0] in range(4):
        kernel(index, x, **ONE, check="always")
    index[0] = 4
    assert report(kernel, index, x, check="always")[2][0] == "k writes x[4], but x has 4 elements"
    assert x.to_numpy().tolist() == [1] * 4
