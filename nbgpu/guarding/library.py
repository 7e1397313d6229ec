"""Compiles `library.cu`, and adds what a program calls from it to that program's text."""

import functools
import re
from pathlib import Path

from nbgpu.compiler import nvrtc
from nbgpu.compiler.options import OLDEST_ARCHITECTURE, Options
from nbgpu.compiler.source import Source
from nbgpu.compiler.unit import snapshot
from nbgpu.ptx.guards import layout
from nbgpu.ptx.program import Program, parse

KNOWN, QUESTIONS, OUTPUT = "nbgpu_known", "nbgpu_questions", "nbgpu_output"
FUNCTIONS = (layout.FIND, layout.PRINTF, layout.PRINTF_BYTES, layout.BAD_STRING)
MOST_KNOWN = 1 << 16
OUTPUT_BYTES = 64 << 20
STARTS_AFTER = re.compile(r"^[ \t]*\.address_size\s+64", re.MULTILINE)


def link(text: str, target: str) -> str:
    if not (called := [name for name in FUNCTIONS if re.search(rf"{name}\b", text)]):
        return text
    if int(re.sub(r"\D", "", target)) < OLDEST_ARCHITECTURE:  # The compiler has no older one.
        target = f"sm_{OLDEST_ARCHITECTURE}"
        text = re.sub(r"\.target\s+\w+", f".target {target}", text, count=1)
    library = _library(target)
    needed = set().union(*map(library.reachable, called))
    parts = [f"{item.declaration};" for name, item in library.variables.items() if name in needed and name not in text]
    functions = [item for name, item in library.functions.items() if name in needed]
    parts += [f"{item.header.removeprefix('.visible')};" for item in functions]
    definitions = "".join(f"{item.header.removeprefix('.visible')}\n{{{item.text}}}\n" for item in functions)
    return STARTS_AFTER.sub(lambda match: "\n".join([match[0], *parts]), text, count=1) + "\n" + definitions


def with_our_printf(program: Program) -> str:
    """Returns the plain program's text, with its output going to our buffer in place of the driver's."""
    if "vprintf" not in program.prototypes:
        return program.text
    text = re.sub(r"\.extern\s+\.func\s*\([^)]*\)\s*vprintf\b[^;]*;", "", program.text)
    return link(re.sub(r"(?<![\w$])vprintf(?=\s*,)", layout.PRINTF, text), program.target)


@functools.cache
def _library(target: str) -> Program:
    constants = ("NOTE_COUNT", "NOTE_WORDS", "SERIAL_SHIFT", "TAG_SHIFT", "INVALID")
    macros = {name: getattr(layout, name) for name in constants}
    for kind in (layout.Note, layout.Host):
        macros |= {f"{kind.__name__.upper()}_{word.name}": word.value for word in kind}
    macros |= {"HOST_WORDS": len(layout.Host), "MOST_KNOWN": MOST_KNOWN, "OUTPUT_BYTES": OUTPUT_BYTES}
    options = Options(defines="".join(f"#define {name} {value}ull\n" for name, value in macros.items()))
    kept = "".join(f"__device__ auto* kept_{name} = {name};" for name in FUNCTIONS)  # Or the compiler drops them.
    source = Source(Path(__file__).with_suffix(".cu").read_text(encoding="utf-8") + kept, "guards")
    flags = [f"-arch={target.replace('sm_', 'compute_')}"]
    return parse(nvrtc.run(snapshot(source, options, {}), nvrtc.Instantiation(), flags).ptx)
