import dataclasses
import math
import re

import numpy as np
import pytest

import nbgpu
from nbgpu.compiler.toolkit import toolkit
from nbgpu.runtime.devices import model_that_runs

SOURCE = """#include <stdio.h>
#include <cuda_runtime.h>
#define TWICE(x) \\
  ((x) + (x))
// Größe
__global__ void k(int* out) {
  out[0] = TWICE(21);
  out[1] = __LINE__;
  out[2] = sizeof("a\u00a0b");
}
"""
PASTED = {
    "clean": SOURCE,
    "crlf": SOURCE.replace("\n", "\r\n"),
    "cr": SOURCE.replace("\n", "\r"),
    "byte order mark": "\ufeff" + SOURCE,
    "no-break spaces": SOURCE.replace(" ", "\u00a0"),
    "zero-width spaces": SOURCE.replace("(int", "(\u200bint"),
    "no last newline": SOURCE + "// the end",
}


@pytest.mark.parametrize("text", PASTED.values(), ids=PASTED)
def test_pasted_source_gives_the_same_result(device, text, tmp_path):
    (tmp_path / "k.cu").write_bytes(text.encode())
    for source in (text, tmp_path / "k.cu"):
        out = np.zeros(3, np.int32)
        nbgpu.compile(source).k(out, grid_dim=1, block_dim=1)
        assert out.tolist() == [42, 8, 5]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "// Größe"),
        ("cp932", "// 性能\n\n// 性能\n// Its last byte is a backslash."),
        ("gbk", '#define FAIL() puts("错误")\nint main() { FAIL(); puts("完成"); }\n#if 0\n"旧"\n#endif'),
        ("utf-8", '// é\\\nswallowed, as meant\n__device__ char mark[] = "\ufffd";'),
    ],
)
def test_bytes_that_do_not_decode_are_harmless_outside_device_code(value_of, tmp_path, encoding, text):
    (tmp_path / "k.cu").write_text(text + "\n__global__ void k(int* y) { *y = 1; }", encoding)
    assert value_of(tmp_path / "k.cu") == 1


@pytest.mark.parametrize(
    ("encoding", "statement"),
    [
        ("cp932", "*y = 1; // 性能"),
        ("cp1252", '*y = sizeof("Größe");'),
        ("cp1252", "*y = 'é';"),
        ("cp1252", "int é, è;"),
    ],
)
def test_bytes_that_do_not_decode_are_refused_where_they_change_the_program(tmp_path, encoding, statement):
    (tmp_path / "k.cu").write_text(f"__global__ void k(int* y) {{\n{statement}\n*y += 2;\n}}", encoding)
    with pytest.raises(nbgpu.CompileError, match=r"(?s)k\.cu, line 2.*Save the file as UTF-8") as caught:
        nbgpu.compile(tmp_path / "k.cu")
    assert caught.value.line == 2


STANDARD = """
struct Pair { char first; double second; };
float halve(float value) { return value / 2; }
__global__ void k(double* out) {
  uint32_t small = std::min(UINT32_MAX, 7u);
  constexpr float lowest = -INFINITY;
  double values[] = {M_PI, FLT_MAX, DBL_EPSILON, lowest, NAN, std::sqrt(2.25), double(INT_MIN), double(small),
                     sizeof(std::int64_t), offsetof(Pair, second), halve(3), std::abs(-2.5f)};
  for (int i = 0; i < 12; i++) out[i] = values[i];
}
"""


@pytest.mark.parametrize(
    "headers",
    ["", "math.h cstdint cfloat climits stdlib.h algorithm cassert cuda.h", "limits type_traits cuda/std/cmath"],
)
def test_the_standard_library_is_there(device, headers):
    if "cuda/std" in headers and toolkit().version == (12, 8):
        pytest.xfail("this libcu++ redefines INFINITY as a call that is not constant")
    out = np.zeros(12)
    nbgpu.compile("".join(f"#include <{name}>\n" for name in headers.split()) + STANDARD).k(
        out, grid_dim=1, block_dim=1
    )
    limits = [np.finfo(np.float32).max, np.finfo(np.float64).eps]
    np.testing.assert_array_equal(out, [math.pi, *limits, -np.inf, np.nan, 1.5, -(2**31), 7, 8, 8, 1.5, 2.5])


def test_defines_take_python_values(device):
    source = "__global__ void k(T* out) { out[0] = N + X + FLAG + ON + SQUARE(2); }"
    defines = {"T": np.float64, "N": np.int64(3), "X": 0.5, "FLAG": True, "ON": None, "SQUARE(x)": "x * x"}
    out = np.zeros(1)
    nbgpu.compile(source, defines=defines).k(out, grid_dim=1, block_dim=1)
    assert out[0] == 9.5


def test_flags_are_taken_as_an_nvcc_command_has_them(value_of):
    source = "__global__ void k(int* y) { *y = __cplusplus + ONE + __CUDA_ARCH__; }"
    options = "-O3 -std c++17 -D ONE=1 -arch sm_80 --maxrregcount 32 -Xcompiler -fopenmp -lineinfo -lcublas -o program"
    assert value_of(source, options=options) == 201703 + 1 + 800


def test_fast_math_and_architectures(device):
    source = "__global__ void k(float* x) { *x = sinf(*x) + __CUDA_ARCH__; }"
    assert "sin.approx" in nbgpu.compile(source, fast_math=True).k.ptx
    assert "sin.approx" not in nbgpu.compile(source).k.ptx
    x = np.zeros(1, np.float32)
    nbgpu.compile(source, arch="sm_75").k(x, grid_dim=1, block_dim=1)
    assert x[0] == 750


