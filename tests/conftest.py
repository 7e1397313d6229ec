import contextlib
import functools
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import hypothesis
import pytest

import nbgpu
from nbgpu.cuda.driver import find_driver
from nbgpu.runtime.launch import first_launch
from nbgpu.simulator.executable import Executable

ROOT = Path(__file__).parent.parent
HAS_GPU = find_driver().device_count > 0
CHECKED = ["sim", "cuda", "cuda-always"] if HAS_GPU else ["sim"]

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="the simulator optimizes every kernel at once")


def pytest_configure(config):
    if config.getoption("--optimized"):
        Executable.is_worth_optimizing = lambda executable, steps_to_come: True


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests leave the user's own cache alone, unless NBGPU_CACHE_DIR names one."""
    os.environ.setdefault("NBGPU_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A process that a shell starts in the background ignores interrupts, and some tests end only by one."""
    with contextlib.suppress(ValueError):  # Not the main thread.
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def samples_are_waited_for():
    """Or a first launch's warning could come during a later test."""
    with mock.patch.object(first_launch, "SECONDS", 600):
        yield


@pytest.fixture(scope="module", autouse=True)
def simulator_at_first():
    """Or what a module compiles would depend on the tests that ran before it."""
    nbgpu.set_device("sim")


@pytest.fixture(autouse=True)
def same_device_afterwards():
    before = nbgpu.context()
    yield
    nbgpu.set_device(before)


def select(name):
    spec, _, check = name.partition("-")
    device = nbgpu.set_device(spec)
    device.check = check or "auto"
    return device


@pytest.fixture(params=CHECKED + ["cuda-never"] * HAS_GPU)
def device(request):
    """The session's device: the simulator, and then a GPU in each mode of checking, where there is one."""
    return select(request.param)


@pytest.fixture(params=CHECKED)
def checking_device(request):
    """The same, for kernels that fault."""
    return select(request.param)


@pytest.fixture
def gpu():
    if not HAS_GPU:
        pytest.skip("needs a GPU")
    return select("cuda")


@pytest.fixture
def simulator():
    return nbgpu.set_device("sim")


@pytest.fixture(scope="session")
def kernel_from():
    """Compiles a source that has one kernel."""

    @functools.cache
    def compile_once(source, **options):
        module = nbgpu.compile(source, **options)
        (name,) = module
        return module[name]

    return compile_once


@pytest.fixture
def python():
    """Runs a script in a process of its own."""

    def run(script, **environment):
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        command = [sys.executable, "-c", textwrap.dedent(script)]
        variables = {**os.environ, "PYTHONPATH": paths, **environment}
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120, check=False)

    return run
