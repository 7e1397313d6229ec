"""Softmax and layer norm: how a row is shared among lanes, warps and blocks."""

import math
from typing import Any

import numpy as np

from nbgpu.errors import ArgumentError, entry_point
from nbgpu.kernels.operand import DOUBLE, FLOAT, REALS, Operand, require_floats
from nbgpu.kernels.plans import Plan, Target, instance, one_launch, plan_of, power_of_two, template
from nbgpu.kernels.staging import after_copies, contiguous
from nbgpu.runtime.buffer import DeviceBuffer
from nbgpu.sizes import WARP_SIZE, ceil_div
from nbgpu.wording import describe

THREADS, MOST_THREADS = 256, 1024
SHORTEST_RAGGED = 160  # Below this, narrower loads cost less than the elements at the ends.
SUMMARIES = {"softmax": ("Softmax", 2), "layer_norm": ("LayerNorm", 5)}  # The C++ type, and how many numbers it holds.


@entry_point
def softmax(x: Any) -> Any:
    """Returns `exp(x)`, scaled so that it sums to one along the last axis."""
    return plan_of(_plan, (x,), ("softmax", 0.0))(x)


@entry_point
def layer_norm(x: Any, *, epsilon: float = 1e-5) -> Any:
    """Returns `(x - mean) / sqrt(variance + epsilon)` along the last axis."""
    if not isinstance(epsilon, REALS) or not epsilon >= 0:
        raise ArgumentError(f"epsilon must be a number that is not negative, but got {describe(epsilon)}")
    return plan_of(_plan, (x,), ("layer_norm", float(epsilon)))(x)


def _plan(target: Target, name: str, epsilon: float, x: Operand) -> Plan:
    require_floats(name, x.dtype)
    if not x.shape:
        raise ArgumentError(f"{name} works along the last axis, but got a single number")
    if not x.size:
        new = target.allocator(x.shape, x.dtype)
        return lambda _: new()
    x = contiguous(x)
    return after_copies(target, [x], _bind(target, name, epsilon, x, *_choose(target, name, x)))


def _choose(target: Target, name: str, x: Operand) -> tuple[int, int, int]:
    columns, element_bytes = x.shape[-1], x.dtype.itemsize
    width = x.width() if columns >= SHORTEST_RAGGED else x.width(columns)
    # A thread holds up to 128 bytes. Softmax keeps its powers too, unless they are cheap to make again.
    most = min(
        {2: 32 if name == "softmax" else 64, 4: 32, 8: 8 if name == "softmax" else 16}[element_bytes], 16 * width
    )
    # Fewer will do where a short row should still coalesce over several lanes, or a small array still fill the GPU.
    # Every store that covers only part of a sector costs a whole one, so a lane with narrow vectors takes only a few.
    few = min(8, width * (4 if element_bytes == 2 else 2))
    wanted = min(columns, max(columns // 8, few), ceil_div(x.size, target.info.sm_count * THREADS))
    items = min(power_of_two(max(wanted, width, ceil_div(columns, MOST_THREADS))), most)
    chunks = ceil_div(columns, items * MOST_THREADS)
    if chunks > target.most_cluster:
        chunks = ceil_div(columns, items * THREADS)
    elif chunks > 1:  # Smaller blocks take turns on an SM, so that one loads while another waits for its cluster.
        chunks = min(2 * chunks, target.most_cluster)
    return width, items // width, chunks


def _bind(target: Target, name: str, epsilon: float, x: Operand, width: int, loads: int, chunks: int) -> Plan:
    """Each thread holds `loads` vectors of `width` elements, and each row is cut into about `chunks` chunks."""
    rows, columns = math.prod(x.shape[:-1]), x.shape[-1]
    length = min(ceil_div(columns, chunks * width) * width, columns)
    chunks, is_ragged = ceil_div(columns, length), columns % width > 0
    # Each end of a ragged chunk may leave almost a vector of elements, and each of those needs a thread.
    team = max(ceil_div(length // width, loads), 2 * width * is_ragged)
    lanes = power_of_two(team) if team <= WARP_SIZE and chunks == 1 else 0
    blocks, threads = (
        (ceil_div(rows * lanes, THREADS), THREADS) if lanes else (rows * chunks, ceil_div(team, WARP_SIZE) * WARP_SIZE)
    )
    kind, fields = SUMMARIES[name]
    types = template(kind, x.dtype), template("Chunk", x.dtype, width, loads, lanes, is_ragged)
    new, constants = target.allocator(x.shape, x.dtype), (epsilon, (rows, columns, chunks, length))
    if chunks <= target.most_cluster:
        kernel = instance("rows.cu", "normalize", *types, chunks > 1)
        return one_launch(new, target.launcher(kernel, blocks, threads, *constants, cluster=chunks))

    new_summaries = target.allocator((blocks, fields), DOUBLE if x.dtype == np.float64 else FLOAT)
    summarize = target.launcher(instance("rows.cu", "summarize", *types), blocks, threads, *constants)
    merge = target.launcher(instance("rows.cu", "merge", types[0]), rows, min(chunks, MOST_THREADS), chunks)
    apply = target.launcher(instance("rows.cu", "apply", *types), blocks, threads, *constants)

    def run(values: Any) -> DeviceBuffer:
        summarize(values, summaries := new_summaries())
        merge(summaries)
        apply(values, out := new(), summaries)
        return out

    return run
