"""The `nbgpu` command."""

import argparse
import platform
import sys
from collections.abc import Callable, Sequence
from importlib import metadata

import numpy as np

import nbgpu
from nbgpu.compiler import cache
from nbgpu.compiler.toolkit import toolkit

SAXPY = """\
__global__ void saxpy(float a, const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += a * x[i];
}
"""


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="nbgpu", description=nbgpu.__doc__)
    parser.add_argument("--version", action="version", version=f"nbgpu {nbgpu.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (demo, doctor):
        commands.add_parser(command.__name__, help=command.__doc__).set_defaults(command=command)
    try:
        return parser.parse_args(arguments).command()
    except nbgpu.Error as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 1


def demo() -> int:
    """compile and run a first kernel"""
    print(f"nbgpu is using {nbgpu.context()}.\n\n{SAXPY}")
    print("x = np.arange(1000, dtype=np.float32)\ny = np.ones_like(x)")
    print("saxpy(2.0, x, y, x.size, grid_dim=4, block_dim=256)\n")
    y, is_right = _run_saxpy()
    print(
        f"y = {np.array2string(y, threshold=10, formatter={'float': str})}, which is "
        f"{'what' if is_right else 'NOT what'} NumPy gets."
    )
    print("\nWithout the `if`, the last threads overrun the arrays. On the simulator:\n")
    careless = nbgpu.compile(SAXPY.replace("if (i < n) ", "")).saxpy
    try:
        nbgpu.DeviceContext("sim").enqueue_function(careless, 2.0, y.copy(), y, y.size, grid_dim=4, block_dim=256)
    except nbgpu.OutOfBounds as error:
        print(f"OutOfBounds: {error}")
    print("\nIn a notebook, run `%load_ext nbgpu`, and then begin a cell with `%%gpu_kernel`.")
    return 0 if is_right else 1


def doctor() -> int:
    """say what is installed, and what is wrong"""
    checks: dict[str, Callable[[], str]] = {
        "nbgpu": lambda: (
            f"{nbgpu.__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}"
        ),
        "packages": lambda: ", ".join(map(_package, ("cuda-bindings", "numpy", "ipython", "ipywidgets"))),
        "compiler": lambda: "NVRTC {}.{}".format(*toolkit().version),
        "wheels": lambda: ", ".join(f"{name} {version}" for name, version in toolkit().wheels.items()),
        "headers": _check_headers,
        "cache": lambda: str(cache.directory()),
        "driver": _check_driver,
        "device": lambda: str(nbgpu.context()),
        "launch": _check_launch,
    }
    problems: list[str] = []
    for name, check in checks.items():
        try:
            print(f"{name:9} {check()}")
        except nbgpu.Error as error:
            print(f"{name:9} PROBLEM: {'as above' if str(error) in problems else error}")
            problems.append(str(error))
    print("Mend the problems above." if problems else "All is well.")
    return 1 if problems else 0


def _run_saxpy() -> tuple[np.ndarray[tuple[int], np.dtype[np.float32]], bool]:
    x = np.arange(1000, dtype=np.float32)
    y = np.ones_like(x)
    nbgpu.compile(SAXPY).saxpy(2.0, x, y, x.size, grid_dim=4, block_dim=256)
    return y, np.array_equal(y, 2 * x + 1)


def _package(name: str) -> str:
    return f"{name} {next((wheel.version for wheel in metadata.distributions(name=name)), 'is missing')}"


def _check_headers() -> str:
    wanted = ("cuda_fp16.h", "cooperative_groups.h", "cub/cub.cuh")
    if missing := [name for name in wanted if not any((folder / name).exists() for folder in toolkit().include_dirs)]:
        raise nbgpu.DeviceError(f"{', '.join(missing)} cannot be found\n  Install nbgpu again, with its dependencies.")
    return "CUDA's, CUB and libcu++ are there"


def _check_driver() -> str:
    from nbgpu.cuda.driver import find_driver, library_path

    version, count, absence = find_driver()
    return f"CUDA {version[0]}.{version[1]}, {library_path()}: {absence or f'{count} GPU(s)'}" if version else absence


def _check_launch() -> str:
    if not _run_saxpy()[1]:
        raise nbgpu.DeviceError("a first kernel gives the wrong answer")
    return "a first kernel gives the right answer"
