"""What only a long launch meets: the change to optimized code, the watch for livelocks, interrupts and huge grids."""

import _thread
import threading
import uuid

import numpy as np
import pytest

import nbgpu
from nbgpu.native import jit
from nbgpu.simulator import launch, limits
from nbgpu.simulator.engine.progress import Progress
from nbgpu.simulator.executable import Executable
from nbgpu.simulator.settings import launch_settings

LARGEST_GRID = (2**31 - 1, 65535, 65535)
pytestmark = pytest.mark.usefixtures("simulator")


def compiled(body):
    return nbgpu.compile(f"__global__ void k(unsigned* x, int n) {{ int t = threadIdx.x;\n{body}\n}}", options=["-w"]).k


def test_a_launch_goes_on_in_optimized_code_from_where_it_was(monkeypatch):
    monkeypatch.setattr(Executable, "optimize_in_background", lambda executable: True)  # The launch then waits for it.
    kernel = compiled(
        """__shared__ unsigned s[64];
        unsigned own = x[t], history[4] = {};
        for (int i = 0; i < n; i++) {
          s[t] = own;
          __syncthreads();
          own = own * 5 + s[(t + i) % 64] + history[i % 4];
          history[i % 4] = __shfl_xor_sync(~0u, own, 1);
          __syncthreads();
        }
        x[t] = own;"""
    )
    x, lanes, rounds = np.arange(64, dtype=np.uint32), np.arange(64), 20_000
    own, history = x.copy(), np.zeros((4, 64), np.uint32)
    for i in range(rounds):
        own = own * 5 + own[(lanes + i) % 64] + history[i % 4]
        history[i % 4] = own[lanes ^ 1]
    kernel(x, rounds, grid_dim=1, block_dim=64)
    np.testing.assert_array_equal(x, own)


@pytest.mark.parametrize("is_in_program", [False, True])
def test_only_a_program_waits_for_its_launchs_optimized_code(request, monkeypatch, is_in_program):
    if request.config.getoption("--optimized"):
        pytest.skip("every launch then waits")
    has_returned, has_built, optimize = threading.Event(), threading.Event(), jit._optimize

    def held_back(*arguments):
        has_returned.wait(0.3 if is_in_program else 60)
        optimize(*arguments)
        has_built.set()

    kernel, x = compiled(f"x[blockIdx.x * 256 + t] = n * {uuid.uuid4().int % 10**9}u;"), np.ones(1 << 20, np.uint32)
    compiled("")(x, 0, grid_dim=1, block_dim=1)  # Builds the library.
    monkeypatch.setattr(jit, "_optimize", held_back)
    with launch_settings(is_in_program=is_in_program):
        kernel(x, 0, grid_dim=len(x) // 256, block_dim=256)
    had_built = has_built.is_set()
    has_returned.set()
    assert has_built.wait(60) and had_built == is_in_program and not x.any()


def test_many_short_launches_come_to_run_optimized_code(monkeypatch):
    levels, entry_points = [], Executable.entry_points

    def noted(executable, *, is_optimized):
        levels.append(is_optimized)
        return entry_points(executable, is_optimized=is_optimized)

    monkeypatch.setattr(Executable, "entry_points", noted)
    kernel, x = compiled("x[blockIdx.x * 256 + t] += n;"), np.zeros(1 << 14, np.uint32)
    for _ in range(50):
        kernel(x, 3, grid_dim=64, block_dim=256)
    assert levels[-1]
    assert (x == 150).all()


@pytest.mark.parametrize("tries", range(1, 12))
def test_blocks_still_start_after_those_checked_for_a_livelock_have_ended(monkeypatch, tries):
    monkeypatch.setattr(launch, "FIRST_CHECK_IF_POLLING", 1)
    monkeypatch.setattr(launch, "QUIET_ROUNDS", 99)
    monkeypatch.setattr(limits, "WAVE_THREADS", 64)
    x = np.zeros(9, np.uint32)
    body = "for (int i = 0; i < n && !*(volatile unsigned*)x; i++) {} if (!t) x[1 + blockIdx.x] = 1;"
    compiled(body)(x, tries, grid_dim=8, block_dim=32)
    assert x.tolist() == [0] + [1] * 8


def test_an_interrupt_names_the_line_and_the_next_launch_works(monkeypatch):
    kernel, x = compiled("for (long long i = 0; i < 1ll << n; i++)\n x[t] = x[t] * x[t] + i;"), np.ones(32, np.uint32)
    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt) as caught:
        patches.setattr(Progress, "show", lambda *_: _thread.interrupt_main())
        kernel(x, 60, grid_dim=1, block_dim=32)
    assert str(caught.value).startswith("k was stopped after 0 of 1 blocks\n  thread (0, 0, 0)")
    assert "source, line 2" in str(caught.value)
    kernel(x := np.ones(32, np.uint32), 1, grid_dim=1, block_dim=32)
    assert (x == 2).all()


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("x[blockIdx.x * 1024ull + t] = 1;", nbgpu.OutOfBounds),
        ("x[0] += t;", nbgpu.DataRace),
        ("__shared__ int s[9]; if (s[t % 9]) x[t] = 1;", nbgpu.UninitializedRead),
    ],
)
def test_an_early_fault_ends_the_largest_grid(body, kind):
    with pytest.raises(kind):
        compiled(body)(np.zeros(5000, np.uint32), 0, grid_dim=LARGEST_GRID, block_dim=1024)


@pytest.mark.parametrize("starts_threads", [True, False])
def test_a_thread_that_outlives_the_main_one_can_compile_and_optimize(python, starts_threads):
    result = python(f"""
        import sys, threading, uuid, numpy as np, nbgpu
        def refuse(*_):
            raise RuntimeError("after shutdown")
        class LateImports:
            find_spec = staticmethod(lambda name, *_: refuse() if name == "filelock" else None)
        def work():
            threading.main_thread().join()
            if not {starts_threads}:  # As Python 3.12.1 and filelock 3.29 do.
                threading.Thread.start = refuse
                sys.meta_path.insert(0, LateImports)
            nbgpu.set_device("sim")
            name, x = "k" + uuid.uuid4().hex, np.ones(1 << 20, np.int32)
            source = "__global__ void %s(int* x) {{ x[blockIdx.x * 256 + threadIdx.x]++; }}"
            nbgpu.compile(source % name)[name](x, grid_dim=1 << 12, block_dim=256)
            print(x.min())
        threading.Thread(target=work).start()
    """)
    assert result.stdout == "2\n", result.stderr
