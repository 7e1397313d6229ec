"""The compiler runs in a process of its own, which can be stopped."""

import _thread
import concurrent.futures
import os
import sys
import threading
import time

import psutil
import pytest

import nbgpu
from nbgpu.compiler import worker

pytestmark = pytest.mark.usefixtures("simulator")

DOUBLINGS = "#define A0 0+\n" + "".join(f"#define A{n + 1} A{n} A{n}\n" for n in range(60))
MACRO_BOMB = DOUBLINGS + "__global__ void k(int* y) { *y = A60 1; }"
TEMPLATE_BOMB = """
template <int Depth, long long Id> struct Tree { Tree<Depth - 1, 2 * Id> a; Tree<Depth - 1, 2 * Id + 1> b; };
template <long long Id> struct Tree<0, Id> {};
__global__ void k(int* y) { *y = sizeof(Tree<60, 0>); }
"""


@pytest.fixture
def compiles_again(value_of, tmp_path, monkeypatch):
    monkeypatch.setenv("NBGPU_CACHE_DIR", str(tmp_path))
    yield
    assert value_of("__global__ void k(int* y) { *y = 7; }") == 7


def workers():
    return [child for child in psutil.Process().children() if worker.__file__ in child.cmdline()]


def when_compiling(action):
    """Acts from another thread, once a worker has spent longer than any small job takes."""
    spent = {process: process.cpu_times().user for process in workers()}

    def wait():
        while not (busy := [item for item in workers() if item.cpu_times().user > spent.get(item, 0) + 0.2]):
            time.sleep(0.02)
        action(busy[0])

    threading.Thread(target=wait, daemon=True).start()


def test_an_interrupt_ends_the_compiler(compiles_again):
    stopped = []
    when_compiling(lambda process: stopped.append(process) or _thread.interrupt_main())
    with pytest.raises(KeyboardInterrupt):
        nbgpu.compile(MACRO_BOMB)
    assert not stopped[0].is_running()


@pytest.mark.parametrize(
    ("source", "variable", "limit"),
    [(MACRO_BOMB, "NBGPU_COMPILE_SECONDS", "0.3"), (TEMPLATE_BOMB, "NBGPU_COMPILE_GIB", "0.2")],
    ids=["macro", "template"],
)
def test_a_bomb_is_refused_at_a_limit(compiles_again, source, variable, limit):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(nbgpu.CompileError, match=f"(?s){limit}.*{variable}"):
        patch.setenv(variable, limit)
        nbgpu.compile(source)


def test_a_crash_of_the_compiler_is_an_error(compiles_again, tmp_path):
    (tmp_path / "precompiled").write_text("")  # With precompiled headers, it would be tried again without them.
    when_compiling(psutil.Process.kill)
    with pytest.raises(nbgpu.CompileError, match="the compiler crashed"):
        nbgpu.compile(MACRO_BOMB)


def test_threads_compile_side_by_side_and_leave_one_worker(compiles_again):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        modules = pool.map(nbgpu.compile, [f"__global__ void k{number}() {{}}" for number in range(6)])
    assert list(map(list, modules)) == [[f"k{number}"] for number in range(6)]
    assert len(workers()) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_has_a_compiler_of_its_own(python, tmp_path):
    script = """
        import nbgpu, os, time
        nbgpu.compile("__global__ void first() {}")
        time.sleep(0.2)  # Python 3.12 warns of a thread that has been joined, until the system has ended it too.
        child = os.fork()
        for number in range(3):
            name = f"k_{child}_{number}"
            assert list(nbgpu.compile(f"__global__ void {name}() {{}}")) == [name]
        if child:
            print(os.wait()[1], *nbgpu.compile("__global__ void last() {}"))
    """
    result = python(script, NBGPU_DEVICE="sim", NBGPU_CACHE_DIR=str(tmp_path))
    assert (result.stdout, result.stderr) == ("0 last\n", "")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_full_disk_is_only_a_miss(python, tmp_path):
    script = """
        import nbgpu, resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (50, -1))
        for name in "ab":
            print(*nbgpu.compile(f"#include <cuda_fp16.h>\\n__global__ void {name}(half* y) {{}}"))
    """
    assert python(script, NBGPU_DEVICE="sim", NBGPU_CACHE_DIR=str(tmp_path)).stdout == "a\nb\n"
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]
