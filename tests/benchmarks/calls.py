"""What each way of calling costs the host, beside its peer. Needs a GPU, nvcc, CuPy, PyTorch and JAX.

    python -m tests.benchmarks.calls [WORD ...]    # Only the rows whose titles have one of the words.

Each row is a statement as users type it, with default settings. It runs in a loop, and then the GPU is waited for.
"""

import contextlib
import ctypes
import io
import itertools
import os
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from typing import NamedTuple

import cupy
import jax
import numpy as np
import torch
from IPython.core.interactiveshell import InteractiveShell

import nbgpu
from tests.benchmarks import edit
from tests.benchmarks.measuring import race

ROUNDS, SIZE = 11, 1000
BODY = "{ int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < n) y[i] += a * x[i]; }"
SAXPY = f"__global__ void saxpy(float a, const float* x, float* y, int n) {BODY}\n"
OTHERS = f"""
template <typename T> __global__ void any(T a, const T* x, T* y, int n) {BODY}
__global__ void scatter(float a, const int* places, float* y, int n)
  {BODY.replace("y[i] += a * x[i]", "y[places[i]] += a")}
struct Job {{ float a; const float* x; float* y; int n; }};
__global__ void packed(Job job) {{ auto [a, x, y, n] = job; {BODY} }}
"""
TILED = (
    """#include <nbgpu/tma.cuh>
__global__ void tiled(const __grid_constant__ gpu::tma::Map<> map, const float* x, float* y, int n) {
  const float a = 2;"""
    + BODY
    + "}"
)
HOST = """extern "C" void run(const float* x, float* y, int n, int count) {
  for (int i = 0; i < count; i++) saxpy<<<4, 256>>>(2.0f, x, y, n);
}"""


class Row(NamedTuple):
    title: str
    ours: str
    peer: str  # Its name.
    theirs: str
    target: float | None  # How many times as fast as the peer.
    count: int = 2000


