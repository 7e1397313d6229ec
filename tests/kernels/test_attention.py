import ml_dtypes
import numpy as np
import pytest

import nbgpu
from nbgpu import kernels
from nbgpu.kernels import flash_attention
from nbgpu.kernels.flash_attention import Tiles
from tests.kernels import more


def operands(batch, heads, key_heads, queries, keys, width, dtype=np.float16):
    generator = np.random.default_rng(0)
    shapes = [(batch, heads, queries, width), *[(batch, key_heads, keys, width)] * 2]
    return [generator.standard_normal(shape).astype(dtype) for shape in shapes]


def in_numpy(q, k, v, causal=False, scale=None):
    q, k, v = (np.repeat(x.astype(np.float64), q.shape[1] // x.shape[1], axis=1) for x in (q, k, v))
    scores = q @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale)
    scores = np.where(np.tri(*scores.shape[2:], dtype=bool) | (not causal), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights @ v / weights.sum(-1, keepdims=True)


def check(q, k, v, **options):
    actual, tolerance = kernels.attention(q, k, v, **options), 2 * float(ml_dtypes.finfo(q.dtype).eps)
    assert (actual.shape, actual.dtype) == (q.shape, q.dtype)
    np.testing.assert_allclose(actual.astype(np.float64), in_numpy(q, k, v, **options), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("sizes", "causal"),
    [
        ((2, 2, 1, 70, 300, 64), False),
        ((1, 2, 2, 1, 1, 64), False),
        ((1, 2, 1, 1, 2700, 64, ml_dtypes.bfloat16), False),  # Decoding: the keys are shared out.
        *more(
            ((1, 4, 2, 200, 200, 128, ml_dtypes.bfloat16), True),
            ((1, 8, 2, 1, 1500, 128), False),
            ((1, 1, 1, 3, 40_000, 128), False),
            ((7, 20, 4, 130, 70, 64), True),
            ((7, 20, 4, 100, 70, 64), False),
        ),
    ],
)
def test_any_lengths_and_heads_match_numpy(device, sizes, causal):
    check(*operands(*sizes), causal=causal)


@pytest.mark.parametrize(
    ("groups", "sizes", "causal"),
    [
        (2, (1, 2, 1, 300, 290, 128, ml_dtypes.bfloat16), True),
        (2, (1, 3, 3, 150, 90, 128, ml_dtypes.bfloat16), True),
        (2, (1, 1, 1, 90, 150, 128, ml_dtypes.bfloat16), True),
        (3, (2, 2, 1, 200, 260, 64), False),
    ],
)
def test_the_largest_tiles_with_several_for_each_block(device, two_sms, monkeypatch, groups, sizes, causal):
    keys = 128 if device.info.compute[0] == 9 else 64
    monkeypatch.setattr(flash_attention, "_choose", lambda *_: Tiles(groups if keys == 128 else 2, keys, 1))
    check(*operands(*sizes), causal=causal)


def test_decoding_many_heads_puts_several_blocks_on_an_sm(device, two_sms, monkeypatch):
    monkeypatch.setattr(flash_attention, "_choose", lambda *_: Tiles(1, 64, 1, blocks_per_sm=3))
    check(*operands(2, 7, 7, 1, 270, 64))


@pytest.mark.parametrize(
    ("model", "sizes", "causal"),
    [
        ("T4", (1, 2, 1, 100, 130, 64), True),
        ("A100", (2, 2, 1, 120, 130, 64, ml_dtypes.bfloat16), True),
        ("B200", (1, 4, 1, 1, 2500, 64), False),
        *more(*((model, (1, 2, 1, 257, 259, 128), causal) for model in ("T4", "A100", "B200") for causal in (0, 1))),
    ],
)
def test_other_generations_use_mma(simulate, two_sms, model, sizes, causal):
    simulate(model)
    check(*operands(*sizes), causal=bool(causal))


@pytest.mark.parametrize("scale", [0, 3, 1e4, 1e30])
def test_huge_and_rising_scores_lose_nothing(device, scale):
    """Whole numbers make every score exact, so any error is the softmax's."""
    q, k, v = operands(1, 1, 1, 70, 300, 64)
    check(np.round(4 * q), np.round(k * np.linspace(1, 9, 300, dtype=np.float16)[:, None]), v, scale=scale)


def test_keys_that_score_minus_infinity_get_no_weight(device):
    """First they fill whole slices of the keys, and then all of them, which gives zeros as in PyTorch."""
    q, k, v = operands(1, 2, 1, 1, 2700, 64, ml_dtypes.bfloat16)
    q[..., 0] = 1
    k[:, :, 100:, 0] = -np.inf
    check(q, k, v)
    k[..., 0] = -np.inf
    assert not kernels.attention(q, k, v).astype(np.float32).any()


def test_misaligned_and_transposed_operands_are_copied(device):
    q, k, v = operands(1, 2, 2, 70, 300, 64)
    shifted = device.to_device(np.append(np.float16(0), q))[1:].reshape(q.shape)
    actual = kernels.attention(shifted, k.swapaxes(2, 3).copy().swapaxes(2, 3), v).to_numpy()
    np.testing.assert_array_equal(actual, kernels.attention(q, k, v))


def test_no_queries_give_nothing_and_no_keys_give_zeros(device):
    assert kernels.attention(*operands(1, 2, 2, 0, 5, 64)).shape == (1, 2, 0, 64)
    np.testing.assert_array_equal(kernels.attention(*operands(1, 2, 2, 3, 0, 64)), np.zeros((1, 2, 3, 64)))


@pytest.mark.parametrize(
    ("arrays", "options", "words"),
    [
        (operands(1, 1, 1, 2, 2, 64, np.float32), {}, "float16 or of bfloat16, but got float32"),
        (operands(1, 1, 1, 2, 2, 96), {}, "width of 64 or 128"),
        (operands(1, 3, 2, 2, 2, 64), {}, "a multiple of those of k"),
        ([x[0] for x in operands(1, 1, 1, 2, 2, 64)], {}, r"\(batch, heads, queries, width\)"),
        (operands(1, 1, 1, 2, 2, 64), {"scale": -1}, "scale must be"),
        (operands(1, 1, 1, 2, 2, 64), {"causal": "no"}, "True or False"),
    ],
)
def test_what_it_cannot_take_is_named(simulator, arrays, options, words):
    with pytest.raises(nbgpu.ArgumentError, match=words):
        kernels.attention(*arrays, **options)


def test_a_long_sequence_needs_no_room_for_its_scores(gpu):
    tokens = 2**18  # They would take 128 GiB.
    q, k, v = operands(1, 1, 1, tokens, tokens, 64)
    actual = kernels.attention(q, k, v, causal=True)
    np.testing.assert_allclose(actual[:, :, -1:], in_numpy(q[:, :, -1:], k, v), atol=1e-4)
