"""The Blackwell kernel on a GPU of few SMs, so that each block goes round both of its rings."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import nbgpu
from nbgpu.kernels import plans, products
from nbgpu.kernels.product_designs import Blackwell


@pytest.mark.parametrize(
    ("dtype", "design", "size"),
    [
        (np.float16, Blackwell(128, 1), (300, 269, 195)),
        (ml_dtypes.bfloat16, Blackwell(256, 2), (530, 264, 198)),
        (ml_dtypes.bfloat16, Blackwell(256, 2), (2, 3, 1)),
    ],
)
def test_the_product_matches_numpy(monkeypatch, dtype, design, size):
    device, (m, n, k) = nbgpu.set_device("sim:B200"), size
    monkeypatch.setattr(plans.Target, "info", dataclasses.replace(device.info, sm_count=2 * design.cluster))
    monkeypatch.setattr(products, "choose", lambda product: (product.for_tma(), design))
    a, b = (np.random.default_rng(0).integers(-3, 4, shape) for shape in [(m, k), (k, n)])
    actual = nbgpu.kernels.matmul(a.astype(dtype), b.astype(dtype))
    np.testing.assert_array_equal(actual.astype(float), (a @ b).astype(dtype).astype(float))
