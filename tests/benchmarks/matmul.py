"""`kernels.matmul` against cuBLAS, as PyTorch calls it. Needs a GPU and PyTorch."""

import torch

import nbgpu
from nbgpu import kernels
from tests.benchmarks.measuring import race, repeated

ROUNDS, OPERATIONS_PER_ROUND = 9, 1e13
CASES = [
    *(("bfloat16", side, side, side) for side in (1024, 2048, 4096, 8192)),
    ("float16", 4096, 4096, 4096),
    ("bfloat16", 3000, 5000, 2504),
    ("bfloat16", 4097, 4095, 4099),
    ("bfloat16", 16, 8192, 8192),
    ("bfloat16", 256, 256, 65536),
    *(("float32", side, side, side) for side in (1000, 2048, 4096, 8192)),
    ("float32", 4097, 4095, 4099),
    ("float32", 256, 256, 65536),
]


def measure(device, dtype, m, n, k):
    a, b = (torch.randn(shape, device="cuda", dtype=getattr(torch, dtype)) for shape in ((m, k), (k, n)))
    buffers = device.to_device(a), device.to_device(b)
    calls = {
        "cuBLAS": lambda: a @ b,
        "nbgpu": lambda: kernels.matmul(*buffers),
        "with tensors": lambda: kernels.matmul(a, b),
    }
    tolerance = 1e-4 if dtype == "float32" else 2e-2
    torch.testing.assert_close(torch.from_dlpack(calls["nbgpu"]()), a @ b, rtol=tolerance, atol=tolerance * k**0.5)
    count = min(max(int(OPERATIONS_PER_ROUND / (16 if dtype == "float32" else 1) / (2 * m * n * k)), 2), 500)
    seconds = race({who: repeated(device, call, count) for who, call in calls.items()}, ROUNDS)
    rates = {who: 2 * m * n * k * count / time / 1e12 for who, time in seconds.items()}
    results = (f"{who} {rate:5.1f} ({rate / rates['cuBLAS']:.2f}x)" for who, rate in rates.items())
    print(f"  {dtype:9}{m:5} x{n:5} x{k:5}  ", "   ".join(results))


if __name__ == "__main__":
    device = nbgpu.set_device("cuda")
    print(f"M x N x K, in TFLOP/s, on {device}")
    for case in CASES:
        measure(device, *case)
