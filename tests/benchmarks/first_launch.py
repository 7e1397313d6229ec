"""What the sample adds to the first launch of a kernel that no cache holds. Needs a GPU."""

import statistics
import time
import uuid
import warnings

import numpy as np

import nbgpu
from nbgpu.runtime.launch import first_launch

SIDE = 4096
SIGNATURE = "__global__ void k(const float* a, const float* b, float* c, int n)"
ADD = "int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < n * n) c[i] = a[i] + b[i];"
TREE = """__shared__ float s[256]; int t = threadIdx.x; s[t] = a[blockIdx.x * 256 + t];
for (int gap = 128; gap; gap /= 2) { BARRIER if (t < gap) s[t] += s[t + gap]; }
if (!t) c[blockIdx.x] = s[0];"""
PLACE = "int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * blockDim.y + y, column = blockIdx.x * blockDim.x + x;"
NAIVE = f"""{PLACE} float sum = 0;
for (int i = 0; i < n; i++) sum += a[row * n + i] * b[i * n + column];
c[row * n + column] = sum;"""
TILED = f"""{PLACE} __shared__ float p[TILE][TILE], q[TILE][TILE]; float sum = 0;
for (int start = 0; start < n; start += TILE) {{
  p[y][x] = a[row * n + start + x], q[y][x] = b[(start + y) * n + column];
  __syncthreads();
  for (int i = 0; i < TILE; i++) sum += p[y][i] * q[i][x];
  BARRIER
}}
c[row * n + column] = sum;"""
UNROLLED = """float v = a[threadIdx.x];
#pragma unroll
for (int i = 0; i < STEPS; i++) v = v * b[i] + 1;
c[blockIdx.x * 256 + threadIdx.x] = v;"""
LINE = {"grid_dim": SIDE * SIDE // 256, "block_dim": 256}


def square(tile):
    return {"grid_dim": (SIDE // tile,) * 2, "block_dim": (tile, tile)}


def cases():
    yield "add", ADD, LINE
    yield "naive matmul", NAIVE, square(16)
    for label, barrier in (("", "__syncthreads();"), (", a barrier short", "")):
        yield f"tree sum{label}", TREE.replace("BARRIER", barrier), LINE
        yield f"matmul in tiles of 16{label}", TILED.replace("BARRIER", barrier).replace("TILE", "16"), square(16)
    for steps in (60, 1000):
        body = UNROLLED.replace("STEPS", str(steps))
        yield f"{steps} unrolled loads", body, LINE
        yield f"{steps} unrolled loads, and then a race", f"{body} c[0] += v;", LINE


def main():
    device, added = nbgpu.set_device("cuda"), []
    arrays = [device.to_device(np.random.default_rng(0).random(SIDE * SIDE, np.float32)) for _ in range(3)]

    def timed(method):
        def call(*args):
            start = time.perf_counter()
            method(*args)
            added[-1] += 1000 * (time.perf_counter() - start)

        return call

    sample = first_launch.Sample
    sample.start, sample.__exit__ = timed(sample.start), timed(sample.__exit__)
    print(f"{'kernel':40} instructions  added ms: median  most  ends after ms  warnings: in the call  in all")
    for name, body, shape in cases():
        added.clear()
        ends, in_call = [], 0
        with warnings.catch_warnings(record=True, action="always", category=nbgpu.KernelWarning) as caught:
            for _ in range(3):
                kernel = nbgpu.compile(f"{SIGNATURE} {{ {body} }}\n__device__ int v{uuid.uuid4().hex};").k
                added.append(0)
                start, before = time.perf_counter(), len(caught)
                kernel(*arrays, SIDE, **shape)
                in_call += len(caught) - before
                first_launch.wait_for_samples()
                ends.append(1000 * (time.perf_counter() - start))
        count = kernel.entry().build.binary.program.instruction_count(kernel.entry().symbol)
        times = f"{statistics.median(added):17.0f} {max(added):5.0f} {statistics.median(ends):14.0f}"
        print(f"{name:40} {count:12} {times} {in_call:22} {len(caught):7}", flush=True)


if __name__ == "__main__":
    main()
