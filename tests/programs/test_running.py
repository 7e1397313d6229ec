import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import nbgpu
from nbgpu.compiler.source import Source
from nbgpu.programs import nvcc
from nbgpu.runtime.code import define_header

HERE = Path(__file__).parent
KERNELS = """#include "settings.h"
static __global__ void fill(int* x) { *x = VALUE + EXTRA; }
int compute() {
  int *device, host;
  cudaMalloc(&device, 4);
  fill<<<1, 1>>>(device);
  cudaMemcpy(&host, device, 4, cudaMemcpyDeviceToHost);
  return host;
}"""
MAIN = r"""#include <cstdio>
#include <ctime>
int compute();
struct Farewell { ~Farewell() { fputs("bye\n", stderr); } } farewell;
int main(int count, char** words) {
  int number;
  clock_t start = clock();
  if (scanf("%d", &number) == 1) printf("%d %d %s %s\n", compute(), number, words[count - 1], TEXT);
  return start < 0 ? 0 : 7;
}"""
ALGORITHMS = r"""#include <cub/device/device_scan.cuh>
#include <thrust/device_vector.h>
#include <thrust/sort.h>
#include <iostream>
#include <iterator>
int main() {
  std::vector<int> numbers(std::istream_iterator<int>(std::cin), {});
  thrust::device_vector<int> values(numbers), sums(values.size());
  thrust::sort(values.begin(), values.end());
  int *input = values.data().get(), *output = sums.data().get();
  size_t size_bytes;
  cub::DeviceScan::InclusiveSum(nullptr, size_bytes, input, output, numbers.size());
  thrust::device_vector<char> scratch(size_bytes);
  cub::DeviceScan::InclusiveSum(scratch.data().get(), size_bytes, input, output, numbers.size());
  thrust::copy(sums.begin(), sums.end(), numbers.begin());
  for (int number : numbers) std::cout << number << " ";
}"""


def test_the_runtime_api_does_what_nvidias_does(device):
    result = nbgpu.run(HERE / "runtime_api.cu", defines={"MANAGED": 1} if device.api == "sim" else {})
    major, minor = device.info.compute
    assert result.stdout == f"{major}.{minor}, {device.info.sm_count} SMs\nfrom the kernel\nfrom the host\n"
    assert (result.returncode, result.stderr) == (0, "")


def test_thrust_and_cub_run_their_own_kernels(checking_device):
    numbers = np.random.default_rng(0).integers(-1000, 1000, 9001)
    result = nbgpu.run(ALGORITHMS, stdin=" ".join(map(str, numbers)))
    np.testing.assert_array_equal(np.array(result.stdout.split(), int), np.cumsum(np.sort(numbers)))


def test_only_what_has_changed_is_built_again(simulator, tmp_path, monkeypatch, capsys):
    folder = tmp_path / "with $(signs) and spaces"
    (headers := folder / "headers").mkdir(parents=True)
    files = {folder / "kernels.cu": KERNELS, folder / "main.cpp": MAIN}
    for path, text in {**files, headers / "settings.h": "#define VALUE 40"}.items():
        path.write_text(text)
    commands, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda words, **named: commands.append(words) or start(words, **named))

    def run():
        commands.clear()
        result = nbgpu.run(
            list(files),
            args=["a b"],
            defines={"EXTRA": 2, "TEXT": '"$HOME, `x`"'},
            include_dirs=[headers, tmp_path / "only on another computer"],
            options="-O1 -arch=sm_60 -lcudart -o program",
            stdin="5",
        )
        return result, sum("-c" in words for words in commands if words[0] == nvcc.find_nvcc())

    result, _ = run()
    assert (result.returncode, result.stdout, result.stderr) == (7, "42 5 a b $HOME, `x`\n", "bye\n")
    assert "are not GPU times" in capsys.readouterr().err
    assert run() == (result, 0)
    assert not any(words[0] == nvcc.find_nvcc() for words in commands)

    saved = (headers / "settings.h").stat()
    (headers / "settings.h").write_text("#define VALUE 50")
    os.utime(headers / "settings.h", ns=(saved.st_atime_ns, saved.st_mtime_ns))
    result, compilations = run()
    assert (result.stdout.split()[0], compilations) == ("52", 1)

    (folder / "settings.h").write_text("#define VALUE 60")  # It comes before the other on the search path.
    assert run()[0].stdout.split()[0] == "62"


def test_a_kernel_can_use_another_source_and_a_header_cell(simulator):
    define_header("seven.h", Source("#define SEVEN 7", "In [1]"))
    caller = """#include <cstdio>
    __device__ int scaled(int);
    __global__ void show() { printf("%d", scaled(3)); }
    int main() { show<<<1, 1>>>(); }"""
    callee = '#include "seven.h"\n__device__ int factor = SEVEN;\n__device__ int scaled(int x) { return factor * x; }'
    assert nbgpu.run([caller, callee], options="-rdc=true").stdout == "21"


def test_host_memory_starts_as_zeros(simulator):
    source = """int main() {
      int* first = new int[100];
      first[50] = 9;
      delete[] first;
      return static_cast<int*>(malloc(400))[50] + (new int[100])[50];
    }"""
    assert nbgpu.run(source).returncode == 0


@pytest.mark.parametrize(
    ("text", "kind", "pattern", "line"),
    [
        ("int main() {\n  cudaThreadExit();\n}", nbgpu.CompileError, r"undefined\n  program.cu, line 2:.*\n.*Reset", 2),
        ('\n#include "absent.h"', nbgpu.CompileError, r"(?s)absent.h: No such file.*line 2:.*-I", 2),
        ("int helper();\nint main() {\n  return helper();\n}", nbgpu.CompileError, r"nothing defines helper\(\)", 3),
        ("int main() {\n  cudaIpcCloseMemHandle(0);\n}", nbgpu.Unsupported, r"calls cudaIpcCloseMemHandle, which", 2),
        ("__global__ void lonely() {}", nbgpu.CompileError, "has no `main`", None),
        ("__global__ void k() {\n  k<<<1, 1>>>();\n}", nbgpu.CompileError, r"^a launch from a kernel", 2),
    ],
    ids=["an error", "a header", "a function", "a call that we lack", "no main", "dynamic parallelism"],
)
def test_a_program_that_cannot_start_is_told_why(simulator, text, kind, pattern, line):
    with pytest.raises(kind, match=pattern) as caught:
        nbgpu.run(text)
    assert caught.value.line == line


@pytest.mark.parametrize("source", ["program.cu", [], 5, [None]])
def test_what_is_no_source_is_refused(source):
    with pytest.raises(nbgpu.ArgumentError, match=r"^run "):
        nbgpu.run(source)


def test_a_missing_compiler_comes_with_its_install_command(monkeypatch):
    monkeypatch.setattr(nvcc.shutil, "which", lambda name: None)
    with pytest.raises(nbgpu.DeviceError, match=r"apt install g\+\+"):
        nvcc.find_nvcc.__wrapped__()
    monkeypatch.setattr(nvcc.shutil, "which", lambda name: None if name == "nvcc" else name)
    monkeypatch.setattr(nvcc.metadata, "distributions", lambda name: [])
    with pytest.raises(nbgpu.DeviceError, match=r'pip install "\.\[programs\]"'):
        nvcc.find_nvcc.__wrapped__()
