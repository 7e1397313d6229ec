"""A student's notebook or `.cu` file, read as data. None of its Python runs."""

import ast
import contextlib
import functools
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nbgpu.cli.grading import includes
from nbgpu.compiler.source import Source
from nbgpu.compiler.unit import snapshot
from nbgpu.errors import Error
from nbgpu.notebook import option_line
from nbgpu.notebook.cells import cuda_cell
from nbgpu.notebook.option_line import OptionLine
from nbgpu.notebook.top_level import top_level
from nbgpu.runtime.code import Code
from nbgpu.runtime.module import Module

SUFFIXES = (".ipynb", ".cu")
LARGEST_FILE_BYTES = 100 << 20
# Other flags may read or write files.
HARMLESS_FLAG = re.compile(r"--?(?:std|maxrregcount|ftz|prec-sqrt|prec-div|fmad|use_fast_math)(?:=[\w+]+)?")


class Unreadable(Exception):
    """The file is neither a notebook nor text."""


class KernelCell(NamedTuple):
    """A `%%gpu_kernel` cell, or a whole `.cu` file."""

    source: Source
    options: OptionLine | Error  # A bad option line fails only the exercises that need this cell.


class Submission:
    def __init__(self, path: Path, course_folder: Path) -> None:
        if path.is_symlink() or not path.is_file():
            raise Unreadable("It is a link or a device, not a plain file.")
        if path.stat().st_size > LARGEST_FILE_BYTES:
            raise Unreadable(f"It is larger than {LARGEST_FILE_BYTES >> 20} MiB.")
        if path.suffix.lower() == ".ipynb":
            self._cells = list(_kernel_cells(_code_cells(path)))
        else:
            self._cells = [KernelCell(includes.read_alone(path), option_line.read("", str))]
        self._folders = [path.parent, course_folder]
        self._headers = {
            options.header: source
            for source, options in self._cells
            if not isinstance(options, Error) and options.header
        }

    def cells_that_may_define(self, name: str) -> Iterator[KernelCell]:
        """The last one comes first, since it would replace the others."""
        for cell in reversed(self._cells):
            found = _top_level(cell.source.text)
            if name in found.names or (len(self._cells) == 1 and (found.macro_calls or found.includes)):
                yield cell

    def compile(self, cell: KernelCell) -> Module:
        if isinstance(cell.options, Error):
            raise cell.options
        flags = list(filter(HARMLESS_FLAG.fullmatch, cell.options.flags))
        options = cell.options._replace(include_dirs=[], flags=flags).options()
        includes.included_names(Source(options.defines, "the options"))  # It refuses a bad one in a macro too.
        headers = includes.headers_for(cell.source, self._headers, self._folders)
        return Module(Code(snapshot(cell.source, options, headers)))


_top_level = functools.lru_cache(maxsize=256)(top_level)


def _code_cells(path: Path) -> list[tuple[int, str]]:
    """Returns each one's place among all the cells, and its text."""
    try:
        cells = json.loads(path.read_bytes())["cells"]
        return [(place, "".join(cell["source"])) for place, cell in enumerate(cells, 1) if cell["cell_type"] == "code"]
    except (ValueError, LookupError, TypeError, RecursionError, OSError) as error:
        raise Unreadable(f"It is not a notebook ({type(error).__name__}: {error}).") from None


def _kernel_cells(texts: list[tuple[int, str]]) -> Iterator[KernelCell]:
    constants: dict[str, Any] = {}

    def evaluate(expression: str) -> object:
        if expression not in constants:
            raise NameError("grading runs no Python, so it knows only names that were set to a literal, as in n = 16")
        return constants[expression]

    for place, text in texts:
        if not (cell := cuda_cell(text)):
            _note_constants(text, constants)
        elif cell.magic == "gpu_kernel":
            source = Source(cell.body, f"cell {place}", cell.first_line)
            try:
                yield KernelCell(source, option_line.read(cell.options, evaluate))
            except Error as error:
                yield KernelCell(source, error)


def _note_constants(text: str, constants: dict[str, Any]) -> None:
    """Follows assignments such as `rows, tile = 64, 16`, and forgets a name that gets any other value."""
    statements = []
    with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        statements = ast.parse(re.sub(r"(?m)^[%!].*", "", text)).body
    for statement in statements:
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                constants.pop(node.id, None)
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                pairs = list(zip(targets, values))
            case ast.Assign(targets, value):
                pairs = [(target, value) for target in targets]
            case _:
                pairs = []
        for target, value in pairs:
            if isinstance(target, ast.Name):
                with contextlib.suppress(ValueError, TypeError):
                    constants[target.id] = ast.literal_eval(value)
