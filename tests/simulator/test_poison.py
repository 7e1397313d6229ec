import numpy as np
import pytest

import nbgpu

FRAME = """__global__ void k(int* out, const int* fresh, int n) {
  __shared__ int cells[8], copies[8]; int t = threadIdx.x;
  if (t < n) cells[t] = t; __syncthreads();
  int value = ((volatile int*)cells)[t];
  %s
}"""


def launch(statement):
    fresh = nbgpu.context().enqueue_create_buffer(8, np.int32)
    fresh[:4] = 1
    nbgpu.compile(FRAME % statement, options=["-w"]).k(np.zeros(8, np.int32), fresh, 4, grid_dim=1, block_dim=8)


@pytest.mark.parametrize(
    "statement",
    [
        "out[t] = t < n ? value : 0;",
        "out[t] = value & -(t < n);",
        "out[t] = __shfl_sync(0xff, value, t % 4);",
        "out[t] = __byte_perm(value, t, t < n ? 0x3210 : 0x7654);",
        "copies[t] = value; __syncthreads(); out[t] = copies[t % 4];",
        "out[t] = fresh[t % 4];",
    ],
)
def test_a_value_that_is_read_but_never_matters_is_no_error(simulator, statement):
    launch(statement)


@pytest.mark.parametrize(
    ("statement", "line", "subject", "use"),
    [
        ("out[t] = value * 3;", 4, "cells[4]", "is written to global memory"),
        ("out[t] = fresh[value % 4];", 4, "cells[4]", "goes into an address"),
        ("if (value > 9) __trap();", 4, "cells[4]", "decides a branch"),
        ("atomicAdd(out, value);", 4, "cells[4]", "goes into an atomic"),
        ('printf("%d", value);', 4, "cells[4]", "is printed"),
        ("copies[7 - t] = value; __syncthreads(); out[t] = copies[t];", 4, "cells[7]", "is written"),
        ("out[t] = fresh[t];", 5, "fresh[4]", "is written"),
        ("atomicAdd((int*)fresh + 6, 1);", 5, "fresh[6]", "is updated by an atomic"),
        (
            "int sum; for (int i = 0; i < n; i++) sum = sum * sum + fresh[i]; out[t] = sum;",
            5,
            "a variable",
            "is written",
        ),
    ],
)
def test_one_that_matters_is_traced_to_its_read(simulator, statement, line, subject, use):
    with pytest.raises(nbgpu.UninitializedRead) as caught:
        launch(statement)
    assert caught.value.line == line
    assert f"k reads {subject}" in str(caught.value)
    assert f"the value {use}" in str(caught.value)
