"""A finding's cure is followed to the letter: the kernel must then give the same answer, with no conflicts."""

import re

import numpy as np
import pytest

import nbgpu

TRANSPOSE = """
__global__ void k(const {type}* x, {type}* y) {{
  __shared__ {type} tile{shape};
  int a = threadIdx.x, b = threadIdx.y;
  tile{write} = x[b * blockDim.x + a];
  __syncthreads();
  y[b * blockDim.x + a] = tile{read};
}}
"""
MATRICES = """
#include <cuda_fp16.h>
#include <mma.h>
#include <nbgpu/mma.cuh>
namespace wmma = nvcuda::wmma;
__global__ void k(const half* x, half* y) {{
  __shared__ __align__(32) half tile[16][64];
  for (int i = threadIdx.x; i < 128; i += 32) *(int4*)&tile[i / 8][i % 8 * 8] = ((const int4*)x)[i];
  __syncwarp();
  for (int k = 0; k < 64; k += 16) {{
    {load}
    y[k * 2 + threadIdx.x] = first;
  }}
}}
"""
LOADS = {
    "ldmatrix": "gpu::mma::A<half, 16, 16> a; gpu::mma::load_matrix(a, &tile[0][k], sizeof(tile[0]) / 2);"
    "half first = a[0];",
    "wmma": "wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> a;"
    "wmma::load_matrix_sync(a, &tile[0][k], sizeof(tile[0]) / 2); half first = a.x[0];",
}
STENCIL = """
__global__ void stencil(const float* x, float* y, int n) {
  int column = blockIdx.x * 32 + threadIdx.x, row = blockIdx.y * 8 + threadIdx.y, i = row * n + column;
  if (row > 0 && column > 0 && row < n - 1 && column < n - 1) {
    float sides = x[i - 1] + x[i + 1];
    y[i] = sides + x[i - n] + x[i + n];
  }
}
__global__ void shifted(const float* x, float* y, int n) { y[threadIdx.x] = x[threadIdx.x + 1]; }
__global__ void clamp(float* x) {
  if (x[threadIdx.x] > 0) x[threadIdx.x] = 0;
}
__global__ void invert(unsigned char* image) { image[threadIdx.y * 256 + threadIdx.x] ^= 255; }
__global__ void areas(const float* x, float* y) { y[threadIdx.x] = x[2 * threadIdx.x] * x[2 * threadIdx.x + 1]; }
__global__ void paired_areas(const float* x, float* y) {
  float2 pair = ((const float2*)x)[threadIdx.x];
  y[threadIdx.x] = pair.x * pair.y;
}
__global__ void look_up(const float* x, const int* places, float* y) { y[threadIdx.x] = x[places[threadIdx.x]]; }
__global__ void wasteful(const float* x, float* y, int stride, int rounds) {
  __shared__ float tile[32][32];
  int i = blockIdx.x * 256 + threadIdx.x;
  for (int row = threadIdx.x / 32; row < 32; row += 8) tile[row][i % 32] = x[i * stride];
  __syncthreads();
  float sum = 0;
  for (int round = 0; round < rounds; round++) sum += tile[i % 32][round % 32];
  y[i] = sum;
}
"""


def cured(source, cure):
    """Edits the source as a reader would."""
    declared = re.search(r"__shared__ .*?(tile(\[\d+\])+);", source)[1]
    head, _, body = source.partition(declared)
    if match := re.search(r"declare it as `(.*?)`", cure):
        declared = match[1]
        if "[row]" not in cure:
            return head + declared + body
    if match := re.search(r"(\d[\d,]*) elements long", cure):
        declared = re.sub(r"\[\d+\]$", f"[{match[1].replace(',', '')}]", declared)
    new = re.findall(r"`(.*?)`", cure)[-1]
    if "row" in new:
        spell = lambda at: "tile" + new.replace("row", f"({at[1]})").replace("column", f"({at[2]})")  # noqa: E731
        return head + declared + re.sub(r"tile\[(.*?)\]\[(.*?)\]", spell, body)
    return head + declared + re.sub(r"tile\[(.*?)\]", lambda at: f"tile[{new.replace('i', f'({at[1]})')}]", body)


