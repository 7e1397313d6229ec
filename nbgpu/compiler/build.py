"""One compilation, and the kernels that came out of it."""

import abc
import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from nbgpu.compiler import diagnostics, messages, nvrtc, templates, unchecked
from nbgpu.compiler.assembler import Binary, Resources, assemble
from nbgpu.compiler.cache import Output
from nbgpu.compiler.constants import NEEDS_INITIALIZER, with_constexpr
from nbgpu.compiler.cpp_types import CppType, Parameter, Pointer, Scalar, Struct
from nbgpu.compiler.declarations import Declaration, declarations
from nbgpu.compiler.diagnostics import Diagnostic
from nbgpu.compiler.host_code import DeviceCode
from nbgpu.compiler.mangling import demangle, function_name, simple_parameters, with_unnamed_scopes_of
from nbgpu.compiler.nvrtc import Instantiation
from nbgpu.compiler.source import Source, users_file
from nbgpu.compiler.standard import MARK_KERNEL, UNSHARED_FILE, implied_headers
from nbgpu.compiler.unit import Unit
from nbgpu.errors import CompileError, Error
from nbgpu.ptx.program import Function, Program, parse
from nbgpu.ptx.syntax import Variable

if TYPE_CHECKING:
    from nbgpu.compiler.dwarf import DebugInfo

Named = TypeVar("Named", "Entry", Declaration)

LIBRARY_NAMESPACES = ("cub::", "cuda::", "thrust::", "cooperative_groups::")
LONGEST_QUICK_SOURCE = 1 << 13  # In characters.
EXTERN_DECLARATION = re.compile(r"(__shared__\s+)?\bextern\b[^;{}\n]*")


class Build:
    """PTX that came with no C++."""

    unit: Unit | None = None
    warnings: tuple[str, ...] = ()
    skipped = ""  # A line that names the host code that was left out, if any was.
    may_hide_templates = False  # A macro may have declared one, whose name we could not read.
    is_quick_to_compile = False  # Compiling it again takes some tens of milliseconds.
    _may_have_templates = False
    _kernel_lines: Sequence[tuple[str, set[int]]] = ()  # Each file's text, and the lines where it declares kernels.

    def __init__(self, output: Output) -> None:
        self.binary = Binary.of(output)
        self.symbol = output.symbol
        self._files: dict[str, Source | None] = {}
        self._lock = threading.Lock()
        entries = (Entry(self, function) for function in self.binary.program.kernels)
        self.entries = {entry.symbol: entry for entry in entries if not entry.name.startswith(LIBRARY_NAMESPACES)}

    @functools.cached_property
    def source(self) -> Source:
        """For bare PTX, the file that its first kernel starts in, if that is at hand."""
        if self.unit:
            return self.unit.source
        for kernel in self.binary.program.kernels[:1]:
            if start := re.search(r"\.loc\s+(\d{1,9})", kernel.text):
                return self.source_of(kernel.files.get(int(start[1]), "")) or self.ptx_source
        return self.ptx_source

    @functools.cached_property
    def ptx_source(self) -> Source:
        return Source(self.binary.program.text, "PTX")

    @functools.cached_property
    def by_name(self) -> dict[str, list["Entry"]]:
        """Each kernel's overloads and instances."""
        return _by_name(self.entries.values())

    @functools.cached_property
    def declarations(self) -> tuple[Declaration, ...]:
        """It reads the whole source, which most compilations can do without."""
        return tuple(item for text, lines in self._kernel_lines for item in declarations(text, lines))

    @functools.cached_property
    def templates(self) -> dict[str, list[Declaration]]:
        found = self.declarations if self._may_have_templates else ()
        return _by_name(item for item in found if item.is_template and item.name)

    def parameter_types(self, function: Function) -> list[Parameter] | None:
        """Returns the parameters without their names, if that is quicker than `parameters`."""
        return None

    def parameters(self, function: Function) -> list[Parameter]:
        return [Parameter(item.name.removeprefix(function.name + "_"), _ptx_type(item)) for item in function.parameters]

    def variable_type(self, variable: Variable) -> CppType | None:
        return None

    def local_variables(self, names: Collection[str]) -> list[Parameter]:
        """Returns the variables inside functions, shared ones included, that have one of these names."""
        return []

    def array_shape(self, offset: int, arguments: bytes) -> tuple[int, ...]:
        """Returns the shape of the array behind the pointer at this offset in the arguments. An open size is 0."""
        return (0,)

    def source_of(self, file: str) -> Source | None:
        """Returns the file that a `.loc` line points to, if it is at hand and is the user's, not a library's."""
        if file not in self._files:
            self._files[file] = users_file(file)
        return self._files[file]

    def reword(self, error: Error) -> str:
        """Returns a report in the words of the language that the PTX came from."""
        return str(error)


