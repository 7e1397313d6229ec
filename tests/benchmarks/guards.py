"""What checking a launch costs. Needs a GPU."""

import numpy as np

import nbgpu
from tests.benchmarks.measuring import race, report

SOURCE = """
__global__ void add(const float* a, const float* b, float* c, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) c[i] = a[i] + b[i];
}
__global__ void matmul(const float* a, const float* b, float* c, int n) {
  int row = blockIdx.y * blockDim.y + threadIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x;
  float sum = 0;
  for (int k = 0; k < n; k++) sum += a[row * n + k] * b[k * n + column];
  c[row * n + column] = sum;
}"""


def compare(title, kernel, count, size, expected, **shape):
    device = nbgpu.context()
    a, b, c = (device.enqueue_create_buffer(count, np.float32) for _ in range(3))
    a[:], b[:] = 1.5, 2.25

    def launch(check):
        return lambda: (kernel(a, b, c, size, **shape, check=check), device.synchronize())

    for check in ("never", "always"):
        c[:] = 0
        launch(check)()
        assert c[0] == c[-1] == expected
    report(f"{title}, on {device}", race({"plain": launch("never"), "checked": launch("always")}, 21), "plain", "ms")


if __name__ == "__main__":
    nbgpu.set_device("cuda")
    module = nbgpu.compile(SOURCE)
    compare("An add of 2^28 floats", module.add, 1 << 28, 1 << 28, 3.75, grid_dim=1 << 20, block_dim=256)
    compare(
        "A naive matmul of 2048", module.matmul, 2048**2, 2048, 2048 * 3.375, grid_dim=(128, 128), block_dim=(16, 16)
    )
