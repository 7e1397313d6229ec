import weakref

import ml_dtypes
import numpy as np
import pytest

import nbgpu
from nbgpu import kernels
from tests.kernels import more

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
PHILOX_WORDS = [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def normal(shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def assert_close(actual, reference, x):
    limits = ml_dtypes.finfo(x.dtype)
    tolerance = float(limits.eps) * (16 if x.itemsize > 2 else 1)
    floor = float(limits.smallest_subnormal) if reference is softmax else tolerance
    assert (actual.dtype, actual.shape) == (x.dtype, x.shape)
    np.testing.assert_allclose(actual.astype(np.float64), reference(x.astype(np.float64)), rtol=tolerance, atol=floor)


@pytest.mark.parametrize("dtype", [*FLOATS[:3], np.int8, *more(np.bool_, np.float64, np.uint16, np.int32, np.int64)])
def test_sums_of_whole_numbers_are_exact_and_typed_as_numpys(device, dtype):
    for size in (0, 1, 33, 70_001):
        if np.dtype(dtype).kind in "iu":
            x = np.random.default_rng(0).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, size, dtype)
        else:
            x = normal(size, np.int8).astype(dtype)
        wide, result = x.astype(np.float64) if dtype in FLOATS else x, x[:0].sum().dtype
        total, running = kernels.sum(x), kernels.prefix_sum(x)
        assert (total, total.dtype, running.dtype) == (wide.sum().astype(result), result, result)
        np.testing.assert_array_equal(running, wide.cumsum().astype(result))


def test_float_sums_are_accurate_and_the_same_wherever_the_array_lies(device):
    x = np.abs(normal(16384 * 35 + 5))
    shifted = device.to_device(np.r_[np.float32(0), x])[1:]
    for function, reference in ((kernels.sum, np.sum), (kernels.prefix_sum, np.cumsum)):
        np.testing.assert_allclose(function(x), reference(x, dtype=np.float64), rtol=1e-6)
        assert function(shifted).to_numpy().tobytes() == function(x).tobytes()


@pytest.mark.parametrize("dtype", [np.int8, np.float32, *more(np.complex128, ml_dtypes.bfloat16, np.float64)])
def test_transpose(device, dtype):
    for shape in [(), (5,), (0, 3), (1, 7), (131, 67), (144, 272), (3, 3001), (2064, 6)]:
        x = (40 * normal(shape)).astype(dtype)
        result = np.asarray(kernels.transpose(x))
        assert (result.shape, result.dtype, result.tobytes()) == (x.T.shape, x.dtype, x.T.tobytes())


@pytest.mark.parametrize("reference", [softmax, layer_norm])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        *((shape, np.float32) for shape in [(9, 500), (2, 40_003), *more((300, 1), (2, 35, 6), (3, 4097), (270_001,))]),
        *(((5, 104), dtype) for dtype in (ml_dtypes.bfloat16, *more(np.float16, np.float64))),
        *(((2, 3001), dtype) for dtype in (np.float16, *more(ml_dtypes.bfloat16, np.float64))),
    ],
)
def test_rows_of_every_length(device, reference, shape, dtype):
    x = normal(shape, dtype)
    assert_close(getattr(kernels, reference.__name__)(x), reference, x)


@pytest.mark.parametrize(("columns", "dtype"), [(13, np.float32), *more((3, np.float32), (9, np.float16))])
def test_many_short_odd_rows_are_each_shared_by_several_lanes(device, two_sms, columns, dtype):
    x = normal((1403, columns), dtype)
    assert_close(kernels.softmax(x), softmax, x)
    assert_close(kernels.layer_norm(x), layer_norm, x)


def test_rows_far_from_zero_masked_or_holding_nan(device):
    x = normal((4, 500)) + np.float32([[1e6], [-1e6], [0], [0]])
    x[2] = 0.1
    assert_close(kernels.layer_norm(x), layer_norm, x)
    x[2, 1:], x[3, 7] = -np.inf, np.nan
    assert_close(kernels.softmax(x), softmax, x)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [(np.float32, (7, 500)), (np.float64, (7, 104)), (np.float32, (7, 40_003)), (ml_dtypes.bfloat16, (7, 104))],
)
def test_layer_norm_over_the_whole_range_of_a_type(device, dtype, shape):
    """Without epsilon, multiplying a row by a power of two changes nothing."""
    limits, x = ml_dtypes.finfo(dtype), np.round(normal(shape, np.float64)).clip(-3, 3)
    x[1, 1:], x[1, 0] = 0, 3
    exponents = [
        limits.maxexp - 2,
        limits.maxexp - 2,
        limits.maxexp // 2 + 1,
        0,
        limits.minexp // 2,
        limits.minexp,
        limits.minexp - limits.nmant,
    ]
    actual = kernels.layer_norm(np.ldexp(x, np.array(exponents)[:, None]).astype(dtype), epsilon=0)
    expected = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
    np.testing.assert_allclose(
        actual.astype(np.float64), expected, rtol=8 * float(limits.eps), atol=8 * float(limits.eps)
    )