class DescribedBuild(Build, abc.ABC):
    """PTX whose source can be compiled again, with debug information that describes its parameters and variables."""

    @abc.abstractmethod
    def debug_ptx(self, unshared: bool) -> str:
        """With `unshared`, `__shared__` is defined away: debug information leaves out a function's shared arrays."""

    def parameter_types(self, function: Function) -> list[Parameter] | None:
        parameters = simple_parameters(function.name)
        return parameters if parameters is not None and _agree(parameters, function) else None

    def parameters(self, function: Function) -> list[Parameter]:
        parameters = self.debug_info.parameters(function.name) if function.parameters else []
        if parameters is None or not _agree(parameters, function):
            raise CompileError(
                f"the compiler gave no usable description of the parameters of {function_name(function.name)}"
            )
        return parameters

    def variable_type(self, variable: Variable) -> CppType | None:
        return self.debug_info.variable(variable.name)

    def local_variables(self, names: Collection[str]) -> list[Parameter]:
        with self._lock:  # Another thread may have begun the compilation.
            return self.unshared_debug_info.local_variables(names) if self.unshared_debug_info else []

    @functools.cached_property
    def debug_info(self) -> "DebugInfo":
        """Costs a second compilation, so everything that can do without it does."""
        return _described(self.debug_program)

    @functools.cached_property
    def debug_program(self) -> Program:
        return parse(self.debug_ptx(unshared=False))

    @functools.cached_property
    def unshared_debug_info(self) -> "DebugInfo | None":
        """Costs a third, and serves only the wording of a fault, and the debugger."""
        try:
            return _described(parse(self.debug_ptx(unshared=True)))
        except CompileError:
            return None


class CppBuild(DescribedBuild):
    """A unit, compiled by NVRTC for one architecture, with one instance of a template or none."""

    unit: Unit

    def __init__(self, unit: Unit, arch: str, request: Instantiation) -> None:
        self.unit, self._arch, self._request = unit, unit.options.arch or arch, templates.respell(request, unit)
        messages.refuse_tile_kernels(unit)
        output, log = self._compile_device_code()
        self.warnings = tuple(messages.warnings_in(log, unit))
        lines: dict[str, set[int]] = {}
        marks = [mark for mark in diagnostics.marks(log, MARK_KERNEL) if unit.name_of(mark.file)]
        for mark in marks:
            lines.setdefault(unit.name_of(mark.file) or "", set()).add(mark.line)
        self._kernel_lines = [(self._compiled.texts[name], lines[name]) for name in lines]
        texts = [*self._compiled.texts.values(), unit.options.defines, *unit.options.flags]
        self._may_have_templates = any("template" in text or "auto" in text for text in texts)
        code = "".join(texts)
        self.is_quick_to_compile = len(code) < LONGEST_QUICK_SOURCE and not nvrtc.has_headers(code, unit, self._request)
        super().__init__(self._assembled(output, arch))
        if "-G" not in unit.options.flags and unchecked.is_worth_trying(self.binary.program):
            output = nvrtc.run(self._compiled, self._request, [*self._flags, unchecked.FLAG])
            if unchecked.can_stand_in(plain := Binary.of(self._assembled(output, arch)), self.binary):
                self.binary = Binary(self.binary.program, plain.cubin, plain.resources, plain)
        if self._may_have_templates and not all(item.name for item in self.declarations):
            known = len(self.entries) + sum(item.is_template for item in self.declarations)
            self.may_hide_templates = len(marks) + sum("<" in demangle(name) for name in self.entries) > known

    def source_of(self, file: str) -> Source | None:
        return self.unit.source_of(file)

    def debug_ptx(self, unshared: bool) -> str:
        return self._debug_ptx(
            (UNSHARED_FILE,) * unshared, lambda _, text: _ready_to_unshare(text) if unshared else text
        )

    def describe_edited(self, edit: Callable[[str, str], str]) -> "DebugInfo":
        """Makes a `-G` build of other texts. `edit` takes the name and the text of each of the user's files.

        It must keep their declarations, since this build also serves as `debug_info`, if there is none yet.
        """
        info = _described(parse(self._debug_ptx((), edit, precompiles=False)))
        vars(self).setdefault("debug_info", info)
        return info

    def _debug_ptx(self, headers: tuple[str, ...], edit: Callable[[str, str], str], precompiles: bool = True) -> str:
        request = self._request._replace(headers=self._request.headers + headers)
        texts = {name: edit(name, text) for name, text in self._compiled.texts.items()}
        unit = dataclasses.replace(self._compiled, texts=texts)
        ptx = nvrtc.run(unit, request, [self._ptx_only, *{"-G"} - set(self.unit.options.flags)], precompiles).ptx
        return with_unnamed_scopes_of(self.binary.program.text, ptx)

    @property
    def _ptx_only(self) -> str:
        return f"-arch={self._arch.replace('sm_', 'compute_')}"

    @property
    def _flags(self) -> list[str]:
        return [f"-arch={self._arch}", "--ptxas-options=-v"] + ["-lineinfo"] * ("-G" not in self.unit.options.flags)

    def _assembled(self, output: Output, arch: str) -> Output:
        """Machine code suits one generation only; PTX suits later ones too."""
        is_suited = self._arch.rstrip("af") == arch.rstrip("af")
        return output if is_suited else assemble(output.ptx, arch)._replace(symbol=output.symbol)

    def _compile_device_code(self) -> tuple[Output, list[Diagnostic]]:
        """Most sources compile at the first try. The log of a try may show what to add, rewrite or skip."""
        more_code = self._request.expression + " " + self._request.appendix
        device_code, has_constexpr = DeviceCode(self.unit, more_code), False
        while True:
            self._compiled = device_code.unit
            output = nvrtc.attempt(self._compiled, self._request, self._flags)
            log = diagnostics.read_log(output.log)
            errors = [] if output.ptx else diagnostics.errors_in(output.log)
            if self.unit.add_named_headers(diagnostics.named_headers(log)):
                device_code, has_constexpr = DeviceCode(self.unit, more_code), False
            elif not errors:
                self.skipped = device_code.summary
                return output, log
            elif not has_constexpr and any(NEEDS_INITIALIZER in error.text for error in errors):
                device_code, has_constexpr = DeviceCode(with_constexpr(self.unit), more_code), True
            elif not (self._add_implied_headers(errors) or device_code.revise(errors)):
                errors = [messages.trace_ptx(error, self.unit, self._ptx_with_lines) for error in errors]
                raise messages.error_from(device_code.real_errors(errors), self._compiled, device_code.missing_headers)

    def _add_implied_headers(self, errors: list[Diagnostic]) -> bool:
        headers = self._request.headers
        added = sorted(set(implied_headers(error.text for error in errors)).difference(headers))
        self._request = self._request._replace(headers=(*headers, *added))
        return bool(added)

    def _ptx_with_lines(self) -> str:
        return nvrtc.attempt(self._compiled, self._request, [self._ptx_only, "-lineinfo"]).ptx


