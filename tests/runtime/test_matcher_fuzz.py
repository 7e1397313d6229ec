"""A repeated call packs what a first one would, or is refused in the same words, whatever was called before it."""

import enum
import os
import random

import ml_dtypes
import numpy as np
import pytest

import nbgpu
from nbgpu.backend import ImmediatePlan

SOURCE = """#include <cuda_fp16.h>
#include <cuda_bf16.h>
#include <cuda/std/span>
enum Mode { off, on };
struct Inner { short pair[2]; const float* data; };
struct Outer { char letter; Inner inner; double scale; };
__global__ void integers(bool a, char b, unsigned short c, int d, Mode e, long long f, size_t g, __int128 h) {}
__global__ void reals(__half a, __nv_bfloat16 b, float c, double d, float2 e) {}
__global__ void arrays(const float* a, float4* b, const void* c, Outer d) {}
__global__ void views(gpu::Tensor<const float, 2> a, cuda::std::span<float> b) {}
__global__ void overloaded(int a, const float* b) {}
__global__ void overloaded(long long a, const float* b) {}
__global__ void overloaded(double a, const void* b) {}
__global__ void overloaded(unsigned char a, const float* b) {}
"""
Mode = enum.IntEnum("Mode", "off on", start=0)
EDGES = [sign * 2**bits + step for bits in (7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1) for step in (0, -1)]
NUMBERS = [*EDGES, 0, -1, 10**400, 0.5, -0.0, -1.0, 7e4, 4e38, np.inf, np.nan, True, Mode.on, "a", None, 1j]
NUMBERS += [np.int8(-1), np.uint64(2**63), np.float16(3), np.float32(-1), np.float64(1e39), np.bool_(1), np.array(2)]
NUMBERS += [ml_dtypes.bfloat16(2), np.longdouble(1), np.array([1]), np.timedelta64(1)]
DIMS = [0, 2, 1024, 1025, 2**31, 2.0, 2.5, np.int32(3), (2, 2), (40, 40), [1, 2, 65], (1, 2**16), (), np.array([2, 3])]


@pytest.fixture(scope="module")
def module():
    return nbgpu.compile(SOURCE)


def choices(device):
    """For each kernel, each parameter's good value and its others."""
    flat, square = (device.to_device(np.zeros(shape, np.float32)) for shape in (16, (4, 4)))
    arrays = [None, flat[1:], flat[:6], flat[:0], square, square[1:], device.to_device([1]), nbgpu.pointer(flat, 4), 5]
    inners = [((number, 1), flat) for number in NUMBERS] + [{"data": array, "pair": [1, 2]} for array in arrays]
    outers = [("a", inner, 1.0) for inner in inners] + [[97, ((1, 2), flat), 2], ("a", ((1, 2, 3), flat), 1.0), ("a",)]
    number, array = (1, NUMBERS), (flat, arrays)
    return {
        "integers": [number] * 8,
        "reals": [*[(1.5, NUMBERS)] * 4, ((1, 2), [1j, (1, 2, 3), [0.5, 1e39], np.ones(2), bytes(8), bytes(7)])],
        "arrays": [array, array, array, (("a", ((1, 2), flat), 1.0), outers)],
        "views": [(square, arrays), array],
        "overloaded": [number, array],
    }


@pytest.mark.parametrize("name", ["integers", "reals", "arrays", "views", "overloaded"])
def test_it_agrees_with_the_general_path(simulator, module, monkeypatch, name):
    launches = []
    monkeypatch.setattr(ImmediatePlan, "launch", lambda plan: launches.append(plan.read(plan.record)))
    kernel, parameters, rng = module[name], choices(simulator)[name], random.Random(0)
    parameters += [(1, DIMS), (1, DIMS), (0, [None, 8, -1, 1 << 20, 4.0, np.int64(4)])]

    def general(*args, **named):
        kernel.prepare(simulator.backend, args, named, "auto").run()

    def outcome(launch, args, named):
        try:
            launch(*args, **named)
        except nbgpu.Error as error:
            return str(error)
        return launches.pop()

    for _ in range(400 * int(os.environ.get("NBGPU_FUZZ_SEEDS", "1"))):
        is_odd = [rng.random() < 1.5 / len(parameters) for _ in parameters]
        *args, grid, block, shared = (rng.choice(odd) if it else good for it, (good, odd) in zip(is_odd, parameters))
        named = {"grid_dim": grid, "block_dim": block, "shared_mem_bytes": shared}
        expected = outcome(general, args, named)
        assert [outcome(kernel, args, named) for _ in range(2)] == [expected] * 2, (args, named)