def test_code_for_a_newer_gpu_compiles_but_is_not_launched(simulator):
    kernel = nbgpu.compile("__global__ void k(int* x) { *x = __CUDA_ARCH__; }", arch="sm_100a").k
    x = np.zeros(1, np.int32)
    with pytest.raises(nbgpu.LaunchError, match="sm_100a, which the H100"):
        kernel(x, grid_dim=1, block_dim=1)
    nbgpu.DeviceContext("sim:B200").enqueue_function(kernel, x, grid_dim=1, block_dim=1)
    assert x[0] == 1000


@pytest.mark.parametrize(("version", "cure"), [((12, 8), r"\[cu13\]"), ((13, 0), "--upgrade")])
def test_a_gpu_newer_than_the_compiler_is_explained(simulator, monkeypatch, version, cure):
    source = "__global__ void k(int* x) { *x = 1; }"
    ptx = nbgpu.compile(source, arch="sm_80").k.ptx
    older = dataclasses.replace(toolkit(), version=version, architectures=(80, 90, 100, 120))
    for module in ("options", "toolkit"):
        monkeypatch.setattr(f"nbgpu.compiler.{module}.toolkit", lambda: older)
    nbgpu.set_device("sim:Thor")
    for make in (
        lambda: nbgpu.compile(source),
        lambda: nbgpu.compile(source, arch="sm_80"),
        lambda: nbgpu.load_ptx(ptx),
    ):
        with pytest.raises(
            nbgpu.CompileError, match=rf"(?s)CUDA {version[0]}\.{version[1]}.* not know sm_110a.*{cure}"
        ):
            make().k(np.zeros(1, np.int32), grid_dim=1, block_dim=1)
    assert model_that_runs("sm_101").arch_name == "sm_120"


@pytest.mark.parametrize("target", ["sm_999", "sm_91a", "compute_80", "hopper"])
def test_ptx_for_an_unknown_target_is_a_compile_error(simulator, target):
    with pytest.raises(nbgpu.CompileError, match=f"does not know {target}"):
        nbgpu.load_ptx(f".version 8.0\n.target {target}\n.address_size 64\n.visible .entry k() {{ ret; }}")


@pytest.mark.parametrize("number", [number for number in toolkit().architectures if number > 90])
@pytest.mark.parametrize("suffix", ["", "a"])
def test_the_device_that_is_suggested_runs_the_code(simulator, number, suffix):
    kernel = nbgpu.compile("__global__ void k(int* x) { *x = __CUDA_ARCH__; }", arch=f"sm_{number}{suffix}").k
    x = np.zeros(1, np.int32)
    with pytest.raises(nbgpu.LaunchError, match="no architecture given") as caught:
        kernel(x, grid_dim=1, block_dim=1)
    suggested = re.findall(r"`%gpu_device (.*)`", str(caught.value))
    assert suggested or number not in (100, 103, 110, 120, 121)
    for spec in suggested:
        nbgpu.DeviceContext(spec).enqueue_function(kernel, x, grid_dim=1, block_dim=1)
        assert x[0] == 10 * number


def test_curand_works_or_says_how_to_install_it(simulator):
    try:
        module = nbgpu.compile("#include <curand_kernel.h>\n__global__ void k(curandState* state) {}")
    except nbgpu.CompileError as error:
        assert 'pip install "cuda-toolkit[curand' in str(error)
    else:
        assert list(module) == ["k"]


def test_a_missing_header_of_the_toolkit_says_how_to_install_it(simulator):
    with pytest.raises(nbgpu.CompileError, match=r'pip install "cuda-toolkit\[nvrtc,.*\]==1\d\.\d'):
        nbgpu.compile('#include "crt/absent.h"')


def test_the_includes_of_a_whole_program_do_no_harm(simulator):
    names = "set unordered_map thread mutex typeinfo ostream new initializer_list pthread.h sys/stat.h csignal iterator"
    includes = "".join(f"#include <{name}>\n" for name in names.split())
    assert list(nbgpu.compile(includes + "__global__ void k() {}")) == ["k"]


WHOLE_CUB = """
#include <cub/cub.cuh>
__global__ void k(int* keys) {
  int mine[2];
  cub::BlockLoad<int, 64, 2>().Load(keys, mine);
  cub::BlockRadixSort<int, 64, 2>().Sort(mine);
  cub::BlockScan<int, 64>().InclusiveSum(mine, mine);
  cub::BlockStore<int, 64, 2>().Store(keys, mine);
}
"""


def test_the_header_for_all_of_cub_gives_what_a_kernel_can_call(device):
    keys = np.random.default_rng(0).integers(-99, 99, 128, np.int32)
    expected = np.cumsum(np.sort(keys))
    nbgpu.compile(WHOLE_CUB).k(keys, grid_dim=1, block_dim=64)
    np.testing.assert_array_equal(keys, expected)


@pytest.mark.skipif(toolkit().version < (13, 5), reason="an older Thrust may have host code here")
def test_thrusts_complex_numbers_compile(device):
    source = "#include <thrust/complex.h>\n__global__ void k(thrust::complex<float>* z) { *z = *z * conj(z[1]); }"
    z = np.array([1 + 2j, 3 - 4j], np.complex64)
    nbgpu.compile(source).k(z, grid_dim=1, block_dim=1)
    assert z[0] == (1 + 2j) * (3 + 4j)


def test_a_const_pointer_is_spelled_as_it_was_declared(simulator):
    assert "const float* const* rows" in nbgpu.compile("__global__ void k(const float* const* rows) {}").k.__doc__
