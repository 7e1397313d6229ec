"""Checks a launch's shape against the device and the kernel."""

import bisect
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbgpu.backend import LaunchShape, resident_blocks
from nbgpu.compiler.build import Entry
from nbgpu.errors import ArgumentError, LaunchError
from nbgpu.faults import Dim
from nbgpu.info import Info
from nbgpu.runtime.scalars import Mismatch, to_integer

ANY_SIZE = range(-(2**127), 2**127)


def dimensions(kernel: str, keyword: str, value: Any) -> Dim:
    if value is None:
        raise ArgumentError(
            f"{kernel}: the launch needs {keyword}\n  Call it as {kernel}(..., grid_dim=blocks, "
            "block_dim=threads_per_block)."
        )
    sizes = value if has_axes(value) else [value]
    if not 1 <= len(sizes) <= 3:
        raise ArgumentError(f"{kernel}: {keyword} takes one to three numbers, but got {len(sizes)}")
    x, y, z = ([size if type(size) is int else _whole(kernel, keyword, size) for size in sizes] + [1, 1])[:3]
    return x, y, z


def has_axes(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def launch_shape(entry: Entry, info: Info, options: Mapping[str, Any]) -> LaunchShape:
    declared, given = entry.function.directives.get("reqnctapercluster"), options.get("cluster_dim")
    cluster_dim = declared if given is None else given
    shape = LaunchShape(
        dimensions(entry.name, "grid_dim", options.get("grid_dim")),
        dimensions(entry.name, "block_dim", options.get("block_dim")),
        _shared_bytes(entry, options.get("shared_mem_bytes")),
        None if cluster_dim is None else dimensions(entry.name, "cluster_dim", cluster_dim),
        bool(options.get("cooperative")),
        bool(options.get("dependent")),
    )
    return _checked(shape, entry, info)


class DimLimits(NamedTuple):
    """What a grid or a block may be."""

    axes: Sequence[range]
    most: int  # Of their product.


class ShapeLimits(NamedTuple):
    """Within these, a checked launch's shape may change with no further check."""

    grid_dim: DimLimits
    block_dim: DimLimits
    shared_mem_bytes: range


def shape_limits(entry: Entry, info: Info, shape: LaunchShape) -> ShapeLimits:
    grid = [range(each, most + 1, each) for each, most in zip(shape.cluster_dim or (1, 1, 1), info.max_grid_dim)]
    same_block = DimLimits([range(size, size + 1) for size in shape.block_dim], math.prod(shape.block_dim))
    if shape.cooperative:
        same_bytes = range(shape.shared_mem_bytes, shape.shared_mem_bytes + 1)
        return ShapeLimits(DimLimits(grid, resident_blocks(shape, entry.resources, info)), same_block, same_bytes)
    any_block = DimLimits([range(1, most + 1) for most in info.max_block_dim], _most_threads(entry, info))
    return ShapeLimits(
        DimLimits(grid, math.prod(info.max_grid_dim)),
        same_block if "reqntid" in entry.function.directives else any_block,
        range(info.max_shared_bytes_per_block - entry.resources.shared_bytes + 1),
    )


@functools.lru_cache(maxsize=256)
def _most_threads(entry: Entry, info: Info) -> int:
    def is_refused(threads: int) -> bool:
        return bool(_beyond_kernel(LaunchShape((1, 1, 1), (threads, 1, 1)), entry, info))

    return bisect.bisect(range(1, info.max_thread_block_size + 1), False, key=is_refused)


def _shared_bytes(entry: Entry, value: Any) -> int:
    return 0 if value is None else _whole(entry.name, "shared_mem_bytes", value)


def _checked(shape: LaunchShape, entry: Entry, info: Info) -> LaunchShape:
    declared = entry.function.directives.get("reqnctapercluster")
    if (
        problem := _beyond_device(shape, info)
        or _beyond_kernel(shape, entry, info)
        or _bad_cluster(shape, declared, info)
    ):
        raise LaunchError(f"{entry.name}: {problem}")
    return shape


def _whole(kernel: str, keyword: str, value: Any) -> int:
    try:
        return to_integer(value, ANY_SIZE)
    except Mismatch as mismatch:
        problem, _, cure = str(mismatch).partition("\n")
        if cure and keyword == "grid_dim":  # The usual cure, `//`, would leave the last elements with no thread.
            cure = "  Round it up, with math.ceil."
        raise ArgumentError(f"{kernel}: {keyword} {problem}\n{cure}".rstrip()) from None


def _beyond_device(shape: LaunchShape, info: Info) -> str | None:
    threads = math.prod(shape.block_dim)
    if threads > info.max_thread_block_size:
        return (
            f"block_dim={shape.block_dim} has {threads} threads, but a block holds at most "
            f"{info.max_thread_block_size}\n"
            "  Use more blocks of fewer threads."
        )
    for keyword, sizes, limits in (
        ("grid_dim", shape.grid_dim, info.max_grid_dim),
        ("block_dim", shape.block_dim, info.max_block_dim),
    ):
        for axis, size, limit in zip("xyz", sizes, limits):
            if not 1 <= size <= limit:
                return f"{keyword}={sizes}, but its {axis} must be from 1 to {limit}"
    return None


def _beyond_kernel(shape: LaunchShape, entry: Entry, info: Info) -> str | None:
    threads = math.prod(shape.block_dim)
    registers, static_bytes, *_ = entry.resources
    directives = entry.function.directives
    if threads > (bound := math.prod(directives.get("maxntid") or [threads])):
        return f"block_dim={shape.block_dim} has {threads} threads, but its __launch_bounds__ allow {bound}"
    if (required := directives.get("reqntid")) and (*required, 1, 1)[:3] != shape.block_dim:
        return f"block_dim={shape.block_dim}, but it was compiled for exactly {(*required, 1, 1)[:3]}"
    if registers and threads > (most := info.warps_that_fit(registers) * info.warp_size):
        return (
            f"it uses {registers} registers per thread, so a block holds at most {most} threads, not {threads}\n"
            f"  Use smaller blocks, or declare it with __launch_bounds__({threads})."
        )
    if not 0 <= shape.shared_mem_bytes <= info.max_shared_bytes_per_block - static_bytes:
        besides = f", of which the kernel's own arrays take {static_bytes}" if static_bytes else ""
        return (
            f"shared_mem_bytes={shape.shared_mem_bytes}, but on the {info.name} a block has "
            f"0 to {info.max_shared_bytes_per_block} bytes of shared memory{besides}"
        )
    if shape.cooperative and math.prod(shape.grid_dim) > (resident := resident_blocks(shape, entry.resources, info)):
        return (
            f"a cooperative launch needs all its blocks to run at once, and the {info.name} holds {resident} "
            f"of these, not {math.prod(shape.grid_dim)}\n  Use fewer blocks, with a grid-stride loop."
        )
    return None


def _bad_cluster(shape: LaunchShape, declared: tuple[int, ...] | None, info: Info) -> str | None:
    cluster_dim = shape.cluster_dim
    if cluster_dim is None:
        return None
    if declared and (*declared, 1, 1)[:3] != cluster_dim:
        return f"cluster_dim={cluster_dim}, but it was compiled for {(*declared, 1, 1)[:3]}"
    if info.max_cluster_size == 1:
        return f"clusters need sm_90 or later, and the {info.name} is {info.arch_name}"
    if min(cluster_dim) < 1 or math.prod(cluster_dim) > info.max_cluster_size:
        return f"cluster_dim={cluster_dim}, but on the {info.name} a cluster holds 1 to {info.max_cluster_size} blocks"
    if any(blocks % each for blocks, each in zip(shape.grid_dim, cluster_dim)):
        return f"grid_dim={shape.grid_dim} counts blocks, and must be a multiple of cluster_dim={cluster_dim}"
    return None
