"""Finds nvcc, and runs it unless the cache has what it would make."""

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from nbgpu.compiler import cache
from nbgpu.compiler.toolkit import bindings_major, install_command
from nbgpu.errors import DeviceError

CUDA_MAJOR = 13  # The runtime API's structs differ between major versions, and only this one's wheel has nvcc.
SETTINGS = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN", "CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH")
WORK = "{work}"  # In a step's arguments, it stands for the folder that holds the step's own files.
DEPENDENCIES = "dependencies"  # The file in that folder for `-MF`.


class NvccStep(NamedTuple):
    """One run of nvcc."""

    arguments: Sequence[str]
    inputs: Mapping[str, bytes]  # Files to put in its folder.
    outputs: Sequence[str]  # Files to take from there. One that is not made comes back empty.
    source_folders: Sequence[Path] = ()  # Where `#include "..."` looks before the include folders.


class Made(NamedTuple):
    log: str
    outputs: list[bytes]


class StepFailed(Exception):
    """Holds nvcc's log."""


@functools.cache
def find_nvcc() -> Path:
    """Returns the wheel's nvcc, or else the system's."""
    if sys.platform != "linux":
        raise DeviceError("whole programs run only on Linux\n  On Windows, use WSL.")
    if bindings_major() != CUDA_MAJOR:
        raise DeviceError(f"whole programs need CUDA {CUDA_MAJOR}\n  {install_command(CUDA_MAJOR)}")
    if not all(map(shutil.which, ("g++", "addr2line"))):
        raise DeviceError(
            "whole programs need the system's C++ compiler, g++, which is not installed\n"
            "  sudo apt install g++  (on Fedora: sudo dnf install gcc-c++)"
        )
    for wheel in metadata.distributions(name="nvidia-cuda-nvcc"):
        if (path := Path(str(wheel.locate_file(f"nvidia/cu{CUDA_MAJOR}/bin/nvcc")))).is_file():
            return path
    if found := shutil.which("nvcc"):
        version = subprocess.run([found, "--version"], capture_output=True, text=True, check=False).stdout
        if f"release {CUDA_MAJOR}." in version:
            return Path(found)
    raise DeviceError(
        f"whole programs need CUDA {CUDA_MAJOR}'s nvcc, which is not installed\n"
        '  pip install ".[programs]"  (in the nbgpu folder; or add [programs] to the address that you installed from)'
    )


class Nvcc:
    """Runs steps in one directory, from any thread. It owns the processes that it starts."""

    def __init__(self, directory: Path, include_dirs: Iterable[Path], scratch: Path) -> None:
        self._directory, self._include_dirs, self._scratch = directory, list(include_dirs), scratch
        self._running: set[subprocess.Popen[str]] = set()
        self._is_stopped = False

    def make(self, step: NvccStep) -> Made:
        tools = [(tool, os.stat(tool).st_mtime_ns) for tool in (str(find_nvcc()), shutil.which("g++") or "")]
        inputs = {name: hashlib.sha256(content).hexdigest() for name, content in step.inputs.items()}
        settings = [os.environ.get(name) for name in SETTINGS]
        key = cache.key_of(tools, settings, self._directory, self._include_dirs, step._replace(inputs={}), inputs)
        if parts := cache.load_parts(key):
            digests, log, *outputs = parts
            if all(_digest(path) == digest for path, digest in json.loads(digests).items()):
                return Made(log.decode(), outputs)
        start = time.time()
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            made, read = self._run(step, Path(folder))
        # A file that was saved during the step may not be what the step read.
        if not any(os.path.isfile(path) and start <= os.stat(path).st_mtime <= time.time() for path in read):
            digests = json.dumps({path: _digest(path) for path in read}).encode()
            cache.store_parts(key, [digests, made.log.encode(), *made.outputs])
        return made

    def stop(self) -> None:
        """Ends the steps that are running."""
        self._is_stopped = True
        for process in list(self._running):
            kill_group(process.pid)

    def _run(self, step: NvccStep, work: Path) -> tuple[Made, set[str]]:
        """Also returns the paths that decide the result."""
        for name, content in step.inputs.items():
            (work / name).parent.mkdir(parents=True, exist_ok=True)
            (work / name).write_bytes(content)
        # nvcc hands its arguments to a shell, which would read a `$` in a folder's name.
        folders = [str(work / "include"), *map(str, self._include_dirs), os.environ.get("CPATH")]
        process = subprocess.Popen(
            [find_nvcc(), *(word.replace(WORK, str(work)) for word in step.arguments)],
            cwd=self._directory,
            env=os.environ | {"CPATH": os.pathsep.join(filter(None, folders)), "TMPDIR": str(work), "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        self._running.add(process)
        if self._is_stopped:
            self.stop()
        linked, log = process.communicate()
        self._running.discard(process)
        if process.returncode:
            raise StepFailed(log.replace(f"{work}/", "") or linked)
        outputs = [_content(work / name) for name in step.outputs]
        return Made(log, outputs), self._paths_read(step, work, linked.splitlines())

    def _paths_read(self, step: NvccStep, work: Path, linked: list[str]) -> set[str]:
        rule = os.fsdecode(_content(work / DEPENDENCIES)).partition(":")[2]
        included = [word.replace("\\ ", " ") for word in re.findall(r"(?:\\ |[^\s\\])+", rule)]
        # A new header of the same name, earlier on the search path, would be read in place of the old one.
        folders = [*self._include_dirs, *step.source_folders]
        rivals = [folder / Path(name).name for name in included for folder in folders]
        paths = (self._directory / name for name in (*included, *linked, *rivals))
        return {str(path) for path in paths if not path.is_relative_to(work)}


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _digest(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
