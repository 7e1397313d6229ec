"""The device code of one source of a program, in the user's names."""

import functools
import re

from nbgpu.compiler.build import Build, DescribedBuild
from nbgpu.compiler.cache import Output
from nbgpu.compiler.cpp_types import Parameter
from nbgpu.compiler.mangling import with_unnamed_scopes_of
from nbgpu.compiler.source import Source
from nbgpu.errors import CompileError, Error
from nbgpu.programs.build import BuiltProgram
from nbgpu.programs.project import TranslationUnit
from nbgpu.ptx.program import Function

UNSHARED = "#undef __shared__\n#define __shared__\n"
# What a report tells a caller in Python to do, and how host code in C++ does that.
CURES = {
    r"A new buffer has no values.*": "cudaMalloc gives memory no values: fill it with cudaMemset or cudaMemcpy.",
    r"launch with cooperative=True": "launch with cudaLaunchCooperativeKernel",
    r"shared_mem_bytes=(\d+)\.": r"\1 bytes, as the third value in <<<...>>>.",
    r"`gpu::cluster::sync\(\)`": "`cluster.sync()`",
}


class ProgramBuild(DescribedBuild):
    def __init__(self, executable: BuiltProgram, unit: TranslationUnit, output: Output) -> None:
        super().__init__(output)
        self._executable = executable
        self._compile_for_debugging = functools.cache(functools.partial(executable.debug_ptx, unit))

    def debug_ptx(self, unshared: bool) -> str:
        return with_unnamed_scopes_of(self.binary.program.text, self._compile_for_debugging(UNSHARED * unshared))

    def parameters(self, function: Function) -> list[Parameter]:
        """Only a report needs these, and it can do without their names."""
        try:
            return super().parameters(function)
        except CompileError:
            return Build.parameters(self, function)

    def source_of(self, file: str) -> Source | None:
        return self._executable.project.source_of(file)

    def reword(self, error: Error) -> str:
        return functools.reduce(lambda text, cure: re.sub(cure[0], cure[1], text), CURES.items(), str(error))
