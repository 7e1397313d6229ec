import ml_dtypes
import numpy as np
import pytest

import nbgpu

HEADER = "#include <nbgpu/intrinsics.cuh>\n"
TYPES = [np.int8, np.uint16, np.float16, ml_dtypes.bfloat16, np.float32, np.int64, np.float64, np.complex64]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]


def random_bits(count, dtype, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(count * np.dtype(dtype).itemsize), dtype).copy()


RELAY = """
template <typename T>
__global__ void relay(const T* source, T* middle, T* result) {
  using gpu::Scope;
  __shared__ T first[37], second[37];
  int mine = threadIdx.x, next = (mine + 1) % 37;
  gpu::store_volatile(first + mine, gpu::ldg(source + mine));
  __syncthreads();
  gpu::store_release<Scope::block>(second + mine, gpu::load_volatile(first + next));
  __syncthreads();
  gpu::store_release(middle + mine, gpu::load_acquire<Scope::block>(second + next));
  __syncthreads();
  gpu::store_volatile(result + mine, gpu::load_acquire<Scope::system>(middle + next));
}
"""


@pytest.mark.parametrize("dtype", TYPES)
def test_accesses_move_every_bit_in_global_and_shared_memory(device, kernel_from, dtype):
    source = random_bits(37, dtype)
    middle, result = np.zeros_like(source), np.zeros_like(source)
    kernel_from(HEADER + RELAY)(source, middle, result, grid_dim=1, block_dim=37)
    assert result.tobytes() == np.roll(source, -3).tobytes()


def test_ldg_takes_vector_types(device, kernel_from):
    kernel = kernel_from(HEADER + "__global__ void copy(const float4* x, float4* y) { *y = gpu::ldg(x + 1); }")
    result = np.zeros(4, np.float32)
    kernel(np.arange(8, dtype=np.float32), result, grid_dim=1, block_dim=1)
    assert result.tolist() == [4, 5, 6, 7]
    assert "ld.global.nc.v" in kernel.ptx


def handover(publish, wait):
    return f"""{HEADER}
    __global__ void handover(int* data, int* flag, int* result) {{
      if (blockIdx.x == 0) {{ *data = 42; {publish}; }} else {{ {wait}; *result = *data; }}
    }}"""


RAISE, POLL = "gpu::store_volatile(flag, 1)", "while (!gpu::load_volatile(flag)) {}"


@pytest.mark.parametrize(
    ("publish", "wait"),
    [
        ("gpu::store_release(flag, 1)", "while (!gpu::load_acquire(flag)) {}"),
        (f"gpu::threadfence(); {RAISE}", f"{POLL} gpu::threadfence<gpu::Scope::system>()"),
    ],
)
def test_a_flag_hands_data_to_another_block(device, kernel_from, publish, wait):
    data, flag, result = (np.zeros(1, np.int32) for _ in range(3))
    kernel_from(handover(publish, wait))(data, flag, result, grid_dim=2, block_dim=1)
    assert result[0] == 42


@pytest.mark.parametrize(
    "publish",
    [RAISE, f"gpu::threadfence<gpu::Scope::block>(); {RAISE}", "gpu::store_release<gpu::Scope::block>(flag, 1)"],
)
def test_too_narrow_an_order_is_a_race(simulator, kernel_from, publish):
    kernel = kernel_from(handover(publish, "while (!gpu::load_acquire(flag)) {}"))
    with pytest.raises(nbgpu.DataRace):
        kernel(*(np.zeros(1, np.int32) for _ in range(3)), grid_dim=2, block_dim=1)


def test_a_flag_hands_data_across_a_cluster(device, kernel_from):
    if device.info.compute < (9, 0):
        pytest.skip("needs clusters")
    source = handover(
        "gpu::store_release<gpu::Scope::cluster>(flag, 1)", f"{POLL} gpu::threadfence<gpu::Scope::cluster>()"
    )
    data, flag, result = (np.zeros(1, np.int32) for _ in range(3))
    kernel_from(source)(data, flag, result, grid_dim=2, block_dim=1, cluster_dim=2)
    assert result[0] == 42


def apply(kernel_from, expression, a, b, c):
    kernel = kernel_from(f"""{HEADER}
    __global__ void apply(const unsigned* a, const unsigned* b, const unsigned* c, unsigned* result) {{
      result[threadIdx.x] = {expression}(a[threadIdx.x], b[threadIdx.x], c[threadIdx.x]);
    }}""")
    result = np.zeros_like(a)
    kernel(a, b, c, result, grid_dim=1, block_dim=a.size)
    return result