@dataclasses.dataclass(eq=False)
class Entry:
    """One compiled kernel."""

    build: Build
    function: Function

    @property
    def symbol(self) -> str:
        return self.function.name

    @functools.cached_property
    def name(self) -> str:
        return function_name(self.symbol)

    @property
    def resources(self) -> Resources:
        return self.build.binary.resources[self.symbol]

    @functools.cached_property
    def parameters(self) -> list[Parameter]:
        return self.build.parameters(self.function)

    @functools.cached_property
    def types(self) -> list[CppType]:
        parameters = self.build.parameter_types(self.function)
        return [parameter.type for parameter in (self.parameters if parameters is None else parameters)]

    @property
    def signature(self) -> str:
        return f"__global__ void {self.name}({', '.join(item.declaration for item in self.parameters)})"


def _described(program: Program) -> "DebugInfo":
    from nbgpu.compiler.dwarf import DebugInfo  # pyelftools is slow to import.

    return DebugInfo(program)


def _ready_to_unshare(text: str) -> str:
    """Without its `__shared__`, an `extern` array would not compile, and a `static` one would be no local."""
    text = re.sub(r"\bstatic[ \t]+(?=__shared__)|(?<=__shared__)[ \t]+static\b", "", text)
    return EXTERN_DECLARATION.sub(lambda match: match[0].replace("__shared__", "__attribute__((shared))"), text)


def _by_name(items: Iterable[Named]) -> dict[str, list[Named]]:
    groups: dict[str, list[Named]] = {}
    for item in items:
        groups.setdefault(item.name, []).append(item)
    return groups


def _agree(parameters: list[Parameter], function: Function) -> bool:
    return [item.type.size_bytes for item in parameters] == [item.size_bytes for item in function.parameters]


def _ptx_type(parameter: Variable) -> CppType:
    name = f".{parameter.type}"
    if parameter.is_array or parameter.size_bytes > 8:
        return Struct(f".b8[{parameter.size_bytes}]", parameter.size_bytes)
    if re.fullmatch(r"f\d+", parameter.type):
        return Scalar(name, np.dtype(f"f{parameter.size_bytes}"))
    if parameter.size_bytes == 8:
        return Pointer(name, None, takes_integers=True)
    return Scalar(name, np.dtype(f"i{parameter.size_bytes}"), either_sign=True)
