"""What the simulator makes of `cp.async`, right and wrong."""

import numpy as np
import pytest

import nbgpu

pytestmark = pytest.mark.usefixtures("simulator")


def run(body, blocks=1):
    source = f"""#include <nbgpu/memory.cuh>
    using namespace gpu;
    __global__ void k(const float* x, float* y) {{
      __shared__ __align__(16) float tile[256];
      int t = threadIdx.x;
      {body}
    }}"""
    y = np.zeros(32, np.float32)
    nbgpu.compile(source).k(np.arange(102, dtype=np.float32), y, grid_dim=blocks, block_dim=32)
    return y


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        ("async_copy<4>(tile + 4 * t, x + 4 * t);", nbgpu.OutOfBounds, r"reads x\[100:104\]"),
        ("async_copy<4>(tile + 256 + 4 * t, x);", nbgpu.OutOfBounds, r"writes tile\[256:260\]"),
        ("async_copy<4>(tile + 4 * t, x + 1);", nbgpu.Misaligned, r"reads 16 bytes at x\[1\]"),
        ("async_copy<4>(tile + 4 * t, x, tile[200]);", nbgpu.UninitializedRead, r"tile\[200\]"),
        ("async_copy<1>(tile + t, x); async_copy_wait_group<0>(); y[t] = tile[t];", nbgpu.DataRace, "started to copy"),
        ("for (;;) async_copy<1>(tile + t, x);", nbgpu.DataRace, "started to copy"),
    ],
)
def test_a_bad_copy_is_named(body, kind, words):
    with pytest.raises(kind, match=words):
        run(body)


def test_a_block_does_not_inherit_copies_that_another_never_waited_for():
    body = """tile[t] = -1;
      if (blockIdx.x == 0) return async_copy<1>(tile + t, x + t);
      async_copy_wait_all();
      y[t] = tile[t];"""
    assert (run(body, blocks=2) == -1).all()
