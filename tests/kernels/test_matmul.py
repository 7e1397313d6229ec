import ml_dtypes
import numpy as np
import pytest

import nbgpu
from nbgpu import kernels
from nbgpu.compiler.options import can_compile_for

# Edges in every direction; rows that TMA can and cannot reach; a K that goes round the ring of stages.
SHAPES = [(1, 1, 1), (130, 72, 600), (257, 67, 129), (3, 5, 70)]


def whole_numbers(m, n, k, dtype):
    """Sums of these are exact in float32, whatever their order."""
    generator = np.random.default_rng(0)
    a, b = generator.integers(-3, 4, (m, k)), generator.integers(-3, 4, (k, n))
    return a.astype(dtype), b.astype(dtype), (1.0 * a @ b).astype(dtype)


def check(m, n, k, dtype):
    a, b, expected = whole_numbers(m, n, k, dtype)
    actual = kernels.matmul(a, b)
    assert actual.dtype == dtype
    np.testing.assert_array_equal(actual.astype(np.float32), expected.astype(np.float32), err_msg=f"{m}, {n}, {k}")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_any_shape_matches_numpy(device, dtype):
    for shape in SHAPES:
        check(*shape, dtype)


@pytest.mark.parametrize("spec", ["sim:T4", "sim:sm_86", "sim:B200", "sim:B300", "sim:Thor", "sim:GB10"])
def test_each_generation_has_a_kernel(simulator, spec):
    if not can_compile_for(nbgpu.set_device(spec).info.arch_name):
        pytest.skip("this GPU is newer than the compiler")
    for shape in [*SHAPES[1:3], (2, 8, 4104)]:
        check(*shape, np.float16)


@pytest.mark.parametrize(("m", "n", "k"), [(2200, 2056, 72), (1100, 1031, 64)])
def test_more_tiles_than_the_gpu_has_sms(device, m, n, k):
    check(m, n, k, np.float16)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_a_small_result_with_a_long_k(device, dtype):
    for shape in [(1, 1, 5001), (70, 136, 4104), (3, 130, 4098)]:
        check(*shape, dtype)


def test_slices_of_k_may_pass_the_largest_float16(device):
    a = np.repeat(np.float16([1024, -1024, 1]), [4096, 4096, 7])
    assert kernels.matmul(a, np.ones_like(a)) == 7


def test_float32_keeps_every_bit(device):
    a = np.random.default_rng(0).standard_normal((40, 40), np.float32)
    np.testing.assert_array_equal(kernels.matmul(a, np.eye(40, dtype=np.float32)), a)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_nan_and_infinity_stay_in_their_own_row_and_column(device, dtype):
    a, b, _ = whole_numbers(70, 67, 65, dtype)
    a[-1, -1], b[-1, -1] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(kernels.matmul(a, b), np.einsum("ik,kj", a, b))


@pytest.mark.parametrize(
    ("first", "second"),
    [((0, 4), (4, 3)), ((2, 0), (0, 3)), ((2, 4), (4, 0)), ((5,), (5,)), ((2, 3, 5), (5,)), ((2, 3, 5), (5, 3))],
)
def test_empty_matrices_vectors_and_stacks_are_as_in_numpy(device, first, second):
    a, b = (np.arange(np.prod(shape), dtype=np.float32).reshape(shape) for shape in (first, second))
    np.testing.assert_array_equal(kernels.matmul(a, b), a @ b, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_repeat_calls_use_their_own_buffers_wherever_they_start(device, dtype):
    a, b, expected = whole_numbers(9, 72, 64, dtype)
    for scale, skip in enumerate([0, 0, 0, 1, 1, 0]):
        first = device.to_device(np.append(np.zeros(skip, dtype), a * dtype(scale)))[skip:].reshape(a.shape)
        for second in (device.to_device(b), b):
            np.testing.assert_array_equal(kernels.matmul(first, second).to_numpy(), expected * scale)


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (np.ones((2, 2)), np.ones((2, 2)), "got float64 and float64"),
        (np.ones((2, 2), np.float16), np.ones((2, 2), np.float32), "got float16 and float32"),
        (np.ones((2, 3), np.float32), np.ones((2, 3), np.float32), r"got \(2, 3\) and \(2, 3\)"),
        (np.float32(1), np.ones(1, np.float32), r"got \(\) and \(1,\)"),
    ],
)
def test_wrong_operands_are_named(device, a, b, words):
    with pytest.raises(nbgpu.ArgumentError, match=words):
        kernels.matmul(a, b)


def test_a_header_cell_does_not_replace_the_librarys_header(python, tmp_path):
    result = python(
        """
        import IPython, numpy as np, nbgpu
        shell, ones = IPython.InteractiveShell.instance(), np.ones((4, 4), np.float32)
        shell.run_line_magic("load_ext", "nbgpu")
        for side in (4, 8):  # Before the library's kernel is first compiled, and after.
            shell.run_cell_magic("gpu_kernel", "--header tiles.cuh", f"constexpr int side = {side};")
            np.testing.assert_array_equal(nbgpu.kernels.matmul(ones, ones), 4 * ones)
        """,
        IPYTHONDIR=str(tmp_path),
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("dtype", "n"), [(np.float16, 33_000), (np.float16, 33_001), (np.float32, 33_000)])
def test_a_result_past_two_to_the_31_elements(gpu, dtype, n):
    m, generator = 66_000, np.random.default_rng(0)
    if gpu.get_memory_info().free_bytes < 2 * m * n * np.dtype(dtype).itemsize:
        pytest.skip("needs more memory")
    a, b = (generator.integers(-3, 4, shape).astype(dtype) for shape in ((m, 16), (16, n)))
    result = kernels.matmul(gpu.to_device(a), gpu.to_device(b))
    for row in (0, m // 2, m - 1):
        np.testing.assert_array_equal(result[row].to_numpy(), a[row] @ b)
