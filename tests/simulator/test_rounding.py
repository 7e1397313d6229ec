"""The roundings that the simulator works out for itself, against exact fractions and NumPy."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import nbgpu

SOURCE = """__global__ void fused(const unsigned short* x, unsigned short* y) {
  int i = gpu::global_idx().x;
  asm("fma.rn.KIND %0, %1, %2, %3;" : "=h"(y[i]) : "h"(x[3 * i]), "h"(x[3 * i + 1]), "h"(x[3 * i + 2]));
}"""


@pytest.mark.parametrize(("kind", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_a_tiny_addend_breaks_a_tie(device, kind, dtype):
    facts, generator = ml_dtypes.finfo(dtype), np.random.default_rng(0)
    digits = facts.nmant + 1
    odd = 2 * generator.integers(2**digits // 6 + 1, 2**digits // 3, 256) + 1  # Three times this needs one more digit.
    scales = 2.0 ** generator.choice([-digits, 2, facts.minexp + 2 - digits], 256)
    addends = generator.integers(-1, 2, 256) * float(facts.smallest_subnormal)
    x = np.column_stack([odd * scales, generator.choice([3, -3, 3 / 16], 256), addends]).astype(dtype)
    y = np.zeros(256, np.uint16)
    nbgpu.compile(SOURCE.replace("KIND", kind)).fused(x.view(np.uint16), y, grid_dim=1, block_dim=256)
    for (a, b, c), code in zip(x.astype(float).tolist(), y.tolist()):
        exact = Fraction(a) * Fraction(b) + Fraction(c)
        neighbours = np.array([code - 1, code, code + 1], np.uint16)
        errors = [abs(Fraction(value) - exact) for value in neighbours.view(dtype).astype(float).tolist()]
        assert min(zip(errors, neighbours % 2, neighbours))[2] == code, (a, b, c)


DIRECTED = """__global__ void directed(const double3* x, double* y) {
  int i = gpu::global_idx().x;
  auto [a, b, c] = x[i];
  for (double result : {
#define ALL(mode) __fma_##mode(a, b, c), __dadd_##mode(a, c), __ddiv_##mode(a, b), \\
                  double(__fmaf_##mode(float(a), float(b), float(c)))
           ALL(rd), ALL(ru), ALL(rz)})
    y[i] = result, i += blockDim.x;
}"""


def test_directed_roundings_bracket_the_exact_result(device):
    generator, count = np.random.default_rng(0), 512
    x = generator.normal(size=(count, 3)) * 2.0 ** generator.choice([0, 0, 0, 30, -60], (count, 3))
    x[::4, 2] = -x[::4, 0] * x[::4, 1]  # All but the product's last digits cancel.
    x[1::8] = np.ceil(abs(x[1::8]) % 9)  # Most results are exact.
    y = np.zeros((3, 4, count))
    nbgpu.compile("#include <cuda/std/initializer_list>\n" + DIRECTED).directed(x, y, grid_dim=1, block_dim=count)
    for row, results in zip(x, y.T):
        (a, b, c), (p, q, r) = (map(Fraction, row.astype(dtype).tolist()) for dtype in (np.float64, np.float32))
        cases = zip([a * b + c, a + c, a / b, p * q + r], [np.float64] * 3 + [np.float32], results.tolist())
        for exact, dtype, (down, up, toward_zero) in cases:
            is_tight = down < exact < up == np.nextafter(dtype(down), dtype(math.inf)) or down == exact == up
            assert is_tight and toward_zero == (down if exact > 0 else up), row


APPROXIMATED = {
    "ex2": (np.exp2, -160, 130),
    "lg2": (np.log2, 0, 4),
    "sin": (np.sin, -1000, 1000),
    "cos": (np.cos, -1000, 1000),
    "tanh": (np.tanh, -12, 12),
}


def test_approximate_instructions_give_the_nearest_float(simulator):
    lines = (
        f'asm("{name}.approx.f32 %0, %0;" : "+f"(x[{row} * 16384 + gpu::global_idx().x]));'
        for row, name in enumerate(APPROXIMATED)
    )
    generator = np.random.default_rng(0)
    x = np.array([generator.uniform(low, high, 16384) for _, low, high in APPROXIMATED.values()], np.float32)
    x[:, :4096] *= 2.0 ** generator.integers(-140, 0, 4096)
    x[:, :6] = 0, -0.0, np.inf, -np.inf, np.nan, -1
    with np.errstate(all="ignore"):
        expected = np.array([own(row.astype(float)) for (own, *_), row in zip(APPROXIMATED.values(), x)], np.float32)
    nbgpu.compile(f"__global__ void k(float* x) {{ {''.join(lines)} }}").k(x, grid_dim=64, block_dim=256)
    np.testing.assert_array_max_ulp(np.nan_to_num(x, nan=7), np.nan_to_num(expected, nan=7), 1)
    assert np.mean((x != expected) & ~np.isnan(expected)) < 1e-3
