"""What a program is built from."""

import functools
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nbgpu.compiler.options import make_options
from nbgpu.compiler.source import Source, users_file
from nbgpu.compiler.standard import include_dir
from nbgpu.errors import ArgumentError
from nbgpu.programs.nvcc import find_nvcc

HOST_SUFFIXES = (".c", ".cc", ".cpp", ".cxx")
# Flags from a Makefile that say what nbgpu decides: the target, the output and the runtime library.
IGNORED_WITH_VALUE = re.compile(
    r"-(arch|code|gencode|rdc|cudart|o|x)|--(x|gpu-architecture|gpu-code|generate-code|relocatable-device-code|cudart"
    r"|output-file)"
)
IGNORED = re.compile(rf"({IGNORED_WITH_VALUE.pattern})=.*|-l(cuda|cudart|cudart_static|cudadevrt)|--?run|-lineinfo")
ALL_CUDA = re.compile(r"(^| )--?x[= ]cu\b")
# nvcc spells a letter beyond ASCII as its UTF-8 bytes in octal: with backslashes in PTX, and without in host code.
OCTAL_CHARACTER = re.compile(rb"\\?3[0-6][0-7](\\?2[0-7][0-7]){1,3}")
RELOCATABLE = re.compile(r"-(rdc|-relocatable-device-code)[= ]true")


class File(NamedTuple):
    """One of the sources that the user gave."""

    name: str  # As `__FILE__` gives it.
    source: Source
    is_on_disk: bool
    suffix: str = ".cu"  # It gives the language.


TranslationUnit = tuple[File, ...]


@dataclass
class Project:
    files: list[File]
    header_cells: dict[str, Source]
    defines: str  # As `#define` lines.
    include_dirs: tuple[Path, ...]
    flags: tuple[str, ...]
    directory: Path  # Where nvcc runs.
    links_device_code: bool  # Whether a kernel may use what another file defines.

    @property
    def units(self) -> list[TranslationUnit]:
        """A back end runs one PTX module. So where device code must be linked, its files are compiled as one."""
        joined = tuple(file for file in self.files if self.links_device_code and file.suffix == ".cu")
        return [joined] * bool(joined) + [(file,) for file in self.files if file not in joined]

    def source_of(self, file: str) -> Source | None:
        """Returns the user's source that a compiler means by this name. System headers give None."""
        path = Path(os.path.normpath(self.directory / file))
        if path not in self._sources and not os.path.isfile(path):
            path = Path(os.fsdecode(OCTAL_CHARACTER.sub(_from_octal, os.fsencode(path))))
        if path not in self._sources:
            is_ours = any(map(path.resolve().is_relative_to, (include_dir(), find_nvcc().resolve().parents[1])))
            self._sources[path] = None if is_ours else users_file(str(path))
        return self._sources[path]

    def is_given(self, source: Source) -> bool:
        return any(source is file.source for file in self.files)

    @functools.cached_property
    def _sources(self) -> dict[Path, Source | None]:
        named = [*self.header_cells.items(), *((file.name, file.source) for file in self.files)]
        return {self.directory / name: source for name, source in named}


def make_project(
    sources: Sequence[str | os.PathLike[str] | Source],
    header_cells: Mapping[str, Source],
    defines: Mapping[str, object] | None,
    include_dirs: Iterable[str | os.PathLike[str]],
    options: Iterable[str] | str,
) -> Project:
    folders = [include_dirs] if isinstance(include_dirs, str | os.PathLike) else include_dirs or ()
    # A Makefile's flags often name folders that only another computer has, and nvcc lets them.
    common = make_options(defines, [name for name in folders if os.path.isdir(os.path.expanduser(name))])
    words = shlex.split(options) if isinstance(options, str) else list(map(str, options))
    files = [_file(source, number) for number, source in enumerate(sources)]
    if ALL_CUDA.search(" ".join(words)):
        files = [file._replace(suffix=".cu") for file in files]
    flags = (*common.flags, *_without_ignored(iter(words)))
    is_linked = bool(RELOCATABLE.search(" ".join(words)))
    return Project(files, dict(header_cells), common.defines, common.include_dirs, flags, Path.cwd(), is_linked)


def _file(source: str | os.PathLike[str] | Source, number: int) -> File:
    name = f"program_{number + 1}.cu" if number else "program.cu"
    if isinstance(source, Source):
        return File(name, source, is_on_disk=False)
    if isinstance(source, str):
        if re.fullmatch(r"[^\n;{}#]+\.(cu|cpp)", source):
            raise ArgumentError(f"run takes a string as the program's text\n  For a file, pass Path({source!r}).")
        return File(name, Source(source, name), is_on_disk=False)
    if not isinstance(source, os.PathLike):
        raise ArgumentError(f"run needs C++ source text, a Path or a list of them, but got {type(source).__name__}")
    path = Path(os.path.abspath(os.path.expanduser(source)))
    if re.search(r'["\n]', str(path)):
        raise ArgumentError(f"C++ cannot name the file {str(path)!r}\n  Rename it with no quotes or line breaks.")
    return File(str(path), Source.read(path), True, path.suffix if path.suffix in HOST_SUFFIXES else ".cu")


def _without_ignored(words: Iterator[str]) -> Iterator[str]:
    for word in words:
        if IGNORED_WITH_VALUE.fullmatch(word):
            next(words, "")
        elif not IGNORED.fullmatch(word):
            yield word


def _from_octal(match: re.Match[bytes]) -> bytes:
    return bytes(int(digits, 8) for digits in re.findall(rb"\d{3}", match[0]))
