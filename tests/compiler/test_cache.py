import concurrent.futures
import os
import pickle
import shutil

import numpy as np
import pytest

import nbgpu
from nbgpu.compiler import standard

SOURCE = '#include "outer.h"\n__global__ void k(int* out) { *out = VALUE; }'


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, simulator):
    monkeypatch.setenv("NBGPU_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_plain_kernel_is_compiled_once_in_all(value_of, compilations):
    for _ in range(2):
        assert value_of("__global__ void k(int* out) { *out = 5; }") == 5
    assert len(compilations) == 1


def test_only_the_child_loads_the_compiler(python):
    script = """
        import nbgpu, psutil
        nbgpu.set_device("sim")
        nbgpu.compile("__global__ void k() {}")
        process = psutil.Process()
        print(any("nvrtc" in item.path for item in process.memory_maps()), len(process.children()))
    """
    assert [python(script).stdout for _ in range(2)] == ["False 1\n", "False 0\n"]


@pytest.mark.parametrize(
    "outer", ['#include "deep/inner.h"', "#  include /* why */ <deep/inner.h>", '#define H "deep/inner.h"\n#include H']
)
@pytest.mark.parametrize("as_option", [False, True])
def test_an_edit_to_a_nested_header_is_seen_whatever_its_time(value_of, tmp_path, outer, as_option):
    (tmp_path / "deep").mkdir()
    (tmp_path / "outer.h").write_text(outer)
    inner = tmp_path / "deep" / "inner.h"
    options = {"options": [f"-I{tmp_path}"]} if as_option else {"include_dirs": [tmp_path]}
    for value in (1, 2, 1):
        inner.write_text(f"#pragma once\nconstexpr int VALUE = {value};")
        os.utime(inner, (0, 0))
        assert value_of(SOURCE, **options) == value


def test_an_edit_to_one_of_our_own_headers_is_seen(value_of, tmp_path, monkeypatch):
    folder = shutil.copytree(nbgpu.include_dir(), tmp_path / "include")
    monkeypatch.setattr(standard, "include_dir", lambda: folder)
    header = folder / "nbgpu" / "detail" / "c_library.cuh"
    original = header.read_text(encoding="utf-8")
    for value in (1, 2):
        header.write_text(f"{original}\n#define VALUE {value}\n", encoding="utf-8")
        assert value_of("__global__ void k(int* out) { *out = VALUE; }") == value


def test_a_header_that_appears_is_seen(value_of, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    for folder in (first, second):
        folder.mkdir()
    (second / "outer.h").write_text('#if __has_include("extra.h")\n#define VALUE 2\n#else\n#define VALUE 1\n#endif')
    assert value_of(SOURCE, include_dirs=[first, second]) == 1
    (first / "extra.h").write_text("")
    assert value_of(SOURCE, include_dirs=[first, second]) == 2
    (first / "outer.h").write_text("#define VALUE 3")
    assert value_of(SOURCE, include_dirs=[first, second]) == 3


def test_headers_of_one_name_and_cycles_are_kept_apart(value_of, tmp_path):
    for name, value in (("a", 1), ("b", 20)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "all.h").write_text('#pragma once\n#include "part.h"')
        (tmp_path / name / "part.h").write_text(f'#pragma once\n#include "all.h"\nconstexpr int {name} = {value};')
    (tmp_path / "outer.h").write_text(
        '#include "a/all.h"\n#include "b/all.h"\n#include "b/../a/part.h"\n#define VALUE a+b'
    )
    assert value_of(SOURCE, include_dirs=[tmp_path]) == 21


def test_a_macro_before_a_precompiled_header_is_not_stale(value_of):
    for value in (1, 2):
        assert value_of(f"#define V {value}\n#include <cstdio>\n__global__ void k(int* out) {{ *out = V; }}") == value
        assert value_of("#include <cstdio>\n__global__ void k(int* out) { *out = V; }", defines={"V": value}) == value


@pytest.mark.parametrize(
    ("include", "options"),
    [
        ('#include "outer.h"', []),
        ("#define QUOTE(name) #name\n#include QUOTE(outer.h)", []),
        ("#include HEADER", ['-DHEADER="{folder}/outer.h"']),
        ("", ["--pre-include", "outer.h"]),
    ],
    ids=["plainly", "by a macro", "by a macro with the whole path", "by an option"],
)
def test_a_module_keeps_the_header_that_it_first_read(tmp_path, include, options):
    source = include + "\ntemplate <int N> __global__ void k(int* out) { *out = N * VALUE; }"
    options = {"include_dirs": [tmp_path], "options": [word.format(folder=tmp_path.as_posix()) for word in options]}
    modules = []
    for value in (1, 2):
        (tmp_path / "outer.h").write_text(f"#define VALUE {value}")
        modules.append(nbgpu.compile(source, **options))
    (tmp_path / "outer.h").unlink()
    out = np.zeros(3, np.int32)
    for index, module in enumerate([*modules, pickle.loads(pickle.dumps(modules[0]))]):
        module.k[10 + index](out[index:], grid_dim=1, block_dim=1)
    assert out.tolist() == [10, 22, 12]


def test_include_next_goes_on_to_the_next_folder(value_of, tmp_path):
    texts = {"a": "#include_next <outer.h>\n#define VALUE INNER + 1", "b": "#define INNER 41"}
    for name, text in texts.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "outer.h").write_text(text)
    assert value_of(SOURCE, include_dirs=[tmp_path / name for name in texts]) == 42


def test_a_template_in_a_precompiled_header_is_found_after_an_edit(tmp_path):
    (tmp_path / "outer.h").write_text("template <int N> __global__ void inner() {}")
    for name in ("first", "second"):
        source = f'#include "outer.h"\n__global__ void {name}() {{}}'
        assert sorted(nbgpu.compile(source, include_dirs=[tmp_path])) == sorted([name, "inner"])


@pytest.mark.parametrize("damage", [lambda data, _: b"", lambda data, _: data[:-9], lambda _, other: other])
def test_a_damaged_or_foreign_entry_is_a_miss(value_of, cache, damage):
    sources = [f"__global__ void k(int* out) {{ *out = {value}; }}" for value in (1, 2)]
    assert list(map(value_of, sources)) == [1, 2]
    entries = {path: path.read_bytes() for path in (cache / "compiled").iterdir()}
    for (path, data), other in zip(entries.items(), reversed(entries.values())):
        path.write_bytes(damage(data, other))
    assert list(map(value_of, sources)) == [1, 2]


def test_a_cache_that_cannot_be_written_is_no_error(value_of, cache):
    cache.write_text("a file where the folder should be")
    assert value_of("__global__ void k(int* out) { *out = 5; }") == 5


def test_processes_share_the_cache_and_leave_no_litter(cache, python):
    script = """
        import nbgpu, re
        for value in range(8):
            ptx = nbgpu.compile("__global__ void k(int* out) { *out = 7770%d; }" % value).k.ptx
            print(*re.findall(r"7770(.);", ptx), end="")
    """
    python(script + "\n        import os; os._exit(0)", NBGPU_DEVICE="sim")  # It is killed before it can tidy up.
    assert list(cache.glob("precompiled/*/"))
    for path in (cache / "compiled").iterdir():
        path.unlink()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: python(script, NBGPU_DEVICE="sim"), range(3)))
    assert {(result.stdout, result.stderr) for result in results} == {("01234567", "")}
    assert len(list((cache / "compiled").iterdir())) == 8 + 1  # One says what the compiler is.
    assert not list(cache.glob("precompiled/*/"))