def test_layer_norm_of_outliers_constants_and_extreme_epsilons(device):
    x = normal((4, 500))
    x[0, 0], x[1, 0], x[2], x[3, 250:] = 4e19, 1e6, 3e38, -3e38
    for epsilon in (1e-5, 1e-60, 1e50):
        wide = x.astype(np.float64) - x[:, 1:2]
        expected = (wide - wide.mean(-1, keepdims=True)) / np.sqrt(wide.var(-1, keepdims=True) + epsilon)
        np.testing.assert_allclose(kernels.layer_norm(x, epsilon=epsilon), expected, rtol=2e-6, atol=1e-30)


@pytest.mark.parametrize("model", ["A100", "B200"])
def test_other_generations_match_numpy(simulate, two_sms, model):
    simulate(model)
    x = np.round(normal((263, 259)))
    assert kernels.sum(x) == x.sum()
    np.testing.assert_array_equal(kernels.prefix_sum(x), x.cumsum())
    np.testing.assert_array_equal(kernels.transpose(x), x.T)
    assert kernels.random_uniform(1, 0)[0] == (PHILOX_WORDS[0] >> 8) / 2**24
    if model == "B200":  # The next test has the A100's.
        assert_close(kernels.softmax(x[:3]), softmax, x[:3])
        assert_close(kernels.layer_norm(x[:3]), layer_norm, x[:3])


def test_a_prefix_sum_of_more_tiles_than_run_at_once(device, two_sms):
    """Past 32 tiles, their totals form a tree."""
    x = np.round(normal(16384 * 33 + 7))
    np.testing.assert_array_equal(kernels.prefix_sum(x), x.cumsum())


@pytest.mark.parametrize("model", ["H100", "A100"])
def test_chunks_of_a_long_row_may_differ_wildly(simulate, model):
    """Without clusters, the A100 takes three launches."""
    simulate(model)
    x = normal((2, 40_003))
    x[0, :20_000], x[1, 30_000:] = 0, -3e38
    x[0, -1] = 3e38
    assert_close(kernels.layer_norm(x), layer_norm, x)
    x[0, :30_000], x[0, -1] = -np.inf, 0
    assert_close(kernels.softmax(x), softmax, x)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_partial_sums_neither_overflow_nor_swallow_the_rest(device, dtype):
    x = np.zeros(70_001, dtype)
    x[[0, 40_000, 40_001, 40_002]] = np.array([-1, 1, 1, -1]) * 2.0**127
    np.testing.assert_array_equal(kernels.prefix_sum(x), x.astype(np.float64).cumsum().astype(dtype))
    x[:4] = np.array([1, 1, -1, -1]) * 2.0**127
    x[40_000:40_003] = 2.0**30, 1, -(2.0**30)
    assert kernels.sum(x) == 1


def test_a_buffer_gives_a_buffer_even_if_it_is_empty_or_misaligned(device):
    x = normal(8 * 12 + 1)
    view = device.to_device(x)[1:].reshape(8, 12)
    assert_close(kernels.softmax(view).to_numpy(), softmax, x[1:].reshape(8, 12))
    np.testing.assert_array_equal(kernels.transpose(view).to_numpy(), x[1:].reshape(8, 12).T)
    assert kernels.layer_norm(view[:0]).to_numpy().shape == (0, 12)


@pytest.mark.parametrize("reference", [np.sum, np.cumsum, *more(np.transpose, softmax, layer_norm)])
def test_repeat_calls_use_their_own_buffers_and_keep_none(device, reference):
    function = getattr(kernels, reference.__name__.replace("cumsum", "prefix_sum"))
    for seed, (shape, skip) in enumerate([((72, 128), 0)] * 3 + [((72, 128), 1), ((128, 72), 0)]):
        x = np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)
        buffer = device.to_device(np.r_[np.zeros(skip, np.float32), x.ravel()])[skip:].reshape(shape)
        result = function(buffer)
        np.testing.assert_allclose(result.to_numpy(), reference(x), rtol=1e-5, atol=1e-6)
        references = [weakref.ref(buffer), weakref.ref(result)]
        del buffer, result
        assert [alive() for alive in references] == [None, None]


