"""Attention: its checks, and the choice of its kernel and tiles."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nbgpu.errors import ArgumentError, entry_point
from nbgpu.kernels.operand import BFLOAT, FLOAT, HALF, REALS, Operand
from nbgpu.kernels.plans import (
    BARRIER_BYTES,
    GROUP_ROWS,
    WARP_ROWS,
    Launch,
    Plan,
    Target,
    instance,
    plan_of,
    tensor_map,
)
from nbgpu.kernels.staging import after_copies, with_aligned_rows, zeros
from nbgpu.runtime.buffer import DeviceBuffer
from nbgpu.sizes import WARP_SIZE, WARPGROUP_SIZE, ceil_div
from nbgpu.wording import describe

WIDTHS = (64, 128)
MOST_ROWS = 2**31 - 1024  # The kernels count a tile past the edge in an `int`.
LOG2_E, LEAST_SCALE = math.log2(math.e), 2.0**-126  # A scale of zero would turn a masked score into NaN.
PANEL, ELEMENT_BYTES = 64, 2
MERGE_WARPS, MERGE_LOADS = 4, 8
MOST_SLICES = 32 * MERGE_LOADS
FEW_STEPS = 6
SHARE_OF_L2 = 4
# Microseconds on a Hopper. First for 128 keys, by the width, a tile's groups of queries, and the blocks on an SM.
STEP_US = {
    64: {(1, 1): 0.78, (2, 1): 1.17, (3, 1): 1.56, (1, 3): 1.75},
    128: {(1, 1): 1.0, (2, 1): 1.42},
}
# To start and end a tile, and a slice; to launch the merge of slices; and to read a million bytes.
TILE_US, SLICE_US, MERGE_US, MEMORY_US = 0.5, 2.0, 1.5, 0.24


class Tiles(NamedTuple):
    groups: int  # Of 64 queries.
    keys: int
    slices: int
    blocks_per_sm: int = 1


class Problem(NamedTuple):
    """As in attention.cuh."""

    batches: int
    heads: int
    queries: int
    keys: int
    group: int
    slices: int
    band: int

    def tiles(self, rows: int) -> int:
        return int(self.batches * self.heads * self.slices * ceil_div(self.queries, rows))


@entry_point
def attention(q: Any, k: Any, v: Any, *, causal: bool = False, scale: float | None = None) -> Any:
    """Returns `softmax(scale * q @ k.mT) @ v`, without ever storing the scores.

    Shapes are (batch, heads, tokens, width), as in PyTorch. `k` and `v` may have other tokens than `q`, and fewer
    heads, each of which then serves that many neighbouring heads of `q`. With `causal`, query i sees keys 0 to i.
    `scale` is `1 / sqrt(width)` by default.
    """
    if not isinstance(causal, (bool, np.bool_)):
        raise ArgumentError(f"causal must be True or False, but got {describe(causal)}")
    if scale is not None and not (isinstance(scale, REALS) and 0 <= scale < 1e38):
        raise ArgumentError(f"scale must be None or a number from 0 to 1e38, but got {describe(scale)}")
    return plan_of(_plan, (q, k, v), (bool(causal),))(q, k, v, scale)


def _plan(target: Target, causal: bool, q: Operand, k: Operand, v: Operand) -> Plan:
    _check(target, q, k, v)
    if not (q.size and k.size):
        new = zeros(target, q.shape, q.dtype)  # With no keys, as in PyTorch.
        return lambda *_: new()
    shape = q.shape
    q, k, v = (with_aligned_rows(x.broadcast(x.shape)) for x in (q, k, v))
    q = q if causal else _join_heads(q, k.shape[1])
    return after_copies(target, [q, k, v], _bind(target, causal, q, k, v, shape, _choose(target, causal, q, k)))


def _check(target: Target, q: Operand, k: Operand, v: Operand) -> None:
    if q.dtype not in (HALF, BFLOAT) or not q.dtype == k.dtype == v.dtype:
        raise ArgumentError(
            f"attention needs three arrays of float16 or of bfloat16, but got {q.dtype}, {k.dtype} and {v.dtype}\n"
            "  Convert them first, as with .astype(np.float16)."
        )
    got = f"but got {q.shape}, {k.shape} and {v.shape}"
    if len(q.shape) != 4 or len(k.shape) != 4 or k.shape != v.shape or q.shape[::3] != k.shape[::3]:
        raise ArgumentError(
            f"attention needs q of (batch, heads, queries, width) and k, v of (batch, key heads, keys, width), {got}"
        )
    if q.shape[3] not in WIDTHS:
        raise ArgumentError(f"attention takes a width of 64 or 128, {got}\n  Pad it with zeros, and give `scale`.")
    if q.shape[1] and (not k.shape[1] or q.shape[1] % k.shape[1]):
        raise ArgumentError(f"attention needs the heads of q to be a multiple of those of k and v, {got}")
    if max(math.prod(q.shape[:3]), k.shape[2]) > MOST_ROWS:
        raise ArgumentError(f"attention takes up to {MOST_ROWS:,} queries in all, and as many keys in a head, {got}")
    target.require_tensor_cores("attention", q.dtype)


def _join_heads(q: Operand, key_heads: int) -> Operand:
    """Where it can, makes one head of those that share their keys, so that one tile of queries serves them all."""
    (batches, heads, queries, width), (batch_stride, head_stride, stride, _) = q.shape, q.strides
    group, stride = heads // key_heads, stride if queries > 1 else head_stride
    if head_stride != queries * stride:
        return q
    return q.view((batches, key_heads, group * queries, width), (batch_stride, group * head_stride, stride, 1))


def _choose(target: Target, causal: bool, q: Operand, k: Operand) -> Tiles:
    (batches, heads, queries, width), keys, sm_count = q.shape, k.shape[2], target.info.sm_count
    is_hopper, keys = target.info.compute[0] == 9, min(keys, queries) if causal else keys
    steps = ceil_div(keys, 128)

    def tile_keys(groups: int, blocks_per_sm: int) -> int:
        """Smaller steps pay where they save half of one of a few, or leave room for more stages or blocks."""
        saves_work = steps <= FEW_STEPS and ceil_div(keys, 64) < 2 * steps
        needs_room = blocks_per_sm > 1 or (groups, width, causal) == (1, 128, False)
        return 64 if not is_hopper or saves_work or needs_room else 128

    def estimate_us(tiles: Tiles) -> float:
        across, step_us = (
            ceil_div(queries, tiles.groups * GROUP_ROWS),
            STEP_US[width][tiles.groups, tiles.blocks_per_sm],
        )
        count, wave = batches * heads * across * tiles.slices, tiles.blocks_per_sm * sm_count
        if causal:  # Tiles are half as long on average, and the mask wastes more of a taller one.
            average_us = (steps / 2 + tiles.groups / 2) * step_us + TILE_US
            return float(max(count / wave * average_us, steps * step_us))
        memory_us = MEMORY_US * 2 * 128 * width * ELEMENT_BYTES / 1e6 / across

        def wave_us(blocks: int) -> float:
            """An SM that is short of blocks is quicker with each, though not in proportion."""
            fullness = ceil_div(blocks, sm_count) / tiles.blocks_per_sm
            steps_us = ceil_div(steps, tiles.slices) * math.hypot(step_us * math.sqrt(fullness), blocks * memory_us)
            return steps_us + (SLICE_US if tiles.slices > 1 else TILE_US) if blocks else 0

        parts_us = MERGE_US + MEMORY_US * tiles.slices * q.size * 8 / 1e6 if tiles.slices > 1 else 0
        return count // wave * wave_us(wave) + wave_us(count % wave) + parts_us

    def candidates() -> Iterator[Tiles]:
        for groups, blocks_per_sm in STEP_US[width] if is_hopper and not causal else [(1, 1), (2, 1)]:
            count = batches * heads * ceil_div(queries, groups * GROUP_ROWS)
            for waves in range(1 if causal else 5):
                slices = min(waves * blocks_per_sm * sm_count // count, steps // 2, MOST_SLICES)
                yield Tiles(groups, tile_keys(groups, blocks_per_sm), max(slices, 1), blocks_per_sm)

    return min(candidates(), key=estimate_us)


def _bind(
    target: Target, causal: bool, q: Operand, k: Operand, v: Operand, shape: tuple[int, ...], tiles: Tiles
) -> Plan:
    (batches, heads, queries, width), (_, key_heads, keys, _), slices = q.shape, k.shape, tiles.slices
    group, rows = heads // key_heads, batches * heads * queries
    # Without a mask all tiles cost the same, so they need only go head by head.
    band = group * max(target.info.l2_bytes // SHARE_OF_L2 // (2 * keys * width * ELEMENT_BYTES), 1) if causal else 1
    problem = Problem(batches, heads, queries, keys, group, slices, min(band, batches * heads))
    launch = (_on_hopper if target.info.compute[0] == 9 else _with_mma)(target, causal, q, k, v, problem, tiles)
    if slices > 1:
        new_parts, attend = target.allocator((rows, slices, width + 4), FLOAT), launch
        is_shared = slices > MERGE_LOADS
        kernel = instance("attention_merge.cu", "attention_merge", q.dtype, width, MERGE_LOADS, is_shared)
        blocks, warps = (
            (rows, ceil_div(slices, MERGE_LOADS)) if is_shared else (ceil_div(rows, MERGE_WARPS), MERGE_WARPS)
        )
        merge = target.launcher(kernel, blocks, warps * WARP_SIZE, rows, slices)

        def launch(q: Any, k: Any, v: Any, out: DeviceBuffer, factor: float) -> None:
            attend(q, k, v, parts := new_parts(), factor)
            merge(parts, out, factor)

    new, usual_factor = target.allocator(shape, q.dtype), LOG2_E / math.sqrt(width)

    def run(q: Any, k: Any, v: Any, scale: float | None) -> DeviceBuffer:
        launch(q, k, v, out := new(), usual_factor if scale is None else max(LOG2_E * float(scale), LEAST_SCALE))
        return out

    return run


def _on_hopper(
    target: Target, causal: bool, q: Operand, k: Operand, v: Operand, problem: Problem, tiles: Tiles
) -> Launch:
    width, rows, most_blocks = q.shape[3], tiles.groups * GROUP_ROWS, tiles.blocks_per_sm * target.info.sm_count
    stages = 3 if tiles.blocks_per_sm > 1 else 2 if tiles.keys * width > 128 * 64 else 4
    arguments = q.dtype, width, causal, tiles.slices > 1, tiles.groups, tiles.keys, stages, tiles.blocks_per_sm
    maps = {0: tensor_map(q, rows, PANEL), 1: tensor_map(k, tiles.keys, PANEL), 2: tensor_map(v, tiles.keys, PANEL)}
    maps |= {3: tensor_map(Operand.dense(q.shape, q.dtype), WARP_ROWS, PANEL)} if tiles.slices == 1 else {}
    shared_bytes = (2 * (rows + stages * tiles.keys) * width + rows * PANEL) * ELEMENT_BYTES + BARRIER_BYTES
    # Under a causal mask tiles differ in cost, so blocks take them from a counter.
    is_uneven = causal and problem.tiles(rows) > most_blocks and problem.queries > rows
    launch = target.launcher(
        instance("attention_hopper.cu", "attention_hopper", *arguments),
        min(problem.tiles(rows), most_blocks),
        tiles.groups * WARPGROUP_SIZE + (WARPGROUP_SIZE if tiles.groups > 1 else WARP_SIZE),
        *([problem] if is_uneven else [None, problem]),
        maps=maps,
        shared_bytes=shared_bytes,
    )
    if not is_uneven:
        return launch
    new_counter = zeros(target, (1,), np.dtype(np.uint32))
    return lambda *arguments: launch(*arguments, new_counter())


def _with_mma(
    target: Target, causal: bool, q: Operand, k: Operand, v: Operand, problem: Problem, tiles: Tiles
) -> Launch:
    width, rows, out_type = q.shape[3], tiles.groups * GROUP_ROWS, FLOAT if tiles.slices > 1 else q.dtype
    kernel = instance("attention_mma.cu", "attention_mma", q.dtype, out_type, width, causal, tiles.groups, tiles.keys)
    strides, shared_bytes = (x.strides[:3] for x in (q, k, v)), (rows + 2 * tiles.keys) * width * ELEMENT_BYTES
    return target.launcher(kernel, problem.tiles(rows), WARPGROUP_SIZE, problem, *strides, shared_bytes=shared_bytes)
