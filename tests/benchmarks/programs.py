"""Times whole programs and wrapped kernels beside their own tools, on a GPU: `python -m tests.benchmarks.programs`."""

import contextlib
import functools
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import nbgpu
from nbgpu.programs.nvcc import find_nvcc

ROUNDS = 3
SAXPY = r"""#include <chrono>
#include <iostream>
#include <vector>
__global__ void saxpy(float a, const float* x, float* y, int count) {
  int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) y[index] += a * x[index] + EDIT;
}
int main(int, char** argv) {
  int count = atoi(argv[1]), launches = atoi(argv[2]);
  std::vector<float> host(count, 1);
  float *x, *y;
  for (float** array : {&x, &y}) {
    cudaMalloc(array, count * sizeof(float));
    cudaMemcpy(*array, host.data(), count * sizeof(float), cudaMemcpyHostToDevice);
  }
  saxpy<<<(count + 255) / 256, 256>>>(2, x, y, count);
  cudaDeviceSynchronize();
  auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < launches; ++i) saxpy<<<(count + 255) / 256, 256>>>(2, x, y, count);
  cudaDeviceSynchronize();
  std::cout << std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  cudaMemcpy(host.data(), y, count * sizeof(float), cudaMemcpyDeviceToHost);
}"""


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def show(row, ours, theirs, unit="s"):
    print(f"{row:<44} {ours:8.2f} {unit:<2} {theirs:8.2f} {unit:<2} {ours / theirs:5.2f}x", flush=True)


def time_programs(folder):
    source, binary = folder / "saxpy.cu", folder / "saxpy"

    def output(*command):
        return subprocess.run(command, capture_output=True, check=True).stdout

    def natively(*args):
        output(find_nvcc(), f"-arch={nbgpu.context().info.arch_name}", source, "-o", binary)
        return output(binary, *args)

    def in_session(*args):
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return nbgpu.run(source, args=args).stdout

    def by_command(*args):
        return output(sys.executable, "-m", "nbgpu", "run", source, "--", *args)

    def after_edit(way):
        source.write_text(SAXPY.replace("EDIT", str(time.time_ns() % 10**6)))
        return seconds(lambda: way("1000000", "1"))

    after_edit(in_session)  # The first program of all also builds the loader.
    rounds = [[after_edit(way) for way in (natively, by_command, in_session)] for _ in range(ROUNDS)]
    native, command, session = map(statistics.median, zip(*rounds))
    show("Edit to output: nbgpu.run, nvcc", session, native)
    show("Edit to output: nbgpu run, nvcc", command, native)
    unchanged = seconds(lambda: in_session("1000000", "1"))
    show("Unchanged: nbgpu.run, the built program", unchanged, seconds(lambda: output(binary, "1000000", "1")))
    for title, added, count, launches in (
        ("A small launch", "1", 1000, 20000),
        ("The same, with an index read from memory", "x[int(x[index])]", 1000, 20000),
        ("A large launch", "1", 1 << 26, 200),
    ):
        source.write_text(SAXPY.replace("EDIT", added))
        each = [1e6 * float(way(str(count), str(launches))) / launches for way in (in_session, natively)]
        show(title, *each, "µs")


def time_wrapped():
    import torch
    import triton
    import triton.language as tl
    from numba import cuda

    @triton.jit
    def in_triton(x, y, count, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + offsets, 2 * tl.load(x + offsets, offsets < count), offsets < count)

    @cuda.jit
    def in_numba(x, y):
        index = cuda.grid(1)
        if index < x.size:
            y[index] = 2 * x[index]

    def microseconds(launch, repeats=1000):
        launch()
        torch.cuda.synchronize()
        return 1e6 * seconds(lambda: [*(launch() for _ in range(repeats)), torch.cuda.synchronize()]) / repeats

    def compare(count):
        tensors = [torch.ones(count, device="cuda") for _ in range(2)]
        arrays = [cuda.to_device(np.ones(count, np.float32)) for _ in range(2)]
        blocks = triton.cdiv(count, 1024)
        for name, function, call in (
            ("Triton", in_triton, lambda kernel: kernel[(blocks,)](*tensors, count, BLOCK=1024)),
            ("Numba, tensors", in_numba, lambda kernel: kernel[blocks, 1024](*tensors)),
            ("Numba, its arrays", in_numba, lambda kernel: kernel[blocks, 1024](*arrays)),
        ):
            times = [microseconds(functools.partial(call, kernel)) for kernel in (nbgpu.wrap(function), function)]
            show(f"{name}, {count} floats: wrapped, not", *times, "µs")

    compare(1 << 17)
    compare(1 << 26)


if __name__ == "__main__":
    print(nbgpu.set_device("cuda"))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NBGPU_CACHE_DIR"] = scratch
        if "wrapped" not in sys.argv:
            time_programs(Path(scratch))
        if "programs" not in sys.argv:
            time_wrapped()
