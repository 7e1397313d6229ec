import ml_dtypes
import numpy as np
import pytest

import nbgpu
from nbgpu import kernels
from nbgpu.compiler.options import can_compile_for
from nbgpu.kernels import plans, product_choice, product_designs, products, staging
from nbgpu.kernels.operand import Operand
from nbgpu.kernels.product_designs import Floats, Hopper, Mma, Shallow, Thin
from tests.kernels import more

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
# Edges in every direction; rows that TMA can and cannot reach; a K that goes round the ring of stages; vectors.
SHAPES = [(1, 1, 1), (130, 72, 600), (257, 67, 129), (3, 5, 70), (24, 200, 136)]


def draw(shape, dtype, is_transposed=False):
    """Sums of these are exact in float32, whatever their order."""
    x = np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)
    return x.swapaxes(-1, -2).copy().swapaxes(-1, -2) if is_transposed else x


def product(a, b, dtype):
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(dtype)


def whole_numbers(m, n, k, dtype):
    a, b = draw((m, k), dtype), draw((k, n), dtype)
    return a, b, product(a, b, dtype)


def assert_equal(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))


def check(m, n, k, dtype, layout="NN"):
    a, b = draw((m, k), dtype, layout[0] == "T"), draw((k, n), dtype, layout[1] == "T")
    assert_equal(kernels.matmul(a, b), product(a, b, dtype))


@pytest.fixture
def force(monkeypatch):
    """Returns what overrules the choice of a design."""

    def overrule(design, is_swapped=False, slices=1):
        def choose(product):
            product = product.for_tma() if isinstance(design, Hopper) or product.is_scaled else product
            return (product.swapped() if is_swapped else product)._replace(slices=slices), design

        monkeypatch.setattr(products, "choose", choose)
        plans.forget()

    yield overrule
    plans.forget()


def check_fp8(m, n, k):
    a, b = draw((2, m, k), E4M3), draw((k, n), E5M2, is_transposed=n % 2)
    rows, columns = 2 ** draw((2, m, 1), np.float32), 2 ** draw((n,), np.float32)
    expected = product(a, b, np.float32) * rows * columns
    assert_equal(kernels.matmul(a, b, scale_a=rows, scale_b=columns, dtype=np.float32), expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, *more(ml_dtypes.bfloat16)])
def test_any_shape_matches_numpy(device, dtype):
    for shape in SHAPES:
        check(*shape, dtype)


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        *[(ml_dtypes.bfloat16, "NT"), (np.float32, "TT")],
        *more((np.float16, "TN"), (np.float16, "TT"), (np.float32, "NT"), (np.float32, "TN")),
    ],
)
def test_transposed_views(device, dtype, layout):
    for shape in [(136, 72, 200), (1, 67, 129)]:
        check(*shape, dtype, layout)


def test_a_buffer_is_transposed_by_a_keyword(device):
    a, b = draw((200, 136), np.float16), draw((72, 200), np.float16)
    result = kernels.matmul(device.to_device(a), device.to_device(b), transpose_a=True, transpose_b=True)
    assert_equal(result.to_numpy(), product(a.T, b.T, np.float16))


@pytest.mark.parametrize(
    ("first", "second"),
    [((2, 3), (2, 3)), ((2, 1), (3,)), ((), (3,)), ((3,), (1, 1)), ((2, 1, 2), (1, 3, 1)), ((0,), (1,))],
)
def test_batches_broadcast_as_in_numpy(device, first, second):
    for dtype in (np.float16, np.float32):
        a, b = draw((*first, 40, 72), dtype), draw((*second, 72, 48), dtype)
        assert_equal(kernels.matmul(a, b), product(a, b, dtype))


def test_fp8_with_a_scale_for_each_row_and_column(device):
    for shape in [(3, 67, 129), *more((70, 136, 272))]:
        check_fp8(*shape)


def test_fp8_with_one_scale_or_none_gives_bfloat16(device):
    a, b = draw((70, 144), E4M3), draw((144, 72), E4M3, is_transposed=True)
    for scales, factor in [({}, 1), ({"scale_a": 0.5}, 0.5), ({"scale_a": 4, "scale_b": np.float32([2])}, 8)]:
        assert_equal(kernels.matmul(a, b, **scales), (factor * product(a, b, np.float32)).astype(ml_dtypes.bfloat16))


def test_fp8_sums_keep_small_terms_after_large_ones(device, force):
    force(Hopper(64, 64))
    a = np.ones((64, 1024), E4M3)
    a[:, :256] = 448
    assert (kernels.matmul(a, a.T, dtype=np.float32) == 256 * 448**2 + 768).all()


