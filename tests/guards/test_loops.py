"""Guards that were moved out of a loop, or merged, still pass exactly the accesses that are inside."""

import re

import numpy as np
import pytest

import nbgpu
from nbgpu.ptx.guards.hoisting import find_loops
from nbgpu.ptx.guards.survey import GuardSurvey
from nbgpu.ptx.program import parse

SOURCE = """extern "C" {
__global__ void walk(const int* x, int* out, int first, int step, int count) {
  int sum = 0;
  for (int i = 0; i < count; i++) sum += x[first + i * step];
  *out = sum;
}
__global__ void wrap(const char* x, int* out, unsigned first, unsigned step, int count) {
  int sum = 0;
  #pragma unroll 1
  for (int i = 0; i < count; i++) sum += (x - 0xfffffff0ll)[first + i * step];
  *out = sum;
}
__global__ void search(const int* x, int* out, int wanted) {
  int i = 0;
  while (x[i] != wanted) i++;
  *out = i;
}
__global__ void along(gpu::Tensor<const int, 2> x, int* out, int first, int step, int count) {
  int sum = 0;
  for (int i = 0; i < count; i++) sum += x(1, first + i * step);
  *out = sum;
}
__global__ void around(gpu::Tensor<const int, 1> x, int* out, unsigned first, int count) {
  int sum = 0;
  #pragma unroll 1
  for (int i = 0; i < count; i++) sum += x((first + i) - 0xfffffff0ll);
  *out = sum;
}
__global__ void neighbors(const int* x, int* out, int i) { *out = x[i] + x[i + 2] + x[i - 1]; }
}"""
ONE = {"grid_dim": 1, "block_dim": 1, "check": "always"}


@pytest.fixture(scope="module")
def module():
    return nbgpu.compile(SOURCE)


@pytest.mark.parametrize("name", ["walk", "wrap", "search", "along", "around"])
def test_these_loops_lose_all_their_guards(module, name):
    survey = GuardSurvey(parse(module.walk.ptx), name, (0, module[name].entry().function.parameter_offsets[1]))
    guards = survey.guards[survey.kernel]
    loops = list(find_loops(survey.kernel, survey.flows[survey.kernel], guards))
    assert loops and all(loop.hoisted == guards.keys() & set(loop.indices) for loop in loops)


def outcome(kernel, x, *scalars):
    out = np.zeros(1, np.int32)
    try:
        kernel(x, out, *scalars, **ONE)
    except nbgpu.OutOfBounds as error:
        return re.search(r"x[(\[].*?[)\]]", str(error))[0]
    return out[0]


@pytest.mark.usefixtures("guarded_device")
class TestEdges:
    @pytest.mark.parametrize(
        ("first", "step", "size"), [(0, 1, 60), (2, 7, 200), (59, -1, 60), (180, -9, 200), (3, 0, 4)]
    )
    def test_a_walk_passes_until_its_first_step_outside(self, module, first, step, size):
        x, indices = np.arange(size, dtype=np.int32), first + step * np.arange(70)
        inside = int(np.count_nonzero((indices >= 0) & (indices < size)))
        assert outcome(module.walk, x, first, step, inside) == indices[:inside].sum()
        for count in range(inside + 1, min(inside + 6, 70), 2):
            assert outcome(module.walk, x, first, step, count) == f"x[{indices[inside]}]"

    @pytest.mark.parametrize(("first", "step"), [(0, 1), (3, 2), (52, -1), (50, -3)])
    def test_a_walk_along_an_axis_ends_there_though_the_array_goes_on(self, module, first, step):
        x, indices = np.arange(9 * 53, dtype=np.int32).reshape(9, 53), first + step * np.arange(70)
        inside = int(np.count_nonzero((indices >= 0) & (indices < 53)))
        assert outcome(module.along, x, first, step, inside) == x[1, indices[:inside]].sum()
        for count in range(inside + 1, inside + 10, 2):
            assert outcome(module.along, x, first, step, count) == f"x(1, {indices[inside]})"

    def test_a_tensors_index_that_wraps_is_not_taken_to_go_on(self, module):
        x = np.ones(64, np.int32)
        assert outcome(module.around, x, 0xFFFFFFF0, 16) == 16
        assert outcome(module.around, x, 0xFFFFFFF0, 17) == f"x({-0xFFFFFFF0})"

    def test_an_index_that_wraps_is_not_taken_to_go_on(self, module):
        x = np.ones(64, np.int8)
        assert outcome(module.wrap, x, 0xFFFFFFF0, 1, 16) == 16
        assert outcome(module.wrap, x, 0xFFFFFFF0, 1, 17) == f"x[{-0xFFFFFFF0}]"

    def test_a_loop_with_no_count_ends_at_its_arrays_end(self, module):
        x = np.arange(1100, dtype=np.int32)
        assert (outcome(module.search, x, 1099), outcome(module.search, x, -1)) == (1099, "x[1100]")

    def test_the_first_bad_one_of_several_neighbors_is_named(self, module):
        outcomes = [outcome(module.neighbors, np.arange(5, dtype=np.int32), i) for i in (0, 1, 2, 3)]
        assert outcomes == ["x[-1]", 4, 7, "x[5]"]
