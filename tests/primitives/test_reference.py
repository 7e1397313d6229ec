import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import nbgpu
from nbgpu.compiler.options import runs_on
from tests.primitives import reference

each_header = pytest.mark.parametrize("header", reference.HEADERS, ids=lambda path: path.stem)

SAMPLE = """\
/// Shapes.
///
///     // Launch: grid_dim=1, block_dim=(2, 2)
///     __global__ void example() {
///
///     }
#pragma once
namespace gpu::detail {
/// Hidden.
inline int secret() { return '}'; }
}  // namespace gpu::detail

namespace gpu::shapes {
/// A box.
template <typename T = Pair<int, int>>
struct alignas(16) Box {
  T width, height;  // In {cells}.
  /// Makes one.
  __device__ explicit Box(T side = {}) : width(side), height(side) { asm("{"); }

 private:
  /// Hidden too.
  int secret_;
};

/// Grows it.
template <typename... Delay>
[[nodiscard]] __device__ inline int grow(int by,
                                         int times = 1) { return by; }
__device__ float grow(float by) { return by; }

__device__ int secret_helper() { return 0; }

/// Corners.
inline constexpr int corners = twice(2);
}
"""


def test_a_page_has_the_public_declarations_and_no_bodies():
    text = reference.page("shapes.cuh", SAMPLE)
    assert re.findall(r"(?s)```cpp\n(.*?)\n```\n*(.*?)(?:\n|$)", text)[1:] == [
        (
            "template <typename T = Pair<int, int>>\nstruct alignas(16) gpu::shapes::Box {\n  T width, height;\n};",
            "A box.",
        ),
        ("__device__ explicit gpu::shapes::Box::Box(T side = {});", "Makes one."),
        (
            "__device__ int gpu::shapes::grow(int by, int times = 1);\n__device__ float gpu::shapes::grow(float by);",
            "Grows it.",
        ),
        ("constexpr int gpu::shapes::corners = twice(2);", "Corners."),
    ]
    assert "secret" not in text
    example, options = reference.example_of(SAMPLE)
    assert example.endswith("example() {\n\n}\n") and options == "grid_dim=1, block_dim=(2, 2)"


def test_the_pages_are_up_to_date():
    written = {path.name: path.read_text(encoding="utf-8") for path in reference.PAGES.glob("*.md")}
    assert written == reference.pages(), "run `python -m tests.primitives.reference`"


@each_header
def test_the_example_runs(device, header):
    source, options = reference.example_of(header.read_text(encoding="utf-8"))
    assert "assert(" in source

    def run():
        nbgpu.compile(source).example(**eval(f"dict({options})"))
        nbgpu.context().synchronize()

    try:
        run()
    except (nbgpu.CompileError, nbgpu.LaunchError) as error:
        need = re.search(r"needs? (sm_\w+(?:,? (?:or )?sm_\w+)*)", str(error))
        targets = re.findall(r"sm_\w+", need[1]) if need else []
        if not targets or any(runs_on(target, device.info.compute) for target in targets):
            raise
        if device.api != "sim":
            pytest.skip(need[0])
        nbgpu.set_device(f"sim:{targets[0]}")
        run()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(("arch", "phase"), [("sm_90a", "--compile"), ("sm_75", "--ptx")])  # One host pass is enough.
def test_each_header_compiles_alone_under_nvcc(tmp_path, arch, phase):
    def errors(header):
        source = tmp_path / f"{header.stem}.cu"
        source.write_text(f"#include <nbgpu/{header.name}>\n")
        command = ["nvcc", "-std=c++17", f"-arch={arch}", "-I", nbgpu.include_dir(), phase, source]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        return f"{header.name}:\n{result.stdout}{result.stderr}" if result.returncode else ""

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        report = "".join(pool.map(errors, reference.HEADERS))
    assert not report, report
