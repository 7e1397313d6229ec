"""The space that `autotune` searches."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from nbgpu.compiler.declarations import Declaration, template_parameters
from nbgpu.compiler.options import FOR_THE_COMPILER, cpp_text, make_options
from nbgpu.errors import ArgumentError
from nbgpu.measure.variants import unit_of
from nbgpu.runtime.kernel import Kernel
from nbgpu.wording import describe

# Each may be a function of those before it.
SHAPE_KEYWORDS = ("block_dim", "cluster_dim", "shared_mem_bytes", "cooperative", "grid_dim")
MOST_CANDIDATES = 100_000


class Settings(dict[str, Any]):
    """One candidate's defines, template arguments and launch shape, by name or as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"a candidate has no {name}; it has {', '.join(self)}")
        return self[name]


class Candidate(NamedTuple):
    settings: Settings
    label: str
    defines: dict[str, Any]
    given: tuple[str, ...]  # Its template arguments.
    shape: dict[str, Any]

    @property
    def code_key(self) -> str:
        """Candidates that agree in this differ only in their launch."""
        return repr((self.defines, self.given))


def list_candidates(
    kernel: Kernel, defines: Any, template: Any, shape: Mapping[str, Any], where: Callable[[Settings], bool] | None
) -> list[Candidate]:
    macros, parameters = _choices("defines", defines), _choices("template", template)
    _check_defines(kernel, macros)
    order = _template_order(kernel, list(parameters))
    if twice := (macros.keys() & parameters.keys()) | ((macros.keys() | parameters.keys()) & set(SHAPE_KEYWORDS)):
        raise ArgumentError(f"{min(twice)} names two things to tune")
    axes = macros | parameters
    # A tuple is one shape, of up to three dimensions.
    axes |= {name: _values(name, value, str | tuple) for name, value in shape.items() if not callable(value)}
    if (count := math.prod(map(len, axes.values()))) > MOST_CANDIDATES:
        raise ArgumentError(f"that makes {count:,} candidates or more, and autotune takes at most {MOST_CANDIDATES:,}")
    shown = [name for name, values in axes.items() if len(values) > 1] or list(axes)
    candidates = []
    for values in itertools.product(*axes.values()):
        settings = Settings(zip(axes, values))
        if where is not None and not where(settings):
            continue
        for name in SHAPE_KEYWORDS:
            if callable(shape.get(name)):
                settings[name] = shape[name](settings)
        candidate = Candidate(
            settings,
            ", ".join(f"{name}={_spell(settings[name])}" for name in shown),
            {name: settings[name] for name in macros},
            tuple(cpp_text(settings[name]) for name in order),
            {name: settings[name] for name in shape},
        )
        make_options(candidate.defines)  # Refuses a value that has no C++ spelling.
        candidates.append(candidate)
    if not candidates:
        raise ArgumentError(f"`where` refused all {count} candidates")
    return candidates


def declaration_of(kernel: Kernel) -> Declaration | None:
    """Returns None for a kernel that has overloads, or that a macro wrote."""
    declared = [item for item in kernel.code.base().declarations if item.name == kernel.name]
    return declared[-1] if len({len(item.parameter_names) for item in declared}) == 1 else None


def _spell(value: Any) -> str:
    return cpp_text(value) if isinstance(value, type | np.dtype) else str(value)


def _choices(keyword: str, given: Any) -> dict[str, list[Any]]:
    if not isinstance(given, Mapping | None):
        raise ArgumentError(f'{keyword} must be a dict, such as {{"TILE": [16, 32]}}, but got {describe(given)}')
    return {str(name): _values(name, values, str) for name, values in (given or {}).items()}


def _values(name: str, values: Any, single: Any) -> list[Any]:
    """Lists the values to try. `single` is the type that holds one value, though it could be iterated."""
    values = values.tolist() if isinstance(values, np.ndarray) else values
    is_several = isinstance(values, Iterable) and not isinstance(values, single)
    listed = list(itertools.islice(values, MOST_CANDIDATES + 1)) if is_several else [values]
    if not listed:
        raise ArgumentError(f"{name} has no values to try")
    return listed


def _check_defines(kernel: Kernel, macros: Mapping[str, object]) -> None:
    """Either mistake would time the same code again and again, and name a winner."""
    if not macros:
        return
    unit = unit_of(kernel, "with other defines")
    text = "\n".join(token.text for source in unit.sources.values() for token in source.tokens)
    for name in (re.escape(macro.partition("(")[0]) for macro in macros):
        has_default = re.search(rf"(ifn?def\s+|defined\s*\(?\s*){name}\b", text)
        if re.search(rf"#\s*define\s+{name}\b", text) and not has_default:
            raise ArgumentError(
                f"the source of {kernel.name} has its own `#define {name}`, which would override each candidate's\n"
                f"  Put it between `#ifndef {name}` and `#endif`, or move it to the first line as `-D {name}=...`."
            )
        others = re.sub(rf"#define {name}\b", "", unit.options.defines)
        is_for_library = FOR_THE_COMPILER.match(name) or name.startswith(("CUB_", "CCCL_"))
        if not is_for_library and not re.search(rf"\b{name}\b", text + "\n" + others):
            raise ArgumentError(f"the source of {kernel.name} never uses {name}, so there is nothing to tune")


def _template_order(kernel: Kernel, names: list[str]) -> list[str]:
    if names and not kernel.is_template:
        raise ArgumentError(f"{kernel.name} is not a template\n  To tune a macro, use `defines`.")
    declaration = declaration_of(kernel) if names else None
    if declaration is None or "template" not in declaration.words:
        return names
    declared = [name for name, _ in template_parameters(declaration)][len(kernel.template_arguments) :]
    if set(names) != set(declared[: len(names)]):
        raise ArgumentError(
            f"the template parameters of {kernel.name} that are left to give are: {', '.join(declared) or 'none'}, "
            f"but `template` has {', '.join(names)}\n  Name them from the first on. One value will do for a fixed one."
        )
    return declared[: len(names)]
