import math

import numpy as np
import pytest

import nbgpu

SOURCE = """
#include <nbgpu/id.cuh>
#include <nbgpu/random.cuh>
using Wide = unsigned long long;

// Thread t takes subsequence `first + t`, and fills row t.
__global__ void words(uint4* out, int steps, Wide seed, Wide first, Wide offset) {
  gpu::Random random(seed, first + gpu::global_idx().x, offset);
  for (int step = 0; step < steps; ++step) out[gpu::global_idx().x * steps + step] = random.step();
}

__global__ void uniform(float4* out, int steps, Wide seed, Wide first, Wide offset) {
  gpu::Random random(seed, first + gpu::global_idx().x, offset);
  for (int step = 0; step < steps; ++step) out[gpu::global_idx().x * steps + step] = random.step_uniform();
}

__global__ void normal(float4* out, int steps, Wide seed, Wide first, Wide offset, float mean, float stddev) {
  gpu::NormalRandom random(seed, first + gpu::global_idx().x, offset);
  for (int step = 0; step < steps; ++step) out[gpu::global_idx().x * steps + step] = random.step_normal(mean, stddev);
}

__global__ void defaults(uint4* words, float4* normal) {
  *words = gpu::Random(7).step();
  *normal = gpu::NormalRandom(7).step_normal();
}
"""
# Random123's known answers: counter, key and output, low words first.
PUBLISHED = [
    ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff ffffffff ffffffff ffffffff", "ffffffff ffffffff", "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    ("243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
]
WORD = 2**32
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


@pytest.fixture(scope="module")
def module():
    return nbgpu.compile(SOURCE)


def draw(kernel, dtype, threads, steps, seed, first=0, offset=0, **named):
    out = np.zeros((threads, steps, 4), dtype)
    block_dim = min(threads, 256)
    kernel(out, steps, seed, first, offset, **named, grid_dim=threads // block_dim, block_dim=block_dim)
    return out


def round_keys(seed):
    return [
        ((seed + n * KEY_STEPS[0]) % WORD, (seed // WORD + n * KEY_STEPS[1]) % WORD)  # Each half wraps alone.
        for n in range(10)
    ]


def philox(seed, subsequence, offset):
    (b, a), (d, c) = divmod(offset % 2**64, WORD), divmod(subsequence, WORD)
    for low_key, high_key in round_keys(seed):
        (high_a, low_a), (high_c, low_c) = divmod(a * MULTIPLIERS[0], WORD), divmod(c * MULTIPLIERS[1], WORD)
        a, b, c, d = high_c ^ b ^ low_key, low_c, high_a ^ d ^ high_key, low_a
    return [a, b, c, d]


def place_of(words, seed):
    """Runs Philox backwards, to the subsequence and offset that give these words."""
    a, b, c, d = words
    for low_key, high_key in reversed(round_keys(seed)):
        old_a, old_c = d * pow(MULTIPLIERS[0], -1, WORD) % WORD, b * pow(MULTIPLIERS[1], -1, WORD) % WORD
        high_a, high_c = old_a * MULTIPLIERS[0] // WORD, old_c * MULTIPLIERS[1] // WORD
        a, b, c, d = old_a, a ^ high_c ^ low_key, old_c, c ^ high_a ^ high_key
    return d * WORD + c, b * WORD + a


def expected_words(threads, steps, seed, first=0, offset=0):
    return np.array([[philox(seed, first + row, offset + step) for step in range(steps)] for row in range(threads)])


def box_muller(words):
    radius, angle = np.sqrt(-2 * np.log((words[..., ::2] + 0.5) / WORD)), 2 * np.pi * (words[..., 1::2] >> 8) / 2**24
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=-1).reshape(words.shape)


def assert_uniform_and_independent(fractions):
    """The bounds are five standard deviations."""
    neighbours = [np.moveaxis(fractions, axis, 0) for axis in range(3)]  # Across threads, steps and components.
    for cells in [fractions * 256, *(np.floor(pairs[::2] * 16) * 16 + pairs[1::2] * 16 for pairs in neighbours)]:
        counts = np.bincount(cells.astype(int).ravel(), minlength=256)
        chi_squared = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
        assert abs(chi_squared - 255) < 5 * math.sqrt(2 * 255)


@pytest.mark.parametrize("vector", PUBLISHED)
def test_the_published_answers(device, module, vector):
    counter, key, output = ([int(word, 16) for word in text.split()] for text in vector)
    place = [high * WORD + low for low, high in (key, counter[2:], counter[:2])]
    assert draw(module.words, np.uint32, 1, 1, *place).ravel().tolist() == output
    assert philox(*place) == output


@pytest.mark.parametrize("start", [(1, 0, 0), (2**63 + 12345, WORD - 9, WORD - 2), (WORD - 1, 2**40, 2**64 - 2)])
def test_steps_follow_philox_across_carries(device, module, start):
    words = expected_words(37, 5, *start)
    np.testing.assert_array_equal(draw(module.words, np.uint32, 37, 5, *start), words)
    np.testing.assert_array_equal(draw(module.uniform, np.float32, 37, 5, *start), (words >> 8) / 2**24)
    normal = draw(module.normal, np.float32, 37, 5, *start, mean=3, stddev=0.5)
    np.testing.assert_allclose(normal, 3 + 0.5 * box_muller(words), atol=1e-5)


def test_the_defaults_are_the_start_and_the_standard_normal(device, module):
    words, normal = np.zeros(4, np.uint32), np.zeros(4, np.float32)
    module.defaults(words, normal, grid_dim=1, block_dim=1)
    assert words.tolist() == philox(7, 0, 0)
    np.testing.assert_allclose(normal, box_muller(np.array(philox(7, 0, 0))), atol=1e-5)


def test_the_extreme_words_stay_in_range(device, module):
    place = place_of([0, 0, WORD - 1, WORD - 1], seed=5)
    assert draw(module.uniform, np.float32, 1, 1, 5, *place).ravel().tolist() == [0, 0, 1 - 2**-24, 1 - 2**-24]
    normal = draw(module.normal, np.float32, 1, 1, 5, *place, mean=0, stddev=1)
    np.testing.assert_allclose(normal.ravel(), [math.sqrt(66 * math.log(2)), 0, 0, 0], atol=1e-4)


def test_uniform_numbers_are_uniform_and_independent(device, module):
    assert_uniform_and_independent(draw(module.uniform, np.float32, 4096, 8, seed=1).astype(float))


def test_normal_numbers_are_normal_and_independent(device, module):
    values = draw(module.normal, np.float32, 4096, 8, seed=2, mean=-2, stddev=3).astype(float)
    assert_uniform_and_independent((1 + np.vectorize(math.erf)((values + 2) / 3 / math.sqrt(2))) / 2)