SHAPE = "grid_dim=4, block_dim=256"
RAW = "raw((4,), (256,), (np.float32(2.0), cx, cy, np.int32(1000)))"
SIZED = RAW.replace("1000", "next({})")
ON_HOST = (
    "dy = cupy.asarray(hy); raw((4,), (256,), (np.float32(2.0), cupy.asarray(hx), dy, np.int32(1000))); dy.get(out=hy)"
)
ROWS = [
    Row("Buffers, by position", f"saxpy(2.0, x, y, 1000, {SHAPE})", "C++", "", 0.8),
    Row("Buffers, by position", f"saxpy(2.0, x, y, 1000, {SHAPE})", "CuPy", RAW, 1.5),
    Row("With other buffers each time", f"saxpy(2.0, next(inputs), y, 1000, {SHAPE})", "C++", "", None),
    Row(
        "With other buffers each time",
        f"saxpy(2.0, next(inputs), y, 1000, {SHAPE})",
        "CuPy",
        RAW.replace("cx", "next(cinputs)"),
        None,
    ),
    Row(
        "With one of 500 sizes", f"saxpy(2.0, x, y, next(few_sizes), {SHAPE})", "CuPy", SIZED.format("few_sizes"), None
    ),
    Row(
        "On 2^20 elements",
        "saxpy(2.0, long_x, long_y, 1 << 20, grid_dim=4096, block_dim=256)",
        "CuPy",
        "raw((4096,), (256,), (np.float32(2.0), long_cx, long_cy, np.int32(1 << 20)))",
        None,
    ),
    Row("With a guard that stays", f"scatter(2.0, places, y, 1000, {SHAPE})", "CuPy", RAW, None),
    Row("On a stream", f"saxpy(2.0, x, y, 1000, {SHAPE}, stream=stream)", "CuPy", RAW[:-1] + ", stream=cstream)", 1.5),
    Row("enqueue_function", f"device.enqueue_function(saxpy, 2.0, x, y, 1000, {SHAPE})", "CuPy", RAW, 1.5),
    Row("Arguments by name", f"saxpy(a=2.0, x=x, y=y, n=1000, {SHAPE})", "CuPy", RAW, 1),
    Row("A struct, as a tuple", f"packed((2.0, x, y, 1000), {SHAPE})", "CuPy", RAW, 1),
    Row("A struct, as a dict", f"packed(dict(a=2.0, x=x, y=y, n=1000), {SHAPE})", "CuPy", RAW, 1),
    Row("A template, deduced", f"any(2.0, x, y, 1000, {SHAPE})", "CuPy", RAW, 1.2),
    Row("A template, in brackets", f"any[np.float32](2.0, x, y, 1000, {SHAPE})", "CuPy", RAW, 1.2),
    Row(
        "Slices made in the call",
        f"saxpy(2.0, x[:1000], y[:1000], 1000, {SHAPE})",
        "CuPy",
        RAW.replace("cx, cy", "cx[:1000], cy[:1000]"),
        1,
    ),
    Row("A tensor map", f"tiled(tiles, x, y, 1000, {SHAPE})", "CuPy", RAW, None),
    Row("CuPy's arrays", f"saxpy(2.0, cx, cy, 1000, {SHAPE})", "CuPy", RAW, None),
    Row("PyTorch's tensors", f"saxpy(2.0, tx, ty, 1000, {SHAPE})", "PyTorch", "ty.add_(tx, alpha=2.0)", None),
    Row(
        "A new tensor size at each call",
        "n = next(sizes); saxpy(2.0, wide_x[:n], wide_y[:n], n, grid_dim=-(-n // 256), block_dim=256)",
        "PyTorch",
        "n = next(sizes); wide_y[:n].add_(wide_x[:n], alpha=2.0)",
        0.9,
    ),
    Row(
        "The same, sliced beforehand",
        "a, b, n = next(pairs); saxpy(2.0, a, b, n, grid_dim=-(-n // 256), block_dim=256)",
        "PyTorch",
        "a, b, n = next(pairs); b.add_(a, alpha=2.0)",
        0.9,
    ),
    Row(
        "The same, each size three times",
        "a, b, n = next(thrice); saxpy(2.0, a, b, n, grid_dim=-(-n // 256), block_dim=256)",
        "PyTorch",
        "a, b, n = next(thrice); b.add_(a, alpha=2.0)",
        0.9,
    ),
    Row("Small NumPy arrays", f"saxpy(2.0, hx, hy, 1000, {SHAPE})", "CuPy", ON_HOST, 2, 500),
    Row(
        "NumPy arrays of a new size",
        f"n = next(few_sizes); saxpy(2.0, hx[:n], hy[:n], n, {SHAPE})",
        "CuPy",
        "n = next(few_sizes); " + ON_HOST.replace("hx", "hx[:n]").replace("hy", "hy[:n]").replace("1000", "n"),
        None,
        500,
    ),
    Row(
        "Tensors on the CPU",
        f"saxpy(2.0, ux, uy, 1000, {SHAPE})",
        "CuPy",
        ON_HOST.replace("hx", "ux.numpy()").replace("hy", "uy.numpy()"),
        None,
        500,
    ),
    Row(
        "A JAX array", f"saxpy(2.0, jx, y, 1000, {SHAPE})", "CuPy", RAW.replace("cx", "cupy.from_dlpack(jx)"), None, 500
    ),
    Row("There and back, 4 KB", "device.to_device(hx).to_numpy()", "CuPy", "cupy.asarray(hx).get()", 1.5, 500),
    Row("There and back, 4 MB", "device.to_device(medium).to_numpy()", "CuPy", "cupy.asarray(medium).get()", 2, 20),
    Row("There and back, 1 GiB", "device.to_device(large).to_numpy()", "CuPy", "cupy.asarray(large).get()", 6.5, 1),
    Row("Allocating", "device.enqueue_create_buffer(1000, np.float32)", "CuPy", "cupy.empty(1000, np.float32)", 0.8),
]


def make_scope(device):
    module, random = nbgpu.compile(SAXPY + OTHERS + TILED), np.random.default_rng()
    hx, hy = np.ones(SIZE, np.float32), np.zeros(SIZE, np.float32)
    wide_x, wide_y = torch.ones(1 << 17, device="cuda"), torch.zeros(1 << 17, device="cuda")
    # Three rows take sizes. Each has more than it makes calls, so that none comes back.
    sizes, other_sizes, more_sizes = np.split(1 + random.permutation(120_000), [50_000, 100_000])
    scope = {name: module[name] for name in module} | {"np": np, "cupy": cupy, "device": device, "hx": hx, "hy": hy}
    scope |= {"x": device.to_device(hx), "y": device.to_device(hy), "cx": cupy.asarray(hx), "cy": cupy.asarray(hy)}
    scope |= {"tx": wide_x[:SIZE], "ty": wide_y[:SIZE], "wide_x": wide_x, "wide_y": wide_y}
    scope |= {
        "sizes": itertools.cycle(sizes.tolist()),
        "pairs": itertools.cycle([(wide_x[:n], wide_y[:n], n) for n in other_sizes.tolist()]),
        "thrice": itertools.cycle([item for n in more_sizes.tolist() for item in [(wide_x[:n], wide_y[:n], n)] * 3]),
    }
    scope |= {"ux": torch.from_numpy(hx), "uy": torch.from_numpy(hy), "jx": jax.numpy.ones(SIZE)}
    scope |= {"few_sizes": itertools.cycle(range(500, SIZE)), "places": device.to_device(np.arange(SIZE, dtype="i4"))}
    for name, value in (("x", 1), ("y", 0)):
        scope[f"long_{name}"] = device.to_device(np.full(1 << 20, value, np.float32))
        scope[f"long_c{name}"] = cupy.full(1 << 20, value, np.float32)
    scope |= {"inputs": itertools.cycle([device.to_device(hx) for _ in range(7)])}
    scope |= {"cinputs": itertools.cycle([cupy.asarray(hx) for _ in range(7)])}
    scope |= {"stream": device.create_stream(), "cstream": cupy.cuda.Stream()}
    scope |= {"medium": random.random(1 << 20, np.float32), "large": np.arange(1 << 28, dtype=np.int32)}
    scope["tiles"] = nbgpu.TensorMap(device.to_device(np.zeros((64, 64), np.float32)), (8, 8))
    return scope | {"raw": cupy.RawKernel('extern "C" ' + SAXPY, "saxpy")}


