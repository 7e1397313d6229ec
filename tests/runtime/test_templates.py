import ml_dtypes
import numpy as np
import pytest

import nbgpu

ONE = {"grid_dim": 1, "block_dim": 1}
SOURCE = """
template <typename T, int Step = 1>
__global__ void __launch_bounds__(64) scale(T factor, T* values) { *values = *values * factor + T(Step); }

namespace sizes {
template <int N, typename T, bool Negate = false> __global__ void add(T* values) { *values += Negate ? -N : N; }
template <typename T, typename S>
__global__ void measure(T first, T* out, S second, S third) { *out = first + sizeof(S); }
}

template <typename T> __global__ void remainder_of(T* values) {
  *values %= 2;
}

__global__ void pick(float* x) { *x = 1; }
__global__ void pick(int* x) { *x = 2; }
__global__ void pick(int* x, double value) { *x = 3; }
__global__ void pick(int* x, int value) { *x = 4; }

template <typename T> __global__ void special(T* x) { *x = 1; }
template <> __global__ void special<int>(int* x) { *x = 2; }
template __global__ void special<short>(short*);

template <typename T> __global__ void wide(const float4* from, T* to) { *to = from->w; }
template <typename... T> __global__ void total(double* out, T... parts) { *out = (parts + ...); }
#define DECLARE(name) template <typename T> __global__ void name(T* x) { *x = 9; }
DECLARE(by_macro)
template <int Step = 2> __global__ void defaulted(uchar3* pixel, int extra) { pixel->z += Step + extra; }
template <int Step = 2> __global__ void bare() { printf("%d", Step); }
"""


@pytest.fixture(scope="module")
def module():
    return nbgpu.compile(SOURCE)


def run(kernel, dtype, *args, at=0, **named):
    values = np.full(1, 3, dtype)
    kernel(*args[:at], values, *args[at:], **named, **ONE)
    return values[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.uint8, np.float16, ml_dtypes.bfloat16])
def test_arrays_decide_the_type(device, module, dtype):
    assert run(module.scale, dtype, 2.0, at=1) == 7


def test_brackets_give_some_or_all_arguments(device, module):
    assert run(module.scale[np.float32, 128], np.float32, 2, at=1) == 134
    assert run(module.scale["unsigned int"], np.uint32, 2, at=1) == 7
    assert run(module["sizes::add"][5], np.int16) == 8
    assert run(module.add[5, np.dtype("f8"), True], np.float64) == -2
    assert module.scale[np.float32] is module.scale[np.float32]
    assert module.scale[float].__doc__.startswith("__global__ void scale(double factor, double* values)")
    assert module.scale[np.float32].registers > 0


def test_scalars_decide_what_arrays_leave_open(device, module):
    assert run(module.measure, np.float32, 0.5, 1, 2, at=1) == 4.5
    assert run(module.measure, np.float32, 0.5, 1, 2.5, at=1) == 8.5
    assert run(module.measure, np.float32, 0.5, np.int16(1), 2, at=1) == 2.5
    assert run(module.total, np.float64, 1, 2.5, np.float32(0.25)) == 3.75


def test_a_template_takes_arguments_by_name(device, module):
    values = np.ones(1, np.float32)
    module.scale(values=values, factor=4, **ONE)
    assert values[0] == 5


def test_overloads_and_specializations(device, module):
    assert [run(module.pick, np.float32), run(module.pick, np.int32)] == [1, 2]
    assert [run(module.pick, np.int32, 1.0), run(module.pick, np.int32, 1)] == [3, 4]
    assert [run(module.special, dtype) for dtype in ("f4", "i4", "i2")] == [1, 2, 1]
    assert run(module.wide, np.int32, np.arange(4, dtype=np.float32) * 2, at=1) == 6
    assert run(module.by_macro, np.int8) == 9
    assert "by_macro" in list(module)


def test_arrays_for_vector_pointers_take_no_part_in_deduction(device, module, capsys):
    assert run(module.wide, np.float32, np.arange(4, dtype=np.float32), at=1) == 3
    pixel = np.ones(3, np.uint8)
    module.defaulted(pixel, 10, **ONE)
    assert pixel.tolist() == [1, 1, 13]
    assert module.defaulted.registers == module.defaulted[2].registers
    module.bare(**ONE)
    assert capsys.readouterr().out == "2"


def test_an_error_in_an_instance_names_its_line(device, module):
    for attempt in (lambda: module.remainder_of[np.float32], lambda: run(module.remainder_of, np.float32)):
        with pytest.raises(nbgpu.CompileError, match=r"T=float") as caught:
            attempt()
        assert caught.value.line == 12
        assert "nbgpu" not in str(caught.value)


def test_misuse_is_explained(device, module):
    with pytest.raises(nbgpu.ArgumentError, match="in brackets"):
        run(module.add, np.float32)
    with pytest.raises(nbgpu.ArgumentError, match="needs float32 elements, but got float64"):
        run(module.scale[np.float32], np.float64, 1, at=1)
    with pytest.raises(nbgpu.ArgumentError, match="needs a whole number"):
        run(module.scale, np.int32, 2.5, at=1)
    with pytest.raises(nbgpu.ArgumentError, match="scale takes 2 arguments, but got 1"):
        run(module.scale, np.int32)
    with pytest.raises(nbgpu.ArgumentError, match="no overload"):
        run(module.pick, np.float64)
    with pytest.raises(nbgpu.ArgumentError, match=r"not a launch's shape\n.*grid_dim="):
        module.scale[(2, 2), (16, 16)]
    with pytest.raises(nbgpu.ArgumentError, match="not a template"):
        module.pick[4, 256]
    with pytest.raises(nbgpu.ArgumentError, match="more than one kernel"):
        assert module.scale.registers


def test_commas_and_shifts_in_defaults_hide_no_parameter(device):
    source = """template <int N = 1 << 4, typename T = float>
    __global__ void add(T (*rows)[2], int first = max(1, 2), int second = 8 >> 1, int third = 0) {
      rows[0][1] = N + first + 10 * second + 100 * third;
    }"""
    add, rows = nbgpu.compile(source).add, np.zeros((1, 2), np.float32)
    device.enqueue_function(add[16, np.float32], third=3, second=2, first=1, rows=rows, **ONE)
    assert rows.tolist() == [[0, 16 + 321]]
    with pytest.raises(nbgpu.ArgumentError, match="left to give are: N, T, but"):
        nbgpu.autotune(add, rows, 1, 2, 3, template={"M": [1]}, **ONE)
