"""Halves round once, where a float32 would land midway between two of them."""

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
