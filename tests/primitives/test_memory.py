import re

import ml_dtypes
import numpy as np
import pytest

import nbgpu

HEADER = "#include <nbgpu/memory.cuh>\n"
TYPES = [np.uint8, np.float16, ml_dtypes.bfloat16, np.float32, np.int64, np.float64]


def shapes(*sizes_bytes):
    return [
        (dtype, size // np.dtype(dtype).itemsize) for dtype in TYPES for size in sizes_bytes if size >= dtype(0).nbytes
    ]


def random_bits(shape, dtype):
    size_bytes = np.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(0).bytes(size_bytes), dtype).reshape(shape).copy()


def mirror_source(width, load_hint="CacheEviction::normal", store_hint="CacheEviction::normal"):
    return f"""{HEADER}
    template <typename T>
    __global__ void mirror(const T* source, T* result) {{
      constexpr int N = {width};
      T* tile = gpu::external_memory<T>();
      int mine = threadIdx.x * N, other = (blockDim.x - 1 - threadIdx.x) * N;
      gpu::Vector<T, N> row = gpu::load<N, gpu::{load_hint}>(source + mine), reversed;
      for (int step = 0; step < N; ++step) reversed[step] = row[N - 1 - step];
      gpu::store(tile + mine, reversed);
      __syncthreads();
      gpu::store<N, gpu::{store_hint}>(result + mine, gpu::load<N>(tile + other));
    }}"""


def check_mirror(kernel, dtype, width):
    source, result = random_bits(37 * width, dtype), np.zeros(37 * width, dtype)
    kernel(source, result, grid_dim=1, block_dim=37, shared_mem_bytes=source.nbytes)
    assert result.tobytes() == source[::-1].tobytes()


@pytest.mark.parametrize(("dtype", "width"), shapes(1, 2, 4, 8, 16))
@pytest.mark.parametrize("hint", ["CacheEviction::normal", "CacheOperation::streaming"])
def test_vectors_keep_their_elements_in_order(device, kernel_from, dtype, width, hint):
    check_mirror(kernel_from(mirror_source(width, hint, hint)), dtype, width)


@pytest.mark.parametrize(
    ("load_hint", "store_hint", "load_text", "store_text"),
    [
        ("CacheOperation::always", "CacheOperation::write_back", "ld.ca", "st.wb"),
        ("CacheOperation::global", "CacheOperation::global", "ld.cg", "st.cg"),
        ("CacheOperation::last_use", "CacheOperation::write_through", "ld.lu", "st.wt"),
        ("CacheOperation::fetch_again", "CacheOperation::streaming", "ld.cv", "st.cs"),
        ("CacheEviction::first", "CacheEviction::last", "ld.L1::evict_first", "st.L1::evict_last"),
        ("CacheEviction::unchanged", "CacheEviction::no_allocate", "ld.L1::evict_unchanged", "st.L1::no_allocate"),
    ],
)
def test_hints_reach_the_instruction(device, kernel_from, load_hint, store_hint, load_text, store_text):
    kernel = kernel_from(mirror_source(4, load_hint, store_hint))[np.float32]
    check_mirror(kernel, np.float32, 4)
    assert f"{load_text}.v4" in kernel.ptx
    assert f"{store_text}.v4" in kernel.ptx


@pytest.mark.parametrize(("dtype", "width"), shapes(16))
def test_a_vector_is_one_access(simulator, kernel_from, dtype, width):
    accesses = re.findall(r"\b(?:ld|st)\.(?!param)\S*", kernel_from(mirror_source(width))[dtype].ptx)
    assert len(accesses) == 4


@pytest.mark.parametrize("hint", ["CacheEviction::normal", "CacheEviction::first"])
@pytest.mark.parametrize(("dtype", "width"), [(np.float16, 16), (np.float64, 4)])
def test_blackwell_moves_32_bytes(simulator, dtype, width, hint):
    nbgpu.set_device("sim:B200")
    check_mirror(nbgpu.compile(mirror_source(width, hint, hint)).mirror, dtype, width)


def test_a_misaligned_vector_is_reported(checking_device, kernel_from):
    kernel = kernel_from(HEADER + "__global__ void f(float* x) { gpu::store(x + 8, gpu::load<4>(x + 1)); }")
    with pytest.raises(nbgpu.Misaligned):
        kernel(np.zeros(12, np.float32), grid_dim=1, block_dim=1)


@pytest.mark.parametrize(("alignment", "expected"), [(4, 128), (1024, 1024)])
def test_dynamic_shared_memory_is_aligned_after_static(device, kernel_from, alignment, expected):
    kernel = kernel_from(f"""{HEADER}
    struct alignas({alignment}) Tile {{ int value; }};
    __global__ void place(unsigned* addresses) {{
      __shared__ int before[3];
      addresses[0] = __cvta_generic_to_shared(before);
      addresses[1] = __cvta_generic_to_shared(gpu::external_memory<Tile>());
    }}""")
    for version in (kernel, nbgpu.load_ptx(kernel.ptx).place):
        addresses = np.zeros(2, np.uint32)
        version(addresses, grid_dim=1, block_dim=1, shared_mem_bytes=1024)
        assert addresses[1] != addresses[0]
        assert addresses[1] % expected == 0


@pytest.fixture
def ampere(device):
    if device.info.compute < (8, 0):
        pytest.skip("needs sm_80")


