"""Tuned kernels, written with the primitives. The `.cu` files in this folder are meant to be read.

A NumPy array gives a NumPy array. An array on a device gives a `DeviceBuffer` there, without waiting.

Each public function has a planner, which `plan_of` calls. The planner sees an `Operand` for each array (its shape,
strides, type and alignment) and a `Target` (the device and stream). It checks them, picks kernels and tiles, and
returns a plan: a function that only allocates and launches. Later calls with the same layouts go straight to the
plan. An operand that a kernel cannot take as it lies is first copied, by `staging`.

For `matmul(x, w.T)` with x of (4, 8, 4096) and w of (14336, 4096) on an H100, `products` folds the batch into 32 rows,
and sees that both operands run along K. `product_choice` lists the designs of each kernel that could do it, and
`product_costs` prices them. The cheapest swaps the operands, since wgmma's 64 rows would be half empty, and has tiles
of 128 by 32. `product_designs` then binds `matmul_hopper.cu` to 112 blocks, and to its tensor maps.
"""

from nbgpu.kernels.flash_attention import attention
from nbgpu.kernels.operations import prefix_sum, random_uniform, sum, transpose
from nbgpu.kernels.products import matmul
from nbgpu.kernels.rows import layer_norm, softmax

__all__ = ["attention", "layer_norm", "matmul", "prefix_sum", "random_uniform", "softmax", "sum", "transpose"]
