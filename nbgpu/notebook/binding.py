"""Gives a cell's kernels their Python names, whether the cell compiled or not."""

import builtins
import keyword
from collections import Counter
from typing import Any, NoReturn

from nbgpu.compiler.mangling import unqualified
from nbgpu.errors import CompileError, Error
from nbgpu.notebook.top_level import top_level
from nbgpu.runtime.code import Code
from nbgpu.runtime.kernel import Kernel
from nbgpu.runtime.module import Module


class FailedCode(Code):
    """Stands for a source that did not compile: whatever asks for its build gets the error again."""

    def __init__(self, error: CompileError) -> None:
        super().__init__(".version 7.0\n.target sm_75\n")  # Empty PTX.
        self._error = error

    def __reduce__(self) -> Any:
        return FailedCode, (self._error,)

    def build(self, *_: Any) -> NoReturn:
        raise CompileError(str(self._error), self._error.line)


class Bindings:
    """The kernels that cells and files have put in a notebook's namespace."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        # For each name, what else shows that a source is a new version of its own: the file, a macro or an include.
        self._origins: dict[str, set[str]] = {}

    def bind(self, module: Module, text: str, path: str) -> list[str]:
        """Binds each kernel of `module`, and returns a warning for each name that may surprise."""
        names, source, warnings = list(module), top_level(text), []
        short_names = Counter(unqualified(name) for name in names)
        for name in names:
            chosen = short = unqualified(name)
            if keyword.iskeyword(short) or (name != short and short_names[short] > 1):
                chosen = _long_name(name)
                warnings.append(f"{name} is called {chosen} in Python.")
            elif hasattr(builtins, short):
                warnings.append(
                    f"the kernel {short} hides Python's built-in {short}. Rename it, and run `del {short}`."
                )
            self._namespace[chosen] = module[name]
            unspelled = set() if short in source.names else source.macro_calls or source.includes
            self._origins[chosen] = {path, *unspelled} - {""}
        return warnings

    def invalidate(self, text: str, path: str, label: str, problem: BaseException) -> None:
        """Makes the kernels that this source would have replaced raise its error, in place of running old code."""
        source = top_level(text)
        origins = {path, *source.macro_calls, *source.includes}
        reason = str(problem) if isinstance(problem, Error) else f"It ended in a {type(problem).__name__}."
        for name, kernel in list(self._namespace.items()):
            if not isinstance(kernel, Kernel):
                continue
            *scopes, short = kernel.name.split("::")
            needed = {short: [short], _long_name(kernel.name): [*scopes, short]}.get(name)
            if needed and (source.names.issuperset(needed) or origins & self._origins.get(name, set())):
                message = f"{name} cannot run, because {label} did not compile. Fix that, and run it again.\n{reason}"
                error = CompileError(message, getattr(problem, "line", None))
                self._namespace[name] = Kernel(Module(FailedCode(error)), kernel.name)


def _long_name(name: str) -> str:
    return name.replace("::", "_") + ("" if "::" in name else "_")
