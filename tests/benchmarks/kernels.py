"""The ready-made kernels on chosen shapes, as `contests` times them. Name some groups, or none for all."""

import sys

import torch

import nbgpu
from tests.benchmarks import contests
from tests.benchmarks.contests import FP8, attention, matmul, one_array, random_uniform

HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32
ONE_ARRAY = ("sum", "prefix_sum", "transpose", "softmax", "layer_norm")
ROUND_SECONDS = 4e-3
GROUPS = {
    "matmul": lambda: [
        *(matmul(BFLOAT, side, side, side) for side in (1024, 1536, 4096, 8192)),
        *(matmul(BFLOAT, *sides) for sides in [(1, 4096, 4096), (128, 4096, 14336), (65536, 128, 128)]),
        *(matmul(BFLOAT, *sides) for sides in [(16, 8192, 8192), (256, 256, 65536), (4097, 4095, 4099)]),
        *(matmul(BFLOAT, *sides, "NT") for sides in [(4096, 4096, 4096), (1, 4096, 4096), (128, 4096, 14336)]),
        matmul(BFLOAT, 4096, 4096, 4096, "TN"),
        matmul(BFLOAT, 1024, 1024, 1024, batch=(32,)),
        matmul(BFLOAT, 512, 512, 128, "NT", batch=(8, 32)),
        matmul(FP8, 4096, 4096, 4096, "NT"),
        *(matmul(FLOAT, *sides) for sides in [(1, 4096, 4096), (100_000, 16, 64), (1000,) * 3, (4096,) * 3]),
    ],
    "attention": lambda: [
        *(attention(BFLOAT, 4, 32, 32, 4096, 4096, 128, causal) for causal in (False, True)),
        *(attention(BFLOAT, 16, 32, 32, 1024, 1024, 64, causal) for causal in (False, True)),
        attention(BFLOAT, 8, 32, 8, 1, 8192, 128, False),
    ],
    "arrays": lambda: [
        *(one_array("transpose", shape, FLOAT) for shape in [(2**24, 3), (3, 2**24)]),
        one_array("softmax", (4096, 50257), BFLOAT),
        one_array("softmax", (1, 2**24), FLOAT),
        *(one_array(name, (16384, 4096), dtype) for name in ONE_ARRAY for dtype in (FLOAT, HALF)),
        random_uniform((16384, 4096), FLOAT),
    ],
    "small": lambda: [
        *(one_array(name, (side, side), FLOAT) for name in ONE_ARRAY for side in (32, 1000)),
        *(random_uniform((side, side), FLOAT) for side in (32, 1000)),
        *(matmul(dtype, side, side, side) for dtype in (BFLOAT, FLOAT) for side in (32, 256)),
        attention(BFLOAT, 1, 8, 8, 128, 128, 64, True),
    ],
}

if __name__ == "__main__":
    print(nbgpu.set_device("cuda"))
    for group in sys.argv[1:] or GROUPS:
        for contest in contests.prepare(GROUPS[group]()):
            contests.run(contest, ROUND_SECONDS)