def test_each_call_has_its_own_epsilon(device):
    x = device.to_device(np.float32([-1, 1]))
    assert [kernels.layer_norm(x, epsilon=epsilon)[1] for epsilon in (0, 3, 15)] == pytest.approx([1, 0.5, 0.25])


def test_lists_strided_and_swapped_arrays_give_what_plain_ones_do(device):
    x = np.arange(24, dtype=">f4").reshape(4, 6)[::2, ::-1]
    assert (kernels.sum([1, 2]), kernels.prefix_sum(x).tolist()) == (3, x.cumsum().tolist())
    assert kernels.transpose(x).tolist() == x.T.tolist()
    columns = np.asfortranarray(x, np.float32)
    assert (kernels.prefix_sum(columns).tolist(), kernels.transpose(columns).tolist()) == (
        x.cumsum().tolist(),
        x.T.tolist(),
    )


@pytest.mark.parametrize("dtype", [*FLOATS[1:], *more(np.float16)])
def test_random_numbers_are_uniform_below_one_and_follow_their_seed(device, dtype):
    values = kernels.random_uniform((3, 13_001), 7, dtype).to_numpy().ravel().astype(np.float64)
    assert 0 <= values.min() < 0.001 < 0.99 < values.max() < 1
    assert np.abs(np.histogram(values, 8, (0, 1))[0] / values.size - 1 / 8).max() < 0.008
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.02
    same, other = (kernels.random_uniform(9, seed, dtype).to_numpy().astype(np.float64) for seed in (7, 8))
    assert same.tolist() == values[:9].tolist() != other.tolist()


def test_random_numbers_begin_with_philoxs_published_words(device):
    assert kernels.random_uniform(4, 0).to_numpy().tolist() == [(word >> 8) / 2**24 for word in PHILOX_WORDS]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: kernels.softmax([1, 2]), "softmax needs floats.*int64"),
        (lambda: kernels.sum(["a"]), "must hold numbers"),
        (lambda: kernels.sum([1j]), "sum needs integers or floats"),
        (lambda: kernels.layer_norm(1.0), "last axis"),
        (lambda: kernels.layer_norm([1.0], epsilon=-1), "epsilon"),
        (lambda: kernels.transpose(np.zeros((2, 2, 2))), "needs a matrix"),
        (lambda: kernels.random_uniform(3, -1), "seed"),
        (lambda: kernels.random_uniform(3, 1, np.int32), "needs floats"),
        (lambda: kernels.sum(np.ma.array([1, 2], mask=[False, True])), "masked elements"),
    ],
)
def test_bad_input_is_named(simulator, call, words):
    with pytest.raises(nbgpu.ArgumentError, match=words):
        call()


def test_a_deep_tree_of_totals_repeats_its_bits(gpu):
    x = kernels.random_uniform(16384 * 33_000 + 1, 1)
    first = kernels.prefix_sum(x).to_numpy()
    np.testing.assert_allclose(first[::1001], x.to_numpy().cumsum(dtype=np.float64)[::1001], rtol=2e-6)
    assert np.array_equal(kernels.prefix_sum(x).to_numpy(), first)


def test_arrays_past_two_to_the_31_elements(gpu):
    rows, columns = 2**19 + 1, 4096
    if gpu.get_memory_info().free_bytes < 40 << 30:
        pytest.skip("needs 40 GiB on the GPU")
    ones = gpu.enqueue_create_buffer(rows * columns, np.int8)
    ones[:], ones[-1] = 1, 5
    assert kernels.sum(ones).to_numpy() == kernels.prefix_sum(ones)[-1] == rows * columns + 4
    x = kernels.random_uniform((rows, columns), 3, np.float16)
    last = x[-1].to_numpy()
    assert last.std() > 0.25
    assert not np.array_equal(last, x[0].to_numpy())
    assert_close(kernels.softmax(x)[-1].to_numpy(), softmax, last)
    assert_close(kernels.layer_norm(x)[-1].to_numpy(), layer_norm, last)
    assert kernels.transpose(x)[-1, -1] == last[-1]
    del ones, x
    gpu.empty_cache()