@pytest.mark.parametrize(
    ("design", "is_swapped", "slices", "n"),
    [
        (Hopper(128, 256, 128, 2), False, 1, 264),
        *more((Hopper(128, 256, 128, 1), False, 1, 262), (Hopper(192, 160, 128, 1), True, 1, 264)),
        (Hopper(192, 80, 64, 2), True, 2, 264),
        (Hopper(64, 64, 32, 1, 4), False, 1, 261),
        *more((Hopper(192, 64, 128, 4), False, 1, 261), (Floats(64, 64, 8, 8, 4), False, 1, 261)),
        (Floats(128, 32, 8, 8, 4), False, 1, 264),
        *more((Floats(128, 128, 16, 8, 8), False, 2, 261), (Hopper(64, 32, 32, 1, 4), True, 1, 263)),
    ],
)
def test_designs_that_only_large_products_would_choose(device, two_sms, force, design, is_swapped, slices, n):
    force(design, is_swapped, slices)
    check(280, n, 130 + design.rows, np.float32 if isinstance(design, Floats) else np.float16)


@pytest.mark.parametrize("k", [64, 136, 400])
def test_a_tile_is_stored_during_the_next_whether_that_has_fewer_steps_than_panels_or_more(device, two_sms, force, k):
    force(Hopper(128, 256, 128, 2))
    check(280, 520, k, np.float16)


@pytest.mark.parametrize("k", [128, 256, 384, 528])
def test_fp8_takes_an_odd_or_an_even_number_of_steps(device, two_sms, force, k):
    force(Hopper(64, 64))
    a, b = draw((130, k), E4M3), draw((k, 64), E4M3, is_transposed=True)
    assert_equal(kernels.matmul(a, b, dtype=np.float32), product(a, b, np.float32))


@pytest.mark.parametrize(
    ("design", "dtype"),
    [
        (Hopper(64, 128), np.float16),
        *more((Hopper(64, 48), np.float16), (Mma(64, 64, 32, 2, 2, 2), np.float16)),
        (Floats(64, 64, 16, 8, 4), np.float32),
    ],
)
def test_unaligned_rows_of_the_result_may_end_anywhere_in_a_piece_or_panel(device, force, design, dtype):
    force(design)
    for n in (3, 63, 65, 129, 201, *more(66, 132)):
        check(19, n, 72, dtype, "NT")


@pytest.mark.parametrize(
    ("design", "layout"),
    [
        (Hopper(64, 64), "TT"),
        (Shallow(8, 64, 64), "TN"),
        (Thin(16, 16, 1, 1), "NT"),
        *more((Hopper(64, 64), "NN"), (Mma(64, 128, 32, 2, 2, 4), "TN"), (Shallow(8, 128, 32), "NT")),
    ],
)
def test_each_kernel_broadcasts_batches_and_confines_nan(device, force, design, layout):
    force(design)
    a, b = draw((2, 1, 70, 7), np.float16, layout[0] == "T"), draw((3, 7, 67), np.float16, layout[1] == "T")
    a[1, 0, -1, -1], b[2, -1, -1] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        assert_equal(kernels.matmul(a, b), np.einsum("...ik,...kj", a, b))


def test_thin_products_in_each_type(device, force):
    force(Thin(32, 16, 2, 3), is_swapped=True, slices=2)
    check_fp8(11, 37, 1040)
    force(Thin(16, 8, 1, 2))
    for dtype in (ml_dtypes.bfloat16, np.float32):
        check(37, 11, 75, dtype)


@pytest.mark.parametrize(
    ("model", "shape", "dtype", "layout"),
    [
        ("T4", (130, 72, 600), np.float16, "NN"),
        ("A100", (136, 67, 200), ml_dtypes.bfloat16, "TN"),
        ("A100", (70, 67, 129), np.float32, "NT"),
        ("B200", (504, 264, 456), np.float16, "NN"),
        *more(("B200", (104, 72, 200), ml_dtypes.bfloat16, "TT")),
        *more(*((model, (130, 72, 600), np.float16, "NN") for model in ("A100", "B300", "Thor", "GB10"))),
        *more(*((model, (257, 67, 129), np.float16, "NN") for model in ("T4", "A100", "B200"))),
        *more(("B200", (70, 67, 129), np.float32, "NT"), ("B200", (1, 67, 4104), np.float16, "NN")),
    ],
)
def test_each_generation_has_a_kernel(simulate, two_sms, model, shape, dtype, layout):
    if not can_compile_for(simulate(model).info.arch_name):
        pytest.skip("this GPU is newer than the compiler")
    check(*shape, dtype, layout)


@pytest.mark.parametrize("model", ["A100", "B200"])
def test_each_generation_takes_fp8(simulate, model):
    simulate(model)
    check_fp8(70, 137, 272)


