"""How many floating-point operations an instruction stands for. A multiply-add is two."""

import re
from typing import NamedTuple

from nbgpu.sizes import WARP_SIZE, WARPGROUP_SIZE

SCALAR = re.compile(r"(add|sub|mul|div|fma|mad|rcp|sqrt|rsqrt|sin|cos|tanh|ex2|lg2)\..*?\b(b?f(?:16|32|64))(x2)?$")
MATRIX = re.compile(r"(mma|wmma\.mma|wgmma\.mma_async)\..*\bm(\d+)n(\d+)k(\d+)\b(.*)")
TYPE = re.compile(r"\.(b?f16|tf32|f32|f64|e\dm\d|[su][48]|b1|s32)\b")
SCALAR_UNITS = {"f64": "fp64", "f32": "fp32", "f16": "fp16", "bf16": "fp16"}
TENSOR_UNITS = {"f16": "fp16", "bf16": "fp16", "tf32": "tf32", "f64": "fp64"}  # Narrower types go at fp8's rate.


class Work(NamedTuple):
    unit: str  # Such as "fp32" or "tensor fp16".
    flops: float  # For each thread.


def work_of(opcode: str) -> Work | None:
    if match := SCALAR.match(opcode):
        return Work(SCALAR_UNITS[match[2]], (2 if match[1] in ("fma", "mad") else 1) * (2 if match[3] else 1))
    if match := MATRIX.match(opcode):
        family, m, n, k, rest = match.groups()
        types = TYPE.findall(rest)
        # The first type is the result's. A `wmma` of halves names no others but the accumulator's.
        kind = "f16" if family == "wmma.mma" and len(types) == 2 else types[1]
        products = 4 if family == "mma" and (m, n, k, kind) == ("8", "8", "4", "f16") else 1
        threads = WARPGROUP_SIZE if family.startswith("wgmma") else WARP_SIZE
        return tensor_work(kind, 2 * products * int(m) * int(n) * int(k) / threads)
    return None


def tensor_work(kind: str, flops: float) -> Work:
    return Work(f"tensor {TENSOR_UNITS.get(kind, 'fp8')}", flops)
