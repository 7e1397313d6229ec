"""What one launch costs the host. Needs a GPU, nvcc, CuPy, PyTorch and Triton."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import cupy
import numpy as np
import torch
import triton
from cuda import core
from triton import language

import nbgpu
from tests.benchmarks.measuring import race, report

COUNT, ROUNDS, SIZE = 5000, 21, 1000
KERNEL = """__global__ void saxpy(float a, const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += a * x[i];
}"""
HOST = """
extern "C" void run(const float* x, float* y, int n, int count) {
  for (int i = 0; i < count; i++) saxpy<<<4, 256>>>(2.0f, x, y, n);
  cudaDeviceSynchronize();
}"""


def with_cpp(x, y):
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "launch.cu"), Path(folder, "launch.so")
        source.write_text(KERNEL + HOST)
        subprocess.run(
            ["nvcc", "-O2", "-arch=native", "-shared", "-Xcompiler=-fPIC", source, "-o", library], check=True
        )
        run = ctypes.CDLL(library).run
    return lambda: run(ctypes.c_void_p(x.data.ptr), ctypes.c_void_p(y.data.ptr), SIZE, COUNT)


def with_nbgpu(x, y):
    saxpy = nbgpu.compile(KERNEL).saxpy

    def run():
        for _ in range(COUNT):
            saxpy(2.0, x, y, SIZE, grid_dim=4, block_dim=256)
        nbgpu.context().synchronize()

    return run


def with_cupy(x, y):
    saxpy = cupy.RawKernel('extern "C" ' + KERNEL, "saxpy")

    def run():
        for _ in range(COUNT):
            saxpy((4,), (256,), (np.float32(2.0), x, y, np.int32(SIZE)))
        cupy.cuda.Device().synchronize()

    return run


def with_cuda_core(x, y):
    gpu = core.Device()
    gpu.set_current()
    stream, configuration = gpu.create_stream(), core.LaunchConfig(grid=4, block=256)
    program = core.Program('extern "C" ' + KERNEL, "c++", core.ProgramOptions(arch=f"sm_{gpu.arch}"))
    saxpy = program.compile("cubin").get_kernel("saxpy")

    def run():
        for _ in range(COUNT):
            core.launch(stream, configuration, saxpy, np.float32(2.0), x.data.ptr, y.data.ptr, np.int32(SIZE))
        stream.sync()

    return run


@triton.jit
def triton_saxpy(a, x, y, n):
    i = language.program_id(0) * 256 + language.arange(0, 256)
    language.store(y + i, language.load(y + i, i < n) + a * language.load(x + i, i < n), i < n)


def with_triton(x, y):
    def run():
        for _ in range(COUNT):
            triton_saxpy[(4,)](2.0, x, y, SIZE)
        torch.cuda.synchronize()

    return run


def to_tensor(array):
    return torch.as_tensor(array, device="cuda")


def main():
    device = nbgpu.set_device("cuda")
    entrants = {
        "C++": (with_cpp, cupy.asarray),
        "nbgpu": (with_nbgpu, device.to_device),
        "cuda.core": (with_cuda_core, cupy.asarray),
        "CuPy": (with_cupy, cupy.asarray),
        "nbgpu, CuPy arrays": (with_nbgpu, cupy.asarray),
        "nbgpu, PyTorch tensors": (with_nbgpu, to_tensor),
        "Triton, PyTorch tensors": (with_triton, to_tensor),
    }
    contestants, results = {}, []
    for name, (prepare, to_device) in entrants.items():
        x, y = to_device(np.ones(SIZE, np.float32)), to_device(np.zeros(SIZE, np.float32))
        cupy.cuda.Device().synchronize()
        contestants[name] = prepare(x, y)
        results.append((x, y))
    seconds = race(contestants, ROUNDS)
    for _, y in results:
        assert float(y[SIZE - 1]) == 2 * COUNT * (ROUNDS + 1)
    report(f"One launch, on {device}", seconds, "C++", "µs", COUNT)


if __name__ == "__main__":
    main()