@pytest.mark.parametrize(("m", "n", "k"), [(2200, 2056, 72), (1100, 1031, 64)])
def test_more_tiles_than_the_gpu_has_sms(gpu, m, n, k):
    check(m, n, k, np.float16)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        *[((40, 24, 6008), ml_dtypes.bfloat16), ((3, 130, 4098), np.float32)],
        *more(((40, 24, 40_008), np.float32), ((3, 130, 4098), ml_dtypes.bfloat16), ((1, 1, 50_001), np.float32)),
    ],
)
def test_a_small_result_with_a_long_k(device, shape, dtype):
    check(*shape, dtype)


@pytest.mark.parametrize(("shape", "layout"), [((2, 20_001, 9), "NN"), ((9001, 3, 22), "NT"), ((701, 931, 3), "TN")])
def test_each_side_may_be_thin_and_unaligned(device, shape, layout):
    check(*shape, np.float32, layout)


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
    [
        ((0, 4), (4, 3)),
        ((2, 0), (0, 3)),
        ((2, 4), (4, 0)),
        ((5,), (5,)),
        *more(((2, 3, 5), (5,)), ((2, 3, 5), (5, 3))),
        ((5,), (2, 5, 3)),
    ],
)
def test_empty_matrices_vectors_and_stacks_are_as_in_numpy(device, first, second):
    a, b = (np.arange(np.prod(shape), dtype=np.float32).reshape(shape) for shape in (first, second))
    np.testing.assert_array_equal(kernels.matmul(a, b), a @ b, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, *more(np.float32)])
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


@pytest.mark.parametrize(
    ("dtype", "shape", "options", "words"),
    [
        (np.float16, (3, 2, 2), {}, "batches that broadcast"),
        (np.float16, (2, 2), {"scale_a": 2}, "scales only with fp8"),
        (np.float32, (2, 2), {"dtype": np.float16}, "gives float32, but dtype is float16"),
        (E4M3, (2, 2), {"scale_a": np.ones(2, np.float32)}, r"broadcasts to \(2, 2, 1\)"),
        (E4M3, (2, 2), {"scale_b": np.ones(2)}, "float32 array"),
    ],
)
def test_wrong_options_are_named(simulator, dtype, shape, options, words):
    with pytest.raises(nbgpu.ArgumentError, match=words):
        kernels.matmul(np.ones((2, 2, 2), dtype), np.ones(shape, dtype), **options)


def test_every_choice_of_tiles_can_be_launched(monkeypatch):
    """Planning alone, with nothing compiled, over far more shapes than could be run."""
    launches = []
    monkeypatch.setattr(product_designs, "instance", lambda *_: None)
    monkeypatch.setattr(staging, "instance", lambda *_: None)
    monkeypatch.setattr(
        plans.Target, "launcher", lambda _, __, *sizes, **options: launches.append((*sizes[:2], options))
    )
    generator = np.random.default_rng(0)
    for model in ["T4", "A10", "H100", "B200"] * 100:
        target = plans.Target(nbgpu.DeviceContext(f"sim:{model}"), "auto")
        multiple, dtype = generator.choice([1, 8]), np.dtype(generator.choice([np.float16, np.float32, E4M3]))
        batch, m, n, k = (int(side) for side in np.exp2(generator.uniform(0, [4, 16, 16, 16])).astype(int) * multiple)
        a, b = (Operand.dense((batch, *sides), dtype) for sides in [(m, k), (n, k)])
        launches.clear()
        products._plan(
            target, False, True, None, None, a, b if k % 3 else Operand.dense((batch, k, n), dtype).transposed()
        )
        for blocks, threads, options in launches:
            assert blocks > 0 and threads % 32 == 0 and 0 < threads <= 1024
            assert options.get("shared_bytes", 0) <= target.info.max_shared_bytes_per_block


@pytest.mark.parametrize("element_bytes", [1, 2])
@pytest.mark.parametrize("out_bytes", [2, 4])
def test_every_tiling_for_hopper_has_the_two_stages_that_its_consumers_hold(element_bytes, out_bytes):
    tilings = product_choice._hopper_tilings(nbgpu.DeviceContext("sim:H100").info, element_bytes, out_bytes, 256, True)
    assert min(tiling.stages for tiling in tilings.values()) >= 2


def test_a_header_cell_does_not_replace_the_librarys_header(python, tmp_path):
    result = python(
        """
        import IPython, numpy as np, nbgpu
        shell, ones = IPython.InteractiveShell.instance(), np.ones((4, 4), np.float32)
        shell.run_line_magic("load_ext", "nbgpu")
        for side in (4, 8):  # Before the library's kernel is first compiled, and after.
            shell.run_cell_magic("gpu_kernel", "--header common.cuh", f"constexpr int side = {side};")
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
