"""Reruns a cell 10,000 times, and shows what the process and the device hold along the way."""

import gc

import psutil
from IPython.core.interactiveshell import InteractiveShell

import nbgpu

KERNEL = "__global__ void bump(int* x) { x[threadIdx.x] += 1; }"
CELL = """
values, stream = device.to_device(np.zeros(1 << 16, np.int32)), device.create_stream()
bump(values, grid_dim=1, block_dim=32, stream=stream)
stream.record_event()
assert values[0] == 1
"""

if __name__ == "__main__":
    shell = InteractiveShell.instance()
    shell.run_cell("%load_ext nbgpu\nimport nbgpu, numpy as np\ndevice = nbgpu.context()")
    for count in range(1, 10_001):
        shell.run_cell_magic("gpu_kernel", "", KERNEL)
        exec(CELL, shell.user_ns)
        if count in (1000, 5000, 10_000):
            gc.collect()
            free_bytes, total_bytes = nbgpu.context().get_memory_info()
            print(
                f"{count:6} runs: process {psutil.Process().memory_info().rss >> 20} MiB, device "
                f"{total_bytes - free_bytes >> 20} MiB"
            )
