"""The recorded launches. Each function here gives one kernel's arguments, grid and block, for a row of parameters."""

import functools
import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn

import nbgpu

HERE = Path(__file__).parent
K, M = 1 << 10, 1 << 20


class Launch(NamedTuple):
    family: str
    kernel: str
    parameters: tuple
    make: Callable

    @property
    def name(self):
        return f"{self.kernel}{list(self.parameters)}"

    def bound(self):
        """Returns a `functools.partial`. `make` may add a template's argument, shared bytes and other options."""
        args, grid, block, *more = self.make(*self.parameters)
        kernel = module(self.family)[self.kernel]
        options = {"shared_mem_bytes": more[1], **dict(*more[2:])} if len(more) > 1 else {}
        kernel = kernel[more[0]] if kernel.is_template else kernel
        return functools.partial(kernel, *args, grid_dim=grid, block_dim=block, **options)


LAUNCHES: list[Launch] = []


@functools.cache
def module(family):
    return nbgpu.compile(HERE / f"{family}.cu")


def launches(family, kernel, make, *rows):
    LAUNCHES.extend(Launch(family, kernel, row, make) for row in rows)


@functools.cache
def _pattern():
    return np.random.default_rng(0).random(M + 7, np.float32)


def floats(count, dtype=np.float32):
    """A pattern that repeats is much quicker to make than as many random numbers."""
    return np.resize(_pattern()[:count].astype(dtype), count)


def halves(count):
    return floats(count, np.float16)


def doubles(count):
    return floats(count, np.float64)


def integers(count, limit):
    return np.random.default_rng(1).integers(limit, size=count, dtype=np.int32)


def zeros(count, dtype=np.float32):
    return np.zeros(count, dtype)


def cover(n, block):
    return tuple(blocks(n, side) for side in block)


