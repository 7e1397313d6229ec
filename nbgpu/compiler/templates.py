"""Asks the compiler for an instance of a template."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nbgpu import dtypes
from nbgpu.compiler.declarations import Declaration, parameter_types, template_parameters
from nbgpu.compiler.nvrtc import Instantiation
from nbgpu.compiler.unit import Unit
from nbgpu.errors import CompileError

MOST_SCALAR_CHOICES = 128
FIXED_WIDTH_ARGUMENT = re.compile(r"((?<!_cast)<|,)\s*(std::)?u?int64_t\s*[,>]")
UNDEDUCED = "nbgpu cannot deduce"


class Argument(NamedTuple):
    """What a call's argument tells the compiler."""

    type: str  # Empty for one that tells nothing, such as None or a dict.
    is_scalar: bool = False
    rank: int = 0  # Of an array.


def explicit(name: str, template_arguments: Sequence[str]) -> Instantiation:
    return Instantiation(expression=spell(name, template_arguments), headers=_headers(template_arguments))


def deduced(name: str, template_arguments: Sequence[str], arguments: Sequence[Argument]) -> Instantiation:
    """Makes the compiler deduce what is missing, by calling the kernel from a function that nothing uses.

    Arrays decide. A scalar is written `{}`, which takes no part in deduction, so that 2.0 suits a float array's `T`.
    Only if that fails do scalars get their own types: as few as possible, and floats before integers.
    """
    scalars = [index for index, argument in enumerate(arguments) if argument.is_scalar]
    scalars.sort(key=lambda index: ({"double": 0, "long long": 2, "int": 3}.get(arguments[index].type, 1), index))
    subsets = (subset for size in range(len(scalars)) for subset in itertools.combinations(scalars, size))
    lines = []
    for typed in [*itertools.islice(subsets, MOST_SCALAR_CHOICES), scalars]:
        values = (
            f"typename nbgpu_depends<nbgpu_delay, {argument.type}>::type()"
            if argument.type and (not argument.is_scalar or index in typed)
            else "{}"
            for index, argument in enumerate(arguments)
        )
        call = f"{spell(name, template_arguments)}({', '.join(values)})"
        if "nbgpu_delay" not in call:  # Unless a call depends on something, `requires` fails outright.
            call = f"{call[:-1]}{', ' * bool(arguments)}typename nbgpu_none::type()...)"
        lines.append(f"if constexpr (requires {{ {call}; }}) {call}; else")
    appendix = (
        "template <typename, typename nbgpu_type> struct nbgpu_depends { using type = nbgpu_type; };\n"
        "template <typename nbgpu_delay, typename... nbgpu_none> __device__ void nbgpu_deduce() {\n"
        + "".join(f"using namespace {scope};\n" for scope in _scopes(name))  # For the names in a view's type.
        + "\n".join(lines)
        + f'\nstatic_assert(!sizeof(nbgpu_delay), "{UNDEDUCED}"); }}\n'
        "__device__ void nbgpu_instantiate() { nbgpu_deduce<int>(); }"
    )
    return Instantiation(appendix=appendix, headers=_headers([*template_arguments, *(item.type for item in arguments)]))


def with_views(declaration: Declaration, given: Sequence[str], arguments: Sequence[Argument]) -> list[Argument]:
    """An array for a parameter such as `gpu::Tensor<const T, Rank>` gets that type, with its own element and rank.

    C++ deduces nothing through a conversion, so the type has to be the declared one, whatever alias spells it.
    """
    parameters = dict(template_parameters(declaration))
    known = dict(zip(parameters, given))
    result = list(arguments)
    for index, (words, argument) in enumerate(zip(parameter_types(declaration), arguments)):
        if "<" not in words or "*" in words or not argument.type.endswith("*"):
            continue
        open_names = [word for word in dict.fromkeys(words) if word in parameters and word not in known]
        element = [name for name in open_names if parameters[name] in ("typename", "class")][:1]
        has_rank = "span" not in words and "extents" not in words  # Their numbers are sizes.
        rank = [name for name in open_names if parameters[name] not in ("typename", "class")][:has_rank]
        values = known | dict.fromkeys(element, argument.type[:-1]) | dict.fromkeys(rank, str(argument.rank))
        is_settled = bool(open_names) and values.keys() >= set(open_names)
        result[index] = Argument(" ".join(values.get(word, word) for word in words) if is_settled else "")
    return result


def respell(request: Instantiation, unit: Unit) -> Instantiation:
    """`int64_t` and `long long` are two types with one dtype. A source that specializes for `int64_t` gets that."""
    texts = unit.texts.values()
    if "long long" not in request.expression + request.appendix or any("long long" in text for text in texts):
        return request
    if not any(map(FIXED_WIDTH_ARGUMENT.search, texts)):
        return request
    expression, appendix = (
        text.replace("unsigned long long", "uint64_t").replace("long long", "int64_t") for text in request[:2]
    )
    return request._replace(expression=expression, appendix=appendix)


def is_undetermined(error: CompileError) -> bool:
    """Says whether the template's arguments were too few or of the wrong kind, as opposed to its body being wrong."""
    return bool(re.match(rf"cannot determine which instance|.*{UNDEDUCED}", str(error)))


def spell(name: str, template_arguments: Sequence[str]) -> str:
    return f"{name}<{', '.join(template_arguments)}>" if template_arguments else name


def _scopes(name: str) -> Iterable[str]:
    return itertools.accumulate(name.split("::")[:-1], "{}::{}".format)


def _headers(types: Iterable[str]) -> tuple[str, ...]:
    text = " ".join(types)
    return tuple(sorted({header for name, header in dtypes.HEADERS.items() if name in text}))