def test_byte_permute_picks_bytes_and_copies_signs(device, kernel_from):
    a, b, selector = (random_bits(200, np.uint32, seed) for seed in range(3))
    nibbles = selector[:, None] >> np.arange(0, 16, 4) & 15
    picked = np.take_along_axis(np.stack([a, b], axis=1).view(np.int8), nibbles & 7, axis=1)
    expected = np.where(nibbles & 8, picked >> 7, picked)
    assert apply(kernel_from, "gpu::byte_permute", a, b, selector).tobytes() == expected.tobytes()


@pytest.mark.parametrize("formula", ["a ^ b ^ c", "(a & b) | (~a & c)", "~(a | (b & ~c))"])
def test_lop_computes_the_function_of_its_table(device, kernel_from, formula):
    a, b, c = (random_bits(50, np.uint32, seed) for seed in range(3))
    table = formula.translate(str.maketrans({"a": "0xF0", "b": "0xCC", "c": "0xAA"}))
    np.testing.assert_array_equal(apply(kernel_from, f"gpu::lop<({table})>", a, b, c), eval(formula))


PRODUCTS = """
template <typename T, typename Wide>
__global__ void multiply(const T* a, const T* b, T* high, Wide* whole) {
  int i = threadIdx.x;
  high[i] = gpu::mulhi(a[i], b[i]);
  if constexpr (sizeof(T) < 8) {
    static_assert(sizeof(gpu::mulwide(a[i], b[i])) == 2 * sizeof(T));
    whole[i] = gpu::mulwide(a[i], b[i]);
  }
}
"""


@pytest.mark.parametrize("dtype", INTEGERS)
def test_products_match_unbounded_integers(device, kernel_from, dtype):
    limits, a, b = np.iinfo(dtype), random_bits(70, dtype), random_bits(70, dtype, 1)
    a[:3], b[:3] = [limits.min, limits.max, limits.min], [limits.min, limits.max, limits.max]
    high, whole = np.zeros_like(a), np.zeros(70, np.int64 if limits.min else np.uint64)
    kernel_from(HEADER + PRODUCTS)(a, b, high, whole, grid_dim=1, block_dim=70)
    products = a.astype(object) * b.astype(object)
    assert high.tolist() == list(products >> limits.bits)
    assert limits.bits == 64 or whole.tolist() == list(products)


REGISTERS = """
__global__ void __launch_bounds__(384, 1) trade(int* values) {
  if (threadIdx.x < 128) {
    gpu::warpgroup_reg_dealloc<40>();
    values[threadIdx.x] += 1;
  } else {
    gpu::warpgroup_reg_alloc<232>();
    values[threadIdx.x] *= 2;
  }
}
"""


def test_warpgroups_trade_registers(device):
    if device.info.compute != (9, 0):
        pytest.skip("needs sm_90a")
    kernel, values = nbgpu.compile(HEADER + REGISTERS, arch="sm_90a").trade, np.arange(384, dtype=np.int32)
    assert 384 * kernel.registers >= 128 * 40 + 256 * 232  # With fewer, a GPU would wait for ever.
    kernel(values, grid_dim=1, block_dim=384)
    np.testing.assert_array_equal(values, np.r_[1:129, 256:768:2])


@pytest.mark.parametrize(
    ("target", "statement", "message"),
    [
        ("T4", "gpu::threadfence<gpu::Scope::cluster>()", "needs sm_90"),
        ("T4", "*p = gpu::load_acquire<gpu::Scope::cluster>(p)", "needs sm_90"),
        ("T4", "gpu::warpgroup_reg_alloc<232>()", "needs sm_90a"),
        ("H100", "gpu::warpgroup_reg_dealloc<41>()", "multiple of 8"),
        ("H100", "gpu::store_release((int3*)p, int3{})", "1, 2, 4 or 8 bytes"),
        ("H100", "*p = gpu::ldg((int3*)p).x", "1, 2, 4, 8 or 16 bytes"),
        ("H100", "*p = gpu::lop<256>(1, 2, 3)", "8 bits"),
        ("H100", "*p = gpu::mulhi(1.0f, 2.0f)", "take integers"),
        ("H100", "*p = gpu::mulwide(1LL, 2LL)", "up to 32 bits"),
    ],
)
def test_misuse_does_not_compile(assert_refused, target, statement, message):
    assert_refused(target, HEADER, statement, message)