def blocks(n, block):
    return -(-n // block)


def graph(nodes, degree):
    """Returns where each node's edges start, and their targets. A few nodes have many times the mean."""
    starts = np.append(0, np.random.default_rng(2).geometric(1 / degree, nodes).cumsum()).astype(np.int32)
    return starts, integers(starts[-1], nodes)


def sorted_graph(nodes, degree):
    starts, targets = graph(nodes, degree)
    owners = np.repeat(np.arange(nodes), np.diff(starts))
    return starts, (np.sort(owners * nodes + targets) % nodes).astype(np.int32)


def chain(nodes, stride):
    """Returns each node's successor, which is -1 for the last ones."""
    following = np.arange(stride, nodes + stride, dtype=np.int32)
    return np.where(following < nodes, following, -1).astype(np.int32)


def small_bytes(count, limit):
    return (floats(count) * limit).astype(np.uint8)


def product(n, depth, make=halves):
    return make(n * depth), make(n * depth), zeros(n * n), n, depth


def mapped(n, depth, right_rows):
    a, b, *rest = product(n, depth)
    boxes = ((a, 64), (b, right_rows))
    return *(nbgpu.TensorMap(x.reshape(n, depth), (rows, 64), swizzle=128) for x, rows in boxes), *rest


def square(n):
    return floats(n * n), zeros(n * n), n


def matrices(n):
    return floats(n * n), *square(n)


# fmt: off
memory = functools.partial(launches, "memory")
memory("saxpy", lambda n, block: ((floats(n), zeros(n), n), n // block, block),
       (M, 256), (16 * M, 32), (16 * M, 256), (32 * M, 1024))
memory("add_vectors", lambda n, grid, block: ((floats(n), floats(n), zeros(n), n // 4), grid, block),
       (2 * M, 528, 256), (16 * M, 132, 128), (16 * M, 4096, 256))
memory("fill", lambda n, grid, block: ((zeros(n), n), grid, block),
       (4 * M, 1024, 256), (64 * M, 8192, 512), (16 * M, 32, 256))
memory("copy_strided", lambda n, stride: ((zeros(n * stride), zeros(n), stride), n // 256, 256),
       (4 * M, 1), (4 * M, 2), (4 * M, 8), (2 * M, 32))
memory("gather", lambda n, table: ((zeros(table), integers(n, table), zeros(n)), n // 256, 256),
       (4 * M, 4 * K), (4 * M, M), (4 * M, 64 * M))
memory("scatter", lambda n, table, block: ((floats(n), integers(n, table), zeros(table)), n // block, block),
       (M, M, 128), (4 * M, 4 * M, 256), (2 * M, 32 * M, 256))
memory("transpose_naive", lambda n, *block: (square(n), cover(n, block), block),
       (1024, 32, 8), (4096, 32, 8), (4096, 8, 32), (4096, 256, 1))
memory("transpose_tiled", lambda n, rows, padding: (square(n), (n // 32, n // 32), (32, rows), padding),
       (4096, 8, 0), (4096, 8, 1), (4096, 32, 1), (2048, 4, 1))
memory("stencil_2d", lambda n, *block: (square(n), cover(n, block), block),
       (1024, 16, 16), (4096, 32, 8), (4096, 4, 64), (4096, 8, 8))
memory("stencil_3d", lambda n, *block: ((floats(n**3), zeros(n**3), n), cover(n, block), block),
       (128, 32, 4, 2), (256, 8, 8, 8), (256, 128, 1, 1))
memory("sum_tree", lambda n, block: ((floats(n), zeros(n // block)), n // block, block),
       (M, 256), (16 * M, 128), (16 * M, 1024))
memory("sum_strided", lambda n, grid, block: ((floats(n), zeros(1), n), grid, block),
       (M, 1, 1024), (16 * M, 132, 256), (16 * M, 1056, 256), (16 * M, 16384, 256))
memory("matvec_by_warp", lambda rows, width, block: (
           (floats(rows * width), floats(width), zeros(rows), width), rows * 32 // block, block),
       (512, 8192, 128), (4096, 4096, 256), (65536, 256, 256))
memory("softmax", lambda rows, width, block: ((floats(rows * width), zeros(rows * width), width), rows, block),
       (16384, 512, 128), (4096, 4096, 256), (128, 65536, 1024))
memory("layer_norm", lambda rows, width, block: (
           (halves(rows * width), halves(width), zeros(rows * width, np.float16), width), rows * 32 // block, block),
       (1024, 1024, 128), (32768, 768, 256), (4096, 4096, 64))
memory("to_gray", lambda n, block: ((zeros(3 * n, np.uint8), zeros(n, np.uint8)), n // block, block),
       (2 * M, 256), (16 * M, 64), (16 * M, 512))
memory("move_particles", lambda n, fields: ((floats(n * fields), fields), n // 256, 256),
       (256 * K, 6), (4 * M, 6), (2 * M, 16))
memory("sparse_matvec", lambda n, each: (
           (floats(n * each), integers(n * each, n), floats(n), zeros(n), each), n // 128, 128),
       (16 * K, 64), (256 * K, 16), (M, 4))

compute = functools.partial(launches, "compute")
compute("matmul_naive", lambda n, *block: (matrices(n), cover(n, block), block),
        (256, 16, 16), (1024, 32, 8), (1024, 8, 8), (1024, 2, 64))
compute("matmul_tiled", lambda n, tile: (matrices(n), (n // tile, n // tile), (tile, tile), tile),
        (512, 16), (1024, 8), (1024, 32), (2048, 16))
compute("matmul_registers", lambda n, each: (matrices(n), (n // 16 // each,) * 2, 256, each),
        (1024, 2), (1024, 4), (1024, 8), (2048, 8))
compute("n_body", lambda n, block: ((floats(4 * n), zeros(4 * n), n), n // block, block),
        (4 * K, 64), (4 * K, 512), (32 * K, 128))
compute("mandelbrot", lambda n, limit, *block: ((zeros(n * n, np.int32), n, limit), cover(n, block), block),
        (1024, 256, 16, 16), (2048, 256, 128, 1), (2048, 64, 8, 8))
compute("black_scholes", lambda n, steps, block: ((floats(n), zeros(n), steps), n // block, block),
        (16 * K, 64, 128), (M, 16, 256), (8 * M, 1, 256))
compute("integrate_double", lambda grid, block, steps: ((zeros(grid * block, np.float64), steps), grid, block),
        (132, 32, 1000), (1056, 256, 500), (4096, 128, 100))
compute("hash_rounds", lambda grid, block, rounds: ((zeros(grid * block, np.uint32), rounds), grid, block),
        (140, 1024, 1000), (4096, 256, 200), (8192, 48, 300))
compute("fourier", lambda grid, block, n: ((floats(n), zeros(2 * grid * block), n), grid, block),
        (32, 128, 4096), (1024, 256, 512), (512, 64, 2048))
compute("convolve", lambda n, side, *block: (
           (floats(n * n), floats(side * side), zeros(n * n), n, side), cover(n, block), block),
        (2048, 3, 32, 8), (2048, 9, 16, 16), (1024, 15, 32, 4))
compute("bitonic_sort", lambda n, block: ((floats(n),), n // block, block),
        (64 * K, 512), (4 * M, 128), (4 * M, 1024))
compute("shared_strides", lambda grid, stride, rounds: ((zeros(grid * 256), stride, rounds), grid, 256),
        (2048, 1, 512), (2048, 4, 512), (1024, 32, 256))
compute("nearest_centre", lambda n, count, block: (
           (floats(4 * n), floats(4 * count), zeros(n, np.int32), count), n // block, block),
        (16 * K, 1024, 64), (M, 16, 256), (M, 256, 256))
compute("common_divisors", lambda n, block: ((integers(n, 1 << 30), zeros(n, np.int32)), n // block, block),
        (64 * K, 128), (2 * M, 256), (4 * M, 1024))
compute("branch_by_lane", lambda grid, group, rounds: ((zeros(grid * 256), group, rounds), grid, 256),
        (2048, 1, 1000), (2048, 32, 1000), (64, 4, 4000))

latency = functools.partial(launches, "latency")
latency("chase", lambda table, grid, block: ((integers(table, table), zeros(grid * block, np.int32), 256), grid, block),
        (4 * K, 1, 32), (4 * M, 1, 1), (M, 132, 64))
latency("binary_search", lambda n, keys: (
            (np.arange(n, dtype=np.int32), integers(keys, n), zeros(keys, np.int32), n), keys // 128, 128),
        (4 * M, 4 * K), (4 * K, M), (4 * M, M))
latency("column_sums", lambda height, width, block: (
           (floats(height * width), zeros(width), height, width), width // block, block),
        (4096, 256, 32), (4096, 4096, 256), (256, 65536, 128))
latency("row_sums", lambda height, width, block: (
           (floats(height * width), zeros(height), width), height // block, block),
        (1024, 1024, 32), (4096, 4096, 256), (65536, 256, 128))
latency("recurrence", lambda n, steps, block: ((floats(n * steps), zeros(n * steps), steps), n // block, block),
        (1024, 512, 64), (16 * K, 256, 128), (256 * K, 32, 256))
latency("scan_block", lambda n, block: ((floats(n), zeros(n)), n // block, block),
        (K, 1024), (4 * M, 128), (4 * M, 1024))
latency("diffuse", lambda grid, block, steps: ((floats(grid * block), steps), grid, block),
        (1, 64, 2000), (100, 1024, 500), (2048, 256, 100))
latency("sum_atomic", lambda n, block: ((floats(n), zeros(1)), n // block, block),
        (16 * K, 128), (256 * K, 1024), (M, 256))
latency("histogram_global", lambda n, bins: ((integers(n, M), zeros(bins, np.int32), bins), n // 256, 256),
        (M, 8), (4 * M, 256), (4 * M, 64 * K))
latency("histogram_shared", lambda n, bins, grid: ((integers(n, M), zeros(bins, np.int32), n, bins), grid, 256),
        (4 * M, 8, 528), (4 * M, 256, 64), (4 * M, 1024, 4096))
latency("compact", lambda n, share: ((floats(n), zeros(n), zeros(1, np.int32), share), n // 256, 256),
        (256 * K, 0.5), (4 * M, 0.01), (4 * M, 0.5))
latency("insertion_sort", lambda n, length, block: ((floats(n * length), zeros(n), length), n // block, block),
        (4 * K, 64, 32), (256 * K, 9, 256), (128 * K, 32, 128))
latency("logistic_map", lambda grid, block, steps: ((zeros(grid * block), steps), grid, block),
        (1, 1, 20000), (132, 128, 5000), (264, 1024, 2000))
latency("scan_by_warp", lambda rows, width, block: (
           (floats(rows * width), zeros(rows * width), width), rows * 32 // block, block),
        (16, 16384, 32), (1024, 4096, 128), (32768, 256, 256))
latency("scale_small", lambda n, block: ((floats(n), n), math.ceil(n / block), block),
        (100, 128), (100_000, 256), (500_000, 8))

tensor = functools.partial(launches, "tensor")
tensor("wmma_direct", lambda n, depth, x, y: (product(n, depth), (n // 16 // x, n // 16 // y), (32 * x, y)),
       (512, 512, 1, 1), (2048, 512, 2, 2), (2048, 1024, 4, 4))
tensor("wmma_shared", lambda n, depth, padding: (product(n, depth), (n // 64, n // 64), 128, padding),
       (512, 1024, 8), (2048, 1024, 0), (2048, 1024, 8))
tensor("mma_pipelined", lambda n, depth, stages: (product(n, depth), (n // 64, n // 64), 128, stages),
       (512, 2048, 1), (512, 2048, 2), (2048, 1024, 1), (2048, 1024, 3))
tensor("mma_tf32", lambda n, depth, warps: (product(n, depth, floats), (n // 32, n // 16 // warps), (32, warps)),
       (512, 512, 1), (1024, 512, 4), (2048, 256, 8))
tensor("mma_powers", lambda grid, block, rounds: (
           (halves(8 * grid * block), zeros(8 * grid * block), rounds), grid, block),
       (132, 32, 500), (1056, 128, 200), (2048, 256, 50))
tensor("wgmma_plain", lambda n, depth: (product(n, depth), (n // 64, n // 64), 128),
       (512, 2048), (2048, 1024), (4096, 512))
tensor("wgmma_ring", lambda n, depth, stages: (mapped(n, depth, 128), (n // 128, n // 128), 288, stages, stages << 15),
       (1024, 4096, 1), (1024, 4096, 4), (4096, 2048, 3), (4096, 512, 5))
tensor("wgmma_prefetched", lambda n, depth, stages: (mapped(n, depth, 64), (n // 64, n // 64), 128, stages),
       (512, 4096, 1), (512, 4096, 2), (2048, 2048, 2))
tensor("async_filter", lambda grid, tiles, stages: (
           (floats(grid * tiles * K), zeros(grid * 256), tiles), grid, 256, stages),
       (132, 64, 1), (132, 64, 2), (132, 64, 4), (1024, 16, 2))

hopper = functools.partial(launches, "hopper")
hopper("tma_scale", lambda n, tiles, block: (
           (*(nbgpu.TensorMap(x.reshape(n, n), (32, 64)) for x in square(n)[:2]), tiles),
           (n // 64 // tiles, n // 32), block),
       (1024, 16, 128), (4096, 1, 128), (4096, 32, 256))
hopper("wgmma_scores", lambda grid, steps, groups: (
           (*(nbgpu.TensorMap(halves(4096 * n).reshape(-1, 64), (64, 64), swizzle=128) for n in (grid * groups, steps)),
            zeros(grid * groups * 128), steps), grid, 128 * groups, groups),
       (64, 64, 1), (132, 64, 3), (1024, 32, 1), (1024, 32, 2))

application = functools.partial(launches, "applications")
application("bias_gelu", lambda rows, width, block: (
                (halves(rows * width), halves(width), halves(rows * width), rows * width // 2, width // 2),
                blocks(rows * width // 2, block), block),
            (512, 3072, 256), (8192, 3072, 128), (4096, 11008, 512))
application("rms_norm", lambda rows, width, block: (
                (floats(rows * width), floats(width), zeros(rows * width), width // 4), rows, block),
            (32, 4096, 1024), (4096, 4096, 256), (20000, 768, 64))
application("embed", lambda tokens, words, width, block: (
                (zeros(words * width), integers(tokens, words), zeros(tokens * width), width), tokens, block),
            (1024, 50257, 768, 256), (16384, 32000, 1024, 128), (100000, 1000, 64, 64))
application("adam", lambda n, grid, block: ((*(floats(n) for _ in range(4)), n, 10), grid, block),
            (1000000, 3907, 256), (12000000, 1024, 256), (4000000, 132, 128))
application("rotary", lambda length, heads, depth: (
                (floats(length * heads * depth), heads, depth), (length, heads), depth // 2),
            (512, 12, 64), (4096, 32, 128), (2048, 8, 256))
application("cross_entropy", lambda rows, classes, block: (
                (floats(rows * classes), integers(rows, classes), zeros(rows), classes), rows, block),
            (64, 50257, 256), (512, 50257, 1024), (16384, 1000, 128))
application("attention", lambda heads, length, depth, block: (
                (*(floats(heads * length * depth) for _ in range(4)), length), (length // block, heads), block, depth),
            (12, 512, 32, 64), (64, 1024, 32, 128), (96, 256, 64, 128))
application("conv_layer", lambda channels, filters, side, *block: (
                (floats(channels * side**2), floats(filters * channels * 9), zeros(filters * side**2), channels, side),
                (*cover(side, block), filters), block),
            (3, 64, 224, 16, 16), (64, 64, 56, 8, 8), (128, 256, 28, 32, 4))
application("max_pool", lambda planes, side, window: (
                (floats(planes * side**2), zeros(planes * (side // window)**2), planes, side, window),
                blocks(planes * (side // window)**2, 256), 256),
            (64, 112, 2), (2048, 112, 2), (1024, 112, 7))
application("sobel", lambda width, height, *block: (
                (small_bytes(width * height, 256), zeros(width * height, np.uint8), width, height),
                (blocks(width, block[0]), blocks(height, block[1])), block),
            (1920, 1080, 16, 16), (3840, 2160, 32, 32), (3840, 2160, 8, 8))
application("rotate_image", lambda side, angle, *block: ((*square(side), angle), cover(side, block), block),
            (1000, 0.5, 16, 16), (4000, 0.1, 32, 8), (4000, 1.5, 128, 1))
application("life", lambda side, *block: (
                (small_bytes(side**2, 2), zeros(side**2, np.uint8), side), cover(side, block), block),
            (1000, 16, 16), (4096, 32, 8), (3000, 4, 32))
application("lattice_boltzmann", lambda side, *block: (
                (floats(9 * side**2), zeros(9 * side**2), side, side), cover(side, block), block),
            (400, 16, 16), (1500, 128, 1), (1500, 8, 8))
application("csr_by_warp", lambda rows, degree, block: (
                (*(edges := graph(rows, degree)), floats(len(edges[1])), floats(rows), zeros(rows), rows),
                blocks(32 * rows, block), block),
            (10000, 200, 128), (500000, 8, 256), (100000, 60, 512))
application("push_ranks", lambda nodes, degree, block: (
                (*graph(nodes, degree), floats(nodes), zeros(nodes), nodes), blocks(nodes, block), block),
            (20000, 30, 128), (1000000, 4, 256), (300000, 16, 512))
application("monte_carlo_pi", lambda grid, block, samples: ((zeros(1, np.uint64), samples), grid, block),
            (64, 64, 10000), (1024, 256, 1000), (4096, 256, 10))
application("trace_spheres", lambda side, count, *block: (
                (floats(4 * count), zeros(side**2), side, count), cover(side, block), block),
            (1024, 20, 16, 16), (2000, 100, 32, 8), (500, 1000, 8, 8))
application("fft", lambda signals, n: ((floats(2 * signals * n),), signals, n // 2),
            (64, 2048), (4096, 1024), (32768, 128))
application("shorten_paths", lambda n, *block: ((integers(n * n, 1000), n, n // 3), cover(n, block), block),
            (1000, 16, 16), (4000, 32, 8), (3000, 1, 128))
application("edit_distance", lambda pairs, n: (
                (small_bytes(pairs * n, 4), small_bytes(pairs * n, 3), zeros(pairs, np.int32)), pairs, n),
            (1, 1000), (1000, 256), (10000, 64))
application("dot_double", lambda n, grid, block: (
                (doubles(n), doubles(n), zeros(1, np.float64), n), grid, block),
            (100000, 32, 256), (10000000, 1024, 256), (4000000, 3907, 1024))
application("matmul_bytes", lambda n, depth, tile: (
                (integers(n * depth // 4, M), integers(n * depth // 4, M), zeros(n * n, np.int32), n, depth // 4),
                (n // tile, n // tile), (tile, tile), tile),
            (512, 4096, 16), (2048, 2048, 32), (1024, 1024, 8))
application("matvec_nibbles", lambda rows, width, warps: (
                (zeros(rows * width // 8, np.uint32), halves(rows * width // 128), halves(width), zeros(rows), width),
                rows // warps, (32, warps)),
            (4096, 4096, 4), (11008, 4096, 8), (1024, 14336, 1))
application("hash_insert", lambda n, slots: (
                (integers(n, 1 << 30), zeros(slots, np.int32), n, slots - 1), blocks(n, 256), 256),
            (100000, M), (2000000, 4 * M), (2000000, 32 * M))
application("fir_filter", lambda n, count, block: (
                (floats(n), zeros(n), n, count), blocks(n, block), block, None, 4 * (block + count)),
            (480000, 127, 256), (10000000, 15, 512), (4000000, 63, 64))
application("wmma_batched", lambda batch, n: (tuple(halves(batch * n * n) for _ in range(3)), batch, 2 * n, n),
            (10000, 32), (2048, 64), (100, 128))
application("lennard_jones", lambda n, each, reach, block: (
                (floats(4 * n), integers(n * each, reach), zeros(4 * n), n, each), blocks(n, block), block),
            (12288, 128, 12000, 128), (200000, 32, 200, 256), (500000, 16, 400000, 128))

textbook = functools.partial(launches, "textbook")
textbook("triad", lambda n, block: ((*(doubles(n) for _ in range(3)), 3.0, n), blocks(n, block), block),
         (250000, 256), (10000000, 1024), (5000000, 64))
textbook("copy_runs", lambda n, run, block: ((zeros(n, np.int32), zeros(n, np.int32), run), n // run // block, block),
         (8 * M, 4, 256), (8 * M, 32, 128), (4 * M, 1024, 64))
textbook("channels_last", lambda images, channels, pixels: (
             (halves(n := images * channels * pixels), halves(n), channels, pixels, n), blocks(n, 256), 256),
         (32, 3, 50176), (32, 64, 3136), (64, 512, 49))
textbook("largest", lambda n, grid, block: ((floats(n), zeros(1, np.int32), n), grid, block),
         (1000000, 3907, 256), (30000000, 528, 512), (8000000, 40, 256))
textbook("blelloch_scan", lambda n, block: (
             (zeros(n, np.int32), zeros(n, np.int32)), n // 2 // block, block, None, 8 * block),
         (128 * K, 512), (8 * M, 128), (8 * M, 1024))
textbook("merge_path", lambda n, each, block: (
             (*map(np.sort, integers(2 * n, 1 << 30).reshape(2, n)), zeros(2 * n, np.int32), n, each),
             2 * n // each // block, block),
         (128 * K, 4, 128), (2 * M, 8, 256), (2 * M, 64, 128))
textbook("count_digits", lambda n, shift, grid: (
             (integers(n, 1 << 26).view(np.uint32), zeros(256 * grid, np.uint32), n, shift), grid, 256),
         (1000000, 0, 128), (8000000, 8, 1024), (8000000, 24, 4096))
textbook("bitonic_step", lambda n, j: ((floats(n), j, n // 2), n // 512, 512),
         (M, 32), (16 * M, 1), (16 * M, 4096))
textbook("visit_level", lambda nodes, degree, levels: (
             (*graph(nodes, degree), integers(nodes, levels), zeros(nodes, np.int32), nodes, 0),
             blocks(nodes, 256), 256),
         (100000, 20, 3), (1000000, 6, 4), (1000000, 6, 100))
textbook("ell_matvec", lambda rows, each, band: (
             (doubles(rows * each), integers(rows * each, band), doubles(rows), doubles(rows), rows, each),
             blocks(rows, 128), 128),
         (20000, 100, 500), (1000000, 7, 4), (250000, 27, 10000))
textbook("heat_march", lambda n, depth, *block: (
             (floats(n * n * depth), zeros(n * n * depth), n, depth), cover(n, block), block),
         (128, 128, 32, 4), (512, 64, 32, 16), (384, 100, 16, 16))
textbook("blur_columns", lambda n, radius, *block: ((*square(n), radius), cover(n, block), block),
         (1080, 16, 16, 16), (4000, 2, 64, 4), (3000, 8, 256, 1))
textbook("median_filter", lambda n, *block: (
             (small_bytes(n * n, 256), zeros(n * n, np.uint8), n), cover(n, block), block),
         (1024, 16, 16), (4000, 32, 8), (2500, 8, 4))
textbook("adjust_gamma", lambda n, block: ((small_bytes(4 * n, 256), n, 2.2), blocks(n, block), block),
         (307200, 128), (8294400, 256), (2073600, 1024))
textbook("coulomb", lambda n, count, *block: ((floats(4 * count), zeros(n * n), n, count), cover(n, block), block),
         (64, 4000, 16, 16), (512, 1000, 16, 8), (1024, 100, 32, 32))
textbook("swing_pendulums", lambda n, steps, block: ((doubles(2 * n), steps), n // block, block),
         (K, 2000, 32), (64 * K, 500, 128), (M, 20, 256))
textbook("count_primes", lambda first, grid, block: ((zeros(1, np.int32), first), grid, block),
         (3, 2048, 256), (100000001, 256, 128), (1000001, 512, 1024))
textbook("crc32", lambda n, length, block: (
             (*(integers(count, 1 << 31).view(np.uint32) for count in (n * length, 256, n)), length),
             n // block, block),
         (4 * K, 512, 64), (128 * K, 64, 256), (M, 4, 512))
textbook("hamming", lambda n, words, *block: (
             (*(zeros(n * words, np.uint64) for _ in range(2)), zeros(n * n, np.int32), n, words),
             cover(n, block), block),
         (1024, 4, 16, 16), (4096, 1, 32, 8), (2048, 16, 32, 8))
textbook("thomas", lambda systems, n, block: (
             (*(floats(systems * n) for _ in range(3)), systems, n), systems // block, block),
         (1024, 512, 32), (16 * K, 256, 128), (256 * K, 32, 256))
textbook("matmul_double", lambda n: ((*(doubles(n * n) for _ in range(3)), n), (n // 32, n // 32), (32, 8)),
         (256,), (768,), (1536,))
textbook("swiglu", lambda rows, width, block: (
             (floats(2 * rows * width, bfloat16), zeros(rows * width, bfloat16), width), rows, block),
         (16, 11008, 1024), (2048, 11008, 256), (8192, 1536, 128))
textbook("batch_statistics", lambda images, channels, pixels, block: (
             (floats(images * channels * pixels), zeros(2 * channels), images, pixels), channels, block),
         (32, 64, 3136, 512), (64, 512, 196, 128), (128, 2048, 49, 64))
textbook("add_by_label", lambda n, width, labels: (
             (floats(n * width), integers(n, labels), zeros(labels * width), n, width), blocks(n * width, 256), 256),
         (100000, 3, 16), (100000, 64, 100), (50000, 256, 30000))
textbook("wmma_prefetched", lambda n, depth: (product(n, depth), (n // 128, n // 128), 256),
         (1024, 1024), (2048, 4096), (4096, 512))
textbook("wmma_bytes", lambda n, depth, warps: (
             (zeros(n * depth, np.int8), zeros(n * depth, np.int8), zeros(n * n, np.int32), n, depth),
             (n // 32, n // 32 // warps), (32, warps)),
         (512, 2048, 1), (2048, 1024, 4), (3072, 256, 8))

assorted = functools.partial(launches, "assorted")
assorted("dropout", lambda n, block: ((halves(n), halves(n), zeros(n, np.uint8), n, 7), blocks(n, block), block),
         (400000, 256), (25000000, 512), (6000000, 96))
assorted("quantize_rows", lambda rows, width: (
             (floats(rows * width), zeros(rows * width, np.int8), zeros(rows), width), rows, 256),
         (64, 28672), (4096, 4096), (20000, 640))
assorted("sort_tiles", lambda grid, each: ((integers(grid * 128 * each, 1 << 31).view(np.uint32),), grid, 128, each),
         (100, 16), (8192, 4), (2048, 16))
assorted("arg_max", lambda rows, width, block: (
             (floats(rows * width), zeros(rows, np.int32), width), rows * 32 // block, block),
         (32, 128000, 32), (8192, 1000, 256), (262144, 10, 128))
assorted("image_to_columns", lambda channels, side: (
             (floats(n := channels * side**2), zeros(9 * n), channels, side), blocks(n, 512), 512),
         (3, 224), (64, 224), (2048, 14))
assorted("upsample", lambda side, factor, *block: (
             (floats(side**2), zeros((side * factor)**2), side, factor), cover(side * factor, block), block),
         (500, 2, 16, 16), (1024, 4, 32, 8), (300, 10, 8, 8))
assorted("bilateral", lambda n, radius, *block: ((*square(n), radius), cover(n, block), block),
         (512, 7, 16, 16), (2048, 2, 32, 8), (1500, 4, 8, 8))
assorted("cosine_transform", lambda n: (square(n), (n // 8, n // 8), (8, 8)), (512,), (1536,), (4096,))
assorted("disparity", lambda n, most, *block: (
             (small_bytes(n * n, 256), small_bytes(n * n, 200), zeros(n * n, np.int32), n, most),
             cover(n, block), block),
         (400, 64, 32, 4), (1200, 16, 16, 16), (1024, 32, 128, 1))
assorted("red_black", lambda n, *block: (
             (doubles(n * n), doubles(n * n), n, 1), (blocks(n, 2 * block[0]), blocks(n, block[1])), block),
         (514, 16, 16), (3074, 32, 8), (2050, 128, 1))
assorted("deposit", lambda n, side: ((floats(5 * n), zeros(side**2), n, side), blocks(n, 256), 256),
         (100000, 64), (1000000, 512), (1000000, 4096))
assorted("binomial", lambda options, steps: ((floats(options), zeros(options)), options, steps),
         (16, 1024), (1024, 256), (20000, 64))
assorted("lorenz", lambda n, steps, block: ((floats(3 * n), steps), n // block, block),
         (2 * K, 2000, 64), (128 * K, 300, 256), (4 * M, 4, 128))
assorted("collatz", lambda first, grid, block: ((zeros(grid * block, np.int32), first), grid, block),
         (1, 100, 128), (1, 8192, 256), (10**12, 1024, 512))
assorted("modular_power", lambda n, exponent, block: (
             (integers(n, 1 << 30).view(np.uint32), exponent, 1000000007), n // block, block),
         (8 * K, 1000000005, 64), (M, 65537, 256), (2 * M, 1000000005, 1024))
assorted("chacha", lambda n, rounds, block: ((zeros(16 * n, np.uint32), rounds), n // block, block),
         (16 * K, 20, 128), (M, 20, 256), (256 * K, 200, 64))
assorted("count_matches", lambda n, letters, length: (
             (small_bytes(n, letters), small_bytes(length, letters), zeros(1, np.int32), n, length),
             blocks(n, 256), 256),
         (1000000, 26, 6), (20000000, 4, 12), (8000000, 2, 5))
assorted("forest", lambda n, trees, depth: (
             (floats(16 * n), integers(trees << depth, 16), floats(trees << depth), zeros(n), trees, depth),
             n // 128, 128),
         (4 * K, 100, 8), (256 * K, 20, 6), (64 * K, 30, 14))
assorted("matvec_transposed", lambda rows, width, each: (
             (floats(rows * width), floats(rows), zeros(width), width, each), (width // 128, rows // each), 128),
         (4096, 4096, 64), (2048, 8192, 2048), (65536, 256, 16))
assorted("small_products", lambda count, block: (
             tuple(floats(16 * count) for _ in range(3)), 16 * count // block, block),
         (16 * K, 256), (M, 256), (256 * K, 32))
assorted("matmul_halves", lambda n: ((*(halves(n * n) for _ in range(3)), n), (n // 32, n // 32), (16, 16)),
         (384,), (1024,), (2048,))
assorted("small_network", lambda rows, layers: ((halves(64 * rows), halves(4096 * layers), layers), rows // 64, 128),
         (4 * K, 8), (256 * K, 2), (128 * K, 8))
assorted("partition_sums", lambda queries, keys, block: (
             (floats(64 * queries, bfloat16), floats(64 * keys, bfloat16), zeros(2 * queries), keys),
             2 * queries // block, block),
         (2 * K, 4096, 64), (32 * K, 2048, 128), (64 * K, 512, 256))

idiom = functools.partial(launches, "idioms")
idiom("queued_rows", lambda rows, width, grid, block: (
          (floats(rows * width), zeros(rows * width), zeros(1, np.int32), rows, width), grid, block),
      (4096, 4096, 528, 256), (40000, 128, 132, 128), (16384, 1024, 1056, 256))
idiom("queens", lambda n, grid, block: ((zeros(grid * block, np.int32), n), grid, block),
      (8, 2048, 128), (10, 132, 64), (11, 16, 32))
idiom("random_walk", lambda wall, grid, block: ((zeros(grid * block, np.int32), wall), grid, block),
      (10, 8192, 256), (60, 1024, 128), (400, 132, 128))
idiom("kepler", lambda n, percent, block: ((doubles(n), doubles(n), percent / 100), n // block, block),
      (16 * K, 90, 64), (M, 10, 256), (4 * M, 95, 128))
idiom("last_block_sum", lambda n, grid, block: (
          (floats(4 * n), zeros(grid + 1), zeros(1, np.uint32), n), grid, block),
      (256 * K, 128, 256), (8 * M, 1056, 256), (4 * M, 264, 1024))
idiom("count_by_peers", lambda n, keys: ((integers(n, keys), zeros(keys, np.int32)), n // 256, 256),
      (4 * M, 4), (4 * M, 256), (M, M))
idiom("segmented_sum", lambda n, length, block: ((floats(n), zeros(n // length + 1), length), n // block, block),
      (M, 5, 128), (8 * M, 100, 256), (4 * M, 100000, 512))
idiom("nearest_sixteen", lambda n, count, block: ((floats(2 * n), zeros(n), count), n // block, block),
      (4 * K, 4096, 64), (128 * K, 512, 128), (512 * K, 64, 256))
idiom("private_counts", lambda n, length, block: (
          (small_bytes(n * length, 64), zeros(n, np.int32), length), n // block, block),
      (8 * K, 1000, 64), (32 * K, 256, 128), (256 * K, 32, 256))
idiom("potential", lambda count, grid, block: ((zeros(grid * block), count), grid, block),
      (16, 16384, 256), (100, 4096, 128), (1024, 1024, 256))
idiom("base64", lambda n, block: ((small_bytes(3 * n, 256), zeros(4 * n, np.uint8)), n // block, block),
      (256 * K, 128), (4 * M, 256), (8 * M, 1024))
idiom("bloom_insert", lambda n, bits, hashes: ((zeros(bits // 32, np.uint32), bits - 1, hashes), n // 256, 256),
      (M, 64 * K, 3), (M, 32 * M, 7), (512 * K, 1024 * M, 4))
idiom("depth_buffer", lambda n, side: ((floats(3 * n), zeros(side**2, np.uint64), side), n // 256, 256),
      (256 * K, 32), (M, 512), (M, 3000))
idiom("bit_reverse", lambda bits, block: ((floats(2 << bits), zeros(2 << bits), bits), (1 << bits) // block, block),
      (17, 128), (20, 256), (23, 512))
idiom("haar_rows", lambda rows, block: ((floats(2 * rows * block),), rows, block, None, 8 * block),
      (256, 1024), (8192, 512), (65536, 64))
idiom("cholesky", lambda count, n: ((floats(count * n * n),), count, n, n), (100, 64), (8192, 32), (2048, 64))
idiom("viterbi", lambda count, states, steps: (
          (floats(states**2), floats(count * steps * states), zeros(count * states), steps), count, states),
      (16, 64, 500), (2048, 32, 100), (264, 256, 40))
idiom("back_project", lambda n, angles, *block: (
          (floats(2 * n * angles), zeros(n * n), n, angles), cover(n, block), block),
      (256, 360, 16, 16), (1024, 180, 32, 8), (2048, 30, 8, 8))
idiom("ising", lambda n, *block: (
          (small_bytes(n * n, 2).view(np.int8) * 2 - 1, n, 0.4), (n // 2 // block[0], n // block[1]), block),
      (1024, 16, 16), (4096, 32, 8), (3072, 128, 1))
idiom("lstm_cell", lambda rows, pairs, block: (
          (floats(8 * (n := rows * pairs), bfloat16), floats(2 * n), zeros(2 * n, bfloat16), pairs), n // block, block),
      (64, 512, 128), (2048, 1024, 256), (4096, 256, 1024))
idiom("depthwise", lambda side, channels, block: (
          (halves(n := side**2 * channels), halves(49 * channels), halves(n), side, channels), n // block, block),
      (14, 768, 128), (56, 384, 256), (224, 96, 512))
idiom("edge_scores", lambda nodes, edges, width: (
          (floats(nodes * width), integers(2 * edges, nodes), zeros(edges), width), edges // 8, 256),
      (2000, 200000, 32), (20000, 400000, 128), (100000, 100000, 256))
idiom("long_products", lambda n, rounds, block: ((zeros(8 * n, np.uint64), rounds), n // block, block),
      (4 * K, 200, 32), (128 * K, 50, 128), (M, 2, 256))
idiom("interpret", lambda n, length, sharing: (
          (small_bytes(1024 * length, 6), zeros(n), length, sharing), n // 128, 128),
      (16 * K, 200, 1), (512 * K, 50, 32), (256 * K, 50, 4))
idiom("block_sparse", lambda n, each, width, block: (
          (halves(n * 16 * each), integers(n // 16 * each, n // 16), halves(n * width), zeros(n * width), each, width),
          (width // 2 // block, n // 16), block),
      (1024, 16, 256, 32), (4096, 32, 1024, 128), (8192, 8, 2048, 256))
idiom("gram", lambda grid, tiles: ((floats(grid * tiles * 1024), zeros(4096), tiles), grid, 256),
      (32, 100), (264, 64), (2048, 4))

long = functools.partial(launches, "long")
long("count_to", lambda steps, grid, block: ((floats(grid * block), steps), grid, block),
     (10**7, 1, 1), (10**5, 1056, 1024))
long("oscillate", lambda end, grid, block: ((doubles(grid * block), float(end)), grid, block),
     (10**4, 1, 1), (1000, 132, 256), (100, 4096, 1024))
long("find_first", lambda n, wanted, grid, block: (
         (np.arange(n, dtype=np.int32) // block, np.full(1, n, np.int32), n, wanted), grid, block),
     (16 * M, 10**6, 1, 1), (64 * M, 30000, 1, 256), (64 * M, -1, 4, 1024))
long("walk_list", lambda n, stride, block: ((chain(n, stride), zeros(block, np.int32)), 1, block),
     (M, 1, 1), (16 * M, 1024, 256))
long("call_often", lambda calls, steps, grid, block: ((floats(grid * block), calls, steps), grid, block),
     (1, 10**7, 1, 32), (1000, 300, 264, 512), (10**5, 4, 132, 128))
long("recurse", lambda n, grid, block: ((zeros(grid * block, np.int32), n), grid, block), (27, 1, 1), (20, 264, 256))
long("straggle", lambda rarity, grid, block: ((zeros(grid * block, np.uint32), rarity), grid, block),
     (10**4, 132, 1024), (3 * 10**6, 4, 256))
long("escape", lambda side, most, *block: ((zeros(side**2, np.int32), side, most), cover(side, block), block),
     (1024, 20000, 16, 16), (2048, 100000, 32, 8))
long("decay", lambda n, grid, block: ((floats(grid * n), n, 0.001), grid, block), (4 * M, 1, 1024), (128 * K, 132, 256))
long("two_phases", lambda draws, grid, block: (
         (zeros(16 * M, np.int32), zeros(grid * block, np.uint32), draws, 16 * M - 1), grid, block),
     (10**6, 1, 32), (10**5, 132, 256))
long("bounce", lambda samples, grid, block: ((zeros(grid * block), samples), grid, block),
     (2000, 4096, 256), (10**5, 132, 128))
long("drain_queue", lambda jobs, steps, grid, block: (
         (floats(4096 * block), zeros(1, np.int32), jobs, steps), grid, block),
     (10**6, 8, 132, 256), (20000, 10**4, 528, 256), (10**7, 1, 1056, 64))
long("relax_grid", lambda n, steps, grid, block: (
         (floats(n), zeros(n), n, steps), grid, block, None, 0, {"cooperative": True}),
     (32 * K, 10000, 132, 256), (16 * M, 200, 264, 1024), (M, 2000, 528, 256))
long("relay", lambda grid: ((zeros(grid, np.int32),), grid, 32), (10000,))
long("take_turns", lambda times, grid: ((zeros(1, np.int32), zeros(1, np.int32), times), grid, 32), (20, 132))
long("idle", lambda cycles: ((cycles,), 1, 32), (10**6,))

workload = functools.partial(launches, "workloads")
workload("filtered_revenue", lambda n, last, grid, block: (
             (integers(n, 100), floats(n), floats(n), zeros(1, np.float64), n, last), grid, block),
         (M, 50, 256, 256), (16 * M, 2, 1056, 256), (16 * M, 90, 132, 512))
workload("probe_table", lambda n, slots, block: (
             (integers(n, 1 << 30), integers(2 * slots, 1 << 20), zeros(n, np.int32), slots - 1), n // block, block),
         (4 * M, 4 * K, 256), (2 * M, M, 128), (M, 16 * M, 512))
workload("unpack_bits", lambda n, bits, block: (
             (zeros(n * bits // 32 + 1, np.uint32), zeros(n, np.int32), bits), n // block, block),
         (M, 3, 128), (16 * M, 11, 256), (32 * M, 27, 1024))
workload("expand_runs", lambda n, mean: (
             ((runs := graph(n, mean))[0], integers(n, 99), runs[1]), n // 128, 128),
         (2 * M, 2), (256 * K, 30), (16 * K, 400))
workload("scan_rows", lambda rows, width: ((zeros(rows * width, np.int32), width), rows, 256),
         (16, 256 * K), (1024, 16 * K), (16384, 1024))
workload("yuv_to_rgb", lambda n, *block: (
             (small_bytes(n * n, 256), small_bytes(n * n // 2, 256), zeros(3 * n * n, np.uint8), n),
             cover(n, block), block),
         (1024, 16, 16), (4096, 32, 8), (3072, 8, 8))
workload("erode", lambda n, radius: (
             (small_bytes(n * n, 256), zeros(n * n, np.uint8), n, radius), (n // 16, n // 16), (16, 16)),
         (512, 16), (2048, 1), (2048, 5))
workload("jump_flood", lambda n, step, *block: (
             (integers(n * n, 1 << 24), zeros(n * n, np.int32), n, step), cover(n, block), block),
         (1024, 512, 16, 16), (4096, 1, 32, 8), (4096, 1024, 32, 4))
workload("march_rays", lambda n, most, *block: ((zeros(n * n), n, most), cover(n, block), block),
         (256, 200, 8, 8), (2048, 64, 16, 16), (1024, 500, 128, 1))
workload("skin_vertices", lambda n, bones, block: (
             (floats(4 * n), small_bytes(4 * n, bones), floats(4 * n), floats(12 * bones), zeros(4 * n)),
             n // block, block),
         (64 * K, 60, 128), (2 * M, 4, 256), (2 * M, 250, 256))
workload("autocorrelate", lambda signals, length, lags: (
             (floats(signals * (length + lags)), zeros(signals * lags), length), signals, lags),
         (8, 16000, 512), (4096, 400, 32), (1024, 2048, 256))
workload("biquads", lambda channels, length, block: (
             (floats(channels * length), channels, length), channels // block, block),
         (256, 2000, 32), (16 * K, 512, 128), (256 * K, 64, 256))
workload("hadamard", lambda n, block: ((floats(4 * n),), n // block, block), (64 * K, 128), (4 * M, 256), (2 * M, 32))
workload("apply_gate", lambda qubits, qubit: ((doubles(2 << qubits), qubit), 1 << qubits - 9, 256),
         (18, 9), (23, 0), (23, 20))
workload("wave_step", lambda n, *block: ((floats((n + 4)**3), floats((n + 4)**3), n), cover(n, block), block),
         (128, 32, 4), (256, 16, 16), (320, 64, 4))
workload("euler_fluxes", lambda n, block: (
             (*(doubles(n + 1) for _ in range(3)), zeros(3 * n, np.float64), n), n // block, block),
         (32 * K, 64), (M, 256), (4 * M, 128))
workload("haversine", lambda n, *block: ((floats(2 * n), floats(2 * n) / 2, zeros(n * n), n), cover(n, block), block),
         (512, 16, 16), (4096, 32, 8), (2048, 64, 1))
workload("count_triangles", lambda nodes, degree, edges: (
             (*sorted_graph(nodes, degree), integers(2 * edges, nodes), zeros(edges, np.int32)), edges // 256, 256),
         (2000, 100, 64 * K), (100000, 16, M), (1000000, 6, M))
workload("sha1_rounds", lambda messages, grid, block: ((zeros(grid * block, np.uint32), messages), grid, block),
         (100, 64, 32), (1, 8192, 256), (30, 1056, 128))
workload("run_automaton", lambda n, length, states, block: (
             (small_bytes(n * length, 32), integers(32 * states, states), zeros(n, np.int32), length),
             n // block, block),
         (4 * K, 1000, 20, 64), (256 * K, 64, 200, 256), (64 * K, 100, 50000, 128))
workload("paged_attention", lambda heads, count, block: (
             (halves(64 * heads), halves(2048 * heads * count), integers(heads * count, heads * count),
              zeros(2 * heads * block), count), heads, block),
         (32, 256, 256), (1024, 16, 128), (256, 64, 512))
workload("route_tokens", lambda tokens, picks, block: (
             (floats(128 * tokens), zeros(tokens * picks, np.int32), picks), tokens * 32 // block, block),
         (512, 8, 128), (64 * K, 2, 256), (32 * K, 8, 1024))
workload("cast_to_fp8", lambda n, grid, block: (
             (floats(n, bfloat16), zeros(n, float8_e4m3fn), zeros(1, np.uint32), n), grid, block),
         (M, 4096, 256), (16 * M, 528, 512), (32 * M, 8192, 256))
workload("norm_gradient", lambda rows, width, block: (
             (floats(rows * width), floats(rows * width), floats(width), zeros(rows * width), width),
             rows * 32 // block, block),
         (256, 8192, 32), (8192, 768, 128), (4096, 4096, 256))
workload("selective_scan", lambda count, channels, length: (
             (floats(n := count * channels * length), floats(32 * count * length), zeros(n), channels, length),
             (channels // 128, count), 128),
         (1, 2048, 1000), (8, 4096, 256), (64, 1536, 64))
workload("wmma_convolution", lambda side, block: (
             (halves((side + 2)**2 * 64), halves(36864), zeros(side**2 * 64), side), (2 * side // block, side), block),
         (64, 32), (256, 128), (512, 256))
workload("best_codes", lambda grid, block, tiles: (
             (halves(32 * (n := grid * block * tiles)), halves(16384), zeros(n), tiles), grid, block),
         (64, 128, 2), (528, 256, 8), (4096, 128, 1))
# fmt: on


def _set_aside():
    """Draws a third of each family's kernels. The draw was made before the model was built."""
    generator, chosen = random.Random(19), set()
    for family in ("memory", "compute", "latency", "tensor"):
        kernels = sorted({launch.kernel for launch in LAUNCHES if launch.family == family})
        chosen.update(generator.sample(kernels, len(kernels) // 3))
    return frozenset(chosen)


SET_ASIDE = _set_aside()
LATEST = "workloads"  # The family that was written last, and so has had the least effect on the model.