def follow_the_cure(source, dtype, block_dim):
    x, outputs, reports = np.arange(1024).astype(dtype), [], []
    for _ in range(2):
        kernel = nbgpu.compile(source).k
        kernel.simulate(x, y := np.zeros_like(x), grid_dim=1, block_dim=block_dim)
        outputs.append(y)
        reports.append(nbgpu.profile(kernel, x, y, grid_dim=1, block_dim=block_dim))
        if len(reports) == 1:
            cure = next(finding.cure for finding in reports[0].findings if finding.kind == "bank_conflicts")
            source = cured(source, cure)
    np.testing.assert_array_equal(*outputs)
    assert reports[0].totals.bank_conflicts > reports[1].totals.bank_conflicts == 0
    return cure


@pytest.mark.parametrize(
    ("kind", "shape", "write", "read", "block_dim", "words"),
    [
        ("float", "[32][32]", "[b][a]", "[a][b]", (32, 32), "tile[32][33]"),
        ("short", "[32][32]", "[b][a]", "[a][b]", (32, 32), "tile[32][34]"),
        ("float", "[16][17]", "[b][a]", "[a][b]", (16, 16), "Swizzle"),
        ("float", "[2][64]", "[b][a]", "[b][a % 32 * 2]", (64, 2), "column + column / 32"),
        ("double", "[1024]", "[b * 32 + a]", "[a * 32 + b]", (32, 32), "i ^"),
        ("float", "[768]", "[b * 32 + a]", "[a * 24 + b]", (32, 24), "`i`"),
    ],
)
def test_a_tile_gets_the_layout_that_it_needs(simulator, kind, shape, write, read, block_dim, words):
    source = TRANSPOSE.format(type=kind, shape=shape, write=write, read=read)
    dtype = {"float": np.float32, "double": np.float64, "short": np.int16}[kind]
    assert words in follow_the_cure(source, dtype, block_dim)


@pytest.mark.parametrize("load", LOADS)
def test_rows_for_tensor_cores_stay_aligned(simulator, load):
    assert "tile[16][72]" in follow_the_cure(MATRICES.format(load=LOADS[load]), np.float16, 32)


@pytest.fixture(scope="module")
def module():
    return nbgpu.compile(STENCIL)


def test_a_stencil_is_coalesced_and_a_shifted_copy_is_not(simulator, module):
    x = np.zeros((256, 256), np.float32)
    report = nbgpu.profile(module.stencil, x, x.copy(), 256, grid_dim=(8, 32), block_dim=(32, 8))
    assert (report.lines[5].coalescing < 0.85, report.findings) == (True, ())
    report = nbgpu.profile(module.shifted, x, x.copy(), 256, grid_dim=1, block_dim=256)
    assert "32-byte boundary" in report.findings[0].cure


def uncoalesced(kernel, *args, block_dim=256):
    report = nbgpu.profile(kernel, *args, grid_dim=1, block_dim=block_dim)
    return " ".join(finding.cure for finding in report.findings if finding.kind == "uncoalesced")


def test_each_cause_of_wasted_sectors_has_its_own_cure(simulator, module):
    generator, image = np.random.default_rng(0), np.zeros((32, 256), np.uint8)
    x = generator.standard_normal(4096, np.float32)
    assert uncoalesced(module.clamp, x) == ""  # Lanes sit out, and no layout would help.
    assert "32 threads wide" in uncoalesced(module.invert, image, block_dim=(16, 16))
    assert uncoalesced(module.invert, image, block_dim=(32, 8)) == ""
    assert "`float2`" in uncoalesced(module.areas, x, x.copy())
    assert uncoalesced(module.paired_areas, x, x.copy()) == ""
    places = generator.permutation(256).astype(np.int32)
    assert "Sort" in uncoalesced(module.look_up, x, places, x.copy())
    assert uncoalesced(module.look_up, x, np.sort(places), x.copy()) == ""


@pytest.mark.parametrize(("rounds", "first"), [(2, "uncoalesced"), (32, "bank_conflicts")])
def test_the_finding_that_saves_most_time_is_first(simulator, module, rounds, first):
    x, launch = np.zeros(2**23, np.float32), {"grid_dim": 4096, "block_dim": 256, "max_blocks": 8}
    report = nbgpu.profile(module.wasteful, x, x[: 2**20].copy(), 8, rounds, **launch)
    assert ({finding.kind for finding in report.findings}, report.findings[0].kind) == (
        {"uncoalesced", "bank_conflicts"},
        first,
    )
    assert report.estimate_ms > report.findings[0].saving_ms > report.findings[1].saving_ms