def cpp_loop(scope, count):
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "launch.cu"), Path(folder, "launch.so")
        source.write_text(SAXPY + HOST)
        subprocess.run(
            ["nvcc", "-O2", "-arch=native", "-shared", "-Xcompiler=-fPIC", source, "-o", library], check=True
        )
        run = ctypes.CDLL(library).run
    return lambda: run(ctypes.c_void_p(scope["cx"].data.ptr), ctypes.c_void_p(scope["cy"].data.ptr), SIZE, count)


def check(statement, scope):
    """A copy must come back whole, and a launch must add 2 to the first element of one of the outputs."""

    def total():
        torch.cuda.synchronize()
        return sum(float(scope[name][0]) for name in ("y", "cy", "long_y", "long_cy", "wide_y", "hy"))

    if statement.endswith((".to_numpy()", ".get()")):
        assert np.array_equal(eval(statement, scope), scope[statement.partition("(")[2].partition(")")[0]]), statement
    elif "1000, np.float32)" not in statement:
        before = total()
        exec(statement, scope)
        assert total() == before + 2, statement


def seconds_each(row, scope):
    def loop(statement):
        if not statement:
            return cpp_loop(scope, row.count)
        check(statement, scope)
        timer = timeit.Timer(statement, "import gc; gc.enable()", globals=scope)
        return lambda: timer.timeit(row.count)

    def waited(run):
        return lambda: (run(), torch.cuda.synchronize())

    seconds = race({"ours": waited(loop(row.ours)), "theirs": waited(loop(row.theirs))}, ROUNDS if row.count > 1 else 3)
    if row.count > 1:
        check(row.ours, scope)  # By now it takes its quickest path.
    return seconds["ours"] / row.count, seconds["theirs"] / row.count


def edit_seconds(mode):
    """Compiles a new version of a plain kernel, launches it, and reads the result."""
    shell = InteractiveShell.instance()
    with contextlib.redirect_stdout(io.StringIO()):
        shell.run_line_magic("load_ext", "nbgpu")
    return race(
        {"ours": edit.with_nbgpu(shell, edit.PLAIN, check=mode), "theirs": edit.with_cupy(edit.PLAIN)}, ROUNDS
    ).values()


def show(title, ours, theirs, peer, target):
    verdict = "" if target is None else f"{target:7.2f}{'  missed' * (theirs / ours < target)}"
    print(f"{title:32} {1e6 * ours:10.2f} {1e6 * theirs:10.2f} {peer:8} {theirs / ours:5.2f}{verdict}", flush=True)


def main(words):
    def is_wanted(title):
        return not words or any(word in title for word in words)

    device = nbgpu.set_device("cuda")
    scope = make_scope(device)
    print(f"Medians in µs, on {device}\n{'':32} {'nbgpu':>10} {'peer':>10} {'':8} speed target")
    for row in ROWS:
        if is_wanted(row.title):
            show(row.title, *seconds_each(row, scope), row.peer, row.target)
    for mode, allowance in (("auto", 0.1), ("never", 0)):  # The seconds that it may take beyond CuPy's.
        if is_wanted(title := f'Edit to result, check="{mode}"'):
            ours, theirs = edit_seconds(mode)
            show(title, ours, theirs, "CuPy", theirs / (theirs + allowance))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        os.environ["NBGPU_CACHE_DIR"] = os.environ["CUPY_CACHE_DIR"] = caches
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        main(sys.argv[1:])
