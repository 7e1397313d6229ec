"""Builds a program, runs it in a child process, and raises what went wrong there."""

import contextlib
import functools
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from nbgpu.errors import CompileWarning, HostFault, KernelFault, KernelWarning, warn
from nbgpu.programs import messages
from nbgpu.programs.build import BuiltProgram, build
from nbgpu.programs.crashes import crash_fault
from nbgpu.programs.device_code import ProgramBuild
from nbgpu.programs.host_lines import HostLines
from nbgpu.programs.process import ChildProcess
from nbgpu.programs.project import Project
from nbgpu.runtime.devices import DeviceName
from nbgpu.runtime.launch.packed import reopen_copy
from nbgpu.runtime.regions import LaunchCopy

CLOCKS = re.compile(r"cudaEventElapsedTime|clock|clock_gettime|gettimeofday|omp_get_wtime|_ZNSt6chrono.*3nowEv")


def build_and_run(
    project: Project, arguments: list[str], stdin: str | None, device: DeviceName, check: str
) -> tuple[int, str, str]:
    """Returns the exit status and the two streams."""
    with tempfile.TemporaryDirectory(prefix="nbgpu-") as scratch, _input(stdin) as input_file:
        folder = Path(scratch)
        with ChildProcess(device.spec, folder, input_file) as child:
            executable = build(project, device.target, folder, _api_names)
            for text in executable.warnings:
                warn(CompileWarning(text))
            status, stdout, stderr = child.run(messages.ProgramJob(executable, arguments, check))
        received = list(messages.received(folder))
        found, error = _findings(received)
        for warning in found:
            warn(warning)
        if isinstance(error, KernelFault):
            _keep_launch(error, executable, received)
        if error:
            raise error
        if status < 0:
            crash = folder / messages.CRASH_FILE
            raise crash_fault(-status, crash.read_bytes() if crash.exists() else b"", HostLines(executable))
    if any(isinstance(message, messages.FirstLaunch) for message in received):
        _qualify_times(executable, device, check)
    return status, stdout, stderr


def _api_names() -> Iterable[str]:
    from nbgpu.programs.api import FUNCTIONS  # Imported here, while nvcc is already running.

    return FUNCTIONS


@contextlib.contextmanager
def _input(text: str | None) -> Iterator[IO[bytes] | None]:
    with tempfile.TemporaryFile() as file:
        file.write((text or "").encode())
        file.seek(0)
        yield None if text is None else file


def _findings(received: list[messages.Message]) -> tuple[list[KernelWarning], Exception | None]:
    """A failed call is a warning if the program read its error. If not, it is the likely cause of whatever followed."""
    found: list[KernelWarning | HostFault] = []
    unread: list[HostFault] = []
    error = None
    for message in received:
        match message:
            case messages.FailedCall(fault, is_read):
                (found if is_read else unread).append(fault)
            case messages.LastErrorRead():
                found, unread = [*found, *unread], []
            case KernelWarning():
                found.append(message)
            case Exception():
                error = message
    if unread:
        error = unread[0]
        error.args = (f"{error} The program never reads it.",)
    return [item if isinstance(item, KernelWarning) else KernelWarning(str(item), item.line) for item in found], error


def _keep_launch(fault: KernelFault, executable: BuiltProgram, received: list[messages.Message]) -> None:
    def reopen(copy: LaunchCopy, fault: KernelFault) -> Any:
        builds = (ProgramBuild(executable, *module) for module in executable.modules)
        entry = next((own for build in builds if (own := build.entries.get(copy.layout.symbol))), None)
        return entry and reopen_copy(entry, copy, fault)

    for message in reversed(received):
        if isinstance(message, messages.FaultedLaunch) and str(fault).startswith(message.report):
            fault.reopen = functools.partial(reopen, message.copy)


def _qualify_times(executable: BuiltProgram, device: DeviceName, check: str) -> None:
    if not any(map(CLOCKS.fullmatch, executable.imports)):
        return
    checks = "" if check == "never" else "checks and "
    caveat = f"include nbgpu's {checks}slower calls" if device.api == "cuda" else "on the simulator are not GPU times"
    print(f"Note: any times that the program measured {caveat}.", file=sys.stderr)
