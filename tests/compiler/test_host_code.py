"""Kernels come out of whole programs."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbgpu
from nbgpu.compiler.host_code import DeviceCode
from nbgpu.compiler.options import Options
from nbgpu.compiler.source import TOKEN, Source
from nbgpu.compiler.unit import MAIN_FILE, snapshot
from nbgpu.runtime.module import code_of

pytestmark = pytest.mark.usefixtures("simulator")

KERNEL = "__global__ void k(int* y) { *y = 42; }\n"
MAIN = "int main() { int* y; cudaMalloc(&y, 4); k<<<1, 1>>>(y); std::cout << y; }\n"

TEXTBOOK = r"""#include <cublas_v2.h>
#include <iostream>
#include <vector>
#include "helper_cuda.h"
#define CHECK(call) \
  if (cudaError_t error = (call)) { fprintf(stderr, "} failed"); exit(1); }
using namespace std;
using std::vector;
constexpr int SIZE = 1'000;
static vector<float> seconds{1, 2};
enum { FORTY = 40 };
namespace shapes {
struct __align__(8) Point {
  int x, y;
  __host__ __device__ Point(int x, int y) : x{x}, y{y} {}
  explicit Point(const std::string& text) : x(stoi(text)), y{0} {}
  void print() const { cout << x << '}'; }
  int sum() const;
};
int Point::sum() const { return x + y; }
Point operator+(Point a, Point b) { return {a.x + b.x, a.y + b.y}; }
inline ostream& operator<<(ostream& out, const Point& point) { return out << point.x; }
}
class Timer { public: Timer() { gettimeofday(&start, 0); } private: timeval start; };
template <typename T, int N = (2 > 1)> T half_of(T value) { return value / 2; }
__global__ void k(int* y) { *y = (shapes::Point(FORTY, 0) + shapes::Point(0, half_of(4))).sum() + SIZE - 1000; }
#ifdef VERBOSE
void report(int level) {
#else
void report() {
#endif
#pragma omp parallel for
  for (auto& second : seconds) puts(R"(})");
}
int main(int, char**) try {
  Timer timer;
  auto add = [=] __device__ (int i) { return i + threadIdx.x; };
  CHECK(cudaDeviceSynchronize());
} catch (...) {}
"""
PROGRAMS = {
    "a textbook's": TEXTBOOK,
    "a launcher": KERNEL + 'extern "C" void solve(int* y) { k<<<1, 1>>>(y); }',
    "a launcher of the same name": KERNEL + "void k(int* y, cudaStream_t stream) { k<<<1, 1, 0, stream>>>(y); }",
    "a bare launch": KERNEL + "k<<<1, 32>>>(y);",
    "a PyTorch extension": "#include <torch/extension.h>\n"
    "#define BIND(name) void name(torch::Tensor t) { k<<<1, 1>>>(t); }\n"
    f'__device__ at::Half h;\n{KERNEL}BIND(first)\nBIND(second)\nPYBIND11_MODULE(NAME, m) {{ m.def("a", &first); }}',
    "only host headers": "#include <cufft.h>\n#include <sys/resource.h>\n#include <thrust/sort.h>\n"
    "__device__ cufftComplex z;\n" + KERNEL,
    "types of a host library": "#define ENTRY *\ntypedef int (ENTRY Unary)(int);\n__device__ Unary used;\n"
    + "".join(f"typedef void (ENTRY Call{number})(GLenum);\n" for number in range(1500))
    + KERNEL
    + MAIN,
    "only the C library": "void fill(int* y) { *y = rand(); }\n" + KERNEL,
    "a test of the system": f"#if !defined(__linux__) && !defined(_WIN64)\n#error\n#endif\n{KERNEL}{MAIN}",
    "a test of the compiler": f"#ifdef __NVCC__\n{KERNEL}#endif\n#pragma warning(disable : 4244)\n{MAIN}",
    "an old keyword": "__global__ void k(int* y) { register int answer = 42; *y = answer; }",
    "no space": 'extern "C"' + KERNEL,
    "a C block": f'extern "C" {{\n{KERNEL}{MAIN}}}',
    "a dead brace": f"#if 0\nvoid old() {{ don't\n#endif\n{KERNEL}{MAIN}",
    "a variable with a host function's name": "void init() { srand(time(0)); }\nFILE* file = fopen(0, 0);\n"
    "__global__ void k(int* y) { int init = 40, file = 2; *y = init + file; }\n" + MAIN,
    "a pasted name": "int get_answer() { return 42; }\n#define GET(name) get_##name()\n"
    "__global__ void k(int* y) { *y = GET(answer); }\n" + MAIN,
    "a macro for the mark": "#define KERNEL __global__\n#define ENTRY KERNEL void\n"
    "ENTRY k(int* y) { *y = 42; }\n" + MAIN,
    "specializations by macro": "template <typename> struct Of { enum { value = 1 }; };\n"
    "#define SET(T, n) template <> struct Of<T> { enum { value = n }; }\nSET(int, 40);\n"
    "template <> struct Of<char> { enum { value = 2 }; };\n"
    "__global__ void k(int* y) { *y = int(Of<int>::value) + Of<char>::value; }\n" + MAIN,
    "an overload with host code in a dead branch": "int f(double) { return 1; }\n"
    'int f(int) {\n#ifndef __CUDA_ARCH__\nstd::cout << "host";\n#endif\nreturn 42; }\n'
    "__global__ void k(int* y) { *y = f(0); }\n" + MAIN,
}  # fmt: skip


@pytest.mark.parametrize("source", PROGRAMS.values(), ids=PROGRAMS)
def test_the_kernel_of_a_program_runs(value_of, source):
    assert value_of(source) == 42


def test_one_line_says_what_was_skipped():
    build = code_of(nbgpu.compile('#include "timing.h"\n' + TEXTBOOK)).base()
    assert build.skipped == (
        "Skipped the host code: main, Point, print, report; timing.h (not found), cublas_v2.h, helper_cuda.h."
    )
    assert code_of(nbgpu.compile(f"{KERNEL}// int main() {{}}\n#if 0\n{MAIN}#endif")).base().skipped == ""


def test_that_line_names_the_variables_that_stay_unset(capsys):
    nbgpu.compile(f"__constant__ int taps[3];\n{KERNEL}int main() {{ CHECK(cudaMemcpyToSymbol(taps, host, 12)); }}")
    assert "It would have filled taps: use `module.variable`." in capsys.readouterr().err


def test_a_usual_program_is_compiled_once(compilations, monkeypatch, tmp_path):
    monkeypatch.setenv("NBGPU_CACHE_DIR", str(tmp_path))
    nbgpu.compile(TEXTBOOK)
    assert len(compilations) == 1


def test_headers_lose_their_host_code_and_lines_stay_true(checking_device, tmp_path):
    (tmp_path / "timer.h").write_text("#include <time.h>\ninline double now() { return clock_gettime(0, 0); }")
    (tmp_path / "common.h").write_text(
        '#pragma once\n#include "timer.h"\ninline void fail() {\n  std::cerr << now();\n}\n'
        "__device__ void put(int* y) { y[1] = __LINE__; }\n"
    )
    (tmp_path / "k.cu").write_text(
        '#include "common.h"\nvoid run() {\n  fail();\n}\n'
        "__global__ void k(int* y) {\n  put(y);\n  y[2] = __LINE__;\n}\n"
    )
    kernel = nbgpu.compile(tmp_path / "k.cu").k
    kernel(lines := np.zeros(3, np.int32), grid_dim=1, block_dim=1)
    assert lines.tolist() == [0, 6, 7]
    with pytest.raises(nbgpu.OutOfBounds, match=r"k\.cu, line 7:   y\[2\] = __LINE__;"):
        kernel(y=lines[:2], grid_dim=1, block_dim=1)


def test_a_template_takes_a_type_that_only_the_host_names():
    source = "struct Big { char bytes[42]; };\ntemplate <typename T> __global__ void k(int* y) { *y = sizeof(T); }\n"
    nbgpu.compile(source + MAIN).k["Big"](out := np.zeros(1, np.int32), grid_dim=1, block_dim=1)
    assert out[0] == 42


CALLER = "__global__ void k(int* y) { *y = f(*y); }\n"
ERRORS = {
    "in a kernel": ("\n__global__ void k(int* y) { *y = oops; }\n", 2, '"oops" is undefined'),
    "in an unused device function": (f"{KERNEL}__device__ int f() {{ return oops; }}\n", 2, '"oops" is undefined'),
    "in a function that a kernel calls": (f"int f(int) {{\n  return oops;\n}}\n{CALLER}", 2, '"oops" is undefined'),
    "in the best overload": (f"int f(char) {{ return 1; }}\nint f(int) {{ return oops; }}\n{CALLER}", 2, "oops"),
    "host code that a kernel calls": (f"int f(int) {{\n  std::cout << 1;\n  return 1; }}\n{CALLER}", 2, "`printf`"),
    "in a constant": (
        "constexpr int f() {\n  return oops; }\nconstexpr int g() { return f(); }\n__device__ int a[g()];\n", 2, "oops"
    ),
    "beside a launcher of the same name": (
        "\n__global__ void k(flaot* y) {}\nvoid k(int n) { k<<<1, 1>>>(0); }\n", 2, '^identifier "flaot"'
    ),
    "in a function that deduces its result": (f"auto f(int) {{\n  return oops;\n}}\n{CALLER}", 2, "oops"),
    "in a constructor": ("struct S {\n  S() { oops; }\n};\n__global__ void k() { S s; }\n", 2, "oops"),
    "in an operator": (
        "struct S {};\nvoid operator+(S, S) { oops; }\n__global__ void k() { S() + S(); }\n", 2, "oops"
    ),
    "in a type": ("struct S {\n  flaot x;\n};\n__global__ void k(S* s) {}\n", 2, '"flaot" is undefined'),
    "an assertion": (f'{KERNEL}static_assert(sizeof(int) == 3, "size");\n', 2, "size"),
    "a brace too many": ("__global__ void k(int* y) { if (*y) }\n  *y = 1; }\n", 1, "expected a statement"),
    "a stray brace": ("__global__ void k(int* y) { *y = 1; }\n  y[1] = 2; }\n", 2, "expected a declaration"),
    "a body apart from its head": ("__global__ void k(int* y);\n{ *y = 1; }\n", 2, "expected a declaration"),
    "a header that it needs": (f'#include "f.h"\n{CALLER}', 2, r'(?s)"f" is undefined.*"f\.h".*-I'),
    "a header that may configure it": (
        '\n#include "config.h"\n#ifndef N\n#define N 1\n#endif\n__global__ void k(int* y) { *y = N; }\n', 2, "config.h"
    ),
    "a launch from a kernel": (KERNEL + "__global__ void a() { k<<<1, 1>>>(0); }\n", 2, "dynamic parallelism"),
    "a launch from a kernel, on a stream": (
        KERNEL + "__global__ void a() {\n  cudaStreamCreate(0);\n  k<<<1, 1, 0, 0>>>(0); }\n", 4, "^a launch"
    ),
    "a texture reference": ("\ntexture<float, 1> t;\n__global__ void k() { tex1Dfetch(t, 0); }\n", 2, "references"),
    "an accessor": (
        "#include <torch/extension.h>\n__global__ void k(torch::PackedTensorAccessor32<int, 1>) {}\n", 2, "^PyTorch's"
    ),
    "Thrust in a kernel": (
        "#include <thrust/sort.h>\n__global__ void k(int* y) { thrust::sort(thrust::seq, y, y + 2); }\n", 2, "^Thrust's"
    ),
    "a tile kernel": ("#include <cuda_tile.h>\n__tile_global__ void k(int* y) {}\n", 2, "^tile kernels"),
}  # fmt: skip


@pytest.mark.parametrize(("source", "line", "words"), ERRORS.values(), ids=ERRORS)
def test_an_error_in_device_code_is_still_shown(source, line, words):
    with pytest.raises(nbgpu.CompileError, match=words) as caught:
        nbgpu.compile(source + MAIN)
    assert caught.value.line == line
    assert "cudaMalloc" not in str(caught.value)


def test_with_no_host_code_a_missing_header_is_an_error():
    with pytest.raises(nbgpu.CompileError, match=r'cannot open source file "mine\.h"'):
        nbgpu.compile(f'#include "mine.h"\n{KERNEL}')


PIECES = [*dict.fromkeys(match[0] for match in TOKEN.finditer(TEXTBOOK)), *"\"'\\\n", "/*", "\n#if 0\n", "\n#elif A\n"]
EDITS = st.lists(
    st.tuples(st.integers(0, len(TEXTBOOK)), st.integers(0, 30), st.sampled_from(PIECES) | st.text(max_size=3)),
    max_size=6,
)


def damaged(edits):
    text = TEXTBOOK
    for start, length, piece in edits:
        text = f"{text[:start]} {piece} {text[start + length :]}"
    return text


def skip_host_code(text):
    """Checks that skipping moves no line."""
    unit = snapshot(Source(text, "source"), Options(), {})
    assert DeviceCode(unit, "").unit.texts[MAIN_FILE].count("\n") == unit.source.code.count("\n")


@settings(max_examples=200)
@given(EDITS.map(damaged) | st.lists(st.sampled_from(PIECES), max_size=30).map(lambda words: MAIN + " ".join(words)))
def test_skipping_any_text_moves_no_line(text):
    with contextlib.suppress(nbgpu.CompileError):
        skip_host_code(text)


@pytest.mark.filterwarnings("ignore::nbgpu.CompileWarning")
@settings(max_examples=12)
@given(EDITS.map(damaged))
def test_any_text_gives_kernels_or_a_compile_error(text):
    with contextlib.suppress(nbgpu.CompileError):
        assert all(isinstance(name, str) for name in nbgpu.compile(text))


@pytest.mark.parametrize(
    "piece",
    [
        *("{", "(", "}", "<", '\\"', "(*", "namespace a {", "struct a {", "a(b)\n", "void a() { a(); }", "a b;"),
        *("#if A\n{\n#else\n", "#define A A\n", "#include <a>\n#ifdef A\n#endif\n", "__has_include(<", "namespace "),
    ],
)
@pytest.mark.parametrize("start", ["", "#"])
def test_long_runs_of_one_thing(start, piece):
    """A step that took quadratic time would need a minute here."""
    skip_host_code(MAIN + start + piece * (40_000 // len(piece)))
