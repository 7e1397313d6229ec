import collections
import enum

import numpy as np
import pytest

import nbgpu
from tests.lines import python_line_with

pytest.importorskip("numba_cuda")
cuda = pytest.importorskip("numba.cuda")
if not cuda.cudadrv.nvvm.is_available():
    pytest.skip("Numba needs NVVM, which the programs extra has", allow_module_level=True)
TILE = 8


def line_of(function, text):
    return python_line_with(function.py_func, text)


@cuda.jit(device=True)
def element(matrix, row, column):
    return matrix[row, column]


@cuda.jit
def transpose(source, result, waits=True):
    tile = cuda.shared.array((TILE, TILE), np.float32)
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    tile[y, x] = element(source, y, x)
    if waits:
        cuda.syncthreads()
    result[y, x] = tile[x, y]


@cuda.jit
def evaluate(values, factor, bounds):
    index = cuda.grid(1)
    if bounds[0] <= index < bounds[1]:
        values[index] = values[index] * factor + values.size


wrapped = nbgpu.wrap(transpose)
SQUARE = np.arange(64, dtype=np.float32).reshape(8, 8)


@pytest.mark.parametrize("source", [SQUARE, SQUARE.T, SQUARE[::-1]], ids=["plain", "transposed", "reversed"])
def test_arrays_of_any_layout_are_indexed_as_in_numpy(device, source):
    result = np.zeros((8, 8), np.float32)
    wrapped(source, result, grid_dim=1, block_dim=(8, 8))
    np.testing.assert_array_equal(result, source.T)


def test_numbas_own_launch_takes_buffers_complex_numbers_and_tuples(device):
    values = device.to_device(np.ones(5, np.complex64))
    nbgpu.wrap(evaluate)[2, 4](values, 2j, (1, 4))
    np.testing.assert_array_equal(values.to_numpy(), [1, 5 + 2j, 5 + 2j, 5 + 2j, 1])


def test_a_repeated_launch_takes_its_own_arrays_and_shapes(device):
    for width, scale in [(8, 1), (8, 2), (9, 3)]:
        source = scale * np.arange(8 * width, dtype=np.float32).reshape(8, width)
        result = device.enqueue_create_buffer((8, 8), np.float32)
        wrapped[1, (8, 8)](device.to_device(source), result)
        np.testing.assert_array_equal(result.to_numpy(), source[:, :8].T)


def test_an_overrun_is_named_by_its_indices_and_the_helpers_line(checking_device):
    with pytest.raises(nbgpu.OutOfBounds) as caught:
        wrapped(SQUARE[:7], np.zeros((8, 8), np.float32), grid_dim=1, block_dim=(8, 8))
    assert str(caught.value).splitlines()[:3] == [
        "transpose reads source[7, 0], but source has 7 by 8 elements",
        f"  test_numba.py, line {line_of(element, 'return')}:   return matrix[row, column]",
        f"  called from test_numba.py, line {line_of(transpose, 'element(')}:   tile[y, x] = element(source, y, x)",
    ]


def test_a_missing_barrier_gets_numbas_cure(device):
    with pytest.raises(nbgpu.DataRace, match=r"(?s)race on tile\[\d, \d\].*`cuda\.syncthreads\(\)`") as caught:
        wrapped.simulate(SQUARE, np.zeros((8, 8), np.float32), waits=False, grid_dim=1, block_dim=(8, 8))
    assert "__sync" not in str(caught.value)


def test_profile_counts_by_pythons_lines(simulator):
    report = nbgpu.profile(wrapped, SQUARE, np.zeros((8, 8), np.float32), grid_dim=1, block_dim=(8, 8))
    assert "result[y, x] = tile[x, y]" in str(report)


def test_mistakes_are_our_errors(simulator):
    with pytest.raises(nbgpu.CompileError, match=r"test_numba\.py, line") as caught:
        nbgpu.wrap(evaluate)(1.0, 1.0, (0, 1), grid_dim=1, block_dim=1)
    assert caught.value.line == line_of(evaluate, "values.size")
    with pytest.raises(nbgpu.ArgumentError, match="`source` needs an array or a number"):
        wrapped([1.0], SQUARE, grid_dim=1, block_dim=1)
    with pytest.raises(nbgpu.ArgumentError, match="device function"):
        nbgpu.wrap(element)


@cuda.jit(debug=True, opt=False)
def halve(values):
    index = cuda.grid(1)
    if index < values.size:
        if values[index] % 2:
            raise ValueError
        values[index] //= 2


def test_with_debug_an_exception_is_a_fault_on_its_line(checking_device):
    kernel, values = nbgpu.wrap(halve), np.full(300, 4)
    values[299] = 6
    kernel.forall(values.size)(values)
    assert values.tolist() == [2] * 299 + [3]
    with pytest.raises(nbgpu.DeviceAssert, match=r"(?s)raises an exception.*thread \(43, 0, 0\)") as caught:
        kernel.forall(values.size)(values)
    assert caught.value.line == line_of(halve, "raise")


def test_a_declared_signature_gives_numbers_their_types(gpu):
    """Numba compiles such a function as it is decorated, so it needs a GPU."""

    @cuda.jit("void(float64[:], float32)")
    def put(result, number):
        result[0] = number

    nbgpu.wrap(put)[1, 1](result := np.zeros(1), 0.1)
    assert result[0] == float(np.float32(0.1))


Scaling = collections.namedtuple("Scaling", "factor rounding")
Rounding = enum.Enum("Rounding", "DOWN NONE")


@cuda.jit
def reverse_halves(values, scaling, reach):
    index = cuda.grid(1)
    value = values[reach - 1 - index] * scaling.factor
    cuda.cg.this_grid().sync()
    values[index] = cuda.fp16.hfloor(value) if scaling.rounding == Rounding.DOWN else value


def test_code_that_numba_links_at_a_launch_is_linked(checking_device):
    kernel, values = nbgpu.wrap(reverse_halves), np.arange(96, dtype=np.float16)
    expected, scaling = np.floor(values[::-1] * np.float16(0.3)), Scaling(np.float16(0.3), Rounding.DOWN)
    kernel[3, 32](values, scaling, 96)
    np.testing.assert_array_equal(values, expected)
    with pytest.raises(nbgpu.OutOfBounds, match=r"reads values\[96\]") as caught:
        kernel[3, 32](values, scaling, 97)
    assert caught.value.line == line_of(reverse_halves, "reach - 1")
