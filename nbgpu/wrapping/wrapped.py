"""`nbgpu.wrap`, and the kernel that it returns."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nbgpu.backend import Backend
from nbgpu.compiler.build import Entry
from nbgpu.errors import ArgumentError, entry_point
from nbgpu.runtime.context import context
from nbgpu.runtime.kernel import Kernel, KernelModule, LaunchFunction
from nbgpu.sizes import ceil_div
from nbgpu.wording import describe
from nbgpu.wrapping.fast_path import TranslationCache
from nbgpu.wrapping.front_end import FrontEnd

FORALL_THREADS = 256


@entry_point
def wrap(function: Any) -> Kernel:
    """Makes a kernel of a `@triton.jit` function, or of a Numba `@cuda.jit` one. It needs no GPU.

    Constants go by name, and a Triton kernel needs no `block_dim`: `add(x, y, n, BLOCK=256, grid_dim=4)`.
    The language's own way to launch works too, so this can be a decorator above the language's.
    """
    if isinstance(function, Kernel):
        return function
    kinds = {kind.__name__ for kind in type(function).__mro__}
    # Each front end imports its compiler, which need not be installed.
    if kinds & {"JITFunction", "Autotuner", "Heuristics"}:
        from nbgpu.wrapping.from_triton import TritonFunction

        return WrappedKernel(function, TritonFunction(function))
    if "CUDADispatcher" in kinds:
        from nbgpu.wrapping.from_numba import NumbaFunction

        return WrappedKernel(function, NumbaFunction(function))
    is_interpreted = kinds & {"InterpretedFunction", "FakeCUDAKernel"}
    cure = "\n  Unset TRITON_INTERPRET and NUMBA_ENABLE_CUDASIM: nbgpu runs the compiled code." * bool(is_interpreted)
    raise ArgumentError(f"wrap needs a @triton.jit or a Numba @cuda.jit function, but got {describe(function)}{cure}")


class WrappedKernel(Kernel):
    """Each launch picks a compilation of the function. `ptx`, `registers` and the like describe the latest."""

    def __init__(self, original: Any, front_end: FrontEnd) -> None:
        self._original, self._front_end = original, front_end
        self.name, self.template_arguments = front_end.name, ()
        self._latest: Kernel | None = None

    @property
    def __doc__(self) -> str:  # type: ignore[override]
        function = self._front_end.function
        return f"{self.name}{inspect.signature(function)}\n\n{inspect.getdoc(function) or ''}".strip()

    @property
    def module(self) -> KernelModule:  # type: ignore[override]
        if self._latest is None:
            raise ArgumentError(
                f"{self.name} has not been compiled yet\n  Launch it first: its arguments decide its code."
            )
        return self._latest.module

    def __getitem__(self, subscript: Any) -> Any:
        return functools.partial(self, **self._front_end.launch_options(subscript))

    def forall(self, ntasks: int, tpb: int = 0, stream: Any = 0, sharedmem: int = 0) -> Any:
        """As Numba's: returns a launch of at least `ntasks` threads."""
        threads = tpb or FORALL_THREADS
        return self[ceil_div(ntasks, threads), threads, stream, sharedmem] if ntasks else lambda *_: None

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        return wrap, (self._original,)

    def entries(self, backend: Backend) -> list[Entry]:
        return list(self.code.base(backend).entries.values())

    def specialize(
        self, args: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[Kernel, tuple[Any, ...], dict[str, Any]]:
        options = self._front_end.complete(args, dict(named))
        options["grid_dim"] = self._take_grid(args, options)
        self._latest, passed, options, _ = self._front_end.translate(context().backend, args, options)
        return self._latest, tuple(passed), options

    def bind(self, backend: Backend, check: str, home: Backend | None = None) -> LaunchFunction:
        front_end, fast_path = self._front_end, TranslationCache(self._front_end)

        @entry_point
        def launch(*args: Any, **named: Any) -> None:
            named = front_end.complete(args, named)
            grid = self._take_grid(args, named)
            if front_end.allows_empty_grid and 0 in (grid if isinstance(grid, tuple | list | np.ndarray) else [grid]):
                return
            try:
                repeat = fast_path.repeats.get(key := fast_path.key(args, named))
            except (LookupError, TypeError, RuntimeError):  # `translate` explains whatever is wrong.
                repeat = key = None
            if repeat:
                self._latest, go, pick, fixed = repeat
                go(*pick((*args, *named.values(), *fixed)), grid_dim=grid)
                return
            translation = front_end.translate(backend, args, {**named, "grid_dim": grid})
            self._latest = translation.kernel
            go = translation.kernel.launch_function(backend, check, home)
            go(*translation.args, **translation.named)
            if key:
                fast_path.remember(key, [*front_end.names[: len(args)], *named], translation, go)

        return launch

    def home(self) -> Backend:
        return context().backend

    def _take_grid(self, args: Sequence[Any], named: dict[str, Any]) -> Any:
        """As in Triton, the grid may be a function of the arguments by name."""
        grid, front_end = named.pop("grid_dim", None), self._front_end
        return grid({**front_end.defaults, **dict(zip(front_end.names, args)), **named}) if callable(grid) else grid
