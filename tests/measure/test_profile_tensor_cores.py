"""A product of M by K and K by N is 2 M N K FLOPs, whichever instruction does it."""

from pathlib import Path

import numpy as np
import pytest

import nbgpu
from nbgpu.measure.profiling.arithmetic import work_of
from nbgpu.simulator.memory import paging

WMMA = """
#include <mma.h>
using namespace nvcuda::wmma;
__global__ void product(const __half* a, float* c, int stride) {
  __shared__ alignas(32) __half tile[16 * 72];
  fragment<matrix_a, 16, 16, 16, __half, row_major> left;
  fragment<matrix_b, 16, 16, 16, __half, row_major> right;
  fragment<accumulator, 16, 16, 16, float> sums;
  fill_fragment(sums, 0);
  load_matrix_sync(left, a, 16);
  load_matrix_sync(right, tile, stride);
  mma_sync(sums, left, right, sums);
  store_matrix_sync(c, sums, 16, mem_row_major);
}
"""


@pytest.mark.parametrize(
    ("opcode", "unit", "flops", "threads"),
    [
        ("fma.rn.f32", "fp32", 2, 1),
        ("fma.rn.bf16x2", "fp16", 4, 1),
        ("div.rn.f64", "fp64", 1, 1),
        ("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", "tensor fp16", 2 * 16 * 8 * 16, 32),
        ("mma.sync.aligned.m16n8k32.row.col.satfinite.s32.s8.s8.s32", "tensor fp8", 2 * 16 * 8 * 32, 32),
        ("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32", "tensor fp16", 4 * 2 * 8 * 8 * 4, 32),
        ("wmma.mma.sync.aligned.row.col.m16n16k8.f32.tf32.tf32.f32", "tensor tf32", 2 * 16 * 16 * 8, 32),
        ("wgmma.mma_async.sync.aligned.m64n256k32.f32.e4m3.e5m2", "tensor fp8", 2 * 64 * 256 * 32, 128),
    ],
)
def test_an_opcode_tells_its_work(opcode, unit, flops, threads):
    assert work_of(opcode) == (unit, flops / threads)


@pytest.mark.parametrize("opcode", ["add.s32", "mad.lo.s32", "cvt.rn.f32.f64", "setp.lt.f32", "mov.f32"])
def test_other_instructions_are_no_flops(opcode):
    assert work_of(opcode) is None


@pytest.mark.parametrize(("stride", "conflicts"), [(64, 4 * 7), (72, 0)])
def test_wmma(device, kernel_from, stride, conflicts):
    a, c = np.ones(256, np.float16), np.zeros(256, np.float32)
    report = nbgpu.profile(kernel_from(WMMA), a, c, stride, grid_dim=1, block_dim=32)
    assert [report.lines[line].global_sectors for line in (10, 13)] == [a.nbytes // 32, c.nbytes // 32]
    assert (report.lines[11].bank_conflicts, report.lines[12].tensor_flops) == (conflicts, 2 * 16**3)


def test_tma_and_tcgen05(monkeypatch):
    monkeypatch.setattr(paging, "COPIED_WHOLE_BYTES", 0)
    nbgpu.set_device("sim:B200")
    kernel = nbgpu.compile(Path(nbgpu.kernels.__file__).with_name("matmul_blackwell.cu")).matmul_blackwell
    m, n, k = 256, 64, 128
    a, b, c = (np.ones((1, 1, *shape), np.float16) for shape in [(m, k), (k, n), (m, n)])
    maps = nbgpu.TensorMap(a, (1, 1, 128, 64), swizzle=128), nbgpu.TensorMap(b, (1, 1, 64, 64), swizzle=128)
    launch = {"grid_dim": 2, "block_dim": 192, "cluster_dim": 1, "shared_mem_bytes": 2 * 128 * (128 + 64) + 1024}
    instance = kernel[np.float16, np.float16, "Major::k", "Major::mn", np.float16, 64, 2, 1]
    report = nbgpu.profile(instance, *maps, c, None, None, 1, (m, n, k, 1, 1, 1, *[(0, 0, 0, 0)] * 4), **launch)
    assert (report.totals.tensor_flops, report.roofline.unit) == (2 * m * n * k, "tensor fp16")
    assert report.totals.ideal_sectors == (a.nbytes + 2 * b.nbytes + c.nbytes) // 32
    assert (c == 1).all()
