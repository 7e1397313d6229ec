"""Finds the compiler, the assembler and the headers in NVIDIA's wheels."""

import functools
import os
import re
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from nbgpu.compiler import cache, worker
from nbgpu.compiler.pool import POOL
from nbgpu.errors import DeviceError

# For each major version of CUDA, the wheel that holds each of `cuda-toolkit`'s extras.
WHEELS = {
    13: {
        "nvrtc": "nvidia-cuda-nvrtc",
        "nvjitlink": "nvidia-nvjitlink",
        "cudart": "nvidia-cuda-runtime",
        "cccl": "nvidia-cuda-cccl",
        "crt": "nvidia-cuda-crt",
        "curand": "nvidia-curand",
    },
    12: {
        "nvrtc": "nvidia-cuda-nvrtc-cu12",
        "nvjitlink": "nvidia-nvjitlink-cu12",
        "cudart": "nvidia-cuda-runtime-cu12",
        "cccl": "nvidia-cuda-cccl-cu12",
        "nvcc": "nvidia-cuda-nvcc-cu12",
        "curand": "nvidia-curand-cu12",
    },
}
OPTIONAL = {"curand"}
# Where those wheels keep their headers, under `nvidia/`.
INCLUDE_DIRS = {
    13: ("cu13/include", "cu13/include/cccl"),
    12: ("cuda_runtime/include", "cuda_cccl/include", "cuda_nvcc/include", "curand/include"),
}
LIBRARY = r"(?:lib)?{}(?:64)?(?:_\d+)*\.(?:dll|so[.\d]*)"


@dataclass(frozen=True)
class Toolkit:
    """The wheels of one major version of CUDA."""

    version: tuple[int, int]  # NVRTC's.
    wheels: dict[str, str]  # Each one's version.
    include_dirs: tuple[Path, ...]
    architectures: tuple[int, ...]
    compiler: list[str]  # The paths of NVRTC's built-in headers and of NVRTC, in the order to load them.


def install_command(major: int) -> str:
    # Naming PyTorch makes pip keep the versions of NVIDIA's wheels that it pins.
    keep = f' "torch=={torch.version}"' if (torch := _wheel("torch")) else ""
    return (
        f'pip install ".[cu{major}]"{keep}  '
        f"(in the nbgpu folder; or add [cu{major}] to the address that you installed from)"
    )


def upgrade_command() -> str:
    newest = max(WHEELS)
    if toolkit().version[0] < newest:
        return install_command(newest)
    return f'pip install --upgrade "{_requirement(newest)}<{newest + 1}"'


def matching_command() -> str:
    """Returns the command that gives every wheel the version of NVRTC."""
    major, minor = toolkit().version
    return f'pip install "{_requirement(major)}=={major}.{minor}.*"'


def bindings_major() -> int:
    return int(metadata.version("cuda-bindings").partition(".")[0])


def missing_wheels(major: int) -> list[str]:
    return [name for extra, name in WHEELS[major].items() if extra not in OPTIONAL and extra not in _installed(major)]


@functools.cache
def toolkit() -> Toolkit:
    """Two major versions may be installed side by side. One with all its headers wins, and then the bindings' own.

    PyTorch brings a compiler of its own, with few of the headers.
    """
    majors = [major for major in WHEELS if "nvrtc" in _installed(major)]
    if not majors:
        raise DeviceError(f"NVIDIA's compiler, NVRTC, is not installed\n  {install_command(bindings_major())}")
    major = min(majors, key=lambda major: (bool(missing_wheels(major)), major != bindings_major()))
    wheels = _installed(major)
    compiler = _libraries(wheels["nvrtc"], "nvrtc-builtins", "nvrtc")
    try:
        own_major, minor, *architectures = _ask(compiler)
    except (OSError, IndexError) as error:
        raise DeviceError(f"NVIDIA's compiler, NVRTC, does not load: {error}\n  {install_command(major)}") from None
    folders = (
        Path(str(wheel.locate_file(f"nvidia/{part}"))) for part in INCLUDE_DIRS[major] for wheel in wheels.values()
    )
    return Toolkit(
        version=(own_major, minor),
        wheels={WHEELS[major][extra]: wheel.version for extra, wheel in wheels.items()},
        include_dirs=tuple(folder for folder in dict.fromkeys(folders) if folder.is_dir()),
        architectures=tuple(architectures),
        compiler=compiler,
    )


@functools.cache
def linker() -> list[str]:
    """Returns the path of the nvJitLink that goes with the compiler."""
    major = toolkit().version[0]
    if not (wheel := _installed(major).get("nvjitlink")):
        raise DeviceError(f"NVIDIA's assembler, nvJitLink, is not installed\n  {install_command(major)}")
    return _libraries(wheel, "nvJitLink")


def _requirement(major: int) -> str:
    return f"cuda-toolkit[{','.join(extra for extra in WHEELS[major] if extra not in OPTIONAL)}]"


def _ask(compiler: list[str]) -> list[int]:
    """Returns NVRTC's version, and then the architectures that it knows. To load it here would take 36 MiB."""
    status = os.stat(compiler[-1])
    if parts := cache.load_parts(key := cache.key_of("nvrtc", compiler, status.st_mtime_ns, status.st_size)):
        return list(map(int, parts))
    with POOL.borrow() as process:
        if isinstance(answer := process.call(worker.describe_compiler, compiler), str):
            raise OSError(answer)
    cache.store_parts(key, (b"%d" % number for number in answer))
    return answer


@functools.cache
def _installed(major: int) -> dict[str, metadata.Distribution]:
    return {extra: wheel for extra, name in WHEELS[major].items() if (wheel := _wheel(name))}


def _wheel(name: str) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=name)), None)


def _libraries(wheel: metadata.Distribution, *names: str) -> list[str]:
    files = wheel.files or ()
    return [str(file.locate()) for name in names for file in files if re.fullmatch(LIBRARY.format(name), file.name)]
