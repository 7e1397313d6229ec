"""A compiled source: its kernels and its variables."""

import difflib
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nbgpu.compiler.build import Build
from nbgpu.compiler.mangling import demangle, is_compilers_own, unqualified
from nbgpu.compiler.options import Options, make_options
from nbgpu.compiler.source import Source
from nbgpu.compiler.unit import snapshot
from nbgpu.errors import ArgumentError, entry_point
from nbgpu.ptx.inlining import with_inlined_at
from nbgpu.runtime.buffer import DeviceBuffer
from nbgpu.runtime.code import HEADER_CELLS, Code
from nbgpu.runtime.context import DeviceContext, context
from nbgpu.runtime.kernel import Kernel, KernelModule
from nbgpu.runtime.variables import variable_layout
from nbgpu.wording import describe


class NoSuchName(ArgumentError, AttributeError, KeyError):
    __str__ = Exception.__str__  # KeyError would put the message in quotes.


class Module:
    """Its kernels are its attributes, and `module["ns::name"]` reaches those in namespaces."""

    def __init__(self, code: Code) -> None:
        self.__nbgpu_code__ = code
        self._kernels: dict[str, Kernel] = {}
        self._indexed: tuple[Build, dict[str, list[str]]] | None = None

    @entry_point
    def variable(self, name: str, device: DeviceContext | None = None) -> DeviceBuffer:
        """Returns a buffer over a `__device__` or `__constant__` variable, on `device` or else the session's."""
        backend, code = (device or context()).backend, code_of(self)
        build = code.base(backend)
        variables = {
            demangle(symbol): variable
            for symbol, variable in build.binary.program.variables.items()
            if variable.space != "shared" and not is_compilers_own(symbol)
        }
        variable = variables[_lookup(name, _index(variables), "variable")]
        return DeviceBuffer(backend, code.variable(backend, build, variable), *variable_layout(build, variable.name))

    def __getitem__(self, name: str) -> Kernel:
        """Takes a kernel's C++ name, or its symbol in the PTX."""
        return self._kernels.get(name := str(name)) or self._find(name)

    @entry_point
    def __getattr__(self, name: str) -> Kernel:
        if "_kernels" not in vars(self) or name.startswith(("_repr_", "_ipython_")) or name[:2] == name[-2:] == "__":
            raise AttributeError(name)
        kernel = self[name]
        if kernel.name == name:  # Cached, so that `module.kernel(...)` in a loop skips `__getattr__`.
            setattr(self, name, kernel)
        return kernel

    def __iter__(self) -> Any:
        """Gives the kernels' full names."""
        return iter(self._names())

    def __dir__(self) -> list[str]:
        return list({*super().__dir__(), *map(unqualified, self._names())})

    def __repr__(self) -> str:
        return f"<module with {', '.join(self._names()) or 'no kernels'}>"

    def __reduce__(self) -> tuple[type["Module"], tuple[Code]]:
        return Module, (code_of(self),)

    @entry_point
    def _find(self, name: str) -> Kernel:
        code, index = code_of(self), self._index()
        if index.get(name) != [name] and name not in code.base().entries and not code.is_template(name):
            name = _lookup(name, index, "kernel")
        return self._kernels.setdefault(name, self._kernels.get(name) or Kernel(self, name))

    def _names(self) -> list[str]:
        return [name for name, matches in self._index().items() if matches == [name]]

    def _index(self) -> dict[str, list[str]]:
        code = code_of(self)
        build = code.base()
        if self._indexed is None or self._indexed[0] is not build:
            # A macro's arguments may name a template that it declares.
            words = (word for item in build.declarations if not item.name for word in item.words[2:])
            self._indexed = build, _index([*build.by_name, *build.templates, *filter(code.is_template, words)])
        return self._indexed[1]


def code_of(module: KernelModule) -> Code:
    return module.__nbgpu_code__


@entry_point
def compile(
    source: str | os.PathLike[str],
    *,
    defines: Mapping[str, object] | None = None,
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    arch: str | None = None,
    fast_math: bool = False,
    options: Iterable[str] = (),
) -> Module:
    """Compiles CUDA C++, given as text or as the `Path` of a file. `options` are NVRTC's flags."""
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"compile needs C++ source text or a Path, but got {describe(source)}")
    text = Source(source, "source", directory=Path.cwd()) if isinstance(source, str) else Source.read(Path(source))
    module = compile_source(text, make_options(defines, include_dirs, arch, fast_math, options))
    if skipped := code_of(module).base().skipped:
        print(f"{skipped} To run the whole program, use nbgpu.run.", file=sys.stderr)
    return module


def compile_source(source: Source, options: Options) -> Module:
    module = Module(Code(snapshot(source, options, HEADER_CELLS)))
    code_of(module).base()
    return module


@entry_point
def load_ptx(text: str) -> Module:
    """Makes a module of PTX from another compiler."""
    if not isinstance(text, str):
        raise ArgumentError(f"load_ptx needs PTX as a string, but got {describe(text)}")
    module = Module(Code(with_inlined_at(Source(text.rstrip("\0"), "PTX").code)))
    code_of(module).base()
    return module


def _index(names: Iterable[str]) -> dict[str, list[str]]:
    """Returns what each way of writing a name may mean. It needs its namespace only where it would be ambiguous."""
    exact = {name: [name] for name in names}
    shortened: dict[str, list[str]] = {}
    for name in exact:
        parts = name.split("::")
        for count in range(1, len(parts)):
            shortened.setdefault("::".join(parts[count:]), []).append(name)
    return exact | {name: matches for name, matches in shortened.items() if name not in exact}


def _lookup(name: str, index: Mapping[str, list[str]], what: str) -> str:
    matches = index.get(name, [])
    if len(matches) == 1:
        return matches[0]
    names = [full for full in index if index[full] == [full]]
    close = matches or difflib.get_close_matches(str(name), names) or names
    choices = f"Choose from: {', '.join(close[:20])}." if close else f"It has no {what}s at all."
    raise NoSuchName(f"the module has {'more than one' if matches else 'no'} {what} called {name!r}\n  {choices}")