PAD = """
template <typename T>
__global__ void pad(const T* source, int count, T* result) {
  constexpr auto hint = N * sizeof(T) == 16 ? gpu::CacheOperation::global : gpu::CacheOperation::always;
  T* tile = gpu::external_memory<T>();
  int mine = threadIdx.x * N, other = (blockDim.x - 1 - threadIdx.x) * N;
  gpu::async_copy<N, hint>(tile + mine, source + mine, count - mine);
  gpu::async_copy_wait_all();
  __syncthreads();
  gpu::store(result + other, gpu::load<N>(tile + other));
}
"""


@pytest.mark.parametrize(("dtype", "width"), shapes(4, 8, 16))
def test_async_copy_fills_past_the_end_with_zero(ampere, kernel_from, dtype, width):
    source, result = random_bits(30 * width + 1, dtype), np.ones(37 * width, dtype)
    kernel = kernel_from(f"{HEADER}[[maybe_unused]] constexpr int N = {width};{PAD}")
    kernel(source, source.size, result, grid_dim=1, block_dim=37, shared_mem_bytes=result.nbytes)
    assert result.tobytes() == source.tobytes().ljust(result.nbytes, b"\0")


PIPELINE = """
template <int Pending>
__global__ void add_rows(const int* rows, int count, int* totals) {
  __shared__ int stages[2][32];
  int lane = threadIdx.x;
  gpu::async_copy<1>(&stages[0][lane], rows + lane);
  gpu::async_copy_commit_group();
  for (int row = 0; row < count; ++row) {
    if (row + 1 < count) gpu::async_copy<1>(&stages[(row + 1) % 2][lane], rows + 32 * (row + 1) + lane);
    gpu::async_copy_commit_group();
    gpu::async_copy_wait_group<Pending>();
    totals[lane] += stages[row % 2][lane];
  }
}
"""


def test_a_pipeline_reads_one_group_while_the_next_is_pending(ampere, kernel_from):
    rows, totals = np.arange(5 * 32, dtype=np.int32).reshape(5, 32), np.zeros(32, np.int32)
    kernel_from(HEADER + PIPELINE)[1](rows, 5, totals, grid_dim=1, block_dim=32)
    np.testing.assert_array_equal(totals, rows.sum(axis=0))


def test_reading_a_pending_group_is_a_fault(simulator, kernel_from):
    with pytest.raises(nbgpu.KernelFault, match="cop"):
        kernel_from(HEADER + PIPELINE)[2](np.ones(160, np.int32), 5, np.zeros(32, np.int32), grid_dim=1, block_dim=32)


def test_the_fences_run(device, kernel_from):
    if device.info.compute < (9, 0):
        pytest.skip("needs sm_90")
    kernel = kernel_from(
        HEADER + "__global__ void f(int* p) { *p += 1; gpu::fence_async_proxy(); gpu::fence_mbarrier_init(); *p *= 3; }"
    )
    value = np.ones(1, np.int32)
    kernel(value, grid_dim=1, block_dim=1)
    assert value[0] == 6
    assert re.findall(r"fence\.[\w.]+", kernel.ptx) == ["fence.proxy.async", "fence.mbarrier_init.release.cluster"]


@pytest.mark.parametrize(
    ("target", "statement", "message"),
    [
        ("T4", "gpu::async_copy<4>(p, p)", "needs sm_80"),
        ("T4", "gpu::async_copy_commit_group()", "needs sm_80"),
        ("T4", "gpu::async_copy_wait_group<0>()", "needs sm_80"),
        ("T4", "gpu::async_copy_wait_all()", "needs sm_80"),
        ("sm_80", "gpu::fence_async_proxy()", "needs sm_90"),
        ("sm_80", "gpu::fence_mbarrier_init()", "needs sm_90"),
        ("H100", "*p = gpu::load<8>(p)[0]", "needs sm_100"),
        ("H100", "*p = gpu::load<3>(p)[0]", "1, 2, 4, 8 or 16 bytes"),
        ("H100", "*p = gpu::load<4, 1>(p)[0]", "a cache hint is"),
        ("H100", "*p = gpu::load<4, gpu::CacheOperation::write_back>(p)[0]", "hints for stores"),
        ("H100", "gpu::store<1, gpu::CacheOperation::last_use>(p, {1})", "hints for loads"),
        ("H100", "gpu::async_copy<16>(p, p)", "4, 8 or 16 bytes"),
        ("H100", "gpu::async_copy<2, gpu::CacheOperation::global>(p, p)", "for 16 bytes"),
    ],
)
def test_misuse_does_not_compile(assert_refused, target, statement, message):
    assert_refused(target, HEADER, statement, message)


def test_a_store_of_separately_loaded_elements_stays_one_instruction(simulator):
    kernel = nbgpu.compile("""#include <nbgpu/memory.cuh>
    constexpr int width = 4;
    template <typename T>
    __global__ void gather(const T* from, void* to, int count) {
      gpu::Vector<T, width> vector;
      for (int i = 0; i < width; i++) vector[i] = from[i * 65];
      if (threadIdx.x < count) gpu::store<width>(static_cast<T*>(to) + threadIdx.x * width, vector);
    }""").gather[np.uint32]
    assert [".v4." in line for line in kernel.ptx.splitlines() if line.strip().startswith("st.")] == [True]


def test_a_prefetch_changes_no_value(device, kernel_from):
    kernel = kernel_from("""#include <nbgpu/memory.cuh>
    __global__ void k(int* x) { gpu::prefetch(x + 32); x[threadIdx.x] += x[32 + threadIdx.x]; }""")
    x = np.arange(64, dtype=np.int32)
    kernel(x, grid_dim=1, block_dim=32)
    assert x.tolist() == [*range(32, 96, 2), *range(32, 64)] and "prefetch.global.L2" in kernel.ptx
