"""One compilation of a Python function, as an ordinary kernel that reports in Python's lines and names."""

import dataclasses
import functools
import linecache
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nbgpu.compiler.assembler import assemble
from nbgpu.compiler.build import Build
from nbgpu.compiler.cpp_types import CppType, Parameter, Pointer
from nbgpu.compiler.nvrtc import Instantiation
from nbgpu.compiler.source import Source, users_file
from nbgpu.errors import Error
from nbgpu.ptx.analysis.provenance import CARRIERS, Provenance
from nbgpu.ptx.program import Function
from nbgpu.ptx.syntax import Instruction, Variable, Vector
from nbgpu.runtime.code import Code
from nbgpu.runtime.kernel import Kernel
from nbgpu.runtime.module import Module

ONLY_READS = re.compile(r"(ld|ldu|prefetch|setp|cp\.async\.c[ag])\b")
QUOTED_CODE = re.compile(r"line \d+:   .*")
# A report's wording for C++, and what takes its place in any Python kernel.
PYTHON_WORDING = {r"`// (\w+): ok`": r"`# \1: ok`", r" `__syncwarp\(\)` will do[^.]*\.": ""}


class VariantDescription(NamedTuple):
    """What a front end knows of the PTX that it made."""

    ptx: str
    name: str  # The kernel's symbol.
    function: Callable[..., Any]
    parameters: Sequence[Parameter]
    wording: Mapping[str, str]  # Patterns in a report, and what this language says in their place.
    ranks: Mapping[int, int] = {}  # For each pointer that is followed by its array's shape: its offset, and the rank.
    variables: Mapping[str, CppType] = {}


def kernel_from(description: VariantDescription) -> Kernel:
    return Module(_Code(description))[description.name]


def source_of_function(function: Callable[..., Any]) -> Source:
    """Returns the file or the cell that defines it."""
    file = function.__code__.co_filename
    return users_file(file) or Source("".join(linecache.getlines(file)), Path(file).name)


class _Code(Code):
    def __init__(self, description: VariantDescription) -> None:
        super().__init__(description.ptx)
        self._build_for = functools.cache(functools.partial(_Build, description))

    def build(self, arch: str, request: Instantiation = Instantiation()) -> Build:  # noqa: B008
        return self._build_for(arch)


class _Build(Build):
    def __init__(self, description: VariantDescription, arch: str) -> None:
        super().__init__(assemble(description.ptx, arch))
        self._description = description
        self.source = source_of_function(description.function)

    def parameters(self, function: Function) -> list[Parameter]:
        """A pointer that is only read is `const`: its array may be read-only, and is not copied back."""
        written = _possibly_written(function)
        return [
            Parameter(name, dataclasses.replace(kind, is_const=declared.name not in written))
            if isinstance(kind, Pointer)
            else Parameter(name, kind)
            for (name, kind), declared in zip(self._description.parameters, function.parameters, strict=True)
        ]

    def variable_type(self, variable: Variable) -> CppType | None:
        return self._description.variables.get(variable.name)

    def array_shape(self, offset: int, arguments: bytes) -> tuple[int, ...]:
        rank = self._description.ranks.get(offset, 0)
        return struct.unpack_from(f"<{rank}q", arguments, offset + 8) if rank > 1 else (0,)

    def source_of(self, file: str) -> Source | None:
        """The kernel's own file counts even if it is a library's."""
        own = self._description.function.__code__.co_filename
        return self.source if is_same_file(file, own) else super().source_of(file)

    def reword(self, error: Error) -> str:
        """The user's own lines are set aside meanwhile, so that no pattern changes them."""
        quoted = QUOTED_CODE.findall(str(error))
        text = QUOTED_CODE.sub("\0", str(error))
        for pattern, replacement in {**PYTHON_WORDING, **self._description.wording}.items():
            text = re.sub(pattern, replacement, text)
        return re.sub("\0", lambda _: quoted.pop(0), text)


def is_same_file(in_ptx: str, in_python: str) -> bool:
    """The compilers put a folder before a relative name, even a cell's."""
    return Path(in_ptx).absolute() == Path(in_python).absolute() or in_ptx.endswith(f"/{in_python}")


def _possibly_written(kernel: Function) -> set[str]:
    """Returns the parameters that go anywhere but into the addresses of loads."""
    provenance = Provenance(kernel.body)
    return {
        root.symbol
        for instruction in kernel.body.instructions
        if not ONLY_READS.match(instruction.opcode) and not _carries_pointer(instruction)
        for operand in instruction.operands[instruction.has_result :]
        for item in (operand.items if isinstance(operand, Vector) else [operand])
        for root in provenance.of(item)
    }


def _carries_pointer(instruction: Instruction) -> bool:
    return instruction.family in CARRIERS and not any(isinstance(item, Vector) for item in instruction.operands)
