"""Runs NVRTC, or finds its answer in the cache."""

import contextlib
import functools
import re
import sys
from typing import NamedTuple

from nbgpu.compiler import cache, diagnostics, host_headers, libraries, messages, precompiled, standard, worker
from nbgpu.compiler.cache import Output
from nbgpu.compiler.pool import POOL, CompilerCrash, Worker
from nbgpu.compiler.toolkit import toolkit
from nbgpu.compiler.unit import MAIN_FILE, Unit

APPENDIX_FILE = "/nbgpu/appendix.cu"
DEFINES_FILE = "/nbgpu/defines.h"
# The front end's verdict on the code itself. Any other failure may be the machine's, and pass.
CODE_IS_WRONG = re.compile(r"^\d+ errors? detected in the compilation", re.MULTILINE)
USES_PRIMITIVES = re.compile(r"gpu\b(?!/\w+\.(h|cu)\b)")  # Not in our names for files.
# What `--minimal` leaves out: textures, surfaces and the runtime API. Macros may hide a use, or the name of a header.
BEYOND_MINIMAL = re.compile(r"cuda[A-Z]|CUDART|\bCU(DA_|[a-z])|\b(tex|surf)([123A-Z]|ture|ace)|<<<|##|-include|NBGPU_")
PCH_TROUBLE = re.compile(r"(?i)(catastrophic|internal) error: (?!cannot open source file|#error)|invalid PCH")


class Instantiation(NamedTuple):
    """What to compile besides the source, to make an instance of a template."""

    expression: str = ""  # Such as `scale<float, 8>`.
    appendix: str = ""  # C++ to add at the end.
    headers: tuple[str, ...] = ()  # Such as `cuda_fp16.h`, for types that the source never mentions.


def run(unit: Unit, request: Instantiation, target_flags: list[str], precompiles: bool = True) -> Output:
    """Compiles code that should have no errors."""
    output = attempt(unit, request, target_flags, precompiles)
    if not output.ptx:
        raise messages.error_from(diagnostics.errors_in(output.log), unit)
    return output


def attempt(unit: Unit, request: Instantiation, target_flags: list[str], precompiles: bool = True) -> Output:
    """A compilation that fails gives no PTX, and its log says why.

    Precompiling CUB writes 280 MB for each set of flags, which a compilation that is seldom repeated does not repay.
    """
    code = "\n".join([*unit.texts.values(), unit.options.defines, *unit.options.flags])
    # Our headers go before the user's macros, which would otherwise rewrite their `T` and `N`.
    first = [*sorted(unit.wanted & standard.public_headers()), *request.headers]
    flags = [*target_flags, *_flags(code, unit), *(f"--pre-include={name}" for name in [*first, DEFINES_FILE])]
    flags += ["--minimal"] * _can_be_minimal(code, unit, request)
    appendix = f'\n#line 1 "{APPENDIX_FILE}"\n{request.appendix}\n' if request.appendix else ""
    headers = {DEFINES_FILE: unit.options.defines + "\n"} | {
        name: libraries.adapt(text) for name, text in unit.texts.items()
    }
    text = headers.pop(MAIN_FILE)
    environment = cache.key_of(toolkit(), flags, headers, standard.digest(), _stand_ins_key())
    key = cache.key_of(environment, text, request)
    if output := cache.load(key):
        return output
    head, rest = precompiled.split(text)
    headers = _stand_ins() | headers
    head_key = cache.key_of(environment, head.strip()) if precompiles else ""
    output = _compile(head + rest + appendix, headers, flags, request.expression, head_key)
    if output.ptx or CODE_IS_WRONG.search(output.log):
        cache.store(key, output)
    return output


@functools.cache
def _stand_ins() -> dict[str, str]:
    return standard.HEADERS | host_headers.HEADERS | libraries.adapted_headers()


@functools.cache
def _stand_ins_key() -> str:
    return cache.key_of(_stand_ins())


def _flags(code: str, unit: Unit) -> list[str]:
    flags = ["-default-device", "--device-int128", f"--pre-include={standard.PRELUDE_FILE}", *libraries.flags(code)]
    flags.append("-Xcudafe=--signed_chars")  # On Arm, `char` would be unsigned, and the same kernel give other answers.
    if sys.platform == "linux" and "__linux__" in code:  # Programs refuse a system that they do not know.
        flags.append("-D__linux__")
    # Code that cannot be using the primitives is spared the time that they take to load.
    if USES_PRIMITIVES.search(code):
        flags.append("-DNBGPU_WANTS_PRELUDE")
    if not any(flag.startswith(("-std", "--std")) for flag in unit.options.flags):
        flags.append("-std=c++20")
    if toolkit().version >= (12, 9):
        flags.append("--no-cache")  # A hit in the driver's cache would lose the log.
    return [*flags, *(f"-I{folder}" for folder in standard.include_dirs()), *unit.options.flags]


def _can_be_minimal(code: str, unit: Unit, request: Instantiation) -> bool:
    """Says whether NVRTC can leave out the rarer built-ins, which take a tenth of a plain kernel's time."""
    text = f"{code} {request.expression} {request.appendix}"
    return toolkit().version >= (12, 4) and not (has_headers(text, unit, request) or BEYOND_MINIMAL.search(text))


def has_headers(text: str, unit: Unit, request: Instantiation) -> bool:
    return bool(request.headers or unit.wanted - standard.EMPTY_HEADERS or USES_PRIMITIVES.search(text))


def _compile(text: str, headers: dict[str, str], flags: list[str], expression: str, head_key: str) -> Output:
    """`head_key` stands for all that the precompiled head of `text` depends on. Without one, none is kept."""

    def call(process: Worker, more_flags: list[str]) -> Output:
        status, log, ptx, cubin, symbol = process.call(
            worker.compile_cpp, toolkit().compiler, MAIN_FILE, text, headers, flags + more_flags, expression
        )
        return Output("", b"", log or f"NVRTC's status is {status}") if status else Output(ptx, cubin, log, symbol)

    with POOL.borrow() as process, contextlib.suppress(CompilerCrash):
        if precompiling := process.precompiled.flags(head_key) if head_key else []:
            output = call(process, precompiling)
            if not PCH_TROUBLE.search(output.log):
                return output._replace(log=process.precompiled.whole_log(head_key, output.log))
    # The disk may be full, or a precompiled header damaged.
    with POOL.borrow() as process:
        output = call(process, [])
        if precompiling and output.ptx:
            process.precompiled.give_up()
        return output
