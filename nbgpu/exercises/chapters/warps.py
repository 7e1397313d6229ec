"""Lanes trade registers."""

import re

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.exercises.catalog import exercise
from nbgpu.exercises.trial import Trial, blocks_for
from nbgpu.sizes import WARP_SIZE


def by_warp(values: Array, neutral: float) -> Array:
    """Returns a row for each warp, with the last one filled up."""
    return np.pad(values, (0, -values.size % WARP_SIZE), constant_values=neutral).reshape(-1, WARP_SIZE)


def launch_warps(trial: Trial, values: Array, name: str, expected: Array) -> None:
    output = trial.output(name, expected.shape, expected.dtype)
    trial.launch(trial.input("input", values), output, values.size, grid_dim=blocks_for(values.size, 64), block_dim=64)
    trial.expect(output, expected)


@exercise(
    hint="""It is the butterfly sum with fmaxf in place of +. But 0 is not neutral for a maximum: what must a spare lane
    hold so that it never wins?""",
    solution="""
    __global__ void butterfly_max(const float* input, float* output, int count) {
      int index = blockIdx.x * blockDim.x + threadIdx.x;
      float value = index < count ? input[index] : -INFINITY;  // Spare lanes take part, and never win.
      for (int distance = gpu::warp_size / 2; distance > 0; distance /= 2) {
        value = fmaxf(value, gpu::warp::shuffle_xor(value, distance));
      }
      if (index < count) output[index] = value;
    }
    """,
    slow="""
    __global__ void butterfly_max(const float* input, float* output, int count) {
      int index = blockIdx.x * blockDim.x + threadIdx.x;
      float value = gpu::warp::max(index < count ? input[index] : -INFINITY);
      if (index < count) output[index] = value;
    }
    """,
)
def butterfly_max(trial: Trial, count: int) -> None:
    values = trial.numbers(count, low=-999, high=0)
    launch_warps(trial, values, "output", by_warp(values, -np.inf).max(axis=1).repeat(WARP_SIZE)[:count])
    trial.require(re.search("shuffle_xor|shfl_xor", trial.kernel.source), "the task is to use shuffle_xor yourself")


@exercise(
    hint="""The vote has a bit for each lane with a negative value. __ffs(mask) gives the position of the lowest bit
    that is set, counting from 1, or 0 if there is none. All 32 lanes must vote.""",
    solution="""
    __global__ void first_negative(const float* input, int* lanes, int count) {
      int index = blockIdx.x * blockDim.x + threadIdx.x;
      unsigned negatives = gpu::warp::vote(index < count && input[index] < 0);  // A spare lane votes no.
      if (gpu::lane_id() == 0 && index < count) {
        lanes[index / gpu::warp_size] = __ffs(negatives) - 1;  // With no bit set, that is -1.
      }
    }
    """,
)
def first_negative(trial: Trial, count: int) -> None:
    values = trial.numbers(count, low=-2, high=30)
    is_negative = by_warp(values, 0) < 0
    launch_warps(trial, values, "lanes", np.where(is_negative.any(1), is_negative.argmax(1), -1).astype(np.int32))


@exercise(
    hint="""gpu::warp::sum adds in the type that you give it. Widen each value before the sum, not after.""",
    solution="""
    __global__ void wide_sum(const int* input, long long* totals, int count) {
      int index = blockIdx.x * blockDim.x + threadIdx.x;
      long long value = index < count ? input[index] : 0;
      long long total = gpu::warp::sum(value);  // A shuffle moves 32 bits, so each step takes two.
      if (gpu::lane_id() == 0 && index < count) totals[index / gpu::warp_size] = total;
    }
    """,
)
def wide_sum(trial: Trial, count: int) -> None:
    values = trial.numbers(count, np.int32, -(2**30), 2**31)
    launch_warps(trial, values, "totals", by_warp(values, 0).sum(axis=1, dtype=np.int64))
