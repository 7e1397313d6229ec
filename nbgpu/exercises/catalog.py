"""What an exercise is, and how one is found."""

import difflib
import functools
import importlib
import numbers
import pkgutil
import re
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, overload

from nbgpu.compiler.mangling import unqualified
from nbgpu.errors import ArgumentError
from nbgpu.exercises import chapters
from nbgpu.runtime.kernel import Kernel
from nbgpu.wording import describe

AWKWARD_SIZES = (33, 1, 31, 256, 1000)  # Either side of a warp, a whole block, and several with a ragged end.
HINT_WIDTH = 100
STEP_LIMIT = 5_000_000


@dataclass(frozen=True)
class Exercise:
    """What `exercise` makes of a function."""

    name: str
    chapter: str
    run: Callable[..., None]  # Takes a `Trial`, and the values of one case.
    cases: tuple[tuple[Any, ...], ...]
    label: str
    hint: str
    solution: str
    slow: str | None
    device: str
    step_limit: int

    def describe(self, case: tuple[Any, ...]) -> str:
        return re.sub(r"(?<![\d,])(?<!by )(1 [a-z]+)s\b", r"\1", self.label.format(*case))


# Those from outside this package. A cell that is run again replaces its own.
DEFINED: dict[str, Exercise] = {}


@overload
def exercise(run: Callable[..., None], /) -> Exercise: ...
@overload
def exercise(**options: Any) -> Callable[[Callable[..., None]], Exercise]: ...
def exercise(  # type: ignore[misc]  # The second overload does not repeat the keywords.
    run: Callable[..., None] | None = None,
    /,
    *,
    cases: Iterable[Any] = AWKWARD_SIZES,
    label: str | None = None,
    hint: str = "",
    solution: str = "",
    slow: str | None = None,
    device: str = "sim",
    step_limit: int = STEP_LIMIT,
) -> Any:
    """Makes an exercise of a function that tries one case. The function has the name of the kernel that it tries.

    A case is a value or a tuple of them, which `label` puts into words. `slow` is right, but misses the budget. A
    launch fails once its warps have run `step_limit` instructions between them.
    """
    listed = tuple(case if isinstance(case, tuple) else (case,) for case in cases)
    if not listed:
        raise ArgumentError("an exercise needs at least one case")
    if device.partition(":")[0] != "sim":
        raise ArgumentError(f'an exercise runs on the simulator: device must be like "sim:A100", but got {device!r}')

    def define(run: Callable[..., None]) -> Exercise:
        made = Exercise(
            run.__name__,
            run.__module__.rpartition(".")[2],
            run,
            listed,
            label or _default_label(listed),
            textwrap.fill(" ".join(hint.split()), HINT_WIDTH, break_long_words=False, break_on_hyphens=False),
            textwrap.dedent(solution).strip(),
            slow and textwrap.dedent(slow).strip(),
            device,
            step_limit,
        )
        if not run.__module__.startswith(chapters.__name__):
            DEFINED[made.name] = made
        return made

    return define(run) if run else define


def _default_label(cases: tuple[tuple[Any, ...], ...]) -> str:
    if all(len(case) == 1 and isinstance(case[0], numbers.Integral) for case in cases):
        return "{:,} elements"
    return f"the case ({', '.join(['{}'] * min(map(len, cases)))})"


@functools.cache
def catalog() -> dict[str, Exercise]:
    """Returns the manual's exercises."""
    found: dict[str, Exercise] = {}
    for module in pkgutil.iter_modules(chapters.__path__, f"{chapters.__name__}."):
        for item in vars(importlib.import_module(module.name)).values():
            if isinstance(item, Exercise) and found.setdefault(item.name, item) is not item:
                raise ValueError(f"{found[item.name].chapter} and {item.chapter} both have an exercise {item.name}")
    return found


def find(wanted: Kernel | Exercise | str) -> Exercise:
    """Returns the exercise of that name. A teacher's comes before the manual's."""
    if isinstance(wanted, Exercise):
        return wanted
    if not isinstance(wanted, Kernel | str):
        raise ArgumentError(f"an exercise goes by its kernel or its name, but got {describe(wanted)}")
    name = wanted if isinstance(wanted, str) else unqualified(wanted.name)
    known = catalog() | DEFINED
    if name not in known:
        nearest = ", ".join(difflib.get_close_matches(name, known, cutoff=0))
        raise ArgumentError(
            f"there is no exercise called {name!r}\n  Keep the name that the starter has. The nearest are {nearest}."
        )
    return known[name]
