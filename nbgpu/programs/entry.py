"""`nbgpu.run`. It loads the rest of the package only when it is called."""

import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from nbgpu.compiler.source import Source
from nbgpu.errors import ArgumentError, entry_point
from nbgpu.programs.nvcc import find_nvcc
from nbgpu.programs.project import make_project
from nbgpu.runtime.code import HEADER_CELLS
from nbgpu.runtime.context import SESSION, DeviceContext
from nbgpu.runtime.devices import identify
from nbgpu.runtime.launch.prepare import check_mode

Text: TypeAlias = str | os.PathLike[str] | Source


@dataclass(frozen=True)
class CompletedProgram:
    """What a program returned from `main` or gave to `exit`, and what it printed."""

    returncode: int
    stdout: str = field(repr=False)
    stderr: str = field(repr=False)


@entry_point
def run(
    source: Text | Sequence[Text],
    *,
    args: Iterable[object] | str = (),
    defines: Mapping[str, object] | None = None,
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    options: Iterable[str] | str = (),
    stdin: str | None = "",
    device: str | DeviceContext | None = None,
    check: str | None = None,
) -> CompletedProgram:
    """Builds a whole program and runs it, with every check. Its output is shown as it is printed. A fault is raised.

    `source` is text, a `Path` or a list of them. `args` go to `main`, and `options` to nvcc. `stdin` is the text that
    the program reads; with None it reads this process's own input. `device` and `check` default to the session's.
    """
    sources: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise ArgumentError("run needs at least one source, but got an empty list")
    find_nvcc()  # First, since it refuses the systems on which `runner` cannot be imported.
    from nbgpu.programs.runner import build_and_run

    project = make_project(sources, HEADER_CELLS, defines, include_dirs, options)
    name = str(project.directory / Path(project.files[0].name).with_suffix(""))
    arguments = [name, *(shlex.split(args) if isinstance(args, str) else map(str, args))]
    # Only the program's own process needs to open the device.
    chosen, default_check = device or SESSION.peek(), "auto"
    if isinstance(chosen, DeviceContext):
        default_check, chosen = chosen.check, chosen.backend.spec
    named = identify(chosen)
    check = check_mode(default_check if check is None else check, named.api)
    return CompletedProgram(*build_and_run(project, arguments, stdin, named, check))
